"""The supervisor's end of one pytest worker: its processes, its messages, and what it leaves when it dies."""

import json
import os
import resource
import socket
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from rocm_ci.frameworks.pytest import plugin
from rocm_ci.frameworks.pytest.plugin import messages
from rocm_ci.frameworks.pytest.plugin.channel import STACK_SIGNAL, Phase
from rocm_ci.frameworks.pytest.plugin.messages import TYPES, Collected, Failure, Result
from rocm_ci.journal.records import FAILURES
from rocm_ci.processes.process import Output, Process, output_limit
from rocm_ci.runner.context import StageContext
from rocm_ci.text import read_descriptor


class Prefetch:
    """Lets a worker run ahead, by bytes in a pipe. Both sides read it, and each byte goes to only one."""

    def __init__(self) -> None:
        self.reading_end, self._writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._out = False

    def allow(self, number: int) -> None:
        if number:
            os.write(self._writing_end, bytes(number))
            self._out = True

    def recall(self) -> int:
        """Takes back the tests that the worker has not begun, and returns how many."""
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
_DESCRIPTORS = 24  # For a slot: its worker's, and those of the interpreter that stands by.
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
        self.prefetch = Prefetch()
        self.hung_up = False
        self.unread: list[object] = []  # Messages that were received early, and put back.
        self._captures: dict[bool, list[int]] = {}  # pytest's capture files: the session's, and a capfd's.
        self._inbox: list[bytes] = []
        self._outbox = bytearray()
        self._phase = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._phase.write(bytes([Phase.BETWEEN_TESTS]))
        self.socket, self.far_socket = socket.socketpair()
        self.socket.setblocking(False)
        self.far_end = [self.far_socket.fileno(), self._phase.fileno(), self.prefetch.reading_end]
        self.far_end += [end.fileno() for end in output.line[:1]]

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
                    continue  # It came with files; or a test wrote to our socket, and will time out.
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
            of_session = data.endswith(b"session\n")  # A read ends with the bytes that carry files.
            for descriptor in self._captures.get(of_session, ()):
                os.close(descriptor)
            self._captures[of_session] = descriptors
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

    def capture_files(self) -> list[int]:
        own = os.fstat(self.output.fileno())
        return [file for file in chain(*self._captures.values()) if not os.path.samestat(os.fstat(file), own)]

    def captured(self) -> str:
        """What pytest's capture held and had not yet reported, native code's output included."""
        texts = []
        for file in self.capture_files():
            with suppress(OSError):  # A test may have put anything behind fds 1 and 2.
                texts.append(read_descriptor(file))
        return "\n".join(filter(None, texts))

    def close(self) -> None:
        for descriptor in chain(*self._captures.values()):
            os.close(descriptor)
        for part in (self.socket, self._phase, self.prefetch):
            part.close()


class Connection(Line):
    """A worker that is one process."""

    who = "The process"
    broken_up = False  # Only ranks are ended for being out of step.

    def __init__(
        self, python: str, env: Mapping[str, str], core_dumps: bool, cwd: Path, limit: int = 0
    ) -> None:
        super().__init__(Output(limit))
        with self.far_socket:
            argv, output = worker_command(python, self), self.output
            self.process = Process(argv, env, output, cwd=cwd, pass_fds=self.far_end, core_dumps=core_dumps)

    @property
    def status(self) -> int | None:
        return self.process.status

    def close(self) -> None:
        super().close()
        self.output.close()
        self.process.close()


# How long the others may take once a rank has left a test. They may be waiting for it, and would for ever.
AFTER_A_FAILURE = 5.0
AFTER_A_SKIP = 15.0

# Every rank sends these, and only those of rank 0 are passed on.
_ALIKE = (
    messages.WantsInput,
    messages.Output,
    messages.InFixtures,
    messages.Configured,
    messages.CacheFolder,
    messages.Warnings,
    messages.TearingDown,
)


