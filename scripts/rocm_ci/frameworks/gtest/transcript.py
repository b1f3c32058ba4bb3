"""Cuts a GoogleTest process's output into its cases and what lies between them, and reads failures."""

import os
import re
from typing import NamedTuple

from rocm_ci.processes.process import Output
from rocm_ci.text import LOG_LIMIT, decode, join_cut, printable

_CHUNK = 2**16
_LONGEST_MARKER = 4096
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

    def __init__(self) -> None:
        self.output = Output()
        self._mark = 0  # All before it has been handed out.
        self._searched = 0

    def until_start(self, name: str) -> str | None:
        """What came before the case, once it has begun."""
        found = self._find(b"[ RUN      ] " + name.encode(), (b"\n",))
        return found[0] if found else None

    def until_end(self, name: str) -> tuple[str, str] | None:
        """The case's output and its closing line, once it has ended."""
        return self._find(b" ] " + name.encode(), (b" (", b", where "), verdict=True)

    def rest(self) -> str:
        return self._text(self.output.size())

    def _find(
        self, needle: bytes, endings: tuple[bytes, ...], verdict: bool = False
    ) -> tuple[str, str] | None:
        size = _LONGEST_MARKER * 2
        while True:
            data, at = os.pread(self.output.fileno(), size, self._searched), -1
            while (at := data.find(needle, at + 1)) >= 0:
                start, end = at - 10 * verdict, data.find(b"\n", at) + 1
                known = not verdict or data[max(start, 0) : at] in (
                    b"[       OK",
                    b"[  FAILED ",
                    b"[  SKIPPED",
                )
                if known and end and data.startswith(endings, at + len(needle)):
                    text = self._text(self._searched + start)
                    self._mark = self._searched = self._searched + end
                    return text, decode(data[start:end])
            if len(data) < size:
                return None
            self._searched += size - _LONGEST_MARKER
            size = _CHUNK

    def _text(self, end: int) -> str:
        descriptor, size = self.output.fileno(), max(end - self._mark, 0)
        if size <= LOG_LIMIT:
            return printable(decode(os.pread(descriptor, size, self._mark))) if size else ""
        half = LOG_LIMIT // 2
        head, tail = (decode(os.pread(descriptor, half, start)) for start in (self._mark, end - half))
        return printable(join_cut(head, size - 2 * half, tail))
