"""Compares a run with an earlier one, a baseline or else the history: what is new, and since when."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from rocm_ci.errors import UsageError
from rocm_ci.results.history import RECENT_RUNS, History, PastRun, is_within, name_of
from rocm_ci.results.model import FAILURES, FORMAT, Job, Results, TestResult
from rocm_ci.results.reader import check_format

_BY_LETTER = {"p": "passed", "f": "failed", "k": "flaky", "s": "skipped"}
_STEADY = "fff"  # After so many red runs in a row, a test no longer comes and goes.


class Gate(NamedTuple):
    """Overrules what the jobs' own settings say of old failures and new skips."""

    fail_on: Literal["any", "new"] | None = None
    max_new_skips: int | None = None

    def passes_old(self, job: Job) -> bool:
        planned = bool((job.first.plan or {}).get("fail_on_new")) and not job.first.old_is_red
        return self.fail_on == "new" if self.fail_on else planned

    def most_new_skips(self, job: Job) -> int | None:
        most = (
            (job.first.plan or {}).get("max_new_skips") if self.max_new_skips is None else self.max_new_skips
        )
        return most if isinstance(most, int) else None

    def needs_history(self, job: Job) -> bool:
        return self.passes_old(job) or self.most_new_skips(job) is not None


class TestAddress(NamedTuple):
    mode: str
    stage: str
    id: str
    occurrence: int


class Was(NamedTuple):
    outcome: str
    cause_key: str | None
    comes_and_goes: bool = False  # With the cause that it has now.


@dataclass
class Baseline:
    tests: dict[TestAddress, Was]
    run: PastRun | None

    @classmethod
    def of(cls, judged: Results) -> "Baseline":
        return cls(
            {address(test): Was(test.outcome, test.cause_key) for test in judged.tests}, PastRun.of(judged, 0)
        )


class Since(NamedTuple):
    last_good: PastRun | None
    first_bad: PastRun | None


@dataclass
class Changes:
    source: Literal["the baseline", "the history"]
    earlier: PastRun | None
    now: PastRun
    new: list[TestResult] = field(default_factory=list)
    passable: list[TestResult] = field(
        default_factory=list
    )  # The old failures that `fail-on: new` lets pass.
    flaky: set[TestAddress] = field(default_factory=set)  # The old failures that come and go.
    fixed: list[TestResult] = field(default_factory=list)
    newly_skipped: list[TestResult] = field(default_factory=list)
    vanished: list[TestAddress] = field(default_factory=list)
    since: dict[TestAddress, Since] = field(default_factory=dict)  # For red tests.


def address(test: TestResult) -> TestAddress:
    return TestAddress(test.job.id.mode, test.stage, test.id, test.occurrence)


class _StoredTest(msgspec.Struct):
    mode: str
    stage: str
    id: str
    outcome: str
    occurrence: int = 0
    cause_key: str | None = None


def read_baseline(file: Path) -> Baseline:
    """Reads an earlier run from its results.json alone."""
    cure = "Give --baseline a result folder, or its results.json."
    try:
        data = json.loads(file.read_bytes())
        check_format(file, data["format"], FORMAT)
        tests = {
            TestAddress(test.mode, test.stage, test.id, test.occurrence): Was(test.outcome, test.cause_key)
            for test in msgspec.convert(data["tests"], list[_StoredTest])
        }
        return Baseline(tests, msgspec.convert(data["run"], PastRun) if "run" in data else None)
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}. {cure}") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UsageError(f"{file} is not a rocm-ci results.json. {cure}") from error


def compare(results: Results, baseline: Baseline | None, history: History | None) -> Changes | None:
    if baseline is not None:
        return _with_baseline(results, baseline)
    if history and any(history.recent(test) for test in results.tests):
        return _with_history(results, history)
    return None


