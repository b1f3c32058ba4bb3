"""Decides what each worker does next: a state machine from events to commands, with no I/O and no clock.

Each public method is an event, takes the time, and returns the commands that follow from it.
"""

from collections import deque
from collections.abc import Collection, MutableSequence, Sequence

from rocm_ci.journal.records import FAILURES
from rocm_ci.scheduling.breaker import Breaker
from rocm_ci.scheduling.cases import Case, in_running_order, units_of, weigh
from rocm_ci.scheduling.commands import Abandon, Command, Finish, Run, Start
from rocm_ci.scheduling.density import Density
from rocm_ci.scheduling.ledger import Ledger, Policy
from rocm_ci.scheduling.retries import AttemptFacts, Trial
from rocm_ci.scheduling.slots import Slot, SlotState
from rocm_ci.scheduling.time_limits import Limit, time_limit

MAX_BARREN_STARTS = 2
WORTH_SHARING = 0.25  # Seconds. A shorter wait does not pay for splitting a file.
# A worker that waits for each order runs quick tests at a third of its speed, so it gets this much ahead.
LEAD_SECONDS = 0.3
SLOW_TEST = 0.1  # Seconds. Once a test has run this long, the lead is taken back.
MAX_LEAD = 256


class Scheduler(Ledger):
    def __init__(
        self, leases: Sequence[frozenset[str]], models: Sequence[str] = (), density: Density | None = None
    ) -> None:
        """Makes a slot for each lease, which is given as its cards and their model."""
        super().__init__(leases, models)
        self._density = density  # Says how many of the slots work. Without it, all do.
        self._timed = False  # Whether the tests' weights are seconds from the history.
        self._start_seconds = 0.0  # What the latest start of a worker took, and so what a restart costs.

    @property
    def finished(self) -> bool:
        return not self._probing and all(slot.state is SlotState.EMPTY for slot in self.slots)

    def limit(self, case: Case) -> Limit:
        """A test's time limit as of now. It can shrink while the test runs."""
        return time_limit(case, self._policy.limits, self._families[case.family])

    def tick(self, now: float) -> list[Command]:
        """Gives work to idle slots, and starts the workers that are worth it. It is also the first event."""
        if self._density:
            self._park(self._density, now)
        self._plan_controls()
        if self._doubts:
            skips, lost = self._doubts.unanswerable()
            for case in (*skips, *lost):
                self._settle(case, failed=case in lost)
        for slot in self.slots:
            if slot.blind:
                self._run_elsewhere(slot)
            elif slot.queue and not slot.promised and (slot.retired or self._held(slot)):
                self._pool.appendleft(list(slot.queue))
                slot.take([])
        for slot in self.slots:  # Workers that are up go first, so that none starts in vain.
            if slot.state is SlotState.IDLE:
                self._employ(slot, now)
        for slot in self.slots:
            if slot.state is SlotState.EMPTY and self._worth_starting(slot, now):
                slot.starts += 1
                self._command(slot, SlotState.STARTING, Start(slot.number), now)
            elif slot.state is SlotState.STARTING and slot.starts > 1 and self._all_done():
                self._command(slot, SlotState.ENDING, Abandon(slot.number), now)
        return self._issued()

    def collected(self, cases: Sequence[Case], policy: Policy, now: float) -> list[Command]:
        self._policy = policy
        self._timed = weigh(cases)
        in_order = policy.one_process and cases
        self._pool = deque(
            [list(cases)] if in_order else in_running_order(cases, len(self.slots), self._timed)
        )
        self.unsettled = len(cases)
        self.breaker = Breaker(cases, sum(not slot.retired for slot in self.slots), policy.stops_if_hopeless)
        self._ranks = {case: rank for rank, case in enumerate(cases)}
        return self.tick(now)

    def collected_more(self, cases: Sequence[Case], now: float) -> list[Command]:
        """Takes in tests that the first worker did not have."""
        self._pool += units_of(cases)
        self._ranks |= {case: rank for rank, case in enumerate(cases, len(self._ranks))}
        self.unsettled = (self.unsettled or 0) + len(cases)
        return self.tick(now)

    def found_blind(self, number: int, how: str, now: float, certain: bool = False) -> list[Command]:
        """Takes in that a slot's card differs from the others, as one does that the framework cannot see."""
        self._convict(self.slots[number], how, certain)
        return self.tick(now)

    def lost_teardowns(self, number: int, cases: Collection[Case]) -> list[Command]:
        """Takes in that the fixtures which these tests set up were never torn down. They run again."""
        self._run_again(self.slots[number], cases)
        return self._issued()

    def worker_ready(self, number: int, now: float) -> list[Command]:
        slot = self.slots[number]
        if slot.state is SlotState.STARTING:
            self._start_seconds = now - slot.since
            slot.state, slot.since = SlotState.IDLE, now
        return self.tick(now)

    def attempt_ended(
        self, number: int, facts: AttemptFacts, now: float, goes_on: bool = False
    ) -> list[Command]:
        """Takes in a result. With `goes_on`, the worker used a permit, and `slot.trial` is its next test."""
        slot = self.slots[number]
        trial, slot.trial = slot.trial, None
        assert trial
        if trial.case.groups and not trial.in_place:
            del slot.company[len(slot.company) if trial.case.glued else 0 :]
            slot.company.append(trial.case)
        if self._density and trial.kind == "first":
            self._density.finished(trial.case.weight)
            if facts.outcome in FAILURES and facts.blame == "contention":
                self._density.contended(slot.since, now)
        self._judge(slot, trial, facts)
        slot.ran.append((trial.case, now))
        slot.state, slot.since, slot.barren_starts = SlotState.IDLE, now, 0
        slot.promised = slot.promised - 1 if goes_on else 0
        slot.pace = max(facts.seconds, slot.pace * 0.8)
        if goes_on:
            slot.state, slot.trial = SlotState.RUNNING, Trial(slot.next_case(now))
            return self._issued()
        if facts.spoiled:
            self._command(slot, SlotState.ENDING, Finish(number), now)
        elif facts.outcome not in FAILURES and trial.kind == "first" and slot.queue:
            self._employ(slot, now)  # The common case, which changes nothing for other slots.
            return self._issued()
        return self.tick(now)

    def worker_ended(
        self, number: int, now: float, faulty: bool = False, lost: bool = False, stuck: bool = False
    ) -> list[Command]:
        """Empties a slot, and hands back a test that was not begun. A `lost` or `stuck` one is retired."""
        slot = self.slots[number]
        slot.barren_starts += faulty and not slot.ran
        if lost or stuck or slot.barren_starts >= MAX_BARREN_STARTS:
            slot.retired, slot.parked = True, False
        if stuck and self._policy.probes:
            self._probe(slot.cards)
        if slot.trial:
            slot.trial.in_place = False
        if slot.replay:  # It must begin again, in a fresh process.
            slot.trial, slot.state = slot.drop_replay(), SlotState.RUNNING
        if slot.trial and slot.trial.kind == "first" and not slot.trial.before:
            slot.take([slot.trial.case, *slot.queue])
        elif slot.trial and (slot.retired or slot.state is SlotState.RUNNING):
            self.retries.waiting.insert(0, slot.trial)
        if slot.retired or slot.state is SlotState.RUNNING:
            slot.trial = None
        self.halted |= self._policy.one_process and bool(slot.ran)
        slot.ran.clear()
        slot.company, slot.reran = [], None
        slot.promised = 0
        slot.state, slot.since = SlotState.EMPTY, now
        return self.tick(now)

    def outstays_lead(self, number: int, now: float) -> bool:
        """Whether its worker should lose its permits, so that others can share what is lined up."""
        slot = self.slots[number]
        late = now > slot.since + SLOW_TEST or now > slot.ordered + 2 * LEAD_SECONDS
        return bool(slot.promised) and (late or self.halted or slot.retired or self._held(slot))

    def recalled(self, number: int, permits: int) -> None:
        """Takes in that the worker can no longer use this many permits."""
        self.slots[number].promised -= permits

    def probed(self, card: str, healthy: bool, now: float) -> list[Command]:
        self._probing.discard(card)
        if not healthy:
            self._drain(card, ())
        return self.tick(now)

    def halt(self, now: float) -> list[Command]:
        """Halts the stage: running tests finish, and no other begins."""
        self.halted = True
        return self.tick(now)

    def _park(self, density: Density, now: float) -> None:
        """Keeps as many slots at work as the density says. The first are those that are spread best."""
        usable = [slot for slot in self.slots if slot.parked or not slot.retired]
        if self._pool or any(slot.queue for slot in usable):  # The last tests say nothing of throughput.
            density.tick(all(slot.warm for slot in usable[: density.workers]), now)
        for rank, slot in enumerate(usable):
            committed = slot.amid_group or slot.replay or (slot.trial and slot.state is not SlotState.RUNNING)
            slot.parked = slot.retired = rank >= density.workers and (slot.parked or not committed)

    def _held(self, slot: Slot) -> bool:
        """Whether its card is in doubt, so that it takes no ordinary work for now."""
        return not self._probing.isdisjoint(slot.cards) or self.retries.on_probation(slot.cards)

    def _kept_out(self, slot: Slot) -> bool:
        trials = (mate.replay[-1] if mate.replay else mate.trial for mate in slot.mates)
        return any(trial and trial.kind == "contention" for trial in trials)

    def _employ(self, slot: Slot, now: float) -> None:
        if self.halted or slot.retired:
            self._command(slot, SlotState.ENDING, Finish(slot.number), now)
            return
        if self.unsettled is None or not self._probing.isdisjoint(slot.cards):
            return
        if self.retries.pending and not (slot.trial or slot.replay or slot.amid_group):
            self._reserve_retry(slot)
        if slot.replay:
            fit = True
        elif slot.trial:
            fit = slot.trial.in_place or not slot.ran or self._may_share(slot, slot.trial)
        elif self._held(slot) or not (self._find_work(slot, now) or self._find_question(slot)):
            if not self._work_for(slot) and not self._stands_by(slot):
                self._command(slot, SlotState.ENDING, Finish(slot.number), now)
            return
        else:
            fit = not slot.ran or not self._isolated(slot.ran[-1][0], slot.queue[0])
        if fit:
            self._run_next(slot, now)
        else:
            self._command(slot, SlotState.ENDING, Finish(slot.number), now)

    def _find_question(self, slot: Slot) -> bool:
        """With nothing else to do, a worker gives its second opinion."""
        may_run = self._doubts and (not slot.ran or self._policy.isolate == "worker")
        if may_run and (case := self._doubts.question_for(slot)):
            slot.take([case])
        return bool(slot.queue)

    def _stands_by(self, slot: Slot) -> bool:
        """Whether an idle worker stays for a second opinion, which would otherwise cost a start."""
        if not self._policy.stand_by or self.retries.pending or self._held(slot):
            return False
        others = [other for other in self.slots if other is not slot]
        busy = [other for other in others if other.state is SlotState.RUNNING and other.is_peer_of(slot)]
        idle = [other for other in others if other.state is SlotState.IDLE]
        return any(not any(map(other.is_peer_of, idle)) for other in busy)

    def _run_next(self, slot: Slot, now: float) -> None:
        slot.trial = trial = slot.next_trial(now)
        if not trial.shares:
            slot.reran = None
        elif slot.reran is not None:
            slot.reran.add(trial.case)
        elif not slot.ran:
            slot.reran = {trial.case}
        path, lead = trial.case.path, 0
        may_lead = self._policy.lead and self._policy.isolate != "test" and trial.kind == "first"
        if may_lead and slot.ran and slot.pace < SLOW_TEST / 2:
            lead = int(LEAD_SECONDS / max(slot.pace, LEAD_SECONDS / MAX_LEAD))
        following = slot.line_up(path, lead + 1) if trial.kind == "first" or trial.case.groups else ()
        # pytest must know what follows a test: another of this file, or else another file.
        ends_file = len(following) <= lead and bool(self._pool)
        slot.promised = len(following) if ends_file else max(len(following) - 1, 0)
        if self._policy.batches and trial.kind == "first" and not trial.case.glued:
            following, slot.promised = slot.line_up(path, (self.unsettled or 0) // len(self.slots) + 1), 0
        slot.ordered, last = now, not self._work_for(slot)
        self._command(slot, SlotState.RUNNING, Run(slot.number, trial, following, slot.promised, last), now)

    def _isolated(self, last: Case, case: Case) -> bool:
        isolate = self._policy.isolate
        return isolate == "test" or (isolate == "file" and last.path != case.path)

    def _take_sample(self, slot: Slot) -> None:
        """While nothing has worked, tests from all over the suite go first, to see if anything does."""
        queues: list[MutableSequence[Case]] = [one.queue for one in self.slots if not one.warm or one is slot]
        holders = {case: queue for queue in (*queues, *self._pool) for case in queue}
        if case := self.breaker.sample(sorted(holders, key=self._ranks.__getitem__)):
            holders[case].remove(case)
            self._pool = deque(filter(None, self._pool))
            slot.take([case, *slot.queue])

    def _find_work(self, slot: Slot, now: float) -> bool:
        if self.breaker.wants_samples and not slot.ran:
            self._take_sample(slot)
        if not slot.queue and self._pool:
            slot.take(self._pool.popleft())
        elif not slot.queue and (busiest := self._busiest(slot, now, WORTH_SHARING, warm=True)):
            slot.take(busiest.give_tail())
        return bool(slot.queue)

    def _busiest(self, thief: Slot, now: float, worth: float, warm: bool) -> Slot | None:
        """The slot to take work from. A warm worker at once relieves one whose worker must restart."""

        def backlog(slot: Slot) -> float:
            restarting = warm and not slot.warm
            return slot.backlog(now, self._timed) + (self._start_seconds + worth) * restarting

        slots = [slot for slot in self.slots if slot is not thief and slot.can_share(slot.promised)]
        busiest = max(slots, key=backlog, default=None)
        return busiest if busiest and backlog(busiest) >= worth else None

    def _work_for(self, slot: Slot) -> bool:
        """Whether there is ordinary work that it has, or might yet be given."""
        return bool(slot.queue or self._pool) or any(other.can_share() for other in self.slots)

    def _worth_starting(self, slot: Slot, now: float) -> bool:
        if self.halted or slot.retired or not self._probing.isdisjoint(slot.cards) or self._kept_out(slot):
            return False
        if self.retries.pending and not slot.trial:
            self._reserve_retry(slot)
        if self.unsettled is None or slot.trial or slot.queue:
            return True
        if self._held(slot):
            return False
        if self._doubts and self._doubts.has_question_for(slot):
            up = (other for other in self.slots if other.warm or other.state is SlotState.STARTING)
            if not any(not other.retired and self._doubts.has_question_for(other) for other in up):
                return True
        coming = sum(
            other.state is SlotState.STARTING and not (other.queue or other.trial) for other in self.slots
        )
        if len(self._pool) > coming:
            return True
        worth = (WORTH_SHARING + self._start_seconds) * (1 + coming)
        return self._busiest(slot, now, worth, warm=False) is not None

    def _all_done(self) -> bool:
        busy = (
            self._pool
            or self.retries.pending
            or any(slot.queue or slot.trial or slot.replay for slot in self.slots)
        )
        return self.halted or (self.unsettled is not None and not busy and not self._doubts)

    def _reserve_retry(self, slot: Slot) -> None:
        # A retry needs a fresh process. While there is work, only urgent news is worth a warm one.
        free = not self._work_for(slot)
        for trial in self.retries.waiting:
            if self._suits(slot, trial, free):
                self.retries.waiting.remove(trial)
                slot.trial = trial
                return
        reruns = self.retries.reruns
        if (
            reruns
            and not self._held(slot)
            and (self._may_share(slot, reruns[0]) or self._suits(slot, reruns[0], free))
        ):
            slot.trial = reruns.popleft()

    def _may_share(self, slot: Slot, trial: Trial) -> bool:
        """Ordinary failures share a fresh process, in which each has one attempt."""
        return trial.shares and slot.reran is not None and trial.case not in slot.reran

    def _suits(self, slot: Slot, trial: Trial, free: bool) -> bool:
        if trial.kind == "control":
            return trial.cards <= slot.cards
        if trial.kind == "device":
            return self._rank(slot, trial) == min(self._rank(s, trial) for s in self.slots if not s.retired)
        if self._held(slot):
            return False
        if trial.kind == "contention" and slot.mates:
            return free and all(mate.state is SlotState.EMPTY and not mate.trial for mate in slot.mates)
        may_end_the_stage = 0 < self._policy.maxfail <= self._failures + self.retries.pending
        return free or not slot.ran or may_end_the_stage or bool(trial.after and not slot.queue)

    def _rank(self, slot: Slot, trial: Trial) -> tuple[bool, bool]:
        """Ranks a slot for a device retry: lowest for another card that is itself beyond suspicion."""
        return not slot.cards.isdisjoint(trial.cards), self.retries.suspicion(slot.cards) > 0

    def _command(self, slot: Slot, state: SlotState, command: Command, now: float) -> None:
        slot.state, slot.since = state, now
        self._commands.append(command)

    def _issued(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands
