"""Other people's suites, other versions, and the installed product."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import faults
from compare import compare
from support.project import ROOT, Run


def environment(tool, folder, python, *packages):
    uv = [tool("uv"), "--quiet", "--system-certs"]
    subprocess.check_call([*uv, "venv", "--python", python, folder])
    subprocess.check_call([*uv, "pip", "install", "--compile-bytecode", "--python", folder, *packages])
    return folder / "bin/python"


@pytest.mark.full
@pytest.mark.parametrize(("package", "at_least"), [("numpy.polynomial", 500), ("numpy", 40_000)])
def test_numpy_ends_as_under_pytest(project, package, at_least):
    args = ["--pyargs", package, "-m", "not slow"]
    tests, differences = compare(
        sys.executable, args, ["--workers", "2"], project.path, project.environment()
    )
    assert differences == []
    assert tests > at_least


@pytest.mark.full
@pytest.mark.parametrize(
    ("python", "version"),
    [
        ("3.10", "7.0.*"),
        ("3.10", "9.*"),
        ("3.11", "7.*"),
        ("3.12", "8.0.*"),
        ("3.13", "8.*"),
        ("3.14", "9.*"),
    ],
)
def test_fidelity_on_other_versions(tool, tmp_path, python, version):
    plugins = ["pytest-xdist", "pytest-timeout", "pytest-rerunfailures", "pytest-cov"]
    if not version.startswith("9"):
        plugins.append("pytest-subtests")
    other = environment(tool, tmp_path / "env", tool(f"python{python}"), f"pytest=={version}", *plugins)
    tests = ["-m", "full or not full", "tests/frameworks/pytest/test_fidelity.py"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests]
    assert subprocess.call(command, cwd=ROOT, env={**os.environ, "ROCM_CI_TEST_PYTHON": str(other)}) == 0


@pytest.mark.full
@pytest.mark.parametrize(("source", "python"), [("wheel", "3.10"), ("git", "3.14")])
def test_an_installed_rocm_ci_runs_the_main_job(tool, tmp_path, project, source, python):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.check_call([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT])
        [requirement] = tmp_path.glob("rocm_ci-*.whl")
    subprocess.check_call([tool(f"python{python}"), "-m", "venv", tmp_path / "env"])
    subprocess.check_call([tmp_path / "env/bin/pip", "install", "-q", requirement, "pytest"])
    project.write({"test_é x.py": "import os\ndef test_a(): os.abort()\ndef test_b(): pass"})
    command = [tmp_path / "env/bin/rocm-ci", "run", "--python", tmp_path / "env/bin/python"]
    env = project.environment({"ROCM_CI_SYSROOT": "4xmi300x"})
    done = subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True)
    run = Run(done.returncode, done.stdout, done.stderr, project.path / "rocm-ci-results")
    assert (run.code, run.totals) == (1, {"crashed": 1, "passed": 1})
    assert "test_a" in (run.folder / "report.html").read_text()


def test_the_benchmark_of_failures_tells_a_kept_result_from_a_lost_one():
    programs = Path(sys.executable).parent
    found = [faults.try_fault(tool, "segfault in a test", programs) for tool in ("rocm-ci", "pytest")]
    assert found == ["ok", "results lost"]
