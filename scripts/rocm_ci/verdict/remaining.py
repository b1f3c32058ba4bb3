"""What a verdict leaves to do: the tests that a rerun must run, and the stages that are held back."""

from collections.abc import Callable
from dataclasses import replace

from rocm_ci.journal.model import Job, Remaining
from rocm_ci.journal.records import RED, Execution
from rocm_ci.plan import differences
from rocm_ci.text import one_line
from rocm_ci.verdict.judge import Verdict
from rocm_ci.words import some_of


def remaining(job: Job, verdict: Verdict) -> dict[str, Remaining]:
    """What a rerun must run of each stage. Stages with nothing to do are left out."""
    problems = [problem for problem in verdict.problems if problem.job is job and problem.red]
    problems = [problem for problem in problems if problem.code != "missing-shard"]  # That is another job.
    left = {}
    for name in job.id.stages:
        records = [stage for stage in job.stages if stage.name == name]
        tests = [test for test in job.tests if test.stage == name]
        listed = {(test.id, test.occurrence): test for test in tests if test.kind != "stage"}
        red = frozenset(key for key, test in listed.items() if test.outcome in RED)
        due = {
            key for key, test in listed.items() if test.must_rerun or (key in red and verdict.is_open(test))
        }
        begun = not all(record.skipped for record in records)
        # A shard keeps the tests that it was dealt: another history would deal it others.
        dealt = set(listed) if listed and any(record.collection for record in records) else None
        recorded = [record.groups for record in records if record.groups is not None]
        groups = [group for own in recorded for group in own] if recorded else None
        whole = Remaining(dealt, True, red, begun, groups=groups, listed=frozenset(listed))
        lasting = any(not problem.interruption for problem in problems if problem.stage in (name, None))
        if not records or len(listed) < len(tests) or lasting or job.coverage_due:
            left[name] = whole
        elif due or not records[-1].ended:
            traits, ended = records[-1].traits, records[-1].ended
            known = None if ended or job.id.shard else frozenset(name for name, _ in listed)
            has_passes = any(test.outcome == "passed" for test in tests)
            by_test = traits.lists or (traits.has_targets and ended)
            part = replace(whole, only=due, whole=False, has_passes=has_passes, known=known)
            left[name] = part if by_test else whole
    if problems and not left and job.id.stages:  # It was cut short after its last test.
        left[job.id.stages[-1]] = Remaining(set(), False, begun=True)
    return left


def held_back(job: Job, verdict: Verdict) -> dict[str, Remaining]:
    """What is left of a job that is red only for the tests that its old failures kept from running."""
    unfinished = [test for test in job.tests if verdict.is_open(test) and verdict.blocks(test)]
    lasting = any(one.job is job and one.red and not one.interruption for one in verdict.problems)
    if lasting or not unfinished or any(test.outcome != "not-run" for test in unfinished):
        return {}
    return {name: replace(left, has_passes=True) for name, left in remaining(job, verdict).items()}


def red_stages(job: Job, verdict: Verdict) -> set[str]:
    """The job's stages that hold back those that need them. One that is allowed to fail does too."""
    if _is_damaged(verdict):
        return set(job.id.stages)
    ended = {stage.name: stage.ended for stage in job.stages}
    return {
        *(name for name in job.id.stages if not ended.get(name)),
        *(test.stage for test in job.tests if verdict.is_open(test)),
        *(one.stage for one in verdict.problems if one.red and one.job is job and one.stage),
    }


def can_continue(verdict: Verdict) -> bool:
    """Whether a rerun could make this the verdict on a commit. Otherwise the job runs afresh."""
    results = verdict.results
    return any(job.stages for job in results.jobs) and not _is_damaged(verdict) and not results.partial


def _is_damaged(verdict: Verdict) -> bool:
    return any(problem.red and problem.job is None for problem in verdict.problems)


def continue_job(job: Job, rerun: Execution, edited: Callable[[Execution], list[str]] = lambda _: []) -> None:
    """Makes `rerun` the job's next execution. `edited` gives the files edited since an earlier one."""
    rerun.continues, rerun.hash_seed = job.executions[-1].token, job.first.hash_seed
    rerun.seed, rerun.old_is_red = job.first.seed, job.first.old_is_red
    rerun.base, rerun.workflow = job.first.base, job.first.workflow
    rerun.inputs, rerun.started_in = job.first.inputs, job.first.started_in
    rerun.partial = _difference(job.first, rerun, edited(job.first))
    last = job.executions[-1]
    rerun.code_changed = job.first.format >= 3 and (rerun.commit != last.commit or bool(edited(last)))


def _difference(first: Execution, rerun: Execution, edited: list[str]) -> str | None:
    if rerun.commit != first.commit:
        return f"the rerun tested commit {rerun.commit or 'unknown'}, not {first.commit or 'unknown'}"
    if edited:
        files = some_of([one_line(edited[0], 200)], 1, len(edited))
        return f"the code has changed since the first run ({files})"
    if rerun.image != first.image:
        return f"the rerun used the image {rerun.image}, not {first.image}"
    if (rerun.arch, rerun.simulated) != (first.arch, first.simulated):
        return f"the rerun had other GPUs ({rerun.arch or 'none'}, not {first.arch or 'none'})"
    changed = differences(first.plan, rerun.plan) if first.plan and rerun.plan else []
    return f"the rerun had other settings ({', '.join(changed)})" if changed else None
