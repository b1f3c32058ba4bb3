"""Takes out of a log what differs between two runs of one bug: prefixes, addresses, numbers and paths."""

import re
from functools import lru_cache
from itertools import groupby

from rocm_ci.events.event import LINE_LIMIT

_RANK = r"\[(?:rank|default)[ ]?\d+\]:[ ]? | \[\d+,\d+\]<std(?:out|err)>: | \([\w.-]+[ ]pid=\d+\)[ ]"
_TIME = r"\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?Z?\]?[ ] | \w{3},[ ][\w :]{20}[ ]GMT[ ]"
# What CI systems and launchers put before each line. The number is CTest's for a test, or Slurm's for a rank.
_PREFIXES = re.compile(rf"^(?:{_TIME} | \d{{1,5}}:[ ] | \#\#\[error\] | {_RANK})+", re.MULTILINE | re.VERBOSE)
_MAY_HAVE_ONE = re.compile(r"\n(?:\[?\d{1,5}[-:]|\[default|##\[|\w{3}, \d)")  # Far quicker to search.
_OF_A_RANK = re.compile(rf"(?:{_TIME})?({_RANK})", re.VERBOSE)
_VARIABLE = re.compile(
    r"""(?P<ADDR>\b0x[0-9a-fA-F]+)
    | (?P<PATH>(?<![\w.~+@/-])(?!/?\d+(?:/\d+)?(?![\w./]))[\w.~+@-]*(?:/[\w.~+@=-]+)+/? | \b[A-Za-z]:\\\S+)
    | (?P<ID>\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b | \b(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,}\b
        | (?<![a-zA-Z])(?:tmp|psm_|pymp-|torchelastic_)\.?\w{6,})
    | (?P<N>(?:(?<![\w)\]])[-+])?\d+(?:\.\d*(?!\w)|\.\d+)?(?:[eE][-+]?\d+)?)""",
    re.VERBOSE,
)
_MISSING = re.compile(r"no such file|not found|does not exist|cannot (?:open|find|read)", re.IGNORECASE)
_TEMPORARY = re.compile(r"te?mp|\d{4}")
# As Python, mktemp, pytest and the compiler's library name their files and folders.
_TEMPORARY_FILE = re.compile(r"(?<![\w.-])(?:tmp\w{8}|tmp\.\w{10}|pytest-\d+|comgr-[\w-]+)(?![\w:])")
_NUMBERS = re.compile(r"N(?:,? +N\b)+|N,(?=\))")

_FAILING_LINES = re.compile(r"\n>   .*(?:\n(?:    .*|(?=\n    )))*")
_BELOW_A_FRAME = re.compile(
    r"""^((.{0,40}?)File "[^"\n]*", line \d+.*)(?:\n\2  .*)+|^(\S+:\d+: in \S+)(?:\n    .*)+""", re.MULTILINE
)


def without_prefixes(log: str) -> str:
    """The log without the prefixes of its lines. Where ranks printed at once, each one's lines are joined."""
    if "[rank" in log or " pid=" in log or "]<std" in log:
        log = "\n".join(_by_rank(log.split("\n")))
    elif not _MAY_HAVE_ONE.search(f"\n{log}"):
        return log
    return _PREFIXES.sub("", log)


def _by_rank(lines: list[str]) -> list[str]:
    ranked = ((found[1] if (found := _OF_A_RANK.match(line)) else "", line) for line in lines)
    joined = []
    for _, run in groupby(ranked, key=lambda pair: bool(pair[0])):
        ranks: dict[str, list[str]] = {}
        for rank, line in run:
            ranks.setdefault(rank.strip(), []).append(line)
        joined += [line for own in ranks.values() for line in own]
    return joined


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


@lru_cache(maxsize=1024)
def masked(message: str) -> str:
    """The message without its addresses, numbers, paths and temporary names."""
    message = message[:LINE_LIMIT]
    keeps_names = "/" in message and _MISSING.search(message)  # Two missing files are two bugs.

    def placeholder(found: re.Match[str]) -> str:
        path = found["PATH"]
        if path and keeps_names and not _TEMPORARY.search(path) and message[found.end() :][:1] != ":":
            return path.rstrip("/").rpartition("/")[2]
        return found.lastgroup or ""

    plain = _NUMBERS.sub("N", _VARIABLE.sub(placeholder, message))
    return " ".join(plain.split()).removeprefix("PATH:N: ").removeprefix("PATH:N:N: ")


def without_temporary_files(text: str) -> str:
    """For the name of a file or a target, whose other parts all count."""
    return _TEMPORARY_FILE.sub("tmp", text)


def fixed_parts(message: str) -> list[str]:
    """The stretches of a message that `masked` leaves alone."""
    return [part.strip() for part in _VARIABLE.sub("\n", message[:300]).split("\n") if part.strip()]
