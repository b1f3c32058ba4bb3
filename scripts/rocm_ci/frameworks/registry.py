"""The frameworks that rocm-ci knows, and the way from a stage to the code that runs it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from importlib import import_module

from rocm_ci.errors import UsageError
from rocm_ci.gpus.leases import Lease
from rocm_ci.journal.records import Attempt, TestKey
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.framework import Framework
from rocm_ci.runner.loop import Runner

FRAMEWORKS: dict[str, Framework] = {}


def _register(module: str) -> None:
    framework: Framework = import_module(module).FRAMEWORK
    FRAMEWORKS[framework.name] = framework


_register("rocm_ci.frameworks.pytest.framework")
_register("rocm_ci.frameworks.command")
_register("rocm_ci.frameworks.gtest.framework")
_register("rocm_ci.frameworks.catch2")
_register("rocm_ci.frameworks.ctest.framework")
_register("rocm_ci.frameworks.lit")
_register("rocm_ci.frameworks.scripts")
_register("rocm_ci.frameworks.bazel.framework")


def run_stage(context: StageContext) -> None:
    framework = FRAMEWORKS[context.stage.kind]
    if framework.run:
        framework.run(context)
    else:
        assert framework.executor
        with closing(framework.executor(context)) as executor:
            Runner(context, executor).run()


def run_in_order(context: StageContext, tests: Sequence[TestKey], lease: Lease) -> list[Attempt]:
    """Runs these tests in this order, in one fresh process on this lease, and returns an attempt for each.

    Nothing is retried. A test that the stage lacks, or that comes after the process's end, is `not-run`.
    """
    make = FRAMEWORKS[context.stage.kind].executor
    if make is None:
        raise UsageError(f"Stage {context.stage.name} cannot run chosen tests in a chosen order.")
    context = replace(context, leases=[lease])
    with closing(make(context)) as executor:
        runner = Runner(context, executor, in_order=tests)
        runner.run()
    return [runner.attempts[key] for key in tests]
