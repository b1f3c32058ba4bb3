"""What every kind of stage is given."""

import os
import random
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Literal, Protocol

from rocm_ci.display import Display
from rocm_ci.environments.prepare import Environment
from rocm_ci.errors import CutShortError
from rocm_ci.gpus.leases import Lease, lease_environment
from rocm_ci.gpus.sysroot import KfdWatch
from rocm_ci.gpus.topology import Host
from rocm_ci.journal.history import History
from rocm_ci.journal.logs import GPU_CORE
from rocm_ci.journal.model import Remaining
from rocm_ci.journal.records import Attempt, ListedTest, TestKey
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobPlan, Stage
from rocm_ci.processes.commands import Stop
from rocm_ci.runner.gpu_use import GpuUse
from rocm_ci.runner.resets import Resets
from rocm_ci.scheduling.time_limits import LimitSettings
from rocm_ci.settings.values import expand, fill

# With a core limit of 0, ROCm 7 would live on after a GPU error, and not say which card had it.
KEEP_ABORTING = "HIP_SKIP_ABORT_ON_GPU_ERROR"
_LEAST_SPACE = 64 * 1024
# Jobs that share a host begin at different places.
_PORTS = islice(cycle(range(20_000, 29_000)), random.randrange(9_000), None)


def _free_port() -> int:
    """A port for the ranks of one worker. It is below those that the kernel hands out, so it stays free."""
    for port in islice(_PORTS, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            break
    return port


Age = Literal["new", "old", "known flake"]


class Rules(Protocol):
    """The judgements that running needs of the known issues and the history."""

    may_skip: bool
    may_tolerate: bool

    def skipped_by(self, test: ListedTest) -> str | None:
        """The name of the rule that skips this test."""

    def tolerates(self, stage: str, test: ListedTest, attempt: Attempt) -> bool:
        """Whether rules cover every failure of an attempt whose logs are saved."""

    def failed_before(self, stage: str, test: ListedTest) -> bool:
        """Whether `fail-on: new` would let the test pass if it failed as it did before."""

    def awaits_base(self, stage: str, test: ListedTest) -> bool:
        """Whether a failure of the test would still have to be tried on the base."""

    def age_of(self, stage: str, test: ListedTest, attempt: Attempt) -> Age:
        """What `fail-on: new` makes of such a failed attempt."""


@dataclass
class JobCards:
    """What a job knows of its cards' health."""

    out_of_use: set[str] = field(default_factory=set)
    probed: set[str] = field(default_factory=set)  # They passed their probe before this stage.


@dataclass
class PytestState:
    """What pytest does once for a session, and so a job does once for all of its pytest stages."""

    coverage_files: list[Path] = field(default_factory=list)  # From pytest-cov, one for each worker.
    coverage: Callable[[], None] | None = None  # Reports pytest-cov's figure.
    judges_coverage: bool = False  # This execution runs all of the mode's tests.
    junit_paths: dict[str, Path] = field(default_factory=dict)  # By stage: pytest's --junitxml.
    misused: bool = False  # pytest refused its arguments.


@dataclass(kw_only=True)
class StageContext:
    """All that a stage needs of its job.

    A stage that sees `stop.reason` just returns, and one that cannot go on raises `UnsoundError`. The job
    records either as a problem.
    """

    plan: JobPlan
    stage: Stage
    journal: Journal
    display: Display
    stop: Stop
    host: Host
    project: Environment
    scratch: Path  # The stage's own; removed when the job ends.
    rules: Rules
    cards: JobCards = field(default_factory=JobCards)
    pytest: PytestState = field(default_factory=PytestState)
    history: History = field(default_factory=History)
    left: Remaining = field(default_factory=Remaining)  # In a rerun, what is left of the stage.
    leases: list[Lease] = field(default_factory=list)  # One for each worker, on healthy cards only.
    backwards: bool = False  # The tests are handed out last first.
    had_fault_or_hang: bool = False  # So its results are worth reading for runs with kernels serialised.
    in_doubt: list[TestKey] = field(default_factory=list)  # Tests whose retry after a reset was not made.

    watch: KfdWatch | None = None
    resets: Resets = field(init=False)
    gpu_use: GpuUse = field(init=False)

    def __post_init__(self) -> None:
        self.resets = Resets(self.host)
        self.gpu_use = GpuUse(self.host, self.journal)

    @property
    def has_real_gpus(self) -> bool:
        return self.stage.holds_gpus and bool(self.host.gpus) and not self.host.simulated

    @property
    def watches_gpu(self) -> bool:
        """Whether the stage must show that it used its GPUs."""
        return self.has_real_gpus and self.plan.check_gpu_use

    @property
    def directory(self) -> Path:
        """Where the stage's processes run."""
        return Path(os.path.realpath(Path(self.journal.execution.directory, self.stage.directory)))

    @property
    def paths(self) -> list[str]:
        """The stage's folder or patterns, with their variables filled in. An unset one stays, to be named."""
        return [fill(path, self.variables(""), keep_unset=True) for path in self.stage.paths]

    def limits(self, flag: float | None, stage: float | None) -> LimitSettings:
        """The tests' time limits. A rerun gives those that were cut short their full time."""
        return LimitSettings(
            flag, stage, self.project.time_factor, self.stage.shorten_hangs and not self.left.red
        )

    def note_gpu_use(self, counts: bool = True) -> None:
        """Notes whether a GPU was opened since the last call, unless that was no test's doing."""
        if self.watch and (opened := self.watch.opened()) is not None and counts:
            self.gpu_use.opened = self.gpu_use.opened or opened

    def check_space(self) -> None:
        """Raises if a temporary folder is full: output is then lost, and no test is to blame for failing."""
        own = {**self.project.configured, **self.stage.env}.get("TMPDIR") or self.project.env.get("TMPDIR")
        for folder in filter(None, [self.scratch.parent.parent, own]):
            with suppress(OSError):
                disk = os.statvfs(folder)
                no_room = disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_SPACE
                if no_room or (disk.f_files and not disk.f_favail):
                    raise CutShortError(
                        f"No space is left in the temporary folder {folder}. "
                        "Free some, or set TMPDIR to a larger disk."
                    )

    def variables(self, test_dir: Path | str) -> dict[str, str]:
        """The project's variables, with the config's and the stage's."""
        env = {**self.project.env, "ROCM_CI_STAGE": self.stage.name, "ROCM_CI_TEST_DIR": str(test_dir)}
        env.setdefault(KEEP_ABORTING, "0")
        env |= expand(self.project.configured, env)
        return env | expand(self.stage.env, env)

    def environment(
        self, lease: Lease, test_dir: Path, reports: Path, sanitizer_to_terminal: bool = False
    ) -> dict[str, str]:
        """The whole environment of a test process. `reports` is where a sanitizer writes."""
        for folder in (test_dir, reports):
            folder.mkdir(parents=True, exist_ok=True)
        env = {"PYTHONFAULTHANDLER": "1", **self.variables(test_dir)}  # A child that dies leaves its stack.
        if "MASTER_PORT" not in env:
            env["MASTER_PORT"] = str(_free_port())
        if self.plan.core_dumps:
            env.setdefault("HSA_COREDUMP_PATTERN", f"{str(test_dir).replace('%', '%%')}/{GPU_CORE}%p")
        env |= self.project.test_env(reports, env)
        if sanitizer_to_terminal and self.project.sanitizer:
            env["ASAN_OPTIONS"] += ":log_path=stderr"
        return lease_environment(self.host, lease, env)
