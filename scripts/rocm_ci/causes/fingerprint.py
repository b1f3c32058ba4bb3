"""Finds the message in a failure's log, and the part of it that stays the same from test to test."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, takewhile

from rocm_ci.causes.places import RUNNER_FRAME, gtest_place
from rocm_ci.signatures import own_text

_LINE_LIMIT = 300
_LINES_READ = 400

# What CI systems and launchers put before each line.
_PREFIXES = re.compile(
    r"""^(?:\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?Z?\]?[ ]  # A time.
    | \d{1,5}:[ ]  # CTest's number, or Slurm's rank.
    | \[(?:rank|default)[ ]?\d+\]:[ ]? | \[\d+,\d+\]<std(?:out|err)>: | \(\w+[ ]pid=\d+\)[ ])+""",
    re.MULTILINE | re.VERBOSE,
)
_EXCEPTION = re.compile(
    r"(?:[A-Za-z_]\w*\.)*(?:[A-Z]\w*)?(?:Error|Exception|Exit|Warning|Failed|Interrupt)(?::|$)"
)
_PYTEST_MARK = re.compile(r" *E(?: |$)")
_SAYS_NOTHING = re.compile(r"^failed:?$|\bexit(?:ed)? (?:with )?(?:error )?(?:code|status)", re.IGNORECASE)
_COMPLAINT = re.compile(r"\b(?:error|fatal|failed|failure|cannot|not found|no such|denied|undefined)\b", re.I)
_VARIABLE = re.compile(
    r"""(?P<ADDR>\b0x[0-9a-fA-F]+)
    | (?P<ID>\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b | \b(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,}\b)
    | (?P<PATH>(?<![\w.~+@-])(?!/?\d+(?:/\d+)?(?![\w./]))(?:[\w.~+@-]*/[\w.~+@=-]+)+/? | \b[A-Za-z]:\\\S+)
    | (?P<N>(?:(?<![\w)\]])[-+])?\d+(?:\.\d*(?!\w)|\.\d+)?(?:[eE][-+]?\d+)?)""",
    re.VERBOSE,
)
_TERM = re.compile(r"\b(?:gfx[0-9a-f]{3,4}|(?:b?float|b?fp?|u?int|complex)\d+\w*|lib[\w+-]+\.so[.\d]*)\b")
_MISSING = re.compile(r"no such file|not found|does not exist|cannot (?:open|find|read)", re.IGNORECASE)
_TEMPORARY = re.compile(r"te?mp|\d{4}")
_NUMBERS = re.compile(r"N(?:,? +N\b)+|N,(?=\))")

_FAILING_LINES = re.compile(r"\n>   .*(?:\n(?:    .*|(?=\n    )))*")
_BELOW_A_FRAME = re.compile(
    r"""^((.{0,40}?)File "[^"\n]*", line \d+.*)(?:\n\2  .*)+|^(\S+:\d+: in \S+)(?:\n    .*)+""", re.MULTILINE
)
_FILLER = re.compile(r"-{3}|={3}|_ _|Process \d+\b|Python v\d|Extension modules:")


def without_prefixes(log: str) -> str:
    return _PREFIXES.sub("", log) if "[rank" in log or _PREFIXES.search(log, 0, 2000) else log


def without_quoted_source(log: str) -> str:
    """The log without the source lines that its tracebacks quote, in Python's and all of pytest's styles."""
    *befores, last = log.split("\n>   ") if "\nE " in log else [log]
    for index, before in enumerate(befores):
        lines = before.split("\n")
        while lines and not lines[-1][:4].strip():
            lines.pop()
        befores[index] = "\n".join(lines)
    rest = _FAILING_LINES.sub("", "\n>   ".join([*befores, last])) if befores else last
    return _BELOW_A_FRAME.sub(r"\1\3", rest)


def normalise(message: str) -> str:
    """The message without its addresses, numbers and paths."""
    plain = _VARIABLE.sub(_placeholder, message[:_LINE_LIMIT])
    return " ".join(_NUMBERS.sub("N", plain).split()).removeprefix("PATH:N: ").removeprefix("PATH:N:N: ")


def _placeholder(found: re.Match[str]) -> str:
    """What stands for a variable part. A missing file keeps its name, since two of them are two faults."""
    path = found["PATH"]
    if path and _MISSING.search(found.string) and not _TEMPORARY.search(path):
        is_source_line = re.match(r":\d", found.string[found.end() :])
        return "PATH" if is_source_line else path.rstrip("/").rpartition("/")[2]
    return found.lastgroup or ""


