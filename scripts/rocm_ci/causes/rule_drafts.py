"""Drafts known-issue rules, for people to paste."""

import json
import re
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta, timezone
from itertools import groupby

from rocm_ci.causes.evidence import Evidence
from rocm_ci.causes.fingerprint import fixed_parts
from rocm_ci.journal.model import TestResult
from rocm_ci.runner.framework import READERS
from rocm_ci.text import one_line

_TELLING = 20  # Characters of fixed text below which a rule asks for a line's numbers too.
_GENERIC = re.compile(r"AssertionError:?|assert\b")
_MOST = 20
_FLAKE_DAYS = 30


def suggest_rule(name: str, failures: Sequence[tuple[Evidence, str]]) -> str:
    """Drafts a rule for these failures and no other, by their tests and the line that decided for each."""
    failures = [(evidence, _telling_line(evidence.text, line)) for evidence, line in failures]
    lines = dict.fromkeys(
        line if _printable_parts(line) and line in evidence.text else _first_words(evidence.text)
        for evidence, line in failures
    )
    wordings = _wordings(lines)
    # Where the text is in the message, a test that merely prints it is another failure.
    in_message = all(
        any(parts and all(part in evidence.message for part in parts) for parts in wordings)
        for evidence, _ in failures
    )
    conditions = [_condition(parts, in_message) for parts in wordings]
    names = _names([evidence.test for evidence, _ in failures])
    more = f"  # and {len(names) - _MOST} more" if len(names) > _MOST else ""
    return "\n".join(
        [
            f"- name: {_quoted(name)}",
            *(
                ["  any:", *(f"    - {one}" for one in conditions)]
                if conditions[1:]
                else [f"  {conditions[0]}"]
            ),
            f"  test: {_listed(names[:_MOST])}{more}",
            f"  outcome: [{', '.join(sorted({evidence.outcome for evidence, _ in failures}))}]",
        ]
    )


def suggest_rule_for_flake(test_id: str, message: str) -> str:
    """Drafts a rule that expires. It tolerates only by a telling message, lest it cover any other failure."""
    parts = _shared([message])
    tolerance = [f"  {_condition(parts, in_message=True)}", "  tolerate: true"] if _is_telling(parts) else []
    expires = datetime.now(timezone.utc).date() + timedelta(_FLAKE_DAYS)
    name = _quoted(one_line(f"Flaky: {test_id}", 200))
    return "\n".join([f"- name: {name}", f"  test: {_quoted(test_id)}", *tolerance, f"  expires: {expires}"])


def _telling_line(text: str, line: str) -> str:
    """A harness may head every failed comparison alike, and name what it compared on the next line."""
    is_heading = any(line.endswith(reader.headings) for reader in READERS)
    _, found, below = text.partition(f"{line}\n") if is_heading else ("", "", "")
    return below.partition("\n")[0].strip() if found else line


def _first_words(text: str) -> str:
    """The first line that a rule can quote."""
    return next((line.strip() for line in text.split("\n") if _printable_parts(line)), "")


def _wordings(lines: Collection[str]) -> list[tuple[str, ...]]:
    """What all lines share. If that is little, what each has that is fixed; or else the lines, whole."""
    if _is_telling(shared := _shared(lines)):
        return [shared]
    each = (parts if _is_telling(parts := _shared([line])) else _printable_parts(line) for line in lines)
    return list(dict.fromkeys(each))[:_MOST]


def _printable_parts(text: str) -> tuple[str, ...]:
    return tuple(
        filter(None, ("".join(run).strip() for shown, run in groupby(text, str.isprintable) if shown))
    )


def _shared(lines: Collection[str]) -> tuple[str, ...]:
    """The two longest stretches of fixed text that every line has."""
    shared = [
        part
        for stretch in fixed_parts(next(iter(lines)))
        for part in _printable_parts(stretch)
        if len(part) > 3 and all(part in line for line in lines)
    ]
    longest = sorted(dict.fromkeys(shared), key=len, reverse=True)[:2]
    return tuple(part.lstrip(".,:) ") or part for part in sorted(longest, key=shared.index))


def _is_telling(parts: Sequence[str]) -> bool:
    return len(_GENERIC.sub("", "".join(parts))) >= _TELLING


def _condition(parts: Sequence[str], in_message: bool) -> str:
    if not parts:
        return r"pattern: '\A[^!-~\w]*\Z'"  # It left no text, so a failure that leaves some is another.
    if len(parts) == 1:
        return f"{'message' if in_message else 'log'}: {_quoted(parts[0])}"
    return f"{'message' if in_message else 'line'}: {_listed(parts)}"


def _names(tests: Sequence[TestResult]) -> list[str]:
    """Names that cover the tests: their functions if those are few, else their files."""
    functions = sorted(
        {test.function if test.id.startswith(f"{test.function}[") else test.id for test in tests}
    )
    return (
        functions if len(functions) <= _MOST else sorted({one.partition("::")[0] or one for one in functions})
    )


def _listed(texts: Sequence[str]) -> str:
    return f"[{', '.join(map(_quoted, texts))}]"


def _quoted(text: str) -> str:
    """Quotes text for YAML, as a JSON string. `*` stands for whatever neither can hold."""
    return json.dumps("".join(mark if mark.isprintable() else "*" for mark in text), ensure_ascii=False)
