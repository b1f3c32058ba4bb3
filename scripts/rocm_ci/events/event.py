"""A failure event, and the log that grammars read events from."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from rocm_ci.signatures import Signature, lowered, own_text

LINE_LIMIT = 1000  # No grammar reads further into a line.


class Weight(IntEnum):
    """How much an event says of what went wrong. The heaviest names the cause, and of those the first."""

    EXIT = 0  # Something ended with a status.
    SUMMARY = 1  # A runner names a test or a target as failed, or counts them.
    WRAPPER = 2  # It only says that something under it failed.
    COMPLAINT = 3  # A line reports an error, which the program may have survived.
    REPORT = 4  # Likewise, but it has a status code or tells the kind of failure.
    ENDING = 5  # Another process tells of a signal or a time limit.
    FAILURE = 6  # An exception, an assertion, a diagnostic, a crash or a message of the GPU runtime.


class Frame(NamedTuple):
    function: str
    path: str = ""


@dataclass(slots=True, eq=False)
class Event:
    """One thing that went wrong."""

    line: int  # The number of the log's line that tells it.
    message: str  # Reads as a phrase, and has the real values.
    weight: Weight = Weight.FAILURE
    signature: Signature | None = None
    # What a rerun of the same bug repeats, if the message has more. Values in it are masked later.
    words: str | None = None
    exact: tuple[str, ...] = ()  # What is not masked: source, a test's name, a status code.
    place: str = ""  # As FILE:LINE.
    statement: str = ""  # The test's own that failed, as source.
    frames: tuple[Frame, ...] = ()  # Innermost first.
    sizes: Mapping[str, float] = field(default_factory=dict)  # Of a numerical error, by what each measures.
    count: int = 1  # How many failures it tells of.
    note: str = ""  # What a person wrote to go with a numerical check.
    further: tuple[str, ...] = ()  # The other lines of its message, where they are known to be its own.
    last_line: int = -1  # Of its message, if that has several.
    compares: bool = False  # It shows the values that failed a check, so nothing lies under it.
    uncaught: bool = False  # It ended its process or thread.
    chained: bool = False  # The exception before it led to it.
    logged: bool = False  # A logger printed it, as some do once in every process.
    captured: bool = False  # It is from the output of a test whose framework tells the failure apart.

    @property
    def kind(self) -> str:
        return self.signature.kind if self.signature else "other"


def _starts_of(lines: list[str]) -> Sequence[int]:
    """A list would take five times the memory, and a log may have millions of lines."""
    return array("q", accumulate((len(line) + 1 for line in lines), initial=0))


class Log:
    """A log's lines. A grammar takes those that it has read, so that no other reads them again."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lines = text.split("\n")
        self._starts = _starts_of(self.lines)
        if max(map(len, self.lines)) > LINE_LIMIT:
            self.lines = [line[:LINE_LIMIT] for line in self.lines]
        self._index(self.lines)
        self.taken = bytearray(len(self.lines))
        self.own_lines = self.line_of(len(own_text(text))) + 1  # Those after them are captured output.

    def __getitem__(self, number: int) -> str:
        return self.lines[number] if 0 <= number < len(self.lines) else ""

    def line_of(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1

    def start_of(self, number: int) -> int:
        return self._starts[number]

    def take(self, first: int, last: int) -> None:
        last = min(last, len(self.lines) - 1)
        self.taken[first : last + 1] = b"\1" * (last + 1 - first)

    def lines_with(self, words: tuple[str, ...]) -> list[int]:
        """The lines that have one of these lower-case words."""
        numbers = set()
        for word in words:
            position = self._lower.find(word)
            while position >= 0:
                numbers.add(number := bisect_right(self._breaks, position) - 1)
                position = self._lower.find(word, self._breaks[number + 1])
        return sorted(numbers)

    def forget_taken(self) -> None:
        """Spares later searches the lines that are taken."""
        if 1 in self.taken:
            self._index(["" if taken else line for line, taken in zip(self.lines, self.taken, strict=True)])

    def _index(self, lines: list[str]) -> None:
        self._lower = lowered("\n".join(["", *lines]))  # So that a word may begin with a line break.
        self._breaks = _starts_of(lines)

    def until(self, first: int, ends: Callable[[str], object], most: int) -> list[str]:
        """The free lines from `first` on, up to one that `ends` them."""
        last = first
        while last < min(first + most, len(self.lines)) and not self.taken[last] and not ends(self[last]):
            last += 1
        return self.lines[first:last]


class Grammar(NamedTuple):
    """Reads one form of event."""

    words: tuple[str, ...]  # In lower case. Only lines with one of them are tried, which keeps reading quick.
    read: Callable[[Log, int], Event | None]
