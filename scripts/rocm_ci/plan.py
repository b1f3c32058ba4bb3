"""The resolved plan of one job, and its identity: what `config` makes of files and flags.

The plan is stored in the journal, so it never holds a secret's value, and a new field needs a default.
"""

import json
import shlex
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from rocm_ci.words import slug, some_of

_STAGES_IN_A_TITLE = 64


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
        named = 1 if len(self.stages) > _STAGES_IN_A_TITLE else _STAGES_IN_A_TITLE
        return f"{self.mode} ({some_of(self.stages, named)}{shard})"

    @property
    def artifact(self) -> str:
        shard = f"-{self.shard.number}of{self.shard.of}" if self.shard else ""
        checksum = zlib.crc32(json.dumps([self.mode, self.stages]).encode())
        return f"{artifact_prefix(self.name)}job-{slug(self.mode, 40)}{shard}-{checksum:08x}-{self.attempt}"


def artifact_prefix(name: str) -> str:
    """Begins every artifact name of one call, and of no other call: a slug holds no `+`."""
    return f"rocm-ci+{slug(name, 60)}+"


DEFAULT_TIMEOUT = 600.0
DEFAULT_RESULTS = "rocm-ci-results"
DEFAULT_NAME = "unit-tests"
DEFAULT_RULES = Path(".github/known-issues.yml")

# `to_json` gives these always, and any other field only where it is set, so that its digest lasts.
_ALWAYS_SHOWN = """
    name mode stages mode_stages shard only narrowed standalone python interpreter image env setup build
    wheels install secrets sanitizer sanitizer_required asan_suppressions lsan_suppressions core_dumps
    require_gpus check_gpu_use probe probe_timeout known_issues flaky_is_red allow_failure kind args exclude
    needs allow_empty timeout reruns gpus workers workers_per_card arch min_gpus multi_gpu_marked lazy
    isolate import_timeout shorten_hangs command junit bazel startup ignore_file ignore_command remote slot
    file
""".split()  # noqa: SIM905

VerdictSettings = dict[str, bool | int | float | str]  # By key of the config. `verdict.policy` reads them.


@dataclass(frozen=True)
class Traits:
    """What a framework can do. Code outside `frameworks` asks this, never a framework's name."""

    lists: bool = False  # It lists its tests before it runs any, so it can be sharded and rerun test by test.
    has_targets: bool = False  # Its tests run a target at a time. Once it has ended, a rerun can pick those.
    uses_environment: bool = True  # Its tests get the mode's Python and sanitizer, not their own.
    needs_pytest: bool = False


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
    kind: str = "pytest"  # Its framework's name.
    args: tuple[str, ...] = ()  # For its framework: the stage's, the mode's and the input's.
    exclude: tuple[str, ...] = ()  # Ids, or the files and classes above them. Bazel: targets.
    env: dict[str, str] = field(default_factory=dict)  # Values may refer to $OTHER variables.
    needs: tuple[str, ...] = ()
    allow_empty: bool = False
    may_fail: bool = False
    own_install: str = ""  # It follows the mode's, in a job that has no other stage.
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
    never_waits: bool = False  # For the GPUs, after a test.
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
    # Any other framework's own keys
    options: dict[str, bool | int | float | str | tuple[str, ...]] = field(default_factory=dict)

    # These follow from the framework and the fields above. The defaults are for `rocm-ci test`.
    traits: Traits = field(default=Traits(lists=True, needs_pytest=True), compare=False)
    program: tuple[str, ...] = field(default=(), compare=False)  # What gets `args`, if not `kind`.

    @property
    def holds_gpus(self) -> bool:
        return bool(self.gpus) and not self.bazel.remote

    @property
    def command_line(self) -> str:
        """What it runs, as the user gave it."""
        return self.command or shlex.join([*(self.program or [self.kind]), *self.paths, *self.args])


@dataclass(frozen=True)
class Secret:
    slot: str  # The variable in which the value reaches rocm-ci, such as ROCM_CI_SECRET_1.
    env: str | None = None  # Gets the value, or the file's path when `file` is set too.
    file: str | None = None


