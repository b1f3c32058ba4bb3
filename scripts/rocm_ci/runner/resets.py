"""A GPU's reset ends every process on the host that uses any GPU. It is one event, and one card's fault."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field

from rocm_ci.gpus.leases import Lease
from rocm_ci.gpus.topology import Host
from rocm_ci.journal.writer import Journal
from rocm_ci.words import count

TOGETHER_SECONDS = 10.0
MOST_EXCUSES = 3  # Of unexplained resets, for one test or slot. After that, its deaths are its own.
# A reset for an ECC error arrives as a memory fault.
_EXCEPTION = re.compile(
    r"(?:HW Exception|Memory access fault(?=.*exact address\)\. Reason: SRAM ECC failure))"
    r" by GPU node-(\d{1,4}) \(Agent handle: 0x"
)


def reset_card(host: Host, output: str) -> str | None:
    """The card that the runtime's last words name, if they tell of a hardware exception."""
    nodes = [int(node) for node in _EXCEPTION.findall(output)]
    return (host.node_cards[nodes[-1]] or None) if nodes and nodes[-1] < len(host.node_cards) else None


@dataclass(eq=False)
class Reset:
    card: str
    heard: float
    log: str
    slots: dict[int, Lease] = field(default_factory=dict)  # Those whose workers it ended.

    @property
    def is_explained(self) -> bool:
        """Whether it ended a worker on its own card. That one has only so many attempts to cause more."""
        return any(self.card in lease.cards for lease in self.slots.values())


class Resets:
    """The resets that one stage has heard of."""

    def __init__(self, host: Host) -> None:
        self.heard = 0  # Processes that a reset has ended.
        self.locked: dict[float, float] = {}  # When the driver may have been locked: from when, until when.
        self._host = host
        self._events: list[Reset] = []
        self._stood_by: defaultdict[object, list[Reset]] = defaultdict(list)

    def met(self, began: float, ended: float) -> bool:
        """Whether the driver may have turned away a process that ran then, so that it saw no GPU."""
        return any(began < end and ended > start for start, end in self.locked.items())

    def hear(self, output: str, lease: Lease, slot: int) -> Reset | None:
        """The reset that ended a process with this output, if one did."""
        card = reset_card(self._host, output)
        if card is None or not lease.cards:
            return None
        now = time.monotonic()
        event = next((event for event in reversed(self._events) if event.card == card), None)
        # A slot's next process can only have died of a later one.
        if event is None or now > event.heard + TOGETHER_SECONDS or slot in event.slots:
            self._events.append(event := Reset(card, now, output))
        event.slots[slot] = lease
        self.heard += 1
        return event

    def excuses(self, event: Reset, lease: Lease, victim: object) -> bool:
        """Whether the victim, a test or a slot, was a mere bystander."""
        if event.card in lease.cards:
            return False
        self._stood_by[victim].append(event)
        unexplained = sum(not one.is_explained for one in self._stood_by[victim])
        # A real reset ends the others too. A card that dies alone time after time is sick, whatever it says.
        victims = [
            one.cards for earlier in self._events if earlier is not event for one in earlier.slots.values()
        ]
        always_alone = len(victims) >= MOST_EXCUSES and set(victims) == {lease.cards}
        return unexplained <= MOST_EXCUSES and not always_alone

    def record(self, journal: Journal) -> None:
        for event in self._events:
            if bystanders := sum(event.card not in lease.cards for lease in event.slots.values()):
                indices = ",".join(str(gpu.index) for gpu in self._host.gpus if gpu.card == event.card)
                name = f"GPU {indices}" if indices else "A GPU outside this job"
                journal.problem(
                    "reset",
                    f"{name} (card {event.card}) on {self._host.name} was reset, which ended "
                    f"{count(bystanders, 'worker')} on other cards. Their tests are not to blame.",
                    "warning",
                    event.log,
                )
