"""A rule covers a fault, not a test or a program."""

import subprocess

import pytest

from support.builds import configure

KNOWN = "rocfft_plan_create failed"
HOLES = f"""
import ctypes, os, time, unittest, pytest
KNOWN = "{KNOWN}"
@pytest.fixture
def leaky():
    yield
    raise RuntimeError("a new leak")
@pytest.fixture
def deadly():
    yield
    os.abort()
def test_known(): raise RuntimeError(KNOWN)
def test_long(): raise RuntimeError("x " * 400 + KNOWN)
def test_known_twice(subtests):
    for n in range(2):
        with subtests.test(n=n): raise RuntimeError(KNOWN)
def test_source():
    assert 1 / 0, (
        "{KNOWN}"
    )
def test_captured(): print(KNOWN); assert 1 == 2
def test_printed_then_leaked(leaky): print(KNOWN)
def test_subtests(subtests):
    with subtests.test(): raise RuntimeError(KNOWN)
    with subtests.test(): assert 1 == 2
def test_subtest_then_crash(subtests):
    with subtests.test(): raise RuntimeError(KNOWN)
    os.abort()
class TestOld(unittest.TestCase):
    def test_unittest(self):
        with self.subTest(1): raise RuntimeError(KNOWN)
        with self.subTest(2): self.fail("new")
def test_teardown(leaky): raise RuntimeError(KNOWN)
def test_crash_in_teardown(deadly): raise RuntimeError(KNOWN)
@pytest.mark.flaky(reruns=1)
def test_crash_then_known():
    if not os.path.exists("once"):
        open("once", "w").close(); os.abort()
    raise RuntimeError(KNOWN)
"""
HIDDEN = {
    *("test_source", "test_printed_then_leaked", "test_subtests", "test_subtest_then_crash"),
    *("test_unittest", "test_teardown", "test_crash_in_teardown", "test_crash_then_known"),
}
ONE_KNOWN = "def test_known(): assert 0\ndef test_ok(): pass"
CASES = "<testsuite><testcase name='ok'/><testcase name='known'><failure message='odd stride'/></testcase>"


def run(project, conditions, *args, command="test"):
    project.write({"rules.yml": "".join(f"- {{name: k, tolerate: true, {one}}}\n" for one in conditions)})
    if command == "run":
        return project.cli("run")
    return project.cli("test", "--workers", 1, "--rules", "rules.yml", *args)


def run_stage(project, conditions, **stage):
    return run(configure(project, {"native": stage}, known_issues="rules.yml"), conditions, command="run")


@pytest.mark.parametrize(
    ("key", "style"),
    [
        ("log", "auto"),
        pytest.param("log", "short", marks=pytest.mark.full),
        pytest.param("log", "native", marks=pytest.mark.full),
        ("message", "auto"),
    ],
)
def test_each_fault_is_judged_on_its_own_evidence(project, key, style):
    done = run(project.write({"test_a.py": HOLES}), [f"{key}: {KNOWN}"], "--", f"--tb={style}")
    assert done.blocking == HIDDEN | ({"test_captured"} if key == "message" else set()), done
    assert done.test("test_teardown")["cause"] == "RuntimeError: a new leak"


def test_rules_may_share_a_tests_faults_and_the_verdict_names_crashes_and_hangs(project):
    project.write({"test_a.py": f"{HOLES}\ndef test_hang(): time.sleep(60)"})
    rules = [f"message: {KNOWN}", "message: a new leak", "outcome: [crashed, timeout]"]
    done = run(project, rules, "--timeout", 2, "--", "-k", "teardown or hang")
    assert done.code == 0, done
    assert "A crash was tolerated in test_a.py::test_crash_in_teardown." in done.caveats
    assert "A hang was tolerated in test_a.py::test_hang." in done.stdout


@pytest.mark.parametrize(
    ("condition", "args", "code"),
    [
        (f"log: {KNOWN}", [], 1),
        (f"any: [{{test: other.py}}, {{log: {KNOWN}}}]", [], 1),
        (f"log: {KNOWN}", ["test_a.py"], 3),
        ("test: test_a.py", ["test_a.py"], 3),
        (f"test: test_a.py, log: {KNOWN}", [], 0),
    ],
)
def test_a_file_that_cannot_be_imported_must_be_named(project, condition, args, code):
    project.write({"test_a.py": f"raise RuntimeError('{KNOWN}')", "test_b.py": "def test(): pass"})
    done = run(project, [condition], "--", *args)
    assert done.code == code, done
    assert ("tests of test_a.py were not run" in done.caveats) is condition.startswith("test")


