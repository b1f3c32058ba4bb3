"""Keeps secrets out of whatever is shown or stored."""

import mmap
import os
from collections.abc import Iterable
from pathlib import Path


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
