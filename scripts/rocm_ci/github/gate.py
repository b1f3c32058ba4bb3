"""Merges what the jobs delivered, and holds it against what was planned.

Its findings are problems of further executions in the merged journal, so that reporting that folder
again gives the same verdict. Those executions have the attempt 0.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rocm_ci.config.identity import JobId
from rocm_ci.github import artifacts
from rocm_ci.github.record import PlannedJob, RunRecord
from rocm_ci.github.step import Step
from rocm_ci.jobs.judge import judge
from rocm_ci.results.folder import is_result_folder
from rocm_ci.results.journal import JOURNAL, record_problems
from rocm_ci.results.merge import merge
from rocm_ci.results.model import Execution
from rocm_ci.results.reader import read_executions

GATE_MODE = "gate"

_ENDINGS = {"failure": "failed", "cancelled": "was cancelled", "skipped": "was skipped"}

JobStates = dict[str, str]  # By wave: success, or one of _ENDINGS.


def job_states(words: str) -> JobStates:
    """How each wave ended. Of the two jobs that stand for one, one is always skipped, so the other speaks."""
    worst_first = ("failure", "cancelled", "success", "skipped")
    seen = defaultdict(set)
    for word in words.split():
        wave, _, state = word.partition("=")
        state = state or "skipped"  # As act leaves it.
        seen[wave].add(state if state in worst_first else "failure")
    return {wave: min(states, key=worst_first.index) for wave, states in seen.items()}


def gather(
    step: Step, out: Path, name: str, record: RunRecord | None, states: JobStates
) -> tuple[list[str], Path | None]:
    """Merges the jobs' results. Returns the names of the artifacts that count, and those jobs' history."""
    inbox = step.inbox
    if record:
        history = inbox / f"{artifacts.plan_stem(name)}{record.attempt}" / artifacts.HISTORY_FILE
        return _merge_planned(inbox, out, record, states), history if history.is_file() else None
    if "plan" in states:
        _record_no_plan(out, name, states["plan"])
        return [], None
    return _merge_found([inbox, step.results], out, name, states), None


def _merge_planned(inbox: Path, out: Path, record: RunRecord, states: JobStates) -> list[str]:
    folders = {job: artifacts.latest_results(inbox, job.id, record.attempt) for job in record.jobs}
    usable = {job: folder for job, folder in folders.items() if folder and _holds(folder, job.id)}
    merge(list(usable.values()), out)
    executions = read_executions(out)
    faults = [fault for execution in executions if (fault := _other_subject(execution, record))]
    firsts = {execution.id.planned: execution for execution in executions if not execution.continues}
    for job in record.jobs:
        if job not in usable or (job.wave != "carried" and usable[job].parent != inbox):
            _record_missing(out, record, job, firsts.get(job.id), states.get(job.wave))
    _record_faults(out, record.name, [*faults, *_unexplained(out, record, states)])
    return [folder.name for folder in usable.values() if folder.parent == inbox]


def _merge_found(places: list[Path], out: Path, name: str, states: JobStates) -> list[str]:
    """Merges every result folder, since there is no plan to hold them against."""
    folders = sorted(journal.parent for place in places for journal in place.glob(f"**/{JOURNAL}"))
    folders = [folder for folder in folders if not set(folder.parents) & set(folders)]  # Not a kept file.
    merge(folders, out)
    faults = [
        f"The {wave} job {_ENDINGS[state]}; see its log."
        for wave, state in states.items()
        if state in _ENDINGS
    ]
    if not folders and not faults:
        faults = ["No results were found. Download the jobs' artifacts into the setup action's `inbox`."]
    _record_faults(out, name, faults)
    return [folder.name for folder in folders]


def _record_no_plan(out: Path, name: str, state: str) -> None:
    fault = f"The plan job {_ENDINGS.get(state)}, so nothing was tested. See its log."
    if state == "success":
        fault = (
            "The plan did not arrive, so nothing was tested. GitHub drops a job's output that holds a line "
            "of a secret, such as `{`: store that secret on one line."
        )
    _record_faults(out, name, [fault])


def _record_faults(out: Path, name: str, faults: list[str]) -> None:
    if faults:
        record_problems(out, JobId(name, GATE_MODE, (), attempt=0), faults)


def _holds(folder: Path, job: JobId) -> bool:
    """Whether a folder holds this job's results and no other's: one job must not speak for another."""
    found = read_executions(folder) if is_result_folder(folder) else []
    return {execution.id.planned for execution in found} == {job}


def _other_subject(execution: Execution, record: RunRecord) -> str | None:
    if execution.partial:
        return f"{execution.id.title} is partial, and so cannot be the verdict: {execution.partial}"
    if execution.plan and execution.commit != record.subject.commit:
        return (
            f"{execution.id.title} tested {execution.commit}, not {record.subject.commit}. Start a new run."
        )
    return None


def _record_missing(
    out: Path, record: RunRecord, job: PlannedJob, first: Execution | None, state: str | None
) -> None:
    hint = f" A job of its matrix {_ENDINGS[state]}." if state in _ENDINGS else ""
    record_problems(
        out,
        replace(job.id, attempt=0),
        [f"{job.id.title} delivered no results.{hint} See its log, and re-run it."],
        continues=first.token if first else None,
        commit=record.subject.commit,
        allow_failure=job.allow_failure,
    )


def _unexplained(out: Path, record: RunRecord, states: JobStates) -> list[str]:
    """The matrices' bad ends that nothing red explains. GitHub tells only how each ended as a whole."""
    waves: dict[str, set[JobId]] = {
        "build": {job.id for job in record.jobs},
        "download": set(),
        "plan": set(),
    }
    for job in record.jobs:
        if job.wave != "carried":
            waves.setdefault(job.wave, set()).add(job.id)
    bad = {wave: state for wave, state in states.items() if wave in waves and state in _ENDINGS}
    if bad.get("build") == "skipped":  # Few runs build wheels, and a job that lacks its own says so.
        del bad["build"]
    if not bad:
        return []
    results = judge(out)
    red = {test.job.id.planned for test in results.tests if test.blocks}
    red |= {problem.job.id.planned for problem in results.problems if problem.job and problem.blocks}
    return [
        f"A {wave} job {_ENDINGS[state]}, though nothing in its results is red. See its log, and re-run it."
        for wave, state in bad.items()
        if not red & waves[wave]
    ]
