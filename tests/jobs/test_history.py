"""Over the weeks: what is new, since when, and coverage that drains away."""

import json
import re
import sys
from dataclasses import replace
from datetime import date, timedelta

import pytest

from rocm_ci.causes.rule_drafts import suggest_rule_for_flake
from rocm_ci.journal.history import History
from rocm_ci.journal.records import Attempt, Execution, StageStart
from rocm_ci.journal.stage_history import RECENT_RUNS
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobPlan
from rocm_ci.report.trends import trends
from rocm_ci.verdict.judge import judge
from support.builds import configure
from support.journals import Concluded, Ran, rules_of, write_job

WAYS = {
    "p": Ran("a.py::t"),
    "f": Ran("a.py::t", "failed", "E   AssertionError: wrong stride"),
    "g": Ran("a.py::t", "failed", "E   KeyError: 'other'"),
    "c": Ran("a.py::t", "crashed", "Fatal Python error: Segmentation fault"),
    "k": Ran("a.py::t", "failed passed", "E   AssertionError: wrong stride"),
    "n": Ran("a.py::t", ""),
    "s": Ran("a.py::t", "skipped"),
    "-": Ran("a.py::other"),
    "i": Ran("a.py::t", "error", "E   OSError: no", attempt={"phase": "import"}),
}
NEW_ONLY = {"fail-on": "new"}


def nights(tmp_path, runs, settings=NEW_ONLY, images=(), commits=(), **execution):
    history = History()
    for night, tests in enumerate(runs):
        facts = {
            "commit": str(dict(enumerate(commits)).get(night, night)) * 40,
            "image": dict(enumerate(images)).get(night),
            "url": "https://example.com/p",
        }
        stages = tests if isinstance(tests, dict) else {"unit": [Ran("ok"), *tests]}
        folder = write_job(tmp_path / str(night), stages, mode_stages=tuple(stages), **facts, **execution)
        done = Concluded(folder, history=history, settings=settings)
        history = History.load(folder)
    return done


@pytest.mark.parametrize(
    ("story", "code"),
    [
        ("f", 1),
        ("ff", 0),
        ("pff", 0),
        ("fg", 1),
        ("fc", 1),
        ("fpf", 1),
        ("fpfpf", 1),
        ("gpgpf", 1),
        ("ii", 1),
        ("kf", 1),
        ("kkf", 1),
        ("kff", 1),
        ("kfff", 0),
        ("fsf", 1),
        ("fnf", 0),
        ("f-f", 1),
        ("fpf-f", 1),
    ],
)
def test_only_the_same_cause_is_old(tmp_path, story, code):
    done = nights(tmp_path, [[WAYS[letter]] for letter in story])
    assert (done.code, "also happens at" in done.console) == (code, not code)


@pytest.mark.parametrize(
    ("base", "now", "code"), [("fp", "ff", 1), ("fp", "pf", 1), ("fg", "fg", 0), ("ps", "ps", 0)]
)
def test_tests_that_share_an_id_have_a_history_each(tmp_path, base, now, code):
    runs = [[WAYS[letter] for letter in letters] for letters in (base, now)]
    assert nights(tmp_path, runs, {**NEW_ONLY, "max-new-skips": 0}).code == code


def test_a_stage_that_the_branch_dropped_long_ago_excuses_nothing(tmp_path):
    red = {"unit": [Ran("ok")], "old": [WAYS["f"]]}
    assert nights(tmp_path, [red, *[[]] * RECENT_RUNS, red]).code == 1


def test_a_run_is_never_old_by_its_own_history(tmp_path):
    done = nights(tmp_path, [[WAYS["p"]], [WAYS["f"]]])
    assert Concluded(done.folder, history=History.load(done.folder), settings=NEW_ONLY).code == 1


def test_a_history_without_causes_lets_nothing_pass(tmp_path):
    stages = [{"mode": "py3.12", "stage": "unit", "tests": {"a.py::t": [1, "ff"]}}]
    (tmp_path / "history.json").write_text(json.dumps({"format": 1, "stages": stages}))
    done = Concluded(
        write_job(tmp_path / "now", [WAYS["f"]]), history=History.load(tmp_path), settings=NEW_ONLY
    )
    assert (done.code, done.results["tests"][0]["new"]) == (1, False)


