"""Confirms on a second card what leaves no failure behind: a skip, or a test that a worker lacks."""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Sequence

from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.queue import ProcessTests, Slot

_Claim = tuple[Slot, str]  # Who skipped, and the reason that it gave.


class SkipConfirmation:
    """Holds tests back until a second card of the same model has given the same reason to skip."""

    def __init__(self, slots: Sequence[Slot], sees_no_gpu: Container[Slot]) -> None:
        self._slots, self._sees_no_gpu = slots, sees_no_gpu
        self.before: dict[Case, ProcessTests] = {}  # What ran before each held test in its process.
        self._confirmed: set[tuple[str, str]] = set()  # Models of card, each with a reason.
        self._held: dict[_Claim, deque[Case]] = {}
        self._unasked: defaultdict[Slot, dict[str, None]] = defaultdict(dict)  # Its reasons that wait.
        self._asked: dict[Case, _Claim] = {}  # The tests that are on their way to a second card.
        self._with_group: set[Case] = set()  # Those that were asked again, after their group's earlier tests.
        self._strays: dict[Case, set[Slot]] = {}  # Tests that wait for a worker which has them.
        self._lacking: defaultdict[Case, set[Slot]] = defaultdict(set)  # Those without it, or its group.

    def __bool__(self) -> bool:
        return bool(self._held or self._asked or self._strays)

    @property
    def is_any_lacked(self) -> bool:
        return bool(self._lacking)

    @property
    def is_asking(self) -> bool:
        return bool(self._asked)

    def peers(self, slot: Slot) -> list[Slot]:
        """The slots that can confirm this one's skips."""
        return [other for other in self._slots if not other.retired and other.is_peer_of(slot)]

    def skipped(self, slot: Slot, case: Case, reason: str) -> list[Case]:
        """Takes in a skip, and returns the tests whose skips are now confirmed."""
        confirmed = []
        if (claim := self._answered(case)) and claim[0].is_peer_of(slot):
            confirmed.append(case)  # Two cards skip it, even if their words differ.
            if claim[1] != reason:
                return confirmed
            self._confirmed.add((slot.model, reason))
        elif (slot.model, reason) in self._confirmed or not self.peers(slot):
            return [case]
        else:
            self._held.setdefault((slot, reason), deque()).append(case)
            self.before[case] = slot.process
            if (slot, reason) not in self._asked.values():
                self._unasked[slot][reason] = None
            if not any((peer, reason) in self._held for peer in self.peers(slot)):
                return []
            self._confirmed.add((slot.model, reason))
        alike = [other for other in self._slots if other.model == slot.model]
        return confirmed + [held for other in alike for held in self._drop((other, reason))]

    def lacked(self, slot: Slot, case: Case, alone: bool) -> None:
        """Takes in that a worker lacks a test or some of its group. `alone`, it then goes to other slots."""
        self._answered(case)
        self._with_group.discard(case)
        self._lacking[case].add(slot)
        if alone:
            self._strays[case] = self._lacking[case]

    def lacks(self, slot: Slot, case: Case) -> bool:
        return slot in self._lacking.get(case, ())

    def ran(self, slot: Slot, case: Case) -> tuple[Slot, str] | None:
        """Takes in a test that was not skipped. Returns the claim that this disproves, if there is one."""
        claim = self._answered(case)
        return claim if claim and claim[0].is_peer_of(slot) else None

    def was_asked_alone(self, case: Case) -> bool:
        """Whether this test is a question, and has so far been asked only alone. It says so once."""
        wanted = case in self._asked and case not in self._with_group
        if wanted:
            self._with_group.add(case)
        return wanted

    def has_question_for(self, slot: Slot) -> bool:
        return bool(self._stray_for(slot) or self._claim_for(slot))

    def question_for(self, slot: Slot) -> Case | None:
        """A test that this slot should try. It must begin it at once."""
        if stray := self._stray_for(slot):
            del self._strays[stray]
            return stray
        if not (claim := self._claim_for(slot)):
            return None
        del self._unasked[claim[0]][claim[1]]
        case = self._take_first(claim)
        self._asked[case] = claim
        return case

    def take_back(self, slot: Slot) -> list[Case]:
        """Drops all of this slot's claims, and returns their tests."""
        return [case for claim in list(self._held) if claim[0] is slot for case in self._drop(claim)]

    def unanswerable(self) -> tuple[list[Case], list[Case]]:
        """Gives up what no slot is left to try. Returns the skips to accept, and the tests to call lost."""
        alone = [slot for slot, reasons in self._unasked.items() if reasons and not self.peers(slot)]
        skips = [case for slot in alone if slot not in self._sees_no_gpu for case in self.take_back(slot)]
        for claim in list(self._open_claims()) if self._lacking else ():
            peers = self.peers(claim[0])
            while claim in self._held and all(self.lacks(peer, self._held[claim][0]) for peer in peers):
                skips.append(self._take_first(claim))
        able = {slot for slot in self._slots if not slot.retired}
        lost = [case for case, tried in self._strays.items() if able <= tried]
        for case in lost:
            del self._strays[case]
        return skips, lost

    def _stray_for(self, slot: Slot) -> Case | None:
        return next((case for case, tried in self._strays.items() if slot not in tried), None)

    def _open_claims(self, peer: Slot | None = None) -> Iterator[_Claim]:
        for slot, reasons in self._unasked.items():
            if reasons and slot not in self._sees_no_gpu and (not peer or peer.is_peer_of(slot)):
                yield from ((slot, reason) for reason in reversed(reasons))

    def _claim_for(self, slot: Slot) -> _Claim | None:
        return next(
            (one for one in self._open_claims(slot) if not self.lacks(slot, self._held[one][0])), None
        )

    def _take_first(self, claim: _Claim) -> Case:
        case = self._held[claim].popleft()
        if not self._held[claim]:
            self._drop(claim)
        return case

    def _answered(self, case: Case) -> _Claim | None:
        """The claim that this test was asked about. Its other tests may now be asked in turn."""
        claim = self._asked.pop(case, None)
        if claim and claim in self._held:
            self._unasked[claim[0]][claim[1]] = None
        return claim

    def _drop(self, claim: _Claim) -> deque[Case]:
        self._unasked[claim[0]].pop(claim[1], None)
        return self._held.pop(claim, deque())
