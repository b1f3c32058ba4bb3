"""Turns bytes that anyone may have written into bounded, printable text that holds no secret."""

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path

LOG_LIMIT = 256 * 1024
MESSAGE_LIMIT = 400
CUT = re.compile(r"\[rocm-ci cut about [\d,]+ bytes here, which mention errors (\d{1,12}) times\]")
_MOST_COUNTED = 64 * 2**20

_NARROW = ("ascii", "utf-8", "utf-8-sig", "cp1252")
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# A byte order mark, or an XML declaration that names an encoding.
_STATEMENT = re.compile(rb"\xef\xbb\xbf|\xff\xfe(\0\0)?|(\0\0)?\xfe\xff|\s*<\?xml[^>]{0,99}encoding[^>]*>")
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def decode(data: bytes) -> str:
    """The text of a process's output: UTF-8, with U+FFFD for any other byte."""
    return data.decode(errors="replace")


def decode_saved(data: bytes) -> str:
    """The text of a file in which every character counts, such as a config. A `ValueError` holds the cure."""
    try:
        return data.decode(_saved_as(data, _NARROW + _WIDE))
    except UnicodeError:
        raise ValueError("is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.") from None


def decode_leniently(data: bytes) -> str:
    """The text of a file that may state its encoding or hold stray bytes, such as a JUnit file."""
    # chardet distrusts a statement once one byte does not fit, so it is shown the statement alone.
    # Only a stated encoding may be UTF-16 or UTF-32, since binary output could pass for them.
    stated = _STATEMENT.match(data)
    return data.decode(_saved_as(stated[0], None) if stated else _saved_as(data, _NARROW), errors="replace")


def _saved_as(data: bytes, encodings: tuple[str, ...] | None) -> str:
    import chardet  # Slow to import, and a plain test run needs none of it.

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=encodings)["encoding"]
    # It names none for text with control characters, and ASCII for a declaration that it does not know.
    return found if found and found != "ascii" else "utf-8"


def printable(text: str) -> str:
    """Drops colour codes, makes line ends `\\n`, and spells out what XML or a terminal cannot take."""
    if not _UNPRINTABLE.search(text):
        return text
    text = _TERMINAL_CODE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, limit: int = MESSAGE_LIMIT) -> str:
    line = " ".join(printable(text[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def join_cut(head: str, left_out: int, tail: str, errors: int = 0) -> str:
    """Joins head and tail with a mark. Broken words at the cut go too: half a secret cannot be scrubbed."""
    head = head[: -len(re.split(r"\s", head[-200:])[-1]) or None]
    tail = tail[len(re.split(r"\s", tail[:200])[0]) :]
    mentions = f", which mention errors {errors} times" if errors else ""
    return f"{head}\n[rocm-ci cut about {left_out:,} bytes here{mentions}]\n{tail}"


def errors_in(text: str) -> int:
    """How often a text speaks of failures, with what was cut from it. More of them make a failure new."""
    lower = text.lower()
    return sum(map(lower.count, ("fail", "error", "mismatch"))) + sum(int(n) - 1 for n in CUT.findall(text))


def errors_between(descriptor: int, start: int, end: int) -> int:
    """The same for a part of an open file."""
    chunks = range(start, min(end, start + _MOST_COUNTED), 2**20)
    return sum(errors_in(decode(os.pread(descriptor, min(2**20, end - at), at))) for at in chunks)


def clip(text: str, limit: int = LOG_LIMIT) -> str:
    """Shortens text to its head and, since a failure shows at the end, a longer tail."""
    if len(text) <= limit + 100:  # Text that was cut once is not cut again for its mark.
        return text
    head = limit // 4
    return join_cut(
        text[:head], len(text) - limit, text[head - limit :], errors_in(text[head : head - limit])
    )


def read_descriptor(descriptor: int, start: int = 0, limit: int = LOG_LIMIT) -> str:
    """The head and tail of an open file from `start` on. It does not move the file's offset."""
    size = os.fstat(descriptor).st_size - start
    if size <= limit + 100:
        return printable(decode(os.pread(descriptor, max(size, 0), start)))
    head = os.pread(descriptor, limit // 4, start)
    tail = os.pread(descriptor, limit, start + size - limit + len(head))
    errors = errors_between(descriptor, start + len(head), start + size - len(tail))
    return printable(join_cut(decode(head), size - limit, decode(tail), errors))


def read_log(path: Path, limit: int = LOG_LIMIT) -> str:
    with path.open("rb", buffering=0) as file:
        return read_descriptor(file.fileno(), limit=limit)


class Scrubber:
    """Replaces secrets with `***`: each whole, and each of its lines that is long enough to matter."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        wholes = {secret.strip() for secret in secrets} - {""}
        lines = {line.strip() for secret in wholes for line in secret.splitlines() if len(line.strip()) >= 8}
        quoted = {repr(part)[1:-1] for part in wholes | lines}
        self._parts = sorted(wholes | lines | quoted, key=len, reverse=True)

    def __bool__(self) -> bool:
        return bool(self._parts)

    def __call__(self, text: str) -> str:
        for part in self._parts:
            text = text.replace(part, "***")
        return text

    def finds_in(self, path: Path) -> bool:
        if not path.stat().st_size:
            return False
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return any(
                os.fsencode(part) in os.fsencode(path) or data.find(os.fsencode(part)) >= 0
                for part in self._parts
            )

    def binary(self, data: bytes) -> bytes:
        for part in self._parts:
            data = data.replace(os.fsencode(part), b"***")
        return data
