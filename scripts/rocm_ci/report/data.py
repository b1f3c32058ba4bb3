"""The reports for programs: `results.json`, and pytest-abort's `crashed_tests.jsonl`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime, timezone
from functools import lru_cache
from json.encoder import encode_basestring_ascii as _string
from pathlib import Path
from typing import Any

from rocm_ci.report.reproduce import reproduce
from rocm_ci.results.history import PastRun
from rocm_ci.results.model import FAILURES, FORMAT, Attempt, Execution, Job, Problem, TestResult
from rocm_ci.triage.advice import used_cpu_slots
from rocm_ci.triage.causes import Cause
from rocm_ci.triage.changes import Changes, TestAddress, address
from rocm_ci.triage.report import Report

Json = dict[str, Any]

_BATCH = 1000
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def write_results(report: Report, path: Path) -> None:
    """Writes results.json, a batch of tests at a time, so that memory does not grow with them."""
    head = {
        "format": FORMAT,
        "verdict": report.verdict,
        "totals": report.totals,
        "simulated": report.simulated,
        "partial": report.partial,
        "caveats": report.caveats,
        "problems": [_problem(problem) for problem in report.problems],
        "notices": [
            {"message": notice.message, **_origin(notice.job, notice.stage)} for notice in report.notices
        ],
        "causes": [_cause(cause) for cause in report.causes],
        "changes": report.changes and _changes(report.changes),
        "gpu_seconds": report.gpu_time and report.gpu_time.seconds,
        **rule_upkeep(report),
        "run": vars(PastRun.of(report, 0)),
        "jobs": [_execution(execution) for execution in report.executions],
    }
    new = set(map(id, report.changes.new)) if report.changes else None
    with path.open("w", encoding="ascii") as file:
        file.writelines(
            f"{',' if rank else '{'}{_encode(key)}:{_encode(head[key])}\n" for rank, key in enumerate(head)
        )
        file.write(',"tests":[')
        for start in range(0, len(report.tests), _BATCH):
            batch = [
                _plain(report, test) or _encode(_test(report, test, new))
                for test in report.tests[start : start + _BATCH]
            ]
            file.write(("," if start else "") + "\n" + ",\n".join(batch))
        file.write("\n]}\n")


def _plain(report: Report, test: TestResult) -> str | None:
    """`_test`, encoded, for the many that have nothing to add. It takes a third of the time."""
    if len(test.attempts) != 1 or test.cause or test.occurrence or test.finding:
        return None
    attempt = test.attempts[0]
    if attempt.log or attempt.signal or attempt.properties or attempt.experiment or attempt.lazy:
        return None
    if report.history and report.flake_rate(test):
        return None
    before, after = _around(test.job.id.mode, test.stage, test.outcome, attempt.devices)
    message = _string(attempt.message)
    return f'{{"id":{_string(test.id)}{before}{attempt.seconds!r}{after}{message},"log":null}}]}}'


@lru_cache(maxsize=1024)
def _around(mode: str, stage: str, outcome: str, devices: tuple[str, ...]) -> tuple[str, str]:
    """What stands before and after the seconds."""
    return (
        f',"mode":{_string(mode)},"stage":{_string(stage)},"outcome":"{outcome}","cause":null,'
        f'"attempts":[{{"outcome":"{outcome}","seconds":',
        f',"devices":{_encode(devices)},"signal":null,"message":',
    )


def _test(report: Report, test: TestResult, new: set[int] | None) -> Json:
    entry: Json = {
        "id": test.id,
        "mode": test.job.id.mode,
        "stage": test.stage,
        "outcome": test.outcome,
        "cause": test.cause,
        "attempts": [_attempt(attempt) for attempt in test.attempts],
    }
    if test.occurrence:
        entry["occurrence"] = test.occurrence
    if test.cause_key:
        entry["cause_key"] = test.cause_key
    if report.changes and (since := report.changes.since.get(address(test))):
        entry["since"] = {name: run and run.commit for name, run in since._asdict().items()}
    if test.tolerated:
        entry["tolerated"] = True
    if test.finding:
        entry["finding"] = asdict(test.finding)
    if new is not None and test.cause:
        entry["new"] = id(test) in new
    if report.history and (rate := report.flake_rate(test)):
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
    if attempt.lazy:
        entry["lazy"] = True
    return entry


def _origin(job: Job | None, stage: str | None) -> Json:
    return {"mode": job and job.id.mode, "stage": stage}


def _problem(problem: Problem) -> Json:
    return {
        "message": problem.message,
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
        "tolerated": cause.tolerated,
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


def _place(test: TestResult | TestAddress) -> Json:
    return {"id": test.id, "mode": test.mode, "stage": test.stage}


def _changes(changes: Changes) -> Json:
    names = ("new", "fixed", "vanished", "newly_skipped")
    return {name: [_place(test) for test in getattr(changes, name)] for name in names}


def _execution(job: Execution) -> Json:
    facts = ("commit", "image", "host", "arch", "simulated", "labels", "allow_failure", "started", "ended")
    return {
        **asdict(job.id),
        "shard": job.id.shard and str(job.id.shard),
        "rerun": bool(job.continues),
        "cpu_slots": used_cpu_slots(job),
        **{name: getattr(job, name) for name in facts},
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
