"""The oracle: it runs rocm-ci in seeded worlds whose truth it knows, and hunts false greens and reds.

    behaviour.py   what each kind of test does on each card, and the ledger of what really ran
    worlds.py      makes a world of a seed
    story.py       the commands that a world's user gives, and what they report
    judge.py       what docs/green.md and docs/red-main.md promise, from the world and the ledger alone
    simulated.py   gives those commands in this process, on a virtual clock
    workers.py     the simulated executor and workers: all that knows the runner's interfaces
    real.py        gives them to the real `rocm-ci`, with the real frameworks and the tests in programs/
    test_branches.py   worlds of their own: a branch, its stored results, and a change to it
    test_choices.py    worlds of their own: the stages that `paths` and `when` leave out
    defects.py     what the oracle has found in rocm-ci, until it is mended

A failure prints its world, and the command that replays it. ROCM_CI_ORACLE_WORLDS sets how many
simulated worlds `make test-full` runs.

Catch2, lit and CTest with `cases: true` are `worlds.TOOLS`. Each plays, with the real tool, the worlds of
the framework that it is scheduled like. The simulated workers of that framework stand for it too.

To add a feature to the worlds:

1. A way for a test to behave is a line of `behaviour.KINDS`, and a way for a card to be sick one of
   `behaviour.SICKNESSES`. If it depends on what ran before, add a branch to `Truth`. Simulated and real
   tests both obey that. A setting is a field of `worlds.World`, which `generate` draws and `story` passes on.
   A trouble that needs a suite or a host of its own is a line of `worlds.THEMES`.
2. Say in `judge` when it must be red, and when it may be.
3. Name it in `World.features`, so that the tests fail if the worlds ever stop covering it.
"""
