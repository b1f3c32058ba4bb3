"""The identity of a job. Job names, artifact names, merging and the gate all derive from it."""

import json
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

from rocm_ci.words import slug


class Shard(NamedTuple):
    number: int  # From 1.
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


@dataclass(frozen=True)
class JobId:
    name: str  # Of the call, so that two calls in one run never collide.
    mode: str
    stages: tuple[str, ...]
    shard: Shard | None = None
    attempt: int = 1

    @property
    def planned(self) -> "JobId":
        """Identifies the job as planned, which is the same for all its attempts."""
        return replace(self, attempt=1)

    @property
    def title(self) -> str:
        shard = f", shard {self.shard}" if self.shard else ""
        return f"{self.mode} ({', '.join(self.stages)}{shard})"

    @property
    def artifact(self) -> str:
        shard = f"-{self.shard.number}of{self.shard.of}" if self.shard else ""
        checksum = zlib.crc32(json.dumps([self.mode, self.stages]).encode())
        return f"{artifact_prefix(self.name)}job-{slug(self.mode, 40)}{shard}-{checksum:08x}-{self.attempt}"


def artifact_prefix(name: str) -> str:
    """Begins every artifact name of one call, and of no other call: a slug holds no `+`."""
    return f"rocm-ci+{slug(name, 60)}+"
