"""A stage of scripts: each file is one test, which passes if it exits with 0 and no test inside it failed."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.inner import INNER_KEYS, check_inside, warn_of_lit
from rocm_ci.frameworks.launcher import (
    LAUNCHER_KEY,
    Launcher,
    LaunchingExecutor,
    Steps,
    launcher_of,
    options_of,
    policy_of,
)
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
from rocm_ci.settings.shapes import TEXTS, Key, count
from rocm_ci.text import one_line

_KEYS = {
    **INNER_KEYS,
    "launcher": LAUNCHER_KEY,
    "skip-code": Key(count(1, 255), "A script that exits with this status is skipped."),
}
# Notes each rank's status. A launcher tells only the first that is not 0, and ends the other ranks for it,
# so one rank's skip would hide another's failure.
_RANK = 'skip=$1; shift; "$@"; status=$?; echo $status >> "$0" && [ $status = "$skip" ] || exit $status'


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
        launcher, skip = launcher_of(context.stage), context.stage.options.get("skip-code")
        (noted := self.test_dir.parent / "statuses").write_text("")
        ranks = [*launcher, "sh", "-c", _RANK, str(noted), str(skip)] if launcher else []
        process = self.launch([*ranks, *argv], env)
        while not process.finished():
            yield
        statuses = [process.status, *map(int, noted.read_text().split())]
        status = next((one for one in statuses if one is None or one not in (0, skip)), 0)
        signal = signal_name(status) if path.suffix == ".py" and not ranks else signal_behind(status or 0)
        output = self.output.text()
        raw = self.ending(output, "" if status == 0 else describe_status(status), signal)
        raw.reported.status = status
        if status == 0 and skip in statuses and not self.hang:
            raw.reported.outcome = "skipped"
            raw.reported.message = one_line(context.journal.scrub(output).rstrip().rpartition("\n")[2])
        check_inside(self, raw, order.planned.case.path, argv, context.directory)
        warn_of_lit(self, "")
        return raw


@contextmanager
def _foreground(context: StageContext, request: DebugRequest) -> Iterator[Foreground]:
    path = context.directory / request.test.id
    yield Foreground(
        [
            *launcher_of(context.stage),
            *request.under,
            *(_command(context, path) or [str(path)]),
            *request.args,
        ],
        request.env,
        context.directory,
    )


FRAMEWORK = Framework(
    name="scripts",
    title="scripts",
    ids="FILE",
    traits=Traits(lists=True),
    # Its files are the same on every card.
    guarantees=set(Guarantee) - {Guarantee.COMPARES_LISTINGS},
    key=Key(TEXTS, "Makes each file that these patterns match one test of this stage."),
    own_keys=_KEYS,
    build=lambda stage, own, _: replace(stage, paths=own.get("scripts"), options=options_of(own, _KEYS)),
    executor=ScriptsExecutor,
    foreground=_foreground,
)
