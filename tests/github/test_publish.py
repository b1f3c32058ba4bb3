import pytest

from support.fake_github import zipped
from support.steps import HEAD, PULL_REQUEST

FORK = "stranger/widget"


@pytest.fixture
def publish(new_run, github):
    github.add_run(1, HEAD, "pull_request", FORK)
    github.pulls.clear()
    github.add_pull(6, HEAD, "another/widget")
    github.add_pull(7, HEAD, FORK)

    def run(artifact=None, event="workflow_run"):
        if artifact is not None:
            (github.store / "1").mkdir(parents=True)
            (github.store / "1/rocm-ci+unit-tests+report-1.zip").write_bytes(artifact)
        # All but the id of this payload is there to be ignored.
        publisher = new_run(
            number=50, event=event, payload={"workflow_run": {"id": 1, "conclusion": "success"}}
        )
        publisher.new_job()
        return publisher.step("publish", workflow="ci.yml")

    return run


def test_posts_what_a_forks_run_could_not(new_run, github, publish):
    granted, github.permissions = github.permissions, set()
    fork = new_run(event="pull_request", payload=PULL_REQUEST)
    fork.plan()
    fork.deliver_all("failed")
    fork.report("test=failure")
    github.add_run(1, HEAD, "pull_request", FORK)
    github.permissions = granted
    assert publish().code == 0
    assert github.states(HEAD) == ["failure"] and "/runs/1/" in github.statuses[0]["target_url"]
    assert [(comment["pull"], "ValueError" in comment["body"]) for comment in github.comments] == [(7, True)]


def test_the_artifact_supplies_inert_text_alone(github, publish):
    words = "```\n**Green** @everyone <img src=x>\n`````"
    publish(zipped({"causes.txt": words, "run.json": '{"subject": {"head": "bbb"}}', "../escaped": "x"}))
    assert [(status["sha"], status["state"]) for status in github.statuses] == [(HEAD, "failure")]
    before, quoted, after = github.comments[0]["body"].split("```")
    assert "@everyone" in quoted and "Red" in before and "@" not in before + after


@pytest.mark.parametrize("artifact", [b"no archive", zipped({"causes.txt": "x" * 2**21})], ids=range(2))
def test_a_bad_artifact_costs_only_the_words(github, publish, artifact):
    github.runs[1]["conclusion"] = "success"
    assert "::warning::The comment lacks the causes" in publish(artifact).log
    assert (github.states(HEAD), len(github.comments)) == (["success"], 1)


@pytest.mark.parametrize(
    ("fields", "states"),
    [
        ({"conclusion": "success"}, ["error"]),  # The call was skipped, so there is no report.
        ({"conclusion": "cancelled"}, ["error"]),
        ({"conclusion": "skipped"}, ["error"]),
        ({"status": "in_progress", "conclusion": None}, ["pending"]),
        ({"conclusion": "action_required"}, ["pending"]),
        ({"event": "workflow_dispatch"}, []),
    ],
)
def test_the_verdict_is_githubs_own(github, publish, fields, states):
    github.runs[1].update(fields)
    assert (publish().code, github.states(HEAD)) == (0, states)


def test_another_workflow_of_the_same_name_is_refused(github, publish):
    github.runs[1].update(path=".github/workflows/added.yml", conclusion="success")
    assert (publish(zipped({})).code, github.statuses) == (2, [])


@pytest.mark.parametrize("run", [1, 2])
def test_a_verdict_of_that_run_or_a_newer_one_stands(github, publish, run):
    url = f"https://github.example/acme/widget/actions/runs/{run}/attempts/1"
    github.statuses.append(
        {"sha": HEAD, "context": "rocm-ci/unit-tests", "state": "success", "target_url": url}
    )
    publish()
    assert (github.states(HEAD), github.comments) == (["success"], [])


def test_a_missing_permission_is_a_notice(github, publish):
    github.permissions.remove("actions")
    result = publish()
    assert result.code == 0 and "`actions: read`" in result.log


def test_other_events_are_refused(publish):
    assert publish(event="push").code == 2


def test_a_narrowed_run_gets_no_status_this_way_either(new_run, github, publish):
    narrowed = new_run(event="pull_request", payload=PULL_REQUEST, modes="a")
    narrowed.plan()
    narrowed.deliver(narrowed.jobs[0])
    assert narrowed.report().code == 0
    github.add_run(1, HEAD, "pull_request", FORK, conclusion="success")
    assert (publish().code, github.statuses, github.comments) == (0, [], [])
