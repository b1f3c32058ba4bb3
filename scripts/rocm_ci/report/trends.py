"""What the page shows of the history: the totals of each run, and the flakiest tests."""

from typing import Any

from rocm_ci.results.history import History, PastRun, flake_rate, id_in, name_of
from rocm_ci.results.model import FAILURES
from rocm_ci.text import one_line
from rocm_ci.triage.changes import address
from rocm_ci.triage.report import Report
from rocm_ci.triage.rule_drafts import suggest_rule_for_flake

FLAKIEST = 10


def trends(report: Report) -> dict[str, Any] | None:
    if not (report.history and report.history.runs):
        return None
    return {
        "runs": [_run(run) for run in (*report.history.runs.values(), PastRun.of(report, 0))],
        "flakiest": _flakiest(report, report.history),
    }


def _run(run: PastRun) -> dict[str, Any]:
    return {
        "date": run.date,
        "commit": (run.commit or "")[:10],
        "tests": run.tests,
        "red": run.red,
        "skipped": run.skipped,
        "gpuHours": run.gpu_hours,
    }


def _flakiest(report: Report, history: History) -> list[dict[str, Any]]:
    """Each test stands once, with the mode and stage in which it is worst."""
    rates = (
        (rate, name, place)
        for place, stage in history.stages.items()
        for name, past in stage.tests.items()
        if ("k" in past.outcomes or "f" in past.outcomes) and (rate := flake_rate(past.outcomes))
    )
    worst: dict[str, tuple[float, tuple[str, str]]] = {}
    for rate, name, place in sorted(rates, key=lambda one: (-one[0], one[1:])):
        worst.setdefault(name, (rate, place))
        if len(worst) == FLAKIEST:
            break
    # A failure that has not come and gone may be another bug, which no rule should be offered for.
    recurring = report.changes.flaky if report.changes else set()
    messages = {
        name_of(test): attempt.message
        for test in report.tests
        if name_of(test) in worst and (test.outcome == "flaky" or address(test) in recurring)
        for attempt in test.attempts
        if attempt.outcome in FAILURES and attempt.message
    }
    return [
        {
            "id": one_line(id_in(name), 2000),
            "rate": rate,
            "place": place,
            "rule": suggest_rule_for_flake(id_in(name), messages.get(name, "")),
        }
        for name, (rate, place) in worst.items()
    ]
