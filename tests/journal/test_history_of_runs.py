"""A history knows which run each outcome came from, in whatever order the runs ended."""

import random

import pytest

from rocm_ci.journal import history as module
from rocm_ci.journal.history import History
from support.journals import Concluded, Ran, write_job

OUTCOMES = {"p": "passed", "f": "failed", "s": "skipped", "k": "failed passed"}


def run(folder, serial, letters, earlier):
    tests = [Ran(name, OUTCOMES[letter], "E   KeyError: 1") for name, letter in letters.items()]
    Concluded(
        write_job(folder, [Ran("ok"), *tests], serial=serial, commit=f"{serial:040}", edits={}),
        history=earlier,
    )
    return History.load(folder)


@pytest.mark.parametrize("seed", range(12))
def test_overlapping_runs_come_to_what_runs_in_order_would(tmp_path, seed):
    rng = random.Random(seed)
    truth = {n: {name: rng.choice("ppffsk") for name in "abc" if rng.random() < 0.8} for n in range(1, 8)}
    in_order = saved = History()
    for serial, letters in truth.items():
        in_order = run(tmp_path / f"a{serial}", serial, letters, in_order)
    copies = [saved]
    for serial in sorted(truth, key=lambda serial: serial + 3 * rng.random()):
        known = rng.choice(copies[-2:])  # It may have missed the last one that was saved.
        copies.append(run(tmp_path / f"b{serial}", serial, truth[serial], known.until(serial)).merged(known))
    for copy in copies:
        saved = copy.merged(saved)
    stage, expected = (one.of_stage("py3.12", "unit") for one in (saved, in_order))
    found = {
        one.serial: {it.name: it.letter for it in stage.entries_at(one.number)} for one in saved.runs.values()
    }
    assert list(found.items()) == [(serial, {"ok": "p", **letters}) for serial, letters in truth.items()]
    for name in (name for name, letter in truth[7].items() if letter == "f"):
        assert stage.failing_since(name).last_good == expected.failing_since(name).last_good


def test_the_size_limit_is_reported(tmp_path, monkeypatch):
    for place in (module, "rocm_ci.jobs.conclude"):
        monkeypatch.setattr(f"{getattr(place, '__name__', place)}.MAX_TESTS", 2)
    done = Concluded(write_job(tmp_path, [Ran(name) for name in "abc"]))
    assert "keeps 2 tests of all modes, so it drops 1" in done.results["caveats"][0]
