"""The files that a job's commands write: telling them from older ones, and keeping the `artifacts`."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rocm_ci.journal.writer import Journal
from rocm_ci.settings.values import fill
from rocm_ci.text import one_line
from rocm_ci.words import count

_Stamp = tuple[int, int, int, int]


class Outputs:
    """Finds what a command writes, if made before it runs. `patterns` are globs, and may hold $VARIABLES."""

    def __init__(self, patterns: Sequence[str], env: Mapping[str, str], directory: Path) -> None:
        self._directory = directory
        self.patterns = patterns
        literal = {name: glob.escape(value) for name, value in env.items()}
        self._globs = {pattern: fill(pattern, literal) for pattern in patterns}
        self._before = {pattern: self._stamps(pattern) for pattern in patterns}

    def written(self, pattern: str) -> list[Path]:
        before = self._before[pattern]
        return sorted(path for path, stamp in self._stamps(pattern).items() if stamp != before.get(path))

    def existed(self, pattern: str) -> bool:
        return bool(self._before[pattern])

    def _stamps(self, pattern: str) -> dict[Path, _Stamp]:
        stamps = {}
        for name in glob.glob(self._globs[pattern], root_dir=self._directory, recursive=True):  # noqa: PTH207 (may be absolute)
            path = self._directory / name
            with suppress(OSError):
                if path.is_file():
                    status = path.stat()
                    stamps[path] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return stamps


MAX_FILES = 2000
FILE_LIMIT = 64 * 2**20
BUDGET = 256 * 2**20
_OVER_LIMITS = f"the limits are {MAX_FILES:,} files, {FILE_LIMIT >> 20} MiB each, {BUDGET >> 20} MiB in all"


def keep_artifacts(patterns: Sequence[str], journal: Journal) -> None:
    """Copies the `artifacts` into the results. What is not kept gets a note, and changes no verdict."""
    workspace, results = Path(journal.execution.repository).resolve(), journal.folder.resolve()
    found: dict[Path, None] = {}
    for pattern in patterns:
        matches = dict.fromkeys(_files(Path(journal.execution.directory), pattern, workspace, results))
        if not matches:
            journal.note(f"No file matches `artifacts: {pattern}`.")
        found |= matches
    room, kept = BUDGET, 0
    left_out: dict[str, list[str]] = {}
    for path in found:
        name = os.path.relpath(path, workspace)
        try:
            if name.startswith("../") or not path.resolve().is_relative_to(workspace):
                why = "they lie outside the workspace"
            elif kept >= MAX_FILES or path.stat().st_size > min(FILE_LIMIT, room):
                why = _OVER_LIMITS
            else:
                room -= journal.logs.keep_artifact(name, path.read_bytes())
                kept += 1
                continue
        except (OSError, RuntimeError):  # The second is for a loop of links.
            why = "they cannot be read"
        left_out.setdefault(why, []).append(name)
    if kept:
        journal.note(f"`artifacts` kept {count(kept, 'file')} in {journal.logs.artifacts}.")
    for why, names in left_out.items():
        listed = one_line(", ".join(names))
        journal.note(f"`artifacts` left out {count(len(names), 'path')}, since {why}: {listed}")


def _files(directory: Path, pattern: str, workspace: Path, results: Path) -> Iterator[Path]:
    """The files that match, or lie in a folder that does. A link out of the workspace is never entered."""
    pattern = os.path.normpath(pattern).removesuffix("/**")
    for match in [directory] if pattern in (".", "**") else sorted(directory.glob(pattern)):
        entered = match.is_dir() and match.resolve().is_relative_to(workspace)
        for path in sorted(match.rglob("*")) if entered else [match]:
            place = Path(os.path.realpath(path))
            if place.is_relative_to(results) or ".git" in place.parts[len(workspace.parts) :]:
                continue
            if place.is_file() or not place.is_relative_to(workspace):
                yield Path(os.path.normpath(path))
