"""The steps that the composite actions call. Their inputs come in the environment, never as arguments."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path

from rocm_ci.cli.build import build_plan
from rocm_ci.cli.common import make_display
from rocm_ci.cli.conclude import conclude
from rocm_ci.cli.run import run_plan
from rocm_ci.errors import ExitCode, FatalError, UnsoundError
from rocm_ci.github import artifacts, gate, job, planning, verdict
from rocm_ci.github.api import Api
from rocm_ci.github.clean import clean
from rocm_ci.github.finish import end_supervisor
from rocm_ci.github.log import annotate
from rocm_ci.github.publish import publish
from rocm_ci.github.record import RECORD_FILE, RunRecord, Subject
from rocm_ci.github.settings import Settings
from rocm_ci.github.step import PRIVILEGED_EVENTS, Step, set_outputs
from rocm_ci.results.folder import claim, is_result_folder
from rocm_ci.results.history import History
from rocm_ci.results.merge import merge

VERDICTS = {ExitCode.GREEN: "green", ExitCode.RED: "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", choices=STEPS, help="the action's name")


def main(args: argparse.Namespace) -> int:
    try:
        return STEPS[args.step](Step.current()) or ExitCode.GREEN
    except FatalError as error:
        annotate("error", str(error))
        return error.exit_code


def _api(step: Step) -> Api:
    return Api(step.repository, step.input("token"))


def _build(step: Step) -> int:
    task = job.build_assignment(step)
    os.chdir(task.directory)
    code = build_plan(task.plan, out=task.out, deadline=task.deadline, attempt=step.run.attempt)
    _concluded(step, task.out).touch()
    return code


def _run(step: Step) -> int:
    task = job.run_assignment(step)
    os.chdir(task.directory)
    if task.stands or task.unbuilt:
        with claim(task.out):
            if task.stands:
                annotate("notice", "Nothing is outstanding in this job, so its earlier results stand.")
                merge([task.stands], task.out)
            else:
                job.record_unbuilt(task, step.run.attempt)
            code = conclude(task.out, make_display()).exit_code
    else:
        code = ExitCode(
            run_plan(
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
        )
    _concluded(step, task.out).touch()
    totals = json.loads((task.out / "results.json").read_bytes())["totals"]
    set_outputs({"verdict": VERDICTS.get(code, "unsound"), "totals": totals})
    return code


def _concluded(step: Step, folder: Path) -> Path:
    return step.home / f"concluded-{folder.name}"


def _finish(step: Step) -> None:
    folders = sorted(job.results_root(step).glob("*"))
    if folders:  # Before all else, so that whatever there is gets uploaded.
        set_outputs({"artifact": folders[0].name, "path": job.results_root(step)})
    for folder in folders:
        if not end_supervisor(folder):
            raise UnsoundError("The supervisor cannot be ended. Its journal is uploaded as it stands.")
        if is_result_folder(folder) and not _concluded(step, folder).exists():
            with claim(folder, keep=True):
                conclude(folder, make_display())


def _report(step: Step) -> int:
    name, states = Settings.of(step).name, gate.job_states(step.input("job-results"))
    record = RunRecord.parse(step.input("record")) if step.input("record") else None
    out = step.outbox / "report"
    with claim(out):
        delivered, history = gate.gather(step.inbox, out, name, record, states)
        report = conclude(out, make_display(), expect_all_shards=True, history=History.load(history))
    verdict.write_words(report)
    if record:
        record.save(out / RECORD_FILE)
    set_outputs(
        {
            "verdict": report.verdict,
            "totals": report.totals,
            "artifact": f"{artifacts.report_stem(name)}{step.run.attempt}",
            "path": out,
            "job-artifacts": delivered,
            "history-key": verdict.stage_history(step, record, report) if record else "",
        }
    )
    verdict.show(report)
    if record and not record.narrowed:
        verdict.post(step, _api(step), name, record.subject, report)
    elif not record and "plan" in states and step.event_name not in ("workflow_dispatch", *PRIVILEGED_EVENTS):
        # The plan failed. A dispatch may have been narrowed or refused, so it has nothing to say.
        verdict.post(step, _api(step), name, Subject.of_event(step), report)
    return report.exit_code


STEPS: dict[str, Callable[[Step], int | None]] = {
    "setup": lambda step: set_outputs({"command": step.home / "rocm-ci", "inbox": step.inbox}),
    "resolve": lambda step: planning.resolve(step, _api(step)),
    "plan": lambda step: planning.plan(step, _api(step)),
    "build": _build,
    "run": _run,
    "finish": _finish,
    "report": _report,
    "publish": lambda step: publish(
        step, _api(step), Settings(dict(step.inputs)).name, step.input("workflow")
    ),
    "clean": clean,
}
