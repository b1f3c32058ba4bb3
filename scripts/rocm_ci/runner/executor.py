"""What a framework gives the runner: an executor that starts workers, and the results that they report."""

import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

from rocm_ci.environments.sanitizer import summary
from rocm_ci.events.reader import signature_of
from rocm_ci.gpus.leases import Lease
from rocm_ci.journal.imported import ImportedTest
from rocm_ci.journal.records import Attempt, Failure, Severity
from rocm_ci.journal.writer import Journal
from rocm_ci.processes.commands import TICK
from rocm_ci.processes.process import Output, Process
from rocm_ci.processes.stacks import StackDump
from rocm_ci.runner.selection import Listing, Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import PlannedAttempt, Run
from rocm_ci.scheduling.time_limits import Limit
from rocm_ci.signatures import Signature, find_all
from rocm_ci.text import clip
from rocm_ci.words import duration

_SECTION_LIMIT = 96 * 1024  # So that no one part of a log crowds out the others.
_LOOK_BACK = 2**16  # Bytes of output.


@dataclass(slots=True)
class RawResult:
    """What an executor saw of an attempt."""

    reported: Attempt  # The framework's own account, which stands unless one of the next three overrules it.
    log: str = ""
    death: str = ""  # How its process died, as a sentence.
    hang: str = ""  # Likewise for a time limit.
    earlier: str = ""  # What was shown before such an end, and is no evidence of it.
    report: str = ""  # A sanitizer's.
    error: str = ""  # What an expected failure raised, which may still have left its process unusable.
    may_rerun: bool = True
    left_files: bool = False  # In $ROCM_CI_TEST_DIR.
    goes_on: bool = False  # Its worker has begun the next of its prefetched tests.
    is_program: bool = False  # It runs tests by itself, so its log is whole and it may have `cases`.
    cases: Sequence[ImportedTest] | None = None
    failures: list[tuple[Failure, str]] = field(default_factory=list)  # Each with its text, if `log` is not.
    declined: bool = False  # It is expected to fail and so was not run, which is as good as a skip.
    breaks_process: bool = False  # Its worker can take no further test.
    keeps_worker: bool = False  # It had its own process, so no error of it harms what its worker holds.
    reports: str = ""  # The framework's own, for a `Listener`.
    is_void: bool = False  # Its process may have seen no GPU, so another attempt takes its place.
    start_seconds: float = 0.0  # What starting its process took.
    absent: bool = False  # This worker does not have the test, though another has.
    cut_needlessly: bool = False  # By us, so it is not recorded and is made again.


def attempt_of(raw: RawResult) -> tuple[Attempt, str]:
    """The attempt and its log. A sanitizer's report outweighs a hang, and a hang a death."""
    attempt, log = raw.reported, raw.log
    if raw.report and not raw.is_program and not (raw.hang or raw.death):
        own = raw.failures or [(failure, log) for failure in attempt.all_failures]
        raw.failures = own and [(Failure("failed", summary(raw.report)), raw.report), *own]
    lost = raw.hang or raw.death
    if lost:
        attempt.outcome, attempt.message = "timeout" if raw.hang else "crashed", lost
    attempt.raised = () if lost or raw.report else attempt.raised
    attempt.conclusive |= bool(raw.report)
    attempt.never_ran |= raw.declined or raw.absent
    if raw.is_program:
        if raw.report:
            attempt.outcome, attempt.message = "crashed", summary(raw.report)
    elif lost:
        attempt.message += f": {summary(raw.report)}" if raw.report else ""
        log = f"{attempt.message}\n{section('Sanitizer report', raw.report)}{log}"
        if raw.earlier:
            raw.failures = [(Failure(attempt.outcome, attempt.message), log), *raw.failures]
        log += section("Before that", raw.earlier)
    elif raw.report:  # The error was in a child process, or the sanitizer was told to go on.
        attempt.outcome, attempt.message = "failed", summary(raw.report)
        log = f"{raw.report}\n{log}"
    return attempt, log


def section(title: str, text: str) -> str:
    return f"--- {title} ---\n{clip(text, _SECTION_LIMIT).rstrip()}\n" if text.strip() else ""


