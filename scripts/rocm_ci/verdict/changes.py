"""Sorts a run's tests by how they differ from before: what is new, what is fixed, and since when."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rocm_ci.journal.history import History
from rocm_ci.journal.model import Job, Results, TestResult
from rocm_ci.journal.past_run import PastRun
from rocm_ci.journal.stage_history import name_of
from rocm_ci.verdict.policy import is_red
from rocm_ci.verdict.reference import HISTORY, PreviousResult, Reference
from rocm_ci.words import short_commit


class Since(NamedTuple):
    last_good: PastRun | None
    first_bad: PastRun | None
    commits: int | None = None  # After the one, and up to the other.


@dataclass(frozen=True)
class Changes:
    """How the tests of a run differ from before."""

    source: str  # In words, such as "commit abc1234".
    commit: str | None  # None if it is unknown, or not the same for all jobs.
    new: list[TestResult] = field(default_factory=list)
    old: set[TestResult] = field(default_factory=set)  # The failures that `fail-on: new` lets pass.
    flaky: set[TestResult] = field(default_factory=set)  # Red tests that are known to fail so by chance.
    fixed: list[TestResult] = field(default_factory=list)
    newly_skipped: list[TestResult] = field(default_factory=list)
    newly_not_set_up: list[TestResult] = field(default_factory=list)  # Red, and they passed before.
    previous: dict[TestResult, PreviousResult] = field(default_factory=dict)  # For red tests.
    since: dict[TestResult, Since] = field(default_factory=dict)  # Likewise.


def compare(
    results: Results, references: Mapping[Job, Reference], keys: Mapping[TestResult, str], now: PastRun
) -> Changes | None:
    """None if no job has anything to be compared with. `keys` are those of the tests' failures."""
    known = [reference for reference in references.values() if reference.knows_anything]
    if not known and not any(reference.base and reference.earlier for reference in references.values()):
        return None
    commits = sorted({reference.commit for reference in known if reference.commit})
    sources = (reference.earlier.source for reference in known if reference.earlier)
    source = " and ".join(f"commit {short_commit(one)}" for one in commits) or min(sources, default=HISTORY)
    changes = Changes(source, commits[0] if len(commits) == 1 else None)
    for test in results.tests:
        if test.outcome != "not-run":
            _sort(changes, test, keys.get(test), references[test.job], now)
    return changes


def _sort(changes: Changes, test: TestResult, key: str | None, reference: Reference, now: PastRun) -> None:
    if test.outcome in ("passed", "xpassed"):
        was_red = "f" in (reference.history.recent(test) or "")
        changes.fixed.extend([test] * (was_red and reference.previous(test).outcome == "failed"))
        return
    red = is_red(test)
    if _no_longer_runs(test, reference.history) and not reference.leaves_out_too(test, key):
        (changes.newly_not_set_up if red else changes.newly_skipped).append(test)
    if not red:
        return
    previous = changes.previous[test] = reference.previous(test)
    # Where no key was recorded, or the failure hides tests, it is not old, and yet nothing new.
    as_before = (
        previous.outcome == "failed" and previous.is_steady and (not previous.keys or previous.has(key))
    )
    if reference.is_old(test, key):
        changes.old.add(test)
    elif not as_before:
        changes.new.append(test)
    if reference.is_known_flake(test, key):
        changes.flaky.add(test)
    is_the_changes_own = reference.base and not reference.behind and not as_before
    if not is_the_changes_own and (history := reference.history_of(test)):
        changes.since[test] = _since(test, key, history, now)


def _no_longer_runs(test: TestResult, history: History) -> bool:
    """Whether its body did not run, though the history remembers that it did."""
    if test.outcome == "skipped":
        outcomes = history.recent(test) or "s"
        return "p" in outcomes or "k" in outcomes or outcomes[-1] != "s"
    past = history.of_stage(test.mode, test.stage)
    return test.kind != "file" and not test.ran_body and past.has_passed(name_of(test), test)


def _since(test: TestResult, key: str | None, history: History, now: PastRun) -> Since:
    past = history.of_stage(test.mode, test.stage)
    last_good, first_bad = past.failing_since_with(name_of(test), key, now.number)
    # A history that kept no runs cannot tell when a test turned red.
    unknown = (history.recent(test) or "").endswith("f") and not past.runs
    good = history.runs.get(last_good or 0)
    bad = history.runs.get(first_bad) if first_bad else None if unknown else now
    return Since(good, bad, history.commits_between(good, bad) if good and bad else None)


def differences(before: PastRun | None, after: PastRun | None, mode: str, stage: str) -> list[str]:
    """What else differs between two runs of a stage: the image, ROCm and packages."""
    old, new = (run.facts_at(mode, stage) if run else {} for run in (before, after))
    return [
        f"{name} from {old[name]} to {new[name]}" for name in old if new.get(name, old[name]) != old[name]
    ]
