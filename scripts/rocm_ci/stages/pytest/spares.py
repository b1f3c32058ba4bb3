"""Replacements that are started before they are needed, and whether the host has room for them."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.stages.pytest.connection import Connection
from rocm_ci.stages.pytest.controller import Controller
from rocm_ci.worker import messages

_IDLE_CPUS = 0.8  # For each spare.
_SHORTEST_WINDOW = 0.5  # Seconds. The kernel counts in hundredths.
_LEAST_FREE_KIB = 2 * 2**20


@dataclass
class Spare:
    """A worker that has its `Spec` and imports the suite, while the one that it will replace still runs."""

    connection: Connection
    spec: messages.Spec
    resets: int  # How many had been heard of at its start. It would not survive another.
    wants_input: bool = False

    def pump(self, controller: Controller) -> None:
        """Keeps it from waiting for us. All else that it says is kept for when it takes over."""
        self.connection.flush()
        heard = list(self.connection.receive())
        self.connection.unread = [one for one in heard if not isinstance(one, messages.WantsInput)]
        self.wants_input |= len(self.connection.unread) < len(heard)
        if self.wants_input and (data := controller.input_for(self.spec.name)) is not None:
            self.wants_input = False
            self.connection.send(messages.Input(self.spec.name, data))


class Headroom:
    """Measures what the host leaves unused, of the CPUs that this job may have."""

    def __init__(self, cpus: float, proc: Path = Path("/proc")) -> None:
        self._cpus, self._proc = cpus, proc
        self._since, self._idle_seconds = time.monotonic(), self._read_idle_seconds()
        self._idle_cpus = 0.0

    def claim(self) -> bool:
        """Takes the room for one spare, if there is any."""
        if (window := time.monotonic() - self._since) >= _SHORTEST_WINDOW:
            before, self._idle_seconds = self._idle_seconds, self._read_idle_seconds()
            beyond_quota = max(len(os.sched_getaffinity(0)) - self._cpus, 0)
            self._idle_cpus = (self._idle_seconds - before) / window - beyond_quota
            self._since += window
        if self._idle_cpus < _IDLE_CPUS or not self._has_memory():
            return False
        self._idle_cpus -= _IDLE_CPUS
        return True

    def _read_idle_seconds(self) -> float:
        ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        return sum(int(row[4]) for row in self._rows("stat") if row[0] in ours) / os.sysconf("SC_CLK_TCK")

    def _has_memory(self) -> bool:
        sizes = {row[0]: int(row[1]) for row in self._rows("meminfo")}
        return sizes.get("MemAvailable:", 0) >= max(_LEAST_FREE_KIB, sizes.get("MemTotal:", 0) // 4)

    def _rows(self, name: str) -> list[list[str]]:
        try:
            return [line.split() for line in (self._proc / name).read_text("ascii").splitlines() if line]
        except OSError:
            return []
