"""What the scheduler is told, and the commands that it gives."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from rocm_ci.journal.records import Outcome
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.time_limits import LimitSettings


@dataclass(frozen=True)
class Policy:
    """How a stage wants its tests run."""

    limits: LimitSettings = LimitSettings()  # noqa: RUF009 - It is frozen.
    isolate: str = "worker"  # What gets a fresh process: a worker, a file or a test.
    maxfail: int = 0  # So many red tests halt the stage. 0: none do.
    probes: bool = False  # A card can be probed after a device's fault.
    prefetches: bool = True  # Workers may run ahead through quick tests.
    stand_by: bool = True  # An idle worker stays, in case another card's skip must be confirmed.
    one_process: bool = False  # The tests run as they are given, with no retry, until their process ends.
    stops_if_hopeless: bool = False
    batches: bool = False  # A process is told all its tests as it starts.
    process_per_test: bool = False  # A worker launches a process for each test.

    @property
    def pools_tests(self) -> bool:
        """Whether any tests may come to run in one process."""
        return self.isolate == "worker" and not self.batches and not self.process_per_test


@dataclass(slots=True, eq=False)
class PlannedAttempt:
    """One attempt to be made. All but the first get a fresh process, unless they are `in_place`.

    A `same card` retry runs on `cards`, a `device` retry avoids them, and a `contention` retry runs alone on
    its card. A `control` is no attempt of its test: it is evidence on `cards`, or comes before a retry.
    A first attempt that another card's reset ended is made `again`.
    """

    case: Case
    kind: Literal["first", "rerun", "same card", "device", "contention", "control", "again"] = "first"
    cards: frozenset[str] = frozenset()
    extra: bool = False  # Beyond the reruns that the user asked for.
    number: int = 1
    event: object = None  # The reset that led to a `device` retry. All of one reset's are one strike.
    controlled: bool = False  # Other causes are ruled out, so a pass is evidence for what its kind blames.
    alone: bool = False  # It has its card to itself, where no neighbour's reset can end it.
    # A test of a group is retried at once in its process, or else with the group in a new one.
    in_place: bool = False
    before: tuple[Case, ...] = ()  # Earlier tests of its group or its process, which run again as controls.
    after: tuple[Case, ...] = ()  # Its group's later tests, which wait for it.
    avoids: frozenset[str] = frozenset()  # Cards on which the tests `before` it did not get through.
    shares: bool = False  # It follows an ordinary failure, so other such reruns may have its process too.
    serves: "PlannedAttempt | None" = None  # In such a control, the retry that it is run for.

    @property
    def is_first(self) -> bool:
        """Whether the test has no result of its own yet."""
        return self.kind in ("first", "again")

    @property
    def doubts_last_result(self) -> bool:
        """Whether it follows an attempt that a card or a reset may have ended, and not the test."""
        return self.kind in ("same card", "device", "again")

    @property
    def is_for_a_group(self) -> bool:
        return bool(self.case.groups or self.after) and self.kind != "control"

    @property
    def brings_its_group(self) -> bool:
        """Whether `before` gets its group's earlier tests as it begins. An experiment has its own."""
        return self.is_for_a_group and not (self.in_place or (self.kind == "contention" and self.controlled))

    @property
    def needs_whole_card(self) -> bool:
        return self.alone or self.kind == "contention"


class AttemptSummary(NamedTuple):
    """What the scheduler needs to know of a finished attempt."""

    outcome: Outcome
    seconds: float = 0.0
    blame: str = "test"  # Its signature's.
    hardware: bool = False  # Its signature is one that no test can cause.
    breaks_process: bool = False  # Its process is dead, or unusable.
    may_rerun: bool = True
    tolerated: bool = False  # Known issues cover its failures.
    old: bool = False  # It fails as it did before, and only new failures fail the check.
    known_flake: bool = False  # Likewise, but a commit that failed so has also passed.
    reason: str = ""  # Why it was not run.
    absent: bool = False  # This worker does not have the test.
    began: bool = True  # It got past its set-up.
    fatal_cause: str = ""  # What killed or hung its process, or left it unusable.
    event: object = None  # The reset that ended it.
    card: str | None = None  # The card that was reset.
    bystander: bool = False  # That was none of its own.

    @property
    def is_its_own(self) -> bool:
        return not (self.bystander or self.absent)


class Start(NamedTuple):
    slot: int
    is_replacement: bool


class Run(NamedTuple):
    slot: int
    planned: PlannedAttempt
    following: tuple[Case, ...]  # Next in line from the same file. They tell pytest which fixtures to keep.
    prefetch: int  # How many of those it may go on to unasked, while they pass.
    last: bool  # No ordinary work is left for any worker to take.
    share: int = 0  # Of the tests that are left, how many would fall to each worker.
    one_process: bool = False  # A batch must take all that follow.


class Finish(NamedTuple):
    """Let the worker tear down and exit."""

    slot: int


class Abandon(NamedTuple):
    """Kill a replacement that is still starting, now that nothing is left for it."""

    slot: int


class Settle(NamedTuple):
    """The test gets no further attempt."""

    case: Case
    failed: bool
    accepted: bool = False  # Its failure is tolerated or old.


class Withdraw(NamedTuple):
    """Take back these tests' last results, which prove too little. They will run again."""

    cases: tuple[Case, ...]


class Probe(NamedTuple):
    card: str


class TakeOutOfUse(NamedTuple):
    card: str
    witnesses: tuple[Case, ...]  # Tests that failed there and passed elsewhere. None, if its probe failed.
    difference: str = ""  # Or else how it differed from another card.


Command = Start | Run | Finish | Abandon | Settle | Withdraw | Probe | TakeOutOfUse
