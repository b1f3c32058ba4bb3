"""AMD's HIP runtime and the driver's faults, for programs on the rig. Run, it prints what HIP sees."""

import ctypes
import os
import time
from pathlib import Path

FAULTS = {"page": 1, "read-only": 2, "ecc": 3, "hang": 4, "ecc-reset": 5}  # As in driver.c.


def _library(name):
    return ctypes.CDLL(f"{os.environ['RIG_RUNTIME']}/lib/lib{name}.so")


def seen():
    """Starts HIP, and returns the PCI address of each of its GPUs. The function is the partition."""
    runtime, gpus, address = _library("amdhip64"), ctypes.c_int(), ctypes.create_string_buffer(32)
    runtime.hipGetDeviceCount(ctypes.byref(gpus))
    addresses = []
    for index in range(gpus.value):
        assert runtime.hipDeviceGetPCIBusId(address, len(address), index) == 0
        addresses.append(address.value.decode())
    return addresses


def compile_kernel():
    """Returns hiprtc's status."""
    compiler, program = _library("hiprtc"), ctypes.c_void_p()
    source = b'extern "C" __global__ void clear(int *number) { *number = 0; }'
    assert compiler.hiprtcCreateProgram(ctypes.byref(program), source, b"clear.hip", 0, None, None) == 0
    return compiler.hiprtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"--offload-arch=gfx942"))


def fault(kind, node):
    """The GPU of this topology node faults in this process, which the runtime should not survive."""
    ctypes.CDLL(None).rig_fault(FAULTS[kind], node)
    time.sleep(20)


def lock(seconds):
    """For so long, opening /dev/kfd gives EINVAL."""
    Path("/dev/locked").touch()
    os.utime("/dev/locked", (time.time() + seconds,) * 2)


def reset(node, locked_seconds=2):
    """The GPU of this topology node is reset, and every process that may open it hears so."""
    lock(locked_seconds)
    with Path("/dev/resets").open("ab") as resets:
        resets.write(bytes([node]))


if __name__ == "__main__":
    print(*seen())
