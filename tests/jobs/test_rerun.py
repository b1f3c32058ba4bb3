"""`rocm-ci rerun` and shards, end to end."""

import json
import shutil
import subprocess
import sys

import pytest

from support.builds import configure

HEAD = """
import os, pathlib, pytest
MENDED = os.path.exists("mended")
@pytest.fixture(autouse=True)
def note(request):
    with open("ran", "a") as ran: ran.write(request.node.name + "\\n")
"""
OUT = "rocm-ci-results"


def mend(project):
    project.write({"mended": "", "ran": ""})


def ran(project):
    return sorted((project.path / "ran").read_text().split())


def first_run(project, source, *args):
    return project.write({"test_a.py": HEAD + source}).cli("test", "--workers", "1", *args)


def test_only_the_red_tests_run_and_the_whole_is_written(project):
    source = """
def test_x(): assert MENDED
def test_x_longer(): pass
def test_crash(): MENDED or os.abort()
def test_always(): assert 0
def test_hides(): assert MENDED; pytest.skip()
def test_deselected(): assert 0
if not MENDED:
    def test_vanishes(): assert 0
"""
    first_run(project, source, "--", "-k", "not deselected")
    mend(project)
    done = project.cli("rerun", OUT, "--out", "again")
    assert ran(project) == ["test_always", "test_crash", "test_hides", "test_x"]
    assert (done.code, done.totals) == (1, {"flaky": 2, "passed": 1, "failed": 3})
    assert "Aborted" in done.log("test_crash", 0)
    assert json.loads((project.path / OUT / "results.json").read_text())["totals"]["flaky"] == 0


def test_what_was_not_run_passes_plainly(project):
    source = "def test_a(): pass\ndef test_b(): MENDED or pytest.exit('later')\ndef test_c(): pass"
    assert first_run(project, source).code == 3
    mend(project)
    done = project.cli("rerun", OUT)
    assert (done.code, done.totals, ran(project)) == (0, {"passed": 3}, ["test_b", "test_c"])
    mend(project)
    assert (project.cli("rerun", OUT).code, ran(project)) == (0, [])


def test_a_file_that_imports_now_has_its_tests_run(project):
    project.write({"test_b.py": f"{HEAD}assert MENDED\ndef test_new(): pass\ndef test_bad(): assert 0"})
    assert first_run(project, "def test_old(): pass").totals == {"passed": 1, "error": 1}
    mend(project)
    done = project.cli("rerun", OUT)
    assert ran(project) == ["test_bad", "test_new"]
    assert (done.code, done.totals) == (1, {"passed": 2, "flaky": 1, "failed": 1})


def test_a_red_problem_takes_its_whole_stage_to_clear(project):
    source = "import atexit\nMENDED or atexit.register(os.abort)\ndef test_a(): pass\ndef test_b(): pass"
    first_run(project, source)
    assert len(project.cli("rerun", OUT).red_problems) == 1
    mend(project)
    done = project.cli("rerun", OUT)
    assert (done.code, done.totals, ran(project)) == (0, {"passed": 2}, ["test_a", "test_b"])


def test_a_stage_that_never_collected_leaves_no_entry_behind(project):
    project.write({"conftest.py": f"{HEAD}assert MENDED", "tests/test_a.py": "def test(): pass"})
    assert project.cli("test", "--workers", "1").outcomes == {"tests": "not-run"}
    mend(project)
    done = project.cli("rerun", OUT)
    assert (done.code, done.outcomes) == (0, {"tests/test_a.py::test": "passed"})


def test_a_failed_build_is_run_again_whole(project):
    project.write({"test_a.py": "def test(): pass", ".github/rocm-ci.yml": "build: test -e mended"})
    assert project.cli("run", "--python", "python").code == 3
    mend(project)
    done = project.cli("rerun", OUT)
    assert (done.code, done.totals) == (0, {"passed": 1})


def test_a_rerun_of_another_commit_is_partial(project):
    def commit():
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.check_call(["git", *identity, "commit", "-qm", "x", "--allow-empty"], cwd=project.path)

    subprocess.check_call(["git", "init", "-q"], cwd=project.path)
    commit()
    assert not first_run(project, "def test(): assert MENDED").results["partial"]
    mend(project)
    commit()
    done = project.cli("rerun", OUT)
    assert "commit" in done.results["partial"]
    assert "partial" in (done.folder / "summary.md").read_text().lower()


