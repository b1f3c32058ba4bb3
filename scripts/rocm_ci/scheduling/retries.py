"""Retries as experiments: which failure is tried again, what changes, and what that showed."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from rocm_ci.journal.records import FAILURES, Finding, Outcome
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import AttemptSummary, PlannedAttempt
from rocm_ci.scheduling.queue import Slot, SlotState


@dataclass(frozen=True, slots=True)
class FailureContext:
    """Where a failure happened."""

    cards: frozenset[str]
    shared: bool
    neighbours: tuple[str, ...]
    predecessors: tuple[str, ...]

    @classmethod
    def of(cls, slot: Slot) -> "FailureContext":
        beside = [case for mate in slot.mates for case, ended in mate.ran if ended > slot.since]
        beside += [
            mate.planned.case for mate in slot.mates if mate.planned and mate.state is SlotState.RUNNING
        ]
        shared = any(mate.state is not SlotState.EMPTY or mate.since > slot.since for mate in slot.mates)
        before = tuple(case.key[0] for case, _ in slot.ran)
        return cls(slot.cards, shared, tuple(case.key[0] for case in beside[-20:]), before)


@dataclass(slots=True)
class _Retried:
    """One test's retries so far."""

    context: FailureContext  # Of the failure that the finding is about.
    has_had_experiment: bool = False
    last: tuple[PlannedAttempt, Outcome, frozenset[str]] | None = None  # With its outcome and its cards.


class Retries:
    """Plans the retries, and keeps them until a slot takes them."""

    def __init__(self) -> None:
        self._urgent: list[PlannedAttempt] = []  # Those that need a certain slot, or that others wait for.
        self._reruns: deque[PlannedAttempt] = deque()  # Those that any slot may take, and that can wait.
        self._tests: dict[Case, _Retried] = {}

    def __len__(self) -> int:
        return len(self._urgent) + len(self._reruns)

    def after_failure(
        self, failed: PlannedAttempt, result: AttemptSummary, slot: Slot
    ) -> PlannedAttempt | None:
        """The retry that is due, if one is. The caller gives it its turn."""
        context = FailureContext.of(slot)
        test = self._tests.setdefault(failed.case, _Retried(context))
        kind: Literal["rerun", "device", "contention"] = "rerun"
        if result.blame in ("device", "contention"):
            kind = "device" if result.blame == "device" else "contention"
        asked = result.may_rerun and not result.tolerated and failed.number <= failed.case.reruns
        if not asked and (kind == "rerun" or test.has_had_experiment):
            return None
        cards = frozenset({result.card}) if result.card else context.cards
        retry = PlannedAttempt(failed.case, kind, cards, not asked, failed.number + 1, result.event)
        retry.shares = kind == "rerun" and not result.breaks_process
        if kind != "rerun" and not test.has_had_experiment:
            test.has_had_experiment, test.context = True, context
        return retry

    def add(self, retry: PlannedAttempt, can_wait: bool = False) -> None:
        (self._reruns if can_wait else self._urgent).append(retry)

    def put_back(self, retry: PlannedAttempt) -> None:
        """Takes back a retry that its slot can no longer make."""
        retry.in_place = False
        self._urgent.insert(0, retry)

    def take(self, suits: Callable[[PlannedAttempt], bool]) -> PlannedAttempt | None:
        if urgent := next(filter(suits, self._urgent), None):
            self._urgent.remove(urgent)
            return urgent
        return self._reruns.popleft() if self._reruns and suits(self._reruns[0]) else None

    def learn(self, retry: PlannedAttempt, result: AttemptSummary, slot: Slot) -> None:
        if retry.kind != "control":
            self._tests[retry.case].last = (retry, result.outcome, slot.cards)

    def findings(self, out_of_use: Collection[str]) -> Iterator[tuple[Case, Finding]]:
        for case, test in self._tests.items():
            if test.last:
                finding = _finding(test.context, not test.context.cards.isdisjoint(out_of_use), *test.last)
                finding.neighbours, finding.predecessors = test.context.neighbours, test.context.predecessors
                yield case, finding


def _finding(
    context: FailureContext, taken_out: bool, retry: PlannedAttempt, outcome: Outcome, cards: frozenset[str]
) -> Finding:
    moved = bool(cards) and cards.isdisjoint(context.cards)
    where = "on another card" if moved else "in a fresh process"
    if retry.kind == "contention" and context.shared:
        where = "alone on a card"
    if retry.in_place:
        where = "in place"
    if outcome not in ("passed", "xpassed"):
        again = "failed again" if outcome in FAILURES else f"did not pass either ({outcome})"
        return Finding("reproducible", f"It {again} {where}.")
    if taken_out:
        return Finding("device", f"It passed {where}, and its first card was drained.", explained=True)
    if retry.in_place:
        return Finding("passed in place", "It passed when tried again at once, in its group's process.")
    if retry.kind == "rerun":
        return Finding("passed in a fresh process", "It passed in a fresh process.")
    if context.shared:
        return Finding("contention", f"It passed {where}; its first card was shared.", explained=True)
    message = f"It passed {where}, but its first card was neither shared nor found faulty."
    return Finding("device" if moved and retry.kind == "device" else "passed in a fresh process", message)
