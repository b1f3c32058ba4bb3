"""Connects the scheduler to real workers: what they say becomes its events, and its commands their work."""

import math
import select
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from rocm_ci.environments.sanitizer import summary, take_reports
from rocm_ci.errors import CutShortError
from rocm_ci.journal.records import FAILURES, Attempt, TestKey
from rocm_ci.plan import DEFAULT_TIMEOUT
from rocm_ci.processes.commands import TICK, Completed, end_all
from rocm_ci.runner import groups, health, selection
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.density import AutoDensity
from rocm_ci.runner.executor import (
    Executor,
    Halt,
    Listener,
    ListingSummary,
    RawResult,
    Ready,
    SeesNoGpu,
    State,
    Worker,
)
from rocm_ci.runner.listings import ListingComparison, SickSlot
from rocm_ci.runner.lockout import Lockout
from rocm_ci.runner.meter import Meter
from rocm_ci.runner.recorder import Recorder
from rocm_ci.runner.selection import Listing
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import (
    Abandon,
    Command,
    Finish,
    Policy,
    Probe,
    Run,
    Settle,
    Start,
    TakeOutOfUse,
    Withdraw,
)
from rocm_ci.scheduling.scheduler import Scheduler
from rocm_ci.scheduling.time_limits import Limit
from rocm_ci.words import count

_NAP = 0.005


