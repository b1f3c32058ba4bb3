"""The build and run steps: what a job has to do follows from its matrix entry and its downloads."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from rocm_ci.cli.build import build_plan
from rocm_ci.cli.jobs import run_plan
from rocm_ci.config.identity import JobId
from rocm_ci.config.matrix import Matrix, MatrixJob, load_matrix
from rocm_ci.config.plan import JobPlan, Stage
from rocm_ci.environments.secrets import scrubber
from rocm_ci.errors import ExitCode, FatalError, UnsoundError
from rocm_ci.github import artifacts, cache, checkout, entries
from rocm_ci.github.log import annotate, choose_display
from rocm_ci.github.record import RECORD_FILE, RunRecord
from rocm_ci.github.step import CallInputs, Step, set_outputs
from rocm_ci.jobs.conclude import conclude
from rocm_ci.jobs.judge import judged
from rocm_ci.results.folder import claim, is_result_folder
from rocm_ci.results.journal import Journal, new_token
from rocm_ci.results.logs import evidence_path
from rocm_ci.results.merge import merge
from rocm_ci.results.model import Job
from rocm_ci.results.reader import read_results
from rocm_ci.results.remaining import outstanding
from rocm_ci.text import read_log


@dataclass(frozen=True)
class Assignment:
    plan: JobPlan
    directory: Path
    out: Path
    deadline: float
    commit: str
    history: Path | None = None
    rerun_of: Path | None = None
    wheels: Path | None = None
    red_elsewhere: frozenset[str] = frozenset()
    stands: Path | None = None  # Earlier results that leave nothing to do.
    refusal: tuple[str, str] | None = None  # Why it cannot run, such as for lack of wheels, and the evidence.


def deadline(started: float, timeout_minutes: float) -> float:
    """The rest of the limit is for reporting and uploading, and for the image's pull, which no step sees."""
    reserve = min(max(timeout_minutes / 10, 3), 20, timeout_minutes / 2)
    return started + (timeout_minutes - reserve) * 60


def _build_assignment(step: Step) -> Assignment:
    matrix = _matrix(step)
    build = entries.find_job({build.key: build for build in matrix.builds}, step.entry, matrix)
    name = f"{artifacts.wheels_stem(build.plan.name, build.key)}{step.run.attempt}"
    return _assignment(step, matrix, build, name, step.sha)


def _run_assignment(step: Step) -> Assignment:
    handover = artifacts.newest_folder(step.inbox, artifacts.plan_stem(CallInputs.of(step).name))
    # There is none when the action is used alone.
    record = RunRecord.parse((handover / RECORD_FILE).read_bytes()) if handover else None
    try:
        matrix = _matrix(step)
        job = entries.find_job({job.plan.job_id().artifact: job for job in matrix.jobs}, step.entry, matrix)
    except FatalError as error:
        # The plan job read these settings well, so the fault is this job's, and its report must say so.
        for planned in record.jobs if record else ():
            if record and planned.id.artifact == step.entry.get("id"):
                return _refused(step, planned.id, record.subject.commit, str(error))
        raise
    name = job.plan.job_id(step.run.attempt).artifact
    since = record.attempt if record else 0
    assignment = _assignment(step, matrix, job, name, record.subject.commit if record else step.sha)
    if handover and (handover / artifacts.HISTORY_FILE).is_file():
        assignment = replace(assignment, history=handover / artifacts.HISTORY_FILE)
    needed = entries.needed_jobs(job, matrix)
    assignment = replace(assignment, red_elsewhere=_red_stages(step, needed, since))
    if earlier := artifacts.latest_results(step.inbox, job.plan.job_id(), since):
        assignment = _narrowed_to_red(assignment, earlier, has_prerequisite=bool(job.build or needed))
    if job.build and step.input("job") and not assignment.stands:
        assignment = _with_wheels(step, assignment, job.build)
    return assignment


def _refused(step: Step, job: JobId, commit: str, why: str) -> Assignment:
    plan = JobPlan(job.name, job.mode, tuple(map(Stage, job.stages)), shard=job.shard)
    out = step.results / plan.job_id(step.run.attempt).artifact
    return Assignment(plan, step.workspace, out, step.started, commit, refusal=(why, ""))


def _record_refusal(assignment: Assignment, attempt: int) -> None:
    assert assignment.refusal
    plan, (message, log) = assignment.plan, assignment.refusal
    job = Job(
        plan.job_id(attempt),
        new_token(plan.mode),
        commit=assignment.commit,
        image=plan.image,
        allow_failure=plan.allow_failure,
    )
    journal = Journal(assignment.out, job)
    journal.problem(message, "unsound", log)
    journal.end()


