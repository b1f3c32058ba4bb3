"""Holds rocm-ci to the judge, in many simulated worlds and in a sample of real ones."""

import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count, islice
from pprint import pformat

import pytest

from oracle import defects
from oracle.behaviour import (
    EVERY,
    GPU_FAULTS,
    KINDS,
    KNOWN,
    LATE,
    LOCKED_OUT,
    NO_MEMORY,
    ONE_BY_ONE,
    SHARE_A_PROCESS,
    SICKNESSES,
    is_reset,
)
from oracle.judge import Judge
from oracle.real import RealMachine, build_cases
from oracle.simulated import simulating
from oracle.story import config_of, play
from oracle.worlds import MILD, MILDER, THEMES, TOOLS, TRAPS, for_tool, generate, plain_world

BATCH, QUICK = 250, 1000
SIMULATED = int(os.environ.get("ROCM_CI_ORACLE_WORLDS", "10000"))
REAL, QUICK_REAL = 100, (4, 7, 17, 39, 40)
REAL_FOR_A_TOOL = 15
REPLAYED = os.environ.get("ROCM_CI_ORACLE_SEED")

FEATURES = {
    *EVERY,
    *(f"cards: {number}" for number in (1, 2, 3, 4)),
    *(
        f"kind: {kind}"
        for kind in KINDS
        if kind not in ("floods", *GPU_FAULTS, *LOCKED_OUT, *MILDER.values()) or kind == "known"
    ),
    *(f"theme: {name}" for name in (None, *THEMES)),
    *(f"sickness: {name}" for name in (None, *SICKNESSES)),
    *(f"rule: {key}" for key in ("tolerate", "skip", "test", "message", "log", "outcome", "mode")),
    *(f"compared with: {name}" for name in (None, "history", "history at the report", "baseline")),
    *("shared cards", "modes", "a mode that may fail", "shards", "a lost shard", "retries", "flaky-is-red"),
    *("groups", "reruns", "cancel", "kill", "cut", "an interrupted rerun", "several earlier runs"),
    *("fail-on: new", "max-new-skips", "workers-per-card: auto", "a mistyped --test"),
}


def cases_of(values, quick):
    return [pytest.param(value, marks=() if value in quick else pytest.mark.full) for value in values]


def cases(numbers, quick):
    return [int(REPLAYED)] if REPLAYED else cases_of(numbers, quick)


def hold_to_the_judge(world, machine, is_drawn=True):
    """Plays a world, and returns its judge. In one that was drawn from a seed, open defects pass."""
    real = isinstance(machine, RealMachine)
    known = [defect for defect in defects.OPEN if is_drawn and (real or not defect.real)]
    chosen = f"'tool_world and {world.tool}'" if world.tool else "real_world" if real else "simulated_world"
    tests = f"tests/oracle -k {chosen}"
    replay = [f"To replay it: ROCM_CI_ORACLE_SEED={world.seed} pytest {tests}"] * is_drawn
    try:
        story = play(world, machine)
    except Exception:
        print(pformat(world), *replay, sep="\n")
        raise
    judge = Judge(world, story)
    complaints = [
        one for one in judge.complaints() if not any(it.explains(one, world, story) for it in known)
    ]
    if complaints:
        events = [event for event in story.ledger if event.what != "listed"]
        print(pformat(world), *story.commands, *events, story.final, f"Its folder: {machine.home}", sep="\n")
        pytest.fail("\n".join([*complaints, *replay]), pytrace=False)
    return judge


@pytest.fixture(scope="session")
def gtest(tmp_path_factory, gtest_flags):
    return build_cases(tmp_path_factory.mktemp("oracle"), gtest_flags)


@pytest.fixture(scope="session")
def catch2(tmp_path_factory, gtest_flags):
    return build_cases(tmp_path_factory.mktemp("oracle"), ["-DWITH_CATCH2", *gtest_flags[:3], "-lCatch2"])


@pytest.fixture
def real_machine(project, tool, request):
    def make(world):
        name, binary = world.tool or world.framework, None
        if world.framework == "gtest":
            binary = request.getfixturevalue("catch2" if name == "catch2" else "gtest")
        program = {"ctest": "ctest", "ctest-cases": "ctest", "lit": "lit"}.get(name)
        return RealMachine(world, project, tool(program).parent if program else "", binary)

    return make


