"""Tells a person's uncommitted edits from the files that runs write, so that a rerun knows what it tests."""

import hashlib
import os
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rocm_ci.errors import UnsoundError
from rocm_ci.git import ask_git, uncommitted
from rocm_ci.journal.folder import REPORTS
from rocm_ci.journal.logs import logs_of
from rocm_ci.journal.model import Results
from rocm_ci.journal.records import JOURNAL, UNTRACKED, Execution, Written
from rocm_ci.journal.writer import Journal
from rocm_ci.text import Scrubber

_READ_LIMIT = 2**20  # A larger untracked file goes by its size and time.
_CROWD = 1000  # An untracked folder of more files, such as a build's, counts as one.
_PULSE = "running-at"
_PULSE_SECONDS = 0.2
_RESULTS = {JOURNAL, *REPORTS, "logs", "wheels"}


def read_edits(root: Path, scrub: Scrubber) -> dict[str, str] | None:
    """A digest for each file that differs from the commit. None where git cannot tell."""
    try:
        return {scrub(name): digest for name, digest in _digests(root)} if (root / ".git").exists() else None
    except UnsoundError:
        return None


def _digests(root: Path) -> Iterator[tuple[str, str]]:
    tracked, untracked = uncommitted(root)
    result_folders = [
        name.removesuffix(JOURNAL)
        for name in [*tracked, *(name for names in untracked.values() for name in names)]
        if name.rpartition("/")[2] == JOURNAL
    ]
    ours = tuple(f"{folder}{name}/" for folder in result_folders for name in _RESULTS)

    def counted(names: Iterable[str]) -> list[str]:
        return [one for one in names if not f"{one}/".startswith(ours) and "__pycache__/" not in one]

    files = [(name, "") for name in counted(tracked)]
    for folder, inside in untracked.items():
        if len(names := counted(inside)) > _CROWD:
            yield folder, UNTRACKED + _hash("".join(name + _stamp(f"{root}/{name}") for name in names))
        else:
            files += [(name, UNTRACKED) for name in names]
    for name, mark in files:
        if (name.endswith("/") or not mark) and os.path.lexists(root / name / ".git"):  # A submodule.
            yield name, mark + ask_git(root / name, "rev-parse", "HEAD")
            yield from ((f"{name.rstrip('/')}/{inner}", digest) for inner, digest in _digests(root / name))
        else:
            yield name, mark + _digest(root / name, bool(mark))


def _digest(path: Path, is_untracked: bool) -> str:
    with suppress(OSError):
        facts = path.lstat()
        if stat.S_ISLNK(facts.st_mode):
            return _hash(str(path.readlink()))
        if stat.S_ISREG(facts.st_mode) and not (is_untracked and facts.st_size > _READ_LIMIT):
            digest = hashlib.sha256(b"x" if facts.st_mode & stat.S_IXUSR else b"-")
            with path.open("rb") as file:
                while block := file.read(_READ_LIMIT):
                    digest.update(block)
            return digest.hexdigest()[:16]
    return _hash(_stamp(path))


def _stamp(path: str | Path) -> str:
    try:
        facts = os.lstat(path)
    except OSError:
        return "gone"
    return f"{facts.st_size} {facts.st_mtime_ns}"


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


@contextmanager
def recording_writes(journal: Journal, later: Collection[Path]) -> Iterator[None]:
    """Journals the files that change meanwhile. `later` are those that the reports will be written to."""
    execution, root = journal.execution, Path(journal.execution.repository)
    if (before := execution.edits) is None:
        yield
        return
    with _pulse(journal):
        yield
        if (after := read_edits(root, journal.scrub)) is not None:
            files = {
                name: after.get(name, "")
                for name in sorted({*before, *after})
                if before.get(name) != after.get(name)
                or (after[name].startswith(UNTRACKED) and _is_touched(root / name, execution.started))
            }
            files |= {os.path.relpath(path.resolve(), root): UNTRACKED for path in later}
            if files:
                journal.write(Written(files))
                execution.written = files


@contextmanager
def _pulse(journal: Journal) -> Iterator[None]:
    """Keeps the time in a file. A run that is killed leaves it, and so tells until when it could write."""
    done, home = threading.Event(), journal.folder / "logs" / journal.execution.token

    def beat() -> None:
        with suppress(OSError):
            home.mkdir(exist_ok=True)
            with (home / _PULSE).open("wb", buffering=0) as file:
                while os.pwrite(file.fileno(), b"%.3f" % time.time(), 0) and not done.wait(_PULSE_SECONDS):
                    pass

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    with suppress(OSError):
        (home / _PULSE).unlink()
        home.rmdir()


def edited_since(earlier: Execution, rerun: Execution, results: Results) -> list[str]:
    """The files that differ between two executions, without those that any run in `results` wrote."""
    before, now, root = earlier.edits, rerun.edits, Path(rerun.repository)
    if before is None:
        return []
    if now is None:
        return ["files that git could not list"]
    spans = [(one.started, end) for one in results.executions if (end := _killed_at(results.folder, one))]

    def is_written(name: str) -> bool:
        left = {one.written[name] for one in results.executions if name in one.written}
        # What a run left in a tracked file may have been edited since. A fresh checkout has none of it.
        if any(digest.startswith(UNTRACKED) or now.get(name, digest) == digest for digest in left):
            return True
        # Only a new file gets the benefit of the time since the last beat.
        slack = 2 * _PULSE_SECONDS if name not in before and now[name].startswith(UNTRACKED) else 0
        return _is_our_output(root / name) or any(
            start <= _changed_at(root / name) <= end + slack for start, end in spans
        )

    # `git add` changes no file.
    old, new = ({name: one.lstrip(UNTRACKED) for name, one in edits.items()} for edits in (before, now))
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name) and not is_written(name))


def _is_touched(path: Path, since: float) -> bool:
    """Whether a run wrote this file again, though perhaps with what an earlier run had left there."""
    with suppress(OSError):
        return path.lstat().st_mtime > since or _is_our_output(path)
    return False


def _killed_at(folder: Path, execution: Execution) -> float | None:
    logs = logs_of(folder, execution.token)
    with suppress(OSError, ValueError):
        return float((logs / _PULSE).read_bytes()) if logs and (logs / _PULSE).is_file() else None
    return None


def _changed_at(path: Path) -> float:
    """When a file or its folder's contents last changed. For one that is gone, the folder above tells."""
    with suppress(OSError):
        return next(one for one in (path, *path.parents) if os.path.lexists(one)).lstat().st_ctime
    return 0


def _is_our_output(path: Path) -> bool:
    """Whether the shell made this file for us, as in `rocm-ci rerun out > rerun.txt`."""
    with suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))
    return False
