"""GPU faults and hangs are named after their kernels."""

import json
import shutil

import pytest

from rocm_ci.events.kernels import LAST_LAUNCHED, kernel_in
from support.journals import MEMORY_FAULT, Concluded, Ran, write_job

TRAP = (
    ":0:rocdevice.cpp :1: 5 us:  Callback: Queue 0x7f aborting with error : HSA_STATUS_ERROR_EXCEPTION: "
    "code: 0x1016"
)
HANG = "HW Exception by GPU node-2 (Agent handle: 0x55) reason :GPU Hang"
LAUNCHES = (
    ":3:rocvirtual.cpp :9: 1 us:  ShaderName : fill\n:3:rocvirtual.cpp :9: 2 us:  ShaderName : _Z4scanPf\n"
)
HOST = {"ROCM_CI_SYSROOT": "4xmi300x"}
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def packet(symbol):
    return f"Kernel Name: {symbol}\nVGPU=0x1 SWq=0x2, HWq=0x3, id=1\n\tgrid=[8, 1, 1]\n\trptr=1, wptr=2\n"


def configure(project, stages, files=None, **more):
    stages = {name: {"run": one} if isinstance(one, str) else one for name, one in stages.items()}
    config = json.dumps({"modes": ["one"], "stages": stages, **more})
    project.write({".github/rocm-ci.yml": config, **(files or {})})


@pytest.mark.parametrize(
    ("log", "name"),
    [
        (packet("_Z4scanPf") + TRAP, "scan(float*)"),
        (f"{TRAP}\n{packet('_Z4scanPf.kd')}", "scan(float*)"),
        (f"Kernel Name: benchmarked\n{packet('_Zbroken')}{TRAP}", "_Zbroken"),
        (f"Kernel Name: plain\n{TRAP}", "plain"),
        (f"Kernel Name: benchmarked\n{MEMORY_FAULT}", ""),
        (f"Kernel Name: _Z4sc{TRAP}\nanPf\nVGPU=0x1", ""),
        (
            "Memory Fault Error [host: h, GPU index: 0, faulting addr: 0x1, kernel: f<1, 2>(int (&)[3])]",
            "f<1, 2>(int (&)[3])",
        ),
        (f"{TRAP} [GPU index: 1, kernel: g]", "g"),
        (f"{MEMORY_FAULT}\nDisassembly for function ns::k(int*):\n    code object: x", "ns::k(int*)"),
        (f"{MEMORY_FAULT}\n{LAST_LAUNCHED}_Z4scanPf\n", "scan(float*)"),
        (f"{LAUNCHES}{MEMORY_FAULT}\nConsider passing AMD_SERIALIZE_KERNEL=3", ""),
    ],
)
def test_the_forms_of_a_name(tmp_path, log, name):
    assert kernel_in(log) == name
    cause = Concluded(write_job(tmp_path, [Ran("t", "crashed", log)])).causes["t"]
    assert cause.partition(" in kernel ")[2] == name


def test_a_cause_for_each_kernel(tmp_path):
    def ran(name, outcome, log, kernel):
        stack = "Fatal Python error: Aborted\n\nCurrent thread 0x1 (most recent call first):\n"
        stack += f'  File "/ops.py", line 3 in {name}\n'
        return Ran(name, outcome, f"{log}\n{stack}\n{LAST_LAUNCHED}{kernel}\n")

    tests = [
        ran("a", "crashed", MEMORY_FAULT, "gemm<v<64> >"),
        ran("b", "crashed", MEMORY_FAULT, "gemm<v<64>>"),
        ran("c", "crashed", MEMORY_FAULT, "gemm<v<128>>"),
        ran("d", "crashed", HANG, "spin"),
        ran("e", "timeout", "Timed out", "spin"),
        Ran("f", "failed", f"ValueError: no\n{packet('spin')}"),
    ]
    done = Concluded(write_job(tmp_path, tests))
    assert done.causes == {
        **dict.fromkeys("ab", "GPU memory fault in kernel gemm<v<64> >"),
        "c": "GPU memory fault in kernel gemm<v<128>>",
        "d": "GPU hang in kernel spin",
        "e": "hang in kernel spin",
        "f": "ValueError: no",
    }
    assert not any("AMD_SERIALIZE" in cause.advice for cause in done.report.causes)