def _with_baseline(results: Results, baseline: Baseline) -> Changes:
    changes = Changes("the baseline", baseline.run, PastRun.of(results, 0))
    for test in results.tests:
        was = baseline.tests.get(address(test))
        _sort(changes, test, was)
        if test.red and was and was.outcome == "passed":
            changes.since[address(test)] = Since(baseline.run, changes.now)
    present = set(map(address, results.tests))
    changes.vanished = [
        key for key, was in baseline.tests.items() if key not in present and was.outcome != "not-run"
    ]
    return changes


def _with_history(results: Results, history: History) -> Changes:
    """The history outlives deleted tests, so what vanished is told only as a wave; see `triage.drain`."""
    changes = Changes("the history", history.latest, PastRun.of(results, 0))
    for test in results.tests:
        was = was_in(history, test)
        _sort(changes, test, was)
        if was and test.red and test.outcome != "not-run":
            past = history.of_stage(test.mode, test.stage)
            last_good, first_bad = past.lapse_with(name_of(test), test.cause_key, changes.now.number)
            # A history that kept no runs cannot tell when a test turned red.
            unknown = was.outcome == "failed" and not past.runs
            bad = history.runs.get(first_bad) if first_bad else None if unknown else changes.now
            changes.since[address(test)] = Since(history.runs.get(last_good or 0), bad)
            if was.comes_and_goes and not (history.recent(test) or "").endswith(_STEADY):
                changes.flaky.add(address(test))
    return changes


def was_in(history: History, test: TestResult) -> Was | None:
    """What the history has to set beside a test's result."""
    if not (outcomes := history.recent(test)):
        return None
    if test.outcome == "skipped" and ("p" in outcomes or "k" in outcomes):
        return Was("passed", None)  # It is new for as long as the history remembers it passing.
    outcome = _BY_LETTER.get(outcomes[-1], "failed")
    if not test.red:
        return Was(outcome, None)
    past = history.of_stage(test.mode, test.stage)
    if history.latest and past.runs and past.runs[-1] <= history.latest.number - RECENT_RUNS:
        return None  # The branch no longer runs its stage.
    return Was(outcome, past.last_cause(name_of(test)), past.comes_and_goes(name_of(test), test.cause_key))


def is_passable(test: TestResult, was: Was | None) -> bool:
    """Whether a red test is known to have failed so before, and hides no test that did not run."""
    failures = (attempt for attempt in test.attempts if attempt.outcome in FAILURES)
    hides = any(test.stands_in(attempt) or attempt.script_unfinished for attempt in failures)
    return bool(was and (was.cause_key or was.comes_and_goes) and _is_old(test, was) and not hides)


def _is_old(test: TestResult, was: Was) -> bool:
    """Where no cause was recorded, the id is all that there is to go by."""
    was_red = was.outcome in FAILURES or was.outcome == test.outcome
    return was.comes_and_goes or (was_red and (not was.cause_key or is_within(test.cause_key, was.cause_key)))


def _sort(changes: Changes, test: TestResult, was: Was | None) -> None:
    outcome = was.outcome if was else None
    if test.outcome == "not-run":
        return
    if test.red:
        if not (was and _is_old(test, was)):
            changes.new.append(test)
        elif is_passable(test, was):
            changes.passable.append(test)
    elif test.outcome == "skipped":
        if outcome not in (None, "skipped", "xfailed", "not-run"):
            changes.newly_skipped.append(test)
    elif outcome in FAILURES and test.outcome in ("passed", "xpassed"):
        changes.fixed.append(test)


def differences(before: PastRun | None, after: PastRun | None, modes: Iterable[str]) -> list[str]:
    """What else differs between two runs: the image, ROCm and packages."""
    if not (before and after):
        return []
    pairs = ((before.facts.get(mode, {}), after.facts.get(mode, {})) for mode in modes)
    found = (
        f"{name} from {old[name]} to {new[name]}"
        for old, new in pairs
        for name in old
        if new.get(name, old[name]) != old[name]
    )
    return list(dict.fromkeys(found))
