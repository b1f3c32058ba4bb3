"""Waiting for a test's kernels, and the proof that tests used a GPU."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from rocm_ci.gpus.sysroot import NODES
from support.builds import CONFIG, write_program

HEAD = """
import atexit, ctypes, os, pathlib, subprocess, time, pytest
hip = ctypes.CDLL("./libamdhip64.so")
IDLE, FAULTS, SPINS = range(3)

def first_time():
    return not os.path.exists("seen") and not pathlib.Path("seen").touch()
"""
SERVER = """
@pytest.fixture(scope="module")
def server():
    hip.put(0, SPINS)
    yield
    hip.put(0, IDLE)

def test_served(server): pass
"""
BRIEF = {"timeout": 1.5, "import-timeout": 5}


@pytest.fixture
def run(rig6, project):
    source = Path(__file__).with_name("small_hip.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", project.path / "libamdhip64.so"], check=True)
    write_program(project.path / "rocminfo", "#!/bin/sh\n: < /dev/kfd\n")
    host = rig6()  # The tests load the model, so one version of the rig is enough.

    def run(*files, **keys):
        texts = {f"test_{at}.py": HEAD + textwrap.dedent(text) for at, text in enumerate(files)}
        stage = {"pytest": "", **({} if "ranks" in keys else {"workers": 1}), **keys}
        project.write({**texts, CONFIG: json.dumps({"stages": {"unit": stage}})})
        return host.cli("run", "--python", sys.executable, env={"ROCR_VISIBLE_DEVICES": "0,1"})

    return run


def ends(done):
    return {name.partition("::test_")[2]: outcome for name, outcome in done.outcomes.items()}


def stopped_waiting(done):
    return "stopped waiting" in json.dumps(done.results)


@pytest.mark.parametrize(
    ("keys", "outcome"),
    [({}, "crashed"), ({"ranks": 2}, "crashed"), ({"env": {"HIP_SKIP_ABORT_ON_GPU_ERROR": "1"}}, "error")],
)
def test_a_late_fault_on_any_used_gpu_is_the_launchers(run, keys, outcome):
    done = run("def test_bad(): hip.put(2, FAULTS)\ndef test_next(): hip.put(0, IDLE)", reruns=1, **keys)
    assert (done.code, ends(done)) == (1, {"bad": outcome, "next": "passed"}), done


def test_waiting_disturbs_nothing(run):
    done = run("""
        def test_before(): pass
        def test_start():
            assert not ctypes.c_int.in_dll(hip, "started").value
            hip.put(2, IDLE)
            hip.hipSetDevice(1)
        def test_after():
            hip.hipGetDevice(ctypes.byref(device := ctypes.c_int()))
            assert (device.value, list((ctypes.c_int * 3).in_dll(hip, "waits"))) == (1, [0, 0, 1])
        def test_own_fixture_stops_its_kernel(request):
            hip.put(0, SPINS)
            request.addfinalizer(lambda: hip.put(0, IDLE))
    """)
    assert (done.code, done.totals, stopped_waiting(done)) == (0, {"passed": 4}, False), done


@pytest.mark.parametrize(
    ("suite", "keys"),
    [
        (SERVER + "def test_too(server): pass", {}),
        (SERVER + "def test_too(server): pass", {"ranks": 2, "timeout": 3}),
        ("def test_a(): hip.put(0, SPINS); atexit.register(hip.put, 0, IDLE)\ndef test_b(): pass", {}),
        (
            "def test_a(): global ready; ready = 1\ndef test_b(): assert ready; hip.put(0, SPINS)\n"
            "atexit.register(hip.put, 0, IDLE)",
            {"isolate": "file"},
        ),
    ],
    ids=["fixture", "ranks", "atexit", "group"],
)
def test_a_kernel_may_be_left_running_on_purpose(run, suite, keys):
    done = run(suite, **BRIEF | keys)
    assert (done.code, done.totals, stopped_waiting(done)) == (0, {"passed": 2}, True), done


def test_the_switch_turns_waiting_off(run):
    done = run("def test_a(): hip.put(0, SPINS)", **BRIEF, **{"wait-for-gpu": False})
    assert (done.code, stopped_waiting(done)) == (0, False), done


@pytest.mark.parametrize(
    "suite",
    [
        "def test_bad(): hip.put(0, SPINS)\ndef test_next(): hip.hipDeviceSynchronize()",
        "def test_bad(): hip.put(0, SPINS)\ndef test_next(): pass",
        "def test_bad(): hip.put(0, SPINS if first_time() else IDLE)\ndef test_next(): pass",
        "def test_bad(): hip.put(0, SPINS); atexit.register(hip.put, 0, FAULTS)\ndef test_next(): pass",
    ],
    ids=["next test waits", "nothing waits", "only once", "faults in the end"],
)
def test_an_endless_kernel_is_the_launchers_timeout(run, suite):
    done = run(suite, **BRIEF)
    assert (done.code, ends(done)) == (1, {"bad": "timeout", "next": "passed"}), done
    assert not stopped_waiting(done)


def test_a_failure_before_a_needless_wait_stands(run):
    done = run(SERVER.replace("pass", "assert not first_time()"), **BRIEF)
    assert (done.code, ends(done), stopped_waiting(done)) == (1, {"served": "failed"}, True), done


@pytest.mark.parametrize("kernel", ["SPINS", "FAULTS"])
@pytest.mark.parametrize("following", ["pass", "hip.hipDeviceSynchronize()"])
def test_having_stopped_waiting_hides_no_bad_kernel(run, kernel, following):
    bad = f"def test_bad(server): hip.put(1, {kernel}); hip.hipSetDevice(1)\ndef test_next(): {following}"
    later = f"@pytest.fixture\ndef server(): pass\n{bad}"
    done = run(SERVER + "def test_too(server): pass\ndef test_more(server): pass", later, reruns=1, **BRIEF)
    assert (done.code, stopped_waiting(done)) == (1, True), done


@pytest.mark.parametrize(
    ("args", "then"),
    [("", "abort()"), ("-s", "abort()"), ("", "request.addfinalizer(abort)")],
    ids=["captured", "uncaptured", "in teardown"],
)
def test_a_fault_that_was_printed_a_test_before_its_abort_is_no_flake(run, args, then):
    suite = f"""
        def abort(): "FAULTED" in os.environ and os.abort()
        def test_a():
            hip.put(0, IDLE)
            os.environ["FAULTED"] = "1"
            os.write(2, b"Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x1000.\\n")
        def test_b(request): {then}
    """
    done = run(suite, pytest=args, reruns=1, **{"wait-for-gpu": False})
    assert (done.code, "GPU memory fault" in done.stdout) == (1, True), done


LAUNCH = """
def launch():
    hip.put(0, SPINS)
    if log := os.environ.get("AMD_LOG_LEVEL_FILE"):
        pathlib.Path(f"{log}_1").write_text(":3:rocvirtual.cpp :3000: 1 us:  ShaderName : spin\\n")
        hip.hipDeviceSynchronize()
