"""AMD's HIP runtime and the driver's faults, for programs on the rig. Run, it prints what HIP sees."""

import ctypes
import functools
import os
import time
from pathlib import Path

FAULTS = {"page": 1, "read-only": 2, "ecc": 3, "hang": 5, "ecc-reset": 6}  # As in driver.c.
# No instruction runs: the driver reads a kernel's fate from its block size.
FATES = {"healthy": 64, "page-fault": 13, "endless": 14, "trap": 15, "late-page-fault": 19}
_FOR_ECC = 128


def _library(name):
    return ctypes.CDLL(f"{os.environ['RIG_LIBRARIES']}/lib{name}.so")


def seen():
    """Starts HIP, and returns the PCI address of each of its GPUs. The function is the partition."""
    runtime, gpus, address = _library("amdhip64"), ctypes.c_int(), ctypes.create_string_buffer(32)
    runtime.hipGetDeviceCount(ctypes.byref(gpus))
    addresses = []
    for index in range(gpus.value):
        assert runtime.hipDeviceGetPCIBusId(address, len(address), index) == 0
        addresses.append(address.value.decode())
    return addresses


@functools.cache
def compile_kernel(name="clear"):
    """Returns the code object of a kernel `name(int*)`, and the kernel's mangled name."""
    compiler, program = _library("hiprtc"), ctypes.c_void_p()
    source = f"__global__ void {name}(int *number) {{ *number = 0; }}".encode()
    assert compiler.hiprtcCreateProgram(ctypes.byref(program), source, b"kernel.hip", 0, None, None) == 0
    assert compiler.hiprtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"--offload-arch=gfx942")) == 0
    size = ctypes.c_size_t()
    assert compiler.hiprtcGetCodeSize(program, ctypes.byref(size)) == 0
    code = ctypes.create_string_buffer(size.value)
    assert compiler.hiprtcGetCode(program, code) == 0
    return code, f"_Z{len(name)}{name}Pi".encode()


def _call(function, *args):
    if status := getattr(_library("amdhip64"), function)(*args):
        raise RuntimeError(f"{function} gave HIP error {status}")


def launch(fate="healthy", name="clear"):
    """Launches the kernel `name(int*)` on the current GPU, and does not wait for it."""
    code, mangled = compile_kernel(name)
    module, kernel, number = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    _call("hipModuleLoadData", ctypes.byref(module), code)
    _call("hipModuleGetFunction", ctypes.byref(kernel), module, mangled)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(number))
    _call("hipModuleLaunchKernel", kernel, 1, 1, 1, FATES[fate], 1, 1, 0, None, arguments, None)


def use(gpu):
    _call("hipSetDevice", gpu)


def wait():
    _call("hipDeviceSynchronize")


def fault(kind, node):
    """The GPU of this topology node faults in this process, which the runtime should not survive."""
    ctypes.CDLL(None).rig_fault(FAULTS[kind], node)
    time.sleep(20)


def lock(seconds):
    """For so long, opening /dev/kfd gives EINVAL."""
    Path("/dev/locked").touch()
    os.utime("/dev/locked", (time.time() + seconds,) * 2)


def reset(node, locked_seconds=2, ecc=False):
    """The GPU of this topology node is reset, and every process that may open it hears so."""
    lock(locked_seconds)
    with Path("/dev/resets").open("ab") as resets:
        resets.write(bytes([node + _FOR_ECC * ecc]))


if __name__ == "__main__":
    print(*seen())
