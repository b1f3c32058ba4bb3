"""The CPUs and memory that a job really has by its cgroups, what is unused, and the kernel's OOM kills."""

import math
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from rocm_ci.gpus.sysroot import Folder, Sysroot, is_number, numbers, read_numbers, read_or_empty

CGROUPS = "sys/fs/cgroup"
_SCALES = {
    "": 1.0,
    "m": 0.001,
    **{letter: 1000.0**power for power, letter in enumerate("kMGT", 1)},
    **{f"{letter}i": 1024.0**power for power, letter in enumerate("KMGT", 1)},
}


@dataclass(frozen=True)
class Share:
    cpus: float = math.inf
    memory_bytes: float = math.inf

    def workers(self, wanted: int, bytes_each: int) -> int:
        """As many of the wanted workers as get a CPU and their memory, and at least one."""
        return max(1, int(min(wanted, self.cpus, self.memory_bytes / bytes_each)))


def measure_share(files: Sysroot, environ: Mapping[str, str]) -> Share:
    cpus = [_quantity(environ.get("KUBE_CPU_REQUEST", ""))]
    memory = [_quantity(environ.get("KUBE_MEMORY_REQUEST", ""))]
    if files == Folder():
        cpus.append(len(os.sched_getaffinity(0)))
        memory.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in cgroups(files):
        cpus.append(_ratio(*read_or_empty(files, f"{CGROUPS}{group}/cpu.max").partition(" ")[::2]))
        old_cpu = f"{CGROUPS}/cpu{group}/cpu.cfs"
        cpus.append(_ratio(*(read_or_empty(files, f"{old_cpu}_{part}_us") for part in ("quota", "period"))))
        memory.append(_quantity(read_or_empty(files, f"{CGROUPS}{group}/memory.max")))
        memory.append(_quantity(read_or_empty(files, f"{CGROUPS}/memory{group}/memory.limit_in_bytes")))
    return Share(min(cpus), min(memory))


def cgroups(files: Sysroot) -> set[str]:
    """The cgroups whose limits hold: the root, this process's own, and those above them."""
    lines = read_or_empty(files, "proc/self/cgroup").splitlines()
    own = (PurePosixPath(line.split(":", 2)[-1]) for line in lines)
    return {"", *(str(group).rstrip("/") for path in own for group in (path, *path.parents))}


def _ratio(quota: str, period: str) -> float:
    return int(quota) / int(period) if is_number(quota) and is_number(period) and int(period) else math.inf


def _quantity(text: str) -> float:
    """Parses a Kubernetes quantity, such as `25`, `2500m` or `64Gi`. Anything else is no limit."""
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?)([A-Za-z]*)", text.strip())
    return (float(found[1]) * _SCALES.get(found[2], 0) if found else 0) or math.inf


def out_of_memory_kills(files: Sysroot) -> int:
    """Counts the kills for lack of memory so far in this process's own cgroup, of either version."""
    for group in sorted(cgroups(files), key=len, reverse=True):
        for path in (f"{CGROUPS}{group}/memory.events", f"{CGROUPS}/memory{group}/memory.oom_control"):
            if (kills := read_numbers(files, path).get("oom_kill")) is not None:
                return kills
    return 0


_SHORTEST_WINDOW = 0.4  # Seconds. The kernel counts in hundredths.


class Memory(NamedTuple):
    available: int
    total: int


class Load:
    """Measures the unused CPUs and memory: of the real machine, also where the host is simulated."""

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
        own = read_numbers(self._files, f"{CGROUPS}/cpu.stat").get("usage_usec")
        per_second = os.sysconf("SC_CLK_TCK")
        return idle / per_second, busy / per_second if own is None else own / 1e6
