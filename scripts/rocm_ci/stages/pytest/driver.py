"""Connects the scheduler to real workers: their messages become its events, and its commands their orders."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from rocm_ci.environments.packages import no_pytest
from rocm_ci.errors import UnsoundError
from rocm_ci.gpus.leases import escape
from rocm_ci.processes.commands import TICK, Completed
from rocm_ci.results.model import FAILURES, Attempt
from rocm_ci.runner import health
from rocm_ci.runner.context import CutShortError, StageContext
from rocm_ci.scheduling.commands import Abandon, Command, Drain, Finish, Probe, Run, Settle, Start
from rocm_ci.scheduling.retries import AttemptFacts
from rocm_ci.scheduling.scheduler import Scheduler
from rocm_ci.scheduling.time_limits import Limit
from rocm_ci.signatures.matcher import match
from rocm_ci.stages.pytest import coverage
from rocm_ci.stages.pytest.crew import Crew
from rocm_ci.stages.pytest.endings import Endings
from rocm_ci.stages.pytest.evidence import Evidence, entry_from, log_of
from rocm_ci.stages.pytest.settings import Settings
from rocm_ci.stages.pytest.startup import StartUp
from rocm_ci.stages.pytest.suite import Suite
from rocm_ci.stages.pytest.tally import Tally
from rocm_ci.stages.pytest.workers import Launcher, Worker
from rocm_ci.text import count
from rocm_ci.worker.channel import Phase

_NAP = 0.005


class OtherWorkerCountError(Exception):
    def __init__(self, workers: int) -> None:
        self.workers = workers


class Driver:
    def __init__(self, context: StageContext, follow_flag: bool) -> None:
        self.tally = Tally(context)
        self.cache: Path | None = None  # pytest's.
        self._context = context
        self._journal = context.journal
        self._scheduler = Scheduler([lease.cards for lease in context.leases])
        self._launcher = Launcher(context, follow_flag)
        self._crew = Crew()
        self._evidence = Evidence(context)
        self._start_up = StartUp(context, self._evidence)
        self._endings = Endings(context, self._evidence)
        self._settings = Settings(context)
        self._suite: Suite | None = None
        self._lister: Worker | None = None
        self._eager_slots: set[int] = set()  # Where a lazy import came out differently.
        self._probes: dict[str, Future[Completed]] = {}
        self._halted_by: str | None = None

    def run(self) -> None:
        with ThreadPoolExecutor() as self._threads:
            try:
                self._loop()
            finally:
                self._crew.disband(self._launcher.unused())
                for case, finding in self._scheduler.retries.findings():
                    self._journal.finding(case.key, finding)
        self.tally.record()
        if not self._context.stop.reason:
            self._conclude()

    def _loop(self) -> None:
        self._obey(self._scheduler.tick(time.monotonic()))
        next_round = 0.0
        while not self._scheduler.finished and not self._context.stop.reason:
            slots = [self._scheduler.slots[number] for number in self._crew.by_slot]
            if all(slot.promised * slot.pace > 4 * _NAP for slot in slots):
                time.sleep(_NAP)  # Nobody waits for us, and results are cheaper to take in by the handful.
            news = self._crew.listen(TICK, self._on_message)
            if news or time.monotonic() >= next_round:
                self._make_round()
                next_round = time.monotonic() + TICK

    def _make_round(self) -> None:
        for worker in self._crew:
            if worker.link.process.finished():
                self._on_ended(worker)
            else:
                self._watch(worker)
                self._relay(worker)
        for card, probe in list(self._probes.items()):
            if probe.done():
                healthy = health.judge_probe(self._context, card, self._probes.pop(card).result())
                self._obey(self._scheduler.probed(card, healthy, time.monotonic()))
        self._recall_leads()
        if self._suite is None and all(worker.ready for worker in self._crew):
            self._obey(self._scheduler.halt(time.monotonic()))  # Nobody is left who could collect.
        self._obey(self._scheduler.tick(time.monotonic()))
        self.tally.progress(self._crew)

    def _watch(self, worker: Worker) -> None:
        """A worker that seems late may have gone on to other tests, which must not run unheard."""
        worker.link.flush()
        if worker.overdue:
            self._crew.end_overdue(worker)
        elif worker.waited > (limit := self._limit(worker)).seconds and worker.link.process.status is None:
            clock = worker.clock
            self._recall(worker)
            self._hear_out(worker)
            # A permit that is gone was taken, and the result that says so is on its way.
            went_on = (
                self._scheduler.slots[worker.slot].promised and worker.waited < self._settings.import_limit
            )
            if worker.clock == clock and not went_on:
                self._crew.declare_overdue(worker, limit)

    def _limit(self, worker: Worker) -> Limit:
        if worker.trial and not (worker.importing or worker.provisional or worker.tearing_down):
            return self._scheduler.limit(worker.trial.case)
        return Limit(self._settings.import_limit, "the import-timeout")

    def _recall_leads(self) -> None:
        for worker in self._crew:
            if self._scheduler.outstays_lead(worker.slot, time.monotonic()):
                self._recall(worker)

    def _recall(self, worker: Worker) -> None:
        self._scheduler.recalled(worker.slot, worker.link.permits.recall())

    def _hear_out(self, worker: Worker) -> None:
        while (messages := worker.link.receive()) is not None:
            for kind, fields in messages:
                self._on_message(worker, kind, fields)

    def _relay(self, worker: Worker, final: bool = False) -> None:
        if self._settings.uncaptured and (lines := worker.link.output.new_lines(final)):
            self._context.display.say(lines)

    def _conclude(self) -> None:
        if self._suite is None:
            raise self._start_up.error()
        self._start_up.record()
        self._endings.record(any_test_red=bool(self.tally.red))
        left, scheduler = self._scheduler.unsettled or 0, self._scheduler
        if left and self._halted_by:
            raise CutShortError(f"The stage was cut short: {self._halted_by}.")
        if left and scheduler.halted:
            self._journal.notice(f"--maxfail stopped the stage, with {count(left, 'test')} to go.")
        elif left:
            lack = "healthy cards" if scheduler.retries.drained else "workers that can start"
            raise CutShortError(f"The stage has too few {lack} left, with {count(left, 'test')} to go.")

    # The scheduler's commands.

    def _obey(self, commands: list[Command]) -> None:
        for command in commands:
            match command:
                case Run():
                    self._run_test(self._crew.by_slot[command.slot], command)
                case Settle(case, failed):
                    self.tally.settled(case.key[0], failed)
                case Start(slot):
                    lister = self._suite is None and slot == 0
                    lazy = self._context.stage.lazy and not lister and slot not in self._eager_slots
                    self._crew.add(self._launcher.launch(slot, lazy, self._start_up.unimportable))
                    if self._scheduler.slots[slot].starts > 1:  # One restart is seldom the last.
                        self._launcher.stand_by(slot)
                case Finish(slot):
                    self._finish(self._crew.by_slot[slot])
                case Abandon(slot):
                    self._crew.by_slot[slot].dismissed = True
                    self._crew.by_slot[slot].link.process.kill()
                case Probe(card):
                    self._probes[card] = self._threads.submit(health.probe, self._context, card)
                case Drain(card, witnesses) if witnesses:
                    health.drain_for(self._context, card, [case.key[0] for case in witnesses])

    def _run_test(self, worker: Worker, command: Run) -> None:
        assert self._suite
        case = command.trial.case
        if case.path in worker.unimportable:  # It crashed one worker, but another imported it.
            self._finish(worker)
            return
        order: dict[str, Any] = {"path": case.path}
        order["tests"] = [case.position, *(later.position for later in command.following)]
        order["last"], order["attempt"] = command.last, command.trial.number
        if case.path not in worker.opened:
            worker.opened.add(case.path)
            order |= vars(self._suite.files[case.path])
        worker.trial, worker.output_mark = command.trial, worker.link.output.size()
        worker.began = worker.clock = time.monotonic()
        worker.link.permits.recall()
        worker.link.permits.grant(command.permits)
        worker.link.send("run", order)

    def _finish(self, worker: Worker) -> None:
        worker.finishing, worker.trial, worker.clock = True, None, time.monotonic()
        worker.output_mark = worker.link.output.size()
        worker.link.send("finish")

    # What workers say.

    def _on_message(self, worker: Worker, kind: str, fields: dict[str, Any]) -> None:
        if not worker.overdue and not worker.dismissed:  # Past its limit, the timeout stands.
            getattr(self, f"_on_{kind.replace('-', '_')}")(worker, fields)

    def _on_no_pytest(self, worker: Worker, fields: dict[str, Any]) -> None:
        raise no_pytest(self._context.project.python)

    def _on_workers(self, worker: Worker, fields: dict[str, Any]) -> None:
        raise OtherWorkerCountError(fields["count"])

    def _on_broken(self, worker: Worker, fields: dict[str, Any]) -> None:
        worker.broken = True

    def _on_configured(self, worker: Worker, fields: dict[str, Any]) -> None:
        self._settings = Settings(self._context, **fields)
        worker.clock = time.monotonic()
        if self._settings.junit:
            self._context.facts.junit_paths[self._context.stage.name] = Path(
                self._context.directory, os.path.expandvars(Path(self._settings.junit).expanduser())
            )
        if self._settings.collect_only:
            self._context.facts.misused = True
            raise UnsoundError("--collect-only runs no test. Use pytest itself to list the tests.")

    def _on_cache(self, worker: Worker, fields: dict[str, Any]) -> None:
        self.cache = Path(fields["folder"])

    def _on_measuring(self, worker: Worker, fields: dict[str, Any]) -> None:
        self._context.facts.coverage_files.append(worker.home / "coverage")
        self._context.facts.coverage = partial(coverage.report, self._context)

    def _on_importing(self, worker: Worker, fields: dict[str, Any]) -> None:
        worker.importing = (fields["path"], fields["id"]) if fields["path"] else None
        worker.began = worker.clock = time.monotonic()

    def _on_uncollectable(self, worker: Worker, fields: dict[str, Any]) -> None:
        entry = entry_from(fields["entry"], self._context.directory)
        if self._suite is None:
            self._start_up.unimportable.setdefault(entry.path, entry)
            worker.dismissed = True
            worker.link.process.kill()

    def _on_visible(self, worker: Worker, fields: dict[str, Any]) -> None:
        if why := escape(worker.lease, fields["variables"]):
            culprit = worker.trial.case.key[0] if worker.trial else "A conftest or a plugin"
            raise UnsoundError(
                f"{culprit} moved a worker outside its lease: {why}. "
                "Remove the project's own GPU pinning, or skip it where ROCM_CI_WORKER is set."
            )

    def _on_ready(self, worker: Worker, fields: dict[str, Any]) -> None:
        worker.entries = [entry_from(entry, self._context.directory) for entry in fields["entries"]]
        worker.saw_red = bool(worker.errors)
        self._start_up.ready(worker)
        if self._suite is None and not worker.lazy and self._lister not in list(self._crew):
            self._lister, worker.clock = worker, time.monotonic()
            worker.link.send("list")
        else:
            self._mark_ready(worker)

    def _mark_ready(self, worker: Worker) -> None:
        worker.ready, worker.clock = True, None
        self.tally.started(worker)
        self._obey(self._scheduler.worker_ready(worker.slot, time.monotonic()))

    def _on_listed(self, worker: Worker, fields: dict[str, Any]) -> None:
        entries = self._start_up.collected_by(worker)
        suite = self._suite = Suite(self._context, self._settings, fields["runs"], entries)
        self.tally.total = len(suite.cases) + len(suite.entries)
        for entry in suite.entries:
            self.tally.settled(entry.id, entry.attempt.outcome in FAILURES)
            if entry.attempt.outcome in FAILURES:
                self.tally.show(entry.id, entry.attempt)
        self._obey(self._scheduler.collected(suite.cases, self._settings.policy, time.monotonic()))
        self._mark_ready(worker)

    def _on_differs(self, worker: Worker, fields: dict[str, Any]) -> None:
        assert worker.trial
        if not self._eager_slots:
            name = worker.trial.case.key[0].partition("::")[0]
            self._journal.notice(f"{name} comes out differently when imported alone, so `lazy` fell back.")
        self._eager_slots.add(worker.slot)
        worker.saw_red = True  # Its import may have raised.
        self._finish(worker)

    def _on_missing(self, worker: Worker, fields: dict[str, Any]) -> None:
        message = "This worker collected other tests than the first. Make the collection the same every time."
        self._on_result(worker, {"outcome": "error", "message": message, "log": [[message, 0, ""]]})

    def _on_earlier(self, worker: Worker, fields: dict[str, Any]) -> None:
        worker.earlier = [*worker.earlier[-3:], fields["text"]]

    def _on_leaving(self, worker: Worker, fields: dict[str, Any]) -> None:
        worker.provisional, worker.clock = fields, time.monotonic()

    def _on_teardown_failed(self, worker: Worker, fields: dict[str, Any]) -> None:
        message = f"A module or session teardown failed after {fields['after']}: {fields['message']}"
        self._journal.problem(message.partition("\n")[0], log=log_of(fields))
        signature = match(log_of(fields))
        worker.link.send("spoiled" if signature and signature.effect != "ok" else "unharmed")

    def _on_tearing_down(self, worker: Worker, fields: dict[str, Any]) -> None:
        worker.tearing_down, worker.clock = fields["now"], time.monotonic()

    def _on_spoiled(self, worker: Worker, fields: dict[str, Any]) -> None:
        self._finish(worker)

    def _on_warnings(self, worker: Worker, fields: dict[str, Any]) -> None:
        self._endings.count_warnings(**fields)

    def _on_status(self, worker: Worker, fields: dict[str, Any]) -> None:
        worker.own_status = fields["own"]

    def _on_halted(self, worker: Worker, fields: dict[str, Any]) -> None:
        if fields["red"] and not self._halted_by:
            self._journal.problem(f"During {self._context.stage.name}, {fields['reason']}.")
        worker.halted, self._halted_by = not fields["red"], fields["reason"]
        if worker.ready:
            self._obey(self._scheduler.halt(time.monotonic()))
            self._recall_leads()

    def _on_result(self, worker: Worker, fields: dict[str, Any]) -> None:
        attempt, verdict = self._evidence.reported(worker, fields)
        goes_on = "goes_on" in fields
        self._attempt_ended(worker, attempt, verdict, goes_on)
        if goes_on:
            worker.trial, worker.output_mark = self._scheduler.slots[worker.slot].trial, fields["output_size"]
            worker.began, worker.clock = worker.began + attempt.seconds, time.monotonic()

    def _attempt_ended(
        self, worker: Worker, attempt: Attempt, verdict: AttemptFacts, goes_on: bool = False
    ) -> None:
        self.tally.attempted(worker, attempt)
        worker.saw_red |= attempt.outcome in FAILURES
        worker.trial = worker.clock = worker.provisional = None
        worker.earlier = []
        self._obey(self._scheduler.attempt_ended(worker.slot, verdict, time.monotonic(), goes_on))
        if attempt.outcome in FAILURES:  # It may have stopped the stage, or put a card in doubt.
            self._recall_leads()

    # How workers end.

    def _on_ended(self, worker: Worker) -> None:
        self._hear_out(worker)
        self._relay(worker, final=True)
        faulty = False
        if not worker.ready:
            self.tally.started(worker)
            faulty = not worker.dismissed and self._start_up.failed(worker)
        elif worker.trial and worker.importing:
            self._on_differs(worker, {})
        elif not (worker.halted and worker.trial):
            faulty = self._judge_ending(worker)
        stuck = worker.link.process.stuck
        if stuck:
            message = f"A process on {worker.place} could not be killed, so the stage went on without it."
            self._journal.problem(f"{message} It is likely stuck in the driver.", "warning")
        self._crew.remove(worker)
        # A second hang before any test would cost as much again.
        hopeless = faulty and worker.overdue is not None and not self._scheduler.slots[worker.slot].ran
        self._obey(self._scheduler.worker_ended(worker.slot, time.monotonic(), faulty, stuck or hopeless))

    def _judge_ending(self, worker: Worker) -> bool:
        """Returns whether it died with no test to blame."""
        if worker.trial and worker.provisional:
            self._endings.blame_none(worker, f"in a module's teardown, after {worker.trial.case.key[0]}")
            attempt, verdict = self._evidence.reported(worker, worker.provisional)
            self._attempt_ended(worker, attempt, verdict._replace(spoiled=True))
        elif worker.trial and worker.phase is not Phase.BETWEEN_TESTS:
            attempt, verdict = self._evidence.died(worker)
            self._attempt_ended(worker, attempt, verdict._replace(spoiled=True))
        elif not worker.finishing:
            self._endings.blame_none(worker, "between tests")
            return True
        else:
            self._endings.judge_status(worker)
        return False
