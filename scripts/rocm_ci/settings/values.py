"""Values as people type them in flags, inputs and files, with their references to variables.

A `ValueError` here holds the cure.
"""

import difflib
import json
import os
import re
import shlex
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rocm_ci.plan import Shard
from rocm_ci.text import one_line

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
REFERENCE = re.compile(rf"\$(?:\$|({NAME})|\{{({NAME})\}})")


def references(text: str) -> list[str]:
    return [found[1] or found[2] for found in REFERENCE.finditer(text) if found[0] != "$$"]


def fill(text: str, known: Mapping[str, str], keep_unset: bool = False) -> str:
    """Fills in variables. An unset one is empty; with `keep_unset`, a reference to an empty one stays."""

    def value(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        return (known.get(name) or (f"${{{name}}}" if keep_unset else "")) if name else "$"

    return REFERENCE.sub(value, text)


def expand(values: Mapping[str, str], env: Mapping[str, str], keep_unset: bool = False) -> dict[str, str]:
    """`values`, each filled in from those before it, or else from `env`."""
    expanded: dict[str, str] = {}
    known = ChainMap(expanded, dict(env))
    for name, value in values.items():
        expanded[name] = fill(value, known, keep_unset)
    return expanded


def path_with(first: Path | str, env: Mapping[str, str]) -> str:
    others = [entry for entry in env.get("PATH", os.defpath).split(os.pathsep) if entry != str(first)]
    return os.pathsep.join([str(first), *others])


# GitHub's limits: the jobs of one matrix, and five days for a job.
MAX_JOBS = 256
MAX_MINUTES = 7200

_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    "ms": 0.001,
}
_NUMBER = r"(?:[0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)"
_DURATION_PART = rf"({_NUMBER})\s*([a-z]+|$)\s*"
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "y", "1"), True),
    **dict.fromkeys(("false", "no", "off", "n", "0"), False),
}


def quoted(text: str) -> str:
    """The user's text, made short and safe for a message."""
    return f"'{one_line(text, 80)}'"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them when none is near."""
    by_spelling = {choice.lower(): choice for choice in choices}
    spelling = re.sub(r"[_\s]+", "-", word[:100].lower())
    for nearest in difflib.get_close_matches(spelling, by_spelling, n=1):
        return f"Did you mean {quoted(by_spelling[nearest])}?"
    return f"Choose from: {one_line(', '.join(by_spelling.values()), 700)}."


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `10m` or `1h30m`."""
    spelling = text.strip().lower()
    if len(spelling) < 60 and re.fullmatch(f"(?:{_DURATION_PART})+", spelling):
        parts = re.findall(_DURATION_PART, spelling)
        # In `1h30` the bare number could be minutes or seconds.
        if all(unit in _SECONDS and (unit or len(parts) == 1) for _, unit in parts):
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise ValueError(f"{quoted(text)} is not a duration. Write seconds, or add a unit: 90, 90s, 10m, 1h30m.")


def parse_count(text: str, least: int = 0, most: int = 1_000_000) -> int:
    found = re.fullmatch(r"\+?([0-9]{1,9})(?:\.0*)?", text.strip())
    if not found or not least <= int(found[1]) <= most:
        raise ValueError(f"{quoted(text)} does not fit. Write a whole number from {least} to {most:,}.")
    return int(found[1])


def parse_boolean(text: str) -> bool:
    try:
        return _BOOLEANS[text.strip().lower()]
    except KeyError:
        raise ValueError(f"{quoted(text)} does not fit. Write true or false.") from None


def parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError(f"{quoted(text)} is not a shard. Write I/N with I from 1 to N, such as 1/4.")
    return Shard(int(found[1]), int(found[2]))


def parse_gpus(text: str) -> int | Literal["all"]:
    if text.strip().lower() == "all":
        return "all"
    try:
        return parse_count(text, most=1024)
    except ValueError:
        raise ValueError(
            f"{quoted(text)} is not a number of GPUs. Write how many each worker gets (0 for none), or all."
        ) from None


