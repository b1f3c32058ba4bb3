"""What each attempt means for its test and its card: settled, retried, doubted or drained. Pure."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse, takewhile

from rocm_ci.journal.records import FAILURES
from rocm_ci.scheduling.breaker import Breaker
from rocm_ci.scheduling.cases import Case, Unit, units_of
from rocm_ci.scheduling.commands import Command, Drain, Probe, Settle, Withdraw
from rocm_ci.scheduling.doubts import Doubts
from rocm_ci.scheduling.retries import AttemptFacts, Retries, Scene, Trial
from rocm_ci.scheduling.slots import Slot, SlotState
from rocm_ci.scheduling.time_limits import Family, LimitSettings


@dataclass(frozen=True)
class Policy:
    """How a stage wants its tests run."""

    limits: LimitSettings = LimitSettings()  # noqa: RUF009 - It is frozen.
    isolate: str = "worker"  # What gets a fresh process: a worker, a file or a test.
    maxfail: int = 0  # So many red tests halt the stage. 0: none do.
    probes: bool = False  # A card can be probed after a device's fault.
    lead: bool = True  # Workers may run ahead through quick tests.
    stand_by: bool = True  # An idle worker stays, in case another card's skip needs a second opinion.
    one_process: bool = False  # The tests run as they are given, with no retry, until their process ends.
    stops_if_hopeless: bool = False
    batches: bool = False  # A process is told all its tests as it starts, and its worker glues them.


class Ledger:
    """The half of the scheduler that takes in results. The other half hands out the work that is left."""

    def __init__(self, leases: Sequence[frozenset[str]], models: Sequence[str]) -> None:
        self.slots = [Slot(number, cards) for number, cards in enumerate(leases)]  # Each with its queue.
        for slot in self.slots:
            slot.model = models[slot.number] if models else ""
            slot.mates = [mate for mate in self.slots if mate is not slot and mate.cards & slot.cards]
        self.retries = Retries()  # The retries that wait, and what earlier ones showed of tests and cards.
        self.halted = False  # Running tests finish, and no other begins.
        self.unsettled: int | None = None  # Tests that are owed an attempt. Unknown until they are listed.
        self._policy = Policy()
        self._pool: deque[Unit] = deque()  # The work that no slot has taken, in running order.
        self._doubts = Doubts(self.slots)  # The skips that wait for a second card.
        self._ranks: dict[Case, int] = {}  # Each test's place in the collection.
        self.breaker = Breaker((), 0, armed=False)  # Tells when the stage is hopeless.
        self._families: defaultdict[str, Family] = defaultdict(Family)  # Their hangs, which shorten limits.
        self._probing: set[str] = set()  # Cards whose probe is under way. They take no work meanwhile.
        self._controlled: set[str] = set()  # Cards that have had their one control test.
        self._failures = 0  # Tests that were settled red, for `maxfail`.
        self._commands: list[Command] = []  # Those that follow from the event in hand.

    def _judge(self, slot: Slot, trial: Trial, facts: AttemptFacts) -> None:
        case, failed = trial.case, facts.outcome in FAILURES
        if facts.bystander and not self._policy.one_process:
            if not trial.serves:  # A replay begins again by itself.
                trial.kind, trial.in_place = "again" if trial.kind == "first" else trial.kind, False
                self._line_up_retry(slot, trial, facts._replace(spoiled=True))
            return
        self._judge_card(slot, trial, facts)
        if trial.serves and facts.spoiled:
            self._give_up_replay(slot)
        if trial.kind == "control" or (trial.is_first and self._is_doubted(slot, trial, facts)):
            return
        if trial.kind == "first" and self.breaker.armed:
            self.breaker.hear(
                case, facts, slot.cards, len({one.cards for one in self.slots if not one.retired})
            )
            self.halted |= self.breaker.tripped
        family = self._families[case.family]
        if facts.outcome == "timeout":
            family.hung.add(case)
        elif facts.outcome != "crashed":
            family.slowest = max(family.slowest, facts.seconds)
        if facts.outcome == "passed" and trial.kind == "first":
            slot.last_passed = case
        if not failed and not trial.is_first:
            slot.vouched_retries.append(trial)
        retried = failed and not facts.tolerated and not self._policy.one_process
        if retried and (due := self.retries.after_failure(trial, facts, self._scene(slot))):
            self._line_up_retry(slot, due, facts)
        else:
            self._settle(case, failed, facts.tolerated or facts.old)

    def _judge_card(self, slot: Slot, trial: Trial, facts: AttemptFacts) -> None:
        if not trial.is_first and not trial.serves:
            for card in self.retries.learn(trial, facts, slot.cards):
                self._drain(card, tuple(self.retries.strikes[card]))
        if facts.outcome in FAILURES and facts.blame == "device" and self._policy.probes:
            self._probe(frozenset({facts.card}) if facts.card else slot.cards)

    def _give_up_replay(self, slot: Slot) -> None:
        """An earlier test of the group ended the process. A retry that ran alone would prove nothing."""
        retry = slot.drop_replay()
        slot.take([*retry.after, *slot.queue])
        if retry.kind == "first":
            slot.take([retry.case, *slot.queue])
        else:
            self.retries.give_up(retry)
            self._settle(retry.case, failed=True)

    def _probe(self, cards: frozenset[str]) -> None:
        for card in sorted(cards - self._probing - self.retries.drained):
            self._probing.add(card)
            self._commands.append(Probe(card))

    def _settle(self, case: Case, failed: bool, excused: bool = False) -> None:
        assert self.unsettled
        self.unsettled -= 1
        self._failures += failed and not excused
        self.halted |= 0 < self._policy.maxfail <= self._failures
        self._commands.append(Settle(case, failed))

    def _is_doubted(self, slot: Slot, trial: Trial, facts: AttemptFacts) -> bool:
        """Deals with a first attempt that is a skip or found no test, and says whether it was one."""
        case = trial.case
        if facts.absent:
            self._doubts.lacked(slot, case)
        elif facts.outcome == "skipped" or facts.reason:
            for believed in self._doubts.skipped(slot, case, facts.reason):
                self._settle(believed, failed=False)
        elif case.groups and self._doubts.wants_company(case) and (before := self._before(case)):
            self._withdraw([], [case])  # Its group may be why it skipped, so ask again with that.
            slot.trial = Trial(case, before=before)
        else:
            witness = slot
            if self._doubts and (claim := self._doubts.ran(slot, case)):
                self._convict(
                    claim[0], f'it skipped {case.key[0]} ("{claim[1]}"), which runs on another card'
                )
                witness = claim[0] if case.groups else slot  # Its group will need it again.
            if facts.outcome not in FAILURES:
                witness.vouched.append(case)
            return False
        return True

    def _before(self, case: Case) -> tuple[Case, ...]:
        """The earlier tests of its groups."""
        earlier = takewhile(lambda other: other is not case, self._ranks)
        return tuple(other for other in earlier if not set(other.groups).isdisjoint(case.groups))

    def _convict(self, slot: Slot, how: str, certain: bool = False) -> None:
        if certain or self._doubts.peers(slot):  # With no card to turn to, its word is all that there is.
            for one in (slot, *slot.mates):
                one.blind = True
            for card in sorted(slot.cards):
                self._drain(card, (), how)

    def _run_elsewhere(self, slot: Slot) -> None:
        """Once a blind slot's worker is gone, lines up again what it skipped, passed or had yet to run."""
        if slot.state is not SlotState.EMPTY:
            return
        doubted = self._doubts.take_back(slot)
        retries, slot.vouched_retries = slot.vouched_retries, []
        self._withdraw([*slot.vouched, *(retry.case for retry in retries)], doubted)
        self._pool += units_of(sorted([*slot.vouched, *doubted, *slot.queue], key=self._ranks.__getitem__))
        for retry in retries:
            before = self._before(retry.case) if retry.in_place else retry.before
            self.retries.waiting.append(replace(retry, in_place=False, shares=False, before=before))
        slot.vouched = []
        slot.take([])

    def _run_again(self, slot: Slot, cases: Collection[Case]) -> None:
        """Lines up again those of the tests that were settled as fine, each with its groups."""
        if not cases:
            return
        groups = {group for case in cases for group in case.groups}
        again = [case for case in slot.vouched if case in cases or not groups.isdisjoint(case.groups)]
        slot.vouched = list(filterfalse(set(again).__contains__, slot.vouched))
        self._withdraw(again)
        self._pool += units_of(again)

    def _withdraw(self, settled: Sequence[Case], unsettled: Sequence[Case] = ()) -> None:
        if settled or unsettled:
            self._commands.append(Withdraw((*settled, *unsettled)))
            self.unsettled = (self.unsettled or 0) + len(settled)

    def _line_up_retry(self, slot: Slot, retry: Trial, facts: AttemptFacts) -> None:
        """A test that is never parted from others must not pass merely because it is now alone."""
        grouped = bool(retry.case.groups) and retry.kind != "control" and self._policy.isolate != "test"
        if grouped and retry.kind == "rerun" and facts.began and not facts.spoiled and not slot.retired:
            retry.in_place, slot.trial = True, retry
            return
        if grouped:
            retry.before, retry.after = tuple(slot.company[:-1]), slot.take_rest_of_group()
        plain = retry.kind == "rerun" and not grouped
        retry.shares &= plain and self._policy.isolate == "worker"
        (self.retries.reruns if plain else self.retries.waiting).append(retry)

    def _scene(self, slot: Slot) -> Scene:
        beside = [case for mate in slot.mates for case, ended in mate.ran if ended > slot.since]
        beside += [mate.trial.case for mate in slot.mates if mate.trial and mate.state is SlotState.RUNNING]
        shared = any(mate.state is not SlotState.EMPTY or mate.since > slot.since for mate in slot.mates)
        before = tuple(case.key[0] for case, _ in slot.ran)
        return Scene(slot.cards, shared, tuple(case.key[0] for case in beside[-20:]), before)

    def _drain(self, card: str, witnesses: tuple[Case, ...], blindness: str = "") -> None:
        if card in self.retries.drained:
            return
        self.retries.drained.add(card)
        self._commands.append(Drain(card, witnesses, blindness))
        for slot in self.slots:
            slot.retired |= card in slot.cards
            slot.parked &= card not in slot.cards
            if slot.retired and slot.trial and slot.state is not SlotState.RUNNING:
                slot.trial.in_place = False
                self.retries.waiting.insert(0, slot.trial)
                slot.trial = None

    def _plan_controls(self) -> None:
        """Once work runs out, tries each card that has one strike with a test that passed elsewhere."""
        if not self.retries.strikes or self._pool or any(slot.queue for slot in self.slots):
            return
        for card in sorted(self.retries.strikes.keys() - self._controlled - self.retries.drained):
            passed = [slot.last_passed for slot in self.slots if slot.last_passed and card not in slot.cards]
            if passed:
                self._controlled.add(card)
                path = self.retries.strikes[card][0].path
                witness = max(passed, key=lambda case: case.path == path)
                self.retries.waiting.append(Trial(witness, "control", frozenset({card})))
