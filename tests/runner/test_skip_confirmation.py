"""One card's word is not enough for a skip, an import error or a smaller collection."""

import signal

import pytest

from support.builds import FOUR_GPUS
from support.processes import wait_until

# The framework cannot see the card SICK, and says so at once. On the others it takes a while to start.
HEAD = """
import os, pathlib, time, pytest
GPU = os.environ.get("ROCR_VISIBLE_DEVICES")
SEES = GPU != os.environ.get("SICK", "")
time.sleep(SEES * float(os.environ.get("START", 1)))
def note(name):
    with open("ran", "a") as file: file.write(f"{name} {GPU}\\n")
"""
MANY = "@pytest.mark.parametrize('n', range(40))\ndef test_op(n): {}assert n != 37\n"
FALLS_BACK = "def test_falls_back(): assert not SEES\n"
BLINDNESS = {
    "mark": f"@pytest.mark.skipif(not SEES, reason='no GPU')\n{MANY.format('')}",
    "call": MANY.format("SEES or pytest.skip(f'no GPU for {n}'); "),
    "xfail": MANY.format("SEES or pytest.xfail('no GPU'); "),
    "module": f"SEES or pytest.skip('no GPU', allow_module_level=True)\n{MANY.format('')}",
    "import": f"assert SEES\n{MANY.format('')}",
    "fewer": MANY.format("").replace("range(40)", "range(40 if SEES else 3)"),
}


def run(project, *args, **env):
    return project.cli("test", *args, env={**FOUR_GPUS, **env})


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        *((kind, []) for kind in BLINDNESS),
        ("module", ["--lazy"]),
    ],
)
def test_what_a_blind_card_said_is_run_elsewhere(project, kind, args):
    project.write({"test_a.py": HEAD + FALLS_BACK, "test_b.py": HEAD + BLINDNESS[kind]})
    done = run(project, *args, SICK=0, START=0.5)
    assert (done.totals, done.red_problems) == ({"passed": 39, "failed": 2}, []), done
    assert [problem["message"][:5] for problem in done.results["problems"]] == ["GPU 0"]


def test_a_file_that_must_run_in_one_process_is_run_elsewhere_whole(project):
    project.write({f"test_{name}.py": HEAD + FALLS_BACK + BLINDNESS["mark"] for name in "ab"})
    done = run(project, "--workers", 2, "--", "--dist", "loadfile", SICK=0, START=0)
    assert (done.totals, done.red_problems) == ({"passed": 78, "failed": 4}, []), done


def test_other_ids_on_a_blind_card_do_not_stand_in(project):
    source = "@pytest.mark.parametrize('on', ['gpu' if SEES else 'cpu'])\ndef test(on): assert on == 'cpu'"
    assert run(project.write({"test_a.py": HEAD + source}), "--workers", 2, SICK=0).blocking == {"test[gpu]"}


def test_a_healthy_run_confirms_each_reason_once(project):
    project.write({"test_a.py": HEAD + MANY.format("note(n); n % 2 or pytest.skip(f'why {n % 4}'); ")})
    done = run(project, START=0)
    assert (done.totals, done.results["problems"]) == ({"skipped": 20, "passed": 19, "failed": 1}, [])
    assert len((project.path / "ran").read_text().splitlines()) <= 44
    assert {len(test["attempts"]) for test in done.results["tests"]} == {1}


def test_with_no_second_card_a_skip_is_believed(project):
    project.write({"test_a.py": HEAD + FALLS_BACK + BLINDNESS["mark"]})
    assert run(project, "--workers", 1, SICK=0).totals == {"passed": 1, "skipped": 40}


def test_slots_that_collect_differently_lose_no_test(project):
    source = f"{HEAD}@pytest.mark.parametrize('n', range(3 if os.environ['ROCM_CI_WORKER'] == '1' else 1))"
    done = project.write({"test_a.py": f"{source}\ndef test(n): assert n < 2"}).cli("test", "--workers", 2)
    assert (len(done.outcomes), done.blocking >= {"test[2]"}) == (3, True), done
    assert "collected different tests" in done.stdout


@pytest.mark.parametrize("kind", ["mark", "fewer"])
def test_a_run_that_is_killed_before_a_second_card_answers_still_owes_it(project, kind):
    project.write(
        {"test_a.py": f"{HEAD}{BLINDNESS[kind]}def test_last(): note('last'); time.sleep(60 * (not SEES))"}
    )
    job = project.start("test", env={**FOUR_GPUS, "SICK": 0, "START": 60})
    wait_until((project.path / "ran").exists)
    job.send_signal(signal.SIGKILL)
    project.finish(job)
    assert project.cli("rerun", "rocm-ci-results", env={**FOUR_GPUS, "START": 0}).blocking == {"test_op[37]"}


def test_a_skip_that_its_group_causes_drains_no_card(project):
    source = "done = []\ndef test_a(): done.append(1)\ndef test_b(): done and pytest.skip('done'); assert 0"
    done = run(project.write({"test_a.py": HEAD + source}), "--", "--dist", "loadfile", START=0)
    assert (done.totals, done.results["problems"]) == ({"passed": 1, "skipped": 1}, []), done


@pytest.mark.full
def test_a_blind_card_does_not_deal_the_shards(project):
    project.write({"test_a.py": HEAD + BLINDNESS["fewer"]})
    for n in (1, 2):
        run(project, "--workers", 2, "--shard", f"{n}/2", "--out", f"s{n}", SICK=n - 1)
    merged = project.cli("report", "s1", "s2", "--out", "all")
    assert (merged.totals, merged.red_problems) == ({"passed": 39, "failed": 1}, [])
