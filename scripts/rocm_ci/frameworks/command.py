"""A stage that is any shell command, such as CTest or torchrun, with the JUnit files that it writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rocm_ci.environments.outputs import Outputs
from rocm_ci.environments.sanitizer import all_output, take_reports
from rocm_ci.environments.shell import decisive_line
from rocm_ci.errors import UsageError
from rocm_ci.frameworks.ctest import console
from rocm_ci.frameworks.inner import warn_of_lit
from rocm_ci.frameworks.launcher import Launcher, LaunchingExecutor, Steps, policy_of
from rocm_ci.journal.imported import ImportedTest
from rocm_ci.journal.names import covering
from rocm_ci.journal.records import RED, Attempt, Matched
from rocm_ci.plan import Stage, Traits
from rocm_ci.processes.commands import Script, bash
from rocm_ci.processes.process import Process, describe_status, signal_behind
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Flood, Hang, RawResult
from rocm_ci.runner.foreground import DebugRequest, Foreground
from rocm_ci.runner.framework import Framework, Guarantee, Need
from rocm_ci.runner.health import healthy_leases
from rocm_ci.runner.loop import Runner
from rocm_ci.runner.selection import Listing
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Run
from rocm_ci.settings.shapes import SCRIPT, TEXTS, Key, Layers
from rocm_ci.words import WORTH_ADVICE, duration


def run(context: StageContext) -> None:
    if context.stage.name in context.plan.only:
        context.journal.write(Matched([context.stage.name]))
    if _is_wanted(context):
        # A slot on every card, so that it can move to another, and those that it leaves idle are counted.
        context.stage = replace(
            context.stage, workers=None if context.leases[0].devices else 1, workers_per_card=1
        )
        context.leases = healthy_leases(context)
        Runner(context, CommandExecutor(context)).run()


def _is_wanted(context: StageContext) -> bool:
    """Whether to start the command. It lists no tests, so --test starts it if it may hold one of them."""
    stage, only = context.stage, context.plan.only
    if (
        not only
        or stage.name in only
        or any(map(covering(only), context.history.of_stage(context.plan.mode, stage.name).tests))
    ):
        return True
    return bool(stage.junit) and not all(_is_of_another_kind(name, context.directory) for name in only)


def _is_of_another_kind(name: str, directory: Path) -> bool:
    path = name.partition("::")[0]
    return (
        name.startswith(("//", "@"))
        or path.endswith(".py")
        or ("/" in path and (directory / path[:255]).is_dir())
    )


class CommandExecutor(LaunchingExecutor):
    """The executor of a command stage. The whole command is its one case."""

    def __init__(self, context: StageContext) -> None:
        stage = context.stage
        case = Case((stage.name, 0), "", reruns=stage.reruns or 0)
        super().__init__(context, Listing([case], policy_of(context, stage.timeout or 0), programs=True))

    def launcher(self, number: int, slot: int) -> Launcher:
        return _CommandWorker(self.context, number, slot)


class _CommandWorker(Launcher):
    runs_a_suite = True

    def attempt(self, order: Run) -> Steps:
        context, stage, env = self.context, self.context.stage, self.environment()
        self._junit = Outputs(stage.junit, env, context.directory)
        self._script = Script(stage.command, self.test_dir.parent / "trace")
        process = self.launch(self._script.argv(), env)
        while not process.finished():
            if lines := self.output.new_lines():
                context.display.say(lines)
            yield
        warn_of_lit(self, stage.command)
        return self._ending(process)

    def interrupted(self) -> RawResult | None:
        return self._ending(self.process, cut_short=True) if self.process else None

    def _ending(self, process: Process, cut_short: bool = False) -> RawResult:
        context, output = self.context, self.output.text()
        if lines := self.output.new_lines(final=True):
            context.display.say(lines)
        remarks = all_output(self.reports) if process.status else ""
        raw = RawResult(Attempt("passed", self.waited), report=take_reports(self.reports), is_program=True)
        reported, how = raw.reported, describe_status(process.status)
        cases, errors = _read_cases(self._junit)
        if console.is_from_ctest(output):
            console.explain(cases, output)
            if self.planned and self.planned.number == 1 and self.waited >= WORTH_ADVICE:
                context.journal.note(
                    f"Stage {context.stage.name} calls CTest. As `ctest: BUILD_FOLDER`, its tests would run "
                    "on every GPU, with stacks for hangs and reruns of single tests."
                )
        if self.hang:
            output = _ended_by_us(self.hang, raw, output)
        elif cut_short:
            reported.outcome, reported.message = "not-run", "The command was cut short."
        elif signal := signal_behind(process.status or 0):
            reported.signal, raw.death = signal, f"The command died of {signal}."
        elif errors:
            reported.outcome, reported.message = "error", f"{errors[0]} The command {how}."
        elif process.status != 0:
            reported.outcome = "failed"
            line = decisive_line(context.journal.scrub(output))
            reported.message = f"The command {how}: {line}".rstrip(": ")
            reported.script_unfinished = self._script.stopped_early()
            # Without a rule that tolerates, it is red for the failure that stopped it, and needs no entry.
            if reported.script_unfinished and context.rules.may_tolerate:
                reported.phase = "unfinished"
                reported.message = f"The script stopped before its end. {reported.message}"
        reported.status = process.status
        if (only := context.plan.only) and context.stage.name not in only:
            if (
                reported.outcome == "failed"
                and not reported.phase
                and any(case.outcome in RED for case in cases)
            ):
                reported.outcome, reported.message = "passed", ""  # The cases tell, and only some count.
            cases = [case for case in cases if covering(only)(case.id)]
        raw.log = "\n".join(filter(None, [output, remarks or raw.report, *errors]))
        raw.cases = cases if context.stage.junit else None
        return raw


def _ended_by_us(hang: Hang, raw: RawResult, output: str) -> str:
    """Makes a flood or the time limit the result's cause, and returns its log."""
    if isinstance(hang, Flood):
        hang.end(raw, "")
        return f"{raw.death}\n{output}"
    raw.reported.seconds, raw.hang = hang.seconds, f"The command timed out after {duration(hang.seconds)}."
    return f"{output}\n--- stacks at the time limit ---\n{hang.stacks.text}\n"


