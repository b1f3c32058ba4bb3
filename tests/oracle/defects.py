"""The defects that the oracle has found in rocm-ci, each as a small world.

The test of an `OPEN` one is expected to fail. Once it passes, move the defect to `MENDED`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from oracle.worlds import Interruption, Test, World, plain_world


class Defect(NamedTuple):
    name: str
    world: World
    explains: Callable | None = None  # Whether it accounts for a complaint about a world and its story.
    real: bool = False  # It lies in a real framework's executor.


def _tests(*kinds, name="test_a.py::test_{:02}"):
    return [Test(name.format(number), name.partition("::")[0], kind) for number, kind in enumerate(kinds)]


OPEN: list[Defect] = []
MENDED = [
    *(
        Defect(
            f"after a tolerated {kind}, the rest of a group runs without its first test{', real' * real}",
            plain_world(
                "pytest",
                "pass",
                kind,
                last,
                grouped=True,
                rules=[{"tolerate": True, "outcome": outcome}],
            ),
            real=real,
        )
        for kind, outcome, last in (
            ("crash", "crashed", "fails in group"),
            ("hang", "timeout", "needs group"),
        )
        for real in (False, True)
    ),
    Defect(
        "a card whose list is as long lacks a group's first test, so the second runs alone",
        World(
            0,
            "pytest",
            2,
            sick_card=0,
            sickness="lists fewer",
            grouped=True,
            lists_as_many=True,
            tests=[
                Test(f"test_{file}.py::test_{at}", f"test_{file}.py", kind, needs_gpu=not at)
                for file in "abcd"
                for at, kind in enumerate(("pass", "needs group"))
            ],
        ),
    ),
    *(
        Defect(
            f"a card lists {what}, so a test runs alone: {world.framework}{', real' * real}",
            replace(world, tests=[world.tests[0]._replace(needs_gpu=what != "no groups"), world.tests[1]]),
            real=real,
        )
        for world in (
            plain_world(
                framework,
                "pass",
                "fails in group",
                cards=2,
                sick_card=0,
                sickness="lists fewer",
                grouped=True,
                hides_groups=True,
                reruns=True,
            )
            for framework in ("pytest", "ctest")
        )
        for what in ("no groups", "neither a test nor its group")
        for real in (False, True)
    ),
    *(
        Defect(
            f"one reset after another hides a test whose crashes are tolerated: {grouped=}",
            World(
                0,
                "pytest",
                workers_per_card=4,
                grouped=grouped,
                tests=[
                    *_tests("pass", "new"),
                    *(Test(f"test_h{at}.py::test", f"test_h{at}.py", "hangs its card") for at in range(40)),
                ],
                rules=[{"tolerate": True, "outcome": "crashed"}],
            ),
        )
        for grouped in (False, True)
    ),
    *(
        Defect(
            f"a rerun of one test takes its group from one card's listing: {framework}{', real' * real}",
            World(
                0,
                framework,
                2,
                sick_card=0,
                sickness="lists fewer",
                grouped=True,
                reruns=True,
                tests=[
                    Test(name.format(0), file, "pass", needs_gpu=True),
                    Test(name.format(1), file, "fails in group"),
                ],
            ),
            real=real,
        )
        for framework, name, file in [
            ("pytest", "test_a.py::test_{:02}", "test_a.py"),
            ("ctest", "a.case{:02}", "a"),
        ]
        for real in (False, True)
    ),
    Defect(
        "a CTest entry of which one card lists no case is a test beside its own cases",
        World(
            0,
            "gtest",
            2,
            sick_card=1,
            sickness="lists fewer",
            tool="ctest-cases",
            tests=[Test("a_test::Suite00.Case", "a_test", "pass", needs_gpu=True)],
        ),
        real=True,
    ),
    Defect(
        "a sick card gets no control where the only pass elsewhere came after a reset",
        World(
            0,
            "scripts",
            2,
            2,
            sick_card=0,
            sickness="resets",
            tests=_tests("pass", "pass", "pass", name="case_{}.py"),
        ),
    ),
    Defect(
        "the resets of a test's own card use up its excuses as a bystander",
        World(
            0, "scripts", 2, sick_card=1, sickness="resets", tests=_tests(*["pass"] * 8, name="case_{}.py")
        ),
    ),
    Defect(
        "a job that is cancelled before it skips a function with no parameters has no report",
        World(
            0,
            "pytest",
            compared_with="history",
            earlier_runs=1,
            max_new_skips=0,
            tests=[
                Test("test_a.py::test_00", "test_a.py", "pass", past=("pass",)),
                Test("test_a.py::test_01[NOTSET]", "test_a.py", "no parameters", past=("pass",)),
            ],
            interruptions={("plain", 1): [Interruption("cancel", 1)]},
        ),
    ),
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
    ),
    Defect(
        "a command whose cases all skip is green after a crash",
        World(
            0, "command", 2, retries=1, sick_card=0, sickness="resets", tests=_tests("skip", name="case{}")
        ),
    ),
    Defect(
        "a rerun forgets the teardown of a GoogleTest suite",
        World(
            0,
            "gtest",
            tests=_tests("leak", "pass", "pass", "pass", name="a_test::Suite{:02}.Case"),
            interruptions={("plain", 1): [Interruption("cancel", 3)]},
        ),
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
    ),
    Defect(
        "a rerun that is killed within its first line damages the journal",
        World(
            0,
            "scripts",
            tests=_tests("pass", "pass", name="case_{}.py"),
            interruptions={("plain", 1): [Interruption("cancel", 1), Interruption("cut", 0.01)]},
        ),
    ),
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