class TestShards:
    SOURCE = "@pytest.mark.parametrize('n', range(12))\ndef test(n): assert MENDED or n != 5"

    def shard(self, project, number, *args):
        return project.cli("test", "--workers", "1", "--shard", f"{number}/2", "--out", f"s{number}", *args)

    @pytest.mark.full
    def test_they_merge_to_the_whole_only_when_each_is_there_once(self, project):
        project.write({"test_a.py": HEAD + self.SOURCE, "test_b.py": "import missing"})
        sizes = [self.shard(project, number).results["totals"]["total"] for number in (1, 2)]
        whole = project.cli("report", "s1", "s2", "--out", "whole")
        assert (whole.code, whole.totals, sum(sizes)) == (1, {"passed": 11, "failed": 1, "error": 1}, 13)
        assert "2/2 is missing" in project.cli("report", "s1", "--out", "half").red_problems[0]
        shutil.copytree(project.path / "s2", project.path / "copy")
        self.shard(project, 2)
        for twice in ("s2", "copy"):
            assert project.cli("report", "s1", "s2", twice, "--out", "doubled").code == 3
        project.write({"test_b.py": "def test(): pass"})
        mend(project)
        done = project.cli("rerun", "whole", "--out", "again")
        assert (done.code, ran(project)) == (0, ["test[5]"])
        assert project.cli("report", "again", "--out", "last").code == 0

    @pytest.mark.parametrize(
        ("args", "words"), [(["--history", "h.json"], "exactly once"), (["--", "-k", "not 11"], "different")]
    )
    def test_shards_that_disagree_are_unsound(self, project, args, words):
        tests = {f"test_a.py::test[{n}]": [100 if n == 3 else 0.1, "p"] for n in range(12)}
        history = {"format": 1, "stages": [{"mode": "default", "stage": "tests", "tests": tests}]}
        project.write({"test_a.py": HEAD + self.SOURCE, "h.json": json.dumps(history)})
        self.shard(project, 1)
        self.shard(project, 2, *args)
        done = project.cli("report", "s1", "s2", "--out", "whole")
        assert done.code == 3
        assert words in done.red_problems[0]

    def test_nothing_ran_is_judged_on_the_whole(self, project):
        project.write({"test_a.py": "import pytest\ndef test(): pytest.skip()"})
        assert [self.shard(project, number).code for number in (1, 2)] == [0, 0]
        assert project.cli("report", "s1", "s2", "--out", "whole").code == 3

    def test_a_rerun_never_makes_up_for_a_missing_shard(self, project):
        project.write({"test_a.py": "def test_a(): pass\ndef test_b(): pass"})
        self.shard(project, 1)
        assert project.cli("rerun", "s1", "--out", "alone").code == 0
        assert project.cli("report", "s1", "--out", "whole").code == 3
        assert project.cli("rerun", "whole", "--out", "again").code == 3


def test_a_rerun_that_skips_the_stage_clears_no_problem(project):
    first_run(
        project, "import atexit\nMENDED or atexit.register(os.abort)\ndef test(): MENDED and pytest.skip()"
    )
    mend(project)
    done = project.cli("rerun", OUT)
    assert done.code != 0
    assert "SIGABRT" in done.red_problems[0]


@pytest.mark.full
def test_a_rerun_judges_coverage_again(project):
    project.write({"lib.py": "def unused():\n    return 1"})
    args = ["--", "-p", "pytest_cov", "--cov=lib", "--cov-fail-under=95"]
    assert first_run(project, "import lib\ndef test(): MENDED and lib.unused()", *args).code == 1
    assert project.cli("rerun", OUT).code == 1
    mend(project)
    assert project.cli("rerun", OUT).code == 0


def test_a_rerun_keeps_the_history_of_earlier_runs(project):
    first_run(project, "def test(): assert MENDED")
    project.cli("test", "--workers", "1", "--history", OUT)
    mend(project)
    project.cli("rerun", OUT)
    [stage] = json.loads((project.path / OUT / "history.json").read_text())["stages"]
    assert stage["tests"]["test_a.py::test"][1] == "fk"


def test_a_rerun_says_that_it_does_not_obey_new_rules(project):
    configure(project, {"unit": "false"}).cli("run", "--python", sys.executable)
    project.write({".github/known-issues.yml": "- {name: k, tolerate: true, test: unit}"})
    assert "keeps the first run's known issues" in project.cli("rerun", "rocm-ci-results").stdout
    project.cli("run", "--python", sys.executable)
    assert "keeps the first" not in project.cli("rerun", "rocm-ci-results").stdout
