"""The checks that keep tests from being lost unseen, as they stop running or vanish."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from rocm_ci.journal.history import History, deselected_in, whole_stages
from rocm_ci.journal.model import Job, Problem, Results, TestResult
from rocm_ci.journal.names import covering, parents
from rocm_ci.journal.stage_history import RECENT_RUNS, id_in, name_in_history, name_of
from rocm_ci.plan import JobPlan, Place
from rocm_ci.text import one_line
from rocm_ci.verdict.facts import Facts, Found, RunWarning
from rocm_ci.verdict.left_out import left_out_of
from rocm_ci.verdict.policy import Disposition, may_fail
from rocm_ci.verdict.reference import BASELINE, HISTORY, Reference, compared_with
from rocm_ci.words import count

MANY = 10  # So many tests, or a tenth of all, are worth a warning.
_COMMONEST = 3


class Vanished(NamedTuple):
    """A test that an earlier run had, and this one lacks."""

    mode: str
    stage: str
    id: str


def skips_that_count(facts: Facts) -> list[TestResult]:
    """The tests that no longer run, other than by a known issue. A file counts once for each of its tests."""
    skips = [
        test for test in _sort_absent(facts)[0] if not facts.references[test.job].leaves_out_too(test, None)
    ]
    if facts.changes:
        skips += facts.changes.newly_skipped
        skips += [test for test in facts.changes.newly_not_set_up if _is_let_off(facts, test)]
    return [test for test in skips if not facts.books[test.job].skipping(test, test.job.first)]


def new_skips(facts: Facts) -> Iterator[Found]:
    """Many tests that no longer run are a warning, and more than `max-new-skips` in one mode a problem."""
    skips = skips_that_count(facts)
    if _are_many(len(skips), facts.results):
        yield RunWarning(f"{_skips(skips)}.")
    by_mode: dict[str, list[TestResult]] = defaultdict(list)
    for test in skips:
        if not may_fail(test.job, test.stage):
            by_mode[test.mode].append(test)
    for tests in by_mode.values():
        limits = {facts.references[job].policy.max_new_skips for job in {test.job for test in tests}}
        most = min((limit for limit in limits if limit is not None), default=len(tests))
        if len(tests) > most:
            cure = "Mend the cause, skip them with a known issue, or raise the limit."
            message = f"{_skips(tests)}. That is over max-new-skips, {most:,}. {cure}"
            yield Problem("new-skips", message, job=tests[0].job)


def vanished_tests(facts: Facts) -> Iterator[RunWarning]:
    """A run may rightly have fewer tests, so this is never more than a warning."""
    results, vanished = facts.results, _sort_absent(facts)[1]
    baselines = _histories(results, BASELINE)
    if (
        baselines
        and results.tests
        and not any(one.recent(test) for one in baselines for test in results.tests)
    ):
        yield RunWarning("The baseline has none of these tests: it has other modes, stages or ids.")
    elif _are_many(len(vanished), results):
        files = Counter(one.id.partition("::")[0] for one in vanished).most_common(_COMMONEST)
        most_from = ", ".join(f"{one_line(file, 120)} ({times:,})" for file, times in files)
        yield RunWarning(
            f"{count(len(vanished), 'test')} that ran before no longer exist, most from {most_from}."
        )


def stopped_commands(facts: Facts) -> Iterator[Problem]:
    """An old failure may have ended its command, as under `pytest -x`, before tests that used to run."""
    old = (test for test, disposition in facts.dispositions.items() if disposition is Disposition.OLD)
    for job, name in dict.fromkeys((test.job, test.stage) for test in old):
        stage = next(one for one in job.stages if one.name == name)
        if stage.traits.lists or (job.first.plan and job.first.plan.only):
            continue
        programs: dict[str, tuple[list[TestResult], set[str]]] = defaultdict(lambda: ([], set()))
        for test in (test for test in job.tests if test.stage == name and test.kind == "test"):
            programs[test.id.partition("::")[0] if stage.traits.has_targets else name][0].append(test)
        for earlier in _ran_earlier(facts.references[job], name):
            programs[earlier.partition("::")[0] if stage.traits.has_targets else name][1].add(earlier)
        for program, (tests, before) in programs.items():
            ran = [test for test in tests if test.outcome != "skipped"]
            failures = [at for at, test in enumerate(ran) if facts.dispositions.get(test) is Disposition.OLD]
            now = set(map(name_of, tests))
            # Tests are also deleted and renamed. Where many ran after the failure, it stopped nothing.
            if failures and (lost := before - now):
                after = len(ran) - 1 - failures[-1]
                if not after or len(lost) - len(now - before) > after:
                    example, last = one_line(id_in(min(lost)), 200), one_line(ran[failures[-1]].id, 200)
                    yield Problem(
                        "cut-short",
                        f"{count(len(lost), 'test')} of {program} that ran before did not run now, such as "
                        f"{example}. The failure of {last} may have stopped the command. "
                        "Mend it, or let the command go on after a failure.",
                        job=job,
                        stage=name,
                    )


def _ran_earlier(reference: Reference, stage: str) -> set[str]:
    """The tests that a command ran recently, less those that it has since lacked in a run with no failure."""
    past = reference.history.of_stage(reference.job.id.mode, stage)
    red = {
        run
        for name in past.causes
        for run in past.recent
        if (one := past.entry_at(name, run)) and one.letter == "f"
    }
    green = max(set(past.whole) - red, default=None)
    oldest = reference.history.too_old(past)
    since = {name: past.failing_since(name).last_good or 0 for name in past.tests if name != stage}
    recent = {name for name, last_good in since.items() if last_good > oldest and last_good >= (green or 1)}
    return recent | {name_in_history(*key) for key in reference.ran_on_base(stage)}


def gone_from_baseline(facts: Facts) -> list[Vanished]:
    """A history outlives deleted tests, so only a baseline's are listed one by one."""
    baselines = _histories(facts.results, BASELINE)
    present = _present(facts.results) if baselines else {}
    left_out = _left_out(facts.results)
    return [
        Vanished(*place, id_in(name))
        for baseline in baselines
        for place, past in baseline.stages.items()
        if place not in left_out
        for name in past.tests
        if name not in present.get(place, ())
    ]