@pytest.mark.parametrize("first", cases(range(0, SIMULATED, BATCH), range(0, QUICK, BATCH)))
def test_simulated_worlds(first, tmp_path):
    expected, happened = Counter(), Counter()
    with simulating(tmp_path) as simulation:
        for seed in range(first, first + (1 if REPLAYED else BATCH)):
            simulation.enter(world := generate(seed), tmp_path / str(seed))
            judge = hold_to_the_judge(world, simulation)
            shutil.rmtree(simulation.home)
            expected[judge.expected] += 1
            happened.update({what for what, it_did in happenings(judge).items() if it_did})
    if not REPLAYED and first < QUICK:  # Among hundreds of batches, some lack a rare event.
        assert min(expected["green"], expected["red"]) > BATCH / 5 > expected["either"], expected
        assert happened.keys() == happenings(judge).keys()
        assert "quick passes" in simulation.shortcuts


def test_simulated_worlds_that_once_went_wrong(tmp_path):
    """The quick worlds have none like them. A change to `generate` changes what these seeds mean."""
    seeds = {
        "`auto` left no card to confirm skips": (1512, 11182),
        "a tolerated failure of a sick card hid a new skip": (52465, 58510),
        "a sick card ended the earlier tests of a group": (51384, 57184, 58334),
        "a skip's control could not be made": (11433, 14572, 55984),
        "neighbours' resets convicted a healthy card": (52795,),
        "a batch kept tests that another worker had taken": (98943,),
        "a group's repeat kept going to the card that skips it": (31922,),
        "a test that hangs was repeated for its group while its own retry was due": (99789,),
    }
    with simulating(tmp_path) as simulation:
        for seed in sum(seeds.values(), ()):
            simulation.enter(world := generate(seed), tmp_path / str(seed))
            hold_to_the_judge(world, simulation)


def test_simulated_binaries_with_many_cases(tmp_path):
    """A drawn world has few tests in each binary, so its batches are short and its reruns come alone."""
    expected = Counter()
    with simulating(tmp_path) as simulation:
        for seed in range(60):
            rng, drawn = random.Random(seed), generate(seed)
            kinds = rng.choices(["pass"] * 6 + ["flaky", "flaky", "known", "skip"], k=30)
            kinds[rng.randrange(30)] = rng.choice(["new", "crash", "known, then new"]) if seed % 2 else "pass"
            world = replace(
                plain_world("gtest", *kinds, rules=[{"tolerate": True, "message": KNOWN}]),
                seed=seed,
                retries=rng.choice([1, 2]),
                cards=drawn.cards,
                sick_card=drawn.sick_card,
                sickness=drawn.sickness,
                interruptions=dict(zip([("plain", 1)], drawn.interruptions.values(), strict=False)),
            )
            simulation.enter(world, tmp_path / str(seed))
            expected[hold_to_the_judge(world, simulation, is_drawn=False).expected] += 1
    assert min(expected["green"], expected["red"]) >= 15, expected
    assert simulation.shortcuts == {"quick passes", "batched reruns"}


def world_with_a_gpu_fault(seed):
    """A rule names the test that launches the kernel, the one after it, or neither."""
    rng, drawn = random.Random(seed), generate(seed)
    kinds, at = rng.choices(["pass"] * 5 + ["known", "skip"], k=12), rng.randrange(10)
    kinds[at] = rng.choice([*GPU_FAULTS, *LATE])
    kinds += ["pass"] * 16 * (kinds[at] == "hangs much later")
    world = plain_world(
        rng.choice(SHARE_A_PROCESS), *kinds, cards=rng.choice([1, 1, 2]), retries=rng.choice([0, 1])
    )
    named = [
        {"test": test.id} for test in rng.choice([[], [], *[[world.tests[at + one]] for one in (0, 0, 1)]])
    ]
    return replace(
        world,
        seed=seed,
        rules=[{"tolerate": True, **rule} for rule in ({"message": KNOWN}, *named)],
        reruns=drawn.reruns,
        interruptions=dict(zip([("plain", 1)], drawn.interruptions.values(), strict=False)),
    )


def test_simulated_gpu_faults(tmp_path):
    expected, moved = Counter(), Counter()
    with simulating(tmp_path) as simulation:
        for seed in range(200):
            simulation.enter(world := world_with_a_gpu_fault(seed), tmp_path / str(seed))
            judge = hold_to_the_judge(world, simulation, is_drawn=False)
            expected[judge.expected] += 1
            late = {(test.id, LATE[test.kind]) for test in world.tests if test.kind in LATE}
            moved[judge.expected] += any(test[1:] in late for test in judge.story.final.tests)
    assert min(expected["green"], expected["red"]) >= 20, expected
    assert min(moved["green"], moved["red"]) >= 5, moved


