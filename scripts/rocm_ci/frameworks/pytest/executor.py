"""The executor of a pytest stage: it starts the workers, and leaves what plain pytest would have left."""

import json
import time
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rocm_ci.frameworks.pytest.aggregate import report_coverage
from rocm_ci.frameworks.pytest.connection import make_room_for
from rocm_ci.frameworks.pytest.starts import Starter
from rocm_ci.frameworks.pytest.suite import Suite
from rocm_ci.frameworks.pytest.worker import OtherWorkerCountError, PytestWorker
from rocm_ci.journal.records import TestKey
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Executor
from rocm_ci.runner.health import healthy_leases
from rocm_ci.runner.loop import Runner
from rocm_ci.words import WORTH_ADVICE, count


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
        runner = Runner(context, executor, listener=executor.starter.controller)
        runner.run()
    if executor.suite.cache:
        _update_last_failed(executor.suite.cache, runner.meter.failed)


class PytestExecutor(Executor):
    def __init__(self, context: StageContext, follow_flag: bool = False) -> None:
        self._context, self._began = context, time.monotonic()
        self.suite = Suite(context)
        self.starter = Starter(context, self.suite, follow_flag)
        self._coverage_files = len(context.pytest.coverage_files)  # Those of earlier stages.
        make_room_for(len(context.leases) * (context.stage.ranks or 1))

    @property
    def overhead_limit(self) -> float:
        return self.suite.import_limit

    def start(self, slot: int, is_replacement: bool) -> PytestWorker:
        return PytestWorker(
            self._context, self.suite, self.starter, slot, self.starter.worker(slot, is_replacement)
        )

    def conclude(self) -> None:
        stage, journal = self._context.stage, self._context.journal
        if results := len(self.suite.lazy_results):
            journal.warn(
                f"With `lazy`, {count(results, 'result')} of {stage.name} came from workers that had not "
                "imported every file, which can change an outcome. results.json marks those attempts `lazy`."
            )
        is_long = time.monotonic() - self._began >= WORTH_ADVICE
        if (
            is_long
            and stage.isolate == "file"
            and not (stage.lazy or stage.ranks)
            and len(self.suite.files or ()) > 1
        ):
            journal.note(
                "With `isolate: file`, every process imports every file, so the suite is imported once for "
                "each file. If no file depends on another's import, `lazy: true` (or `--lazy`) avoids that."
            )
        self.starter.failures.record()
        if counts := self.suite.warnings:  # Every worker collects, so those warnings count once.
            total = max(one.in_collection for one in counts) + sum(one.in_tests for one in counts)
            if total > (limit := counts[-1].limit):
                journal.problem("exit-status", f"There were {total} warnings, over --max-warnings={limit}.")

    def close(self) -> None:
        self.starter.close()
        state = self._context.pytest
        if len(state.coverage_files) > self._coverage_files:
            state.coverage = partial(
                report_coverage, self._context, self.starter.combining, self.overhead_limit * 10
            )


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