Place = tuple[str, str]  # A mode and a stage.


@dataclass(frozen=True)
class LeftOut:
    """A stage that the config has, and that `paths`, `ignore-paths` or `when` leaves out of this run."""

    mode: str
    stage: str
    why: str
    gpu_seconds: float | None = None  # What it took when it last ran. None: the history does not say.
    by_paths: bool = False  # So other runs of the same event have it.


@dataclass(frozen=True)
class JobPlan:
    name: str = DEFAULT_NAME
    mode: str = "default"
    stages: tuple[Stage, ...] = ()
    mode_stages: tuple[str, ...] = ()  # Names of all the mode's stages, those of other jobs included.
    left_out: tuple[LeftOut, ...] = field(default=(), compare=False)  # They are not in `mode_stages`.
    shard: Shard | None = None
    only: tuple[str, ...] = ()  # Every stage runs only these ids, or the tests under these files and classes.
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
    sanitizer_required: bool = False  # The user configured this mode, so uninstrumented code is an error.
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
    verdict: VerdictSettings = field(default_factory=dict)
    allow_failure: bool = False
    artifacts: tuple[str, ...] = ()  # Glob patterns.
    notes: tuple[str, ...] = field(default=(), compare=False)  # About the config.

    @property
    def uses_environment(self) -> bool:
        """Whether anything needs the mode's Python and sanitizer. A job that only builds does."""
        return not self.stages or any(stage.traits.uses_environment for stage in self.stages)

    @property
    def installs(self) -> tuple[str, ...]:
        """The mode's script, and then that of a stage with a job of its own."""
        return tuple(filter(None, [self.install, *(stage.own_install for stage in self.stages)]))

    @property
    def environment_name(self) -> str:
        """Jobs with the same one have the same packages."""
        return "".join([self.mode, *(f", {stage.name}" for stage in self.stages if stage.own_install)])

    @property
    def left_out_by_paths(self) -> set[str]:
        """The stages that another change would run, and on which the mode's checks may rest."""
        return {one.stage for one in self.left_out if one.by_paths}

    def without(self, left_out: Iterable[LeftOut]) -> "JobPlan":
        own = tuple(one for one in left_out if one.mode == self.mode and one.stage in self.mode_stages)
        names = {one.stage for one in own}
        return replace(
            self,
            stages=tuple(stage for stage in self.stages if stage.name not in names),
            mode_stages=tuple(name for name in self.mode_stages if name not in names),
            left_out=own,
        )

    def job_id(self, attempt: int = 1) -> JobId:
        return JobId(self.name, self.mode, tuple(stage.name for stage in self.stages), self.shard, attempt)

    def to_json(self) -> dict[str, Any]:
        """The plan as `rocm-ci plan` shows it, and as the workflow's record of a run hashes it."""
        data: dict[str, Any] = json.loads(json.dumps(self, default=_shown))
        settings = data.pop("verdict", {})
        if settings.pop("fail-on", None) == "new":
            data["fail_on_new"] = True
        return data | {key.replace("-", "_"): value for key, value in settings.items()}


def _shown(part: Any) -> dict[str, Any]:
    values = ((one, getattr(part, one.name)) for one in fields(part) if one.compare)
    return {one.name: value for one, value in values if value or one.name in _ALWAYS_SHOWN}


def differences(one: JobPlan | Stage, other: JobPlan | Stage) -> list[str]:
    """The names of the fields in which two plans, or two stages, differ."""
    names = (each.name for each in fields(one) if each.compare)
    return sorted(name for name in names if getattr(one, name) != getattr(other, name))


Condition = dict[str, Any]  # `config.rules` describes it.


class KnownIssue(Struct, frozen=True, omit_defaults=True):
    """One rule of the known-issues file."""

    name: str
    action: Literal["report", "tolerate", "skip"]
    when: Condition
    issue: str | None = None
    owner: str | None = None
    expires: str | None = None  # A date, as 2027-03-01.