def test_a_hang_beyond_the_budget_is_not_excused(tmp_path, monkeypatch):
    monkeypatch.setattr("rocm_ci.jobs.serialised.MOST_RUNS", 0)
    with simulating(tmp_path) as simulation:
        world = plain_world("gtest", "hangs late", *["pass"] * 7, retries=1)
        simulation.enter(world, tmp_path / "world")
        assert hold_to_the_judge(world, simulation, is_drawn=False).expected == "red"


def test_simulated_lockouts(tmp_path):
    """Another job's reset locks the driver, and nobody hears of it."""
    met = set()
    with simulating(tmp_path) as simulation:
        for seed in range(90):
            rng, kind = random.Random(seed), list(LOCKED_OUT)[seed % 3]
            framework = rng.choice(KINDS[kind].frameworks)
            others = ["pass", "flaky", "skip" if framework in SHARE_A_PROCESS else "pass"]
            kinds, at = ["pass", *rng.choices(others, k=7)], rng.randrange(1, 8)
            kinds[at] = kind
            world = plain_world(framework, *kinds, cards=rng.choice([1, 1, 2]))
            retries = int("flaky" in kinds)
            world = replace(
                world, seed=seed, retries=retries, locks_after=rng.choice([0, at, rng.randrange(11)])
            )
            simulation.enter(world, tmp_path / str(seed))
            judge = hold_to_the_judge(world, simulation, is_drawn=False)
            met |= {(event.what, judge.expected) for event in judge.story.ledger if event.by_card}
    assert met == {("failed", "green"), ("passed", "red"), ("skipped", "red")}


@pytest.mark.parametrize("framework", cases_of(SHARE_A_PROCESS, quick=["pytest"]))
@pytest.mark.parametrize(
    "kind", cases_of([one for one in GPU_FAULTS if "hangs" not in one], quick=["faults late"])
)
def test_a_real_gpu_fault(framework, kind, real_machine):
    world = plain_world(framework, "pass", kind, *["pass"] * 6, retries=1)
    world.rules = [{"tolerate": True, "test": world.tests[1].id}]
    judge = hold_to_the_judge(world, real_machine(world), is_drawn=False)
    assert judge.story.final.verdict == ("red" if kind == "faults late once" else "green")


def happenings(judge):
    """What must really come about, and not merely be planned."""
    story, green = judge.story, judge.expected == "green"
    outcomes = {outcome for _, _, outcome in story.final.tests}
    by_card = [event for event in story.ledger if event.by_card and judge.world.sickness]
    theme, failures = judge.world.theme, [one for event in story.ledger for one in event.failures]
    lacked_memory = any(one.message == NO_MEMORY for one in failures)
    return {
        "green after an interruption": green and story.interrupted,
        "red after an interruption": judge.expected == "red" and story.interrupted,
        "green though a card failed tests": green and any(event.failures for event in by_card),
        "a card was taken out of use": story.final.blamed_cards,
        "a card skipped tests": any(event.what == "skipped" for event in by_card),
        "a reset ended a test on another card": any(one.card != judge.world.sick_card for one in by_card),
        "green with an old failure": green and not judge.world.rules and "failed" in outcomes,
        "green though tests were crowded": green and theme == "crowding" and lacked_memory,
        "a leak on a shared card": theme == "memory leak" and lacked_memory,
        "a suite hung its GPU": theme == "own hang" and any(map(is_reset, failures)),
        "green with skips by order": green and theme == "order skips" and "skipped" in outcomes,
        **{
            f"green with {one}": green and one in outcomes for one in ("flaky", "crashed", "timeout", "error")
        },
    }


def test_the_quick_worlds_have_every_feature_with_and_without_a_trap():
    worlds = defaultdict(list)
    for world in map(generate, range(QUICK)):
        for feature in world.features():
            worlds[feature].append(world)
    assert worlds.keys() == FEATURES
    for feature, found in worlds.items():
        trapped = sum(world.has_a_trap for world in found)
        if all(world.theme for world in found):
            assert len(found) >= 10, feature
        else:
            only_a_trap = feature.startswith("kind: ") or feature == "rule: mode"
            assert trapped >= 5 and (only_a_trap or len(found) - trapped >= 5), feature


@pytest.mark.parametrize("seed", cases(range(REAL), QUICK_REAL))
def test_real_world(seed, real_machine):
    world = generate(seed)
    hold_to_the_judge(world, real_machine(world))


