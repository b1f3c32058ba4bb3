"""Builds a mode's wheels once, for `rocm-ci run --wheels`."""

import argparse
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rocm_ci.cli import settings
from rocm_ci.cli.flags import DEFAULT_OUT
from rocm_ci.config.plan import JobPlan
from rocm_ci.environments import wheels
from rocm_ci.environments.outputs import keep_artifacts
from rocm_ci.environments.prepare import build_wheels
from rocm_ci.environments.secrets import scrubber
from rocm_ci.errors import ExitCode, UnsoundError, UsageError
from rocm_ci.github.log import choose_display
from rocm_ci.gpus.topology import discover
from rocm_ci.jobs.conclude import conclude
from rocm_ci.jobs.run import new_job
from rocm_ci.processes.stop import Stop
from rocm_ci.results.folder import claim
from rocm_ci.results.journal import JOURNAL, Journal
from rocm_ci.text import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", metavar="EXE", help="build with this interpreter, as it is")
    parser.add_argument(
        "--out",
        type=Path,
        default=DEFAULT_OUT,
        metavar="D",
        help="gets the wheels, in D/wheels, or the report of a failed build (default: %(default)s)",
    )
    settings.add_input_flags(parser)


def main(args: argparse.Namespace) -> int:
    out = args.out.absolute()
    return build_plan(settings.build_plan(args), out=out)


def build_plan(
    plan: JobPlan, *, out: Path, deadline: float | None = None, attempt: int = 1, commit: str | None = None
) -> int:
    """Only a build that failed leaves results in `out`."""
    if not plan.wheels:
        raise UsageError(
            f"mode {plan.mode} builds no wheels. "
            "Name them, as in `build: {run: COMMAND, wheels: dist/*.whl}`."
        )
    plan = replace(plan, stages=())
    scrub = scrubber(plan, os.environ)
    display = choose_display(scrub)
    with Stop(deadline) as stop, claim(out), tempfile.TemporaryDirectory(prefix="rocm-ci-") as scratch:
        journal = Journal(out, new_job(plan, discover(os.environ), attempt, commit), scrub)
        try:
            wheels.withdraw(out / "wheels")
            with build_wheels(
                plan, journal=journal, display=display, stop=stop, scratch=Path(scratch)
            ) as built:
                wheels.publish(built, out / "wheels")
        except UnsoundError as error:
            journal.problem(str(error), "unsound", error.log)
            keep_artifacts(plan.artifacts, journal, out)
            journal.end()
            print(f"rocm-ci: {scrub(str(error))}", file=sys.stderr)
            return conclude(out, display).exit_code or ExitCode.UNSOUND
        journal.end()
        (out / JOURNAL).unlink()
        with suppress(OSError):
            (out / "logs").rmdir()
    display.say(
        "\n  ".join([f"Built {count(len(built), 'wheel')} into {out / 'wheels'}:", *(w.name for w in built)])
    )
    return ExitCode.GREEN
