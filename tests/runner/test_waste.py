"""GPU time is not spent on what cannot work, and the likeliest failures come first."""

import json
import subprocess

import pytest


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "code"), [([], 3), pytest.param(["--no-stop-hopeless"], 1, marks=pytest.mark.full)]
)
def test_a_wrong_wheel_stops_the_stage_and_a_rerun_picks_up_the_rest(project, flags, code):
    source = """
        import os, pytest
        @pytest.mark.parametrize("n", range(24))
        def test(n): assert os.path.exists("mended"), "HIP error: invalid device function"
    """
    done = project.write({"test_a.py": source}).cli("test", "--workers", 2, *flags)
    assert (done.code, "not-run" in done.totals) == (code, code == 3), done
    assert flags or "no kernel for this GPU" in done.red_problems[0]
    assert project.write({"mended": ""}).cli("rerun", "rocm-ci-results").code == 0


def test_the_files_that_a_pull_request_changed_run_first(project):
    source = "def test(): print(__name__, file=open('order', 'a'))"
    project.write({f"test_{name}.py": source for name in "abc"})
    script = """
        git() { command git -c user.name=ci -c user.email=ci@example.com "$@"; }
        git init -qb main; git add .; git commit -qm base; git checkout -qb topic
        echo >> test_c.py; git commit -qam change; git checkout -q main; git merge -q --no-ff -m merge topic
    """
    subprocess.run(["bash", "-ec", script], cwd=project.path, check=True)
    project.cli("test", "--workers", 1, env={"GITHUB_BASE_REF": "main"})
    assert (project.path / "order").read_text().split() == ["test_c", "test_a", "test_b"]


@pytest.mark.full
def test_auto_backs_off_from_a_full_card_and_the_history_remembers(project):
    source = """
        import fcntl, time, pytest
        @pytest.mark.parametrize("n", range(40))
        def test(n):
            with open("card", "w") as card:
                try: fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError: raise RuntimeError("HIP out of memory") from None
                time.sleep(0.05)
    """
    history = {"format": 1, "stages": [{"mode": "default", "stage": "tests", "workers": [2, False]}]}
    project.write({"test_a.py": source, "history.json": json.dumps(history)})
    env = {"ROCM_CI_SYSROOT": "4xmi300x", "ROCR_VISIBLE_DEVICES": "0"}
    first = project.cli("test", "--workers-per-card", "auto", "--history", "history.json", env=env)
    assert first.code == 0 and "failed from contention with 2" in first.stdout, first
    second = project.cli("test", "--workers-per-card", "auto", "--history", "rocm-ci-results", env=env)
    assert second.totals == {"passed": 40} and "chose 1 worker" in second.stdout, second
