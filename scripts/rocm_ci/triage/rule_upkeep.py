"""Keeps the known issues fit: suggests a rule for a new cause, and finds rules that have had their day."""

import json
import re
from collections.abc import Collection, Sequence

from rocm_ci.results.model import Job, Results, TestResult
from rocm_ci.triage.fingerprint import fixed_parts
from rocm_ci.triage.known_issues import Rule, Rulebook

_TELLING = 20  # Characters of fixed text below which a rule also names its tests.
_GENERIC = re.compile(r"AssertionError:?|assert\b")
_FEW = 5
_MOST = 20


def suggest_rule(name: str, tests: Sequence[TestResult], lines: Sequence[str]) -> str:
    """Drafts a rule that matches these tests. `lines` holds the line that decided, for each test."""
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
    """Names that cover the tests: their functions if those are few, else their files."""
    functions = sorted({test.id.partition("[")[0] or test.id for test in tests})
    return (
        functions if len(functions) <= _FEW else sorted({one.partition("::")[0] or one for one in functions})
    )


def _listed(texts: Sequence[str]) -> str:
    return f"[{', '.join(map(_quoted, texts))}]"


def _quoted(text: str) -> str:
    """Quotes text for YAML, as a JSON string. `*` stands for whatever neither can hold."""
    return json.dumps("".join(mark if mark.isprintable() else "*" for mark in text), ensure_ascii=False)


def unused_rules(results: Results, books: dict[Job, Rulebook], known: set[str]) -> list[str]:
    rules = [rule for book in books.values() for rule in book.rules if not rule.fault]
    used = set(known)
    if any(rule.action == "skip" for rule in rules):
        for test in results.tests:
            if test.outcome == "skipped":
                waiting = (rule for rule in books[test.job].rules if rule.action == "skip")
                used.update(
                    rule.name
                    for rule in waiting
                    if rule.name not in used and rule.by_name(test.id, test.job.first)
                )
    return [name for name in dict.fromkeys(rule.name for rule in rules) if name not in used]


def tolerated_but_passing(
    results: Results, books: dict[Job, Rulebook], used: set[str], fixed: Sequence[TestResult]
) -> list[tuple[TestResult, str]]:
    """Tests that a tolerating rule names by id, and that passed; each with the rule's name.

    A rule that also asks for a log may name many tests that never failed. While it still matches
    some, only those that were red in the baseline are listed.
    """
    sieves = {job: book.naming("tolerate") for job, book in books.items()}
    if not any(sieves.values()):
        return []
    were_red = set(map(id, fixed))

    def names(rule: Rule, test: TestResult) -> bool:
        answer = (
            rule.by_name(test.id, test.job.first) if rule.action == "tolerate" and rule.test_names else False
        )
        return rule.name not in used or id(test) in were_red if answer is None else answer

    passing = []
    for test in results.tests:
        sieve = sieves[test.job]
        if sieve and test.outcome in ("passed", "xpassed") and sieve(test.id):
            passing += [(test, rule.name) for rule in books[test.job].rules if names(rule, test)][:1]
    return passing
