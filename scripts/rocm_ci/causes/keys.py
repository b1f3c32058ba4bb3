"""Makes the key by which a later run tells whether a test still fails in the same way.

A cause's name joins what is alike, and so leaves much out. The key holds all that stays the same while a
bug does, since whatever it misses could pass the gate as old.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rocm_ci.causes import fingerprint
from rocm_ci.causes.evidence import Evidence
from rocm_ci.causes.places import compared_at, gtest_place, top_frames
from rocm_ci.journal.history import KEY_JOINT
from rocm_ci.signatures import own_text
from rocm_ci.terms import without_addresses

_MOST_PARTS = 32  # Past it the key is one hash, and any change is new.

_LINE_NUMBER = re.compile(r"(?<=\w)(\.[a-z]{1,3}):\d+")  # It moves with every edit above it.
_CODE = re.compile(r"\b(?:status|code|errno)\W{1,3}(\d{1,4})\b(?!\.\d)", re.IGNORECASE)
_SUBTEST = re.compile(r"--- .* \((?:setup|call|teardown)\) ---$", re.MULTILINE)
_TEST_DEFINITION = re.compile(r"  (?:async )?def test")
# The statement that failed, in pytest's long and short styles and in Python's own.
_STATEMENT = re.compile(
    r'^(?:>   |\S+:\d+: in \S+\n    | *File ".*", line \d+, in (?:test\w*|<module>)\n +)(.*)', re.MULTILINE
)
_GTEST_VALUE = re.compile(r"Which is:|Actual:|evaluates to")
# How a program names the tests that failed within it: unittest, pytest, GoogleTest and CTest.
_INNER_FAILURE = re.compile(
    r"^(?:(?:FAIL|ERROR): (\w+ \([\w.]+\).*)|(?:FAILED|ERROR) (\S+\.py::\S+)"
    r"|\[  FAILED  \] ([\w/]+\.[\w/]+)|\t +\d+ - (.+ \(\w[\w ]*\))$)",
    re.MULTILINE,
)


class Diagnosed(NamedTuple):
    """One failure, and what triage made of it without any rule."""

    evidence: Evidence
    cause: tuple[str, ...]  # Its kind, its name and its frames.
    line: str


def cause_key(failures: Iterable[Diagnosed]) -> str:
    """A hash for each distinct failure, so that order and retries do not count, and mending one adds none."""
    places: defaultdict[object, set[str | None]] = defaultdict(set)
    inner: set[object] = set()
    for failure in failures:
        places[_identity(failure)].add(compared_at(failure.evidence.readable))
        inner.update(_inner_failures(failure))
    parts = {*inner, *((identity, nth) for identity, lines in places.items() for nth in range(len(lines)))}
    hashes = sorted(map(_hash, parts))
    return KEY_JOINT.join(hashes) if len(hashes) <= _MOST_PARTS else _hash(hashes)


def _hash(part: object) -> str:
    return hashlib.sha256(ascii(part).encode()).hexdigest()[:10]


def _identity(found: Diagnosed) -> tuple[object, ...]:
    failure, own = found.evidence.failure, own_text(found.evidence.readable)
    words = list(found.cause)
    if failure.outcome in ("failed", "error"):  # A death may come long after its reason, at any place.
        subtest = _SUBTEST.search(own)
        words += [fingerprint.exception_in(own), without_addresses(subtest[0]) if subtest else ""]
        words += [*top_frames(found.evidence.readable, found.evidence.test.id), *_statement(own)]
    codes = sorted(set(_CODE.findall(f"{found.line}\n{failure.message[:300]}")))
    return failure.outcome, *codes, *(_LINE_NUMBER.sub(r"\1", word) for word in words)


def _statement(log: str) -> list[str]:
    """The test's failing statement without its numbers, and how many of that shape stand before it."""
    if place := gtest_place(log):
        lines = log[place.end() : place.end() + 2000].partition("\n\n")[0].partition("\n[")[0].split("\n")
        # Its log quotes no source above it, so only an expression's own numbers tell it from the next.
        lines = [line for line in lines[:4] if not _GTEST_VALUE.search(line)]
        return [
            line if line.startswith(("  ", "Value of: ")) else fingerprint.normalise(line) for line in lines
        ]
    definition = _TEST_DEFINITION.search(log)
    start = log.rfind("\n", 0, definition.start()) + 1 if definition else 0
    if not (found := _STATEMENT.search(log, start)):
        return []
    shape = fingerprint.normalise(found[1])
    above = log[start : found.start()].split("\n") if definition else []
    return [shape, str([*map(fingerprint.normalise, above)].count(shape))]


def _inner_failures(failure: Diagnosed) -> Iterator[str]:
    log = failure.evidence.readable
    may_name = any(mark in log for mark in ("FAIL", "ERROR", "\t "))  # Far quicker than the search.
    names = map("".join, _INNER_FAILURE.findall(log) if may_name else ())
    return (without_addresses(name) for name in names if not failure.evidence.test.id.endswith(name))
