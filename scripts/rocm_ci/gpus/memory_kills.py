"""Tells a kill by the kernel for want of memory from any other SIGKILL."""

from rocm_ci.gpus.share import CGROUPS, cgroups
from rocm_ci.gpus.sysroot import Sysroot, numbers, read_or_empty


def out_of_memory_kills(files: Sysroot) -> int:
    """The count so far in this process's own cgroup, of either version."""
    for group in sorted(cgroups(files), key=len, reverse=True):
        for path in (f"{CGROUPS}{group}/memory.events", f"{CGROUPS}/memory{group}/memory.oom_control"):
            counters = numbers(read_or_empty(files, path))
            if "oom_kill" in counters:
                return counters["oom_kill"]
    return 0
