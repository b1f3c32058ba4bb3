"""The files that describe a host: the real ones under `/`, a folder's, or those of a shipped host."""

import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rocm_ci.errors import UsageError
from rocm_ci.gpus import simulated
from rocm_ci.text import decode

VARIABLE = "ROCM_CI_SYSROOT"
_LONGEST_FILE = 64 * 1024


class Sysroot(Protocol):
    """Reads the host's driver files, by paths relative to the root, such as `dev/kfd`."""

    def read(self, path: str) -> str:
        """A file's text. Raises OSError."""

    def names(self, folder: str) -> list[str]:
        """The names in a folder. Empty if it cannot be listed."""

    def try_device(self, path: str) -> None:
        """Opens and closes a device as the ROCm runtime would. Raises OSError."""

    def group(self, path: str) -> int | None: ...


@dataclass(frozen=True)
class Folder:
    root: Path = Path("/")

    def read(self, path: str) -> str:
        with (self.root / path).open("rb") as file:
            return decode(file.read(_LONGEST_FILE))

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(entry.name for entry in (self.root / folder).iterdir())
        except OSError:
            return []

    def try_device(self, path: str) -> None:
        # A capture of `sys/` alone says nothing of access, so all of its GPUs count as open.
        if (self.root / "dev").exists():
            os.close(os.open(self.root / path, os.O_RDWR | os.O_NONBLOCK))

    def group(self, path: str) -> int | None:
        try:
            return (self.root / path).stat().st_gid
        except OSError:
            return None


class Shipped:
    """A simulated host. It is kept in memory, so that even a killed run leaves nothing behind."""

    def __init__(self, name: str) -> None:
        self._files = simulated.host_files(name)

    def read(self, path: str) -> str:
        if path not in self._files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return self._files[path]

    def names(self, folder: str) -> list[str]:
        inside = (path[len(folder) + 1 :] for path in self._files if path.startswith(folder + "/"))
        return sorted({path.partition("/")[0] for path in inside})

    def try_device(self, path: str) -> None:
        self.read(path)

    def group(self, path: str) -> None:
        return None


def choose(environ: Mapping[str, str]) -> Sysroot:
    setting = environ.get(VARIABLE) or "/"
    if os.path.isdir(setting):  # noqa: PTH112 (Path.is_dir raises on a name that is too long.)
        return Folder(Path(setting).resolve())
    if setting in simulated.HOSTS:
        return Shipped(setting)
    raise UsageError(
        f"{VARIABLE} is {setting!r}, which is neither a folder nor a shipped host. "
        f"Unset it to use this machine, or choose from: {', '.join(simulated.HOSTS)}."
    )


def read_or_empty(files: Sysroot, path: str) -> str:
    try:
        return files.read(path).strip()
    except OSError:
        return ""


def numbers(text: str) -> dict[str, int]:
    """Reads the driver's `key 123` and `key: 123` lines."""
    pairs = (line.replace(":", " ").split() for line in text.splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and is_number(pair[1])}


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 20
