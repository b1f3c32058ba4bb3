"""The steps that the composite actions call. Their inputs come in the environment, never as arguments."""

import argparse
import pkgutil

from rocm_ci.errors import ExitCode, FatalError
from rocm_ci.github.checkout import ensure_git
from rocm_ci.github.log import annotate
from rocm_ci.github.step import Step, set_outputs

# By name, so that a step loads only what it needs while a GPU runner waits.
STEPS = {
    "setup": "rocm_ci.github.steps:set_up",
    "resolve": "rocm_ci.github.steps.plan:resolve",
    "plan": "rocm_ci.github.steps.plan:plan",
    "build": "rocm_ci.github.steps.job:build",
    "run": "rocm_ci.github.steps.job:run",
    "finish": "rocm_ci.github.steps.finish:finish",
    "report": "rocm_ci.github.steps.report:report",
    "link": "rocm_ci.github.steps.report:link",
    "locate": "rocm_ci.github.steps.explain:locate",
    "explain": "rocm_ci.github.steps.explain:explain",
    "publish": "rocm_ci.github.steps.publish:publish",
    "clean": "rocm_ci.github.steps.finish:clean",
}


def set_up(step: Step) -> None:
    """The setup step, of which the bootstrap has done the most."""
    set_outputs({"command": step.home / "rocm-ci", "inbox": step.inbox})
    if step.input("install-git") == "true":
        ensure_git()


def github_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", choices=STEPS, help="the action's name")


def github(args: argparse.Namespace) -> int:
    try:
        return pkgutil.resolve_name(STEPS[args.step])(Step.current()) or ExitCode.GREEN
    except FatalError as error:
        annotate("error", str(error))
        return error.exit_code
