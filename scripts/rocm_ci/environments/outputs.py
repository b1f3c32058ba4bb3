"""Tells the files that a command has written from those that were there before."""

import glob
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rocm_ci.config.variables import fill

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
