"""Compares a run with an earlier one, a baseline or else the history: what is new, and since when."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from rocm_ci.errors import UsageError
from rocm_ci.results.history import History, PastRun
from rocm_ci.results.model import FAILURES, FORMAT, Job, Results, TestResult
from rocm_ci.results.reader import check_format

_BY_LETTER = {"p": "passed", "f": "failed", "k": "flaky", "s": "skipped"}


class Gate(NamedTuple):
    """Overrules what the jobs' own settings say of old failures and new skips."""

    fail_on: Literal["any", "new"] | None = None
    max_new_skips: int | None = None

    def passes_old(self, job: Job) -> bool:
        return self.fail_on == "new" if self.fail_on else bool((job.first.plan or {}).get("fail_on_new"))

    def most_new_skips(self, job: Job) -> int | None:
        most = (
            (job.first.plan or {}).get("max_new_skips") if self.max_new_skips is None else self.max_new_skips
        )
        return most if isinstance(most, int) else None


class TestAddress(NamedTuple):
    mode: str
    stage: str
    id: str
    occurrence: int


class Was(NamedTuple):
    outcome: str
    cause_key: str | None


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
    source: str  # "the baseline" or "the history".
    earlier: PastRun | None
    now: PastRun
    new: list[TestResult] = field(default_factory=list)
    old: list[TestResult] = field(default_factory=list)
    same_cause: list[TestResult] = field(default_factory=list)  # Those of `old` whose cause was recorded too.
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
        if not (outcomes := history.recent(test)):
            _sort(changes, test, None)
            continue
        if test.outcome == "skipped" and ("p" in outcomes or "k" in outcomes):
            outcomes = "p"  # It is new for as long as the history remembers it passing.
        was = Was(_BY_LETTER.get(outcomes[-1], "failed"), None)
        if test.red and test.outcome != "not-run":
            past = history.of_stage(test.mode, test.stage)
            was = was._replace(cause_key=past.causes.get(test.id, [""])[-1] or None)
            if past.comes_and_goes(test.id, test.cause_key):
                was = Was("failed", test.cause_key)
            last_good, first_bad = past.lapse(test.id)
            bad = history.runs.get(first_bad) if first_bad else changes.now if outcomes[-1] != "f" else None
            changes.since[address(test)] = Since(history.runs.get(last_good or 0), bad)
        _sort(changes, test, was)
    return changes


def _sort(changes: Changes, test: TestResult, was: Was | None) -> None:
    outcome, key = was or (None, None)
    if test.outcome == "not-run":
        return
    if test.red:
        # Where no cause was recorded, the id is all that there is to go by.
        old = key == test.cause_key if key else outcome in FAILURES or outcome == test.outcome
        (changes.old if old else changes.new).append(test)
        if old and key:
            changes.same_cause.append(test)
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
