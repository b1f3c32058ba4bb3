"""Finds the earlier tests that must run again when the rest of a group goes to a new process.

Without them, a test that needs its group would fail, and one that fails only in its group would pass.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from rocm_ci.scheduling.cases import Case, Unit, cut, units_of
from rocm_ci.scheduling.messages import PlannedAttempt
from rocm_ci.terms import OUR_GROUP

MAX_BROKEN_REPLAYS = 5  # After so many, the rest of a group runs without the earlier test that crashes.


class Groups:
    def __init__(self, rank: Callable[[Case], int]) -> None:
        self.isolate = "worker"
        self._rank = rank  # A test's place in the listing.
        self._members: list[Case] = []  # In that order.
        self._ended_process: dict[Case, bool] = {}  # In their last attempts. True once they are settled so.
        self._broken_replays: Counter[Case] = Counter()

    @property
    def left_out(self) -> list[Case]:
        """The tests that later ones had to go without, though their own results show no reason."""
        return [case for case, times in self._broken_replays.items() if times >= MAX_BROKEN_REPLAYS]

    def add(self, cases: Iterable[Case]) -> None:
        self._members += (case for case in cases if case.groups)

    def attempted(self, case: Case, breaks_process: bool) -> None:
        self._ended_process.pop(case, None)
        if breaks_process:
            self._ended_process[case] = False

    def settled(self, case: Case) -> None:
        if case in self._ended_process:
            self._ended_process[case] = True

    def broke_replay(self, case: Case) -> int:
        """Takes in that a process ended with this test, outside its attempts. Says how often one has."""
        self._broken_replays[case] += 1
        return self._broken_replays[case]

    def before(self, first: Case, *others: Case) -> tuple[Case, ...]:
        """The tests before the first that share a group with any of these, and that they can follow."""
        groups = {group for case in (first, *others) for group in self._groups_of(case)}
        earlier = (case for case in self._members if self._rank(case) < self._rank(first))
        shared = (case for case in earlier if not groups.isdisjoint(self._groups_of(case)))
        return tuple(filter(self._can_be_followed, shared))

    def sort_out(self, cases: Sequence[Case]) -> tuple[list[Case], list[PlannedAttempt]]:
        """Parts the tests that can run as they are from those that need an earlier one which is not here."""
        missing = dict(self._missing(set(cases))) if any(case.groups for case in cases) else {}
        if not missing:
            return list(cases), []
        whole: list[Case] = []
        pieces: list[Unit] = []
        for span in (span for unit in units_of(sorted(cases, key=self._rank)) for span in cut(unit, 0)):
            if missing.keys().isdisjoint(span):
                whole += span
                continue
            pieces.append([])
            for case in span:  # Tests run again only ahead of a piece, so a gap within it begins another.
                if pieces[-1] and missing.get(case, -1) > self._rank(pieces[-1][0]):
                    pieces.append([])
                pieces[-1].append(case)
        return whole, [PlannedAttempt(first, after=tuple(rest)) for first, *rest in pieces]

    def _missing(self, own: set[Case]) -> Iterator[tuple[Case, int]]:
        """Each of these tests that follows one of its group that is not among them, with that one's rank."""
        last: dict[tuple[str, str], Case] = {}
        for case in self._members:
            groups = [group for group in self._groups_of(case) if not group[0].startswith(OUR_GROUP)]
            if case in own and (gaps := {last.get(group, case) for group in groups} - own):
                yield case, max(map(self._rank, gaps))
            if case in own or self._can_be_followed(case):
                last |= dict.fromkeys(groups, case)

    def _can_be_followed(self, case: Case) -> bool:
        return not self._ended_process.get(case) and self._broken_replays[case] < MAX_BROKEN_REPLAYS

    def _groups_of(self, case: Case) -> list[tuple[str, str]]:
        """Its groups, each cut down to the tests that `isolate` lets share a process."""
        names = () if self.isolate == "test" else case.groups
        return [(name, case.path if self.isolate == "file" else "") for name in names]
