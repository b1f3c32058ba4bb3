import json

import pytest

from support.steps import COMMIT, HEAD, PULL_REQUEST, history_of

CONFIG = ".github/rocm-ci.yml"
REPORT = "rocm-ci+unit-tests+report-1"


@pytest.fixture
def red(new_run):
    """A pull request's run in which mode a passed and mode b failed."""
    run = new_run(event="pull_request", payload=PULL_REQUEST)
    run.plan()
    run.deliver(run.jobs[0])
    run.deliver(run.jobs[1], "failed")
    run.report("test=failure")
    return run


@pytest.fixture
def rerun(new_run):
    def make(of="1", number=2, **settings):
        run = new_run(number=number, event="workflow_dispatch", rerun_of=of, **settings)
        run.sha = "e" * 40  # The branch has moved on.
        return run

    return make


def refusal(run):
    plan = run.plan()
    assert plan.code == 2, plan
    return plan.log


def edit_record(github, **subject):
    path = github.store / "1" / REPORT / "run.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps({**record, "subject": {**record["subject"], **subject}}))


@pytest.mark.parametrize("of", ["1", "https://github.example/acme/widget/actions/runs/1/job/55"])
def test_starts_only_the_red_job_on_the_commit_that_was_tested(red, rerun, github, of):
    run = rerun(of)
    run.new_job()
    assert run.step("resolve").outputs["commit"] == COMMIT
    assert run.plan().outputs["commit"] == COMMIT
    assert run.titles() == ["b (unit)"]
    assert github.states(HEAD) == ["pending", "failure", "pending"]


def test_a_started_job_that_delivers_nothing_keeps_its_red_and_can_be_rerun_again(red, rerun):
    second = rerun()
    second.plan()
    result = second.report("test=cancelled")
    assert (result.code, result.json("totals")["failed"], result.json("totals")["passed"]) == (3, 1, 1)
    third = rerun("2", number=3)
    assert third.plan().outputs["commit"] == COMMIT
    assert third.titles() == ["b (unit)"]


def test_a_job_that_was_missing_runs_afresh_with_its_siblings_history(new_run, rerun, project, github):
    project.write({".rocm-ci-history/history.json": history_of("then")})
    first = new_run()
    first.plan()
    first.deliver(first.jobs[0])
    first.report("test=cancelled")
    project.write({".rocm-ci-history/history.json": history_of("now")})
    second = rerun()
    second.plan()
    assert second.titles() == ["b (unit)"]
    assert ["then" in path.read_text() for path in github.store.glob("2/*/*/history.json")] == [True]
    second.deliver(second.jobs[1])
    assert second.report().code == 0
    assert github.states(COMMIT)[-1] == "success"


def test_a_failure_that_no_results_explain_reruns_every_job(new_run, rerun):
    first = new_run()
    first.plan()
    first.deliver_all()
    first.report("test=failure")
    second = rerun()
    second.plan()
    assert second.titles() == ["a (unit)", "b (unit)"]


def test_rerunning_a_green_run_starts_nothing(new_run, rerun):
    first = new_run()
    first.plan()
    first.deliver_all()
    first.report()
    second = rerun()
    assert second.plan().json("test") == []
    assert second.report("test=skipped").code == 0


def test_a_rerun_of_a_narrowed_run_posts_nothing(new_run, rerun, github):
    first = new_run(event="workflow_dispatch", payload={"inputs": {"k": "-k a"}}, pytest_args="-k a")
    first.plan()
    first.report("test=failure")
    assert rerun(pytest_args="-k a").plan().code == 0
    assert github.statuses == []


def test_results_of_other_settings_are_not_carried_into_a_rerun(red, rerun):
    run = rerun(tests="tests/test_a.py")
    run.plan()
    assert run.titles() == ["a (unit)", "b (unit)"]


def test_a_rerun_of_one_built_in_mode_posts_nothing(new_run, rerun, project, github):
    (project.path / CONFIG).unlink()
    first = new_run()
    first.plan()
    first.report("test=failure")
    assert rerun(modes=first.jobs[0].mode).plan().code == 0
    assert github.states(COMMIT) == ["pending", "error"]


def test_a_narrowed_rerun_posts_nothing(red, rerun, github):
    run = rerun(modes="a")
    assert run.plan().json("test") == []
    assert run.report("test=skipped").code == 0
    assert github.states(HEAD) == ["pending", "failure"]


@pytest.mark.parametrize("change", [{"image": "other"}, {"pytest_args": "-k easy"}, {"shards": 2}])
def test_other_settings_are_refused(red, rerun, change):
    assert "are not those of the run" in refusal(rerun(**change))


def test_other_settings_are_refused_for_a_caller_that_names_its_modes(red, rerun):
    assert "are not those of the run" in refusal(rerun(modes="a, b", image="other"))


def test_a_rerun_of_an_older_run_leaves_a_newer_runs_verdict_alone(new_run, rerun, github):
    for number, outcome in ((1, "passed"), (2, "failed")):
        run = new_run(number=number, event="pull_request", payload=PULL_REQUEST)
        run.plan()
        run.deliver_all(outcome)
        run.report()
    comment = github.comments[0]["body"]
    older = rerun("1", number=3)
    older.plan()
    assert "A newer run has posted" in older.report("test=skipped").log
    assert (github.states(HEAD)[-1], github.comments[0]["body"]) == ("failure", comment)
    rerun("2", number=4).plan()
    assert github.states(HEAD)[-1] == "pending"


def test_runner_and_options_come_from_the_caller(red, rerun):
    [entry] = rerun(runner="other", container_options="--init").plan().json("test")
    assert (entry["runner"], entry["options"]) == (["other"], "--init")


@pytest.mark.parametrize("source", [{"full_name": "stranger/widget"}, None])
def test_a_forks_run_is_refused_before_any_download(red, rerun, github, source):
    github.runs[1]["head_repository"] = source
    assert "Re-run failed jobs" in refusal(rerun())
    assert github.storage_headers == []


@pytest.mark.parametrize(
    "subject",
    [{"commit": "f" * 40}, {"commit": "f" * 40, "head": "f" * 40}, {"origin": 5}, {"commit": "main"}],
)
def test_the_artifact_cannot_choose_the_commit(red, rerun, github, subject):
    github.parents["f" * 40] = ["b" * 40, "d" * 40]
    edit_record(github, **subject)
    assert "Start a new run" in refusal(rerun())


def test_only_a_pull_request_may_have_tested_a_merge(red, rerun, github):
    github.runs[1]["event"] = "push"
    assert "neither its head" in refusal(rerun())


def test_expired_and_deleted_artifacts(red, rerun, github):
    github.expired.add(REPORT)
    assert "has expired" in refusal(rerun())
    red.lose("*")
    assert "expired or were deleted" in refusal(rerun())


def test_other_refusals_name_their_cure(red, rerun, new_run, github):
    assert "Give the number" in refusal(rerun("yesterday's"))
    assert "is for `workflow_dispatch`" in refusal(new_run(number=2, rerun_of="1"))
    github.runs[1]["status"] = "in_progress"
    assert "has not finished" in refusal(rerun())
    github.permissions.remove("actions")
    assert "`actions: read`" in refusal(rerun())


def test_a_run_that_never_had_a_plan_is_refused(new_run, rerun):
    first = new_run(modes="none")
    first.plan()
    first.report()
    assert "before it had a plan" in refusal(rerun())
