"""What a prepared job hands to its stages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocm_ci.environments.caches import Caches
from rocm_ci.environments.sanitizer import TIME_FACTOR, Sanitizer


@dataclass
class Environment:
    python: str  # Empty in a job that has only Bazel stages.
    env: dict[str, str]  # The whole environment, without the secret slots and before `configured`.
    configured: dict[str, str]  # The config's `env`, not yet expanded, less what `setup` overwrote.
    sanitizer: Sanitizer | None = None  # None in a job that has only Bazel stages, too.
    sanitized: bool = False
    exported: set[str] = field(default_factory=set)  # The variables that `setup` set.
    caches: Caches | None = None  # None where there is no mode, or only Bazel.

    @property
    def time_factor(self) -> float:
        return TIME_FACTOR if self.sanitized else 1.0

    def test_env(self, reports: Path, env: Mapping[str, str]) -> dict[str, str]:
        """What test processes get, on top of `env`. Sanitizer reports go under `reports`."""
        return self.cache_env(env) | (
            self.sanitizer.test_env(reports, self.python, env) if self.sanitizer else {}
        )

    def cache_env(self, env: Mapping[str, str]) -> dict[str, str]:
        """Goes on top of `env`, last of all, since `setup` and the config may move a cache."""
        return self.caches.variables(env) if self.caches else {}
