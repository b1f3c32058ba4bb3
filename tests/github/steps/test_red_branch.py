"""The issue of a red branch, through the plan and report steps against the loopback GitHub."""

import hashlib
import json
import random
import re
import shutil
from dataclasses import asdict
from datetime import datetime, timedelta, timezone

import pytest

from rocm_ci.github import issue
from rocm_ci.journal.records import Attempt, Commit, Deselected, Execution, ListedTest, StageStart
from rocm_ci.journal.writer import Journal, new_token
from rocm_ci.plan import KnownIssue, LeftOut, Traits
from support.builds import OUR_VERSION
from support.fake_github import Answer
from support.repositories import commit
from support.steps import COMMIT, PULL_REQUEST

CONFIG = ".github/rocm-ci.yml"
# Each mode has a job, and a run leaves out the modes that it is given no tests for.
SETTINGS = "modes: {quick: {}, slow: {}}\nstages: {unit: {pytest: tests}}\n"
A, B, FINE = "test_a.py::test_a", "test_b.py::test_b", "test_c.py::test_fine"
NO, KEY = "ValueError: no", "KeyError: 'key'"
OUTCOMES = {
    "pass": ["passed"],
    "skip": ["skipped"],
    "xfail": ["xfailed"],
    "unrun": [],
    "flaky": ["failed", "passed"],
}


class Branch:
    """A test's fate is a key of OUTCOMES, "deselected", or the message with which it fails."""

    def __init__(self, new_run, github):
        self.new_run, self.github, self.runs, self.keeps_history = new_run, github, 0, False
        self.sha = COMMIT

    def plan(self, event="schedule", payload=None, ref="refs/heads/main", workflow="ci.yml", **settings):
        self.runs += 1
        run = self.new_run(self.runs, event, payload, **{"red_branch_issue": True, **settings})
        run.ref, run.workflow, run.sha = ref, workflow, self.sha
        run.plan()
        return run

    def finish(self, run, results="test=success", facts=None, **modes):
        record = run.planned.json("record")
        out = [job for job in record["jobs"] if job["id"]["mode"] not in modes]
        record["left_out"] = [asdict(LeftOut(job["id"]["mode"], "unit", "of `when`")) for job in out]
        record["jobs"] = [job for job in record["jobs"] if job not in out]
        run.planned.outputs["record"] = json.dumps(record)
        for job in run.jobs:
            if modes[job.mode] is not None:
                self._deliver(run, job, {FINE: "pass", **modes[job.mode]}, facts or {})
        result = run.report(results)
        self.github.runs[run.number]["head_branch"] = "main"
        if self.keeps_history and run.jobs:
            run.upload(result.outputs["history-artifact"], result.outputs["history-path"])
        else:
            run.lose("*+report-*")
            shutil.rmtree(run.project.path / ".rocm-ci-history", ignore_errors=True)
        return result

    def night(self, slow, quick=None, **facts):
        return self.finish(self.plan(), facts=facts, quick=quick or {}, slow=slow)

    def push(self, quick=None):
        return self.finish(self.plan("push"), quick=quick or {})

    def _deliver(self, run, job, fates, facts):
        job = type(job)(job.name, job.mode, job.stages, job.shard, run.attempt)
        folder = self.github.store / str(run.number) / job.artifact / job.artifact
        folder.mkdir(parents=True)
        facts = {"commit": run.sha, "plan": {"mode": job.mode}, "serial": run.number, **facts}
        journal = Journal(folder, Execution(job, new_token(job.mode), **facts))
        with journal.stage(StageStart("unit", traits=Traits(lists=True))):
            journal.write(Deselected([name for name, fate in fates.items() if fate == "deselected"]))
            for name, fate in fates.items():
                if fate != "deselected":
                    kind = "test" if "::" in name else "file"
                    journal.select((name.partition("::")[0], [ListedTest(name, kind=kind)]))
                    for outcome in OUTCOMES.get(fate, ["failed"]):
                        journal.attempt((name, 0), Attempt(outcome, message=fate))
        journal.end()

    @property
    def issue(self):
        [only] = self.github.issues.values()
        return only

    @property
    def text(self):
        return self.issue["body"].partition("\n")[2]

    @property
    def seen(self):
        """The issue's state, and how many comments there are."""
        return self.issue["state"], len(self.github.comments)


