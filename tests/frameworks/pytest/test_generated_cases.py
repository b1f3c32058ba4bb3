"""The name of a function covers the cases that absl generates from it, and none that only look alike."""

import sys

import pytest

from support.builds import configure

SOURCE = """
from absl.testing import parameterized

class T(parameterized.TestCase):
    @parameterized.parameters(1, 2)
    def test_f(self, n): self.fail("wrong")

    @parameterized.named_parameters(("half", 1))
    def test_g(self, n): self.fail("wrong")

    def test_f16(self): self.fail("wrong")

    def test_g_double(self): self.fail("wrong")
"""


@pytest.fixture
def run(project):
    configure(project, {"s": {"pytest": ".", "workers": 1}}).write({"test_a.py": SOURCE})
    return lambda *args: project.cli("run", "--python", sys.executable, *args)


def test_a_rule_covers_only_the_generated_cases(project, run):
    rules = [f"- {{name: {name}, tolerate: true, test: 'test_a.py::T::test_{name}'}}" for name in "fg"]
    project.write({".github/known-issues.yml": "\n".join(rules)})
    done = run()
    assert (done.totals, done.blocking) == ({"failed": 5}, {"test_f16", "test_g_double"}), done


def test_choosing_a_function_runs_only_its_cases(run):
    done = run("--test", "test_a.py::T::test_f", "--test", "test_a.py::T::test_g")
    assert {name.rpartition("::")[2] for name in done.outcomes} == {"test_f0", "test_f1", "test_g_half"}, done
