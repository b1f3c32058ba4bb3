"""Finds the cause of one red test: a known issue, else a built-in cause, else its fingerprint."""

from collections.abc import Sequence
from typing import NamedTuple

from rocm_ci.signatures import matcher
from rocm_ci.signatures.matcher import Hit, Signature
from rocm_ci.text import one_line
from rocm_ci.triage import fingerprint, places
from rocm_ci.triage.cause_keys import Diagnosed, cause_key
from rocm_ci.triage.evidence import Evidence
from rocm_ci.triage.frames import compared_at, has_stack, top_frames
from rocm_ci.triage.known_issues import Rule, Rulebook

_NOT_RUN_ADVICE = "The run never reached these tests, or cut them off. `rocm-ci rerun` runs what is left."
_UNNAMED_ADVICE = "This stands for tests that did not run. A rule tolerates it only if `test` names it."
_NAME_LIMIT = 120
_EXPLAINS_A_HANG = ("gpu-hang", "gpu-memory-fault", "collective", "sanitizer")
_BY_SIGNAL = {"SIGSEGV": "segfault", "SIGABRT": "abort", "SIGBUS": "bus error"}


class Diagnosis(NamedTuple):
    name: str
    kind: str
    frames: tuple[str, ...] = ()  # Tell apart causes of one name.
    advice: str = ""
    known: bool = False  # A rule gave the name.
    issue: str | None = None
    tolerated: bool = False
    line: str = ""  # The line that decided.
    position: int | None = None  # Of that line, in `evidence.readable`.
    fault: int = 0  # Which of the test's faults this is about.
    waived: bool = False  # Rules ask to tolerate them all.
    rules: tuple[str, ...] = ()  # The names of all that fit one of them.
    key: str | None = None  # Of all its faults, whatever the rules say.


def diagnose(faults: Sequence[Evidence], rulebook: Rulebook) -> Diagnosis:
    """Judges each of a test's faults by itself. The first that is not tolerated gives the cause."""
    if faults[0].test.outcome == "not-run":  # No rule may tolerate what never ran.
        return Diagnosis("not run", "other", advice=_NOT_RUN_ADVICE)
    matches = [rulebook.first_match(evidence) for evidence in faults]
    number = next((number for number, (_, tolerated) in enumerate(matches) if not tolerated), 0)
    rule, tolerated = matches[number]
    hits, unruled = zip(*map(_without_rules, faults), strict=True)
    found: Diagnosis = _known(rule, hits[number], tolerated) if rule else unruled[number]
    asked = [rule for rule, _ in matches if rule and rule.action == "tolerate"]
    rules = tuple(rule.name for rule, _ in matches if rule)
    return found._replace(
        fault=number, waived=len(asked) == len(faults), rules=rules, key=_key(faults, unruled)
    )


def key_of(faults: Sequence[Evidence]) -> str:
    """The key alone, for a test that needs no cause."""
    return _key(faults, [_without_rules(evidence)[1] for evidence in faults])


def _without_rules(evidence: Evidence) -> tuple[Hit | None, Diagnosis]:
    log = evidence.readable
    hit = _signature(evidence, log)
    return hit, _built_in(hit, evidence, log) if hit else _fingerprinted(evidence, log)


def _key(faults: Sequence[Evidence], diagnoses: Sequence[Diagnosis]) -> str:
    return cause_key(
        Diagnosed(evidence, (found.kind, found.name, *found.frames), found.line)
        for evidence, found in zip(faults, diagnoses, strict=True)
    )


def _signature(evidence: Evidence, log: str) -> Hit | None:
    """The failure's signature. What the supervisor saw outweighs a harmless message in the output."""
    hit, attempt = matcher.find(log), evidence.attempt
    if evidence.fault.outcome == "timeout" and not (hit and hit.signature.kind in _EXPLAINS_A_HANG):
        return Hit(matcher.named("timeout"), 0)
    if (
        evidence.fault.outcome == attempt.outcome
        and attempt.signal in _BY_SIGNAL
        and (hit is None or hit.signature.weak or hit.signature.kind == "timeout")
    ):
        return Hit(matcher.named(_BY_SIGNAL[attempt.signal]), 0)
    return hit


def _known(rule: Rule, hit: Hit | None, tolerated: bool) -> Diagnosis:
    return Diagnosis(
        rule.name,
        hit.signature.kind if hit else "other",
        known=True,
        issue=rule.issue,
        advice=_UNNAMED_ADVICE if rule.action == "tolerate" and not tolerated else "",
        tolerated=tolerated,
        position=hit.position if hit else None,
    )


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
    fault, signal, test_id = evidence.fault, evidence.attempt.signal, evidence.test.id
    position = fingerprint.failure_position(log, fault.message)
    line = fingerprint.line_at(log, position)
    if fault.outcome == "crashed" and fault.message:  # Its last output is rarely about its death.
        line, position = fault.message, 0
    message = fingerprint.normalise(line.replace(test_id, "TEST") if len(test_id) > 8 else line)
    if fault.outcome == "crashed" and (signal or not message):
        message = f"killed by {signal}" if signal else "crashed without a message"
    name = one_line(message or f"{fault.outcome} without a message", _NAME_LIMIT)
    return Diagnosis(name, "other", top_frames(log, test_id), line=line, position=position)
