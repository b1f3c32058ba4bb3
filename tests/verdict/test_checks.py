"""Each check that guards against a false green, on a made-up journal. No process is started."""

import dataclasses
from dataclasses import replace

import pytest

from rocm_ci.journal import records
from rocm_ci.journal.merge import mark_as_whole
from rocm_ci.journal.reader import add_to_digest
from rocm_ci.journal.records import Attempt, Execution, ListedTest, StageStart, to_json
from rocm_ci.plan import JobId, JobPlan, KnownIssue, LeftOut, Shard, Stage, Traits
from rocm_ci.verdict.judge import judge
from rocm_ci.verdict.policy import Disposition
from rocm_ci.verdict.remaining import can_continue, continue_job, red_stages, remaining

LISTS = Traits(lists=True)
TOLERATE_ALL = [KnownIssue("any", "tolerate", {"mode": ["m"]})]


def ran(name, outcome="passed", **fields):
    return Attempt(outcome, test=(name, 0), **fields)


def listed(*names, kind="test"):
    return records.Listed([(None, [ListedTest(name, kind=kind) for name in names])])


def stage(*inside, name="s", ended=True, **fields):
    return [StageStart(name, **{"traits": LISTS, **fields}), *inside, *[records.StageEnd(1)] * ended]


def job(*stages, token="a", names=("s",), shard=None, ended=True, **fields):
    identity = JobId("n", "m", names, shard and Shard(*shard))
    start = Execution(identity, token, records.JOURNAL_FORMAT, **{"mode_stages": names, **fields})
    return [start, *(record for part in stages for record in part), *[records.End(1)] * ended]


def rerun(*stages, **fields):
    return job(*stages, token="b", continues="a", **fields)


@pytest.fixture
def verdict_on(tmp_path):
    def write_and_judge(*jobs, whole=False):
        (tmp_path / "journal.jsonl").write_bytes(
            b"".join(to_json(one) + b"\n" for part in jobs for one in part)
        )
        if whole:
            mark_as_whole(tmp_path, lasting=True)
        return judge(tmp_path)

    return write_and_judge


def codes(verdict):
    return verdict.status, [problem.code for problem in verdict.problems if problem.red]


def left(verdict):
    found = remaining(verdict.results.jobs[0], verdict).items()
    return {name: "all" if one.whole else sorted(test for test, _ in one.only) for name, one in found}


GREEN = ("green", [])
FINE = stage(listed("t"), ran("t"))
PROBLEM = records.ProblemFound("A teardown failed.", code="teardown")
CUT_SHORT = records.ProblemFound("It was cancelled.", "unsound", "cut-short", interruption=True)


def test_a_verdict_is_frozen(verdict_on):
    verdict = verdict_on(job(stage(ran("t", "failed"))))
    with pytest.raises(dataclasses.FrozenInstanceError):
        verdict.problems = ()
    with pytest.raises(TypeError):
        verdict.dispositions[verdict.results.tests[0]] = Disposition.ALLOWED


@pytest.mark.parametrize(
    ("journal", "expected"),
    [
        (job(FINE), GREEN),
        ([], ("unsound", ["damaged"])),
        (job(FINE, ended=False), ("unsound", ["cut-short"])),
        (job(stage(listed("t", "u"), ran("t"))), ("red", [])),
        (job(FINE, names=("s", "never begun")), ("red", [])),
        (job(FINE, stage(name="cut", ended=False), names=("s", "cut")), ("red", [])),
        (job(stage(ran("t"), PROBLEM)), ("red", ["teardown"])),
        (job(stage(ran("t"), PROBLEM), may_fail=("s",)), ("green", ["teardown"])),
        (job(FINE, [PROBLEM], may_fail=("s",)), ("red", ["teardown"])),
        (job(stage(ran("t", "failed")), may_fail=("other",)), ("red", [])),
        ([*job(FINE), *job(FINE)], ("unsound", ["damaged"])),
        (job(FINE, [ran("outside any stage", "failed")]), ("unsound", ["damaged"])),
        (
            [*job(FINE), records.Comparison("c", ("a",), 1, "the history", history="{")],
            ("unsound", ["damaged"]),
        ),
    ],
)
def test_a_run_must_be_whole(verdict_on, journal, expected):
    assert codes(verdict_on(journal)) == expected


