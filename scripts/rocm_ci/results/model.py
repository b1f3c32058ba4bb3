"""The results of a run, as read from its journal. Every report renders these types."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from rocm_ci.config.identity import JobId
from rocm_ci.config.plan import Kind, kind_named

FORMAT = 1  # Of results.json and the history, to which keys may be added.
JOURNAL_FORMAT = 2  # Format 1 lacks some kinds of record and some fields, and needs no migration.
IMPORTED = "imported"  # The mode and the kind of stage of the tests that another tool ran.

Outcome = Literal[
    "passed", "failed", "error", "skipped", "xfailed", "xpassed", "flaky", "crashed", "timeout", "not-run"
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILURES = frozenset({"failed", "error", "crashed", "timeout"})
RED = FAILURES | {"not-run"}

Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e11)]  # Bounded, so that damage never reaches a report.
TestKey = tuple[str, int]  # A test within one stage: its id and its occurrence.


# A Bazel target, or a shard of one, as against one of its cases.
_TARGET = re.compile(r"(?:@[^/]*)?//(?:(?!::).)*(?:::shard \d+)?")


@dataclass(slots=True)
class Fault:
    """What a rule covers: one failed phase or subtest of an attempt, or its process's ending."""

    outcome: Outcome
    message: str = ""
    log: str | None = None  # Its own evidence. None: the attempt's log. Empty: it has only its message.
    own_files: bool = True  # False where other red cases left files in the same folder.


@dataclass(slots=True)
class Attempt:
    outcome: Outcome
    seconds: Seconds = 0.0
    started: Seconds = 0.0  # Seconds since the epoch; 0 when unknown.
    devices: tuple[str, ...] = ()
    worker: int | None = None  # Counts the stage's processes from 0.
    slot: int | None = None  # The lane that this worker and its replacements ran in.
    signal: str | None = None
    pid: int | None = None  # Of a process that crashed or hung.
    phase: str | None = None  # import, setup, call or teardown; or unfinished, if tests after it never ran.
    message: str = ""  # One line. For a skip, its reason.
    log: str | None = None  # Relative to the result folder, as `files` is.
    files: str | None = None  # A folder with what the test left in $ROCM_CI_TEST_DIR.
    location: tuple[str, int] | None = None  # The failing line, from `Execution.directory`.
    properties: tuple[tuple[str, str], ...] = ()
    shortened: bool = False  # It timed out under the shorter limit of a hanging family.
    experiment: bool = False  # Beyond the user's reruns: its pass counts only if the finding excuses.
    conclusive: bool = False  # No later pass makes up for this failure: a sanitizer's report.
    signature: str | None = None  # The known kind of failure that steered its retry.
    bystander: bool = False  # Another card's reset ended it, so any later attempt takes its place.
    faults: tuple[Fault, ...] = ()  # Empty where its one fault has the attempt's own message and log.
    status: int | None = None  # The exit status of the program that ran this case, if it is known.
    lazy: bool = False  # Its worker had imported only the files that it was handed.
    script_unfinished: bool = False  # The script of its stage stopped before its last command.

    @property
    def all_faults(self) -> tuple[Fault, ...]:
        return (self.faults or (Fault(self.outcome, self.message),)) if self.outcome in FAILURES else ()


@dataclass(slots=True)
class Finding:
    """What the retries of one test showed."""

    kind: Literal["reproducible", "device", "contention", "passed in a fresh process", "passed in place"]
    message: str
    excused: bool = False  # Its first card was drained, or shared at the time.
    neighbours: tuple[str, ...] = ()  # Tests that shared its card.
    predecessors: tuple[str, ...] = ()  # The last tests that ran before it in its process.


