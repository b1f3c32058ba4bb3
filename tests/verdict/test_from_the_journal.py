"""The verdict rests on the journal and its logs alone, and a new rule for it is a small change."""

import shutil
import subprocess
import sys
from itertools import permutations

import pytest

from rocm_ci.events.kernels import LAST_LAUNCHED
from rocm_ci.jobs.combine import combine, load_baseline
from rocm_ci.journal.history import History
from rocm_ci.journal.merge import merge
from rocm_ci.journal.reader import read_executions
from rocm_ci.journal.records import Base
from rocm_ci.plan import JobPlan, Shard
from rocm_ci.verdict.judge import judge
from support.builds import configure
from support.journals import MEMORY_FAULT, Concluded, Ran, write_job
from support.project import ROOT

PASSING = [Ran(f"a.py::t{n}") for n in range(3)]
SKIPPING = [PASSING[0], *(Ran(test.id, "skipped") for test in PASSING[1:])]
FAILING = [*PASSING, Ran("a.py::broken", "failed", "E   KeyError: 1")]


def after(tmp_path, mode, before, now, **settings):
    """A job that was compared with a history of its own."""
    Concluded(write_job(tmp_path / f"old-{mode}", before, mode))
    folder = write_job(tmp_path / mode, now, mode, plan=JobPlan(verdict=settings))
    return Concluded(folder, history=History.load(tmp_path / f"old-{mode}")).folder


@pytest.mark.parametrize(
    ("before", "now", "settings", "status"),
    [(PASSING, SKIPPING, {"max-new-skips": 1}, "red"), (FAILING, FAILING, {"fail-on": "new"}, "green")],
)
def test_each_job_is_compared_with_its_own_history_in_any_order(tmp_path, before, now, settings, status):
    folders = [
        after(tmp_path, "a", PASSING, PASSING, **settings),
        after(tmp_path, "b", before, now, **settings),
    ]
    reports = []
    for order in permutations(folders):
        assert combine(order, tmp_path / "out").status == status
        reports.append([(tmp_path / "out" / name).read_text() for name in ("results.json", "history.json")])
    assert reports[0] == reports[1]
    history = History.load(tmp_path / "out")
    assert [history.of_stage(mode, "unit").tests["a.py::t0"].outcomes for mode in "ab"] == ["pp", "pp"]
    for name in ("history.json", "results.json"):
        (tmp_path / "out" / name).unlink()
    assert judge(tmp_path / "out").status == status


def test_a_copy_that_was_taken_while_a_job_ran_never_hides_its_end(tmp_path):
    whole = write_job(tmp_path / "b", FAILING)
    for name in "ac":
        copy = shutil.copytree(whole, tmp_path / name) / "journal.jsonl"
        copy.write_text("".join(copy.read_text().splitlines(keepends=True)[:4]))
        assert combine([whole, copy.parent], tmp_path / "out").totals["failed"] == 1


def test_the_flags_of_a_report_stay_with_its_folder_until_others_replace_them(tmp_path):
    before, now = write_job(tmp_path / "before", PASSING), write_job(tmp_path / "now", SKIPPING)
    assert combine([now], tmp_path / "out", load_baseline(before), None, {"max-new-skips": 1}).status == "red"
    assert combine([tmp_path / "out"], tmp_path / "again").status == "red"
    assert combine([tmp_path / "out"], tmp_path / "out", settings={"max-new-skips": 2}).status == "green"
    assert judge(now).status == "green"


def test_a_history_that_is_given_replaces_the_one_that_a_job_had(tmp_path):
    folder = after(tmp_path, "a", FAILING, FAILING, **{"fail-on": "new"})
    assert [combine([folder], folder, history=one).status for one in (None, History())] == ["green", "red"]


def test_a_branch_s_own_run_passes_nothing_as_old(tmp_path):
    Concluded(write_job(tmp_path / "old", FAILING))
    folder = write_job(tmp_path / "now", FAILING, plan=JobPlan(verdict={"fail-on": "new"}), old_is_red=True)
    assert Concluded(folder, history=History.load(tmp_path / "old")).code == 1


