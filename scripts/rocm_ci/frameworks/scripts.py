"""A stage of scripts: each file is one test, which passes if it exits with 0."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.launcher import Launcher, LaunchingExecutor, Steps, policy_of
from rocm_ci.journal.records import Attempt
from rocm_ci.plan import Traits
from rocm_ci.processes.process import describe_status, signal_behind, signal_name
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import RawResult
from rocm_ci.runner.foreground import DebugRequest, Foreground
from rocm_ci.runner.framework import Framework, Guarantee
from rocm_ci.runner.selection import Listing
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Run
from rocm_ci.settings.shapes import TEXTS, Key


class ScriptsExecutor(LaunchingExecutor):
    def __init__(self, context: StageContext) -> None:
        cases = [Case((path, 0), path, reruns=context.stage.reruns or 0) for path in _find(context)]
        super().__init__(context, Listing(cases, policy_of(context, context.stage.timeout)))

    def launcher(self, number: int, slot: int) -> Launcher:
        return _ScriptWorker(self.context, number, slot)


def _find(context: StageContext) -> list[str]:
    directory, paths = context.directory, list[str]()
    for pattern in context.paths:
        matches = glob.glob(pattern, root_dir=directory, recursive=True)  # noqa: PTH207 - It may be absolute.
        files = sorted(os.path.normpath(path) for path in matches if not (directory / path).is_dir())
        if not files and not context.stage.allow_empty:
            raise UnsoundError(
                f"No file matches {pattern} in {directory}. Mend the stage's `scripts`, or set `allow-empty`."
            )
        paths += files
    return list(dict.fromkeys(paths))


def _command(context: StageContext, path: Path) -> list[str] | None:
    """None for a file that cannot be run."""
    if path.suffix == ".py":
        return [context.project.python, str(path), *context.stage.args]
    if os.access(path, os.X_OK):
        return [str(path), *context.stage.args]
    return ["bash", str(path), *context.stage.args] if path.suffix in (".sh", ".bash") else None


class _ScriptWorker(Launcher):
    def attempt(self, order: Run) -> Steps:
        context, env = self.context, self.environment()
        path = context.directory / order.planned.case.path
        if path.suffix == ".py":
            env.setdefault("PYTHONUNBUFFERED", "1")  # Or a crash would lose what it printed last.
        if not (argv := _command(context, path)):
            message = "The file is not executable. Use `chmod +x`, or `exclude` it."
            return RawResult(Attempt("error", message=message, never_ran=True), message, may_rerun=False)
        process = self.launch(argv, env)
        while not process.finished():
            yield
        status = process.status
        signal = signal_name(status) if path.suffix == ".py" else signal_behind(status or 0)
        raw = self.ending(self.output.text(), "" if status == 0 else describe_status(status), signal)
        raw.reported.status = status
        return raw


@contextmanager
def _foreground(context: StageContext, request: DebugRequest) -> Iterator[Foreground]:
    path = context.directory / request.test.id
    yield Foreground(
        [*request.under, *(_command(context, path) or [str(path)]), *request.args],
        request.env,
        context.directory,
    )


FRAMEWORK = Framework(
    name="scripts",
    title="scripts",
    ids="FILE",
    traits=Traits(lists=True),
    # Its files are the same on every card, and a script cannot skip.
    guarantees=set(Guarantee) - {Guarantee.COMPARES_LISTINGS, Guarantee.CONFIRMS_SKIPS},
    key=Key(TEXTS, "Makes each file that these patterns match one test of this stage."),
    build=lambda stage, own, _: replace(stage, paths=own.get("scripts")),
    executor=ScriptsExecutor,
    foreground=_foreground,
)
