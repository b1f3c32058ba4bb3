"""Joins the argument lists of a stage, a mode and an input, so that a later one never widens the choice."""

import re
from collections.abc import Iterable, Sequence

# `-m slow`, `-mslow` and `-m=slow`, also after flags that take no value, as in `-qm slow`.
_EXPRESSION_FLAG = re.compile(r"-([lqsvx]*)([km])=?(.*)", re.DOTALL)


def join_arguments(lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Options stay options: whatever follows `--` in any list comes after all of them."""
    options: list[str] = []
    operands: list[str] = []
    for arguments in lists:
        end = arguments.index("--") if "--" in arguments else len(arguments)
        options += arguments[:end]
        operands += arguments[end + 1 :]
    return (*options, "--", *operands) if operands else tuple(options)


def join_pytest_arguments(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """pytest obeys only its last `-m` and `-k`, so those of different lists are combined with `and`."""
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
