"""What several commands share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rocm_ci.display import Display
from rocm_ci.github import log
from rocm_ci.report import live
from rocm_ci.text import Scrubber

DEFAULT_OUT = Path("rocm-ci-results")

_Value = TypeVar("_Value")


def make_display(scrub: Scrubber | None = None) -> Display:
    make = log.ActionsDisplay if log.in_actions() else live.make_display
    return make(sys.stdout, scrub or Scrubber())


def flag_type(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """argparse shows a parser's own message, which has the cure, only from this one kind of error."""

    def checked(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return checked
