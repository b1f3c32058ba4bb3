"""Makes a job the continuation of an earlier one."""

from dataclasses import dataclass

from rocm_ci.results.model import RED, Job, Results, TestKey
from rocm_ci.results.outstanding import executions, outstanding


@dataclass(frozen=True)
class Redo:
    """What a rerun runs of one stage."""

    only: set[TestKey] | None = None  # None: all that the stage selects.
    whole: bool = True
    red: frozenset[TestKey] = frozenset()
    begun: bool = False


def continue_from(earlier: Results, first: Job, job: Job) -> dict[str, Redo]:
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
        redo[stage] = Redo(dealt if only is None else only, only is None, red, stage in begun)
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
