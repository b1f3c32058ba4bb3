"""Names a failure after its first and innermost event.

A name joins what is alike, and so leaves much out. `sameness` decides whether two failures are the same.
"""

import re
import shlex
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from rocm_ci.causes.evidence import Evidence
from rocm_ci.causes.excerpts import line_at
from rocm_ci.events.event import Event, Frame, Log, Weight
from rocm_ci.events.kernels import comparable
from rocm_ci.events.masks import masked
from rocm_ci.events.messages import signature_of_signal
from rocm_ci.events.numbers import size_in_words
from rocm_ci.events.stacks import (
    below_the_test,
    called_by_project,
    described,
    dumped_stack,
    native_place,
    native_stack,
)
from rocm_ci.journal.logs import CORES_BUDGET
from rocm_ci.signatures import named, own_text
from rocm_ci.text import one_line

_NAME_LIMIT = 160
_EXPLAINS_A_HANG = ("gpu-hang", "gpu-memory-fault", "collective", "sanitizer")
_FOLLOWS_FROM_A_PEER = ("other", "timeout", "collective")
_JUST_BEFORE = 6  # Lines, between a complaint and the abort that it explains.
_LONG_PATH = re.compile(r"(?<![\w.:/])/(?:[\w.+@=-]+/){3,}")
_CALL = re.compile(r"(?<!def )\b([A-Za-z_]\w*)\(")
_COMPARED = re.compile(r"(?:\bassert |\w\()\s*([A-Za-z_]\w*)\s*(?:[,\[]|==|\.\w+\s*,)")
_NO_OPERATION = re.compile(
    r"_*(?:assert|check|compare|verify|expect)\w*|\w*(?:close|equal)|approx|raises|(?:as)?array|(?:as_)?tensor"
    r"|(?:full|ones|zeros|empty)(?:_like)?|a?range|linspace|astype|to|cpu|cuda|numpy|item|tolist|list|tuple"
    r"|len|all|any|abs|max|(?:b?float|u?int|complex)\d*|jit|partial|block_until_ready|op|f|fn|func?|rng",
    re.IGNORECASE,
)
_ECC_RESET = re.compile(r"by GPU node-(\d+)\b(?!.*DRAM ECC)")  # Poisoned DRAM ends only its reader.
_ECC_RESET_ADVICE = (
    "The GPU at node {node} was reset after a memory error, which ends the processes on other cards too. It "
    "need not be this test's card. Find node {node} in `rocminfo`, and check that card's RAS counters."
)
_ENDLESS_ADVICE = (
    "The test exceeded its time limit, and this kernel was the last that it launched. Look for an "
    "endless loop in it. If the test is only slow, raise `timeout`."
)
_NAMING_ADVICE = (
    "To find the kernel, set AMD_SERIALIZE_KERNEL=3 AMD_LOG_LEVEL=3 AMD_LOG_MASK=2097280, and read the last "
    "`ShaderName` line."
)
_NO_CORE_ADVICE = (
    f"The GPU's core file was not kept: it held a secret, or passed the job's {CORES_BUDGET >> 20} MiB "
    "for cores."
)


class Diagnosis(NamedTuple):
    """What one failure is, whatever the known issues say."""

    name: str  # With this failure's own values.
    kind: str
    group: tuple[str, ...] = ()  # The same for all failures of one cause.
    places: tuple[str, ...] = ()  # To tell apart causes of one name.
    plain_name: str = ""  # For a cause whose failures reached its place in different ways.
    advice: str = ""  # Only a known kind of failure has any.
    line: str = ""  # The line that decided.
    position: int | None = None  # Of that line, in `evidence.readable`.
    kernel: str = ""  # The GPU kernel that faulted or hung, if it is known.
    site: tuple[str, ...] = ()  # The group that it has where no kernel is known.


@lru_cache(maxsize=2)  # A failure's cause asks, and then its key.
def diagnose(evidence: Evidence) -> Diagnosis:
    event = decisive_event(evidence)
    position = evidence.position_of(event)
    found, line = _named(event, evidence), line_at(evidence.readable, position)
    found = _after_its_kernel(found._replace(site=found.group), event, evidence)
    return found._replace(
        name=_tidy(found.name),
        plain_name=_tidy(found.plain_name or found.name),
        advice=_advice(event, evidence, line, found.kernel),
        line=line,
        position=position,
    )


def kernel_of(evidence: Evidence) -> str:
    """The kernel behind a GPU fault or a hang, if it is known. No other failure has one."""
    signature = decisive_event(evidence).signature
    return (
        evidence.kernel if signature and (signature.late or signature.name in ("GPU hang", "timeout")) else ""
    )


