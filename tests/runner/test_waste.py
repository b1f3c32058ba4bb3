"""GPU time is not spent on what cannot work, and the likeliest failures come first."""

import json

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
