import json
import shlex
from contextlib import suppress
from fnmatch import fnmatchcase
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.github.step import Step
from rocm_ci.github.steps import job
from support.steps import COMMIT, HEAD, PULL_REQUEST, history_of

CONFIG = ".github/rocm-ci.yml"


def test_the_default_matrix(new_run, project):
    (project.path / CONFIG).unlink()
    plan = new_run(image="rocm/dev", shards=0, timeout_minutes=0, modes="").plan()
    entries = plan.json("test")
    assert [entry["title"].split()[0] for entry in entries] == [
        "py3.11",
        "py3.12",
        "py3.13",
        "py3.14",
        "asan",
    ]
    assert {(*entry["runner"], entry["image"], entry["options"]) for entry in entries} == {
        (
            "linux-x86-64-4gpu-amd-gfx942",
            "rocm/dev",
            "--device=/dev/kfd --device=/dev/dri --group-add video --cap-add=SYS_PTRACE "
            "--security-opt seccomp=unconfined --shm-size 16G",
        )
    }
    assert plan.json("build") == plan.json("after") == []


def test_the_largest_matrix_fits_in_an_environment_variable_of_the_report_job(new_run):
    plan = new_run(shards=128).plan()
    assert len(plan.json("test")) == 256
    assert len(json.dumps({"record": plan.outputs["record"]})) < 100_000  # Linux takes 128 KiB.


def test_volumes_become_options(new_run, project):
    project.write(
        {CONFIG: "modes: py3.12\nvolumes: [/data:/data:ro, /my models:/models]\ncontainer-options: --init"}
    )
    [entry] = new_run().plan().json("test")
    assert shlex.split(entry["options"]) == [
        "--init",
        "--volume",
        "/data:/data:ro",
        "--volume",
        "/my models:/models",
    ]


@pytest.mark.parametrize(
    ("event", "payload", "sha"),
    [
        ("push", {}, COMMIT),
        ("schedule", {}, COMMIT),
        ("workflow_dispatch", {"inputs": None}, COMMIT),
        ("pull_request", PULL_REQUEST, HEAD),
        ("merge_group", {"merge_group": {"head_sha": HEAD}}, HEAD),
    ],
)
def test_each_event_posts_pending_and_then_the_verdict_on_its_head(new_run, github, event, payload, sha):
    run = new_run(event=event, payload=payload, name="gpu")
    run.plan()
    for planned in run.jobs:
        run.deliver(planned)
    assert run.report().code == 0
    assert github.states(sha, "rocm-ci/gpu") == ["pending", "success"]
    assert (len(github.statuses), len(github.comments)) == (2, event == "pull_request")


@pytest.mark.parametrize("event", ["pull_request_target", "workflow_run"])
@pytest.mark.parametrize("step", ["resolve", "plan", "build", "run"])
def test_privileged_events_are_refused(new_run, event, step):
    run = new_run(event=event)
    run.new_job()
    result = run.step(step)
    assert result.code == 2 and f"::error::rocm-ci does not test under `{event}`" in result.log


@pytest.mark.parametrize(
    "narrowing", [{"modes": "a"}, {"tests": "tests/test_a.py"}, {"pytest_args": "-k fft"}]
)
def test_a_narrowed_dispatch_posts_nothing(new_run, github, narrowing):
    run = new_run(event="workflow_dispatch", payload={"inputs": narrowing}, **narrowing)
    assert "only selected tests" in run.plan().log
    for planned in run.jobs:
        run.deliver(planned)
    assert run.report().code == 0
    assert github.statuses == []


@pytest.mark.parametrize(("event", "posts"), [("push", True), ("workflow_dispatch", False)])
def test_choosing_among_the_built_in_modes_narrows_only_a_dispatch(new_run, project, github, event, posts):
    (project.path / CONFIG).unlink()
    new_run(event=event, modes="py3.12").plan()
    assert bool(github.statuses) == posts


@pytest.mark.parametrize("event", ["workflow_dispatch", "push"])
def test_leaving_out_a_stage_is_narrowing(new_run, project, github, event):
    (project.path / CONFIG).unlink()
    assert new_run(event=event, stages="multi-gpu").plan().json("record")["narrowed"]
    assert github.statuses == []


@pytest.mark.parametrize(("username", "password"), [("bot", "false"), ("", "true")])
def test_half_a_registry_login_is_refused(new_run, username, password):
    plan = new_run(registry_username=username).plan(has_registry_password=password)
    assert plan.code == 2 and "needs both" in plan.log


def test_two_calls_never_match_each_others_artifacts(new_run):
    runs = [new_run(name=name) for name in ("gpu", "gpu-job", "gpu+job", "gpu/[a]*")]
    patterns = [run.plan().outputs["job-artifacts"] for run in runs]
    for run, own in zip(runs, patterns, strict=True):
        assert [pattern for pattern in patterns if fnmatchcase(run.jobs[0].artifact, pattern)] == [own]


def assignment():
    """What the run step would run."""
    with (
        mock.patch("rocm_ci.jobs.run.run", side_effect=InterruptedError) as started,
        suppress(InterruptedError),
    ):
        job.run(Step.current())
    return started.call_args.args[0]


def test_all_shards_get_the_history_that_the_plan_restored(new_run, project):
    project.write({".rocm-ci-history/history.json": history_of("restored")})
    run = new_run(shards=2)
    entries = run.plan().json("test")
    project.write({".rocm-ci-history/history.json": history_of("saved since")})
    for entry in entries:
        run.enter(**run.begin(entry))
        assert "restored" in assignment().history.read_text()


def test_the_deadline_counts_from_the_jobs_first_step(new_run):
    run = new_run(timeout_minutes=60)
    run.enter(**run.begin(run.plan().json("test")[0]))
    (run.home / "started").write_text("1000")
    assert assignment().deadline == 1000 + 54 * 60


@given(st.integers(1, 7200))
def test_the_deadline_leaves_time_to_test_and_to_upload(minutes):
    assert minutes * 30 <= job.deadline(0, minutes) <= minutes * 60 - min(180, minutes * 30)


def test_settings_may_be_yaml_and_a_wrong_name_is_refused(new_run):
    run = new_run()
    assert len(run.plan(settings="modes: [a]\nshards: 3").json("test")) == 3
    wrong = run.plan(settings="shard: 3")
    assert wrong.code == 2 and "shards" in wrong.log


def test_outside_actions_the_command_says_what_it_is_for(project):
    result = project.cli("github", "plan")
    assert result.code == 2 and "rocm-ci run" in result.stdout


@pytest.mark.parametrize(
    "text",
    ['{"tests": ["t.py"], "pytest-args": ["-k", "a or b"]}', "{tests: [t.py], pytest-args: [-k, a or b]}"],
)
def test_a_list_in_the_settings_means_what_it_does_in_the_config(new_run, text):
    run = new_run()
    run.new_job()
    run.enter(settings=text)
    inputs = Step.current().call.inputs
    assert (inputs.tests, inputs.pytest_args) == (("t.py",), ("-k", "a or b"))


def test_a_build_may_fail_only_if_every_job_that_needs_it_may(new_run, project):
    build = "build: {run: make, wheels: '*.whl', runner: cpu}\n"
    project.write({CONFIG: build + "modes: {a: {}, b: {allow-failure: true}}"})
    assert [entry["allow-failure"] for entry in new_run().plan().json("build")] == [False]


def test_no_plan_is_made_from_an_archive_that_may_lack_files(new_run, project):
    project.write({"tests/.gitattributes": "slow export-ignore"})
    plan = new_run().plan()
    assert plan.code == 3 and "export-ignore" in plan.log
