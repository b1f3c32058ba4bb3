"""The kernel driver's device, /dev/kfd: opening it while a GPU resets, and noting who else opens it."""

import ctypes
import errno
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from rocm_ci.gpus.sysroot import Folder, Sysroot

DEVICE = "dev/kfd"
RESET_SECONDS = 180.0  # How long to wait for a reset to end.
_LOCKED = (errno.EINVAL, errno.ETIMEDOUT)
_IN_OPEN = 0x20


class LockedError(Exception):
    """The driver let nobody in for as long as we would wait."""


def open_driver(files: Sysroot, stopped: Callable[[], object] = bool) -> None:
    """Opens and closes the device, and waits while any GPU of the host resets. Raises OSError otherwise."""
    deadline = time.monotonic() + RESET_SECONDS

    def in_time() -> bool:
        return time.monotonic() < deadline and not stopped()

    while (code := _try_once(files, in_time)) in _LOCKED:
        if not in_time():
            raise LockedError
        time.sleep(0.25)
    if code:
        raise OSError(code, os.strerror(code))


def wait_for_driver(files: Sysroot, stopped: Callable[[], object]) -> None:
    """Returns once no reset is under way, or waiting is of no use. What starts next will tell which."""
    with suppress(OSError, LockedError):
        open_driver(files, stopped)


def is_locked(files: Sysroot) -> bool:
    return _try_once(files, in_time=bool) in _LOCKED


def _try_once(files: Sysroot, in_time: Callable[[], bool]) -> int:
    """The error number, or 0. A child opens it, since the call can wait in the driver, deaf to signals."""
    if not isinstance(files, Folder):
        return 0
    if (child := os.fork()) == 0:
        code = errno.EIO
        try:
            os.closerange(0, 4096)  # If it gets stuck, it must keep no pipe or lock of ours open.
            files.try_device(DEVICE)
            code = 0
        except OSError as error:
            code = error.errno or code
        finally:
            os._exit(code)
    began = time.monotonic()
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if not in_time() and time.monotonic() > began + 1:
            os.kill(child, signal.SIGKILL)
            return errno.ETIMEDOUT
        time.sleep(0.002)
    return os.waitstatus_to_exitcode(ended[1])


class KfdWatch:
    """Tells whether any process opened the device, as all GPU use must. The kernel notes every open."""

    def __init__(self, files: Sysroot | None) -> None:
        self._descriptor: int | None = None
        if (
            isinstance(files, Folder)
            and (descriptor := ctypes.CDLL(None).inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0
        ):
            self._descriptor = descriptor
            if (
                ctypes.CDLL(None).inotify_add_watch(descriptor, os.fsencode(files.root / DEVICE), _IN_OPEN)
                < 0
            ):
                self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def opened(self) -> bool | None:
        """Whether it was opened since the last call. None when that cannot be known."""
        if self._descriptor is None:
            return None
        with suppress(BlockingIOError):
            return bool(os.read(self._descriptor, 65536))
        return False
