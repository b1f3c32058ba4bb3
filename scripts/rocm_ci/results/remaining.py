"""What is left to run of a job, and how a rerun continues it."""

from collections import defaultdict
from dataclasses import dataclass

from rocm_ci.results.model import RED, Job, Results, TestKey

Outstanding = dict[str, set[TestKey] | None]  # By stage. None stands for the whole stage.


def executions(results: Results, first: Job) -> list[Job]:
    """A job and its reruns, in order."""
    chain = [first]
    for job in results.jobs:
        if any(job.continues == earlier.token for earlier in chain):
            chain.append(job)
    return chain


def outstanding(results: Results) -> dict[str, Outstanding]:
    """By the token of each job's first execution. Jobs with nothing to do are left out."""
    red: dict[tuple[str, str], set[TestKey]] = defaultdict(set)
    for test in results.tests:
        if test.outcome in RED:
            red[test.job.token, test.stage].add((test.id, test.occurrence))
    work = {job.token: _of_job(results, job, red) for job in results.jobs if not job.continues}
    return {token: stages for token, stages in work.items() if stages}


def _of_job(results: Results, job: Job, red: dict[tuple[str, str], set[TestKey]]) -> Outstanding:
    problems = [problem for problem in results.problems if problem.job is job and problem.red]
    records = {stage.name: stage for execution in executions(results, job) for stage in execution.stages}
    work: Outstanding = {}
    for name in job.id.stages:
        tests, record = red[job.token, name], records.get(name)
        own = [problem for problem in problems if problem.stage in (name, None)]
        if record is None or (name, 0) in tests or not all(problem.interruption for problem in own):
            work[name] = None
        elif tests or not record.ended:
            # Only pytest lists all of its tests beforehand, and a command cannot run just some.
            by_test = record.kind == "pytest" or (record.kind == "bazel" and record.ended)
            work[name] = tests if by_test else None
    if problems and not work and job.id.stages:
        work[job.id.stages[-1]] = set()  # It was cut short after its last test, and has only to finish.
    return work


@dataclass(frozen=True)
class Remaining:
    """What a rerun runs of one stage."""

    only: set[TestKey] | None = None  # None: all that the stage selects.
    whole: bool = True
    red: frozenset[TestKey] = frozenset()
    begun: bool = False


def continue_from(earlier: Results, first: Job, job: Job) -> dict[str, Remaining]:
    """Links `job` to the earlier one. Returns what it must run, by stage."""
    chain = executions(earlier, first)
    job.continues, job.hash_seed = chain[-1].token, first.hash_seed
    job.partial = _difference(first, job)
    split = {stage.name for execution in chain for stage in execution.stages if stage.collection}
    begun = {stage.name for execution in chain for stage in execution.stages if not stage.skipped}
    redo = {}
    for stage, only in outstanding(earlier).get(first.token, {}).items():
        tests = [test for test in earlier.tests if test.job is first and test.stage == stage]
        tests = [test for test in tests if not test.unreached]
        red = frozenset((test.id, test.occurrence) for test in tests if test.outcome in RED)
        keys = {(test.id, test.occurrence) for test in tests}
        # A shard keeps the tests that it was dealt: another history would deal it others.
        dealt = keys if stage in split and keys else None
        redo[stage] = Remaining(dealt if only is None else only, only is None, red, stage in begun)
    return redo


def _difference(first: Job, job: Job) -> str | None:
    if job.commit != first.commit:
        return f"the rerun tested commit {job.commit or 'unknown'}, not {first.commit or 'unknown'}"
    if job.image != first.image:
        return f"the rerun used the image {job.image}, not {first.image}"
    if (job.arch, job.simulated) != (first.arch, first.simulated):
        return f"the rerun had other GPUs ({job.arch or 'none'}, not {first.arch or 'none'})"
    before, now = first.plan or {}, job.plan or {}
    changed = sorted(name for name in before.keys() & now.keys() if before[name] != now[name])
    return f"the rerun had other settings ({', '.join(changed)})" if changed else None
