"""The commands that run jobs: `run`, `build`, `test` and `rerun`."""

import argparse
import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rocm_ci.cli.flags import (
    DEFAULT_OUT,
    add_event_flags,
    add_input_flags,
    add_no_build,
    add_option,
    add_results,
    add_verbose,
    add_verdict_flags,
    inputs_from,
    verdict_settings,
)
from rocm_ci.environments.prepare import Keeping, scrubber
from rocm_ci.errors import ExitCode, UsageError
from rocm_ci.github.checkout import repository_url
from rocm_ci.github.log import choose_display, in_actions
from rocm_ci.jobs import run as jobs
from rocm_ci.jobs.base_plan import base_named
from rocm_ci.plan import JobPlan, Stage
from rocm_ci.report.console import final_summary
from rocm_ci.report.model import Report
from rocm_ci.settings.values import (
    parse_count,
    parse_duration,
    parse_gpus,
    parse_shard,
    parse_workers_per_card,
)
from rocm_ci.text import one_line

STAGE = "tests"


def run_flags(parser: argparse.ArgumentParser) -> None:
    option = partial(add_option, parser)
    add_input_flags(parser)
    option("--python EXE", "use this interpreter as it is, in place of an environment for the mode")
    option("--shard I/N", "run only this share of the tests", parse_shard)
    _add_run_flags(parser)
    add_event_flags(parser)
    option("--wheels D", "install from `rocm-ci build` in place of building", Path)
    add_no_build(parser)


def run(args: argparse.Namespace) -> int:
    if args.no_build and args.wheels:
        raise UsageError(
            "--no-build installs nothing, so --wheels would have no effect. Give one of the two."
        )
    plan, directory = configured_plan(args)
    flags = (*inputs_from(args).flags(), *([f"--wheels={args.wheels}"] * bool(args.wheels)))
    return _run(
        args,
        plan,
        directory,
        wheels=args.wheels,
        flags=flags,
        inputs=inputs_from(args),
        keeping=_keeping(args),
    )


def build_flags(parser: argparse.ArgumentParser) -> None:
    add_option(parser, "--python EXE", "build with this interpreter, as it is")
    about = "gets the wheels, in D/wheels, or the report of a failed build (default: %(default)s)"
    add_option(parser, "--out D", about, Path, default=DEFAULT_OUT)
    add_input_flags(parser)


def build(args: argparse.Namespace) -> int:
    plan, directory = configured_plan(args, building=True)
    return _finish(jobs.build(jobs.JobRequest(plan, directory, args.out), choose_display(scrubber())))


def test_flags(parser: argparse.ArgumentParser) -> None:
    add, option = parser.add_argument, partial(add_option, parser)
    option("--python EXE", "the project's interpreter (default: the active one)")
    option(
        "--workers N",
        "how many run at once (default: one per card)",
        partial(parse_count, least=1, most=1024),
    )
    option("--workers-per-card N", "such as 4, 0.5, partitions or auto", parse_workers_per_card)
    option("--gpus N|all", "GPUs for each worker (default: 1)", parse_gpus, default=1)
    option("--timeout S", "the limit for each test (default: 600; 0 is no limit)", parse_duration)
    option("--import-timeout S", "the limit for importing a file, starting or exiting", parse_duration)
    option("--reruns N", "further attempts at a failure (default: 0)", parse_count)
    add("--flaky-is-red", action="store_true", help="fail the run for a test that passed only on a retry")
    option("--shard I/N", "run one of N parts; I counts from 1", parse_shard)
    option("--test ID", "run only this test, class or file", action="append", default=[])
    add("--lazy", action="store_true", help="all workers but the first import only the files that they run")
    add(
        "--isolate", choices=("worker", "file", "test"), default="worker", help="how often a process is fresh"
    )
    add(
        "--no-shorten-hangs",
        action="store_true",
        help="keep the full limit for the cases of a test function that hangs",
    )
    add("--no-wait-for-gpu", action="store_true", help="do not wait for a test's kernels after it")
    add("--no-stop-hopeless", action="store_true", help="go on though every test ends its process")
    add("--no-check-gpu-use", action="store_true", help="accept a run in which no process opened /dev/kfd")
    option("--probe COMMAND", "a tiny kernel that tells whether a card is healthy")
    option("--rules F", "a file of known issues")
    _add_run_flags(parser)
    add("pytest_args", nargs="*", metavar="PYTEST_ARGS", help="after --, passed to pytest")