@pytest.mark.parametrize(
    "hook",
    [
        "def pytest_sessionfinish(session): session.exitstatus = 1",
        "import pytest\ndef pytest_sessionfinish(): pytest.exit('leak', 1)",
        "import atexit, os\natexit.register(os._exit, 1)",
        "def pytest_runtest_teardown(item): item.session.testsfailed += item.name == 'test_ok'",
    ],
)
def test_a_tolerated_failure_explains_no_other_exit_status(project, hook):
    done = run(project.write({"test_a.py": ONE_KNOWN, "conftest.py": hook}), ["test: '*test_known'"])
    assert (done.code, done.blocking, len(done.red_problems)) == (1, set(), 1), done


def test_a_tolerated_failure_is_neither_counted_nor_run_again(project):
    project.write({"test_a.py": ONE_KNOWN})
    assert run(project, ["test: '*test_known'"], "--reruns", 2, "--", "-x").code == 0
    again = project.cli("rerun", "rocm-ci-results")
    assert [len(test["attempts"]) for test in again.results["tests"]] == [1, 1]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("sh t.sh", 0),
        ("cd .\nsh t.sh  >&2 # the tests\n", 0),
        ("true && sh \\\n t.sh | cat", 0),
        ("sh t.sh || status=$?\necho done\nexit $status", 0),
        ("if true; then\n sh t.sh\nfi", 0),
        ("true; sh 2>/dev/null t.sh || { echo red |& cat; exit 1; }", 0),
        ("f() { sh t.sh; sh more.sh; }\nf", 1),
        ("sh t.sh\nsh more.sh", 1),
        ("sh t.sh && sh more.sh", 1),
        ("sh t.sh; sh t.sh", 1),
        ("sh t.sh || exit 1\nsh more.sh", 1),
        ("for t in t more; do sh $t.sh; done", 1),
        ("trap 'echo bye' EXIT\n(sh t.sh; sh more.sh)", 1),
    ],
)
def test_a_script_that_stops_early_is_not_explained_by_its_cases(project, script, code):
    project.write({"t.sh": f'echo "{CASES}</testsuite>" > out.xml; exit 1'})
    done = run_stage(project, ["test: known", "log: status 1"], run=script, junit="out.xml", reruns=1 - code)
    assert (done.code, len(done.test("known")["attempts"])) == (code, 1), done
    assert "exit status in stage native is not fully explained" in done.caveats


def test_a_case_is_not_judged_by_the_output_of_others(project):
    new = (
        "<testcase name='new'><failure/></testcase><testcase name='terse'><failure message='no'/></testcase>"
    )
    project.write({"x": f"{CASES}{new}<system-out>odd stride</system-out></testsuite>"})
    done = run_stage(project, ["log: odd stride"], run="echo odd stride; cp x out.xml", junit="out.xml")
    assert done.blocking == {"new", "terse"}


@pytest.mark.full
def test_a_rule_for_one_assertion_covers_no_other_and_no_death(project, gtest_flags):
    source = """
        #include <csignal>
        #include <gtest/gtest.h>
        bool exact = false;
        TEST(Gemm, Known) { EXPECT_TRUE(exact); if (getenv("ALSO")) EXPECT_EQ(1, 2); }
        TEST(Gemm, Later) { if (getenv("SEGV")) raise(SIGSEGV); if (getenv("EXIT")) exit(1); }
    """
    project.write({"t.cpp": source})
    subprocess.run(["g++", "t.cpp", "-o", "t", *gtest_flags], cwd=project.path, check=True)
    command = "=1 ./t --gtest_output=xml:t.xml"
    stages = {name.lower(): {"run": name + command, "junit": "t.xml"} for name in ("JUST", "ALSO", "SEGV")}
    stages |= {"exit": f"EXIT{command}", "named": f"SEGV{command}"}
    configure(project, stages, known_issues="rules.yml")
    done = run(project, ["log: 'Value of: exact'", "test: named"], command="run")
    red = {test["stage"] for test in done.results["tests"] if test["cause"] and not test.get("tolerated")}
    assert red == {"also", "segv", "exit"}, done
    assert "tests of named were not run" in done.caveats


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("raise ValueError('the kernel does not support this type:\\tfloat')", "raise OSError('other')"),
        ("assert 1 == 2", "assert 3 == 4"),
        ("raise OSError('no')", "print('OSError: no'); raise KeyError"),
        ("os.abort()", "os._exit(3)"),
    ],
)
def test_a_suggested_rule_matches_its_fault_and_no_other(project, old, new):
    source = "import os, pytest\n@pytest.mark.parametrize('n', [0, 1])\ndef test(n):\n if n: {}\n else: {}"
    [cause] = project.write({"test_a.py": source.format("pass", old)}).cli("test").results["causes"]
    project.write({"rules.yml": f"{cause['rule']}\n  tolerate: true", "test_a.py": source.format(new, old)})
    assert project.cli("test", "--rules", "rules.yml").blocking == {"test[1]"}