class Runner:
    """Runs one stage on its leases. With `in_order`, it runs just those tests, in one process."""

    def __init__(
        self,
        context: StageContext,
        executor: Executor,
        in_order: Sequence[TestKey] | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.meter = Meter(context)
        self.attempts = {key: Attempt("not-run") for key in in_order or ()}  # Kept only for those.
        self._context = context
        self._executor = executor
        self._in_order = in_order is not None
        self._recorder = Recorder(context)
        self._listings = ListingComparison(context)
        self._groups = groups.GroupComparison(context)
        self._listener = listener
        self._results: dict[Case, list[RawResult]] = {}  # Of unsettled tests, for the listener.
        leases = context.leases
        self._auto = (
            AutoDensity(context)
            if context.stage.workers_per_card == "auto" and leases[1:] and leases[0].cards
            else None
        )
        self._scheduler = Scheduler(
            [lease.cards for lease in leases],
            [lease.model for lease in leases],
            self._auto.density if self._auto else None,
        )
        if context.stage.traits.lists:
            if context.left.only is not None:
                self._scheduler.first_starts = max(len(context.left.only), 1)
            elif context.plan.only and not context.plan.shard:  # A shard is dealt from two cards' listings.
                self._scheduler.first_starts = len(context.plan.only)
        self._unlisted: set[str] = set()  # The files that are reported in place of their tests.
        self._workers: dict[int, Worker] = {}  # By slot.
        self._probes: dict[str, Future[Completed]] = {}  # By card.
        self._due: dict[int, Start] = {}  # By slot: the workers that wait to be started.
        self._lockout = Lockout(context)
        self._halted_by: str | None = None
        self._next_round = 0.0

    def run(self) -> None:
        with ThreadPoolExecutor(2 * len(self._context.host.gpus) + 4) as self._threads:
            try:
                self._loop()
            finally:
                self._end_all()
                self._recorder.record_findings(self._scheduler.findings())
                self._context.in_doubt = [case.key for case in self._scheduler.left_in_doubt()]
                self._context.journal.in_doubt(self._context.in_doubt)
                self._groups.report_left_out(self._scheduler.left_out_of_groups())
                self._context.resets.record(self._context.journal)
        self.meter.record()
        if self._auto:
            self._auto.record()
        if not self._context.stop.reason:
            self._listings.conclude()
            self._executor.conclude()
            self._explain_rest()

    def _loop(self) -> None:
        begin = (
            self._scheduler.found_groups if groups.are_expected(self._context.left) else self._scheduler.tick
        )
        self._obey(begin(time.monotonic()))
        while not self._scheduler.finished and not self._context.stop.reason:
            if all(self._scheduler.seconds_ahead(slot) > 4 * _NAP for slot in self._workers):
                time.sleep(_NAP)  # Nobody waits for us, and results are cheaper to take in by the handful.
            self._listen()
            if time.monotonic() >= self._next_round:
                self._next_round = time.monotonic() + TICK
                self._make_round()

    def _listen(self) -> None:
        poll = select.poll()
        owners: dict[int, Worker] = {}
        for worker in self._workers.values():
            owners |= dict.fromkeys(worker.descriptors(), worker)
            if worker.process and not (worker.state is State.IDLE and worker.process.finished()):
                poll.register(worker.process, select.POLLIN)
        for descriptor in owners:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(max(self._next_round - time.monotonic(), 0) * 1000):
            if descriptor in owners:
                self._hear(owners[descriptor])
            else:
                self._next_round = 0.0  # A process may have ended.

    def _look_at_driver(self, now: bool = False) -> None:
        for worker in self._lockout.look(self._workers.values(), now):
            commands = self._scheduler.saw_no_gpu_since(worker.slot, self._lockout.open_at)
            self._lockout.taken_back.update(*(one.cases for one in commands if isinstance(one, Withdraw)))
            self._obey(commands)

    def _make_round(self) -> None:
        self._look_at_driver()
        if self._context.watches_gpu:
            self._context.gpu_use.look_for_queues(self._context.leases)
        for worker in list(self._workers.values()):
            ended = worker.has_ended()  # Asked first, so that its last words are heard.
            self._hear(worker)
            (self._on_ended if ended else self._watch)(worker)
        for card, probe in list(self._probes.items()):
            if probe.done():
                self._note_gpu_use()
                healthy = health.judge_probe(self._context, card, self._probes.pop(card).result())
                self._obey(self._scheduler.probed(card, healthy, time.monotonic()))
        if self._auto:
            self._auto.look()
            self.meter.share_among(self._auto.density.workers)
        self._recall_prefetched()
        self._start_due()
        listing = self._due or any(worker.doing is State.STARTING for worker in self._workers.values())
        if self._scheduler.unsettled is None and not listing:
            self._obey(self._scheduler.halt(time.monotonic()))
        self._obey(self._scheduler.tick(time.monotonic()))
        self.meter.progress(self._workers.values())

    def _note_gpu_use(self) -> None:
        """A probe opens the driver too, so what was opened beside one proves nothing."""
        if not self._probes:
            self._context.note_gpu_use()
        elif self._context.watch and self._context.watch.opened():
            self._context.gpu_use.beside_probe = True

    def _watch(self, worker: Worker) -> None:
        """Holds a worker to its limit. One that seems late may have gone on to other tests, unheard."""
        if worker.state is State.OVERDUE:
            worker.end_overdue()
        elif worker.state not in (State.IDLE, State.DISMISSED) and (flood := worker.flood()):
            before = worker.state, worker.since
            self._hear(worker)  # The output may be that of several tests.
            if (worker.state, worker.since) == before and worker.process and worker.process.status is None:
                worker.stop_flood(flood)
        elif worker.state is not State.DISMISSED and worker.process and worker.process.status is None:
            overhead, since = Limit(self._executor.overhead_limit, "the import-timeout"), worker.since
            testing = worker.planned if worker.state is State.TESTING else None
            limit = self._scheduler.limit(testing.case) if testing else overhead
            if testing and worker.in_fixtures:
                limit = max(limit, overhead, Limit(DEFAULT_TIMEOUT, "the default limit, for fixtures"))
            if limit.seconds == math.inf and worker.waited > DEFAULT_TIMEOUT and worker.waits_for_gpu:
                limit = Limit(DEFAULT_TIMEOUT, "the default limit, for the wait")
            if worker.waited > limit.seconds:
                self._scheduler.recalled(worker.slot, worker.recall())
                self._hear(worker)
                # A prefetched test that is gone was taken, and the result that says so is on its way.
                went_on = self._scheduler.prefetched(worker.slot) and worker.waited < overhead.seconds
                if worker.since == since and not went_on:
                    worker.time_out(limit)

    def _recall_prefetched(self) -> None:
        for worker in self._workers.values():
            if self._scheduler.should_recall(worker.slot, time.monotonic()):
                self._scheduler.recalled(worker.slot, worker.recall())

    def _obey(self, commands: list[Command]) -> None:
        for command in commands:
            match command:
                case Settle(case, failed, accepted):
                    self._recorder.release(case)
                    self.meter.settled(case.key, failed, accepted)
                    if self._listener:
                        self._listener.settled(case, self._results.pop(case, ()))
                case Withdraw(cases):
                    self._recorder.withdraw(cases)
                    self.meter.withdrawn(case.key for case in cases)
                case Run(slot, planned):
                    # Before any test goes on without them, since a killed run has no end.
                    self._groups.report_left_out(self._scheduler.left_out_of_groups())
                    self._workers[slot].begin(planned, time.monotonic())
                    self._workers[slot].run(self._scheduler.up_to_date(command))
                    self._scheduler.batched(slot, self._workers[slot].batched)
                case Start(slot):
                    self._due[slot] = command
                    self._start_due()
                case Finish(slot):
                    self._workers[slot].finish()
                    self._next_round = 0.0
                case Abandon(slot) if slot in self._due:
                    del self._due[slot]
                    self._obey(self._scheduler.worker_ended(slot, time.monotonic()))
                case Abandon(slot):
                    self._workers[slot].dismiss()
                case Probe(card):
                    self._note_gpu_use()
                    self._probes[card] = self._threads.submit(health.probe, self._context, card)
                case TakeOutOfUse():
                    health.take_out_of_use(self._context, command)

    def _start_due(self) -> None:
        """Starts the workers that are due. During a reset they wait for the driver, or would see no GPU."""
        if self._due and not self._lockout.is_locked:
            self._look_at_driver(now=True)
        while self._due and not self._lockout.is_locked:
            start = self._due.pop(next(iter(self._due)))
            self._workers[start.slot] = self._executor.start(*start)
            self._next_round = 0.0  # A worker with no process of its own wakes nobody.

    def _take_quick_passes(self, worker: Worker) -> None:
        """Plain passes are most of a large binary's results, and are far cheaper by the thousand."""
        while (
            worker.batched
            and not self._lockout.suspects(worker)
            and self._scheduler.may_pass_ahead(worker.slot)
            and (seconds := worker.quick_passes())
        ):
            cases = self._scheduler.passed_ahead(worker.slot, seconds, time.monotonic())
            self._recorder.record_passes(worker, cases, seconds)
            self.meter.passed(worker, cases, sum(seconds))
            worker.begin(self._scheduler.in_hand(worker.slot), time.monotonic())
            worker.enter(State.PREPARING)

    def _hear(self, worker: Worker) -> None:
        self._take_quick_passes(worker)
        for event in worker.hear():
            match event:
                case RawResult():
                    self._on_result(worker, event)
                    self._take_quick_passes(worker)
                case ListingSummary():
                    self._on_summary(worker, event)
                case Listing():
                    self._on_listing(worker, event)
                case SeesNoGpu():
                    self._on_sick(self._listings.sees_no_gpu(worker))
                case Ready():
                    self._on_ready(worker)
                case Halt(reason):
                    self._halted_by = reason
                    if worker.doing is not State.STARTING:
                        self._obey(self._scheduler.halt(time.monotonic()))
                        self._recall_prefetched()
        self._list_or_begin(worker)

    def _on_summary(self, worker: Worker, summary: ListingSummary) -> None:
        self._look_at_driver(now=True)
        if self._lockout.voids_listing(worker):
            worker.dismiss()
            self._scheduler.void_start(worker.slot)
        else:
            self._listings.summed_up(worker, summary)
            if summary.grouping and self._scheduler.unsettled is None:
                self._obey(self._scheduler.found_groups(time.monotonic()))

    def _list_or_begin(self, worker: Worker) -> None:
        workers = self._workers.values()
        while worker.state is State.STARTING and (step := self._listings.next_step(worker, workers)):
            worker.enter(State.STARTING)  # Waiting for its turn counts against no limit.
            if step == "wait":
                return
            if step == "begin":
                for sick in self._listings.newly_sick():
                    self._on_sick(sick)
                self._on_ready(worker)
            elif listing := worker.list_tests():
                self._on_listing(worker, listing)

    def _on_ready(self, worker: Worker) -> None:
        if worker.state is not State.DISMISSED:  # Its own listing may have done that.
            worker.rest()
            self.meter.started(worker)
            self._obey(self._scheduler.worker_ready(worker.slot, time.monotonic()))

    def _on_listing(self, worker: Worker, whole: Listing) -> None:
        listing = self._listings.listed(worker, whole)
        if self._scheduler.unsettled is not None:
            cases = [] if self._in_order else selection.select(self._context, listing, late=True)[0]
            self._groups.take_later(whole.cases, cases, worker.place)
            self.meter.total = (self.meter.total or 0) + len(cases)
            if self._listener:
                self._listener.selected(cases, ())
            self._obey(self._scheduler.collected_more(cases, time.monotonic()))
            return
        if self._in_order:
            listed = {case.key: case for case in listing.cases}
            cases = [listed[key] for key in self.attempts if key in listed]
            usual = listing.policy
            policy = Policy(
                usual.limits, prefetches=usual.prefetches, batches=usual.batches, one_process=True
            )
            self.meter.total = len(cases)
        else:
            (cases, unlisted), policy = selection.select(self._context, listing), listing.policy
            self._groups.take_first(whole.cases, cases)
            self.meter.total = len(cases) + len(unlisted)
            if self._listener:
                self._listener.selected(cases, unlisted)
            for entry in unlisted:
                self._unlisted.add(entry.id)
                self.meter.unlisted(entry.id, entry.attempt)
            if not selection.has_all_chosen(self._context, listing):
                self._scheduler.confirm_listing()
        may_stop = not (self._in_order or self._context.stage.never_stops or self._context.left.has_passes)
        policy = replace(policy, probes=bool(self._context.plan.probe), stops_if_hopeless=may_stop)
        self._obey(self._scheduler.collected(cases, policy, time.monotonic()))

    def _on_sick(self, sick: SickSlot) -> None:
        disproved = [(entry.id, 0) for entry in sick.disproved if entry.id in self._unlisted]
        self._unlisted.difference_update(name for name, _ in disproved)
        self._context.journal.withdraw(disproved, whole=True)
        self.meter.withdrawn(disproved)
        self.meter.total = (self.meter.total or 0) - len(disproved)
        self._obey(self._scheduler.card_differs(sick.slot, sick.why, time.monotonic(), sick.certain))

    def _on_result(self, worker: Worker, raw: RawResult, dead: bool = False) -> None:
        ended = time.monotonic()  # Before the look, so that a later reset does not take it back.
        if dead or raw.reported.outcome in FAILURES:
            self._context.check_space()
        if self._lockout.is_worth_a_look(worker, raw):
            self._look_at_driver(now=True)
        self._lockout.correct(worker, raw)
        attempt, result = self._recorder.record(worker, raw, self._scheduler.slots[worker.slot].process)
        if self._listener and worker.planned and worker.planned.kind != "control":
            earlier = () if worker.planned.kind == "first" else self._results.get(worker.planned.case, ())
            self._results[worker.planned.case] = [*earlier, raw]
        if not (result.absent or raw.cut_needlessly):
            self.meter.attempted(worker, attempt, raw.start_seconds)
        if self._in_order and worker.planned:
            self.attempts[worker.planned.case.key] = attempt
        if dead or self._in_order:
            result = result._replace(breaks_process=dead)
        worker.rest()
        self._obey(self._scheduler.attempt_ended(worker.slot, result, ended, raw.goes_on))
        if raw.goes_on:
            worker.begin(self._scheduler.in_hand(worker.slot), worker.began + attempt.seconds)
        if attempt.outcome in FAILURES:  # It may have stopped the stage, or made a card suspected.
            self._recall_prefetched()

    def _on_ended(self, worker: Worker) -> None:
        self._context.check_space()
        self._look_at_driver(now=True)  # Later, its last passes could not be taken back.
        if worker.doing is State.STARTING:
            self.meter.started(worker)
        if raw := worker.account_for_end():
            self._on_result(worker, raw, dead=True)
        self._obey(self._scheduler.lost_teardowns(worker.slot, worker.lost_teardowns))
        stuck = bool(worker.process and worker.process.stuck)
        if stuck:
            message = f"A process on {worker.place} could not be killed, so the stage went on without it."
            self._context.journal.problem("worker", f"{message} It is likely stuck in the driver.", "warning")
        self._listings.forget(worker)
        self._lockout.forget(worker)
        self._workers.pop(worker.slot).close()
        if self._context.project.sanitizer and (report := take_reports(worker.reports)):
            message = f"A sanitizer's report came after the last test on {worker.place}: {summary(report)}"
            self._context.journal.problem("sanitizer", message.partition("\n")[0], log=report)
        hung = worker.hang is not None
        self._obey(
            self._scheduler.worker_ended(
                worker.slot, time.monotonic(), worker.failed_outside_tests, hung, stuck
            )
        )

    def _end_all(self) -> None:
        testing = [worker for worker in self._workers.values() if worker.state is State.TESTING]
        if self._context.stop.reason and testing:
            for worker in testing:  # Stacks from outside would take longer than a cancelled run has.
                worker.ask_for_stacks()
            time.sleep(TICK)
        end_all([worker.process for worker in self._workers.values() if worker.process])
        for worker in self._workers.values():
            if self._context.stop.reason and worker.planned and (raw := worker.interrupted()):
                before = self._scheduler.slots[worker.slot].process
                self.meter.attempted(worker, self._recorder.record(worker, raw, before)[0])
            worker.close()

    def _explain_rest(self) -> None:
        """Says why tests are left, if any are."""
        left = 0 if self._in_order else self._scheduler.unsettled
        if left and self._halted_by:
            raise CutShortError(f"The stage was cut short: {self._halted_by}.")
        if left and self._scheduler.early_stop.tripped:
            raise CutShortError(self._scheduler.early_stop.message)
        if left and self._scheduler.halted:
            self._context.journal.note(f"--maxfail stopped the stage, with {count(left, 'test')} to go.")
        elif left:
            lack = "healthy cards" if self._scheduler.has_lost_cards else "workers that can start"
            raise CutShortError(f"The stage has too few {lack} left, with {count(left, 'test')} to go.")
