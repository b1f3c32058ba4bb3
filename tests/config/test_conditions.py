"""`paths`, `ignore-paths`, `when` and `own-job`, from the config to the jobs."""

import json
from pathlib import Path

import pytest

from rocm_ci.config.conditions import Occasion
from rocm_ci.config.patterns import joined, parse_pattern
from rocm_ci.journal.history import History
from support.configs import matrix, refusal, titles

CONFIG = """
    ignore-paths: [docs/**, "**/*.md"]
    modes: {plain: {}, asan: {paths: csrc/**}}
    stages:
      unit: {run: x}
      tables: {run: x, paths: [docs/tables/**, "!**.png"]}
      gen: {run: x, paths: gen/**, when: schedule}
      triton: {run: x, paths: [ops/triton/**, third_party/ck/src/**], needs: gen}
      slow: {run: x, when: [schedule, label: CI Slow]}
"""
ALL = "plain (unit, tables, gen, triton); asan (unit, tables, gen, triton)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / ".github").mkdir()
    monkeypatch.chdir(tmp_path)


def chosen(changed=None, event="pull_request", labels=(), config=CONFIG, **inputs):
    whole = matrix(config, **inputs)
    left = whole.without(whole.conditions.choose(Occasion(event, labels, changed)).left_out)
    return "; ".join(job.plan.job_id().title for job in left.jobs)


@pytest.mark.parametrize(
    ("pattern", "matches", "misses"),
    [
        ("*", ["a.txt", ".hidden"], ["a/b"]),
        ("*.hipx?", ["k.hip", "k.hipx"], ["k.hipy", "kahip"]),
        ("**", ["a", "a/b\nc"], []),
        ("**.cu", ["a.cu", "x/y/a.cu"], ["a.cuh"]),
        ("ops/*", ["ops/a"], ["ops/a/b", "x/ops/a", "ops"]),
        ("ops/**/*.py", ["ops/a.py", "ops/x/y/a.py"], ["opsa.py"]),
        ("**/gemm/**", ["gemm/a", "x/gemm/y/a"], ["xgemm/a"]),
        ("a**/b", ["a/b", "ax/y/b"], ["ab"]),
        ("gfx[0-9a]+/*", ["gfx90a/x"], ["gfx/x", "gfxb/x"]),
        (r"c\+\+/(x)|$", ["c++/(x)|$"], ["cc/(x)|$"]),
    ],
)
def test_patterns_follow_github(pattern, matches, misses):
    assert parse_pattern(pattern).regex.findall(joined([*misses, *matches, *misses])) == matches


@pytest.mark.parametrize(
    ("changed", "jobs"),
    [
        (["README.md", "docs/a.rst", "docs/tables/a.png"], ""),
        (["docs/tables/a.md"], "plain (unit, tables)"),
        (["ops/triton/a.py", "README.md"], "plain (unit, gen, triton)"),
        (["csrc/a.hip"], "plain (unit); asan (unit, tables, gen, triton)"),
        (["gen/a"], "plain (unit)"),
        (["README.md", "setup.py"], ALL),
        ([], ALL),
        (None, ALL),
    ],
)
def test_changed_files_choose_the_stages(changed, jobs):
    assert chosen(changed) == jobs


@pytest.mark.parametrize(
    "file", [".github/rocm-ci.yml", ".github/known-issues.yaml", ".github/workflows/a.yml", "ci/real.yml"]
)
def test_a_change_to_the_settings_runs_everything_though_it_is_ignored(file):
    Path("ci").mkdir()
    Path("ci/real.yml").touch()
    Path(".github/rocm-ci.yml").symlink_to("../ci/real.yml")
    config = "{modes: a, ignore-paths: '**', stages: {unit: {run: x}}}"
    assert chosen([file], config=config) == "a (unit)"
    assert chosen([".github/CODEOWNERS"], config=config) == ""


def test_a_moved_submodule_may_have_changed_any_file_in_it():
    Path("third_party/ck").mkdir(parents=True)
    config = CONFIG.replace("docs/**,", "third_party/**,")
    assert chosen(["third_party/ck"], config=config) == "plain (unit, gen, triton)"


@pytest.mark.parametrize(
    ("pattern", "runs"),
    [
        ("**.hip", True),
        ("third_party/*/src/*", True),
        ("thirdx?_party/ck/*", True),
        ("*.hip", False),
        ("src/**", False),
    ],
)
def test_a_wildcard_may_reach_into_a_moved_submodule(pattern, runs):
    Path("third_party/ck").mkdir(parents=True)
    config = {"modes": "a", "ignore-paths": "third_party/**", "stages": {"s": {"run": "x", "paths": pattern}}}
    assert chosen(["third_party/ck"], config=json.dumps(config)) == "a (s)" * runs


