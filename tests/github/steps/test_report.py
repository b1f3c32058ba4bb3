import shutil

import pytest

from rocm_ci.journal.records import Attempt, Execution, StageStart
from rocm_ci.journal.writer import Journal, new_token
from support.steps import COMMIT, HEAD, PULL_REQUEST

CONFIG = ".github/rocm-ci.yml"


@pytest.fixture
def run(new_run):
    run = new_run(event="pull_request", payload=PULL_REQUEST)
    run.plan()
    return run


def reported_again(project, result):
    return project.cli("report", result.outputs["path"], "--out", "again").code


def test_green_and_its_outputs(run):
    names = [run.deliver(job).name for job in run.jobs]
    result = run.report("build=skipped build=skipped test=success test=skipped after=skipped after=")
    assert (result.code, result.outputs["verdict"], result.json("job-artifacts")) == (0, "green", names)
    assert result.json("totals")["passed"] == result.json("totals")["total"] == 2
    assert result.outputs["artifact"] == "rocm-ci+unit-tests+report-1"


def test_red_tests_explain_a_failed_job(run, github):
    run.deliver(run.jobs[0])
    run.deliver(run.jobs[1], "failed")
    result = run.report("test=failure")
    assert (result.code, result.problems, github.states(HEAD)) == (1, "", ["pending", "failure"])
    assert "ValueError" in result.summary and "ValueError" in github.comments[0]["body"]


@pytest.mark.parametrize("state", ["success", "failure", "cancelled", "skipped"])
def test_a_job_that_delivered_nothing_is_red_and_stays_so(run, github, project, state):
    run.deliver(run.jobs[0])
    result = run.report(f"test={state}")
    assert (result.code, github.states(HEAD)[-1]) == (3, "error")
    assert "b (unit) delivered no results" in result.problems
    assert result.json("totals")["not-run"] == 1
    assert reported_again(project, result) == 3


@pytest.mark.parametrize(
    "states",
    [
        "test=failure",
        "test=cancelled",
        "test=skipped",
        "test=",
        "test=success build=failure",
        "download=failure",
    ],
)
def test_a_bad_end_with_nothing_red_is_red_and_stays_so(run, project, states):
    run.deliver_all()
    result = run.report(states)
    assert result.code == 3 and "nothing in its results is red" in result.problems
    assert reported_again(project, result) == 3


@pytest.mark.parametrize("states", ["test=timed_out", "test=success test=failure"])
def test_a_matrix_ended_badly_unless_all_that_is_heard_of_it_is_good(run, states):
    run.deliver_all()
    assert run.report(states).code == 3


def test_a_red_job_explains_only_its_own_matrix(run):
    run.deliver_all("failed")
    assert "A download job failed" in run.report("test=failure download=failure").problems


def test_a_failure_that_is_allowed_explains_no_other(new_run, project):
    project.write({CONFIG: "modes: {a: {}, b: {allow-failure: true}}"})
    run = new_run()
    assert [entry["allow-failure"] for entry in run.plan().json("test")] == [False, True]
    run.deliver(run.jobs[0])
    allowed = run.report("test=success")
    assert allowed.code == 0 and "delivered no results" in allowed.problems
    run.attempt = 2
    assert run.report("test=failure").code == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"partial": "another image"}, "is partial"), ({"commit": "d" * 40}, "tested ddd")],
)
def test_results_of_something_else_are_no_verdict(run, fields, message):
    run.deliver(run.jobs[0])
    run.deliver(run.jobs[1], **fields)
    result = run.report()
    assert result.code == 3 and message in result.problems


@pytest.mark.parametrize("content", ["", "not a journal\n", "ITS SIBLING'S"])
def test_an_artifact_that_is_not_the_jobs_own_counts_as_missing(run, content):
    sibling, folder = map(run.deliver, run.jobs)
    (folder / "journal.jsonl").write_text(
        content.replace("ITS SIBLING'S", (sibling / "journal.jsonl").read_text())
    )
    assert "b (unit) delivered no results" in run.report().problems


def test_a_missing_shard_is_unsound(new_run):
    run = new_run(shards=2)
    run.plan()
    for job in run.jobs[1:]:
        run.deliver(job)
    result = run.report()
    assert result.code == 3 and "a (unit, shard 1/2) delivered no results" in result.problems


def test_each_jobs_newest_attempt_counts_beside_the_jobs_not_rerun(run):
    run.deliver(run.jobs[0])
    for run.attempt, outcome in [(1, "failed"), (9, "failed"), (10, "passed")]:
        run.deliver(run.jobs[1], outcome)
    result = run.report()
    assert (result.code, result.json("totals")["total"]) == (0, 2)


def test_rerunning_all_jobs_disowns_the_older_artifacts(run):
    run.deliver_all()
    run.attempt = 2
    run.plan()
    run.deliver(run.jobs[0])
    assert "b (unit) delivered no results" in run.report().problems


@pytest.mark.parametrize(
    ("event", "states"), [("push", ["error"]), ("workflow_dispatch", []), ("pull_request_target", [])]
)
def test_a_failed_plan_is_red(new_run, project, github, event, states):
    project.write({CONFIG: "mode: a"})
    run = new_run(event=event)
    assert run.plan().code == 2
    result = run.report("test=skipped")
    assert result.code == 3 and "The plan job failed" in result.summary
    assert github.states(COMMIT) == states


def test_a_plan_that_github_dropped_is_red(run):
    run.planned.outputs.clear()
    result = run.report("test=skipped")
    assert result.code == 3 and "The plan did not arrive" in result.problems


