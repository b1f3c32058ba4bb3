"""Reads the failed assertions of GoogleTest and Catch2, which any kind of stage may run."""

import re

from rocm_ci.events.event import Event, Grammar, Log, Weight
from rocm_ci.events.messages import as_numerical, classified, death_in, how_many, topic_of
from rocm_ci.events.numbers import has_floats, is_numerical, sizes_in, sizes_of
from rocm_ci.signatures import find_all
from rocm_ci.terms import without_addresses
from rocm_ci.text import one_line

_MOST_LINES = 60
_SOURCE = r"\.(?:c|cc|cpp|cxx|cu|cuh|hip|h|hh|hpp|inc|ipp)"
# On its console, in its JUnit files, and as built by Microsoft's compiler.
_HEADING = re.compile(
    rf"(?:^|(?<=\s))(?:(\S+:\d+|unknown file): Failure|^(\S+{_SOURCE}:\d+)"
    rf"|(\S+{_SOURCE}\(\d+\)): error: (.*))$"
)
_NEXT = re.compile(r"\[[ =A-Z-]{10}\]|$|.*: (?:Failure|Skipped)$|Google Test trace:|Stack trace:")
_EQUAL = re.compile(
    r"Expected equality of these values:\n  (.*)\n(?:    Which is: (.*)\n)?  (.*)(?:\n    Which is: (.*))?"
    r"(?:\nWith diff:(?:\n[-+@ ].*)*)?"
)
_ORDERED = re.compile(r"Expected: \((.*)\) ([<>!]=?) \((.*)\), actual: (.*) vs (.*)")
_NEAR = re.compile(
    r"The difference between (.*) and (.*) is (\S+), (?:which exceeds .*, )?where"
    r"(?:\n.* evaluates to (\S+),\n.* evaluates to (\S+)[,.](?: and(?:\n.* evaluates to .*)?)?)?"
)
_TRUTH = re.compile(r"Value of: (.*)\n +Actual: (true|false)(?: \((.*)\))?\nExpected: (?:true|false)")
_MATCHER = re.compile(r"Value of: (.*)\nExpected: (.*)(?:\n.*)*?\n *Actual: (.*)(?:(?<=,)\n.*)*")
_THROWN = re.compile(r'C\+\+ exception with description "(.*?)(?:"\s[^"]*)?$', re.DOTALL)
_SUCCESS = re.compile(r"success$|^\w*_OK$|OkStatus", re.IGNORECASE)

_CATCH_HEADING = re.compile(r"(\S+:\d+|\S+\(\d+\)): FAILED:$")
_CATCH_CHECK = re.compile(r"(?:REQUIRE|CHECK)\w*\( (.*) \)$")
_WITHIN = re.compile(r"(\S+) (?:is within \S+ (?:ULPs )?of (\S+)|and (\S+) are within)")
_CATCH_RULE = "-" * 79 + "\n"
_CATCH_DOTS = "." * 79
_CATCH_REACH = 50_000  # How far a heading may lie before a failure, in characters.


def catch2_part(console: str, position: int) -> str:
    """The case and the sections that Catch2 has last named before this position."""
    if (dots := console.rfind(_CATCH_DOTS, max(position - _CATCH_REACH, 0), position)) < 0:
        return ""
    pieces = console[max(dots - 2000, 0) : dots].split(_CATCH_RULE)
    return " ".join(pieces[-2].split()) if pieces[2:] else ""


def ends_within_a_case(output: str) -> bool:
    """Whether a GoogleTest program ended before its case did, so that those after it never ran."""
    return output.rfind("[ RUN      ] ") > output.rfind("[==========] ")


def _short(place: str) -> str:
    return re.split(r"[/\\]", place)[-1].replace("(", ":").rstrip(")")


def _number(text: str | None) -> float | None:
    try:
        return float((text or "").rstrip("fF") if text not in ("inf", "-inf") else text)
    except ValueError:
        return None


def _checked(line: int, check: str, values: str, note: str) -> Event:
    """A failed check of some source text. A person's note comes first in its message."""
    told = f"expected {check}" + (f", got {one_line(values, 80)}" if values else "")
    event = Event(line, f"{note} ({told})" if note else told, words=note, exact=(check,), note=note)
    event.compares = bool(values)
    if is_numerical(f"{note}\n{values}", asserted=True) or is_numerical(re.sub(r"[\d.]", "", check)):
        return as_numerical(event, sizes_in(f"{note}\n{values}"))
    event.signature, event.count = topic_of(note), max(how_many(note), how_many(values))
    return event


