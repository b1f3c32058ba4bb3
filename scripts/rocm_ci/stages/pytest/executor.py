"""The executor of a pytest stage: it starts the workers, and leaves what plain pytest would have left."""

import json
import select
import time
import uuid
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rocm_ci.gpus.leases import SHARING
from rocm_ci.processes.commands import TICK, end_all
from rocm_ci.results.model import TestKey
from rocm_ci.runner.context import CutShortError, StageContext
from rocm_ci.runner.health import healthy_leases
from rocm_ci.runner.loop import Runner
from rocm_ci.stages.pytest.connection import Connection, make_room_for
from rocm_ci.stages.pytest.controller import Controller
from rocm_ci.stages.pytest.faults import Faults
from rocm_ci.stages.pytest.ranks import Ranks
from rocm_ci.stages.pytest.suite import Suite
from rocm_ci.stages.pytest.views import Views
from rocm_ci.stages.pytest.worker import OtherWorkerCountError, PytestWorker, Shared
from rocm_ci.worker.messages import Coverage, Spec


def run(context: StageContext) -> None:
    # `-n` may hide in addopts, so only a worker can tell. It does so before it loads any conftest.
    stage = context.stage
    try:
        _run(context, follow_flag=stage.gpus != "all" and not (context.plan.standalone and stage.workers))
    except OtherWorkerCountError as flag:
        context.stage = replace(stage, workers=flag.workers, workers_per_card=None)
        context.leases = healthy_leases(context)
        _run(context, follow_flag=False)


def _run(context: StageContext, follow_flag: bool) -> None:
    with closing(PytestExecutor(context, follow_flag)) as executor:
        runner = Runner(context, executor, listener=executor.shared.controller)
        runner.run()
    if executor.shared.cache:
        _update_last_failed(executor.shared.cache, runner.meter.failed)


class PytestExecutor:
    def __init__(self, context: StageContext, follow_flag: bool = False) -> None:
        suite = Suite(context)
        controller = Controller(context, suite, self._start_controller)
        self.shared = Shared(context, suite, Faults(context), Views(context), controller)
        self._context = context
        self._follow_flag = follow_flag
        self._run_id = uuid.uuid4().hex
        self._spawned = 0
        # By slot: the next interpreter, started early. It loads nothing of the project's, so opens no GPU.
        self._standbys: dict[int, tuple[int, Connection | Ranks]] = {}
        make_room_for(len(context.leases) * (context.stage.ranks or 1))

    @property
    def overhead_limit(self) -> float:
        return self.shared.suite.import_limit

    def start(self, slot: int, is_replacement: bool) -> PytestWorker:
        shared = self.shared
        if slot in self._standbys and self._standbys[slot][1].process.finished():
            self._standbys.pop(slot)[1].close()
        number, connection = self._standbys.pop(slot) if slot in self._standbys else self._spawn(slot)
        # Even with `lazy`, two cards collect everything, so that neither is taken at its word.
        leases = self._context.leases
        second = next(
            (number for number, one in enumerate(leases) if not one.cards & leases[0].cards and one.cards), 0
        )
        lists = (shared.suite.files is None or not is_replacement) and slot in (0, second)
        lazy = self._context.stage.lazy and not lists and slot not in shared.eager_slots
        worker = PytestWorker(shared, number, slot, connection, self._spec(number, lazy))
        if is_replacement:  # One restart is seldom the last.
            self._standbys[slot] = self._spawn(slot)
        return worker

    def conclude(self) -> None:
        self.shared.faults.record(self.shared.views.blind)
        self.shared.views.record()

    def close(self) -> None:
        self.shared.controller.finish()
        end_all([connection.process for _, connection in self._standbys.values()])
        for _, connection in self._standbys.values():
            connection.close()
        if self.shared.coverage_files:
            self._context.facts.coverage_files += self.shared.coverage_files
            self._context.facts.coverage = partial(_report_coverage, self._context, self)

    def combine_coverage(self, files: list[str]) -> tuple[Coverage | None, str]:
        """Has pytest-cov combine the workers' data in a session of its own. Returns its output too."""
        number, env = self._next_worker(0)
        connection = Connection(self._context.project.python, env, False, self._context.directory)
        deadline, figure = time.monotonic() + self.overhead_limit * 10, None
        with closing(connection):
            connection.send(self._spec(number, lazy=False)._replace(workers=None, combine=files))
            poll = select.poll()
            poll.register(connection.socket, select.POLLIN)
            while not connection.hung_up and time.monotonic() < deadline and not self._context.stop.reason:
                poll.poll(TICK * 1000)
                connection.flush()
                for message in connection.receive():
                    figure = message if isinstance(message, Coverage) else figure
            end_all([connection.process])
            return figure, connection.output.text()

    def _start_controller(self) -> Connection:
        """It sees the first lease, so that any conftest loads in it."""
        context = self._context
        env = context.environment(
            context.leases[0], context.scratch / "controller", context.scratch / "controller"
        )
        env = {name: value for name, value in env.items() if not name.startswith("PYTEST_XDIST_")}
        connection = Connection(context.project.python, env | SHARING, False, context.directory)
        connection.send(self._spec(0, lazy=False)._replace(workers=None, controls=True))
        return connection

    def _home(self, number: int) -> Path:
        return self._context.scratch / f"{self._run_id[:6]}-gw{number}"

    def _spec(self, number: int, lazy: bool) -> Spec:
        return Spec(
            args=self._context.stage.args,
            name=f"gw{number}",
            run_id=self._run_id,
            workers=len(self._context.leases) if self._follow_flag else None,
            lazy=lazy,
            watches_gpu=self._context.watches_gpu,
            unimportable=sorted(self.shared.faults.unimportable),
            scratch=str(self._context.scratch),
            test_dir=str(self._home(number) / "files"),
            coverage_file=str(self._home(number) / "coverage"),
            combine=None,
            peers=len(self._context.leases) * (self._context.stage.ranks or 1),
            seed=self._context.journal.execution.seed,
        )

    def _spawn(self, slot: int) -> tuple[int, Connection | Ranks]:
        context, (number, env) = self._context, self._next_worker(slot)
        if context.stage.ranks:
            return number, Ranks(context, env)
        return number, Connection(context.project.python, env, context.plan.core_dumps, context.directory)

    def _next_worker(self, slot: int) -> tuple[int, dict[str, str]]:
        """Its number and its environment."""
        context, number = self._context, self._spawned
        self._spawned += 1
        env = context.environment(
            context.leases[slot], self._home(number) / "files", self._home(number) / "reports"
        )
        # A surrounding run may have set these.
        env = {name: value for name, value in env.items() if not name.startswith("PYTEST_XDIST_")}
        if not context.stage.env.get("PYTHONHASHSEED", "").isdigit():
            env["PYTHONHASHSEED"] = str(context.journal.execution.hash_seed)
        env["ROCM_CI_WORKER"] = str(number)
        env.setdefault("PYTHONUNBUFFERED", "1")  # A crash would lose the buffer.
        return number, env


