"""The tests inside scripts and CTest tests, with the real pytest, unittest, GoogleTest, Catch2 and MPI."""

import subprocess
import sys

import pytest

from rocm_ci.frameworks.inner import InnerTests, _uncalled_tests
from support.builds import FOUR_GPUS, configure, write_program

PYTHON_TESTS = """
import os, unittest

class TestOps(unittest.TestCase):
    def test_good(self): pass
    def test_old(self): assert os.environ.get("MENDED"), "old rounding bug"
    def test_new(self): assert os.environ.get("MENDED"), "new wrong stride"
"""
GOOGLETEST = """
#include <gtest/gtest.h>
TEST(Ops, Good) {}
TEST(Ops, Old) { if (!getenv("MENDED")) ADD_FAILURE() << "old rounding bug"; }
TEST(Ops, New) { if (!getenv("MENDED")) ADD_FAILURE() << "new wrong stride"; }
TEST(Other, Good) {}
TEST(Loud, Talks) { for (int i = 0; i < 30000; i++) puts("still waiting for the queue"); }
TEST(Ends, Early) { if (getenv("ABORT")) abort(); exit(0); }
TEST(Ends, Never) {}
TEST(Skips, Always) { GTEST_SKIP() << "needs 2 GPUs"; }
struct Broken : testing::Test { static void SetUpTestSuite() { FAIL() << "no handle"; } };
TEST_F(Broken, Case) {}
"""
CATCH2 = """
#include <catch2/catch_test_macros.hpp>
TEST_CASE("good") { CHECK(true); }
TEST_CASE("may", "[!mayfail]") { CHECK(false); }
TEST_CASE("old") { FAIL("old rounding bug"); }
TEST_CASE("new") { FAIL("new wrong stride"); }
"""
RULES = {".github/known-issues.yml": "- {name: rounding, tolerate: true, log: old rounding bug}"}
PYTEST = "python -m pytest -p no:cacheprovider test_ops.py"


@pytest.fixture(scope="module")
def programs(tmp_path_factory, tool, gtest_flags):
    folder = tmp_path_factory.mktemp("inner")
    (folder / "test_ops.py").write_text(PYTHON_TESTS)
    (folder / "python").symlink_to(write_program(folder / "run", f'#!/bin/sh\nexec {sys.executable} "$@"'))
    for name, source, more in (("gtest", GOOGLETEST, []), ("catch2", CATCH2, ["-lCatch2Main", "-lCatch2"])):
        flags = [*gtest_flags[:3], *(more or gtest_flags[3:])]
        argv = [tool("g++"), "-xc++", "-", "-o", folder / name, *flags]
        subprocess.run(argv, input=source, text=True, check=True)
    return folder