@dataclass(slots=True)
class StageRecord:
    name: str
    kind: str = "pytest"  # A key of `KINDS`, or imported.
    allow_empty: bool = False
    multi_gpu_default: bool = False  # The built-in stage that selects by the `multiaccelerator` mark.
    reproduce: tuple[str, ...] = ()  # A command line; the argument "{test}" stands for a test's id.
    env: dict[str, str] = field(default_factory=dict)  # As configured, without secrets.
    whole: bool = True  # False when a rerun runs only some of its tests.
    skipped: bool = False  # It was left out, since the runner has too few GPUs.
    started: Seconds = 0.0
    # Filled in as the stage's later records are read.
    ended: Seconds | None = None
    collection: tuple[int, int] | None = None  # Of a shard: the size and digest of all shards' tests.
    share: tuple[int, int] = (0, 0)  # The same of its own tests.
    gpu_seconds: dict[str, Seconds] = field(default_factory=dict)  # By the keys of GPU_TIME_USES.
    restart_seconds: Seconds = 0.0  # The part of start-up that replacement workers took.
    lazy: bool = False
    workers: tuple[int, bool] | None = None  # The count that `auto` came to, and whether it had settled.
    used_gpu: bool | None = None  # Whether it used the GPUs that it held, if that was watched.
    instrumented: bool | None = None  # Whether it loaded code built with the sanitizer, if that was watched.

    @property
    def traits(self) -> Kind:
        return kind_named(self.kind)


GPU_TIME_USES = ("tests", "start-up", "hangs", "retries", "idle")


@dataclass(slots=True)
class Execution:
    """One run or rerun of a job. It is the first record of its part of the journal."""

    id: JobId
    token: str  # Unique to this execution; its logs are under `logs/<token>/`.
    continues: str | None = None  # In a rerun, the token of the execution that it adds to.
    started: Seconds = 0.0
    commit: str | None = None
    image: str | None = None
    directory: str = ""  # Where the project's commands ran.
    repository: str = ""  # The root of its checkout.
    url: str | None = None  # Of the repository, where it is known.
    host: str = ""
    pid: int | None = None
    arch: str | None = None  # None on a host without GPUs.
    gpus: tuple[str, ...] = ()  # The host's, named as in `Attempt.devices`.
    flags: tuple[str, ...] = ()  # The inputs that a command needs to run one of its tests again.
    container_options: tuple[str, ...] | None = None  # Docker's. None: it was given no container.
    simulated: bool = False
    hash_seed: int | None = None
    seed: int = 0  # For plugins that shuffle tests.
    plan: dict[str, Any] | None = None  # The resolved `JobPlan`; None for imported results.
    rules: list[dict[str, Any]] = field(default_factory=list)  # The known issues in force.
    mode_stages: tuple[str, ...] = ()  # All stages of the mode, those of other jobs included.
    flaky_is_red: bool = False
    allow_failure: bool = False
    may_fail: tuple[str, ...] = ()  # The stages that are allowed to fail by themselves.
    old_is_red: bool = False  # It tests a branch itself, so `fail-on: new` does not apply.
    partial: str | None = None  # Why this can never be a gate's verdict.
    # Filled in as the job's later records are read.
    stages: list[StageRecord] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)  # Of ROCm, Python and key packages.
    labels: list[str] = field(default_factory=list)  # Qualifications that the verdict must carry.
    ended: Seconds | None = None


@dataclass(eq=False)
class Job:
    """A job with all its executions. The first says what was tested, and where."""

    first: Execution
    reruns: list[Execution] = field(default_factory=list)
    tests: list["TestResult"] = field(default_factory=list, repr=False)
    strict_stages: set[str] = field(default_factory=set)  # Those whose own arguments make `flaky` red.
    owes_coverage: bool = False  # Its threshold is yet to be judged.

    def __post_init__(self) -> None:
        self.id = self.first.id

    @property
    def executions(self) -> list[Execution]:
        return [self.first, *self.reruns]

    @property
    def stages(self) -> list[StageRecord]:
        """The stages of all its executions, in order."""
        return [stage for execution in self.executions for stage in execution.stages]

    def allows_failure(self, stage: str | None) -> bool:
        return self.first.allow_failure or stage in self.first.may_fail


