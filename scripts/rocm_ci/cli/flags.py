"""The flags that several commands share."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rocm_ci.config.keys import parse_event
from rocm_ci.config.source import INPUTS, Inputs
from rocm_ci.plan import DEFAULT_RESULTS, VerdictSettings
from rocm_ci.settings.values import parse_count

DEFAULT_OUT = Path(DEFAULT_RESULTS)

_SINGULARS = {"modes": "--mode", "stages": "--stage", "tests": "--test"}


def add_option(
    parser: argparse.ArgumentParser, usage: str, about: str, parse: Callable[[str], object] = str, **more: Any
) -> None:
    """Adds a flag that takes a value, written as the help shows it, such as `--out D`."""
    *names, placeholder = usage.split()
    parser.add_argument(*names, metavar=placeholder, type=_checked(parse), help=about, **more)


def _checked(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Makes a parser an argparse type. Only one kind of error has argparse show its message and cure."""

    def checked(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return checked


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings, each of which is also an input of the workflow")
    for name, (parse, placeholder, about) in INPUTS.items():
        options: dict[str, Any] = {"type": _checked(parse), "metavar": placeholder, "help": about}
        if name in (*_SINGULARS, "env"):
            options |= {"action": "extend", "dest": name, "help": f"{about}; may be repeated"}
        elif name == "pytest-args":
            options |= {"action": "extend", "help": f"{about}, as in --pytest-args='-x -q'"}
        elif name == "require-gpus":
            options |= {"nargs": "?", "const": True}
        flags = [_SINGULARS[name], f"--{name}"] if name in _SINGULARS else [f"--{name}"]
        group.add_argument(*flags, **options)


def inputs_from(args: argparse.Namespace) -> Inputs:
    flags = {field: getattr(args, field) for field in (name.replace("-", "_") for name in INPUTS)}
    given: dict[str, Any] = {
        field: tuple(value) if isinstance(value, list) else value
        for field, value in flags.items()
        if value is not None
    }
    return Inputs(**given)


def add_event_flags(parser: argparse.ArgumentParser) -> None:
    about = "choose modes and stages as this event would, such as pull_request or schedule"
    add_option(parser, "--event NAME", about, parse_event)
    about = "with --event, a label of the pull request; may be repeated"
    add_option(parser, "--label NAME", about, action="append", default=[])


def add_results(parser: argparse.ArgumentParser) -> None:
    about = "a result folder (default: %(default)s)"
    parser.add_argument("results", metavar="RESULTS", type=Path, nargs="?", default=DEFAULT_OUT, help=about)


def add_verbose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="print every cause and list in full")


def add_no_build(parser: argparse.ArgumentParser) -> None:
    about = "use the environment that the last local run of the mode built"
    parser.add_argument("--no-build", action="store_true", help=about)


def add_verdict_flags(parser: argparse.ArgumentParser) -> None:
    about = "with new, failures that the base, the history or the baseline has too do not fail the run"
    parser.add_argument("--fail-on", choices=("any", "new"), help=about)
    about = "fail the run if more tests that passed before now skip"
    add_option(parser, "--max-new-skips N", about, partial(parse_count, most=10_000_000))


def verdict_settings(args: argparse.Namespace) -> VerdictSettings:
    given = {"fail-on": args.fail_on, "max-new-skips": args.max_new_skips}
    return {key: value for key, value in given.items() if value is not None}