def announced_gpu_error(output: Output, own: str) -> str:
    """The line of a process's output that explains its abort, if the last test's `own` output does not.

    The runtime prints and aborts in a thread of its own, so tests may end between the two.
    """
    if ends_on_gpu(signature_of(own)):
        return ""
    text = output.text(max(output.size() - _LOOK_BACK, 0))
    hits = (hit.position for hit in find_all(text) if ends_on_gpu(hit.signature))
    if (at := max(hits, default=None)) is None:
        return ""
    return text[text.rfind("\n", 0, at) + 1 :].partition("\n")[0] + "\n"


def ends_on_gpu(signature: Signature | None) -> bool:
    if not signature or signature.effect != "dies":
        return False
    return signature.late or signature.kind in ("gpu-memory-fault", "gpu-hang")


def record_failed_start(journal: Journal, devices: Sequence[str], message: str, log: str) -> None:
    """It is red, unless the card failed: that is not the project's doing, and no test was on it."""
    signature = signature_of(log)
    severity: Severity = "warning" if signature and signature.blame == "device" else "red"
    place = f" on GPU {','.join(devices)}" if devices else ""
    journal.problem("worker", f"A worker{place} failed to start. {message}", severity, log)


class Ready(NamedTuple):
    """The worker can take a test. One whose tests may depend on its card gives a `ListingSummary` instead."""


class Halt(NamedTuple):
    """The framework wants no further test to begin."""

    reason: str


class ListingSummary(NamedTuple):
    """The worker knows its tests. The runner may call `list_tests`, and then makes it ready."""

    size: int
    digest: int | None  # Of the ids and groups. None if the worker left files out, and cannot be compared.
    unlisted: list[Unlisted]
    can_list: bool = True
    grouping: int = 0  # Grows with its groups: for each test that is in one, the size of that group.

    @property
    def identity(self) -> object:
        return self.size, self.digest, frozenset((entry.id, entry.attempt.outcome) for entry in self.unlisted)


class SeesNoGpu(NamedTuple):
    """The worker's runtime has started, and found no GPU."""


Event = ListingSummary | Listing | Ready | RawResult | Halt | SeesNoGpu


class State(Enum):
    STARTING = auto()
    IDLE = auto()
    TESTING = auto()
    PREPARING = auto()  # It holds a test, but does work that is no part of it, such as an import.
    FINISHING = auto()
    OVERDUE = auto()  # Its stacks are taken, and then it is killed. Nothing that it says counts any more.
    DISMISSED = auto()  # We kill it for a reason of our own, so its end is no crash.


@dataclass
class Hang:
    limit: Limit
    seconds: float
    stacks: StackDump
    asked_at: float | None = None  # When it was asked for its own stacks.

    def end(self, raw: RawResult, timed_out: str) -> None:
        """Makes this the result's cause, with the stacks first in its log. `timed_out` begins the message."""
        raw.reported.seconds, raw.reported.shortened = self.seconds, self.limit.shortened
        raw.hang = (
            f"{timed_out} after {duration(self.limit.seconds)} ({self.limit.reason}){self.stacks.odd_one}"
        )
        raw.log = section("Stacks at the time limit", self.stacks.text) + raw.log


class Flood(Hang):
    """A process is ended for printing too much. It goes the way of a hang, but has a cause of its own."""

    def __init__(self, most: int, seconds: float) -> None:
        super().__init__(
            Limit(seconds, f"its output exceeded the limit of {most >> 20:,} MiB"), seconds, StackDump(None)
        )

    def end(self, raw: RawResult, timed_out: str) -> None:
        raw.reported.seconds, raw.reported.conclusive = self.seconds, True
        when = re.split("[Tt]imed out", timed_out, maxsplit=1)[-1]
        raw.death = f"Stopped by rocm-ci{when}, since {self.limit.reason}"