@pytest.fixture
def main(new_run, project, github):
    project.write({CONFIG: SETTINGS})
    return Branch(new_run, github)


def test_a_cause_keeps_the_date_and_the_commit_of_its_first_night(main):
    began = datetime.now(timezone.utc) - timedelta(days=3, hours=1)
    main.night({A: NO}, started=began.timestamp())
    main.sha = "f" * 40
    main.night({A: NO})
    assert f"Since {began.date()} (3 days), first seen at {COMMIT[:7]}" in main.text


def test_it_opens_tells_of_each_new_cause_once_closes_and_reopens(main, github):
    main.night({A: "pass"})
    assert not github.issues
    assert main.night({A: NO}).code == 1
    assert (main.seen, main.issue["title"]) == (("open", 0), "main is red (ci.yml, unit-tests)")
    main.night({A: NO, B: NO})
    assert main.seen == ("open", 0) and "2 tests" in main.text
    main.night({A: NO, B: KEY}, {A: "TypeError: bad"})
    assert main.seen == ("open", 1) and "2 new causes" in github.comments[0]["body"]
    assert "ValueError" not in github.comments[0]["body"] and "failing in another way" in main.text
    main.night({A: "pass", B: "flaky"})
    assert (main.seen, main.issue["state_reason"]) == (("closed", 1), "completed")
    main.night({A: NO})
    assert main.seen == ("open", 2)


def test_other_numbers_in_a_message_are_no_new_cause(main):
    main.night({A: "ValueError: 17 of 200 differ at 0x7f001234"})
    main.night({A: "ValueError: 19 of 200 differ at 0x7f00ffff"})
    assert main.seen == ("open", 0) and "1 open cause " in main.text


@pytest.mark.parametrize(
    ("slow", "words"),
    [
        ({A: "skip"}, "now skipped"),
        ({A: "xfail"}, "now expected to fail"),
        ({A: "unrun"}, "now not run"),
        ({A: "deselected"}, "now not run"),
        ({"test_a.py": "skip"}, "now not run"),
        (None, "delivered no results"),
    ],
)
def test_a_test_that_did_not_pass_keeps_it_open_until_it_is_gone(main, slow, words):
    main.night({A: NO})
    main.night(slow)
    assert main.issue["state"] == "open" and words in main.text and A in main.text
    main.night({"test_other.py": "skip", B: "skip"})
    assert main.issue["state"] == "closed"


@pytest.mark.parametrize(
    "facts", [{"allow_failure": True}, {"rules": [KnownIssue("old", "tolerate", {"test": [A]})]}]
)
def test_a_failure_that_is_let_be_opens_nothing_and_closes_nothing(main, github, facts):
    main.night({A: NO}, **facts)
    assert not github.issues
    main.night({A: NO})
    assert main.night({A: NO}, **facts).code == 0
    assert main.seen == ("open", 0) and re.search("now (tolerated|allowed to fail)", main.text)
    main.issue["state"] = "closed"  # By hand.
    main.night({A: NO}, **facts)
    assert main.seen == ("closed", 0)


def test_a_push_that_leaves_the_red_stage_out_changes_nothing(main):
    rules = [
        KnownIssue("named", "report", {"test": [A]}, "https://bugs.example/1", "@gpu-team"),
        KnownIssue("idle", "tolerate", {"test": ["nothing.py"]}),
        KnownIssue("outlived", "report", {"test": ["nothing.py"]}, owner="ann", expires="2020-01-01"),
    ]
    main.keeps_history = True
    main.night({A: "pass", B: "flaky"}, rules=rules)
    main.night({A: NO, B: "pass"}, rules=rules)
    before = main.text.partition("---")[0]
    assert re.search(
        r"owner `@gpu-team`.*flaky in 1 of 2 runs.*`outlived` expired.*match\n- `idle`\n\n$", before, re.S
    )
    assert main.finish(main.plan("push"), facts={"rules": rules}, quick={A: "pass"}).code == 0
    assert main.seen == ("open", 0) and main.text.partition("---")[0] == before
    main.finish(main.plan("push"), "test=skipped")  # It has no jobs at all.
    assert main.seen == ("open", 0) and main.text.partition("---")[0] == before


