"""Finds the GPUs that this process may use, as the ROCm runtime would from KFD and its variables."""

import errno
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rocm_ci.gpus import sysroot
from rocm_ci.gpus.load import Share, measure_share
from rocm_ci.gpus.sysroot import (
    DEVICE,
    NODES,
    Folder,
    LockedError,
    Sysroot,
    is_locked,
    is_number,
    numbers,
    open_driver,
    read_numbers,
    read_or_empty,
)
from rocm_ci.terms import CUDA, HIP, ROCR
from rocm_ci.words import count

UNKNOWN_ARCH = "unknown"
# The two files in which shared AMD hosts state the job's GPUs.
RENDER_NODES_FILE = "etc/podinfo/gha-render-devices"
VARIABLES_FILE = "etc/podinfo/gha-gpu-isolation-settings"

# Each node's properties; None where the device cgroup keeps them from us.
_Nodes = dict[int, dict[str, int] | None]


@dataclass(frozen=True)
class Gpu:
    index: int  # Its number in ROCR_VISIBLE_DEVICES.
    arch: str
    card: str  # The PCI address, which all partitions of one card have in common.
    vram_bytes: int = 0  # 0 when the driver does not say.
    partition: int = 0
    uuid: str = ""
    node: int = 0
    render_minor: int | None = None


@dataclass(frozen=True)
class Host:
    name: str
    gpus: tuple[Gpu, ...] = ()
    simulated: bool = False
    why_none: str = ""  # When there is no GPU: the cause and its cure.
    notes: tuple[str, ...] = ()  # Why some of the machine's GPUs are not among `gpus`.
    reachable: int = 0  # How many GPUs a process could open if it went beyond the job's own.
    # The runtime's messages number the nodes that it can reach. For each, its card; empty for a CPU.
    node_cards: tuple[str, ...] = ()
    locked: bool = False  # It has GPUs, but the driver let nobody in.
    rocm_version: str | None = None
    share: Share = field(default_factory=Share)  # For GPU workers. A simulated host has its own.
    real_share: Share = field(default_factory=Share)  # For CPU slots.
    files: Sysroot = field(default_factory=Folder)


class _NoGpus(Exception):
    """The runtime would fail to start. The message gives the cause and the cure."""


def discover(environ: Mapping[str, str], stopped: Callable[[], object] = bool) -> Host:
    files = sysroot.choose(environ)
    rocm = (environ.get("ROCM_PATH") or "/opt/rocm").strip("/")
    real_share = measure_share(Folder(), environ)
    simulated = files != Folder()
    host = Host(
        name=environ.get("RUNNER_NAME") or os.uname().nodename,
        simulated=simulated,
        rocm_version=read_or_empty(files, f"{rocm}/.info/version") or None,
        share=measure_share(files, environ) if simulated else real_share,
        real_share=real_share,
        files=files,
    )
    notes: list[str] = []
    nodes = _nodes(files)
    try:
        reachable = _reachable(files, nodes, notes, stopped)
    except (LockedError, _NoGpus) as error:
        return replace(host, why_none=str(error), locked=isinstance(error, LockedError))
    gpus = _allowed(reachable, files, environ, notes)
    why_none = "" if gpus else f"{notes[-1]} Correct that setting, or give the job a GPU."
    cards = {node: "" for node, found in nodes.items() if found and not found.get("simd_count")}
    cards |= {gpu.node: gpu.card for gpu in reachable}
    host = replace(host, node_cards=tuple(cards[node] for node in sorted(cards)))
    return replace(host, gpus=tuple(gpus), why_none=why_none, notes=tuple(notes), reachable=len(reachable))


def _nodes(files: Sysroot) -> _Nodes:
    nodes: _Nodes = dict.fromkeys(sorted(int(name) for name in files.names(NODES) if is_number(name)))
    for node in nodes:
        with suppress(OSError):
            nodes[node] = numbers(files.read(f"{NODES}/{node}/properties"))
    return nodes


