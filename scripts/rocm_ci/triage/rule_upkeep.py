"""Finds known issues that may have had their day."""

from collections.abc import Sequence

from rocm_ci.results.model import Results, TestResult
from rocm_ci.triage.causes import Cause
from rocm_ci.triage.known_issues import Rule, Rulebook


def unused_rules(results: Results, books: dict[str, Rulebook], causes: Sequence[Cause]) -> list[str]:
    rules = [rule for book in books.values() for rule in book.rules if not rule.fault]
    used = {cause.name for cause in causes if cause.known}
    if any(rule.action == "skip" for rule in rules):
        for test in results.tests:
            if test.outcome == "skipped":
                waiting = (rule for rule in books[test.job.token].rules if rule.action == "skip")
                used.update(
                    rule.name for rule in waiting if rule.name not in used and rule.by_name(test.id, test.job)
                )
    return [name for name in dict.fromkeys(rule.name for rule in rules) if name not in used]


def tolerated_but_passing(
    results: Results, books: dict[str, Rulebook], causes: Sequence[Cause], fixed: Sequence[TestResult]
) -> list[tuple[TestResult, str]]:
    """Tests that a tolerating rule names by id, and that passed; each with the rule's name.

    A rule that also asks for a log may name many tests that never failed. While it still matches
    some, only those that were red in the baseline are listed.
    """
    sieves = {token: book.naming("tolerate") for token, book in books.items()}
    if not any(sieves.values()):
        return []
    used = {cause.name for cause in causes if cause.known}
    were_red = set(map(id, fixed))

    def names(rule: Rule, test: TestResult) -> bool:
        answer = rule.by_name(test.id, test.job) if rule.action == "tolerate" and rule.test_names else False
        return rule.name not in used or id(test) in were_red if answer is None else answer

    passing = []
    for test in results.tests:
        sieve = sieves[test.job.token]
        if sieve and test.outcome in ("passed", "xpassed") and sieve(test.id):
            passing += [(test, rule.name) for rule in books[test.job.token].rules if names(rule, test)][:1]
    return passing
