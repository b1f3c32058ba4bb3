"""Tells which stages a run left out, why, and how much GPU time that saved."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from rocm_ci.journal.model import Results
from rocm_ci.plan import LeftOut
from rocm_ci.verdict.facts import Facts, RunWarning
from rocm_ci.words import count, duration, some_of

_NAMES_IN_BRIEF = 5
_REASONS_IN_BRIEF = 3


def left_out_of(results: Results) -> list[LeftOut]:
    """A stage that some other job of these results ran is not among them."""
    ran = {(job.id.mode, name) for job in results.jobs for name in job.id.stages}
    plans = (job.first.plan for job in results.jobs if job.first.plan)
    found = {(one.mode, one.stage): one for plan in plans for one in plan.left_out}
    return [one for place, one in found.items() if place not in ran]


def stages_left_out(facts: Facts) -> Iterator[RunWarning]:
    """They may be hundreds, so the reports for people give them in brief."""
    return (RunWarning(line, is_told_otherwise=True) for line in in_full(left_out_of(facts.results)))


def in_full(left_out: Collection[LeftOut]) -> list[str]:
    return [*_reasons(left_out, len(left_out)), *_saving(left_out)]


def in_brief(left_out: Collection[LeftOut]) -> str:
    reasons = list(_reasons(left_out, _NAMES_IN_BRIEF))
    more = ["The report lists the others."] * (len(reasons) > _REASONS_IN_BRIEF)
    return " ".join([*reasons[:_REASONS_IN_BRIEF], *more, *_saving(left_out)])


def _reasons(left_out: Collection[LeftOut], most: int) -> Iterator[str]:
    """A sentence for each reason, with the modes that lack the same stages for it."""
    stages: dict[tuple[str, str], list[str]] = defaultdict(list)
    for one in left_out:
        stages[one.why, one.mode].append(one.stage)
    modes: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for (why, mode), lacking in stages.items():
        modes[why, tuple(lacking)].append(mode)
    for (why, names), where in modes.items():
        yield f"Left out in {some_of(where, most)}: {some_of(names, most)} ({why})."


def _saving(left_out: Collection[LeftOut]) -> Iterator[str]:
    times = [one.gpu_seconds for one in left_out]
    seconds, unknown = sum(filter(None, times)), times.count(None)
    if seconds:
        besides = f", besides {count(unknown, 'stage')} that the history lacks" * bool(unknown)
        yield f"That saves about {duration(seconds)} of GPU time{besides}."
    elif times:
        yield "No history tells how much GPU time that saves." if unknown else "That saves no GPU time."
