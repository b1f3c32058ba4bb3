"""The worker's end of its line: JSON on a socket, a shared byte, and the prefetch pipe."""

import faulthandler
import fcntl
import json
import mmap
import os
import signal
import socket
import sys
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

from ....terms import with_changes
from .messages import TYPES

STACK_SIGNAL = signal.SIGRTMAX - 3
TIMEOUT_SIGNAL = signal.SIGRTMAX - 4
_REPLAY = "ROCM_CI_REPLAY"  # Names a descriptor, with the messages that a restarted worker had received.


class Phase(IntEnum):
    """Where the worker is. The supervisor reads it after the worker's death."""

    BETWEEN_TESTS = 0
    SETUP = 1
    CALL = 2
    TEARDOWN = 3
    WAITING = 4  # For the GPUs, as the last step of the test's own teardown.


def _out_of_the_way(descriptor: int) -> int:
    """A copy that no child inherits, far from the numbers that tests close or reuse."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 200)


class Channel:
    def __init__(self, connection: int, phase_file: int, prefetch: int, keeper: int | None = None) -> None:
        self._socket = socket.socket(fileno=_out_of_the_way(connection))
        self._lines = self._socket.makefile("rb")
        self._phase_file = _out_of_the_way(phase_file)
        self._phase = mmap.mmap(self._phase_file, 1)
        self._prefetch = _out_of_the_way(prefetch)
        self._keeper = socket.socket(fileno=_out_of_the_way(keeper)) if keeper else None
        for descriptor in filter(None, (connection, phase_file, prefetch, keeper)):
            os.close(descriptor)
        self._read, self._seek = os.read, os.lseek
        self._encode = json.JSONEncoder(separators=(",", ":"), default=repr).encode
        self._decode = json.JSONDecoder().decode
        self._write, self._getpid, self._exit = os.write, os.getpid, os._exit
        self._descriptor = self._socket.fileno()
        self._pid = os.getpid()
        self.stderr = _out_of_the_way(2)
        self.replay: list[bytes] = []
        if _REPLAY in os.environ:
            with os.fdopen(int(os.environ.pop(_REPLAY)), "rb") as file:
                self.replay = file.readlines()
        self._origin = dict(os.environ), Path.cwd(), sys.orig_argv[: 1 - len(sys.argv)]
        faulthandler.enable(self.stderr)
        faulthandler.register(STACK_SIGNAL, self.stderr)

    @property
    def forked(self) -> bool:
        return self._getpid() != self._pid

    def enter(self, phase: Phase) -> None:
        if self._getpid() == self._pid:
            self._phase[0] = phase

    def send(self, message: tuple[Any, ...]) -> None:
        if self.forked:
            self._exit(0)  # A test's forked child ran on into pytest. It must not speak for the worker.
        data = self._line_of(message)
        while data:
            data = data[self._write(self._descriptor, data) :]

    def receive(self) -> Any:
        line = self.replay.pop(0) if self.replay else self._lines.readline()
        if not line:
            self._exit(1)
        kind, fields = self._decode(line.decode())
        return TYPES[kind](*fields)

    def restart(self, variables: dict[str, str | None], *replay: tuple[Any, ...]) -> NoReturn:
        """Starts this process over with other variables. It will receive these messages first."""
        env, directory, command = self._origin
        saved = os.memfd_create("replay", 0)
        os.pwrite(saved, b"".join(map(self._line_of, replay)), 0)
        kept = [self._descriptor, self._phase_file, self._prefetch]
        kept += [self._keeper.fileno()] if self._keeper else []
        for descriptor in kept:
            os.set_inheritable(descriptor, True)
        for descriptor in (1, 2):  # pytest's capture has them.
            os.dup2(self.stderr, descriptor)
        os.chdir(directory)
        env = with_changes(env, variables | {_REPLAY: str(saved)})
        os.execve(sys.executable, [sys.executable, *command[1:], *map(str, kept)], env)

    def _line_of(self, message: tuple[Any, ...]) -> bytes:
        return (self._encode([type(message).__name__, message]) + "\n").encode()

    def take_prefetched(self) -> bool:
        """Whether it may run the next test unasked. Each byte in the pipe allows one."""
        try:
            return not self.forked and bool(self._read(self._prefetch, 1))
        except OSError:
            return False

    def output_size(self) -> int:
        return self._seek(self.stderr, 0, os.SEEK_END)

    def share_output(self, owner: str) -> None:
        """Hands over the files that pytest's capture has put behind fds 1 and 2.

        A crash would lose them, and the keeper holds them to the limit on output.
        """
        if not self.forked:
            socket.send_fds(self._socket, [f"{owner}\n".encode()], [1, 2])
            if self._keeper:
                socket.send_fds(self._keeper, [f"{owner} {self._pid}".encode()], [1, 2])

    def close(self) -> None:
        self._lines.close()
        self._socket.close()
        if self._keeper:
            self._keeper.close()
