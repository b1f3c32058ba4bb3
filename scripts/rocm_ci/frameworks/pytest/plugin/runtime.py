"""Asks HIP how many GPUs it sees, once the tests have started it. To start it would make `fork` unsafe."""

import ctypes
import os
import time

from .channel import Channel
from .messages import Sees

_EVERY_SECONDS = 0.5
_NO_DEVICE = 100  # hipErrorNoDevice


class Runtime:
    def __init__(self, channel: Channel, watched: bool) -> None:
        self._channel = channel
        self._unknown = watched
        self._due = 0.0
        self._clock, self._listdir, self._readlink, self._open = time.monotonic, os.listdir, os.readlink, open

    def look(self, now: bool = False) -> bool:
        """Tells the supervisor once HIP has started, and returns whether it has just proved blind."""
        if not self._unknown or self._channel.forked or not (now or self._clock() > self._due):
            return False
        self._due = self._clock() + _EVERY_SECONDS
        try:
            gpus = self._count() if self._driver_is_open() else None
        except (OSError, AttributeError):
            return False
        if gpus is not None:
            self._unknown = False
            self._channel.send(Sees(gpus))
        return gpus == 0

    def _driver_is_open(self) -> bool:
        for name in self._listdir("/proc/self/fd"):
            try:
                if self._readlink(f"/proc/self/fd/{name}") == "/dev/kfd":
                    return True
            except OSError:
                continue
        return False

    def _count(self) -> int | None:
        with self._open("/proc/self/maps", errors="replace") as maps:
            library = next((line[line.index("/") : -1] for line in maps if "/libamdhip64" in line), None)
        if library is None:
            return None
        gpus = ctypes.c_int()
        status = ctypes.CDLL(library).hipGetDeviceCount(ctypes.byref(gpus))
        return gpus.value if status in (0, _NO_DEVICE) else None
