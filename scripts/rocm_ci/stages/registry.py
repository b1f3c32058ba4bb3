"""Leads from a stage's kind to the code that runs it. `config.kinds` says what each kind can do."""

from collections.abc import Callable

from rocm_ci.runner.context import StageContext
from rocm_ci.stages import command
from rocm_ci.stages.bazel import stage as bazel
from rocm_ci.stages.pytest import stage as pytest

_RUNS: dict[str, Callable[[StageContext], None]] = {
    "pytest": pytest.run,
    "run": command.run,
    "bazel": bazel.run,
}


def run_stage(context: StageContext) -> None:
    _RUNS[context.stage.kind](context)
