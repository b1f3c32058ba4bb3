"""The tests of a build folder, with what ties them together, and the calls of CTest that list or run them."""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from rocm_ci.errors import UnsoundError
from rocm_ci.journal.records import TestKey
from rocm_ci.processes.commands import run_command
from rocm_ci.runner.context import StageContext
from rocm_ci.text import clip

_LISTING_LIMIT = 600.0


@dataclass(eq=False)
class Test:
    key: TestKey
    number: int  # Its place in the unfiltered list, which `-I` takes.
    properties: dict[str, Any]
    group: list["Test"] = field(default_factory=list)  # All that fixtures or DEPENDS tie it to, in order.

    def values(self, *names: str) -> list[str]:
        return [value for name in names for value in self.properties.get(name, ())]

    def providers(self, role: str, fixtures: Iterable[str]) -> list["Test"]:
        """The tests that set up, or clean up, any of these fixtures."""
        wanted = set(fixtures)
        return [test for test in self.group if wanted.intersection(test.values(role))] if wanted else []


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
        self.tests = _in_groups(self._selected())

    def command(self, folder: Path, overrides: str = "") -> list[str]:
        """Calls CTest in a folder of our own, since calls in one folder share their temporary files."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "CTestTestfile.cmake").write_text(f"subdirs({quoted(self._build)})\n{overrides}", "utf-8")
        return ["ctest", "--test-dir", str(folder)]

    def _selected(self) -> list[Test]:
        folder, numbers = self._context.scratch / "listing", defaultdict[str, list[tuple[int, int]]](list)
        everything, seen = self._list(folder, self._config), Counter[str]()
        for number, entry in enumerate(everything, 1):
            numbers[_identity(entry)].append((number, seen[entry["name"]]))
            seen[entry["name"]] += 1
        custom = self._build / "CTestCustom.cmake"  # It may name tests to ignore.
        if custom.is_file():
            (folder / custom.name).write_text(f"include({quoted(custom)})\n", "utf-8")
        args, tests = list(self._context.stage.args), []
        for entry in self._list(folder, args) if args or custom.is_file() else everything:
            if not numbers[_identity(entry)]:
                raise UnsoundError(f"CTest lists {entry['name']} only with the stage's `args`.")
            number, occurrence = numbers[_identity(entry)].pop(0)
            tests.append(Test((entry["name"], occurrence), number, _properties(entry)))
        return tests

    def _list(self, folder: Path, args: list[str]) -> list[dict[str, Any]]:
        context, listing = self._context, folder / "tests.json"
        argv = [*self.command(folder), *args, "--show-only=json-v1"]
        done = run_command(
            ["sh", "-c", 'exec "$@" > "$0"', str(listing), *argv],  # Captured output would be clipped.
            env=context.environment(context.leases[0], folder / "files", folder / "reports"),
            stop=context.stop,
            limit=(context.stage.import_timeout or _LISTING_LIMIT) * context.project.time_factor,
            cwd=context.directory,
        )
        if done.stopped:
            return []
        if not done.ok:
            raise UnsoundError(f"Listing the tests with ctest {done.ending}: {clip(done.output, 2000)}")
        text = listing.read_text("utf-8", "replace")
        try:  # The project's CMake files may print before it.
            return list(json.JSONDecoder().raw_decode(text, f"\n{text}".index("\n{\n"))[0]["tests"])
        except (ValueError, KeyError) as error:
            raise UnsoundError(f"ctest printed no list of tests: {clip(text + done.output, 2000)}") from error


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
