"""Talks to HIP once the tests have started it: counts its GPUs, and waits for their kernels."""

import atexit
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable

import pytest

from .channel import Channel, Phase
from .messages import Sees, Spec, StillBusy, Wait

_EVERY_SECONDS = 0.5
_BRIEFLY = 1.0
_NO_DEVICE = 100  # hipErrorNoDevice
# What a kernel can cause: an ECC error, an illegal address, a time-out, an assertion, a failed launch, and
# hipErrorUnknown. Any other status, such as that of a stream that is being captured, is about our own call.
_FAULTS = (214, 700, 702, 710, 719, 999)


class Runtime:
    """The process's HIP library. It is never started here, since that would make `fork` unsafe."""

    def __init__(self, channel: Channel, spec: Spec) -> None:
        self.wait: Wait = "yes"  # For the test in hand.
        self._opened_driver = False
        self._channel = channel
        self._untold, self._may_wait = spec.watches_gpu, spec.waits_for_gpu
        self._hip: ctypes.CDLL | None = None
        self._gpus = 0
        self._due = 0.0
        self._waiter: threading.Thread | None = None
        self._clock, self._listdir, self._readlink, self._open = time.monotonic, os.listdir, os.readlink, open
        atexit.register(self._wait_at_exit)  # Before any conftest's, so it runs after them.

    def look(self, now: bool = False) -> bool:
        """Tells the supervisor once HIP has started, and returns whether it has just found no GPU."""
        if not self._untold or self._channel.forked:
            return False
        if not self._hip and (now or self._clock() > self._due):
            self._find()
        if not self._hip:
            return False
        self._untold = False
        self._channel.send(Sees(self._gpus))
        return self._gpus == 0

    @property
    def may_have_used_driver(self) -> bool:
        """Unlike HIP, a program that calls ROCr itself may close the driver again."""
        try:
            return self._opened_driver or bool(
                self._loaded("libhsa-runtime") and not self._loaded("libamdhip")
            )
        except OSError:
            return True

    def after_test(self, shown: Callable[[], str]) -> None:
        """Waits for the test's kernels, and fails it for a fault that it has not `shown` by itself."""
        __tracebackhide__ = True
        if self.wait == "no" or not self._can_wait():
            return
        if self.wait == "briefly":
            self._waiter = threading.Thread(target=self._synchronize, daemon=True)
            self._waiter.start()
            self._waiter.join(_BRIEFLY)
            if self._waiter.is_alive():
                self._channel.send(StillBusy())
            return
        self._channel.enter(Phase.WAITING)
        fault = self._synchronize()
        self._channel.enter(Phase.TEARDOWN)
        if fault and fault not in shown():
            pytest.fail(f"HIP error: {fault}, while waiting for the test's kernels", pytrace=False)

    def _wait_at_exit(self) -> None:
        """A kernel that was left running on purpose has been stopped by now, and an endless one has not."""
        if self.wait == "yes" or not self._can_wait():
            return
        if self._waiter:
            self._waiter.join()
        if fault := self._synchronize():
            print(f"HIP error: {fault}", file=sys.stderr, flush=True)
            os._exit(1)

    def _can_wait(self) -> bool:
        if not self._may_wait or self._channel.forked:
            return False
        # The library is dear to look for, so a process that uses the driver without HIP does so seldom.
        if not self._hip and (not self._opened_driver or self._clock() > self._due):
            self._find()
        return self._gpus > 0

    def _synchronize(self) -> str:
        """Waits for each GPU that has been given work, and returns the first fault in HIP's words."""
        hip, current = self._hip, ctypes.c_int()
        assert hip
        hip.hipGetDevice(ctypes.byref(current))
        statuses, device = [], current.value
        for used in [one for one in range(self._gpus) if self._was_used(one, current.value)]:
            if used != device:
                hip.hipSetDevice(device := used)
            statuses.append(hip.hipDeviceSynchronize())
        if device != current.value:
            hip.hipSetDevice(current.value)
        return next((hip.hipGetErrorString(one).decode() for one in statuses if one in _FAULTS), "")

    def _was_used(self, device: int, current: int) -> bool:
        ask = getattr(self._hip, "hipDevicePrimaryCtxGetState", None)  # It is deprecated.
        flags, active = ctypes.c_uint(), ctypes.c_int()
        if ask is None or ask(device, ctypes.byref(flags), ctypes.byref(active)):
            return device == current
        return bool(active.value)

    def _find(self) -> None:
        self._due = self._clock() + _EVERY_SECONDS
        try:
            if not self._driver_is_open():
                return
            self._opened_driver = True
            if (path := self._loaded("libamdhip64")) is None:
                return
            hip, gpus = ctypes.CDLL(path), ctypes.c_int()
            if hip.hipGetDeviceCount(ctypes.byref(gpus)) in (0, _NO_DEVICE):
                self._hip, self._gpus = hip, gpus.value
                self._may_wait &= hasattr(hip, "hipDeviceSynchronize") and hasattr(hip, "hipGetDevice")
                hip.hipGetErrorString.restype = ctypes.c_char_p
        except (OSError, AttributeError):
            return

    def _loaded(self, library: str) -> str | None:
        with self._open("/proc/self/maps", errors="replace") as maps:
            return next((line[line.index("/") : -1] for line in maps if f"/{library}" in line), None)

    def _driver_is_open(self) -> bool:
        for name in self._listdir("/proc/self/fd"):
            try:
                if self._readlink(f"/proc/self/fd/{name}") == "/dev/kfd":
                    return True
            except OSError:
                continue
        return False
