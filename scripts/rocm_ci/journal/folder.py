"""Owning a result folder: one writer at a time, no old run left in it, and nobody else's file touched."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rocm_ci.errors import UsageError
from rocm_ci.journal.logs import logs_of
from rocm_ci.journal.reader import read_executions
from rocm_ci.journal.records import JOURNAL, OPENING

REPORTS = ("results.json", "junit.xml", "crashed_tests.jsonl", "summary.md", "report.html", "history.json")


def is_result_folder(path: Path) -> bool:
    return (path / JOURNAL).is_file()


def check_is_result_folder(path: Path) -> None:
    if not is_result_folder(path):
        raise UsageError(f"{path} has no {JOURNAL}. Name a folder that rocm-ci wrote.")


def is_being_written(folder: Path) -> bool:
    try:
        with _opened(folder) as descriptor:
            return not _lock(descriptor, fcntl.LOCK_SH)
    except OSError:
        return False


@contextmanager
def claim(folder: Path, keep: bool = False) -> Iterator[None]:
    """Locks the folder for one writer. Unless `keep`, what an earlier run wrote is removed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot make the folder {folder}: {error.strerror}. Choose another --out."
        ) from error
    with _opened(folder) as descriptor:
        if not _lock(descriptor, fcntl.LOCK_EX):
            time.sleep(0.2)  # `is_being_written` holds the lock for a moment.
            if not _lock(descriptor, fcntl.LOCK_EX):
                raise UsageError(f"another run is writing to {folder}. Wait for it, or choose another --out.")
        if not _is_ours(folder):
            _refuse_strangers(folder)
        elif not keep:
            _clear(folder)
        yield


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_ours(folder: Path) -> bool:
    if not is_result_folder(folder):
        return False
    with (folder / JOURNAL).open("rb") as journal:
        return OPENING.startswith(journal.read(len(OPENING))) or bool(read_executions(folder))


def _refuse_strangers(folder: Path) -> None:
    for name in (JOURNAL, *REPORTS):
        if os.path.lexists(folder / name):
            raise UsageError(
                f"{folder / name} would be overwritten, and no journal says that rocm-ci wrote it. "
                "Move it, or choose another --out."
            )


def _clear(folder: Path) -> None:
    for job in read_executions(folder):
        if logs := logs_of(folder, job.token):
            shutil.rmtree(logs)
    for name in (*REPORTS, JOURNAL):
        (folder / name).unlink(missing_ok=True)
