"""The tests of a build folder, with what ties them together, and the calls of CTest that list or run them."""

import argparse
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from rocm_ci.errors import UnsoundError
from rocm_ci.journal.records import TestKey
from rocm_ci.runner.context import StageContext
from rocm_ci.terms import VISIBILITY
from rocm_ci.text import clip

NO_TIMEOUT = 10_000_000  # CTest's own stand-in for none.
# Tests that are discovered at test time are kept in a file of the build, so the first card would list for
# all. This gives each card its own file. Cards take turns at one binary, since they share its other files.
_OWN_DISCOVERY = r"""
macro(include name)
  set(_rocm_ci_text "")
  if(EXISTS "${name}" AND NOT IS_DIRECTORY "${name}")
    file(READ "${name}" _rocm_ci_text)
  endif()
  if(_rocm_ci_text MATCHES "NOT \"([^\"]+_tests[^\"/]*[.]cmake)\" IS_NEWER_THAN")
    set(_rocm_ci_shared "${CMAKE_MATCH_1}")
    string(MD5 _rocm_ci_hash "${_rocm_ci_shared}")
    set(_rocm_ci_own "${_rocm_ci_folder}/${_rocm_ci_hash}.cmake")
    if(NOT EXISTS "${_rocm_ci_own}")
      file(LOCK "${_rocm_ci_folder}/../${_rocm_ci_hash}" TIMEOUT 60 RESULT_VARIABLE _rocm_ci_locked)
    endif()
    string(REPLACE "${_rocm_ci_shared}" "${_rocm_ci_own}" _rocm_ci_text "${_rocm_ci_text}")
    cmake_language(EVAL CODE "${_rocm_ci_text}")
    file(LOCK "${_rocm_ci_folder}/../${_rocm_ci_hash}" RELEASE)
  else()
    string(FIND "${_rocm_ci_text}" "${_rocm_ci_shared}" _rocm_ci_at)
    if(_rocm_ci_shared AND _rocm_ci_at GREATER -1)
      string(REPLACE "${_rocm_ci_shared}" "${_rocm_ci_own}" _rocm_ci_text "${_rocm_ci_text}")
      cmake_language(EVAL CODE "${_rocm_ci_text}")
    else()
      _include("${name}" ${ARGN})
    endif()
  endif()
endmacro()
"""

Call = Callable[[list[str]], Generator[None, None, str]]  # Runs a command to its end, and gives its output.


@dataclass(eq=False)
class Test:
    key: TestKey
    number: int  # Its place in the unfiltered list, which `-I` takes.
    properties: dict[str, Any]
    command: list[str] = field(default_factory=list)  # Empty if its program is not built.
    group: list["Test"] = field(default_factory=list)  # All that fixtures or DEPENDS tie it to, in order.

    def values(self, *names: str) -> list[str]:
        return [value for name in names for value in self.properties.get(name, ())]

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """What CTest would give it, but that the lease stays."""
        own = {
            **env,
            **{name: value for name, _, value in (one.partition("=") for one in self.values("ENVIRONMENT"))},
        }
        before = dict(own)
        for name, _, edit in (one.partition("=") for one in self.values("ENVIRONMENT_MODIFICATION")):
            how, _, value = edit.partition(":")
            if how in ("unset", "reset"):
                own.pop(name, None)
                own |= {name: before[name]} if how == "reset" and name in before else {}
            else:
                parts = (
                    [value]
                    if how == "set"
                    else [own.get(name, ""), value][:: -1 if how.endswith("prepend") else 1]
                )
                own[name] = {"path": ":", "cmake": ";"}.get(how.partition("_")[0], "").join(
                    filter(None, parts)
                )
        return {name: value for name, value in own.items() if name not in VISIBILITY} | {
            name: env[name] for name in VISIBILITY if name in env
        }

    def providers(self, role: str, fixtures: Iterable[str]) -> list["Test"]:
        """The tests that set up, or clean up, any of these fixtures."""
        wanted = set(fixtures)
        return [test for test in self.group if wanted.intersection(test.values(role))] if wanted else []


class _Claim(NamedTuple):
    names: frozenset[str | TestKey]
    serial: bool


class Locks:
    """RESOURCE_LOCK and RUN_SERIAL, which CTest keeps only within one call.

    First come, first served. A worker claims all that its group needs at once, so none can deadlock.
    """

    def __init__(self) -> None:
        self._claims: dict[int, _Claim] = {}  # By worker, held or awaited, oldest first.

    def claim(self, worker: int, group: Sequence[Test]) -> None:
        names = [name for test in group for name in test.values("RESOURCE_LOCK")]
        serial = any(test.properties.get("RUN_SERIAL") for test in group)
        self._claims[worker] = _Claim(frozenset([group[0].key, *names]), serial)

    def is_granted(self, worker: int) -> bool:
        own = self._claims[worker]
        earlier = list(self._claims.values())[: list(self._claims).index(worker)]
        return not any(own.serial or other.serial or own.names & other.names for other in earlier)

    def release(self, worker: int) -> None:
        self._claims.pop(worker, None)


def quoted(text: object) -> str:
    """An argument that CMake takes literally."""
    return f"[=====[{text}]=====]"