def _read_cases(outputs: Outputs) -> tuple[list[ImportedTest], list[str]]:
    """The cases of the files that were written just now, and what is wrong with the others."""
    from rocm_ci.journal.junit import read_junit  # Slow to import, and a pytest stage needs none.

    paths: dict[Path, None] = {}
    errors = []
    for pattern in outputs.patterns:
        written = outputs.written(pattern)
        paths |= dict.fromkeys(written)
        if not written:
            stale = " An earlier run left one, which does not count." if outputs.existed(pattern) else ""
            errors.append(f"No JUnit file that matches {pattern} was written.{stale}")
    cases = []
    for path in paths:
        try:
            cases += read_junit(path)
        except UsageError as error:
            errors.append(str(error))
    return cases, errors


def _build(stage: Stage, own: Layers, _: Layers) -> Stage:
    # A limit that was set for single tests would cut a whole command short.
    return replace(stage, command=own.get("run"), junit=own.get("junit", ()), timeout=own.get("timeout"))


@contextmanager
def _foreground(context: StageContext, request: DebugRequest) -> Iterator[Foreground]:
    if request.under or request.args:
        raise UsageError(
            f"Stage {context.stage.name} is one command, whose tests cannot be started singly. Use --shell."
        )
    junit = Outputs(context.stage.junit, request.env, context.directory)

    def passed(status: int) -> bool:
        """Where the test is a case of the command's JUnit files, they decide."""
        cases, errors = _read_cases(junit)
        own = {case.outcome for case in cases if case.id == request.test.id}
        if own or request.test.id != context.stage.name:
            return own == {"passed"} and (not status or any(case.outcome in RED for case in cases))
        return not (status or errors)

    yield Foreground(bash(context.stage.command), request.env, context.directory, passed)


FRAMEWORK = Framework(
    name="run",
    title="command",
    ids="STAGE, or CLASS::CASE from JUnit",
    traits=Traits(),
    guarantees={Guarantee.TOLERATES_SAFELY},
    key=Key(SCRIPT, "Makes this a command stage, with this shell script."),
    own_keys={"junit": Key(TEXTS, "Glob patterns for the JUnit files that the command writes.")},
    heeds={"timeout", "reruns"},
    needs={
        "timeout": Need(
            lambda stage: stage.timeout,
            "single tests. A command stage takes its limit from its own `timeout`",
        )
    },
    build=_build,
    executor=CommandExecutor,
    run=run,
    foreground=_foreground,
)
