"""Frameworks without processes, whose workers tell the real runner what the world's tests do."""

import sys
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from itertools import count
from math import inf
from types import SimpleNamespace

from oracle.behaviour import DEATHS, SHARE_A_PROCESS, is_reset
from rocm_ci.environments.prepare import Environment, prepare
from rocm_ci.frameworks.command import CommandExecutor
from rocm_ci.frameworks.launcher import absent
from rocm_ci.frameworks.registry import run_in_order, run_stage
from rocm_ci.git import checkout_of
from rocm_ci.gpus.load import Load, Memory
from rocm_ci.gpus.sysroot import is_resetting
from rocm_ci.journal.imported import ImportedTest
from rocm_ci.journal.records import Attempt, Failure, SharedFixture
from rocm_ci.processes.process import scratch_folder
from rocm_ci.report.page import write_page
from rocm_ci.runner.executor import Executor, ListingSummary, RawResult, Ready, State, Worker
from rocm_ci.runner.loop import Runner
from rocm_ci.runner.selection import Listing, Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Policy

_FOREVER = None
_SECONDS = (0.001, 0.001, 0.01, 0.2, 0.6)  # That a test may take.
_NEARLY = 0.05  # Seconds between two tests, within which the runner may take them for neighbours.


def edges(simulation, scratch):
    """The parts of the product that start processes or cost time, each with what takes its place."""

    def run_simulated(context):
        if simulation.world.framework == "command":
            run_stage(context)
        else:
            Runner(context, _Executor(simulation, context)).run()

    def run_chosen(context, tests, lease):
        truth, context = simulation.truth, replace(context, leases=[lease])
        serialised = "AMD_SERIALIZE_KERNEL" in context.stage.env
        if serialised or context.stage.never_waits:  # It is no attempt.
            own = simulation.truth = copy(truth)
            own.ledger, own.stop_at, own.serialised = list(truth.ledger), None, serialised
        try:
            Runner(context, _Executor(simulation, context), in_order=tests).run()
        finally:
            simulation.truth = truth

    return [
        (run_stage, run_simulated),
        (run_in_order, run_chosen),
        (CommandExecutor, lambda context: _Executor(simulation, context)),
        (prepare, lambda *_, **__: nullcontext(Environment(sys.executable, {}, {}))),
        (scratch_folder, scratch),
        (Load, lambda _: SimpleNamespace(idle_cpus=lambda: inf, memory=lambda: Memory(inf, inf))),
        (is_resetting, lambda *_: simulation.truth.locked),
        (checkout_of, lambda _: None),
        (write_page, lambda _, path: path.touch()),
    ]


class _Executor(Executor):
    def __init__(self, simulation, context):
        self.simulation, self.context, self.framework = simulation, context, simulation.world.framework
        self.listed = {}  # By card: its ids, and the files that it could not list.
        self._numbers = count()

    def start(self, slot, is_replacement):
        kinds = {"pytest": _Pytest, "gtest": _GoogleTest, "scripts": _Scripts, "command": _Command}
        return kinds.get(self.framework, _Worker)(self, next(self._numbers), slot)

    def listing(self, ids, unlisted, grouped):
        context, tests, cases = self.context, self.simulation.truth.tests, []
        for position, name in enumerate(ids):
            file = tests[name].file
            path = {"ctest": "build", "scripts": name}.get(self.framework, file)
            case = Case((name, 0), path, position, reruns=context.stage.reruns or 0)
            case.no_cases = tests[name].kind == "no parameters"
            case.function, case.groups = name.rpartition("[")[0], (file,) * grouped
            cases.append(case)
        return Listing(cases, self.policy(), unlisted)

    def policy(self):
        stays = self.framework == "pytest"
        limits = self.context.limits(None, self.context.stage.timeout)
        policy = Policy(limits, prefetches=stays, stand_by=stays, batches=self.framework == "gtest")
        return replace(policy, process_per_test=self.framework not in SHARE_A_PROCESS)


class _Process:
    pid = status = None
    stuck = False

    def __init__(self, worker):
        self._worker = worker

    def kill(self):
        self._worker.die()

    def finished(self):
        return self.status is not None


