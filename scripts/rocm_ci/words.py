"""Spells counts, lists, sizes, durations and file names, and sorts names as people would."""

import re
import zlib
from collections.abc import Sequence

WORTH_ADVICE = 120.0  # Seconds. Advice on speed is given only where it could save so many.


def slug(text: str, limit: int = 80) -> str:
    """A name that is safe for a file or an artifact. Different texts keep different names."""
    safe = re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip(".-")
    if safe == text and 0 < len(text) <= limit:
        return safe
    checksum = zlib.crc32(text.encode("utf-8", "backslashreplace"))
    return f"{safe[9 - limit :].lstrip('.-') or 'x'}-{checksum:08x}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(names: Sequence[str], most: int, size: int | None = None) -> str:
    """Such as "a, b and 3 more". `size` counts them all, where `names` has only the first."""
    more = (len(names) if size is None else size) - len(names[:most])
    return ", ".join(names[:most]) + f" and {more:,} more" * (more > 0)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s".replace(".0 ", " ")
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def natural_order(name: str) -> list[str | int]:
    """Sorts `10-program` after `9-program`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def size(number: float) -> str:
    return f"{number / 2**30:.1f} GiB".replace(".0 ", " ") if number >= 2**30 else f"{number / 2**20:.0f} MiB"


def short_commit(commit: str) -> str:
    return commit[:7]
