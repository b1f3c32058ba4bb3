"""Makes a world of a seed: a suite, a host, settings, and what happens to the jobs.

Every world has mild troubles that its rules or its past excuse. Some have a theme, a trouble that needs a
suite and a host of its own. Half of the others add one trap, with rules that come near it, so that a single
oversight is a false green.
"""

import random
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oracle.behaviour import (
    DEATHS,
    EVERY,
    GPU_FAULTS,
    KINDS,
    KNOWN,
    LOCKED_OUT,
    SICKNESSES,
    WITHOUT_A_BODY,
    Planted,
)


class Tool(NamedTuple):
    like: str  # The framework whose worlds it plays.
    lacks: set  # The kinds of test that it cannot express.
    prefix: str = ""  # Of its ids.


STAGE = "unit"
GROUP = "g"  # The file whose tests depend on its first.
MILD = ["skip", "known"] * 3 + ["flaky"] * 2 + ["crash", "hang", "no import", "needs group", "needs group"]
# The kinds that each theme adds, with the least and the most tests of them.
THEMES = {
    "own hang": (["launches"], 6, 11),
    "order skips": (["skips unless first", "skips if first"], 3, 5),
    "crowding": (["crowded"], 3, 7),
    "memory leak": (["hoards"], 7, 11),
    "no neighbour": (["spikes"], 1, 2),
    "one reset": (["hangs its card"], 1, 1),
    "ECC": (["meets ECC"], 1, 1),
    "pollution": (["pollutes"], 1, 1),
    "fewer bodies": (WITHOUT_A_BODY[1:], 1, 2),
    "no body": (WITHOUT_A_BODY[1:], 2, 3),
}
# What a trap may have been before: the same bug at a glance, and yet a smaller or another one.
MILDER = {"known twice": "known", "child's new": "child's known", "far off": "slightly off"}
_NO_TRAPS = {
    "child's known",
    "slightly off",
    "pass",
    "needs group",
    "victim",
    "floods",
    *GPU_FAULTS,
    *LOCKED_OUT,
    *(one for row in THEMES.values() for one in row[0]),
}
TRAPS = [kind for kind in KINDS if kind not in _NO_TRAPS]
# The names of a file, and of a test in it.
_NAMES = {
    "pytest": ("test_{file}.py", "test_{file}.py::test_{number:02}"),
    "gtest": ("{file}_test", "{file}_test::Suite{number:02}.Case"),
    "ctest": ("{file}", "{file}.case{number:02}"),
    "scripts": ("{file}", "case_{file}{number:02}.py"),
    "command": ("{file}", "case_{file}{number:02}"),
}
# Tools that the runner schedules as it does a framework above. Only real worlds can tell them from it.
TOOLS = {
    # A Catch2 stage keeps only what a case prints through C++'s streams, and these cases use `puts`.
    "catch2": Tool("gtest", lacks={"leak", "prints known"}),
    "ctest-cases": Tool("gtest", lacks={"no import"}),  # An entry that cannot list its cases runs whole.
    "lit": Tool("scripts", lacks={"drops its status", "known inside, then new"}, prefix="suite::"),
}


class Test(NamedTuple):
    id: str
    file: str
    kind: str
    needs_gpu: bool = False
    only_in: str | None = None  # In any other mode it passes.
    past: tuple = ()  # Its kind in each earlier run, or None where it did not exist.

    def kind_in(self, mode, run=None):
        kind = self.kind if run is None else self.past[run]
        return kind and (kind if self.only_in in (None, mode) else "pass")


class Interruption(NamedTuple):
    how: str  # cancel, kill, or cut: its journal ends at some byte.
    when: int | float | bytes  # After so many events. For a cut, a share of the journal, or a text in it.


