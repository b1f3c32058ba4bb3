"""The rig: a made-up host on which AMD's real runtime starts, and which rocm-ci takes for a real one.

A command runs in a mount namespace of its own, with the host's /dev and /sys and with driver.c preloaded.
"""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

from rocm_ci.gpus.sysroot import NODES, host_files, numbers
from support.project import COMMAND, ROOT, Run
from support.rig import rocm7

HERE = Path(__file__).parent
RUNTIME = ROOT / ".tools/rocm"
UNSHARE = ["unshare", "--map-root-user", "--mount"]
_DOORBELL_TYPE = 2 << 12  # The runtime skips a GPU with an older one.
_REPORTS_QUEUE_ERRORS = 0x20008000
# The devices are plain files, so that it takes no mknod, and so that inotify can tell them apart.
_ENTER = """
    host=$1 driver=$2; shift 2
    mount -t tmpfs none "$host/mounted"
    cp -a "$host/dev/." "$host/mounted"
    for name in null zero random urandom; do
        touch "$host/mounted/$name"
        mount --bind "/dev/$name" "$host/mounted/$name"
    done
    mount --rbind /sys/devices/system/cpu "$host/sys/devices/system/cpu"
    mount --rbind "$host/sys" /sys
    mount --no-mtab --rbind "$host/mounted" /dev
    while [ "$1" != -- ]; do
        mount --no-mtab --bind -o ro "$1" "$2"
        shift 2
    done
    shift
    LD_PRELOAD=$driver exec "$@"
"""


def obstacle():
    """Why the rig cannot run on this machine, if it cannot."""
    if not (RUNTIME / "lib/libamdhip64.so").exists():
        return "AMD's runtime is not installed; `make tools` does that"
    if missing := [program for program in ("cc", "unshare") if not shutil.which(program)]:
        return f"{missing[0]} is not installed"
    trial = subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "none", HERE], capture_output=True, text=True)
    return f"this machine allows no private mounts: {trial.stderr.strip()}" if trial.returncode else None


def build_driver(folder):
    driver = folder / "driver.so"
    (folder / "drm").symlink_to(RUNTIME / "include/libdrm")  # The kernel's header includes one from there.
    options = ["-shared", "-fPIC", "-Wall", "-U_FORTIFY_SOURCE", f"-I{folder}"]
    subprocess.run(["cc", *options, HERE / "driver.c", "-o", driver, "-ldl", "-lpthread"], check=True)
    return driver


