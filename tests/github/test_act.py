"""The workflows under act, called from a separate repository. Stand-ins replace GitHub's own actions."""

import sys
from pathlib import Path

import pytest

from support.act import package_index_variables
from support.project import ROOT
from support.steps import MAKE_WHEEL

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
CONFIG = ".github/rocm-ci.yml"
WORKFLOW = ".github/workflows/ci.yml"

CALLER = """
on:
  push:
  pull_request:
  pull_request_target:
  workflow_dispatch:
    inputs:
      rerun-of:
jobs:
  unit-tests:
    uses: org/rocm-ci/.github/workflows/unit-tests.yml@v1
    with:
      modes: ${{ vars.MODES }}
      pytest-args: tests
      rerun-of: ${{ inputs.rerun-of }}
"""

HEALTHY = """
import os, pytest

def test_pinned():
    print("::error::from a test")
    assert len(os.environ["ROCR_VISIBLE_DEVICES"]) == 1

@pytest.mark.multiaccelerator
def test_all():
    assert os.environ["ROCR_VISIBLE_DEVICES"] == "0,1,2,3"
"""

ONE_MODE = ["--var", f"MODES=py{PYTHON}"]


@pytest.mark.full
def test_green_on_a_healthy_suite_and_the_next_run_gets_its_history_and_cache(caller, github):
    config = "cache: deps\nsetup: mkdir -p deps; echo $GITHUB_RUN_ID >> deps/runs; echo runs $(cat deps/runs)"
    sha = caller.commit({WORKFLOW: CALLER, CONFIG: config, "tests/test_a.py": HEALTHY})
    run = caller.run(flags=ONE_MODE)
    assert run.code == 0, run
    assert [(test["stage"], test["outcome"]) for test in run.results["tests"]] == [
        ("single-gpu", "passed"),
        ("multi-gpu", "passed"),
    ]
    assert github.states(sha) == ["pending", "success"]
    assert f"py{PYTHON} (single-gpu, multi-gpu)" in {
        line.get("job", "").split("/")[-1].strip() for line in run.lines
    }

    # The second run also loses its job's results.
    lost = caller.run(run=2, flags=ONE_MODE, env={"STAND_IN_LOSES": "*+job-*"})
    assert "test_pinned" in next(lost.artifacts.glob("*+plan-1/*/history.json")).read_text()
    assert "runs 1 2" in lost.log
    assert lost.code == 1 and "delivered no results" in lost.summary, lost
    assert github.states(sha)[-1] == "error"