@dataclass
class World:
    seed: int
    framework: str
    cards: int = 1
    workers_per_card: int | str = 1
    modes: tuple = ("plain",)
    shards: int = 1
    retries: int = 0
    flaky_is_red: bool = False
    sick_card: int | None = None
    sickness: str | None = None
    grouped: bool = False  # Each file must run in one process.
    hides_groups: bool = False  # A card that lists fewer tests lists no groups either.
    lists_as_many: bool = False  # Or its list only seems as long, so it stays in use. Simulated workers only.
    may_fail: str | None = None  # A mode.
    compared_with: str | None = None  # history, history at the report, or baseline.
    earlier_runs: int = 0
    fail_on: str = "any"
    max_new_skips: int | None = None
    tests: list = field(default_factory=list)
    rules: list = field(default_factory=list)
    interruptions: dict = field(default_factory=dict)  # By job: of its run, and then of its reruns.
    reruns: bool = False  # Each job that is not green is rerun once more.
    loses_shard: bool = False  # A report is also tried without one.
    mistypes: bool = False  # A run is also tried with a `--test` that matches nothing.
    locks_after: int | None = None  # After so many results, another job's reset locks the driver.
    theme: str | None = None
    tool: str | None = None  # One of TOOLS, which takes the framework's place.

    @property
    def has_a_trap(self):
        return bool(self.seed % 2 and not self.theme)

    @property
    def jobs(self):
        return [(mode, shard + 1) for mode in self.modes for shard in range(self.shards)]

    def lists_groups(self, card):
        return self.grouped and not (self.hides_groups and card == self.sick_card)

    def planted(self, mode, run=None):
        """The tests of this mode, now or in an earlier run."""
        planted = []
        for test in self.tests:
            if kind := test.kind_in(mode, run):
                had_cases = test.kind == "no parameters" != kind
                names = [test.id.replace("NOTSET", number) for number in "01"] if had_cases else [test.id]
                planted += [Planted(name, test.file, kind, test.needs_gpu) for name in names]
        return planted

    def features(self):
        """What it has. Each must come up in green worlds and in red ones, where it can."""
        flags = {
            "shared cards": self.workers_per_card != 1,
            "workers-per-card: auto": self.workers_per_card == "auto",
            "a mistyped --test": self.mistypes,
            "modes": self.modes[1:],
            "a mode that may fail": self.may_fail,
            "shards": self.shards > 1,
            "a lost shard": self.loses_shard,
            "retries": self.retries,
            "flaky-is-red": self.flaky_is_red,
            "groups": self.grouped,
            "reruns": self.reruns,
            "an interrupted rerun": any(each[1:] for each in self.interruptions.values()),
            "several earlier runs": self.earlier_runs > 1,
            "fail-on: new": self.fail_on == "new",
            "max-new-skips": self.max_new_skips is not None,
        }
        return {
            self.framework,
            f"cards: {self.cards}",
            f"sickness: {self.sickness}",
            f"theme: {self.theme}",
            f"compared with: {self.compared_with}",
            *(name for name, present in flags.items() if present),
            *(f"kind: {test.kind}" for test in self.tests),
            *(f"rule: {key}" for rule in self.rules for key in rule),
            *(one.how for each in self.interruptions.values() for one in each),
        }


def generate(seed):
    if (rng := random.Random(f"theme {seed}")).random() < 0.3:
        return _with_a_theme(rng, seed)
    rng = random.Random(seed)
    framework = rng.choice(["pytest", "pytest", "gtest", *EVERY])
    world = World(
        seed,
        framework,
        cards=rng.choice([1, 2, 2, 3, 4]),
        workers_per_card=2 if framework != "command" and rng.random() < 0.1 else 1,
        modes=("plain", "debug") if rng.random() < 0.15 else ("plain",),
        shards=1 if framework == "command" else rng.choice([1, 1, 1, 1, 1, 2, 2, 3]),
        retries=rng.choice([0, 0, 1, 2]),
        flaky_is_red=rng.random() < 0.1,
    )
    _draw_sickness(rng, world, 0.55)
    world.grouped = framework in KINDS["needs group"].frameworks and rng.random() < 0.35
    world.may_fail = "debug" if world.modes[1:] and rng.random() < 0.3 else None
    if world.grouped and world.sickness == "lists fewer":
        odds = random.Random(f"groups {seed}").random()
        world.hides_groups, world.lists_as_many = odds < 0.5, odds > 0.75
    _draw_past(rng, world)
    _draw_tests(rng, world)
    _draw_interruptions(rng, world)
    world.mistypes = framework != "command" and rng.random() < 0.04
    return world


def for_tool(world, name):
    """The world as one of TOOLS plays it, or None if it cannot."""
    tool = TOOLS[name]
    if world.framework != tool.like or any(tool.lacks & {test.kind, *test.past} for test in world.tests):
        return None
    tests = [test._replace(id=tool.prefix + test.id) for test in world.tests]
    rules = [rule | {"test": tool.prefix + rule["test"]} if "test" in rule else rule for rule in world.rules]
    return replace(world, tool=name, tests=tests, rules=rules)


def plain_world(framework, *kinds, **settings):
    """A world with one file, which has a test of each of these kinds."""
    file, name = _NAMES[framework]
    tests = [
        Test(name.format(file="a", number=at), file.format(file="a"), one) for at, one in enumerate(kinds)
    ]
    return World(0, framework, tests=tests, **settings)


