"""A stage that is any shell command, such as CTest or torchrun, with the JUnit files that it writes."""

import time
from dataclasses import replace
from pathlib import Path

from rocm_ci.config.plan import Stage
from rocm_ci.environments.outputs import Outputs
from rocm_ci.environments.sanitizer import summary, take_reports
from rocm_ci.environments.shell import decisive_line
from rocm_ci.errors import UsageError
from rocm_ci.processes.commands import Completed, bash, run_command
from rocm_ci.results.importers.cases import ImportedTest
from rocm_ci.results.model import RED, Attempt
from rocm_ci.results.names import covering
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.programs import Program, signal_behind


def run(context: StageContext) -> None:
    stage = context.stage
    if not _is_wanted(stage, context):
        return
    if rule := context.skip and context.skip(stage.name):
        context.journal.attempt((stage.name, 0), Attempt("skipped", message=f"known issue: {rule}"))
        return
    program = Program(context, (stage.name, 0))
    ends = [time.monotonic()]
    for number in range((stage.reruns or 0) + 1):
        green = _attempt(stage, context, program, context.scratch / str(number))
        ends.append(time.monotonic())
        if green or context.stop.reason:
            break
    if gpus := len(context.leases[0].devices):
        context.journal.gpu_time(
            {"tests": gpus * (ends[1] - ends[0]), "retries": gpus * (ends[-1] - ends[1])}
        )


def _is_wanted(stage: Stage, context: StageContext) -> bool:
    """A command cannot list its tests, so a narrowed run starts it if it may hold one of them."""
    only = context.plan.only
    if not only or stage.name in only:
        return True
    if any(_is_named(known, only) for known in context.history.ids(context.plan.mode, stage.name)):
        return True
    others = [name for name in only if name.startswith(("//", "@")) or _is_pytest_id(name, context.directory)]
    return bool(stage.junit) and len(others) < len(only)


def _is_pytest_id(name: str, directory: Path) -> bool:
    path = name.partition("::")[0]
    return path.endswith(".py") or ("/" in path and (directory / path[:255]).is_dir())


def _is_named(test_id: str, only: tuple[str, ...]) -> bool:
    return covering(only)(test_id)


def _attempt(stage: Stage, context: StageContext, program: Program, folder: Path) -> bool:
    lease, files, reports = context.leases[0], folder / "files", folder / "reports"
    env = context.environment(lease, files, reports)
    outputs = Outputs(stage.junit, env, context.directory)
    started = time.time()
    done = run_command(
        bash(stage.command),
        env=env,
        stop=context.stop,
        cwd=context.directory,
        limit=stage.timeout and stage.timeout * context.project.time_factor,
        on_output=context.display.say,
        core_dumps=context.plan.core_dumps,
    )
    report = take_reports(reports)
    cases, faults = _read_cases(outputs)
    ending = _ending(done, report, faults, context.journal.scrub(done.output))
    ending = replace(ending, seconds=done.seconds, started=started, devices=tuple(map(str, lease.devices)))
    if context.plan.only and stage.name not in context.plan.only:
        if ending.outcome == "failed" and any(case.outcome in RED for case in cases):
            ending = replace(ending, outcome="passed", message="")  # The cases tell, and only some count.
        cases = [case for case in cases if _is_named(case.id, context.plan.only)]
    log = "\n".join(filter(None, [done.output, report, *faults]))
    return not program.record(ending, log, cases if stage.junit else None, files) or ending.conclusive


def _ending(done: Completed, report: str, faults: list[str], output: str) -> Attempt:
    signal = None if done.timed_out or done.stopped else signal_behind(done.status or 0)
    if report:
        return Attempt("crashed", signal=signal, message=summary(report), conclusive=True)
    if done.stopped:
        return Attempt("not-run", message="The command was cut short.")
    if done.timed_out:
        return Attempt("timeout", message=f"The command {done.ending}.")
    if signal:
        return Attempt("crashed", signal=signal, message=f"The command died of {signal}.")
    if faults:
        return Attempt("error", message=f"{faults[0]} The command {done.ending}.")
    if not done.ok:
        return Attempt("failed", message=f"The command {done.ending}: {decisive_line(output)}".rstrip(": "))
    return Attempt("passed")


def _read_cases(outputs: Outputs) -> tuple[list[ImportedTest], list[str]]:
    """The cases of the files that were written just now, and what is wrong with the others."""
    from rocm_ci.results.importers.junit import read_junit  # XML is slow to import.

    paths: dict[Path, None] = {}
    faults = []
    for pattern in outputs.patterns:
        written = outputs.written(pattern)
        paths |= dict.fromkeys(written)
        if not written:
            stale = " An earlier run left one, which does not count." if outputs.existed(pattern) else ""
            faults.append(f"No JUnit file that matches {pattern} was written.{stale}")
    cases = []
    for path in paths:
        try:
            cases += read_junit(path)
        except UsageError as error:
            faults.append(str(error))
    return cases, faults
