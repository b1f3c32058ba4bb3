"""The runs with kernels serialised, on real GoogleTest and a small model of the runtime."""

import json
import re
import subprocess

import pytest

from rocm_ci.events.kernels import LAST_LAUNCHED
from rocm_ci.jobs.serialised import MOST_RUNS
from support.repositories import commit

# Without serialising, a kernel runs at the next wait, in whichever test that is.
MODEL = r"""
#include <gtest/gtest.h>
#include <unistd.h>
#include <fstream>
static std::string pending;
static void Log(const std::string& line) {
  if (const char* file = getenv("AMD_LOG_LEVEL_FILE"))
    std::ofstream(file + ("_" + std::to_string(getpid())), std::ios::app) << line << "\n";
}
static void Wait() {
  if (pending == "endless") sleep(600);
  if (pending.rfind("bad", 0)) return;
  fputs("Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x7f00.\n", stderr);
  abort();
}
static void Launch(const std::string& kernel) {
  Log(":3:rocvirtual.cpp :3000: 1 us:  ShaderName : " + kernel);
  pending = kernel;
  if (getenv("AMD_SERIALIZE_KERNEL")) Wait();
  Log(":3:hip_module.cpp :700 : 2 us:  hipLaunchKernel: Returned hipSuccess : ");
}
static bool First() { return access("ran", F_OK) && std::ofstream("ran"); }
TEST(Late, Healthy) { Launch("fill"); Wait(); }
TEST(Late, Guilty) { Launch("bad_scatter"); }
TEST(Late, Idle) {}
TEST(Late, Victim) { Wait(); }
TEST(Late, A) {} TEST(Late, B) {} TEST(Late, C) {} TEST(Late, D) {}  // A first batch takes half.
TEST(Early, Guilty) {  // The runtime has printed its error, and has yet to abort.
  Launch("trap");
  fputs("Callback: Queue 0x1 aborting with error : HSA_STATUS_ERROR_EXCEPTION: code: 0x1016\n", stderr);
  if (getenv("AMD_SERIALIZE_KERNEL")) abort();
}
TEST(Early, Victim) { if (pending == "trap") abort(); }
TEST(Early, A) {} TEST(Early, B) {}
TEST(Spins, Guilty) { Launch("endless"); }
TEST(Spins, A) {} TEST(Spins, B) {} TEST(Spins, C) {} TEST(Spins, I) {} TEST(Spins, J) {} TEST(Spins, K) {}
TEST(Spins, Victim) { puts("in hipDeviceSynchronize"); fflush(stdout); Wait(); }
TEST(Spins, D) {} TEST(Spins, E) {} TEST(Spins, F) {} TEST(Spins, G) {} TEST(Spins, H) {}
TEST(Spins, L) {} TEST(Spins, M) {} TEST(Spins, N) {}
static void Stall() { puts("in hipDeviceSynchronize"); fflush(stdout); if (First()) sleep(600); }
TEST(Slow, Healthy) {}
TEST(Slow, Once) { Stall(); }
TEST(Slow, A) {} TEST(Slow, B) {}
TEST(Unknown, Dies) { if (getenv("AMD_SERIALIZE_KERNEL")) abort(); }
TEST(Unknown, Victim) { Stall(); }
TEST(Unknown, A) {} TEST(Unknown, B) {}
TEST(Once, Healthy) {}
TEST(Once, Faults) { if (First()) Launch("bad_race"); Wait(); }
TEST(Own, Gather) { Launch("bad_gather"); Wait(); }
TEST(Own, Sort) { Launch("bad_sort"); Wait(); }
TEST(Chosen, Kernel) { std::string name; std::ifstream("kernel") >> name; Launch(name); Wait(); }
TEST(Hangs, OnGpu) { puts("in hipDeviceSynchronize"); fflush(stdout); Launch("endless"); Wait(); }
TEST(Hangs, OnHost) { puts("in hipDeviceSynchronize"); fflush(stdout); Launch("fill"); sleep(600); }
"""


@pytest.fixture(scope="module")
def binary(tmp_path_factory, gtest_flags):
    path = tmp_path_factory.mktemp("serialised") / "unit"
    subprocess.run(["g++", "-xc++", "-", "-o", path, *gtest_flags], input=MODEL, text=True, check=True)
    return path


@pytest.fixture
def run(project, binary):
    def run_cases(cases, **settings):
        (project.path / "unit").symlink_to(binary)
        stage = {"gtest": "unit", "gpus": 0, "workers": 1, "args": [f"--gtest_filter={cases}"], **settings}
        project.write({".github/rocm-ci.yml": json.dumps({"stages": {"native": stage}})})
        return project.cli("run")

    return run_cases


@pytest.mark.parametrize("reruns", [0, 1])
def test_the_blame_moves_with_the_fault(run, project, reruns):
    done = run("Late.*", reruns=reruns)
    assert (done.code, done.blocking, done.totals) == (1, {"Late.Guilty"}, {"passed": 7, "crashed": 1}), done
    assert f"{LAST_LAUNCHED}bad_scatter" in done.log("Guilty")
    assert project.cli("rerun").blocking == {"Late.Guilty"}


def test_an_error_that_was_printed_a_case_before_the_abort_is_not_excused(run):
    done = run("Early.*", reruns=1)
    assert (done.code, done.blocking, done.totals) == (1, {"Early.Guilty"}, {"passed": 3, "crashed": 1}), done


