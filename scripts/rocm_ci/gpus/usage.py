"""Tells whether any process opened /dev/kfd, which every program that uses an AMD GPU must do."""

import ctypes
import os

from rocm_ci.gpus.sysroot import Folder
from rocm_ci.gpus.topology import Host

_IN_OPEN = 0x20


class KfdWatch:
    """Tells whether any process opened `/dev/kfd`. The kernel notes each open, however brief."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._descriptor: int | None = None

    def __enter__(self) -> "KfdWatch":
        files = self._host.files
        if self._host.gpus and not self._host.simulated and isinstance(files, Folder):
            libc = ctypes.CDLL(None)
            descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if descriptor >= 0:
                self._descriptor = descriptor
                if libc.inotify_add_watch(descriptor, os.fsencode(files.root / "dev/kfd"), _IN_OPEN) < 0:
                    self.__exit__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def opened(self) -> bool | None:
        """Whether it was opened since the last call. None when that cannot be known."""
        if self._descriptor is None:
            return None
        seen = False
        try:
            while os.read(self._descriptor, 65536):
                seen = True
        except BlockingIOError:
            pass
        return seen