def _matrix(step: Step) -> Matrix:
    step.refuse_privileged_events()
    if why := checkout.why_incomplete(step.workspace, step.entry.get("export-ignores", "")):
        raise UnsoundError(why)
    return load_matrix(CallInputs.of(step).inputs)


def _assignment(step: Step, matrix: Matrix, job: MatrixJob, name: str, commit: str) -> Assignment:
    directory = Path(matrix.working_directory).absolute()
    ends = deadline(step.started, job.timeout_minutes)
    plan = replace(job.plan, notices=(*job.plan.notices, *checkout.archive_notices(step.workspace)))
    return Assignment(plan, directory, step.results / name, ends, commit)


def _narrowed_to_red(assignment: Assignment, earlier: Path, has_prerequisite: bool) -> Assignment:
    results = read_results(earlier) if is_result_folder(earlier) else None
    if results is None or not any(job.stages for job in results.jobs):
        return assignment  # Nothing ran, so there is nothing to keep.
    if any(problem.job is None for problem in results.problems) or results.partial:
        return assignment  # No rerun mends a damaged journal.
    if outstanding(results):
        narrowed = bool(
            (results.jobs[0].plan or {}).get("narrowed")
        )  # Whether other modes ran is no setting.
        return replace(assignment, rerun_of=earlier, plan=replace(assignment.plan, narrowed=narrowed))
    # "Re-run failed jobs" also starts the green jobs that depend on a red one. Any other green job
    # is here because it failed in some way that its results do not show, and so runs whole.
    return replace(assignment, stands=earlier) if has_prerequisite else assignment


def _red_stages(step: Step, needed: list[MatrixJob], since: int) -> frozenset[str]:
    red: set[str] = set()
    for job in needed:
        identity = job.plan.job_id()
        folder = artifacts.latest_results(step.inbox, identity, since)
        if folder is None or not is_result_folder(folder):
            red.update(identity.stages)
            continue
        report = judged(folder)
        red.update(test.stage for test in report.tests if test.red and not test.tolerated)
        for problem in report.problems:
            if problem.red:
                red.update([problem.stage] if problem.stage else identity.stages)
    return frozenset(red)


def _with_wheels(step: Step, assignment: Assignment, key: str) -> Assignment:
    stem = artifacts.wheels_stem(assignment.plan.name, key)
    folder = artifacts.newest_folder(step.inbox, stem)
    if folder and (wheels := artifacts.wheels_in(folder)):
        return replace(assignment, wheels=wheels)
    unbuilt = (f"The job `build {key}` delivered no wheels. See its log.", "")
    if folder and is_result_folder(folder):
        for problem in read_results(folder).problems[:1]:
            log = evidence_path(folder, problem.log)
            unbuilt = (f"In the job `build {key}`: {problem.message}", read_log(log) if log else "")
    return replace(assignment, refusal=unbuilt)


def build(step: Step) -> int:
    task = _build_assignment(step)
    _enter(step, task)
    code = build_plan(task.plan, out=task.out, deadline=task.deadline, attempt=step.run.attempt)
    step.concluded(task.out).touch()
    _offer_cache(step, task)
    return code


def run(step: Step) -> int:
    task = _run_assignment(step)
    _enter(step, task)
    code = _without_running(step, task) if task.stands or task.refusal else _running(step, task)
    totals = json.loads((task.out / "results.json").read_bytes())["totals"]
    step.concluded(task.out).touch()
    set_outputs({"verdict": ExitCode(code).name.lower(), "totals": totals})
    _offer_cache(step, task)
    return code


def _offer_cache(step: Step, task: Assignment) -> None:
    if not (task.stands or task.refusal):
        set_outputs({"cache-key": cache.key_to_save(step, step.entry, scrubber(task.plan, os.environ))})


def _enter(step: Step, task: Assignment) -> None:
    checkout.trust(step.workspace)
    os.chdir(task.directory)


def _running(step: Step, task: Assignment) -> int:
    return run_plan(
        task.plan,
        out=task.out,
        history=task.history,
        deadline=task.deadline,
        attempt=step.run.attempt,
        rerun_of=task.rerun_of,
        wheels=task.wheels,
        commit=task.commit,
        red_elsewhere=task.red_elsewhere,
    )


def _without_running(step: Step, task: Assignment) -> int:
    with claim(task.out):
        if task.stands:
            annotate("notice", "Nothing is outstanding in this job, so its earlier results stand.")
            merge([task.stands], task.out)
        else:
            _record_refusal(task, step.run.attempt)
        return conclude(task.out, choose_display()).exit_code
