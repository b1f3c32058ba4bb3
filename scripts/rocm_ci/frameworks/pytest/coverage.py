"""Combines what pytest-cov measured in all of a job's workers, and judges the total."""

import select
import time
from collections.abc import Callable
from contextlib import closing

from rocm_ci.errors import CutShortError
from rocm_ci.frameworks.pytest.connection import Connection
from rocm_ci.frameworks.pytest.plugin.messages import Coverage
from rocm_ci.journal.records import CoverageDue
from rocm_ci.processes.commands import TICK, end_all
from rocm_ci.runner.context import StageContext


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