def test_a_name_that_the_earlier_run_lacks_makes_a_failure_new(project):
    logs = {
        "trap": lambda name: packet(name) * bool(name) + TRAP,
        "fault": lambda name: MEMORY_FAULT + f"\n{LAST_LAUNCHED}{name}" * bool(name),
    }
    pairs = {
        "same": ("k", "k"),
        "gained": ("", "report_error(failed)"),
        "lost": ("k", ""),
        "new": ("k1", "k2"),
    }
    stages = {f"{form}-{pair}": f"cat {form}-{pair}; kill -ABRT $$" for form in logs for pair in pairs}
    for run, args in enumerate([("--out", "main"), ("--history", "main")]):
        files = {f"{form}-{pair}": logs[form](pairs[pair][run]) + "\n" for form in logs for pair in pairs}
        configure(project, stages, files)
        done = project.cli("run", *args)
    assert {test["id"]: test["new"] for test in done.results["tests"]} == {
        one: one.endswith(("new", "gained")) for one in stages
    }


def test_the_advice_leads_to_a_name(project):
    stages = {"s": "cat log; kill -ABRT $$"}
    configure(project, stages, {"log": LAUNCHES + MEMORY_FAULT})
    [cause] = project.cli("run").results["causes"]
    assert cause["name"] == "GPU memory fault"
    env = dict(word.rstrip(",").split("=") for word in cause["advice"].split() if "=" in word)
    assert env.keys() == {"AMD_SERIALIZE_KERNEL", "AMD_LOG_LEVEL", "AMD_LOG_MASK"}
    configure(project, stages, env=env)
    assert project.cli("run").test("s")["cause"] == "GPU memory fault in kernel scan(float*)"


@needs_cc
def test_the_name_outlives_an_abort_and_nothing_else_changes(project):
    source = f"""
        #include <stdio.h>
        #include <stdlib.h>
        const char *__asan_default_options(void) {{ return "detect_leaks=0"; }}
        int main(int argc, char **argv) {{
          if (argc == 1) return 0;
          printf(*argv[1] == 't' ? {json.dumps(packet("_Z4scanPf"))} : "buffered\\n");
          fputs("{TRAP}\\n", stderr);
          abort();
        }}
    """
    stages = {
        "trap": "./it trap",
        "other": "./it other",
        "off": {"run": "./it trap", "env": {"LD_PRELOAD": ""}},
        "theirs": {"run": "[[ $LD_PRELOAD == libm.so.6:* ]]", "env": {"LD_PRELOAD": "libm.so.6"}},
        "sanitized": "if cc -fsanitize=address it.c -o asan; then setarch -R ./asan; fi",
    }
    configure(project, stages, {"it.c": source}, build="cc it.c -o it")
    done = project.cli("run", env=HOST)
    assert done.test("trap")["cause"] == "GPU kernel assertion in kernel scan(float*)"
    assert done.test("off")["cause"] == "GPU kernel assertion"
    assert "buffered" not in done.log("other")
    assert done.outcomes["theirs"] == done.outcomes["sanitized"] == "passed"


def test_the_evidence_begins_with_the_name(tmp_path):
    [cause] = Concluded(write_job(tmp_path, [Ran("t", "crashed", packet("_Z4scanPf") + TRAP)])).report.causes
    assert cause.lines[0] == "Kernel Name: _Z4scanPf"


@pytest.mark.parametrize(("size", "kept"), [("5M", True), ("257M", False)])
def test_a_gpu_core_is_kept_within_the_limit(project, size, kept):
    fault = f'truncate -s {size} "${{HSA_COREDUMP_PATTERN/\\%p/7}}"; cat log; exit 1'
    configure(project, {"s": fault}, {"log": MEMORY_FAULT}, **{"core-dumps": True})
    done = project.cli("run")
    advice = done.results["causes"][0]["advice"]
    cores = [path.relative_to(done.folder) for path in done.folder.rglob("gpucore.7")]
    assert len(cores) == kept
    assert (f"rocgdb --core={cores[0]}" if kept else "was not kept") in advice
    assert advice in done.stdout


@pytest.mark.parametrize(("memory", "is_reset"), [("SRAM", True), ("DRAM", False)])
def test_an_ecc_reset_points_to_the_card_that_it_names(tmp_path, memory, is_reset):
    log = (
        f"Memory access fault by GPU node-5 (Agent handle: 0x1) on address 0x0. Reason: {memory} ECC failure."
    )
    [cause] = Concluded(write_job(tmp_path, [Ran("t", "crashed", log)])).report.causes
    assert ("node 5" in cause.advice, "out of service" in cause.advice) == (is_reset, not is_reset)


def test_an_abort_in_the_teardown_is_named_after_what_the_runtime_said_in_the_call(project):
    suite = """
    import os, pytest
    @pytest.fixture
    def aborts():
        yield
        os.abort()
    def test_it(aborts):
        os.write(2, b"Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x7f. Reason: x.\\n")
    """
    run = project.write({"test_it.py": suite}).cli("test")
    assert run.test("test_it.py::test_it")["cause"].startswith("GPU memory"), run
