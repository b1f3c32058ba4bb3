"""Names a failure, and makes the key by which a later run tells whether a test still fails in that way.

A cause's name joins what is alike, and so leaves much out. The key holds all that stays the same while a
bug does, since whatever it misses could pass as an old failure.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rocm_ci import signatures
from rocm_ci.causes import fingerprint
from rocm_ci.causes.evidence import Evidence
from rocm_ci.causes.fingerprint import (
    compared_at,
    first_assertion,
    has_stack,
    normalise,
    top_frames,
    what_was_tested,
)
from rocm_ci.frameworks.registry import READERS
from rocm_ci.journal.history import KEY_JOINT
from rocm_ci.signatures import Hit, Signature, own_text
from rocm_ci.terms import without_addresses
from rocm_ci.text import one_line

_MOST_PARTS = 32  # Past it the key is one hash, and any change is new.

_LINE_NUMBER = re.compile(r"(?<=\w)(\.[a-z]{1,3}):\d+")  # It moves with every edit above it.
_CODE = re.compile(r"\b(?:status|code|errno)\W{1,3}(\d{1,4})\b(?!\.\d)", re.IGNORECASE)
_SUBTEST = re.compile(r"--- .* \((?:setup|call|teardown)\) ---$", re.MULTILINE)
_TEST_DEFINITION = re.compile(r"  (?:async )?def test")
# The statement that failed, in pytest's long and short styles and in Python's own.
_STATEMENT = re.compile(
    r'^(?:>   |\S+:\d+: in \S+\n    | *File ".*", line \d+, in (?:test\w*|<module>)\n +)(.*)', re.MULTILINE
)
# The tests that failed within a program. A line break is far quicker to search for than a line's start.
_INNER_FAILURE = re.compile(rf"\n(?:{'|'.join(reader.failed_test for reader in READERS)})", re.MULTILINE)
_NAME_LIMIT = 120
_EXPLAINS_A_HANG = ("gpu-hang", "gpu-memory-fault", "collective", "sanitizer")
_BY_SIGNAL = {"SIGSEGV": "segfault", "SIGABRT": "abort", "SIGBUS": "bus error"}


class Diagnosis(NamedTuple):
    """What one failure is, whatever the known issues say."""

    name: str
    kind: str
    frames: tuple[str, ...] = ()  # Tell apart causes of one name.
    advice: str = ""  # Only a built-in cause has any.
    line: str = ""  # The line that decided.
    position: int | None = None  # Of that line, in `evidence.readable`.


def diagnose(evidence: Evidence) -> Diagnosis:
    log = evidence.readable
    hit = _signature(evidence, log)
    return _built_in(hit, evidence, log) if hit else _fingerprinted(evidence, log)


def _signature(evidence: Evidence, log: str) -> Hit | None:
    """The failure's signature. What the supervisor saw outweighs a harmless message in the output."""
    hit, attempt = signatures.find(log), evidence.attempt
    if evidence.failure.outcome == "timeout" and not (hit and hit.signature.kind in _EXPLAINS_A_HANG):
        return Hit(signatures.named("timeout"), 0)
    if (
        evidence.failure.outcome == attempt.outcome
        and attempt.signal in _BY_SIGNAL
        and (hit is None or hit.signature.weak or hit.signature.kind == "timeout")
    ):
        return Hit(signatures.named(_BY_SIGNAL[attempt.signal]), 0)
    return hit


def _built_in(hit: Hit, evidence: Evidence, log: str) -> Diagnosis:
    signature, line = hit.signature, fingerprint.line_at(log, hit.position)
    name = _kind_and_place(signature, line, evidence.test.id, log)
    return Diagnosis(
        one_line(name, _NAME_LIMIT), signature.kind, advice=signature.advice, line=line, position=hit.position
    )


