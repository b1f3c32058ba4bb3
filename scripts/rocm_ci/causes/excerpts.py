"""Picks the few lines of a log that a report shows."""

import re

from rocm_ci.events.kernels import line_naming
from rocm_ci.events.stacks import RUNNER_FRAME
from rocm_ci.signatures import own_text

_LINE_LIMIT = 300
_FILLER = re.compile(r"-{3}|={3}|\.{9}|_ _|Process \d+\b|Python v\d|Extension modules:")
_SYSTEM_FRAME = re.compile(r"/lib(?:c|pthread|python[\d.]+)\.so[\d.]*\)$")


def _line_start(log: str, position: int) -> int:
    start = log.rfind("\n", 0, position) + 1
    return start if position - start <= _LINE_LIMIT // 2 else position


def line_at(log: str, position: int) -> str:
    """The line around a position, without the marks of whatever printed it."""
    start = _line_start(log, position)
    return log[start : start + _LINE_LIMIT].partition("\n")[0].strip().removeprefix("E ").strip()


def decisive_lines(log: str, position: int, after: int = 6, kernel: str = "") -> list[str]:
    """A few lines around the place where the log tells its failure, after the one that names its kernel."""
    start = _line_start(log, position)
    above = _telling(log[max(0, start - 2000) : start].split("\n")[1 if start > 2000 else 0 : -1])
    below = log[start : start + 20_000]
    first, *rest = (own_text(below) if below.startswith("E ") else below).split("\n")
    # pytest's failing line, or else whatever came just before.
    lead = [line for line in above[-3:] if line.startswith(">")] or above[-2:]
    shown = [*lead, first, *_telling(rest)[:after]]
    naming = line_naming(kernel, log) if kernel else ""
    lines = dict.fromkeys(shown if any(naming in line for line in shown) else [naming, *shown])
    return [line.rstrip() if len(line) <= _LINE_LIMIT else line[:_LINE_LIMIT] + "…" for line in lines if line]


def _telling(lines: list[str]) -> list[str]:
    return [
        line
        for line in lines
        if line.strip("E ^~")
        and not _FILLER.match(line)
        and not (RUNNER_FRAME.search(line) or _SYSTEM_FRAME.search(line))
    ]