def test_a_garbled_first_record_is_not_taken_for_the_end_of_a_killed_job(verdict_on, tmp_path):
    second = job([records.Comparison("c", ("b",), 1)], FINE, token="b")
    verdict_on(job(FINE, ended=False), second)
    journal = tmp_path / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(to_json(second[0]), b"{"))
    assert "damaged" in codes(judge(tmp_path))[1]


@pytest.mark.parametrize(
    ("attempts", "fields", "status"),
    [
        ([ran("t", "failed"), ran("t")], {}, "green"),
        ([ran("t", "failed"), ran("t")], {"flaky_is_red": True}, "red"),
        ([records.FlakyIsRed(), ran("t", "failed"), ran("t")], {}, "red"),
        ([ran("t", "crashed", bystander=True), ran("t")], {"flaky_is_red": True}, "green"),
        ([ran("t", "crashed", bystander=True)], {}, "red"),
        ([ran("t", "crashed", bystander=True), ran("t", "not-run")], {}, "red"),
        ([ran("t", "failed", conclusive=True), ran("t")], {}, "red"),
        ([ran("t", "failed"), ran("t", "skipped")], {}, "red"),
        ([ran("t", "failed"), ran("t", experiment=True)], {}, "red"),
        ([ran("t"), records.Withdrawn([("t", 0)])], {}, "red"),
    ],
)
def test_only_a_real_pass_makes_up_for_a_failure(verdict_on, attempts, fields, status):
    assert verdict_on(job(stage(ran("ok"), *attempts), **fields)).status == status


@pytest.mark.parametrize(
    ("inside", "status"),
    [
        ([ran("t", "failed")], "green"),
        ([listed("t")], "red"),
        ([ran("t", "error", phase="import")], "red"),
        ([ran("t", "failed", phase="unfinished")], "red"),
        ([listed("t", kind="program"), ran("t", "crashed")], "red"),
        ([listed("t", kind="program"), ran("t", "failed")], "green"),
        ([listed("s"), ran("s", "crashed")], "green"),  # It is only named like its stage.
    ],
)
def test_a_rule_that_names_no_test_tolerates_nothing_that_hides_others(verdict_on, inside, status):
    assert verdict_on(job(stage(ran("ok"), *inside), rules=TOLERATE_ALL)).status == status


def test_a_tolerated_failure_hides_no_other_of_its_test(verdict_on):
    rules = [KnownIssue("known", "tolerate", {"message": {"text": "known"}})]
    both = (records.Failure("failed", "known", ""), records.Failure("error", "new", ""))
    for attempts in (
        [ran("t", "failed", failures=both)],
        [ran("t", "failed", message=m) for m in ("new", "known")],
    ):
        assert verdict_on(job(stage(*attempts), rules=rules)).status == "red"
    assert verdict_on(job(stage(ran("t", "failed", failures=both[:1])), rules=rules)).status == "green"


def test_a_rule_covers_a_function_s_cases_by_what_the_listing_knew(verdict_on):
    tests = records.Listed([(None, [ListedTest("a::f0", function="a::f"), ListedTest("a::f16")])])
    rules = [KnownIssue("f", "tolerate", {"test": ["a::f"]})]
    verdict = verdict_on(job(stage(tests, ran("a::f0", "failed"), ran("a::f16", "failed")), rules=rules))
    assert list(verdict.dispositions.values()) == [Disposition.KNOWN_ISSUE, Disposition.BLOCKS]


SKIPPED = ran("t", "skipped")
NOTHING = ("unsound", ["nothing-ran"])
NAMED_FILE = [KnownIssue("file", "tolerate", {"test": ["a.py"]})]


@pytest.mark.parametrize(
    ("journal", "expected"),
    [
        (job(stage(SKIPPED)), NOTHING),
        (job(stage(allow_empty=True)), NOTHING),
        (job(FINE, stage(SKIPPED, name="z"), names=("s", "z")), NOTHING),
        (job(FINE, stage(SKIPPED, name="z", allow_empty=True), names=("s", "z")), GREEN),
        (job(FINE, stage(name="z", allow_empty=True), names=("s", "z"), may_fail=("s",)), NOTHING),
        (job(stage(ran("a.py", "error", phase="import")), rules=NAMED_FILE), NOTHING),
        (job(stage(SKIPPED, allow_empty=True), mode_stages=("s", "in another job")), GREEN),
    ],
)
def test_something_must_have_run(verdict_on, journal, expected):
    assert codes(verdict_on(journal)) == expected


