"""What the attempts so far say of each card: suspected, out of use, or unable to see its GPU."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from rocm_ci.journal.records import FAILURES
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import AttemptSummary, PlannedAttempt
from rocm_ci.scheduling.queue import Slot

STRIKES_TO_TAKE_OUT = 2  # Different tests that failed on a card in a fresh process, and passed elsewhere.


class CardHealth:
    """Weighs the evidence against cards, and remembers which results rest on each."""

    def __init__(self) -> None:
        self.out_of_use: set[str] = set()
        self.probing: set[str] = set()  # Cards whose probe is under way. They take no work meanwhile.
        self.sees_no_gpu: set[Slot] = set()  # They skipped or lacked what others run, so no result counts.
        self._strikes: defaultdict[str, list[Case]] = defaultdict(list)
        self._open: set[PlannedAttempt] = set()  # Retries after a device's fault that have no result yet.
        self._struck_by: set[object] = set()  # Resets.
        self._controlled: set[str] = set()  # Cards that have had their one control test.
        self._last_passed: dict[Slot, Case] = {}  # It may serve as a control on another card.
        # By slot: the tests, and the retries, that were settled as fine there.
        self._passed_here: defaultdict[Slot, list[Case]] = defaultdict(list)
        self._retried_here: defaultdict[Slot, list[PlannedAttempt]] = defaultdict(list)

    def suspect(self, retry: PlannedAttempt) -> None:
        """Takes in that a failure is to be tried on the same card, or on another."""
        self._open.add(retry)

    def give_up(self, retry: PlannedAttempt) -> None:
        self._open.discard(retry)

    def learn(self, retry: PlannedAttempt, result: AttemptSummary, slot: Slot) -> dict[str, list[Case]]:
        """Takes in a retry's result. Returns the cards to take out of use, with the tests that show why."""
        self._open.discard(retry)
        if retry.kind == "control":
            struck = result.outcome in FAILURES and result.blame == "device"
        else:
            moved = retry.kind == "device" and retry.controlled and not slot.cards & retry.cards
            struck = moved and result.outcome == "passed"
        if not struck or (retry.event and retry.event in self._struck_by):
            return {}
        self._struck_by.add(retry.event)
        for card in retry.cards:
            if retry.case not in self._strikes[card]:
                self._strikes[card].append(retry.case)
        strikes = {card: self._strikes[card] for card in sorted(retry.cards)}
        return {card: cases for card, cases in strikes.items() if len(cases) >= STRIKES_TO_TAKE_OUT}

    def suspicion(self, cards: frozenset[str]) -> int:
        """Counts the strikes against these cards, and those that open retries may yet give them."""
        pending = len({retry.event or retry for retry in self._open if cards & retry.cards})
        return pending + max((len(self._strikes.get(card, ())) for card in cards), default=0)

    def is_probed(self, slot: Slot) -> bool:
        return not self.probing.isdisjoint(slot.cards)

    def is_suspected(self, slot: Slot) -> bool:
        """Whether it gets no tests until a probe or some retries end. That bounds a sick card's victims."""
        retried = self._open and any(slot.cards & retry.cards for retry in self._open)
        return self.is_probed(slot) or bool(retried and self.suspicion(slot.cards) >= STRIKES_TO_TAKE_OUT)

    def controls(self) -> Iterator[PlannedAttempt]:
        """For each card with one strike, a test that passed elsewhere. Call it once the work has run out."""
        for card in sorted(self._strikes.keys() - self._controlled - self.out_of_use):
            if passed := [case for slot, case in self._last_passed.items() if card not in slot.cards]:
                self._controlled.add(card)
                witness = max(passed, key=lambda case: case.path == self._strikes[card][0].path)
                yield PlannedAttempt(witness, "control", frozenset({card}))

    def passed(self, slot: Slot, planned: PlannedAttempt, result: AttemptSummary) -> None:
        """Takes in an attempt that did not fail, whose result now rests on this slot's cards."""
        if not planned.is_first:
            self._retried_here[slot].append(planned)
            return
        self._passed_here[slot].append(planned.case)
        if result.outcome == "passed":
            self._last_passed[slot] = planned.case

    def passed_all(self, slot: Slot, cases: list[Case]) -> None:
        """The same for many first attempts that passed."""
        self._passed_here[slot] += cases
        self._last_passed[slot] = cases[-1]

    def move(self, case: Case, source: Slot, target: Slot) -> None:
        """Lets a result be taken back along with another slot's."""
        if case in self._passed_here[source]:
            self._passed_here[source].remove(case)
            self._passed_here[target].append(case)

    def take_back_all(self, slot: Slot) -> tuple[list[Case], list[PlannedAttempt]]:
        return self._passed_here.pop(slot, []), self._retried_here.pop(slot, [])

    def take_back_retries(self, slot: Slot, cases: Collection[Case]) -> list[PlannedAttempt]:
        retries = self._retried_here[slot]
        self._retried_here[slot] = [retry for retry in retries if retry.case not in cases]
        return [retry for retry in retries if retry.case in cases]

    def take_back(self, slot: Slot, cases: Collection[Case]) -> list[Case]:
        """Those of these tests that passed in the slot, each with its groups."""
        groups, passed = {group for case in cases for group in case.groups}, self._passed_here[slot]
        again = {case: None for case in passed if case in cases or not groups.isdisjoint(case.groups)}
        passed[:] = (case for case in passed if case not in again)
        return list(again)
