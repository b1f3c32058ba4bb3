"""The plan job's two steps: choosing the commit, which for `rerun-of` is an earlier run's, and the jobs."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_ci.config.conditions import Choice, Occasion
from rocm_ci.config.matrix import Matrix, MatrixJob, load_matrix
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.git import ask_git, files_between, first_parents, parents_of
from rocm_ci.github import artifacts, checkout, entries, history
from rocm_ci.github.api import Api, ApiError, list_artifacts, unpack
from rocm_ci.github.artifacts import RECORD_FILE, REPORT_MODE, PlannedJob, RunRecord, Subject, Wave
from rocm_ci.github.log import annotate, inert
from rocm_ci.github.posting import Poster
from rocm_ci.github.step import PRIVILEGED_EVENTS, CallInputs, Step, dig, set_outputs
from rocm_ci.journal.history import History
from rocm_ci.journal.merge import merge
from rocm_ci.plan import JobId, artifact_prefix
from rocm_ci.verdict.judge import judge
from rocm_ci.verdict.left_out import in_full
from rocm_ci.verdict.policy import problem_blocks
from rocm_ci.verdict.remaining import remaining
from rocm_ci.words import count

_DEFINE_THE_CHECK = ("env", "image", "build", "install", "require-gpus", "working-directory")
RERUN_INSTEAD = 'Use "Re-run failed jobs" on that run: it also runs only what is not green.'


@dataclass(frozen=True)
class EarlierRun:
    id: int
    record: RunRecord
    results: Path  # Its merged result folder.
    inbox: Path  # Its plan's artifact and its wheels, laid out as its own jobs saw them.


def resolve(step: Step) -> None:
    before = _earlier_run(step, Api.of(step))
    set_outputs({"commit": before.record.subject.commit if before else step.sha, **history.cache_keys(step)})


def plan(step: Step) -> None:
    settings, api = step.call, Api.of(step)
    before = _earlier_run(step, api)
    if bool(settings.get("registry-username")) != (step.input("has-registry-password") == "true"):
        raise UsageError(
            "A private image needs both the input registry-username and the secret registry-password, "
            "and only one is here. A fork's pull request gets no secrets."
        )
    if why := checkout.why_incomplete(step.workspace):
        raise UnsoundError(why)
    subject = before.record.subject if before else Subject.of_event(step)
    written, variables = load_matrix(settings.inputs), {**os.environ, "GITHUB_SHA": subject.commit}
    handover = artifacts.handover(step.outbox / "plan", settings.name, step.attempt)
    handover.mkdir(parents=True)
    known = _hand_over_history(step, before, handover) or History()
    choice = Choice(before.record.left_out) if before else _choose(step, written, subject)
    written = written.without(known.with_times(choice.left_out))
    matrix = written.with_images_from(variables)
    lineage = _lineage(step, api, subject.commit)
    (handover / artifacts.LINEAGE_FILE).write_text("\n".join(lineage))
    depth = lineage.index(subject.base) + 2 if subject.base in lineage else 1
    narrowed = _narrows_rerun(matrix, settings, before.record) if before else _narrows(step, matrix, settings)
    done = _hand_over_results(before, matrix, handover) if before else set()
    planned = tuple(_planned(job, matrix, done) for job in matrix.jobs)
    # Even a run of every stage stands apart, lest a pull request's, which has fewer, replace its status.
    stands_apart = matrix.conditions.can_leave_out and step.event_name != "pull_request"
    event = before.record.event if before else step.event_name * stands_apart
    record = RunRecord(settings.name, step.attempt, subject, narrowed, planned, matrix.left_out, event)
    record.save(handover / RECORD_FILE)
    waves = zip(written.jobs, (job.wave for job in planned), strict=True)
    started: list[tuple[MatrixJob, Wave]] = [(job, wave) for job, wave in waves if wave != "carried"]
    maker = entries.Entries(written, variables, step.trusted, checkout.export_ignores(step.workspace), depth)
    matrices = _matrices(step, before, maker, started)
    set_outputs(
        {
            **matrices,
            "record": record.as_output(),
            "max-parallel": matrix.max_parallel,
            "commit": subject.commit,
            "artifact": handover.name,
            "path": handover.parent,
            "job-artifacts": f"{artifact_prefix(record.name)}job-*",
        }
    )
    _show(record, matrices)
    for note in (*choice.notes, *matrix.notes, *matrix.conditions.idle_keys()):
        annotate("notice", note)
    if narrowed:
        annotate("notice", "This run has only selected tests, so it posts no status.")
    else:
        poster = Poster(
            api,
            record.name,
            subject.head,
            step.run_url(step.run_id, step.attempt, subject.origin, record.speaker(step.workflow)),
        )
        poster.status("pending", f"Running {count(len(started), 'job')}")


def _choose(step: Step, matrix: Matrix, subject: Subject) -> Choice:
    labels = [label["name"] for label in dig(step.event, "pull_request", "labels") or ()]
    changed = None
    if subject.base and matrix.conditions.needs_changes:
        changed = files_between(step.workspace, subject.base, subject.commit)
        if changed is not None and (target := dig(step.event, "merge_group", "base_ref")):
            # A queue can merge the entries before this one on this one's check alone.
            branch = f"refs/remotes/origin/{target.removeprefix('refs/heads/')}"
            start = ask_git(step.workspace, "merge-base", branch, subject.commit)
            ahead = files_between(step.workspace, start, subject.commit) if start else None
            changed = None if ahead is None else changed | ahead
    return matrix.conditions.choose(Occasion(step.event_name, labels, changed))


def _show(record: RunRecord, matrices: dict[str, Any]) -> None:
    lines = [f"{job.id.title}: its earlier results stand" for job in record.jobs if job.wave == "carried"]
    for entry in (*matrices["build"], *matrices["test"], *matrices["after"]):
        lines.append(f"{entry['title']}: waits for a runner with the labels {', '.join(entry['runner'])}")
    if lines:
        lines.append("GitHub lets a job wait 24 hours for labels that no runner has. `runner` sets them.")
    print(inert("\n".join([*lines, *in_full(record.left_out)])))


def _earlier_run(step: Step, api: Api) -> EarlierRun | None:
    """The run that `rerun-of` names. The first of the two steps downloads it."""
    step.refuse_privileged_events()
    if not (text := step.call.get("rerun-of")):
        return None
    run_id = run_id_in(text, "rerun-of")
    results, inbox = step.home / "earlier/results", step.home / "earlier/inbox"
    if not results.exists():
        _download_run(step, api, run_id, results, inbox)
    return EarlierRun(run_id, RunRecord.parse((results / RECORD_FILE).read_bytes()), results, inbox)


def run_id_in(text: str, name: str) -> int:
    if not (found := re.fullmatch(r"(?:https?://\S+/actions/runs/)?([0-9]{1,19})(?:[/?#]\S*)?", text)):
        raise UsageError(f"{name} is {text!r}. Give the number after /actions/runs/ in the run's address.")
    return int(found[1])


def _narrows(step: Step, matrix: Matrix, settings: CallInputs) -> bool:
    """Whether the run has only selected tests. A dispatch's choice selects; a fixed input does not."""
    if step.event_name != "workflow_dispatch":
        return matrix.narrowed
    typed = {name: str(value).strip() for name, value in (step.event.get("inputs") or {}).items()}
    chosen = any(_reaches(name, value, settings) for name, value in typed.items() if value)
    return matrix.narrowed or matrix.fewer_modes or chosen


