"""A retry never launders: tests that are never parted are retried in place, or with their group."""

import pytest

STEPS = """
import os, pytest
def first_time():
    return not os.path.exists("tried") and not open("tried", "w").close()
@pytest.fixture(scope="module")
def blocks(): return []
@pytest.fixture
def checked(blocks): assert not blocks
def test_allocate(blocks): blocks.append(1)
"""


def run(project, steps):
    project.write({"test_a.py": STEPS + steps})
    return project.cli("test", "--workers", 2, "--", "--reruns", 1, "--dist", "loadfile")


@pytest.mark.parametrize(
    "step", ["(blocks): assert not blocks", "(blocks): blocks and os.abort()", "(checked): pass"]
)
def test_a_step_that_always_finds_a_leak_stays_red(project, step):
    done = run(project, f"def test_no_leak{step}")
    assert (done.blocking, len(done.test("no_leak")["attempts"])) == ({"test_no_leak"}, 2), done
    assert len(done.test("allocate")["attempts"]) == 1
    assert project.cli("rerun", "rocm-ci-results").blocking == {"test_no_leak"}


@pytest.mark.parametrize("fault", ["assert not first_time()", "first_time() and os.abort()"])
def test_a_step_that_depends_on_a_flaky_one_still_runs(project, fault):
    steps = f"def test_grow(blocks): {fault}; blocks.append(2)\ndef test_use(blocks): assert blocks == [1, 2]"
    assert list(run(project, steps).outcomes.values()) == ["passed", "flaky", "passed"]


def test_fail_on_flaky_is_honoured(project):
    project.write({"test_a.py": STEPS + "def test_once(): assert not first_time()"})
    done = project.cli("test", "--", "--reruns", 1, "--fail-on-flaky", "test_a.py")
    assert (done.code, done.outcomes["test_a.py::test_once"]) == (1, "flaky")