@pytest.mark.parametrize(("commits", "rate"), [("012345", None), ("001123", 0.4)])
def test_flaky_means_that_one_commit_both_passed_and_failed(tmp_path, commits, rate):
    done = nights(tmp_path, [[WAYS[letter]] for letter in "pfpfpf"], commits=commits, edits={})
    assert (done.results["tests"][1]["new"], done.results["tests"][1].get("flake_rate")) == (True, rate)


def test_a_baseline_does_not_override_since_when(tmp_path):
    done = nights(tmp_path, [[WAYS[letter]] for letter in "pfff"])
    since = Concluded(done.folder, baseline=tmp_path / "2").results["tests"][1]["since"]
    assert since == {"last_good": "0" * 40, "first_bad": "1" * 40}


def test_a_cause_says_since_when_and_what_else_changed(tmp_path):
    done = nights(tmp_path, [[WAYS[letter]] for letter in "ppfff"], images=["a", "rocm:7.1", "rocm:7.2"])
    assert done.results["tests"][1]["since"] == {"last_good": "1" * 40, "first_bad": "2" * 40}
    for text in (done.verbose, done.read("summary.md")):
        assert (
            "rocm:7.1" in text
            and f"/compare/{'1' * 40}...{'2' * 40}" in text
            and f"--good {'1' * 40}" in text
        )


@pytest.mark.parametrize(
    ("story", "since"), [("ppfffc", (4, 5)), ("ppffcc", (3, 4)), ("pkppffff", (3, 4)), ("pfpffff", (2, 3))]
)
def test_since_when_is_of_the_present_cause(tmp_path, story, since):
    done = nights(tmp_path, [[WAYS[letter]] for letter in story])
    assert tuple(int(commit[0]) for commit in done.results["tests"][1]["since"].values()) == since
    assert f"{str(since[0]) * 7}..{str(since[1]) * 7}" in done.verbose


@pytest.mark.parametrize(("story", "tolerates"), [("kpkpf", True), ("kpkpc", False)])
def test_the_rule_for_a_flaky_test_tolerates_only_what_comes_and_goes(tmp_path, story, tolerates):
    said = {"attempt": {"message": "The kernel's stride is not the tensor's"}}
    done = nights(tmp_path, [[replace(WAYS[letter], **said)] for letter in story])
    [flake] = trends(done.report, done.report.tests)["flakiest"]
    assert ("tolerate: true" in flake["rule"]) == tolerates
    assert "tolerate" not in suggest_rule_for_flake("a.py::t", "assert 0.51 < 0.5")


PASSING = [Ran(f"a.py::t{n}") for n in range(20)]


def skipping(tests, why="no GPU plugin"):
    return [Ran(test.id, "skipped", attempt={"message": why}) for test in tests]


@pytest.mark.parametrize(
    "later",
    [
        skipping([Ran("a.py")]),
        skipping(PASSING, "known issue: no GPU plugin"),
        {"renamed": [Ran("ok"), *skipping(PASSING)]},
    ],
    ids=["a whole file", "in the words of a rule", "in a renamed stage"],
)
@pytest.mark.parametrize("by", ["history", "baseline"])
def test_new_skips_count_however_they_come(tmp_path, later, by):
    done = nights(tmp_path, [PASSING, later, later], {"max-new-skips": 19})
    if by == "baseline":
        done = Concluded(done.folder, baseline=tmp_path / "0", settings={"max-new-skips": 19})
    assert done.code == 1 and re.search("20 tests .* now skip: .*no GPU plugin", done.results["caveats"][0])


def test_a_command_that_is_named_like_a_folder_hides_no_skip(tmp_path):
    runs = [
        {"unit": tests, "tests": [Ran("tests")]}
        for tests in ([Ran("tests/a.py::t")], skipping([Ran("tests/a.py")]))
    ]
    assert "max-new-skips" in nights(tmp_path, runs, {"max-new-skips": 0}).console


def test_skips_that_are_meant_or_allowed_are_not_red(tmp_path):
    rules = rules_of(tmp_path, "- {name: k, skip: true, test: a.py}")
    for name, settings in {"a": {"rules": rules}, "b": {"may_fail": ("unit",)}}.items():
        runs = [PASSING, skipping(PASSING)]
        assert nights(tmp_path / name, runs, {"max-new-skips": 0}, **settings).code == 0