def _reaches(name: str, value: str, settings: CallInputs) -> bool:
    """Whether a dispatch's input decides what the check means. GitHub does not say where a value went."""
    if value in settings.get("pytest-args") or value in settings.get("config"):
        return True
    if name in _DEFINE_THE_CHECK:
        return value.lower() in settings.get(name).lower()
    whole = [settings.get(other) for other in _DEFINE_THE_CHECK if other != "require-gpus"]
    return value in (*whole, settings.get("image").rpartition(":")[2], *dict(settings.inputs.env).values())


def _narrows_rerun(matrix: Matrix, settings: CallInputs, before: RunRecord) -> bool:
    now = {(job.plan.job_id(), entries.settings_digest(job.plan)) for job in matrix.jobs}
    then = {(job.id, job.settings) for job in before.jobs}
    # Leaving modes out changes nothing for the others, whereas `stages` and `tests` change every job.
    changed = now - then if settings.get("modes") else now ^ then
    if changed and not (settings.get("stages") or settings.get("tests")):
        raise UsageError(
            f"The image or settings of {min(job.title for job, _ in changed)} are not those of the run "
            "that rerun-of names, so the two would not make one verdict. Give the dispatch the same inputs, "
            f"or start a new run. Or else: {RERUN_INSTEAD}"
        )
    return now != then or before.narrowed or matrix.narrowed


