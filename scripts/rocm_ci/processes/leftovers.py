"""Removes what a job put on the runner, however the job ends."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A killed supervisor cleans nothing up, but its end of this pipe closes.
_REMOVE_AT_END_OF_INPUT = ("/bin/sh", "-c", 'read -r _; exec rm -rf -- "$0"')


class Leftovers:
    def __init__(self) -> None:
        self._guards: dict[Path, subprocess.Popen[bytes]] = {}
        self._folders: list[Path] = []

    def add(self, path: Path) -> None:
        """Marks a file for removal, or a folder with all that is in it."""
        if path not in self._guards:
            self._guards[path] = subprocess.Popen(
                [*_REMOVE_AT_END_OF_INPUT, path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                cwd="/",
                start_new_session=True,
            )

    def add_if_empty(self, folder: Path) -> None:
        """Marks a folder that we made for removal, unless the project has written to it."""
        self._folders.append(folder)

    def remove(self) -> None:
        for path, guard in self._guards.items():
            guard.communicate()
            # The guard may have been killed itself.
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()
        for folder in reversed(self._folders):
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that even a SIGKILL does not leave behind."""
    leftovers, folder = Leftovers(), Path(tempfile.mkdtemp(prefix="rocm-ci-"))
    leftovers.add(folder)
    try:
        yield folder
    finally:
        leftovers.remove()