@pytest.mark.parametrize(("later", "vanished"), [({}, True), ({"renamed": PASSING}, False)])
def test_a_dropped_stage_has_vanished_unless_its_tests_moved(tmp_path, later, vanished):
    done = nights(tmp_path, [{"unit": [Ran("ok")], "gpu": PASSING}, {"unit": [Ran("ok")], **later}])
    assert ("20 tests that ran before no longer exist" in done.console) == vanished


@pytest.mark.parametrize(("most", "code"), [(None, 0), (20, 0), (19, 1)])
def test_a_wave_of_skips_is_remembered(tmp_path, most, code):
    done = nights(
        tmp_path,
        [PASSING, skipping(PASSING), skipping(PASSING)],
        {} if most is None else {"max-new-skips": most},
    )
    assert done.code == code and "no GPU plugin" in done.results["caveats"][-1]


def test_a_wave_of_vanished_tests_is_only_a_caveat(tmp_path):
    done = nights(tmp_path, [PASSING, [], []], {"max-new-skips": 0})
    assert done.code == 0 and "20 tests that ran before no longer exist" in done.results["caveats"][-1]


@pytest.mark.parametrize(
    ("days", "code", "words"), [(-2, 1, "expired on"), (7, 0, "expires on"), (30, 0, "")]
)
def test_a_rule_expires(tmp_path, days, code, words):
    expires = date.today() + timedelta(days)
    rule = f"- {{name: k, tolerate: true, test: a.py, owner: blas-team, expires: {expires}}}"
    done = Concluded(write_job(tmp_path / "out", [WAYS["f"]], rules=rules_of(tmp_path, rule)))
    assert (done.code, done.causes, len(done.results["notices"])) == (code, {"a.py::t": "k"}, bool(words))
    assert words in done.console and "owner blas-team" in done.verbose
    assert ("Green: 1 failed; none of the failures blocks" in done.console) == (done.code == 0)


def test_old_failures_are_old_to_maxfail_reruns_and_later_reports(project):
    source = """
        import os
        def test_old(): assert 0
        def test_fine(): pass
        def test_new(): assert not os.environ.get("NEW")
    """
    project.write({"test_a.py": source}).cli("test", "--workers", 1, "--out", "main")
    flags = ["--workers", 1, "--history", "main", "--fail-on", "new", "--", "--maxfail", 1]
    assert project.cli("test", *flags, env={"NEW": 1}).totals == {"failed": 1, "passed": 1, "not-run": 1}
    assert project.cli("report", "rocm-ci-results").code == 1
    done = project.cli("rerun", "rocm-ci-results")
    assert (done.code, len(done.test("test_old")["attempts"])) == (0, 1)
    assert [project.cli(command, "rocm-ci-results").code for command in ("report", "triage")] == [0, 0]


def test_a_run_that_is_red_for_its_skips_stays_so_when_reported_again(project, tmp_path):
    done = nights(tmp_path, [PASSING, skipping(PASSING)], {}, plan=JobPlan(verdict={"max-new-skips": 0}))
    assert [project.cli(command, done.folder).code for command in ("report", "triage")] == [1, 1]


@pytest.mark.parametrize(("script", "code"), [("true\nsh check.sh", 0), ("sh check.sh\ntrue", 1)])
def test_a_script_that_stopped_early_is_never_old(project, script, code):
    configure(project, {"unit": script}, fail_on="new").write({"check.sh": "echo error: old; exit 1"})
    project.cli("run", "--python", sys.executable, "--out", "main")
    assert project.cli("run", "--python", sys.executable, "--history", "main").code == code


def test_a_killed_rerun_does_not_bring_back_a_mended_failure(tmp_path):
    done = nights(tmp_path, [[WAYS[letter]] for letter in "fpn"])
    first = done.report.results.executions[0]
    killed = Journal(done.folder, Execution(first.id, "killed", continues=first.token))
    with killed.stage(StageStart("unit")):
        killed.attempt(("a.py::t", 0), Attempt("failed", log=killed.logs.save("t", WAYS["f"].log)))
    verdict = judge(done.folder)
    assert list(map(verdict.blocks, verdict.results.tests)) == [False, True]
