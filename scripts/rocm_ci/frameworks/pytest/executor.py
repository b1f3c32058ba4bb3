"""The executor of a pytest stage: it starts the workers, and leaves what plain pytest would have left."""

import json
import uuid
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rocm_ci.frameworks.pytest.connection import Connection, make_room_for
from rocm_ci.frameworks.pytest.controller import Controller
from rocm_ci.frameworks.pytest.coverage import report_coverage
from rocm_ci.frameworks.pytest.faults import Faults
from rocm_ci.frameworks.pytest.plugin.messages import Spec
from rocm_ci.frameworks.pytest.ranks import Ranks
from rocm_ci.frameworks.pytest.sampling import Sampling
from rocm_ci.frameworks.pytest.spares import Headroom, Spare
from rocm_ci.frameworks.pytest.suite import Suite
from rocm_ci.frameworks.pytest.worker import OtherWorkerCountError, PytestWorker, Shared
from rocm_ci.gpus.leases import CPU_WORKER_BYTES, SHARING
from rocm_ci.gpus.load import Load
from rocm_ci.journal.records import TestKey
from rocm_ci.processes.commands import end_all
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Executor
from rocm_ci.runner.health import healthy_leases
from rocm_ci.runner.loop import Runner
from rocm_ci.words import count

_RECURRING = 2  # Deaths, after which replacements are started ahead.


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


class PytestExecutor(Executor):
    def __init__(self, context: StageContext, follow_flag: bool = False) -> None:
        suite = Suite(context)
        controller = Controller(context, suite, self._start_controller)
        faults = Faults(context)
        self.shared = Shared(context, suite, faults, controller, Sampling(context))
        self._context = context
        self._follow_flag = follow_flag
        self._run_id = uuid.uuid4().hex
        self._spawned = 0
        # By slot: the next interpreter, started early. Unless it is a spare, it opens no GPU.
        self._standbys: dict[int, tuple[int, Connection | Ranks]] = {}
        self._headroom = Headroom(Load(context.host.real_share.cpus))
        make_room_for(len(context.leases) * (context.stage.ranks or 1))

    @property
    def overhead_limit(self) -> float:
        return self.shared.suite.import_limit

    def start(self, slot: int, is_replacement: bool) -> PytestWorker:
        shared = self.shared
        if slot in self._standbys and not self._standby_is_fit(slot):
            self._drop_standbys([slot])
        number, connection = self._standbys.pop(slot) if slot in self._standbys else self._spawn(slot)
        spec = self._worker_spec(number, slot, is_replacement)
        if (sample := shared.sampling.next_sample()) is not None:
            spec = spec._replace(sample=sample)
        worker = PytestWorker(shared, number, slot, connection, spec)
        if is_replacement:  # One restart is seldom the last.
            self._stand_by(slot)
        return worker

    def _worker_spec(self, number: int, slot: int, is_replacement: bool) -> Spec:
        shared, stage = self.shared, self._context.stage
        # Even with `lazy`, two cards collect everything, so that neither is taken at its word.
        leases = self._context.leases
        second = next(
            (number for number, one in enumerate(leases) if not one.cards & leases[0].cards and one.cards), 0
        )
        lists = (shared.suite.files is None or not is_replacement) and slot in (0, second)
        lazy = stage.lazy and not lists and slot not in shared.eager_slots
        known = is_replacement and shared.suite.is_agreed_by(slot)
        builds_late = known and shared.builds_late and not (stage.lazy or stage.ranks)
        return self._spec(number, lazy)._replace(builds_late=builds_late)

    def _stand_by(self, slot: int) -> None:
        """Starts the slot's next interpreter. Where crashes recur and there is room, it imports ahead."""
        context, shared = self._context, self.shared
        busy = {device for worker in shared.workers for device in worker.lease.devices}
        sparse = 0 < len(busy) < len(context.host.gpus)  # There is less than a worker to a card.
        cramped = context.host.real_share.memory_bytes < 2 * len(context.leases) * CPU_WORKER_BYTES
        wanted = shared.deaths >= _RECURRING and not (sparse or cramped or context.stage.ranks)
        ahead = wanted and self._headroom.claim()
        number, connection = self._standbys[slot] = self._spawn(slot, ahead)
        if ahead and isinstance(connection, Connection):
            spec = self._worker_spec(number, slot, is_replacement=True)
            shared.spares[slot] = Spare(connection, spec, context.resets.heard)
            connection.send(spec)

    def _standby_is_fit(self, slot: int) -> bool:
        (number, connection), spare = self._standbys[slot], self.shared.spares.get(slot)
        if spare and spare.resets != self._context.resets.heard:
            return False
        outdated = spare and spare.spec != self._worker_spec(number, slot, is_replacement=True)
        return not (outdated or connection.process.finished())

    def _drop_standbys(self, slots: list[int]) -> None:
        end_all([self._standbys[slot][1].process for slot in slots])
        for slot in slots:
            self._standbys.pop(slot)[1].close()
            if spare := self.shared.spares.pop(slot, None):
                self.shared.controller.worker_ended(spare.spec.name, "")

    def conclude(self) -> None:
        stage, journal = self._context.stage, self._context.journal
        if results := len(self.shared.lazy_results):
            journal.warn(
                f"With `lazy`, {count(results, 'result')} of {stage.name} came from workers that had not "
                "imported every file, which can change an outcome. results.json marks those attempts `lazy`."
            )
        if (
            stage.isolate == "file"
            and not (stage.lazy or stage.ranks)
            and len(self.shared.suite.files or ()) > 1
        ):
            journal.note(
                "With `isolate: file`, every process imports every file, so the suite is imported once for "
                "each file. If no file depends on another's import, `lazy: true` (or `--lazy`) avoids that."
            )
        self.shared.faults.record()

    def close(self) -> None:
        self._drop_standbys(list(self._standbys))
        self.shared.controller.finish()
        if self.shared.coverage_files:
            self._context.pytest.coverage_files += self.shared.coverage_files
            self._context.pytest.coverage = partial(
                report_coverage, self._context, self._start_combining, self.overhead_limit * 10
            )

    def _start_combining(self, files: list[str]) -> Connection:
        """The session in which pytest-cov combines the workers' data."""
        number, env = self._next_worker(0)
        connection = Connection(self._context.project.python, env, False, self._context.directory)
        connection.send(self._spec(number, lazy=False)._replace(workers=None, combine=files))
        return connection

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

    def _spawn(self, slot: int, is_spare: bool = False) -> tuple[int, Connection | Ranks]:
        context, (number, env) = self._context, self._next_worker(slot)
        if is_spare:
            env |= SHARING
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
