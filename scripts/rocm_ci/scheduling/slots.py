"""One lane of work: a lease, the worker that holds it now, and the tests lined up for it. Pure."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, islice, takewhile

from rocm_ci.scheduling.cases import Case, Unit, weight
from rocm_ci.scheduling.retries import Trial

REMEMBERED_TESTS = 10


class SlotState(Enum):
    EMPTY = auto()
    STARTING = auto()
    IDLE = auto()
    RUNNING = auto()
    ENDING = auto()


@dataclass(eq=False)
class Slot:
    number: int
    cards: frozenset[str]
    model: str = ""  # Cards of different models may rightly have and skip different tests.
    mates: list["Slot"] = field(default_factory=list, repr=False)  # Those that share a card with it.
    state: SlotState = SlotState.EMPTY
    since: float = 0.0  # When it entered that state.
    retired: bool = False  # Its card was drained, or its workers cannot start.
    parked: bool = False  # It is retired only for as long as the density is lower.
    blind: bool = False  # Its card skipped or lacked tests that another has, so its word counts for nothing.
    vouched: list[Case] = field(default_factory=list)  # The tests that were settled as fine on its word.
    vouched_retries: list[Trial] = field(default_factory=list)  # Likewise, the retries that did not fail.
    company: list[Case] = field(default_factory=list)  # What its worker has run of the group in hand.
    replay: deque[Trial] = field(default_factory=deque)  # The controls left before a retry, and that retry.
    reran: set[Case] | None = None  # While its worker has run nothing but reruns that share, their tests.
    starts: int = 0  # Of workers, so far.
    barren_starts: int = 0  # In a row: workers that ended by a fault before settling a test.
    trial: Trial | None = None  # Running, or reserved for its next fresh worker.
    # Its present worker's latest tests, each with the time that it ended.
    ran: deque[tuple[Case, float]] = field(default_factory=lambda: deque(maxlen=REMEMBERED_TESTS))
    last_passed: Case | None = None  # It may serve as a control on another card.
    queue: deque[Case] = field(default_factory=deque)  # The rest of the unit that it took.
    ordered: float = 0.0  # When its worker was last told what to run.
    pace: float = 0.0  # About the seconds of its slowest recent test.
    promised: int = 0  # So many at the front of the queue are its worker's for sure.
    _queued_weight: float = 0.0  # Of the queue.
    _begun_weight: float = 0.0  # Of the unit's tests that it has begun.
    _unit_began: float | None = None  # When it began the first of those.

    def is_peer_of(self, other: "Slot") -> bool:
        return (
            bool(self.cards and other.cards)
            and self.model == other.model
            and self.cards.isdisjoint(other.cards)
        )

    def take_rest_of_group(self) -> tuple[Case, ...]:
        rest = tuple(takewhile(lambda case: case.glued, self.queue))
        self.take(list(self.queue)[len(rest) :])
        return rest

    def take(self, unit: Unit) -> None:
        self.queue = deque(unit)
        self._queued_weight, self._begun_weight, self._unit_began = weight(unit), 0.0, None

    def next_case(self, now: float) -> Case:
        case = self.queue.popleft()
        self._queued_weight -= case.weight
        self._begun_weight += case.weight
        self._unit_began = now if self._unit_began is None else self._unit_began
        return case

    def next_trial(self, now: float) -> Trial:
        """What its worker runs now. A retry that brings its group begins with the group's earlier tests."""
        if self.trial and not self.replay:
            self.replay += (Trial(case, "control", serves=self.trial) for case in self.trial.before)
            self.replay.append(self.trial)
        trial = self.replay.popleft() if self.replay else Trial(self.next_case(now))
        if trial.after:
            self.take([*trial.after, *self.queue])
            trial.after = ()
        return trial

    def drop_replay(self) -> Trial:
        """Returns the retry that it led up to."""
        retry = self.replay[-1]
        self.replay.clear()
        return retry

    def line_up(self, path: str, most: int) -> tuple[Case, ...]:
        coming = chain((trial.case for trial in self.replay), self.queue)
        return tuple(takewhile(lambda case: case.path == path, islice(coming, most)))

    @property
    def warm(self) -> bool:
        return self.state in (SlotState.IDLE, SlotState.RUNNING)

    @property
    def amid_group(self) -> bool:
        """Whether its next test must run in the process that it has now."""
        return self.warm and bool(self.ran and self.queue) and self.queue[0].glued

    def can_share(self, kept: int = 0) -> bool:
        """Whether it could give up any of its queue but the first `kept`."""
        if not self.warm:
            return bool(self.queue)
        return any(not case.glued for case in islice(reversed(self.queue), len(self.queue) - kept))

    def backlog(self, now: float, timed: bool) -> float:
        """The seconds for which the last of its queue is likely to wait. Without history, by its pace."""
        waited = now - self.since
        if timed or self._unit_began is None:
            return self._queued_weight + waited
        return self._queued_weight * (now - self._unit_began) / self._begun_weight + waited

    def give_tail(self) -> Unit:
        """About the later half of the work that it has left. A slot with no live worker may give all."""
        cases = list(self.queue)
        current = self.trial.case.weight if self.trial else 0.0
        excess, best, least = -(self._queued_weight + current) / 2, 0, float("inf")
        for position in reversed(range(self.promised, len(cases))):
            excess += cases[position].weight
            if not cases[position].glued and abs(excess) < least:
                best, least = position, abs(excess)
        self.queue = deque(cases[:best])
        self._queued_weight = weight(self.queue)
        return cases[best:]
