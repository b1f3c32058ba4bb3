"""The two steps of explain.yml: finding where a test failed, and running the experiments there."""

import re
from pathlib import Path

from rocm_ci.config.matrix import DEVICE_OPTIONS, PROCESS_OPTIONS
from rocm_ci.environments.prepare import scrubber
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.github import checkout
from rocm_ci.github.api import Api, list_artifacts, unpack
from rocm_ci.github.artifacts import RECORD_FILE, RunRecord
from rocm_ci.github.log import choose_display
from rocm_ci.github.step import Step, add_to_summary, set_outputs
from rocm_ci.github.steps.plan import check_subject, own_run, run_id_in
from rocm_ci.jobs import explain as jobs
from rocm_ci.report.markdown import block
from rocm_ci.settings.values import parse_names

BUDGET_SECONDS = 3600
_REPORT = re.compile(r"(rocm-ci\+[^+]+\+)report-(\d+)")


def locate(step: Step) -> None:
    step.refuse_privileged_events()
    api, run_id = Api.of(step), run_id_in(step.input("run"), "run")
    run, listed = own_run(api, run_id, step.repository), list_artifacts(api, run_id)
    reports = sorted(filter(None, map(_REPORT.fullmatch, listed)), key=lambda found: int(found[2]))
    names = (
        [step.input("artifact")]
        if step.input("artifact")
        else list({one[1]: one[0] for one in reports}.values())
    )
    error = UsageError(
        f"Run {run_id} has no such results: its artifacts have expired, or it has not finished."
    )
    for name in filter(listed.__contains__, names):
        unpack(api, listed[name], folder := step.home / name)
        try:
            job = jobs.choose(folder, step.input("test"), step.input("mode") or None, None).test.job
        except UsageError as lack:
            error = UsageError(str(lack).replace(str(folder), f"Run {run_id}"))
            continue
        record = RunRecord.parse((folder / RECORD_FILE).read_bytes())
        origin = (
            run if record.subject.origin == run_id else own_run(api, record.subject.origin, step.repository)
        )
        check_subject(api, record.subject, origin)
        # The record is the plan job's, which no test can have changed.
        planned = next(one for one in record.jobs if one.id == job.id.planned)
        if not (runner := parse_names(step.input("runner")) if step.input("runner") else planned.runner):
            raise UsageError(
                f"An earlier release made run {run_id}. Give the inputs `runner` and `image` too."
            )
        set_outputs(
            {
                "commit": record.subject.commit,
                "run": str(run_id),
                "artifact": name,
                "runner": runner,
                "image": step.input("image") or planned.image,
                "options": step.input("container-options")
                or (planned.options if planned.runner else f"{DEVICE_OPTIONS} {PROCESS_OPTIONS}"),
            }
        )
        return
    raise error


def explain(step: Step) -> None:
    step.refuse_privileged_events()
    checkout.trust(step.workspace)
    question = jobs.choose(step.inbox, step.input("test"), step.input("mode") or None, None)
    display = choose_display(scrub := scrubber())
    answer = jobs.explain(question, Path.cwd(), step.input("good") or None, BUDGET_SECONDS, display)
    words = scrub("\n".join(filter(None, [answer.in_words(), answer.unfinished])))
    display.say(words)
    add_to_summary(f"## Why the test failed\n\n{block(words)}\n")
    if answer.unfinished:
        raise UnsoundError(scrub(answer.unfinished))
