"""`rocm-ci init`."""

import subprocess

import pytest
import yaml

from rocm_ci.cli import starter
from support.configs import CONFIG, matrix
from support.project import ROOT


@pytest.mark.parametrize(
    ("files", "install", "kinds"),
    [
        ({}, "pip install pytest", ["pytest", "pytest"]),
        (
            {
                "pyproject.toml": "[project]\n[project.optional-dependencies]\ndocs = []\ntests = []",
                "CMakeLists.txt": "",
            },
            'pip install -e ".[tests]" pytest',
            ["pytest", "pytest"],
        ),
        (
            {"pyproject.toml": "[tool.ruff]", "requirements.txt": ""},
            "pip install -r requirements.txt pytest",
            ["pytest"] * 2,
        ),
        ({"MODULE.bazel": ""}, "", ["bazel"]),
        ({"CMakeLists.txt": ""}, "", ["run"]),
    ],
)
def test_the_starting_config_fits_the_project(project, files, install, kinds):
    plan = matrix(starter.config(project.write(files).path)).jobs[0].plan
    assert (plan.install, [stage.kind for stage in plan.stages]) == (install, kinds)


def test_init_writes_a_caller_that_fits_the_workflow(project, tool):
    for arguments in (
        ["init", "-qb", "master"],
        ["remote", "add", "origin", "git@example.com:acme/kernels.git"],
    ):
        subprocess.run(["git", *arguments], cwd=project.path, check=True)
    assert project.cli("init").code == 0
    path = project.path / ".github/workflows/rocm-ci.yml"
    caller = yaml.load(path.read_text(), yaml.BaseLoader)
    job = caller["jobs"]["unit-tests"]
    assert (job["uses"], caller["on"]["push"]) == (
        "acme/rocm-ci/.github/workflows/unit-tests.yml@v1",
        {"branches": ["master"]},
    )
    workflow = yaml.load((ROOT / ".github/workflows/unit-tests.yml").read_text(), yaml.BaseLoader)
    # A shared group holds one waiting run, so a push would cancel a rerun that waits on the same branch.
    assert "github.run_id" in caller["concurrency"]["group"] and "merge_group" in caller["on"]
    assert job["with"].keys() <= workflow["on"]["workflow_call"]["inputs"].keys()
    assert project.cli("plan").stdout.startswith(".github/rocm-ci.yml: 4 jobs")
    subprocess.run([tool("actionlint"), path], cwd=project.path, check=True)


def test_init_overwrites_nothing(project):
    project.write({".github/rocm-ci.yaml": "image: mine\n"})
    assert "Kept .github/rocm-ci.yaml" in project.cli("init", "--repository", "me/ci").stdout
    again = project.cli("init")
    assert (again.code, "exist already" in again.stderr) == (2, True)
    assert not (project.path / CONFIG).exists()
    assert (project.path / ".github/rocm-ci.yaml").read_text() == "image: mine\n"
    assert "uses: me/ci/" in (project.path / ".github/workflows/rocm-ci.yml").read_text()
