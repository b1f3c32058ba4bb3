"""Combines result folders, JUnit files and crash logs into one result folder."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rocm_ci.errors import UsageError
from rocm_ci.jobs.conclude import conclude
from rocm_ci.jobs.judge import own_history
from rocm_ci.results.folder import REPORTS, claim, is_result_folder
from rocm_ci.results.history import History
from rocm_ci.results.importers.files import import_files
from rocm_ci.results.journal import JOURNAL
from rocm_ci.results.merge import mark_as_whole, merge
from rocm_ci.results.reader import read_executions
from rocm_ci.triage.changes import Baseline, Gate
from rocm_ci.triage.report import Report


def combine(
    paths: Sequence[Path], out: Path, baseline: Baseline | None, history: History | None, gate: Gate
) -> Report:
    """Reports all that `paths` hold as one whole. What can be refused is read before `out` is cleared."""
    folders, files = _find_inputs(paths, out)
    if not folders and not any(file.exists() for file in files):
        fault = "holds no results" if paths[0].exists() else "does not exist"
        raise UsageError(f"{paths[0]} {fault}. Name a result folder, a JUnit file or a crash log.")
    if folders and not (history or baseline):
        history = own_history(folders[0], gate)
    in_place = any(folder.resolve() == out.resolve() for folder in folders)
    if not in_place and is_result_folder(out):
        _refuse_to_clear(files, out)
    with claim(out, keep=in_place):
        merge(folders, out)
        if files:
            import_files(files, out)
        if not in_place:
            mark_as_whole(out)
        return conclude(out, all_shards=True, baseline=baseline, history=history, gate=gate)


def result_folder_at(path: Path) -> Path | None:
    """The result folder that a path names. Its journal or results.json stands for it."""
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
