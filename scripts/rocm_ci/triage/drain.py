"""Keeps coverage from draining away unseen, as tests turn into skips or vanish."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from rocm_ci.results.history import RECENT_RUNS, History, id_in, name_of, whole_stages
from rocm_ci.results.model import Job, Problem, Results, TestResult
from rocm_ci.results.names import parents
from rocm_ci.text import one_line
from rocm_ci.triage.changes import Baseline, Changes, Gate
from rocm_ci.triage.known_issues import Rulebook
from rocm_ci.words import count

WAVE = 10  # So many tests, or a tenth of all, are a wave.
_REASONS_NAMED = 3

_Absent = tuple[str, str, str]  # A mode, a stage and an id.


def losses(
    results: Results,
    changes: Changes | None,
    earlier: Baseline | History,
    gate: Gate,
    books: Mapping[Job, Rulebook],
) -> Iterator[str | Problem]:
    """Caveats for waves of new skips and of vanished tests, and a problem for a mode with too many skips."""
    skips, vanished = _sort_absent(results, changes, earlier)
    skips += changes.newly_skipped if changes else []
    skips = [test for test in skips if not books[test.job].skipping(test.id, test.job.first)]  # It is meant.
    source = "the baseline" if isinstance(earlier, Baseline) else "the history"
    if _is_wave(len(skips), results):
        yield f"{_skips(skips, source)}."
    by_mode: dict[str, list[TestResult]] = defaultdict(list)
    for test in skips:
        if not test.job.allows_failure(test.stage):
            by_mode[test.mode].append(test)
    for tests in by_mode.values():
        most = gate.most_new_skips(tests[0].job)
        if most is not None and len(tests) > most:
            cure = "Mend the cause, skip them with a known issue, or raise the limit."
            message = f"{_skips(tests, source)}. That is over max-new-skips, {most:,}. {cure}"
            yield Problem(message, job=tests[0].job)
    if (
        isinstance(earlier, Baseline)
        and changes
        and results.tests
        and len(changes.vanished) == len(earlier.tests)
    ):
        yield "The baseline has none of these tests: it has other modes, stages or ids."
    elif _is_wave(len(vanished), results):  # A run may rightly have fewer, so it is never more than a caveat.
        files = Counter(name.partition("::")[0] for name in vanished).most_common(_REASONS_NAMED)
        most_from = ", ".join(f"{one_line(file, 120)} ({times:,})" for file, times in files)
        yield f"{count(len(vanished), 'test')} from before vanished, most from {most_from}."


def _is_wave(size: int, results: Results) -> bool:
    return size >= WAVE or size * 10 >= max(len(results.tests), 11)


def _skips(tests: list[TestResult], source: str) -> str:
    reasons = Counter(test.attempts[-1].message or "no reason given" for test in tests)
    commonest = "; ".join(
        f'"{one_line(why, 120)}" ({times:,})' for why, times in reasons.most_common(_REASONS_NAMED)
    )
    return f"{count(len(tests), 'test')} that ran in {source} now skip: {commonest}"


def _sort_absent(
    results: Results, changes: Changes | None, earlier: Baseline | History
) -> tuple[list[TestResult], list[str]]:
    """Of the tests that are no longer in their stage: the skip that stands for each, or else its id."""
    whole = whole_stages(results)
    if isinstance(earlier, Baseline):
        gone = changes.vanished if changes else []
        absent = [(one.mode, one.stage, one.id) for one in gone if earlier.tests[one].outcome != "skipped"]
        whole |= {(mode, stage) for mode, stage, _ in absent}
    else:
        whole |= _dropped_stages(results, earlier)
        absent = list(_absent_since(earlier, results, whole))
    now = {(test.mode, test.id): test for test in results.tests} if absent else {}
    skips, vanished = [], []
    for mode, stage, name in absent:
        # Its file may now skip itself, as by `importorskip`. Or it has moved to another stage.
        names = [*parents(name), *[name] * ((mode, stage) in whole)]
        heirs = [now[mode, one] for one in names if (mode, one) in now]
        if skip := next((heir for heir in heirs if heir.outcome == "skipped"), None):
            skips.append(skip)
        elif (mode, stage) in whole and not any(heir.id == name and heir.stage != stage for heir in heirs):
            vanished.append(name)
    return skips, vanished


def _dropped_stages(results: Results, history: History) -> set[tuple[str, str]]:
    """The history's stages that a mode of this run no longer has."""
    planned = {job.id.mode: job.first.mode_stages for job in results.jobs if job.first.mode_stages}
    narrowed = {job.id.mode for job in results.jobs if (job.first.plan or {}).get("narrowed")}
    modes = planned.keys() - narrowed
    return {(mode, stage) for mode, stage in history.stages if mode in modes and stage not in planned[mode]}


def _absent_since(history: History, results: Results, whole: set[tuple[str, str]]) -> Iterator[_Absent]:
    """The tests that passed in a recent run, and that this one lacks."""
    if not history.latest:
        return
    present: dict[tuple[str, str], set[str]] = {place: set() for place in whole}
    for test in results.tests:
        present.setdefault((test.mode, test.stage), set()).add(name_of(test))
    for place, names in sorted(present.items()):
        past = history.of_stage(*place)
        for name in (name for name in past.tests if name not in names):
            if (past.lapse(name).last_good or -RECENT_RUNS) > history.latest.number - RECENT_RUNS:
                yield *place, id_in(name)
