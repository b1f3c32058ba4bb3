"""Compares a run with an earlier one: a baseline's results, or else the history."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from rocm_ci.errors import UsageError
from rocm_ci.results.folder import is_result_folder
from rocm_ci.results.history import History
from rocm_ci.results.model import FAILURES, Results, TestResult
from rocm_ci.results.reader import check_format, read_results

_BY_LETTER = {"p": "passed", "f": "failed", "k": "flaky", "s": "skipped"}


class TestAddress(NamedTuple):
    mode: str
    stage: str
    id: str
    occurrence: int


Baseline = dict[TestAddress, str]  # The outcomes.


@dataclass
class Changes:
    source: str  # "the baseline" or "the history".
    new: list[TestResult] = field(default_factory=list)
    old: list[TestResult] = field(default_factory=list)
    fixed: list[TestResult] = field(default_factory=list)
    newly_skipped: list[TestResult] = field(default_factory=list)
    vanished: list[TestAddress] = field(default_factory=list)


def address(test: TestResult) -> TestAddress:
    return TestAddress(test.job.id.mode, test.stage, test.id, test.occurrence)


class _StoredTest(msgspec.Struct):
    mode: str
    stage: str
    id: str
    outcome: str
    occurrence: int = 0


def load_baseline(path: Path) -> Baseline:
    """Reads an earlier run's outcomes from a result folder, or from its results.json alone."""
    if is_result_folder(path):
        return {address(test): test.outcome for test in read_results(path).tests}
    file = path / "results.json" if path.is_dir() else path
    cure = "Give --baseline a result folder, or its results.json."
    try:
        data = json.loads(file.read_bytes())
        check_format(file, data["format"])
        tests = msgspec.convert(data["tests"], list[_StoredTest])
        return {TestAddress(test.mode, test.stage, test.id, test.occurrence): test.outcome for test in tests}
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}. {cure}") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UsageError(f"{file} is not a rocm-ci results.json. {cure}") from error


def compare(results: Results, baseline: Baseline | None, history: History | None) -> Changes | None:
    if baseline is not None:
        changes = _compare(results, "the baseline", lambda test: baseline.get(address(test)))
        present = set(map(address, results.tests))
        changes.vanished = [key for key, was in baseline.items() if key not in present and was != "not-run"]
        return changes
    if history and any(history.recent(test) for test in results.tests):
        # The history outlives deleted tests, so it cannot tell which ones vanished in this run.
        return _compare(
            results, "the history", lambda test: _BY_LETTER.get((history.recent(test) or "")[-1:])
        )
    return None


def _compare(results: Results, source: str, earlier: Callable[[TestResult], str | None]) -> Changes:
    changes = Changes(source)
    for test in results.tests:
        was = earlier(test)
        if test.outcome == "not-run":
            continue
        if test.red:
            (changes.old if was in FAILURES or was == test.outcome else changes.new).append(test)
        elif test.outcome == "skipped":
            if was not in (None, "skipped", "xfailed", "not-run"):
                changes.newly_skipped.append(test)
        elif was in FAILURES and test.outcome in ("passed", "xpassed"):
            changes.fixed.append(test)
    return changes
