import subprocess
import sys

import pytest

from support.builds import FOUR_GPUS, copy_example
from support.project import Run


def demo(project):
    done = subprocess.run(
        [sys.executable, "demo.py"],
        cwd=project.path,
        env=project.environment(),
        capture_output=True,
        text=True,
    )
    return Run(done.returncode, done.stdout, done.stderr, project.path / "rocm-ci-results")


def test_the_demo_goes_as_planned_and_asan_blames_the_overflow_on_its_test(project):
    run = demo(copy_example("demo", project))
    assert run.code == 0, run
    assert run.stdout.endswith(f"The report is {run.folder / 'report.html'}\n")
    assert (run.folder / "report.html").exists()
    overflow = {test["mode"]: test for test in run.results["tests"] if test["id"].endswith("running_total")}
    sanitized = overflow.pop("asan")
    assert [sanitized["outcome"], *(test["outcome"] for test in overflow.values())] == ["crashed", "passed"]
    log = (run.folder / sanitized["attempts"][0]["log"]).read_text()
    assert "heap-buffer-overflow" in log and "in vector_running_total" in log and "vector.c:31" in log
    [segfault] = [test for test in run.results["tests"] if test["mode"] == "asan" and "empty" in test["id"]]
    assert len({test["cause"] for test in run.results["tests"] if "empty" in test["id"]}) == 1
    assert "vector.c:20 in vector_first" in segfault["attempts"][0]["message"]
    assert "in test_first_of_an_empty_vector" in (run.folder / segfault["attempts"][0]["log"]).read_text()


@pytest.mark.full
def test_the_demo_fails_when_a_test_does_something_else(project):
    source = copy_example("demo", project).path / "vector.c"
    source.write_text(source.read_text().replace("int most = 0", "int most = values[0]"))
    run = demo(project)
    assert run.code == 1 and "test_maximum_of_negative_values: expected failed, got passed" in run.stderr


@pytest.mark.full
@pytest.mark.parametrize("mode", ["py3.11", "py3.12", "py3.13", "py3.14", "asan"])
def test_the_demo_in_each_built_in_mode(project, tool, mode):
    """Each mode finds its own Python, and installs pytest for it."""
    version = "3.11" if mode == "asan" else mode.removeprefix("py")
    python = tool(f"python{version}")
    copy_example("demo", project).write(
        {"tests/test_version.py": f"import sys\ndef test_version(): assert sys.version[:4] == '{version}'"}
    )
    path = f"{project.environment()['PATH']}:{python.parent}"
    run = project.cli("run", "--mode", mode, env={"PATH": path, "UV_OFFLINE": 1, **FOUR_GPUS})
    crashes = 2 if mode == "asan" else 1
    assert run.totals == {"passed": 10 - crashes, "failed": 1, "crashed": crashes, "timeout": 1}, run
    assert (run.code, run.red_problems) == (1, [])
    assert run.test("test_version")["outcome"] == "passed"