def _kind_and_place(signature: Signature, line: str, test_id: str, log: str) -> str:
    if signature.apart == "size":
        place = compared_at(log) or what_was_tested(log, test_id)
        return f"{fingerprint.size_of_error(log) or signature.name} in {place}"
    if signature.apart == "frame":
        name = "hang" if signature.name == "timeout" else signature.name
        if frames := top_frames(log, test_id):
            return f"{name} in {frames[0]}"
        if has_stack(log):  # The test itself called into native code.
            return f"{name} in {what_was_tested(log, test_id)}"
    if signature.apart == "line":
        _, stamped, message = line.partition("] ")  # glog's date, process and place.
        return f"{signature.name}: {normalise(message if stamped and line[1:5].isdigit() else line)}"
    return signature.name


def _fingerprinted(evidence: Evidence, log: str) -> Diagnosis:
    failure, signal, test_id = evidence.failure, evidence.attempt.signal, evidence.test.id
    position = fingerprint.failure_position(log, failure.message)
    line = fingerprint.line_at(log, position)
    if failure.outcome == "crashed" and failure.message:  # Its last output is rarely about its death.
        line, position = failure.message, 0
    message = normalise(line.replace(test_id, "TEST") if len(test_id) > 8 else line)
    if failure.outcome == "crashed" and (signal or not message):
        message = f"killed by {signal}" if signal else "crashed without a message"
    name = one_line(message or f"{failure.outcome} without a message", _NAME_LIMIT)
    return Diagnosis(name, "other", top_frames(log, test_id), line=line, position=position)


def key_of(failures: Sequence[Evidence], diagnoses: Iterable[Diagnosis] | None = None) -> str:
    """The key of all of a test's failures. Give their `diagnoses` if they are at hand.

    Each distinct failure has a hash, so that order and retries do not count, and mending one adds none.
    """
    places: defaultdict[object, set[str | None]] = defaultdict(set)
    parts: set[object] = set()
    for evidence, found in zip(failures, diagnoses or map(diagnose, failures), strict=True):
        places[_identity(evidence, found)].add(compared_at(evidence.readable))
        inner = map("".join, _INNER_FAILURE.findall(f"\n{evidence.readable}"))
        parts.update(without_addresses(name) for name in inner if not evidence.test.id.endswith(name))
    parts.update((identity, nth) for identity, lines in places.items() for nth in range(len(lines)))
    hashes = sorted(map(_hash, parts))
    return KEY_JOINT.join(hashes) if len(hashes) <= _MOST_PARTS else _hash(hashes)


def _hash(part: object) -> str:
    return hashlib.sha256(ascii(part).encode()).hexdigest()[:10]


def _identity(evidence: Evidence, found: Diagnosis) -> tuple[object, ...]:
    failure, own = evidence.failure, own_text(evidence.readable)
    words = [found.kind, found.name, *found.frames]
    if failure.outcome in ("failed", "error"):  # A death may come long after its reason, at any place.
        subtest = _SUBTEST.search(own)
        words += [fingerprint.exception_in(own), without_addresses(subtest[0]) if subtest else ""]
        words += [*top_frames(evidence.readable, evidence.test.id), *_statement(own)]
    codes = sorted(set(_CODE.findall(f"{found.line}\n{failure.message[:300]}")))
    return failure.outcome, *codes, *(_LINE_NUMBER.sub(r"\1", word) for word in words)


def _statement(log: str) -> list[str]:
    """The test's failing statement without its numbers, and how many of that shape stand before it."""
    if assertion := first_assertion(log):
        # Its log quotes no source above it, so only an expression's own numbers tell it from the next.
        return [line if is_source else normalise(line) for line, is_source in assertion.statement]
    definition = _TEST_DEFINITION.search(log)
    start = log.rfind("\n", 0, definition.start()) + 1 if definition else 0
    if not (found := _STATEMENT.search(log, start)):
        return []
    shape = normalise(found[1])
    above = log[start : found.start()].split("\n") if definition else []
    return [shape, str([*map(normalise, above)].count(shape))]
