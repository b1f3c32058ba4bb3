"""A failure is the same one for as long as its bug is, and no longer."""

import json

import pytest

from rocm_ci.journal.history import History
from support.journals import Concluded, Ran, write_job

SUITE = """
import os, unittest
LATER = int(os.environ.get("LATER", 0))
def same(x): return x
def test_same_with_other_values():
    assert same(0.25 + LATER) == 7, f"at {object()}"
def test_same_crash(): os.abort()
def test_same_but_fewer_subtests(subtests):
    for n in range(3):
        with subtests.test(n=n): assert n < LATER
def test_new_statement():
    rows, stride = 4 - LATER, 8
    assert rows == 4
    assert stride == 9
def test_new_statement_of_one_shape():
    assert same(1) == 1 + LATER
    assert same(2) == 3
def test_new_status(): raise RuntimeError(f"hipblasGemmEx returned status {3 + LATER}")
def test_new_exit(): os._exit(1 + LATER)
def test_new_exception(): raise (RuntimeError, ValueError)[LATER]("HIP error: invalid device function")
def test_new_function():
    def huge(): raise RuntimeError("HIP out of memory. Tried to allocate 200.00 GiB")
    def tiny(): raise RuntimeError("HIP out of memory. Tried to allocate 2.00 MiB")
    (huge, tiny)[LATER]()
def test_new_second_line(): raise RuntimeError("Cannot load:\\n" + ("no key", "an odd key")[LATER])
def test_new_further_line(): assert LATER < 0, "\\n".join(["gemm 16", "gemm 32"][: 1 + LATER])
def test_new_wait(): raise TimeoutError(("no database", "no allreduce")[LATER])
def test_same_wait():
    if LATER: raise TimeoutError("no answer in 31 s")
    raise TimeoutError("no answer in 30 s") from None
def test_new_items(): assert list(range(10 + 10 * LATER)) == []
def test_new_shortened_list():
    wrong = list(range(10 + LATER))
    assert not wrong
def test_new_type(): raise TypeError(f"no kernel for float{16 + 16 * LATER}")
def test_new_name(): raise ValueError("cannot run " + ("gemm/nn", "conv/bwd")[LATER])
def test_new_series(): raise ValueError("wrong for 16 32" + " 64" * LATER)
def test_new_exits():
    print("a child exited with code 3\\n" * (1 + LATER))
    raise RuntimeError("some children were lost")
def test_new_logged_reason():
    print("ERROR: cannot " + ("read the weights", "map the buffer")[LATER])
    ok = False
    assert ok
class TestOld(unittest.TestCase):
    def test_new_subtest(self):
        for n in range(3):
            with self.subTest(n=n): self.assertGreater(n, LATER)
"""


def test_what_makes_a_pytest_failure_new(project):
    project.write({"test_a.py": SUITE}).cli("test", "--workers", 1, "--out", "main")
    project.write({"test_a.py": f"# Every line moves.\n{SUITE}"})
    done = project.cli("test", "--workers", 1, "--history", "main", env={"LATER": 1})
    new = {test["id"]: test["new"] for test in done.results["tests"]}
    assert new == {name: "test_new" in name for name in new} and len(new) == 21


def gtest(line, expression="stride", value=8):
    compared = f"  {expression}\n    Which is: {value}\n  9\n"
    return f"a_test.cpp:{line}: Failure\nExpected equality of these values:\n{compared}"


def residual(value):
    return f"a.cc:4: Failure\nExpected: (residual) <= (bound), actual: {value} vs 1e-14\n"


def wrapped(error):
    child = f'Traceback (most recent call last):\n  File "e.py", line 1, in <module>\n{error}'
    return f"E   RuntimeError: The engine did not start\n--- Captured stderr call ---\n{child}"


def long(middle):
    """A log of which only the head and the tail are kept."""
    return "step\n" * 60_000 + middle + "step\n" * 60_000 + "gemm 16: mismatch"


UNITTEST = "ERROR: test_z (__main__.T.test_z)\nValueError: old\n"


