"""Result folders that earlier releases wrote still open, whole. Never regenerate one: add another."""

import json
import shutil
from pathlib import Path

import pytest

from rocm_ci.journal.history import History

STORED = sorted(Path(__file__).parent.glob("format-*"))


def within(stored, now):
    """Later releases may add keys, and nothing else."""
    if isinstance(stored, dict):
        return all(key in now and within(value, now[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(now) and all(map(within, stored, now))
    return stored == now


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, project):
    return Path(shutil.copytree(request.param, project.path / "stored"))


def test_it_is_reported_as_it_was(project, stored):
    before = json.loads((stored / "results.json").read_text())
    done = project.cli("report", stored, "--out", "again")
    assert done.code == 1
    for test in (*before["tests"], *done.results["tests"]):
        test["cause"] = test["cause"] is not None  # Each red test keeps a cause, whose name may get better.
        test.pop("cause_key", None)  # It is made anew. An earlier one is still compared as it was.
    for part in ("totals", "tests", "problems"):
        assert within(before[part], done.results[part]), part
    assert "Segmentation fault" in done.log("test_crashes")


def test_it_can_be_rerun_with_its_recorded_settings(project, stored):
    names = ["passes", "skips", "fails", "crashes", "hangs", "flaky", "known"]
    project.write({"test_kinds.py": "".join(f"def test_{name}(): pass\n" for name in names), "mended": ""})
    done = project.cli("rerun", stored, "--out", "again", env={"ROCM_CI_SYSROOT": "4xmi300x"})
    assert done.code == 0
    assert [done.test(f"test_{name}")["outcome"] for name in ("fails", "crashes", "hangs")] == ["flaky"] * 3


def test_its_history_is_read(stored):
    history = History.load(stored / "history.json")
    assert history.for_stage("py", "unit")["test_kinds.py::test_flaky"].outcomes == "k"


def test_a_failure_that_passed_as_old_still_does(project):
    """Before format 3, only the folder's history.json told what the run had been compared with."""
    shutil.copytree(Path(__file__).with_name("old-failure-in-format-2"), project.path / "stored")
    assert project.cli("report", "stored", "--out", "merged").code == 0
    (project.path / "merged/history.json").unlink()
    assert [project.cli(command, "merged").code for command in ("triage", "report")] == [0, 0]
    assert [project.cli(command, "stored").code for command in ("rerun", "report", "triage")] == [0, 0, 0]
    assert project.cli("report", "stored", "--fail-on", "any").code == 1


def test_what_it_was_compared_with_is_journalled_before_a_rerun_adds_to_it(project):
    stored = shutil.copytree(Path(__file__).with_name("old-failure-in-format-2"), project.path / "stored")
    project.cli("rerun", stored)
    (stored / "history.json").unlink()
    assert project.cli("triage", stored).code == 0
