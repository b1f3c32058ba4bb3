"""The report step, which is the gate: it merges and judges, and tells GitHub the verdict."""

import os
import shutil
from pathlib import PurePosixPath

from rocm_ci.errors import ExitCode
from rocm_ci.github import artifacts, gate
from rocm_ci.github.api import Api
from rocm_ci.github.log import annotate, choose_display
from rocm_ci.github.posting import COMMENT_TEXT_LIMIT, Poster, State
from rocm_ci.github.record import RECORD_FILE, RunRecord, Subject
from rocm_ci.github.step import PRIVILEGED_EVENTS, CallInputs, Step, add_to_summary, set_outputs
from rocm_ci.github.steps.publish import WORDS_FILE
from rocm_ci.jobs.conclude import conclude
from rocm_ci.report import markdown
from rocm_ci.report.console import final_summary
from rocm_ci.report.wording import headline
from rocm_ci.results.folder import claim
from rocm_ci.results.history import History
from rocm_ci.results.model import TestResult
from rocm_ci.text import count, one_line
from rocm_ci.triage.report import Report

ANNOTATIONS_LIMIT = 10  # Of one level in one step.
CAUSES_IN_WORDS = 20

_STATES: dict[str, State] = {"green": "success", "red": "failure", "unsound": "error"}


def report(step: Step) -> int:
    name, states = CallInputs.of(step).name, gate.job_states(step.input("job-results"))
    record = RunRecord.parse(step.input("record")) if step.input("record") else None
    out = step.outbox / "report"
    with claim(out):
        delivered, history = gate.gather(step, out, name, record, states)
        merged = conclude(out, all_shards=True, history=History.load(history))
    choose_display().say(final_summary(merged))
    _write_words(merged)
    if record:
        record.save(out / RECORD_FILE)
    set_outputs(
        {
            "verdict": merged.verdict,
            "totals": merged.totals,
            "artifact": f"{artifacts.report_stem(name)}{step.run.attempt}",
            "path": out,
            "job-artifacts": delivered,
            "history-key": _stage_history(step, record, merged) if record else "",
        }
    )
    _show(merged)
    if record and not record.narrowed:
        _post(step, name, record.subject, merged)
    elif not record and "plan" in states and step.event_name not in ("workflow_dispatch", *PRIVILEGED_EVENTS):
        # The plan failed. A dispatch may have been narrowed or refused, so it has nothing to say.
        _post(step, name, Subject.of_event(step), merged)
    return ExitCode.of(merged.verdict)


def _show(report: Report) -> None:
    add_to_summary(markdown.render(report))
    problems = [problem for problem in report.problems if problem.blocks]
    causes = [cause for cause in report.causes if cause.blocks]
    shown = max(ANNOTATIONS_LIMIT // 2, ANNOTATIONS_LIMIT - len(causes))
    for problem in problems[:shown]:
        annotate("error", problem.message, title=problem.job.id.title if problem.job else None)
    for cause in causes[: ANNOTATIONS_LIMIT - len(problems[:shown])]:
        test = next((test for test in cause.tests if test.blocks), cause.tests[0])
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
    lines = [headline(report)]
    lines += [f"\n{one_line(problem.message)}" for problem in report.problems if problem.red][
        :CAUSES_IN_WORDS
    ]
    for cause in report.causes[:CAUSES_IN_WORDS]:
        lines.append(f"\n{one_line(cause.name)}: {count(len(cause.tests), 'test')}")
        lines += [f"  {one_line(line, 200)}" for line in (cause.tests[0].id, *cause.lines[:3])]
    (report.folder / WORDS_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")


def _post(step: Step, name: str, subject: Subject, report: Report) -> None:
    poster = Poster(Api.of(step), name, subject.head, step.run_url(step.run, subject.origin))
    poster.status(_STATES[report.verdict], headline(report))
    if subject.pull_request:
        poster.comment(subject.pull_request, markdown.render(report, limit_bytes=COMMENT_TEXT_LIMIT))


def _stage_history(step: Step, record: RunRecord, report: Report) -> str:
    """Readies the history for saving, and returns its cache key, if any. Only the default branch has one."""
    history = report.folder / artifacts.HISTORY_FILE
    if not step.trusted or not history.is_file():
        return ""
    cache = step.workspace / artifacts.HISTORY_CACHE
    shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir()
    shutil.copyfile(history, cache / artifacts.HISTORY_FILE)
    return f"{artifacts.history_key_stem(record.name)}{step.run.id}-{step.run.attempt}"
