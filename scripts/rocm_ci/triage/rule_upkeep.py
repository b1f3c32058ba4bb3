"""Finds the known-issue rules that have had their day: unused, outlived or about to expire."""

from collections.abc import Sequence
from datetime import datetime, timedelta, timezone

from rocm_ci.results.model import Job, Notice, Results, TestResult
from rocm_ci.triage.known_issues import Rule, Rulebook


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


def expiring(results: Results) -> list[Notice]:
    """A notice for each rule that had expired when the run began, or would within two weeks."""
    notices = {}
    for execution in results.executions:
        today = datetime.fromtimestamp(execution.started, timezone.utc).date()
        for rule in execution.rules:
            expires, name = str(rule.get("expires") or "never"), f"The known issue `{rule.get('name')}`"
            owner = f" Its owner is {rule['owner']}." if rule.get("owner") else ""
            if expires < today.isoformat():
                notices[name] = Notice(
                    f"{name} expired on {expires}, and no longer tolerates or skips.{owner}"
                )
            elif expires <= (today + timedelta(weeks=2)).isoformat():
                notices[name] = Notice(f"{name} expires on {expires}. Mend it, or move the date.{owner}")
    return list(notices.values())
