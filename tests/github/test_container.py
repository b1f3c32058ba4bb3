"""The workflow under act with its test job in a real container, set up by the real bootstrap."""

import re

import pytest

from support import dev_image, private_docker
from support.bare_python import copy_without_pip, download_wheels
from support.project import ROOT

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


EXTENSION = {
    "pyproject.toml": """
        [build-system]
        requires = ["setuptools>=77", "setuptools-scm>=8"]
        build-backend = "setuptools.build_meta"

        [project]
        name = "doubler"
        license = "MIT"
        dynamic = ["version"]
        optional-dependencies = {test = ["pytest"]}

        [tool.setuptools]
        py-modules = []
        ext-modules = [{name = "doubler", sources = ["doubler.c"]}]

        [tool.setuptools_scm]
        """,
    "doubler.c": """
        #include <Python.h>
        static PyObject *twice(PyObject *self, PyObject *x) { return PyNumber_Add(x, x); }
        static PyMethodDef methods[] = {{"twice", twice, METH_O}, {0}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "doubler", 0, -1, methods};
        PyMODINIT_FUNC PyInit_doubler(void) { return PyModule_Create(&module); }
        """,
    "tests/test_doubler.py": """
        import doubler, importlib.metadata, importlib.util

        def test_twice():
            assert doubler.twice(21) == 42

        def test_the_version_is_from_the_tag():
            assert importlib.metadata.version("doubler").startswith("2.5.1.dev1+")

        def test_the_image_is_as_bare_as_the_real_one():
            assert int(importlib.metadata.version("setuptools").split(".")[0]) < 77
            assert not importlib.util.find_spec("ensurepip")
        """,
    "tests/test_ignored.py": "def test_that_an_archive_lacks(): pass",
    ".gitattributes": "tests/test_ignored.py export-ignore\n.gitattributes export-ignore",
}


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_readmes_snippet_in_an_image_like_its_own(caller, github, tool, tmp_path):
    snippet = re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    wheels = download_wheels(
        tool("python3.11"), tmp_path / "wheels", "pytest", "setuptools", "setuptools-scm"
    )
    # The volumes stand in for the network.
    options = f"--device=/dev/null:/dev/kfd -v {wheels}:{wheels}:ro -v {github.store}:{github.store}"
    snippet = re.sub("runner: .*", "runner: one-gpu\n      modes: py3.11, asan", snippet)
    snippet = re.sub("image: .*", f"image: dev:test\n      container-options: {options}", snippet)
    caller.commit({".github/workflows/ci.yml": snippet, **EXTENSION})
    caller.git("tag", "v2.5.0")
    caller.commit({})
    offline = {"ROCM_CI_TOOL_PYTHON": "", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels}
    caller.programs.insert(0, tool("python3.11").parent)
    with private_docker.daemon(tmp_path) as docker:
        docker("import", dev_image.archive(), "dev:test", check=True)
        assert docker("run", "--rm", "--network=none", "dev:test", "git").returncode == 127
        run = caller.run(env=offline)
        assert run.code == 0, run
        assert (run.results["totals"]["passed"], run.results["problems"]) == (8, [])
        assert not any("instrumented" in caveat for caveat in run.results["caveats"])

        no_sources = "-v /dev/null:/etc/apt/sources.list"
        caller.commit({".github/workflows/ci.yml": snippet.replace(options, f"{options} {no_sources}")})
        run = caller.run(run=2, env=offline)
    assert run.code == 1 and "apt-get could not install it" in run.log, run
    assert all("marks `export-ignore`" in problem["message"] for problem in run.results["problems"])
    assert (len(run.results["problems"]), run.results["totals"]["passed"]) == (2, 0)