class Rig:
    """A shipped host. Nodes 0 and 1 of its topology are CPUs, and the GPUs follow.

    The `denied` nodes are closed as by a device cgroup; the `missing` ones only lack their render node.
    """

    runtime = RUNTIME
    _mounts = ()  # Pairs of a folder and the place that it covers.
    _python_path = (HERE,)

    def __init__(self, driver, folder, project, name="4xmi300x", denied=(), missing=()):
        self._driver, self._folder, self._project = driver, folder, project
        files = host_files(name)
        count = sum(path.count("/") == NODES.count("/") + 2 for path in files if path.startswith(NODES))
        nodes = [numbers(files[f"{NODES}/{node}/properties"]) for node in range(count)]
        for node in range(count):
            files |= _node_files(node, nodes)
        files[f"{NODES}/../generation_id"] = "1\n"
        files[f"{NODES}/../system_properties"] = _lines(platform_oem=0, platform_id=0, platform_rev=0)
        files["dev/resets"] = ""
        files["sys/module/amdgpu/initstate"] = "live\n"  # rocminfo asks.
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        self._add_system()
        render_nodes = [folder / f"dev/dri/renderD{node.get('drm_render_minor')}" for node in nodes]
        for node in missing:
            render_nodes[node].unlink()
        for node in denied:
            for path in [render_nodes[node], *(folder / NODES / str(node)).rglob("*")]:
                path.chmod(path.stat().st_mode | stat.S_ISVTX)  # DENIED in driver.c.

    def _add_system(self):
        links = {
            "dev/fd": "/proc/self/fd",
            **{f"dev/std{name}": f"fd/{number}" for number, name in enumerate(["in", "out", "err"])},
            "sys/devices/virtual/kfd": "../../class/kfd",
            **{f"sys/devices/system/node/node{node}/cpu0": "../../cpu/cpu0" for node in (0, 1)},
        }
        for path in ("mounted", "dev/shm", "sys/devices/system/cpu"):
            (self._folder / path).mkdir(parents=True)
        for path, target in links.items():
            (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / path).symlink_to(target)

    def run(self, *command, env=None):
        """Runs a command on the host, in the project. Its Pythons can `import hip`."""
        python_path = filter(None, [*map(str, self._python_path), os.environ.get("PYTHONPATH")])
        ours = {"RIG_LIBRARIES": self._libraries(), "PYTHONPATH": os.pathsep.join(python_path)}
        mounts = [folder for pair in self._mounts for folder in pair]
        done = subprocess.run(
            [*UNSHARE, "sh", "-ec", _ENTER, "rig", self._folder, self._driver, *mounts, "--", *command],
            cwd=self._project.path,
            env=self._project.environment({**ours, **(env or {})}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return Run(done.returncode, done.stdout, done.stderr, self._project.path / "rocm-ci-results")

    def cli(self, *args, env=None):
        return self.run(*COMMAND, *args, env=env)

    def _libraries(self):
        return self.runtime / "lib"


class Rocm7Rig(Rig):
    """The same host with ROCm 7's /usr, so that `hipcc`, `rocminfo`, `cmake` and `gcc` are Debian's newest.

    `sys.executable` is the Python of that /usr, with pytest and rocm-ci. The machine's programs are hidden.
    """

    runtime = Path("/usr")
    _mounts = ((rocm7.VENV, sys.prefix), (rocm7.USR, "/usr"))
    _python_path = (HERE, ROOT / "scripts")

    def run(self, *command, env=None):
        return super().run(*command, env={"PATH": f"{sys.prefix}/bin:/usr/bin:/usr/sbin", **(env or {})})

    def _libraries(self):
        return self.runtime / "lib/x86_64-linux-gnu"


def _node_files(node, nodes):
    """What libhsakmt reads of a node, beyond what rocm-ci does."""
    folder, is_gpu = f"{NODES}/{node}", bool(nodes[node]["simd_count"])
    # Every node has a link to each CPU, and a CPU has one to every node.
    peers = [
        peer for peer, other in enumerate(nodes) if peer != node and not (is_gpu and other["simd_count"])
    ]
    counts = {"mem_banks_count": 1, "caches_count": int(is_gpu), "io_links_count": len(peers)}
    own = _gpu_properties(node, nodes[node]) if is_gpu else {"cpu_cores_count": 1, "cpu_core_id_base": 0}
    files = {
        f"{folder}/properties": _lines(**nodes[node] | counts | own),
        f"{folder}/gpu_id": f"{5000 + node if is_gpu else 0}\n",
        f"{folder}/name": "\n",
    }
    if is_gpu:
        files[f"{folder}/caches/0/properties"] = _lines(
            processor_id_low=own["simd_id_base"], level=1, size=32, cache_line_size=128, type=9
        )
    else:
        files[f"{folder}/mem_banks/0/properties"] = _lines(heap_type=0, size_in_bytes=2**36)
    for index, peer in enumerate(peers):
        files[f"{folder}/io_links/{index}/properties"] = _lines(
            type=2, node_from=node, node_to=peer, weight=20, flags=1
        )
    return files


def _gpu_properties(node, known):
    return {
        "simd_id_base": 2**31 + 4096 * node,
        "array_count": 4 * known["num_xcc"],
        "simd_arrays_per_engine": 1,
        "cu_per_simd_array": 10,
        "simd_per_cu": 4,
        "max_waves_per_simd": 8,
        "wave_front_size": 64,
        "lds_size_in_kb": 64,
        "max_slots_scratch_cu": 32,
        "num_cp_queues": 24,
        "num_sdma_engines": 2,
        "max_engine_clk_fcompute": 2100,
        "capability": _DOORBELL_TYPE | _REPORTS_QUEUE_ERRORS,
    }


def _lines(**properties):
    return "".join(f"{key} {value}\n" for key, value in properties.items())