class Suite:
    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._build = context.directory / context.paths[0]
        if not (self._build / "CTestTestfile.cmake").is_file():
            raise UnsoundError(
                f"{self._build} has no CTestTestfile.cmake. Give `ctest` the build folder of a project "
                "that calls enable_testing(), and configure it in `build`."
            )
        options = _options(context.stage.args)
        self.timeout: float | None = options.timeout
        self._config = ["-C", options.config] if options.config else []
        self.run_args = [*self._config, *(["--repeat", options.repeat] if options.repeat else [])]
        self.run_args += ["--repeat-until-fail", options.until_fail] if options.until_fail else []

    def command(self, folder: Path, cards: frozenset[str], overrides: str = "") -> list[str]:
        """Calls CTest in a folder of our own, since calls in one folder share their temporary files."""
        discovered = self._context.scratch / "discovered" / f"{zlib.crc32(repr(sorted(cards)).encode()):x}"
        for one in (folder, discovered):
            one.mkdir(parents=True, exist_ok=True)
        text = f"set(_rocm_ci_folder {quoted(discovered)}){_OWN_DISCOVERY}subdirs({quoted(self._build)})\n"
        (folder / "CTestTestfile.cmake").write_text(text + overrides, "utf-8")
        return ["ctest", "--test-dir", str(folder)]

    def list_tests(
        self, folder: Path, cards: frozenset[str], call: Call
    ) -> Generator[None, None, list[Test]]:
        """The tests that the stage's `args` select on these cards. It yields whenever it must wait."""
        numbers, seen = defaultdict[str, list[tuple[int, int]]](list), Counter[str]()
        command = self.command(folder, cards)
        everything = selected = yield from _list([*command, *self._config], folder, call)
        for number, entry in enumerate(everything, 1):
            numbers[_identity(entry)].append((number, seen[entry["name"]]))
            seen[entry["name"]] += 1
        custom = self._build / "CTestCustom.cmake"  # It may name tests to ignore.
        if custom.is_file():
            (folder / custom.name).write_text(f"include({quoted(custom)})\n", "utf-8")
        if self._context.stage.args or custom.is_file():
            selected = yield from _list([*command, *self._context.stage.args], folder, call)
        tests = []
        for entry in selected:
            if not numbers[_identity(entry)]:
                raise UnsoundError(f"CTest lists {entry['name']} only with the stage's `args`.")
            number, occurrence = numbers[_identity(entry)].pop(0)
            tests.append(
                Test((entry["name"], occurrence), number, _properties(entry), entry.get("command", []))
            )
        return _in_groups(tests)


def _list(argv: list[str], folder: Path, call: Call) -> Generator[None, None, list[dict[str, Any]]]:
    file = folder / "tests.json"  # Captured output would be clipped.
    output = yield from call(["sh", "-c", 'exec "$@" > "$0"', str(file), *argv, "--show-only=json-v1"])
    text = file.read_text("utf-8", "replace")
    try:  # The project's CMake files may print before it.
        return list(json.JSONDecoder().raw_decode(text, f"\n{text}".index("\n{\n"))[0]["tests"])
    except (ValueError, KeyError) as error:
        raise UnsoundError(f"ctest printed no list of tests: {clip(text + output, 2000)}") from error


def _options(args: Iterable[str]) -> argparse.Namespace:
    """The arguments that say how a test runs. The others only select."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-C", "--build-config", dest="config")
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--repeat")
    parser.add_argument("--repeat-until-fail", dest="until_fail")
    parser.add_argument("--test-dir", "--preset", "--rerun-failed", dest="refused", nargs="?", const=True)
    try:
        options = parser.parse_known_args(list(args))[0]
    except argparse.ArgumentError as error:
        raise UnsoundError(f"The stage's `args` are wrong: {error}.") from error
    if options.refused:
        raise UnsoundError("A `ctest` stage takes no --test-dir, --preset or --rerun-failed. Use -L or -R.")
    return options


def _properties(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {one["name"]: one["value"] for one in entry.get("properties", ())}


def _identity(entry: Mapping[str, Any]) -> str:
    """Tells namesakes apart. DEPENDS is no part of it, since fixtures add to it as the selection has it."""
    return repr((entry["name"], entry.get("command"), {**_properties(entry), "DEPENDS": None}))


def _in_groups(tests: list[Test]) -> list[Test]:
    """Sets each test's group, and returns the tests with each group together and in a valid order."""
    by_name, by_fixture = defaultdict[str, list[Test]](list), dict[str, Test]()
    for test in tests:
        test.group = [test]
        by_name[test.key[0]].append(test)
    # CTest gives the order of fixtures as DEPENDS too.
    before = {test: [one for name in test.values("DEPENDS") for one in by_name[name]] for test in tests}
    for test in tests:
        fixtures = test.values("FIXTURES_SETUP", "FIXTURES_REQUIRED", "FIXTURES_CLEANUP")
        for other in [*before[test], *(by_fixture.setdefault(name, test) for name in fixtures)]:
            if other.group is not test.group:
                small, large = sorted((test.group, other.group), key=len)
                large += small
                for member in small:
                    member.group = large
    ordered: list[Test] = []
    for group in {id(test.group): test.group for test in tests}.values():
        group.sort(key=lambda test: test.number)
        try:
            group[:] = TopologicalSorter({test: before[test] for test in group}).static_order()
        except CycleError as error:
            raise UnsoundError(f"The tests around {group[0].key[0]} depend on each other.") from error
        ordered += group
    return ordered
