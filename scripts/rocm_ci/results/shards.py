"""The digest by which a merge proves that shards cover a collection exactly once."""

import hashlib
import re
from collections.abc import Iterable

DIGEST_RANGE = 2**128
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


def without_addresses(test_id: str) -> str:
    """An id that holds an object's address differs from process to process."""
    return _ADDRESS.sub("0x", test_id) if "0x" in test_id else test_id


def add_to_digest(start: tuple[int, int], ids: Iterable[str]) -> tuple[int, int]:
    """A count and a sum of hashes: neither depends on order, so shards' digests add up to the whole's."""
    size, digest = start
    for test_id in ids:
        name = without_addresses(test_id).encode("utf-8", "backslashreplace")
        digest += int.from_bytes(hashlib.blake2b(name, digest_size=16).digest(), "big")
        size += 1
    return size, digest % DIGEST_RANGE
