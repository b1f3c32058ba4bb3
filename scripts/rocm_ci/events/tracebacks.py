"""Reads Python's exceptions: from the data that a framework hands over, and from tracebacks in any style."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from rocm_ci.events.event import Event, Frame, Grammar, Log, Weight
from rocm_ci.events.masks import masked
from rocm_ci.events.messages import classified
from rocm_ci.events.numbers import is_numerical

_DETAIL_LINES = 40
_TYPE = r"(?:[A-Za-z_][\w<>]*\.)*[A-Za-z_]\w*"
_RAISED = re.compile(rf"({_TYPE})(?:: ?(.*)|$)")
_BARE = re.compile(
    r"(?:^|(?<=[\s'\"(]))((?:[a-z_]\w*\.)*(?:[A-Z]\w*(?:Error|Exception|Expired)|Exception))(?:: (.*)|:?$)"
)
_FILE = re.compile(r'File "([^"]*)", (?:line \d+(?:, in (\S+))?|\.\.\.)')
_DUMPED = re.compile(r'  File ".*", line \d+ in ')
_PYTEST_PLACE = re.compile(r"(\S+):\d+:(?: in (\S+)| [\w.]*|)$")
_PYTEST_PART = re.compile(r"\s|>|$|_ _|\S+:\d+:|[\w*]+ += ")
_DEFINITION = re.compile(r">? +(?:async )?def (\w+)\(")
_CHAIN = ("The above exception was the direct cause", "During handling of the above exception")
_ENDS_A_MESSAGE = re.compile(rf"[-=_]{{5}}|Traceback \(most|{'|'.join(_CHAIN)}|File \"|\"\"\"$")
# They carry another exception or a stack, and are no failure of their own.
_CARRIER = re.compile(r"(?:RemoteTraceback|UnfilteredStackTrace|SimplifiedTraceback|BeforeTransformation)$")
_ENTRIES = ("<module>", "_bootstrap", "_bootstrap_inner", "_run_module_as_main", "_wrap")
_SURVIVED = re.compile(r"\bwarn|exception ignored|^W\d{4} |falling back|retrying", re.IGNORECASE)
_OPERATOR = re.compile(r" (?:[=!<>]=|[<>]|is|in|not) ")
_SYMBOL = re.compile(r" [=!<>]= | not (?:less|greater) than ")
_MORE_ITEMS = re.compile(r"Left contains (\d{1,9}) more items")
_STATUS = re.compile(r"(?:return|exit)_?code")
# What numerical libraries begin their messages with, where a person's words would say more.
_STOCK_WORDS = re.compile(
    r"(?:Arrays|Items|Scalars|Tensor-likes) are not|Not equal to|Mismatch|Max |Greatest|[+-]|(?:x and y )?"
    r"\S* ?location mismatch|comparison failed|Obtained|Expected|\w+ difference|ACTUAL|DESIRED|[xy]: |$"
)


def exception(line: int, kind: str, text: str, frames: Sequence[Frame], statement: Sequence[str]) -> Event:
    """The event of one exception. `statement` is the test's source, up to the line that failed."""
    kind = kind.rpartition(".")[2]
    first, *rest = [one.strip() for one in text.split("\n")[:_DETAIL_LINES] if one.strip()] or [""]
    asserted = "Assert" in kind or kind == "Failed"
    explained = asserted and first.startswith("assert ")  # pytest's own account, with no message.
    source = statement[-1].strip() if statement else ""
    message = first if explained else f"{kind}: {first}" if first else kind
    if source.startswith("assert") and (not first or (explained and not _OPERATOR.search(first[6:]))):
        message = source  # The values alone, as in `assert False`, say nothing.
    event = Event(line, message, frames=tuple(frames), statement=source, words=f"{kind}: {first}")
    shows_values = _OPERATOR.search(first[6:].removeprefix(" not")) if explained else _SYMBOL.search(first)
    event.compares = asserted and bool(shows_values)
    # What follows a comparison only spells its values out, and may quote any numbers.
    detail = "\n".join(rest) if asserted and (not event.compares or is_numerical(first, True)) else ""
    shape = masked(source)
    event.exact = (kind, shape, str([masked(above) for above in statement].count(shape)))
    if explained:  # Its values may quote any words, and only a status wraps another failure.
        of_a_status = _STATUS.search("\n".join([source, *rest[:1]]))
        event.message = f"exit status {first[7:]}" if of_a_status else re.sub(r"(['\"]).*?\1", "''", first)
        classified(event, detail, asserted=True)
        event.message = message
    else:
        classified(event, detail, asserted)
    if event.kind == "numerical":
        event.message = event.message if first else " ".join([event.message, *rest[:1]])
        event.note = next((one for one in [first, *rest[:1]] if not _STOCK_WORDS.match(one)), "")
        event.words = kind if explained else event.words
        failed = Counter(masked(one) for one in rest if "fail" in one.lower())
        event.count = max([event.count, *failed.values()])
    elif event.compares and (more := _MORE_ITEMS.search(text)):  # pytest shortens a long list.
        event.count = max(event.count, int(more[1]))
    elif not (explained or event.compares or _FILE.search(text)):  # A stack within has events of its own.
        event.further = tuple(takewhile(lambda one: not one.startswith("assert "), rest))
    event.last_line = line + text.count("\n")
    if _CARRIER.search(kind):
        event.weight = Weight.EXIT
    return event


