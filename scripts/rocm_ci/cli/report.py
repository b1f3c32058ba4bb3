"""`rocm-ci report`: merges result folders, JUnit files and crash logs into one report."""

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rocm_ci.cli.flags import DEFAULT_OUT
from rocm_ci.errors import UsageError
from rocm_ci.github.log import choose_display
from rocm_ci.jobs.conclude import conclude
from rocm_ci.results.folder import REPORTS, claim, is_result_folder
from rocm_ci.results.history import History
from rocm_ci.results.importers.files import import_files
from rocm_ci.results.journal import JOURNAL
from rocm_ci.results.merge import mark_as_whole, merge
from rocm_ci.results.reader import read_jobs
from rocm_ci.triage.changes import load_baseline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a result folder (finished or not), a JUnit file, a crashed_tests.jsonl, or a folder of them",
    )
    parser.add_argument("--baseline", type=Path, metavar="RESULTS", help="earlier results to compare with")
    parser.add_argument("--history", type=Path, metavar="F", help="an earlier result folder's history.json")
    parser.add_argument(
        "--out", type=Path, metavar="D", help=f"default: a lone result folder itself, else {DEFAULT_OUT}"
    )


def main(args: argparse.Namespace) -> int:
    lone = len(args.paths) == 1 and _result_folder(args.paths[0])
    out: Path = args.out or lone or DEFAULT_OUT
    # Whatever can be refused is read before `out` is cleared.
    folders, files = _find_inputs(args.paths, out)
    if not folders and not any(file.exists() for file in files):
        fault = "holds no results" if args.paths[0].exists() else "does not exist"
        raise UsageError(f"{args.paths[0]} {fault}. Name a result folder, a JUnit file or a crash log.")
    baseline = load_baseline(args.baseline) if args.baseline else None
    history = History.load(args.history) if args.history else None
    display = choose_display()
    if history and history.fault:
        display.say(f"The history is left out: {history.fault}.")
    in_place = any(folder.resolve() == out.resolve() for folder in folders)
    if not in_place and is_result_folder(out):
        _refuse_to_clear(files, out)
    with claim(out, keep=in_place):
        merge(folders, out)
        if files:
            import_files(files, out)
        if not in_place:
            mark_as_whole(out)
        report = conclude(out, display, expect_all_shards=True, baseline=baseline, history=history)
    return report.exit_code


def _result_folder(path: Path) -> Path | None:
    """A folder's journal or results.json stands for the folder."""
    folder = path.parent if path.name in (JOURNAL, "results.json") else path
    return folder if is_result_folder(folder) else None


def _find_inputs(paths: Sequence[Path], out: Path) -> tuple[list[Path], list[Path]]:
    found = [inner for path in paths for inner in (_search(path, out) if _is_plain_folder(path) else [path])]
    folders = [folder for path in found if (folder := _result_folder(path))]
    for folder in folders:
        read_jobs(folder)  # It refuses a newer format.
    merged = {folder.resolve() for folder in folders}
    files = {
        path.resolve(): path
        for path in found
        if not _result_folder(path) and not (path.name in REPORTS and path.resolve().parent in merged)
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
