"""A rerun knows that the code changed, and takes no run's files for edits."""

import subprocess

import pytest

from rocm_ci.jobs.edits import edited_since, read_edits, recording_writes
from rocm_ci.journal.model import final_outcome
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import Attempt, Execution
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobId
from rocm_ci.text import Scrubber

COMMIT = "git add -A && git -c user.name=a -c user.email=a@example.com commit -qm one"
BUILD = "mkdir -p build; echo 1 > build/a.o; echo built > version; rm -f stale"


def shell(root, script):
    subprocess.run(["bash", "-ec", script], cwd=root, check=True)


def execution(root):
    return Execution(JobId("a", "b", ()), "first", repository=str(root), edits=read_edits(root, Scrubber()))


def edits_after(root, before, during, after):
    shell(root, "git init -q; mkdir out; echo ignored > .gitignore; touch a.py version stale")
    shell(root, f"{COMMIT}; {before}")
    journal = Journal(root / "out", execution(root))
    with recording_writes(journal, [root / "later.xml"]):
        shell(root, during)
    journal.end()
    shell(root, after)
    results = read_results(root / "out")
    return edited_since(results.executions[0], execution(root), results)


@pytest.mark.parametrize(
    ("before", "after", "edited"),
    [
        ("", "touch ignored later.xml a.py out/results.json; mkdir __pycache__; touch __pycache__/a", []),
        ("", "echo 2 > a.py; mkdir new; touch 'new/ b.py' out/c.py", ["a.py", "new/ b.py", "out/c.py"]),
        ("", "rm a.py; echo mine > version", ["a.py", "version"]),
        ("echo 2 > a.py; touch b.py", "git add a.py", []),
        ("echo 2 > a.py; touch b.py", "git checkout -q a.py; rm b.py", ["a.py", "b.py"]),
        ("mkdir build; echo 1 | tee build/a.o > version", "git checkout -q .; rm -r build", []),
        ("", "git checkout -q .; rm -r build", []),
        ("mkdir many; touch many/{0..1000}", "echo 1 > many/7", ["many/"]),
        (f"git init -q sub; cd sub; touch c.py; {COMMIT}", "echo 2 > sub/c.py", ["sub/c.py"]),
    ],
)
def test_only_what_a_person_changed_is_an_edit(tmp_path, before, after, edited):
    assert edits_after(tmp_path, before, BUILD, after) == edited


def test_staging_a_new_file_is_no_edit(tmp_path):
    assert edits_after(tmp_path, "echo 1 > b.py", "", "git add b.py") == []


@pytest.mark.parametrize(
    ("attempts", "outcome"),
    [
        ("failed:0 passed:1", "passed"),
        ("failed:0 failed:1 passed:1", "flaky"),
        ("failed:0 skipped:1", "failed"),
        ("failed:0 xfailed:1", "failed"),
        ("passed:0 failed:1", "failed"),
    ],
)
def test_a_failure_on_older_code_gives_way_only_to_a_real_result(attempts, outcome):
    pairs = (one.split(":") for one in attempts.split())
    assert final_outcome([Attempt(name, revision=int(revision)) for name, revision in pairs]) == outcome


def test_a_mended_test_passes_and_the_result_is_partial(project):
    project.write({"test_a.py": "def test_a(): open('left', 'w'); assert 0"})
    shell(project.path, f"git init -q; {COMMIT}")
    project.cli("test", "--workers", "1")
    done = project.write({"test_a.py": "def test_a(): pass"}).cli("rerun", "rocm-ci-results")
    assert done.totals == {"passed": 1}
    assert done.results["partial"].endswith("(test_a.py)")
    assert "flakyFailure" not in (project.path / "rocm-ci-results/junit.xml").read_text()


def test_what_a_killed_run_wrote_is_no_edit(project):
    source = """
import os, time
def test_a():
    if not os.path.exists("left"):
        open("left", "w")
        time.sleep(60)
"""
    project.write({"test_a.py": source})
    shell(project.path, f"git init -q; {COMMIT}")
    process = project.start("test", "--workers", "1")
    shell(project.path, "timeout 50 bash -c 'until [ -e left ]; do sleep 0.05; done'")
    process.kill()
    project.finish(process)
    assert not project.cli("rerun", "rocm-ci-results", "--out", "same").results["partial"]
    done = project.write({"conftest.py": ""}).cli("rerun", "rocm-ci-results", "--out", "edited")
    assert done.results["partial"].endswith("(conftest.py)")
