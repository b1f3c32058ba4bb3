"""Whichever card lists fewer tests than the others is taken out of use, with GoogleTest and with CTest."""

import os
import subprocess

import pytest

from support.builds import FOUR_GPUS, configure
from support.hosts import lockable_host

# The card SICK has one case, or cannot start. The others are slower to list, unless LATE names the card.
SOURCE = """
#include <gtest/gtest.h>
#include <fstream>
static bool On(const char *name) {
  const char *card = getenv("ROCR_VISIBLE_DEVICES"), *value = getenv(name);
  return card && value && std::string(card) == value;
}
static std::vector<int> Sizes() {
  if (GTEST_FLAG_GET(list_tests)) {
    if (getenv("LISTED")) std::ofstream(getenv("LISTED"), std::ios::app) << "listed\\n";
    if (getenv("LATE") ? On("LATE") : !On("SICK")) usleep(300000);
  }
  if (On("SICK") && getenv("DIES")) abort();
  if (getenv("RESETS") && !system(getenv("RESETS"))) return {1};
  if (On("OTHER")) return {6, 7, 1, 2, 3, 4};
  return On("SICK") ? std::vector<int>{1} : std::vector<int>{1, 2, 3, 4, 5, 6};
}
struct Gemm : testing::TestWithParam<int> {};
TEST_P(Gemm, Run) { EXPECT_NE(GetParam(), 5); }
INSTANTIATE_TEST_SUITE_P(All, Gemm, testing::ValuesIn(Sizes()), testing::PrintToStringParamName());
"""
PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(gemm CXX)
enable_testing()
include(GoogleTest)
add_executable(gemm gemm.cc)
target_compile_options(gemm PRIVATE {0})
target_link_libraries(gemm {1})
gtest_discover_tests(gemm DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
"""


@pytest.fixture(scope="session")
def build(tmp_path_factory, tool, gtest_flags):
    folder = tmp_path_factory.mktemp("listings")
    (folder / "gemm.cc").write_text(SOURCE)
    (folder / "CMakeLists.txt").write_text(PROJECT.format(gtest_flags[0], " ".join(gtest_flags[1:])))
    compiler = f"-DCMAKE_CXX_COMPILER={tool('g++')}"
    subprocess.check_call([tool("cmake"), "-S", folder, "-B", folder / "build", compiler])
    subprocess.check_call([tool("cmake"), "--build", folder / "build"])
    return folder / "build"


@pytest.fixture(params=["gtest", "ctest"])
def run(request, project, build, tool):
    configure(project, {"s": {request.param: str(build / "gemm" if request.param == "gtest" else build)}})
    path = f"{tool('ctest').parent}{os.pathsep}{project.environment()['PATH']}"
    return lambda *args, **env: project.cli("run", *args, env={**FOUR_GPUS, "PATH": path, **env})


@pytest.mark.parametrize(
    "env",
    [
        {"SICK": 0},
        pytest.param({"SICK": 2, "LATE": 2}, marks=pytest.mark.full),
        {"SICK": 0, "DIES": 1},
        {"SICK": 3, "LATE": 3, "DIES": 1},
    ],
    ids=["first", "last", "dies-first", "dies-last"],
)
def test_a_card_that_lists_fewer_tests_is_taken_out_of_use(run, env):
    done = run(**env)
    assert (done.totals, done.red_problems) == ({"passed": 5, "failed": 1}, []), done
    assert [problem["message"][:5] for problem in done.results["problems"]] == [f"GPU {env['SICK']}"]


def test_what_was_discovered_during_a_reset_is_discovered_again(run, project, tmp_path):
    once = f"cd {project.path} && mkdir met 2> /dev/null && ./lock"
    done = run(**lockable_host(project, tmp_path), RESETS=once)
    assert (done.totals, done.red_problems) == ({"passed": 5, "failed": 1}, []), done


def test_a_test_runs_only_on_a_card_that_lists_it(run):
    done = run(OTHER=0, LATE=1)
    assert (done.totals, done.red_problems) == ({"passed": 6, "failed": 1}, []), done
    assert "collected different tests" in done.stdout


def test_a_sick_card_does_not_deal_the_shards(run, project):
    for n in (1, 2):
        run("--shard", f"{n}/2", "--out", f"s{n}", SICK=n - 1)
    merged = project.cli("report", "s1", "s2", "--out", "all")
    assert (merged.totals, merged.red_problems) == ({"passed": 5, "failed": 1}, []), merged


@pytest.mark.full
def test_each_card_lists_once(run, project):
    assert run(LISTED=project.path / "listed").results["problems"] == []
    assert len((project.path / "listed").read_text().split()) == 4


def test_a_file_that_only_one_worker_of_a_card_cannot_import_is_red(project):
    source = "import os\nassert os.environ['ROCM_CI_WORKER'] == '0'\ndef test(): pass"
    late = "import os, time\ntime.sleep(0.5 * (os.environ['ROCM_CI_WORKER'] == '1'))"
    wait = "import time\ndef test(): time.sleep(1.5)"
    project.write({"test_a.py": source, "test_b.py": wait, "conftest.py": late})
    done = project.cli("test", "--workers", 2, "--gpus", 0)
    assert done.code == 1 and "test_a.py" in str([done.red_problems, done.blocking])
