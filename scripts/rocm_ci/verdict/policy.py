"""What a job's settings ask of the verdict, and the one value that says why a red test does not block."""

from enum import Enum
from typing import Literal

import msgspec

from rocm_ci.errors import UsageError
from rocm_ci.journal.model import Job, Problem, TestResult
from rocm_ci.journal.records import RED


class Disposition(Enum):
    """What a red test means for the check."""

    BLOCKS = "blocks"
    ALLOWED = "allowed to fail"  # Its stage or its mode is.
    OLD = "old"  # It failed in the same way before, and only new failures fail the check.
    KNOWN_ISSUE = "tolerated"

    @property
    def is_accepted(self) -> bool:
        """Whether the failure itself is let be, so that it need not run again, and holds back no stage."""
        return self in (Disposition.OLD, Disposition.KNOWN_ISSUE)


class FailPolicy(msgspec.Struct, frozen=True, rename="kebab"):
    """The config's `VERDICT_KEYS` as they apply to one job."""

    fail_on: Literal["any", "new"] = "any"
    max_new_skips: int | None = None
    try_base: bool = True
    base_minutes: int = 60

    @classmethod
    def of(cls, job: Job) -> "FailPolicy":
        settings = dict(job.first.plan.verdict if job.first.plan else {})
        if job.first.old_is_red:
            settings.pop("fail-on", None)
        for comparison in job.comparisons:
            settings |= comparison.settings
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"the settings of {job.id.title} are damaged. Run the job again.") from error

    @property
    def needs_history(self) -> bool:
        return self.fail_on == "new" or self.max_new_skips is not None


def is_red(test: TestResult) -> bool:
    """Whether its outcome is red, whatever its disposition."""
    if test.outcome != "flaky":
        return test.outcome in RED
    by_stage = any(stage.flaky_is_red and stage.name == test.stage for stage in test.job.stages)
    return (test.job.first.flaky_is_red or by_stage) and bool(test.failed_attempts)


def may_fail(job: Job, stage: str | None) -> bool:
    return job.first.allow_failure or stage in job.first.may_fail


def disposition_of(test: TestResult, policy: FailPolicy, is_tolerated: bool, is_old: bool) -> Disposition:
    if is_tolerated:
        return Disposition.KNOWN_ISSUE
    if is_old and policy.fail_on == "new":
        return Disposition.OLD
    return Disposition.ALLOWED if may_fail(test.job, test.stage) else Disposition.BLOCKS


def problem_blocks(problem: Problem) -> bool:
    job, stage = problem.job, problem.stage
    if problem.code == "install" and job and job.first.plan:  # A stage's own install is a part of it.
        stage = next((one.name for one in job.first.plan.stages if one.own_install), stage)
    return problem.red and not (job and may_fail(job, stage))
