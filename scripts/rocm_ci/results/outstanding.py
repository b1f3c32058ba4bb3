"""What a rerun must run."""

from collections import defaultdict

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
