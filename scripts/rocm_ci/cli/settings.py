"""The flags that stand for workflow inputs, and the plan of one job that they lead to."""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocm_ci.cli.flags import flag_type
from rocm_ci.config.choice import choose_modes
from rocm_ci.config.inputs import INPUTS, Inputs
from rocm_ci.config.matrix import build_job, image_of
from rocm_ci.config.modes import Mode
from rocm_ci.config.plan import JobPlan
from rocm_ci.config.values import parse_shard
from rocm_ci.errors import UsageError
from rocm_ci.gpus import sysroot

_LISTS = {"modes": "--mode", "stages": "--stage", "tests": "--test"}


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings, each of which is also an input of the workflow")
    for name, known in INPUTS.items():
        options: dict[str, Any] = {
            "type": flag_type(known.parse),
            "metavar": known.placeholder,
            "help": known.description,
        }
        if name in _LISTS:
            options |= {"action": "extend", "dest": name, "help": f"{known.description}; may be repeated"}
        elif name == "pytest-args":
            options |= {"action": "extend", "help": f"{known.description}, as in --pytest-args='-x -q'"}
        elif name == "env":
            options |= {"action": "extend", "help": f"{known.description}; may be repeated"}
        elif name == "require-gpus":
            options |= {"nargs": "?", "const": True}
        flags = [_LISTS[name], f"--{name}"] if name in _LISTS else [f"--{name}"]
        group.add_argument(*flags, **options)


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        metavar="EXE",
        help="use this interpreter as it is, in place of an environment for the mode",
    )
    parser.add_argument(
        "--shard", type=flag_type(parse_shard), metavar="I/N", help="run only this share of the tests"
    )


def inputs_from(args: argparse.Namespace) -> Inputs:
    flags = {field: getattr(args, field) for field in (name.replace("-", "_") for name in INPUTS)}
    given: dict[str, Any] = {
        field: tuple(value) if isinstance(value, list) else value
        for field, value in flags.items()
        if value is not None
    }
    return Inputs(**given)


def job_plan(args: argparse.Namespace) -> JobPlan:
    """One mode with all its selected stages. This changes into the working directory."""
    interpreter, shard = _interpreter(args), getattr(args, "shard", None)
    plan = _enter_mode(inputs_from(args), interpreter).plan
    others = [stage.name for stage in plan.stages if stage.kind != "pytest"]
    if shard and others:
        raise UsageError(
            f"--shard splits only pytest stages, and {others[0]} is not one. Choose the stages with --stage."
        )
    return replace(plan, interpreter=interpreter, shard=shard, image=image_of(plan, os.environ))


def build_plan(args: argparse.Namespace) -> JobPlan:
    """The job that builds one mode's wheels. This changes into the working directory."""
    interpreter = _interpreter(args)
    plan = build_job(_enter_mode(inputs_from(args), interpreter)).plan
    return replace(plan, interpreter=interpreter, image=image_of(plan, os.environ))


def _interpreter(args: argparse.Namespace) -> str | None:
    """A path must outlive the change of directory. Links stay, since a venv's Python is one."""
    given: str | None = getattr(args, "python", None)
    return str(Path(given).absolute()) if given and os.sep in given else given


def _enter_mode(inputs: Inputs, interpreter: str | None) -> Mode:
    chosen = choose_modes(inputs)
    modes = chosen.modes
    if len(modes) > 1:
        if inputs.modes:
            raise UsageError("a job runs one mode. Give --mode once, and run the command again for the next.")
        version = _version(interpreter)
        plain = [mode for mode in modes if not mode.plan.sanitizer]
        fitting = [mode for mode in plain if (mode.plan.python or "").split(".")[:2] == version.split(".")]
        if not fitting and version and not chosen.configured:
            fitting = choose_modes(replace(inputs, modes=(f"py{version}",))).modes
        modes = fitting or plain or modes
    if isinstance(files := sysroot.choose(os.environ), sysroot.Folder) and sysroot.VARIABLE in os.environ:
        os.environ[sysroot.VARIABLE] = str(files.root)  # A relative path would break in the next line.
    os.chdir(chosen.source.directory)
    return modes[0]


def _version(interpreter: str | None) -> str:
    """Such as `3.12`. Empty for an interpreter that does not answer, which the job will then report."""
    if not interpreter:
        return f"{sys.version_info.major}.{sys.version_info.minor}"
    question = [interpreter, "-S", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
    try:
        answer = subprocess.run(
            question, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    version = answer.stdout.decode(errors="replace").strip()
    return version if version.replace(".", "", 1).isdigit() else ""