def _after_its_kernel(found: Diagnosis, event: Event, evidence: Evidence) -> Diagnosis:
    """Names a GPU fault or a hang after its kernel, wherever the host noticed it."""
    if not (event.signature and (kernel := kernel_of(evidence))):
        return found
    what = "hang" if event.signature.name == "timeout" else event.signature.name
    group = (what, "kernel", comparable(kernel))
    return Diagnosis(f"{what} in kernel {kernel}", found.kind, group, kernel=kernel, site=found.site)


def _advice(event: Event, evidence: Evidence, line: str, kernel: str) -> str:
    if not (signature := event.signature):
        return ""
    advice = signature.advice
    if signature.hardware and (reset := _ECC_RESET.search(line)):
        advice = _ECC_RESET_ADVICE.format(node=reset[1])
    elif signature.name == "timeout" and kernel:
        advice = _ENDLESS_ADVICE
    elif (signature.late or signature.kind == "gpu-hang") and not kernel:
        advice += f" {_NAMING_ADVICE}"
    if signature.effect != "ok" and (core := evidence.gpu_core()) is not None:
        command = f"To see the GPU's waves, run `rocgdb --core={shlex.quote(core)}` in the result folder."
        advice += f" {command if core else _NO_CORE_ADVICE}"
    return advice


def _tidy(name: str) -> str:
    return one_line(_LONG_PATH.sub("…/", name), _NAME_LIMIT)


@lru_cache(maxsize=2)
def decisive_event(evidence: Evidence) -> Event:
    """The event that names a failure. What the supervisor saw outweighs a harmless message in the output."""
    failure, events = evidence.failure, evidence.events
    signal = evidence.attempt.signal if failure.outcome == evidence.attempt.outcome else None
    # The supervisor tells these itself, above whatever the test printed.
    for one in events:
        if not one.captured and one.signature and (one.kind == "output" or one.signature.hardware):
            return one
    if failure.outcome == "timeout":
        reasons = [event for event in events if event.kind in _EXPLAINS_A_HANG]
        return first_and_innermost(reasons) or Event(0, failure.message, signature=named("timeout"))
    if signal:
        fatal = (one for one in events if one.uncaught or (one.signature and one.signature.effect != "ok"))
        reasons = [one for one in fatal if one.weight is Weight.FAILURE or one.kind == "sanitizer"]
        reasons += [one for one in events if signal == "SIGKILL" and one.kind == "out-of-memory"]
        if any(one.kind == "sanitizer" for one in reasons):  # It aborts the process after its report.
            reasons = [one for one in reasons if one.signature is not named("abort")]
        found = first_and_innermost(reasons) or Event(
            0, f"killed by {signal}", signature=signature_of_signal(signal)
        )
    else:
        found = first_and_innermost(events) or Event(0, "", Weight.EXIT)
    return _under_an_abort(found, evidence) if found.signature is named("abort") else found


def first_and_innermost(events: Sequence[Event]) -> Event | None:
    """Of the events that say most, the first. A test's output counts where it may explain its failure."""
    own = max((one for one in events if not one.captured), key=lambda one: one.weight, default=None)
    if own and own.weight is Weight.FAILURE:
        may_follow = own.kind in _FOLLOWS_FROM_A_PEER and not own.compares
        events = [
            one
            for one in events
            if not one.captured
            or (one.signature and not one.signature.weak and one.weight is Weight.FAILURE)
            or (one.uncaught and may_follow)
            or (one.kind == "numerical" and may_follow)
        ]
    first = max(
        events,
        key=lambda one: (one.weight, one.weight is Weight.REPORT and one.kind != "other"),
        default=None,
    )
    if first is None or first.signature:
        return first
    place = events.index(first)
    if (
        first.weight is Weight.FAILURE
        and not first.compares
        and first.message.startswith(("assert", "Assert", "expected"))
    ):
        # A check of a flag, after the lines that tell which numbers were wrong.
        first = next((one for one in events[:place] if one.kind == "numerical"), first)
    for later in events[place + 1 :]:  # An exception that tells its kind may have come of handling another.
        if not later.chained or first.signature:
            break
        first = later if later.kind not in _FOLLOWS_FROM_A_PEER else first
    return first


def _under_an_abort(abort: Event, evidence: Evidence) -> Event:
    """The complaint with which a program gave up, if it made one just before."""
    end = abort.line if abort.line else len(evidence.lines.lines)
    for event in evidence.events:
        if event.weight in (Weight.COMPLAINT, Weight.REPORT) and end - _JUST_BEFORE <= event.line < end:
            signature = event.signature or named("failed check")
            return Event(event.line, event.message, signature=signature, sizes=event.sizes, note=event.note)
    return abort


