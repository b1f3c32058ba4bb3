"""The workflow under act with its test job in a real container, set up by the real bootstrap."""

import pytest

from support import private_docker
from support.bare_python import copy_without_pip, download_wheels

CALLER = """
on: push
jobs:
  unit-tests:
    uses: org/rocm-ci/.github/workflows/unit-tests.yml@v1
    with:
      image: fake-rocm:test
      container-options: >-
        --device=/dev/null:/dev/kfd --group-add video --cap-add=SYS_PTRACE
        --security-opt seccomp=unconfined --shm-size 16G
      install: pip install pytest
      pytest-args: tests
"""

SUITE = """
import ctypes, os, shutil, stat, pytest

def test_the_container_has_its_options():
    assert stat.S_ISCHR(os.stat("/dev/kfd").st_mode) and 44 in os.getgroups()
    assert shutil.disk_usage("/dev/shm").total == 16 * 2**30

def test_the_tools_packages_are_not_the_projects():
    with pytest.raises(ImportError):
        import junitparser

def test_crash():
    ctypes.string_at(0)

@pytest.mark.multiaccelerator
def test_all_gpus():
    assert os.environ["ROCR_VISIBLE_DEVICES"] == "0,1,2,3"
"""


@pytest.mark.full
@pytest.mark.timeout(900)
def test_in_an_image_with_only_python_3_10_and_no_pip(caller, github, tool, tmp_path):
    with private_docker.daemon(tmp_path) as docker:
        copy_without_pip(tool("python3.10"), tmp_path / "image/usr/local")
        private_docker.import_image(docker, tmp_path / "image", "fake-rocm:test")
        wheels = download_wheels(tool("python3.10"), tmp_path / "wheels", "pytest")
        config = f"modes: py3.10\nvolumes: ['{wheels}:{wheels}:ro', '{github.store}:{github.store}']"
        caller.commit(
            {".github/workflows/ci.yml": CALLER, ".github/rocm-ci.yml": config, "tests/test_a.py": SUITE}
        )
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels}
        caller.programs.insert(0, tool("python3.10").parent)  # The plan and report jobs set up from them too.
        run = caller.run(env={"ROCM_CI_TOOL_PYTHON": "", **offline})
    assert run.code == 1 and "SIGSEGV" in run.summary, run
    assert {test["id"].partition("::")[2]: test["outcome"] for test in run.results["tests"]} == {
        "test_the_container_has_its_options": "passed",
        "test_the_tools_packages_are_not_the_projects": "passed",
        "test_crash": "crashed",
        "test_all_gpus": "passed",
    }
    assert run.results["problems"] == []
