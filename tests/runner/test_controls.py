"""Control experiments with real processes: a replay must have all that the first process had."""

import pytest

HOST = {"ROCM_CI_SYSROOT": "4xmi300x"}
ONE_CARD = {**HOST, "ROCR_VISIBLE_DEVICES": "1"}
NEIGHBOUR = """
import pathlib, time
def test_beside():
    pathlib.Path("beside").touch()
    while not pathlib.Path("done").exists(): time.sleep(0.01)
    pathlib.Path("beside").unlink()
"""


@pytest.mark.parametrize(("leaks", "totals"), [(True, {"failed": 2}), (False, {"flaky": 2})])
def test_a_fixture_keeps_its_memory_while_earlier_tests_run_again(project, leaks, totals):
    source = f"""
import pathlib, time, pytest
@pytest.fixture(scope="module")
def held(): return []
def test_begin():
    while not pathlib.Path("beside").exists() and not pathlib.Path("done").exists(): time.sleep(0.01)
@pytest.mark.parametrize("n", range(4))
def test_op(held, n):
    held.append(n)
    if len(held) > 2 and ({leaks} or pathlib.Path("beside").exists()):
        raise RuntimeError("HIP out of memory. Tried to allocate 2 GiB")
def test_end(): pathlib.Path("done").touch()
"""
    project.write({"test_a.py": source, "test_b.py": NEIGHBOUR})
    done = project.cli("test", "--workers", "2", "--timeout", "20", env=ONE_CARD)
    assert done.totals == {"passed": 5, **totals}


def test_a_skip_that_depends_on_order_names_the_tests_before_it(project):
    source = """
import pytest
state = []
def test_first(): state.append(1)
def test_second():
    if state: pytest.skip("already initialised")
"""
    done = project.write({"test_a.py": source}).cli("test", "--workers", "2", env=HOST)
    assert (done.code, done.results["problems"]) == (0, [])
    assert done.test("test_second")["finding"]["predecessors"] == ["test_a.py::test_first"]
    assert "Ran before it" in (project.path / "rocm-ci-results/summary.md").read_text()


def test_a_memory_error_is_excused_without_a_control(project):
    source = """
import os, pathlib
def test():
    if not os.path.exists("seen"):
        pathlib.Path("seen").touch()
        os.write(2, b"HW Exception by GPU node-3 (Agent handle: 0x1) reason :ECC\\n")
        os.abort()
"""
    done = project.write({"test_a.py": source}).cli("test", env=ONE_CARD)
    assert (done.code, done.totals) == (0, {"flaky": 1})


def test_a_history_of_failures_does_not_move_a_test_ahead_of_its_polluter(project):
    project.write(
        {
            "test_a.py": "import os\ndef test(): os.environ['POLLUTED'] = '1'",
            "test_b.py": "import os\ndef test(): assert 'POLLUTED' not in os.environ",
        }
    )
    assert project.cli("test", "--workers", "1", "--out", "first").code == 1
    assert project.cli("test", "--workers", "1", "--history", "first/history.json").code == 1


def test_a_tolerated_victim_of_a_reset_is_rerun_if_the_stage_halts_before_its_retry(project):
    """The test before it and the frame of HIP bring on a serialised run, which is not that retry."""
    victim = """
import os, pathlib, time
def test_before(): pass
def test_victim():
    if not os.path.exists("reset"):
        while not os.path.exists("beside"): time.sleep(0.01)
        pathlib.Path("reset").touch()
        os.write(2, b"HW Exception by GPU node-3 (Agent handle: 0x1) reason :GPU Hang\\n")
        os.write(2, b"#3 in hipDeviceSynchronize ()\\n")
        os.abort()
    assert False
"""
    halter = """
import os, pathlib, time
def test_halts_once():
    if not os.path.exists("beside"):
        pathlib.Path("beside").touch()
        journal = pathlib.Path("rocm-ci-results/journal.jsonl")
        while "SIGABRT" not in journal.read_text(): time.sleep(0.01)
        assert False
"""
    rules = "[{name: crashes, outcome: crashed, tolerate: true}]"
    project.write({"test_a.py": victim, "test_b.py": halter, "rules.yml": rules})
    done = project.cli("test", "--workers", "2", "--rules", "rules.yml", "--", "-x", env=ONE_CARD)
    assert done.blocking == {"test_halts_once"} and "was due, and was not made" in done.stdout, done
    again = project.cli("rerun", env=ONE_CARD)
    assert "test_victim" in again.blocking and "was not made" not in again.stdout, again
