"""The build and run steps: what a job has to do follows from its matrix entry and its downloads."""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rocm_ci.causes.evidence import stored_text
from rocm_ci.config.matrix import Matrix, MatrixJob, load_matrix
from rocm_ci.environments import wheels
from rocm_ci.environments.prepare import scrubber
from rocm_ci.errors import ExitCode, FatalError, UnsoundError
from rocm_ci.github import artifacts, checkout, entries, history
from rocm_ci.github.artifacts import RECORD_FILE, RunRecord
from rocm_ci.github.log import annotate, choose_display
from rocm_ci.github.step import Step, add_to_summary, set_outputs
from rocm_ci.jobs import run as jobs
from rocm_ci.jobs.conclude import conclude
from rocm_ci.jobs.execution import SPLIT
from rocm_ci.journal.folder import claim, is_result_folder
from rocm_ci.journal.merge import merge, trim_comparisons
from rocm_ci.journal.reader import read_executions
from rocm_ci.journal.records import SHORT_HASH, Base
from rocm_ci.journal.stage_history import name_of
from rocm_ci.journal.writer import record_errors
from rocm_ci.plan import JobId
from rocm_ci.report import comment
from rocm_ci.report.console import final_summary
from rocm_ci.report.model import Report
from rocm_ci.verdict.judge import judge
from rocm_ci.verdict.remaining import can_continue, red_stages, remaining


def build(step: Step) -> int:
    matrix = _matrix(step)
    job = entries.find_job({build.key: build for build in matrix.builds}, step.entry, matrix)
    name = f"{artifacts.wheels_stem(job.plan.name, job.key)}{step.attempt}"
    report = jobs.build(_request(step, matrix, job, name, None), choose_display(scrubber()))
    set_outputs({"cache-key": entries.cache_key_to_save(step, scrubber())})
    is_a_base = step.event_name == "push" and any(entries.tries_base(one.plan) for one in matrix.jobs)
    if is_a_base and report.wheels and not any(map(scrubber().finds_in, report.wheels)):
        wheels.gather(report.wheels, step.workspace / artifacts.WHEELS_CACHE)
        set_outputs({"wheels-key": entries.wheels_cache_key(step, job.key, step.sha)})
    return _finish(step, report)


def run(step: Step) -> int:
    handover = artifacts.newest_folder(step.inbox, artifacts.plan_stem(step.call.name))
    # There is none when the action is used alone.
    record = RunRecord.parse((handover / RECORD_FILE).read_bytes()) if handover else None
    try:
        matrix = _matrix(step).without(record.left_out if record else ())
        job = entries.find_job({job.plan.job_id().artifact: job for job in matrix.jobs}, step.entry, matrix)
    except FatalError as error:
        # The plan job read these settings well, so the error is this job's, and its report must say so.
        planned = {one.id.artifact: one.id for one in record.jobs} if record else {}
        if not record or step.entry.get("id") not in planned:
            raise
        why = UnsoundError(str(error))
        report = _refuse(step, planned[step.entry["id"]], record.subject.commit, False, why)
    else:
        report = _run(step, matrix, job, handover, record)
        if report.wants_base and job.build and record and record.subject.base:
            shutil.rmtree(step.workspace / artifacts.WHEELS_CACHE, ignore_errors=True)
            set_outputs({"base-wheels-key": entries.wheels_cache_key(step, job.build, record.subject.base)})
            return ExitCode.GREEN  # The second step gives the verdict, and the report job checks it.
        if record:
            _leave_history_out(report)
    set_outputs({"verdict": report.status, "totals": report.totals})
    return _finish(step, report)


def deadline(started: float, timeout_minutes: float) -> float:
    """When a job stops testing. The rest is for reporting, uploading and the image's pull."""
    reserve = min(max(timeout_minutes / 10, 3), 20, timeout_minutes / 2)
    return started + (timeout_minutes - reserve) * 60


def _run(
    step: Step, matrix: Matrix, job: MatrixJob, handover: Path | None, record: RunRecord | None
) -> Report:
    identity, since = job.plan.job_id(), record.attempt if record else 0
    task = _request(step, matrix, job, job.plan.job_id(step.attempt).artifact, record)
    needed = entries.needed_jobs(job, matrix)
    if handover and (handover / artifacts.HISTORY_FILE).is_file():
        task = replace(task, history=handover / artifacts.HISTORY_FILE)
    task = replace(task, red_elsewhere=_red_stages(step, needed, since))
    if handover and record:
        task = _with_base(step, task, handover, record)
    task = replace(task, defers_base=bool(job.build) and step.input("base-wheels") == "ask")
    earlier = artifacts.latest_results(step.inbox, identity, since)
    if step.input("base-wheels") == "restored":
        so_far = task.out.rename(step.home / "before-the-base")
        cached = step.workspace / artifacts.WHEELS_CACHE
        plan = read_executions(so_far)[-1].plan or task.plan
        task = replace(task, plan=replace(task.plan, narrowed=plan.narrowed), rerun_of=so_far, only_base=True)
        task = replace(task, base_wheels=cached if any(cached.glob("*.whl")) else None)
    elif earlier and is_result_folder(earlier) and can_continue(verdict := judge(earlier)):
        if any(remaining(one, verdict) for one in verdict.results.jobs):
            first = verdict.results.executions[0].plan
            narrowed = bool(first and first.narrowed)  # Other modes are no setting.
            task = replace(task, rerun_of=earlier, plan=replace(task.plan, narrowed=narrowed))
        elif job.build or needed:
            # "Re-run failed jobs" also starts the green jobs that depend on a red one. Any other green job
            # is here because it failed in some way that its results do not show, and so runs whole.
            annotate("notice", "This job has nothing left to run, so its earlier results stand.")
            with claim(task.out):
                merge([earlier], task.out)
                return conclude(task.out, sources=[earlier])
    if job.build and step.entry:
        built = artifacts.newest_folder(step.inbox, artifacts.wheels_stem(job.plan.name, job.build))
        if not (built and (handed := artifacts.wheels_in(built))):
            why = _why_unbuilt(built, job.build)
            return _refuse(step, identity, task.commit, job.plan.allow_failure, why)
        task = replace(task, wheels=handed)
    report = jobs.run(task, choose_display(scrubber()))
    set_outputs({"cache-key": entries.cache_key_to_save(step, scrubber())})
    return report


