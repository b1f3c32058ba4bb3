"""Finds the known-issue rules that need attention: switched off, unused, outlived or about to expire."""

from collections.abc import Iterator
from datetime import datetime, timedelta, timezone

from rocm_ci.journal.model import Note, Problem, TestResult
from rocm_ci.verdict.facts import Facts
from rocm_ci.verdict.known_issues import Rule


def switched_off(facts: Facts) -> list[Problem]:
    """A rule that cannot be applied tolerates nothing, so this is only a warning."""
    return [Problem("rule", error, "warning") for error in facts.rule_errors]


def expiring(facts: Facts) -> list[Note]:
    """A note for each rule that had expired when the run began, or would within two weeks."""
    notes = {}
    for execution in facts.results.executions:
        today = datetime.fromtimestamp(execution.started, timezone.utc).date()
        for rule in execution.rules:
            expires, name = rule.expires or "never", f"The known issue `{rule.name}`"
            owner = f" Its owner is {rule.owner}." if rule.owner else ""
            if expires < today.isoformat():
                notes[name] = Note(f"{name} expired on {expires}, and no longer tolerates or skips.{owner}")
            elif expires <= (today + timedelta(weeks=2)).isoformat():
                notes[name] = Note(f"{name} expires on {expires}. Mend it, or move the date.{owner}")
    return list(notes.values())


def _fitting(facts: Facts) -> set[str]:
    """The names of the rules that fit some failure."""
    readings = facts.readings.items()
    return {
        facts.books[test.job].rules[number].name for test, reading in readings for number in reading.fitting
    }


def unused_rules(facts: Facts) -> list[str]:
    rules = [rule for book in facts.books.values() for rule in book.rules if not rule.error]
    used = _fitting(facts)
    for test in facts.results.tests if any(rule.action == "skip" for rule in rules) else ():
        if test.outcome == "skipped":
            skipping = (rule for rule in facts.books[test.job].rules if rule.action == "skip")
            used.update(
                one.name for one in skipping if one.name not in used and one.by_name(test, test.job.first)
            )
    return [name for name in dict.fromkeys(rule.name for rule in rules) if name not in used]


def tolerated_but_passing(facts: Facts) -> Iterator[tuple[TestResult, str]]:
    """Tests that a tolerating rule names by id, and that passed; each with the rule's name.

    A rule that also asks for a log may name many tests that never failed. While it still matches
    some, only those that were red before are listed.
    """
    sieves = {job: book.naming("tolerate") for job, book in facts.books.items()}
    used, were_red = _fitting(facts), set(facts.changes.fixed if facts.changes else ())

    def names(rule: Rule, test: TestResult) -> bool:
        answer = rule.action == "tolerate" and bool(rule.test_names) and rule.by_name(test, test.job.first)
        return rule.name not in used or test in were_red if answer is None else answer

    for job, sieve in sieves.items():
        for test in job.tests if sieve else ():
            if sieve and test.outcome in ("passed", "xpassed") and sieve(test.id):
                yield from [(test, rule.name) for rule in facts.books[job].rules if names(rule, test)][:1]