@pytest.mark.parametrize("inputs", [{"modes": "quick"}, {"pytest_args": "tests/few"}])
def test_a_test_is_not_gone_because_a_push_has_other_inputs(main, inputs):
    main.night({A: NO})
    main.finish(main.plan("push", **inputs), quick={}, slow={})
    assert main.seen == ("open", 0)


def test_a_test_is_not_gone_because_another_schedule_has_other_inputs(main):
    main.finish(main.plan(payload={"schedule": "0 0 * * 0"}), quick={}, slow={A: NO})
    main.finish(main.plan(payload={"schedule": "0 3 * * *"}, pytest_args="tests/few"), quick={}, slow={})
    assert main.seen == ("open", 0)


def test_a_mode_that_the_config_has_lost_is_gone(main, project):
    main.night({A: NO})
    project.write({CONFIG: SETTINGS.replace(", slow: {}", "")})
    main.push()
    assert main.seen == ("closed", 0)


def test_an_older_run_speaks_only_for_stages_that_no_newer_one_ran(main):
    main.push({A: NO})
    night, old = main.plan(), main.plan("push")
    main.push({A: "pass"})
    main.finish(old, quick={A: NO})
    assert main.seen == ("closed", 0)
    main.finish(night, quick={A: NO}, slow={B: KEY})
    assert main.seen == ("open", 1) and "ValueError" not in main.text
    main.push({A: NO})
    old.attempt = 2
    main.finish(old, quick={A: "pass"})
    night.attempt = 2
    main.finish(night, quick={A: "pass"}, slow={B: "pass"})
    assert main.seen == ("open", 2) and "ValueError" in main.text and "KeyError" not in main.text


def test_a_write_that_another_run_covers_is_made_again(main, github):
    main.night({A: NO})
    stale, patches = dict(main.issue), []

    def cover(method, path):
        patches.extend([path] * (method == "PATCH"))
        if (method, len(patches)) == ("GET", 1):
            main.issue.update(stale)

    github.before = cover
    main.night({A: NO, B: KEY})
    assert (main.seen, len(patches)) == (("open", 1), 2) and "KeyError" in main.text


def test_of_two_issues_that_are_opened_at_once_the_first_stays(main, github):
    main.night({A: NO})
    first = github.issues.pop(100)
    github.before = lambda *request: request == ("POST", "issues") and github.issues.update({100: first})
    main.finish(main.plan("push"), quick={B: KEY})
    assert [one["state"] for one in github.issues.values()] == ["open", "closed"]
    assert "ValueError" in first["body"] and "KeyError" in first["body"]


def test_runs_that_are_red_without_a_failing_test(main, project):
    project.write({CONFIG: "stages: 7"})
    for _ in range(2):
        main.plan().report()
        assert main.seen == ("open", 0) and "The plan job failed" in main.text
    project.write({CONFIG: SETTINGS})
    main.finish(main.plan(), "test=cancelled", quick={}, slow=None)
    assert main.seen == ("open", 1) and "delivered no results" in main.text and "plan job" not in main.text
    main.push()
    assert main.seen == ("open", 1)
    main.night({A: "skip"})
    assert main.seen == ("closed", 1)


def test_a_failed_build_is_listed_until_its_stages_have_run_or_lack_gpus(main, project):
    stages = {"unit": {"run": "true", "gpus": 0}, "many": {"run": "x", "gpus": 8, "too-few-gpus": "skip"}}
    for build, state in [("exit 1", "open"), ("true", "closed")]:
        config = {"build": build, "require-gpus": False, "python": OUR_VERSION, "stages": stages}
        main.sha = commit(project, {CONFIG: json.dumps(config)})
        run = main.plan()
        code = run.execute(run.planned.json("test")[0]).code
        run.report("test=failure" if code else "test=success")
        assert main.seen == (state, 0) and ("The build" in main.text) == bool(code), main.text


def test_a_cancelled_push_tells_only_of_what_failed(main, github):
    main.finish(main.plan("push"), "test=cancelled", quick={A: "unrun"}, slow=None)
    assert not github.issues
    main.finish(main.plan("push"), "test=cancelled", quick={A: NO, B: "unrun"}, slow=None)
    assert "1 open cause " in main.text


