"""Finds the CTest tests that are GoogleTest or Catch2 binaries, for a stage with `cases: true`."""

import mmap
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from rocm_ci.frameworks.binaries.dialect import Binary, Dialect
from rocm_ci.frameworks.catch2 import Catch2
from rocm_ci.frameworks.ctest.entries import Test
from rocm_ci.frameworks.gtest.framework import GoogleTest
from rocm_ci.frameworks.launcher import RANK_STARTERS
from rocm_ci.runner.context import StageContext

# What a binary holds if the framework is linked into it, or if it loads the framework's library.
_MARKS: dict[type[GoogleTest | Catch2], tuple[bytes, ...]] = {
    GoogleTest: (b"gtest_list_tests", b"_ZN7testing8internal23MakeAndRegisterTestInfo", b"libgtest"),
    Catch2: (b"Catch2 v", b"_ZN5Catch7AutoReg", b"libCatch2"),
}
_ONE_CASE = re.compile(r"--gtest_filter=[^*?:-]+")
# These judge the output or the status of the whole program.
_JUDGES = ("WILL_FAIL", "PASS_REGULAR_EXPRESSION", "FAIL_REGULAR_EXPRESSION", "SKIP_REGULAR_EXPRESSION")


class Expansion:
    """The binaries behind a stage's tests. Cards that list a test alike share its binary."""

    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._dialects: dict[type[Dialect], Dialect] = {}
        self._binaries: dict[tuple[str, ...], Binary] = {}
        self._kind_of = cache(_kind_of)
        self._reasons: set[str] = set()

    def binary_of(self, test: Test) -> Binary | None:
        """None if CTest is to run the test whole."""
        if not self._context.stage.options.get("cases") or test.properties.get("DISABLED"):
            return None
        folder, command = Path(test.properties.get("WORKING_DIRECTORY", ".")), test.command
        words = command if command and RANK_STARTERS.search(command[0]) else command[:1]
        end = next((end for end, word in enumerate(words, 1) if self._kind_of(folder / word)), 0)
        kind = self._kind_of(folder / command[end - 1]) if end else None
        if not kind or _names_one_case(test, command[end:], kind):
            return None
        if why := _obstacle(test):
            self.note_whole(test, why)
            return None
        if kind not in self._dialects:
            self._dialects[kind] = kind(self._context)
        if isinstance(dialect := self._dialects[kind], GoogleTest):
            dialect.kept.update(test.environment({}))
        binary = Binary(
            test.key[0],
            dialect,
            [*command[: end - 1], str(folder / command[end - 1])],
            command[end:],
            folder,
            lambda env: test.environment(env) | test.resource_variables(len(self._context.leases[0].devices)),
            test.properties.get("TIMEOUT"),
        )
        return self._binaries.setdefault((test.key[0], *command), binary)

    def note_whole(self, test: Test, why: str) -> None:
        """Says why a test is not split into its cases, once for each reason."""
        if why not in self._reasons:
            self._reasons.add(why)
            self._context.journal.note(
                f"In the stage `{self._context.stage.name}`, CTest tests such as {test.key[0]} run whole "
                f"despite `cases: true`, because {why}."
            )


def _kind_of(program: Path) -> type[GoogleTest | Catch2] | None:
    with (
        suppress(OSError, ValueError),
        program.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[:4] == b"\x7fELF":
            return next(
                (kind for kind, marks in _MARKS.items() if any(data.find(it) > 0 for it in marks)), None
            )
    return None


def _names_one_case(test: Test, args: list[str], kind: type[Dialect]) -> bool:
    """Whether it is one of the tests that CMake's own discovery makes, one for each case."""
    if kind is GoogleTest:
        return any(map(_ONE_CASE.fullmatch, args))
    name = args[0].replace("\\", "") if args else ""
    return bool(name) and name in test.key[0] and not re.search(r"^-|(?<!\\)[\[*,]", args[0])


def _obstacle(test: Test) -> str:
    if judge := next((name for name in _JUDGES if test.properties.get(name)), None):
        return f"their {judge} judges the whole program"
    if test.is_fixture or test.chain[1:]:
        return "other tests must run before or after all their cases"
    folder = Path(test.properties.get("WORKING_DIRECTORY", "."))
    if not all((folder / name).exists() for name in test.values("REQUIRED_FILES")):
        return "one of their REQUIRED_FILES is missing"
    if test.key[1] or not test.is_whole:
        return "only CTest can tell how to run them"
    return ""
