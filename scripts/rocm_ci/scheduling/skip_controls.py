"""Finds out whether a skip that another card did not repeat belongs to the card or to the process."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rocm_ci.journal.records import FAILURES, Finding
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import AttemptSummary, PlannedAttempt
from rocm_ci.scheduling.queue import ProcessTests, Slot


@dataclass(eq=False)
class Disagreement:
    """One slot skipped a test, and another ran it."""

    case: Case
    skipper: Slot
    reason: str
    before_skip: ProcessTests
    runner: Slot
    before_run: tuple[str, ...]  # Empty if that process was fresh.
    run_failed: bool
    card_cleared: bool = False  # The test ran on the skipper's card in a fresh process.
    # The tests of groups that ran elsewhere after this skipper gave this reason. A group reruns whole.
    grouped: list[tuple[Case, Slot]] = field(default_factory=list)


class SkipControls:
    """Repeats a disagreement in fresh processes, until it belongs to the card, the order or one process."""

    def __init__(self) -> None:
        self.findings: dict[Case, Finding] = {}
        self._known: dict[tuple[object, ...], Disagreement] = {}  # By process and reason.
        # Cards and reasons that need no more control.
        self._by_order: set[tuple[frozenset[str], str]] = set()
        self._open: dict[PlannedAttempt, Disagreement] = {}

    def __contains__(self, control: PlannedAttempt) -> bool:
        return control in self._open

    def control_for(self, new: Disagreement, group: Sequence[Case]) -> PlannedAttempt | None:
        """The control on the skipper's card, after the test's `group`, unless one was made for the reason."""
        process = id(new.before_skip.of_worker)
        known = self._known.setdefault((process, new.reason), new)
        if new.case.groups:
            known.grouped.append((new.case, new.runner))
        if known is not new or (new.skipper.cards, new.reason) in self._by_order:
            return None
        control = PlannedAttempt(new.case, "control", new.skipper.cards, before=tuple(group))
        control.shares = not new.case.groups
        self._open[control] = new
        return control

    def learn(
        self, control: PlannedAttempt, result: AttemptSummary, slot: Slot
    ) -> PlannedAttempt | Disagreement | None:
        """Returns the next control, or nothing if the order explains the skip, or else the disagreement."""
        found = self._open.pop(control)
        differs = bool(result.reason) or (result.outcome in FAILURES and not found.run_failed)
        if found.card_cleared or control.cards != found.skipper.cards:  # A skip is expected here.
            if not result.reason:
                return found
            self._by_order.add((found.skipper.cards, found.reason))
            if not found.card_cleared:
                message = (
                    f'It is skipped ("{found.reason}") in a fresh process on any card, but ran after others.'
                )
                self._find(found, message, found.before_run)
            return None
        if not differs:  # Either the tests before it caused the skip, or that process did not see its GPU.
            found.card_cleared = True
            message = f'It was skipped ("{found.reason}"), but runs in a fresh process on the same card.'
            self._find(found, message, found.before_skip.last_ids)
            earlier = tuple(case for case in found.before_skip.last if case is not found.case)
            following = replace(control, before=earlier, shares=False) if earlier else None
        elif not slot.is_fresh_for(control):  # In a shared process, only a run proves anything.
            following = replace(control, shares=False)
        else:
            following = replace(control, cards=found.runner.cards, shares=False) if found.before_run else None
        if following:
            self._open[following] = found
        return following or found

    def make_possible(self, control: PlannedAttempt, slots: Sequence[Slot]) -> bool:
        """Changes a control whose earlier tests crash, or whose second card is gone, if it can."""
        found, live = self._open[control], [slot for slot in slots if not slot.retired]
        if any(control.cards <= slot.cards for slot in live):
            could, control.before = bool(control.before) and not found.card_cleared, ()
            return could
        other = next(filter(found.skipper.is_peer_of, live), None)
        if other is None or control.cards == found.skipper.cards:
            return False
        control.cards = other.cards
        return True

    def give_up(self, control: PlannedAttempt) -> Disagreement:
        """A control cannot be made, so the order explains nothing."""
        return self._open.pop(control)

    def _find(self, found: Disagreement, message: str, before: tuple[str, ...]) -> None:
        self.findings[found.case] = Finding("skip depends on the process", message, predecessors=before)
