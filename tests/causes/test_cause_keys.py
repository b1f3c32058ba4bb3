"""A failure is the same one for as long as its bug is, and no longer."""

import pytest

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
    assert new == {name: "test_new" in name for name in new} and len(new) == 10


def gtest(line, expression="stride", value=8):
    compared = f"  {expression}\n    Which is: {value}\n  9\n"
    return f"a_test.cpp:{line}: Failure\nExpected equality of these values:\n{compared}"


UNITTEST = "ERROR: test_z (__main__.T.test_z)\nValueError: old\n"


@pytest.mark.parametrize(
    ("before", "now", "new"),
    [
        (gtest(40), gtest(41, value=7), False),
        (gtest(40), gtest(40, "rows"), True),
        (gtest(40, "add(2, 2)"), gtest(41, "add(7, 7)"), True),
        (UNITTEST, f"ERROR: test_b (__main__.T.test_b)\nKeyError: 'x'\n{UNITTEST}", True),
        (f"ERROR: test_b (__main__.T.test_b)\nKeyError: 'x'\n{UNITTEST}", UNITTEST, False),
        (f"{gtest(4)}[  FAILED  ] A.old", f"{gtest(4)}[  FAILED  ] A.old\n[  FAILED  ] A.new", True),
        ("FAILED a.py::old - no\nerror: 1", "FAILED a.py::old - no\nFAILED a.py::new - no\nerror: 2", True),
        ("\t  1 - old (Failed)\nerror: no", "\t  1 - old (SEGFAULT)\nerror: no", True),
    ],
)
def test_what_makes_a_programs_failure_new(tmp_path, before, now, new):
    base = write_job(tmp_path / "base", [Ran("program", "failed", before)])
    done = Concluded(write_job(tmp_path / "now", [Ran("program", "failed", now)]), baseline=base)
    assert done.results["tests"][0]["new"] == new


@pytest.mark.parametrize(
    ("log", "name", "key"),
    [
        (
            f"{gtest(40)}\n[  FAILED  ] A.b (1 ms)",
            "Expected equality of these values:",
            "72d0a392bc+8e4c392e59",
        ),
        (
            "a.cc:7: Failure\nThe difference between x and y is 0.5, which exceeds 1e-3, where\n"
            "x evaluates to 1,\ny evaluates to 1.5, and\n",
            "wrong result in a.cc:7",
            "7dcd8c980e",
        ),
        (
            "ERROR: test_z (__main__.T.test_z)\nFAILED a.py::b - no\n\t  1 - c (SEGFAULT)\nValueError: old\n",
            "ValueError: old",
            "68533905d8+7a56c09ddd+965abcac0d+e89e79fea6",
        ),
    ],
)
def test_each_harness_keeps_the_keys_that_histories_hold(tmp_path, log, name, key):
    """The values are the first release's."""
    done = Concluded(write_job(tmp_path / "job", [Ran("program", "failed", log)]))
    assert done.causes == {"program": name} and f'"{key}"' in done.read("history.json")
