"""From the tests that a stage has to those that this job must run: only, exclude, shard, rerun and skip."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby

from rocm_ci.journal import records
from rocm_ci.journal.model import Remaining
from rocm_ci.journal.names import covering, parents
from rocm_ci.journal.reader import add_to_digest
from rocm_ci.journal.records import Attempt, ListedTest, TestKey
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.groups import newly_grouped
from rocm_ci.scheduling.cases import Case, bundles_of, shard_of, weigh
from rocm_ci.scheduling.messages import Policy
from rocm_ci.terms import without_addresses


@dataclass
class Unlisted:
    """Is reported in place of the tests of a file or a folder that could not be listed, or skipped itself."""

    id: str
    path: str
    attempt: Attempt
    log: str = ""


@dataclass
class Listing:
    """All the tests of a stage, in their framework's order, and how to schedule them."""

    cases: list[Case]
    policy: Policy
    unlisted: list[Unlisted] = field(default_factory=list)
    set_aside: Collection[Case] = ()  # The stage's own settings leave these out.
    programs: bool = False  # Each case is a program, whose tests are known only once it has run.
    deselected: list[str] = field(default_factory=list)  # The ids that the framework's arguments left out.


def select(context: StageContext, listing: Listing, late: bool = False) -> tuple[list[Case], list[Unlisted]]:
    """Returns the tests to run, and the files that could not be listed. The journal now expects them all.

    A `late` listing holds what the first one lacked. Shards were dealt without it, so each runs all of it.
    """
    cases, unlisted = listing.cases, listing.unlisted
    if not listing.programs:
        _add_history(context, cases)
        if listing.deselected and not late and not context.plan.only and (context.plan.shard or (1,))[0] == 1:
            context.journal.write(records.Deselected(listing.deselected))
        cases, unlisted = _chosen(
            context, [case for case in cases if case not in listing.set_aside], unlisted
        )
        if context.left.only is not None:
            cases, unlisted = _left(cases, unlisted, context.left, newly_grouped(listing.cases, context.left))
        elif (shard := context.plan.shard) and not late:
            ids = [*(case.key[0] for case in cases), *(entry.id for entry in unlisted)]
            context.journal.write(records.Collection(*add_to_digest((0, 0), ids)))
            weigh(cases)
            cases, unlisted = shard_of(cases, *shard), unlisted if shard.number == 1 else []
        _announce(context, cases, unlisted)
        _clear_mended(context, listing)
    if context.rules.may_skip:
        cases = [case for case in cases if not skips(context, case.listed)]
    if context.backwards:
        cases = [case for bundle in reversed(bundles_of(cases)) for case in bundle]
    return cases, unlisted


def has_all_chosen(context: StageContext, listing: Listing) -> bool:
    """Whether each test that the run names is listed, so that no other card could have more of them."""
    left = context.left
    names = (
        {name.removeprefix("./") for name in context.plan.only}
        if left.only is None
        else {name for name, _ in left.only}
    )
    return left.known is None and names <= {case.key[0] for case in listing.cases if not case.no_cases}


def skips(context: StageContext, test: ListedTest) -> bool:
    """Whether a known issue skips the test. If so, it is recorded as skipped."""
    if rule := context.rules.skipped_by(test):
        context.journal.attempt(
            (test.id, test.occurrence), Attempt("skipped", message=f"known issue: {rule}")
        )
    return bool(rule)


def _add_history(context: StageContext, cases: list[Case]) -> None:
    history = context.history.for_stage(context.plan.mode, context.stage.name)
    for case in cases if history else ():
        if past := history.get(case.key[0]):
            case.past_seconds, case.failed_last_time = past.seconds, past.outcomes.endswith("f")
            case.may_be_old = "f" in past.outcomes and context.rules.failed_before(
                context.stage.name, case.listed
            )


def _chosen(
    context: StageContext, cases: list[Case], unlisted: list[Unlisted]
) -> tuple[list[Case], list[Unlisted]]:
    if context.stage.exclude:
        excluded = covering(context.stage.exclude)
        cases = [case for case in cases if not excluded(case.key[0])]
        unlisted = [entry for entry in unlisted if not excluded(entry.id)]
    if only := context.plan.only:
        wanted, functions = covering(only), {name.removeprefix("./") for name in only} - {""}
        chosen = [case for case in cases if wanted(case.key[0]) or case.function in functions]
        _warn_of_parted(context, chosen, set(cases).difference(chosen))
        cases = chosen
        unlisted = [entry for entry in unlisted if wanted(entry.id) or any(map(covering([entry.id]), only))]
        context.journal.write(records.Matched([name for name in only if _matches(name, cases, unlisted)]))
    return cases, unlisted


def _warn_of_parted(context: StageContext, chosen: list[Case], others: set[Case]) -> None:
    for function in sorted({case.numbered for case in chosen} & {case.numbered for case in others} - {""}):
        context.journal.warn(
            f"The ids of {function} only number its cases. If their order differs between processes, "
            "--test chose another case than you meant. Name the whole function, or give each case its own id."
        )


def _matches(name: str, cases: list[Case], unlisted: list[Unlisted]) -> bool:
    """A file that could not be listed may hold any name under it."""
    covers, function = covering([name]), name.removeprefix("./")
    return any(covers(case.key[0]) or "" != function == case.function for case in cases) or any(
        covers(entry.id) or covering([entry.id])(function) for entry in unlisted
    )


def _left(
    cases: list[Case], unlisted: list[Unlisted], left: Remaining, also: set[TestKey]
) -> tuple[list[Case], list[Unlisted]]:
    """What a rerun runs. A file that could not be listed before now has tests of its own."""
    only, known = also.union(left.only or ()), set(map(without_addresses, left.known or ()))
    within = covering({name for name, _ in only} - {case.key[0] for case in cases})
    due = {
        case
        for case in cases
        if case.key in only or within(case.key[0]) or (known and without_addresses(case.key[0]) not in known)
    }
    # A pass alone would say nothing of a test that must run in one process with others, or whose
    # number may now be another case's.
    due.update(case for bundle in bundles_of(cases) if not due.isdisjoint(bundle) for case in bundle)
    return [case for case in cases if case in due], [entry for entry in unlisted if within(entry.id)]


def _announce(context: StageContext, cases: list[Case], unlisted: list[Unlisted]) -> None:
    journal, directory = context.journal, context.directory
    files: list[tuple[str, list[ListedTest]]] = [
        (path, [case.listed for case in run]) for path, run in groupby(cases, key=lambda case: case.path)
    ]
    files += [(entry.path, [ListedTest(entry.id, kind="file")]) for entry in unlisted]
    journal.select(*((os.path.relpath(directory / path, directory), tests) for path, tests in files))
    for entry in unlisted:
        entry.attempt.log = journal.logs.save(entry.id, entry.log) if entry.log else None
        journal.attempt((entry.id, 0), entry.attempt)


def _clear_mended(context: StageContext, listing: Listing) -> None:
    """In a rerun, a file that could not be listed passes once there are tests under it."""
    if not context.left.red:
        return
    ids = {case.key[0] for case in listing.cases}
    mended = (
        {parent for test_id in ids for parent in parents(test_id)}
        - ids
        - {one.id for one in listing.unlisted}
    )
    for key in sorted(context.left.red):
        if key[0] in mended:
            context.journal.attempt(key, Attempt("passed", phase="import"))
