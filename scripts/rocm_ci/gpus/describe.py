"""What the driver tells of a host and its cards: memory, load and errors, as figures and in words."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from rocm_ci.gpus.sysroot import NODES, VARIABLE, Sysroot, read_number, read_numbers
from rocm_ci.gpus.topology import Gpu, Host
from rocm_ci.words import count, size

_ERROR_KINDS = {"ue": "uncorrectable", "de": "deferred", "ce": "correctable"}


def card_evidence(host: Host, card: str) -> str:
    """One line on the card's held memory, load and error counters."""
    gpu = next((gpu for gpu in host.gpus if gpu.card == card), None)
    facts = "; ".join(_facts(host.files, gpu)) if gpu else ""
    return f"card {card}: {facts or 'the driver gives no memory or error counters'}"


def uncorrectable_errors(host: Host) -> dict[str, int]:
    """By card, how many the driver has counted."""
    return {
        gpu.card: sum(one.get("ue", 0) + one.get("de", 0) for one in _counters(host.files, gpu).values())
        for gpu in host.gpus
    }


def memory_in_use(host: Host) -> float:
    """The share of its memory that the fullest card has given out. 0 where the driver does not say."""
    return max((_share_in_use(host, gpu) for gpu in host.gpus), default=0)


def _share_in_use(host: Host, gpu: Gpu) -> float:
    """A partition is full long before its card is."""
    used, total = _memory(host.files, gpu)
    if total and 0 < gpu.vram_bytes <= total * 0.6:
        own = read_number(host.files, f"{NODES}/{gpu.node}/mem_banks/0/used_memory")
        if own is not None and own != used:
            return own / gpu.vram_bytes
        # Only the card's figure is known, so all of it is taken for the job's.
        total = sum(one.vram_bytes for one in host.gpus if one.card == gpu.card)
    return used / total if used and total else 0


def _device(gpu: Gpu) -> str:
    """Only a card's first partition is the PCI device that has the counters, and it may not be ours."""
    return f"sys/class/drm/renderD{(gpu.render_minor or 0) - gpu.partition}/device"


def _memory(files: Sysroot, gpu: Gpu) -> list[int | None]:
    return [read_number(files, f"{_device(gpu)}/mem_info_vram_{name}") for name in ("used", "total")]


def _facts(files: Sysroot, gpu: Gpu) -> Iterator[str]:
    used, total = _memory(files, gpu)
    if used is None:
        used = read_number(files, f"{NODES}/{gpu.node}/mem_banks/0/used_memory")
    if used is not None:
        yield f"{size(used)} of {size(total)} held" if total else f"{size(used)} held"
    if (busy := read_number(files, f"{_device(gpu)}/gpu_busy_percent")) is not None:
        yield f"{busy}% busy"
    if any((counters := _counters(files, gpu)).values()):
        found = ", ".join(
            f"{counts[key]} {kind} in {block}"
            for block, counts in counters.items()
            for key, kind in _ERROR_KINDS.items()
            if counts.get(key)
        )
        yield f"errors: {found or 'none'}"


def _counters(files: Sysroot, gpu: Gpu) -> dict[str, dict[str, int]]:
    """The card's error counters, by block and kind."""
    folder = f"{_device(gpu)}/ras"
    return {
        name.removesuffix("_err_count").removeprefix("aca_"): read_numbers(files, f"{folder}/{name}")
        for name in files.names(folder)
        if name.endswith("_err_count") or name.startswith("aca_")
    }


SMI_SECONDS = 20.0  # These tools can hang on a sick card.


def describe(host: Host) -> str:
    share = host.share if host.gpus else host.real_share
    facts = [
        f"Host {host.name}" + (f" (simulated by {VARIABLE})" if host.simulated else ""),
        *([f"ROCm {host.rocm_version}"] if host.rocm_version else []),
        *([f"{share.cpus:g} CPU{'' if share.cpus == 1 else 's'}"] if math.isfinite(share.cpus) else []),
        *([f"{size(share.memory_bytes)} of memory"] if math.isfinite(share.memory_bytes) else []),
    ]
    if not host.gpus:
        return f"{', '.join(facts)}\nNo GPU. {host.why_none}"
    cards: dict[str, list[Gpu]] = {}
    for gpu in host.gpus:
        cards.setdefault(gpu.card, []).append(gpu)
    heading = f"{count(len(host.gpus), 'GPU')} on {count(len(cards), 'card')}:"
    return "\n".join([", ".join(facts), heading, *map(_card_line, cards.values()), *host.notes])


def in_one_line(host: Host, versions: Mapping[str, str]) -> str:
    kinds = Counter(gpu.arch for gpu in host.gpus)
    gpus = ", ".join(count(size, f"{arch} GPU") for arch, size in kinds.items()) or "no GPU"
    software = ", ".join(
        f"{name} {version}" for name, version in {"ROCm": host.rocm_version, **versions}.items() if version
    )
    line = f"Host {host.name}{' (simulated)' * host.simulated}: {'; '.join(filter(None, [gpus, software]))}."
    return " ".join([line, *(host.notes if host.gpus else [host.why_none])])


def _card_line(gpus: list[Gpu]) -> str:
    first = gpus[0]
    memory = size(first.vram_bytes) if first.vram_bytes else "memory not reported"
    if len(gpus) > 1:
        memory = f"{len(gpus)} partitions, {memory}{' each' if first.vram_bytes else ''}"
    return f"  card {first.card}  {first.arch}  {memory}  GPU {','.join(str(gpu.index) for gpu in gpus)}"


def smi_commands() -> list[list[str]]:
    """The vendor's own view, if a tool for it is installed. Its output is only printed, never parsed."""
    rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(rocm / "bin")])
    if amd_smi := shutil.which("amd-smi", path=path):
        return [[amd_smi, "list"]]
    rocm_smi = shutil.which("rocm-smi", path=path)
    return [[rocm_smi]] if rocm_smi else []
