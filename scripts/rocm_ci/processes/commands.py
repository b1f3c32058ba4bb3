"""Runs one command or script to its end, its time limit or the run's stop, and leaves no process behind."""

import re
import select
import shlex
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.processes.process import Output, Process, describe_status
from rocm_ci.processes.stacks import StackDump
from rocm_ci.text import decode
from rocm_ci.words import duration

TICK = 0.05
STOP_GRACE = 2.0  # How long a cancelled run waits for its processes to die.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stop(ExitStack):
    """Turns signals into a `reason` while entered. Every wait polls it, so reports can still be written."""

    def __init__(self, deadline: float | None = None, outer: "Stop | None" = None) -> None:
        """One with an `outer` is for a part of the work. It stops with that too, and need not be entered."""
        super().__init__()
        self._outer = outer
        self._deadline = deadline  # Seconds since the epoch.
        self._reason: str | None = None
        self.cancelled = False  # By a signal, and not by its deadline.

    def __enter__(self) -> "Stop":
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                self.callback(signal.signal, number, signal.signal(number, self._on_signal))
        return self

    @property
    def reason(self) -> str | None:
        if self._reason is None and self._deadline is not None and time.time() >= self._deadline:
            self._reason = "its deadline came, just before the job's time limit"
        return (self._outer and self._outer.reason) or self._reason

    @property
    def seconds_left(self) -> float:
        return float("inf") if self._deadline is None else self._deadline - time.time()

    def _on_signal(self, number: int, _: object) -> None:
        self.cancelled |= not self._reason
        self._reason = self._reason or f"it was cancelled by {signal.Signals(number).name}"


@dataclass(frozen=True)
class Completed:
    status: int | None  # Negative for a signal; None if it could not be killed.
    seconds: float
    output: str  # Its head and tail; after a timeout, with the stacks.
    timed_out: bool = False
    stopped: bool = False  # The run was cancelled, or reached its deadline.

    @property
    def ok(self) -> bool:
        return self.status == 0 and not self.timed_out and not self.stopped

    @property
    def ending(self) -> str:
        """How the command ended, in words that go on from its name."""
        if self.timed_out:
            return f"timed out after {duration(self.seconds)}"
        return "was cut short" if self.stopped else describe_status(self.status)


def bash(script: str) -> list[str]:
    return ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]


def run_command(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    stop: Stop,
    limit: float | None = None,
    cwd: Path | None = None,
    on_output: Callable[[str], None] | None = None,
    core_dumps: bool = False,
    on_tick: Callable[[], None] | None = None,
) -> Completed:
    """Runs a command to its end. `on_output` gets whole lines while it runs."""
    with (
        closing(Output()) as output,
        closing(Process(argv, env, output.fileno(), cwd=cwd, core_dumps=core_dumps)) as process,
    ):
        started = time.monotonic()
        seconds = 0.0
        stacks: StackDump | None = None
        stopped_at: float | None = None
        poll = select.poll()
        poll.register(process, select.POLLIN)
        while not process.finished() and not (stopped_at and time.monotonic() > stopped_at + STOP_GRACE):
            if process.status is None and not stacks and not stopped_at:
                seconds = time.monotonic() - started
                stacks = StackDump(process.pid) if limit is not None and seconds > limit else None
            if stop.reason and not stopped_at:
                stopped_at = time.monotonic()
            if stopped_at or (stacks and stacks.done):
                process.kill()
            if on_output and (lines := output.new_lines()):
                on_output(lines)
            if on_tick:
                on_tick()
            poll.poll(TICK * 1000)
        if on_output and (lines := output.new_lines(final=True)):
            on_output(lines)
        if stacks:
            text = f"{output.text()}\n--- stacks at the time limit ---\n{stacks.text}\n"
            return Completed(process.status, seconds, text, timed_out=True)
        return Completed(process.status, time.monotonic() - started, output.text(), stopped=bool(stopped_at))


def end_all(processes: Sequence[Process]) -> None:
    """Kills these processes, and waits a short while for them to be gone."""
    for process in processes:
        process.kill()
    deadline = time.monotonic() + STOP_GRACE
    while time.monotonic() < deadline and not all(process.finished() for process in processes):
        time.sleep(0.005)


_SEPARATOR = re.compile(r"\n|;|&&|\|[|&]?")
_ONLY_CLOSES = re.compile(r"""(?:(?:^|\s)#[^\n'"]*|\n\s*#.*|[\s;]|(?<=[\s;])(?:fi|\}))\Z""")
_SPELLING = re.compile(r"[\s\\]|1(?=>)")  # bash prints a command back in its own way.


class Script:
    """A shell script that can tell afterwards whether it stopped before its last command."""

    def __init__(self, text: str, trace: Path) -> None:
        """Takes the file in which to note each command. A script of one command needs none."""
        self._text = text
        self._body = text.replace("\\\n", " ")
        while closing := _ONLY_CLOSES.search(self._body):
            self._body = self._body[: closing.start()]
        self._trace = trace if _SEPARATOR.search(self._body) else None

    def argv(self) -> list[str]:
        if not self._trace:
            return bash(self._text)
        self._trace.write_bytes(b"")
        # `$_` goes last, and so keeps its value. The trap shares the first line, so line numbers stay true.
        note = f"""printf '%s\\0%.0s' "$BASH_COMMAND" "$_" >> {shlex.quote(str(self._trace))}"""
        return bash(f"trap {shlex.quote(note)} DEBUG; {self._text}")

    def stopped_early(self) -> bool:
        """Whether its last command never began. Where that is unknown, as in a loop, it counts as so."""
        if not self._trace:
            return False
        begun = [_plain(command) for command in decode(self._trace.read_bytes()).split("\0")[:-1]] or [""]
        written = [_plain(command) for command in _SEPARATOR.split(self._body)]
        last = begun[-1]
        is_last = sorted(last) == sorted(written[-1]) or (
            bool(_SEPARATOR.search(last)) and _plain(self._body).endswith(last)
        )
        functions = tuple(map("".join, re.findall(r"([\w-]+)\s*\(\s*\)|\bfunction\s+([\w-]+)", self._body)))
        return not is_last or last.startswith(("(", *functions)) or begun.count(last) < written.count(last)


def _plain(command: str) -> str:
    return _SPELLING.sub("", re.sub(r"^\s*(?:then|else|time|\{)\s", "", command))
