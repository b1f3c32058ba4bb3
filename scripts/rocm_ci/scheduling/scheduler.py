"""Decides what each worker does next: a state machine from events to commands, with no I/O and no clock.

Each public method that returns commands is an event, and takes the time.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, takewhile

from rocm_ci.journal.records import FAILURES, Finding
from rocm_ci.scheduling import messages
from rocm_ci.scheduling.cases import Case, in_file_order
from rocm_ci.scheduling.density import Density
from rocm_ci.scheduling.early_stop import EarlyStop
from rocm_ci.scheduling.groups import Groups
from rocm_ci.scheduling.health import CardHealth
from rocm_ci.scheduling.messages import AttemptSummary, Command, PlannedAttempt, Policy
from rocm_ci.scheduling.queue import Queue, Slot, SlotState
from rocm_ci.scheduling.retries import MOST_IN_A_BATCH, Retries
from rocm_ci.scheduling.skip_controls import Disagreement, SkipControls
from rocm_ci.scheduling.skips import SkipConfirmation
from rocm_ci.scheduling.time_limits import Limit, TimeLimits

MAX_BARREN_STARTS = 2


class Scheduler:
    """Runs one stage's slots. It joins up the queue, the groups, the retries and the cards' health."""

    def __init__(
        self, leases: Sequence[frozenset[str]], models: Sequence[str] = (), density: Density | None = None
    ) -> None:
        """Makes a slot for each lease, which is given as its cards and their model."""
        self.slots = [
            Slot(number, cards, models[number] if models else "") for number, cards in enumerate(leases)
        ]
        for slot in self.slots:
            slot.mates = [mate for mate in self.slots if mate is not slot and mate.cards & slot.cards]
        self.halted = False  # Running tests finish, and no other begins.
        self.unsettled: int | None = None  # Tests that need a further attempt. Unknown until they are listed.
        self.early_stop = EarlyStop((), 0, armed=False)
        self.first_starts = len(self.slots)  # So many workers start before the tests are listed.
        self._needs_second_listing = False  # Other cards must list the tests too.
        self._policy = Policy()
        self._queue, self._health = Queue(self.slots), CardHealth()
        self._retries, self._groups = Retries(self._queue.rank), Groups(self._queue.rank)
        self._skips = SkipConfirmation(self.slots, self._health.sees_no_gpu)
        self._skip_controls = SkipControls()
        self._suspect_processes: list[Disagreement] = []  # Their skippers may have seen no GPU.
        self._repeated: set[Case] = set()  # Tests of such processes. Each runs again only once.
        self._settled_skips: set[Case] = set()
        self._given_up: list[PlannedAttempt] = []
        self._limits = TimeLimits()
        self._density = density  # Says how many of the slots work. Without it, all do.
        self._failures = 0  # Tests that were settled red, for `maxfail`.
        self._commands: list[Command] = []  # Those that follow from the event in hand.

    # What the runner may ask.

    @property
    def finished(self) -> bool:
        return not self._health.probing and all(slot.state is SlotState.EMPTY for slot in self.slots)

    @property
    def has_lost_cards(self) -> bool:
        return bool(self._health.out_of_use)

    def findings(self) -> Iterator[tuple[Case, Finding]]:
        return iter(
            (self._skip_controls.findings | dict(self._retries.findings(self._health.out_of_use))).items()
        )

    def left_in_doubt(self) -> list[Case]:
        """The tests that a card or a reset may have ended, and whose further attempt was not made."""
        due = chain(self._given_up, self._retries, (slot.planned for slot in self.slots if slot.planned))
        return [retry.case for retry in due if retry.doubts_last_result]

    def left_out_of_groups(self) -> list[Case]:
        return self._groups.left_out

    def limit(self, case: Case) -> Limit:
        """A test's time limit as of now. It can shrink while the test runs."""
        return self._limits.of(case, self._policy.limits)

    def in_hand(self, number: int) -> PlannedAttempt | None:
        return self.slots[number].planned

    def prefetched(self, number: int) -> int:
        return self.slots[number].line.prefetched

    def seconds_ahead(self, number: int) -> float:
        """About how long this slot's worker can go on without an order."""
        return self.slots[number].line.seconds_ahead

    def should_recall(self, number: int, now: float) -> bool:
        """Whether its worker should lose its prefetched tests, so that others can share them."""
        slot = self.slots[number]
        stopped = self.halted or slot.retired or self._health.is_suspected(slot)
        return bool(slot.line.prefetched) and (stopped or slot.line.is_overdue(slot.since, now))

    def up_to_date(self, order: messages.Run) -> messages.Run:
        """An order for a batch, without the tests that another slot has taken since it was issued."""
        slot = self.slots[order.slot]
        own = len(slot.replay) + len(slot.line.cases)
        return order._replace(following=order.following[:own]) if self._policy.batches else order

    # Events.

    def tick(self, now: float) -> list[Command]:
        """Gives work to idle slots, and starts the workers that are worth it. It is also the first event."""
        if self._density:
            self._density.park(self.slots, bool(self._queue.pooled), now)
        for control in () if self._queue else self._health.controls():
            self._retries.add(control)
        self._give_up_stranded()
        self._repeat_ended_processes()
        skips, lost = self._skips.unanswerable() if self._skips else ([], [])
        for case in (*skips, *lost):
            self._settle(case, failed=case in lost)
        for slot in self.slots:
            self._relieve(slot)
        self._give_up_stranded()
        for slot in self.slots:  # Workers that are up go first, so that none starts in vain.
            if slot.state is SlotState.IDLE:
                self._employ(slot, now)
        for slot in self.slots:
            if slot.state is SlotState.EMPTY and self._worth_starting(slot, now):
                slot.starts += 1
                self._command(slot, SlotState.STARTING, messages.Start(slot.number, slot.starts > 1), now)
            elif slot.state is SlotState.STARTING and slot.starts > 1 and self._all_done():
                self._command(slot, SlotState.ENDING, messages.Abandon(slot.number), now)
        return self._issued()

    def collected(self, cases: Sequence[Case], policy: Policy, now: float) -> list[Command]:
        self._policy, self.unsettled = policy, len(cases)
        self._queue.fill(cases, as_given=policy.one_process)
        self._groups.isolate = policy.isolate
        self._groups.add(cases)
        self.early_stop = EarlyStop(
            cases, sum(not slot.retired for slot in self.slots), policy.stops_if_hopeless
        )
        return self.tick(now)

    def collected_more(self, cases: Sequence[Case], now: float) -> list[Command]:
        """Takes in tests that the first worker did not have."""
        self._queue.add(cases)
        self._groups.add(cases)
        self.unsettled = (self.unsettled or 0) + len(cases)
        return self.tick(now)

    def confirm_listing(self) -> None:
        """Takes in that the first card may have listed too few tests."""
        self._needs_second_listing = True

    def found_groups(self, now: float) -> list[Command]:
        """Takes in that some tests must run in one process. Two cards must list them before any runs."""
        others = (slot.number for slot in self.slots if slot.cards != self.slots[0].cards)
        self.first_starts = max(self.first_starts, next(others, 0) + 1)
        return self.tick(now)

    def void_start(self, number: int) -> None:
        """Takes in that a slot's worker was dismissed before its listing counted. Its card must yet list."""
        self.slots[number].starts -= 1
        self.confirm_listing()

    def card_differs(self, number: int, how: str, now: float, certain: bool = False) -> list[Command]:
        """Takes in that a slot's card differs from the others, as one does that the framework cannot see."""
        self._distrust(self.slots[number], how, certain)
        return self.tick(now)

    def lost_teardowns(self, number: int, cases: Collection[Case]) -> list[Command]:
        """Takes in that the fixtures which these tests set up were never torn down. They run again."""
        if again := cases and self._health.take_back(self.slots[number], cases):
            self._withdraw(list(again))
            self._line_up(list(again))
        return self._issued()

    def saw_no_gpu_since(self, number: int, since: float) -> list[Command]:
        """Takes in that a slot's tests may have seen no GPU from that time on. Those not failed run again."""
        slot, health = self.slots[number], self._health
        if cases := {case: None for case, ended in slot.ran if ended >= since}:
            skipped = [case for case in cases if case in self._settled_skips]
            self._settled_skips.difference_update(skipped)
            settled = [*health.take_back(slot, cases), *skipped]
            self._run_again(settled, health.take_back_retries(slot, cases), self._skips.take_back(slot))
        return self._issued()

    def worker_ready(self, number: int, now: float) -> list[Command]:
        slot = self.slots[number]
        if slot.state is SlotState.STARTING:
            self._queue.start_seconds = now - slot.since
            slot.state, slot.since = SlotState.IDLE, now
        return self.tick(now)

    def batched(self, number: int, following: int) -> None:
        """Takes in that the worker's process was told of so many tests after the one in hand."""
        self.slots[number].line.batched = following

    def recalled(self, number: int, tests: int) -> None:
        """Takes in that the worker can no longer go on to this many of its prefetched tests."""
        self.slots[number].line.prefetched -= tests

    def attempt_ended(
        self, number: int, result: AttemptSummary, now: float, goes_on: bool = False
    ) -> list[Command]:
        """Takes in a result. With `goes_on`, the worker has begun a prefetched test, now `in_hand`."""
        slot = self.slots[number]
        planned, slot.planned = slot.planned, None
        assert planned
        case = planned.case
        if (case.groups or planned.before) and planned.kind != "control" and result.is_its_own:
            self._groups.attempted(planned, result)
        if self._density and planned.kind == "first":
            self._density.finished(case.weight)
            if result.outcome in FAILURES and result.blame == "contention":
                self._density.contended(slot.since, now)
        self._weigh(slot, planned, result)
        slot.ran.append((case, now))
        slot.state, slot.since, slot.barren_starts = SlotState.IDLE, now, 0
        slot.line.took(result.seconds, goes_on)
        if goes_on:
            slot.state, slot.planned = SlotState.RUNNING, PlannedAttempt(slot.line.next_case(now))
            return self._issued()
        if result.breaks_process:
            self._line_up_rest_of_group(slot)
            self._finish(slot, now)
        elif result.outcome not in FAILURES and planned.kind == "first" and slot.line.cases:
            self._employ(slot, now)  # The common case, which changes nothing for other slots.
            return self._issued()
        return self.tick(now)

    def may_pass_ahead(self, number: int) -> bool:
        """Whether `passed_ahead` may replace `attempt_ended`, as nothing depends on a pass here."""
        slot = self.slots[number]
        stopped = self.halted or slot.retired or self._health.is_suspected(slot) or self._policy.one_process
        return bool(
            slot.planned
            and slot.planned.kind == "first"
            and not (stopped or slot.replay or self._skips.is_asking or self.early_stop.armed)
        )

    def passed_ahead(self, number: int, seconds: Sequence[float], now: float) -> list[Case]:
        """Takes in passes of the test in hand and the next of its batch, which are then settled."""
        slot = self.slots[number]
        assert slot.planned and self.unsettled
        *cases, following = slot.planned.case, *(slot.line.next_case(now) for _ in seconds)
        for case, spent in zip(cases, seconds, strict=True):
            if spent:
                self._limits.took(case, "passed", spent)
            if self._density:
                self._density.finished(case.weight)
        self._health.passed_all(slot, cases)
        slot.ran += ((case, now) for case in cases)
        slot.planned, slot.since, self.unsettled = PlannedAttempt(following), now, self.unsettled - len(cases)
        return cases

    def worker_ended(
        self, number: int, now: float, failed: bool = False, hung: bool = False, stuck: bool = False
    ) -> list[Command]:
        """Empties a slot, and hands back a test not yet begun. It `failed` if no test explains its end."""
        slot = self.slots[number]
        if failed and not slot.ran:  # A second hang before any test would cost as much again.
            slot.barren_starts += MAX_BARREN_STARTS if hung else 1
        if stuck or slot.barren_starts >= MAX_BARREN_STARTS:
            slot.retired, slot.parked = True, False
        if stuck:
            self._probe(slot.cards)
        planned, was_running = slot.planned, slot.state is SlotState.RUNNING
        was_amid_group = slot.replay or (planned and planned.case.stays_with_previous)
        if was_running and was_amid_group and slot.ran and slot.ran[-1][0].groups:
            self._groups.broke_replay(slot.ran[-1][0])  # It may end every process so, between two tests.
        if slot.replay or (planned and planned.serves):  # It must begin again, in a fresh process.
            waiting = [one for one in (planned, *slot.replay) if one and not one.serves]
            planned, was_running = waiting[0] if waiting else None, True
            for retry in reversed(waiting[1:]):
                self._retries.put_back(retry)
        if planned and was_running and planned.kind == "first" and not planned.before:
            slot.line.put_first([planned.case])
        elif planned and (slot.retired or was_running):
            self._retries.put_back(planned)
        elif planned:
            planned.in_place = False
        slot.planned = None if slot.retired or was_running else planned
        self.halted |= self._policy.one_process and bool(slot.ran)
        if slot.ran:
            self._line_up_rest_of_group(slot)
        slot.ran_before, slot.ran, slot.process_from = slot.ran or slot.ran_before, [], 0
        slot.replay.clear()
        slot.reran, slot.line.prefetched, slot.line.batched = None, 0, 0
        slot.state, slot.since = SlotState.EMPTY, now
        return self.tick(now)

    def probed(self, card: str, healthy: bool, now: float) -> list[Command]:
        self._health.probing.discard(card)
        if not healthy:
            self._take_out_of_use(card)
        return self.tick(now)

    def halt(self, now: float) -> list[Command]:
        """Halts the stage: running tests finish, and no other begins."""
        self.halted = True
        return self.tick(now)

    # What a result means for its test and its card.

    def _weigh(self, slot: Slot, planned: PlannedAttempt, result: AttemptSummary) -> None:
        case, failed, may_retry = planned.case, result.outcome in FAILURES, not self._policy.one_process
        if result.bystander and may_retry:
            if not planned.serves:  # A replay begins again by itself.
                planned.kind, planned.in_place = "again" if planned.kind == "first" else planned.kind, False
                self._line_up_retry(slot, planned, may_stay=False)
            return
        if result.absent and case.groups and may_retry and self._moves_with_group(slot, planned):
            return
        self._weigh_for_card(slot, planned, result)
        for_group = planned.serves and planned.serves.brings_its_group
        if (planned.serves and result.breaks_process) or (
            for_group and self._groups.fell_short(case, result)
        ):
            self._give_up_replay(slot, case, result)
        if planned.kind == "control" or (planned.is_first and self._is_unconfirmed(slot, planned, result)):
            return
        if planned.kind == "first" and self.early_stop.armed:
            in_use = len({one.cards for one in self.slots if not one.retired})
            self.early_stop.hear(case, result, slot.cards, in_use)
            self.halted |= self.early_stop.tripped
        self._limits.took(case, result.outcome, result.seconds)
        if not failed and not planned.is_first:
            self._health.passed(slot, planned, result)
        # A rule may fit a sick card's fault or a neighbour's reset, which say nothing of the test.
        can_move = failed and self._may_be_the_card(slot, result)
        may_be_a_neighbour = bool(result.event and slot.mates)
        may_retry &= failed and (not (result.tolerated or result.old) or can_move or may_be_a_neighbour)
        if may_retry and (
            retry := self._retries.after_failure(planned, result, slot, self._policy, can_move)
        ):
            # A retry alone waits until the work has run out, so its card must go on taking work.
            if retry.kind in ("same card", "device") and not retry.alone:
                self._health.suspect(retry)
            self._line_up_retry(slot, retry, may_stay=result.began and not result.breaks_process)
        else:
            self._settle(case, failed, accepted=result.tolerated or result.old)

    def _moves_with_group(self, slot: Slot, absent: PlannedAttempt) -> bool:
        """Sends the rest of a group to a slot that has all its tests, and says whether any was left."""
        retry = absent.serves or absent
        if not retry.is_for_a_group or (absent.serves and retry not in slot.replay):
            return False
        self._skips.lacked(slot, retry.case, alone=False)
        slot.replay.clear()
        if not absent.serves:
            retry.after, retry.in_place = slot.line.give_rest_of_group(), False
        self._retries.add(retry)
        return True

    def _may_be_the_card(self, slot: Slot, result: AttemptSummary) -> bool:
        others = (other for other in self.slots if not other.retired and not other.cards & slot.cards)
        return result.outcome in FAILURES and result.blame == "device" and bool(slot.cards) and any(others)

    def _weigh_for_card(self, slot: Slot, planned: PlannedAttempt, result: AttemptSummary) -> None:
        if planned in self._skip_controls:
            match self._skip_controls.learn(planned, result, slot):
                case PlannedAttempt() as control:
                    self._retries.add(control)
                case Disagreement() as found:
                    self._blame_skip(found)
        elif planned.serves:
            self._retries.learn_from_replay(planned.serves, result)
        elif not planned.is_first:
            self._retries.learn(planned, result, slot)
            for card, witnesses in self._health.learn(planned, result, slot).items():
                self._take_out_of_use(card, witnesses)
        if result.outcome in FAILURES and result.blame == "device":
            self._probe(frozenset({result.card}) if result.card else slot.cards)

    def _is_unconfirmed(self, slot: Slot, planned: PlannedAttempt, result: AttemptSummary) -> bool:
        """Deals with a first attempt that is a skip or found no test, and says whether it was one."""
        case = planned.case
        if result.absent:
            self._skips.lacked(slot, case, alone=True)
        elif result.outcome == "skipped" or result.reason:
            for confirmed in self._skips.skipped(slot, case, result.reason):
                self._settle(confirmed, failed=False)
                self._settled_skips.add(confirmed)
        elif case.groups and self._skips.was_asked_alone(case) and self._groups.before(case):
            self._withdraw([], [case])  # Its group may be why it skipped, so ask again with that.
            slot.planned = PlannedAttempt(case)
        else:
            if (
                self._skips
                and (claim := self._skips.ran(slot, case))
                and not self._may_be_the_card(slot, result)
            ):
                earlier = () if slot.is_fresh_for(planned) else slot.process.last_ids
                failed = result.outcome in FAILURES
                found = Disagreement(case, *claim, self._skips.before[case], slot, earlier, failed)
                group = self._groups.before(case) if case.groups else ()
                if control := self._skip_controls.control_for(found, group):
                    self._retries.add(control)
            if result.outcome not in FAILURES:
                self._health.passed(slot, planned, result)
            return False
        return True

    def _line_up_retry(self, slot: Slot, retry: PlannedAttempt, may_stay: bool) -> None:
        """A test that must run in one process with others must not pass merely because it is now alone."""
        grouped = bool(retry.case.groups) and retry.kind != "control" and self._policy.isolate != "test"
        if grouped and retry.kind == "rerun" and may_stay and not slot.retired:
            retry.in_place, slot.planned = True, retry
            return
        if grouped:
            retry.after = slot.line.give_rest_of_group()
        plain = retry.kind == "rerun" and not grouped
        retry.shares &= plain and self._policy.isolate == "worker"
        self._retries.add(retry, can_wait=plain)

    def _give_up_replay(self, slot: Slot, breaker: Case, result: AttemptSummary) -> None:
        """An earlier test failed or ended the process. A retry that ran without it would prove nothing."""
        may_be_the_card = self._may_be_the_card(slot, result)
        retries = [one for one in slot.replay if not one.serves]
        slot.replay.clear()
        for retry in retries:
            if breaker not in retry.before:
                self._retries.add(retry)
            elif retry.is_first and may_be_the_card and not retry.avoids & slot.cards:
                retry.avoids |= slot.cards  # It has had no attempt yet, and another card may allow one.
                self._retries.add(retry)
            elif retry.kind == "first" or not (result.breaks_process or may_be_the_card):
                tries = self._groups.broke_replay(breaker, hung=result.outcome == "timeout")
                retry.alone |= tries > 1  # Its neighbours may be the cause, and so may its card.
                retry.avoids |= slot.cards
                retry.kind = "device" if retry.kind == "same card" else retry.kind
                self._retries.add(retry)
            else:
                retry.controlled |= retry.kind == "same card" and may_be_the_card
                if not self._give_up(retry, may_move=may_be_the_card):
                    self._resume(retry.after)

    def _line_up(self, cases: Sequence[Case]) -> None:
        """Queues tests once more, each after the earlier ones of its group."""
        whole, planned = self._groups.sort_out(cases)
        self._queue.add(whole)
        for first in planned:
            self._retries.add(first)

    def _line_up_rest_of_group(self, slot: Slot) -> None:
        """Takes in that a slot's worker is gone, with all that its tests had left there for later ones."""
        line, isolate = slot.line, self._policy.isolate
        if line.cases and line.cases[0].stays_with_previous and not self._policy.one_process:
            if isolate == "file" and slot.ran and slot.ran[-1][0].path != line.cases[0].path:
                return
            rest = line.give_rest_of_group()
            (self._resume if self._groups.before(*rest) else line.put_first)(rest)

    def _resume(self, rest: Sequence[Case]) -> None:
        """Plans the rest of a group for a new process, which runs the group's earlier tests first."""
        if rest:
            self._retries.add(PlannedAttempt(rest[0], after=tuple(rest[1:])))

    def _give_up_stranded(self) -> None:
        def is_stranded(retry: PlannedAttempt) -> bool:
            able = [slot for slot in self.slots if self._can_make(slot, retry)]
            if retry.kind in ("same card", "control"):
                return not any(retry.cards <= slot.cards for slot in able)
            return not able and not all(slot.retired for slot in self.slots)  # That cuts the stage short.

        if self._retries and (self._skips.is_any_lacked or any(slot.retired for slot in self.slots)):
            while retry := self._retries.take(is_stranded):
                if not self._give_up(retry, may_move=True):
                    self._resume(retry.after)

    def _can_make(self, slot: Slot, retry: PlannedAttempt) -> bool:
        return not slot.retired and not (retry.is_for_a_group and self._skips.lacks(slot, retry.case))

    def _give_up(self, retry: PlannedAttempt, may_move: bool) -> bool:
        """Deals with a retry or control that cannot be made as planned. Says whether it goes elsewhere."""
        if retry.kind == "same card" and may_move:
            retry.kind = "device"
            self._retries.add(retry)
            return True
        if retry in self._skip_controls and self._skip_controls.make_possible(retry, self.slots):
            self._retries.add(retry)
            return True
        self._health.give_up(retry)
        if retry.doubts_last_result and not retry.alone and any(slot.mates for slot in self.slots):
            retry.alone = True  # A neighbour's reset may be what ended the tests before it.
            self._retries.add(retry)
            return True
        if retry in self._skip_controls:
            self._blame_skip(self._skip_controls.give_up(retry))
        elif retry.kind != "control":
            self._given_up.append(retry)
            self._settle(retry.case, failed=True)
        return False

    def _settle(self, case: Case, failed: bool, accepted: bool = False) -> None:
        assert self.unsettled
        self.unsettled -= 1
        self._groups.settled(case)
        self._failures += failed and not accepted
        self.halted |= 0 < self._policy.maxfail <= self._failures
        self._commands.append(messages.Settle(case, failed, accepted))

    def _withdraw(self, settled: Sequence[Case], unsettled: Sequence[Case] = ()) -> None:
        if settled or unsettled:
            self._commands.append(messages.Withdraw((*settled, *unsettled)))
            self.unsettled = (self.unsettled or 0) + len(settled)

    # Cards.

    def _probe(self, cards: frozenset[str]) -> None:
        due = cards - self._health.probing - self._health.out_of_use if self._policy.probes else frozenset()
        self._health.probing |= due
        self._commands += map(messages.Probe, sorted(due))

    def _distrust(self, slot: Slot, how: str, certain: bool = False) -> None:
        if certain or self._skips.peers(slot):  # With no card to turn to, its word is all that there is.
            self._health.sees_no_gpu.update((slot, *slot.mates))
            for card in sorted(slot.cards):
                self._take_out_of_use(card, difference=how)

    def _blame_skip(self, found: Disagreement) -> None:
        """The order of the tests does not explain a skip, so its card or its process saw no GPU."""
        if found.card_cleared:
            self._suspect_processes.append(found)
            return
        for case, runner in found.grouped:
            self._health.move(case, runner, found.skipper)
        how = f'it skipped {found.case.key[0]} ("{found.reason}"), which runs on another card'
        self._distrust(found.skipper, how)

    def _take_out_of_use(self, card: str, witnesses: Sequence[Case] = (), difference: str = "") -> None:
        if card in self._health.out_of_use:
            return
        self._health.out_of_use.add(card)
        self._commands.append(messages.TakeOutOfUse(card, tuple(witnesses), difference))
        for slot in self.slots:
            slot.retired |= card in slot.cards
            slot.parked &= card not in slot.cards
            if slot.retired and slot.planned and slot.state is not SlotState.RUNNING:
                self._retries.put_back(slot.planned)
                slot.planned = None

    def _relieve(self, slot: Slot) -> None:
        """Moves on the tests of a slot that cannot run them. If it saw no GPU, all that it ran goes too."""
        line = slot.line
        if slot not in self._health.sees_no_gpu:
            if line.cases and not line.prefetched and (slot.retired or self._health.is_suspected(slot)):
                self._resume(line.give_rest_of_group())
                self._queue.relieve(slot)
        elif slot.state is SlotState.EMPTY:
            (passed, retries), skipped = self._health.take_back_all(slot), self._skips.take_back(slot)
            self._run_again(passed, retries, skipped, line.give_all())

    def _repeat_ended_processes(self) -> None:
        """Runs again what a process passed that may have seen no GPU, as it may have used the CPU."""
        ended = [one for one in self._suspect_processes if one.before_skip.of_worker is not one.skipper.ran]
        for found in ended:
            self._suspect_processes.remove(found)
            slot, process = found.skipper, found.before_skip
            cases = {case for case, _ in process.of_worker[process.start :]} - self._repeated
            if cases and not self._policy.process_per_test:
                self._repeated |= cases
                self._run_again(
                    self._health.take_back(slot, cases), self._health.take_back_retries(slot, cases)
                )

    def _run_again(
        self,
        passed: Sequence[Case],
        retries: Sequence[PlannedAttempt],
        skipped: Sequence[Case] = (),
        waiting: Sequence[Case] = (),
    ) -> None:
        self._withdraw([*passed, *(retry.case for retry in retries)], skipped)
        self._line_up([*passed, *skipped, *waiting])
        for retry in retries:
            self._retries.add(replace(retry, in_place=False, shares=False))

    # Handing out work.

    def _employ(self, slot: Slot, now: float) -> None:
        if self.halted or slot.retired:
            return self._finish(slot, now)
        if self.unsettled is None or self._health.is_probed(slot):
            return None
        if self._retries and not (slot.planned or slot.replay or slot.amid_group):
            self._reserve_retry(slot)
        if slot.replay:
            fit = True
        elif slot.planned:
            fit = slot.planned.in_place or not slot.ran or _may_share(slot, slot.planned)
        elif not self._health.is_suspected(slot) and self._find_work(slot, now):
            isolate, path = self._policy.isolate, slot.line.cases[0].path
            fit = not slot.ran or isolate == "worker" or (isolate == "file" and slot.ran[-1][0].path == path)
        elif self._queue.has_work_for(slot) or self._stands_by(slot):
            return None
        else:
            fit = False
        return self._run_next(slot, now) if fit else self._finish(slot, now)

    def _find_work(self, slot: Slot, now: float) -> bool:
        # While nothing has worked, tests from all over the suite go first, to see if anything does.
        wants_sample = self.early_stop.wants_samples and not slot.ran
        if wants_sample and (sample := self.early_stop.sample(self._queue.movable(slot))):
            self._queue.move_first(sample, slot)
        if self._queue.supply(slot, now):
            return True
        # With nothing else to do, a worker tries what another card skipped or lacked.
        may_confirm = self._skips and (not slot.ran or self._policy.isolate == "worker")
        if may_confirm and not self._gathers(slot):
            questions = iter(partial(self._skips.question_for, slot), None)
            slot.line.take(
                sorted(islice(questions, MOST_IN_A_BATCH if self._policy.batches else 1), key=in_file_order)
            )
        return bool(slot.line.cases)

    def _gathers(self, slot: Slot) -> bool:
        """Whether reruns and skips to confirm should wait for more of their kind, to share a start."""
        others = (one.planned for one in self.slots if one is not slot and one.state is SlotState.RUNNING)
        return self._policy.batches and any(one and one.kind == "first" for one in others)

    def _stands_by(self, slot: Slot) -> bool:
        """Whether an idle worker stays to confirm skips, which would otherwise cost a start."""
        if not self._policy.stand_by or self._retries or self._health.is_suspected(slot):
            return False
        others = [other for other in self.slots if other is not slot]
        busy = [other for other in others if other.state is SlotState.RUNNING and other.is_peer_of(slot)]
        idle = [other for other in others if other.state is SlotState.IDLE]
        return any(not any(map(other.is_peer_of, idle)) for other in busy)

    def _run_next(self, slot: Slot, now: float) -> None:
        line, policy, in_batch = slot.line, self._policy, bool(slot.line.batched)
        if slot.planned and not slot.replay:
            if slot.planned.brings_its_group:
                slot.planned.before = self._groups.before(slot.planned.case, *slot.planned.after)
            slot.replay += self._retries.replay_for(slot.planned, policy)
        if policy.process_per_test or (policy.batches and not in_batch):
            slot.process_from = len(slot.ran)
        slot.planned = planned = slot.replay.popleft() if slot.replay else PlannedAttempt(line.next_case(now))
        if planned.after:
            line.put_first(planned.after)
            planned.after = ()
        if not planned.shares:
            slot.reran = None
        elif slot.reran is not None or not slot.ran:
            slot.reran = slot.reran or set()
            slot.reran.add(planned.case)
        is_first = planned.kind == "first"
        may_prefetch = policy.prefetches and policy.isolate != "test" and is_first and slot.ran
        most = line.worth_prefetching() if may_prefetch else 0
        starts_batch = policy.batches and (is_first or bool(slot.replay)) and not in_batch
        size = len(line.cases) if starts_batch else most
        size = len(slot.replay) if starts_batch and slot.replay else size
        later = line.cases if is_first or planned.case.groups else ()
        coming = islice(chain((one.case for one in slot.replay), later), size + 1)
        following = tuple(takewhile(lambda case: case.path == planned.case.path, coming))
        # pytest must know what follows a test: another of this file, or else another file.
        ends_file = len(following) <= most and self._queue.pooled
        line.prefetch(0 if starts_batch else len(following) if ends_file else max(len(following) - 1, 0), now)
        last = not slot.replay and not self._queue.has_work_for(slot)
        share = (self.unsettled or 0) // len(self.slots)
        order = messages.Run(
            slot.number, planned, following, line.prefetched, last, share, policy.one_process
        )
        self._command(slot, SlotState.RUNNING, order, now)

    def _worth_starting(self, slot: Slot, now: float) -> bool:
        kept_out = any(mate.holds(lambda retry: retry.needs_whole_card) for mate in slot.mates)
        if self.halted or slot.retired or self._health.is_probed(slot) or kept_out:
            return False
        if self._retries and not slot.planned:
            self._reserve_retry(slot)
        if self.unsettled is None:
            return sum(one.state is not SlotState.EMPTY for one in self.slots) < self.first_starts
        if slot.planned or slot.line.cases or self._must_list(slot):
            return True
        if self._health.is_suspected(slot):
            return False
        if self._skips and self._skips.has_question_for(slot) and not self._gathers(slot):
            up = (other for other in self.slots if other.warm or other.state is SlotState.STARTING)
            if not any(not other.retired and self._skips.has_question_for(other) for other in up):
                return True
        return self._queue.is_worth_a_start(slot, now)

    def _must_list(self, slot: Slot) -> bool:
        """A listing that may lack tests is compared with a second card's, on each model of card."""
        if not self._needs_second_listing or slot.starts or not slot.cards:
            return False
        started = [one for one in self.slots if one.starts and one.model == slot.model]
        confirmed = any(one.is_peer_of(other) for one in started for other in started)
        return not confirmed and (not started or any(map(slot.is_peer_of, started)))

    def _all_done(self) -> bool:
        busy = (
            self._queue
            or self._retries
            or self._skips
            or any(one.planned or one.replay for one in self.slots)
        )
        return self.halted or (self.unsettled is not None and not busy)

    def _reserve_retry(self, slot: Slot) -> None:
        # A retry needs a fresh process. While there is work, only urgent news is worth a warm one.
        free, suspected = not self._queue.has_work_for(slot), self._health.is_suspected(slot)
        has_whole_card = free and all(one.state is SlotState.EMPTY and not one.planned for one in slot.mates)

        def suits(retry: PlannedAttempt) -> bool:
            if not self._can_make(slot, retry) or (
                retry.needs_whole_card and slot.mates and not has_whole_card
            ):
                return False
            if retry.kind == "control":
                return retry.cards <= slot.cards
            if retry.kind == "same card":  # One at a time, as one that resets the card would end the other.
                due = free or suspected or not slot.ran or bool(retry.after)
                taken = any(mate.holds(lambda other: other.kind == "same card") for mate in slot.mates)
                return due and retry.cards <= slot.cards and not taken
            if retry.kind == "device" or retry.avoids:
                ranks = (self._rank(one, retry) for one in self.slots if self._can_make(one, retry))
                return self._rank(slot, retry) == min(ranks)
            if suspected:
                return False
            may_end_the_stage = 0 < self._policy.maxfail <= self._failures + len(self._retries)
            urgent = may_end_the_stage or bool(retry.after and not slot.line.cases)
            if retry.shares and self._policy.batches and not urgent:
                return free and not self._gathers(slot)
            return free or not slot.ran or urgent or _may_share(slot, retry)

        slot.planned = self._retries.take(suits)

    def _rank(self, slot: Slot, retry: PlannedAttempt) -> tuple[bool, bool]:
        """Ranks a slot for a retry that moves: lowest for another card that is itself beyond suspicion."""
        left = retry.avoids | retry.cards if retry.kind == "device" else retry.avoids
        return not slot.cards.isdisjoint(left), self._health.suspicion(slot.cards) > 0

    def _finish(self, slot: Slot, now: float) -> None:
        slot.line.batched = 0
        self._command(slot, SlotState.ENDING, messages.Finish(slot.number), now)

    def _command(self, slot: Slot, state: SlotState, command: Command, now: float) -> None:
        slot.state, slot.since = state, now
        self._commands.append(command)

    def _issued(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands


def _may_share(slot: Slot, retry: PlannedAttempt) -> bool:
    """Ordinary failures share a fresh process, in which each has one attempt."""
    return retry.shares and slot.reran is not None and retry.case not in slot.reran