def reset():
    os.write(2, b"GPU hang detected\\n")
    os.abort()
"""
SLOW_ONCE = "first_time() and time.sleep(600)"


@pytest.mark.parametrize(
    ("first", "then", "code", "outcomes"),
    [
        ("launch()", "hip.hipDeviceSynchronize()", 1, ["timeout", "passed"]),
        ("launch(); os.environ['BUSY'] = '1'", "'BUSY' in os.environ and reset()", 1, ["timeout", "passed"]),
        ("hip.put(0, IDLE)", SLOW_ONCE, 0, ["passed", "flaky"]),
        ("launch()", SLOW_ONCE, 0, ["passed", "flaky"]),
    ],
    ids=["timeout", "GPU hang", "on the host", "on the host, beside a kernel"],
)
def test_without_waiting_a_hang_blocks_only_if_it_moves(run, first, then, code, outcomes):
    suite = f"{LAUNCH}def test_a(): {first}\ndef test_b(): {then}"
    done = run(suite, reruns=1, **BRIEF, **{"wait-for-gpu": False})
    assert (done.code, [ends(done)[name] for name in "ab"]) == (code, outcomes), done


@pytest.mark.parametrize(
    ("kind", "script", "warns"),
    [("scripts", "rocminfo", True), ("run", "rocminfo", True), ("scripts", "rocminfo; : < /dev/kfd", False)],
)
def test_any_stage_warns_if_only_rocminfo_opened_the_driver(rig, project, kind, script, warns):
    (tool := project.path / "rocm/bin/rocminfo").parent.mkdir(parents=True)
    # Like AMD's, it tries the device before the runtime opens it.
    source = '#include <stdio.h>\nint main() { fclose(fopen("/dev/kfd", "r")); fopen("/dev/kfd", "r"); }'
    subprocess.run(["cc", "-xc", "-", "-o", tool], input=source, text=True, check=True)
    write_program(project.path / "check.sh", f"#!/bin/sh\n$ROCM_PATH/bin/{script}\n")
    stage = {kind: "./check.sh", "gpus": 1, "env": {"ROCM_PATH": str(tool.parents[1])}}
    project.write({CONFIG: json.dumps({"stages": {"unit": stage}})})
    done = rig().cli("run", "--python", sys.executable)
    assert (done.code, "may have run on the CPU" in json.dumps(done.results)) == (0, warns), done


def test_a_probe_is_no_proof_of_use(rig, project):
    suite = """
    import os
    def test_a():
        if not os.path.exists("seen"):
            open("seen", "w").close()
            raise RuntimeError("No HIP GPUs are available")
    """
    config = {"probe": "echo >> probes; : < /dev/kfd", "stages": {"unit": {"pytest": "", "reruns": 1}}}
    project.write({"test_it.py": suite, CONFIG: json.dumps(config)})
    done = rig().cli("run", "--python", sys.executable, env={"ROCR_VISIBLE_DEVICES": "0,1"})
    assert (project.path / "probes").read_text().count("\n") > 2, done
    assert (done.code, "only while the probe ran" in json.dumps(done.results)) == (0, True), done


LOCKS = """
def lock():
    pathlib.Path("/dev/locked").touch()
    os.utime("/dev/locked", (time.time() + 3,) * 2)