class Worker(ABC):
    """Holds a slot's lease and runs its tests. The states are the runner's, and a subclass does the rest."""

    def __init__(self, number: int, slot: int, lease: Lease, home: Path) -> None:
        self.number, self.slot, self.lease = number, slot, lease
        self.devices = tuple(map(str, lease.devices))
        self.place = f"GPU {','.join(self.devices)}" if self.devices else f"CPU worker {slot}"
        self.test_dir, self.reports = home / "files", home / "reports"
        self.process: Process | None = None
        self.state = self.doing = State.STARTING  # `doing` stays what it was when it is overdue or dismissed.
        self.launched = self.since = time.monotonic()  # `since` is when its present wait began.
        self.planned: PlannedAttempt | None = None  # The attempt in hand.
        self.began = 0.0  # When that began.
        self.hang: Hang | None = None
        self.in_fixtures = False  # It is in a part of its test that the test's own limit does not cover.
        self.failed_outside_tests = False  # It ended with no test to blame, as the next one may well do.
        self.lost_teardowns: set[Case] = set()  # Tests whose shared fixtures another card's reset cut off.

    @property
    def waited(self) -> float:
        return 0.0 if self.state is State.IDLE else time.monotonic() - self.since

    @property
    def batched(self) -> int:
        """How many tests its process was told of after the one in hand, and so cannot give back."""
        return 0

    @property
    def waits_for_gpu(self) -> bool:
        """Whether its test is over but for the kernels that it launched."""
        return False

    @property
    def waits_after_tests(self) -> bool:
        """Whether each test's kernels have ended before the next test begins."""
        return False

    def enter(self, state: State) -> None:
        self.state, self.since = state, time.monotonic()
        self.doing = state

    def begin(self, planned: PlannedAttempt | None, began: float) -> None:
        self.planned, self.began, self.hang = planned, began, None
        self.enter(State.TESTING)

    def rest(self) -> None:
        self.planned = None
        self.enter(State.IDLE)

    def finish(self) -> None:
        """Lets the worker tear down and exit. A test in hand goes back to the scheduler."""
        self.planned = None
        self.enter(State.FINISHING)

    def dismiss(self) -> None:
        self.state = State.DISMISSED
        if self.process:
            self.process.kill()

    def time_out(self, limit: Limit) -> None:
        self.hang = Hang(limit, self.waited, StackDump(self.process.pid if self.process else None))
        self.state = State.OVERDUE

    def flood(self) -> Flood | None:
        """What ends it, if it has printed more than one test may."""
        return None

    def stop_flood(self, flood: Flood) -> None:
        assert self.process
        self.hang, self.state = flood, State.OVERDUE
        self.process.kill()

    def end_overdue(self) -> None:
        """Takes the next step in ending a hang: stacks from outside, then from inside, then the kill."""
        assert self.hang and self.process
        if self.hang.asked_at is None:
            if self.hang.stacks.done:
                self.ask_for_stacks()
                self.hang.asked_at = time.monotonic()
        elif time.monotonic() >= self.hang.asked_at + TICK:
            self.process.kill()

    def blame_no_test(self, journal: Journal, raw: RawResult) -> None:
        """Journals an end of its process that no test explains."""
        attempt, log = attempt_of(raw)
        journal.problem("worker", f"{attempt.message} (worker on {self.place}).", log=log)

    @abstractmethod
    def run(self, order: Run) -> None:
        """Starts the order's test. `begin` has been called."""

    @abstractmethod
    def hear(self) -> Iterator[Event]:
        """What has happened since the last call. The runner deals with each before it asks for the next."""

    @abstractmethod
    def has_ended(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    def list_tests(self) -> Listing | None:
        """The tests behind its `ListingSummary`, or None if they will follow as an event."""
        return None

    def descriptors(self) -> list[int]:
        """What to wait on besides its process."""
        return []

    def quick_passes(self) -> list[float]:
        """Takes its batch's plain passes so far, from the test in hand on. Returns their seconds."""
        return []

    def recall(self) -> int:
        """Takes back the prefetched tests that it has not begun, and returns how many."""
        return 0

    def ask_for_stacks(self) -> None:  # noqa: B027 - Not every process can tell its own.
        """Has the process print its own stacks."""

    def account_for_end(self) -> RawResult | None:
        """The result of the test that died with the worker. Call it once that has ended and been heard."""
        return None

    def interrupted(self) -> RawResult | None:
        """What is known of the test in hand when the run is cancelled."""
        return None


class Listener(Protocol):
    """Hears a stage's tests as they are settled."""

    def selected(self, cases: Sequence[Case], unlisted: Sequence[Unlisted]) -> None: ...

    def settled(self, case: Case, results: Sequence[RawResult]) -> None: ...


class Executor(ABC):
    """Starts a stage's workers. The first `Listing` from one says what runs, and later ones add to it."""

    @property
    def overhead_limit(self) -> float:
        """The seconds that a worker gets for whatever is no test."""
        return math.inf

    @abstractmethod
    def start(self, slot: int, is_replacement: bool) -> Worker: ...

    def conclude(self) -> None:  # noqa: B027 - Most journal their problems as they happen.
        """Records the problems that no test explains. It raises if no worker could list the tests."""

    def close(self) -> None:  # noqa: B027 - Most hold nothing that their workers do not.
        """Frees what it holds."""
