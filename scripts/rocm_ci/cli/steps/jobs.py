"""The build and run actions."""

import json
import os

from rocm_ci.cli.build import build_plan
from rocm_ci.cli.common import make_display
from rocm_ci.cli.conclude import conclude
from rocm_ci.cli.jobs import run_plan
from rocm_ci.environments.secrets import scrubber
from rocm_ci.errors import ExitCode
from rocm_ci.github import cache, checkout, job
from rocm_ci.github.log import annotate
from rocm_ci.github.step import Step, set_outputs
from rocm_ci.results.folder import claim
from rocm_ci.results.merge import merge


def build(step: Step) -> int:
    task = job.build_assignment(step)
    _enter(step, task)
    code = build_plan(task.plan, out=task.out, deadline=task.deadline, attempt=step.run.attempt)
    step.concluded(task.out).touch()
    _offer_cache(step, task)
    return code


def run(step: Step) -> int:
    task = job.run_assignment(step)
    _enter(step, task)
    code = _without_running(step, task) if task.stands or task.refusal else _running(step, task)
    totals = json.loads((task.out / "results.json").read_bytes())["totals"]
    step.concluded(task.out).touch()
    set_outputs({"verdict": ExitCode(code).name.lower(), "totals": totals})
    _offer_cache(step, task)
    return code


def _offer_cache(step: Step, task: job.Assignment) -> None:
    if not (task.stands or task.refusal):
        set_outputs({"cache-key": cache.key_to_save(step, step.entry, scrubber(task.plan, os.environ))})


def _enter(step: Step, task: job.Assignment) -> None:
    checkout.trust(step.workspace)
    os.chdir(task.directory)


def _running(step: Step, task: job.Assignment) -> int:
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


def _without_running(step: Step, task: job.Assignment) -> int:
    with claim(task.out):
        if task.stands:
            annotate("notice", "Nothing is outstanding in this job, so its earlier results stand.")
            merge([task.stands], task.out)
        else:
            job.record_refusal(task, step.run.attempt)
        return conclude(task.out, make_display()).exit_code