def _hand_over_history(step: Step, before: EarlierRun | None, handover: Path) -> History | None:
    """Puts the history in the plan's artifact, since a cache can change between two shards' starts."""
    file = artifacts.HISTORY_FILE
    if before:
        source = artifacts.handover(before.inbox, before.record.name, before.record.attempt) / file
        if source.is_file():
            shutil.copyfile(source, handover / file)
    elif (newest := history.newest(step)) and newest.error:
        annotate("warning", f"The history is left out: {newest.error}.")
    elif newest:
        newest.save(handover / file)
        return newest
    return None


def _lineage(step: Step, api: Api, commit: str) -> list[str]:
    """The commits before this one on its branch, which the jobs' shallow checkouts lack."""
    chain = first_parents(step.workspace, commit)
    if not chain or (step.workspace / ".git/shallow").exists():
        with suppress(ApiError):
            listed = api.get(f"commits?sha={commit}&per_page=100")
            below = {one["sha"]: one["parents"][0]["sha"] for one in listed if one["parents"]}
            while above := below.pop(chain[-1] if chain else commit, ""):
                chain.append(above)
    return chain or parents_of(step.workspace, commit)[:1]


def _hand_over_results(before: EarlierRun, matrix: Matrix, handover: Path) -> set[JobId]:
    """Gives each job its own earlier results, and returns the jobs that have nothing left to do."""
    verdict = judge(before.results)
    # With a problem that no job owns, a job that looks green may be the one that failed.
    doubtful = any(
        problem_blocks(problem) and (problem.job is None or problem.job.id.mode == REPORT_MODE)
        for problem in verdict.problems
    )
    delivered = {job.id.planned: job for job in verdict.results.jobs if job.id.attempt}
    same = {(job.id, job.settings) for job in before.record.jobs}
    done = set()
    for job in matrix.jobs:
        identity = job.plan.job_id()
        first = delivered.get(identity)
        if first is None or (identity, entries.settings_digest(job.plan)) not in same:
            continue
        left = remaining(first, verdict)
        if left or not doubtful:
            _extract(before.results, identity, artifacts.earlier_results(handover, identity))
            if not left:
                done.add(identity)
    return done


def _extract(source: Path, job: JobId, target: Path) -> None:
    """Copies one job's results, without the report job's findings on it, which have the attempt 0."""
    target.mkdir(parents=True)
    merge([source], target, lambda found: found.planned == job and found.attempt > 0)


def _planned(job: MatrixJob, matrix: Matrix, done: set[JobId]) -> PlannedJob:
    """Puts a job in its matrix. The entries of one cannot wait for each other, so there are two."""
    identity = job.plan.job_id()
    wave: Wave = "carried" if identity in done else "after" if entries.needed_jobs(job, matrix) else "test"
    digest = entries.settings_digest(job.plan)
    return PlannedJob(
        identity, wave, job.may_fail, digest, job.runner, job.image, entries.docker_options(job)
    )