PLAN = JobPlan(stages=(Stage("s"),))


def shard(number, *names, of=2, every=("t", "u"), outcome="passed", skipped=False, **fields):
    whole = records.Collection(*add_to_digest((0, 0), every))
    inside = [] if skipped else [whole, listed(*names), *(ran(name, outcome) for name in names)]
    fields = {"token": f"shard-{number}", "plan": PLAN, **fields}
    return job(stage(*inside, skipped=skipped, allow_empty=skipped), shard=(number, of), **fields)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (shard(2, "u"), None),
        (shard(2, "u", plan=JobPlan(stages=(Stage("s", workers=3),))), None),
        ([], "shard 2/2 is missing"),
        ([*shard(2, "u"), *shard(2, "u", token="again")], "more than once"),
        (shard(2, "t"), "exactly once"),
        (shard(2), "exactly once"),
        (shard(2, "u", every=("t", "u", "v")), "collected different tests"),
        ([*shard(2, "u"), *shard(1, "t", "u", of=1, token="all")], "different sizes"),
        (shard(2, "u", commit="other"), "different commits"),
        (shard(2, "u", hash_seed=2), "PYTHONHASHSEED"),
        (shard(2, "u", rules=TOLERATE_ALL), "known issues"),
        (shard(2, "u", plan=replace(PLAN, env={"A": "1"})), "settings (env)"),
        (shard(2, "u", plan=JobPlan(stages=(Stage("s", args=("-x",)),))), "args of s"),
        (shard(2, "u", plan=JobPlan(stages=(Stage("s"), Stage("z")))), "settings (stages)"),
        (shard(2, skipped=True), "too few GPUs"),
    ],
)
def test_shards_must_be_alike_and_cover_the_tests_once(verdict_on, second, words):
    verdict = verdict_on(shard(1, "t"), second, whole=True)
    assert verdict.status == ("unsound" if words else "green")
    assert not words or any(words in problem.message for problem in verdict.problems)


def test_a_shard_by_itself_may_run_nothing_but_all_of_them_may_not(verdict_on):
    first, second = (shard(number, name, outcome="skipped") for number, name in ((1, "t"), (2, "u")))
    assert [codes(verdict_on(first)), codes(verdict_on(first, second))] == [GREEN, NOTHING]


@pytest.mark.parametrize(("lasting", "status"), [(True, "unsound"), (False, "green")])
def test_a_rerun_cannot_pass_a_merged_whole_off_as_one_shard(verdict_on, lasting, status):
    reported = [*shard(1, "t", token="a"), records.Merged(lasting)]
    assert verdict_on(reported).status == "unsound" and left(verdict_on(reported)) == {}
    assert verdict_on(reported, rerun(shard=(1, 2))).status == status


ON_A_GPU = ran("t", devices=("0",), started=1)


@pytest.mark.parametrize(
    ("journal", "expected"),
    [
        (job(stage(ON_A_GPU, records.UsedGpu(False))), ("red", ["unused-gpu"])),
        (job(stage(records.UsedGpu(True), ON_A_GPU, records.UsedGpu(False))), GREEN),
        (job(stage(ran("t", devices=("0",)), records.UsedGpu(False))), GREEN),  # Cached.
        (job(stage(ON_A_GPU, records.UsedGpu(False)), plan=JobPlan(only=("t",))), GREEN),
        (
            [*job(stage(ON_A_GPU, records.UsedGpu(False), ended=False)), *rerun(stage(whole=False))],
            ("red", ["unused-gpu"]),
        ),
    ],
)
def test_a_stage_that_held_gpus_must_have_used_one(verdict_on, journal, expected):
    assert codes(verdict_on(journal)) == expected


