"""Makes the GPU runtime wait for each kernel and log its name, and reads the logs that it leaves."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rocm_ci.events.kernels import kernel_in
from rocm_ci.text import decode

_LAUNCHES = 0x80 | 0x200000  # The bit of ROCm 6, and that of ROCm 7.
_CALLS = 0x1
_TAIL = 2**20
_LAUNCH = "ShaderName : "
_RETURNED = re.compile(r"Launch\w*: Returned")
_ERROR = re.compile(r"^:[01]:.*", re.MULTILINE)


class _LastLaunch(NamedTuple):
    pid: str
    kernel: str
    since: str  # What the process logged after it.
    logged_at: float


class LaunchLog:
    """The logs of one run, in an empty folder. The runtime writes one for each process."""

    def __init__(self, folder: Path, with_calls: bool = False) -> None:
        """`with_calls` logs HIP's calls too, which tells a kernel that hangs from one that has ended."""
        self._folder = folder
        self.env = {
            "AMD_SERIALIZE_KERNEL": "3",
            "AMD_SERIALIZE_COPY": "3",
            "AMD_LOG_LEVEL": "3",
            "AMD_LOG_MASK": str(_LAUNCHES | _CALLS * with_calls),
            "AMD_LOG_LEVEL_FILE": str(folder / "launches"),
        }

    def last_kernel(self, pid: int | None = None) -> str:
        """The last kernel of this process, or else the one on which all processes agree."""
        launches = self._read()
        return _only({one.kernel for one in [one for one in launches if one.pid == str(pid)] or launches})

    def stuck_kernel(self, seconds: float) -> str:
        """The kernel whose launch has not returned for so long. It needs `with_calls`."""
        waiting = (one for one in self._read() if not _RETURNED.search(one.since))
        return _only({one.kernel for one in waiting if time.time() - one.logged_at >= seconds})

    def errors(self) -> str:
        """The errors after the last launches. With a log, the runtime prints some of them nowhere else."""
        return "\n".join(line for one in self._read() for line in _ERROR.findall(one.since)[:20])

    def _read(self) -> list[_LastLaunch]:
        found = []
        for path in self._folder.glob("launches*"):
            with suppress(OSError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                file.seek(max(status.st_size - _TAIL, 0))
                _, launch, rest = decode(file.read(_TAIL)).rpartition(_LAUNCH)
                name, _, since = rest.partition("\n")
                if launch and (kernel := kernel_in(launch + name, serialised=True)):
                    found.append(_LastLaunch(path.name.rpartition("_")[2], kernel, since, status.st_mtime))
        return found


def _only(names: set[str]) -> str:
    return names.pop() if len(names) == 1 else ""
