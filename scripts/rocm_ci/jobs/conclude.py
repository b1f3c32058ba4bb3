"""The end of every run and merge: from the journal to the report files."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rocm_ci.journal.history import MAX_TESTS, History
from rocm_ci.journal.model import Problem, Results
from rocm_ci.journal.reader import without_collector
from rocm_ci.processes.parallel import in_parallel, usable_processes
from rocm_ci.report import data, summary
from rocm_ci.report.junit import write_junit
from rocm_ci.report.model import Report
from rocm_ci.report.page import write_page
from rocm_ci.verdict.facts import RunWarning
from rocm_ci.verdict.judge import judge
from rocm_ci.verdict.reference import HISTORY, compared_with

CRASH_LOG_VARIABLE = "PYTEST_ABORT_CRASHED_TESTS_LOG"
_WORTH_FORKING = 100_000  # Tests.


def conclude(
    folder: Path,
    *,
    history: History | None = None,
    sources: Sequence[Path] = (),
    problems: Sequence[Problem] = (),
    directory: Path = Path(),
    cancelled: bool = False,
) -> Report:
    """Judges a result folder, and writes its reports into it.

    Its history.json carries on `history`, or else those of the `sources` that it was made of. Neither bears
    on the verdict. `problems` are those that the journal could not take. A relative crash log lies in
    `directory`. A `cancelled` run has only seconds before it is killed.
    """
    gc.collect()  # What the stages have left is as large as the results will be.
    with without_collector():
        verdict = judge(folder, in_a_hurry=cancelled)
        report = Report.of(verdict, history or earlier_history(verdict.results, sources or [folder]))
        crashes = list(data.crash_records(report))
        if path := os.environ.get(CRASH_LOG_VARIABLE):
            problems = [*problems, *_add_crashes(directory / path, crashes)]
        # Only a merge forks: a test job's memory belongs to its tests.
        forks = bool(sources) and len(report.tests) >= _WORTH_FORKING
        warnings = (*report.warnings, *_history_limit(report))
        report = replace(report, problems=(*report.problems, *problems), warnings=warnings)
        report = _write_files(report, crashes, min(usable_processes(), 3) if forks else 1)
        gc.freeze()  # Or the first collection afterwards, and the one at exit, would scan it all after all.
    return report


def _history_limit(report: Report) -> Iterator[RunWarning]:
    if (size := report.history.size_with(report.results)) > MAX_TESTS:
        yield RunWarning(
            f"The history keeps {MAX_TESTS:,} tests of all modes, so it drops {size - MAX_TESTS:,}. "
            "Those have no durations and no stored results. Give some modes a call of their own, "
            "with another `name`."
        )


def earlier_history(results: Results, sources: Sequence[Path]) -> History:
    """The history from before a run. Its journal has that of its own modes, and a history.json the rest."""
    own = filter(None, (compared_with(job, [HISTORY]) for job in results.jobs))
    stored = next((one for one in map(History.load, sources) if one.holds(results.executions)), History())
    modes = {job.id.mode for job in results.jobs}
    others = (stage for stage in stored.stages.values() if stage.mode not in modes)
    return History.joined([History(others, list(stored.runs.values())[:-1]), *(one.history for one in own)])


def _write_files(report: Report, crashes: list[str], processes: int) -> Report:
    """Writes the reports. If one cannot be written, the run is unsound, and the others say so."""
    writers: dict[str, Callable[[Report, Path], object]] = {
        "results.json": data.write_results,
        "summary.md": lambda report, path: path.write_text(summary.render(report), encoding="utf-8"),
        "junit.xml": write_junit,
        "crashed_tests.jsonl": lambda _, path: path.write_text("".join(crashes), encoding="ascii"),
        "report.html": write_page,
        "history.json": lambda it, path: it.history.updated(it.results, it.run, it.keys).save(path),
    }

    def write_all(names: Sequence[str]) -> dict[str, str]:
        tried = ((name, _replace(report.folder / name, partial(writers[name], report))) for name in names)
        return {name: error for name, error in tried if error}

    shares = in_parallel(write_all, list(writers), processes, least=1)
    if not (errors := {name: error for share in shares for name, error in share.items()}):
        return replace(report, page=report.folder / "report.html")
    message = f"Cannot write {', '.join(errors)} in {report.folder}: {next(iter(errors.values()))}."
    problem = Problem("disk", f"{message} Free some space, or choose another --out.", "unsound")
    report = replace(report, problems=(*report.problems, problem))
    write_all([name for name in writers if name not in errors])
    return report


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


def _add_crashes(path: Path, records: list[str]) -> list[Problem]:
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
        return [Problem("disk", message, "warning")]
    return []