def with_shared_terms(name: str, lines: Collection[str]) -> str:
    """A name with the architectures, types and libraries put back that all its lines have."""
    terms = {tuple(_TERM.findall(line)) for line in lines}
    for term in terms.pop() if len(terms) == 1 else ():
        name = re.sub(rf"\b{re.escape(normalise(term))}(?![\w.]*\w)", term, name, count=1)
    return name


def fixed_parts(message: str) -> list[str]:
    """The stretches of a message that `normalise` leaves alone."""
    return [part.strip() for part in _VARIABLE.sub("\n", message[:_LINE_LIMIT]).split("\n") if part.strip()]


def _line_start(log: str, position: int) -> int:
    start = log.rfind("\n", 0, position) + 1
    return start if position - start <= _LINE_LIMIT // 2 else position


def line_at(log: str, position: int) -> str:
    """The line around a position, without the marks of whatever printed it."""
    start = _line_start(log, position)
    return log[start : start + _LINE_LIMIT].partition("\n")[0].strip().removeprefix("E ").strip()


def failure_position(log: str, message: str = "") -> int:
    """Where the log tells its failure: its last exception, an error, its message, or else a complaint."""
    lines = list(_last_lines(own_text(log)))
    if (raised := _exception_position(lines)) is not None:
        return raised
    if place := gtest_place(log):
        return place.end()
    if errors := [position for position, line in lines if "error:" in line.lower()]:
        return errors[-1]
    if message and not _SAYS_NOTHING.search(message):
        return max(log.find(opening(message)), 0)
    complaints = (
        position
        for position, line in reversed(lines)
        if _COMPLAINT.search(line) and not _SAYS_NOTHING.search(line)
    )
    telling = (position for position, line in lines if not _SAYS_NOTHING.search(line))
    return next(chain(complaints, telling), 0)


def exception_in(log: str) -> str:
    """The type of the last exception that the log shows. Empty if it shows none."""
    position = _exception_position(list(_last_lines(own_text(log))))
    found = None if position is None else re.match(r"[A-Za-z_][\w.]*(?=:|$)", line_at(log, position))
    return found[0] if found else ""


def _exception_position(lines: list[tuple[int, str]]) -> int | None:
    for index, (position, line) in enumerate(lines):
        if _PYTEST_MARK.match(line):  # The first line of pytest's block has the exception.
            return [*takewhile(lambda above: _PYTEST_MARK.match(above[1]), lines[index:])][-1][0]
        if _EXCEPTION.match(line):
            return position
    return None


def opening(message: str) -> str:
    """Enough of a one-line message to find it in a log, where it may span lines."""
    return " ".join(message.split(" ", 3)[:3])


def _last_lines(log: str) -> Iterator[tuple[int, str]]:
    """Lines that are not blank, with their positions, last first."""
    end = len(log)
    for line in reversed(log.rsplit("\n", _LINES_READ)[-_LINES_READ:]):
        end -= len(line) + 1
        if line.strip():
            yield end + 1, line[:_LINE_LIMIT]


def decisive_lines(log: str, position: int | None = None, after: int = 6) -> list[str]:
    """A few lines around the place where the log tells its failure."""
    start = _line_start(log, failure_position(log) if position is None else position)
    if start == 0 and "\nE   " in own_text(
        log
    ):  # The message, on the first line, only sums up pytest's block.
        start = _line_start(log, failure_position(log))
    above = _telling(log[max(0, start - 2000) : start].split("\n")[1 if start > 2000 else 0 : -1])
    below = log[start : start + 20_000]
    first, *rest = (own_text(below) if below.startswith("E ") else below).split("\n")
    # pytest's failing line, or else whatever came just before.
    lead = [line for line in above[-3:] if line.startswith(">")] or above[-2:]
    lines = dict.fromkeys([*lead, first, *_telling(rest)[:after]])
    return [line.rstrip() if len(line) <= _LINE_LIMIT else line[:_LINE_LIMIT] + "…" for line in lines if line]


def _telling(lines: list[str]) -> list[str]:
    return [
        line
        for line in lines
        if line.strip("E ^~") and not _FILLER.match(line) and not RUNNER_FRAME.search(line)
    ]
