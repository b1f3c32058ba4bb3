"""Reads a GoogleTest process's output: its cases, what lies between them, and its failures."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from rocm_ci.processes.process import Output
from rocm_ci.text import LOG_LIMIT, decode, errors_between, join_cut, printable

_CHUNK = 2**16
_PASSES_CHUNK = 2**19
_LONGEST_MARKER = 4096
_PASS = re.compile(rb"\[ RUN      \] ([^\n]*)\n(.{0,4096}?)\[       OK \] \1 \((\d+) ms\)\n", re.DOTALL)
_ASSERTION = re.compile(r"(?:(\S+):(\d+)|unknown file): (Failure|Skipped)\n")
_SANITIZER = re.compile(r"^.*ERROR: \w+Sanitizer: ", re.MULTILINE)


class Assertion(NamedTuple):
    message: str
    location: tuple[str, int] | None
    text: str


def assertions(text: str, kind: str = "Failure") -> list[Assertion]:
    """The failed assertions in some output, or with "Skipped" its skips."""
    heads = list(_ASSERTION.finditer(text)) if f": {kind}\n" in text else []
    found = []
    for head, end in zip(heads, [*(head.start() for head in heads[1:]), len(text)], strict=False):
        if head[3] == kind:
            words = re.split(r"\n\n|^\[[ =A-Z-]{10}\]", text[head.end() : end], maxsplit=1, flags=re.M)[0]
            location = (head[1], int(head[2])) if head[1] else None
            found.append(Assertion(" ".join(words.split())[:300], location, text[head.start() : end]))
    return found


def sanitizer_report(text: str) -> str:
    found = _SANITIZER.search(text) if "Sanitizer" in text else None
    return text[found.start() :] if found else ""


class Transcript:
    """A cursor in the output. Only the markers of the case that is due count, wherever in a line they are."""

    def __init__(self, output: Output) -> None:
        self.output = output
        self.has_found = False  # Any marker.
        self._mark = 0  # All before it has been handed out.
        self._searched = 0

    def until_start(self, name: str) -> str | None:
        """What came before the case, once it has begun."""
        found = self._find(b"[ RUN      ] " + name.encode(), (b"\n",))
        return found[0] if found else None

    def until_end(self, name: str) -> tuple[str, str] | None:
        """The case's output and its closing line, once it has ended."""
        return self._find(b" ] " + name.encode(), (b" (", b", where "), verdict=True)

    def passes(self, names: Iterable[str]) -> list[float]:
        """Goes past those of the next cases that follow each other and pass. Returns their seconds."""
        data, at, seconds = os.pread(self.output.fileno(), _PASSES_CHUNK, self._mark), 0, []
        for name in names:
            found = _PASS.match(data, at)
            if not found or found[1] != name.encode() or (found[2] and b"Sanitizer" in found[2]):
                break
            at = found.end()
            seconds.append(int(found[3]) / 1000)
        if at:
            self.output.start = self._mark = self._searched = self._mark + at
        return seconds

    def past(self, name: str) -> str:
        """All up to a case's first closing line, for a case whose end is known by other means."""
        self._searched = self._mark
        if found := self.until_end(name):
            return found[0]
        text = self.rest()
        self.output.start = self._mark = self._searched = self.output.size()
        return text

    def rest(self) -> str:
        return self._text(self.output.size())

    def _find(
        self, needle: bytes, endings: tuple[bytes, ...], verdict: bool = False
    ) -> tuple[str, str] | None:
        size = _LONGEST_MARKER * 2 + len(needle)
        while True:
            data, at = os.pread(self.output.fileno(), size, self._searched), -1
            while (at := data.find(needle, at + 1)) >= 0:
                start, end = at - 10 * verdict, data.find(b"\n", at) + 1
                known = not verdict or data[max(start, 0) : at] in (
                    b"[       OK",
                    b"[  FAILED ",
                    b"[  SKIPPED",
                )
                known = known and data.startswith(endings, at + len(needle))
                if known and not end and len(data) == size:  # A parameter may be of any length.
                    break
                if known and end:
                    self.has_found = True
                    text = self._text(self._searched + start)
                    self.output.start = self._mark = self._searched = self._searched + end
                    return text, decode(data[start:end])
            if len(data) < size:
                return None
            self._searched += 0 if at >= 0 else size - _LONGEST_MARKER - len(needle)
            size = size * 2 if at >= 0 else _CHUNK + len(needle)

    def _text(self, end: int) -> str:
        descriptor, size = self.output.fileno(), max(end - self._mark, 0)
        if size <= LOG_LIMIT:
            return printable(decode(os.pread(descriptor, size, self._mark))) if size else ""
        half = LOG_LIMIT // 2
        head, tail = (decode(os.pread(descriptor, half, start)) for start in (self._mark, end - half))
        errors = errors_between(descriptor, self._mark + half, end - half)
        return printable(join_cut(head, size - 2 * half, tail, errors))