def read(programs, command, ranks=False):
    env = {"PATH": f"{programs}:/usr/bin:/bin", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(["sh", "-c", f"exec 2>&1; {command}"], cwd=programs, env=env, capture_output=True)
    inner = InnerTests(ranks)
    for line in done.stdout.decode().splitlines():
        inner.read(line.rstrip())
    inner.end()
    return inner


def run(project, stage, tool=None, env=None):
    path = {"PATH": f"{project.environment()['PATH']}:{tool('ctest').parent}"} if tool else {}
    configure(project, {"unit": {"reruns": 0, **stage}})
    return project.cli("run", "--python", sys.executable, env=FOUR_GPUS | path | (env or {}))


@pytest.mark.parametrize(
    "command",
    [
        PYTEST,
        f"{PYTEST} -q",
        f"{PYTEST} -qq -rN",
        "python -m unittest test_ops",
        "gtest --gtest_filter=Ops.*",
        "gtest --gtest_filter=Ops.* --gtest_brief=1",
        "gtest --gtest_filter=Ops.* --gtest_print_time=0",
        "catch2 good,old,new",
        "catch2 good,old,new -r compact",
    ],
)
def test_each_failure_has_its_own_text(programs, command):
    texts = [text for _, text in read(programs, command).failures]
    found = sorted(("old rounding bug" in text, "new wrong stride" in text) for text in texts)
    assert found == [(False, True), (True, False)], texts


@pytest.mark.parametrize(
    "command", [f"{PYTEST} -v", "python -m unittest -v test_ops", "gtest --gtest_filter=Ops.*"]
)
def test_the_last_result_counts_unless_it_is_another_ranks(programs, command):
    assert not read(programs, f"{command}; MENDED=1 {command}").failures
    assert len(read(programs, f"MENDED=1 {command}; {command}").failures) == 2
    assert len(read(programs, f"{command}; MENDED=1 {command}", ranks=True).failures) == 2


def test_a_later_run_of_other_tests_mends_nothing(programs):
    assert len(read(programs, f"{PYTEST} -q --tb=no; {PYTEST} -v -k good").failures) == 2


@pytest.mark.parametrize(
    ("first", "second", "left"),
    [
        ("Ops.Good:Ops.New", "Ops.New", 0),
        ("Ops.Good:Ops.New", "Ops.New:Other.Good", 1),
        ("Ops.New", "Ops.Good:Ops.New --gtest_brief=1", 1),
        ("Ops.Good:Ops.New", "Ops.Good", 1),
    ],
)
def test_only_a_run_of_the_same_tests_or_fewer_is_a_retry(programs, first, second, left):
    command = f"gtest --gtest_filter={first}; MENDED=1 gtest --gtest_filter={second}"
    assert len(read(programs, command).failures) == left


def test_a_failure_in_another_binary_replaces_none(programs):
    first = "gtest --gtest_filter=Ops.Good:Ops.New"
    assert len(read(programs, f"{first}; {first}").failures) == 1
    assert len(read(programs, f"{first}; gtest --gtest_filter=Ops.New:Other.Good").failures) == 2


def test_pytest_may_retry_its_last_failures(programs, tmp_path):
    command = f"python -m pytest -o cache_dir={tmp_path} test_ops.py"
    assert not read(programs, f"{command}; MENDED=1 {command} --lf").failures


def test_a_known_failure_covers_no_later_command(project, programs):
    known = f"{programs}/gtest --gtest_filter=Ops.Old"
    covered = {
        "t/gtest.sh": known,
        "t/catch2.sh": f"{programs}/catch2 old",
        "t/unittest.sh": f"cd {programs}; python -m unittest -k old test_ops",
        "t/goes_on.sh": f"{known}; echo done",
    }
    later = {
        "t/status.sh": f"{known}; exit 3",
        "t/output.sh": f"{known}; echo the files differ; exit 1",
        "t/passed.sh": f"{known}; {programs}/gtest --gtest_filter=Other.Good; false",
    }
    done = run(project.write(covered | later | RULES), {"scripts": "t/*"})
    assert done.blocking == set(later), done


def test_an_entry_that_fails_only_for_an_empty_filter_is_skipped(project, programs, tool):
    in_pytest = f"{sys.executable} -m pytest -p no:cacheprovider {programs}/test_ops.py"
    empty = {"pytest": f"{in_pytest} -k gone", "catch2": f"{programs}/catch2 gone"}
    red = {
        "no_file": f"{in_pytest}.gone",
        "script": f'sh -c "{programs}/catch2 gone; false"',
        "later": f'sh -c "{programs}/catch2 old; echo the files differ; false"',
    }
    known = {"known": f'sh -c "{programs}/catch2 old"'}
    text = "".join(f"add_test({name} {command})\n" for name, command in (empty | red | known).items())
    done = run(project.write({"build/CTestTestfile.cmake": text, **RULES}), {"ctest": "build"}, tool)
    assert done.blocking == set(red) and {done.outcomes[name] for name in empty} == {"skipped"}, done
    assert "Check their filters" in done.caveats


def test_a_report_without_a_summary_hides_no_later_run(programs):
    assert len(read(programs, f"{PYTEST} -qq -k old; gtest --gtest_filter=Ops.New").failures) == 2


def test_a_failure_that_catch2_allows_is_none(programs):
    assert not read(programs, "catch2 good,may").failures


def test_ctest_entries_are_judged_by_what_ran_inside(project, programs, tool):
    entries = {
        "empty": ("Gone.*", ""),
        "set_up": ("Broken.*", 'SKIP_REGULAR_EXPRESSION "SKIPPED"'),
        "on_purpose": ("Ops.New", "WILL_FAIL ON"),
        "known": ("Ops.Good:Ops.Old", ""),
        "both": ("Ops.*", ""),
        "named": ("Ops.*", ""),
        "exits": ("Ends.*", ""),
        "dies": ("Ops.Old:Ends.Early", "ENVIRONMENT ABORT=1"),
        "skips": ("Skips.*", ""),
    }
    text = "".join(
        f"add_test({name} {programs}/gtest --gtest_filter={cases})\n"
        f"set_tests_properties({name} PROPERTIES LABELS all {more})\n"
        for name, (cases, more) in entries.items()
    )
    rules = {name: f"{rule}\n- {{name: all, tolerate: true, test: named}}" for name, rule in RULES.items()}
    done = run(project.write({"build/CTestTestfile.cmake": text, **rules}), {"ctest": "build"}, tool)
    assert done.blocking == {"set_up", "both", "exits", "dies"}, done
    assert [done.outcomes[name] for name in ("empty", "skips", "on_purpose")] == ["skipped"] * 2 + ["passed"]
    assert "Check their filters" in done.caveats and "`gpus: 2`" in done.caveats
    assert (done.folder / "summary.md").read_text().count("cases: true") == 1


def test_scripts_are_judged_by_what_ran_inside(project, programs):
    loud = f"{programs}/gtest --gtest_filter=Loud.*"
    scripts = {
        "t/cut.sh": f"{loud}; {programs}/gtest --gtest_filter=Ops.New; {loud}",
        "t/known.sh": f"cd {programs}; {PYTEST} -k old",
        "t/later.sh": f"{programs}/gtest --gtest_filter=Ops.Old; python -c '1 / 0'",
        "t/idle.py": "def test_a(): assert False",
        "t/skips.sh": "echo no fp8; exit 77",
    }
    done = run(project.write(scripts | RULES), {"scripts": "t/*", "skip-code": 77})
    assert done.blocking == {"t/cut.sh", "t/later.sh", "t/idle.py"}, done
    assert done.outcomes["t/skips.sh"] == "skipped" and done.test("known.sh")["tolerated"]
    assert run(project, {"scripts": ["t/cut.sh", "t/idle.py"], "check-inner-tests": False}).code == 0


@pytest.mark.parametrize(
    ("rest", "idle"),
    [
        ("", True),
        ("import torch; torch.manual_seed(0)", True),
        ("def main(): test_a()", True),
        ("def main(): print()\nmain()", True),
        ("def main(): test_a()\nif __name__ == '__main__': main()", False),
        ("for one in [test_a]: one()", False),
        ("[one() for name, one in list(globals().items()) if name.startswith('test')]", False),
        ("run_tests()", False),
    ],
)
def test_a_file_that_calls_no_test_is_found(tmp_path, rest, idle):
    (tmp_path / "a.py").write_text(f"def test_a(): pass\n{rest}")
    assert _uncalled_tests(["python3", "-u", "a.py"], tmp_path) == ["test_a"] * idle


def test_a_failure_on_any_rank_counts(project, programs, tool):
    second = 'test "$OMPI_COMM_WORLD_RANK" = 1'
    scripts = {
        "t/passes.sh": 'test "$OMPI_COMM_WORLD_SIZE" = 2',
        "t/fails.sh": f"! {second}",
        "t/crashes.py": "import os\nif os.environ['OMPI_COMM_WORLD_RANK'] == '1': os.abort()",
        "t/inside.sh": f"{second} && sleep 0.3 && export MENDED=1\n{programs}/gtest --gtest_filter=Ops.*; :",
        "t/skips.sh": "exit 77",
        "t/skips_and_fails.sh": f"{second} || exit 77; sleep 0.3; exit 1",
    }
    launcher = f"{tool('mpirun')} --allow-run-as-root --oversubscribe --bind-to none --output tag -np 2"
    done = run(project.write(scripts), {"scripts": "t/*", "launcher": launcher, "gpus": 2, "skip-code": 77})
    assert done.outcomes == {
        **dict.fromkeys(scripts, "failed"),
        "t/passes.sh": "passed",
        "t/crashes.py": "crashed",
        "t/skips.sh": "skipped",
    }, done
