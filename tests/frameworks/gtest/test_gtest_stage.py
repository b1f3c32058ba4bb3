"""The gtest kind, on real binaries."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.builds import FOUR_GPUS, configure, copy_example, write_program

SAMPLES = Path(os.environ.get("GOOGLETEST_SOURCE", "/usr/src/googletest"), "googletest/samples")


@pytest.fixture(scope="session")
def binary(tmp_path_factory, tool, gtest_flags):
    path = tmp_path_factory.mktemp("gtest") / "a_test"
    subprocess.check_call(
        [tool("g++"), "-g1", Path(__file__).with_name("cases.cpp"), "-o", path, *gtest_flags]
    )
    return path


@pytest.fixture
def run(project, binary):
    def run(wanted, variables=None, **keys):
        (project.path / "a_test").symlink_to(binary)
        configure(project, {"s": {"gtest": "*_test", "args": f"--gtest_filter={wanted}", **keys}})
        return project.cli("run", "--python", sys.executable, env=FOUR_GPUS | (variables or {}))

    return run


def test_each_kind_of_case_gets_its_own_outcome_and_evidence(run):
    done = run("-Slow.*:All/*", {"GTEST_TOTAL_SHARDS": 9, "GTEST_SHARD_INDEX": 1, "GTEST_BRIEF": 1})
    assert {name.removeprefix("a_test::"): outcome for name, outcome in done.outcomes.items()} == {
        **dict.fromkeys(["Plain.Passes", "ADeathTest.Dies", "BadEnd.Case", "Typed/0.Case"], "passed"),
        **dict.fromkeys(["Plain.Crashes", "Plain.Exits"], "crashed"),
        **dict.fromkeys(["Plain.Skips", "Plain.DISABLED_Off"], "skipped"),
        "Plain.FailsTwice": "failed",
        "BadStart.Case": "error",
    }, done
    assert done.red_problems == ["A teardown failed in a_test: Failed no end"]
    assert "in fall()" in done.log("Crashes")
    assert "cases.cpp:21" in done.log("FailsTwice") and "not mine" not in done.log("FailsTwice")


def test_cases_share_processes_and_each_runs_once_around_a_crash(run, project):
    done = run("All/*")
    assert (done.totals, done.red_problems) == ({"passed": 299, "crashed": 1}, []), done
    ran = [line.split() for line in (project.path / "ran").read_text().splitlines()]
    assert sorted(int(number) for number, _ in ran if number != "150") == [*range(150), *range(151, 300)]
    assert len({pid for _, pid in ran}) < 40


@pytest.mark.parametrize(
    ("mode", "outcome"), [("skip", "skipped"), ("setup", "error"), ("teardown", "passed")]
)
def test_a_global_environment(run, mode, outcome):
    """A failed teardown is a red problem, and so is a run that skips everything."""
    done = run("Plain.Passes:Typed*", {"MODE": mode})
    assert (done.totals, bool(done.red_problems)) == ({outcome: 2}, mode != "setup"), done


def test_a_binary_that_cannot_list_and_a_pattern_without_a_match_are_red(run, project):
    write_program(project.path / "b_test", "#!/bin/sh\necho no device\n")
    done = run("Plain.Passes", gtest=["*_test", "absent*"])
    assert done.outcomes == {"a_test::Plain.Passes": "passed", "b_test": "crashed", "absent*": "error"}, done
    assert "no device" in done.log("b_test")


@pytest.mark.full
def test_a_failing_line_is_placed_from_the_jobs_folder(project, tool, gtest_flags):
    project.write({"sub/a.cc": "#include <gtest/gtest.h>\nTEST(A, Fails) { FAIL(); }"})
    subprocess.check_call(
        [tool("g++"), project.path / "sub/a.cc", "-o", project.path / "sub/a", *gtest_flags]
    )
    configure(project, {"s": {"gtest": "a", "working-directory": "sub"}})
    done = project.cli("run", "--python", sys.executable, env=FOUR_GPUS)
    assert done.test("A.Fails")["attempts"][0]["location"] == ["sub/a.cc", 2]


@pytest.mark.full
def test_a_hang_costs_one_case(run):
    done = run("Slow.*", timeout=1)
    assert done.outcomes == {"a_test::Slow.Hangs": "timeout", "a_test::Slow.After": "passed"}, done


@pytest.mark.full
@pytest.mark.parametrize(
    ("mode", "totals"), [("plain", {"passed": 3}), ("asan", {"passed": 2, "crashed": 1})]
)
def test_the_example(project, tool, mode, totals):
    folder = tool("cmake").parent
    env = {"PATH": f"{project.environment()['PATH']}:{folder}", "CMAKE_PREFIX_PATH": folder.parent}
    env |= {
        "LDFLAGS": f"-L{folder.parent}/lib",
        "LD_LIBRARY_PATH": folder.parent / "lib",
    }  # Its own libstdc++.
    done = copy_example("googletest", project).cli(
        "run", "--mode", mode, "--python", sys.executable, env=env | FOUR_GPUS
    )
    outcomes = [test["outcome"] for test in done.results["tests"] if test["stage"] == "cases"]
    assert {outcome: outcomes.count(outcome) for outcome in outcomes} == totals, done
    assert mode == "plain" or "heap-buffer-overflow" in done.log("::Sum.PastTheEnd")


@pytest.mark.full
@pytest.mark.skipif(not SAMPLES.exists(), reason="Debian's googletest package is not installed")
def test_outcomes_equal_the_binarys_own_on_googletests_samples(project, tool, gtest_flags):
    sources = [*SAMPLES.glob("sample[1-8].cc"), *SAMPLES.glob("sample[1-8]_unittest.cc")]
    subprocess.check_call([tool("g++"), *sources, "-o", "samples", *gtest_flags], cwd=project.path)
    subprocess.check_call(["./samples", "--gtest_output=xml:own.xml"], cwd=project.path)
    own = {
        f"samples::{case.get('classname')}.{case.get('name')}": "failed" if len(case) else "passed"
        for case in ElementTree.parse(project.path / "own.xml").iter("testcase")
    }
    done = configure(project, {"s": {"gtest": "samples"}}).cli(
        "run", "--python", sys.executable, env=FOUR_GPUS
    )
    assert own and (done.code, done.outcomes) == (0, own), done


def test_an_exit_status_that_no_case_explains_is_red(run):
    done = run("Plain.Passes", {"MODE": "exit"})
    assert (done.code, done.totals) == (1, {"passed": 1}) and "after its last case" in done.red_problems[0]
