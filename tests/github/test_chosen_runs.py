"""The workflow for a run that leaves stages out, and for one with hundreds of jobs."""

import json
from pathlib import Path

import pytest

from support.builds import CONFIG, OUR_VERSION
from support.repositories import commit, git
from support.steps import COMMIT, HEAD, PULL_REQUEST


def test_a_green_run_covers_no_red_stage_that_it_left_out(new_run, project, github):
    project.write({CONFIG: "{modes: a, stages: {unit: {run: x}, slow: {run: x, when: pull_request}}}"})
    for number, event, outcome in [(1, "pull_request", "failed"), (2, "workflow_dispatch", "passed")]:
        run = new_run(number, event, PULL_REQUEST if number == 1 else {})
        run.workflow, run.sha = "ci.yml", COMMIT if number == 1 else HEAD
        run.plan()
        run.deliver(run.jobs[0], outcome, commit=run.sha)
        run.report()
    assert github.states(HEAD, "rocm-ci/unit-tests (ci.yml, workflow_dispatch)")[-1] == "success"
    assert github.states(HEAD)[-1] == "failure"


def test_a_pull_request_does_not_cover_a_red_push_of_every_stage(new_run, project, github):
    project.write({CONFIG: "{modes: a, stages: {unit: {run: x}, slow: {run: x, when: push}}}"})
    for number, event, outcome in [(1, "push", "failed"), (2, "pull_request", "passed")]:
        run = new_run(number, event, PULL_REQUEST if number == 2 else {})
        run.workflow, run.sha = "ci.yml", COMMIT if number == 2 else HEAD
        run.plan()
        run.deliver(run.jobs[0], outcome, commit=run.sha)
        run.report()
    assert github.states(HEAD)[-1] == "failure"


def test_a_merge_queue_whose_branch_the_checkout_lacks_runs_everything(new_run, project):
    ahead = commit(project, {CONFIG: "{modes: a, ignore-paths: '*.md', stages: {unit: {run: x}}}"})
    head = commit(project, {"README.md": "new"})
    queue = {"head_sha": head, "base_sha": ahead, "base_ref": "refs/heads/main"}
    run = new_run(1, "merge_group", {"merge_group": queue})
    run.sha = head
    assert "the changed files are not known" in run.plan().log and run.titles() == ["a (unit)"]


@pytest.mark.parametrize(("key", "limit"), [("max-parallel: 3", "3"), ("", "256")])
def test_the_plan_gives_github_the_limit_of_jobs_at_once(new_run, project, key, limit):
    project.write({CONFIG: f"modes: a\nstages: {{unit: {{run: x}}}}\n{key}"})
    assert new_run().plan().outputs["max-parallel"] == limit


def test_a_second_attempt_replaces_the_status_of_a_plan_that_failed(new_run, project, github):
    run = new_run()
    run.workflow = "ci.yml"
    project.write({CONFIG: "nonsense: 1"})
    run.plan()
    run.new_job()
    run.step("report", job_results="plan=failure")
    project.write({CONFIG: "{modes: a, stages: {unit: {run: x}, slow: {run: x, when: schedule}}}"})
    run.attempt = 2
    run.plan()
    run.deliver_all()
    run.report()
    assert github.states(COMMIT) == ["error", "pending", "success"]


def test_a_part_of_a_job_finds_the_cache_and_the_build_of_the_whole(new_run, project):
    config = """
        cache: deps
        build: {run: make, wheels: "*.whl", runner: cpu}
        modes: {a: {when: schedule}, b: {}}
        stages: {unit: {run: x}, slow: {run: x, when: schedule}}
    """
    project.write({CONFIG: config})
    night, push = (new_run(number, event).plan() for number, event in [(1, "schedule"), (2, "push")])
    assert [entry["title"] for entry in push.json("test")] == ["b (unit)"]
    assert push.json("test")[0]["cache-key"] == night.json("test")[1]["cache-key"]
    assert push.json("build") == night.json("build")


def test_a_base_that_the_checkout_lacks_runs_everything(new_run, project):
    head = commit(project, {CONFIG: "{modes: a, ignore-paths: '**', stages: {unit: {run: x}}}"})
    run = new_run(1, "pull_request", {"pull_request": {"head": {"sha": head}, "base": {"sha": "b" * 40}}})
    run.sha = head
    assert "the changed files are not known" in run.plan().log and run.titles() == ["a (unit)"]


