"""The flags that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

DEFAULT_OUT = Path("rocm-ci-results")

_Value = TypeVar("_Value")


def flag_type(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """argparse shows a parser's own message, which has the cure, only from this one kind of error."""

    def checked(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return checked
