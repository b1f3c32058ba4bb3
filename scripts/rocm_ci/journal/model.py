"""The facts of a run, as read from its journal. `verdict` decides what they come to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocm_ci.errors import ProblemCode
from rocm_ci.journal.records import (
    FAILURES,
    OUTCOMES,
    Attempt,
    BaseTried,
    Comparison,
    Execution,
    Finding,
    GpuTime,
    Outcome,
    Severity,
    StageStart,
    TestKey,
    TestKind,
)


class StageRecord(StageStart):
    """One stage of one execution, with what its later records said."""

    ended: float | None = None
    collection: tuple[int, int] | None = None  # Of a shard: the size and digest of all shards' tests.
    share: tuple[int, int] = (0, 0)  # The same of its own tests.
    gpu_time: GpuTime | None = None
    workers: tuple[int, bool] | None = None  # The count that `auto` came to, and whether it had settled.
    built_instrumented: bool = False
    used_gpu: bool | None = None  # Whether it used the GPUs that it held, if that was watched.
    matched: frozenset[str] = frozenset()  # The names from `--test` for which it has tests.
    deselected: tuple[str, ...] = ()
    groups: list[list[TestKey]] | None = None  # None: it listed nothing, or its release did not record them.
    flaky_is_red: bool = False  # By its own arguments.
    ran_all_again: bool = False  # It ended, having run every test that the job's earlier executions had.


@dataclass(eq=False)
class Job:
    """A job with all its executions. The first says what was tested, and where."""

    first: Execution
    reruns: list[Execution] = field(default_factory=list)
    stages: list[StageRecord] = field(default_factory=list)  # Those of all its executions, in order.
    tests: list["TestResult"] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list, repr=False)  # The one that counts is last.
    base_tried: list[BaseTried] = field(default_factory=list, repr=False)
    coverage_due: bool = False  # Its threshold is yet to be judged.

    def __post_init__(self) -> None:
        self.id = self.first.id

    @property
    def executions(self) -> list[Execution]:
        return [self.first, *self.reruns]


@dataclass(slots=True, eq=False)
class TestResult:
    """One test of one job, with all its attempts."""

    __test__ = False

    id: str
    job: Job = field(repr=False)
    stage: str
    occurrence: int = 0
    path: str | None = None  # Relative to `Execution.directory`.
    line: int | None = None
    function: str = ""  # The id that it shares with the other cases of its test function, or else its own.
    kind: TestKind = "test"
    attempts: list[Attempt] = field(default_factory=list)
    outcome: Outcome = "not-run"
    finding: Finding | None = None
    must_rerun: bool = False  # Its result proves too little, as when its fixture was never torn down.
    no_cases: bool = False  # It is reported in place of its function's cases, whose list is empty.

    def __post_init__(self) -> None:
        self.function = self.function or self.id

    @property
    def mode(self) -> str:
        return self.job.id.mode

    @property
    def key(self) -> TestKey:
        return self.id, self.occurrence

    @property
    def failed_attempts(self) -> list[Attempt]:
        return [attempt for attempt in own_attempts(self.attempts) if attempt.outcome in FAILURES]

    @property
    def decisive(self) -> Attempt | None:
        """The attempt that explains the outcome: the last failure, or else the last attempt."""
        if (self.outcome in FAILURES or self.outcome == "flaky") and (failed := self.failed_attempts):
            return next((attempt for attempt in failed if attempt.conclusive), failed[-1])
        return self.attempts[-1] if self.attempts else None

    @property
    def ran_body(self) -> bool:
        """Whether the attempt that gave it its outcome got as far as the test itself."""
        if self.outcome in FAILURES and self.attempts and not self.attempts[-1].ran_body:
            return False  # A sick card fails a test before it can skip.
        outcomes = ("passed", "xpassed", "flaky") if self.outcome == "flaky" else (self.outcome,)
        return next((one.ran_body for one in reversed(self.attempts) if one.outcome in outcomes), False)

    @property
    def is_unrun_xfail(self) -> bool:
        return self.outcome == "xfailed" and not self.ran_body

    def hides_tests(self, attempt: Attempt) -> bool:
        """Whether this failure kept other tests from running, as a file's or a dead program's does."""
        died = self.kind == "program" and attempt.outcome != "failed"
        return died or attempt.phase in ("import", "unfinished")


@dataclass(frozen=True)
class Problem:
    """Something that went wrong, and is no single test's failure."""

    code: ProblemCode
    message: str
    severity: Severity = "red"
    job: Job | None = None
    stage: str | None = None
    log: str | None = None
    interruption: bool = False  # It only cut the run short, so running the rest makes up for it.

    @property
    def red(self) -> bool:
        return self.severity != "warning"


