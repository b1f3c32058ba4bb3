"""Declares GoogleTest to the config and the runner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rocm_ci.frameworks.gtest.executor import GoogleTestExecutor
from rocm_ci.frameworks.gtest.suite import Suite
from rocm_ci.plan import Traits
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.foreground import DebugRequest, Foreground
from rocm_ci.runner.framework import USUAL_KEYS, Framework, Guarantee
from rocm_ci.scheduling.cases import Case
from rocm_ci.settings.shapes import TEXTS, Key


@contextmanager
def _foreground(context: StageContext, request: DebugRequest) -> Iterator[Foreground]:
    suite, test, report = Suite(context), request.test, request.folder / "report.xml"
    binary = next((one for one in suite.binaries if test.id.startswith(f"{one}::")), test.id)
    argv = (
        suite.run_command([Case(test.key, binary)])
        if binary != test.id
        else [str(context.directory / binary)]
    )

    def passed(status: int) -> bool:
        from rocm_ci.journal.junit import read_junit  # Slow to import.

        return not status and report.exists() and any(case.outcome == "passed" for case in read_junit(report))

    argv = [*request.under, *argv, f"--gtest_output=xml:{report}", *request.args]
    yield Foreground(argv, suite.adjust(request.env, preload=False), context.directory, passed)


FRAMEWORK = Framework(
    name="gtest",
    title="GoogleTest",
    ids="BINARY::SUITE.CASE",
    traits=Traits(lists=True),
    guarantees=set(Guarantee),
    key=Key(TEXTS, "Makes this a GoogleTest stage, with the binaries that these patterns match."),
    heeds={*USUAL_KEYS, "isolate", "import-timeout", "shorten-hangs"},
    build=lambda stage, own, _: replace(stage, paths=own.get("gtest")),
    executor=GoogleTestExecutor,
    foreground=_foreground,
)
