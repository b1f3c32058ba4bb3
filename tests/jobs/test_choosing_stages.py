"""Local runs that `paths` and `when` choose, and stages with an install of their own."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from rocm_ci.environments.witness import Witness
from rocm_ci.journal.stage_history import RECENT_RUNS
from rocm_ci.plan import JobPlan, LeftOut
from support.builds import CONFIG, FOUR_GPUS, OUR_VERSION, configure, copy_example
from support.journals import Concluded, Ran, write_job
from support.repositories import commit, git

AS_IT_IS = ("--python", sys.executable)


def test_the_example_runs_what_each_change_needs_and_says_what_that_saves(project):
    base = commit(copy_example("many-stages", project), {})

    def run(*flags, command="run"):
        return project.cli(command, *flags, *AS_IT_IS * (command == "run"), env=FOUR_GPUS)

    def stages(done):
        assert done.code == 0, done
        return {test["stage"] for test in done.results["tests"]}

    assert len(stages(run("--event", "schedule", "--out", "out"))) == 5
    change = ("--base", base, "--event", "pull_request", "--history", "out")
    project.write({"docs/new.rst": "", "plan.txt": "what a shell kept"})
    done = run(*change)
    assert not stages(done) and "Green: no stage had to run" in done.stdout, done
    assert "basics, attention, lora, distributed (every changed file is in `ignore-paths`)" in done.caveats
    assert "That saves about" in done.caveats and "That saves about" in done.stdout
    assert project.cli("rerun").code == project.cli("report", "rocm-ci-results").code == 0

    git(project.path, "mv", "engine/lora/__init__.py", "docs/lora.py")
    plan = json.loads(run(*change, "--label", "ci-models", "--json", command="plan").stdout)
    assert [job["title"] for job in plan["jobs"]] == ["py3.12 (basics)", "py3.12 (lora)", "py3.12 (models)"]
    assert [one["stage"] for one in plan["left_out"]] == ["attention", "distributed"]
    done = run(*change)
    assert done.code == 1 and "no longer exist" not in done.caveats, done
    git(project.path, "mv", "docs/lora.py", "engine/lora/__init__.py")
    assert stages(project.cli("rerun", env=FOUR_GPUS)) == {"basics", "lora"}


def test_keys_and_flags_without_effect_are_named(project):
    config = (
        "{modes: a, stages: {unit: {run: x, paths: [src/**, '*.py'], when: [push, schedule, label:big]}}}"
    )
    workflow = "on: [push]\njobs: {a: {uses: org/rocm-ci/.github/workflows/unit-tests.yml@v1}}"
    commit(project, {CONFIG: config, "a.py": "", ".github/workflows/a.yml": workflow})
    said = project.cli("plan", "--base", "HEAD", "--event", "push", "--label", "small").stdout
    for words in (
        "matches 'src/**'.",
        "names schedule",
        "label 'big'",
        "--base has no",
        "--label small has no",
    ):
        assert words in said.replace('"', "'"), said
    assert said.count("Note:") == 5


def run_for_a_change_to_a(project, stage, mode=None, **keys):
    """Of two stages, `paths` choose the first."""
    stages = {"a": {**stage, "paths": ["a/**"]}, "b": {"run": "./b/tool", "paths": ["b/**"]}}
    base = commit(configure(project, stages, mode, **keys), {"b/tool.c": "int main() {}", "a/data": ""})
    return project.write({"a/data": "new"}).cli("run", "--base", base, *AS_IT_IS)


@pytest.mark.parametrize(("source", "code"), [("", 0), ("import pytest\ndef test_a(): pytest.skip()", 3)])
def test_a_chosen_stage_may_be_empty_but_skips_alone_are_not_green(project, source, code):
    done = run_for_a_change_to_a(project.write({"a/test_a.py": source}), {"pytest": "a", "allow-empty": True})
    assert (done.code, "Nothing ran" in done.stdout) == (code, bool(code)), done


@pytest.mark.parametrize(
    ("build", "code"),
    [
        ("cc $CFLAGS b/tool.c -o b/tool $LDFLAGS", 0),
        ('cc $CFLAGS -shared -fPIC b/tool.c -o "$ROCM_CI_TEMP/libtool.so.1"', 0),
        ("cc -c b/tool.c; cc tool.o -o b/tool $LDFLAGS; cp -L $(cc -print-file-name=libasan.so) b/", 1),
        ("mkdir CMakeFiles; cc $CFLAGS b/tool.c -o CMakeFiles/a.out; ln -s $(printf %0300d 0) long.so", 1),
        ("cc $CFLAGS b/tool.c -o b/older $LDFLAGS; touch -d 2020-01-01 b/older", 1),
    ],
)
def test_chosen_stages_need_not_load_instrumented_code_but_the_build_must_make_some(project, build, code):
    done = run_for_a_change_to_a(project, {"run": "true"}, {"sanitizer": "address"}, build=build)
    assert (done.code, "The stage a loaded no instrumented code" in done.caveats) == (code, not code), done
    assert [one["code"] for one in done.results["problems"]] == ["uninstrumented"] * code


@pytest.mark.parametrize(("origin", "found"), [("checkout", True), ("elsewhere", False)])
def test_instrumented_code_counts_in_a_package_that_came_from_the_checkout(tmp_path, origin, found):
    packages, witness = (
        tmp_path / "venv/lib/python3.12/site-packages",
        Witness(tmp_path / "job/own/witness.so"),
    )
    files = {
        witness.library: "",
        packages / "tool.so": "\0__asan_version_mismatch_check_v8\0",
        packages / "tool-1.dist-info/RECORD": "tool.so,,",
        packages / "tool-1.dist-info/direct_url.json": json.dumps({"url": (tmp_path / origin).as_uri()}),
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    os.utime(packages / "tool.so", (0, 0))  # As in an installer's cache.
    assert witness.finds_instrumented(tmp_path / "checkout", str(tmp_path / "venv/bin/python"), True) == found


def test_without_a_build_the_instrumented_code_of_the_last_one_counts(project):
    build = "cc $CFLAGS b/tool.c -o b/tool $LDFLAGS"
    assert run_for_a_change_to_a(project, {"run": "true"}, {"sanitizer": "address"}, build=build).code == 0
    again = ("run", "--base", "HEAD", "--no-build", *AS_IT_IS)
    (project.path / ".git/info/exclude").write_text("/b/tool\n")
    done = project.cli(*again)
    assert (done.code, list(done.outcomes)) == (0, ["a"]), done
    (project.path / "b/tool").unlink()
    assert [one["code"] for one in project.cli(*again).results["problems"]] == ["uninstrumented"]


def test_a_stages_own_install_reaches_no_other_stage_and_needs_still_hold(project):
    probe = 'test -e "$ROCM_CI_TEMP/extra"'
    stages = {
        "own": {"run": probe, "own-job": True, "install": 'touch "$ROCM_CI_TEMP/extra"'},
        "plain": {"run": f"! {probe}"},
        "broken": {"run": "test -e mended", "own-job": True, "install": "true"},
        "later": {"run": "true", "needs": "broken"},
    }
    stages = {name: {**stage, "gpus": 0} for name, stage in stages.items()}
    project.write({CONFIG: json.dumps({"python": OUR_VERSION, "install": "cd /; exit 0", "stages": stages})})
    for done in (project.cli("run", *AS_IT_IS), project.cli("rerun")):
        assert done.outcomes == {"own": "passed", "plain": "passed", "broken": "failed", "later": "not-run"}
    project.write({"mended": ""})
    assert project.cli("rerun").totals == {"passed": 3, "flaky": 1}


@pytest.mark.parametrize("may_fail", [True, False])
def test_a_stage_that_may_fail_may_fail_in_its_own_install(project, may_fail):
    own = {"run": "true", "gpus": 0, "own-job": True, "install": "false", "allow-failure": may_fail}
    stages = {"own": own, "plain": {"run": "true", "gpus": 0}}
    project.write({CONFIG: json.dumps({"modes": "a", "stages": stages})})
    done = project.cli("run", *AS_IT_IS)
    assert (done.code == 0) == may_fail and done.outcomes["plain"] == "passed", done
    assert "The install" in done.stdout


def test_a_baselines_tests_are_not_gone_from_a_stage_that_was_left_out(tmp_path):
    whole = write_job(tmp_path / "whole", {"unit": [Ran("a")], "slow": [Ran("b")]})
    plan = JobPlan(left_out=(LeftOut("py3.12", "slow", "of `when`"),))
    for name, facts in {"chosen": {"plan": plan}, "dropped": {}}.items():
        done = Concluded(write_job(tmp_path / name, [Ran("a")], **facts), baseline=whole)
        assert bool(done.report.vanished) == ("Gone since" in done.verbose) == (name == "dropped")


def test_runs_that_leave_a_stage_out_do_not_age_its_history(project):
    stages = {"quick": {"run": "true", "when": "push"}, "slow": {"pytest": "", "when": "schedule"}}
    config = {"modes": "a", "fail-on": "new", "max-new-skips": 0, "workers": 1, "stages": stages}
    project.write({CONFIG: json.dumps(config), "test_b.py": "def test_b(): pass"})
    project.write({"test_a.py": "def test_old(): assert 0\ndef test_fine(): pass"})
    project.cli("run", *AS_IT_IS, "--event", "schedule")
    file = project.path / "rocm-ci-results/history.json"
    assert project.cli("run", *AS_IT_IS, "--event", "push", "--history", file).code == 0
    history = json.loads(file.read_text())
    history["runs"] += [{**history["runs"][-1], "number": 3 + later} for later in range(RECENT_RUNS)]
    file.write_text(json.dumps(history))
    night = ("run", *AS_IT_IS, "--event", "schedule", "--history", file, "--out", "out")
    assert project.cli(*night).code == 0
    project.write({"test_b.py": "import pytest; pytest.importorskip('absent')"})
    assert "max-new-skips" in project.cli(*night).red_problems[0]


@pytest.mark.parametrize("when", ["push", ["schedule", "label:it's }} big"]])
def test_init_reacts_to_labels_only_where_the_config_names_one(project, tool, when):
    commit(project, {CONFIG: json.dumps({"stages": {"slow": {"run": "x", "when": when}}})})
    assert project.cli("init").code == 0
    file = project.path / ".github/workflows/rocm-ci.yml"
    subprocess.run([tool("actionlint"), file], check=True)
    workflow = yaml.safe_load(file.read_text())
    events, starts = workflow[True], workflow["jobs"]["unit-tests"].get("if", "")
    # A run that another label starts has a group of its own, and so cancels nothing.
    group = " ".join(workflow["concurrency"]["group"].split())
    assert (f"({starts}) && github.event.pull_request.number || github.run_id" in group) == (when != "push")
    assert bool(events["pull_request"]) == ("schedule" in events) == (when != "push")
    assert "Note:" not in project.cli("plan").stdout
