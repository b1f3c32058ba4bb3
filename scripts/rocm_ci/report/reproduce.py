"""Writes the commands that run one test again as its job ran it."""

import re
import shlex

from rocm_ci.config.plan import JobPlan, Stage
from rocm_ci.results.model import TestResult

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_REFERENCE = re.compile(rf"(\$(?:{_NAME.pattern}|\{{{_NAME.pattern}\}}))")


def reproduce(test: TestResult) -> str:
    """The command that runs a test again. Empty for a test that another tool ran."""
    stage = next((stage for stage in test.job.first.stages if stage.name == test.stage), None)
    if stage is None or not stage.reproduce or test.unreached:
        return ""
    target = test.id.partition("::")[0] if stage.traits.has_targets else test.id
    words = [shlex.quote(target if word == "{test}" else word) for word in stage.reproduce]
    variables = [f"{name}={_value(value)}" for name, value in stage.env.items() if _NAME.fullmatch(name)]
    lines = [" ".join([*variables, *words])]
    if image := test.job.first.image:
        from rocm_ci.config.matrix import DEVICE_OPTIONS, PROCESS_OPTIONS  # It imports yaml.

        options = f'{DEVICE_OPTIONS} {PROCESS_OPTIONS} -v "$PWD:/src" -w /src'
        lines[:0] = [
            f"docker run --rm -it {options} {shlex.quote(image)} bash",
            "# Inside it, with rocm-ci installed:",
        ]
    return "\n".join(lines)


def _value(text: str) -> str:
    """Quotes a variable's value for a shell. A reference to another variable stays one."""
    parts = _REFERENCE.split(text)
    return "".join(
        f'"{part}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts) if part
    )


def reproduce_command(plan: JobPlan, stage: Stage) -> tuple[str, ...]:
    if not plan.standalone:
        return ("rocm-ci", "run", "--mode", plan.mode, "--stage", stage.name, "--test", "{test}")
    gpus = ("--gpus", str(stage.gpus)) if stage.gpus != 1 else ()
    timeout = ("--timeout", f"{stage.timeout:g}") if stage.timeout is not None else ()
    arguments = ("--", *stage.args) if stage.args else ()
    return ("rocm-ci", "test", *gpus, *timeout, "--test", "{test}", *arguments)
