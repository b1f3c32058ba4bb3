"""What a history keeps of a run as a whole: its commit, its settings, its machine and its totals."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from msgspec import Struct

from rocm_ci.journal.model import Job, Results
from rocm_ci.journal.records import UNTRACKED, Seconds
from rocm_ci.plan import Place

IMAGE = "the image"  # Among a run's facts.

_OUTPUTS = (".log", ".out", ".txt")
_STOPS = ("setup", "build", "install", "cancelled")


class PastRun(Struct):
    """What one run tested, and its totals."""

    number: int
    token: str  # Of its first execution.
    commit: str | None
    date: Seconds
    facts: dict[str, dict[str, str]]  # As `facts_of` gives them, by mode. See `facts_at`.
    tests: int = 0
    red: int = 0
    skipped: int = 0
    gpu_hours: Seconds = 0.0
    jobs: list[str] = []  # The tokens of its other jobs' first executions, as of shards.
    inputs: dict[str, str] = {}  # `Execution.inputs_digest`, of each mode that tested just the commit.
    serial: int = 0  # As in `Execution`.
    subject: str = ""
    author: str = ""
    parents: list[str] = []  # As in `Commit`, but only down to the first that an earlier run tested.
    complete: bool = True  # False if tests did not run, as after a failed build or a cancellation.
    stopped_by: str = ""  # Why it is not complete, if that is one of the problems in `_STOPS`.
    leaves_out: bool = False  # `paths` or `when` left out stages.

    @classmethod
    def of(cls, results: Results, red: int) -> "PastRun":
        """Its number is 0, until a history takes it in."""
        first = min(results.executions, key=lambda one: not one.plan, default=None)
        inputs: dict[str, set[str | None]] = {}
        for job in (job for job in results.jobs if job.id.stages):
            is_exact = first and job.first.commit == first.commit and _tested_its_commit(job)
            inputs.setdefault(job.id.mode, set()).add(job.first.inputs_digest if is_exact else None)
        times = (stage.gpu_time for job in results.jobs for stage in job.stages if stage.gpu_time)
        hours = round(sum(sum(time.seconds.values()) for time in times) / 3600, 4)
        skipped = sum(test.outcome == "skipped" for test in results.tests)
        token, commit, date = (first.token, first.commit, first.started) if first else ("", None, 0)
        others = [job.first.token for job in results.jobs if job.first.token != token]
        facts = _facts_of_all(results.jobs)
        run = cls(0, token, commit, date, facts, len(results.tests), red, skipped, hours, others)
        run.inputs = {
            mode: one for mode, all_ in inputs.items() for one in all_ if one is not None and len(all_) == 1
        }
        run.complete = bool(results.tests) and all(test.outcome != "not-run" for test in results.tests)
        if not run.complete:
            latest = (job.executions[-1].token for job in results.jobs)
            codes = {problem.code for one in latest for problem in results.problems.get(one, ())}
            run.stopped_by = next((code for code in _STOPS if code in codes), "")
        if first and (about := first.about_commit):
            run.subject, run.author, run.parents = about.subject, about.author, list(about.parents)
        run.leaves_out = any(one.plan and one.plan.left_out for one in results.executions)
        run.serial = first.serial if first else 0
        return run

    def facts_at(self, mode: str, stage: str) -> dict[str, str]:
        """A stage has facts of its own where they are not its mode's, as with its own install or runner."""
        return self.facts.get(f"{mode}, {stage}", self.facts.get(mode, {}))

    def setting(self, mode: str, stage: str) -> object:
        """Equal for two runs that tested the same code in the same way."""
        if self.commit and mode in self.inputs:
            return self.commit, self.inputs[mode], *sorted(self.facts_at(mode, stage).items())
        return self.number


def _facts_of_all(jobs: Iterable[Job]) -> dict[str, dict[str, str]]:
    """Where a stage's shards differ, it has all their values, so that no job takes its results as alike."""
    seen: dict[Place, dict[str, set[str]]] = {}
    for job in sorted(jobs, key=lambda job: (job.id.mode, _has_own_install(job), job.id.stages)):
        for stage in job.id.stages:
            values = seen.setdefault((job.id.mode, stage), {})
            for name, value in facts_of(job).items():
                values.setdefault(name, set()).add(value)
    facts: dict[str, dict[str, str]] = {}
    for (mode, stage), values in seen.items():
        own = {name: " and ".join(sorted(all_)) for name, all_ in values.items()}
        if facts.setdefault(mode, own) != own:
            facts[f"{mode}, {stage}"] = own
    return facts


def _has_own_install(job: Job) -> bool:
    return bool(job.first.plan and any(stage.own_install for stage in job.first.plan.stages))


def facts_of(job: Job) -> dict[str, str]:
    """What a job's results depend on besides the code: the image, the GPU, ROCm and key packages."""
    facts = {IMAGE: job.first.image, "the GPU": job.first.arch}
    facts |= {name: version for one in job.executions for name, version in one.versions.items()}
    return {name: value for name, value in facts.items() if value}


def is_output(name: str, digest: str) -> bool:
    """Whether an uncommitted file looks like what a shell keeps of a command's output."""
    path = PurePosixPath(name)
    is_input = path.name.lower().startswith(("cmake", "requirements", "constraints"))
    return digest.startswith(UNTRACKED) and path.suffix in _OUTPUTS and not is_input


def _tested_its_commit(job: Job) -> bool:
    edits = job.first.edits
    unchanged = not any(one.partial or one.code_changed or one.no_build for one in job.executions)
    return unchanged and edits is not None and all(is_output(*edit) for edit in edits.items())