def _report_coverage(context: StageContext, executor: PytestExecutor) -> None:
    """Gives one figure for the whole job, from the data of all its workers."""
    journal = context.journal
    # A worker that died has left its data under the name that it measured into.
    files = [
        str(one)
        for path in context.facts.coverage_files
        for one in path.parent.glob(f"{path.name}*")
        if not one.name.endswith("-journal")
    ]
    figure, output = executor.combine_coverage(files)
    if context.stop.reason:
        raise CutShortError(f"The run was cut short: {context.stop.reason}.")
    journal.owe_coverage(False)
    if figure is None:
        journal.problem("pytest-cov could not combine the workers' data.", log=output)
        return
    context.display.say(figure.table)
    if figure.total is None:
        return
    verdict = f"Coverage is {figure.total:.2f}%"
    if not context.facts.judges_coverage:
        journal.notice(f"{verdict} for this part of the tests, on which --cov-fail-under is not judged.")
        if figure.required and not journal.execution.continues:
            journal.label("--cov-fail-under was not judged, since no one job ran all of the tests.")
    elif figure.too_low:
        journal.problem(f"{verdict}, below --cov-fail-under={figure.required:g}.", log=figure.table)
    else:
        journal.notice(f"{verdict}.")


def _update_last_failed(cache: Path, failed_by_key: dict[TestKey, bool]) -> None:
    """Lets `pytest --last-failed` work afterwards."""
    failed_by_id = {
        name: failed for (name, _), failed in sorted(failed_by_key.items(), key=lambda one: one[1])
    }
    path = cache / "v" / "cache" / "lastfailed"
    earlier: Collection[str] = ()
    with suppress(OSError, ValueError, TypeError):
        earlier = list(json.loads(path.read_bytes()))
    failed = [name for name in dict.fromkeys([*earlier, *failed_by_id]) if failed_by_id.get(name, True)]
    if failed or earlier:
        with suppress(OSError):
            path.write_text(json.dumps(dict.fromkeys(failed, True), indent=2), "ascii")