def test_a_configured_sanitizer_must_have_had_something_to_check(verdict_on):
    plan, plain = JobPlan(sanitizer_required=True), stage(ran("t"), instrumented=False)
    loaded = stage(ran("t"), records.Instrumented(), name="z", instrumented=False)
    uninstrumented = ("red", ["uninstrumented"])
    assert codes(verdict_on(job(plain, plan=plan))) == uninstrumented
    assert not verdict_on(job(plain, plan=plan)).warnings  # The problem says it.
    built_in = verdict_on(job(plain))
    assert (codes(built_in), len(built_in.warnings), built_in.notes) == (GREEN, 1, ())
    partly = verdict_on(job(plain, loaded, names=("s", "z"), plan=plan))
    assert codes(partly) == GREEN and "The stage s loaded no" in partly.warnings[0].message
    one_of_two = job(plain, plan=plan, mode_stages=("s", "z"))
    assert [codes(verdict_on(one_of_two, whole=whole)) for whole in (False, True)] == [GREEN, uninstrumented]


@pytest.mark.parametrize("by_paths", [True, False])
def test_a_modes_checks_rest_only_on_stages_that_another_change_would_run(verdict_on, by_paths):
    plan = JobPlan(sanitizer_required=True, left_out=(LeftOut("m", "z", "why", by_paths=by_paths),))
    plain = verdict_on(job(stage(ran("t"), instrumented=False), plan=plan))
    assert codes(plain) == ("red", ["uninstrumented"])
    assert codes(verdict_on(job(stage(allow_empty=True), plan=plan))) == (GREEN if by_paths else NOTHING)
    assert codes(verdict_on(job(stage(SKIPPED, allow_empty=True), plan=plan))) == NOTHING
    assert codes(verdict_on(job(stage(SKIPPED), plan=plan))) == NOTHING
    assert codes(verdict_on(job(stage(allow_empty=True, skipped=True), plan=plan))) == NOTHING
    both = stage(SKIPPED, allow_empty=True), stage(ran("t", "failed"), name="o")
    assert codes(verdict_on(job(*both, names=("s", "o"), may_fail=("o",), plan=plan))) == NOTHING


BOTH = [listed("t", "u"), ran("t"), ran("u")]


@pytest.mark.parametrize(
    ("first", "again", "status"),
    [
        (stage(*BOTH, PROBLEM), rerun(stage(*BOTH)), "green"),
        (stage(*BOTH, PROBLEM), rerun(stage(*BOTH, whole=False)), "red"),
        (stage(*BOTH, PROBLEM), rerun(stage(listed("t"), ran("t"))), "red"),
        (stage(*BOTH, PROBLEM), rerun(stage(listed("t", "u"), ran("t"), ran("u", "skipped"))), "red"),
        (stage(*BOTH, PROBLEM, traits=Traits()), rerun(stage(*BOTH[:2], traits=Traits())), "red"),
        (stage(*BOTH, PROBLEM), rerun(stage(*BOTH, ended=False)), "red"),
        (stage(*BOTH, PROBLEM), rerun(stage(*BOTH, PROBLEM)), "red"),
        ([*stage(*BOTH), PROBLEM], rerun(stage(*BOTH)), "green"),
        ([*stage(*BOTH), PROBLEM], rerun(stage(whole=False)), "red"),
        (stage(*BOTH, CUT_SHORT, ended=False), rerun(stage(whole=False)), "green"),
        (stage(*BOTH, CUT_SHORT, ended=False), rerun(), "unsound"),
        ([*stage(*BOTH), CUT_SHORT], rerun(stage(whole=False)), "green"),
    ],
)
def test_a_rerun_mends_a_problem_only_by_doing_what_it_spoiled(verdict_on, first, again, status):
    assert verdict_on(job(first), again).status == status


FIXTURE = records.SharedFixture(0, "a.py", True)
USES_IT = [listed("a.py::t", "b.py::t"), FIXTURE, ran("a.py::t", worker=0), ran("b.py::t", worker=0)]


@pytest.mark.parametrize(
    ("journal", "expected"),
    [
        (job(FINE), {}),
        (job(stage(listed("t", "u", "v"), ran("t"), ran("u", "failed"))), {"s": ["u", "v"]}),
        (job(stage(ran("t", "failed")), may_fail=("s",)), {"s": ["t"]}),
        (job(stage(ran("t", "failed")), rules=TOLERATE_ALL), {}),
        (job(stage(ran("t", "failed"), traits=Traits())), {"s": "all"}),
        (job(stage(ran("t"), PROBLEM)), {"s": "all"}),
        (job(FINE, [records.CoverageDue(True)]), {"s": "all"}),
        (job(stage(ended=False)), {"s": "all"}),
        (job(stage(*USES_IT, ended=False), ended=False), {"s": ["a.py::t"]}),
        (job(stage(*USES_IT, records.SharedFixture(0, "a.py", False), ended=False)), {"s": []}),
        (job(stage(ran("t"), ran("t"), records.Withdrawn([("t", 0)]))), {"s": ["t"]}),
        (job(FINE, ended=False), {"s": []}),
    ],
)
def test_what_is_left_for_a_rerun(verdict_on, journal, expected):
    assert left(verdict_on(journal)) == expected


