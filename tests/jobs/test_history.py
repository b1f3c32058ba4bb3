"""Over the weeks: what is new, since when, and coverage that drains away."""

import json
from datetime import date, timedelta

import pytest

from rocm_ci.results.history import History
from rocm_ci.triage.changes import Gate
from support.journals import Concluded, Ran, rules_of, write_job

WAYS = {
    "p": Ran("a.py::t"),
    "f": Ran("a.py::t", "failed", "E   AssertionError: wrong stride"),
    "g": Ran("a.py::t", "failed", "E   KeyError: 'other'"),
    "c": Ran("a.py::t", "crashed", "Fatal Python error: Segmentation fault"),
    "i": Ran("a.py::t", "error", "E   OSError: no", attempt={"phase": "import"}),
}
NEW_ONLY = Gate(fail_on="new")


def nights(tmp_path, runs, gate=NEW_ONLY, images=()):
    history = History()
    for night, tests in enumerate(runs):
        facts = {
            "commit": str(night) * 40,
            "image": dict(enumerate(images)).get(night),
            "url": "https://example.com/p",
        }
        folder = write_job(tmp_path / str(night), [Ran("ok"), *tests], **facts)
        done = Concluded(folder, history=history, gate=gate)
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
        ("fpfpf", 0),
        ("gpgpf", 1),
        ("ii", 1),
    ],
)
def test_only_the_same_cause_is_old(tmp_path, story, code):
    done = nights(tmp_path, [[WAYS[letter]] for letter in story])
    assert (done.code, "old failure" in done.console) == (code, not code)


def test_a_run_is_never_old_by_its_own_history(tmp_path):
    done = nights(tmp_path, [[WAYS["p"]], [WAYS["f"]]])
    assert Concluded(done.folder, history=History.load(done.folder), gate=NEW_ONLY).code == 1


def test_a_history_without_causes_lets_nothing_pass(tmp_path):
    stages = [{"mode": "py3.12", "stage": "unit", "tests": {"a.py::t": [1, "ff"]}}]
    (tmp_path / "history.json").write_text(json.dumps({"format": 1, "stages": stages}))
    done = Concluded(write_job(tmp_path / "now", [WAYS["f"]]), history=History.load(tmp_path), gate=NEW_ONLY)
    assert (done.code, done.results["tests"][0]["new"]) == (1, False)


def test_a_test_that_comes_and_goes_is_flaky_and_not_new(tmp_path):
    test = nights(tmp_path, [[WAYS[letter]] for letter in "pfpfpf"]).results["tests"][1]
    assert (test["new"], test["flake_rate"]) == (False, 0.4)


def test_a_cause_says_since_when_and_what_else_changed(tmp_path):
    done = nights(tmp_path, [[WAYS[letter]] for letter in "ppfff"], images=["a", "rocm:7.1", "rocm:7.2"])
    assert done.results["tests"][1]["since"] == {"last_good": "1" * 40, "first_bad": "2" * 40}
    for text in (done.console, done.read("summary.md")):
        assert (
            "rocm:7.1" in text
            and f"/compare/{'1' * 40}...{'2' * 40}" in text
            and f"--good {'1' * 40}" in text
        )


@pytest.mark.parametrize(("most", "code"), [(None, 0), (20, 0), (19, 1)])
def test_a_wave_of_skips_is_remembered(tmp_path, most, code):
    passing = [Ran(f"a.py::t{n}") for n in range(20)]
    skipping = [Ran(test.id, "skipped", attempt={"message": "no GPU plugin"}) for test in passing]
    done = nights(tmp_path, [passing, skipping, skipping], Gate(max_new_skips=most))
    assert done.code == code and "no GPU plugin" in done.results["caveats"][-1]


def test_a_wave_of_vanished_tests_is_only_a_caveat(tmp_path):
    done = nights(tmp_path, [[Ran(f"a.py::t{n}") for n in range(20)], [], []], Gate(max_new_skips=0))
    assert done.code == 0 and "20 tests from before vanished" in done.results["caveats"][-1]


@pytest.mark.parametrize(
    ("days", "code", "words"), [(-2, 1, "expired on"), (7, 0, "expires on"), (30, 0, "")]
)
def test_a_rule_expires(tmp_path, days, code, words):
    expires = date.today() + timedelta(days)
    rule = f"- {{name: k, tolerate: true, test: a.py, owner: blas-team, expires: {expires}}}"
    done = Concluded(write_job(tmp_path / "out", [WAYS["f"]], rules=rules_of(tmp_path, rule)))
    assert (done.code, done.causes, len(done.results["notices"])) == (code, {"a.py::t": "k"}, bool(words))
    assert words in done.console and "owner blas-team" in done.console


def test_the_flag_survives_a_rerun(project):
    project.write(
        {"test_a.py": "import os\ndef test_old(): assert 0\ndef test_new(): assert not os.environ.get('NEW')"}
    )
    project.cli("test", "--workers", 1, "--out", "main")
    flags = ["--workers", 1, "--history", "main", "--fail-on", "new"]
    assert project.cli("test", *flags, env={"NEW": 1}).code == 1
    assert project.cli("rerun", "rocm-ci-results", env={"NEW": 1}).code == 1
    assert project.cli("rerun", "rocm-ci-results").code == 0