def _reachable(files: Sysroot, nodes: _Nodes, notes: list[str], stopped: Callable[[], object]) -> list[Gpu]:
    """The GPUs that the runtime sees: it skips nodes that a container lacks, and numbers the rest from 0."""
    listed = {node: found for node, found in nodes.items() if found is None or found.get("simd_count")}
    if not listed:
        raise _NoGpus(
            "The amdgpu driver lists no GPU under /sys/class/kfd. "
            "Use a machine with an AMD GPU and that driver loaded."
        )
    try:
        # The driver also refuses, in the same words as in a reset, a process that may use no GPU at all.
        if not is_locked(files) or any(_render_node_opens(files, one) for one in listed.values()):
            open_driver(files, stopped)
    except OSError as error:
        if error.errno == errno.EACCES:
            raise _missing_group(files, DEVICE) from None
        raise _NoGpus(
            f"/dev/kfd cannot be opened ({error.strerror}). Add the container option --device=/dev/kfd."
        ) from None
    gpus: list[Gpu] = []
    places = Counter(map(_place, filter(None, listed.values())))
    for node, properties in listed.items():
        if properties and _render_node_opens(files, properties):
            is_placed = "location_id" in properties and places[_place(properties)] == 1
            gpus.append(_gpu(files, len(gpus), node, properties, is_placed))
    closed = len(listed) - len(gpus)
    if not gpus:
        raise _NoGpus(
            f"The machine has {count(closed, 'GPU')}, but no render node under /dev/dri is open to this "
            "process. Add the container option --device=/dev/dri."
        )
    if closed:
        notes.append(f"Left out: {count(closed, 'GPU')} whose render node is missing or denied here.")
    return gpus


def _render_node_opens(files: Sysroot, properties: dict[str, int] | None) -> bool:
    if not properties:
        return False
    if not (minor := properties.get("drm_render_minor")):  # The oldest drivers name none.
        return True
    path = f"dev/dri/renderD{minor}"
    try:
        files.try_device(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EPERM):
            return False
        if error.errno == errno.EACCES:
            raise _missing_group(files, path) from None
        raise _NoGpus(
            f"/{path} cannot be opened ({error.strerror}), which stops the ROCm runtime. "
            "Look at the driver's messages in dmesg."
        ) from None
    return True


def _missing_group(files: Sysroot, path: str) -> _NoGpus:
    group = 0
    with suppress(OSError):
        group = (files.root / path).stat().st_gid if isinstance(files, Folder) else 0
    number = f" --group-add {group}" if group else ""
    return _NoGpus(
        f"This user may not open /{path}, which stops the ROCm runtime. Add the container options "
        f"--group-add video{number}; outside a container, join the group that owns that file."
    )


def _place(properties: dict[str, int]) -> tuple[int, int]:
    return properties.get("domain", 0), properties.get("location_id", 0)


def _gpu(files: Sysroot, index: int, node: int, properties: dict[str, int], is_placed: bool) -> Gpu:
    """With `is_placed`, even an address of 0 is real, as it is under Hyper-V."""
    domain, location = _place(properties)
    address, partition = f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}", location & 7
    device = f"sys/class/drm/renderD{properties.get('drm_render_minor')}/device"
    if partition and read_or_empty(files, f"{device}/current_compute_partition") == "SPX":
        address, partition = f"{address}.{partition}", 0  # A virtual function, which is a card to us.
    bank = read_numbers(files, f"{NODES}/{node}/mem_banks/0/properties")
    version = properties.get("gfx_target_version")
    return Gpu(
        index=index,
        arch=f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else UNKNOWN_ARCH,
        card=address if location or domain or is_placed else f"node-{node}",
        vram_bytes=bank.get("size_in_bytes", 0),
        partition=partition,
        uuid=f"GPU-{properties['unique_id']:016x}" if properties.get("unique_id") else "",
        node=node,
        render_minor=properties.get("drm_render_minor"),
    )


