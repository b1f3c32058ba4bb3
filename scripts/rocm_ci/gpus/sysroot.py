"""The files that describe a host: the real ones under `/`, a folder's, or those of a shipped host."""

import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.errors import UsageError
from rocm_ci.text import decode

VARIABLE = "ROCM_CI_SYSROOT"
# The shipped hosts: how many cards each has, and how many partitions are on a card.
HOSTS = {"4xmi300x": (4, 1), "8xmi300x": (8, 1), "4xmi300x-cpx": (4, 8), "8xmi300x-cpx": (8, 8)}
NODES = "sys/class/kfd/kfd/topology/nodes"
_CPU_NODES = 2
_BUSES = (0x05, 0x27, 0x47, 0x65, 0x85, 0xA7, 0xC7, 0xE5)
_CARD_BYTES = 196_592 * 2**20
_IDLE_BYTES = 284 * 2**20
_LONGEST_FILE = 64 * 1024


@dataclass(frozen=True)
class Folder:
    """Reads the host's driver files, by paths relative to the root, such as `dev/kfd`."""

    root: Path = Path("/")

    def read(self, path: str) -> str:
        """A file's text. Raises OSError."""
        with (self.root / path).open("rb") as file:
            return decode(file.read(_LONGEST_FILE))

    def names(self, folder: str) -> list[str]:
        """The names in a folder. Empty if it cannot be listed."""
        try:
            return sorted(entry.name for entry in (self.root / folder).iterdir())
        except OSError:
            return []

    def try_device(self, path: str) -> None:
        """Opens and closes a device as the ROCm runtime would. Raises OSError."""
        # A capture of `sys/` alone says nothing of access, so all of its GPUs count as open.
        if (self.root / "dev").exists():
            os.close(os.open(self.root / path, os.O_RDWR | os.O_NONBLOCK))

    def group(self, path: str) -> int | None:
        try:
            return (self.root / path).stat().st_gid
        except OSError:
            return None


class Shipped:
    """A simulated host. It is kept in memory, so that even a killed run leaves nothing behind."""

    def __init__(self, name: str) -> None:
        self._files = host_files(name)

    def read(self, path: str) -> str:
        if path not in self._files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return self._files[path]

    def names(self, folder: str) -> list[str]:
        inside = (path[len(folder) + 1 :] for path in self._files if path.startswith(folder + "/"))
        return sorted({path.partition("/")[0] for path in inside})

    def try_device(self, path: str) -> None:
        self.read(path)

    def group(self, path: str) -> None:
        return None


Sysroot = Folder | Shipped


def choose(environ: Mapping[str, str]) -> Sysroot:
    setting = environ.get(VARIABLE) or "/"
    if os.path.isdir(setting):  # noqa: PTH112 (Path.is_dir raises on a name that is too long.)
        return Folder(Path(setting).resolve())
    if setting in HOSTS:
        return Shipped(setting)
    raise UsageError(
        f"{VARIABLE} is {setting!r}, which is neither a folder nor a shipped host. "
        f"Unset it to use this machine, or choose from: {', '.join(HOSTS)}."
    )


def read_or_empty(files: Sysroot, path: str) -> str:
    try:
        return files.read(path).strip()
    except OSError:
        return ""


def numbers(text: str) -> dict[str, int]:
    """Reads the driver's `key 123` and `key: 123` lines."""
    pairs = (line.replace(":", " ").split() for line in text.splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and is_number(pair[1])}


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 20


def host_files(name: str) -> dict[str, str]:
    """A synthetic copy of what the driver shows of a shipped host's MI300X cards."""
    cards, partitions = HOSTS[name]
    files = {"dev/kfd": ""}
    for node in range(_CPU_NODES):
        files[f"{NODES}/{node}/properties"] = _lines(cpu_cores_count=96, simd_count=0)
    for card in range(cards):
        files |= _card_files(card, partitions)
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
