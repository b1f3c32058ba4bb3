"""`rocm-ci explain`, end to end, and its bisection."""

import json
import subprocess
from itertools import combinations

import pytest

from rocm_ci.jobs.bisection import narrow
from support.builds import FOUR_GPUS

OUT = "rocm-ci-results"
POLLUTED = """
import pytest
seen = set()
def test_one(): seen.add(1)
@pytest.mark.parametrize("i", range(3))
def test_innocent(i): pass
def test_two(): seen.add(2)
def test_victim(): assert len(seen) < 2
"""


def record(project, source, *args, env=None):
    project.write({"test_a.py": source}).cli("test", "--workers", "1", *args, env=env)


def explain(project, *args, env=None, code=0):
    done = project.cli("explain", OUT, "--test", "test_a.py::test_victim", "--json", *args, env=env)
    assert done.code == code, done
    return json.loads(done.stdout) if done.stdout else done.stderr


@pytest.mark.parametrize("needed", [1, 2])
def test_each_culprit_costs_a_logarithm(needed):
    for culprits in combinations(range(32), needed):
        asked = []

        def fails_after(tests, culprits=culprits, asked=asked):
            asked.append(tests)
            return set(culprits) <= set(tests)

        assert narrow(range(32), fails_after) == list(culprits)
        assert len(asked) <= needed * 6


def test_two_polluters_are_found_and_the_results_stay(project):
    record(project, POLLUTED, "--reruns", "1")
    before = {path: path.stat().st_mtime_ns for path in (project.path / OUT).rglob("*")}
    answer = explain(project)
    assert (answer["finding"], answer["culprits"]) == (
        "order",
        ["test_a.py::test_one", "test_a.py::test_two"],
    )
    assert before == {path: path.stat().st_mtime_ns for path in (project.path / OUT).rglob("*")}
    pasted = subprocess.run(["bash", "-c", answer["command"]], cwd=project.path, env=project.environment())
    assert pasted.returncode == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("body", "finding"),
    [
        ("assert os.environ['ROCR_VISIBLE_DEVICES'] != '0'", "device"),
        ("assert os.path.getsize('starts') % 2 == 0", "flaky"),
        ("raise KeyError() if os.path.getsize('starts') > 1 else ValueError('first')", "not-reproduced"),
    ],
)
def test_findings(project, body, finding):
    source = f"import os\ndef test_victim():\n    with open('starts', 'a') as f: f.write('x')\n    {body}"
    record(project, source, env=FOUR_GPUS)
    assert explain(project, env=FOUR_GPUS)["finding"] == finding


@pytest.mark.full
def test_a_gpu_fault_runs_again_serialised(project):
    source = """
    import os
    def test_victim():
        print("serialised:", os.environ.get("AMD_SERIALIZE_KERNEL"))
        raise RuntimeError("HIP error: an illegal memory access was encountered")
    """
    record(project, source)
    assert "serialised: 3" in explain(project)["serialised_log"]
    assert "--budget" in explain(project, "--budget", "0.01", code=3)["unfinished"]
    assert "no failure" in explain(project, "--mode", "other", code=2)


@pytest.mark.full
@pytest.mark.parametrize("good", ["1", "1; del X"], ids=["passed", "failed in another way"])
def test_the_first_bad_commit_is_found_past_a_broken_one(project, good):
    def git(*args):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *identity, *args], cwd=project.path, text=True).strip()

    source = "import lib\ndef test_victim(): assert lib.X == 1"
    git("init", "-q")
    commits = []
    for number, value in enumerate([good, good, "(", good, "2", "2"]):
        project.write({"lib.py": f"X = {value}  # {number}", "test_a.py": source})
        git("add", ".")
        git("commit", "-qm", "step")
        commits.append(git("rev-parse", "HEAD"))
    record(project, source)
    before = git("status", "--short", "--branch")
    answer = explain(project, "--good", commits[0])
    assert (answer["finding"], answer["commit"]) == ("reproducible", commits[4])
    assert git("status", "--short", "--branch") == before
    assert "no commit" in explain(project, "--good", "absent", code=2)
