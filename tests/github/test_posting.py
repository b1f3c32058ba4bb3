import random

import pytest

from rocm_ci.github.posting import Poster
from support.fake_github import Answer

HEAD = "a" * 40


@pytest.fixture
def poster(github, api):
    github.add_pull(7, HEAD)

    def make(run=1, attempt=1, name="unit-tests", workflow="ci.yml"):
        return Poster(
            api, name, HEAD, f"https://x.invalid/actions/runs/{run}/attempts/{attempt}?workflow={workflow}"
        )

    return make


def test_a_status_fits_githubs_limits(github, poster):
    poster().status("failure", "😀 long\nline " * 50)
    assert github.states(HEAD) == ["failure"]


@pytest.mark.parametrize(("older", "newer"), [((9, 5), (10, 1)), ((10, 1), (10, 2))])
def test_an_older_run_never_overwrites_a_newer_one(github, poster, older, newer):
    poster(*newer).status("pending", "")
    poster(*newer).comment(7, "newer")
    poster(*older).status("success", "")
    poster(*older).comment(7, "older")
    assert github.states(HEAD) == ["pending"]
    assert ["newer" in comment["body"] for comment in github.comments] == [True]


def cross(github, *others):
    """Lets each of the others post just before one of our writes arrives."""
    waiting = list(others)

    def before(method, path):
        if method == "POST" and waiting:
            github.before = lambda method, path: None
            waiting.pop(0)()
            github.before = before

    github.before = before


def test_a_newer_run_that_posts_in_between_has_the_last_word(github, poster):
    cross(github, lambda: poster(2).status("failure", "newer"))
    poster(1).status("success", "older")
    assert github.states(HEAD) == ["failure", "success", "failure"]


def test_a_late_pending_leaves_its_own_verdict_but_a_new_attempt_goes_pending(github, poster):
    poster().status("failure", "")
    poster().status("pending", "")
    assert github.states(HEAD) == ["failure"]
    poster(attempt=2).status("pending", "")
    assert github.states(HEAD) == ["failure", "pending"]


def test_a_pending_that_crosses_its_own_verdict_puts_it_back(github, poster):
    cross(github, lambda: poster().status("failure", "2 failed"))
    poster().status("pending", "")
    assert github.states(HEAD) == ["failure", "pending", "failure"]
    assert github.statuses[-1] == github.statuses[0]


def test_a_repair_that_crosses_a_verdict_is_repaired_too(github, poster):
    cross(github, lambda: poster(2).status("pending", ""), lambda: poster(2).status("failure", ""))
    poster(1).status("success", "")
    assert github.states(HEAD) == ["pending", "success", "failure", "pending", "failure"]


@pytest.mark.parametrize("context", ["ROCM-CI/Unit-Tests", "another"])
def test_a_status_takes_three_requests_however_many_the_commit_has(github, poster, context):
    github.statuses += [{"sha": HEAD, "context": context, "state": "pending"}] * 900
    poster().status("success", "")
    assert github.states(HEAD) == ["success"]
    assert [path.replace(HEAD, "SHA") for _, path in github.requests] == [
        "commits/SHA/status",
        "statuses/SHA",
        "commits/SHA/statuses",
    ]


def test_a_newer_verdict_is_found_among_many_contexts_in_any_case(github, poster):
    github.statuses += [{"sha": HEAD, "context": f"c{number}", "state": "success"} for number in range(150)]
    poster(2, name="Unit-Tests").status("failure", "")
    poster(1).status("success", "")
    assert github.states(HEAD) == []


@pytest.mark.parametrize("seed", range(20))
def test_the_status_is_never_green_while_another_workflow_is_red_or_running(github, poster, seed):
    rng, runs = random.Random(seed), [poster(number, workflow=f"{number}.yml") for number in (1, 2, 3)]
    verdicts = [rng.choice(["success", "success", "failure"]) for _ in runs]
    cross(github, lambda: runs[1].status("pending", ""))
    for run in runs[::2]:
        run.status("pending", "")
    for number in rng.sample(range(3), 3):
        runs[number].status(verdicts[number], "")
        runs[number].comment(7, "")
    *before, last = github.states(HEAD)
    assert "success" not in before and last == min(verdicts) and len(github.comments) == 3
    assert [github.states(HEAD, f"rocm-ci/unit-tests ({n}.yml)")[-1] for n in (1, 2, 3)] == verdicts


def test_each_call_keeps_one_comment_up_to_date(github, poster):
    github.comments += [
        {"id": number, "pull": 7, "user": {"type": "User"}, "body": "hm"} for number in range(120)
    ]
    for run, name in enumerate(["unit", "unit-tests", "unit", "unit-tests"], 1):
        poster(run, name=name).comment(7, f"words of run {run}")
    assert [comment["body"].splitlines()[1] for comment in github.comments[120:]] == [
        "words of run 3",
        "words of run 4",
    ]


def test_a_persons_copy_of_the_comment_is_left_alone(github, poster):
    poster(99).comment(7, "copied")
    github.comments[0]["user"] = {"type": "User"}
    poster(1).comment(7, "ours")
    assert [comment["body"].splitlines()[1] for comment in github.comments] == ["copied", "ours"]


def test_no_comment_about_a_commit_that_is_no_longer_the_head(github, poster):
    github.add_pull(7, "b" * 40)
    poster().comment(7, "stale")
    assert github.comments == []


def test_a_long_comment_is_cut_to_fit(github, poster):
    poster().comment(7, "é" * 100_000)
    assert len(github.comments) == 1


def test_a_missing_permission_is_a_notice_that_names_it(github, poster, capsys):
    github.permissions.clear()
    poster().status("success", "")
    poster().comment(7, "")
    status, comment = capsys.readouterr().out.splitlines()
    assert status.startswith("::notice::") and "`statuses: write`" in status
    assert comment.startswith("::notice::") and "`pull-requests: write`" in comment


def test_an_outage_is_a_warning(github, poster, capsys):
    def down(method, path):
        raise Answer(503, {})

    github.before = down
    poster().status("success", "")
    assert capsys.readouterr().out.startswith("::warning::rocm-ci could not post the status")