def test_read_permission_alone_is_enough(new_run, github):
    github.permissions.clear()
    run = new_run(event="pull_request", payload=PULL_REQUEST)
    assert run.plan().code == 0
    run.deliver_all()
    result = run.report()
    assert result.code == 0 and result.log.count("::notice::") == 2 and "::error" not in result.log


def test_alone_a_job_that_failed_is_unsound_beside_green_results(run):
    run.deliver_all()
    run.new_job()
    run.download("*job*")
    assert run.step("report", job_results="test=failure").code == 3


def test_alone_a_missing_shard_is_unsound(new_run):
    run = new_run(shards=2, modes="a")
    run.plan()
    run.deliver(run.jobs[0])
    run.new_job()
    run.download("*job*")
    result = run.step("report")
    assert result.code == 3 and "shard" in result.problems


def test_alone_it_merges_what_it_finds_and_posts_nothing(run, github):
    run.new_job()
    assert "No results were found" in run.step("report").problems
    run.new_job()
    assert run.step("report").code == 3
    run.deliver(run.jobs[0], "crashed")
    run.new_job()
    run.download("*job*")
    assert run.step("report").code == 1
    assert github.states(HEAD) == ["pending"]


@pytest.mark.parametrize(
    ("event", "ref", "saved"),
    [
        ("push", "refs/heads/main", True),
        ("schedule", "refs/heads/main", True),
        ("push", "refs/heads/release", True),
        ("push", "refs/tags/main", False),
        ("pull_request", "refs/heads/main", False),
        ("workflow_dispatch", "refs/heads/main", False),
        ("merge_group", "refs/heads/gh-readonly-queue/main/pr-7", False),
    ],
)
def test_only_a_branchs_own_runs_save_its_history(new_run, project, event, ref, saved):
    run = new_run(event=event)
    run.ref = ref
    run.plan()
    run.deliver(run.jobs[0])
    key = run.report().outputs["history-key"]
    assert (bool(key), "+release+" in key) == (saved, ref.endswith("release"))
    assert (project.path / ".rocm-ci-history/history.json").exists() == saved


@pytest.mark.parametrize(("newest", "saved"), [("", True), ("4-2", False), ("5-1", True), ("10-1", False)])
def test_a_history_never_covers_one_that_it_lacks(new_run, newest, saved):
    run = new_run(5)
    run.plan()
    run.deliver_all()
    assert bool(run.report(newest_history=f"rocm-ci+history-{newest}").outputs["history-key"]) == saved


@pytest.mark.parametrize(("event", "keys"), [("push", 1), ("workflow_dispatch", 2)])
def test_only_a_dispatch_falls_back_to_the_default_branchs_history(new_run, event, keys):
    run = new_run(event=event)
    run.ref = "refs/heads/release"
    run.new_job()
    prefixes = run.step("resolve").outputs["history-keys"].splitlines()
    assert ["release" in prefix for prefix in prefixes] == [True, True, False, False][: 2 * keys]


def test_the_saved_history_tells_a_pull_requests_new_failures(new_run, project):
    main = new_run()
    main.plan()
    main.deliver_all()
    main.report()
    summaries = []
    for number in (2, 3):
        pull = new_run(number=number, event="pull_request", payload=PULL_REQUEST)
        pull.plan()
        pull.deliver_all("failed")
        result = pull.report("test=failure")
        assert result.code == 1
        summaries.append(result.summary.lower())
        project.write({".rocm-ci-history/history.json": "{damaged"})
    assert summaries[0].count("new") > summaries[1].count("new")


def test_the_comment_links_to_each_red_jobs_log_and_offers_no_rule(new_run, github):
    run = new_run(event="pull_request", payload=PULL_REQUEST)
    run.plan()
    run.deliver(run.jobs[0])
    run.deliver(run.jobs[1], "failed")
    github.jobs = [{"name": f"ci / {mode} (unit)", "html_url": f"https://x.example/{mode}"} for mode in "ab"]
    run.report("test=failure")
    body = github.comments[0]["body"]
    assert "(https://x.example/b)" in body and "x.example/a" not in body
    assert "Re-run failed jobs" in body and "tolerate" not in body


def deliver_failures(run, count, log_size=0):
    run.deliver(run.jobs[0])
    folder = run.deliver(run.jobs[1])
    shutil.rmtree(folder)
    folder.mkdir()
    job = Execution(run.jobs[1], new_token("b"), repository="/__w/widget", directory="/__w/widget/sub")
    journal = Journal(folder, job)
    with journal.stage(StageStart("unit")):
        for number in range(count):
            name = "".join(chr(ord("g") + int(digit)) for digit in str(number))
            message = f"{name}Error: ::set-output name=a::b ##[group]{'é' * log_size}"
            log = journal.logs.save("log", f"::stop-commands::x\n{message}\n" * 10)
            place = ("../tests/test_a.py", 12) if number == 0 else ("/usr/lib/x.py", 1)
            journal.attempt(
                (f"::error::{name}", 0), Attempt("failed", message=message, log=log, location=place)
            )
    journal.end()


def test_annotations_point_at_the_failing_line_and_nothing_else_is_a_command(run):
    deliver_failures(run, 2)
    log = run.report("test=failure").log
    inside, outside = [line for line in log.splitlines() if line.lstrip().startswith("::") or "##[" in line]
    assert inside.startswith("::error file=tests/test_a.py,line=12,title=")
    assert outside.startswith("::error title=") and "##[" not in log


@pytest.mark.full
def test_many_causes_stay_within_githubs_limits(run, github):
    deliver_failures(run, 600, log_size=300)
    result = run.report("test=failure")
    assert sum(line.startswith("::error") for line in result.log.splitlines()) == 10
    assert 65_536 < len(result.summary.encode()) <= 2**20
    assert len(github.comments) == 1 and github.states(HEAD)[-1] == "failure"
