"""Turns bytes that anyone may have written into bounded, printable text."""

import codecs
import mmap
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

LOG_LIMIT = 256 * 1024
MESSAGE_LIMIT = 400

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def _stray_bytes(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 are most often Windows-1252 or Latin-1."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("rocm-ci-stray", _stray_bytes)


def _encoding(start: bytes) -> tuple[str, int]:
    """The encoding of text that begins so, and the length of its byte order mark."""
    for mark, name in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return name, len(mark)
    even, odd = start[0:64:2], start[1:64:2]
    if len(odd) >= 2 and 0 not in even and odd.count(0) * 2 > len(odd):
        return "utf-16-le", 0
    if len(odd) >= 2 and 0 not in odd and even.count(0) * 2 > len(even):
        return "utf-16-be", 0
    return "utf-8", 0


def _decode_as(data: bytes, encoding: str) -> str:
    return data.decode(encoding, "rocm-ci-stray" if encoding == "utf-8" else "replace")


def decode(data: bytes) -> str:
    """Reads UTF-8, UTF-16, UTF-32 and Windows-1252. It never fails."""
    encoding, mark = _encoding(data)
    return _decode_as(data[mark:], encoding)


def printable(text: str) -> str:
    """Drops colour codes, makes line ends `\\n`, and spells out what XML or a terminal cannot take."""
    if not _UNPRINTABLE.search(text):
        return text
    text = _TERMINAL_CODE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, limit: int = MESSAGE_LIMIT) -> str:
    line = " ".join(printable(text[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def join_cut(head: str, left_out: int, tail: str) -> str:
    """Marks a cut. The broken word at each edge goes too: half a secret could not be scrubbed."""
    head = head[: -len(re.split(r"\s", head[-200:])[-1]) or None]
    tail = tail[len(re.split(r"\s", tail[:200])[0]) :]
    return f"{head}\n[rocm-ci cut about {left_out:,} bytes here]\n{tail}"


def clip(text: str, limit: int = LOG_LIMIT) -> str:
    """Keeps the head and, since a failure shows at the end, a longer tail."""
    if len(text) <= limit + 100:  # Text that was cut once is not cut again for its mark.
        return text
    head = limit // 4
    return join_cut(text[:head], len(text) - limit, text[head - limit :])


def read_descriptor(descriptor: int, start: int = 0, limit: int = LOG_LIMIT) -> str:
    """The head and tail of an open file from `start` on. It does not move the file's offset."""
    size = os.fstat(descriptor).st_size - start
    if size <= limit + 100:
        return printable(decode(os.pread(descriptor, max(size, 0), start)))
    head = os.pread(descriptor, limit // 16 * 4, start)
    encoding, mark = _encoding(head)
    tail = os.pread(descriptor, limit, start + (size - limit + len(head)) // 4 * 4)
    return printable(join_cut(_decode_as(head[mark:], encoding), size - limit, _decode_as(tail, encoding)))


def read_log(path: Path, limit: int = LOG_LIMIT) -> str:
    with path.open("rb", buffering=0) as file:
        return read_descriptor(file.fileno(), limit=limit)


def slug(text: str, limit: int = 80) -> str:
    """A name that is safe for a file or an artifact. Different texts keep different names."""
    safe = re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip(".-")
    if safe == text and 0 < len(text) <= limit:
        return safe
    checksum = zlib.crc32(text.encode("utf-8", "backslashreplace"))
    return f"{safe[9 - limit :].lstrip('.-') or 'x'}-{checksum:08x}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s".replace(".0 ", " ")
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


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