def sees_gpu():
    try:
        return not os.close(os.open("/dev/kfd", os.O_RDWR))
    except OSError:
        return False
"""


def test_the_run_without_waiting_waits_for_a_reset_to_end(run):
    suite = f"{LOCKS}assert sees_gpu()\n{SERVER.replace('pass', 'first_time() and lock()')}"
    done = run(suite, **BRIEF)
    assert (done.code, stopped_waiting(done)) == (0, True), done


NO_GPU = "raise RuntimeError('No HIP GPUs are available')"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (f"if first_time(): lock(); {NO_GPU}", 0),
        (f"if first_time(): os.open('/dev/kfd', 0); lock(); {NO_GPU}", 0),
        ("if first_time(): lock(); os.write(2, b'hipErrorNoDevice'); os.abort()", 0),
        ("if first_time(): lock(); assert 1 == 2", 1),
        (f"first_time() and lock(); {NO_GPU}", 1),
    ],
    ids=["worker", "child", "death", "another failure", "after the reset too"],
)
def test_a_reset_excuses_only_the_failure_to_find_a_gpu(rig, project, body, code):
    head = HEAD.replace("hip = ", "# ")
    project.write({"test_it.py": f"{head}{LOCKS}def test_a():\n    {body}\n    assert sees_gpu()"})
    done = rig().cli("test", "--python", sys.executable, env={"ROCR_VISIBLE_DEVICES": "0"})
    assert done.code == code, done


@pytest.mark.parametrize("without_gpu", ["return", "pytest.skip()"])
def test_a_child_that_was_locked_out_is_not_believed_though_its_worker_got_in(run, without_gpu):
    suite = f"""{LOCKS}
def test_a(): os.open("/dev/kfd", 0); hip.put(0, IDLE)
def test_b():
    first_time() and lock()
    if subprocess.run(": < /dev/kfd", shell=True).returncode: {without_gpu}
    assert "the GPU's answer" == "right"
"""
    done = run(suite)
    assert (done.code, ends(done)) == (1, {"a": "passed", "b": "failed"}), done


ASKS = "subprocess.run(['./rocminfo'])"
USES = "subprocess.run(': < /dev/kfd', shell=True)"
QUEUE = "/sys/class/kfd/kfd/proc/99999/queues/0"
SERVES = f"os.system('mkdir -p {QUEUE}; cp /{NODES}/%d/gpu_id {QUEUE}/gpuid')"


@pytest.mark.parametrize(
    ("at_import", "in_test", "code", "warns"),
    [
        (f"{ASKS}; os.system('true')", "pass", 1, False),
        ("", "subprocess.run('./rocminfo 2>&1 | grep gfx', shell=True)", 1, False),
        (ASKS, "hip.put(0, IDLE)", 0, False),
        (ASKS, USES, 0, True),
        (ASKS, "subprocess.run('./rocminfo && true', shell=True)", 0, True),
        (USES, "pass", 0, False),
        (f"{ASKS}; {SERVES % 2}", "time.sleep(0.5)", 0, False),
        (f"{ASKS}; {SERVES % 5}", "time.sleep(0.5)", 1, False),
    ],
    ids=["import", "test", "hip", "child", "unknown command", "no tool", "queue", "another job's queue"],
)
def test_asking_about_gpus_is_no_use_of_them(run, at_import, in_test, code, warns):
    done = run(f"{at_import}\ndef test_a(): {in_test}")
    assert (done.code, done.totals) == (code, {"passed": 1}), done
    assert ("may have run on the CPU" in json.dumps(done.results)) == warns


def test_amds_runtime_is_waited_for_on_the_gpu_that_was_used(rig, project):
    suite = """
    import ctypes, hip

    def test_healthy():
        hip.use(1); hip.launch(); hip.use(0)

    def test_left_alone():
        runtime, number, active = hip._library("amdhip64"), ctypes.c_int(), ctypes.c_int()
        runtime.hipGetDevice(ctypes.byref(number))
        assert number.value == 0
        runtime.hipDevicePrimaryCtxGetState(0, ctypes.byref(number), ctypes.byref(active))
        assert not active.value

    def test_bad():
        hip.use(1); hip.launch("late-page-fault"); hip.use(0)

    def test_next():
        hip.launch(); hip.wait()
    """
    project.write({"test_it.py": suite})
    done = rig().cli("test", "--python", sys.executable, "--gpus", "2", env={"ROCR_VISIBLE_DEVICES": "0,1"})
    assert (done.code, done.totals, ends(done)["bad"]) == (1, {"passed": 3, "crashed": 1}, "crashed"), done
