"""Only tests whose body ran count: for a green run, for `max-new-skips`, and for `--test`."""

import json
import sys

import pytest

from rocm_ci.journal.history import History
from rocm_ci.journal.junit import read_junit
from rocm_ci.journal.records import Attempt, ListedTest, Matched
from rocm_ci.plan import JobPlan, KnownIssue, Shard, Stage
from rocm_ci.verdict.judge import judge
from support.builds import configure
from support.journals import Concluded, Ran, write_job

TOLERATE = [KnownIssue("any", "tolerate", {"mode": ["py3.12"]})]
CASES = ["a.py::f[1]", "a.py::f[2]"]
OTHER = Ran("b.py::g")
PASSED, SKIPPED, XFAILED = ("passed", {}), ("skipped", {}), ("xfailed", {})
UNRUN_XFAIL, NOT_SET_UP = ("xfailed", {"never_ran": True}), ("error", {"phase": "setup"})
CRASHED_IN_SET_UP = ("crashed", {"phase": "setup"})


def cases(ending):
    return [Ran(name, ending[0], attempt=ending[1]) for name in CASES]


def codes(folder):
    verdict = judge(folder)
    return verdict.status, [problem.code for problem in verdict.problems]


GREEN, RED, NOTHING = ("green", []), ("red", []), ("unsound", ["nothing-ran"])
OVER, UNMATCHED = ("red", ["new-skips"]), ("unsound", ["unmatched-test"])


@pytest.mark.parametrize(
    ("ending", "rules", "expected"),
    [
        (UNRUN_XFAIL, [], NOTHING),
        (XFAILED, [], GREEN),
        (NOT_SET_UP, TOLERATE, NOTHING),
        (CRASHED_IN_SET_UP, TOLERATE, NOTHING),
        (NOT_SET_UP, [], RED),
        (("error", {"phase": "teardown"}), TOLERATE, GREEN),
    ],
)
@pytest.mark.parametrize("beside", [{}, {"fine": [OTHER]}], ids=["a mode", "a stage"])
def test_some_body_must_have_run(tmp_path, ending, rules, expected, beside):
    assert (
        codes(write_job(tmp_path, {"unit": [*cases(ending), Ran("s", "skipped")], **beside}, rules=rules))
        == expected
    )


def test_old_set_up_errors_are_not_green(tmp_path):
    main = Concluded(write_job(tmp_path / "main", cases(NOT_SET_UP))).folder
    pull = Concluded(write_job(tmp_path / "pull", cases(NOT_SET_UP)), main, settings={"fail-on": "new"})
    assert codes(pull.folder) == NOTHING


def test_a_file_that_imports_at_last_is_no_test_that_ran(tmp_path):
    def mend(journal):
        journal.attempt(("a.py", 0), Attempt("passed", phase="import"))

    file = Ran("a.py", "error", attempt={"phase": "import"}, kind="file")
    assert codes(write_job(tmp_path, [file, *cases(SKIPPED)], during=mend)) == NOTHING


@pytest.mark.parametrize(
    ("attributes", "child", "ran"),
    [
        ('name="t"', '<error message="failed on setup with &quot;OSError&quot;"/>', False),
        ('name="t"', '<error message="failed on teardown with &quot;OSError&quot;"/>', True),
        ('name="t"', '<failure message="Unknown C++ exception thrown in SetUp()."/>', False),
        ('name="t"', '<failure message="assert failed on setup with 1"/>', True),
        ('name="t" status="notrun"', '<skipped message="Fixture dependency failed"/>', False),
        ('name=""', '<failure message="SetUpTestSuite"/>', False),
    ],
)
def test_junit_tells_a_failed_set_up(tmp_path, attributes, child, ran):
    (path := tmp_path / "a.xml").write_text(
        f"<testsuite><testcase {attributes}>{child}</testcase></testsuite>"
    )
    assert read_junit(path)[0].attempts[-1][0].ran_body is ran


def after(earlier, folder, tests, source="history", **facts):
    """A run with `max-new-skips: 1`, which is compared with the earlier one."""
    compared = {source: History.load(earlier) if source == "history" else earlier}
    return Concluded(write_job(folder, tests, **facts), settings={"max-new-skips": 1}, **compared).folder


@pytest.fixture
def main(tmp_path):
    return Concluded(write_job(tmp_path / "main", [*cases(PASSED), OTHER])).folder


def empty_function(journal):
    journal.select(("a.py", [ListedTest("a.py::f[NOTSET]", function="a.py::f", no_cases=True)]))
    journal.attempt(("a.py::f[NOTSET]", 0), Attempt("skipped"))


FILE_SKIPS = [Ran("a.py", "skipped", kind="file")]


