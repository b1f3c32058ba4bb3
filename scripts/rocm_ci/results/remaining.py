"""What is left to run of a job, and how a rerun continues it."""

from dataclasses import dataclass

from rocm_ci.results.model import RED, Execution, Job, Results, TestKey


@dataclass(frozen=True)
class Remaining:
    """What is left of one stage. By default, all of it."""

    only: set[TestKey] | None = None  # None: all that the stage selects.
    whole: bool = True  # Those are all its tests.
    red: frozenset[TestKey] = frozenset()
    begun: bool = False
    has_passes: bool = False  # Some of its tests work, whatever those that are left do.
    known: frozenset[str] | None = None  # If it was cut short, all its ids: its workers may have had more.


def remaining(job: Job, results: Results) -> dict[str, Remaining]:
    """What a rerun must run of each stage, given judged results. Stages with nothing to do are left out."""
    problems = [problem for problem in results.problems if problem.job is job and problem.red]
    left = {}
    for name in job.id.stages:
        records = [stage for stage in job.stages if stage.name == name]
        tests = [test for test in job.tests if test.stage == name]
        listed = {(test.id, test.occurrence): test for test in tests if not test.unreached}
        red = {key for key, test in listed.items() if test.outcome in RED}
        due = {key for key, test in listed.items() if test.owed or (key in red and not test.excused)}
        begun = not all(record.skipped for record in records)
        # A shard keeps the tests that it was dealt: another history would deal it others.
        dealt = set(listed) if listed and any(record.collection for record in records) else None
        whole = Remaining(dealt, True, frozenset(red), begun)
        lasting = any(not problem.interruption for problem in problems if problem.stage in (name, None))
        if not records or len(listed) < len(tests) or lasting or job.owes_coverage:
            left[name] = whole
        elif due or not records[-1].ended:
            traits = records[-1].traits
            by_test = traits.lists or (traits.has_targets and records[-1].ended)
            known = None if records[-1].ended or job.id.shard else frozenset(name for name, _ in listed)
            left[name] = (
                Remaining(
                    due, False, frozenset(red), begun, any(test.outcome == "passed" for test in tests), known
                )
                if by_test
                else whole
            )
    if problems and not left and job.id.stages:  # It was cut short after its last test.
        left[job.id.stages[-1]] = Remaining(set(), False, begun=True)
    return left


def can_continue(results: Results) -> bool:
    """Whether a rerun could make these a gate's verdict. Otherwise the job runs afresh."""
    damaged = any(problem.red and problem.job is None for problem in results.problems)
    return any(job.stages for job in results.jobs) and not damaged and not results.partial


def continue_job(job: Job, rerun: Execution) -> None:
    """Makes `rerun` the job's next execution."""
    rerun.continues, rerun.hash_seed = job.executions[-1].token, job.first.hash_seed
    rerun.seed, rerun.old_is_red = job.first.seed, job.first.old_is_red
    rerun.partial = _difference(job.first, rerun)


def _difference(first: Execution, rerun: Execution) -> str | None:
    if rerun.commit != first.commit:
        return f"the rerun tested commit {rerun.commit or 'unknown'}, not {first.commit or 'unknown'}"
    if rerun.image != first.image:
        return f"the rerun used the image {rerun.image}, not {first.image}"
    if (rerun.arch, rerun.simulated) != (first.arch, first.simulated):
        return f"the rerun had other GPUs ({rerun.arch or 'none'}, not {first.arch or 'none'})"
    before, now = first.plan or {}, rerun.plan or {}
    changed = sorted(name for name in before.keys() & now.keys() if before[name] != now[name])
    return f"the rerun had other settings ({', '.join(changed)})" if changed else None
