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

    def run(artifact=None, event="workflow_run", of=1):
        if artifact is not None:
            (github.store / "1").mkdir(parents=True)
            (github.store / "1/rocm-ci+unit-tests+report-1.zip").write_bytes(artifact)
        # All but the id of this payload is there to be ignored.
        publisher = new_run(
            number=50, event=event, payload={"workflow_run": {"id": of, "conclusion": "success"}}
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
        ({"conclusion": "skipped"}, []),
        ({"status": "in_progress", "conclusion": None}, ["pending"]),
        ({"conclusion": "action_required"}, ["pending"]),
        ({"event": "workflow_dispatch"}, []),
    ],
)
def test_the_verdict_is_githubs_own(github, publish, fields, states):
    github.runs[1].update(fields)
    assert (publish().code, github.states(HEAD)) == (0, states)


def test_a_cancelled_run_is_not_green_though_it_left_a_report(github, publish):
    github.runs[1]["conclusion"] = "cancelled"
    publish(zipped({"causes.txt": "Green"}))
    assert github.states(HEAD) == ["error"]


def shown(github):
    """The state that the commit shows, and the run that it links to."""
    return github.statuses[-1]["state"], int(github.statuses[-1]["target_url"].split("/")[-3])


def start(github, number, **fields):
    github.add_run(number, HEAD, "pull_request", FORK, **{"status": "queued", "conclusion": None, **fields})


def end(github, number, conclusion):
    github.runs[number].update(status="completed", conclusion=conclusion)


def test_a_skipped_run_leaves_an_older_verdict_alone(github, publish):
    publish()
    start(github, 2, status="completed", conclusion="skipped")
    publish(of=2)
    assert (github.states(HEAD), len(github.comments)) == (["failure"], 1)


def test_skipped_runs_take_back_their_pending(github, publish):
    publish()
    for number in (2, 3):
        start(github, number)
        publish(of=number)
    for number, expected in ((2, ("pending", 3)), (3, ("failure", 1))):
        end(github, number, "skipped")
        publish(of=number)
        assert shown(github) == expected
    assert github.statuses[-1] == github.statuses[0]


@pytest.mark.parametrize("ends_first", [True, False])
def test_a_verdict_is_not_lost_under_the_pending_of_a_skipped_run(github, publish, ends_first):
    start(github, 1)
    start(github, 2, status="completed", conclusion="action_required")
    github.add_run(3, HEAD, "pull_request", FORK, path=".github/workflows/lint.yml", conclusion="success")
    publish(of=2)
    endings = [(1, "failure"), (2, "skipped")]
    for number, conclusion in endings if ends_first else reversed(endings):
        end(github, number, conclusion)
        publish(of=number)
    assert (shown(github), len(github.comments)) == (("failure", 1), 1)


def test_nor_is_one_that_comes_while_that_pending_is_taken_back(github, publish):
    start(github, 1)
    start(github, 2)
    publish(of=2)
    end(github, 2, "skipped")
    github.before = lambda method, path: method == "POST" and end(github, 1, "failure")
    publish(of=2)
    assert shown(github) == ("failure", 1)


def test_a_pending_that_arrives_after_its_run_was_skipped_is_taken_back(github, publish):
    publish()
    start(github, 2)
    github.before = lambda method, path: method == "POST" and end(github, 2, "skipped")
    publish(of=2)
    assert (github.states(HEAD), shown(github)) == (["failure", "pending", "failure"], ("failure", 1))


def test_a_late_start_leaves_the_verdict_and_a_new_attempt_goes_pending(github, publish):
    publish()
    for attempt, states in ((1, ["failure"]), (2, ["failure", "pending"])):
        start(github, 1, run_attempt=attempt)
        publish()
        assert github.states(HEAD) == states


def test_the_pull_request_is_found_in_one_request(github, publish):
    for number in range(100, 700):
        github.add_pull(number, "b" * 40, FORK, f"branch-{number}")
    github.add_pull(8, HEAD, "stranger/other-fork")
    publish()
    assert [comment["pull"] for comment in github.comments] == [7]
    assert (github.requests.count(("GET", "pulls")), len(github.requests)) == (1, 11)


def test_a_deleted_fork_gets_the_status_alone(github, publish):
    github.runs[1]["head_repository"] = None
    assert (publish().code, github.states(HEAD), github.comments) == (0, ["failure"], [])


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


@pytest.mark.parametrize(("covered", "last"), [(None, "success"), ("failure", "failure")])
def test_a_run_of_selected_modes_ends_its_pending_and_covers_no_verdict(
    new_run, github, publish, covered, last
):
    if covered:
        github.statuses.append(
            {"sha": HEAD, "context": "rocm-ci/unit-tests", "state": covered, "target_url": ""}
        )
    github.add_run(1, HEAD, "pull_request", FORK, status="in_progress")
    publish()
    narrowed = new_run(event="pull_request", payload=PULL_REQUEST, modes="a")
    narrowed.plan()
    narrowed.deliver(narrowed.jobs[0])
    assert narrowed.report().code == 0
    github.add_run(1, HEAD, "pull_request", FORK, conclusion="success")
    assert (publish().code, github.states(HEAD)[-2:]) == (0, ["pending", last])
    assert ["only selected tests" in comment["body"] for comment in github.comments] == [True]