def test_the_blame_moves_with_a_hang_past_other_tests(run):
    done = run("Spins.*", reruns=1, timeout=2)
    assert (done.blocking, done.totals) == ({"Spins.Guilty"}, {"passed": 15, "timeout": 1}), done
    assert f"{LAST_LAUNCHED}endless" in done.log("Guilty")


def test_a_hang_can_be_flaky_once_the_tests_before_it_are_cleared(run):
    done = run("Slow.*", reruns=1, timeout=1)
    assert (done.code, done.totals) == (0, {"passed": 3, "flaky": 1}), done


def test_a_pass_does_not_excuse_a_hang_that_was_not_traced(run, project):
    done = run("Unknown.*", reruns=1, timeout=1)
    assert (done.code, done.blocking) == (1, {"Unknown.Victim"}), done
    assert "It is not known whether" in done.test("Victim")["finding"]["message"]
    assert project.cli("rerun").code == 1


def test_a_pass_does_not_excuse_a_fault_that_stays(run, project):
    done = run("Once.*", reruns=1)
    assert (done.code, done.blocking) == (1, {"Once.Faults"}), done
    assert "did not come again" in done.test("Faults")["finding"]["message"]
    assert project.cli("rerun").code == 1


def test_the_first_test_of_a_process_can_be_flaky(run):
    done = run("Once.Faults", reruns=1)
    assert (done.code, done.totals) == (0, {"flaky": 1}), done


@pytest.mark.full
def test_each_function_gets_its_own_kernel(run, project):
    done = run("Own.*")
    assert [len(test["attempts"]) for test in done.results["tests"]] == [1, 1]
    assert done.log("Gather").endswith(f"{LAST_LAUNCHED}bad_gather\n")
    assert done.log("Sort").endswith(f"{LAST_LAUNCHED}bad_sort\n")
    assert (
        json.loads(project.cli("explain", "rocm-ci-results", "--test", "unit::Own.Sort", "--json").stdout)[
            "kernel"
        ]
        == "bad_sort"
    )


def test_only_a_launch_that_never_returns_names_a_hang(run):
    done = run("Hangs.*", timeout=2)
    assert done.totals == {"timeout": 2}, done
    assert done.log("OnGpu").endswith(f"{LAST_LAUNCHED}endless\n")
    assert LAST_LAUNCHED not in done.log("OnHost")


@pytest.mark.full
def test_the_runs_have_a_budget_and_leave_the_stage_its_own_files(project):
    source = """
    import os, pytest
    def fault():
        if "AMD_SERIALIZE_KERNEL" in os.environ:
            print(file=open("serialised", "a"))
        raise RuntimeError("HIP error: an illegal memory access was encountered")
    @pytest.mark.parametrize("n", range(3))
    def test_cases(n): fault()
    for n in range(%d):
        globals()[f"test_{n}"] = eval("lambda: fault()")
    """
    project.write({"test_it.py": source % MOST_RUNS})
    done = project.cli("test", "--workers", "1", "--", "--junitxml=own.xml")
    assert (project.path / "serialised").read_text() == "\n" * MOST_RUNS, done
    assert "was spent, with 1 test to go" in json.dumps(done.results)
    assert (project.path / "own.xml").read_text().count("<testcase") == MOST_RUNS + 3


@pytest.mark.full
def test_the_real_runtime_names_a_fault_and_a_hang(rig, project):
    source = """
    import time
    from hip import launch, wait
    def test_fault(): launch("page-fault", "scatter"); wait()
    def test_hang(): launch("endless", "spin"); wait()
    def test_sleep(): launch(); wait(); time.sleep(600)
    """
    project.write({"test_it.py": source})
    done = rig().cli("test", "--timeout", "6", "--workers", "3")
    assert f"{LAST_LAUNCHED}scatter" in done.log("test_fault"), done
    assert f"{LAST_LAUNCHED}spin" in done.log("test_hang"), done
    assert LAST_LAUNCHED not in done.log("test_sleep")


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("kernel", "code"), [("bad_gather", 0), ("bad_sort", 1)])
def test_the_base_learns_its_kernel_too(project, binary, tmp_path, kernel, code, stored):
    stage = {"gtest": str(binary), "gpus": 0, "args": ["--gtest_filter=Chosen.*"]}
    config = json.dumps({"fail-on": "new", "stages": {"native": stage}})
    base = commit(project, {".github/rocm-ci.yml": config, "kernel": "bad_gather"})
    history = tmp_path / "history.json"
    if stored:  # By a run whose budget did not reach this test.
        history.write_text(re.sub(r"@\w+", "", (project.cli("run").folder / "history.json").read_text()))
    commit(project, {"kernel": kernel})
    done = project.cli("run", "--base", base, *["--history", history] * stored)
    assert (done.code, done.test("Kernel")["on_base"]["attempts"][0]) == (code, "crashed"), done


def test_a_hang_in_the_same_kernel_on_the_base_is_old(project, binary):
    stage = {"gtest": str(binary), "gpus": 0, "args": ["--gtest_filter=Hangs.OnGpu"], "timeout": 2}
    config = json.dumps({"fail-on": "new", "stages": {"native": stage}})
    done = project.cli("run", "--base", commit(project, {".github/rocm-ci.yml": config}))
    assert done.code == 0 and f"{LAST_LAUNCHED}endless" in done.log("OnGpu"), done
