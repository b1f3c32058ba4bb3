"""The supervisor's end of one pytest worker: its process, its messages, and what it leaves when it dies."""

import json
import os
import resource
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from rocm_ci.frameworks.pytest import plugin
from rocm_ci.frameworks.pytest.plugin.channel import Phase
from rocm_ci.frameworks.pytest.plugin.messages import TYPES
from rocm_ci.processes.process import Output, Process
from rocm_ci.text import read_descriptor


class Permits:
    """Lets a worker run ahead, by bytes in a pipe. Both sides read it, and each byte goes to only one."""

    def __init__(self) -> None:
        self.reading_end, self._writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._out = False

    def grant(self, number: int) -> None:
        if number:
            os.write(self._writing_end, bytes(number))
            self._out = True

    def recall(self) -> int:
        """Takes back the permits that the worker has not used, and returns how many."""
        if not self._out:
            return 0
        self._out = False
        try:
            return len(os.read(self.reading_end, 65536))
        except BlockingIOError:
            return 0

    def close(self) -> None:
        os.close(self.reading_end)
        os.close(self._writing_end)


_SCRIPT = str(Path(plugin.__file__).with_name("launch.py"))
_DESCRIPTORS = 20  # For a slot: its worker's, and those of the interpreter that stands by.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().decode


def make_room_for(slots: int) -> None:
    """Raises the limit on open files: the usual 1,024 is too low for a worker on each of 64 partitions."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = min(256 + _DESCRIPTORS * slots, most)
    if allowed < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, most))


def worker_command(python: str, line: "Line") -> list[str]:
    """It imports pytest, and then waits for a `Spec`."""
    return [python, _SCRIPT, *map(str, line.far_end)]


class Line:
    """What connects the supervisor to one pytest process."""

    def __init__(self, output: Output) -> None:
        self.output = output
        self.permits = Permits()
        self.hung_up = False
        self.unread: list[object] = []  # Messages that were received early, and put back.
        self._captures: list[int] = []  # pytest's capture files: the session's two, then a capfd's.
        self._inbox: list[bytes] = []
        self._outbox = bytearray()
        self._phase = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._phase.write(bytes([Phase.BETWEEN_TESTS]))
        self.socket, self.far_socket = socket.socketpair()
        self.socket.setblocking(False)
        self.far_end = [self.far_socket.fileno(), self._phase.fileno(), self.permits.reading_end]

    @property
    def unsent(self) -> int:
        return len(self._outbox)

    def descriptors(self) -> list[int]:
        return [] if self.hung_up else [self.socket.fileno()]

    def send(self, message: tuple[Any, ...]) -> None:
        self._outbox += (_encode([type(message).__name__, message]) + "\n").encode()
        self.flush()

    def flush(self) -> None:
        """Sends what it can without blocking: a worker that does not read must not stop the supervisor."""
        with suppress(OSError):
            while self._outbox:
                del self._outbox[: self.socket.send(self._outbox)]

    def receive(self) -> Iterator[object]:
        """The messages that have arrived."""
        early, self.unread = self.unread, []
        yield from early
        while (lines := self._read_lines()) is not None:
            for line in lines:
                try:
                    kind, fields = _decode(line.decode())
                    expected = TYPES[kind]
                except (ValueError, TypeError, KeyError):
                    continue  # A test wrote to our socket. Its result is lost, so it will time out.
                yield msgspec.convert(fields, expected, strict=False)

    def _read_lines(self) -> list[bytes] | None:
        """The lines that one read completes; None if there is nothing to read."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 65536, 2)
        except BlockingIOError:
            return None
        except ConnectionError:
            data, descriptors = b"", []
        if descriptors:
            for descriptor in self._captures[2:]:
                os.close(descriptor)
            self._captures[2:] = descriptors
        if not data:
            self.hung_up = True
            return None
        self._inbox.append(data)
        if b"\n" not in data:
            return []
        *lines, rest = b"".join(self._inbox).split(b"\n")
        self._inbox = [rest]
        return lines

    @property
    def phase(self) -> Phase:
        byte = os.pread(self._phase.fileno(), 1, 0)
        return Phase(byte[0]) if byte and byte[0] in tuple(Phase) else Phase.CALL

    def captured(self) -> str:
        """What pytest's capture held and had not yet reported, native code's output included."""
        own = os.fstat(self.output.fileno())
        files = [file for file in self._captures if not os.path.samestat(os.fstat(file), own)]
        texts = []
        for file in files:
            with suppress(OSError):  # A test may have put anything behind fds 1 and 2.
                texts.append(read_descriptor(file))
        return "\n".join(filter(None, texts))

    def close(self) -> None:
        for descriptor in self._captures:
            os.close(descriptor)
        for part in (self.socket, self._phase, self.permits):
            part.close()


class Connection(Line):
    """A worker that is one process."""

    who = "The process"
    broken_up = False  # Only ranks are ended for being out of step.

    def __init__(self, python: str, env: Mapping[str, str], core_dumps: bool, cwd: Path) -> None:
        super().__init__(Output())
        with self.far_socket:
            argv, output = worker_command(python, self), self.output.fileno()
            self.process = Process(argv, env, output, cwd=cwd, pass_fds=self.far_end, core_dumps=core_dumps)

    @property
    def status(self) -> int | None:
        return self.process.status

    def close(self) -> None:
        super().close()
        self.output.close()
        self.process.close()