def _allowed(reachable: list[Gpu], files: Sysroot, environ: Mapping[str, str], notes: list[str]) -> list[Gpu]:
    names = (ROCR, HIP, CUDA)
    settings, source = {name: environ[name] for name in names if name in environ}, ""
    if not settings:  # Inherited variables go before those of the host's file.
        lines = (line.strip().partition("=") for line in read_or_empty(files, VARIABLES_FILE).splitlines())
        settings = {name: value for name, equals, value in lines if equals and name in names}
        source = f" in /{VARIABLES_FILE}"
    gpus = [reachable[index] for index in visible([gpu.uuid for gpu in reachable], settings)]
    if len(gpus) < len(reachable):
        spelled = " with ".join(f"{name}={value!r}" for name, value in settings.items())
        notes.append(f"{spelled}{source} leaves {len(gpus)} of {count(len(reachable), 'GPU')}.")
    minors = set(map(int, re.findall(r"renderD([0-9]{1,9})", read_or_empty(files, RENDER_NODES_FILE))))
    if minors and any(gpu.render_minor not in minors for gpu in gpus):
        before, gpus = len(gpus), [gpu for gpu in gpus if gpu.render_minor in minors]
        notes.append(f"/{RENDER_NODES_FILE} leaves {len(gpus)} of {count(before, 'GPU')}.")
    return gpus


# The runtime's visibility variables are filters that stack, and each renumbers from 0.
# ROCr reads a number as C does.
_C_NUMBER = re.compile(r"[+-]?(?:(?P<hex>0X[0-9A-F]{1,20})|(?P<octal>0[0-7]{0,20})|[1-9][0-9]{0,20})")


def hip_variable(environ: Mapping[str, str | None]) -> str | None:
    """The variable that HIP obeys, if any."""
    return next((name for name in (HIP, CUDA) if environ.get(name) is not None), None)


def visible(uuids: Sequence[str], environ: Mapping[str, str]) -> list[int]:
    """Which of the GPUs with these UUIDs a HIP program sees, in its order."""
    left = _rocr(environ[ROCR], uuids) if ROCR in environ else list(range(len(uuids)))
    if name := hip_variable(environ):
        return [left[position] for position in _hip(environ[name], [uuids[index] for index in left])]
    return left


def _rocr(setting: str, uuids: Sequence[str]) -> list[int]:
    """The GPUs that ROCr's variable selects.

    An invalid, repeated or ambiguous token ends the list, and an empty one stops the runtime from starting.
    """
    chosen: list[int] = []
    for token in map(str.strip, setting.upper().removesuffix(",").split(",")[: len(uuids)]):
        if not token:
            return []
        if found := _C_NUMBER.fullmatch(token):
            matches = [int(token, 16 if found["hex"] else 8 if found["octal"] else 10)]
        else:
            matches = _named(token, [uuid.upper() for uuid in uuids])
        if token == "GPU-" or len(matches) != 1 or matches[0] in chosen or not 0 <= matches[0] < len(uuids):
            break
        chosen += matches
    return chosen


def _hip(setting: str, uuids: Sequence[str]) -> list[int]:
    """The GPUs that HIP's variable selects.

    An invalid token ends the list, even for a space, a leading zero or a UUID's case. A repeat is skipped,
    and a UUID takes its first match.
    """
    numbers = [str(index) for index in range(len(uuids))]
    chosen: list[int] = []
    for token in setting.split(","):
        matches = [int(token)] if token in numbers else _named(token, uuids)
        if not matches:
            break
        if matches[0] not in chosen:
            chosen.append(matches[0])
    return chosen


def _named(token: str, uuids: Sequence[str]) -> list[int]:
    return [index for index, uuid in enumerate(uuids) if token.startswith("GPU-") and uuid.startswith(token)]
