"""The tests of a build folder, and the calls of CTest that list or run them."""

import argparse
import json
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.ctest import testfiles
from rocm_ci.frameworks.ctest.entries import Test, in_order
from rocm_ci.frameworks.ctest.preset import Preset
from rocm_ci.runner.context import StageContext
from rocm_ci.text import clip

NO_TIMEOUT = 10_000_000  # CTest's own stand-in for none.
Call = Callable[[list[str]], Generator[None, None, str]]  # Runs a command to its end, and gives its output.


class Suite:
    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._listings = Counter[frozenset[str]]()  # By card. Each discovers its tests afresh.
        self._build = context.directory / context.paths[0]
        if not (self._build / "CTestTestfile.cmake").is_file():
            raise UnsoundError(
                f"{self._build} has no CTestTestfile.cmake. Give `ctest` the build folder of a project "
                "that calls enable_testing(), and configure it in `build`."
            )
        options = _options(context.stage.args)
        self._preset = Preset(context.directory, options.preset) if options.preset else None
        if self._preset:
            options = _options([*self._preset.run_args(), *context.stage.args])
        self.timeout: float | None = options.timeout
        self._config = ["-C", options.config] if options.config else []
        self.run_args = [*self._config, *(["--repeat", options.repeat] if options.repeat else [])]
        self.run_args += ["--repeat-until-fail", options.until_fail] if options.until_fail else []

    def command(
        self, test: Test, folder: Path, cards: frozenset[str], env: Mapping[str, str], **overrides: object
    ) -> list[str]:
        """The call that runs one test. It reads the build only if the list did not tell all of the test."""
        text = testfiles.of_test(test) if test.is_whole else self._reading(folder, cards, env)
        argv, number = _in_folder(folder, text + testfiles.setting(test, overrides)), test.number_in_call
        return [*argv, *self.run_args, "-I", f"{number},{number}", "-FA", ".*", "--verbose"]

    def list_tests(
        self, folder: Path, cards: frozenset[str], env: Mapping[str, str], call: Call
    ) -> Generator[None, None, list[Test]]:
        """The tests that the stage's `args` select on these cards. It yields whenever it must wait."""
        numbers, seen = defaultdict[str, list[tuple[int, int]]](list), Counter[str]()
        self._listings[cards] += 1
        notes = [folder / "before", folder / "after"]
        before, after = map(testfiles.noting_variables, notes)
        command = [*_in_folder(folder, before + self._reading(folder, cards, env) + after), *self._config]
        everything = selected = yield from _list(command, folder, call)
        for number, entry in enumerate(everything, 1):
            numbers[_identity(entry)].append((number, seen[entry["name"]]))
            seen[entry["name"]] += 1
        custom = self._build / "CTestCustom.cmake"  # It may name tests to ignore.
        if custom.is_file():
            (folder / custom.name).write_text(f"include({testfiles.quoted(custom)})\n", "utf-8")
        args = [
            *(self._preset.selection(env) if self._preset else ()),
            *_without_preset(self._context.stage.args),
        ]
        if args or custom.is_file():
            selected = yield from _list([*command, *args], folder, call)
        inherited, unlisted = _set_while_reading(notes), (folder / "unlisted").read_text("utf-8", "replace")
        tests = []
        for entry in selected:
            if not numbers[_identity(entry)]:
                raise UnsoundError(f"CTest lists {entry['name']} only with the stage's `args`.")
            number, occurrence = numbers[_identity(entry)].pop(0)
            test = Test((entry["name"], occurrence), number, _properties(entry), entry.get("command", []))
            # A fixture may yet build a program that is missing.
            test.is_whole = bool(test.command) and f";{entry['name']};" not in unlisted
            if inherited:
                test.properties["ENVIRONMENT"] = [*inherited, *test.values("ENVIRONMENT")]
            tests.append(test)
        return in_order(tests)

    def _reading(self, folder: Path, cards: frozenset[str], env: Mapping[str, str]) -> str:
        name = f"{zlib.crc32(repr(sorted(cards)).encode()):x}-{self._listings[cards]}"
        discovered = self._context.scratch / "discovered" / name
        discovered.mkdir(parents=True, exist_ok=True)
        patience = int(min(60, (self._context.stage.import_timeout or 240) / 4))
        variables = self._preset.variables(env) if self._preset else {}
        return testfiles.of_build(self._build, discovered, patience, variables, folder)


def _in_folder(folder: Path, text: str) -> list[str]:
    """Calls CTest in a folder of our own, since calls in one folder share their temporary files."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "CTestTestfile.cmake").write_text(text, "utf-8", "surrogateescape")
    return ["ctest", "--test-dir", str(folder)]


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
    parser.add_argument("--preset")
    parser.add_argument("--test-dir", "--rerun-failed", dest="refused", nargs="?", const=True)
    try:
        options = parser.parse_known_args(list(args))[0]
    except argparse.ArgumentError as error:
        raise UnsoundError(f"The stage's `args` are wrong: {error}.") from error
    if options.refused:
        raise UnsoundError("A `ctest` stage takes no --test-dir or --rerun-failed. Use -L or -R.")
    return options


def _without_preset(args: Sequence[str]) -> list[str]:
    return [word for last, word in pairwise(["", *args]) if "--preset" not in (last, word.partition("=")[0])]


def _set_while_reading(notes: Sequence[Path]) -> list[str]:
    """The variables that a preset or the build's own files have set, and that every test would inherit."""
    before, after = (os.fsdecode(note.read_bytes()).split("\0") for note in notes)
    for note in notes:
        note.unlink()  # It may hold secrets.
    return [one for one in after if one not in before and not one.startswith(("PWD=", "OLDPWD="))]


def _properties(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {one["name"]: one["value"] for one in entry.get("properties", ())}


def _identity(entry: Mapping[str, Any]) -> str:
    """Tells namesakes apart. DEPENDS is no part of it, since fixtures add to it as the selection has it."""
    return repr((entry["name"], entry.get("command"), {**_properties(entry), "DEPENDS": None}))
