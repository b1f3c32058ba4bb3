"""What a framework of test binaries must provide: how to list their cases, and how to follow one process."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rocm_ci.environments.sanitizer import take_reports
from rocm_ci.frameworks.binaries.stacks import with_names
from rocm_ci.frameworks.launcher import Launcher
from rocm_ci.journal.records import Attempt, SharedFixture
from rocm_ci.processes.process import Process, describe_status, signal_behind, signal_name
from rocm_ci.runner.executor import RawResult, announced_gpu_error, section
from rocm_ci.scheduling.cases import Case


@dataclass(frozen=True)
class Names:
    """The cases of one binary."""

    digest: int
    positions: dict[str, int]  # By id, in the order in which the binary runs them.
    repeated: dict[str, int]  # How many cases have each of the ids that several have. They count as one.


@dataclass(eq=False)
class Binary:
    """A test program as one stage starts it, and what the stage has learnt of it."""

    name: str  # Begins the ids of its cases.
    dialect: "Dialect"
    program: Sequence[str]  # With any launcher before it.
    args: Sequence[str]
    cwd: Path
    environment: Callable[[dict[str, str]], dict[str, str]] = dict
    timeout: float | None = None  # For each case, if the stage's does not apply.
    start_seconds: float = 0.0  # What its listing took.
    cases_run: int = 0
    seconds_run: float = 0.0
    parts: dict[int, int] = field(default_factory=dict)  # The size of each share that it can pick by itself.
    cannot: set[str] = field(default_factory=set)  # Ways of choosing or following cases that have failed.
    refusal: str = ""  # Why its cases cannot be chosen at all.

    @cached_property
    def ranks(self) -> int:
        """How many its launcher says that it starts. 0 if it does not say."""
        found = re.search(r"(?:^| )(?:--?np?|--ntasks)[ =]?(\d+)", " ".join(self.program[:-1]))
        return int(found[1]) if found else 0

    def name_of(self, case: Case) -> str:
        return case.key[0][len(self.name) + 2 :]


class Dialect(ABC):
    """One framework's way of talking to its binaries."""

    can_share = False  # A binary can run every Nth of its cases, with no list of their names.

    @abstractmethod
    def list_command(self, binary: Binary, file: Path) -> list[str]: ...

    @abstractmethod
    def read_list(self, file: Path) -> Iterator[str]:
        """The names in the file that `list_command` wrote. It raises `ValueError` if that is not whole."""

    @abstractmethod
    def command_for(self, binary: Binary, name: str, report: Path) -> list[str]:
        """Runs one case for a person, and writes JUnit to `report`."""

    @abstractmethod
    def batch(self, worker: Launcher, binary: Binary, names: Names, cases: Sequence[Case]) -> "Batch":
        """A process, not yet started, for as many of the first of these cases as it can be told of."""

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        return env

    def is_off(self, binary: Binary, name: str) -> bool:
        """Whether the binary lists this case, but will not run it."""
        return False

    def function_of(self, name: str) -> str:
        """What the cases of one test function have in common, if this is one."""
        return ""


class HandBackError(Exception):
    """The process will not run the case in hand, so a new one must."""


class Batch(ABC):
    """One process of a binary, and the cases that it has yet to answer for."""

    def __init__(self, worker: Launcher, binary: Binary, names: Names, cases: Sequence[Case]) -> None:
        self.worker, self.binary, self.names, self.cases = worker, binary, names, deque(cases)
        self.folder = worker.test_dir.parent

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def result(self) -> RawResult | None:
        """That of the first of `cases`, if it has one by now. The last case waits for the process's end."""

    def quick_passes(self) -> list[float]:
        """Takes the first cases that have plainly passed, but never the last. Returns their seconds."""
        return []

    def close(self) -> None:  # noqa: B027 - Not every one holds anything.
        """Frees what it holds."""

    def launch(self, argv: Sequence[str], more: dict[str, str] | None = None) -> Process:
        binary = self.binary
        env = binary.dialect.environment(binary.environment(self.worker.environment())) | (more or {})
        self.note_teardown(due=True)
        return self.worker.launch(argv, env, binary.cwd)

    def note_teardown(self, due: bool) -> None:
        """Only the process's end shows that what its cases share was torn down."""
        self.worker.context.journal.write(SharedFixture(self.worker.number, self.binary.name, due))

    def refuse(self, why: str) -> HandBackError:
        refuse(self.worker, self.binary, why)
        return HandBackError()

    def lost(self, text: str, when: str, phase: str, report: str = "") -> RawResult:
        return lost(self.worker, self.binary, text, when, phase, report)


CHANGES_ITS_LIST = (
    "has other cases each time that it starts. If it draws them at random, give it a fixed seed in `args`"
)


def refuse(worker: Launcher, binary: Binary, why: str) -> None:
    """Gives a binary up, and says so once."""
    if not binary.refusal:
        binary.refusal = f"{binary.name} {why}. Or run it whole, in a `scripts` stage."
        worker.context.journal.problem("collection", binary.refusal)


def lost(worker: Launcher, binary: Binary, text: str, when: str, phase: str, report: str = "") -> RawResult:
    """The result of a process that died or hung, with all that it left."""
    process, text, report = worker.process, with_names(text), with_names(report)
    assert process
    reported = Attempt("crashed", worker.waited, phase=phase, pid=process.pid)
    raw = RawResult(
        reported, report=report or take_reports(worker.reports), left_files=True, breaks_process=True
    )
    if worker.hang:
        worker.hang.end(raw, f"{binary.name} timed out {when}")
    else:  # A launcher exits with 128 and the number of its rank's signal.
        reported.signal = (
            signal_behind(process.status or 0) if binary.program[1:] else signal_name(process.status)
        )
        raw.death = f"{binary.name} {describe_status(process.status)} {when}"
    if reported.signal == "SIGABRT" and not report:
        text = announced_gpu_error(worker.output, text) + text
    raw.log += section("Output", text.removesuffix(report))
    return raw
