"""Tells the files that a command wrote from those that were there before it. It trusts no clock."""

import glob
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rocm_ci.environments.variables import expand

_Stamp = tuple[int, int, int, int]


class Outputs:
    """Make it before the command runs. `patterns` are globs, and may refer to $VARIABLES."""

    def __init__(self, patterns: Sequence[str], env: Mapping[str, str]) -> None:
        self.patterns = patterns
        literal = {name: glob.escape(value) for name, value in env.items()}
        self._globs = {pattern: expand({"": pattern}, literal)[""] for pattern in patterns}
        self._before = {pattern: self._stamps(pattern) for pattern in patterns}

    def written(self, pattern: str) -> list[Path]:
        before = self._before[pattern]
        return sorted(path for path, stamp in self._stamps(pattern).items() if stamp != before.get(path))

    def existed(self, pattern: str) -> bool:
        return bool(self._before[pattern])

    def _stamps(self, pattern: str) -> dict[Path, _Stamp]:
        stamps = {}
        for path in map(Path, glob.glob(self._globs[pattern], recursive=True)):  # noqa: PTH207 (may be absolute)
            with suppress(OSError):
                if path.is_file():
                    status = path.stat()
                    stamps[path] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return stamps
