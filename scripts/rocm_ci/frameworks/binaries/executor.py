"""A stage that is a set of test binaries of one framework: finding them, and starting their workers."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from rocm_ci.errors import UsageError
from rocm_ci.frameworks.binaries.dialect import Binary, Dialect
from rocm_ci.frameworks.binaries.worker import BinaryWorker, KnownLists, Listed
from rocm_ci.frameworks.launcher import LAUNCHER_KEY, CardListings, launcher_of
from rocm_ci.journal.records import Attempt
from rocm_ci.plan import Stage, Traits
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Executor, ListingSummary, Worker
from rocm_ci.runner.foreground import DebugRequest, Foreground
from rocm_ci.runner.framework import USUAL_KEYS, Framework, Guarantee
from rocm_ci.runner.selection import Listing, Unlisted
from rocm_ci.scheduling.messages import Policy
from rocm_ci.settings.shapes import TEXTS, Key, Layers

_IMPORT_TIMEOUT = 600.0
_NO_PROGRAM = re.compile(r"\.(so(\.[\d.]+)?|o|co|hsaco|debug)$")


class BinaryExecutor(Executor):
    def __init__(self, context: StageContext, dialect: Dialect) -> None:
        self.context, self.known, stage = context, KnownLists(context), context.stage
        self.listings: CardListings[Listed] = CardListings()
        self.unusable: list[Unlisted] = []  # Patterns that match no program, and programs that cannot start.
        self.binaries = [
            Binary(
                path,
                dialect,
                [*launcher_of(stage), str(context.directory / path)],
                stage.args,
                context.directory,
            )
            for path in self._find()
        ]
        self._numbers = count()

    @property
    def overhead_limit(self) -> float:
        seconds = self.context.stage.import_timeout
        return (
            (_IMPORT_TIMEOUT if seconds is None else seconds) or math.inf
        ) * self.context.project.time_factor

    def start(self, slot: int, is_replacement: bool) -> Worker:
        return _Worker(self, next(self._numbers), slot)

    def _find(self) -> list[str]:
        directory, found = self.context.directory, set[str]()
        for pattern in self.context.paths:
            paths = map(os.path.normpath, glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207
            files = sorted(path for path in paths if (directory / path).is_file())
            programs = [path for path in files if os.access(directory / path, os.X_OK)]
            found.update(programs)
            stripped = [path for path in files if path not in programs and _is_program(directory / path)]
            for path in stripped:
                self._add_unusable(path, f"{path} is not executable. Use `chmod +x`, or `exclude` it.")
            if not programs and not stripped and (files or not self.context.stage.allow_empty):
                self._add_unusable(
                    pattern, f"No program matches {pattern}. Build it first, or correct the pattern."
                )
        return sorted(found)

    def _add_unusable(self, name: str, message: str) -> None:
        self.unusable.append(Unlisted(name, name, Attempt("error", phase="import", message=message), message))


def _is_program(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF" and not _NO_PROGRAM.search(path.name)


class _Worker(BinaryWorker):
    def __init__(self, executor: BinaryExecutor, number: int, slot: int) -> None:
        super().__init__(executor.context, number, slot, executor.known)
        self._executor = executor
        self.opening = self._sum_up()

    def _sum_up(self) -> Iterator[ListingSummary | None]:
        self._listed = yield from self._executor.listings.of(self, self.list_cases(self._executor.binaries))
        self.take(self._listed)
        yield ListingSummary(self._listed.size, self._listed.digest, self._unlisted())

    def dismiss(self) -> None:
        super().dismiss()
        self._executor.listings.forget(self)

    def _unlisted(self) -> list[Unlisted]:
        return [*self._executor.unusable, *self._listed.unlisted]

    def list_tests(self) -> Listing:
        stage = self.context.stage
        limits = self.context.limits(None, stage.timeout)
        policy = Policy(limits, stage.isolate, prefetches=False, stand_by=False, batches=True)
        return Listing(list(self._executor.known.cases_of(self._listed)), policy, self._unlisted())


def one_case(binary: Binary, request: DebugRequest) -> Foreground:
    """For `rocm-ci debug`. Under a launcher, the debugger goes around each rank."""
    report, name = request.folder / "report.xml", request.test.id.removeprefix(binary.name).removeprefix("::")
    binary = replace(binary, program=[*binary.program[:-1], *request.under, binary.program[-1]])
    argv = binary.dialect.command_for(binary, name, report) if name else [*binary.program, *binary.args]

    def passed(status: int) -> bool:
        from rocm_ci.journal.junit import read_junit  # Slow to import.

        return not status and report.exists() and any(case.outcome == "passed" for case in read_junit(report))

    return Foreground(
        [*argv, *request.args],
        binary.dialect.environment(binary.environment(request.env)),
        binary.cwd,
        passed,
    )


def declare(name: str, title: str, ids: str, dialect: Callable[[StageContext], Dialect]) -> Framework:
    """The framework whose stages name binaries of this dialect."""

    def build(stage: Stage, own: Layers, _: Layers) -> Stage:
        return replace(
            stage,
            paths=own.get(name),
            options={"launcher": own.get("launcher")} if own.get("launcher") else {},
        )

    @contextmanager
    def foreground(context: StageContext, request: DebugRequest) -> Iterator[Foreground]:
        binaries = BinaryExecutor(context, dialect(context)).binaries
        holders = (one for one in binaries if f"{request.test.id}::".startswith(f"{one.name}::"))
        if not (binary := next(holders, None)):
            raise UsageError(
                f"stage {context.stage.name} has no program for {request.test.id}. Build it first."
            )
        yield one_case(binary, request)

    return Framework(
        name=name,
        title=title,
        ids=ids,
        traits=Traits(lists=True),
        guarantees=set(Guarantee),
        key=Key(TEXTS, f"Makes this a {title} stage, with the binaries that these patterns match."),
        own_keys={"launcher": LAUNCHER_KEY},
        heeds={*USUAL_KEYS, "isolate", "import-timeout", "shorten-hangs"},
        build=build,
        executor=lambda context: BinaryExecutor(context, dialect(context)),
        foreground=foreground,
    )
