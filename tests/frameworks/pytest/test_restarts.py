"""Replacements are cheap and change no outcome, and a suite that cannot be imported is given up."""

import json
import os
import sys
import time

import pytest

from rocm_ci.frameworks.pytest.starts import Headroom
from rocm_ci.gpus.load import Load
from rocm_ci.gpus.sysroot import Folder
from support.builds import as_if_slow

NOTE = "import os\ndef note(text):\n    with open('notes', 'a') as f: f.write(f'{text}\\n')\n"
DIES = "import os\ndef test_dies(): os._exit(1)"


@pytest.fixture
def run(project):
    return lambda *args: project.cli("test", "--python", sys.executable, "--workers", 1, *args)


def test_a_replacement_imports_every_file_but_builds_only_its_own(project, run):
    project.write({f"test_{name}.py": f"{NOTE}note('{name}')\n{DIES}" for name in "ab"})
    hook = "def pytest_itemcollected(item): note(item.path.stem)"
    project.write({"conftest.py": NOTE + hook})
    assert run().totals == {"crashed": 2}
    assert (project.path / "notes").read_text().split() == ["a", "test_a", "b", "test_b", "a", "b", "test_b"]


def test_a_file_that_differs_when_built_late_is_collected_with_the_rest(project, run):
    hook = "def pytest_collection_modifyitems(items): items[:] = items[::2]"
    project.write(
        {"test_a.py": DIES, "test_b.py": "def test_x(): pass\ndef test_y(): pass", "conftest.py": hook}
    )
    done = run()
    assert done.outcomes == {"test_a.py::test_dies": "crashed", "test_b.py::test_y": "passed"}
    assert "fell back" not in json.dumps(done.results)


def test_a_lazy_pass_is_marked(project, run):
    project.write({"test_a.py": DIES, "test_b.py": "def test_y(): pass"})
    assert run("--lazy").test("test_y")["attempts"][0]["lazy"]


def test_lazy_results_are_counted_and_marked(project, run):
    project.write({"test_a.py": DIES, "test_b.py": DIES})
    done = run("--lazy")
    assert "With `lazy`, 1 result of" in json.dumps(done.results)
    assert sum("lazy" in test["attempts"][0] for test in done.results["tests"]) == 1


def test_isolating_files_says_what_it_costs_if_that_is_minutes(project, run, tmp_path, monkeypatch):
    project.write({f"test_{name}.py": "def test_x(): pass" for name in "ab"})
    assert "every process imports" not in json.dumps(run("--isolate", "file").results["notices"])
    as_if_slow(tmp_path, monkeypatch)
    assert "every process imports every file" in json.dumps(run("--isolate", "file").results["notices"])


def test_a_stage_stops_when_every_import_dies(project, run):
    project.write({f"test_{n}.py": f"{NOTE}note({n})\nos._exit(1)" for n in range(5)})
    assert "was stopped early" in json.dumps(run().results)
    assert (project.path / "notes").read_text().split() == ["0", "1", "2", "4", "3"]


def test_broken_imports_do_not_stop_a_healthy_file(project, run):
    project.write({f"test_{n}.py": "import os; os._exit(1)" for n in range(3)})
    project.write({"test_z.py": "def test_x(): pass"})
    assert run().totals == {"crashed": 3, "passed": 1}


@pytest.mark.parametrize(
    ("idle", "used", "free_gib", "room"),
    [(1, 0, 32, True), (0, 0, 32, False), (1, 1, 32, False), (1, 0, 1, False)],
)
def test_a_spare_needs_an_idle_cpu_within_the_quota_and_memory(
    project, monkeypatch, idle, used, free_gib, room
):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    headroom = Headroom(Load(1, Folder(project.path)))
    project.write(
        {
            "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {free_gib << 20} kB\n",
            "proc/stat": f"cpu{min(os.sched_getaffinity(0))} 0 0 0 {idle * os.sysconf('SC_CLK_TCK')}\n",
            "sys/fs/cgroup/cpu.stat": f"usage_usec {used * 10**6}\n",
        }
    )
    monkeypatch.setattr(time, "monotonic", lambda: 1.0)
    assert [headroom.claim(), headroom.claim()] == [room, False]
