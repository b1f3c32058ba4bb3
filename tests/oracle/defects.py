"""The defects that the oracle has found in rocm-ci, and that are not yet mended.

Each has a small world whose test is expected to fail. Once that passes, move the defect to `MENDED`.
"""

from collections.abc import Callable
from typing import NamedTuple

from oracle.judge import covers
from oracle.worlds import Interruption, Test, World


class Defect(NamedTuple):
    name: str
    world: World
    explains: Callable | None = None  # Whether it accounts for a complaint about a world and its story.
    real: bool = False  # It lies in a real framework's executor.


def _tests(*kinds, name="test_a.py::test_{:02}"):
    return [Test(name.format(number), name.partition("::")[0], kind) for number, kind in enumerate(kinds)]


def _only_the_command_ran(complaint, world, story):
    crashed = any(event.by_card for event in story.ledger)
    return world.framework == "command" and crashed and complaint == "a false green: ['no test runs']"


def _the_sick_card_was_tolerated(complaint, world, story):
    return complaint.startswith("a false green") and any(
        covers(rule, event.mode, event.subject, failure)
        and (event.subject in complaint or event.subject in [t.id for t in world.tests if t.kind == "skip"])
        for event in story.ledger
        if event.by_card
        for failure in event.failures
        for rule in world.rules
    )


def _a_group_was_listed_in_parts(complaint, world, story):
    files = {test.file for test in world.tests if "group" in test.kind}
    parted = world.sickness == "lists fewer" and any(t.needs_gpu and t.file in files for t in world.tests)
    return parted and (complaint == "a false red" or complaint.endswith("is fails in group']"))


def _a_group_was_left_halfway(complaint, world, story):
    files = {test.file for test in world.tests if "group" in test.kind}
    ids = {test.id for test in world.tests if test.file in files}
    begun = any(event.subject in ids and event.card == world.sick_card for event in story.ledger)
    wrong = complaint == "a false red" or complaint.endswith("is fails in group']")
    return world.sickness in ("skips", "lists fewer", "cannot import") and begun and wrong


def _teardown_was_lost(framework):
    def explains(complaint, world, story):
        only_leaks = complaint.startswith("a false green") and complaint.endswith(" leaks']")
        return world.framework == framework and story.interrupted and only_leaks and "," not in complaint

    return explains


def _skip_was_disproved_by_the_sick_card(complaint, world, story):
    skipped = {event.subject for event in story.ledger if event.what == "skipped"}
    failed = {event.subject for event in story.ledger if event.by_card and event.failures}
    return bool(skipped & failed) and complaint.endswith(("taken out of use", "was never not-run"))


def _rerun_was_cut_in_its_first_line(complaint, world, story):
    cut = any(one.how == "cut" for each in world.interruptions.values() for one in each[1:])
    damaged = any("the journal is damaged" in problem for problem in story.final.problems)
    return cut and damaged and complaint.startswith(("a false red", "another report"))


OPEN = [
    Defect(
        "a group is parted when its card is taken out of use halfway",
        World(
            0,
            "pytest",
            2,
            sick_card=0,
            sickness="skips",
            grouped=True,
            tests=[
                Test("test_a.py::test_00", "test_a.py", "pass", needs_gpu=True),
                *_tests(*["pass"] * 12, "fails in group", name="test_g.py::test_{:02}"),
            ],
        ),
        _a_group_was_left_halfway,
    ),
    Defect(
        "a test that the first card did not list runs without its group",
        World(
            0,
            "pytest",
            2,
            sick_card=0,
            sickness="lists fewer",
            grouped=True,
            tests=[
                *_tests("pass"),
                Test("test_a.py::test_01", "test_a.py", "fails in group", needs_gpu=True),
            ],
        ),
        _a_group_was_listed_in_parts,
    ),
    Defect(
        "a rule that fits a sick card's failure hides the test's own",
        World(
            0,
            "scripts",
            2,
            sick_card=0,
            sickness="resets",
            tests=_tests("new", "pass", name="case_{}.py"),
            rules=[{"tolerate": True, "outcome": "crashed"}],
        ),
        _the_sick_card_was_tolerated,
    ),
    Defect(
        "a command whose cases all skip is green after a crash",
        World(
            0, "command", 2, retries=1, sick_card=0, sickness="resets", tests=_tests("skip", name="case{}")
        ),
        _only_the_command_ran,
    ),
    Defect(
        "a rerun forgets the teardown of a GoogleTest suite",
        World(
            0,
            "gtest",
            tests=_tests("leak", "pass", "pass", "pass", name="a_test::Suite{:02}.Case"),
            interruptions={("plain", 1): [Interruption("cancel", 3)]},
        ),
        _teardown_was_lost("gtest"),
        real=True,
    ),
    Defect(
        "a pytest fixture counts as torn down before its failure is recorded",
        World(
            0,
            "pytest",
            tests=_tests("leak", "pass"),
            interruptions={("plain", 1): [Interruption("cut", b'{"event":"problem"')]},
        ),
        _teardown_was_lost("pytest"),
        real=True,
    ),
    Defect(
        "a sick card's failure disproves a healthy card's skip",
        World(
            0,
            "pytest",
            2,
            sick_card=1,
            sickness="fails",
            tests=_tests("skip", "pass"),
        ),
        _skip_was_disproved_by_the_sick_card,
    ),
    Defect(
        "a rerun that is killed within its first line damages the journal",
        World(
            0,
            "scripts",
            tests=_tests("pass", "pass", name="case_{}.py"),
            interruptions={("plain", 1): [Interruption("cancel", 1), Interruption("cut", 0.01)]},
        ),
        _rerun_was_cut_in_its_first_line,
    ),
]
MENDED = [
    Defect(
        "a rerun forgets the teardown of a pytest module",
        World(
            0,
            "pytest",
            tests=_tests("leak", "pass"),
            interruptions={("plain", 1): [Interruption("cancel", 3)]},
        ),
    ),
]
