"""Reads a plain folder of log folders, one for each test, as results."""

import os
from collections.abc import Sequence
from pathlib import Path

from rocm_ci.errors import UsageError
from rocm_ci.journal.junit import NotJunitError, read_junit
from rocm_ci.journal.model import Job, Results, TestResult
from rocm_ci.journal.records import JOURNAL, RED, Attempt, Execution, Failure, Outcome
from rocm_ci.plan import JobId, KnownIssue
from rocm_ci.processes.parallel import in_parallel

ERROR_LOG = "error.txt"
CRASH_MARKER = "CRASH_MARKER"

_Tests = list[tuple[str, Attempt | None]]  # By name. None for one that passed.


def read_log_folders(folder: Path, rules: list[KnownIssue], processes: int) -> Results:
    try:
        with os.scandir(folder) as entries:
            inside = {entry.name: entry.is_dir() for entry in entries if entry.name[0] != "."}
    except OSError as error:
        raise UsageError(
            f"{folder}: {error.strerror}. Name a result folder, or a folder of log folders."
        ) from error
    if _junit_failure(str(folder), inside):
        raise UsageError(f"{folder} holds JUnit files with failures. Read them with `rocm-ci report`.")
    if not (names := sorted(name for name in inside if inside[name])):
        raise UsageError(f"{folder} has no journal.jsonl and no log folders. Name a folder that has either.")

    home = str(folder.resolve())

    def look(share: Sequence[str]) -> dict[str, _Tests]:
        return {name: tests for name in share if (tests := _unless_passed(home, name))}

    failing = {name: tests for share in in_parallel(look, names, processes) for name, tests in share.items()}
    job = Job(Execution(JobId("triage", "logs", ("logs",)), "logs", rules=rules, ended=0.0))
    passed = Attempt("passed")
    attempts = ((test, one or passed) for name in names for test, one in failing.get(name, [(name, None)]))
    tests = [TestResult(name, job, "logs", attempts=[one], outcome=one.outcome) for name, one in attempts]
    if not failing:
        job.warnings.append(f"No folder holds {ERROR_LOG}, {CRASH_MARKER} or a JUnit file with a failure.")
    # From the root, since the user's own links may lead anywhere, as Bazel's do.
    job.tests = tests
    return Results(Path("/"), [job], [job.first], {"logs": []}, {"logs": []}, tests)


def _unless_passed(home: str, name: str) -> _Tests:
    """The folder's own failure, or all the tests below it if one of them failed."""
    folder = f"{home}/{name}"
    try:
        with os.scandir(folder) as entries:
            inside = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
    except OSError as error:
        return [(name, Attempt("error", message=f"Its log folder cannot be read: {error.strerror}."))]
    if log := next((file for file in (ERROR_LOG, CRASH_MARKER) if file in inside), None):
        outcome: Outcome = "crashed" if CRASH_MARKER in inside else "failed"
        return [(name, Attempt(outcome, log=f"{folder}/{log}", files=folder))]
    if JOURNAL in inside:
        raise UsageError(f"{folder} is a result folder. Name it alone, or merge with `rocm-ci report` first.")
    if failure := _junit_failure(folder, inside):
        return [(name, failure)]
    below = [f"{name}/{inner}" for inner in sorted(inside) if inside[inner] and inner[0] != "."]
    found = {inner: _unless_passed(home, inner) for inner in below}
    if not any(found.values()):
        return []
    return [test for inner, tests in found.items() for test in tests or [(inner, None)]]


def _junit_failure(folder: str, inside: dict[str, bool]) -> Attempt | None:
    """The red cases of the folder's JUnit files, as one failure. `inside` says which entries are folders."""
    failures = []
    for name in sorted(name for name in inside if name.endswith(".xml") and not inside[name]):
        try:
            red = [case.attempts[-1][0] for case in read_junit(Path(folder, name)) if case.outcome in RED]
            failures += [Failure("failed", attempt.message, "") for attempt in red]
        except NotJunitError:
            continue
        except UsageError as error:
            failures.append(Failure("error", str(error), ""))
    return Attempt("failed", message=failures[0].message, failures=tuple(failures)) if failures else None
