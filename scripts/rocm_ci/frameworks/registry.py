"""Leads from a stage's kind to the code that runs it. `config.plan` says what each kind can do."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from rocm_ci.errors import UsageError
from rocm_ci.frameworks import command
from rocm_ci.frameworks.bazel import stage as bazel
from rocm_ci.frameworks.ctest.executor import CTestExecutor
from rocm_ci.frameworks.gtest.executor import GoogleTestExecutor
from rocm_ci.frameworks.pytest import executor as pytest
from rocm_ci.frameworks.scripts import ScriptsExecutor
from rocm_ci.gpus.leases import Lease
from rocm_ci.journal.records import Attempt, TestKey
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Executor
from rocm_ci.runner.loop import Runner


class _Code(NamedTuple):
    run: Callable[[StageContext], None]
    executor: Callable[[StageContext], Executor] | None  # None for a kind that schedules its own tests.


def _on_the_runner(make: Callable[[StageContext], Executor]) -> _Code:
    def run(context: StageContext) -> None:
        with closing(make(context)) as executor:
            Runner(context, executor).run()

    return _Code(run, make)


_CODE = {
    "pytest": _Code(pytest.run, pytest.PytestExecutor),
    "run": _Code(command.run, command.CommandExecutor),
    "gtest": _on_the_runner(GoogleTestExecutor),
    "ctest": _on_the_runner(CTestExecutor),
    "scripts": _on_the_runner(ScriptsExecutor),
    "bazel": _Code(bazel.run, None),
}


def run_stage(context: StageContext) -> None:
    _CODE[context.stage.kind].run(context)


def run_in_order(context: StageContext, tests: Sequence[TestKey], lease: Lease) -> list[Attempt]:
    """Runs these tests in this order, in one fresh process on this lease, and returns an attempt for each.

    Nothing is retried. A test that the stage lacks, or that comes after the process's end, is `not-run`.
    """
    make = _CODE[context.stage.kind].executor
    if make is None:
        raise UsageError(f"Stage {context.stage.name} cannot run chosen tests in a chosen order.")
    context = replace(context, leases=[lease])
    with closing(make(context)) as executor:
        runner = Runner(context, executor, in_order=tests)
        runner.run()
    return [runner.attempts[key] for key in tests]
