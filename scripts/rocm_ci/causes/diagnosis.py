"""Names one failure: after a built-in cause, or else after its fingerprint."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rocm_ci import signatures
from rocm_ci.causes import fingerprint, places
from rocm_ci.causes.evidence import Evidence
from rocm_ci.causes.keys import Diagnosed, cause_key
from rocm_ci.causes.places import compared_at, has_stack, top_frames
from rocm_ci.signatures import Hit, Signature
from rocm_ci.text import one_line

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


def key_of(failures: Sequence[Evidence], diagnoses: Iterable[Diagnosis] | None = None) -> str:
    """The key of all of a test's failures. Give their `diagnoses` if they are at hand."""
    return cause_key(
        Diagnosed(evidence, (found.kind, found.name, *found.frames), found.line)
        for evidence, found in zip(failures, diagnoses or map(diagnose, failures), strict=True)
    )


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
        place = compared_at(log) or places.what_was_tested(log, test_id)
        return f"{places.size_of_error(log) or signature.name} in {place}"
    if signature.apart == "frame":
        name = "hang" if signature.name == "timeout" else signature.name
        if frames := top_frames(log, test_id):
            return f"{name} in {frames[0]}"
        if has_stack(log):  # The test itself called into native code.
            return f"{name} in {places.what_was_tested(log, test_id)}"
    if signature.apart == "line":
        _, stamped, message = line.partition("] ")  # glog's date, process and place.
        return (
            f"{signature.name}: {fingerprint.normalise(message if stamped and line[1:5].isdigit() else line)}"
        )
    return signature.name


def _fingerprinted(evidence: Evidence, log: str) -> Diagnosis:
    failure, signal, test_id = evidence.failure, evidence.attempt.signal, evidence.test.id
    position = fingerprint.failure_position(log, failure.message)
    line = fingerprint.line_at(log, position)
    if failure.outcome == "crashed" and failure.message:  # Its last output is rarely about its death.
        line, position = failure.message, 0
    message = fingerprint.normalise(line.replace(test_id, "TEST") if len(test_id) > 8 else line)
    if failure.outcome == "crashed" and (signal or not message):
        message = f"killed by {signal}" if signal else "crashed without a message"
    name = one_line(message or f"{failure.outcome} without a message", _NAME_LIMIT)
    return Diagnosis(name, "other", top_frames(log, test_id), line=line, position=position)
