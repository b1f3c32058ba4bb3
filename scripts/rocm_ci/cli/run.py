"""`rocm-ci run`: one mode, as a job runs it in CI."""

import argparse
from pathlib import Path

from rocm_ci.cli.jobs import add_run_flags, run_plan
from rocm_ci.cli.settings import add_input_flags, add_job_flags, job_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_flags(parser)
    add_job_flags(parser)
    add_run_flags(parser)
    parser.add_argument(
        "--wheels", metavar="D", type=Path, help="install from `rocm-ci build` in place of building"
    )


def main(args: argparse.Namespace) -> int:
    # The plan changes into the working directory, and these paths are meant from here.
    out, history, wheels = (path and path.absolute() for path in (args.out, args.history, args.wheels))
    return run_plan(job_plan(args), out=out, history=history, deadline=args.deadline, wheels=wheels)
