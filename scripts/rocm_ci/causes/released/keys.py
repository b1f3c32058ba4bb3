"""Makes a failure's key as releases up to a7eebeb did. It is frozen: a change makes old failures look new."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rocm_ci import signatures
from rocm_ci.causes.evidence import Evidence
from rocm_ci.causes.released import reading
from rocm_ci.causes.released.reading import compared_at, normalise, top_frames, what_was_tested
from rocm_ci.signatures import Signature, own_text
from rocm_ci.terms import without_addresses
from rocm_ci.text import one_line

_PHRASES = Path(__file__).with_name("phrases.ini")
_LINE_NUMBER = re.compile(r"(?<=\w)(\.[a-z]{1,3}):\d+")
_CODE = re.compile(r"\b(?:status|code|errno)\W{1,3}(\d{1,4})\b(?!\.\d)", re.IGNORECASE)
_SUBTEST = re.compile(r"--- .* \((?:setup|call|teardown)\) ---$", re.MULTILINE)
_TEST_DEFINITION = re.compile(r"  (?:async )?def test")
_STATEMENT = re.compile(
    r'^(?:>   |\S+:\d+: in \S+\n    | *File ".*", line \d+, in (?:test\w*|<module>)\n +)(.*)', re.MULTILINE
)
_INNER_FAILURE = re.compile(
    r"\n(?:(?:FAIL|ERROR): (\w+ \([\w.]+\).*)|(?:FAILED|ERROR) (\S+\.py::\S+)"
    r"|\[  FAILED  \] ([\w/]+\.[\w/]+)|\t +\d+ - (.+ \(\w[\w ]*\))$)",
    re.MULTILINE,
)
_EXPLAINS_A_HANG = ("gpu-hang", "gpu-memory-fault", "collective", "sanitizer")
_BY_SIGNAL = {"SIGSEGV": "segfault", "SIGABRT": "abort", "SIGBUS": "bus error"}


def released_key(failures: Sequence[Evidence]) -> str:
    places: defaultdict[object, set[str | None]] = defaultdict(set)
    parts: set[object] = set()
    for evidence in failures:
        log = reading.without_prefixes(evidence.log)
        places[_identity(evidence, log)].add(compared_at(log))
        inner = map("".join, _INNER_FAILURE.findall(f"\n{log}"))
        parts.update(without_addresses(name) for name in inner if not evidence.test.id.endswith(name))
    parts.update((identity, nth) for identity, lines in places.items() for nth in range(len(lines)))
    hashes = sorted(map(_hash, parts))
    return "+".join(hashes) if len(hashes) <= 32 else _hash(hashes)


def _hash(part: object) -> str:
    return hashlib.sha256(ascii(part).encode()).hexdigest()[:10]


def _identity(evidence: Evidence, log: str) -> tuple[object, ...]:
    failure, own, (words, line) = evidence.failure, own_text(log), _cause(evidence, log)
    if failure.outcome in ("failed", "error"):
        subtest = _SUBTEST.search(own)
        words += [reading.exception_in(own), without_addresses(subtest[0]) if subtest else ""]
        words += [*top_frames(log, evidence.test.id), *_statement(own)]
    codes = sorted(set(_CODE.findall(f"{line}\n{failure.message[:300]}")))
    return failure.outcome, *codes, *(_LINE_NUMBER.sub(r"\1", word) for word in words)


def _cause(evidence: Evidence, log: str) -> tuple[list[str], str]:
    """Its kind, name and frames, and the line that decided."""
    failure, attempt, test_id = evidence.failure, evidence.attempt, evidence.test.id
    signature, position = next(signatures.find_all(log, _PHRASES), (None, 0))
    says_little = signature is None or signature.weak or signature.kind == "timeout"
    if failure.outcome == "timeout" and not (signature and signature.kind in _EXPLAINS_A_HANG):
        signature, position = signatures.named("timeout"), 0
    elif failure.outcome == attempt.outcome and attempt.signal in _BY_SIGNAL and says_little:
        signature, position = signatures.named(_BY_SIGNAL[attempt.signal]), 0
    if signature:
        line = reading.line_at(log, position)
        return [signature.kind, one_line(_name(signature, line, test_id, log), 120)], line
    line = reading.line_at(log, reading.failure_position(log, failure.message))
    if failure.outcome == "crashed" and failure.message:
        line = failure.message
    message = normalise(line.replace(test_id, "TEST") if len(test_id) > 8 else line)
    if failure.outcome == "crashed" and (attempt.signal or not message):
        message = f"killed by {attempt.signal}" if attempt.signal else "crashed without a message"
    name = one_line(message or f"{failure.outcome} without a message", 120)
    return ["other", name, *top_frames(log, test_id)], line


def _name(signature: Signature, line: str, test_id: str, log: str) -> str:
    if signature.apart == "size":
        place = compared_at(log) or what_was_tested(log, test_id)
        return f"{reading.size_of_error(log) or signature.name} in {place}"
    if signature.apart == "frame":
        name = "hang" if signature.name == "timeout" else signature.name
        if frames := top_frames(log, test_id):
            return f"{name} in {frames[0]}"
        if reading.has_stack(log):
            return f"{name} in {what_was_tested(log, test_id)}"
    if signature.apart == "line":
        _, stamped, message = line.partition("] ")
        return f"{signature.name}: {normalise(message if stamped and line[1:5].isdigit() else line)}"
    return signature.name


def _statement(log: str) -> list[str]:
    if assertion := reading.first_assertion(log):
        return assertion.statement
    definition = _TEST_DEFINITION.search(log)
    start = log.rfind("\n", 0, definition.start()) + 1 if definition else 0
    if not (found := _STATEMENT.search(log, start)):
        return []
    shape = normalise(found[1])
    above = log[start : found.start()].split("\n") if definition else []
    return [shape, str([*map(normalise, above)].count(shape))]
