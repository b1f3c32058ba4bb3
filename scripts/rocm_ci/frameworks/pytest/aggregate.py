"""The supervisor's end of the sessions that run no test: a stage's controller, and pytest-cov's total."""

import select
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from rocm_ci.errors import CutShortError
from rocm_ci.frameworks.pytest.connection import Connection
from rocm_ci.frameworks.pytest.plugin import messages
from rocm_ci.frameworks.pytest.plugin.messages import Coverage
from rocm_ci.frameworks.pytest.suite import Suite
from rocm_ci.journal.records import FAILURES, CoverageDue
from rocm_ci.processes.commands import TICK, end_all
from rocm_ci.processes.process import describe_status
from rocm_ci.processes.stacks import StackDump
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import RawResult
from rocm_ci.runner.selection import Unlisted
from rocm_ci.scheduling.cases import Case

_WHEN_CANCELLED = 3.0  # Seconds to write its files in.


class Controller:
    """It is started only when a worker asks for it, so a suite whose plugins need none pays for none."""

    def __init__(self, context: StageContext, suite: Suite, start: Callable[[], Connection]) -> None:
        self.variables: dict[str, str | None] = {}  # What it has set or removed, for workers to inherit.
        self._context, self._suite, self._start = context, suite, start
        self._connection: Connection | None = None
        self._failed = self._over = False
        self._asked: dict[str, float] = {}  # By worker, when it asked for its input.
        self._inputs: dict[str, str] = {}
        self._selected = self._heard = 0

    def input_for(self, worker: str) -> str | None:
        """The worker's input, once it is there. It is empty if the controller has failed."""
        if self._connection is None:
            self._context.note_gpu_use()
            self._connection = self._start()
        if worker not in self._asked:
            self._asked[worker] = time.monotonic()
            self._send(messages.NodeUp(worker))
        self.pump()
        if worker not in self._inputs and time.monotonic() > self._asked[worker] + self._suite.import_limit:
            self._give_up()
        return self._inputs.get(worker, "" if self._failed else None)

    def worker_ended(self, worker: str, output: str) -> None:
        if worker in self._asked:
            self._send(messages.NodeDown(worker, output))

    def selected(self, cases: Sequence[Case], unlisted: Sequence[Unlisted]) -> None:
        self._suite.selected += cases
        if self._connection:
            self._selected += len(cases)
            files = [
                (
                    one.id,
                    "failed" if one.attempt.outcome in FAILURES else "skipped",
                    one.log or one.attempt.message,
                )
                for one in unlisted
            ]
            self._send(messages.Collection([case.key[0] for case in cases], files))

    def settled(self, case: Case, results: Sequence[RawResult]) -> None:
        self._heard += 1
        for raw in results if self._connection else ():
            reported, place = raw.reported, (case.key[0].partition("::")[0], case.line)
            failure = f"{reported.message}\n{raw.log}{raw.report}" if reported.outcome in FAILURES else ""
            self._send(
                messages.Attempted(
                    case.key[0], place, raw.reports, failure, reported.seconds, raw is results[-1]
                )
            )

    def pump(self) -> None:
        if not self._connection or self._failed:
            return
        ended = self._connection.process.finished()
        self._connection.flush()
        for message in self._connection.receive():
            if isinstance(message, messages.Input):
                if not self._inputs:  # The workers have waited, so whoever opened a GPU meanwhile was it.
                    self._context.note_gpu_use(counts=False)
                self._inputs[message.name] = message.data
                self.variables = message.variables
            elif isinstance(message, messages.Note) and self._suite.is_news(message.text):
                self._context.journal.note(message.text)
        if ended and (self._connection.status or not self._over):
            self._fail(describe_status(self._connection.status))

    def finish(self) -> None:
        """Lets plugins write their files, after the last worker has ended."""
        connection, context = self._connection, self._context
        if connection is None:
            return
        context.note_gpu_use()
        collected = sum(len(file.ids) for file in (self._suite.files or {}).values())
        self._send(messages.Over(self._heard < self._selected, whole=self._heard >= collected))
        self._over, since, unsent = True, time.monotonic(), connection.unsent
        while not self._failed and not connection.process.finished():
            time.sleep(0.003)
            self.pump()
            if connection.unsent < unsent and not context.stop.reason:
                since, unsent = time.monotonic(), connection.unsent
            if time.monotonic() > since + (
                _WHEN_CANCELLED if context.stop.reason else self._suite.import_limit
            ):
                self._give_up()
        self.pump()
        context.note_gpu_use(counts=False)
        if not self._failed and (text := connection.output.text().strip()):
            context.display.say(text)
        end_all([connection.process])
        connection.close()

    def _send(self, message: tuple[object, ...]) -> None:
        if self._connection and not self._failed:
            self._connection.send(message)

    def _give_up(self) -> None:
        if self._connection and not self._failed:
            stacks = StackDump(None if self._context.stop.reason else self._connection.process.pid)
            while not stacks.done:
                time.sleep(TICK)
            self._connection.process.kill()
            self._fail("did not answer within the import-timeout", stacks.text)

    def _fail(self, how: str, stacks: str = "") -> None:
        assert self._connection
        self._failed = True
        if not self._context.stop.reason:
            log = f"{stacks}\n{self._connection.output.text()}".strip()
            message = f"The controller session, in which plugins hear the whole run, {how}."
            self._context.journal.problem(
                "worker", f"{message} No result is lost, but their files may be.", log=log
            )


def report_coverage(context: StageContext, start: Callable[[list[str]], Connection], limit: float) -> None:
    """Gives one figure for the whole job, from all its workers' data. `start` begins the combining."""
    journal = context.journal
    # A worker that died has left its data under the name that it measured into.
    files = [
        str(one)
        for path in context.pytest.coverage_files
        for one in path.parent.glob(f"{path.name}*")
        if not one.name.endswith("-journal")
    ]
    figure, output = _combine(context, start(files), limit)
    if context.stop.reason:
        raise CutShortError(f"The run was cut short: {context.stop.reason}.")
    journal.write(CoverageDue(False))
    if figure is None:
        journal.problem("coverage", "pytest-cov could not combine the workers' data.", log=output)
        return
    context.display.say(figure.table)
    if figure.total is None:
        return
    verdict = f"Coverage is {figure.total:.2f}%"
    if not context.pytest.judges_coverage:
        journal.note(f"{verdict} for this part of the tests, on which --cov-fail-under is not judged.")
        if figure.required and not journal.execution.continues:
            journal.warn("--cov-fail-under was not judged, since no one job ran all of the tests.")
    elif figure.too_low:
        journal.problem(
            "coverage", f"{verdict}, below --cov-fail-under={figure.required:g}.", log=figure.table
        )
    else:
        journal.note(f"{verdict}.")


def _combine(context: StageContext, connection: Connection, limit: float) -> tuple[Coverage | None, str]:
    """Waits for the session's figure. Returns its output too."""
    deadline, figure = time.monotonic() + limit, None
    with closing(connection):
        poll = select.poll()
        poll.register(connection.socket, select.POLLIN)
        while not connection.hung_up and time.monotonic() < deadline and not context.stop.reason:
            poll.poll(TICK * 1000)
            connection.flush()
            for message in connection.receive():
                figure = message if isinstance(message, Coverage) else figure
        end_all([connection.process])
        return figure, connection.output.text()
