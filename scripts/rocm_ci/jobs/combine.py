"""Combines result folders, JUnit files and crash logs into one result folder, and reads a baseline for it."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct, convert
from msgspec.structs import replace

from rocm_ci.errors import UsageError
from rocm_ci.jobs.conclude import conclude
from rocm_ci.journal.folder import REPORTS, claim, is_result_folder
from rocm_ci.journal.foreign import import_files
from rocm_ci.journal.history import FORMAT, History
from rocm_ci.journal.merge import compare_with_history, mark_as_whole, merge, record_comparison
from rocm_ci.journal.past_run import PastRun
from rocm_ci.journal.reader import DAMAGE, check_format, read_executions
from rocm_ci.journal.records import JOURNAL
from rocm_ci.journal.stage_history import LETTERS, FailingSince, StageHistory, TestHistory, name_in_history
from rocm_ci.plan import VerdictSettings
from rocm_ci.report.model import Report
from rocm_ci.verdict.judge import judge
from rocm_ci.verdict.reference import BASELINE
from rocm_ci.words import natural_order


def combine(
    paths: Sequence[Path],
    out: Path,
    baseline: History | None = None,
    history: History | None = None,
    settings: VerdictSettings | None = None,
) -> Report:
    """Reports all that `paths` hold as one whole. What can be refused is read before `out` is cleared."""
    # They are put in an order of their own, so that the order given never matters.
    folders, files = _find_inputs(sorted(paths, key=lambda path: natural_order(str(path.resolve()))), out)
    if not folders and not any(file.exists() for file in files):
        error = "holds no results" if paths[0].exists() else "does not exist"
        raise UsageError(f"{paths[0]} {error}. Name a result folder, a JUnit file or a crash log.")
    in_place = any(folder.resolve() == out.resolve() for folder in folders)
    if not in_place and is_result_folder(out):
        _refuse_to_clear(files, out)
    with claim(out, keep=in_place):
        merge(folders, out)
        if files:
            import_files(files, out)
        history = compare_with_history(out, history)
        record_comparison(out, baseline, BASELINE, settings)
        mark_as_whole(out, lasting=not in_place)
        return conclude(out, history=history, sources=folders or [out])


class _StoredTest(Struct):
    mode: str
    stage: str
    id: str
    outcome: str
    occurrence: int = 0
    cause_key: str | None = None


class _StoredResults(Struct):
    format: int
    tests: list[_StoredTest]
    run: PastRun | None = None


def load_baseline(path: Path) -> History:
    """An earlier run as a history of its own, from its result folder or from its results.json alone."""
    if is_result_folder(path):
        verdict = judge(path)
        run, keys = verdict.run, verdict.keys
        tests = [
            _StoredTest(test.mode, test.stage, test.id, test.outcome, test.occurrence, keys.get(test))
            for test in verdict.results.tests
        ]
    else:
        stored = _read_results_file(path / "results.json" if path.is_dir() else path)
        run, tests = stored.run or PastRun(0, "", None, 0, {}), stored.tests
    stages: dict[tuple[str, str], StageHistory] = {}
    for test in (test for test in tests if test.outcome != "not-run"):
        stage = stages.setdefault(
            (test.mode, test.stage), StageHistory(test.mode, test.stage, runs=[1], unsure={}, recent=[1])
        )
        letter = "s" if test.outcome == "xfailed" else LETTERS.get(test.outcome, "f")
        stage.tests[name := name_in_history(test.id, test.occurrence)] = TestHistory(None, letter)
        if test.cause_key:
            stage.causes[name] = [test.cause_key]
        if letter == "f":
            stage.failing[name] = FailingSince(None, 1)
    return History(stages.values(), [replace(run, number=1)])


def _read_results_file(file: Path) -> _StoredResults:
    cure = "Give --baseline a result folder, or its results.json."
    try:
        data = json.loads(file.read_bytes())
        check_format(file, data["format"], FORMAT)
        return convert(data, _StoredResults)
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}. {cure}") from error
    except DAMAGE as error:
        raise UsageError(f"{file} is not a rocm-ci results.json. {cure}") from error


def result_folder_at(path: Path) -> Path | None:
    """The result folder that a path names. Its journal or results.json names it too."""
    folder = path.parent if path.name in (JOURNAL, "results.json") else path
    return folder if is_result_folder(folder) else None


def _find_inputs(paths: Sequence[Path], out: Path) -> tuple[list[Path], list[Path]]:
    found = [inner for path in paths for inner in (_search(path, out) if _is_plain_folder(path) else [path])]
    folders = [folder for path in found if (folder := result_folder_at(path))]
    for folder in folders:
        read_executions(folder)  # It refuses a newer format.
    merged = {folder.resolve() for folder in folders}
    files = {
        path.resolve(): path
        for path in found
        if not result_folder_at(path) and not (path.name in REPORTS and path.resolve().parent in merged)
    }
    return folders, list(files.values())


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not is_result_folder(path)


def _search(top: Path, out: Path) -> list[Path]:
    """Result folders, as downloaded artifacts are, and the files of other tools beside them."""
    return list(_walk(top, out.resolve())) or [top / JOURNAL]  # What delivered nothing is missing, and red.


def _walk(top: Path, out: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(top):
        folder = Path(root)
        if JOURNAL in names:
            folders.clear()
            if folder.resolve() != out:
                yield folder
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (folder / name for name in sorted(names) if name.endswith((".xml", "crashed_tests.jsonl")))


def _refuse_to_clear(files: list[Path], out: Path) -> None:
    for file in files:
        if file.name in REPORTS and file.resolve().parent == out.resolve():
            raise UsageError(f"{file} would be overwritten by its own report. Choose another --out.")
