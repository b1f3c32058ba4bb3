"""Writes a known-issue rule that matches the tests of a cause, and as little else as it can."""

import json
import re
from collections.abc import Collection, Sequence

from rocm_ci.results.model import TestResult
from rocm_ci.triage.fingerprint import fixed_parts

_TELLING = 20  # Characters of fixed text below which a rule also names its tests.
_GENERIC = re.compile(r"AssertionError:?|assert\b")
_FEW = 5
_MOST = 20


def suggest_rule(name: str, tests: Sequence[TestResult], lines: Sequence[str]) -> str:
    """`lines` holds the line that decided, for each test."""
    wordings = _wordings(dict.fromkeys(lines))
    outcomes = sorted({test.outcome for test in tests})
    rule = [f"- name: {_quoted(name)}"]
    if len(wordings) > 1:
        rule += ["  any:", *(f"    - {_condition(parts)}" for parts in wordings)]
    elif wordings[0]:
        rule.append(f"  {_condition(wordings[0])}")
    names = _names(tests)
    if not all(map(_is_telling, wordings)) or (outcomes != ["failed"] and len(names) <= _FEW):
        more = f"  # and {len(names) - _MOST} more" if len(names) > _MOST else ""
        rule.append(f"  test: {_listed(names[:_MOST])}{more}")
    rule.append(f"  outcome: [{', '.join(outcomes)}]")
    return "\n".join(rule)


def _wordings(lines: Collection[str]) -> list[tuple[str, ...]]:
    """What all lines share; or, if that is little, each of the few ways in which they are worded."""
    shared = _shared(lines)
    if not _is_telling(shared):
        each = list(dict.fromkeys(_shared([line]) for line in lines))
        if len(each) <= _MOST and all(map(_is_telling, each)):
            return each
    return [shared]


def _shared(lines: Collection[str]) -> tuple[str, ...]:
    """The two longest stretches of fixed text that every line has."""
    shared = [
        part
        for part in fixed_parts(next(iter(lines)))
        if len(part) > 3 and part.isprintable() and all(part in line for line in lines)
    ]
    longest = sorted(dict.fromkeys(shared), key=len, reverse=True)[:2]
    return tuple(part.lstrip(".,:) ") or part for part in sorted(longest, key=shared.index))


def _is_telling(parts: Sequence[str]) -> bool:
    return len(_GENERIC.sub("", "".join(parts))) >= _TELLING


def _condition(parts: Sequence[str]) -> str:
    return f"log: {_quoted(parts[0])}" if len(parts) == 1 else f"line: {_listed(parts)}"


def _names(tests: Sequence[TestResult]) -> list[str]:
    """Their functions if those are few, else their files."""
    functions = sorted({test.id.partition("[")[0] or test.id for test in tests})
    return (
        functions if len(functions) <= _FEW else sorted({one.partition("::")[0] or one for one in functions})
    )


def _listed(texts: Sequence[str]) -> str:
    return f"[{', '.join(map(_quoted, texts))}]"


def _quoted(text: str) -> str:
    """A JSON string is a YAML string too, and `*` stands for whatever neither can hold."""
    return json.dumps("".join(mark if mark.isprintable() else "*" for mark in text), ensure_ascii=False)
