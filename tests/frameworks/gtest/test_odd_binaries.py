"""GoogleTest binaries that are large, hard to name or to follow, or that run as ranks of Open MPI."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.builds import FOUR_GPUS, configure, write_program

MPI = "--allow-run-as-root --oversubscribe --bind-to none -np 2"


@pytest.fixture(scope="session")
def odd_binary(tmp_path_factory, tool, gtest_flags):
    path = tmp_path_factory.mktemp("gtest") / "odd"
    subprocess.check_call([tool("g++"), Path(__file__).with_name("odd.cpp"), "-o", path, *gtest_flags])
    return path


@pytest.fixture
def run(project, odd_binary):
    (project.path / "odd").symlink_to(odd_binary)

    def run(wanted, mode="", **keys):
        stage = {"gtest": "odd", "args": f"--gtest_filter={wanted}", "env": {"MODE": mode}, "workers": 1}
        configure(project, {"s": stage | keys})
        return project.cli("run", "--python", sys.executable, env=FOUR_GPUS)

    return run


def outcomes(done):
    return {name.partition(".")[2].rpartition(".")[2]: outcome for name, outcome in done.outcomes.items()}


def test_odd_names_each_get_their_own_outcome(run):
    done = run("Names.*")
    assert outcomes(done) == {
        **dict.fromkeys(["a::b", "last"], "passed"),
        **dict.fromkeys(["a--b", "twice", "long"], "failed"),
    }, done
    assert not done.red_problems


def test_a_case_that_redirects_stdout_hides_no_other(run):
    done = run("Silent.*")
    expected = {"takes_stdout": "passed", "fails": "failed", "skips": "skipped", "passes": "passed"}
    assert (outcomes(done), done.red_problems) == (expected, []), done
    assert "wrong sum" in done.log("fails")


def test_a_main_that_insists_on_its_filter_is_run_or_named_once(run):
    done = run("*", "own filter", isolate="test")
    assert done.code == 1 and len(done.red_problems) == 1, done
    assert "Let its `main` keep a filter" in done.red_problems[0]


def test_a_list_that_changes_is_named_once_with_the_cure(run):
    done = run("Drawn.*")
    assert (done.code, done.totals, len(done.red_problems)) == (1, {"not-run": 3}, 1), done
    assert "fixed seed" in done.red_problems[0]


@pytest.mark.parametrize(("how", "mode"), [("launcher", ""), ("launcher", "quiet"), ("wrapper", "quiet")])
def test_a_case_passes_only_on_every_rank(run, project, tool, how, mode):
    mpirun = f"{tool('mpirun')} {MPI}"
    write_program(project.path / "wrapper", f'#!/bin/sh\nexec {mpirun} ./odd "$@"\n')
    # mpirun may drop the first rank's console when the second fails, and only a console shows a skip.
    skips, chosen = ({}, "Ranks.*-Ranks.skips") if mode else ({"skips": "skipped"}, "Ranks.*")
    done = run(chosen, mode, gpus=2, **({"launcher": mpirun} if how == "launcher" else {"gtest": how}))
    found = outcomes(done)
    assert (done.code, found.pop("crashes_on_one"), found.pop("fails_on_one")) == (1, "crashed", "failed"), (
        done
    )
    assert found == {"first": "passed", **skips, "last": "passed"}, done


def test_a_skip_is_known_though_the_launcher_holds_the_console_back_as_it_ends(run, project, tool):
    late = f'#!/bin/bash\n{tool("mpirun")} {MPI} "$@" > "out$$"; code=$?\n'
    write_program(project.path / "late", late + 'sleep 1.5; cat "out$$"; exit $code\n')
    done = run("Ranks.skips:Ranks.last", "quiet", gpus=2, launcher="./late")
    assert outcomes(done) == {"skips": "skipped", "last": "passed"}, done


def test_a_large_binary_takes_few_starts_and_each_case_runs_once(run, project):
    done = run("Many.*", "many", workers=4, reruns=1)
    assert done.totals == {"passed": 7959, "failed": 40, "crashed": 1}, done.totals
    ran = [int(number) for number in (project.path / "ran").read_text().split()]
    assert sorted(one for one in ran if one % 200 != 7 and one != 4001) == [
        one for one in range(8000) if one % 200 != 7 and one != 4001
    ]
    # About 25, as the workers happen to share the cases. A process for each rerun would make it over 60.
    assert len((project.path / "starts").read_text()) <= 35


def test_a_binary_that_is_not_executable_or_has_no_case_is_named(run, project, odd_binary):
    (project.path / "odd_copy").write_bytes(odd_binary.read_bytes())
    done = run("Nothing.*", gtest="odd*")
    assert done.code != 0 and "odd_copy is not executable" in done.log("odd_copy"), done
    assert any("odd has no case to run" in line for line in done.results["caveats"])