def _left_out(results: Results) -> set[Place]:
    return {(one.mode, one.stage) for one in left_out_of(results)}


def _are_many(size: int, results: Results) -> bool:
    return size >= MANY or size * 10 >= max(len(results.tests), 11)


def commonest_reasons(skips: Iterable[TestResult]) -> str:
    reasons = Counter(test.attempts[-1].message or "no reason given" for test in skips)
    return "; ".join(f'"{one_line(why, 120)}" ({times:,})' for why, times in reasons.most_common(_COMMONEST))


def _skips(tests: list[TestResult]) -> str:
    now = "now skip" if all(test.outcome == "skipped" for test in tests) else "no longer run"
    return f"{count(len(tests), 'test')} that ran before {now}: {commonest_reasons(tests)}"


def _is_let_off(facts: Facts, test: TestResult) -> bool:
    """Whether its body did not run, and yet it does not count as a failure."""
    disposition = facts.dispositions.get(test)
    return not test.ran_body and (disposition is None or disposition.is_accepted)


def _histories(results: Results, source: str) -> list[History]:
    found = filter(None, map(compared_with, results.jobs))
    return list(dict.fromkeys(one.history for one in found if one.source == source))


def _present(results: Results) -> dict[Place, set[str]]:
    present: dict[Place, set[str]] = defaultdict(set)
    for test in results.tests:
        present[test.mode, test.stage].add(name_of(test))
    for place, ids in deselected_in(results).items():
        if ids:
            present[place] |= ids
    return present


def _sort_absent(facts: Facts) -> tuple[list[TestResult], list[Vanished]]:
    """For each test that has left its stage: the skip that is reported in its place, or else itself."""
    results = facts.results
    histories, baselines = _histories(results, HISTORY), _histories(results, BASELINE)
    if not (histories or baselines):
        return [], []
    whole = whole_stages(results).union(
        *(_dropped_stages(results, one) for one in histories), *(one.stages for one in baselines)
    ) - _left_out(results)
    present = {place: set[str]() for place in whole} | _present(results)
    absent = {entry: one for one in histories for entry in _absent(one, present, passed_only=True)}
    absent |= {entry: one for one in baselines for entry in _absent(one, present, passed_only=False)}
    now = {(test.mode, test.id): test for test in results.tests} if absent else {}
    emptied = {
        (test.mode, test.stage, test.function): test
        for test in results.tests
        if test.no_cases and test.attempts
    }
    selects = cache(_selects)
    skips, vanished = [], []
    for ((mode, stage), name), history in absent.items():
        # Its file may now skip itself, as by `importorskip`, or its function may have no cases left.
        test_id, is_whole = id_in(name), (mode, stage) in whole
        above = (now.get((mode, one)) for one in parents(test_id))
        heir = next((one for one in above if one and one.outcome == "skipped"), None)
        heir = heir or next(
            filter(None, (emptied.get((mode, stage, one)) for one in _functions(test_id))), None
        )
        moved = now.get((mode, test_id)) if is_whole else None
        if heir and selects(heir.job, stage)(test_id):
            skips.append(heir)
        elif moved and _is_let_off(facts, moved):
            if moved.outcome == "skipped" or history.of_stage(mode, stage).has_passed(name, moved):
                skips.append(moved)
        elif is_whole and not (moved and moved.stage != stage):
            vanished.append(Vanished(mode, stage, test_id))
    return skips, vanished


def _functions(test_id: str) -> list[str]:
    """The functions of which this may be a case. Its path may hold a bracket too."""
    return [test_id, *(test_id[:at] for at, letter in enumerate(test_id) if letter == "[")]


def _selects(job: Job, stage: str) -> Callable[[str], bool]:
    """A test for whether `--test` and `exclude` leave an id in."""
    plan = job.first.plan or JobPlan()
    wanted = covering(plan.only)
    excluded = covering(name for one in plan.stages if one.name == stage for name in one.exclude)
    return lambda test_id: (not plan.only or wanted(test_id)) and not excluded(test_id)


def _dropped_stages(results: Results, history: History) -> set[Place]:
    """The history's stages that a mode of this run no longer has."""
    planned = {job.id.mode: job.first.mode_stages for job in results.jobs if job.first.mode_stages}
    modes = planned.keys() - {
        job.id.mode for job in results.jobs if job.first.plan and job.first.plan.narrowed
    }
    oldest = history.latest.number - RECENT_RUNS if history.latest else 0
    return {
        (mode, stage)
        for (mode, stage), past in history.stages.items()
        if mode in modes and stage not in planned[mode] and max(past.runs, default=0) > oldest
    }


def _absent(
    history: History, present: dict[Place, set[str]], passed_only: bool
) -> Iterator[tuple[Place, str]]:
    """The tests that this run lacks, and that passed recently, or else were not skipped in the last run."""
    for place in sorted(present.keys() & history.stages.keys()):
        past = history.stages[place]
        oldest = history.too_old(past)
        for name in (name for name in past.tests if name not in present[place]):
            last_good = past.failing_since(name).last_good
            if (last_good and last_good > oldest) if passed_only else past.tests[name].outcomes != "s":
                yield place, name