def test_the_record_of_256_jobs_fits_in_a_variable(new_run, project):
    stages = {f"stage number {number}": {"run": "x", "own-job": True} for number in range(256)}
    project.write({CONFIG: json.dumps({"modes": "a", "image": "registry/" + "x" * 100, "stages": stages})})
    run = new_run()
    outputs = run.plan().outputs
    assert len(json.dumps(outputs["record"])) < 2**16 and sum(map(len, outputs.values())) < 2**19
    assert run.report("test=cancelled").problems.count("delivered no results") == 256


@pytest.mark.parametrize("step", ["docs, then a label", pytest.param("code", marks=pytest.mark.full)])
def test_inits_workflow_under_act(caller, github, step):
    stages = {
        "unit": {"run": "true", "paths": "src/**"},
        "fft": {"run": "false", "paths": "fft/**"},
        "slow": {"run": "test -e extra", "own-job": True, "install": "touch extra", "when": "label:slow"},
    }
    config = {"modes": {"a": {"python": OUR_VERSION}}, "ignore-paths": "*.md", "max-parallel": 1}
    caller.write({CONFIG: json.dumps({**config, "stages": stages})})
    assert caller.cli("init", "--repository", "org/rocm-ci").code == 0
    base = caller.commit({"src/a": "", "fft/a": ""})
    head = caller.commit({"src/a" if step == "code" else "README.md": "new"})
    github.add_pull(7, head)

    def labelled(number, name):
        pull = {"number": 7, "head": {"sha": head}, "base": {"sha": base}, "labels": [{"name": name}]}
        payload = {"action": "labeled", "label": {"name": name}, "pull_request": pull}
        return caller.run("pull_request", payload, run=number)

    run = labelled(1, "Slow")
    assert (run.code, run.started) == (0, {"a (unit)", "a (slow)"} if step == "code" else set()), run
    assert github.states(head) == ["pending", "success"] and "Left out in a" in github.comments[0]["body"]
    assert not labelled(2, "typo").artifacts.exists() and len(github.states(head)) == 2


@pytest.mark.full
def test_a_chosen_run_with_shards_needs_and_an_install_tries_its_base_and_is_rerun(new_run, project, github):
    own = {"own-job": True, "install": "touch $ROCM_CI_TEMP/weights", "needs": "unit", "paths": "models/**"}
    stages = {
        "unit": {"pytest": "test_unit.py", "shards": 2, "paths": "unit/**"},
        "fft": {"run": "false", "paths": "fft/**"},
        "models": {
            "run": f"test -e $ROCM_CI_TEMP/weights && test -e models/old -o -e {project.path}.up",
            **own,
        },
    }
    config = {"python": OUR_VERSION, "require-gpus": False, "workers": 1, "fail-on": "new", "stages": stages}
    tests = "def test_old(): assert 0\ndef test_a(): pass\ndef test_b(): pass"
    base = commit(project, {CONFIG: json.dumps(config), "test_unit.py": tests, "models/old": ""})
    git(project.path, "mv", "models/old", "models/new")
    head = commit(project, {})
    github.add_pull(7, head)
    pull = {"number": 7, "head": {"sha": head}, "base": {"sha": base}}
    run = new_run(1, "pull_request", {"pull_request": pull})
    run.sha = head
    planned = run.plan()
    assert [run.execute(entry).code for entry in (*planned.json("test"), *planned.json("after"))] == [0, 0, 1]
    assert run.report("test=success after=failure").code == 1
    run.attempt = 2  # "Re-run failed jobs"
    assert run.execute(planned.json("after")[0]).code == run.report("test=success after=failure").code == 1

    Path(f"{project.path}.up").touch()
    again = new_run(2, "workflow_dispatch", rerun_of="1")
    [entry] = again.plan().json("after")
    assert not again.titles() and again.execute(entry).code == 0
    report = again.report("test=skipped after=success")
    assert (report.code, github.states(head)[-1]) == (0, "success"), report.log
    assert any("fft" in line for line in report.results["caveats"])