@pytest.mark.parametrize(
    ("tests", "facts", "expected"),
    [
        (cases(UNRUN_XFAIL), {}, OVER),
        (cases(XFAILED), {}, GREEN),
        (cases(NOT_SET_UP), {"rules": TOLERATE}, OVER),
        (cases(NOT_SET_UP), {}, RED),
        ([], {"during": empty_function}, OVER),
        ([Ran("a.py::f[NOTSET]", "skipped")], {}, GREEN),  # Its cases were only renamed.
        ([], {}, GREEN),
        (FILE_SKIPS, {}, OVER),
        (FILE_SKIPS, {"plan": JobPlan(stages=(Stage("unit", exclude=(CASES[0],)),))}, GREEN),
        ([], {"during": empty_function, "plan": JobPlan(only=("b.py", "a.py::f[NOTSET]"))}, GREEN),
    ],
)
@pytest.mark.parametrize("source", ["history", "baseline"])
def test_new_skips_are_the_tests_that_no_longer_run(main, tmp_path, tests, facts, expected, source):
    assert codes(after(main, tmp_path / "pull", [*tests, OTHER], source, **facts)) == expected


def test_an_xfail_stays_new_while_a_pass_is_remembered_even_in_another_stage(main, tmp_path):
    tests = [*cases(UNRUN_XFAIL), OTHER]
    assert codes(after(after(main, tmp_path / "one", tests), tmp_path / "two", tests)) == OVER
    assert codes(after(main, tmp_path / "moved", {"unit": [OTHER], "other": tests})) == OVER


def test_a_pass_from_an_older_release_may_have_been_an_xfail(main, tmp_path):
    stored = json.loads((main / "history.json").read_text())
    del stored["stages"][0]["unsure"]
    (main / "history.json").write_text(json.dumps(stored))
    earlier, standing = after(main, tmp_path / "without them", [OTHER]), [*cases(UNRUN_XFAIL), OTHER]
    for name in ("first", "second"):
        assert codes(earlier := after(earlier, tmp_path / name, standing)) == GREEN
    passed = after(main, tmp_path / "passed", [*cases(PASSED), OTHER])
    assert codes(after(passed, tmp_path / "wave", standing)) == OVER


@pytest.mark.parametrize(
    ("facts", "tests", "expected"),
    [
        ({}, [], UNMATCHED),
        ({"shard": Shard(1, 2)}, [], UNMATCHED),
        ({"shard": Shard(1, 2), "during": lambda journal: journal.write(Matched(["c.py"]))}, [], GREEN),
        ({"mode_stages": ("unit", "in another job")}, [], GREEN),
        ({}, [Ran("c.py::h")], GREEN),
        ({}, [Ran("unit", "crashed", kind="program")], RED),
        (
            {"rules": [KnownIssue("it", "tolerate", {"test": ["p"]})]},
            [Ran("p", "crashed", kind="program")],
            UNMATCHED,
        ),
    ],
)
def test_every_name_must_match(tmp_path, facts, tests, expected):
    assert (
        codes(write_job(tmp_path, [OTHER, *tests], plan=JobPlan(only=("b.py", "c.py")), **facts)) == expected
    )


SOURCE = """
import pytest

@pytest.fixture
def broken(): raise OSError("no library")
@pytest.fixture
def bad_teardown():
    yield
    raise OSError("stuck")

def test_called(): pytest.xfail("no")
@pytest.mark.xfail(run=False)
def test_marked(): pass
@pytest.mark.xfail
def test_swallowed(broken): pass
def test_not_set_up(broken): pass
def test_skipped(bad_teardown): pytest.skip("no")
@pytest.mark.xfail
def test_ran_and_failed(): assert False
def test_ran_and_passed(bad_teardown): pass
@pytest.mark.parametrize("n", [])
def test_empty(n): pass
"""


def test_pytest_says_which_bodies_ran_and_which_names_matched(project):
    configure(project, {"s": {"pytest": ".", "workers": 1, "reruns": 0}}).write({"test_a.py": SOURCE})
    done = project.cli(
        "run", "--python", sys.executable, "--out", "out", "--test=test_a.py", "--test=test_a.py::typo"
    )
    tests = judge(project.path / "out").results.tests
    assert [test.id for test in tests if test.ran_body] == [
        f"test_a.py::test_ran_and_{how}" for how in ("failed", "passed")
    ]
    assert [test.function for test in tests if test.no_cases] == ["test_a.py::test_empty"]
    assert sum("never_ran" in test["attempts"][-1] for test in done.results["tests"]) == 5
    assert (done.code, [problem.split("`")[1] for problem in done.red_problems]) == (
        3,
        ["--test test_a.py::typo"],
    )