def test_a_choice_tells_which_stages_another_change_would_run():
    left_out = matrix(CONFIG).conditions.choose(Occasion("pull_request", (), ["gen/a"])).left_out
    assert {one.stage for one in left_out if not one.by_paths} == {"gen", "slow"}
    assert {one.stage for one in History().with_times(left_out) if one.by_paths} == {
        "unit",
        "tables",
        "triton",
    }


def test_labels_add_to_the_jobs_of_a_pull_request_only():
    whens = ["schedule", "label:big"] * 130
    stages = {f"s{at}": {"run": "x", "own-job": True, "when": when} for at, when in enumerate(whens)}
    assert len(titles(json.dumps({"modes": "a", "stages": stages}))) == 260


def test_a_stage_whose_files_changed_runs_though_no_mode_names_them():
    config = "{modes: {a: {paths: a/**}}, stages: {one: {run: x}, two: {run: x, paths: two/**}}}"
    assert chosen(["two/x"], config=config) == "a (two)"


def test_events_labels_and_a_dispatch_choose_by_when():
    assert chosen(["gen/a"], labels=["ci slow"]) == "plain (unit, slow)"
    assert chosen(event="push", labels=["other"]) == ALL
    assert chosen(event="") == chosen(event="schedule") == ALL.replace(")", ", slow)")
    assert chosen(event="workflow_dispatch", stages="slow", modes="plain") == "plain (slow)"
    assert chosen(event="push", stages="slow") == ""
    assert "slow" in chosen(["README.md"], tests="a.py")


def test_inputs_do_not_change_which_files_are_covered():
    assert chosen(["csrc/a.hip"], modes="plain") == "plain (unit)"


def test_when_leaves_the_python_that_the_asan_mode_implies():
    assert matrix("modes: {asan: {when: push}}").jobs[0].plan.python == "3.11"


def test_a_job_of_its_own_has_its_install_and_time_limit_and_waits_for_what_it_needs():
    config = """
        modes: a
        install: all
        timeout-minutes: 10
        max-parallel: 2
        stages:
          one: {run: x}
          own: {run: x, own-job: true, install: more, timeout-minutes: 90, needs: one}
          two: {run: x}
          last: {run: x, own-job: true}
    """
    jobs = [(job.plan.job_id().stages, job.plan.installs, job.timeout_minutes) for job in matrix(config).jobs]
    assert jobs == [
        (("one", "two"), ("all",), 10),
        (("own",), ("all", "more"), 90),
        (("last",), ("all",), 10),
    ]
    assert matrix().max_parallel == 2


def test_one_event_may_start_256_jobs():
    def config(size, **keys):
        stages = {f"s{number}": {"run": "x", **keys} for number in range(size)}
        stages["s0"] = {**stages["s0"], "when": "push"}
        stages["s1"] = {**stages["s1"], "when": keys.get("when", "push")}
        return json.dumps({"modes": "a", "stages": stages})

    assert len(titles(config(256, **{"own-job": True}))) == 256
    assert "257 jobs" in (said := refusal(config(257, **{"own-job": True}))) and "share a job" in said
    assert len(titles(config(257, when="schedule", **{"own-job": True}))) == 257
    assert titles(config(300)) == ["a (s0 and 299 more)"]


@pytest.mark.parametrize(
    ("keys", "cure"),
    [
        ("paths: [docs/]", "such as docs/**"),
        ("paths: ./a", "from the repository's root"),
        ("paths: c++/**", "Put a backslash"),
        ("paths: '[z-a]'", "is no pattern"),
        ("paths: ['!docs/**']", "has no `!`"),
        ("paths: []", "Add one"),
        ("when: pull-request", 'Did you mean "pull_request"'),
        ("when: 'label:'", "label:NAME"),
        ("when: []", "is empty"),
        ("install: more", "Add `own-job: true`"),
        ("timeout-minutes: 5", "Add `own-job: true`"),
        ("ignore-paths: a", "Move it to the top level"),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_cure(keys, cure):
    said = refusal(f"stages:\n  unit:\n    run: x\n    {keys}\n").replace("'pull_request'", '"pull_request"')
    assert said.startswith(".github/rocm-ci.yml:4: stages.unit.") and cure in said
