"""Connects `workers-per-card: auto` to the host and the history."""

from rocm_ci.gpus.describe import memory_in_use
from rocm_ci.gpus.leases import GPU_WORKER_BYTES
from rocm_ci.gpus.load import Load
from rocm_ci.journal.records import WorkersChosen
from rocm_ci.runner.context import StageContext
from rocm_ci.scheduling.density import Density
from rocm_ci.words import count

_IDLE_SHARE = 0.2  # Of the CPUs, below which more workers would only wait for them.


class AutoDensity:
    def __init__(self, context: StageContext) -> None:
        leases = context.leases
        cards = max(len({card for lease in leases for card in lease.cards}) // len(leases[0].cards), 1)
        self.density = Density(min(cards, len(leases)), cards, len(leases))
        if remembered := context.history.of_stage(context.plan.mode, context.stage.name).workers:
            self.density.workers = max(min(remembered[0], len(leases)), 1)
            self.density.settled = remembered[1]
            self.density.why = "the history had that"
        self._context = context
        self._load = Load(context.host.real_share.cpus)

    def look(self) -> None:
        """Tells the density whether twice the workers would fit."""
        host = self._context.host
        if self.density.settled or (idle := self._load.idle_cpus()) is None:
            return
        needed = self.density.workers * GPU_WORKER_BYTES // 4
        self.density.has_room = (
            idle > _IDLE_SHARE * host.real_share.cpus
            and min(self._load.memory().available, host.real_share.memory_bytes / 2) > needed
            and memory_in_use(host) < 0.5
        )

    def record(self) -> None:
        density, journal = self.density, self._context.journal
        journal.write(WorkersChosen(density.workers, density.settled))
        each = f"{density.workers / density.cards:g} for each card"
        journal.note(
            f"`workers-per-card: auto` chose {count(density.workers, 'worker')} for the stage "
            f"{self._context.stage.name}, {each}, since {density.why}."
        )
