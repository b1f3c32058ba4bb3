"""Measures what is unused of the CPUs and the memory that a job may have."""

import os
import time
from typing import NamedTuple

from rocm_ci.gpus.cgroups import CGROUPS
from rocm_ci.gpus.sysroot import Folder, Sysroot, numbers, read_or_empty

_SHORTEST_WINDOW = 0.4  # Seconds. The kernel counts in hundredths.


class Memory(NamedTuple):
    available: int
    total: int


class Load:
    """It watches the real machine, also where the host is simulated."""

    def __init__(self, cpus: float, files: Sysroot | None = None) -> None:
        self._cpus, self._files = cpus, files or Folder()
        self._since, self._seconds = time.monotonic(), self._cpu_seconds()

    def idle_cpus(self) -> float | None:
        """How many went unused since the last answer. None if that was too short a while ago to tell."""
        window = time.monotonic() - self._since
        if window < _SHORTEST_WINDOW:
            return None
        before, self._seconds = self._seconds, self._cpu_seconds()
        self._since += window
        idle, used = ((now - then) / window for now, then in zip(self._seconds, before, strict=True))
        return min(idle, self._cpus - used)

    def memory(self) -> Memory:
        sizes = numbers(read_or_empty(self._files, "proc/meminfo").replace(" kB", ""))
        return Memory(sizes.get("MemAvailable", 0) * 1024, sizes.get("MemTotal", 0) * 1024)

    def _cpu_seconds(self) -> tuple[float, float]:
        """The idle time of the CPUs that we may run on, and what the container, or else anyone, used."""
        ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        rows = (line.split() for line in read_or_empty(self._files, "proc/stat").splitlines() if line)
        ticks = [list(map(int, row[1:5])) for row in rows if row[0] in ours]
        idle, busy = sum(row[3] for row in ticks), sum(sum(row[:3]) for row in ticks)
        own = numbers(read_or_empty(self._files, f"{CGROUPS}/cpu.stat")).get("usage_usec")
        per_second = os.sysconf("SC_CLK_TCK")
        return idle / per_second, busy / per_second if own is None else own / 1e6