@pytest.mark.parametrize("undoes_a_fix", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_pull_request_on_an_untested_base(caller, github, undoes_a_fix):
    config = f"fail-on: new\nworkers: 1\nmodes: {{a: {{python: {PYTHON}}}}}\nstages: {{unit: {{pytest: ''}}}}"
    broken, mended = (f"def test_fine(): pass\ndef test_old(): assert {truth}" for truth in (0, 1))
    base = caller.commit({WORKFLOW: CALLER, CONFIG: config, "tests/test_a.py": broken})
    if undoes_a_fix:
        assert caller.run().results["verdict"] == "red"
        base = caller.commit({"tests/test_a.py": mended})
    head = caller.commit({"tests/test_a.py": broken, "README": ""})
    caller.git(
        "reset", "--quiet", caller.git("commit-tree", "HEAD^{tree}", "-p", base, "-p", head, "-m", "Merge")
    )
    github.add_pull(7, head)
    request = {"number": 7, "head": {"sha": head}, "base": {"ref": "main"}}
    run = caller.run("pull_request", {"number": 7, "pull_request": request}, run=2)
    assert (run.code, run.results["compared_with"]) == (undoes_a_fix, base), run


def test_red_on_a_segfault_and_then_a_dispatch_reruns_only_that_test(caller, github, tmp_path):
    suite = f"""
    import ctypes, os, pathlib, pytest

    @pytest.mark.parametrize("name", ["fine", "crash"])
    def test_it(name):
        with open("{tmp_path}/ran", "a") as ran:
            print(os.environ["MODE"], name, file=ran)
        if name == "crash" and os.environ["MODE"] == "b" and not os.path.exists("{tmp_path}/mended"):
            print("::error::from a test")
            ctypes.string_at(0)
    """
    config = f"python: {PYTHON}\nworkers: 1\nmodes: {{a: {{env: {{MODE: a}}}}, b: {{env: {{MODE: b}}}}}}\n"
    base = caller.commit({WORKFLOW: CALLER, CONFIG: config + "stages: {unit: {pytest: ''}}"})
    head = caller.commit({"tests/test_a.py": suite})
    merge = caller.git("commit-tree", "HEAD^{tree}", "-p", base, "-p", head, "-m", "Merge")
    caller.git("reset", "--quiet", merge)
    github.add_pull(7, head)
    github.parents[merge] = [base, head]

    red = caller.run("pull_request", {"number": 7, "pull_request": {"number": 7, "head": {"sha": head}}})
    assert red.code == 1 and "SIGSEGV" in red.summary and "test_it[crash]" in red.summary, red
    assert "test_it[crash]" in (red.report / "crashed_tests.jsonl").read_text()
    assert not any(line.get("command") == "error" and line.get("arg") == "from a test" for line in red.lines)
    assert (github.states(head), len(github.comments)) == (["pending", "failure"], 1)

    assert (
        "[Report page](https://github.example/artifacts/rocm-ci+unit-tests+page-1.html)"
        in github.comments[0]["body"]
    )
    assert red.summary.count("## ❌ Red: 1 failure") == 2  # The red job's own, and the whole run's.

    github.add_run(1, head, "pull_request")
    (tmp_path / "ran").unlink()
    (tmp_path / "mended").touch()
    caller.commit({"tests/test_a.py": "raise SystemExit('the branch has moved on')"})
    green = caller.run("workflow_dispatch", {"inputs": {"rerun-of": "1"}}, run=2)
    assert (green.code, green.started) == (0, {"b (unit)"}), green
    assert (tmp_path / "ran").read_text() == "b crash\n"
    assert (green.results["totals"]["passed"], green.results["totals"]["flaky"]) == (3, 1)
    assert github.states(head)[2:] == ["pending", "success"]
    assert ["/runs/2/" in comment["body"] for comment in github.comments] == [True]


def test_pull_request_target_is_refused_before_the_checkout(caller, github):
    caller.commit({WORKFLOW: CALLER})
    run = caller.run("pull_request_target")
    assert run.code == 1 and "does not test under `pull_request_target`" in run.log, run
    assert "Main Check out" not in run.log
    assert (run.started, github.requests) == (set(), [])


@pytest.mark.full
def test_a_caller_that_uses_every_input(caller):
    config = f"""
    modes: {{main: {{python: {PYTHON}}}, other: {{}}}}
    stages: {{unit: {{pytest: tests}}, other: {{run: "false"}}}}
    secrets: {{secret-1: ONE, secret-2: {{file: two.key}}, secret-3: THREE, secret-4: FOUR}}
    """
    suite = """
    import os, pathlib, pytest

    def test_inputs(pytestconfig):
        assert os.path.exists("built.txt") and os.path.exists("installed.txt")
        assert "given by an input" in pytestconfig.getini("markers")
        assert os.environ["GIVEN"] == "by an input"
        visible = str({**os.environ, "GITHUB_TOKEN": "act sets this, and GitHub does not"})
        assert "token-of-the-run" not in visible and "registry-pw" not in visible

    def test_secrets():
        assert os.environ["ONE"] == os.environ["FOUR"] and "THREE" not in os.environ
        pytest.skip(os.environ["ONE"] + " " + pathlib.Path("two.key").read_text())

    def test_left_out():
        assert False
    """
    workflow = Path(__file__).with_name("every_input.yml").read_text()
    caller.commit({WORKFLOW: workflow, "ci/settings.yaml": config, "my project/tests/test_a.py": suite})
    run = caller.run(
        flags=["-s", "PASSWORD=registry-pw", "-s", "ONE=first-secret", "-s", "TWO=second-secret"]
    )
    assert run.code == 0, run
    [job] = run.artifacts.glob("*+job-*")
    assert f"outputs green 1 {run.report.name} {job.name}" in run.log
    assert "[test-with-login]" in run.log
    stored = "".join(path.read_text() for path in run.artifacts.rglob("*") if path.is_file())
    assert "*** ***" in stored and "first-secret" not in stored and "second-secret" not in stored


@pytest.mark.full
def test_a_build_job_and_two_waves(caller):
    config = f"""
    modes: {{a: {{python: {PYTHON}}}}}
    build: {{run: python make_wheel.py, wheels: "*.whl", runner: cpu}}
    stages:
      one: {{run: python -I -c "import tiny", runner: one-gpu}}
      all: {{run: "true", gpus: all, needs: one}}
    """
    caller.commit({WORKFLOW: CALLER, CONFIG: config, "make_wheel.py": MAKE_WHEEL})
    run = caller.run()
    assert (run.code, run.started) == (0, {"build a", "a (one)", "a (all)"}), run
    assert run.results["totals"]["passed"] == 2


@pytest.mark.full
def test_the_manuals_workflow_of_single_actions(caller):
    manual = (ROOT / "docs/workflows.md").read_text()
    workflow = manual.split("# .github/workflows/own.yml")[1].split("```")[0].replace("3.12", PYTHON)
    caller.commit({WORKFLOW: workflow, "tests/test_a.py": HEALTHY})
    run = caller.run()
    assert run.code == 0 and "2 passed" in run.summary, run
    assert len(list(run.artifacts.glob("*/*/report.html"))) == 1


def test_explain_needs_only_a_run_and_a_test(caller, github):
    config = (
        f"python: {PYTHON}\nrunner: one-gpu\nworkers: 1\nsecrets: {{secret-1: KEY}}\nstages: "
        f"{{unit: {{pytest: ''}}}}"
    )
    suite = "import os\ndef test_a(): assert not os.environ['KEY']"
    secrets = "    secrets: {secret-1: '${{ secrets.KEY }}'}\n"
    sha = caller.commit(
        {
            WORKFLOW: CALLER.replace("  workflow_dispatch:\n    inputs:\n      rerun-of:\n", "") + secrets,
            CONFIG: config,
            "tests/test_a.py": suite,
        }
    )
    caller.run(flags=["-s", "KEY=first-secret"])
    github.add_run(1, sha)
    workflow = (
        "on: workflow_dispatch\njobs:\n  why:\n    uses: org/rocm-ci/.github/workflows/explain.yml@v1\n"
    )
    caller.commit({WORKFLOW: workflow + "    with: {run: '1', test: 'tests/test_a.py::test_a'}\n" + secrets})
    run = caller.run("workflow_dispatch", run=2, flags=["-s", "KEY=first-secret"])
    assert run.code == 0 and "reproducible: it fails by itself" in run.summary, run


def test_publish(caller, github):
    workflow = """
    on: workflow_run
    jobs:
      publish:
        uses: org/rocm-ci/.github/workflows/publish.yml@v1
        with: {workflow: ci.yml, name: gpu}
    """
    caller.commit({".github/workflows/publish.yml": workflow})
    github.add_run(9, "a" * 40, "pull_request", "stranger/widget")
    run = caller.run("workflow_run", {"workflow_run": {"id": 9}})
    assert (run.code, github.states("a" * 40, "rocm-ci/gpu")) == (0, ["failure"]), run


@pytest.mark.full
def test_the_five_default_modes_with_no_config(caller, tool):
    pythons = [tool(f"python3.{minor}").parent for minor in (11, 12, 13, 14)]
    workflow = CALLER.replace("pytest-args: tests", "install: pip install --quiet pytest")
    caller.commit({WORKFLOW: workflow, "tests/test_a.py": HEALTHY})
    caller.programs += pythons
    run = caller.run(env=package_index_variables())
    assert run.code == 0, run
    assert (len(run.started), run.results["totals"]["passed"]) == (5, 10)
