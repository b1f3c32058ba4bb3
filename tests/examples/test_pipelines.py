"""The pipelines under examples/, each run with its config as it stands."""

import json
import subprocess
import sys

import pytest
import yaml

from support.builds import CONFIG, FOUR_GPUS, bazel_environment, copy_example
from support.project import ROOT

CALLER = ".github/workflows/ci.yml"
PIPELINES = ["bazel-matrix", "staged-pytest", "crash-heavy-jax", "partitioned-cards", "many-stages"]
AS_IT_IS = ("--python", sys.executable)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_caller_and_its_config_are_short_and_fit_the_workflow(name, tool):
    folder = ROOT / "examples" / name
    assert sum(len((folder / file).read_text().splitlines()) for file in (CALLER, CONFIG)) <= 60
    call = yaml.safe_load((folder / CALLER).read_text())["jobs"]["unit-tests"]
    workflow = yaml.load((ROOT / ".github/workflows/unit-tests.yml").read_text(), yaml.BaseLoader)
    declared = workflow["on"]["workflow_call"]
    assert set(call.get("with", ())) <= set(declared["inputs"])
    assert set(call.get("secrets", ())) <= set(declared["secrets"])
    subprocess.run([tool("actionlint"), folder / CALLER], check=True)


@pytest.mark.parametrize(
    ("mode", "secret", "message"),
    [
        ("asan", "a key for remote execution", "(remote, sanitized: yes)"),
        ("py3.14", "", "(local, sanitized: no)"),
    ],
)
@pytest.mark.full
def test_bazel_matrix(project, tool, tmp_path, mode, secret, message):
    env = bazel_environment(tool, tmp_path / "bazel") | {
        "ROCM_CI_SECRET_1": secret,
        "ROCM_CI_SECRET_2": secret,
    }
    run = copy_example("bazel-matrix", project).cli("run", "--mode", mode, env=env)
    assert {(test["stage"], test["id"], test["outcome"]) for test in run.results["tests"]} == {
        ("single-gpu", "//:matmul_test", "passed"),
        ("single-gpu", "//:fft_test", "failed"),
        ("multi-gpu", "//:all_reduce_test", "passed"),
    }, run
    assert (run.code, run.results["problems"]) == (1, [])
    assert message in run.log("fft_test")
    assert not list(project.path.glob("plugin/rbe.*"))


@pytest.mark.full
def test_staged_pytest(project):
    copy_example("staged-pytest", project)
    ours = f"py3.{sys.version_info.minor}"  # A mode with an environment of its own, to install the wheel in.
    config = project.path / CONFIG
    config.write_text(config.read_text().replace("[py3.11, py3.12]", ours))
    assert project.cli("build", "--out", "built").code == 0
    (project.path / "build_wheel.py").unlink()
    run = project.cli("run", "--wheels", "built/wheels", env=FOUR_GPUS)
    assert (run.code, run.totals) == (0, {"passed": 5}), run
    assert [test["stage"] for test in run.results["tests"]] == [*["one-chip"] * 3, "printing", "all-chips"]
    assert "chips 1.0" in run.stdout and "gfx942" in run.stdout


@pytest.mark.full
def test_crash_heavy_jax(project):
    run = copy_example("crash-heavy-jax", project).cli("run", *AS_IT_IS, env=FOUR_GPUS)
    assert (run.code, run.totals) == (1, {"passed": 5, "crashed": 1, "timeout": 2, "failed": 1}), run
    causes = {test["id"].partition("::")[2]: test["cause"] for test in run.results["tests"] if test["cause"]}
    assert causes == {
        "test_fft[f16]": "fft-abort",
        "test_eigh[4]": "eigh-hang",
        "test_eigh[8]": "eigh-hang",
        "test_solve": "missing-lowering",
    }
    assert run.test("test_mesh")["stage"] == "multi-gpu"
    crashes = (run.folder / "crashed_tests.jsonl").read_text().splitlines()
    assert "tests/fft_test.py::test_fft[f16]" in [json.loads(line)["nodeid"] for line in crashes]


@pytest.mark.full
def test_partitioned_cards(project):
    copy_example("partitioned-cards", project)
    run = project.cli(
        "run", *AS_IT_IS, '--pytest-args=-m "not slow"', env={"ROCM_CI_SYSROOT": "8xmi300x-cpx"}
    )
    assert (run.code, run.totals) == (0, {"passed": 16, "flaky": 2}), run
    first_gpus = {int(test["attempts"][0]["devices"][0]) for test in run.results["tests"]}
    assert len({gpu // 8 for gpu in first_gpus}) == len(first_gpus) <= 4  # Eight partitions to a card.
