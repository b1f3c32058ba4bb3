"""One coverage figure for the whole job, from the data of all its workers."""

import time
from typing import Any

from rocm_ci.processes.commands import TICK
from rocm_ci.runner.context import StageContext
from rocm_ci.stages.pytest.crew import Crew
from rocm_ci.stages.pytest.settings import Settings
from rocm_ci.stages.pytest.workers import Launcher


def report(context: StageContext, judge: bool) -> None:
    journal = context.journal
    files = [str(path) for path in context.facts.coverage_files if path.exists()]
    figure, output = _combine(context, files)
    if figure is None:
        journal.problem("pytest-cov could not combine the workers' data.", log=output)
        return
    context.display.say(figure["table"])
    if lost := len(context.facts.coverage_files) - len(files):
        journal.notice(f"Coverage lacks what {lost} of the workers ran, since they did not end normally.")
    if figure["total"] is None:
        return
    verdict = f"Coverage is {figure['total']:.2f}%"
    if not judge:
        journal.notice(f"{verdict} for this part of the tests, on which --cov-fail-under is not judged.")
    elif figure["too_low"]:
        journal.problem(f"{verdict}, below --cov-fail-under={figure['required']:g}.", log=figure["table"])
    else:
        journal.notice(f"{verdict}.")


def _combine(context: StageContext, files: list[str]) -> tuple[dict[str, Any] | None, str]:
    said: dict[str, dict[str, Any]] = {}
    crew = Crew()
    worker = Launcher(context).launch(0, coverage_files=files)
    crew.add(worker)
    deadline = time.monotonic() + Settings(context).import_limit * 10
    try:
        while not worker.link.hung_up and time.monotonic() < deadline and not context.stop.reason:
            crew.listen(TICK, lambda _, kind, fields: said.update({kind: fields}))
        return said.get("coverage"), worker.link.output.text()
    finally:
        crew.disband()
