"""The issue of a red branch, through the real workflow under act."""

import sys

import pytest

CALLER = """
on: push
permissions:
  contents: read
  issues: write
jobs:
  unit-tests:
    uses: org/rocm-ci/.github/workflows/unit-tests.yml@v1
    with:
      red-branch-issue: true
"""
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
CONFIG = f"workers: 1\nmodes: {{a: {{python: '{PYTHON}'}}}}\nstages: {{unit: {{pytest: ''}}}}"


@pytest.mark.full
def test_a_red_push_opens_the_issue_and_its_fix_closes_it(caller, github):
    files = {".github/workflows/ci.yml": CALLER, ".github/rocm-ci.yml": CONFIG}
    caller.commit({**files, "tests/test_a.py": "def test_a(): raise ValueError('@octocat broke it')"})
    assert caller.run().results["verdict"] == "red"
    [issue] = github.issues.values()
    assert issue["state"] == "open" and "`tests/test_a.py::test_a`" in issue["body"]
    caller.commit({"tests/test_a.py": "def test_a(): pass"})
    assert caller.run(run=2).code == 0
    assert (issue["state"], len(github.issues), github.comments) == ("closed", 1, [])
