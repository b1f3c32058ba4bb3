"""Keeps the evidence of one execution under `logs/`, scrubbed and within a budget."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from rocm_ci.errors import UnsoundError
from rocm_ci.journal.records import Failure
from rocm_ci.text import LOG_LIMIT, Scrubber, clip, printable
from rocm_ci.words import natural_order, slug

LOGS_BUDGET = 48 * 2**20  # Past it, each further log is cut to SHORT_LOG_LIMIT.
SHORT_LOG_LIMIT = 8 * 1024
FILES_BUDGET = 32 * 2**20
FILE_LIMIT = 4 * 2**20
FILES_PER_TEST = 50
FAILURES_PER_ATTEMPT = 1000
GPU_CORE = "gpucore."  # The process's id follows.
CORES_BUDGET = 256 * 2**20
LEFT_OUT = "rocm-ci-left-out.txt"


def evidence_path(folder: Path, relative: str | None) -> Path | None:
    """Where a journal's `log` or `files` lies. A journal may be a stranger's, so it must stay inside."""
    if not relative or "\0" in relative:
        return None
    path = Path(os.path.realpath(folder / relative))
    return path if path.is_relative_to(os.path.realpath(folder)) and path.exists() else None


def logs_of(folder: Path, token: str) -> Path | None:
    """The folder with one execution's logs, if it has any."""
    if slug(token) != token:
        return None
    path = folder / "logs" / token
    return path if path.is_dir() and not path.is_symlink() and not path.parent.is_symlink() else None


def cannot_write(path: Path, error: OSError) -> UnsoundError:
    message = f"cannot write {path}: {error.strerror}. Free some space, or choose another --out."
    return UnsoundError(message, code="disk")


class LogStore:
    def __init__(self, folder: Path, token: str, scrub: Scrubber) -> None:
        self._folder = folder
        self._home = f"logs/{token}"
        self.artifacts = f"{self._home}/artifacts"
        self._scrub = scrub
        self._entries = 0
        self._log_bytes = 0
        self._file_bytes = 0
        self._core_bytes = 0
        (folder / "logs").mkdir(exist_ok=True)

    def save(self, name: str, text: str) -> str:
        """Saves a log, and returns its path relative to the result folder."""
        limit = LOG_LIMIT if self._log_bytes < LOGS_BUDGET else SHORT_LOG_LIMIT
        data = clip(self._scrub(printable(text)), limit).encode()
        self._log_bytes += len(data)
        relative = f"{self._new_entry(name)}.log"
        self._write(relative, data)
        return relative

    def append(self, relative: str, text: str) -> None:
        """Adds to a log that `save` returned."""
        self._write(relative, (self._folder / relative).read_bytes() + self._scrub(printable(text)).encode())

    def save_failures(self, name: str, failures: Sequence[tuple[Failure, str]]) -> tuple[Failure, ...]:
        """Gives each failure its text as a log of its own."""
        times = Counter((one.outcome, one.message, text, one.part) for one, text in failures)
        distinct = list({(one.outcome, one.message, text, one.part): one for one, text in failures}.items())
        saved = [
            replace(one, log=self.save(name, text) if text and text != one.message else "", times=times[key])
            for key, one in distinct[:FAILURES_PER_ATTEMPT]
            for text in key[2:3]
        ]
        lost = Counter(one.outcome for key, one in distinct[FAILURES_PER_ATTEMPT:] for _ in range(times[key]))
        more = "It had more failures than are kept."
        return (*saved, *(Failure(outcome, more, "", times=lost[outcome]) for outcome in sorted(lost)))

    def keep_files(self, name: str, source: Path) -> str | None:
        """Copies what a test left behind, the last-numbered files first, since rules read those."""
        files = [path for path in source.rglob("*") if path.is_file() and not path.is_symlink()]
        if not files:
            return None
        relative = f"{self._new_entry(name)}.files"
        left_out = []
        for rank, path in enumerate(sorted(files, key=lambda file: natural_order(str(file)), reverse=True)):
            inner = self._safe(path.relative_to(source))
            if path.name.startswith(GPU_CORE):
                if not self._keep_core(path, f"{relative}/{inner}"):
                    left_out.append(inner)
                continue
            data = self._read_within_budget(path) if rank < FILES_PER_TEST else None
            if data is None:
                left_out.append(inner)
            else:
                self._write(f"{relative}/{inner}", self._scrub.binary(data))
        if left_out:
            note = "rocm-ci left out these files, being unreadable or over its limits:\n"
            self._write(f"{relative}/{LEFT_OUT}", clip(note + "\n".join(left_out), SHORT_LOG_LIMIT).encode())
        return relative

    def keep(self, name: str, data: bytes) -> None:
        """Saves a file of rocm-ci's own."""
        self._write(f"{self._home}/{name}", data)

    def keep_artifact(self, name: str, data: bytes) -> int:
        """Saves one of the job's artifacts, and returns its size."""
        self._write(f"{self.artifacts}/{self._safe(Path(name))}", self._scrub.binary(data))
        return len(data)

    def _safe(self, path: Path) -> str:
        return "/".join(slug(self._scrub(part), 200) for part in path.parts)

    def _keep_core(self, path: Path, relative: str) -> bool:
        """One that holds a secret is not kept, since masking the secret would break the file."""
        target = self._folder / relative
        try:
            size = path.stat().st_size
            if size > CORES_BUDGET - self._core_bytes or self._scrub.finds_in(path):
                return False
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        except OSError:
            with suppress(OSError):
                target.unlink()
            return False
        self._core_bytes += size
        return True

    def _read_within_budget(self, path: Path) -> bytes | None:
        try:
            if path.stat().st_size > min(FILE_LIMIT, FILES_BUDGET - self._file_bytes):
                return None
            data = path.read_bytes()
        except OSError:
            return None
        self._file_bytes += len(data)
        return data

    def _new_entry(self, name: str) -> str:
        self._entries += 1
        return f"{self._home}/{self._entries}-{slug(self._scrub(name))}"

    def _write(self, relative: str, data: bytes) -> None:
        path = self._folder / relative
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        except OSError as error:
            raise cannot_write(path, error) from error