@dataclass(slots=True)
class TestResult:
    __test__ = False

    id: str
    job: Job
    stage: str
    occurrence: int = 0
    path: str | None = None  # Relative to `Execution.directory`.
    line: int | None = None
    attempts: list[Attempt] = field(default_factory=list)
    outcome: Outcome = "not-run"
    finding: Finding | None = None
    unreached: bool = False  # It stands for a whole stage that never listed its tests.
    owed: bool = False  # Its result proves too little, as when its fixture was never torn down.
    # Filled in by triage.
    cause: str | None = None
    cause_key: str | None = None  # The same from run to run, while it fails in the same way.
    tolerated: bool = False
    waved_through: bool = False  # It is an old failure, and only new ones fail the check.
    waived: bool = False  # Rules ask to tolerate all its faults, even if they may not.

    @property
    def mode(self) -> str:
        return self.job.id.mode

    @property
    def red(self) -> bool:
        """Whether its outcome is red, tolerated or not; see `blocks`."""
        if self.outcome == "flaky":
            strict = self.job.first.flaky_is_red or self.stage in self.job.strict_stages
            return strict and any(attempt.outcome in FAILURES for attempt in own_attempts(self.attempts))
        return self.outcome in RED

    def stands_in(self, attempt: Attempt) -> bool:
        """Whether this failure stands for tests that did not run, as a file's or a dead program's does."""
        is_program = self.id == self.stage or bool(_TARGET.fullmatch(self.id))
        return attempt.phase in ("import", "unfinished") or (is_program and attempt.outcome != "failed")

    @property
    def excused(self) -> bool:
        """Whether rules tolerate its failure, or the gate passes it as old."""
        return self.tolerated or self.waved_through

    @property
    def blocks(self) -> bool:
        """Whether it fails the check."""
        return self.red and not self.excused and not self.job.allows_failure(self.stage)

    @property
    def decisive(self) -> Attempt | None:
        """The attempt that explains the outcome: the last failure, or else the last attempt."""
        if self.outcome in FAILURES or self.outcome == "flaky":
            failures = [attempt for attempt in own_attempts(self.attempts) if attempt.outcome in FAILURES]
            if failures:
                return next((attempt for attempt in failures if attempt.conclusive), failures[-1])
        return self.attempts[-1] if self.attempts else None


Severity = Literal["warning", "red", "unsound"]


@dataclass(slots=True)
class Problem:
    """A fault of no single test."""

    message: str
    severity: Severity = "red"
    log: str | None = None
    interruption: bool = False  # It only cut the run short, so running the rest makes up for it.
    job: Job | None = None
    stage: str | None = None

    @property
    def red(self) -> bool:
        return self.severity != "warning"

    @property
    def blocks(self) -> bool:
        return self.red and not (self.job and self.job.allows_failure(self.stage))


@dataclass(slots=True)
class Notice:
    """Worth knowing, but no fault."""

    message: str
    job: Job | None = None
    stage: str | None = None


@dataclass
class Results:
    folder: Path
    jobs: list[Job] = field(default_factory=list)
    executions: list[Execution] = field(default_factory=list)  # Those of all jobs, in the journal's order.
    tests: list[TestResult] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    merged: bool = False  # It was reported as a whole once, so no rerun may pass it off as one shard.

    @property
    def partial(self) -> str | None:
        return next((one.partial for one in self.executions if one.partial), None)

    @property
    def verdict(self) -> Literal["green", "red", "unsound"]:
        blocking = [problem for problem in self.problems if problem.blocks]
        if any(problem.severity == "unsound" for problem in blocking):
            return "unsound"
        return "red" if blocking or any(test.blocks for test in self.tests) else "green"


def totals(tests: Iterable[TestResult]) -> dict[str, int]:
    counts = Counter(test.outcome for test in tests)
    return {"total": counts.total(), **{outcome: counts[outcome] for outcome in OUTCOMES}}


def own_attempts(attempts: Sequence[Attempt]) -> Sequence[Attempt]:
    """The attempts without those that another card's reset ended, unless no other came of the test."""
    own = [attempt for attempt in attempts if not attempt.bystander]
    return own if any(attempt.outcome != "not-run" for attempt in own) else attempts


def final_outcome(attempts: Sequence[Attempt], excused: bool = False) -> Outcome:
    """A test's outcome from its attempts. After a failure only a real pass changes it, to `flaky`."""
    if len(attempts) > 1 and len(own := own_attempts(attempts)) < len(attempts):
        settled = final_outcome(own, excused)
        return "flaky" if settled == "passed" else settled
    outcome: Outcome = "not-run"
    for attempt in attempts:
        if attempt.conclusive:
            return attempt.outcome
        if attempt.outcome == "not-run":
            continue
        if attempt.outcome in FAILURES or (outcome not in FAILURES and outcome != "flaky"):
            outcome = attempt.outcome
        elif attempt.outcome in ("passed", "xpassed", "flaky") and (excused or not attempt.experiment):
            outcome = "flaky"
    return outcome
