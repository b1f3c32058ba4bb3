"""What the page shows of the history: each run's totals, and the tests that are flaky now."""

from collections.abc import Sequence
from typing import Any

from rocm_ci.causes.rule_drafts import suggest_rule_for_flake
from rocm_ci.journal.history import History
from rocm_ci.journal.model import TestResult
from rocm_ci.journal.past_run import PastRun
from rocm_ci.journal.records import FAILURES
from rocm_ci.journal.stage_history import name_of
from rocm_ci.report.model import Report
from rocm_ci.words import short_commit

FLAKIEST = 10


def trends(report: Report, tests: Sequence[TestResult]) -> dict[str, Any] | None:
    """A flaky test is given by its index in `tests`."""
    if not report.history.runs:
        return None
    return {
        "runs": [_run(run) for run in (*report.history.runs.values(), report.run)],
        "flakiest": _flakiest(report, tests),
    }


def _run(run: PastRun) -> dict[str, Any]:
    return {
        "date": run.date,
        "commit": short_commit(run.commit or ""),
        "complete": run.complete,
        "stoppedBy": run.stopped_by,
        "tests": run.tests,
        "red": run.red,
        "skipped": run.skipped,
        "gpuHours": run.gpu_hours,
    }


def _flakiest(report: Report, tests: Sequence[TestResult]) -> list[dict[str, Any]]:
    """Each test stands once, with the mode and stage in which it is worst."""
    counts = {
        number: found for number, test in enumerate(tests) if (found := _flakiness(report.history, test))
    }
    worst: dict[str, int] = {}
    for number in sorted(counts, key=lambda number: -counts[number][0] / counts[number][1]):
        worst.setdefault(name_of(tests[number]), number)
    return [
        {"test": number, "counts": counts[number], "rule": _rule(report, tests[number])}
        for number in list(worst.values())[:FLAKIEST]
    ]


def _flakiness(history: History, test: TestResult) -> tuple[int, int] | None:
    """In how many runs it was flaky, and how many ran it, this one included. None unless it is flaky now."""
    before = history.recent(test) or ""
    if test.outcome != "flaky" and "k" not in before and "f" not in before:
        return None
    if test.outcome in FAILURES and before.endswith("ff"):  # It is broken, whatever it was before.
        return None
    flaky, runs = history.flakiness((test.mode, test.stage), name_of(test))
    flaky += test.outcome == "flaky"
    return (flaky, runs + (test.outcome not in ("skipped", "not-run"))) if flaky else None


def _rule(report: Report, test: TestResult) -> str:
    """A failure that has not come and gone may be another bug, so its message goes into no rule."""
    recurs = test.outcome == "flaky" or (report.changes and test in report.changes.flaky)
    messages = [one.message for one in test.attempts if recurs and one.outcome in FAILURES and one.message]
    return suggest_rule_for_flake(test.id, messages[-1] if messages else "")
