"""Leases: how many workers a stage gets, which GPUs each holds, and the variables that keep it to them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from rocm_ci.errors import UnsoundError
from rocm_ci.gpus.topology import Gpu, Host, hip_variable
from rocm_ci.plan import Stage
from rocm_ci.terms import HIP, ROCR, VISIBILITY
from rocm_ci.words import count

# The memory that the default number of workers leaves for each.
GPU_WORKER_BYTES = 2 * 2**30
CPU_WORKER_BYTES = 2**30
MOST_PER_CARD = 8  # Under `auto`.
_MOST_CPU_SLOTS = 64


@dataclass(frozen=True)
class Lease:
    devices: tuple[int, ...] = ()  # None of them: a CPU slot.
    cards: frozenset[str] = frozenset()
    shared: bool = False  # Another worker holds one of these cards too.
    fenced: bool = False  # A CPU slot on a host with GPUs, which it must not touch.
    pin: str | None = None  # The one variable that carries it, `rocr` or `hip`. Otherwise both do.
    model: str = field(default="", compare=False)  # What its GPUs are: their architecture and memory.


def plan_leases(host: Host, stage: Stage, out_of_use: Collection[str], require_gpus: bool) -> list[Lease]:
    """One lease for each worker."""
    if host.locked and stage.holds_gpus:
        raise UnsoundError(host.why_none)
    if stage.gpus == 0 or not (host.gpus or require_gpus or stage.arch or stage.min_gpus):
        slots = stage.workers or host.real_share.workers(_MOST_CPU_SLOTS, CPU_WORKER_BYTES)
        lease = Lease(fenced=host.reachable > 0 or host.locked, pin=stage.pin)
        return [lease] if stage.gpus == "all" else [lease] * slots
    gpus = _usable(host, stage, out_of_use)
    held = [gpus] if stage.gpus == "all" else _deal(gpus, stage, stage.gpus, _workers(host, stage, gpus))
    holders = Counter(card for hand in held for card in _cards(hand))
    return [
        Lease(
            tuple(gpu.index for gpu in hand),
            _cards(hand),
            pin=stage.pin,
            shared=any(holders[gpu.card] > 1 for gpu in hand),
            model=", ".join(sorted(f"{gpu.arch} {round(gpu.vram_bytes / 2**32)}" for gpu in hand)),
        )
        for hand in held
    ]


def shortage(host: Host, stage: Stage) -> str | None:
    """Words for how the runner falls short of the stage, sick cards or not. None if it has enough."""
    fitting = sum(stage.arch in (None, gpu.arch) for gpu in host.gpus)
    needed = _needed(stage, fitting)
    short = stage.gpus and fitting < needed
    return f"it needs {_wanted(stage, needed)}, and the runner has {fitting}" if short else None


def _needed(stage: Stage, fitting: int) -> int:
    return max(stage.min_gpus, 1, fitting if stage.gpus == "all" else stage.gpus)


def _wanted(stage: Stage, needed: int) -> str:
    return count(needed, f"{stage.arch} GPU" if stage.arch else "GPU")


def _cards(gpus: list[Gpu]) -> frozenset[str]:
    return frozenset(gpu.card for gpu in gpus)


def _usable(host: Host, stage: Stage, out_of_use: Collection[str]) -> list[Gpu]:
    fitting = [gpu for gpu in host.gpus if stage.arch in (None, gpu.arch)]
    healthy = [gpu for gpu in fitting if gpu.card not in out_of_use]
    needed = _needed(stage, len(fitting))
    if len(healthy) >= needed:
        return healthy
    if not host.gpus:
        found = f"has none. {host.why_none}"
    elif len(fitting) >= needed:
        sick = ", ".join(sorted(_cards(fitting) - _cards(healthy)))
        found = f"has {len(healthy)} left since card {sick} was taken out of use. Have that card looked at."
    else:
        kinds = ", ".join(f"{n} {arch}" for arch, n in Counter(gpu.arch for gpu in host.gpus).items())
        cure = "Choose another runner, or change the stage's gpus, min-gpus, arch or too-few-gpus."
        found = " ".join((f"has {kinds}.", *host.notes, cure))
    raise UnsoundError(f"Stage {stage.name} needs {_wanted(stage, needed)}, but runner {host.name} {found}")


def _workers(host: Host, stage: Stage, gpus: list[Gpu]) -> int:
    size, cards, per_card = int(stage.gpus), len(_cards(gpus)), stage.workers_per_card
    cards_each = min(size, cards)
    if per_card == "auto":  # The scheduler then decides how many of these slots work.
        per_card = MOST_PER_CARD if stage.traits.lists else None
    if per_card is None:
        return stage.workers or host.share.workers(cards // cards_each, GPU_WORKER_BYTES)
    # The small sum keeps 6 cards at 1/3 of a worker each from rounding down to 1.
    room = len(gpus) // size if per_card == "partitions" else int(cards * per_card / cards_each + 1e-9)
    return max(1, min(room, stage.workers or room))


def _deal(gpus: list[Gpu], stage: Stage, size: int, workers: int) -> list[list[Gpu]]:
    """Fills each worker's hand from the least loaded cards and partitions, in the order of the job's GPUs."""
    on_card: Counter[str] = Counter()
    on_gpu: Counter[int] = Counter()
    # A number for each card must hold even where the job has more partitions of one than of another.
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


# Left alone, the first JAX process takes three quarters of a card's memory.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def lease_environment(host: Host, lease: Lease, env: Mapping[str, str]) -> dict[str, str]:
    """`env`, changed so that a process sees the lease's GPUs and no others."""
    if not (lease.devices or host.reachable or host.locked):
        return dict(env)
    numbers = ",".join(map(str, lease.devices))
    both = {ROCR: numbers, HIP: ",".join(map(str, range(len(lease.devices))))}
    return {
        **(SHARING if lease.shared else {}),
        # Some runtimes abort when the other two variables disagree with HIP's, so they go.
        **{name: value for name, value in env.items() if name not in VISIBILITY},
        **{"rocr": {ROCR: numbers}, "hip": {HIP: numbers}}.get(lease.pin or "", both),
    }


def escape(lease: Lease, visible: Mapping[str, str | None]) -> str | None:
    """Why a process with these visibility variables is outside its lease. Seeing less of it is allowed."""
    if not (lease.devices or lease.fenced):
        return None
    own = [str(device) for device in lease.devices]
    variable = HIP if lease.pin == "hip" else ROCR
    held = f"its lease is {variable}={','.join(own)}" if own else "its lease holds no GPU"
    rocr, name = visible.get(ROCR), hip_variable(visible)
    hip = _tokens(visible[name] or "") if name else None
    if rocr is None:
        # Without ROCR's filter, HIP's numbers are the machine's.
        moved = f"{name} was set to {visible[name]!r}" if name and lease.pin == "hip" else f"{ROCR} was unset"
        return None if hip is not None and set(hip) <= set(own) else f"{moved}, but {held}"
    left = _tokens(rocr)
    if not set(left) <= set(own):
        return f"{ROCR} was set to {rocr!r}, but {held}"
    if name and left and not set(hip or ()) <= {str(position) for position in range(len(left))}:
        return f"{name} was set to {visible[name]!r}, but it counts from 0 within the lease, and {held}"
    return None


def _tokens(setting: str) -> list[str]:
    tokens = [token.strip() for token in setting.split(",") if token.strip()]
    return tokens[: tokens.index("-1")] if "-1" in tokens else tokens
