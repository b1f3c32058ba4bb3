"""Keeps coverage from draining away unseen, as tests turn into skips or vanish."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rocm_ci.results.history import RECENT_RUNS, History
from rocm_ci.results.model import Job, Problem, Results, TestResult
from rocm_ci.text import one_line
from rocm_ci.triage.changes import Changes, Gate
from rocm_ci.words import count

WAVE = 10  # So many tests, or a tenth of all, are a wave.
_REASONS_NAMED = 3


def _is_wave(size: int, results: Results) -> bool:
    return size >= WAVE or size * 10 >= max(len(results.tests), 11)


def new_skips(results: Results, changes: Changes, gate: Gate) -> Iterator[str | Problem]:
    """A caveat for a wave, and a problem for each mode that has too many. A rule's skip is meant."""
    skipped = [
        test for test in changes.newly_skipped if not test.attempts[-1].message.startswith("known issue: ")
    ]
    by_mode: dict[str, list[TestResult]] = defaultdict(list)
    for test in skipped:
        by_mode[test.mode].append(test)
    if _is_wave(len(skipped), results):
        yield f"{_skips(skipped, changes)}."
    for tests in by_mode.values():
        most = gate.most_new_skips(tests[0].job)
        if most is not None and len(tests) > most:
            cure = "Mend the cause, skip them with a known issue, or raise the limit."
            yield Problem(
                f"{_skips(tests, changes)}. That is over max-new-skips, {most:,}. {cure}", job=tests[0].job
            )


def _skips(tests: list[TestResult], changes: Changes) -> str:
    reasons = Counter(test.attempts[-1].message or "no reason given" for test in tests)
    commonest = "; ".join(
        f'"{one_line(why, 120)}" ({times:,})' for why, times in reasons.most_common(_REASONS_NAMED)
    )
    return f"{count(len(tests), 'test')} that ran in {changes.source} now skip: {commonest}"


def vanished(results: Results, changes: Changes | None, history: History | None) -> Iterator[str]:
    """A caveat for a wave of tests that are gone. A run may rightly have fewer, so it is never more."""
    gone = [test.id for test in changes.vanished] if changes else []
    if history and history.latest and not (changes and changes.source == "the baseline"):
        present = {(test.mode, test.stage, test.id) for test in results.tests}
        whole = {
            (job.id.mode, stage) for job in results.jobs if _is_whole(job, results) for stage in job.id.stages
        }
        for past in (history.of_stage(*key) for key in sorted(whole)):
            absent = (name for name in past.tests if (past.mode, past.stage, name) not in present)
            gone += (
                name
                for name in absent
                if (past.lapse(name).last_good or -RECENT_RUNS) > history.latest.number - RECENT_RUNS
            )
    if _is_wave(len(gone), results):
        files = Counter(name.partition("::")[0] for name in gone).most_common(_REASONS_NAMED)
        yield (
            f"{count(len(gone), 'test')} from before vanished, most from "
            + ", ".join(f"{one_line(file, 120)} ({times:,})" for file, times in files)
            + "."
        )


def _is_whole(job: Job, results: Results) -> bool:
    reached = not any(test.unreached for test in job.tests)
    return reached and not (job.first.plan or {}).get("only") and (results.merged or not job.id.shard)
