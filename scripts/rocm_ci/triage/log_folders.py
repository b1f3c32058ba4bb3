"""Reads a plain folder of log folders, one for each test, as results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rocm_ci.errors import UsageError
from rocm_ci.results.identity import JobId
from rocm_ci.results.model import Attempt, Job, Outcome, Results, TestResult
from rocm_ci.triage.parallel import in_parallel

ERROR_LOG = "error.txt"
CRASH_MARKER = "CRASH_MARKER"


def read_log_folders(folder: Path, rules: list[dict[str, Any]], processes: int) -> Results:
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if entry.is_dir() and entry.name[0] != ".")
    except OSError as error:
        raise UsageError(
            f"{folder}: {error.strerror}. Name a result folder, or a folder of log folders."
        ) from error
    if not names:
        raise UsageError(f"{folder} has no journal.jsonl and no log folders. Name a folder that has either.")

    home = str(folder.resolve())

    def look(share: Sequence[str]) -> dict[str, Attempt]:
        return {name: failure for name in share if (failure := _failure(home, name))}

    failures = {name: found for share in in_parallel(look, names, processes) for name, found in share.items()}
    job = Job(JobId("triage", "logs", ("logs",)), "logs", rules=rules, ended=0.0)
    passed = Attempt("passed")
    attempts = ((name, failures.get(name, passed)) for name in names)
    tests = [TestResult(name, job, "logs", attempts=[one], outcome=one.outcome) for name, one in attempts]
    return Results(Path("/"), [job], tests)  # The user's own links may lead anywhere, as Bazel's do.


def _failure(folder: str, name: str) -> Attempt | None:
    try:
        files = os.listdir(f"{folder}/{name}")  # noqa: PTH208 - a Path for each of 50,000 doubles the time.
    except OSError as error:
        return Attempt("error", message=f"Its log folder cannot be read: {error.strerror}.")
    log = next((file for file in (ERROR_LOG, CRASH_MARKER) if file in files), None)
    if log is None:
        return None
    outcome: Outcome = "crashed" if CRASH_MARKER in files else "failed"
    return Attempt(outcome, log=f"{folder}/{name}/{log}", files=f"{folder}/{name}")
