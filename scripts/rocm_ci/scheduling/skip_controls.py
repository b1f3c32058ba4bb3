"""Finds out whether a skip that another card did not repeat belongs to the card or to the process."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rocm_ci.journal.records import FAILURES, Finding
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import AttemptSummary, PlannedAttempt
from rocm_ci.scheduling.queue import Slot


@dataclass(eq=False)
class Disagreement:
    """One slot skipped a test, and another ran it."""

    case: Case
    skipper: Slot
    reason: str
    before_skip: tuple[str, ...]
    runner: Slot
    before_run: tuple[str, ...]  # Empty if that process was fresh.
    run_failed: bool
    # The tests of groups that ran elsewhere after this skipper gave this reason. A group reruns whole.
    grouped: list[tuple[Case, Slot]] = field(default_factory=list)


class SkipControls:
    """Repeats both sides of a disagreement in fresh processes, once for each card and reason."""

    def __init__(self) -> None:
        self.findings: dict[Case, Finding] = {}
        self._known: dict[tuple[frozenset[str], str], Disagreement] = {}
        self._open: dict[PlannedAttempt, Disagreement] = {}

    def __contains__(self, control: PlannedAttempt) -> bool:
        return control in self._open

    def control_for(self, new: Disagreement, group: Sequence[Case]) -> PlannedAttempt | None:
        """The control on the skipper's card, after the test's `group`, unless one was made for the reason."""
        known = self._known.setdefault((new.skipper.cards, new.reason), new)
        if new.case.groups:
            known.grouped.append((new.case, new.runner))
        if known is not new:
            return None
        control = PlannedAttempt(new.case, "control", new.skipper.cards, before=tuple(group))
        control.shares = not new.case.groups
        self._open[control] = new
        return control

    def learn(
        self, control: PlannedAttempt, result: AttemptSummary, slot: Slot
    ) -> PlannedAttempt | Disagreement | None:
        """Returns the next control, or the disagreement if it is the card's, or nothing if it is not."""
        found = self._open.pop(control)
        differs = bool(result.reason) or (result.outcome in FAILURES and not found.run_failed)
        on_skipper = control.cards == found.skipper.cards
        if differs and not slot.is_fresh_for(control):  # In a shared process, only a run proves anything.
            following = replace(control, shares=False)
        elif on_skipper and differs and found.before_run:
            following = replace(control, cards=found.runner.cards, shares=False)
        elif differs if on_skipper else not result.reason:
            return found
        else:
            self.findings[found.case] = _finding(found, on_skipper)
            return None
        self._open[following] = found
        return following

    def give_up(self, control: PlannedAttempt) -> Disagreement:
        """A control cannot be made, so nothing clears the card."""
        return self._open.pop(control)


def _finding(found: Disagreement, runs_when_fresh: bool) -> Finding:
    if runs_when_fresh:
        message = f'It was skipped ("{found.reason}"), but runs in a fresh process on the same card.'
    else:
        message = f'It is skipped ("{found.reason}") in a fresh process on any card, but ran after others.'
    before = found.before_skip if runs_when_fresh else found.before_run
    return Finding("skip depends on order", message, predecessors=before)
