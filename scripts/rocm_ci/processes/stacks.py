"""Takes the stacks of a hanging process from outside, which needs neither its GIL nor its signals."""

import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rocm_ci.processes.keeper import descendants
from rocm_ci.text import clip, decode

TIME_LIMIT = 30.0
MAX_PROCESSES = 9  # A launcher and a rank on each of eight GPUs.


class StackDump:
    """Takes a process tree's stacks in the background, so that other workers go on."""

    def __init__(self, pid: int | None) -> None:
        self._parts: list[str] = []
        self._deadline = time.monotonic() + TIME_LIMIT
        self._thread = threading.Thread(target=self._take_all, args=(pid,), daemon=True)
        self._thread.start()

    @property
    def done(self) -> bool:
        return not self._thread.is_alive() or time.monotonic() > self._deadline

    @property
    def text(self) -> str:
        return "\n\n".join(self._parts)

    def _take_all(self, root: int | None) -> None:
        for pid in [root, *descendants(root)][:MAX_PROCESSES] if root else []:
            self._parts.append(f"Process {pid}{_kernel_state(pid)}\n{self._take(pid)}")

    def _take(self, pid: int) -> str:
        complaint = "neither py-spy nor gdb is installed"
        for command in _dumpers(pid):
            try:
                done = subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=max((self._deadline - time.monotonic()) * 0.6, 0.1),
                    check=False,
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                complaint = str(error)
                continue
            if done.returncode == 0 and b"Thread" in done.stdout:
                return clip(decode(done.stdout), 48 * 1024).strip()
            complaint = decode(done.stderr).strip().partition("\n")[0]
        return f"No stack could be taken from outside ({complaint}). A container needs --cap-add=SYS_PTRACE."


def _dumpers(pid: int) -> Iterator[list[str]]:
    if spy := shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy"):
        yield [spy, "dump", "--native", "--full-filenames", "--pid", str(pid)]
        # A process that is stuck in a driver cannot be paused, but its memory can be read.
        yield [spy, "dump", "--nonblocking", "--full-filenames", "--pid", str(pid)]
    if gdb := shutil.which("gdb"):
        yield [gdb, "-nx", "-batch", "-readnever", "-p", str(pid), "-ex", "thread apply all bt 40"]


def _kernel_state(pid: int) -> str:
    try:
        name, _, rest = (
            Path(f"/proc/{pid}/stat").read_text(errors="replace").partition("(")[2].rpartition(")")
        )
        waiting = Path(f"/proc/{pid}/wchan").read_text()
    except OSError:
        return ""
    return f" ({name}), state {rest.split()[0]}" + (f", in {waiting}" if waiting not in ("", "0") else "")
