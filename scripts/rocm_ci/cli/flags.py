"""The flags that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from rocm_ci.config.inputs import INPUTS, Inputs

DEFAULT_OUT = Path("rocm-ci-results")

_LISTS = {"modes": "--mode", "stages": "--stage", "tests": "--test"}
_Value = TypeVar("_Value")


def flag_type(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Makes a parser an argparse type. Only one kind of error has argparse show its message and cure."""

    def checked(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return checked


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


def inputs_from(args: argparse.Namespace) -> Inputs:
    flags = {field: getattr(args, field) for field in (name.replace("-", "_") for name in INPUTS)}
    given: dict[str, Any] = {
        field: tuple(value) if isinstance(value, list) else value
        for field, value in flags.items()
        if value is not None
    }
    return Inputs(**given)
