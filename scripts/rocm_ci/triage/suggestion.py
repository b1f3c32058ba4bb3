"""Writes a known-issue rule that matches all the tests of a cause, and as little else as it can."""

import json
import os
from collections.abc import Sequence

from rocm_ci.results.model import TestResult
from rocm_ci.triage.fingerprint import fixed_parts

_TELLING = 20  # Characters of fixed text below which a rule also names its tests.
_LISTED = 5


def suggest_rule(name: str, tests: Sequence[TestResult], lines: Sequence[str]) -> str:
    """`lines` holds the line that decided, for each test."""
    distinct = set(lines)
    shared = [
        part
        for part in fixed_parts(lines[0])
        if len(part) > 3 and part.isprintable() and all(part in line for line in distinct)
    ]
    longest = sorted(dict.fromkeys(shared), key=len, reverse=True)[:2]
    parts = [part.lstrip(".,:) ") or part for part in sorted(longest, key=shared.index)]
    outcomes = sorted({test.outcome for test in tests})
    rule = [f"- name: {_quoted(name)}"]
    if parts:
        rule.append(f"  log: {_quoted(parts[0])}" if len(parts) == 1 else f"  line: {_listed(parts)}")
    if sum(map(len, parts)) < _TELLING or outcomes != ["failed"]:
        rule.append(f"  test: {_listed(_names(tests))}")
    rule.append(f"  outcome: [{', '.join(outcomes)}]")
    return "\n".join(rule)


def _names(tests: Sequence[TestResult]) -> list[str]:
    """The narrowest of functions, files and a common beginning that makes a short list."""
    for separator in ("[", "::"):
        names = sorted({test.id.partition(separator)[0] or test.id for test in tests})
        if len(names) <= _LISTED:
            return names
    return [os.path.commonprefix(names) + "*"]  # noqa: RUF071 - ids are not paths.


def _listed(texts: list[str]) -> str:
    return f"[{', '.join(map(_quoted, texts))}]"


def _quoted(text: str) -> str:
    """A JSON string is a YAML string too, and `*` stands for whatever neither can hold."""
    return json.dumps("".join(mark if mark.isprintable() else "*" for mark in text), ensure_ascii=False)
