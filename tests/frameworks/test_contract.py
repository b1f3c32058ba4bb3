"""Holds every framework, with its real tool, to each guarantee that it claims. One of them is a toy."""

from collections import Counter
from typing import NamedTuple

import pytest

from rocm_ci.config.keys import STAGE_KEYS
from rocm_ci.frameworks.registry import FRAMEWORKS
from rocm_ci.plan import Stage
from rocm_ci.runner.framework import Guarantee
from support import toy_framework
from support.project import Project, Run
from support.suites import ADAPTERS, VARIANTS, Suite

DECLARED = FRAMEWORKS | {"toy": toy_framework.FRAMEWORK}
ALL = DECLARED | {name: DECLARED[name.partition("-")[0]] for name in VARIANTS}
PASSES = [f"passes_{letter}" for letter in "abcdef"]
RULES = {
    ".github/known-issues.yml": """
        - {name: known, log: fails_known went wrong, tolerate: true}
        - {name: unstable, outcome: [crashed, timeout], tolerate: true}
    """
}
TESTED = set()


def for_each_that_claims(guarantee):
    TESTED.add(guarantee)
    return pytest.mark.parametrize("name", [name for name in ALL if guarantee in ALL[name].guarantees])


class Troubled(NamedTuple):
    suite: Suite
    run: Run
    ran: list[str]


@pytest.fixture(scope="module")
def troubled(request, tmp_path_factory):
    """Gives a framework's run of a suite with every kind of trouble. Tests share it, since Bazel is slow."""
    runs = {}

    def run_once(name):
        if name not in runs:
            fatal = ["crashes", "hangs"] if Guarantee.CONTAINS_CRASHES in ALL[name].guarantees else []
            names = [PASSES[0], "fails_known", *fatal, "fails_anew", *PASSES[1:3]]
            project = Project(tmp_path_factory.mktemp(name) / "project").write(RULES)
            # One worker, so that tests stand behind the crash and the hang in its queue.
            suite = Suite(request, project, name, names, workers=1, timeout=3)
            runs[name] = Troubled(suite, suite.run(), suite.take_ran())
        return runs[name]

    return run_once


@for_each_that_claims(Guarantee.CONTAINS_CRASHES)
def test_a_crash_or_a_hang_costs_one_test(troubled, name):
    suite, run, ran = troubled(name)
    assert suite.outcomes(run) == {
        **dict.fromkeys(PASSES[:3], "passed"),
        **dict.fromkeys(["fails_known", "fails_anew"], "failed"),
        "crashes": "crashed",
        "hangs": "timeout",
    }, run
    assert [one for one in ran if one in PASSES] == PASSES[:3]


@for_each_that_claims(Guarantee.TOLERATES_SAFELY)
def test_a_tolerated_failure_hides_no_other(request, project, troubled, name):
    suite, run, _ = troubled(name)
    results = suite.results(run)
    tolerated = [bool(results[one].get("tolerated")) for one in ("fails_known", "fails_anew")]
    assert (run.code, tolerated, results["fails_anew"]["outcome"]) == (1, [True, False], "failed"), run
    if Guarantee.CONTAINS_CRASHES in ALL[name].guarantees:
        # A dead target may have held more cases, so no rule tolerates it.
        fatal = {bool(results[one].get("tolerated")) for one in ("crashes", "hangs")}
        assert fatal == {not ALL[name].traits.has_targets}, run
    else:  # The crash keeps the failing test from running, so no rule may make the stage green.
        suite = Suite(request, project.write(RULES), name, [PASSES[0], "crashes", "fails_anew"])
        run = suite.run()
        assert run.code == 1 and "crashed" in run.outcomes.values(), run


@for_each_that_claims(Guarantee.RERUNS_THE_REST)
def test_a_rerun_runs_only_what_is_left(troubled, name):
    suite, first, _ = troubled(name)
    suite.project.write({"mended": ""})
    run = suite.cli("rerun", first.folder, "--out", "again")
    left = ["crashes", "fails_anew", "hangs"] if ALL[name].traits.has_targets else ["fails_anew"]
    assert suite.take_ran() == left, run
    assert (run.code, suite.outcomes(run)) == (0, suite.outcomes(first) | dict.fromkeys(left, "flaky")), run


@for_each_that_claims(Guarantee.SHARDS)
def test_shards_cover_the_tests_once(request, project, name):
    suite = Suite(request, project, name, PASSES, workers=1)
    shards = [suite.run("--shard", f"{number}/2", "--out", f"shard{number}") for number in (1, 2)]
    assert suite.take_ran() == PASSES and all(shard.outcomes for shard in shards), shards
    whole = suite.cli("report", "shard1", "shard2", "--out", "whole")
    assert (whole.code, suite.outcomes(whole)) == (0, dict.fromkeys(PASSES, "passed")), whole


@for_each_that_claims(Guarantee.COMPARES_LISTINGS)
@pytest.mark.parametrize("card", [0, pytest.param(1, marks=pytest.mark.full)])
def test_a_card_that_lists_other_tests_is_noticed(request, project, name, card):
    suite = Suite(request, project.write({f"lists_less_on_{card}": ""}), name, [*PASSES, "fails"], workers=2)
    run = suite.run()
    assert (run.code, suite.outcomes(run).get("fails")) == (1, "failed"), run


@for_each_that_claims(Guarantee.CONFIRMS_SKIPS)
def test_a_card_that_skips_other_tests_is_noticed(request, project, name):
    """Every test fails on a healthy card, so each skip that stood would hide a failure."""
    names = [f"fails_{letter}" for letter in "abcdef"]
    suite = Suite(request, project.write({"skips_on_0": ""}), name, names, workers=2)
    run = suite.run()
    skipped = (project.path / "skipped").read_text().split()
    ran = Counter(suite.take_ran())  # A control may run one of them once more.
    assert skipped and ran >= Counter(names + skipped) and ran.total() <= len(names + skipped) + 2, run
    assert (run.code, suite.outcomes(run)) == (1, dict.fromkeys(names, "failed")), run


def test_every_framework_has_an_adapter_and_every_guarantee_a_test():
    assert (set(ADAPTERS), TESTED) == (set(DECLARED), set(Guarantee))


@pytest.mark.parametrize("framework", DECLARED.values(), ids=DECLARED)
def test_a_declaration_agrees_with_itself(framework):
    assert framework.run or framework.executor
    assert {*framework.heeds} <= STAGE_KEYS.keys() and framework.needs.keys() <= framework.keys
    assert (
        ("shards" in framework.heeds) == framework.traits.lists == (Guarantee.SHARDS in framework.guarantees)
    )


def test_a_stage_made_from_flags_has_the_traits_of_pytest():
    assert Stage("tests").traits == FRAMEWORKS["pytest"].traits


def test_the_config_knows_the_toy_from_its_declaration_alone(request, project):
    suite = Suite(request, project, "toy", PASSES, isolate="test")
    planned = suite.cli("plan")
    assert planned.code == 0 and "suite: toy names" in planned.stdout, planned
    assert "suite.isolate: has no effect here" in planned.stdout + planned.stderr
    assert '"toy-command"' in suite.cli("plan", "--schema").stdout
    project.write({".github/rocm-ci.yml": "stages: {a: {scripts: x, toy-command: y}}"})
    assert "toy-command: means nothing to a `scripts` stage" in suite.cli("plan").stderr
