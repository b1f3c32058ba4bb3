"""The driver's files and its device, /dev/kfd: the real ones under `/`, a folder's, or a shipped host's."""

import ctypes
import errno
import os
import signal
import struct
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.errors import UsageError
from rocm_ci.text import decode
from rocm_ci.words import duration

VARIABLE = "ROCM_CI_SYSROOT"
# The shipped hosts: how many cards each has, and how many partitions are on a card.
HOSTS = {"4xmi300x": (4, 1), "8xmi300x": (8, 1), "4xmi300x-cpx": (4, 8), "8xmi300x-cpx": (8, 8)}
NODES = "sys/class/kfd/kfd/topology/nodes"
DEVICE = "dev/kfd"
RESET_SECONDS = 180.0  # How long to wait for a reset to end.
_LOCKED = (errno.EINVAL, errno.ETIMEDOUT)
_IN_OPEN, _IN_CLOSE = 0x20, 0x18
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


def read_number(files: Sysroot, path: str) -> int | None:
    return int(text) if is_number(text := read_or_empty(files, path)) else None


def read_numbers(files: Sysroot, path: str) -> dict[str, int]:
    return numbers(read_or_empty(files, path))


def numbers(text: str) -> dict[str, int]:
    """Reads the driver's `key 123` and `key: 123` lines."""
    pairs = (line.replace(":", " ").split() for line in text.splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and is_number(pair[1])}


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 20


def host_files(name: str) -> dict[str, str]:
    """A synthetic copy of what the driver shows of a shipped host's MI300X cards."""
    cards, partitions = HOSTS[name]
    cpu = _lines(cpu_cores_count=96, simd_count=0)
    files = {DEVICE: "", **{f"{NODES}/{node}/properties": cpu for node in range(_CPU_NODES)}}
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


class LockedError(Exception):
    """The driver let nobody in for as long as we would wait."""

    def __init__(self) -> None:
        super().__init__(
            f"The amdgpu driver stayed locked for {duration(RESET_SECONDS)}, as it is while a GPU of "
            "the host resets. Look at its messages in dmesg, and run the job again."
        )


def open_driver(files: Sysroot, stopped: Callable[[], object] = bool) -> None:
    """Opens and closes the device, and waits while any GPU of the host resets. Raises OSError otherwise."""
    deadline = time.monotonic() + RESET_SECONDS

    def in_time() -> bool:
        return time.monotonic() < deadline and not stopped()

    while (code := _try_once(files, in_time)) in _LOCKED:
        if not in_time():
            raise LockedError
        time.sleep(0.25)
    if code:
        raise OSError(code, os.strerror(code))


def wait_for_driver(files: Sysroot, stopped: Callable[[], object]) -> None:
    """Returns once no reset is under way, or waiting is of no use. What starts next will tell which."""
    with suppress(OSError, LockedError):
        open_driver(files, stopped)


def is_locked(files: Sysroot) -> bool:
    return _try_once(files, in_time=bool) in _LOCKED


def is_resetting(files: Sysroot, watch: "KfdWatch | None") -> bool:
    """Whether the driver turns newcomers away just now. The `watch` takes no notice of this attempt."""
    if watch:
        watch.count()  # The kernel would merge our open with an unread one.
    code = _try_once(files, in_time=bool)
    if watch and not code:
        watch.discount_one()
    return code == errno.EINVAL


def _try_once(files: Sysroot, in_time: Callable[[], bool]) -> int:
    """The error number, or 0. A child opens it, since the call can wait in the driver, deaf to signals."""
    if not isinstance(files, Folder):
        return 0
    if (child := os.fork()) == 0:
        code = errno.EIO
        try:
            os.closerange(0, 4096)  # If it gets stuck, it must keep no pipe or lock of ours open.
            files.try_device(DEVICE)
            code = 0
        except OSError as error:
            code = error.errno or code
        finally:
            os._exit(code)
    began = time.monotonic()
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if not in_time() and time.monotonic() > began + 1:
            os.kill(child, signal.SIGKILL)
            return errno.ETIMEDOUT
        time.sleep(0.002)
    return os.waitstatus_to_exitcode(ended[1])


class KfdWatch:
    """Tells whether any process opened the device, as all GPU use must. The kernel notes every open."""

    def __init__(self, files: Sysroot | None, tools: Iterable[str] = ()) -> None:
        """`tools` open the device and use no GPU. A program's file is open while it runs."""
        self._descriptor, self._device = -1, -1
        self._opens = self._told = self._still_open = self._running_tools = 0
        self._by_others = 0  # The opens while no tool ran.
        if isinstance(files, Folder):
            libc = ctypes.CDLL(None)
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            events = _IN_OPEN | _IN_CLOSE  # The kernel would merge opens with no close between them.
            for tool in tools:
                libc.inotify_add_watch(self._descriptor, os.fsencode(tool), events)
            self._device = libc.inotify_add_watch(self._descriptor, os.fsencode(files.root / DEVICE), events)
            if self._device < 0:
                self.close()

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def opened(self) -> bool | None:
        """Whether it was opened since the last call. None when that cannot be known."""
        if self._descriptor < 0:
            return None
        self.count()
        told, self._told = self._told, self._opens
        return self._opens > told

    @property
    def tools_explain_all(self) -> bool:
        """Whether the device was opened only while one of the tools ran."""
        return self._opens > 0 and not self._by_others

    def discount_one(self) -> None:
        """Takes in that one of the opens since the last `count` was our own."""
        before = self._by_others
        self.count()
        self._opens = max(self._opens - 1, self._told)
        self._by_others = max(self._by_others - 1, before)

    def count(self) -> None:
        with suppress(OSError):
            while events := os.read(self._descriptor, 65536):
                for watched, mask, _, _ in struct.iter_unpack("iIII", events):
                    if watched != self._device:
                        self._running_tools = max(self._running_tools + (1 if mask & _IN_OPEN else -1), 0)
                    elif mask & _IN_OPEN:
                        self._opens, self._still_open = self._opens + 1, self._still_open + 1
                        self._by_others += not self._running_tools
                    elif mask & _IN_CLOSE and self._still_open:
                        self._still_open -= 1
                    elif mask & _IN_CLOSE:  # Its open was merged with another.
                        self._opens += 1