@pytest.mark.parametrize(
    ("journal", "held_back"),
    [
        (job(FINE), False),
        (job(stage(ran("t", "failed")), rules=TOLERATE_ALL), False),
        (job(stage(ran("t", "failed")), may_fail=("s",)), True),
        (job(stage(ran("t"), PROBLEM)), True),
        (job(stage(ran("t"), ended=False)), True),
        (job(FINE, [ran("outside any stage")]), True),
    ],
)
def test_a_red_stage_holds_back_those_that_need_it(verdict_on, journal, held_back):
    verdict = verdict_on(journal)
    assert red_stages(verdict.results.jobs[0], verdict) == ({"s"} if held_back else set())


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"commit": "other"},
        {"image": "other"},
        {"arch": "gfx90a"},
        {"simulated": True},
        {"plan": JobPlan()},
    ],
)
def test_a_rerun_of_something_else_is_partial_and_is_never_continued(verdict_on, change):
    first = job(FINE, plan=PLAN)
    again = Execution(first[0].id, "b", records.JOURNAL_FORMAT, **{"plan": PLAN, **change})
    continue_job(verdict_on(first).results.jobs[0], again)
    verdict = verdict_on(first, [again, records.End(1)])
    assert (bool(verdict.results.partial), can_continue(verdict)) == (bool(change), not change)


def test_a_damaged_journal_is_never_continued(verdict_on):
    assert not can_continue(verdict_on(job(FINE, [ran("outside any stage")])))


def test_a_rerun_that_is_killed_mends_nothing_of_the_job(verdict_on):
    verdict = verdict_on(job(FINE, [PROBLEM]), rerun(FINE, ended=False), job(token="c", continues="b"))
    assert codes(verdict) == ("red", ["teardown"])


def test_a_rerun_of_a_shard_keeps_to_the_tests_that_it_was_dealt(verdict_on):
    first = shard(1, "t")
    verdict = verdict_on([*first[:-2], PROBLEM, *first[-2:]])
    assert remaining(verdict.results.jobs[0], verdict)["s"].only == {("t", 0)}


def test_a_rerun_of_a_stage_that_was_cut_short_also_runs_tests_that_it_never_heard_of(verdict_on):
    verdict = verdict_on(job(stage(listed("t"), ran("t"), ended=False)))
    assert remaining(verdict.results.jobs[0], verdict)["s"].known == {"t"}


def test_a_tolerated_failure_that_may_be_the_card_s_runs_again_if_its_retry_was_cut_off(verdict_on):
    crashed = ran("t", "crashed", may_be_the_card=True)
    journals = (job(stage(crashed, ended=ended), rules=TOLERATE_ALL) for ended in (False, True))
    assert [left(verdict_on(journal)) for journal in journals] == [{"s": ["t"]}, {}]


@pytest.mark.parametrize("cancelled", [False, True])
@pytest.mark.parametrize(("again", "status"), [([], "red"), ([ran("t", "crashed")], "green")])
def test_a_tolerated_failure_that_may_be_the_cards_needs_its_further_attempt(
    verdict_on, cancelled, again, status
):
    crash = ran("t", "crashed", may_be_the_card=True)
    first = stage(
        listed("ok", "t"),
        ran("ok"),
        crash,
        *[records.InDoubt([("t", 0)])] * (not cancelled),
        ended=not cancelled,
    )
    verdict = verdict_on(
        job(first, rules=TOLERATE_ALL), rerun(stage(*again, whole=False), rules=TOLERATE_ALL)
    )
    assert verdict.status == status
    assert [left.only for left in remaining(verdict.results.jobs[0], verdict).values()] == [{("t", 0)}] * (
        not again
    )
