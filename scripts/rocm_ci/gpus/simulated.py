"""The shipped hosts: synthetic copies of what the driver shows of MI300X cards."""

from typing import NamedTuple

NODES = "sys/class/kfd/kfd/topology/nodes"
_CPU_NODES = 2
_BUSES = (0x05, 0x27, 0x47, 0x65, 0x85, 0xA7, 0xC7, 0xE5)
_CARD_BYTES = 196_592 * 2**20
_IDLE_BYTES = 284 * 2**20


class Shape(NamedTuple):
    cards: int
    partitions: int


HOSTS = {
    "4xmi300x": Shape(4, 1),
    "8xmi300x": Shape(8, 1),
    "4xmi300x-cpx": Shape(4, 8),
    "8xmi300x-cpx": Shape(8, 8),
}


def host_files(name: str) -> dict[str, str]:
    shape = HOSTS[name]
    files = {"dev/kfd": ""}
    for node in range(_CPU_NODES):
        files[f"{NODES}/{node}/properties"] = _lines(cpu_cores_count=96, simd_count=0)
    for card in range(shape.cards):
        files |= _card_files(card, shape.partitions)
    return files


def _card_files(card: int, partitions: int) -> dict[str, str]:
    first_minor = 128 + 8 * card
    device = f"sys/class/drm/renderD{first_minor}/device"
    files = {
        f"{device}/current_compute_partition": "SPX\n" if partitions == 1 else "CPX\n",
        f"{device}/mem_info_vram_total": f"{_CARD_BYTES}\n",
        f"{device}/mem_info_vram_used": f"{_IDLE_BYTES}\n",
        f"{device}/gpu_busy_percent": "0\n",
        f"{device}/ras/umc_err_count": "ue: 0\nce: 0\n",
        # A card has eight render nodes, however few of them are GPUs.
        **{f"dev/dri/renderD{first_minor + spare}": "" for spare in range(8)},
    }
    for partition in range(partitions):
        node = f"{NODES}/{_CPU_NODES + card * partitions + partition}"
        files[f"{node}/mem_banks/0/properties"] = _lines(heap_type=1, size_in_bytes=_CARD_BYTES // partitions)
        files[f"{node}/mem_banks/0/used_memory"] = f"{_IDLE_BYTES}\n"
        files[f"{node}/properties"] = _lines(
            cpu_cores_count=0,
            simd_count=1216 // partitions,
            num_xcc=8 // partitions,
            gfx_target_version=90402,
            vendor_id=4098,
            device_id=29857,
            domain=0,
            location_id=_BUSES[card] << 8 | partition,
            drm_render_minor=first_minor + partition,
            unique_id=(0xA0 + card) << 56 | 0x300,
        )
    return files


def _lines(**properties: int) -> str:
    return "".join(f"{key} {value}\n" for key, value in properties.items())
