"""`rocm-ci rerun`: only what is not green, with the recorded settings."""

import argparse
import os
from pathlib import Path

from rocm_ci.cli.jobs import Sitting
from rocm_ci.config.plan import JobPlan
from rocm_ci.errors import UsageError
from rocm_ci.processes.stop import Stop
from rocm_ci.results.folder import claim, is_being_written
from rocm_ci.results.history import History
from rocm_ci.results.merge import merge
from rocm_ci.results.model import Job
from rocm_ci.results.reader import read_results
from rocm_ci.results.remaining import executions, outstanding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", metavar="RESULTS", type=Path, help="a result folder")
    parser.add_argument(
        "--out", metavar="D", type=Path, help="where the merged whole goes (default: RESULTS)"
    )
    parser.add_argument("--history", metavar="F", type=Path, help="the history.json that the first run had")


def main(args: argparse.Namespace) -> int:
    source, out = args.results.absolute(), (args.out or args.results).absolute()
    if is_being_written(source):
        raise UsageError(f"a run is still writing to {args.results}. Wait for it to end.")
    earlier = read_results(source)
    work = outstanding(earlier)
    jobs = [(job, _plan_of(job, source)) for job in earlier.jobs if job.token in work and job.plan]
    history = History.load(args.history) if args.history else History.load(source).before(earlier)
    in_place = out.exists() and out.samefile(source)
    start = Path.cwd()
    with Stop() as stop, claim(out, keep=in_place):
        sitting = Sitting(out, stop, history, [plan for _, plan in jobs])
        if not in_place:
            merge([source], out)
        if not jobs:
            sitting.display.say("Nothing is left that rocm-ci can run again.")
        for first, plan in jobs:
            os.chdir(_directory(first, start))
            attempt = executions(earlier, first)[-1].id.attempt + 1
            sitting.run(plan, attempt=attempt, earlier=(earlier, first), rules=first.rules)
        return sitting.conclude()


def _plan_of(job: Job, source: Path) -> JobPlan:
    try:
        return JobPlan.from_json(job.plan or {})
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"the settings of {job.id.title} in {source} are damaged. Run the job again."
        ) from error


def _directory(job: Job, start: Path) -> Path:
    """Where the job ran; for results from another machine, the same place in this checkout."""
    recorded = Path(job.directory)
    inner = recorded.relative_to(job.repository) if recorded.is_relative_to(job.repository) else Path()
    root = next((folder for folder in (start, *start.parents) if (folder / ".git").exists()), None)
    if root and job.commit and (root / inner).is_dir():
        return root / inner
    return recorded if recorded.is_dir() else start