class _Worker(Worker):
    """Runs each test in a process of its own, as for CTest.

    Its life is a generator, which yields events for the runner, and the seconds that it must wait.
    """

    lists_for_itself = False

    def __init__(self, executor, number, slot):
        context, simulation = executor.context, executor.simulation
        super().__init__(number, slot, context.leases[slot], context.scratch / str(number))
        self.executor, self.context, self.simulation = executor, context, simulation
        self.truth, self.card, self.pid = simulation.truth, self.lease.devices[0], simulation.processes
        self.process = _Process(self)
        self.running = self.event = None  # The test in hand, and what has become of it.
        self.last_words = ""
        # The earlier runs had no sick card.
        self.grouped = simulation.world.lists_groups(self.card if self.truth.sickness else None)
        simulation.processes += 1
        simulation.workers.append(self)
        self._do(self.starting())

    def run(self, order):
        self._do(self.testing(order))

    def finish(self):
        super().finish()
        if not self.process.finished():
            self._do(self.leaving())

    def rest(self):
        if self.planned:
            self.simulation.last_busy[self.card, self.slot] = self.simulation.now
        super().rest()

    def hear(self):
        while self.due is not None and self.due <= self.simulation.now and not self.process.finished():
            steps, self.due = self._steps, None
            for step in steps:
                if step is _FOREVER or isinstance(step, float):
                    self.due = step and self.simulation.now + step
                    break
                yield step
                if self._steps is not steps:
                    break

    def has_ended(self):
        return self.process.finished()

    def descriptors(self):
        return [] if self.process.finished() else [self.number]

    def close(self):
        self.simulation.workers.remove(self)

    def die(self):
        self.process.status = -9
        self._do(iter(()))

    def dismiss(self):
        super().dismiss()
        self.executor.listed.pop(self.card, None)

    def account_for_end(self):
        if self.state is State.DISMISSED or not self.event:
            return None
        return self.result_of(self.event)

    def list_tests(self):
        return self.executor.listing(self.ids, self.unlisted, self.grouped)

    def starting(self):
        listed = self.executor.listed
        if self.card not in listed or self.lists_for_itself:
            yield self.simulation.rng.choice([0.05, 0.3, 1.5])
            listed[self.card] = yield from self.listing()
        self.ids, self.unlisted = listed[self.card]
        size = len(self.truth.tests if self.simulation.world.lists_as_many else self.ids)
        digest = hash((*self.ids, self.grouped))
        yield ListingSummary(size, digest, self.unlisted, True, self.grouped * len(self.ids))

    def listing(self):
        ids, unlisted = [], []
        for file in self.truth.files():
            event, own = self.truth.listing(self.pid, self.card, file)
            yield from self.waiting(event)
            ids += own
            for failure in event.failures:
                attempt = Attempt("error", phase="import", message=_message(failure))
                unlisted.append(Unlisted(file, file, attempt, _log(failure)))
        return ids, unlisted

    def testing(self, order):
        yield (yield from self.attempting(order.planned.case.key[0]))

    def attempting(self, name):
        if name not in self.ids:
            return absent()
        self.running, self.event = name, None
        began = self.simulation.now
        yield self.simulation.rng.choice(_SECONDS)
        self.event = event = self.truth.run(self.pid, self.card, name, self.neighbour_since(began))
        yield from self.waiting(event)
        outcome = event.failures[-1].outcome if event.failures else None
        if any(map(is_reset, event.failures)):
            for other in self.simulation.workers:
                if other is not self and not other.process.finished():
                    other.meet_reset(event)
        if outcome == "crashed":
            self.die()
        if outcome in DEATHS:
            yield _FOREVER
        self.running = self.event = None
        return self.result_of(event)

    def neighbour_since(self, began):
        mates = [one for one in self.simulation.workers if one is not self and one.card == self.card]
        if any(one.running and not one.process.finished() for one in mates):
            return True
        ends = self.simulation.last_busy.items()
        lately = any(
            card == self.card and slot != self.slot and end > began - _NEARLY for (card, slot), end in ends
        )
        return None if lately or any(one.planned for one in mates) else False

    def leaving(self):
        self.die()
        yield _FOREVER

    def waiting(self, event):
        if event.what == "waits":
            self.simulation.signal_soon()
            yield _FOREVER

    def meet_reset(self, reset):
        if self.running and not self.event:
            self.event = self.truth.reset(self.pid, self.card, self.running, reset)
            if self.event.failures:
                self.die()

    def result_of(self, event):
        reason = self.truth.reason(event) if event.what in ("skipped", "xfailed") else ""
        result = RawResult(Attempt(event.what, self.waited, message=reason), declined=event.what == "xfailed")
        result.reported.never_ran = result.declined
        failures = [(Failure(one.outcome, _message(one)), _log(one)) for one in event.failures]
        lost = event.failures[-1] if event.failures and event.failures[-1].outcome in DEATHS else None
        if lost:
            result.log, result.failures = lost.message, failures[:-1]
            result.earlier = "".join(log for _, log in result.failures)
            if self.hang:
                self.hang.end(result, "Timed out")
            else:
                result.reported.signal, result.death = "SIGABRT", "The test died of SIGABRT"
        elif failures:
            result.reported.phase, result.reported.message = "call", failures[0][0].message
            if self.truth.tests[event.subject].kind == "set-up error":
                result.reported.outcome, result.reported.phase = "error", "setup"
            result.log, result.failures = (
                "".join(log for _, log in failures),
                failures if failures[1:] else [],
            )
        return result

    def _do(self, steps):
        self._steps, self.due = steps, self.simulation.now


class _Scripts(_Worker):
    """Its tests depend on no card, so the first worker lists them."""

    def starting(self):
        self.ids, self.unlisted = list(self.truth.tests), []
        if self.number == 0:
            yield self.list_tests()
        yield Ready()


