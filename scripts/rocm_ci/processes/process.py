"""What must not outlive a job: a command with its descendants, run under a keeper, and temporary files."""

import ctypes
import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE

from rocm_ci.processes import keeper
from rocm_ci.text import decode, join_cut, printable, read_descriptor

# A process that holds much GPU memory can take seconds to die. One that takes longer is stuck in a driver.
KILL_GRACE = 15.0
_RELAY_LIMIT = 2**20
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}
_TEST_OUTPUT, _SUITE_OUTPUT, _LEAST_OUTPUT = 256 * 2**20, 4 * 2**30, 16 * 2**20
_PUNCH_HOLE = 3  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE


def output_limit(workers: int, whole_suite: bool = False) -> int:
    """How many bytes one test may print. It is less on a small disk, so that all can flood at once."""
    share = max(_free_at_first() // (workers + 2), _LEAST_OUTPUT)
    return min(_SUITE_OUTPUT if whole_suite else _TEST_OUTPUT, share)


@cache
def _free_at_first() -> int:
    disk = os.statvfs(tempfile.gettempdir())
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize


class Output:
    """The file that a process prints to. With a `limit`, its keeper pauses a test that prints more."""

    def __init__(self, limit: int = 0) -> None:
        self.limit = limit
        self.start = 0  # Where the present test's output begins. What came before may be thrown away.
        self._told = self._freed = 0
        # Our end of the line to the keeper, and the keeper's.
        self.line = socket.socketpair(type=socket.SOCK_SEQPACKET) if limit else ()
        self._file = tempfile.TemporaryFile("a+b", buffering=0, prefix="rocm-ci-")  # noqa: SIM115
        self._relayed = 0

    def fileno(self) -> int:
        return self._file.fileno()

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def text(self, start: int = 0) -> str:
        return read_descriptor(self._file.fileno(), start)

    def new_lines(self, final: bool = False) -> str:
        """What was written since the last call. Only whole lines, so that secrets in them can be found."""
        start, size = self._relayed, self.size()
        if size - start > _RELAY_LIMIT:
            self._relayed = size - _RELAY_LIMIT // 2
            head = printable(decode(os.pread(self.fileno(), _RELAY_LIMIT // 4, start)))
            return join_cut(head, self._relayed - start - _RELAY_LIMIT // 4, self.new_lines(final))
        data = os.pread(self.fileno(), max(size - start, 0), start)
        data = data if final else data[: data.rfind(b"\n") + 1]
        self._relayed += len(data)
        return printable(decode(data)).removesuffix("\n")

    def overflows(self, captures: Sequence[int] = ()) -> bool:
        """Whether the present test is past the limit, here or in a file in which its process captures output.

        Ask it often, since it also lets the keeper and the disk forget the earlier tests.
        """
        if not self.line:
            return False
        if self.start != self._told:
            self._forget_earlier_tests(self.line[0])
        sizes = [self.size() - self.start, *(os.fstat(file).st_size for file in captures)]
        return max(sizes) > self.limit

    def close(self) -> None:
        for part in (self._file, *self.line):
            part.close()

    def _forget_earlier_tests(self, line: socket.socket) -> None:
        end = self.start - _RELAY_LIMIT  # `new_lines` may still want the rest.
        if end > self._freed + _RELAY_LIMIT:
            self._freed = end
            ctypes.CDLL(None).fallocate(self.fileno(), _PUNCH_HOLE, ctypes.c_int64(0), ctypes.c_int64(end))
        with suppress(OSError):
            line.send(b"%d" % self.start, socket.MSG_DONTWAIT)
            self._told = self.start


def signal_behind(status: int) -> str | None:
    """The signal behind an exit status, if any. Shells and Bazel give 128 + N for signal N."""
    return _SIGNAL_NAMES.get(-status if status < 0 else status - 128)


def signal_name(status: int | None) -> str | None:
    return _SIGNAL_NAMES.get(-status, f"signal {-status}") if status and status < 0 else None


def describe_status(status: int | None) -> str:
    if status is None:
        return "could not be killed"
    return f"was killed by {signal_name(status)}" if status < 0 else f"exited with status {status}"


class Process:
    """A process tree under a keeper. Wait for `fileno()` to be readable, or a while; then ask `finished`."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        output: Output | int,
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
        limit, lines = (0, ()) if isinstance(output, int) else (output.limit, output.line[1:])
        numbers = [line.fileno() for line in lines]
        output = output if isinstance(output, int) else output.fileno()
        self._control, far_end = socket.socketpair()
        with far_end:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(far_end.fileno())],
                stdin=DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd,
                pass_fds=[far_end.fileno(), *pass_fds, *numbers],
                start_new_session=True,
            )
        for line in lines:
            line.close()
        request = [*map(str, argv)], dict(env), core_dumps, list(pass_fds), limit, numbers
        self._control.sendall(marshal.dumps(request))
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


@contextmanager
def removing(path: Path, unless: Path | None = None, locks: Sequence[int] = ()) -> Iterator[Path]:
    """Removes a file, or a folder with all that is in it, at the end: even if that is a SIGKILL.

    It stays if the file `unless` exists by then. The descriptors in `locks` are held until that is settled.
    """
    # A killed supervisor cleans nothing up, but its end of this pipe closes.
    command = [
        "/bin/sh",
        "-c",
        'read -r _; test -e "$1" || exec rm -rf -- "$0"',
        str(path),
        str(unless or ""),
    ]
    guard = subprocess.Popen(
        command,
        stdin=PIPE,
        stdout=DEVNULL,
        stderr=DEVNULL,
        env={},
        cwd="/",
        start_new_session=True,
        pass_fds=locks,
    )
    try:
        yield path
    finally:
        guard.communicate()
        if not (unless and unless.exists()):
            shutil.rmtree(path, ignore_errors=True)  # The guard may have been killed itself.
            with suppress(OSError):
                path.unlink()


def scratch_folder() -> AbstractContextManager[Path]:
    return removing(Path(tempfile.mkdtemp(prefix="rocm-ci-")))
