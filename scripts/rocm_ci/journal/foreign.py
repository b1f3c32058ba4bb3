"""Imports other tools' JUnit files and pytest-abort's crash logs, as one execution of their own."""

import hashlib
import json
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rocm_ci.errors import UsageError
from rocm_ci.journal.folder import is_result_folder
from rocm_ci.journal.imported import ImportedTest, list_cases, occurrences, read_bounded, seconds_from
from rocm_ci.journal.names import junit_names
from rocm_ci.journal.reader import read_executions, read_results
from rocm_ci.journal.records import IMPORTED, Attempt, Execution, Severity, StageStart
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobId
from rocm_ci.text import decode_leniently, one_line
from rocm_ci.words import count

STAGE = "tests"
_CRASH_LOG_SUFFIXES = (".jsonl", ".ndjson")

_Crash = tuple[str, str, str]  # Mode, stage and id.


def import_files(paths: Sequence[Path], out: Path) -> None:
    """Adds the files' tests to `out`, unless it holds them unchanged. An unreadable file is a red problem."""
    earlier = read_executions(out) if is_result_folder(out) else []
    token = f"{IMPORTED}-{_digest(paths)}"
    if any(job.token == token for job in earlier):
        return
    known = _crashes_in(out) if earlier and any(map(_is_crash_log, paths)) else set()
    cases, problems = _read_all(paths, known)
    # With nothing else to report, the empty stage is what says that nothing ran.
    staged = bool(cases) or not (earlier or any(severity == "red" for _, severity in problems))
    journal = Journal(out, Execution(JobId("report", IMPORTED, (STAGE,) if staged else ()), token))
    for message, severity in problems:
        journal.problem("import", message, severity)
    if staged:
        with journal.stage(StageStart(STAGE, IMPORTED)):
            list_cases(journal, keyed := occurrences(cases))
            for key, case in keyed.items():
                for attempt in case.saved(journal.logs, case.id):
                    journal.attempt(key, attempt)
    journal.end()


def _digest(paths: Sequence[Path]) -> str:
    digest = hashlib.blake2b(digest_size=4)
    for path in sorted(path.resolve() for path in paths):
        digest.update(bytes(path))
        with suppress(UsageError):
            digest.update(read_bounded(path) if path.is_file() else b"")
    return digest.hexdigest()


def _is_crash_log(path: Path) -> bool:
    return path.suffix.lower() in _CRASH_LOG_SUFFIXES


def _crashes_in(folder: Path) -> set[_Crash]:
    """The crashes that a result folder holds, which its run's crash log repeats."""
    tests = read_results(folder).tests
    return {(test.mode, test.stage, test.id) for test in tests if test.outcome == "crashed"}


def _read_all(
    paths: Sequence[Path], known: set[_Crash]
) -> tuple[list[ImportedTest], list[tuple[str, Severity]]]:
    from rocm_ci.journal.junit import read_junit  # Slow to import, and a pytest stage needs none.

    cases: list[ImportedTest] = []
    crashes: list[ImportedTest] = []
    problems: list[tuple[str, Severity]] = []
    for path in paths:
        try:
            if _is_crash_log(path):
                found, lines = read_crash_log(path, known)
                crashes += found
                if lines:
                    lost = f"{count(len(lines), 'line')} could not be read"
                    problems.append((f"{path}:{lines[0]}: not a JSON record with a `nodeid`; {lost}.", "red"))
            elif found := read_junit(path):
                cases += found
            else:
                problems.append((f"{path} holds no test cases.", "warning"))
        except UsageError as error:
            problems.append((str(error), "red"))
    return _with_crashes(cases, crashes), problems


def _with_crashes(cases: list[ImportedTest], crashes: list[ImportedTest]) -> list[ImportedTest]:
    """Adds crashes to cases. One that JUnit has too, under its dotted name, is one test, and it crashed."""
    by_name = {junit_names(case.id): case for case in cases} if crashes else {}
    for crash in crashes:
        same = by_name.setdefault(junit_names(crash.id), crash)
        if same is crash:
            cases.append(crash)
        elif same.outcome != "crashed":
            # Its log is kept, since the crash record has none.
            evidence = same.attempts[-1][1]
            same.attempts += [(attempt, f"{text}\n{evidence}".strip()) for attempt, text in crash.attempts]
            same.id, same.path, same.failures = crash.id, crash.path, []
    return cases


def read_crash_log(path: Path, known: Container[_Crash] = ()) -> tuple[list[ImportedTest], list[int]]:
    """The crashes that are not `known`, and the lines that hold no record. A repeated id crashed again."""
    cases: dict[str, ImportedTest] = {}
    unreadable = []
    for number, record in _records(decode_leniently(read_bounded(path))):
        if isinstance(record, dict) and isinstance(node_id := record.get("nodeid"), str) and node_id:
            if (str(record.get("mode")), str(record.get("stage")), node_id) not in known:
                case = cases.setdefault(node_id, ImportedTest(node_id, [], node_id.partition("::")[0]))
                case.attempts.append(_attempt(record))
        else:
            unreadable.append(number)
    return list(cases.values()), unreadable


def _records(text: str) -> Iterator[tuple[int, object]]:
    """A crash log's records, each with its line. A file that was made into one JSON list is read too."""
    if text.lstrip().startswith("[") and isinstance(whole := _parsed(text), list):
        yield from ((1, record) for record in whole)
        return
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        line = line.strip("\ufeff \t\x1a,")
        if line and not line.startswith(("#", "//")):
            yield number, _parsed(line)


def _parsed(text: str) -> object:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _attempt(record: dict[str, object]) -> tuple[Attempt, str]:
    reason = str(record.get("reason") or "The test crashed.")
    gpus = (gpu.strip() for gpu in str(record.get("gpu_id")).split(","))
    signal = record.get("signal")
    attempt = Attempt(
        "crashed",
        seconds_from(record.get("duration")),
        devices=tuple(gpu for gpu in gpus if gpu.isdecimal()),
        signal=one_line(signal, 20) if isinstance(signal, str) else None,
        message=one_line(reason),
    )
    return attempt, reason