class _GoogleTest(_Worker):
    """Runs a batch of cases in each process. Each case has a suite of its own."""

    batch = ()

    def run(self, order):
        if self.batch and self.batch[0] is not order.planned.case:
            self.finish()
            return
        if not self.batch:
            halves = order.planned.kind == "first" and not order.one_process
            most = (len(order.following) + 1) // 2 if halves else None
            self.batch = [order.planned.case, *order.following[:most]]
            if self.batch[1:] and order.planned.shares:
                self.simulation.shortcuts.add("batched reruns")
            self.pid, self.simulation.processes = self.simulation.processes, self.simulation.processes + 1
            self.context.journal.write(SharedFixture(self.number, order.planned.case.path, True))
        super().run(order)

    @property
    def batched(self):
        return len(self.batch[1:])

    def quick_passes(self):
        """The cases that its process has passed before the runner looked. The last is never among them."""
        seconds, unbegun = [], not self.running and not self.event and not self.process.finished()
        while unbegun and self.batched and self.simulation.rng.random() < 0.7 and self._next_passes():
            self.truth.run(*self._next_run())
            self.simulation.last_busy[self.card, self.slot] = self.simulation.now
            self.simulation.shortcuts.add("quick passes")
            del self.batch[0]
            seconds.append(0.0)
        return seconds

    def _next_run(self):
        return self.pid, self.card, self.batch[0].key[0], self.neighbour_since(self.simulation.now)

    def _next_passes(self):
        name, trial = self.batch[0].key[0], copy(self.truth)
        trial.ledger = list(trial.ledger)
        is_plain = name in self.ids and self.truth.tests[name].kind != "leak"
        return is_plain and trial.run(*self._next_run()).what == "passed"

    def testing(self, order):
        name = self.batch[0].key[0]
        self.enter(State.TESTING)
        result = yield from self.attempting(name)
        del self.batch[0]
        if self.truth.tests[name].kind == "leak" and result.reported.outcome == "passed":
            yield from self.waiting(self.truth.tear_down(self.pid, self.card, name))
            self.context.journal.problem("teardown", f"A teardown failed after {name}.")
        if not self.batch:
            self.context.journal.write(SharedFixture(self.number, order.planned.case.path, False))
        yield result


class _Pytest(_Worker):
    """One process collects, runs many tests, and keeps a module's fixtures for as long as it stays in it."""

    lists_for_itself = True
    prefetch = 0
    leaking = None  # The test whose module's fixture is set up.

    def recall(self):
        prefetch, self.prefetch = self.prefetch, 0
        return prefetch

    def run(self, order):
        self.prefetch = order.prefetch
        super().run(order)

    def testing(self, order):
        cases = [order.planned.case, *order.following]
        while True:
            case = cases.pop(0)
            name = case.key[0]
            if self.leaking and self.leaking.path != case.path:
                yield from self.tearing_down()
            if self.truth.tests[name].kind == "leak" and name in self.ids and not self.leaking:
                self.context.journal.write(SharedFixture(self.number, case.path, True))
                self.leaking = case
            result = yield from self.attempting(name)
            if not cases:
                yield from self.tearing_down()
            result.goes_on = bool(self.prefetch and result.reported.outcome == "passed")
            self.prefetch = self.prefetch - 1 if result.goes_on else 0
            yield result
            if not result.goes_on:
                return

    def tearing_down(self):
        if case := self.leaking:
            yield from self.waiting(self.truth.tear_down(self.pid, self.card, case.key[0]))
            self.leaking = None
            self.context.journal.problem("teardown", f"A module's teardown failed after {case.key[0]}.")
            self.context.journal.write(SharedFixture(self.number, case.path, False))

    def leaving(self):
        yield from self.tearing_down()
        yield self.simulation.rng.choice([0.01, 0.3])
        yield from super().leaving()

    def meet_reset(self, reset):
        super().meet_reset(reset)
        if not self.running and self.state is State.IDLE:
            self.last_words = reset.failures[0].message
            self.die()

    def account_for_end(self):
        if self.last_words:
            self.context.resets.hear(self.last_words, self.lease, self.slot)
            self.lost_teardowns = {self.leaking} - {None}
        return super().account_for_end()


class _Command(_Worker):
    """Runs all the tests as one program, which writes its cases as it ends."""

    def starting(self):
        self.ids = list(self.truth.tests)
        if self.number == 0:
            case = Case((self.context.stage.name, 0), "", reruns=self.context.stage.reruns or 0)
            yield Listing([case], self.executor.policy(), programs=True)
        yield Ready()

    def attempting(self, name):
        cases, failed = [], False
        for test in self.ids:
            self.enter(State.TESTING)
            own = yield from super().attempting(test)
            cases.append(ImportedTest(test, attempts=[(own.reported, own.log)]))
            failed |= own.reported.outcome == "failed"
        attempt = Attempt("failed" if failed else "passed", self.waited, status=int(failed))
        return RawResult(attempt, is_program=True, cases=cases)

    def account_for_end(self):
        if result := super().account_for_end():
            result.is_program, result.cases = True, []
        return result


def _message(failure):
    return f"RuntimeError: {failure.message}"


def _log(failure):
    return f"E   {_message(failure)}\n{failure.printed}\n"
