"""The resolved plan of one job: what `config` makes of files and flags, and all that a job obeys.

It is stored in the journal, so it never holds a secret's value, and a new field needs a default.
"""

import json
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rocm_ci.config.identity import JobId, Shard

DEFAULT_TIMEOUT = 600.0
DEFAULT_NAME = "unit-tests"
DEFAULT_RULES = Path(".github/known-issues.yml")

# A rerun compares stored plans, so a field that format 1 lacks is stored only where it is set.
_STORED_IF_SET = {
    "wrapper_adds_verb",
    "directory",
    "may_fail",
    "skip_if_few_gpus",
    "artifacts",
    "paths",
    "never_stops",
    "fail_on_new",
    "max_new_skips",
    "ranks",
    "pin",
}


class Kind(NamedTuple):
    """What a kind of stage can do. Code outside `config` and `stages` asks this, never a kind's name."""

    lists: bool = False  # It lists its tests before it runs any, so it can be sharded and rerun test by test.
    has_targets: bool = False  # Its tests run a target at a time. Once it has ended, a rerun can pick those.
    uses_environment: bool = True  # Its tests get the mode's Python and sanitizer, not their own.
    needs_pytest: bool = False


KINDS = {
    "pytest": Kind(lists=True, needs_pytest=True),
    "run": Kind(),
    **dict.fromkeys(("gtest", "ctest", "scripts"), Kind(lists=True)),
    "bazel": Kind(has_targets=True, uses_environment=False),
}


def kind_named(name: str) -> Kind:
    """Results that another tool wrote are of a kind that can do nothing."""
    return KINDS.get(name, Kind())


@dataclass(frozen=True)
class BazelOptions:
    command: tuple[str, ...] = ("bazel",)  # Or a wrapper script that takes Bazel's arguments.
    startup: tuple[str, ...] = ()
    ignore_file: str | None = None
    ignore_command: str | None = None
    remote: bool = False
    wrapper_adds_verb: bool = False  # `command` says `test` itself.


@dataclass(frozen=True)
class Stage:
    name: str
    kind: Literal["pytest", "run", "bazel", "gtest", "ctest", "scripts"] = "pytest"
    args: tuple[str, ...] = ()  # For its framework: the stage's, the mode's and the input's.
    exclude: tuple[str, ...] = ()  # Ids, or the files and classes above them. Bazel: targets.
    env: dict[str, str] = field(default_factory=dict)  # Values may refer to $OTHER variables.
    needs: tuple[str, ...] = ()
    allow_empty: bool = False
    may_fail: bool = False
    directory: str = ""  # Where it runs, from the job's working directory.
    timeout: float | None = None  # For a test, or for a whole command. None: not set by the user.
    reruns: int | None = None
    # GPUs
    gpus: int | Literal["all"] = 1  # For each worker.
    workers: int | None = None
    workers_per_card: int | float | Literal["partitions", "auto"] | None = None  # 0.5: one for two cards.
    arch: str | None = None
    min_gpus: int = 0
    skip_if_few_gpus: bool = False
    pin: Literal["rocr", "hip"] | None = None  # None: both variables carry the lease.
    # pytest
    multi_gpu_marked: bool | None = None  # The built-in stages keep only tests with, or without, the mark.
    lazy: bool = False
    isolate: Literal["worker", "file", "test"] = "worker"
    import_timeout: float | None = None
    shorten_hangs: bool = True
    never_stops: bool = False  # Not even when it is hopeless.
    ranks: int | None = None  # Processes in step, for each worker.
    # gtest, ctest and scripts
    paths: tuple[str, ...] = ()  # Glob patterns for the programs, or the build folder.
    # run
    command: str = ""
    junit: tuple[str, ...] = ()  # Glob patterns.
    # bazel
    bazel: BazelOptions = BazelOptions()

    @property
    def traits(self) -> Kind:
        return KINDS[self.kind]

    @property
    def holds_gpus(self) -> bool:
        return bool(self.gpus) and not self.bazel.remote

    @property
    def command_line(self) -> str:
        """What it runs, as the user gave it."""
        verb = () if self.bazel.wrapper_adds_verb else (*self.bazel.startup, "test")
        program = (*self.bazel.command, *verb) if self.kind == "bazel" else (self.kind,)
        return self.command or shlex.join([*program, *self.paths, *self.args])


@dataclass(frozen=True)
class Secret:
    slot: str  # The variable in which the value reaches rocm-ci, such as ROCM_CI_SECRET_1.
    env: str | None = None  # Gets the value, or the file's path when `file` is set too.
    file: str | None = None


@dataclass(frozen=True)
class JobPlan:
    name: str = DEFAULT_NAME
    mode: str = "default"
    stages: tuple[Stage, ...] = ()
    mode_stages: tuple[str, ...] = ()  # Names of all the mode's stages, those of other jobs included.
    shard: Shard | None = None
    only: tuple[str, ...] = ()  # Narrows every stage to these ids, or to the files and classes above them.
    narrowed: bool = False  # Flags or inputs left out tests that the config has.
    standalone: bool = False  # From `rocm-ci test`: no config, so the stage's settings are flags.
    # The environment
    python: str | None = None  # A version.
    interpreter: str | None = None  # From --python: used as it is.
    image: str | None = None  # It may refer to $VARIABLES until the job is placed.
    env: dict[str, str] = field(default_factory=dict)  # Values may refer to $OTHER variables.
    setup: str = ""
    build: str = ""
    wheels: tuple[str, ...] = ()  # Glob patterns for the wheels that `build` makes.
    install: str = ""
    secrets: tuple[Secret, ...] = ()
    sanitizer: Literal["address"] | None = None
    sanitizer_required: bool = False  # The user configured this mode, so uninstrumented code is a fault.
    asan_suppressions: str | None = None
    lsan_suppressions: str | None = None
    core_dumps: bool = False
    # GPUs
    require_gpus: bool = False
    check_gpu_use: bool = True
    probe: str | None = None
    probe_timeout: float = 60.0
    # The verdict
    known_issues: str | None = None  # A path.
    flaky_is_red: bool = False
    fail_on_new: bool = False
    max_new_skips: int | None = None
    allow_failure: bool = False
    artifacts: tuple[str, ...] = ()  # Glob patterns.
    notices: tuple[str, ...] = field(default=(), compare=False)  # About the config; not stored.

    @property
    def uses_environment(self) -> bool:
        """Whether anything needs the mode's Python and sanitizer. A job that only builds does."""
        return not self.stages or any(stage.traits.uses_environment for stage in self.stages)

    def job_id(self, attempt: int = 1) -> JobId:
        return JobId(self.name, self.mode, tuple(stage.name for stage in self.stages), self.shard, attempt)

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(json.dumps(asdict(self, dict_factory=_stored)))
        return data


def _stored(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        name: value
        for name, value in pairs
        if name != "notices"
        and (value or name not in _STORED_IF_SET or (name, value) == ("max_new_skips", 0))
    }
