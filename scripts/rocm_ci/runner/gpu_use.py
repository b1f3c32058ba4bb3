"""Weighs the evidence that a stage's tests used the GPUs that it held."""

import shutil
import time
from collections.abc import Mapping, Sequence

from rocm_ci.gpus.leases import Lease
from rocm_ci.gpus.sysroot import NODES, read_or_empty
from rocm_ci.gpus.topology import Host
from rocm_ci.journal.records import UsedGpu
from rocm_ci.journal.writer import Journal

_PROCESSES = "sys/class/kfd/kfd/proc"
_EVERY_SECONDS = 0.05


def query_tools(env: Mapping[str, str]) -> set[str]:
    """The copies of rocminfo that a test is likely to run, by itself or through rocm_agent_enumerator."""
    paths = (env.get("PATH"), f"{env.get('ROCM_PATH', '/opt/rocm')}/bin")
    return {found for path in paths if (found := shutil.which("rocminfo", path=path))}


class GpuUse:
    """Any opening of the driver counts, unless a tool such as rocminfo is known to be all that did it."""

    def __init__(self, host: Host, journal: Journal) -> None:
        self.opened: bool | None = None  # Whether any process opened the driver, if that can be known.
        self.beside_probe = False  # It was opened while a probe ran, which `opened` leaves out.
        self.queried = False  # A worker ran a tool that only asks about the GPUs.
        self.other_users = False  # A worker's tests ran something else that may have used them.
        self.unheard: set[int] = set()  # The workers that ran tests, and have not told either.
        self._host, self._journal = host, journal
        self._proven = False
        self._due = 0.0
        self._earlier = set(host.files.names(_PROCESSES))

    def prove(self) -> None:
        if not self._proven:
            self._proven = True
            self._journal.write(UsedGpu(True))

    def look_for_queues(self, leases: Sequence[Lease]) -> None:
        """A new process with a queue on a leased card is proof. Its id is the host's, so it is of no use."""
        if self._proven or time.monotonic() < self._due:
            return
        self._due, files = time.monotonic() + _EVERY_SECONDS, self._host.files
        busy = {
            read_or_empty(files, f"{_PROCESSES}/{pid}/queues/{queue}/gpuid")
            for pid in set(files.names(_PROCESSES)) - self._earlier
            for queue in files.names(f"{_PROCESSES}/{pid}/queues")
        } - {""}
        cards = {card for lease in leases for card in lease.cards}
        nodes = (node for node, card in enumerate(self._host.node_cards) if card in cards)
        if busy and any(read_or_empty(files, f"{NODES}/{node}/gpu_id") in busy for node in nodes):
            self.prove()

    def record(self, stage: str, tools_explain_all: bool) -> None:
        if self._proven or self.opened is None:
            return
        opened, unclear = self.opened or self.beside_probe, self.other_users or bool(self.unheard)
        used = opened and (unclear or not self.queried)
        self._journal.write(UsedGpu(used))
        if not used:
            return
        if self.queried:
            why = (
                "no worker started HIP, and a tool such as rocminfo may be all that opened /dev/kfd. "
                "Their child processes could not be ruled out."
            )
        elif tools_explain_all or not self.opened:
            why = (
                "no process was seen with a queue on a GPU, and /dev/kfd was opened only while "
                f"{'rocminfo' if self.opened else 'the probe'} ran. Check that they use the ROCm build of "
                "their framework. For a CPU stage set `gpus: 0`."
            )
        else:
            return
        self._journal.warn(f"The tests of {stage} may have run on the CPU: {why}")