def _compared(line: int, sides: tuple[str, str], operator: str, values: tuple[str, str], note: str) -> Event:
    event = _checked(line, f" {operator} ".join(sides), f" {operator} ".join(values), note)
    left, right = map(_number, values)
    if left is not None and right is not None and has_floats(" , ".join((*sides, *values))):
        return as_numerical(event, sizes_of(left, operator, right))
    if any(map(_SUCCESS.search, sides)):  # A status: the library that returned it may have said why.
        event.exact += values
        event.weight, event.compares, event.count = Weight.COMPLAINT, False, 1
        if "hipSuccess" in sides and (hit := next(find_all(f"hipError_t({max(values)})"), None)):
            event.signature, event.weight = hit.signature, Weight.FAILURE
    return event


def _googletest(log: Log, line: int) -> Event | None:
    if not (heading := _HEADING.search(log[line])) or log[line + 1].startswith("....."):  # That is Catch2's.
        return None
    first = [heading[4]] if heading[4] else []
    lines = log.until(line + 1, _NEXT.match, _MOST_LINES)
    if heading[2] and not (lines and lines[0][:1].isalpha()):
        return None
    event = _googletest_message(line + (not first), "\n".join([*first, *lines]))
    event.place, event.last_line = _short(heading[1] or heading[2] or heading[3]), line + len(lines)
    event.place = event.place.removeprefix("unknown file")
    # A death test quotes its child, and another process's output may follow a person's message.
    log.take(line, event.last_line if event.compares or "Death test" in log[line + 1] else line + 1)
    return event


def _googletest_message(line: int, text: str) -> Event:
    def note(found: re.Match[str]) -> str:
        return text[found.end() :].strip().partition("\n")[0]

    if found := _EQUAL.match(text):
        values = (found[2] or found[1], found[4] or found[3])
        return _compared(line, (found[1], found[3]), "==", values, note(found))
    if found := _ORDERED.match(text):
        return _compared(line, (found[1], found[3]), found[2], (found[4], found[5]), note(found))
    if found := _NEAR.search(text):
        event = _checked(line, f"{found[1]} near {found[2]}", f"a difference of {found[3]}", note(found))
        left, right = _number(found[4]), _number(found[5])
        known = left is not None and right is not None
        return as_numerical(
            event, sizes_of(left or 0, "==", right or 0) if known else sizes_in(event.message)
        )
    if found := _TRUTH.match(text):
        check = found[1] if found[2] == "false" else f"not {found[1]}"
        return _checked(line, check, "", note(found) or found[3] or "")
    if found := _MATCHER.match(text):
        event = _checked(line, f"{found[1]} {found[2]}", found[3], note(found))
        event.exact, event.words = (found[1],), f"{found[2]} {note(found)}"
        return as_numerical(event, sizes_in(found[3])) if has_floats(found[3]) else event
    if found := _THROWN.match(text):
        return classified(Event(line, found[1].strip().partition("\n")[0]))
    lines = [one.strip() for one in text.removeprefix("Failed").strip().split("\n")]
    message = " ".join(lines[: 2 if lines[0].endswith((":", "}")) else 1]) or "a failure without a message"
    return classified(Event(line, message, note=message), "\n".join(lines[1:]), asserted=True)


def _catch2(log: Log, line: int) -> Event | None:
    if not (heading := _CATCH_HEADING.match(log[line].strip())):
        return None
    lines = log.until(line + 1, lambda text: not text.strip(), _MOST_LINES)
    parts: dict[str, list[str]] = {"": []}  # By each heading, such as "with expansion:".
    part = parts[""]
    for text in lines:
        if text.startswith(" "):
            part.append(text.strip())
        else:
            part = parts.setdefault(text, [])
    check, values = " ".join(parts.pop("")), " ".join(parts.pop("with expansion:", ()))
    why, said = next(iter(parts.items()), ("", []))
    check, note = found[1] if (found := _CATCH_CHECK.match(check)) else check, "; ".join(said)
    if "fatal error condition" in why:
        event = Event(line + 1, note, signature=death_in(note), uncaught=True)
    elif "exception" in why or not check:
        event = classified(
            Event(line + 1, note or "a failure without a message", note=note), asserted=not check
        )
    else:
        event = _checked(line + 1, check, "" if values in ("true", "false") else values, note)
        if (within := _WITHIN.match(values)) and (left := _number(within[1])) is not None:
            as_numerical(event, sizes_of(left, "==", _number(within[2] or within[3]) or 0))
    event.place, event.last_line = _short(heading[1]), line + len(lines)
    if sections := catch2_part(log.text, log.start_of(line)):
        event.exact += (without_addresses(sections),)
    log.take(line, event.last_line)
    return event


GOOGLETEST = Grammar(
    (": failure", "): error: ", ".cc:", ".cpp:", ".cu:", ".hip:", ".h:", ".hpp:"), _googletest
)
CATCH2 = Grammar((": failed:",), _catch2)
