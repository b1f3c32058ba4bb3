"""A host and its cards in words, for `rocm-ci devices` and a job's log."""

import math
import os
import shutil
from pathlib import Path

from rocm_ci.gpus.sysroot import VARIABLE
from rocm_ci.gpus.topology import Gpu, Host
from rocm_ci.words import count, size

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
