"""The report step: it holds the jobs' results against the plan, and tells the verdict.

Its findings are problems of further executions in the merged journal, so that reporting that folder
again gives the same verdict. Those executions have the attempt 0.
"""

import json
import os
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath

from rocm_ci.errors import ExitCode, UnsoundError
from rocm_ci.github import artifacts, history, issue
from rocm_ci.github.api import Api, job_logs
from rocm_ci.github.artifacts import RECORD_FILE, REPORT_MODE, PlannedJob, RunRecord, Subject
from rocm_ci.github.log import annotate, choose_display
from rocm_ci.github.posting import Poster, State
from rocm_ci.github.step import PRIVILEGED_EVENTS, Step, add_to_summary, dig, set_outputs
from rocm_ci.github.steps.publish import WORDS_FILE
from rocm_ci.jobs.conclude import conclude
from rocm_ci.journal.folder import claim, is_result_folder
from rocm_ci.journal.history import History
from rocm_ci.journal.merge import compare_with_history, mark_as_whole, merge
from rocm_ci.journal.model import TestResult
from rocm_ci.journal.reader import read_executions
from rocm_ci.journal.records import JOURNAL, Execution
from rocm_ci.journal.writer import record_errors
from rocm_ci.plan import JobId, JobPlan
from rocm_ci.report import comment, markdown, summary
from rocm_ci.report.console import final_summary
from rocm_ci.report.model import Report
from rocm_ci.report.wording import headline
from rocm_ci.text import one_line
from rocm_ci.verdict.judge import judge
from rocm_ci.verdict.policy import problem_blocks
from rocm_ci.words import count

ANNOTATIONS_LIMIT = 10  # Of one level in one step.
WORDS_LINES = 45
GREEN_WORDS_LINES = 4
_COMMENT_FILE = "comment.json"

_STATES: dict[str, State] = {"green": "success", "red": "failure", "unsound": "error"}
_ENDINGS = {"failure": "failed", "cancelled": "was cancelled", "skipped": "was skipped"}

JobStates = dict[str, str]  # By matrix: success, or one of _ENDINGS.


def report(step: Step) -> int:
    name, states = step.call.name, _job_states(step.input("job-results"))
    record = RunRecord.parse(step.input("record")) if step.input("record") else None
    out = step.outbox / "report"
    handed = record and artifacts.handover(step.inbox, name, record.attempt) / artifacts.HISTORY_FILE
    known = History.load(handed) if handed and handed.is_file() else None
    if record and record.subject.origin == step.run_id:  # Runs of the branch may have ended since the plan.
        known = history.newest(step, known)
    # A branch's run is compared with those before it, and a change with whichever tested its base.
    earlier = known.until(step.run_id) if known and not known.error and not step.proposes_change else known
    with claim(out):
        delivered = []  # The names of the artifacts that count.
        if record:
            delivered = _merge_planned(step.inbox, out, record, states)
        elif "plan" in states:
            _record_unsound(out, name, [_why_no_plan(states["plan"])])
        else:
            delivered = _merge_found([step.inbox, step.results], out, name, states)
        # A job is rightly red by what it knew, though the newer history may excuse it.
        unexplained = _unexplained(out, record, states) if record else []
        earlier = compare_with_history(out, earlier)
        if record and unexplained:
            _record_unsound(
                out, record.name, [one for one in _unexplained(out, record, states) if one in unexplained]
            )
        mark_as_whole(out, lasting=False)
        merged = conclude(out, history=earlier, sources=[out])
    choose_display().say(final_summary(merged))
    _write_words(merged)
    if record:
        record.save(out / RECORD_FILE)
    set_outputs(
        {
            "verdict": merged.status,
            "totals": merged.totals,
            "artifact": f"{artifacts.report_stem(name)}{step.attempt}",
            "path": out,
            "job-artifacts": delivered,
            "page": shutil.copyfile(
                merged.page, step.outbox / f"{artifacts.page_stem(name)}{step.attempt}.html"
            )
            if merged.page
            else "",
            "history-key": "",
            **(
                history.stage_for_saving(step, out / artifacts.HISTORY_FILE, known)
                if record and record.jobs
                else {}
            ),
        }
    )
    links = _links(step, merged)
    _show(merged, links)
    if record and not (record.narrowed and step.event_name != "pull_request"):
        _post(step, name, record.subject, merged, links, record.narrowed, record.speaker(step.workflow))
    elif not record and "plan" in states and step.event_name not in ("workflow_dispatch", *PRIVILEGED_EVENTS):
        # The plan failed. A dispatch may have selected tests or been refused, so it has nothing to say.
        _post(step, name, Subject.of_event(step), merged, links, False, step.workflow)
    issue.keep(step, merged, record, states)
    return ExitCode.of(merged.status)