@pytest.mark.parametrize(
    ("before", "now", "new"),
    [
        (gtest(40), gtest(41, value=7), False),
        (gtest(40), gtest(40, "rows"), True),
        (gtest(40, "add(2, 2)"), gtest(41, "add(7, 7)"), True),
        (gtest(40), gtest(40) * 2, True),
        (gtest(40) * 2, gtest(41), False),
        (residual("1.01e-14"), residual("9e-14"), False),
        (residual("1.2e-14"), residual("2e-13"), True),
        (residual("1.2e-14"), residual("nan"), True),
        (residual("3e+18"), residual("1.2e-14"), False),
        (wrapped("KeyError: 'scale'"), wrapped("KeyError: 'bias'"), True),
        (
            wrapped("OSError: /tmp/tmpa1b2c3d4/x at 0x7f"),
            wrapped("OSError: /tmp/tmpzyx_wvut/x at 0x11"),
            False,
        ),
        (wrapped("ValueError: tmpa1b2c3d4 is busy"), wrapped("ValueError: tmpzyx_wvut is busy"), False),
        ("AssertionError: assert not [16]", "AssertionError: assert not [16, 32]", True),
        ("gemm 16: mismatch", "gemm 16: mismatch\ngemm 32: mismatch", True),
        ("gemm 16: bad", "gemm 16: bad\ngemm 32: bad", True),
        ("1 of 5 shapes failed", "5 of 5 shapes failed", True),
        ("1 failed, 4 passed in 1.1s", "1 failed, 9 passed in 2.2s", False),
        ("make: *** [Makefile:3: fft] Error 1", "make: *** [Makefile:9: fft] Error 1", False),
        (wrapped("OSError: in state:\n\tno bias"), wrapped("OSError: in state:\n\todd scale"), True),
        (wrapped("AssertionError: no\nbye"), wrapped("AssertionError: no\nleaving"), False),
        (wrapped("RuntimeError: loading timed out"), wrapped("RuntimeError: allreduce timed out"), True),
        (residual(0.5) + residual(1e-05), residual(0.5) + residual(0.4), True),
        (residual(1e-05) + residual(0.5), residual(0.6), False),
        ("mismatch: expected 1.0 but was 1.0001", "mismatch: expected 1.0 but was 5.0", True),
        ("AssertionError: bad shapes: 16", "AssertionError: bad shapes: 16, 32", True),
        ("AssertionError: 1 shapes failed, error 0.5", "AssertionError: 5 shapes failed, error 0.5", True),
        ("FAILED (failures=1, errors=1)", "FAILED (failures=1, errors=5)", True),
        ("FAILED: /tmp/tmpa1b2c3d4/x.o", "FAILED: /tmp/tmpzyx_wvut/x.o", False),
        ("FAILED: /tmp/tmpa1b2c3d4/x.o", "FAILED: /tmp/tmpa1b2c3d4/y.o", True),
        ("/tmp/tmpa1b2c3d4.hip:3:4: error: no", "/tmp/tmpzyx_wvut.hip:3:4: error: no", False),
        ("a.cc:3:4: runtime error: load of 0x01", "a.cc:5:4: runtime error: load of 0x03", False),
        ("a.cc:12 launch failed", "a.cc:14 launch failed", False),
        ("OSError: process 4711 failed", "OSError: process 5120 failed", False),
        ("rank 3 failed", "rank 0 failed\nrank 1 failed", True),
        (long(""), long("gemm 32: mismatch\n"), True),
        (long(""), long("gemm 32: good\n"), False),
        (UNITTEST, f"ERROR: test_b (__main__.T.test_b)\nKeyError: 'x'\n{UNITTEST}", True),
        (f"ERROR: test_b (__main__.T.test_b)\nKeyError: 'x'\n{UNITTEST}", UNITTEST, False),
        (f"{gtest(4)}[  FAILED  ] A.old", f"{gtest(4)}[  FAILED  ] A.old\n[  FAILED  ] A.new", True),
        ("FAILED a.py::old - no\nerror: 1", "FAILED a.py::old - no\nFAILED a.py::new - no\nerror: 2", True),
        ("\t  1 - old (Failed)\nerror: no", "\t  1 - old (SEGFAULT)\nerror: no", True),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_makes_a_programs_failure_new(tmp_path, before, now, new):
    base = write_job(tmp_path / "base", [Ran("program", "failed", before)])
    done = Concluded(write_job(tmp_path / "now", [Ran("program", "failed", now)]), baseline=base)
    assert done.results["tests"][0]["new"] == new


@pytest.mark.parametrize(
    ("log", "key"),
    [
        (f"{gtest(40)}\n[  FAILED  ] A.b (1 ms)", "72d0a392bc+8e4c392e59"),
        (
            "a.cc:7: Failure\nThe difference between x and y is 0.5, which exceeds 1e-3, where\n"
            "x evaluates to 1,\ny evaluates to 1.5, and\n",
            "7dcd8c980e",
        ),
        (
            "ERROR: test_z (__main__.T.test_z)\nFAILED a.py::b - no\n\t  1 - c (SEGFAULT)\nValueError: old\n",
            "68533905d8+7a56c09ddd+965abcac0d+e89e79fea6",
        ),
    ],
)
def test_a_released_history_is_compared_as_it_was_until_a_run_replaces_it(tmp_path, log, key):
    """The keys are those that a7eebeb made."""

    def run(name, text, history):
        done = Concluded(
            write_job(tmp_path / name, [Ran("program", "failed", text)]), history=History.load(history)
        )
        return done.results["tests"][0]

    stage = {"mode": "py3.12", "stage": "unit", "tests": {"program": [1, "f"]}, "causes": {"program": [key]}}
    (tmp_path / "history.json").write_text(json.dumps({"format": 1, "stages": [stage]}))
    assert not run("same", log, tmp_path)["new"] and run("other", "KeyError: 1", tmp_path)["new"]
    assert not run("next", log, tmp_path / "same")["new"]
    assert run("more", f"{log}\ngemm 16: mismatch", tmp_path / "same")["new"]
