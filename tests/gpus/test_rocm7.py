"""What takes ROCm 7: kernels that hipcc built, rocminfo, and JAX's ROCm backend."""

import json
import sys

import pytest

from rocm_ci.terms import ROCR
from support.builds import CONFIG
from support.rig import rocm7
from support.rig.host import HERE

pytestmark = pytest.mark.full

# For each bad kernel of kernels.hip: the outcome of the test that launches it, and the cause.
BAD = {
    "page_fault": ("crashed", "GPU memory fault in kernel store_past_end(int*)"),
    "late_page_fault": ("crashed", "GPU memory fault in kernel void load_past_end<int>(int*)"),
    "trap": ("crashed", "GPU kernel assertion in kernel checks::require_zero(int*)"),
    "endless": ("timeout", "hang in kernel await_flag(int volatile*)"),
}


def hipcc(host, *args):
    built = host.run("hipcc", "--offload-arch=gfx942", *args)
    assert built.code == 0, built


def run_stage(host, project, **stage):
    project.write({CONFIG: json.dumps({"stages": {"unit": {"workers": 1, **stage}}})})
    return host.cli("run", "--python", sys.executable, env={ROCR: "0"})


def check_blame(run, prefix):
    """Each bad kernel is one cause, of just the test that launched it, and the healthy tests pass."""
    red = {test["id"]: (test["outcome"], test["cause"]) for test in run.results["tests"] if test["cause"]}
    assert red == {prefix + name: expected for name, expected in BAD.items()}, run
    assert (run.code, run.totals["passed"], len(run.results["causes"])) == (1, len(BAD), len(BAD)), run


def test_each_bad_kernel_is_its_own_cause_in_pytest(rig7, project):
    host = rig7()
    hipcc(host, "-shared", "-fPIC", HERE / "kernels.hip", "-o", "libkernels.so")
    suite = "import ctypes, hip\nkernels = ctypes.CDLL('./libkernels.so')\n"
    for name in BAD:
        suite += f"def test_{name}(): assert kernels.{name}() == 0\n"
        suite += f"def test_after_{name}(): assert kernels.healthy() == 0; hip.wait()\n"
    project.write({"test_it.py": suite})
    check_blame(run_stage(host, project, pytest="", timeout=10, reruns=0), "test_it.py::test_")


def test_each_bad_kernel_is_its_own_cause_in_googletest(rig7, project, gtest_flags):
    host = rig7()
    suite = '#include <gtest/gtest.h>\n#include "kernels.hip"\n'
    for name in BAD:
        suite += f"TEST(Gpu, {name}) {{ ASSERT_EQ({name}(), 0); }}\n"
        suite += (
            f"TEST(Gpu, after_{name}) {{ ASSERT_EQ(healthy(), 0); ASSERT_EQ(hipDeviceSynchronize(), 0); }}\n"
        )
    project.write({"unit.hip": suite})
    hipcc(host, f"-I{HERE}", "unit.hip", "-o", "unit", *gtest_flags)
    check_blame(run_stage(host, project, gtest="unit", timeout=10), "unit::Gpu.")


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_jax_is_green_only_on_the_gpu_though_rocminfo_ran(rig7, project, platform):
    if reason := rocm7.obstacle(rocm7.JAX):
        pytest.skip(f"JAX for ROCm 7 cannot run: {reason}")
    conftest = f"""
        import subprocess, sys

        sys.path.append({str(rocm7.JAX)!r})
        assert b"gfx942" in subprocess.check_output("rocminfo")
    """
    suite = f"""
        import jax

        def test_add():
            [device] = jax.jit(lambda x: x + 1)(jax.numpy.ones(4)).block_until_ready().devices()
            assert device.platform == {platform!r}
    """
    project.write({"conftest.py": conftest, "test_it.py": suite})
    # The rig has no copy engines, and JAX's books for a whole card would take gigabytes.
    env = {"HSA_ENABLE_SDMA": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if platform == "gpu":
        env["LD_LIBRARY_PATH"] = str(rocm7.JAX_LIBRARIES)
    run = run_stage(rig7(), project, pytest="", env=env)
    assert run.totals == {"passed": 1}, run
    if platform == "gpu":
        assert (run.code, run.results["problems"]) == (0, []), run
    else:
        [problem] = run.red_problems
        assert run.code != 0 and "ran on the CPU" in problem, run
