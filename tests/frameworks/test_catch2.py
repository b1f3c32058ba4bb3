"""The catch2 kind, on real binaries."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.builds import FOUR_GPUS, configure, write_program

OWN_SUITE = Path(os.environ.get("CATCH2_SOURCE", "/usr/src/catch2"), "tests/SelfTest")
SOURCE = r"""
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <unistd.h>
static int rank() { auto text = getenv("OMPI_COMM_WORLD_RANK"); return text ? atoi(text) : 0; }
TEST_CASE("passes", "[kinds][ok]") { CHECK(true); }
TEST_CASE("twice", "[kinds]") { puts("mine"); CHECK(1 == 2); CHECK(3 == 4); }
TEST_CASE("twin", "[kinds][a]") { CHECK(true); }
TEST_CASE("crashes", "[kinds]") { std::cerr << "last words\n"; raise(SIGSEGV); }
TEST_CASE("twin", "[kinds][b]") { FAIL("the second twin"); }
TEST_CASE("sections", "[kinds]") { SECTION("good") { CHECK(true); } SECTION("bad") { CHECK(false); } }
TEST_CASE("generates", "[kinds]") { int n = GENERATE(1, 2, 3); CHECK(n != 2); }
TEST_CASE("skips", "[kinds]") { SKIP("no fp8"); }
TEST_CASE("fails and skips", "[kinds]") { CHECK(false); SKIP(); }
TEST_CASE("may", "[kinds][!mayfail]") { CHECK(false); }
TEST_CASE("should", "[kinds][!shouldfail]") { CHECK(false); }
TEST_CASE("should but passes", "[kinds][!shouldfail]") { CHECK(true); }
TEST_CASE("throws", "[kinds]") { throw std::runtime_error("no memory"); }
TEST_CASE("exits", "[kinds]") { std::cerr << "goodbye\n"; exit(0); }
TEST_CASE("redirects", "[kinds]") { CHECK(freopen("/dev/null", "w", stdout)); }
TEST_CASE("after it", "[kinds]") { FAIL("still seen"); }
TEST_CASE("passes", "[.][hidden]") { abort(); }
TEST_CASE("empty", "[ok]") {}
TEST_CASE("hangs", "[slow]") { sleep(60); }
TEST_CASE("wakes", "[slow]") { CHECK(true); }
TEST_CASE("star and more", "[trap]") { abort(); }
#define ODD(name) TEST_CASE(name, "[odd]") { CHECK(true); }
ODD("a, b") ODD("v[0]") ODD("say \"it's\"") ODD("star*") ODD("* more") ODD("a::b") ODD("-x") ODD("space ")
ODD("~not") ODD("#1") ODD("a\\b|c") ODD("exclude:me") ODD("größe")
TEST_CASE("all ranks", "[ranks]") { CHECK(true); }
TEST_CASE("not rank 1", "[ranks]") { CHECK(rank() != 1); }
TEST_CASE("should on all", "[ranks][!shouldfail]") { CHECK(rank() == 1); }
TEST_CASE("kills rank 1", "[ranks]") { if (rank()) raise(SIGSEGV); }
"""


def compile_with_catch2(tool, gtest_flags, *args):
    subprocess.check_call([tool("g++"), *args, *gtest_flags[:3], "-lCatch2Main", "-lCatch2"])


@pytest.fixture(scope="session")
def binary(tmp_path_factory, tool, gtest_flags):
    source = tmp_path_factory.mktemp("catch2") / "cases.cpp"
    source.write_text(SOURCE)
    compile_with_catch2(tool, gtest_flags, source, "-o", source.with_name("a_test"))
    return source.with_name("a_test")


@pytest.fixture
def run(project, binary):
    def run(*args, **keys):
        (project.path / "a_test").symlink_to(binary)
        configure(project, {"s": {"catch2": "a_test", "args": args, "reruns": 0, **keys}})
        return project.cli("run", "--python", sys.executable, env=FOUR_GPUS)

    return run


def outcomes(done):
    return {name.partition("::")[2]: outcome for name, outcome in done.outcomes.items()}


def test_each_kind_of_case_gets_its_own_outcome_and_evidence(run):
    done = run("[kinds]", "--abort", "-r", "compact", workers=1)
    failing = ["twice", "twin", "sections", "generates", "fails and skips", "should but passes", "throws"]
    assert outcomes(done) == {
        **dict.fromkeys(["passes", "redirects"], "passed"),
        **dict.fromkeys([*failing, "after it"], "failed"),
        **dict.fromkeys(["may", "should"], "xfailed"),
        **dict.fromkeys(["crashes", "exits"], "crashed"),
        "skips": "skipped",
    }, done
    assert not done.red_problems
    assert "last words" in done.log("crashes") and "no memory" in done.log("throws")
    assert "2 != 2" in done.log("generates") and "the second twin" in done.log("twin")
    assert "sections\n  bad\n" in done.log("sections") and "still seen" in done.log("after it")
    assert "goodbye" in done.log("exits") and "status 0" in done.log("exits")
    assert "mine" in done.log("twice") and "mine" not in done.log("sections") + done.log("crashes")
    assert done.test("::skips")["attempts"][0]["message"] == "no fp8"


def test_each_failure_of_a_case_needs_its_own_rule(run, project):
    project.write(
        {".github/known-issues.yml": "- {name: old, tolerate: true, any: [log: 1 == 2, log: 2 != 2]}"}
    )
    assert run("twice,generates").blocking == {"twice"}


def test_odd_names_choose_only_their_own_case(run):
    done = run("[odd]")
    assert (done.code, done.totals) == (0, {"passed": 13}), done


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["twin", "~[b]"], {"twin": "passed"}),
        (["passes", "[hidden]"], {"passes": "crashed"}),
        (["[a],[ok]", "-w", "NoAssertions"], {"twin": "passed", "passes": "passed", "empty": "failed"}),
    ],
)
def test_the_users_arguments_hold(run, args, expected):
    done = run(*args)
    assert (outcomes(done), done.red_problems) == (expected, []), done


@pytest.mark.full
def test_a_hang_costs_one_case(run):
    assert outcomes(run("[slow]", timeout=1)) == {"hangs": "timeout", "wakes": "passed"}


@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_case_must_pass_on_every_rank(run, project, tool, wrapped):
    launcher = f"{tool('mpirun')} --allow-run-as-root --oversubscribe --bind-to none -np 2"
    write_program(project.path / "wrapper", f'#!/bin/sh\nexec {launcher} ./a_test "$@"\n')
    done = run("[ranks]", gpus=2, **({"catch2": "wrapper"} if wrapped else {"launcher": launcher}))
    assert outcomes(done) == {
        "all ranks": "passed",
        **dict.fromkeys(["not rank 1", "should on all"], "failed"),
        "kills rank 1": "crashed",
    }, done
    assert "1 != 1" in done.log("not rank 1") and not done.red_problems


def test_debug_runs_one_case(run, project):
    run("sections,[odd]")
    for name, passes in {"-x": True, "star*": True, "sections": False}.items():
        done = project.cli("debug", "--test", f"a_test::{name}", env=FOUR_GPUS)
        assert (done.code == 0) == passes and "1 test case" in done.stdout.replace(
            "cases: 1", "1 test case"
        ), done


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.skipif(not OWN_SUITE.exists(), reason="CATCH2_SOURCE does not name Catch2's source")
def test_outcomes_equal_the_binarys_own_on_catch2s_suite(project, tool, gtest_flags):
    parts = ["BDD", "Class", "Condition", "Exception", "Message", "Misc", "Skip", "Tricky"]
    sources = [OWN_SUITE / f"UsageTests/{part}.tests.cpp" for part in parts]
    compile_with_catch2(tool, gtest_flags, "-w", f"-I{OWN_SUITE}", *sources, "-o", project.path / "own")
    args = ["*", "~[!nonportable]", "~[!benchmark]", "~[approvals]"]  # As its own approval tests choose.
    subprocess.call(["./own", *args, "--order", "decl", "-r", "xml::out=own.xml"], cwd=project.path)
    own = {}
    for case in ElementTree.parse(project.path / "own.xml").iter("TestCase"):
        result, name = case.find("OverallResult"), case.get("name").strip()
        failed = result.get("success") == "false" or own.get(name) == "failed"
        red = [*case.iter("Failure"), *case.iterfind(".//Expression[@success='false']")]
        skipped = int(result.get("skips")) and not red  # An expected failure outweighs a skip.
        own[name] = "failed" if failed else "skipped" if skipped else "passed"
    configure(project, {"s": {"catch2": "own", "args": args, "reruns": 0}})
    done = project.cli("run", "--python", sys.executable, env=FOUR_GPUS)
    ours = {name: outcome.replace("xfailed", "passed") for name, outcome in outcomes(done).items()}
    assert own and (ours, done.red_problems) == (own, []), done
