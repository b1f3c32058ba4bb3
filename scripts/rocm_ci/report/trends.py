"""What the page shows of the history: the totals of each run, and the flakiest tests."""

import json
import re
from datetime import datetime, timedelta, timezone
from typing import Any

from rocm_ci.results.history import History, PastRun, flake_rate
from rocm_ci.results.model import FAILURES
from rocm_ci.text import one_line
from rocm_ci.triage.report import Report

FLAKIEST = 10
RULE_DAYS = 30
LONGEST_QUOTE = 120

_CHANGING = re.compile(r"0x[0-9a-fA-F]+|\d+\.\d+|\d{4,}|…")  # Addresses, measurements, ids and cuts.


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
    messages = {
        test.id: attempt.message
        for test in report.tests
        if test.id in worst
        for attempt in test.attempts
        if attempt.outcome in FAILURES and attempt.message
    }
    return [
        {
            "id": one_line(name, 2000),
            "rate": rate,
            "place": place,
            "rule": _rule(name, messages.get(name, "")),
        }
        for name, (rate, place) in worst.items()
    ]


def _rule(test_id: str, message: str) -> str:
    steady = (part.strip() for part in _CHANGING.split(message))
    quote = max(steady, key=len)[:LONGEST_QUOTE]
    expires = datetime.now(timezone.utc).date() + timedelta(RULE_DAYS)
    return "\n".join(
        [
            f"- name: {_quoted(one_line(f'Flaky: {test_id}', 200))}",
            f"  test: {_quoted(test_id)}",
            # Without its text, a rule would tolerate any other fault of the test too.
            *([f"  message: {_quoted(quote)}", "  tolerate: true"] if quote else []),
            f"  expires: {expires}",
        ]
    )


def _quoted(text: str) -> str:
    """As a YAML string."""
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)
