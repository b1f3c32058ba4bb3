"""Worlds of a branch and a change to it. A failure may pass only if the change's own base has it too.

Each world has a few commits, of which some were tested: in any order, perhaps with other inputs, uncommitted
edits or another version of a package. The real command then judges the change.
"""

import json
import random
import sys

import pytest

from support.builds import OUR_VERSION
from support.repositories import commit, git, install_fake_package

SUITE = """
import json, os, pathlib, pytest, triton
KINDS = json.loads(pathlib.Path(__file__).with_name("kinds.json").read_text())
polluted = []

@pytest.mark.parametrize("name", KINDS)
def test(name):
    kind = KINDS[name]
    if kind == "crash": os.abort()
    if kind == "skip": pytest.skip("not today")
    if kind == "pollutes": polluted.append(name)
    if kind == "other": raise KeyError("scale")
    by_chance = pathlib.Path(os.environ["COUNTS"], str(os.getcwd() == os.environ["CHECKOUT"][1:]) + name)
    if kind == "flaky": by_chance.unlink() if by_chance.exists() else by_chance.touch()
    assert not {
        "known": True,
        "flaky": by_chance.exists(),
        "victim": bool(polluted),
        "old triton": triton.VERSION == "1",
        "nightly": "NIGHTLY" in os.environ,
    }.get(kind), "wrong"
"""
KINDS = ["pass", "pass", "known", "known", "other", "crash", "skip", "flaky", "old triton", "nightly"]
CONFIG = {
    "python": OUR_VERSION,
    "workers": 1,
    "fail-on": "new",
    "stages": {"unit": {"pytest": "-p no:cacheprovider"}},
}


def draw(rng):
    """The tests of each commit, of which the last is the change. Its last test is polluted, or else sound."""
    commits = [
        {**{name: rng.choice(KINDS) for name in "abc"}, "y": rng.choice(["pass", "pollutes"]), "z": "victim"}
    ]
    for _ in range(3):
        name = rng.choice("abcy")
        choices = ["pass", "pollutes"] if name == "y" else [*KINDS, *(one[name] for one in commits)]
        commits.append({**commits[-1], name: rng.choice(choices)})
    return commits


def failures(kinds):
    """How each test fails today, for the change's inputs and packages."""
    ways = {
        "known": "wrong",
        "other": "other",
        "crash": "crash",
        "victim": kinds["y"] == "pollutes" and "wrong",
    }
    return {name: ways[kind] for name, kind in kinds.items() if ways.get(kind)}


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.full] * (6 <= n != 112)) for n in range(120)]
)
def test_a_change_is_green_only_for_failures_that_its_base_has(seed, project, tmp_path):
    rng = random.Random(seed)
    *branch, change = draw(rng)
    change = {name: "pass" if kind == "flaky" else kind for name, kind in change.items()}
    packages, history = tmp_path / "packages", []
    env = {
        "PYTHONPATH": packages,
        "COUNTS": tmp_path,
        "CHECKOUT": f".{project.path}",
        "PYTHONDONTWRITEBYTECODE": 1,
    }
    project.write({"test_a.py": SUITE, ".github/rocm-ci.yml": json.dumps(CONFIG)})
    commits = [commit(project, {"kinds.json": json.dumps(kinds)}) for kinds in branch]

    def run(out, *flags, triton="2"):
        install_fake_package(packages, "triton", triton)
        return project.cli("run", "--python", sys.executable, "--out", out, *history, *flags, env=env)

    for number in rng.sample(range(3), rng.randint(0, 2)):
        git(project.path, "checkout", "-q", commits[number])
        twist = rng.choice([None, None, "old triton", "nightly", "edited"])
        if twist == "edited":
            project.write({"kinds.json": json.dumps(change)})
        run(f"out{number}", *["--env=NIGHTLY=1"] * (twist == "nightly"), triton="21"[twist == "old triton"])
        git(project.path, "checkout", "-qf", "main")
        history = ["--history", f"out{number}"]
    commit(project, {"kinds.json": json.dumps(change)})
    done = run("out", "--base", commits[-1])
    new = {f"test_a.py::test[{name}]" for name, _ in failures(change).items() - failures(branch[-1]).items()}
    found = {test["id"] for test in done.results["tests"] if test.get("new")}
    by_chance = {f"test_a.py::test[{name}]" for name, kind in branch[-1].items() if kind == "flaky"}
    unreached = {"test_a.py::test[z]"} if "crash" in branch[-1].values() else set()
    assert "does not exist" not in done.stdout, done
    # One stored failure of a flake that nobody has seen pass looks like a steady one.
    assert new - (by_chance if history else set()) <= found <= new | unreached, (branch, change, done)
    assert (done.code, done.results["compared_with"]) == (bool(found), commits[-1]), done