def _matrices(
    step: Step, before: EarlierRun | None, maker: entries.Entries, started: list[tuple[MatrixJob, Wave]]
) -> dict[str, Any]:
    name = step.call.name
    carried = step.outbox / "wheels"
    outputs: dict[str, Any] = {"build": [], "test": [], "after": []}
    stems: dict[str | None, str] = {}
    for build in maker.matrix.builds:
        if not any(job.build == build.key for job, _ in started):
            continue
        folder = download_wheels(Api.of(step), before, build.key) if before else None
        if folder and artifacts.wheels_in(folder):
            carried.mkdir(exist_ok=True)
            shutil.move(folder, carried / folder.name)
            stems[build.key] = artifacts.carried_wheels_stem(name)
            outputs |= {"wheels-artifact": f"{stems[build.key]}{step.attempt}", "wheels-path": carried}
        else:  # In a rerun, that build had failed.
            stems[build.key] = artifacts.wheels_stem(name, build.key)
            outputs["build"].append(maker.of_build(build))
    for job, wave in started:
        outputs[wave].append(maker.of_job(job, stems.get(job.build)))
    return outputs


def _download_run(step: Step, api: Api, run_id: int, results: Path, inbox: Path) -> None:
    name = step.call.name
    if step.event_name != "workflow_dispatch":
        raise UsageError(
            f"rerun-of is for `workflow_dispatch`, and this is `{step.event_name}`. Leave it empty."
        )
    run = own_run(api, run_id, step.repository)
    if run["status"] != "completed":
        raise UsageError(f"Run {run_id} has not finished. Wait for it, or cancel it.")
    listed = list_artifacts(api, run_id)
    report = artifacts.newest(listed, artifacts.report_stem(name))
    if report is None:
        raise UsageError(
            f"Run {run_id} has no report of `{name}`: its artifacts have expired or were deleted, "
            "or it made no such call. Start a new run."
        )
    unpack(api, listed[report], results)
    if not (results / RECORD_FILE).is_file():
        raise UsageError(f"Run {run_id} failed before it had a plan, so it tested nothing. Start a new run.")
    record = RunRecord.parse((results / RECORD_FILE).read_bytes())
    subject = record.subject
    if run["event"] == "workflow_dispatch" and subject.origin != run_id:  # It was a rerun itself.
        run = own_run(api, subject.origin, step.repository)
    check_subject(api, subject, run)
    # A shard that runs afresh must split the tests by the history that its siblings had.
    if handover := listed.get(f"{artifacts.plan_stem(name)}{record.attempt}"):
        unpack(api, handover, inbox)


def download_wheels(api: Api, earlier: EarlierRun, key: str) -> Path | None:
    """The folder of one wheel-building job, which that run made or was itself handed."""
    name, since = earlier.record.name, earlier.record.attempt
    stem = artifacts.wheels_stem(name, key)
    if not artifacts.newest_folder(earlier.inbox, stem):
        listed = list_artifacts(api, earlier.id)
        carried = artifacts.carried_wheels_stem(name)
        if found := artifacts.newest(listed, stem, since) or artifacts.newest(listed, carried, since):
            unpack(api, listed[found], earlier.inbox)
    return artifacts.newest_folder(earlier.inbox, stem)


def own_run(api: Api, run_id: int, repository: str) -> Any:
    try:
        run = api.get(f"actions/runs/{run_id}")
    except ApiError as error:
        if not error.denied:
            raise
        raise UsageError(
            f"Run {run_id} cannot be read. Check its number, and grant the calling job `actions: read`."
        ) from error
    source = dig(run, "head_repository", "full_name") or ""
    if source.lower() != repository.lower() or run["event"] in PRIVILEGED_EVENTS:
        raise UsageError(
            f"Run {run_id} is a fork's, and a dispatch would hand its code your secrets. {RERUN_INSTEAD}"
        )
    return run


def check_subject(api: Api, subject: Subject, run: Any) -> None:
    """Checks the recorded commit with GitHub, since that run's tests could have rewritten its artifact."""
    sound = subject.origin == run["id"] and subject.head == run["head_sha"]
    if sound and subject.commit != subject.head:
        parents = [parent["sha"] for parent in api.get(f"git/commits/{subject.commit}")["parents"]]
        sound = run["event"].startswith("pull_request") and len(parents) == 2 and subject.head in parents
    if not sound:
        raise UsageError(
            f"Run {run['id']} is said to have tested {subject.commit}, which is neither its head "
            f"{run['head_sha']} nor a merge of that head. Start a new run."
        )
