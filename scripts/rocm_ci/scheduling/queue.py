"""The slots, and the tests that wait for a first attempt: in a common pool, or lined up for one slot."""

from collections import deque
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice, takewhile
from typing import NamedTuple

from rocm_ci.scheduling.cases import Case, Unit, in_running_order, units_of, weigh, weight
from rocm_ci.scheduling.messages import PlannedAttempt

NAMED_TESTS = 10
WORTH_SHARING = 0.25  # Seconds. A shorter wait does not pay for splitting a file.
# A worker that waits for each order runs quick tests at a third of its speed, so it gets this much ahead.
PREFETCH_SECONDS = 0.3
SLOW_TEST = 0.1  # Seconds. Once a test has run this long, the prefetched tests are taken back.
MOST_PREFETCHED = 256


class SlotState(Enum):
    EMPTY = auto()
    STARTING = auto()
    IDLE = auto()
    RUNNING = auto()
    ENDING = auto()


class Line:
    """The tests that are lined up for one slot: the rest of the unit that it took."""

    def __init__(self) -> None:
        self.prefetched = 0  # Its worker may go on to so many at the front unasked.
        self._pace = 0.0  # About the seconds of its slowest recent test.
        self._ordered = 0.0  # When its worker was last told what to run.
        self.take([])

    def take(self, unit: Unit) -> None:
        self.cases = deque(unit)
        self.batched = 0  # Its process was told of so many at the front as it started.
        self._weight, self._begun_weight = weight(unit), 0.0
        self._began: float | None = None

    def put_first(self, cases: Iterable[Case]) -> None:
        self.take([*cases, *self.cases])

    def give_all(self) -> Unit:
        cases = list(self.cases)
        self.take([])
        return cases

    def give_rest_of_group(self) -> tuple[Case, ...]:
        rest = tuple(takewhile(lambda case: case.stays_with_previous, self.cases))
        self.take(list(self.cases)[len(rest) :])
        return rest

    def give_tail(self, running: float) -> Unit:
        """About the later half of its work, with the test of weight `running`. It may give all."""
        cases = list(self.cases)
        excess, best, least = -(self._weight + running) / 2, 0, float("inf")
        for position in reversed(range(max(self.prefetched, self.batched), len(cases))):
            excess += cases[position].weight
            if not cases[position].stays_with_previous and abs(excess) < least:
                best, least = position, abs(excess)
        self.cases = deque(cases[:best])
        self._weight = weight(self.cases)
        return cases[best:]

    def next_case(self, now: float) -> Case:
        case = self.cases.popleft()
        self.batched = max(self.batched - 1, 0)
        self._weight -= case.weight
        self._begun_weight += case.weight
        self._began = now if self._began is None else self._began
        return case

    def took(self, seconds: float, goes_on: bool) -> None:
        self.prefetched = self.prefetched - 1 if goes_on else 0
        self._pace = max(seconds, self._pace * 0.8)

    def worth_prefetching(self) -> int:
        """How many tests fill the time for which a worker may run ahead."""
        quick = self._pace < SLOW_TEST / 2
        return int(PREFETCH_SECONDS / max(self._pace, PREFETCH_SECONDS / MOST_PREFETCHED)) if quick else 0

    def prefetch(self, number: int, now: float) -> None:
        self.prefetched, self._ordered = number, now

    @property
    def seconds_ahead(self) -> float:
        return self.prefetched * self._pace

    def is_overdue(self, since: float, now: float) -> bool:
        """Whether the prefetched tests take longer than they should. The one in hand began at `since`."""
        return now > since + SLOW_TEST or now > self._ordered + 2 * PREFETCH_SECONDS

    def can_part(self, kept: int) -> bool:
        """Whether it could give up any test but the first `kept`, with its process alive."""
        tail = islice(reversed(self.cases), max(len(self.cases) - max(kept, self.batched), 0))
        return any(not case.stays_with_previous for case in tail)

    def seconds_left(self, now: float, timed: bool) -> float:
        """By the history, or without one by its own pace so far."""
        if timed or self._began is None:
            return self._weight
        return self._weight * (now - self._began) / self._begun_weight


class ProcessTests(NamedTuple):
    """What a process had run at some moment, as a part of what its worker runs in all."""

    of_worker: list[tuple[Case, float]]
    start: int
    end: int

    @property
    def last(self) -> tuple[Case, ...]:
        return tuple(case for case, _ in self.of_worker[max(self.start, self.end - NAMED_TESTS) : self.end])

    @property
    def last_ids(self) -> tuple[str, ...]:
        return tuple(case.key[0] for case in self.last)


