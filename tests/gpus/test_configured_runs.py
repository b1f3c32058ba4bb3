"""From a config and a host's setting to what real pytest workers see."""

import sys

import pytest

from rocm_ci.gpus.topology import RENDER_NODES_FILE, VARIABLES_FILE
from support.hosts import write_host

SUITE = """
    import os, pytest

    def note():
        names = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_PREALLOCATE", "FLAG"]
        with open(os.environ["STAGE"] + ".seen", "a") as seen:
            print(*(os.environ.get(name) for name in names), sep="|", file=seen)

    note()

    @pytest.mark.parametrize("number", range(8))
    def test_it(number):
        pass
"""
CONFIG = """
    env: {FLAG: on}
    stages:
      dense: {pytest: , workers: 3, env: {STAGE: dense}}
      all: {pytest: , gpus: all, env: {STAGE: all}}
      cpu: {pytest: , gpus: 0, workers: 1, env: {STAGE: cpu}}
"""


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        (VARIABLES_FILE, "ROCR_VISIBLE_DEVICES=1,3\n"),
        pytest.param(
            RENDER_NODES_FILE,
            "--device /dev/dri/renderD136 --device /dev/dri/renderD152\n",
            marks=pytest.mark.full,
        ),
    ],
)
def test_every_stage_stays_inside_the_jobs_gpus(project, file, setting):
    write_host("4xmi300x", project.path / "host")
    project.write({"test_it.py": SUITE, ".github/rocm-ci.yml": CONFIG, f"host/{file}": setting})
    run = project.cli("run", "--python", sys.executable, env={"ROCM_CI_SYSROOT": "host"})
    assert (run.code, run.totals) == (0, {"passed": 24}), run
    seen = {path.stem: set(path.read_text().splitlines()) for path in project.path.glob("*.seen")}
    assert seen.pop("dense") <= {"1|0|false|on", "3|0|None|on"}
    assert seen == {"all": {"1,3|0,1|None|on"}, "cpu": {"||None|on"}}


@pytest.mark.parametrize("requirement", ["min-gpus: 8", pytest.param("arch: gfx950", marks=pytest.mark.full)])
def test_a_short_runner_exits_3_before_the_build(project, requirement):
    project.write({"test_it.py": SUITE, ".github/rocm-ci.yml": f"{requirement}\nbuild: touch built"})
    run = project.cli(
        "run", "--python", sys.executable, env={"ROCM_CI_SYSROOT": "4xmi300x", "RUNNER_NAME": "box-7"}
    )
    assert run.code == 3, run
    assert any("runner box-7 has 4 gfx942" in problem for problem in run.red_problems)
    assert not (project.path / "built").exists()