def test(args: argparse.Namespace) -> int:
    if flag := next((one for one in args.pytest_args if one in ("--pdb", "--trace")), None):
        raise UsageError(
            f"{flag} needs a terminal, and workers have none. Run without it, and then `rocm-ci debug "
            f"--test ID -- {flag}`."
        )
    stage = Stage(
        STAGE,
        args=tuple(args.pytest_args),
        timeout=args.timeout,
        reruns=args.reruns,
        gpus=args.gpus,
        workers=args.workers,
        workers_per_card=args.workers_per_card,
        lazy=args.lazy,
        never_waits=args.no_wait_for_gpu,
        isolate=args.isolate,
        import_timeout=args.import_timeout,
        never_stops=args.no_stop_hopeless,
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
    return _run(args, plan, Path())


def rerun_flags(parser: argparse.ArgumentParser) -> None:
    add_results(parser)
    add_no_build(parser)
    add_verbose(parser)
    add_option(parser, "--out D", "where the merged whole goes (default: RESULTS)", Path)
    add_option(parser, "--history F", "the history.json that the first run had", Path)


def rerun(args: argparse.Namespace) -> int:
    display, out = choose_display(scrubber(), args.verbose), args.out or args.results
    return _finish(
        jobs.rerun(args.results, out, Path.cwd(), args.history, display, _keeping(args)), args.verbose
    )


def _keeping(args: argparse.Namespace) -> Keeping:
    return "reuse" if args.no_build else "no" if in_actions() else "keep"


def configured_plan(args: argparse.Namespace, building: bool = False) -> tuple[JobPlan, Path]:
    """The plan of one mode, or of the job that builds its wheels, and its working directory."""
    from rocm_ci.cli.plan import choice_from
    from rocm_ci.config.choice import choose_modes, choose_one_mode  # Slow to import, and not for `test`.
    from rocm_ci.config.matrix import build_job, image_of

    # Links stay, since a venv's Python is one.
    python = str(Path(args.python).absolute()) if os.sep in (args.python or "") else args.python
    chosen = choose_modes(inputs_from(args))
    directory = chosen.source.directory
    if building:
        plan, shard = build_job(choose_one_mode(chosen, python)).plan, None
    else:
        choice = choice_from(args, chosen.conditions)
        plan = choose_one_mode(chosen, python, choice.left_out).plan.without(choice.left_out)
        plan, shard = replace(plan, notes=(*plan.notes, *choice.notes)), args.shard
    others = [stage.name for stage in plan.stages if not stage.traits.lists]
    if shard and others:
        raise UsageError(
            f"--shard splits only stages that list their tests, not {others[0]}. Choose them with --stage."
        )
    return replace(plan, shard=shard, interpreter=python, image=image_of(plan, os.environ)), directory


def _run(args: argparse.Namespace, plan: JobPlan, directory: Path, **more: Any) -> int:
    # The plan takes the verdict's flags, so that a rerun and a later report go by them too.
    plan = replace(plan, verdict=plan.verdict | verdict_settings(args))
    if args.no_try_base:
        idle = () if args.base else ("--no-try-base has no effect without --base.",)
        plan = replace(plan, verdict=plan.verdict | {"try-base": False}, notes=(*plan.notes, *idle))
    job = jobs.JobRequest(plan, directory, args.out, args.history, args.deadline, **more)
    job = replace(job, url=repository_url(), base=base_named(directory, args.base) if args.base else None)
    return _finish(jobs.run(job, choose_display(scrubber(), args.verbose)), args.verbose)


def _finish(report: Report, verbose: bool = False) -> int:
    choose_display(scrubber()).say(final_summary(report, verbose))
    is_one_log = in_actions() or os.path.samestat(os.fstat(1), os.fstat(2))
    for problem in report.problems:
        if problem.severity == "unsound" and not is_one_log:
            print(f"rocm-ci: {one_line(problem.message, 1000)}", file=sys.stderr)
    return ExitCode.USAGE if report.misused else ExitCode.of(report.status)


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add, option = parser.add_argument, partial(add_option, parser)
    option("--history F", "an earlier result folder's history.json", Path)
    add_verdict_flags(parser)
    add_verbose(parser)
    option("--base COMMIT", "the commit that the change is built on, to compare failures and `paths` with")
    add(
        "--no-try-base",
        action="store_true",
        help="never run tests on the base; use the nearest stored result",
    )
    add("--deadline", metavar="EPOCH", type=float, help="stop and report at this time, in seconds since 1970")
    option("--out D", f"the result folder (default: {DEFAULT_OUT})", Path, default=DEFAULT_OUT)


def _interpreter(flag: str | None) -> str:
    """The project's Python. A link is never resolved, since its place says which packages it sees."""
    if flag:
        if not (found := shutil.which(flag)):
            raise UsageError(f"--python {flag}: there is no such program. Name the project's interpreter.")
        return str(Path(found).absolute())
    active = os.environ.get("VIRTUAL_ENV")
    if active and (found := shutil.which("python", path=Path(active, "bin"))):
        return found
    beside_pytest = Path(sys.executable).with_name("pytest").exists()
    return sys.executable if beside_pytest else shutil.which("python3") or sys.executable
