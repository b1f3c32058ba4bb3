"""One command and all of its descendants, run under a keeper."""

import marshal
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rocm_ci.processes import keeper

# A process that holds much GPU memory can take seconds to die. One that takes longer is stuck in a driver.
KILL_GRACE = 15.0


def signal_name(status: int | None) -> str | None:
    if status is None or status >= 0:
        return None
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"


def describe_status(status: int | None) -> str:
    if status is None:
        return "could not be killed"
    return f"was killed by {signal_name(status)}" if status < 0 else f"exited with status {status}"


class Process:
    """A process tree under a keeper.

    Wait for `fileno()` to be readable, or a while, then ask `finished()`.
    """

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        output: int,
        *,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
        core_dumps: bool = False,
    ) -> None:
        self.pid: int | None = None
        self.status: int | None = None  # Negative for a signal.
        self.stuck = False  # Something in its tree survived SIGKILL.
        self._lines = b""
        self._give_up_at: float | None = None
        self._finished = False
        if not core_dumps:
            env = {"HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1", **env}
        self._control, far_end = socket.socketpair()
        with far_end:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(far_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd,
                pass_fds=[far_end.fileno(), *pass_fds],
                start_new_session=True,
            )
        self._control.sendall(marshal.dumps(([*map(str, argv)], dict(env), core_dumps, list(pass_fds))))
        self._control.setblocking(False)

    def fileno(self) -> int:
        return self._control.fileno()

    def signal(self, number: int) -> None:
        """Signals the command itself, if it still runs."""
        if self.pid and self.status is None:
            with suppress(OSError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        if self._give_up_at is None:
            self._give_up_at = time.monotonic() + KILL_GRACE
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)

    def finished(self) -> bool:
        """True once the whole tree is gone, or is given up as `stuck`."""
        while not self._finished:
            try:
                data = self._control.recv(256)
            except BlockingIOError:
                self.stuck = self._give_up_at is not None and time.monotonic() > self._give_up_at
                self._finished = self.stuck
                break
            except ConnectionError:
                data = b""
            if data:
                self._read(data)
            else:
                self._on_keeper_gone()
        return self._finished

    def close(self) -> None:
        """Lets go of the process. Its keeper ends whatever is still running."""
        self._control.close()

    def _read(self, data: bytes) -> None:
        self._lines += data
        numbers = [int(line) for line in self._lines.split(b"\n")[:-1]]
        self.pid = numbers[0] if numbers else None
        if len(numbers) > 1:
            self.status = numbers[1]
            self.kill()  # Starts the clock for whatever it left behind.

    def _on_keeper_gone(self) -> None:
        self._finished = True
        keeper_status = self._keeper.wait()
        if self.status is None:
            # The keeper was killed, which killed the command. That leaves the command's own group.
            self.status = keeper_status or -signal.SIGKILL
            if self.pid:
                with suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)


def signal_behind(status: int) -> str | None:
    """The signal that an exit status stands for, if any. Shells and Bazel give 128 + N for signal N."""
    try:
        return signal.Signals(-status if status < 0 else status - 128).name
    except ValueError:
        return None
