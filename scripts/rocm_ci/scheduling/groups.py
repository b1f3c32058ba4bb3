"""Finds the earlier tests that must run again when the rest of a group goes to a new process.

Without them, a test that needs its group would fail, and one that fails only in its group would pass.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from rocm_ci.journal.records import FAILURES
from rocm_ci.scheduling.cases import Case, Unit, cut, units_of
from rocm_ci.scheduling.messages import AttemptSummary, PlannedAttempt
from rocm_ci.terms import OUR_GROUP

MAX_BROKEN_REPLAYS = 5  # After so many in a row, the rest of a group runs without the test that breaks them.
HANG_COUNTS_AS = 3  # Each costs a whole time limit.


class Groups:
    def __init__(self, rank: Callable[[Case], int]) -> None:
        self.isolate = "worker"
        self._rank = rank  # A test's place in the listing.
        self._members = defaultdict[tuple[str, str], list[Case]](list)  # By group, in that order.
        self._passed: set[Case] = set()
        self._ended_process: dict[Case, bool] = {}  # In their last attempts. True once they are settled so.
        self._broken_replays: Counter[Case] = Counter()

    @property
    def left_out(self) -> list[Case]:
        """The tests that later ones had to go without, though their own results show no reason."""
        given_up = (case for case, times in self._broken_replays.items() if times >= MAX_BROKEN_REPLAYS)
        return [case for case in given_up if case not in self._ended_process]

    def add(self, cases: Iterable[Case]) -> None:
        for case in (case for case in cases if case.groups):
            for group in self._groups_of(case):
                self._members[group].append(case)

    def attempted(self, planned: PlannedAttempt, result: AttemptSummary) -> None:
        for earlier in filter(self._can_be_followed, planned.before):
            self._broken_replays.pop(earlier, None)
        (self._passed.add if result.outcome == "passed" else self._passed.discard)(planned.case)
        self._ended_process.pop(planned.case, None)
        if result.breaks_process:
            self._ended_process[planned.case] = False

    def settled(self, case: Case) -> None:
        if case in self._ended_process:
            self._ended_process[case] = True

    def fell_short(self, case: Case, replayed: AttemptSummary) -> bool:
        """Whether a test that had passed may not have left the same behind this time."""
        return case in self._passed and replayed.outcome in (*FAILURES, "skipped")

    def broke_replay(self, case: Case, hung: bool = False) -> int:
        """Takes in that later tests could not follow this one. Says how often that has happened."""
        self._broken_replays[case] += HANG_COUNTS_AS if hung else 1
        return self._broken_replays[case]

    def before(self, first: Case, *others: Case) -> tuple[Case, ...]:
        """The tests before the first that share a group with any of these, and that they can follow."""
        groups = {group for case in (first, *others) for group in self._groups_of(case)}
        members, rank = {case for group in groups for case in self._members[group]}, self._rank(first)
        earlier = (case for case in members if self._rank(case) < rank and self._can_be_followed(case))
        return tuple(sorted(earlier, key=self._rank))

    def sort_out(self, cases: Sequence[Case]) -> tuple[list[Case], list[PlannedAttempt]]:
        """Parts the tests that can run as they are from those that need an earlier one which is not here."""
        missing = self._missing(set(cases))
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

    def _missing(self, own: set[Case]) -> dict[Case, int]:
        """Each of these tests that follows one of its group that is not among them, with that one's rank."""
        missing: dict[Case, int] = {}
        groups = {group for case in own for group in self._groups_of(case)}
        for members in (self._members[group] for group in groups if not group[0].startswith(OUR_GROUP)):
            for last, case in pairwise(one for one in members if one in own or self._can_be_followed(one)):
                if case in own and last not in own:
                    missing[case] = max(missing.get(case, 0), self._rank(last))
        return missing

    def _can_be_followed(self, case: Case) -> bool:
        return not self._ended_process.get(case) and self._broken_replays[case] < MAX_BROKEN_REPLAYS

    def _groups_of(self, case: Case) -> list[tuple[str, str]]:
        """Its groups, each cut down to the tests that `isolate` lets share a process."""
        names = () if self.isolate == "test" else case.groups
        return [(name, case.path if self.isolate == "file" else "") for name in names]