@dataclass(frozen=True)
class Note:
    """Worth knowing, though nothing went wrong."""

    message: str
    job: Job | None = None
    stage: str | None = None


@dataclass
class Results:
    """All that one journal holds. Its executions are in the journal's order, and are looked up by token."""

    folder: Path
    jobs: list[Job] = field(default_factory=list)
    executions: list[Execution] = field(default_factory=list)
    stages: dict[str, list[StageRecord]] = field(default_factory=dict)
    problems: dict[str, list[Problem]] = field(default_factory=dict)  # Also those that a rerun has mended.
    tests: list[TestResult] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    damaged_line: int | None = None  # The first that could not be read.
    all_shards: bool = False  # They are reported as a whole, so no shard may be missing.
    merged: bool = False  # Nor may a rerun pass them off as one shard.

    @property
    def partial(self) -> str | None:
        return next((one.partial for one in self.executions if one.partial), None)


@dataclass(frozen=True)
class Remaining:
    """What a rerun has left to run of one stage. By default, all of it."""

    only: set[TestKey] | None = None  # None: all that the stage selects.
    whole: bool = True  # Those are all its tests.
    red: frozenset[TestKey] = frozenset()
    begun: bool = False
    has_passes: bool = False  # Some of its tests work, whatever those that are left do.
    known: frozenset[str] | None = None  # If it was cut short, all its ids: its workers may have had more.
    groups: list[list[TestKey]] | None = None  # The tests that had to run in one process, if that is known.
    listed: frozenset[TestKey] = frozenset()  # All the tests that the job has had.


def totals(tests: Iterable[TestResult]) -> dict[str, int]:
    counts = Counter(test.outcome for test in tests)
    return {"total": counts.total(), **{outcome: counts[outcome] for outcome in OUTCOMES}}


def predecessors(test: TestResult, failure: Attempt) -> list[TestKey]:
    """All the tests that ran before one of a test's attempts in its process, in order."""
    if failure.worker is None:
        return []
    # Each execution counts its workers from 0 again.
    since = max((one.started for one in test.job.executions if one.started <= failure.started), default=0)
    ran = [
        (attempt.started, one.key)
        for one in test.job.tests
        if one.stage == test.stage
        for attempt in one.attempts
        if attempt.worker == failure.worker and attempt.started >= since
    ]
    keys = list(dict.fromkeys(key for _, key in sorted(ran, key=lambda entry: entry[0])))
    return keys[: keys.index(test.key)]


def current_attempts(attempts: Sequence[Attempt]) -> Sequence[Attempt]:
    """The attempts without those on older code, once the test has passed or failed on newer code."""
    if not attempts or not attempts[-1].revision:
        return attempts
    telling = (one for one in attempts if one.outcome not in ("skipped", "xfailed", "not-run"))
    newest = max((one.revision for one in telling), default=0)
    return [one for one in attempts if one.revision >= newest]


def own_attempts(attempts: Sequence[Attempt]) -> Sequence[Attempt]:
    """The attempts without those that another card's reset ended, unless no other came of the test."""
    attempts = current_attempts(attempts)
    own = [attempt for attempt in attempts if not attempt.bystander]
    return own if any(attempt.outcome != "not-run" for attempt in own) else attempts


def final_outcome(attempts: Sequence[Attempt], explained: bool = False) -> Outcome:
    """A test's outcome from its attempts. After a failure only a real pass changes it, to `flaky`."""
    attempts = current_attempts(attempts)
    if len(attempts) > 1 and len(own := own_attempts(attempts)) < len(attempts):
        settled = final_outcome(own, explained)
        return "flaky" if settled == "passed" else settled
    outcome: Outcome = "not-run"
    for attempt in attempts:
        if attempt.conclusive or attempt.suspects:
            return attempt.outcome
        if attempt.outcome == "not-run":
            continue
        if attempt.outcome in FAILURES or (outcome not in FAILURES and outcome != "flaky"):
            outcome = attempt.outcome
        elif (
            attempt.outcome in ("passed", "xpassed", "flaky") and (explained or not attempt.experiment)
        ) or (attempt.outcome == "xfailed" and explained):
            outcome = "flaky"
    return outcome
