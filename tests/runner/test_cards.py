"""Leases, health and retries, with real workers on a simulated host."""

import json
import re
import resource
import shutil
import subprocess

import pytest

from rocm_ci.gpus.leases import Lease
from rocm_ci.gpus.topology import discover
from rocm_ci.runner.resets import Resets
from support.builds import configure
from support.hosts import write_host

HOST = {"ROCM_CI_SYSROOT": "4xmi300x"}
HEAD = """
import os, pathlib, time, pytest
GPU = os.environ["ROCR_VISIBLE_DEVICES"]
def fault(of=None):
    node = 2 + int(GPU[0] if of is None else of)
    os.write(2, b"HW Exception by GPU node-%d (Agent handle: 0x1) reason :GPU Hang\\n" % node)
    os.abort()
def first_time(name):
    seen = os.path.exists(name)
    pathlib.Path(name).touch()
    return not seen
def meet(workers):
    pathlib.Path(f"here-{os.environ['ROCM_CI_WORKER']}").touch()
    while len(list(pathlib.Path().glob("here-*"))) < workers: time.sleep(0.01)
"""


def devices(test):
    return [",".join(attempt["devices"]) for attempt in test["attempts"]]


def config(project, text):
    return project.write({".github/rocm-ci.yml": text})


def test_workers_and_their_replacements_stay_inside_the_grant(project):
    source = f"""{HEAD}
def test_dies(): meet(2); os._exit(1)
def test_pinned(): assert GPU in ("0", "3") and os.environ["HIP_VISIBLE_DEVICES"] == "0"
"""
    project.write({"test_a.py": source, "test_b.py": source})
    done = project.cli("test", env={**HOST, "ROCR_VISIBLE_DEVICES": "0,3"})
    assert done.totals == {"crashed": 2, "passed": 2}
    assert {device for test in done.results["tests"] for device in devices(test)} == {"0", "3"}


@pytest.mark.parametrize(
    ("gpus", "leases"), [("2", {"0,1", "2,3"}), pytest.param("all", {"0,1,2,3"}, marks=pytest.mark.full)]
)
def test_each_worker_collects_and_runs_under_a_lease_of_the_stage_s_size(project, gpus, leases):
    source = f"{HEAD}assert GPU in {leases}\ndef test(): meet({len(leases)})"
    project.write({"test_a.py": source, "test_b.py": source})
    done = project.cli("test", "--gpus", gpus, "--", "-n", "2", env=HOST)
    assert {device for test in done.results["tests"] for device in devices(test)} == leases