def parse_workers_per_card(text: str) -> float | Literal["partitions", "auto"]:
    spelling = text.strip().lower()
    if spelling == "partitions":
        return "partitions"
    if spelling == "auto":
        return "auto"
    found = re.fullmatch(rf"({_NUMBER})(?:\s*/\s*([1-9][0-9]?))?", spelling)
    number = float(found[1]) / int(found[2] or 1) if found else 0
    if not (0 < number < 1 or (1 <= number <= 128 and number == int(number))):
        raise ValueError(
            f"{quoted(text)} is no number of workers per card. Write a whole number up to 128, "
            "0.5 for one worker on every second card, partitions or auto."
        )
    return number


def parse_line(text: str) -> str:
    return text.strip().replace("\n", " ")


def parse_image(text: str) -> str:
    image = parse_line(text)
    if "${{" in image:
        raise ValueError(
            f"{quoted(image)} holds an expression, which only a workflow can have. Write a variable, "
            "such as $GITHUB_SHA for the commit under test, or give the workflow's input `image`."
        )
    return image


def parse_variables(text: str) -> tuple[tuple[str, str], ...]:
    """Names and values, from NAME=VALUE or NAME: VALUE on each line, or from a JSON object."""
    pairs = {}
    if text.lstrip().startswith("{"):
        try:
            given = json.loads(text, parse_float=str, parse_int=str).items()
        except (ValueError, RecursionError):
            raise ValueError(f"{quoted(text)} is not JSON. Write NAME=VALUE, one on a line.") from None
        lines = [f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in given]
    else:
        lines = [line.strip() for line in text.split("\n") if line.strip()[:1] not in ("", "#")]
    for line in lines:
        if not (found := re.fullmatch(rf"({NAME})(?:=|: +)([^\0]*)", line)):
            raise ValueError(f"{quoted(line)} sets no variable. Write NAME=VALUE, one on a line.")
        in_quotes = re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", found[2])
        pairs[found[1]] = in_quotes[0][1:-1] if in_quotes else found[2]
    return tuple(pairs.items())


def parse_arguments(text: str) -> tuple[str, ...]:
    """Splits as a shell would, and expands nothing. Only a whole line can be a comment: ids may hold `#`."""
    text = re.sub(r"(?m)^[ \t]*#.*$", "", text)
    try:
        return tuple(shlex.split(text.replace("\\\n", " ")))
    except ValueError as error:
        raise ValueError(
            f"{quoted(text)} cannot be split into arguments: {str(error).lower()}. Quote it as for a shell."
        ) from None


def join_arguments(lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Joins argument lists. Options stay options: whatever follows `--` in any comes after all of them."""
    options: list[str] = []
    operands: list[str] = []
    for arguments in lists:
        end = arguments.index("--") if "--" in arguments else len(arguments)
        options += arguments[:end]
        operands += arguments[end + 1 :]
    return (*options, "--", *operands) if operands else tuple(options)


def parse_lines(text: str) -> tuple[str, ...]:
    """Parses a list in a string, since workflow inputs cannot be lists: JSON, or an item on each line."""
    items: Any = text.split("\n")
    if text.lstrip().startswith(("[", "{", '"')):
        try:
            items = json.loads(text, parse_float=str, parse_int=str)
        except (ValueError, RecursionError):
            items = None
    items = [items] if isinstance(items, str) else items
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError(f'{quoted(text)} is not a list. Write JSON, such as ["a", "b"], or one item a line.')
    return tuple(dict.fromkeys(item.strip() for item in items if item.strip()))


def parse_names(text: str) -> tuple[str, ...]:
    """As `parse_lines`, for items that hold no comma: `a, b` and `[a, b]` are lists too."""
    bare = re.fullmatch(r"\s*\[([^\"]*)\]\s*", text)
    lines = parse_lines(bare[1] if bare else text)
    names = (name.strip(" '") for line in lines for name in line.split(","))
    return tuple(dict.fromkeys(name for name in names if name))