class Ranks:
    """A worker of several processes in step. When one ends or leaves others waiting, all are ended."""

    def __init__(self, context: StageContext, env: Mapping[str, str]) -> None:
        size = context.stage.ranks or 1
        self.output = Output(output_limit(len(context.leases) * size))
        self.broken_up = False  # We ended it, after its last test's result.
        self._context = context
        self._lines = [Line(self.output) for _ in range(size)]
        self.prefetch = self._lines[0].prefetch
        self._statuses: dict[int, int] = {}  # By rank, in the order of their ends.
        self._culprit: int | None = None
        self._finishing = False
        self._collected: dict[int, Collected] = {}
        self._importing: dict[int, messages.Importing] = {}
        self._results: dict[int, Result] = {}  # By rank, for the test in hand.
        self._failures: dict[int, list[Failure]] = {}  # Likewise, in the order of their first.
        self._patience: float | None = None  # When we stop waiting for the other ranks' results.
        self._unjudged: deque[Line] = deque()  # Those that wait for the answer to `TeardownFailed`.
        self._endings, far_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        python = context.project.python
        commands = [(worker_command(python, line), line.far_end) for line in self._lines]
        self.process = Process(
            [python, "-I", "-S", _SCRIPT, "ranks", json.dumps([far_end, STACK_SIGNAL, commands])],
            as_under_torchrun(env, size),
            self.output,
            cwd=context.directory,
            pass_fds=[far_end, *{descriptor for line in self._lines for descriptor in line.far_end}],
            core_dumps=context.plan.core_dumps,
        )
        os.close(far_end)
        for line in self._lines:
            line.far_socket.close()

    @property
    def who(self) -> str:
        return "The process" if self._culprit is None else f"The process of rank {self._culprit}"

    @property
    def status(self) -> int | None:
        return self.process.status if self._culprit is None else self._statuses[self._culprit]

    @property
    def phase(self) -> Phase:
        """The culprit's. One that ends after its own result has still broken a test that others are in."""
        phases = [line.phase for line in (self._lines[self._culprit or 0], *self._lines)]
        return next((phase for phase in phases if phase is not Phase.BETWEEN_TESTS), phases[0])

    def capture_files(self) -> list[int]:
        return [file for line in self._lines for file in line.capture_files()]

    def captured(self) -> str:
        if self._culprit is not None:
            return self._lines[self._culprit].captured()
        return "\n".join(
            f"Rank {rank}:\n{text}" for rank, line in enumerate(self._lines) if (text := line.captured())
        )

    def descriptors(self) -> list[int]:
        return [descriptor for line in self._lines for descriptor in line.descriptors()]

    def send(self, message: tuple[Any, ...]) -> None:
        self._finishing |= isinstance(message, messages.Finish)
        if isinstance(message, messages.TeardownJudged):
            self._unjudged.popleft().send(message)
        elif isinstance(message, messages.Spec):
            for rank, line in enumerate(self._lines):
                line.send(message._replace(rank=rank, coverage_file=f"{message.coverage_file}{rank}"))
        else:
            for line in self._lines[:1] if isinstance(message, messages.ListTests) else self._lines:
                line.send(message)

    def flush(self) -> None:
        for line in self._lines:
            line.flush()

    def receive(self) -> Iterator[object]:
        # Once a rank is gone, the others may fail merely for want of it.
        all_live = self._culprit is None and not any(line.hung_up for line in self._lines)
        self._note_endings()
        for rank, line in enumerate(self._lines):
            for message in line.receive():
                known = len(self._failures.get(rank, ()))
                yield from self._heard(rank, message)
                for failure in self._failures.get(rank, [])[known:] if all_live else ():
                    # It stands beside a death that may follow.
                    yield messages.Shown(failure.message, _on_rank(rank, failure))
        if self._culprit is None and self._patience and time.monotonic() > self._patience:
            self.broken_up = True
            self.process.kill()
            yield self._result()

    def close(self) -> None:
        os.close(self._endings)
        for line in self._lines:
            line.close()
        self.output.close()
        self.process.close()

    def _note_endings(self) -> None:
        with suppress(BlockingIOError):
            for ending in os.read(self._endings, 65536).splitlines():
                rank, status = map(int, ending.split())
                self._statuses[rank] = status
                if self._culprit is None and not self.broken_up and (status or not self._finishing):
                    self._culprit = rank
                    self.process.kill()

    def _heard(self, rank: int, message: object) -> Iterator[object]:
        match message:
            case Collected():
                self._collected[rank] = message
                if len(self._collected) == len(self._lines):
                    yield self._collection()
            case Result() if not self.broken_up:
                self._note_result(rank, message)
                if len(self._results) == len(self._lines) and self._culprit is None:
                    yield self._result()
            case messages.Shown(_, failure) if failure:
                self._failures.setdefault(rank, []).append(failure)
                self._wait_at_most(AFTER_A_FAILURE)
            case messages.Importing():  # While any rank imports a file, that file is to blame.
                self._importing[rank] = message
                blamed = [self._importing.get(self._culprit or 0, message), *self._importing.values()]
                yield next((one for one in blamed if one.path), message)
            case messages.TeardownFailed():
                self._unjudged.append(self._lines[rank])
                yield message._replace(message=f"On rank {rank}: {message.message}")
            case messages.TearingDown() if rank == 0:
                yield message._replace(after=None)  # One rank's result is not the test's.
            case _ if rank == 0 or not isinstance(message, _ALIKE):
                yield from () if isinstance(message, Result) else [message]

    def _collection(self) -> Collected:
        every = [self._collected[rank] for rank in range(len(self._lines))]
        if len({(one.size, one.digest) for one in every}) > 1:
            sizes = ", ".join(f"{one.size:,} on rank {rank}" for rank, one in enumerate(every))
            self._context.journal.problem(
                "collection", f"The ranks collected different tests ({sizes}). Collect alike on all."
            )
        return every[0]._replace(uncollected=[file for one in every for file in one.uncollected])

    def _note_result(self, rank: int, result: Result) -> None:
        self._results[rank] = result
        if result.outcome in FAILURES:
            self._failures[rank] = list(
                result.failures or [Failure(result.outcome, result.message, result.log, result.raised)]
            )
        if result.outcome not in ("passed", "xpassed"):
            self._wait_at_most(AFTER_A_FAILURE if result.outcome in FAILURES else AFTER_A_SKIP)

    def _wait_at_most(self, seconds: float) -> None:
        self._patience = self._patience or time.monotonic() + seconds * self._context.project.time_factor

    def _result(self) -> Result:
        """The one result of the test in hand: red if any rank's is, and then the first one's."""
        results, by_rank = self._results, self._failures
        self._results, self._failures, self._patience = {}, {}, None
        failures = [_on_rank(rank, one) for rank, own in by_rank.items() for one in own]
        if message := self._disagreement(results, bool(failures)):
            failures.append(Failure("error", message, ((message, 0, ""),)))
        base = results.get(next(iter(by_rank), 0)) or next(iter(results.values()), Result("failed"))
        base = base._replace(left_files=True, seconds=None, absent=False, raised=())
        if not failures:
            return next(
                (base._replace(outcome=one.outcome) for one in results.values() if one.outcome != "passed"),
                base,
            )
        log = tuple(part for one in failures for part in one.log)
        return base._replace(
            outcome=failures[0].outcome, message=failures[0].message, log=log, failures=tuple(failures)
        )

    def _disagreement(self, results: dict[int, Result], failed: bool) -> str | None:
        """The error of ranks that did not all end the test alike, beside any that one of them reported."""
        skipped = [rank for rank, one in results.items() if one.outcome == "skipped"]
        unfinished = [rank for rank in range(len(self._lines)) if rank not in results]
        if skipped and len(skipped) < len(self._lines):
            return f"Rank {skipped[0]} skipped it ({results[skipped[0]].message}), but not every rank did."
        if unfinished and failed:  # It may wait for the rank that failed, or have a hang of its own.
            return f"Rank {unfinished[0]} did not finish it after a failure, and was ended."
        if unfinished:
            rank, one = next(iter(results.items()))
            return f"Rank {rank} ended it as {one.outcome}, but not every rank finished it."
        return None


def _on_rank(rank: int, failure: Failure) -> Failure:
    log = ((f"--- rank {rank} ---", 0, ""), *failure.log)
    return failure._replace(message=f"Rank {rank}: {failure.message}", log=log)


def as_under_torchrun(env: Mapping[str, str], size: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **env,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "MASTER_ADDR": "127.0.0.1",
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "TORCHELASTIC_RUN_ID": "rocm-ci",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
