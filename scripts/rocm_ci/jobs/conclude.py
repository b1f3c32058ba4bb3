"""The end of every run and merge: from the journal to the report files."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from rocm_ci.jobs.judge import judge
from rocm_ci.report import data, markdown
from rocm_ci.report.junit import write_junit
from rocm_ci.report.page import write_page
from rocm_ci.results.history import History
from rocm_ci.results.journal import JOURNAL
from rocm_ci.results.model import Problem
from rocm_ci.triage.changes import Baseline, Gate
from rocm_ci.triage.parallel import in_parallel, usable_processes
from rocm_ci.triage.report import Report

CRASH_LOG_VARIABLE = "PYTEST_ABORT_CRASHED_TESTS_LOG"
_WORTH_FORKING = 100_000  # Tests.


def conclude(
    folder: Path,
    *,
    all_shards: bool = False,
    baseline: Baseline | None = None,
    history: History | None = None,
    gate: Gate = Gate(),  # noqa: B008 - It is a tuple.
    problems: Sequence[Problem] = (),
    directory: Path = Path(),
) -> Report:
    """Judges a result folder, and writes its reports into it.

    `problems` are those that the journal could not take. A relative crash log lies in `directory`.
    """
    with _without_collector():
        report = judge(folder, all_shards=all_shards, baseline=baseline, history=history, gate=gate)
        report.problems += problems
        crashes = list(data.crash_records(report))
        if path := os.environ.get(CRASH_LOG_VARIABLE):
            _add_crashes(report, directory / path, crashes)
        # Only a merge forks: a test job's memory belongs to its tests.
        forks = all_shards and len(report.tests) >= _WORTH_FORKING
        if _write_files(report, crashes, min(usable_processes(), 3) if forks else 1):
            report.page = folder / "report.html"
    return report


@contextmanager
def _without_collector() -> Iterator[None]:
    """Pauses garbage collection: results hold no garbage, and scanning them takes as long as the work."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Or the first collection afterwards, and the one at exit, would scan them after all.
        if collecting:
            gc.enable()


def _write_files(report: Report, crashes: list[str], processes: int) -> bool:
    """Writes the reports, and says whether all were written. None gives a better verdict than that."""
    writers: dict[str, Callable[[Path], object]] = {
        "results.json": partial(data.write_results, report),
        "summary.md": lambda path: path.write_text(markdown.render(report), encoding="utf-8"),
        "junit.xml": partial(write_junit, report.tests, report.problems, report.folder, notes=report.caveats),
        "crashed_tests.jsonl": lambda path: path.write_text("".join(crashes), encoding="ascii"),
        "report.html": partial(write_page, report),
    }
    if report.history or not _history_is_current(report.folder):
        writers["history.json"] = lambda path: (
            (report.history or History.load(None)).updated(report).save(path)
        )

    def write_all(names: Sequence[str]) -> dict[str, str]:
        return {name: fault for name in names if (fault := _replace(report.folder / name, writers[name]))}

    shares = in_parallel(write_all, list(writers), processes, least=1)
    faults = {name: fault for share in shares for name, fault in share.items()}
    if faults:
        message = f"Cannot write {', '.join(faults)} in {report.folder}: {next(iter(faults.values()))}."
        report.problems.append(Problem(f"{message} Free some space, or choose another --out.", "unsound"))
        write_all([name for name in writers if name not in faults])
    return not faults


def _history_is_current(folder: Path) -> bool:
    """Whether history.json is up to date. Writing it anew would forget the earlier runs that it knows."""
    with suppress(OSError):
        return (folder / "history.json").stat().st_mtime_ns >= (folder / JOURNAL).stat().st_mtime_ns
    return False


def _replace(path: Path, write: Callable[[Path], object]) -> str | None:
    """Writes a file whole or not at all, and returns why it could not be written."""
    draft = path.with_name(f".{path.name}.rocm-ci-draft")
    try:
        draft.unlink(missing_ok=True)
        write(draft)
        draft.replace(path)
    except OSError as error:
        for leftover in (draft, path):
            with suppress(OSError):
                leftover.unlink()
        return error.strerror or str(error)
    return None


def _add_crashes(report: Report, path: Path, records: list[str]) -> None:
    """Appends crashes to the crash log, as pytest-abort does, since several runs may share the file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+", encoding="utf-8", errors="replace") as file:
            file.seek(0)
            lines = file.readlines()
            there = set(lines)
            if lines and not lines[-1].endswith("\n"):
                file.write("\n")
            file.writelines(record for record in records if record not in there)
    except OSError as error:
        message = f"Cannot write {path}, which {CRASH_LOG_VARIABLE} names: {error.strerror or error}."
        report.problems.append(Problem(message, "warning"))
