"""Runs one command to its end, under a time limit, and leaves no process behind."""

import select
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.processes.output import Output
from rocm_ci.processes.process import Process, describe_status
from rocm_ci.processes.stacks import StackDump
from rocm_ci.processes.stop import Stop
from rocm_ci.words import duration

TICK = 0.05
STOP_GRACE = 2.0  # How long a cancelled run waits for its processes to die.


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
