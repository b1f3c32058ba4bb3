"""The slot table: how many workers a stage gets, and which GPUs each of them holds."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from rocm_ci.config.plan import Stage
from rocm_ci.errors import UnsoundError
from rocm_ci.gpus.topology import Gpu, Host
from rocm_ci.text import count

# The memory that the default number of workers leaves for each.
GPU_WORKER_BYTES = 2 * 2**30
CPU_WORKER_BYTES = 2**30
_MOST_CPU_SLOTS = 64


@dataclass(frozen=True)
class Lease:
    devices: tuple[int, ...] = ()  # None of them: a CPU slot.
    cards: frozenset[str] = frozenset()
    shared: bool = False  # Another worker holds one of these cards too.
    fenced: bool = False  # A CPU slot on a host with GPUs, which it must not touch.


def plan_leases(host: Host, stage: Stage, drained: Collection[str], require_gpus: bool) -> list[Lease]:
    """One lease for each worker."""
    if stage.gpus == 0 or not (host.gpus or require_gpus or stage.arch or stage.min_gpus):
        slots = stage.workers or host.real_share.workers(_MOST_CPU_SLOTS, CPU_WORKER_BYTES)
        return [Lease(fenced=host.reachable > 0)] * (1 if stage.gpus == "all" else slots)
    gpus = _usable(host, stage, drained)
    held = [gpus] if stage.gpus == "all" else _deal(gpus, stage, stage.gpus, _workers(host, stage, gpus))
    holders = Counter(card for hand in held for card in _cards(hand))
    return [
        Lease(tuple(gpu.index for gpu in hand), _cards(hand), any(holders[gpu.card] > 1 for gpu in hand))
        for hand in held
    ]


def shortage(host: Host, stage: Stage) -> str | None:
    """Words for how the runner falls short of the stage, drained cards aside. None if it has enough."""
    fitting = sum(stage.arch in (None, gpu.arch) for gpu in host.gpus)
    needed = _needed(stage, fitting)
    return (
        f"it needs {_wanted(stage, needed)}, and the runner has {fitting}"
        if stage.gpus and fitting < needed
        else None
    )


def _needed(stage: Stage, fitting: int) -> int:
    return max(stage.min_gpus, 1, fitting if stage.gpus == "all" else stage.gpus)


def _wanted(stage: Stage, needed: int) -> str:
    return count(needed, f"{stage.arch} GPU" if stage.arch else "GPU")


def _cards(gpus: list[Gpu]) -> frozenset[str]:
    return frozenset(gpu.card for gpu in gpus)


def _usable(host: Host, stage: Stage, drained: Collection[str]) -> list[Gpu]:
    fitting = [gpu for gpu in host.gpus if stage.arch in (None, gpu.arch)]
    healthy = [gpu for gpu in fitting if gpu.card not in drained]
    needed = _needed(stage, len(fitting))
    if len(healthy) >= needed:
        return healthy
    if not host.gpus:
        found = f"has none. {host.why_none}"
    elif len(fitting) >= needed:
        sick = ", ".join(sorted(_cards(fitting) - _cards(healthy)))
        found = f"has {len(healthy)} left after draining card {sick}. Have that card looked at."
    else:
        kinds = ", ".join(f"{n} {arch}" for arch, n in Counter(gpu.arch for gpu in host.gpus).items())
        cure = "Choose another runner, or change the stage's gpus, min-gpus, arch or too-few-gpus."
        found = " ".join((f"has {kinds}.", *host.notes, cure))
    raise UnsoundError(f"Stage {stage.name} needs {_wanted(stage, needed)}, but runner {host.name} {found}")


def _workers(host: Host, stage: Stage, gpus: list[Gpu]) -> int:
    size, cards, density = int(stage.gpus), len(_cards(gpus)), stage.workers_per_card
    cards_each = min(size, cards)
    if density is None:
        return stage.workers or host.share.workers(cards // cards_each, GPU_WORKER_BYTES)
    # The small sum keeps 6 cards at a density of 1/3 from rounding down to 1.
    room = len(gpus) // size if density == "partitions" else int(cards * density / cards_each + 1e-9)
    return max(1, min(room, stage.workers or room))


def _deal(gpus: list[Gpu], stage: Stage, size: int, workers: int) -> list[list[Gpu]]:
    """Fills each worker's hand from the least loaded cards and partitions, in the grant's order."""
    on_card: Counter[str] = Counter()
    on_gpu: Counter[int] = Counter()
    # A number for each card must hold even where the grant has more partitions of one than of another.
    cards_first = stage.workers_per_card not in (None, "partitions")

    def load(gpu: Gpu, hand: list[Gpu]) -> tuple[int, ...]:
        card = (sum(held.card == gpu.card for held in hand), on_card[gpu.card])
        return (*card, on_gpu[gpu.index]) if cards_first else (on_gpu[gpu.index], *card)

    hands = []
    for _ in range(workers):
        hand: list[Gpu] = []
        free = list(gpus)
        for _ in range(size):
            loads = [load(gpu, hand) for gpu in free]
            hand.append(free.pop(loads.index(min(loads))))
        on_card.update(_cards(hand))
        on_gpu.update(gpu.index for gpu in hand)
        hands.append(hand)
    return hands