def seeds_for(name):
    if REPLAYED:
        return [int(REPLAYED)]
    return islice((seed for seed in count() if for_tool(generate(seed), name)), REAL_FOR_A_TOOL)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[pytest.mark.full] * bool(place))
        for name in TOOLS
        for place, seed in enumerate(seeds_for(name))
    ],
)
def test_tool_world(name, seed, real_machine):
    world = for_tool(generate(seed), name) or pytest.skip(f"{name} cannot play this world")
    hold_to_the_judge(world, real_machine(world))


@pytest.mark.full
@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_shows_each_kind_of_failure_to_the_rules(name, real_machine):
    """Drawn worlds are too few here to bring up each kind. Only the known failures may be tolerated."""
    like, rules = TOOLS[name].like, [{"tolerate": True, "log": KNOWN}]
    kinds = [kind for kind in (*MILD, *TRAPS) if like in KINDS[kind].frameworks]
    kinds = sorted({*kinds} - TOOLS[name].lacks - {"no import", "leak", "flaky"})
    world = for_tool(plain_world(like, "pass", *kinds, rules=rules), name)
    machine = real_machine(world)
    judge = hold_to_the_judge(world, machine, is_drawn=False)
    tests = json.loads((machine.home / "bare/results.json").read_bytes())["tests"]
    blocking = {
        one["id"] for one in tests if one["outcome"] not in ("passed", "skipped") and not one.get("tolerated")
    }
    assert blocking == {why.split()[0] for why in judge.must_be_red}, judge.must_be_red


def test_the_quick_real_worlds_have_every_framework():
    assert {generate(seed).framework for seed in QUICK_REAL} == set(EVERY)


@pytest.mark.full
@pytest.mark.parametrize("framework", ONE_BY_ONE)
def test_one_test_prints_without_end(framework, real_machine):
    world = plain_world(framework, "pass", "floods", "pass", "pass")
    judge = hold_to_the_judge(world, real_machine(world), is_drawn=False)
    assert [outcome == "passed" for *_, outcome in judge.story.final.tests] == [True, False, True, True]
    assert judge.story.final.verdict == "red"


@pytest.mark.parametrize("framework", cases_of(ONE_BY_ONE, quick=["scripts"]))
@pytest.mark.parametrize("edited", [True, False])
def test_a_rerun_knows_of_an_edit(framework, edited, real_machine):
    """The flaky test's pass may be the edit's doing. What the tests wrote, such as the ledger, is no edit."""
    world = plain_world(framework, "pass", "flaky")
    machine = real_machine(world)
    source, ledger = machine.home / "library.c", []
    source.write_text("int answer = 41;\n")
    machine.project.write({".github/rocm-ci.yml": json.dumps(config_of(world, machine.time_limit))})
    for command in (
        "init",
        "add library.c .github",
        "-c user.name=A -c user.email=a@example.com commit -m A",
    ):
        subprocess.run(["git", *command.split()], cwd=machine.home, check=True, capture_output=True)
    truth = [ledger, "plain", world.planted("plain"), None, None, None]
    assert machine.give(["run", "--mode", "plain", "--python", sys.executable, "--out", "out"], truth)[0] == 1
    source.write_text(f"int answer = {41 + edited};\n")
    machine.give(["rerun", "out", "--out", "out"], truth)
    results = json.loads((machine.home / "out/results.json").read_bytes())
    assert results["tests"][1]["outcome"] == ("passed" if edited else "flaky")
    assert bool(results["partial"]) == edited


@pytest.mark.parametrize(
    "defect",
    [
        *(
            pytest.param(one, marks=pytest.mark.xfail(strict=True, raises=pytest.fail.Exception))
            for one in defects.OPEN
        ),
        *defects.MENDED,
    ],
    ids=lambda defect: defect.name,
)
def test_a_defect_that_was_found(defect, real_machine, tmp_path):
    if defect.real:
        hold_to_the_judge(defect.world, real_machine(defect.world), is_drawn=False)
        return
    with simulating(tmp_path) as simulation:
        for seed in range(20):  # Each has other timings.
            simulation.enter(world := replace(defect.world, seed=seed), tmp_path / str(seed))
            hold_to_the_judge(world, simulation, is_drawn=False)


@pytest.mark.parametrize("framework", ["scripts", "ctest"])
def test_a_real_failure_inside_a_test_that_exits_with_0(framework, real_machine):
    rules = [{"tolerate": True, "message": KNOWN}]
    world = plain_world(framework, "pass", "drops its status", "known inside, then new", rules=rules)
    assert hold_to_the_judge(world, real_machine(world), is_drawn=False).expected == "red"
