"""Compares a run with the earlier one that its journal names: what is new, and since when."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from rocm_ci.journal.failure_keys import is_within
from rocm_ci.journal.history import RECENT_RUNS, History, PastRun, name_of
from rocm_ci.journal.model import Job, Results, TestResult
from rocm_ci.journal.records import FAILURES, Source
from rocm_ci.verdict.policy import is_red

BASELINE: Source = "the baseline"
HISTORY: Source = "the history"
_BY_LETTER = {"p": "passed", "f": "failed", "k": "flaky", "s": "skipped"}
_STEADY = "fff"  # After so many red runs in a row, a test no longer comes and goes.


class Earlier(NamedTuple):
    """What one job is compared with."""

    source: str
    history: History


class PreviousResult(NamedTuple):
    """What a history has to set beside a test's result."""

    outcome: str
    key: str | None = None  # Of its failures.
    comes_and_goes: bool = False  # With the key that it has now.


class Since(NamedTuple):
    last_good: PastRun | None
    first_bad: PastRun | None


@dataclass(frozen=True)
class Changes:
    """How the tests of a run differ from before."""

    source: str
    earlier: dict[Job, Earlier]  # A job that is missing has nothing to be compared with.
    new: list[TestResult] = field(default_factory=list)
    old: set[TestResult] = field(default_factory=set)  # The failures that `fail-on: new` lets pass.
    flaky: set[TestResult] = field(default_factory=set)  # Those that come and go.
    fixed: list[TestResult] = field(default_factory=list)
    newly_skipped: list[TestResult] = field(default_factory=list)
    newly_not_set_up: list[TestResult] = field(default_factory=list)  # Red, and they passed before.
    since: dict[TestResult, Since] = field(default_factory=dict)  # For red tests.


def compared_with(job: Job, sources: Container[Source | None] = (BASELINE, HISTORY)) -> Earlier | None:
    last = next((one for one in reversed(job.comparisons) if one.source in sources), None)
    return Earlier(last.source, _parsed(last.history)) if last and last.source else None


@lru_cache(maxsize=16)
def _parsed(history: str) -> History:
    return History.parse(history, "its record") if history else History()


def compare(results: Results, keys: Mapping[TestResult, str], now: PastRun) -> Changes | None:
    """None if no job has anything to be compared with. `keys` are those of the tests' failures."""
    earlier = {job: found for job in results.jobs if (found := compared_with(job))}
    sources = {found.source for job, found in earlier.items() if knows(found, job)}
    if not sources:
        return None
    changes = Changes(min(sources), earlier)
    for job in results.jobs:
        history = earlier[job].history if job in earlier else History()
        for test in job.tests:
            if test.outcome != "not-run":
                _sort(changes, test, keys.get(test), history, now)
    return changes


def needs_released_key(test: TestResult) -> bool:
    """Whether it is compared with failures that an earlier release recorded."""
    sources = ([BASELINE], [HISTORY]) if test.job.comparisons else ()
    return any(
        (one := compared_with(test.job, source)) and one.history.has_released_key(test) for source in sources
    )


def knows(earlier: Earlier | None, job: Job) -> bool:
    """Whether a comparison says anything of this job. A baseline that has none of its tests does."""
    return bool(earlier and (earlier.source == BASELINE or any(map(earlier.history.recent, job.tests))))


def previous_result(history: History, test: TestResult, key: str | None) -> PreviousResult | None:
    if not (outcomes := history.recent(test)):
        return None
    if test.outcome == "skipped" and ("p" in outcomes or "k" in outcomes):
        return PreviousResult("passed")  # It is new for as long as the history remembers it passing.
    outcome = _BY_LETTER.get(outcomes[-1], "failed")
    if not is_red(test):
        return PreviousResult(outcome)
    past = history.of_stage(test.mode, test.stage)
    if history.latest and past.runs and past.runs[-1] <= history.latest.number - RECENT_RUNS:
        return None  # The branch no longer runs its stage.
    return PreviousResult(outcome, past.last_cause(name_of(test)), past.comes_and_goes(name_of(test), key))


def is_old(test: TestResult, key: str | None, previous: PreviousResult | None) -> bool:
    """Whether a red test is known to have failed so before, and hides no test that did not run."""
    failed = (attempt for attempt in test.attempts if attempt.outcome in FAILURES)
    hides = any(test.hides_tests(attempt) or attempt.script_unfinished for attempt in failed)
    known = previous and (previous.key or previous.comes_and_goes)
    return bool(known and not _is_new(test, key, previous) and not hides)


def _is_new(test: TestResult, key: str | None, previous: PreviousResult | None) -> bool:
    """Where no key was recorded, the id is all that there is to go by."""
    if previous is None:
        return True
    was_red = previous.outcome in FAILURES or previous.outcome == test.outcome
    return not (previous.comes_and_goes or (was_red and (not previous.key or is_within(key, previous.key))))


def _sort(changes: Changes, test: TestResult, key: str | None, history: History, now: PastRun) -> None:
    previous = previous_result(history, test, key)
    before = previous.outcome if previous else None
    idle = test.outcome not in ("passed", "skipped") and test.kind != "file" and not test.ran_body
    if idle and history.of_stage(test.mode, test.stage).has_passed(name_of(test), test):
        (changes.newly_not_set_up if is_red(test) else changes.newly_skipped).append(test)
    if is_red(test):
        if _is_new(test, key, previous):
            changes.new.append(test)
        elif is_old(test, key, previous):
            changes.old.add(test)
        if previous:
            past = history.of_stage(test.mode, test.stage)
            last_good, first_bad = past.failing_since_with(name_of(test), key, now.number)
            # A history that kept no runs cannot tell when a test turned red.
            unknown = before == "failed" and not past.runs
            bad = history.runs.get(first_bad) if first_bad else None if unknown else now
            changes.since[test] = Since(history.runs.get(last_good or 0), bad)
            if previous.comes_and_goes and not (history.recent(test) or "").endswith(_STEADY):
                changes.flaky.add(test)
    elif test.outcome == "skipped" and before not in (None, "skipped"):
        changes.newly_skipped.append(test)
    elif before in FAILURES and test.outcome in ("passed", "xpassed"):
        changes.fixed.append(test)


def differences(before: PastRun | None, after: PastRun | None, mode: str) -> list[str]:
    """What else differs between two runs of a mode: the image, ROCm and packages."""
    old, new = (run.facts.get(mode, {}) if run else {} for run in (before, after))
    return [
        f"{name} from {old[name]} to {new[name]}" for name in old if new.get(name, old[name]) != old[name]
    ]
