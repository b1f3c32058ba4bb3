"""Connects `workers-per-card: auto` to the host and the history."""

import time
from contextlib import suppress
from pathlib import Path

from rocm_ci.gpus.describe import memory_in_use
from rocm_ci.gpus.leases import GPU_WORKER_BYTES
from rocm_ci.gpus.sysroot import numbers
from rocm_ci.runner.context import StageContext
from rocm_ci.scheduling.density import Density
from rocm_ci.text import count

_LOOK_EVERY = 0.4
_BUSY_SHARE = 0.8  # Of the CPUs, beyond which more workers would only wait for them.


class AutoDensity:
    def __init__(self, context: StageContext) -> None:
        leases = context.leases
        cards = max(len({card for lease in leases for card in lease.cards}) // len(leases[0].cards), 1)
        self.density = Density(min(cards, len(leases)), cards, len(leases))
        if remembered := context.history.of_stage(context.plan.mode, context.stage.name).workers:
            self.density.workers, self.density.settled = (
                max(min(remembered[0], len(leases)), 1),
                remembered[1],
            )
            self.density.why = "the history had that"
        self._context = context
        self._looked, self._busy = time.monotonic(), _busy_seconds()

    def look(self) -> None:
        """Tells the density whether twice the workers would fit."""
        now, host = time.monotonic(), self._context.host
        if self.density.settled or now < self._looked + _LOOK_EVERY:
            return
        busy = _busy_seconds()
        cpus = (busy - self._busy) / (now - self._looked)
        self._looked, self._busy = now, busy
        memory = numbers(Path("/proc/meminfo").read_text().replace(" kB", "")).get("MemAvailable", 0) * 1024
        needed = self.density.workers * GPU_WORKER_BYTES // 4
        self.density.has_room = (
            cpus < _BUSY_SHARE * host.real_share.cpus
            and min(memory, host.real_share.memory_bytes / 2) > needed
            and memory_in_use(host) < 0.5
        )

    def record(self) -> None:
        density, journal = self.density, self._context.journal
        journal.density(density.workers, density.settled)
        each = f"{density.workers / density.cards:g} for each card"
        journal.notice(
            f"`workers-per-card: auto` chose {count(density.workers, 'worker')} for the stage "
            f"{self._context.stage.name}, {each}, since {density.why}."
        )


def _busy_seconds() -> float:
    """The CPU time so far: the container's, or else the whole host's."""
    with suppress(OSError, KeyError):
        return numbers(Path("/sys/fs/cgroup/cpu.stat").read_text())["usage_usec"] / 1e6
    user, nice, system = Path("/proc/stat").read_text().split()[1:4]
    return (int(user) + int(nice) + int(system)) / 100