@dataclass(eq=False)
class Slot:
    """One lane of work: a lease, and the worker that holds it now. It outlives its workers."""

    number: int
    cards: frozenset[str]
    model: str = ""  # Cards of different models may rightly have and skip different tests.
    mates: list["Slot"] = field(default_factory=list, repr=False)  # Those that share a card with it.
    line: Line = field(default_factory=Line)
    state: SlotState = SlotState.EMPTY
    since: float = 0.0  # When it entered that state.
    retired: bool = False  # Its card is out of use, or its workers cannot start.
    parked: bool = False  # It is retired only for as long as fewer workers are wanted.
    starts: int = 0  # Of workers, so far.
    barren_starts: int = 0  # In a row: workers that failed before they settled a test.
    planned: PlannedAttempt | None = None  # Running, or reserved for its next fresh worker.
    replay: deque[PlannedAttempt] = field(default_factory=deque)  # Retries, each after its controls.
    # What its present worker and the one before have run, each test with the time that it ended.
    ran: list[tuple[Case, float]] = field(default_factory=list)
    ran_before: list[tuple[Case, float]] = field(default_factory=list)
    process_from: int = 0  # Where in `ran` the present process began. A worker may launch many.
    reran: set[Case] | None = None  # While that worker has run nothing but reruns that share, their tests.

    def is_peer_of(self, other: "Slot") -> bool:
        """Whether it has other cards of the same model."""
        return bool(self.cards and other.cards) and self.model == other.model and not self.cards & other.cards

    @property
    def process(self) -> ProcessTests:
        return ProcessTests(self.ran, self.process_from, len(self.ran))

    def is_fresh_for(self, planned: PlannedAttempt) -> bool:
        """Whether its process has run nothing but what this attempt brought along."""
        return len(self.ran) - self.process_from <= len(planned.before)

    def holds(self, fits: Callable[[PlannedAttempt], bool]) -> bool:
        """Whether it is making such a retry, or is about to."""
        retry = self.replay[-1] if self.replay else self.planned
        return retry is not None and fits(retry.serves or retry)

    @property
    def warm(self) -> bool:
        return self.state in (SlotState.IDLE, SlotState.RUNNING)

    @property
    def amid_group(self) -> bool:
        """Whether its next test must run in the process that it has now."""
        cases = self.line.cases
        return self.warm and bool(self.ran and cases and (self.line.batched or cases[0].stays_with_previous))

    def can_share(self, kept: int = 0) -> bool:
        return self.line.can_part(kept) if self.warm else bool(self.line.cases)


class Queue:
    """Hands out units in running order. Once they are gone, an idle slot takes the tail of a busy one's."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.start_seconds = 0.0  # What the latest start of a worker took, and so what a restart costs.
        self._slots = slots
        self._pool: deque[Unit] = deque()
        self._ranks: dict[Case, int] = {}  # Each test's place in the listing.
        self._timed = False  # Whether the tests' weights are seconds from the history.

    def __bool__(self) -> bool:
        return bool(self._pool) or any(slot.line.cases for slot in self._slots)

    @property
    def pooled(self) -> int:
        """How many units no slot has taken."""
        return len(self._pool)

    def fill(self, cases: Sequence[Case], as_given: bool) -> None:
        self._timed = weigh(cases)
        self._ranks = {case: rank for rank, case in enumerate(cases)}
        self._pool += (
            [list(cases)] if as_given and cases else in_running_order(cases, len(self._slots), self._timed)
        )

    def add(self, cases: Iterable[Case]) -> None:
        """Takes in tests that are new, or must run again."""
        self._pool += units_of(sorted(cases, key=lambda case: self._ranks.setdefault(case, len(self._ranks))))

    def rank(self, case: Case) -> int:
        return self._ranks[case]

    def relieve(self, slot: Slot) -> None:
        """Gives a slot's tests to whichever is free next."""
        if cases := slot.line.give_all():
            self._pool.appendleft(cases)

    def movable(self, taker: Slot) -> list[Case]:
        """The tests that `move_first` can give a slot, in the listing's order."""
        return sorted(
            (case for holder in self._holders(taker) for case in holder), key=self._ranks.__getitem__
        )

    def move_first(self, case: Case, taker: Slot) -> None:
        next(holder for holder in self._holders(taker) if case in holder).remove(case)
        self._pool = deque(filter(None, self._pool))
        taker.line.put_first([case])

    def supply(self, slot: Slot, now: float) -> bool:
        """Sees to it that a slot has tests lined up, if any can be had."""
        if not slot.line.cases and self._pool:
            slot.line.take(self._pool.popleft())
        elif not slot.line.cases and (busiest := self._busiest(slot, now, WORTH_SHARING, warm=True)):
            slot.line.take(busiest.line.give_tail(busiest.planned.case.weight if busiest.planned else 0.0))
        return bool(slot.line.cases)

    def has_work_for(self, slot: Slot) -> bool:
        """Whether there are tests that it has, or might yet be given."""
        return bool(slot.line.cases or self._pool) or any(other.can_share() for other in self._slots)

    def is_worth_a_start(self, slot: Slot, now: float) -> bool:
        """Whether enough would be left for a new worker, beside the others that are starting."""
        starting = (other for other in self._slots if other.state is SlotState.STARTING)
        coming = sum(not (other.line.cases or other.planned) for other in starting)
        worth = (WORTH_SHARING + self.start_seconds) * (1 + coming)
        return len(self._pool) > coming or self._busiest(slot, now, worth, warm=False) is not None

    def _holders(self, taker: Slot) -> list[MutableSequence[Case]]:
        return [*(slot.line.cases for slot in self._slots if not slot.warm or slot is taker), *self._pool]

    def _busiest(self, taker: Slot, now: float, worth: float, warm: bool) -> Slot | None:
        """The slot to take work from. A warm worker at once relieves one whose worker must restart."""

        def backlog(slot: Slot) -> float:
            restart = (self.start_seconds + worth) * (warm and not slot.warm)
            return slot.line.seconds_left(now, self._timed) + (now - slot.since) + restart

        slots = [slot for slot in self._slots if slot is not taker and slot.can_share(slot.line.prefetched)]
        busiest = max(slots, key=backlog, default=None)
        return busiest if busiest and backlog(busiest) >= worth else None
