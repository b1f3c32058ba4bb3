"""`rocm-ci test`: one pytest stage, with no config."""

import argparse
import os
import shutil
import sys
from functools import partial
from pathlib import Path

from rocm_ci.cli.flags import flag_type
from rocm_ci.cli.jobs import add_run_flags, run_plan
from rocm_ci.config.plan import JobPlan, Stage
from rocm_ci.config.values import parse_count, parse_density, parse_duration, parse_gpus, parse_shard
from rocm_ci.errors import UsageError

STAGE = "tests"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    seconds = flag_type(parse_duration)
    add("--python", metavar="EXE", help="the project's interpreter (default: the active one)")
    add(
        "--workers",
        metavar="N",
        type=flag_type(partial(parse_count, least=1, most=1024)),
        help="default: one per card",
    )
    add("--workers-per-card", metavar="N", type=flag_type(parse_density), help="such as 4, 0.5 or partitions")
    add("--gpus", metavar="N|all", type=flag_type(parse_gpus), default=1, help="for each worker (default: 1)")
    add("--timeout", metavar="S", type=seconds, help="for each test (default: 600; 0 is no limit)")
    add(
        "--import-timeout",
        metavar="S",
        type=seconds,
        help="for importing a file, and for starting or exiting",
    )
    add(
        "--reruns",
        metavar="N",
        type=flag_type(parse_count),
        help="further attempts at a failure (default: 0)",
    )
    add("--flaky-is-red", action="store_true", help="fail the run for a test that passed only on a retry")
    add("--shard", metavar="I/N", type=flag_type(parse_shard), help="run one of N parts; I counts from 1")
    add("--test", metavar="ID", action="append", default=[], help="run only this test, class or file")
    add("--lazy", action="store_true", help="all workers but the first import only the files that they run")
    add(
        "--isolate", choices=("worker", "file", "test"), default="worker", help="how often a process is fresh"
    )
    add("--no-shorten-hangs", action="store_true", help="give every test of a hanging family the full limit")
    add("--no-check-gpu-use", action="store_true", help="accept a run in which no process opened /dev/kfd")
    add("--probe", metavar="COMMAND", help="a tiny kernel that tells whether a card is healthy")
    add("--rules", metavar="F", help="a file of known issues")
    add_run_flags(parser)
    add("pytest_args", nargs="*", metavar="PYTEST_ARGS", help="after --, passed to pytest")


def main(args: argparse.Namespace) -> int:
    stage = Stage(
        STAGE,
        args=tuple(args.pytest_args),
        timeout=args.timeout,
        reruns=args.reruns,
        gpus=args.gpus,
        workers=args.workers,
        workers_per_card=args.workers_per_card,
        lazy=args.lazy,
        isolate=args.isolate,
        import_timeout=args.import_timeout,
        shorten_hangs=not args.no_shorten_hangs,
    )
    plan = JobPlan(
        stages=(stage,),
        mode_stages=(STAGE,),
        shard=args.shard,
        only=tuple(args.test),
        narrowed=bool(args.test),
        standalone=True,
        interpreter=_interpreter(args.python),
        check_gpu_use=not args.no_check_gpu_use,
        probe=args.probe,
        known_issues=args.rules,
        flaky_is_red=args.flaky_is_red,
    )
    return run_plan(plan, out=args.out, history=args.history, deadline=args.deadline)


def _interpreter(flag: str | None) -> str:
    """Never resolved: a virtual environment's Python is a link, and its place says which packages it sees."""
    if flag:
        if not (found := shutil.which(flag)):
            raise UsageError(f"--python {flag}: there is no such program. Name the project's interpreter.")
        return str(Path(found).absolute())
    active = os.environ.get("VIRTUAL_ENV")
    if active and (found := shutil.which("python", path=Path(active, "bin"))):
        return found
    beside_pytest = Path(sys.executable).with_name("pytest").exists()
    return sys.executable if beside_pytest else shutil.which("python3") or sys.executable
