"""`rocm-ci init`."""

import subprocess
import sys

import pytest
import yaml

from rocm_ci.config.starter import starting_config
from support import validator
from support.configs import CONFIG, matrix
from support.project import ROOT

TORCH_BUILD = """\
[build-system]  # For pip.
requires = [
  "setuptools[core]>=77",  # Not "wheel".
  'torch >= 2.4',
  "setuptools-scm; python_version >= \\"3.9\\"",
]
[project]
name = "kernels"
[project.optional-dependencies]
test = ["numpy"]
"""


@pytest.fixture
def first_plans(project, monkeypatch):
    """The plan of each job, from the config that init writes for these files."""

    def make(files):
        monkeypatch.chdir(project.write({".github/keep": "", **files}).path)
        return [job.plan for job in matrix(starting_config(project.path)).jobs]

    return make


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
        (
            {"pyproject.toml": "[project]\n[dependency-groups]\nlint = []\ntest = ['expecttest']"},
            'pip install "pip>=25.1"  # For --group.\npip install --group test -e . pytest',
            ["pytest"] * 2,
        ),
        ({"MODULE.bazel": ""}, "", ["bazel"]),
        ({"CMakeLists.txt": ""}, "", ["ctest"]),
    ],
)
def test_the_starting_config_fits_the_project(first_plans, files, install, kinds):
    plan = first_plans(files)[0]
    assert (plan.install, [stage.kind for stage in plan.stages]) == (install, kinds)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_torch_extension_builds_against_the_images_torch(project, first_plans, encoding, newline):
    project.write({"requirements/test.txt": ""})
    (project.path / "pyproject.toml").write_text(TORCH_BUILD, encoding, newline=newline)
    [plan] = first_plans({})
    assert plan.image.startswith("rocm/pytorch:") and f"_py{plan.python}_" in plan.image
    assert plan.install.splitlines() == [
        """pip install 'setuptools[core]>=77' 'setuptools-scm; python_version >= "3.9"' """
        "-r requirements/test.txt pytest",
        'pip install --no-build-isolation -e ".[test]"',
    ]


@pytest.mark.parametrize(
    ("files", "has_torch", "isolated"),
    [
        ({"setup.py": "from torch.utils.cpp_extension import CUDAExtension"}, True, False),
        ({"pyproject.toml": "[project]", "CMakeLists.txt": "find_package(Torch REQUIRED)"}, True, False),
        ({"pyproject.toml": "[project]\ndependencies = ['a[b]', 'torch']"}, True, True),
        ({"setup.py": "setup(install_requires=['torch>=2'])"}, True, True),
        ({"requirements.txt": "numpy\ntorch>=2"}, True, True),
        ({"setup.py": "# import torch", "requirements.txt": "torch-tools\n# torch"}, False, True),
        ({"pyproject.toml": "[project]\nkeywords = ['torch']\ndependencies = ['torchfix']"}, False, True),
    ],
)
def test_torch_is_found_where_projects_name_it(first_plans, files, has_torch, isolated):
    plans = first_plans(files)
    assert ("pytorch" in plans[0].image, len(plans)) == (has_torch, 1 if has_torch else 4)
    assert ("--no-build-isolation" not in plans[0].install) == isolated


def test_only_the_requirements_of_the_tests_are_installed(first_plans):
    wanted = [
        "dev-requirements.txt",
        "requirements/rocm.txt",
        "requirements_test.txt",
        "tests/requirements.txt",
    ]
    others = ["requirements/cuda.txt", "requirements-docs.txt", "docs/requirements.txt", "tests/base.txt"]
    plan = first_plans(dict.fromkeys(wanted + others, ""))[0]
    assert plan.install == f"pip install -r {' -r '.join(wanted)} pytest"


@pytest.mark.parametrize(
    ("files", "depth"),
    [
        ({"pyproject.toml": "[project]\n[tool.setuptools_scm]"}, 0),
        ({"pyproject.toml": "[build-system]\nrequires = ['hatchling', 'hatch-vcs']"}, 0),
        ({"setup.py": "setup(use_scm_version=True)"}, 0),
        ({"setup.py": "", "setup.cfg": "[options]\nsetup_requires = setuptools_scm"}, 0),
        ({"pyproject.toml": "[project]  # No setuptools-scm."}, None),
    ],
)
def test_a_version_from_git_gets_the_whole_history(first_plans, files, depth):
    assert first_plans(files)
    assert yaml.safe_load(CONFIG.read_text()).get("fetch-depth") == depth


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
    assert "pull_request.number" in caller["concurrency"]["group"]
    assert caller["concurrency"]["cancel-in-progress"] == "true"
    assert job["with"].keys() <= workflow["on"]["workflow_call"]["inputs"].keys()
    assert project.cli("plan").stdout.startswith(".github/rocm-ci.yml: 4 jobs")
    assert validator.faults(path) == []
    subprocess.run([tool("actionlint"), path], cwd=project.path, check=True)


@pytest.mark.parametrize(("mode", "cause"), [("release", "abort"), ("asan", "heap-buffer-overflow")])
@pytest.mark.full
def test_a_cmake_project_keeps_its_assertions_and_takes_asan(project, tool, mode, cause):
    program = (
        "#include <assert.h>\n#include <stdlib.h>\nint main(int n) { assert(((char *)malloc(n))[n] == 99); }"
    )
    lists = "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nenable_testing()\n"
    lists += "add_executable(a a.c)\nadd_test(a a)\ntarget_compile_options(a PRIVATE -w -O0)"
    project.write({"a.c": program, "CMakeLists.txt": lists}).cli("init")
    project.write({CONFIG: (project.path / CONFIG).read_text().replace("[release]", "[release, asan]")})
    path = f"{project.environment()['PATH']}:{tool('cmake').parent}"
    done = project.cli("run", "--mode", mode, "--python", sys.executable, env={"PATH": path})
    assert (done.code, done.red_problems) == (1, []) and cause in done.stdout.lower(), done


def test_a_broken_pyproject_is_named_and_nothing_is_written(project):
    done = project.write({"pyproject.toml": "[project]\nname = \n"}).cli("init")
    assert done.code == 2 and "pyproject.toml is not TOML" in done.stderr and "line 2" in done.stderr
    assert not (project.path / ".github").exists()


def test_init_overwrites_nothing(project):
    project.write({".github/rocm-ci.yaml": "image: mine\n"})
    assert "Kept .github/rocm-ci.yaml" in project.cli("init", "--repository", "me/ci").stdout
    again = project.cli("init")
    assert (again.code, "exist already" in again.stderr) == (2, True)
    assert not (project.path / CONFIG).exists()
    assert (project.path / ".github/rocm-ci.yaml").read_text() == "image: mine\n"
    assert "uses: me/ci/" in (project.path / ".github/workflows/rocm-ci.yml").read_text()