def test_reporting_in_place_keeps_the_history_of_other_modes(tmp_path):
    Concluded(write_job(tmp_path / "other", PASSING, "other"))
    folder = Concluded(write_job(tmp_path / "now", PASSING), history=History.load(tmp_path / "other")).folder
    before = (folder / "history.json").read_text()
    combine([folder], folder)
    after_it = History.load(folder)
    assert set(after_it.stages) == {("other", "unit"), ("py3.12", "unit")} and len(after_it.runs) == 2
    assert (folder / "history.json").read_text() == before


TOY_CHECK = """
def too_few_tests(facts):
    for job, reference in facts.references.items():
        policy = reference.policy
        if len(job.tests) < policy.min_tests:
            yield Problem("other", f"There are fewer than {policy.min_tests} tests.", job=job)

CHECKS.append(too_few_tests)
"""
TOY_RULE = {
    "config/keys.py": (
        "VERDICT_KEYS = {\n",
        '    "min-tests": Key(shapes.count(0, 99), "Fewer are red."),\n',
    ),
    "verdict/policy.py": ("    max_new_skips: int | None = None\n", "    min_tests: int = 0\n"),
    "verdict/judge.py": ("    rule_upkeep.expiring,\n]\n", TOY_CHECK),
}


def test_a_new_rule_touches_only_the_verdict_and_the_table_of_keys(project, tmp_path):
    package = shutil.copytree(ROOT / "scripts/rocm_ci", tmp_path / "changed/rocm_ci")
    for name, (place, added) in TOY_RULE.items():
        source = (package / name).read_text()
        assert place in source
        (package / name).write_text(source.replace(place, place + added))
    configure(project, {"unit": "true"}, min_tests=2)
    command = [sys.executable, "-m", "rocm_ci", "run", "--python", sys.executable]
    env = project.environment({"PYTHONPATH": package.parent})
    done = subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "There are fewer than 2 tests." in done.stdout


def test_a_script_that_stopped_early_is_never_old(tmp_path):
    stopped = [*PASSING, Ran("script", "failed", "E   KeyError: 1", attempt={"script_unfinished": True})]
    assert judge(after(tmp_path, "a", stopped, stopped, **{"fail-on": "new"})).status == "red"


def test_the_strictest_limit_on_new_skips_counts_for_a_mode(tmp_path):
    Concluded(write_job(tmp_path / "old", {"one": PASSING, "two": PASSING}))
    for stage, most in (("one", 3), ("two", 99)):
        write_job(tmp_path / "now", {stage: SKIPPING}, plan=JobPlan(verdict={"max-new-skips": most}))
    assert Concluded(tmp_path / "now", history=History.load(tmp_path / "old")).code == 1


def test_a_run_is_not_compared_with_the_history_that_it_wrote(tmp_path):
    folder = after(tmp_path, "a", PASSING, FAILING, **{"fail-on": "new"})
    assert combine([folder], tmp_path / "out", history=History.load(folder)).status == "red"


def test_a_mode_with_no_history_is_told_so(tmp_path):
    alone = write_job(tmp_path / "b", PASSING, "b", plan=JobPlan(verdict={"fail-on": "new"}))
    [note] = combine(
        [after(tmp_path, "a", PASSING, PASSING, **{"fail-on": "new"}), alone], tmp_path / "out"
    ).notes
    assert note.job.id.mode == "b" and "no history" in note.message


def test_a_new_failure_comes_with_what_else_changed(tmp_path):
    Concluded(write_job(tmp_path / "old", PASSING, image="rocm:7.1"))
    done = Concluded(
        write_job(tmp_path / "now", FAILING, image="rocm:7.2"), history=History.load(tmp_path / "old")
    )
    assert "the image from rocm:7.1 to rocm:7.2" in done.results["caveats"][0]


