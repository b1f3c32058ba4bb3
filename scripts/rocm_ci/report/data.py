"""The reports for programs: `results.json`, and pytest-abort's `crashed_tests.jsonl`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from rocm_ci.journal.history import FORMAT
from rocm_ci.journal.model import Job, Problem, TestResult
from rocm_ci.journal.records import FAILURES, Attempt, Execution, to_json
from rocm_ci.report.model import Report
from rocm_ci.report.reproduce import reproduce
from rocm_ci.verdict.changes import Changes
from rocm_ci.verdict.failures import Cause
from rocm_ci.verdict.lost_tests import Vanished
from rocm_ci.verdict.policy import Disposition
from rocm_ci.verdict.warnings import used_cpu_slots

Json = dict[str, Any]

_BATCH = 1000
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def write_results(report: Report, path: Path) -> None:
    """Writes results.json, a batch of tests at a time, so that memory does not grow with them."""
    head = {
        "format": FORMAT,
        "verdict": report.status,
        "totals": report.totals,
        "simulated": any(execution.simulated for execution in report.results.executions),
        "partial": report.results.partial,
        "caveats": report.warning_lines,
        "problems": [_problem(problem) for problem in report.problems],
        "notices": [{"message": note.message, **_origin(note.job, note.stage)} for note in report.notes],
        "causes": [_cause(cause) for cause in report.causes],
        "compared_with": report.changes and report.changes.commit,
        "changes": report.changes and _changes(report, report.changes),
        "gpu_seconds": report.gpu_seconds,
        **rule_upkeep(report),
        "run": to_builtins(report.run),
        "jobs": [_execution(report, execution) for execution in report.results.executions],
    }
    with path.open("w", encoding="ascii") as file:
        file.writelines(
            f"{',' if rank else '{'}{_encode(key)}:{_encode(head[key])}\n" for rank, key in enumerate(head)
        )
        file.write(',"tests":[')
        for start in range(0, len(report.tests), _BATCH):
            batch = [_line(_test(report, test)) for test in report.tests[start : start + _BATCH]]
            file.write(("," if start else "") + "\n" + ",\n".join(batch))
        file.write("\n]}\n")


def _line(entry: Json) -> str:
    """One test as JSON in ASCII. msgspec is several times quicker than `json`, but cannot escape."""
    line = to_json(entry)
    return line.decode() if line.isascii() else _encode(entry)


def _test(report: Report, test: TestResult) -> Json:
    entry: Json = {
        "id": test.id,
        "mode": test.job.id.mode,
        "stage": test.stage,
        "outcome": test.outcome,
        "cause": report.cause_names.get(test),
        "attempts": [_attempt(attempt) for attempt in test.attempts],
    }
    if test.occurrence:
        entry["occurrence"] = test.occurrence
    if key := report.keys.get(test):
        entry["cause_key"] = key
    if report.changes and (since := report.changes.since.get(test)):
        entry["since"] = {
            "last_good": since.last_good and since.last_good.commit,
            "first_bad": since.first_bad and since.first_bad.commit,
        }
    if entry["cause"] and report.is_tolerated(test):
        entry["tolerated"] = True
    if found := test.finding:
        entry["finding"] = {"kind": found.kind, "message": found.message, "excused": found.explained}
        entry["finding"] |= {"neighbours": found.neighbours, "predecessors": found.predecessors}
    if report.changes and entry["cause"]:
        entry["new"] = test in report.new
        if test.job.first.base and (previous := report.changes.previous.get(test)):
            entry["on_base"] = {
                "outcome": previous.outcome,
                "stored": previous.outcome != "unknown" and not previous.tried,
            }
            if previous.tried:
                entry["on_base"] |= {"attempts": previous.tried.outcomes, "log": previous.tried.log}
    if rate := report.history.flake_rate(test):
        entry["flake_rate"] = round(rate, 3)
    return entry


def _attempt(attempt: Attempt) -> Json:
    entry: Json = {
        "outcome": attempt.outcome,
        "seconds": attempt.seconds,
        "devices": attempt.devices,
        "signal": attempt.signal,
        "message": attempt.message,
        "log": attempt.log,
    }
    if attempt.outcome in FAILURES or attempt.properties or attempt.experiment:
        for name in ("phase", "files", "location", "properties", "shortened", "experiment", "bystander"):
            if value := getattr(attempt, name):
                entry[name] = value
    if attempt.outcome not in ("passed", "skipped", "not-run") and not attempt.ran_body:
        entry["never_ran"] = True
    if attempt.lazy:
        entry["lazy"] = True
    return entry


def _origin(job: Job | None, stage: str | None) -> Json:
    return {"mode": job and job.id.mode, "stage": stage}


def _problem(problem: Problem) -> Json:
    return {
        "message": problem.message,
        "code": problem.code,
        "red": problem.red,
        "severity": problem.severity,
        "log": problem.log,
        **_origin(problem.job, problem.stage),
    }


def cause_summary(cause: Cause) -> Json:
    return {
        "name": cause.name,
        "kind": cause.kind,
        "issue": cause.issue,
        "count": len(cause.tests),
        "owner": cause.owner,
        "known": cause.known,
        "tolerated": cause.disposition is Disposition.KNOWN_ISSUE,
        "new": cause.new,
        "where": cause.where,
        "advice": cause.advice,
        "lines": cause.lines,
        "rule": cause.rule,
    }


def _cause(cause: Cause) -> Json:
    return {**cause_summary(cause), "reproduce": reproduce(cause.tests[0])}


def rule_upkeep(report: Report) -> Json:
    passing = [{**_place(test), "rule": rule} for test, rule in report.tolerated_but_passing]
    return {"unused_rules": report.unused_rules, "tolerated_but_passing": passing}


def _place(test: TestResult | Vanished) -> Json:
    return {"id": test.id, "mode": test.mode, "stage": test.stage}


def _changes(report: Report, changes: Changes) -> Json:
    lists: dict[str, Sequence[TestResult | Vanished]] = {"new": changes.new, "fixed": changes.fixed}
    lists |= {"vanished": report.vanished, "newly_skipped": changes.newly_skipped}
    return {name: list(map(_place, tests)) for name, tests in lists.items()}


def _execution(report: Report, execution: Execution) -> Json:
    facts = ("commit", "image", "host", "arch", "simulated", "allow_failure", "started", "ended")
    return {
        **asdict(execution.id),
        "shard": execution.id.shard and str(execution.id.shard),
        "rerun": bool(execution.continues),
        "cpu_slots": used_cpu_slots(report.results, execution),
        "labels": [one.message for one in report.warnings if one.job and one.job.first is execution],
        **{name: getattr(execution, name) for name in facts},
    }


def crash_records(report: Report) -> Iterator[str]:
    """One line for each crashed test, with pytest-abort's fields and a few more."""
    for test in report.tests:
        if test.outcome == "crashed" and (attempt := test.decisive):
            moment = attempt.started + attempt.seconds if attempt.started else test.job.first.started
            crashed_at = datetime.fromtimestamp(moment, timezone.utc).isoformat()
            parts = test.id.partition("[")[0].split("::")
            record = {
                "nodeid": test.id,
                "test_name": test.id,
                "test_class": parts[1] if len(parts) > 1 else "UnknownClass",
                "reason": attempt.message or "The test crashed.",
                "crash_time": crashed_at,
                "duration": attempt.seconds,
                "gpu_id": ",".join(attempt.devices) or "unknown",
                "pid": str(attempt.pid or "unknown"),
                "source": "rocm-ci",
                "logged_at": crashed_at,
                "signal": attempt.signal,
                "mode": test.mode,
                "stage": test.stage,
                "simulated": test.job.first.simulated,
            }
            yield json.dumps(record) + "\n"
