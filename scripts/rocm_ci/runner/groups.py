"""Compares which tests must run in one process, between a stage's cards and between a run and its reruns.

A card that cannot see its GPU may list a smaller group, or none. A test that fails only in its group would
then run alone, and pass.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rocm_ci.journal.model import Remaining
from rocm_ci.journal.records import TestKey
from rocm_ci.runner.context import StageContext
from rocm_ci.scheduling.cases import Case
from rocm_ci.terms import NUMBERS_IN_PARAMETERS, OUR_GROUP

Group = list[TestKey]


def groups_in(cases: Iterable[Case]) -> list[Group]:
    """The groups that the suite itself makes, and that have more than one test."""
    members = defaultdict[str, Group](list)
    for case in cases:
        for name in case.groups:
            members[name].append(case.key)
    return [group for name, group in members.items() if group[1:] and not name.startswith(OUR_GROUP)]


def are_expected(left: Remaining) -> bool:
    """Whether a rerun has reason to expect groups, and so must hear two cards before it begins."""
    return any(left.only is None or not left.only.isdisjoint(group) for group in left.groups or ())


def newly_grouped(cases: Sequence[Case], left: Remaining) -> set[TestKey]:
    """The tests whose earlier results came about in a smaller group than they are now listed in."""
    if left.groups is None:
        return set()
    new = _outside(groups_in(cases), left.groups, _steady(cases, left))
    return {key for group in new for key in group} & left.listed


class GroupComparison:
    """Journals each listing's groups, and a problem if a test is handed out without some of its group."""

    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._listed: list[Case] = []  # Each as it was first listed.
        self._selected: list[Case] = []
        self._left_out: set[Case] = set()

    def take_first(self, listed: Sequence[Case], selected: Sequence[Case]) -> None:
        """Takes in the stage's first listing, and those of its tests that this job runs."""
        context, journal, groups = self._context, self._context.journal, groups_in(listed)
        self._listed, self._selected = list(listed), list(selected)
        # After an edit, or with no card to be sick, the suite may rightly have other groups.
        must_keep = context.leases[0].cards and not journal.execution.partial
        earlier = self._of_this_job(context.left.groups or ()) if must_keep else []
        if earlier and (parted := next(_outside(earlier, groups, _steady(listed, context.left)), None)):
            gone = set(parted).difference(case.key for case in listed)
            journal.problem(
                "collection",
                f"{min(gone or parted)[0]} had to run in one process with other tests, and this rerun does "
                f"not list it{'' if gone else ' with them'}. If a card is to blame, rerun it on another. If "
                "the tests or their ids have changed, start a new run.",
            )
        journal.groups(self._of_this_job(groups))

    def take_later(self, listed: Sequence[Case], selected: Sequence[Case], place: str) -> None:
        """The same for a further listing, which the worker on `place` gave."""
        before = {case.key: case.groups for case in self._listed}
        self._listed += (case for case in listed if case.key not in before)
        self._selected += selected

        def was_together(group: Group) -> bool:
            return bool(set.intersection(*(set(before.get(key, ())) for key in group)))

        apart = [group for group in groups_in(listed) if not was_together(group)]
        unknown = self._of_this_job(apart, also=newly_grouped(listed, self._context.left))
        handed_out = {name for names in before.values() for name in names}
        parted = [case.key for case in selected if not handed_out.isdisjoint(case.groups)]
        parted += (group[-1] for group in unknown if not before.keys().isdisjoint(group))
        if parted:
            self._context.journal.problem(
                "collection",
                f"{parted[0][0]} must run in one process with other tests, as {place} lists it, but they had "
                "been handed out apart. Rerun the job, or make every card list the same tests and groups.",
            )
        self._context.journal.groups(unknown)

    def report_left_out(self, cases: Iterable[Case]) -> None:
        for case in (case for case in cases if case not in self._left_out):
            self._left_out.add(case)
            self._context.journal.problem(
                "worker",
                f"{case.key[0]} had to run again in a new process, for the later tests of its group. It kept "
                "failing or ending that process, so they went without it. Make it safe to run twice.",
            )

    def _of_this_job(self, groups: Sequence[Group], also: Iterable[TestKey] = ()) -> list[Group]:
        """The groups with a test that this execution runs, or with one of `also`."""
        selected = {*also, *(case.key for case in self._selected)} if groups else set()
        return [group for group in groups if not selected.isdisjoint(group)]


def _steady(cases: Iterable[Case], left: Remaining) -> set[TestKey]:
    """The tests that a rerun lists under the same id as before."""
    return {case.key for case in cases if case.key in left.listed and not case.numbered}


def _outside(groups: Sequence[Group], others: Iterable[Group], steady: set[TestKey]) -> Iterator[Group]:
    """The groups that none of the others contains. In ids that are not steady, numbers may vary."""

    def members(group: Group) -> Counter[object]:
        return Counter(key if key in steady else NUMBERS_IN_PARAMETERS.sub("", key[0]) for key in group)

    by_member = defaultdict[object, list[Counter[object]]](list)
    for other in {frozenset(one.items()): one for one in map(members, others)}.values():
        for member in other:
            by_member[member].append(other)
    for group in groups:
        own = members(group)
        if not any(own <= other for other in min((by_member[member] for member in own), key=len)):
            yield group
