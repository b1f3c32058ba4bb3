from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.events.reader import signature_of as match
from rocm_ci.signatures import Blame, Effect, load
from support.journals import MEMORY_FAULT

KINDS = {
    MEMORY_FAULT + "\nFatal Python error: Aborted": "gpu-memory-fault",
    "RuntimeError: CUDA error: unspecified launch failure": "gpu-memory-fault",
    "..FMemory access fault by GPU node-9": "gpu-memory-fault",
    "HW Exception by GPU node-8 (Agent handle: 0x1) reason :GPU Hang\nAborted (core dumped)": "gpu-hang",
    "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring comp_1.0.0 timeout, signaled seq=4": "gpu-hang",
    "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.": "out-of-memory",
    "terminate called after throwing an instance of 'std::bad_alloc'": "out-of-memory",
    "Unable to open /dev/kfd read-write: Permission denied\nHSA_STATUS_ERROR_OUT_OF_RESOURCES": "no-device",
    "RuntimeError: Unable to initialize backend 'rocm': no devices": "no-device",
    "INTERNAL: Failed call to hipGetFuncBySymbol: hipError_t(98)": "missing-kernel",
    "DistBackendError: NCCL error in: comm.cpp:1, unhandled system error": "collective",
    "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a\nNCCL error": "shared-memory",
    "==7==ERROR: AddressSanitizer: SEGV on unknown address\nSegmentation fault": "sanitizer",
    "gemm.cpp:4:9: runtime error: signed integer overflow: 1 + 2147483647": "sanitizer",
    "LLVM ERROR: out of registers\nFatal Python error: Aborted": "compiler",
    "OutOfResources: out of resource: shared memory, Required: 70000, Hardware limit: 65536": "compiler",
    "E   AssertionError:\nE   Not equal to tolerance rtol=1e-07, atol=0": "numerical",
    "Fatal Python error: Segmentation fault": "segfault",
    "F0101 00:00:00.1 7 shape.cc:9] Check failed: rank > 0": "abort",
    "E   ModuleNotFoundError: No module named 'triton'": "import",
    "./a: /lib/libstdc++.so.6: version `CXXABI_1.3.15' not found (required by libgtest.so)": "import",
    "E   Failed: Timeout >30.0s": "timeout",
    "RuntimeError: miopenStatusInternalError": "other",
    "INTERNAL: Failed to load HSACO: HIP_ERROR_NoBinaryForGpu": "missing-kernel",
    "cudaErrorLaunchFailure": "gpu-memory-fault",
    "E   AssertionError: assert 'done' in 'HIP error: an illegal memory access'": "gpu-memory-fault",
    'AssertionError: "too big" does not match "HIP out of memory"': "out-of-memory",
    "NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)": "collective",
    "rank 1 exited on signal 11": "segfault",
}
HARMLESS = [
    "",
    "NCCL WARN Could not find a NET plugin",
    "ValueError: the process got signal 64",
    "tests/test_sigsegv.py::test_MemoryError failed",
    "    def test_it():\n        # HIP out of memory\n>       assert 1 == 2\nE       assert 1 == 2",
    '  File "a.py", line 3, in run\n    expect("an illegal memory access")\nKeyError: 1',
    "text = 'HIP out of memory'\n\nE   KeyError: 1",
    "E   Failed: DID NOT RAISE <class 'MemoryError'>",
    "E   KeyError: 1\n--- Captured stderr call ---\nImportError: an optional backend is missing",
    "E   KeyError: 1\n--- Captured stderr call ---\nMIOpen(HIP): Error [Evaluate] one solver is unfit",
    "a.py:1: UserWarning: Attempting to use hipBLASLt on an unsupported architecture!",
    "Allocator ran out of memory trying to allocate 2GiB. The caller indicates that this is not a failure",
    "INFO:jax:Unable to initialize backend 'rocm'",
    "2026-01-01 10:00:00,1 [DEBUG] handlers for SIGSEGV and SIGBUS are set",
    "I0101 00:00:00.1 7 run.cc:9] will retry on hipErrorOutOfMemory",
    "host:1:1 [0] NCCL INFO librccl-net.so: cannot open shared object file",
    "E   AssertionError: assert 'illegal memory access' in 'invalid argument'",
    "E     Expected regex: 'HIP out of memory'",
    "AssertionError: MemoryError not raised",
    'AssertionError: "HIP out of memory" does not match "too big"',
    "ValueError: Shape check failed: 2 dimensions",
    "AssertionError: expected signal 6 to have 128 samples",
    '  File "a.py", line 3 in on_sigsegv',
]


@pytest.mark.parametrize(("log", "kind"), KINDS.items(), ids=range(len(KINDS)))
def test_a_log_gets_its_kind_whatever_surrounds_it(log, kind):
    noisy = "İ starting\n" + "".join(f"[rank3]: {line}\n" for line in log.split("\n")) + "done"
    assert match(log).kind == match(noisy).kind == kind


@pytest.mark.parametrize("log", HARMLESS, ids=range(len(HARMLESS)))
def test_a_mere_mention_is_no_signature(log):
    assert match(log) is None


@pytest.mark.parametrize(
    ("log", "effect", "blame", "retry"),
    [
        (MEMORY_FAULT, "dies", "test", True),
        (MEMORY_FAULT.replace("Unknown", "DRAM ECC failure"), "dies", "device", True),
        ("HW Exception by GPU node-1 reason :GPU Hang", "dies", "device", True),
        ("HIP error: an illegal memory access was encountered", "unusable", "test", True),
        ("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate`", "ok", "contention", True),
        ("torch.OutOfMemoryError: HIP out of memory.", "ok", "contention", True),
        ("HIP error: invalid device function", "unusable", "build", False),
        ("==1==ERROR: AddressSanitizer: heap-buffer-overflow", "dies", "test", False),
    ],
)
def test_a_signature_tells_the_supervisor_what_to_do(log, effect, blame, retry):
    found = match(log)
    assert (found.effect, found.blame, found.retry) == (effect, blame, retry)


def test_every_signature_is_whole_and_every_phrase_finds_its_own_kind():
    for signature, phrases in load():
        assert signature.advice.endswith(".")
        assert signature.effect in get_args(Effect) and signature.blame in get_args(Blame)
        assert signature.apart in ("", "frame", "line", "size")
        for phrase in phrases:
            assert match(phrase.replace("*", " 1 ")).kind == signature.kind, phrase


@given(st.text(), st.text())
def test_no_text_around_a_fault_hides_it(before, after):
    assert match(f"{before}\n{MEMORY_FAULT}\n{after}").kind == "gpu-memory-fault"
