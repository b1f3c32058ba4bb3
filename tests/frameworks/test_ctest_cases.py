"""CTest tests that `cases: true` splits into their GoogleTest or Catch2 cases."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.builds import FOUR_GPUS, configure, copy_example
from support.hosts import lockable_host

OWN_SUITE = Path(os.environ.get("GOOGLETEST_SOURCE", "/usr/src/googletest"), "googletest")
GOOGLETEST = r"""
#include <gtest/gtest.h>
#include <cstdlib>
#define SH(script) EXPECT_EQ(system(script), 0)
TEST(A, Passes) {}
TEST(A, Crashes) { abort(); }
TEST(A, Fails) { SH("test -e mended"); }
TEST(A, Last) {}
TEST(Own, Variable) { SH("test \"$A $B\" = 'a b' -a \"$ROCR_VISIBLE_DEVICES\" != 9"); }
TEST(Own, Folder) { SH("test -e here"); }
TEST(Own, Argument) { EXPECT_EQ(testing::internal::GetArgvs().at(1), "--size=3"); }
TEST(Two, Gpus) { SH("test $CTEST_RESOURCE_GROUP_0_GPUS != $CTEST_RESOURCE_GROUP_1_GPUS"); }
TEST(Ranks, All) {}
TEST(Ranks, NotSecond) { SH("test $OMPI_COMM_WORLD_RANK = 0"); }
struct Many : testing::TestWithParam<int> {};
TEST_P(Many, Use) { SH("sleep 0.5; kill -0 $(cat pid) && echo $ROCR_VISIBLE_DEVICES >> order"); }
TEST_P(Many, Lock) { SH("mkdir lock && sleep 0.05 && rmdir lock"); }
INSTANTIATE_TEST_SUITE_P(N, Many, testing::Range(0, 12));
"""
CATCH2 = r"""
#include <catch2/catch_test_macros.hpp>
#include <cstdlib>
TEST_CASE("one, two", "[a]") { CHECK(system("test -e here -a $A = a") == 0); }
TEST_CASE("crashes", "[a]") { abort(); }
TEST_CASE("all ranks", "[ranks]") { CHECK(true); }
TEST_CASE("not second", "[ranks]") { CHECK(system("test $OMPI_COMM_WORLD_RANK = 0") == 0); }
"""

pytestmark = pytest.mark.usefixtures("ctest_on_path")


def entry(name, command, properties="LABELS none"):
    return f"add_test({name} {command})\nset_tests_properties({name} PROPERTIES {properties})\n"


MIXED = entry("all", "./gtest --gtest_filter=A.*")
MIXED_OUTCOMES = {
    "all::A.Passes": "passed",
    "all::A.Crashes": "crashed",
    "all::A.Fails": "failed",
    "all::A.Last": "passed",
}
FIXTURE = [
    entry("down", "sh -c [[echo down >> order; kill $(cat pid)]]", "FIXTURES_CLEANUP db"),
    entry("use", "./gtest --gtest_filter=*.Use/*", "FIXTURES_REQUIRED db"),
    entry("up", "sh -c [[echo up >> order; sleep 60 > /dev/null 2>&1 & echo $! > pid]]", "FIXTURES_SETUP db"),
]


@pytest.fixture(scope="session")
def programs(tmp_path_factory, tool, gtest_flags):
    folder = tmp_path_factory.mktemp("entries")
    for name, source, more in (("gtest", GOOGLETEST, []), ("catch2", CATCH2, ["-lCatch2Main", "-lCatch2"])):
        argv = [tool("g++"), "-xc++", "-", "-o", folder / name, *gtest_flags[:3], *(more or gtest_flags[3:])]
        subprocess.run(argv, input=source, text=True, check=True)
    return folder


@pytest.fixture
def run(project, programs):
    def run(entries, *args, **keys):
        text = "".join(entries).replace(" ./", f" {programs}/")
        project.write({"build/CTestTestfile.cmake": text, "build/sub/here": ""})
        configure(project, {"s": {"ctest": "build", "cases": True, "reruns": 0, **keys}})
        return project.cli("run", "--python", sys.executable, *args, env=FOUR_GPUS)

    return run


def test_cases_keep_what_their_entry_gives_them(run, project):
    own = f'WORKING_DIRECTORY "{project.path}/build/sub" ENVIRONMENT_MODIFICATION B=set:b ENVIRONMENT'
    done = run(
        [
            MIXED,
            entry("own", "./gtest --size=3", f'{own} "A=a;GTEST_FILTER=Own.*;ROCR_VISIBLE_DEVICES=9"'),
            entry("tagged", "./catch2 [a]", f"{own} A=a"),
            entry("locked", "./gtest --gtest_filter=*.Lock/1*", "RESOURCE_LOCK it"),
            entry("plain", "sh -c [[mkdir lock && sleep 0.2 && rmdir lock]]", "RESOURCE_LOCK it"),
        ]
    )
    assert done.outcomes == {
        **MIXED_OUTCOMES,
        **{f"own::Own.{name}": "passed" for name in ("Variable", "Folder", "Argument")},
        **{f"locked::N/Many.Lock/{number}": "passed" for number in (1, 10, 11)},
        "tagged::one, two": "passed",
        "tagged::crashes": "crashed",
        "plain": "passed",
    }, done
    assert not done.red_problems


def test_entries_that_stay_whole(run):
    skip = r'SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]"'  # As gtest_discover_tests writes it.
    done = run(
        [
            entry("A.Passes", "./gtest --gtest_filter=A.Passes --gtest_also_run_disabled_tests", skip),
            entry("crashes", "./catch2 crashes"),
            entry("empty", "./gtest --gtest_filter=None.*"),
            entry("will-fail", "./gtest --gtest_filter=A.Fail*", "WILL_FAIL 1"),
            entry("will-not", "./gtest --gtest_filter=A.Pass*", "WILL_FAIL 1"),
            entry("off", "./gtest", "DISABLED 1"),
            entry("needs-file", "./gtest --gtest_filter=A.Pass*", "REQUIRED_FILES absent"),
            entry("two", "./gtest --gtest_filter=Two.*", 'RESOURCE_GROUPS "2,gpus:1"'),
        ]
    )
    assert done.outcomes == {
        **dict.fromkeys(["A.Passes", "will-fail"], "passed"),
        **dict.fromkeys(["empty", "off"], "skipped"),
        **dict.fromkeys(["needs-file", "two"], "error"),
        "crashes": "crashed",
        "will-not": "failed",
    }, done
    assert "Check their filters" in done.stdout


def test_cases_of_one_fixture_spread_between_its_setup_and_cleanup(run, project):
    done = run(FIXTURE)
    assert (done.code, done.totals) == (0, {"passed": 14}), done
    first, *gpus, last = (project.path / "build/order").read_text().split()
    assert (first, len(gpus), len(set(gpus)), last) == ("up", 12, 4, "down")


@pytest.mark.parametrize(("name", "outcome"), [("Crashes", "crashed"), ("Fails", "failed")])
def test_a_fixture_is_cleaned_up_after_a_last_case_that_is_red(run, project, name, outcome):
    use = entry("use", f"./gtest --gtest_filter=A.Passes:A.{name}", "FIXTURES_REQUIRED db")
    done = run([FIXTURE[0], use, FIXTURE[2]], reruns=1)
    assert (done.totals, done.red_problems) == ({"passed": 3, outcome: 1}, []), done
    order = (project.path / "build/order").read_text().split()
    assert order == ["up", "down"] * (len(order) // 2)


def test_one_case_brings_its_fixture_to_run_and_to_debug(run, project):
    name = "use::N/Many.Use/3"
    assert run([MIXED, *FIXTURE], "--test", name).outcomes == {name: "passed"}
    assert (done := project.cli("debug", "--test", name, env=FOUR_GPUS)).code == 0, done
    order = (project.path / "build/order").read_text().split()
    assert (order[::3], order[2::3], len(order)) == (["up"] * 2, ["down"] * 2, 6)


def test_a_fixture_that_the_listing_set_up_during_a_reset_is_set_up_again(project, programs, tmp_path):
    entries = [
        entry("up", "sh -c [[if mkdir met; then ../lock; touch mended; fi]]", "FIXTURES_SETUP db"),
        entry("use", f"{programs}/gtest --gtest_filter=A.Passes:A.Fails", "FIXTURES_REQUIRED db"),
        entry("down", "rm -f mended", "FIXTURES_CLEANUP db"),
    ]
    project.write({"build/CTestTestfile.cmake": "".join(entries)})
    configure(project, {"native": {"ctest": "build", "cases": True}})
    done = project.cli("run", env=lockable_host(project, tmp_path) | {"PATH": os.environ["PATH"]})
    assert (done.totals, done.red_problems) == ({"passed": 3, "failed": 1}, []), done


def test_a_broken_fixture_lets_no_case_pass(run):
    done = run([entry("up", "false", "FIXTURES_SETUP db"), FIXTURE[1]])
    assert done.outcomes == {"up": "failed", "use": "error"}, done


def test_ranks_and_resource_groups(run, tool):
    mpirun = f"{tool('mpirun')} --allow-run-as-root --oversubscribe --bind-to none -np 2"
    entries = [
        entry("two", "./gtest --gtest_filter=Two.*", 'RESOURCE_GROUPS "2,gpus:1"'),
        entry("g", f"{mpirun} ./gtest --gtest_filter=Ranks.*"),
        entry("c", f"{mpirun} ./catch2 [ranks]"),
    ]
    assert (done := run(entries, gpus=2)).outcomes == {
        **dict.fromkeys(["two::Two.Gpus", "g::Ranks.All", "c::all ranks"], "passed"),
        **dict.fromkeys(["g::Ranks.NotSecond", "c::not second"], "failed"),
    }, done


def test_a_rule_that_names_the_entry_covers_its_cases(run, project):
    project.write({".github/known-issues.yml": "- {name: old, tolerate: true, test: all}"})
    done = run([MIXED, entry("all2", "./gtest --gtest_filter=Own.Fold*")])
    assert done.blocking == {"Own.Folder"}, done


def test_choosing_the_entry_and_running_its_failures_again(run, project):
    assert run([MIXED, entry("other", "false")], "--test", "all").outcomes == MIXED_OUTCOMES
    assert project.cli("debug", "--test", "all::A.Fails", env=FOUR_GPUS).code
    project.write({"build/mended": ""})
    done = project.cli("rerun", env=FOUR_GPUS)
    assert done.blocking == {"A.Crashes"} and len(done.outcomes) == 4, done


def test_shards_part_the_cases(run):
    shards = [run([MIXED, *FIXTURE], "--shard", f"{n}/2", "--out", f"out{n}").outcomes for n in (1, 2)]
    cases = [[name for name in shard if "::" in name] for shard in shards]
    assert all(cases) and len({*cases[0], *cases[1]}) == len(cases[0] + cases[1]) == 16
    assert {name for shard in shards for name in shard if shard[name] != "passed"} == {
        "all::A.Crashes",
        "all::A.Fails",
    }


@pytest.mark.full
def test_the_example(project, tool):
    prefix = tool("cmake").parents[1]
    env = {"CMAKE_PREFIX_PATH": prefix, "LDFLAGS": f"-L{prefix}/lib", "LD_LIBRARY_PATH": prefix / "lib"}
    done = copy_example("category-runner", project).cli(
        "run", "--python", sys.executable, env=env | FOUR_GPUS
    )
    names = [f"blas_test_quick_suite::quick/Level1.{name}/{n}" for name in ("Dot", "Sum") for n in range(4)]
    assert (done.code, done.outcomes) == (0, dict.fromkeys(names, "passed")), done


@pytest.fixture(scope="session")
def own_suite(tmp_path_factory, tool, gtest_flags):
    """Those of GoogleTest's own tests that compile quickly, and need no `main` of their own."""
    names = ["gtest-typed-test_test", "gtest-typed-test2_test", "gtest_skip_test", "gtest_pred_impl_unittest"]
    names += [f"googletest-{name}-test" for name in ("death-test", "filepath", "message", "test-part")]
    source = tmp_path_factory.mktemp("own") / "all.cc"
    source.write_text("".join(f'#include "test/{name}.cc"\n' for name in names))
    subprocess.check_call(
        [tool("g++"), "-w", f"-I{OWN_SUITE}", source, "-o", source.with_name("own"), *gtest_flags]
    )
    return source.with_name("own")


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.skipif(not OWN_SUITE.exists(), reason="GOOGLETEST_SOURCE does not name GoogleTest's source")
def test_outcomes_equal_the_binarys_own_on_googletests_suite(run, project, own_suite):
    subprocess.call([own_suite, "--gtest_output=xml:own.xml"], cwd=project.path)
    own = {}
    for case in ElementTree.parse(project.path / "own.xml").iter("testcase"):
        outcome = "passed" if case.get("result") == "completed" else "skipped"
        own[f"own::{case.get('classname')}.{case.get('name')}"] = (
            "failed" if case.findall("failure") else outcome
        )
    done = run([entry("own", own_suite)])
    assert own and (done.outcomes, done.red_problems) == (own, []), done
