"""What the run as a whole shows: how far its verdict can be trusted, and what to set differently."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rocm_ci.results.model import (
    FAILURES,
    GPU_TIME_USES,
    IMPORTED,
    Attempt,
    Execution,
    Notice,
    Results,
    TestResult,
    own_attempts,
)
from rocm_ci.text import one_line
from rocm_ci.words import count, duration

REPEATED_CONTENTION = 2
DEAR_RESTART_SHARE = 0.1
DEAR_RESTART_SECONDS = 3.0
_SKIP_REASONS = 3
_TESTS_NAMED = 5


@dataclass(frozen=True)
class GpuTime:
    seconds: dict[str, float]  # By the keys of GPU_TIME_USES.
    on_cpu: bool  # No job had a GPU, so this is the time of CPU slots.

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def gpu_time(results: Results) -> GpuTime | None:
    on_gpus = [execution for execution in results.executions if execution.arch]
    stages = [stage for execution in on_gpus or results.executions for stage in execution.stages]
    seconds = {use: sum(stage.gpu_seconds.get(use, 0.0) for stage in stages) for use in GPU_TIME_USES}
    return GpuTime(seconds, not on_gpus) if any(seconds.values()) else None


def caveats(results: Results) -> list[str]:
    """Qualifications of the verdict, which every report carries."""
    modes: dict[str, dict[str, None]] = defaultdict(dict)
    jobs = [execution for execution in results.executions if execution.id.stages]
    for job in jobs:
        for caveat in _job_caveats(job):
            modes[caveat][job.id.mode] = None
    everywhere = len({job.id.mode for job in jobs})
    tolerated: dict[str, list[TestResult]] = defaultdict(list)
    old: dict[str, list[TestResult]] = defaultdict(list)
    for test in results.tests:
        if test.excused:
            (tolerated if test.tolerated else old)[test.mode].append(test)
    for mode, tests in tolerated.items():
        for caveat in _tolerance_caveats(tests):
            modes[caveat][mode] = None
    for mode, tests in old.items():
        for caveat in _unaccounted(tests, "old"):
            modes[caveat][mode] = None
    return [
        text if len(where) == everywhere else f"{', '.join(where)}: {text}" for text, where in modes.items()
    ]


def _failures(tests: list[TestResult]) -> list[tuple[TestResult, Attempt]]:
    return [
        (test, attempt)
        for test in tests
        for attempt in own_attempts(test.attempts)
        if attempt.outcome in FAILURES
    ]


def _tolerance_caveats(tests: list[TestResult]) -> Iterator[str]:
    """What rules let pass, beyond ordinary failures."""
    failures = _failures(tests)
    for outcome, what in (("crashed", "A crash"), ("timeout", "A hang")):
        if ids := [test.id for test, attempt in failures if attempt.outcome == outcome]:
            yield f"{what} was tolerated in {_some(ids)}."
    if ids := [test.id for test, attempt in failures if test.stands_in(attempt)]:
        yield f"Some or all of the tests of {_some(ids)} were not run, which a rule tolerates."
    yield from _unaccounted(tests, "tolerated")


def _unaccounted(tests: list[TestResult], why: str) -> Iterator[str]:
    """The programs whose failures all pass, and whose exit status may yet have had another reason."""
    jobs = {test.job for test in tests if test.mode != IMPORTED}
    programs = {stage.name for job in jobs for stage in job.stages if not stage.traits.lists}
    unsure = (test.stage for test, one in _failures(tests) if one.status != 0 and not test.stands_in(one))
    for stage in dict.fromkeys(filter(programs.__contains__, unsure)):
        yield (
            f"The exit status in stage {stage} is unaccounted for: "
            f"{why} failures may explain it, or hide another fault."
        )


def _some(ids: list[str]) -> str:
    distinct = [one_line(name, 120) for name in dict.fromkeys(ids)]
    more = len(distinct) - _TESTS_NAMED
    return ", ".join(distinct[:_TESTS_NAMED]) + f" and {more:,} more" * (more > 0)


def _job_caveats(job: Execution) -> Iterator[str]:
    if job.partial:
        yield f"Partial result, not a gate's verdict: {job.partial}"
    if job.simulated:
        yield "Simulated host: no real GPU ran these tests."
    if used_cpu_slots(job):
        yield "No GPU was found, so the tests ran on CPU slots."
    yield from job.labels
    if job.allow_failure:
        yield "Allowed to fail."
    for stage in job.may_fail:
        yield f"The stage {stage} is allowed to fail."


def used_cpu_slots(job: Execution) -> bool:
    stages = (job.plan or {}).get("stages")
    wanted_gpus = isinstance(stages, list) and any(
        isinstance(stage, dict) and stage.get("gpus") for stage in stages
    )
    return wanted_gpus and job.arch is None and bool(job.stages)


def advice(results: Results) -> list[Notice]:
    return [*_empty_multi_gpu_stages(results), *_density(results), *_lazy(results)]


def _empty_multi_gpu_stages(results: Results) -> Iterator[Notice]:
    stages = {
        (job.id.mode, stage.name): job
        for job in results.jobs
        for stage in job.stages
        if stage.multi_gpu_default and stage.ended and stage.whole
    }
    if not stages:
        return
    selected: set[tuple[str, str]] = set()
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    for test in results.tests:
        selected.add((test.mode, test.stage))
        if test.outcome == "skipped":
            reasons[test.mode][test.attempts[-1].message or "no reason given"] += 1
    for (mode, stage), job in stages.items():
        if (mode, stage) not in selected:
            commonest = reasons[mode].most_common(_SKIP_REASONS)
            listed = "; ".join(f'"{one_line(reason, 120)}" ({times:,})' for reason, times in commonest)
            shard = " in this shard" if job.id.shard and len(results.executions) == 1 else ""
            yield Notice(
                f"The multi-GPU stage selected no tests{shard}: none is marked `multiaccelerator`. "
                "An unmarked test sees one GPU, and skips if it needs more. "
                + (f"The commonest skip reasons: {listed}." if listed else "No test was skipped."),
                job,
                stage,
            )


def _density(results: Results) -> Iterator[Notice]:
    contended = [test for test in results.tests if test.finding and test.finding.kind == "contention"]
    for stage, times in Counter(test.stage for test in contended).items():
        if times >= REPEATED_CONTENTION:
            yield Notice(
                f"{count(times, 'test')} of the stage `{stage}` passed only when alone on a card. "
                "Use a lower density: lower `workers-per-card`, or give fewer `--workers`.",
                stage=stage,
            )


def _lazy(results: Results) -> Iterator[Notice]:
    restarts: dict[str, float] = defaultdict(float)
    whole: dict[str, float] = defaultdict(float)
    for stage in (stage for job in results.jobs for stage in job.stages if not stage.lazy):
        restarts[stage.name] += stage.restart_seconds
        whole[stage.name] += sum(stage.gpu_seconds.values())
    for name, seconds in restarts.items():
        if seconds >= max(DEAR_RESTART_SECONDS, DEAR_RESTART_SHARE * whole[name]):
            yield Notice(
                f"Restarting workers took {duration(seconds)} in the stage `{name}`. "
                "With `lazy: true` (or `--lazy`), a new worker imports only the files that it runs.",
                stage=name,
            )