def test_each_workflow_call_and_branch_has_its_own_and_no_look_alike_counts(main, github):
    main.night({A: NO})
    body = github.issues.pop(100)["body"]
    github.add_issue(body, {"login": "stranger", "type": "User"}, ["rocm-ci"])
    github.add_issue(body, labels=["rocm-ci"], pull_request={})
    github.add_issue(None, labels=["rocm-ci"])
    for _ in range(2):
        for call in ({}, {"workflow": "other.yml"}, {"name": "other"}, {"ref": "refs/heads/@x#1"}):
            main.finish(main.plan("push", **call), quick={A: NO})
        github.issues[103]["labels"] = []
    assert [one["body"] for one in github.issues.values()][:2] == [body, body]
    assert (len(github.issues), github.comments) == (7, []) and github.issues[106]["title"].startswith("-x-1")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"event": "pull_request", "payload": PULL_REQUEST}, "only a branch's pushes"),
        ({"event": "workflow_dispatch"}, "only a branch's pushes"),
        ({"event": "push", "ref": "refs/tags/v1"}, "only a branch's pushes"),
        ({"tests": A}, "only selected tests"),
        ({"red_branch_issue": "perhaps"}, "Write true or false"),
        ({"payload": {"repository": {"has_issues": False}}}, "issues turned off"),
        ({"red_branch_issue": False}, None),
    ],
)
def test_where_it_has_no_effect_that_is_said(main, github, call, words):
    log = main.finish(main.plan(**call), quick={A: NO}, slow={}).log
    assert not any(path == "issues" for _, path in github.requests)
    assert re.search(f"red-branch-issue has no effect.*{words}", log) if words else "red-branch" not in log


def test_failing_to_post_is_named_and_fails_nothing(main, github):
    github.has_issues = False
    assert "issues turned off" in main.night({A: NO}).log
    github.has_issues = True
    main.night({A: NO})
    github.permissions.remove("issues")
    result = main.night({A: "pass"})
    assert (
        result.code == 0
        and "::warning::red-branch-issue has no effect: the token lacks `issues" in result.log
    )
    github.permissions.add("issues")

    def refuse(method, path):
        if path.endswith("/comments"):
            raise Answer(502)

    github.before = refuse
    assert "could not write the branch's issue" in main.night({B: KEY}).log
    github.before = lambda *_: None
    main.night({B: KEY})
    assert main.seen == ("open", 1)


def test_the_input_is_in_no_digest(main):
    on, off = main.plan().planned, main.plan(red_branch_issue=False).planned
    assert (on.json("record")["jobs"], on.json("test")) == (off.json("record")["jobs"], off.json("test"))


def test_a_damaged_memory_closes_only_once_every_stage_has_passed(main):
    main.night({A: NO})
    main.issue["body"] = main.issue["body"][:60]
    main.push()
    assert main.seen == ("open", 0) and "cannot be read" in main.text
    main.night({A: "pass"})
    assert main.seen == ("closed", 0)


def test_text_stays_text(main, github):
    nasty = "@octocat #12 a/b#3 GH-4 `x` <!-- rocm-ci-red-branch 0 --> </code> https://evil.example [a](b)"
    rules = [KnownIssue(nasty, "report", {"test": [B]}, owner=nasty, expires="2020-01-01")]
    main.keeps_history = True
    main.night({B: "pass"}, {A: NO})
    main.sha, about = "d" * 40, Commit(f"Subject {nasty}", "@ann", (COMMIT[:12],))
    main.night(
        {f"{A}[{nasty}\n]": f"ValueError: {nasty}", B: KEY, "t.py::@a #1": NO},
        rules=rules,
        about_commit=about,
    )
    for text in (main.text, github.comments[0]["body"]):
        outside = re.sub(r"<code>[^<`]*</code>|`[^`\n]*`|\(https://github\.example/[\w/]*\)", "", text)
        assert "It broke in ddddddd by `@ann" in text
        assert not re.search(r"@|#\d|GH-|<|https|`", outside), outside


def many(size, fate):
    return {f"t.py::test[{hashlib.sha1(bytes(str(n), 'ascii')).hexdigest()}]": fate for n in range(size)}


