"""The stored form of a test's failures, and the comparison of two such keys.

A key is `2:` and its parts, joined by `+`. A part is a hash, with `*COUNT` if it came more than once, or
with `~SIZE` if it is the size of a numerical error. Earlier releases wrote only hashes, made in another way.
To be compared with those, a key ends in `|` and the key that they would have made.

The hashes of the kernels that faulted or hung follow the parts, each after an `@`. Not every run learns a
kernel's name. A key that has one is within only those that have it too.
"""

import hashlib
import math
import re
from collections.abc import Collection, Mapping

_VERSION = "2:"
_MOST_PARTS = 64  # Past it the key is one hash, and any change is new.
_MOST_GROWTH = 10
_PART = re.compile(r"(\w+)(?:\*(\d{1,12})|~(inf|\d+(?:\.\d+)?(?:e[-+]\d+)?))?")


def failure_key(
    counts: Mapping[object, int],
    sizes: Mapping[object, float],
    released: str | None,
    kernels: Collection[str] = (),
) -> str:
    parts = [_hash(part) + (f"*{count}" if count > 1 else "") for part, count in counts.items()]
    if len(parts) + len(sizes) <= _MOST_PARTS:
        parts += [f"{_hash(part)}~{size:.3g}" for part, size in sizes.items()]
    else:
        decades = (_hash(part) + f"{size:e}".partition("e")[2] for part, size in sizes.items())
        parts = [_hash(sorted([*parts, *decades]))]
    named = "".join(sorted(f"@{_hash(kernel)}" for kernel in kernels))
    return _VERSION + "+".join(sorted(parts)) + named + (f"|{released}" if released else "")


def _hash(part: object) -> str:
    return hashlib.sha256(ascii(part).encode()).hexdigest()[:10]


def is_released(key: str) -> bool:
    """Whether an earlier release made it."""
    return bool(key) and not key.startswith(_VERSION)


def has_kernel(key: str) -> bool:
    return "@" in key


def without_kernels(key: str) -> str:
    return re.sub(r"@\w+", "", key)


def lacks_only_kernel(key: str, earlier: str) -> bool:
    """Whether the earlier failure may be this one, and its kernel's name would tell."""
    return not (has_kernel(earlier) or is_within(key, earlier)) and is_within(without_kernels(key), earlier)


def is_within(key: str | None, earlier: str | None) -> bool:
    """Whether every failure of one key is in an earlier one, and came no more often and not much larger."""
    if not (key and earlier):
        return False
    own, _, released = key.partition("|")
    if is_released(earlier):
        return set((released or own).split("+")) <= set(earlier.split("+"))
    own, *kernels = own.split("@")
    earlier, *earlier_kernels = earlier.partition("|")[0].split("@")
    if not set(kernels) <= set(earlier_kernels):
        return False
    limits = {
        part: float(size) * _MOST_GROWTH if size else int(count or 1)
        for part, count, size in _PART.findall(earlier, len(_VERSION))
    }
    parts = _PART.findall(own, len(_VERSION))
    within = (float(size or count or 1) <= limits.get(part, -math.inf) for part, count, size in parts)
    return not is_released(own) and all(within)
