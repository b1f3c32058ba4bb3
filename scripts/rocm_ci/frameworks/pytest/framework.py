"""Declares pytest to the config and the runner."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rocm_ci.frameworks.pytest import plugin
from rocm_ci.frameworks.pytest.connection import as_under_torchrun
from rocm_ci.frameworks.pytest.executor import PytestExecutor, run
from rocm_ci.plan import Stage, Traits
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.foreground import DebugRequest, Foreground
from rocm_ci.runner.framework import USUAL_KEYS, Framework, Guarantee
from rocm_ci.settings.shapes import ARGUMENTS, BOOLEAN, Key, Layers, count, or_nothing
from rocm_ci.settings.values import join_arguments

# `-m slow`, `-mslow` and `-m=slow`, also after flags that take no value, as in `-qm slow`.
_EXPRESSION_FLAG = re.compile(r"-([lqsvx]*)([km])=?(.*)", re.DOTALL)


def _build(stage: Stage, own: Layers, layers: Layers) -> Stage:
    return replace(
        stage,
        args=join_pytest_arguments([own.get("pytest"), *layers.lists("args", "pytest-args")]),
        gpus=layers.get("gpus", own.get("ranks", 1)),
        never_waits=not layers.get("wait-for-gpu", True),
        **layers.fields(("ranks", "lazy", "multi-gpu-marked")),
    )


def join_pytest_arguments(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Joins argument lists, and their `-m` and `-k` with `and`, since pytest obeys only the last of each."""
    for letter in "mk":
        split = [_take_expression(arguments, letter) for arguments in lists]
        given = [expression for _, expression in split if expression is not None]
        if len(given) > 1:
            combined = " and ".join(f"({expression})" for expression in given if expression)
            lists = [*(rest for rest, _ in split), (f"-{letter}", combined)]
    return join_arguments(lists)


def _take_expression(arguments: Sequence[str], letter: str) -> tuple[list[str], str | None]:
    """The arguments without that flag, and its last expression."""
    rest: list[str] = []
    expression = None
    remaining = iter(arguments)
    for argument in remaining:
        found = _EXPRESSION_FLAG.fullmatch(argument)
        if argument == "--":
            rest += [argument, *remaining]
        elif not found or found[2] != letter:
            rest.append(argument)
        elif (value := found[3] or next(remaining, None)) is None:
            rest.append(argument)  # pytest will say that its expression is missing.
        else:
            rest += [f"-{found[1]}"] if found[1] else []
            expression = value.strip()
    return rest, expression


@contextmanager
def _foreground(context: StageContext, request: DebugRequest) -> Iterator[Foreground]:
    test, mark, ranks = request.test, request.folder / "passed", context.stage.ranks
    file = Path(context.journal.execution.directory, test.path or test.id.partition("::")[0])
    script = Path(plugin.__file__).with_name("single.py")
    argv = [
        context.project.python,
        str(script),
        test.id,
        str(file),
        str(mark),
        *request.args,
        *context.stage.args,
    ]
    env = {"PYTHONHASHSEED": str(context.journal.execution.hash_seed), "ROCM_CI_WORKER": "0", **request.env}
    envs = (
        [
            as_under_torchrun(env, ranks) | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            for rank in range(ranks)
        ]
        if ranks
        else [env]
    )
    beside = tuple((argv, one) for one in envs[1:])
    yield Foreground(
        [*request.under, *argv],
        envs[0],
        context.directory,
        lambda status: not status and mark.exists(),
        beside,
    )


FRAMEWORK = Framework(
    name="pytest",
    title="pytest",
    ids="FILE::CLASS::FUNCTION[CASE]",
    traits=Traits(lists=True, needs_pytest=True),
    guarantees=set(Guarantee),
    key=Key(or_nothing(ARGUMENTS), "Makes this a pytest stage, with these arguments."),
    own_keys={"ranks": Key(count(1, 64), "Each worker is this many processes in step, as under torchrun.")},
    default_keys={
        "lazy": Key(BOOLEAN, "Workers but the first import only the files that they are handed."),
        "wait-for-gpu": Key(BOOLEAN, "After each test, wait for the kernels that it launched."),
    },
    job_keys={"pytest-args": Key(ARGUMENTS, "Arguments added to every pytest stage.")},
    heeds={*USUAL_KEYS, "isolate", "import-timeout", "shorten-hangs"},
    build=_build,
    executor=PytestExecutor,
    run=run,
    foreground=_foreground,
)
