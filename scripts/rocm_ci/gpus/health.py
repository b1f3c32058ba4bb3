"""What the driver says of a card. Hosts are shared, so this is evidence for people and decides nothing."""

from rocm_ci.gpus.describe import size
from rocm_ci.gpus.simulated import NODES
from rocm_ci.gpus.sysroot import Sysroot, is_number, numbers, read_or_empty
from rocm_ci.gpus.topology import Gpu, Host

_ERROR_KINDS = {"ue": "uncorrectable", "de": "deferred", "ce": "correctable"}


def evidence(host: Host, card: str) -> str:
    """One line on the card's held memory, load and error counters."""
    gpus = [gpu for gpu in host.gpus if gpu.card == card]
    facts = [fact for gpu in gpus[:1] for fact in _facts(host.files, gpu) if fact]
    return f"card {card}: {'; '.join(facts) or 'the driver gives no memory or error counters'}"


def _facts(files: Sysroot, gpu: Gpu) -> list[str]:
    # Only a card's first partition is the PCI device that has these files, and it may not be ours.
    device = f"sys/class/drm/renderD{(gpu.render_minor or 0) - gpu.partition}/device"
    used = read_or_empty(files, f"{device}/mem_info_vram_used") or read_or_empty(
        files, f"{NODES}/{gpu.node}/mem_banks/0/used_memory"
    )
    total = read_or_empty(files, f"{device}/mem_info_vram_total")
    busy = read_or_empty(files, f"{device}/gpu_busy_percent")
    of_total = f" of {size(int(total))}" if is_number(total) else ""
    return [
        f"{size(int(used))}{of_total} held" if is_number(used) else "",
        f"{busy}% busy" if is_number(busy) else "",
        _errors(files, f"{device}/ras"),
    ]


def _errors(files: Sysroot, folder: str) -> str:
    counters = {
        name.removesuffix("_err_count").removeprefix("aca_"): numbers(
            read_or_empty(files, f"{folder}/{name}")
        )
        for name in files.names(folder)
        if name.endswith("_err_count") or name.startswith("aca_")
    }
    found = [
        f"{counts[key]} {kind} in {block}"
        for block, counts in counters.items()
        for key, kind in _ERROR_KINDS.items()
        if counts.get(key)
    ]
    return f"errors: {', '.join(found) or 'none'}" if any(counters.values()) else ""
