"""What the plan job decided. It reaches the gate as a job output, and later runs in the report artifact."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from rocm_ci.errors import UsageError
from rocm_ci.github.step import Step, dig
from rocm_ci.plan import JobId

RECORD_FILE = "run.json"
GATE_MODE = "gate"  # Of the executions that hold the gate's own findings.

# "after" needs a stage of a "test" job. "carried" is not started, since its earlier results stand.
Wave = Literal["test", "after", "carried"]
Commit = Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})\Z")]


@dataclass(frozen=True)
class Subject:
    """What a run tests, and where its verdict belongs."""

    commit: Commit  # For a pull request, the merge commit.
    head: Commit
    pull_request: int | None
    origin: int  # The run whose event chose the commit. Reruns inherit it.

    @classmethod
    def of_event(cls, step: Step) -> "Subject":
        pull = step.event.get("pull_request")
        head = dig(pull, "head", "sha") or dig(step.event, "merge_group", "head_sha") or step.sha
        return cls(step.sha, head, dig(pull, "number"), step.run.id)


@dataclass(frozen=True)
class PlannedJob:
    id: JobId
    wave: Wave
    allow_failure: bool
    settings: str  # A digest of its plan.


@dataclass(frozen=True)
class RunRecord:
    name: str
    attempt: int  # Of the plan job. "Re-run all jobs" raises it, and so disowns older artifacts.
    subject: Subject
    narrowed: bool
    jobs: tuple[PlannedJob, ...]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def parse(cls, text: str | bytes) -> "RunRecord":
        try:
            return msgspec.convert(json.loads(text), cls)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"The record of the run's plan is damaged ({error}). Start a new run."
            ) from error
