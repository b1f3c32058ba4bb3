"""Runs of a branch and of its pull requests, interleaved against the loopback GitHub."""

import json
import shutil
from pathlib import Path

import pytest

from support.builds import CONFIG, OUR_VERSION
from support.repositories import commit, git
from support.steps import MAKE_WHEEL

SETTINGS = (
    f"fail-on: new\nworkers: 1\nrequire-gpus: false\nmodes: {{a: {{python: '{OUR_VERSION}'}}}}\nstages: "
    f"{{unit: {{pytest: ''}}}}\n"
)


def suite(broken):
    return {
        "test_a.py": "import os\ndef test_a(): pass\n"
        f"def test_b(): assert {int(not broken)} and 'NIGHTLY' not in os.environ"
    }


class Branch:
    def __init__(self, new_run, project, github):
        self.new_run, self.project, self.github, self.runs = new_run, project, github, 0
        commit(project, {CONFIG: SETTINGS, ".gitignore": "*.whl\n.rocm-ci-*"})

    def push(self, files, event="push", workflow="ci.yml", **settings):
        git(self.project.path, "checkout", "-q", "main")
        return self._planned(commit(self.project, files), event, {}, workflow, **settings)

    def pull(self, files):
        git(self.project.path, "checkout", "-q", "--detach", "main")
        head = commit(self.project, files)
        merge = git(self.project.path, "commit-tree", "HEAD^{tree}", "-p", "main", "-p", head, "-m", "Merge")
        self.github.add_pull(7, head)
        return self._planned(
            merge, "pull_request", {"pull_request": {"number": 7, "head": {"sha": head}}}, "ci.yml"
        )

    def _planned(self, sha, event, payload, workflow, **settings):
        self.runs += 1
        run = self.new_run(self.runs, event, payload, **settings)
        run.sha, run.workflow = sha, workflow
        self._check_out(run).plan()
        return run

    def _check_out(self, run):
        git(self.project.path, "checkout", "-q", run.sha)
        shutil.rmtree(self.project.path / ".rocm-ci-history", ignore_errors=True)  # The cache has lost it.
        return run

    def test(self, run):
        run.tested = self._check_out(run).execute(run.planned.json("test")[0])
        return run

    def report(self, run):
        result = self._check_out(run).report(f"test={'failure' if run.tested.code else 'success'}")
        self.github.runs[run.number] |= {"head_branch": "main", "path": f".github/workflows/{run.workflow}"}
        if name := result.outputs.get("history-artifact"):
            run.upload(name, result.outputs["history-path"])
        return result

    def whole(self, run):
        return self.report(self.test(run))


@pytest.fixture
def branch(new_run, project, github):
    return Branch(new_run, project, github)


def test_the_bases_result_comes_from_its_run_and_no_job_carries_the_history(branch, github):
    branch.whole(branch.push(suite(broken=True)))
    result = branch.whole(pull := branch.pull({"README": ""}))
    assert result.code == 0 and result.results["tests"][1]["on_base"]["stored"], result.summary
    [journal] = github.store.glob(f"{pull.number}/*+job-*/*/journal.jsonl")
    compared = [line for line in journal.read_text().splitlines() if '"comparison"' in line]
    assert (
        "test_b" in compared[0]
        and "::test_a" not in compared[0]
        and not journal.with_name("history.json").exists()
    )


def test_neither_an_older_commit_nor_another_workflow_nor_a_fork_excuses_a_failure(branch, github):
    branch.whole(branch.push(suite(broken=True)))
    nightly = branch.push(suite(broken=False), "schedule", "nightly.yml", env="NIGHTLY=1")
    assert branch.whole(nightly).code == 1
    result = branch.whole(branch.pull(suite(broken=True)))
    assert result.code == 1 and result.results["tests"][1]["on_base"]["attempts"] == ["passed"]
    github.runs[1]["head_repository"]["full_name"] = "stranger/widget"
    assert not list(Path(branch.pull({}).planned.outputs["path"]).glob("*/history.json"))


def test_a_result_that_arrives_late_is_taken_on_a_rerun(branch):
    main = branch.push({**suite(broken=True), ".github/workflows/ci.yml": "name: A"})
    pull = branch.pull({".github/workflows/ci.yml": "name: B"})
    first = branch.whole(pull)
    assert first.code == 1 and "the change alters the workflow" in first.results["caveats"][-1]
    branch.whole(main)
    pull.attempt = 2
    assert branch.whole(pull).code == 0


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_overlapping_pushes_both_count(branch, order):
    branch.whole(branch.push(suite(broken=False)))
    runs = [branch.push(suite(broken=True)), branch.push({"README": ""})]
    for number in order:
        branch.whole(runs[number])
    last = branch.whole(branch.push({}))
    assert last.results["tests"][1]["since"]["first_bad"] == runs[0].sha
    assert len(json.loads(Path(last.outputs["history-path"], "history.json").read_text())["runs"]) == 4


def test_the_bases_wheels_are_used_in_a_second_step(branch, project, tmp_path):
    build = f"build: {{run: 'echo >> {tmp_path}/builds; python make.py', wheels: '*.whl', runner: cpu}}\n"
    main = branch.push({CONFIG: SETTINGS + build, "make.py": MAKE_WHEEL, **suite(broken=True)})
    key = main.execute(main.planned.json("build")[0], "build").outputs["wheels-key"]
    cache = shutil.move(project.path / ".rocm-ci-wheels", tmp_path / "cache")
    pull = branch.pull({"README": ""})
    pull.execute(pull.planned.json("build")[0], "build")
    inputs = pull.begin(pull.planned.json("test")[0])
    assert pull.step("run", **inputs, base_wheels="ask").outputs["base-wheels-key"] == key
    shutil.move(cache, project.path / ".rocm-ci-wheels")
    second = pull.step("run", **inputs, base_wheels="restored")
    assert (second.code, (tmp_path / "builds").read_text()) == (0, "\n\n"), second.log