def _with_base(step: Step, task: jobs.JobRequest, handover: Path, record: RunRecord) -> jobs.JobRequest:
    file = handover / artifacts.LINEAGE_FILE
    parents = tuple(one[:SHORT_HASH] for one in file.read_text().split()) if file.is_file() else ()
    if not (base := record.subject.base):
        return replace(task, parents=parents)
    below = parents[parents.index(base[:SHORT_HASH]) + 1 :] if base[:SHORT_HASH] in parents else ()
    # By the time of a re-run, the base's own result may have arrived.
    newer = history.restored(step) if step.attempt > 1 else None
    return replace(task, parents=parents, base=Base(base, below), newer_history=newer)


def _leave_history_out(report: Report) -> None:
    """The plan's artifact has the history, so a job's keeps only that of its tests that did not pass."""
    (report.folder / artifacts.HISTORY_FILE).unlink(missing_ok=True)
    if all(test.outcome != "not-run" for test in report.tests):
        for split in report.folder.glob(f"logs/*/{SPLIT}"):
            split.unlink()
    trim_comparisons(report.folder, {name_of(test) for test in report.tests if test.outcome != "passed"})


def _matrix(step: Step) -> Matrix:
    step.refuse_privileged_events()
    if why := checkout.why_incomplete(step.workspace, step.entry.get("export-ignores", "")):
        raise UnsoundError(why)
    checkout.trust(step.workspace)
    return load_matrix(step.call.inputs)


def _request(
    step: Step, matrix: Matrix, job: MatrixJob, name: str, record: RunRecord | None
) -> jobs.JobRequest:
    return jobs.JobRequest(
        replace(job.plan, notes=(*job.plan.notes, *checkout.archive_notes(step.workspace))),
        Path(matrix.working_directory),
        step.results / name,
        deadline=deadline(step.started, job.timeout_minutes),
        attempt=step.attempt,
        old_is_red=not (step.proposes_change or (record and record.subject.pull_request)),
        inputs=step.call.inputs,
        workflow=step.workflow,
        serial=step.run_id,
        url=checkout.repository_url(),
        commit=record.subject.commit if record else step.sha,
        flags=step.call.inputs.flags(),
        container_options=job.docker_arguments if job.image and step.entry else None,
    )


def _red_stages(step: Step, needed: list[MatrixJob], since: int) -> set[str]:
    """The red stages of the jobs that this one waited for. A job that delivered nothing is red in all."""
    identities = [job.plan.job_id() for job in needed]
    found = {job: artifacts.latest_results(step.inbox, job, since) for job in identities}
    folders = {job: folder for job, folder in found.items() if folder and is_result_folder(folder)}
    missing = {stage for job in found.keys() - folders.keys() for stage in job.stages}
    if not folders:
        return missing
    with TemporaryDirectory(prefix="rocm-ci-") as whole:  # Shards are judged together.
        merge(list(folders.values()), Path(whole))
        verdict = judge(Path(whole))
    return missing.union(*(red_stages(job, verdict) for job in verdict.results.jobs))


def _why_unbuilt(folder: Path | None, key: str) -> UnsoundError:
    """Why a build delivered no wheels, with the build's log."""
    if folder and is_result_folder(folder):
        for problem in judge(folder).problems[:1]:
            message = f"In the job `build {key}`: {problem.message}"
            return UnsoundError(message, stored_text(folder, problem.log), problem.code)
    return UnsoundError(f"The job `build {key}` delivered no wheels. See its log.", code="missing-job")


def _refuse(step: Step, job: JobId, commit: str | None, allowed: bool, why: UnsoundError) -> Report:
    """The report of a job that cannot run."""
    job = replace(job, attempt=step.attempt)
    out = step.results / job.artifact
    with claim(out):
        image = step.entry.get("image") or None
        record_errors(out, job, [why], commit=commit, image=image, allow_failure=allowed)
        return conclude(out)


def _finish(step: Step, report: Report) -> int:
    choose_display(scrubber()).say(final_summary(report))
    step.concluded(report.folder).touch()
    if step.entry and not report.wheels:  # So that a red job shows before the last one ends.
        add_to_summary(comment.render(report))
    return ExitCode.of(report.status)