@pytest.mark.parametrize("name", ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_a_conftest_that_leaves_its_lease_is_unsound(project, name):
    project.write({"conftest.py": f"import os\nos.environ[{name!r}] = '3'", "test_a.py": "def test(): pass"})
    done = project.cli("test", "--workers", "1", env=HOST)
    assert done.code == 3
    assert "outside its lease" in done.red_problems[0]


def test_nothing_runs_after_a_test_has_left_its_lease(project):
    source = f"""{HEAD}
@pytest.mark.parametrize("n", range(200))
def test(n):
    pathlib.Path("last").write_text(str(n))
    if n == 100: os.environ["ROCR_VISIBLE_DEVICES"] = "3"
"""
    done = project.write({"test_a.py": source}).cli("test", "--workers", "1", env=HOST)
    assert (done.code, (project.path / "last").read_text()) == (3, "100")


def test_a_sick_card_is_drained_and_its_victims_are_flaky(project):
    source = f"""{HEAD}
@pytest.mark.parametrize("n", range(20))
def test(n):
    meet(4)
    if GPU == "2": fault()
"""
    done = project.write({f"test_{n}.py": source for n in range(4)}).cli("test", env=HOST)
    assert done.code == 0
    assert set(done.totals) == {"passed", "flaky"}
    assert done.totals["flaky"] <= 5
    [problem] = done.results["problems"]
    assert "GPU 2" in problem["message"]
    assert not problem["red"]
    assert {test["finding"]["kind"] for test in done.results["tests"] if test["outcome"] == "flaky"} == {
        "device"
    }


def test_a_pass_on_the_same_card_clears_the_card_and_excuses_nothing(project):
    source = f"""{HEAD}
def test_before(): pass
def test_once():
    if first_time("once"): fault()
def test_always(): fault()
"""
    done = project.write({"test_a.py": source}).cli(
        "test", "--workers", "2", "--", "--dist=loadfile", env=HOST
    )
    assert (done.code, done.totals, done.results["problems"]) == (1, {"passed": 1, "crashed": 2}, [])
    once, always = done.test("test_once"), done.test("test_always")
    first, control, moved = devices(always)
    assert first == control != moved
    assert devices(once)[0] == devices(once)[1]
    assert once["attempts"][1]["outcome"] == "passed"
    assert once["finding"]["predecessors"] == ["test_a.py::test_before"]
    assert always["finding"]["kind"] == "reproducible"


@pytest.mark.parametrize(("workers", "outcome"), [(2, "flaky"), (1, "failed")])
def test_contention_is_retried_alone_and_excused_only_on_a_shared_card(project, workers, outcome):
    project.write(
        {
            "test_a.py": f"""{HEAD}
def test_hungry():
    meet({workers})
    if first_time("hungry"): raise RuntimeError("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED")
    assert not os.path.exists("/proc/" + pathlib.Path("pid").read_text())
""",
            "test_b.py": f"""{HEAD}
def test_beside():
    pathlib.Path("pid").write_text(str(os.getpid()))
    assert ("XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ) == ({workers} > 1)
    meet({workers})
""",
        }
    )
    done = project.cli("test", "--workers", workers, env={**HOST, "ROCR_VISIBLE_DEVICES": "1"})
    assert done.totals == {outcome: 1, "passed": 1}
    hungry = done.test("test_hungry")
    assert [attempt["outcome"] for attempt in hungry["attempts"]] == ["failed", "passed"]
    assert hungry["finding"]["neighbours"] == ["test_b.py::test_beside"] * (workers - 1)


def test_a_sanitizer_report_is_never_retried(project):
    report = "==7==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x602000000014"
    source = f"{HEAD}def test():\n    if first_time('x'): os.write(2, b'{report}'); os.abort()"
    done = project.write({"test_a.py": source}).cli("test", "--workers", "1", "--reruns", "2", env=HOST)
    assert (done.totals, len(done.test("test")["attempts"])) == ({"crashed": 1}, 1)


@pytest.mark.full
def test_a_card_whose_probe_fails_gets_no_test_and_sinks_a_stage_that_needs_all(project):
    project.write({"test_a.py": f"{HEAD}def test(): assert GPU != '0'"})
    config(
        project,
        """
        probe: if [ $ROCR_VISIBLE_DEVICES = 0 ]; then sleep 999; fi
        probe-timeout: 3
        stages:
          single: {pytest: ., workers: 1}
          multi: {pytest: ., gpus: all}
        """,
    )
    done = project.cli("run", "--python", "python", env=HOST)
    assert (done.code, done.outcomes) == (3, {"test_a.py::test": "passed", "multi": "not-run"})
    assert "its probe timed out" in done.results["problems"][0]["message"]


def test_a_card_is_probed_again_after_a_fault(project):
    source = f"{HEAD}def test():\n    if first_time('broken-' + GPU) and first_time('any'): fault()"
    probe = 'test ! -e "broken-$ROCR_VISIBLE_DEVICES"'
    done = project.write({"test_a.py": source}).cli("test", "--workers", "2", "--probe", probe, env=HOST)
    assert (done.code, done.totals) == (0, {"flaky": 1})
    assert "its probe exited with status 1" in done.results["problems"][0]["message"]


@pytest.mark.full
def test_a_hanging_family_is_cut_short_until_it_is_rerun(project):
    source = f"""{HEAD}
def make(n):
    def test_fft(): time.sleep(0.2 * n if os.path.exists("mended") else 999)
    return test_fft
globals().update({{f"test_fft_{{kind}}": make(n) for n, kind in enumerate(["f16", "f32", "c64", "c128"])}})
def test_other(): time.sleep(0.6)
"""
    done = project.write({"test_a.py": source}).cli("test", "--workers", "1", "--timeout", "2", env=HOST)
    assert done.totals == {"timeout": 4, "passed": 1}
    cut_short = ["cut short" in test["attempts"][0]["message"] for test in done.results["tests"][:4]]
    assert cut_short == [False, False, True, True]
    project.write({"mended": ""})
    assert project.cli("rerun", "rocm-ci-results", env=HOST).totals == {"flaky": 4, "passed": 1}


@pytest.mark.parametrize(
    ("body", "flags", "code"),
    [
        ("pass", [], 1),
        ("pass", ["--no-check-gpu-use"], 0),
        ("pass", ["--gpus", "0"], 0),
        ("os.system('true < /dev/kfd')", [], 0),
    ],
)
def test_a_green_run_used_the_gpu(project, tmp_path, body, flags, code):
    """The simulated host is mounted where a real one would be, so rocm-ci takes it for real."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.call([*unshare, "true"]):
        pytest.skip("a private mount namespace is not allowed here")
    host = write_host("4xmi300x", tmp_path / "host")
    script = f"""
        touch {host}/dev/null; mount --bind /dev/null {host}/dev/null
        mount --rbind {host}/dev /dev; mount --bind {host}/sys/class /sys/class
        exec rocm-ci test --workers 1 "$@"
    """
    project.write({"test_a.py": f"import os\ndef test(): {body}"})
    command = [*unshare, "sh", "-ec", script, "sh", *flags]
    assert subprocess.call(command, cwd=project.path, env=project.environment()) == code
    problems = json.loads((project.path / "rocm-ci-results/results.json").read_text())["problems"]
    assert ["`gpus: 0`" in problem["message"] for problem in problems] == [True] * code


def test_an_import_error_on_one_card_only_drains_it(project):
    source = f"""{HEAD}
if GPU == "1":
    while not os.path.exists("running"): time.sleep(0.01)
    raise OSError("only here")
def test(): first_time("running")
"""
    done = project.write({"test_a.py": source}).cli("test", "--workers", "2", env=HOST)
    assert (done.code, done.totals) == (0, {"passed": 1})
    assert re.search("GPU 1 .* was taken out of use.* only here", done.results["problems"][0]["message"])


@pytest.mark.parametrize(
    ("grant", "named"),
    [("0,1,2,3", "GPU 0"), pytest.param("1,2,3", "A GPU outside this job", marks=pytest.mark.full)],
)
def test_a_reset_is_one_event_and_no_bystanders_fault(project, grant, named):
    workers = len(grant.split(","))
    source = f"{HEAD}def test():\n    if first_time(__name__): meet({workers}); fault(of=0)"
    project.write({f"test_{n}.py": source for n in range(workers)})
    done = project.cli("test", "--flaky-is-red", env={**HOST, "ROCR_VISIBLE_DEVICES": grant})
    assert done.totals == {"flaky": 3} | ({"crashed": 1} if workers == 4 else {}), done
    assert (done.code, len(done.results["causes"])) == (workers - 3, workers - 3)
    [event] = done.results["problems"]
    assert event["message"].startswith(named) and "ended 3 workers" in event["message"]


@pytest.mark.parametrize("scope", ["session", pytest.param("module", marks=pytest.mark.full)])
def test_a_teardown_that_a_reset_cut_off_is_made_again(project, scope):
    source = f"""{HEAD}
@pytest.fixture(scope={scope!r})
def pool():
    yield
    first_time("torn down") and fault(of=3)
    assert not "leaked"
def test_uses_it(pool): pass
def test_other(): assert first_time("other")
"""
    done = project.write({"test_a.py": source}).cli("test", "--workers", 1, env=HOST)
    assert (done.code, done.totals) == (1, {"passed": 2}), done
    assert ["leaked" in problem for problem in done.red_problems] == [True]


def test_a_reset_during_an_import_blames_no_file(project):
    project.write({"test_a.py": f"{HEAD}first_time('imported') and fault(of=3)\ndef test(): pass"})
    done = project.cli("test", "--workers", 1, env=HOST)
    assert (done.code, done.totals) == (0, {"passed": 1}), done


@pytest.mark.parametrize(("errors", "cause"), [(0, "bus error"), (1, "GPU memory error (ECC)")])
def test_a_bus_error_is_the_cards_if_its_counter_rose(project, tmp_path, errors, cause):
    host = write_host("4xmi300x", tmp_path / "host")
    counter = tmp_path / "host/sys/class/drm/renderD128/device/ras/umc_err_count"
    test = f"""
def test():
    counter = pathlib.Path({str(counter)!r})
    counter.write_text(f"ue: {{int(counter.read_text().split()[1]) + {errors}}}")
    os.kill(os.getpid(), 7)
"""
    done = project.write({"test_a.py": HEAD + test}).cli(
        "test", "--workers", 1, env={"ROCM_CI_SYSROOT": host}
    )
    assert done.test("test")["cause"].startswith(cause), done


@pytest.mark.parametrize(
    ("limit", "env", "seen"),
    [(1024, {}, "0"), (0, {}, "0"), (1024, {"HIP_SKIP_ABORT_ON_GPU_ERROR": "1"}, "1")],
)
def test_gpu_errors_abort_unless_the_user_says_otherwise(project, limit, env, seen):
    configure(project, {"show": "echo -n $HIP_SKIP_ABORT_ON_GPU_ERROR > seen"}, env=env)
    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    project.cli("run", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (limit, most)))
    assert (project.path / "seen").read_text() == seen


def test_pin_says_which_variables_carry_the_lease(project):
    show = "echo ${ROCR_VISIBLE_DEVICES-no} ${HIP_VISIBLE_DEVICES-no} >> seen"
    configure(project, {pin: {"run": show, "pin": pin} for pin in ("both", "rocr", "hip")})
    project.cli("run", env={**HOST, "ROCR_VISIBLE_DEVICES": "2"})
    assert (project.path / "seen").read_text().splitlines() == ["2 0", "2 no", "no 2"]


def test_a_rerun_does_not_make_up_for_a_sanitizer_s_report(project):
    report = "==7==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x602000000014"
    source = f"{HEAD}def test():\n    if first_time('x'): os.write(2, b'{report}'); os.abort()"
    project.write({"test_a.py": source}).cli("test", "--workers", "1", env=HOST)
    assert project.cli("rerun", "rocm-ci-results", env=HOST).totals == {"crashed": 1}


def test_a_card_that_dies_alone_time_after_time_is_no_bystander():
    host = discover(HOST, lambda: None)
    resets, lease = Resets(host), Lease((1,), frozenset({host.gpus[1].card}))
    words = "HW Exception by GPU node-2 (Agent handle: 0x1)"
    excused = [resets.excuses(resets.hear(words, lease, 1), lease, victim) for victim in range(5)]
    assert excused == [True, True, True, False, False]


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_resets_that_no_worker_of_the_job_explains_use_up_a_bystanders_excuses(is_ours):
    host = discover({"ROCM_CI_SYSROOT": "4xmi300x"})
    sick, own, other = (Lease((gpu.index,), frozenset({gpu.card})) for gpu in host.gpus[:3])
    resets, line = Resets(host), "HW Exception by GPU node-2 (Agent handle: 0x5a10) reason :GPU Hang"
    excused = []
    for _ in range(5):
        event = resets.hear(line, own, 1)
        excused.append(resets.excuses(event, own, "test"))
        resets.hear(line, sick if is_ours else other, 0)
    assert excused == [True] * 3 + [is_ours] * 2
