"""A suggested rule covers its cause and no more, and `max-error` bounds only what it can read."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_ci.causes.error_sizes import error_sizes
from rocm_ci.causes.rule_drafts import suggest_rule_for_flake
from rocm_ci.errors import UsageError
from rocm_ci.verdict.judge import judge
from support.journals import Concluded, Ran, rules_of, write_job


def numpy(error):
    return (
        "AssertionError: \nNot equal to tolerance rtol=1e-07, atol=0\n\nMismatched elements: 1 / 2 (50%)\n"
        f"Max absolute difference among violations: {4 * error}\n"
        f"Max relative difference among violations: {error}\n"
    )


def torch(error):
    return (
        "E   AssertionError: Tensor-likes are not close!\nE   \n"
        f"E   Greatest absolute difference: {4 * error} at index (1,) (up to 1e-05 allowed)\n"
        f"E   Greatest relative difference: {error} at index (1,) (up to 1.3e-06 allowed)\n"
    )


def approx(error):
    got = 4 + 4 * error
    return f"E   assert {got} == 4.0 ± 4.0e-06\nE     Obtained: {got}\nE     Expected: 4.0 ± 4.0e-06\n"


def near(error):
    return (
        f"a.cc:4: Failure\nThe difference between got and 4.0 is {4 * error}, which exceeds 1e-9, where\n"
        f"got evaluates to {4 + 4 * error},\n4.0 evaluates to 4, and\n1e-9 evaluates to 1e-09.\n"
    )


def equal(error):
    got = f"got\n    Which is: {4 + 4 * error}"
    return f"a.cc:5: Failure\nExpected equality of these values:\n  {got}\n  4.0f\n    Which is: 4\n"


FORMS = [numpy, torch, approx, near, equal]
IDS = ["t.py::test_f[bf16-{}]", "t.py::T::testF{}", "unit::All/Gemm.Run/{}", "t.py::test_f[a{}*]"]


def blocking(folder):
    return {(one.mode, one.id) for cause in judge(folder).causes if cause.blocks for one in cause.tests}


def drafted(folder):
    [cause] = judge(folder).causes
    return rules_of(folder, f"{cause.rule}\n  tolerate: true")


@pytest.mark.parametrize("form", FORMS)
def test_the_largest_error_is_read_and_none_that_is_not_finite(form):
    assert error_sizes(form(0.25) + form(0.5) + form(0.125)) == {"relative": 0.5, "absolute": 2}
    assert error_sizes(form(0.25) + form(math.nan)) == error_sizes(form(math.inf) + form(0.25)) == {}


@pytest.mark.parametrize(
    "log",
    [
        near(0.001) + "a.cc:9: Failure\nValue of: ok\n  Actual: false\n",
        "a.cc:5: Failure\nExpected equality of these values:\n  status\n    Which is: 709\n  708\n",
        numpy(0.001) + "nan location mismatch:",
        numpy(0.001) + "Index | Obtained | Expected\n1     | nan      | 2.0 ± 2.0e-06",
        "E   assert array([1.001,...1.001,   nan]) == approx([1.0])\nE   Max absolute difference: 0.001",
        "Max absolute difference: 1.5e+…",
        "KeyError: 1\n----- Captured stdout call -----\n" + numpy(0.001),
    ],
)
def test_a_small_error_does_not_speak_for_the_rest_of_a_failure(log):
    assert error_sizes(log) == {}


@pytest.mark.parametrize(
    ("condition", "left"),
    [
        ("max-error: {relative: 2e-3}", "large nan other"),
        ("max-error: {relative: 1, absolute: 0.004}", "large nan other"),
        ("not: {max-error: {relative: 0.002}}", "small nan other"),
        ("any: [{max-error: {absolute: 9}}, KeyError]", "nan"),
    ],
)
def test_a_bound_holds_only_for_a_known_size(tmp_path, condition, left):
    logs = {"small": numpy(0.001), "large": numpy(0.5), "nan": numpy(math.nan), "other": "KeyError: 1"}
    rules = rules_of(tmp_path, f"- name: x\n  tolerate: true\n  {condition}")
    write_job(tmp_path, [Ran(name, "failed", log) for name, log in logs.items()], rules=rules)
    assert {name for _, name in blocking(tmp_path)} == set(left.split())


@pytest.mark.parametrize(
    "bound", ["0.1", "{}", "{relative: -1}", "{relative: inf}", "{absolute: 2%}", "{rel: 1}"]
)
def test_a_bad_bound_is_refused_with_its_place(tmp_path, bound):
    with pytest.raises(UsageError, match=r"known-issues\.yml:2"):
        rules_of(tmp_path, f"- name: x\n  max-error: {bound}")


@settings(max_examples=25)
@given(
    st.sampled_from(FORMS),
    st.sampled_from(IDS),
    st.sets(st.tuples(st.sampled_from("ab"), st.integers(0, 24)), min_size=1),
    st.booleans(),
    st.floats(1e-5, 1e-3),
    st.sampled_from([-1, 0.019, math.nan, math.inf, None]),
)
def test_a_draft_tolerates_its_cause_and_no_planted_failure(
    tmp_path_factory, form, name, drawn, many, error, planted
):
    every = {(mode, name.format(number)) for mode in "ab" for number in range(26)}
    cause = {(mode, name.format(number)) for mode, number in drawn}
    cause = every - cause if many else cause

    def run(logs, rules=()):
        folder = tmp_path_factory.mktemp("run")
        for mode in "ab":
            own = {test: logs.get((mode, test)) for where, test in sorted(every) if where == mode}
            tests = [Ran(test, "failed" if log else "passed", log) for test, log in own.items()]
            write_job(folder, tests, mode, rules=list(rules))
        return folder

    rules = drafted(run(dict.fromkeys(cause, form(error))))
    assert blocking(run(dict.fromkeys(every, form(error)), rules)) == every - cause
    assert blocking(run(dict.fromkeys(cause, form(planted) if planted else "KeyError"), rules)) == cause


def test_many_cases_become_a_pattern_of_the_parameter_that_they_share(tmp_path):
    tests = [Ran(f"t.py::f[{n}-bf16]", "failed", numpy(0.6)) for n in range(30)] + [Ran("t.py::f[1-f32]")]
    [cause] = judge(write_job(tmp_path, tests)).causes
    assert 'test: ["t.py::f[*-bf16]"]\n  max-error: {relative: 0.8, absolute: 4.8}' in cause.rule


def test_a_long_draft_is_whole_or_is_not_shown(tmp_path):
    tests = [Ran(f"t.py::test_{n}", "failed", f"E   assert {n} < 0") for n in range(200)]
    assert "Too long to show here" in Concluded(write_job(tmp_path / "a", tests)).read("summary.md")
    assert not blocking(write_job(tmp_path / "b", tests, rules=drafted(tmp_path / "a")))


def test_the_draft_for_a_numerical_flake_tolerates_only_with_a_bound():
    assert "max-error" in suggest_rule_for_flake("t", " ".join(numpy(0.001).split()))
    assert "tolerate" not in suggest_rule_for_flake("t", "AssertionError: Tensor-likes are not close!")


@pytest.mark.parametrize(
    ("verbosity", "nan", "readable"), [("-q", 0, False), ("-vv", 0, True), ("-q", 1, False)]
)
def test_a_list_of_values_that_pytest_shortens_may_hide_a_nan(project, verbosity, nan, readable):
    source = f"""
import pytest
def test():
    got = [1.001] * 40
    got[20] = float("nan") if {nan} else got[20]
    assert got == pytest.approx([1.0] * 40)
"""
    done = project.write({"test_a.py": source}).cli(
        "test", "--", verbosity, env={"CI": "", "BUILD_NUMBER": ""}
    )
    assert bool(error_sizes(done.log("test"))) == readable