def _with_a_theme(rng, seed):
    theme = rng.choice(list(THEMES))
    kinds, least, most = THEMES[theme]
    world = World(seed, rng.choice(KINDS[kinds[0]].frameworks), rng.choice([1, 2, 2, 3, 4]), theme=theme)
    world.retries, world.flaky_is_red = rng.choice([0, 0, 0, 1]), rng.random() < 0.1
    world.grouped = world.framework in KINDS["needs group"].frameworks and rng.random() < 0.15
    world.workers_per_card = rng.choice([1, 1, 1, 2])
    if theme in ("crowding", "memory leak", "no neighbour"):
        world.cards, world.workers_per_card = rng.choice([1, 1, 2]), rng.choice([2, 2, 3, "auto"])
    if theme == "pollution":
        world.cards, world.workers_per_card, world.retries = 1, 1, 0
    if theme in ("pollution", "fewer bodies") or rng.random() < (0.6 if theme == "no body" else 0.1):
        world.compared_with = "history" if theme == "pollution" else rng.choice(["history", "baseline"])
        world.earlier_runs = 1
        world.fail_on = "any" if theme == "pollution" else rng.choice(["new", "any"])
        world.max_new_skips = rng.choice([0, 1, 1, 2] if theme == "fewer bodies" else [None, None, 1])
    if theme != "no body":
        _draw_tests(rng, world)
    _draw_theme(rng, world, rng.choices(kinds, k=rng.randint(least, most)))
    if theme != "pollution" and rng.random() < 0.4:  # A second process would save the victim.
        _draw_interruptions(rng, world)
    if theme not in ("crowding", "ECC"):  # A test gets one experiment, which cannot excuse two troubles.
        _draw_sickness(rng, world, 0.25)
    return world


def _draw_theme(rng, world, kinds):
    if world.theme == "pollution":
        _add(rng, world, "victim", letter="y")
    if world.theme == "no body" and rng.random() < 0.5:
        _add(rng, world, "skip")
    if world.workers_per_card == "auto":  # It takes some tests before a second worker starts.
        kinds += ["pass"] * 6
    letter = "m" if world.theme in ("own hang", "memory leak") and rng.random() < 0.7 else None
    for kind in kinds:
        _excuse(rng, world, _add(rng, world, kind, letter=letter))
    world.tests.sort(key=lambda test: test.file)


def _draw_sickness(rng, world, chance):
    if world.cards > 1 and rng.random() < chance:
        world.sick_card = rng.randrange(world.cards)
        world.sickness = rng.choice([name for name, able in SICKNESSES.items() if world.framework in able])


def _draw_past(rng, world):
    if rng.random() < 0.3:
        world.compared_with = rng.choice(["history", "history", "history at the report", "baseline"])
        world.earlier_runs = 1 if world.compared_with == "baseline" else rng.choice([1, 1, 1, 2, 4])
        world.fail_on = rng.choice(["new", "new", "new", "any"])
        world.max_new_skips = rng.choice([None, 0, 1])
    elif rng.random() < 0.05:
        world.fail_on = "new"  # With nothing to compare with, nothing is old.


def _draw_interruptions(rng, world):
    if rng.random() < 0.35:
        drawn = world.interruptions[rng.choice(world.jobs)] = []
        for number in range(1, rng.choice([2, 2, 2, 3])):
            how, when = rng.choice(["cancel", "kill", "cut"]), round(rng.random(), 3)
            events = len(world.tests) // world.shards // number + 3 * world.cards  # Roughly.
            drawn.append(Interruption(how, when if how == "cut" else int(when * events)))
    world.reruns = rng.random() < 0.2
    world.loses_shard = world.shards > 1 and rng.random() < 0.2


def _draw_tests(rng, world):
    def possible(kinds):
        able = [kind for kind in kinds if world.framework in KINDS[kind].frameworks]
        if world.theme == "pollution":  # A death would take the pollution with it.
            able = [kind for kind in able if not any(one.outcome in DEATHS for one in KINDS[kind].failures)]
        return [kind for kind in able if world.grouped or "group" not in kind]

    if possible(["skip"]) and rng.random() < 0.02 and not world.theme:  # Nothing runs.
        for _ in range(3):
            _add(rng, world, "skip")
        return
    kinds = [(kind, False) for kind in ["pass"] * 4 + rng.choices(possible(MILD), k=rng.randint(0, 3))]
    if world.has_a_trap:
        kinds.append((rng.choice(possible([*TRAPS, "fails in group", "fails in group"])), True))
    rng.shuffle(kinds)
    for kind, is_trap in kinds:
        test = _add(rng, world, kind, is_trap)
        (_tempt if is_trap else _excuse)(rng, world, test)
    _end_process_amid_group(random.Random(f"amid {world.seed}"), world)
    world.tests.sort(key=lambda test: test.file)
    rng.shuffle(world.rules)
    world.rules.sort(key=lambda rule: "skip" not in rule)  # The first that fits a test wins.


