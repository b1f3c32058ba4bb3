"""Tests as the scheduler sees them, and the units in which they are handed out. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from rocm_ci.journal.records import ListedTest, TestKey

# A piece shorter than this saves less than setting its file up once more may cost.
SHORTEST_PIECE = 1.0


@dataclass(slots=True, eq=False)
class Case:
    key: TestKey
    path: str
    position: int = 0  # Among its file's tests in the whole collection.
    line: int | None = None
    function: str = ""  # The id that it shares with the other cases of its test function, if it has any.
    timeout: float | None = None  # From its mark.
    reruns: int = 0
    groups: tuple[str, ...] = ()  # Tests that share one must run in one process.
    past_seconds: float | None = None
    failed_last_time: bool = False
    may_be_old: bool = False  # Only new failures fail the check, and the base fails this test.
    weight: float = 1.0  # Its expected seconds; without any history, just 1.
    stays_with_previous: bool = False  # A group spans it and the test before it in its unit.
    part: int = 0  # From 1: the share of its file that a process can be given whole, without their names.
    no_cases: bool = False  # It is reported in place of its function's cases, whose list is empty.
    numbered: str = ""  # Its function, if ids only number the cases: another job may number them otherwise.

    @property
    def listed(self) -> ListedTest:
        return ListedTest(*self.key, self.line, self.function, no_cases=self.no_cases)


Unit = list[Case]  # Run in order, by one worker, unless an idle one takes over its tail.


def in_file_order(case: Case) -> tuple[str, int]:
    return case.path, case.position


def weigh(cases: Sequence[Case]) -> bool:
    """Weighs tests by their history, or else as the mean. Returns whether weights are in seconds."""
    known = [case.past_seconds for case in cases if case.past_seconds is not None]
    mean = sum(known) / len(known) if known else 1.0
    for case in cases:
        case.weight = max(mean if case.past_seconds is None else case.past_seconds, 1e-4)
    return bool(known)


def weight(cases: Iterable[Case]) -> float:
    return sum(case.weight for case in cases)


def units_of(cases: Sequence[Case]) -> list[Unit]:
    """Makes a unit of each run of neighbours from one file, in the order given. A group joins its runs."""
    runs = [list(run) for _, run in groupby(cases, key=lambda case: (case.path, case.part))]
    leaders = list(range(len(runs)))

    def leader(run: int) -> int:
        while leaders[run] != run:
            run = leaders[run] = leaders[leaders[run]]
        return run

    first_runs: dict[str, int] = {}
    for number, run in enumerate(runs):
        for group in {group for case in run for group in case.groups}:
            first, second = sorted((leader(first_runs.setdefault(group, number)), leader(number)))
            leaders[second] = first
    units: dict[int, Unit] = {}
    for number, run in enumerate(runs):
        units.setdefault(leader(number), []).extend(run)
    for unit in units.values():
        _mark_groups(unit)
    return list(units.values())


def _mark_groups(unit: Unit) -> None:
    ends = {group: position for position, case in enumerate(unit) for group in case.groups}
    reach = -1
    for position, case in enumerate(unit):
        case.stays_with_previous = position <= reach
        for group in case.groups:
            reach = max(reach, ends[group])


def cut(unit: Unit, most: float) -> list[Unit]:
    """Cuts a unit into pieces of at most this weight, where groups and single tests allow."""
    pieces: list[Unit] = [[]]
    load = 0.0
    for case in unit:
        if pieces[-1] and not case.stays_with_previous and load + case.weight > most:
            pieces.append([])
            load = 0.0
        pieces[-1].append(case)
        load += case.weight
    return pieces


def longest_atom(unit: Unit) -> float:
    """The weight of its heaviest part that cannot be split."""
    return max(map(weight, cut(unit, 0)))


def in_running_order(cases: Sequence[Case], workers: int, timed: bool) -> list[Unit]:
    """The change's own tests come first, and then those that the base fails too."""
    if not any(case.may_be_old for case in cases):
        return _longest_first(cases, workers, timed)
    old = {case for bundle in bundles_of(cases) if any(one.may_be_old for one in bundle) for case in bundle}
    parts = ([case for case in cases if (case in old) == is_old] for is_old in (False, True))
    return [unit for part in parts if part for unit in _longest_first(part, workers, timed)]


def _longest_first(cases: Sequence[Case], workers: int, timed: bool) -> list[Unit]:
    """Orders units: long tests first, then long files. Short tests fill the gaps.

    What failed last time overtakes nothing, or it might pass merely by running ahead of its polluter.
    """
    units = units_of(cases)
    paths = [path for path, _ in groupby(case.path for case in cases)]
    # Files interleave only when pytest or a plugin wants this very order.
    if not timed or workers == 1 or len(set(paths)) < len(paths) or any(unit[0].part for unit in units):
        return units
    share = weight(cases) / workers

    def urgency(unit: Unit) -> tuple[float, float]:
        atom = longest_atom(unit)
        return atom if atom > share / 50 else 0, weight(unit)

    pieces = [piece for unit in units for piece in cut(unit, max(share / 2, SHORTEST_PIECE))]
    turns = [0] * len(pieces)
    for turn, number in enumerate(sorted(range(len(pieces)), key=lambda n: urgency(pieces[n]), reverse=True)):
        turns[number] = turn
    for number, latest in enumerate(list(accumulate(turns, max))):
        if any(case.failed_last_time for case in pieces[number]):
            turns[number] = latest  # The sort is stable, so it comes right after the piece with that turn.
    return [pieces[number] for number in sorted(range(len(pieces)), key=turns.__getitem__)]


def bundles_of(cases: Sequence[Case]) -> list[list[Case]]:
    """The smallest sets of tests that no two jobs may share: groups, and a function's numbered cases."""
    bundles: list[list[Case]] = []
    homes: dict[str, int] = {}
    for atom in (atom for unit in units_of(cases) for atom in cut(unit, 0)):
        home, *others = sorted(
            {homes[one.numbered] for one in atom if one.numbered in homes} | {len(bundles)}
        )
        bundles.append(atom)
        for other in others:
            bundles[home] += bundles[other]
        for other in others or [home]:
            homes.update((case.numbered, home) for case in bundles[other] if case.numbered)
        for other in others:
            bundles[other] = []
    return [bundle for bundle in bundles if bundle]


def shard_of(cases: Sequence[Case], number: int, of: int) -> list[Case]:
    """One shard's tests. All shards split alike: heaviest piece first, each onto the lightest shard."""
    most = weight(sorted(cases, key=lambda case: case.weight)) / of / 4
    pieces = [piece for unit in units_of(cases) for piece in cut(unit, most)]
    bundles = {bundle[0]: bundle for bundle in bundles_of(cases)}  # Each goes with its first test.
    pieces = [[case for first in piece for case in bundles.get(first, ())] for piece in pieces]
    pieces = [piece for piece in pieces if piece]
    pieces.sort(key=lambda piece: (-weight(piece), piece[0].path, piece[0].position))
    loads = [0.0] * of
    own: set[Case] = set()
    for piece in pieces:
        lightest = loads.index(min(loads))
        loads[lightest] += weight(piece)
        if lightest == number - 1:
            own.update(piece)
    return [case for case in cases if case in own]
