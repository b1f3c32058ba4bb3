"""Takes the stacks of a hanging process from outside, which needs neither its GIL nor its signals."""

import re
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rocm_ci.processes.keeper import descendants
from rocm_ci.text import clip, decode

TIME_LIMIT = 30.0
_AT_ONCE = 8
_STACK_LIMIT = 48 * 1024
_RANK_ARGUMENT = re.compile(r"^ {12}(?:global_|local_)?rank: (\d+)$", re.MULTILINE)
_VARIABLES = re.compile(r"^ {8}.*\n?", re.MULTILINE)  # py-spy lists them below each frame.
_ITS_OWN = re.compile(r"^(?:Process|Python v|\[New ).*|Thread \w+|LWP \d+|0x[0-9a-f]+", re.MULTILINE)
# The frames of a process that only waits for another.
_WAITS = re.compile(
    r"^ +(?:\w+\.)*(?:\w*(?:all_?reduce|all_?gather|all_to_all|reduce_scatter|broadcast|barrier"
    r"|collective|recv)\w*|join|wait|waitpid|communicate|launch_ranks) \("
    r"|/(?:resource_tracker|forkserver)\.py",
    re.MULTILINE | re.IGNORECASE,
)


class _Stack(NamedTuple):
    pid: int
    rank: int | None
    state: str
    text: str

    @property
    def name(self) -> str:
        return f"Process {self.pid}" + ("" if self.rank is None else f" (rank {self.rank})")


class StackDump:
    """Takes the stacks of a process and all its descendants in the background, while other workers go on."""

    def __init__(self, pid: int | None) -> None:
        self._stacks: list[_Stack] = []
        self._deadline = time.monotonic() + TIME_LIMIT
        self._pids = [pid, *descendants(pid)] if pid else []
        self._waiting = deque(self._pids)
        self._threads = [threading.Thread(target=self._take_all, daemon=True) for _ in self._pids[:_AT_ONCE]]
        for thread in self._threads:
            thread.start()

    @property
    def done(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads) or time.monotonic() > self._deadline

    @property
    def text(self) -> str:
        """Each distinct stack once, with the likeliest culprit's first."""
        parts = []
        for first, *others in self._alike():
            also = f"Alike: {', '.join(other.name for other in others)}\n" if others else ""
            parts.append(f"{first.name}{first.state}\n{also}{first.text}")
        if late := sorted(set(self._pids) - {stack.pid for stack in self._stacks}):
            parts.append(f"There was no time for the stacks of the processes {', '.join(map(str, late))}.")
        return "\n\n".join(parts)

    @property
    def odd_one(self) -> str:
        """Words that name the rank whose stack stands out, to end a sentence with."""
        ranked = [stacks for stacks in self._alike() if stacks[0].rank is not None]
        return f"; the stack of rank {ranked[0][0].rank} differs" if ranked[1:] and not ranked[0][1:] else ""

    def _alike(self) -> list[list[_Stack]]:
        groups: dict[str, list[_Stack]] = {}
        for stack in sorted(self._stacks, key=lambda stack: (stack.rank or 0, self._pids.index(stack.pid))):
            groups.setdefault(_ITS_OWN.sub("", stack.text), []).append(stack)

        def innocence(stacks: list[_Stack]) -> tuple[bool, bool, int]:
            main_thread = stacks[0].text.partition("Thread ")[2].partition("\nThread ")[0]
            return not main_thread, bool(_WAITS.search(main_thread)), len(stacks)

        return sorted(groups.values(), key=innocence)

    def _take_all(self) -> None:
        with suppress(IndexError):
            while time.monotonic() < self._deadline:
                pid = self._waiting.popleft()
                state, text = _kernel_state(pid), self._take(pid)
                text, rank = _VARIABLES.sub("", text), _rank(pid, text)
                self._stacks.append(_Stack(pid, rank, state, clip(text, _STACK_LIMIT).strip()))

    def _take(self, pid: int) -> str:
        complaint = "neither py-spy nor gdb is installed"
        for command in _dumpers(pid):
            limit = max((self._deadline - time.monotonic()) * 0.6, 0.1)
            try:
                done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit)
            except (OSError, subprocess.TimeoutExpired) as error:
                complaint = str(error)
                continue
            if done.returncode == 0 and b"Thread" in done.stdout:
                return decode(done.stdout)
            complaint = decode(done.stderr).strip().partition("\n")[0]
        return f"No stack could be taken from outside ({complaint}). A container needs --cap-add=SYS_PTRACE."


def _dumpers(pid: int) -> Iterator[list[str]]:
    if spy := shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy"):
        yield [spy, "dump", "--native", "--locals", "--full-filenames", "--pid", str(pid)]
        # A process that is stuck in a driver cannot be paused, but its memory can be read.
        yield [spy, "dump", "--nonblocking", "--full-filenames", "--pid", str(pid)]
    if gdb := shutil.which("gdb"):
        yield [gdb, "-nx", "-batch", "-readnever", "-p", str(pid), "-ex", "thread apply all bt 40"]


def _rank(pid: int, dump: str) -> int | None:
    """From torchrun's variable, or else from an argument of that name, as `spawn` passes it."""
    with suppress(OSError):
        if found := re.search(rb"(?:^|\0)RANK=(\d{1,9})\0", Path(f"/proc/{pid}/environ").read_bytes()):
            return int(found[1])
    return next(map(int, reversed(_RANK_ARGUMENT.findall(dump))), None)


def _kernel_state(pid: int) -> str:
    try:
        stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
        waiting = Path(f"/proc/{pid}/wchan").read_text()
    except OSError:
        return ""
    name, _, rest = stat.partition("(")[2].rpartition(")")
    return f" ({name}), state {rest.split()[0]}" + (f", in {waiting}" if waiting not in ("", "0") else "")
