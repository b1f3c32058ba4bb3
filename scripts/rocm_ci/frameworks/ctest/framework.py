"""Declares CTest to the config and the runner."""

import subprocess
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.binaries.executor import one_case
from rocm_ci.frameworks.ctest.cases import Expansion
from rocm_ci.frameworks.ctest.entries import Test
from rocm_ci.frameworks.ctest.executor import CTestExecutor
from rocm_ci.frameworks.ctest.suite import NO_TIMEOUT, Suite
from rocm_ci.frameworks.inner import INNER_KEYS
from rocm_ci.frameworks.launcher import options_of
from rocm_ci.plan import Traits
from rocm_ci.processes.commands import run_command
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.foreground import DebugRequest, Foreground
from rocm_ci.runner.framework import USUAL_KEYS, Framework, Guarantee
from rocm_ci.settings.shapes import BOOLEAN, LINE, Key

_KEYS = {
    "cases": Key(BOOLEAN, "Splits each CTest test that is a GoogleTest or Catch2 binary into its cases."),
    **INNER_KEYS,
}


def _list_now(context: StageContext, suite: Suite, folder: Path, env: dict[str, str]) -> list[Test]:
    def call(argv: list[str]) -> Generator[None, None, str]:
        yield
        return run_command(argv, env=env, stop=context.stop, cwd=context.directory).output

    def listed() -> Generator[None, None, None]:
        tests.extend((yield from suite.list_tests(folder, context.leases[0].cards, env, call)))

    tests: list[Test] = []
    list(listed())
    return tests


@contextmanager
def _foreground(context: StageContext, request: DebugRequest) -> Iterator[Foreground]:
    """Starts the test's own command, since CTest would keep the terminal from it."""
    suite, folder = Suite(context), request.folder / "ctest"

    tests = _list_now(context, suite, folder, request.env)
    test = next((one for one in tests if one.key == request.test.key and one.command), None)
    holders = (one for one in tests if not test and request.test.id.startswith(f"{one.key[0]}::"))
    holder = max(holders, key=lambda one: len(one.key[0]), default=None)
    binary = Expansion(context).binary_of(holder) if holder else None
    if not (test := holder if binary else test):
        raise UnsoundError(f"CTest has no program for {request.test.id}. Build it first.")

    def by_ctest(one: Test) -> list[str]:
        return suite.command(one, folder, context.leases[0].cards, request.env, TIMEOUT=NO_TIMEOUT)

    def fixtures(role: str) -> None:
        for one in test.providers(
            role, {name for it in test.group for name in it.values("FIXTURES_REQUIRED")}
        ):
            if one is not test:
                subprocess.run(by_ctest(one), env=request.env, cwd=context.directory)

    def ctest_passed_it(status: int) -> bool:
        from rocm_ci.journal.junit import read_junit  # Slow to import.

        return not status and junit.exists() and [case.outcome for case in read_junit(junit)] == ["passed"]

    def exited_well(status: int) -> bool:
        if test.values("PASS_REGULAR_EXPRESSION", "FAIL_REGULAR_EXPRESSION"):
            context.display.say("CTest judges this test by its output, so this does not count as a pass.")
            return False
        skipped = status == test.properties.get("SKIP_RETURN_CODE")
        return status >= 0 and not skipped and bool(status) == bool(test.properties.get("WILL_FAIL"))

    junit, output_decides = request.folder / "junit.xml", any("REGULAR_EXP" in key for key in test.properties)
    fixtures("FIXTURES_SETUP")
    try:
        if binary:
            yield one_case(binary, request)
        elif output_decides and not (request.under or request.args):
            argv = [*by_ctest(test), "--output-junit", str(junit)]
            yield Foreground(argv, request.env, context.directory, ctest_passed_it)
        else:
            argv = [*request.under, *test.command, *request.args]
            cwd = test.properties.get("WORKING_DIRECTORY")
            yield Foreground(argv, test.environment(request.env), Path(cwd or "."), exited_well)
    finally:
        fixtures("FIXTURES_CLEANUP")


FRAMEWORK = Framework(
    name="ctest",
    title="CTest",
    ids="NAME",
    traits=Traits(lists=True),
    guarantees=set(Guarantee),
    key=Key(LINE, "Makes this a CTest stage, with this build folder."),
    own_keys=_KEYS,
    heeds={*USUAL_KEYS, "import-timeout", "shorten-hangs"},
    build=lambda stage, own, _: replace(stage, paths=(own.get("ctest"),), options=options_of(own, _KEYS)),
    executor=CTestExecutor,
    foreground=_foreground,
)