def _end_process_amid_group(rng, world):
    """Puts an excused crash or hang between a group's first test and those that depend on it."""
    second = next((at for at, test in enumerate(world.tests) if "group" in test.kind), None)
    if second is not None and world.theme != "pollution" and rng.random() < 0.5:
        size = len(world.tests)
        _excuse(rng, world, _add(rng, world, rng.choice(["crash", "hang"]), letter=GROUP))
        world.tests[second:] = [*world.tests[size:], *world.tests[second:size]]


def _add(rng, world, kind, is_trap=False, letter=None):
    letter = letter or (GROUP if "group" in kind else "z" if kind == "no import" else rng.choice("abc"))
    file, name = (form.format(file=letter, number=len(world.tests)) for form in _NAMES[world.framework])
    needs_gpu, healthy = kind != "no import" and rng.random() < 0.4, ("pass",) * world.earlier_runs
    if letter == GROUP and not any(test.file == file for test in world.tests):
        world.tests.append(Test(name, file, "pass", past=healthy))
        return _add(rng, world, kind, is_trap)
    if kind == "no parameters":
        name += "[NOTSET]"
    elif world.framework == "pytest" and needs_gpu and rng.random() < 0.5:  # A sick card has fewer cases.
        world.tests.append(Test(f"{name}[0]", file, "pass", past=healthy))
        name += "[1]"
    only_in = rng.choice([None, *world.modes]) if is_trap and world.modes[1:] else None
    world.tests.append(Test(name, file, kind, needs_gpu, only_in, _past_of(rng, world, kind, is_trap)))
    return world.tests[-1]


def _past_of(rng, world, kind, is_trap):
    if kind in ("pollutes", "victim"):
        return (kind,) * world.earlier_runs
    if kind in WITHOUT_A_BODY[1:]:
        choices = [kind, "pass", "pass"]
    elif kind in _NO_TRAPS or kind in ("flaky", "leak"):
        choices = ["pass"]
    elif kind == "skip":
        choices = ["pass"] if is_trap else ["skip", "skip", "pass"]
    elif kind in MILDER:
        choices = [kind, MILDER[kind], MILDER[kind]]
    elif kind == "no import":
        choices = [kind, "pass"]
    else:
        others = ["known"] if world.framework == "command" or "group" in kind else ["known", "crash"]
        choices = [kind, kind, "pass", "pass", *others] if is_trap else [kind, kind, "pass"]
    past = [rng.choice(choices) for _ in range(world.earlier_runs)]
    if kind in MILDER:
        return (past[0],) * len(past) if past else ()
    if past and kind != "pass" and rng.random() < 0.1:
        return (None,) * len(past)
    if len(past) == 4 and kind in choices and KINDS[kind].failures and rng.random() < 0.5:
        return (kind, "pass", kind, "pass")
    return tuple(past)


def _name_of(rng, world, test):
    """What a rule would call it."""
    if test.kind == "no import":
        return test.file
    if world.framework == "command" and test.kind in ("crash", "hang"):
        return STAGE
    return rng.choice([test.id, test.id.partition("[")[0]])


def _excuse(rng, world, test):
    named = {"test": _name_of(rng, world, test)}
    hides_tests = named["test"] in (STAGE, test.file)
    if world.fail_on == "new" and test.past[-1:] == (test.kind,) and not hides_tests:
        return
    if test.kind in ("known", "crash", "hang") and world.framework != "command" and rng.random() < 0.1:
        world.rules.append({"skip": True, "test": test.id})
        return
    options = {
        "known": [{"message": KNOWN}, {"log": KNOWN}, named],
        "set-up error": [{"message": KNOWN}, {"outcome": "error", **named}],
        "crash": [named if hides_tests else {"outcome": "crashed"}, named],
        "hang": [named if hides_tests else {"outcome": "timeout"}, {"outcome": "timeout", **named}],
        "no import": [named, {"log": KNOWN, **named}],
        "flaky": [] if world.retries else [named],
    }.get(test.kind)
    if options:
        world.rules.append({"tolerate": True, **rng.choice(options)})


def _tempt(rng, world, test):
    """A rule for the known text, and often a second one that comes near the trap."""
    named = {"test": _name_of(rng, world, test)}
    outcome = {"outcome": rng.choice(["failed", "error", "crashed", "timeout"])}
    near = [outcome, named | outcome, named | {"message": KNOWN}, named | {"mode": "debug"}]
    rules = [{rng.choice(["message", "log"]): KNOWN}, *rng.sample(near, rng.randint(0, 1))]
    world.rules += [{"tolerate": True, **rule} for rule in rules]
