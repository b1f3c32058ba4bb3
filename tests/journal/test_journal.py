"""The journal, the folder around it, and the history."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.cli.main import main
from rocm_ci.errors import ExitCode, UsageError
from rocm_ci.journal import history as history_module
from rocm_ci.journal import logs
from rocm_ci.journal.folder import claim
from rocm_ci.journal.history import History
from rocm_ci.journal.merge import merge
from rocm_ci.journal.model import final_outcome
from rocm_ci.journal.past_run import PastRun
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import (
    FAILURES,
    OUTCOMES,
    Attempt,
    Execution,
    Finding,
    GpuTime,
    ListedTest,
    StageStart,
)
from rocm_ci.journal.writer import Journal, new_token
from rocm_ci.plan import JobId, JobPlan, KnownIssue, Stage
from rocm_ci.text import Scrubber, clip, decode, decode_leniently, decode_saved, printable
from rocm_ci.verdict.judge import judge
from rocm_ci.words import slug
from support.journals import Concluded, Ran, write_job


def write(folder, outcomes=("passed", "failed"), attempt=1, scrub=None, text="log"):
    folder.mkdir(exist_ok=True)
    journal = Journal(folder, Execution(JobId("n", "m", ("s",), attempt=attempt), new_token("m")), scrub)
    with journal.stage(StageStart("s")):
        journal.select(("t.py", [ListedTest(f"t{n}", 0, n) for n in range(len(outcomes))]))
        for n, outcome in enumerate(outcomes):
            log = journal.logs.save(f"t{n}", text)
            journal.attempt((f"t{n}", 0), Attempt(outcome, 0.5, message=text, log=log, location=("t.py", 1)))
        journal.finding(("t0", 0), Finding("reproducible", text, neighbours=("t1",)))
        journal.write(GpuTime({"tests": 1.0}))
        journal.note(text)
    journal.end()
    return folder / "journal.jsonl"


def test_a_journal_cut_anywhere_is_never_green(tmp_path):
    path = write(tmp_path, ["passed", "passed"])
    whole = path.read_bytes()
    assert judge(tmp_path).status == "green"
    for size in range(len(whole) - 1):
        path.write_bytes(whole[:size])
        assert judge(tmp_path).status == "unsound"


def test_a_damaged_line_is_named(tmp_path):
    path = write(tmp_path, ["passed", "passed"])
    path.write_text(path.read_text().replace('{"event":"notice"', "{"))
    [problem] = judge(tmp_path).problems
    assert "journal.jsonl:8" in problem.message
    assert problem.severity == "unsound"


def damaged(value, draw):
    """The same JSON with one part replaced."""
    if isinstance(value, dict | list) and value and draw.random() < 0.85:
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = damaged(value[key], draw)
        return value
    return draw.choice([None, -1, 0, 1e308, 10**30, True, "", "\ud800\0", "../..", [], [[]], {}, {"a": 1}])


@pytest.mark.parametrize("seeds", [range(250), pytest.param(range(250, 6000), marks=pytest.mark.full)])
def test_no_damage_to_a_journal_breaks_the_report(tmp_path, capsys, seeds):
    path = write(tmp_path / "run")
    lines = path.read_text().splitlines()
    for seed in seeds:
        draw = random.Random(seed)
        changed = list(lines)
        at = draw.randrange(len(lines))
        changed[at] = json.dumps(damaged(json.loads(lines[at]), draw))
        if draw.random() < 0.2:
            changed.insert(draw.randrange(len(lines)), changed.pop(at))
        path.write_text("\n".join(changed))
        assert main(["report", str(path.parent), "--out", str(tmp_path / "out")]) != ExitCode.GREEN, seed
        assert "bug in rocm-ci" not in capsys.readouterr().err, seed


def test_a_newer_format_is_refused_by_name(tmp_path):
    path = write(tmp_path)
    path.write_text(path.read_text().replace('"format":3', '"format":4'))
    with pytest.raises(UsageError, match=r"journal\.jsonl has format 4"):
        read_results(tmp_path)


@given(st.lists(st.tuples(st.sampled_from(OUTCOMES), st.booleans())), st.booleans())
def test_a_failure_never_ends_as_a_plain_pass_or_a_skip(attempts, excused):
    outcome = final_outcome([Attempt(name, experiment=extra) for name, extra in attempts], excused)
    if any(name in FAILURES for name, _ in attempts):
        assert outcome in FAILURES or outcome == "flaky"


def test_secrets_are_scrubbed_as_they_are_written(tmp_path):
    secret = "-----BEGIN KEY-----\nc2VjcmV0IGJ5dGVz\n"
    write(tmp_path, scrub=Scrubber([secret]), text=f"{secret!r} and c2VjcmV0IGJ5dGVz")
    assert not any(b"c2VjcmV0" in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_logs_shrink_past_their_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LOGS_BUDGET", 300_000)
    write(tmp_path, ["failed"] * 20, text="first\n" + "x " * 200_000 + "\nlast")
    texts = [path.read_text() for path in tmp_path.rglob("*.log")]
    assert sum(map(len, texts)) < 700_000
    assert all(text.startswith("first") and text.endswith("last") and "rocm-ci cut" in text for text in texts)


def test_a_new_run_removes_the_old_one_and_nothing_else(tmp_path):
    write(tmp_path)
    theirs = [tmp_path / "notes.txt", tmp_path / "logs/theirs.log"]
    for path in [*theirs, tmp_path / "junit.xml"]:
        path.touch()
    with claim(tmp_path):
        assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(theirs)


@pytest.mark.parametrize("name", ["junit.xml", "journal.jsonl"])
def test_a_stranger_s_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=name), claim(tmp_path):
        pass
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(("attempt", "outcomes"), [(1, ["failed", "passed"]), (2, ["passed"])])
def test_only_a_later_attempt_of_a_job_replaces_it(tmp_path, attempt, outcomes):
    write(tmp_path / "a", ["failed"])
    write(tmp_path / "b", ["passed"], attempt)
    with claim(tmp_path / "out"):
        merge([tmp_path / "a", tmp_path / "b", tmp_path / "a"], tmp_path / "out")
    results = read_results(tmp_path / "out")
    assert [test.outcome for test in results.tests] == outcomes
    assert all((results.folder / test.attempts[0].log).exists() for test in results.tests)


def test_history_keeps_recent_outcomes_within_its_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(history_module, "MAX_TESTS", 3)
    path = tmp_path / "history.json"
    for number, outcomes in enumerate([["passed"] * 5] * 20 + [["flaky"], ["timeout"]]):
        results = read_results(write(tmp_path / str(number), outcomes).parent)
        History.load(path).updated(results, PastRun.of(results, 0), {}).save(path)
    history = History.load(path)
    assert list(history.of_stage("m", "s").tests) == ["t0", "t1", "t2"]
    assert history.for_stage("another mode", "s")["t0"] == (0.5, "p" * 18 + "kf")
    assert history.flake_rate(results.tests[0]) == 1 / 20


def test_damaged_history_costs_only_speed(tmp_path):
    path = tmp_path / "history.json"
    results = read_results(write(tmp_path).parent)
    History().updated(results, PastRun.of(results, 0), {}).save(path)
    text = path.read_text()
    for seed in range(300):
        path.write_text(json.dumps(damaged(json.loads(text), random.Random(seed))))
        History.load(path).updated(results, PastRun.of(results, 0), {}).save(path)
        assert History.load(path).recent(results.tests[1]).endswith("f")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text_of", [decode_saved, decode_leniently])
def test_a_saved_file_is_read_in_any_common_encoding(encoding, text_of):
    assert text_of("name: déjà vu\n".encode(encoding)) == "name: déjà vu\n"


@pytest.mark.parametrize("text", ["name: ошибка\nlog: x\n", "a: ✓ 🚀", "//a:b # →\n", ""])
def test_a_short_file_in_utf_8_is_never_taken_for_another_encoding(text):
    assert decode_saved(text.encode()) == decode_leniently(text.encode()) == text


@given(st.binary())
def test_any_bytes_become_text_that_can_be_written(data):
    text = printable(decode(data))
    assert printable(text.encode().decode()) == text
    assert clip(clip(text * 50, 400), 400) == clip(text * 50, 400)


@given(st.text(), st.text())
def test_slugs_are_safe_and_distinct(first, second):
    assert slug(slug(first)) == slug(first)
    assert "/" not in slug(first)
    assert not slug(first).startswith(".")
    assert (slug(first) == slug(second)) == (first == second)


@given(st.text(st.characters(codec=None, exclude_categories=()), min_size=1))
def test_any_id_comes_back_as_it_was_written(tmp_path_factory, name):
    name = name.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass") + "\udc80"
    folder = write_job(tmp_path_factory.mktemp("out"), [Ran(name, "failed", function=name[:-1])])
    [test] = Concluded(folder).report.tests
    assert (test.id, test.function, test.outcome) == (name, name[:-1], "failed")
    assert History.load(folder).recent(test) == "f"


@pytest.mark.parametrize("secret", ["test", "program", "worker", "failed", "tolerate", "other", "new"])
def test_a_secret_that_is_one_of_our_words_damages_no_record(tmp_path, secret):
    plan = JobPlan(stages=(Stage("s"),), verdict={"fail-on": "new"})
    rules = [KnownIssue("k", "tolerate", {"mode": ["elsewhere"]})]
    journal = Journal(
        tmp_path, Execution(JobId("n", "m", ("s",)), "t", plan=plan, rules=rules), Scrubber([secret])
    )
    with journal.stage(StageStart("s")):
        journal.select((None, [ListedTest("t", kind="program")]))
        journal.attempt(("t", 0), Attempt("failed"))
        journal.problem("other", "Odd.", "warning")
    journal.end()
    assert judge(tmp_path).status == "red"
