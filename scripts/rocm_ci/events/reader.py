"""Reads all the events of a log, with each grammar in turn."""

from collections.abc import Sequence
from itertools import pairwise

from rocm_ci import signatures
from rocm_ci.events import assertions, lines, native, tracebacks
from rocm_ci.events.event import Event, Frame, Log, Weight
from rocm_ci.events.kernels import LAST_LAUNCHED
from rocm_ci.events.masks import without_prefixes
from rocm_ci.journal.records import Raised
from rocm_ci.signatures import Signature

# Those that span lines or quote source come first, since a line belongs to the first that takes it.
_GRAMMARS = (
    tracebacks.PYTEST,
    tracebacks.PYTHON,
    assertions.CATCH2,
    assertions.GOOGLETEST,
    native.SANITIZER,
    native.TERMINATE,
    lines.SUMMARY,
    native.SIGNAL,
    tracebacks.BARE,
    native.DIAGNOSTIC,
    native.FAILED_CHECK,
    lines.COMPLAINT,
)


def read_events(log: Log, known: Sequence[Event] = ()) -> list[Event]:
    """The events in the order in which they happened: a test's output came before its own failure."""
    events = list(known)
    for line in log.lines_with((LAST_LAUNCHED, "kernel name: ")):  # A kernel may be called `report_error`.
        log.taken[line] |= log[line].lstrip().startswith((LAST_LAUNCHED, "Kernel Name: "))
    for grammar in _GRAMMARS:
        if grammar is assertions.CATCH2:
            log.forget_taken()  # Tracebacks are most of most logs.
        for line in log.lines_with(grammar.words):
            if not log.taken[line] and (event := grammar.read(log, line)):
                event.line = min(event.line, len(log.lines) - 1)  # The log may end within an event.
                events.append(event)
                log.taken[event.line] |= grammar is not lines.SUMMARY
    events.sort(key=lambda event: event.line)
    events += _runtime_messages(log, events)
    for event in events:
        event.captured = event.line >= log.own_lines
    _find_wrappers(events := sorted(events, key=lambda event: (not event.captured, event.line)))
    return events


def read_raised(raised: Sequence[Raised]) -> list[Event]:
    """The events of exceptions that came as data, innermost first. They have no line in any log."""
    events: list[Event] = []
    for one in raised:
        log = Log(without_prefixes(f"{one.kind}: {one.message}"))
        frames = list(map(Frame._make, one.frames))
        event = tracebacks.exception(0, one.kind, log.text[len(one.kind) + 2 :], frames, one.statement)
        event.chained, event.count = bool(events), max(event.count, one.items)
        log.take(0, event.last_line if tracebacks.is_explanation(event) else 0)
        found = (
            read_events(log, [event])
            if one.message.count("\n")
            else [event, *_runtime_messages(log, [event])]
        )
        events += found
    for event in events:
        event.line, event.captured = -1, False
    return events


def _runtime_messages(log: Log, events: Sequence[Event]) -> list[Event]:
    """Gives the GPU runtime's messages to the events that quote them. Each of the others is an event."""
    by_line = {line: one for one in events for line in range(one.line, max(one.last_line, one.line) + 1)}
    found: list[Event] = []
    heard: set[int] = set()
    for signature, position in signatures.find_all(log.text):
        line = log.line_of(position)
        event = by_line.get(line)
        if event is None:
            found.append(event := Event(line, log[line].strip()))
            by_line[line] = event
        elif id(event) in heard or (event.kind == "sanitizer" or event.message.startswith("Death test")):
            continue
        heard.add(id(event))
        event.signature, event.weight, event.logged = signature, Weight.FAILURE, False
        event.words, event.sizes = signature.name, {}  # Its addresses, agents and reasons vary.
    return found


def _find_wrappers(events: Sequence[Event]) -> None:
    """An event whose message holds another failure wraps that one."""
    for event, following in pairwise(events):
        holds_it = event.line < following.line <= event.last_line and following.weight >= Weight.ENDING
        if holds_it and not event.signature:
            event.weight = min(event.weight, Weight.WRAPPER)


def signature_of(text: str) -> Signature | None:
    """What the supervisor acts on: of the known kinds of failure in a log, the gravest."""
    events = read_events(Log(without_prefixes(text)))
    known = (one.signature for one in events if one.signature and not (one.signature.weak and one.captured))
    return min(known, key=lambda signature: signature.rank, default=None)