def test_an_empty_journal_among_others_is_unsound(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/journal.jsonl").touch()
    assert (
        combine([write_job(tmp_path / "a", PASSING), tmp_path / "empty"], tmp_path / "out").status
        == "unsound"
    )


def test_a_shard_that_is_given_twice_is_named(tmp_path):
    shard = write_job(tmp_path / "a", PASSING, shard=Shard(1, 1))
    report = combine([shard, shutil.copytree(shard, tmp_path / "b")], tmp_path / "out")
    assert report.status == "unsound" and "was given twice" in report.problems[0].message


def test_a_copy_of_a_merged_folder_still_needs_all_its_shards(tmp_path):
    combine([write_job(tmp_path / "a", PASSING, shard=Shard(1, 2))], tmp_path / "whole")
    (tmp_path / "copy").mkdir()
    merge([tmp_path / "whole"], tmp_path / "copy")
    assert judge(tmp_path / "copy").status == "unsound"


def test_a_shard_is_not_compared_with_a_history_that_includes_it(tmp_path):
    plan = JobPlan(verdict={"fail-on": "new"})
    shards = [
        write_job(tmp_path / str(n), tests, shard=Shard(n, 2), plan=plan)
        for n, tests in ((1, [Ran("ok")]), (2, FAILING))
    ]
    combine(shards, tmp_path / "whole")
    assert Concluded(shards[1], history=History.load(tmp_path / "whole")).code == 1


def test_a_history_that_cannot_be_read_replaces_nothing(tmp_path):
    folder = after(tmp_path, "a", PASSING, SKIPPING, **{"max-new-skips": 0})
    assert combine([folder], folder, history=History.load(tmp_path / "typo.json")).status == "red"


@pytest.mark.parametrize("names", ["xy", "yx"])
def test_of_two_reruns_of_one_run_the_later_counts_whatever_its_folder_is_called(tmp_path, names):
    first = write_job(tmp_path / "first", [Ran("t", "failed")])
    token = read_executions(first)[0].token
    for name, outcome in zip(names, ("passed", "failed"), strict=True):
        write_job(shutil.copytree(first, tmp_path / name), [Ran("t", outcome)], continues=token)
    assert combine([tmp_path / "x", tmp_path / "y"], tmp_path / "out").status == "red"


def test_a_shard_that_was_reported_alone_is_still_a_shard_to_a_rerun(project):
    shard = write_job(project.path / "shard", PASSING, shard=Shard(1, 2))
    assert [project.cli(command, shard).code for command in ("report", "rerun", "triage")] == [3, 0, 0]


@pytest.mark.parametrize(
    ("other", "arch", "status"),
    [("unit", "gfx942", "red"), ("more", "gfx942", "red"), ("more", "gfx90a", "green")],
)
def test_a_stored_failure_counts_only_for_the_gpu_that_it_had(tmp_path, other, arch, status):
    """The other job is a shard of the same stage, or has another stage."""
    facts = {"commit": "a" * 40, "edits": {}, "inputs_digest": "same"}
    shards = [Shard(number, 2) if other == "unit" else None for number in (1, 2)]
    folders = [
        write_job(tmp_path / "a", FAILING, arch="gfx90a", shard=shards[0], **facts),
        write_job(tmp_path / "b", {other: [Ran("b.py::t")]}, arch="gfx942", shard=shards[1], **facts),
    ]
    combine(folders, tmp_path / "main")
    facts |= {"commit": "b" * 40, "base": Base("a" * 40), "plan": JobPlan(verdict={"fail-on": "new"})}
    change = write_job(tmp_path / "change", FAILING, arch=arch, **facts)
    assert Concluded(change, history=History.load(tmp_path / "main")).report.status == status


def test_a_flakes_one_red_run_excuses_nothing_though_it_named_the_kernel(tmp_path):
    named, history = f"{MEMORY_FAULT}\n{LAST_LAUNCHED}scatter", None
    for number, (outcomes, log) in enumerate([("crashed passed", MEMORY_FAULT), *[("crashed", named)] * 2]):
        tests = [*PASSING, Ran("a.py::race", outcomes, log)]
        folder = write_job(tmp_path / str(number), tests, plan=JobPlan(verdict={"fail-on": "new"}))
        done, history = Concluded(folder, history=history), History.load(folder)
    assert done.report.status == "red"
