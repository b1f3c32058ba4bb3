"""A stage's own folder, stages that may fail or be skipped, and the job's artifacts."""

import sys
from pathlib import Path

import pytest

from rocm_ci.environments import outputs
from rocm_ci.journal.records import Execution
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobId
from support.builds import FOUR_GPUS, configure

ONE_GPU = {**FOUR_GPUS, "ROCR_VISIBLE_DEVICES": "0"}
MULTI = {"pytest": "", "gpus": "all", "min-gpus": 2, "too-few-gpus": "skip"}


def run(project, *args, env=FOUR_GPUS):
    return project.cli("run", "--python", sys.executable, *args, env=env)


def test_a_stage_runs_and_reruns_in_its_own_folder(project):
    stages = {
        "unit": {"pytest": "--junitxml=j.xml", "working-directory": "python", "workers": 1},
        "native": {"run": "test -e CMakeLists.txt", "working-directory": "native"},
        "top": "test -d native",
    }
    suite = "import os\ndef test_a():\n    assert os.path.exists('mended')\n"
    configure(project, stages).write({"python/test_a.py": suite, "native/CMakeLists.txt": ""})
    done = run(project)
    assert done.outcomes == {"test_a.py::test_a": "failed", "native": "passed", "top": "passed"}
    assert done.test("test_a")["attempts"][0]["location"] == ["python/test_a.py", 3]
    assert (project.path / "python/j.xml").exists()
    project.write({"python/mended": ""})
    assert project.cli("rerun", done.folder, env=FOUR_GPUS).code == 0


def test_a_missing_folder_is_named_and_the_other_stages_run(project):
    done = run(configure(project, {"a": {"run": "true", "working-directory": "gone"}, "b": "true"}))
    assert (done.code, done.outcomes) == (3, {"a": "not-run", "b": "passed"})
    assert "cannot run in gone" in done.red_problems[0]


@pytest.mark.parametrize(("other", "code"), [("true", 0), ("false", 1)])
def test_a_stage_that_may_fail_excuses_only_itself(project, other, code):
    stages = {
        "new": {"run": "false", "allow-failure": True},
        "big": {"run": "true", "allow-failure": True, "min-gpus": 8},
        "old": other,
    }
    done = run(configure(project, stages))
    assert (done.code, done.outcomes["new"], done.outcomes["big"]) == (code, "failed", "not-run")
    assert "The stage new is allowed to fail." in done.results["caveats"]


def test_a_cancelled_job_is_not_excused_by_the_stage_that_it_was_in(project):
    script = "kill -TERM $(cut -d ' ' -f 4 /proc/$PPID/stat); sleep 30"
    assert run(configure(project, {"old": "true", "new": {"run": script, "allow-failure": True}})).code == 3


@pytest.mark.full
def test_a_stage_with_too_few_gpus_is_skipped_and_the_verdict_says_so(project):
    configure(project, {"single": "true", "multi": MULTI}).write({"test_a.py": "def test_a(): assert 0"})
    done = run(project, env=ONE_GPU)
    assert (done.code, done.outcomes) == (0, {"single": "passed"})
    assert "The stage multi was skipped: it needs 2 GPUs, and the runner has 1." in done.results["caveats"]
    assert run(project, "--stage", "multi", env=ONE_GPU).code == 3  # Nothing ran.
    assert run(project).code == 1
    assert project.cli("rerun", done.folder, env=ONE_GPU).code == 3


def test_a_runner_that_lost_all_its_gpus_skips_nothing(project):
    configure(project, {"cpu": {"run": "true", "gpus": 0}, "multi": MULTI}, require_gpus=True)
    assert run(project, env={**FOUR_GPUS, "ROCR_VISIBLE_DEVICES": ""}).code == 3


@pytest.mark.full
def test_one_skipped_shard_makes_the_whole_unsound(project):
    configure(project, {"multi": MULTI}).write({"test_a.py": "def test_a(): pass\ndef test_b(): pass"})
    run(project, "--shard", "1/2", "--out", "one")
    run(project, "--shard", "2/2", "--out", "two", env=ONE_GPU)
    done = project.cli("report", "one", "two", "--out", "whole")
    assert done.code == 3 and "some shards had too few GPUs" in done.red_problems[0]


def kept(folder):
    return {
        str(path).partition("/artifacts/")[2]: path.read_text()
        for path in folder.glob("logs/*/artifacts/**/*")
        if path.is_file()
    }


@pytest.mark.parametrize(
    ("build", "stage", "code"),
    [
        ("true", "true", 0),
        pytest.param("true", "false", 1, marks=pytest.mark.full),
        pytest.param("false", "true", 3, marks=pytest.mark.full),
    ],
)
def test_artifacts_are_kept_scrubbed_and_from_the_workspace_only(project, tmp_path, build, stage, code):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("not the project's")
    setup = "mkdir -p logs/deep; echo $TOKEN > logs/deep/a.txt; ln -s ../../private logs/folder"
    setup += "; ln -s ../../private/key logs/file; ln -s deep/a.txt logs/inner; mkfifo logs/pipe"
    patterns = ["logs/**", "logs/folder/*", "../private/key", "none/*"]
    configure(
        project, {"a": stage}, setup=setup, build=build, artifacts=patterns, secrets={"secret-1": "TOKEN"}
    )
    done = run(project, env={**FOUR_GPUS, "ROCM_CI_SECRET_1": "hunter2hunter2"})
    assert (done.code, kept(done.folder)) == (code, {"logs/deep/a.txt": "***\n", "logs/inner": "***\n"})
    notices = " ".join(notice["message"] for notice in done.results["notices"])
    assert "No file matches `artifacts: none/*`" in notices and "4 paths, since they lie outside" in notices
    assert kept(project.cli("report", done.folder, "--out", "merged").folder) == kept(done.folder)


def test_artifacts_are_bounded_and_never_hold_the_results_themselves(project, monkeypatch):
    monkeypatch.setattr(outputs, "FILE_LIMIT", 10)
    monkeypatch.setattr(outputs, "BUDGET", 12)
    project.write({"a": "x" * 11, "b": "x" * 8, "c": "x" * 8, "d": "x", "out/old": "x", ".git/config": "x"})
    out = project.path / "out"
    journal = Journal(
        out, Execution(JobId("a", "b", ()), "t", directory=str(project.path), repository=str(project.path))
    )
    outputs.keep_artifacts(["**"], journal)
    assert kept(out).keys() == {"b", "d"}
    assert "left out 2 paths, since the limits are" in Path(out, "journal.jsonl").read_text()


def test_a_rerun_on_a_smaller_runner_does_not_skip_a_stage_that_was_broken(project):
    configure(project, {"single": "true", "multi": {**MULTI, "allow-empty": True}})
    done = run(project.write({"conftest.py": "assert 0"}))
    assert (done.code, project.cli("rerun", done.folder, env=ONE_GPU).code) == (3, 3)


def test_a_stage_that_may_fail_does_not_stand_in_for_a_skipped_one(project):
    configure(project, {"multi": MULTI, "extra": {"run": "false", "allow-failure": True}})
    assert run(project, env=ONE_GPU).code == 3