@pytest.mark.parametrize("keeps_history", [False, True])
@pytest.mark.parametrize("size", [1500, pytest.param(50_000, marks=pytest.mark.full)])
def test_a_cause_with_too_many_tests_to_name(main, size, keeps_history):
    main.keeps_history = keeps_history
    main.night({**many(size, NO), B: "skip"})
    assert f"{size:,} tests" in main.text and not issue.unpack(main.issue["body"]).causes[0].waiting[0].tests
    if keeps_history:  # Without one, a further skip could be any of them.
        main.night({**many(size, "pass"), **many(1, "skip"), A: "skip", B: "skip"})
        assert main.seen == ("open", 0) and "1 test is now skipped" in main.text
    main.night({**many(size, "pass"), B: "skip"})
    assert main.seen == ("closed", 0)


def test_too_many_tests_to_name_stay_open_when_they_skip_and_the_history_is_lost(main):
    main.night(many(1500, NO))
    for fates in (many(1500, "skip"), many(1500, "skip"), {"t.py": "skip"}, many(1, "skip")):
        main.night(fates)
        assert main.seen == ("open", 0)


def test_too_many_tests_to_name_wait_for_their_own_tolerated_failures_and_no_others(main):
    other, own = (KnownIssue(name, "tolerate", {"test": [name]}) for name in (B, "t.py"))
    main.night({**many(1500, NO), B: KEY}, rules=[other])
    for _ in range(2):
        main.night({**many(1500, NO), B: KEY}, rules=[other, own])
        assert main.seen == ("open", 0)
    main.night({**many(1500, "pass"), B: KEY}, rules=[other])
    assert main.seen == ("closed", 0)


def test_hundreds_of_causes_fit_and_are_told_once(main):
    letters = str.maketrans("0123456789", "ghijklmnop")
    fates = {name: f"E{name[11:40].translate(letters)}Error: no" for name in many(200, "")}
    main.night({A: NO})
    for _ in range(2):
        main.night(fates)
        assert main.seen == ("open", 1) and "Further causes" in main.text
    main.night({**many(200, "pass"), list(fates)[150]: "skip"})
    assert main.seen == ("open", 1)
    main.night(many(200, "pass"))
    assert main.seen == ("closed", 1)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 30))])
@pytest.mark.parametrize("has_room", [True, False])
def test_nights_and_pushes_against_a_model(main, github, monkeypatch, seed, has_room):
    if not has_room:  # For the names of tests. The issue may then close later, but never sooner.
        monkeypatch.setattr(issue, "MEMORY_LIMIT", 0)
    rng, listed, ran, flying = random.Random(seed), set(), {}, []  # `listed` has causes, modes and tests.
    for _ in range(14):
        main.keeps_history = rng.random() < 0.7
        while len(flying) < rng.choice([1, 1, 3]):
            flying.append(main.plan(rng.choice(["push", "schedule"])))
        run = flying.pop(rng.randrange(len(flying)))
        fates = ["pass"] * 6 + [NO, KEY, "skip", "deselected", "gone"]
        modes = ["quick", "slow"] if run.event == "schedule" else [rng.choice(["quick", "slow"])]
        drawn = {mode: {name: rng.choice(fates) for name in (A, B)} for mode in modes}
        known, existed, comments = {cause for cause, *_ in listed}, bool(github.issues), len(github.comments)
        main.finish(run, **{mode: {k: v for k, v in drawn[mode].items() if v != "gone"} for mode in modes})
        for mode in (mode for mode in modes if ran.get(mode, 0) < run.number):
            for name, fate in drawn[mode].items():
                if fate in ("pass", "gone"):
                    listed -= {(cause, mode, name) for cause in (NO, KEY)}
                elif fate in (NO, KEY):
                    listed.add((fate, mode, name))
            if github.issues:
                ran[mode] = run.number
        causes = {cause for cause, *_ in listed}
        assert not listed or main.issue["state"] == "open"
        if not has_room:
            continue
        assert [one["state"] for one in github.issues.values()] == (
            ["open"] if listed else ["closed"] * existed
        )
        assert len(github.comments) - comments == bool(existed and causes - known)
        assert not listed or {cause for cause in (NO, KEY) if cause.split(":")[0] in main.text} == causes