def _show(report: Report, links: comment.Links) -> None:
    add_to_summary(summary.render(report, links))
    problems = [problem for problem in report.problems if problem_blocks(problem)]
    causes = report.blocking_causes
    shown = max(ANNOTATIONS_LIMIT // 2, ANNOTATIONS_LIMIT - len(causes))
    for problem in problems[:shown]:
        annotate("error", problem.message, title=problem.job.id.title if problem.job else None)
    for cause in causes[: ANNOTATIONS_LIMIT - len(problems[:shown])]:
        test = cause.tests[0]
        others = f" and {count(len(cause.tests) - 1, 'other test')}" if len(cause.tests) > 1 else ""
        file, line = _place(test)
        message = "\n".join([f"{one_line(test.id)} ({test.mode}){others}", *cause.lines])
        annotate("error", message, file=file, line=line, title=one_line(cause.name, 255))


def _place(test: TestResult) -> tuple[str | None, int | None]:
    """The failing line, or else the test's own, as a path from the repository's root."""
    failing = test.decisive.location if test.decisive else None
    for path, line in (failing or (None, None), (test.path, test.line)):
        if path and test.job.first.repository:
            full = PurePosixPath(os.path.normpath(PurePosixPath(test.job.first.directory, path)))
            if full.is_relative_to(test.job.first.repository):
                return str(full.relative_to(test.job.first.repository)), line
    return None, None


def _write_words(report: Report) -> None:
    """Writes the verdict as plain text for publish.yml, which may not trust Markdown."""
    words = final_summary(replace(report, page=None), most=WORDS_LINES).strip()
    if report.status == "green":
        words = "\n".join(words.split("\n")[:GREEN_WORDS_LINES])
    (report.folder / WORDS_FILE).write_text(f"{words}\n", encoding="utf-8", errors="replace")


def _links(step: Step, report: Report) -> comment.Links:
    run = step.run_url(step.run_id, step.attempt, step.run_id, "")
    if report.status == "green":
        return comment.Links(f"{run}#artifacts")
    red = [test.job for test in report.dispositions if report.blocks(test)]
    red += [problem.job for problem in report.blocking_problems if problem.job and problem.job.id.stages]
    jobs = job_logs(Api.of(step), step.run_id) if red else {}
    logs = {job.id.title: dig(jobs, job.id.title, "html_url") or run for job in red}
    rerun = f'To run only what is not green, choose "Re-run failed jobs" in {markdown.link(run, "the run")}.'
    return comment.Links(f"{run}#artifacts", logs, rerun)


def _post(
    step: Step,
    name: str,
    subject: Subject,
    report: Report,
    links: comment.Links,
    selected: bool,
    speaker: str,
) -> None:
    url = step.run_url(step.run_id, step.attempt, subject.origin, speaker)
    poster, text = Poster(Api.of(step), name, subject.head, url), comment.render(report, links)
    if selected:
        ran = ", ".join(dict.fromkeys(job.id.title for job in report.results.jobs if job.id.stages))
        remark = f"This run had only selected tests, so it sets no status: {one_line(ran, 500)}."
        text += f"\n{markdown.prose(remark)}\n"
    else:
        poster.status(_STATES[report.status], headline(report))
    if subject.pull_request:
        poster.comment(subject.pull_request, text)
        (step.home / _COMMENT_FILE).write_text(
            json.dumps([name, subject.head, url, subject.pull_request, text, links.page])
        )


def link(step: Step) -> None:
    """The link step. The page has an address only after its upload, and the verdict does not wait."""
    page = markdown.link(step.input("page-url"), comment.PAGE_LINK)
    add_to_summary(f"{page}\n")
    if (file := step.home / _COMMENT_FILE).exists():
        name, head, url, pull_request, text, stand_in = json.loads(file.read_text())
        text = text.replace(markdown.link(stand_in, comment.PAGE_LINK), page)
        Poster(Api.of(step), name, head, url).comment(pull_request, text)


def _job_states(words: str) -> JobStates:
    """How each matrix ended. It may be two jobs of the workflow, of which one is always skipped."""
    worst_first = ("failure", "cancelled", "success", "skipped")
    seen = defaultdict(set)
    for word in words.split():
        wave, _, state = word.partition("=")
        state = state or "skipped"  # As act leaves it.
        seen[wave].add(state if state in worst_first else "failure")
    return {wave: min(states, key=worst_first.index) for wave, states in seen.items()}


def _merge_planned(inbox: Path, out: Path, record: RunRecord, states: JobStates) -> list[str]:
    folders = {job: artifacts.latest_results(inbox, job.id, record.attempt) for job in record.jobs}
    usable = {job: folder for job, folder in folders.items() if folder and _holds(folder, job.id)}
    merge(list(usable.values()), out)
    executions = read_executions(out)
    messages = [message for execution in executions if (message := _other_subject(execution, record))]
    firsts = {execution.id.planned: execution for execution in executions if not execution.continues}
    for job in record.jobs:
        if job not in usable or (job.wave != "carried" and usable[job].parent != inbox):
            _record_missing(out, record, job, firsts.get(job.id), states.get(job.wave))
    _record_unsound(out, record.name, messages)
    if record.left_out:  # No job can tell of a mode that is left out whole.
        plan = JobPlan(record.name, REPORT_MODE, left_out=record.left_out)
        record_errors(out, plan.job_id(attempt=0), [], plan=plan, commit=record.subject.commit)
    return [folder.name for folder in usable.values() if folder.parent == inbox]


def _merge_found(places: list[Path], out: Path, name: str, states: JobStates) -> list[str]:
    """Merges every result folder, since there is no plan to hold them against."""
    folders = sorted(journal.parent for place in places for journal in place.glob(f"**/{JOURNAL}"))
    folders = [folder for folder in folders if not set(folder.parents) & set(folders)]  # Not a kept file.
    merge(folders, out)
    bad = {wave: _ENDINGS[state] for wave, state in states.items() if state in _ENDINGS}
    messages = [f"The {wave} job {ending}; see its log." for wave, ending in bad.items()]
    if not folders and not messages:
        messages = ["No results were found. Download the jobs' artifacts into the setup action's `inbox`."]
    _record_unsound(out, name, messages)
    return [folder.name for folder in folders]


def _why_no_plan(state: str) -> str:
    if state == "success":
        return (
            "The plan did not arrive, so nothing was tested. GitHub drops a job's output that holds a line "
            "of a secret, such as `{`: store that secret on one line."
        )
    return f"The plan job {_ENDINGS[state]}, so nothing was tested. See its log."


def _record_unsound(out: Path, name: str, messages: list[str]) -> None:
    if messages:
        errors = (UnsoundError(message, code="missing-job") for message in messages)
        record_errors(out, JobId(name, REPORT_MODE, (), attempt=0), errors)


def _holds(folder: Path, job: JobId) -> bool:
    """Whether a folder holds this job's results and no other's: one job must not speak for another."""
    found = read_executions(folder) if is_result_folder(folder) else []
    return {execution.id.planned for execution in found} == {job}


def _other_subject(execution: Execution, record: RunRecord) -> str | None:
    title, commit = execution.id.title, record.subject.commit
    if execution.partial:
        return f"{title} is partial, and so cannot be the verdict: {execution.partial}"
    if execution.plan and execution.commit != commit:
        return f"{title} tested {execution.commit}, not {commit}. Start a new run."
    return None


def _record_missing(
    out: Path, record: RunRecord, job: PlannedJob, first: Execution | None, state: str | None
) -> None:
    hint = f" A job of its matrix {_ENDINGS[state]}." if state in _ENDINGS else ""
    message = f"{job.id.title} delivered no results.{hint} See its log, and re-run it."
    record_errors(
        out,
        replace(job.id, attempt=0),
        [UnsoundError(message, code="missing-job")],
        continues=first.token if first else None,
        commit=record.subject.commit,
        allow_failure=job.allow_failure,
    )


def _unexplained(out: Path, record: RunRecord, states: JobStates) -> list[str]:
    """The matrices' bad ends that nothing red explains. GitHub tells only how each ended as a whole."""
    waves = {"build": {job.id for job in record.jobs}, "download": set(), "plan": set()}
    for job in record.jobs:
        if job.wave != "carried":
            waves.setdefault(job.wave, set()).add(job.id)
    bad = {wave: state for wave, state in states.items() if wave in waves and state in _ENDINGS}
    if bad.get("build") == "skipped":  # Few runs build wheels, and a job that lacks its own says so.
        del bad["build"]
    if not bad:
        return []
    verdict = judge(out)
    red = {test.job.id.planned for test in verdict.dispositions if verdict.blocks(test)}
    red |= {problem.job.id.planned for problem in verdict.problems if problem.job and problem_blocks(problem)}
    return [
        f"A {wave} job {_ENDINGS[state]}, though nothing in its results is red. See its log, and re-run it."
        for wave, state in bad.items()
        if not red & waves[wave]
    ]