def is_explanation(event: Event) -> bool:
    """Whether the further lines of its message only show its values, and hold no event of their own."""
    return event.kind == "numerical" or (event.message.startswith("assert") and event.weight > Weight.WRAPPER)


def _of_text(log: Log, line: int, text: str, frames: Sequence[Frame], statement: Sequence[str]) -> Event:
    raised = _RAISED.match(text.partition("\n")[0])
    kind, said = (raised[1], text[len(raised[1]) + 1 :]) if raised else ("AssertionError", text)
    event = exception(line, kind, said, frames, statement)
    log.take(line, event.last_line if is_explanation(event) else line)
    return event


def _follows_another(log: Log, first: int) -> bool:
    return any(sentence in log[first - back] for back in (0, 1, 2) for sentence in _CHAIN)


def _pytest_style(log: Log, line: int) -> Event | None:
    """A block of lines that begin with `E`, below the source that pytest quotes."""
    block = log.until(line, lambda text: not (text == "E" or text.startswith("E ")), len(log.lines))
    if not block:
        return None
    indent = len(block[0]) - len(block[0][1:].lstrip())
    block = log.lines[line : line + len(block)] = [
        text[min(indent, 1 + _indent(text[1:])) :] for text in block
    ]
    first = line
    while first and not log.taken[first - 1] and _PYTEST_PART.match(log[first - 1]):
        first -= 1
    frames, statement = _pytest_frames([*log.lines[first:line], log[line + len(block) + 1]])
    log.take(first, line - 1)
    raised = next((number for number, text in enumerate(block[:8]) if _RAISED.match(text)), 0)
    raised *= block[0].startswith("File ")  # A SyntaxError quotes its line first.
    event = _of_text(log, line + raised, "\n".join(block[raised:]), frames, statement)
    event.chained = _follows_another(log, first)
    return event


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _pytest_frames(lines: Sequence[str]) -> tuple[list[Frame], list[str]]:
    """The frames, innermost first, and the source of the outermost up to its failing line."""
    frames: list[Frame] = []
    function, start, statement = "", 0, list[str]()
    for number, text in enumerate(lines):
        if place := _PYTEST_PLACE.match(text):
            frames.append(Frame(place[2] or function, place[1]))
            statement = statement or (list(lines[number + 1 : number + 2]) if place[2] else [])
            function = ""
        elif not function and (definition := _DEFINITION.match(text)):
            function, start = definition[1], number
        if text.startswith(">") and not statement:
            statement = [*lines[start:number], text[1:]]
    return frames[::-1], statement


def _python_style(log: Log, line: int) -> Event | None:
    """Python's own traceback. A logger or a launcher may have put a prefix before each line."""
    if _DUMPED.match(log[line]):  # faulthandler's stack has no exception.
        log.take(line, line + len(log.until(line + 1, lambda text: text[:7] != "  File ", len(log.lines))))
        return None
    if not _FILE.search(log[line]) or log[line].rstrip().endswith(","):
        return None
    frames: list[Frame] = []
    statement, width, at = "", 0, line
    while at < len(log.lines) and not log.taken[at]:
        if file := _FILE.search(log[at]):
            frames.append(Frame(file[2] or "", file[1]))
            width = max(file.start() - 2, 0)
            if not statement or frames[-1].function.startswith("test"):
                statement = "" if _FILE.search(log[at + 1]) else log[at + 1][width:]
        elif not log[at][width:].startswith("  "):
            break
        at += 1
    log.take(line, at - 1)
    head = (log[at][width:] if log[at - 1][:width].strip() else log[at]).strip()
    if not _RAISED.match(head) or (at < len(log.lines) and log.taken[at]):
        return None
    further = log.until(at + 1, _ENDS_A_MESSAGE.search, _DETAIL_LINES) if "Assert" in head[:60] else []
    further = further or log.until(at + 1, _ENDS_A_MESSAGE.search, 3 * head.endswith(":"))
    text = "\n".join([head, *(one[width:] for one in further)])
    event = _of_text(log, at, text, frames[::-1], [statement] * statement.startswith("  "))
    event.further = event.further[: head.endswith(":")]  # Any other line may be the program's next.
    event.last_line = event.last_line if event.kind == "numerical" or head.endswith(":") else at
    log.taken[at + 1 : at + 1 + len(further)] = bytes([event.kind == "numerical"]) * len(further)
    event.uncaught, event.chained = frames[0].function in _ENTRIES, _follows_another(log, line - 1)
    if _SURVIVED.search(f"{log[line - 2]}\n{log[line - 1]}") and not event.uncaught:
        event.weight, event.logged = min(event.weight, Weight.COMPLAINT), True
    return event


def _bare(log: Log, line: int) -> Event | None:
    """An exception without its traceback, as in a summary or a log's line."""
    found = _BARE.search(log[line])
    before = log[line][: found.start()] if found else ""
    if not found or _SURVIVED.search(before) or (before.strip() and not found[2]):
        return None
    further = log.until(line + 1, _ENDS_A_MESSAGE.search, 8) if "Assert" in found[1] else []
    event = _of_text(log, line, "\n".join([log[line][found.start() :], *further]), (), ())
    event.last_line, event.further = event.last_line if event.kind == "numerical" else line, ()
    return event


PYTEST = Grammar(("\ne ",), _pytest_style)
PYTHON = Grammar(('file "',), _python_style)
BARE = Grammar(("error", "exception", "expired"), _bare)