def _named(event: Event, evidence: Evidence) -> Diagnosis:
    signature, kind = event.signature, event.kind
    if signature and signature.apart == "size":
        return _numerical(event, evidence)
    if signature and signature.apart == "frame" and not (signature.weak and event.message):
        return _by_place(event, evidence)
    if signature and not signature.apart:
        return Diagnosis(signature.name, kind, (signature.name,))
    message = event.message
    if event.weight is Weight.EXIT and evidence.last_words and evidence.last_words not in message:
        message = (
            f"{message.rstrip('.')} after printing: {evidence.last_words}" if message else evidence.last_words
        )
    if len(evidence.test.id) > 8:
        message = message.replace(evidence.test.id, "the test")
    message = message or evidence.message or f"{evidence.failure.outcome} without a message"
    if signature and kind in ("abort", "compiler"):
        message = f"{'compiler error' if kind == 'compiler' else signature.name}: {message}"
    frames = [] if signature else below_the_test(event.frames, evidence.function)[:2]
    places = (*filter(None, [event.place]), *map(described, frames))
    if event.message.startswith("assert") and not places:  # The values of two assertions may look alike.
        places = tuple(filter(None, [event.statement]))
    return Diagnosis(message, kind, (masked(message), *places * (kind != "compiler")), places)


def _by_place(event: Event, evidence: Evidence) -> Diagnosis:
    """A crash, a hang or a GPU fault, whose message is the same wherever it happens."""
    assert event.signature
    is_report = event.kind == "sanitizer"
    what = event.message if is_report else "hang" if event.kind == "timeout" else event.signature.name
    raised_here = event.weight is Weight.FAILURE and not is_report
    stack = (event.frames if raised_here else ()) or dumped_stack(evidence.readable)
    python = below_the_test(stack, evidence.function)
    native = None if event.kind == "timeout" else native_place(_native_frames(event, evidence.lines))
    if native and is_report:
        python = []
    if native and native.function.endswith("TestBody"):
        native = Frame(native.function.removesuffix("_Test::TestBody"), native.path)
    inward = [*([called_by_project(python), python[0]] if python else []), *([native] if native else [])]
    if not inward:
        place = event.place or (evidence.function if stack else "")  # The test itself called native code.
        said = f": {event.message}" if event.message and event.kind in ("timeout", "collective") else ""
        return Diagnosis(f"{what} in {place}" if place else what + said, event.kind, (masked(what), place))
    called, innermost = inward[0], inward[-1]
    name = _at(what, called) + (f", inside {innermost.function}" if innermost != called else "")
    return Diagnosis(
        name, event.kind, (masked(what), *map(described, inward[1:] or inward)), (), _at(what, innermost)
    )


def _native_frames(event: Event, log: Log) -> Sequence[Frame]:
    if event.kind == "sanitizer":
        return event.frames
    if "0x" not in log.text:
        return ()
    return next(
        filter(None, (native_stack(log, line, 1) for line in log.lines_with(("#0 ", "@  ", "+0x")))), ()
    )


def _at(what: str, frame: Frame) -> str:
    is_namesake = frame.function == what and frame.path
    return f"{what} in {frame.path.rpartition('/')[2] if is_namesake else described(frame)}"


def _numerical(event: Event, evidence: Evidence) -> Diagnosis:
    size = size_in_words(dict(event.sizes))
    place = event.place or _operation(event, own_text(evidence.readable))
    said = event.message if event.place or not (place or event.frames or event.note) else event.note
    if not place and (event.frames or not said):
        place = _named_after(evidence.function)
    name = (f"{size} in {place}" if place else size) + (f": {said}" if said else "")
    return Diagnosis(name, event.kind, (size, place or masked(said)))


def _named_after(function: str) -> str:
    return re.sub(r"^test_?|/\d+", "", function, flags=re.IGNORECASE) or function


def _operation(event: Event, log: str) -> str | None:
    """The call whose result a failing line compares, as far as the source that pytest quotes tells."""
    above, marked, below = log[:20_000].partition("\n>   ")
    failing = below.partition("\nE ")[0] if marked else event.statement
    assigned: list[str] = []
    if marked and (variable := _COMPARED.search(failing)):
        assigned = re.findall(rf"(?m)^ +{variable[1]} = (.*)", above)[-1:]
    for name in _CALL.findall("\n".join([*assigned, failing])):
        # pytest prints a test's arguments, and the operation may be one of them.
        if given := re.search(rf"(?m)(?:^|, ){name} = <(?:ufunc|[\w -]*function) '?(\w+)", above):
            return given[1]
        if not _NO_OPERATION.fullmatch(name):
            return str(name)
    return None
