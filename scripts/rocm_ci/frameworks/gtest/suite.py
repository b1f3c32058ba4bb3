"""What the workers of a gtest stage share: its binaries, how to call them, and how large a batch is."""

import glob
import html
import math
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rocm_ci.frameworks.gtest.output import build_library
from rocm_ci.frameworks.launcher import CardListings
from rocm_ci.journal.records import Attempt
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.selection import Listing, Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Policy

_ELEMENT = re.compile(rb'<test(?:suite|case) name="[^"]*')
_DISABLED = re.compile(r"(?:^|[./])DISABLED_")
_IMPORT_TIMEOUT = 600.0
_FILTER_BYTES = 120_000  # An argument holds 128 KiB. Some mains overrule a flag file, but none the argument.
_STARTS_PER_BATCH = 10  # A batch that is shorter than so many starts is not worth halving.
_THEIRS = ("GTEST_", "TESTBRIDGE_", "XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE")
_NEVER = ("GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX", "GTEST_FAIL_FAST", "TESTBRIDGE_TEST_RUNNER_FAIL_FAST")
_OVERRULED = ("--gtest_filter=", "--gtest_fail_fast", "--gtest_shuffle", "--gtest_list_tests")
_FLAGS = ("--gtest_color=no", "--gtest_print_time=1", "--gtest_repeat=1", "--gtest_shuffle=0")


def name_of(case: Case) -> str:
    return case.key[0][len(case.path) + 2 :]


class Names(NamedTuple):
    """The cases of one binary."""

    digest: int
    positions: dict[str, int]  # By full name, in the order in which the binary runs them.


class Listed(NamedTuple):
    """What one card has listed."""

    names: dict[str, Names]  # By binary.
    unlisted: list[Unlisted]

    def has(self, case: Case) -> bool:
        return case.path in self.names and name_of(case) in self.names[case.path].positions


class Suite:
    def __init__(self, context: StageContext) -> None:
        self.context, stage = context, context.stage
        seconds = _IMPORT_TIMEOUT if stage.import_timeout is None else stage.import_timeout
        self.import_limit = (seconds or math.inf) * context.project.time_factor
        self._policy = Policy(
            context.limits(None, stage.timeout), stage.isolate, prefetches=False, stand_by=False, batches=True
        )
        self.listings: CardListings[Listed] = CardListings()
        self.unmatched: list[Unlisted] = []  # The patterns that match no program.
        self._names: dict[int, Names] = {}  # By digest, so that cards which agree share them.
        self.binaries = self._find_binaries()
        self._starts: dict[str, float] = {}  # By binary, the seconds that its listing took.
        self._spent: dict[str, tuple[int, float]] = {}  # By binary, the cases so far and their seconds.
        context.scratch.mkdir(parents=True, exist_ok=True)
        sanitized = context.project.sanitizer  # That prints stacks by itself.
        self._library = None if sanitized else build_library(context.scratch, context.project.env)

    def _find_binaries(self) -> list[str]:
        directory, found = self.context.directory, set[str]()
        for pattern in self.context.paths:
            paths = map(os.path.normpath, glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207
            files = [path for path in paths if (directory / path).is_file()]
            programs = [path for path in files if os.access(directory / path, os.X_OK)]
            found.update(programs)
            if not programs and (files or not self.context.stage.allow_empty):
                message = f"No program matches {pattern}. Build it first, or correct the pattern."
                attempt = Attempt("error", phase="import", message=message)
                self.unmatched.append(Unlisted(pattern, pattern, attempt, message))
        return sorted(found)

    def read(self, binary: str, file: Path, seconds: float) -> Names | None:
        """Reads the XML in which a binary has listed its cases, a part at a time. None if it is not whole."""
        self._starts[binary] = seconds
        elements, last = list[bytes](), b""
        with suppress(FileNotFoundError), file.open("rb") as xml:
            while lines := xml.readlines(2**20):
                elements += _ELEMENT.findall(b"".join(lines))
                last = lines[-1]
        if last.strip() != b"</testsuites>":
            return None
        if (digest := hash(tuple(elements))) not in self._names:
            positions, suite = dict[str, int](), ""
            for element in elements:
                name = html.unescape(element.partition(b'"')[2].decode(errors="replace"))
                if element.startswith(b"<testsuite"):
                    suite = name
                else:
                    positions.setdefault(f"{suite}.{name}", len(positions))
            self._names[digest] = Names(digest, positions)
        return self._names[digest]

    def listing_of(self, listed: Listed) -> Listing:
        cases, reruns = [], self.context.stage.reruns or 0
        for binary, names in listed.names.items():
            for name, position in names.positions.items():
                function = name.rpartition("/")[0] if "/" in name.partition(".")[2] else ""
                function = function and sys.intern(f"{binary}::{function}")
                cases.append(
                    Case((f"{binary}::{name}", 0), binary, position, function=function, reruns=reruns)
                )
        return Listing(cases, self._policy, listed.unlisted)

    def is_off(self, case: Case) -> bool:
        wanted = any(arg.startswith("--gtest_also_run_disabled_tests") for arg in self.context.stage.args)
        return not wanted and _DISABLED.search(name_of(case)) is not None

    def took(self, case: Case, seconds: float) -> None:
        count, total = self._spent.get(case.path, (0, 0.0))
        self._spent[case.path] = count + 1, total + seconds

    def batch(self, first: Case, following: Sequence[Case], names: Names, whole: bool = False) -> list[Case]:
        """The cases for one process. It cannot give any back, so takes half of long work, unless `whole`."""
        count, total = self._spent.get(first.path, (0, 0.0))
        pace = total / count if count else math.inf
        seconds = sum(pace if case.past_seconds is None else case.past_seconds for case in following)
        if not whole and seconds > _STARTS_PER_BATCH * self._starts[first.path]:
            following = following[: (len(following) + 1) // 2]
        batch, size, last = [first], len(name_of(first).encode()), names.positions[name_of(first)]
        for case in () if self.context.stage.isolate == "test" else following:
            name = name_of(case)
            size += len(name.encode()) + 1
            # A filter sets no order, and this card may lack the case.
            if size > _FILTER_BYTES or names.positions.get(name, -1) <= last:
                break
            last = names.positions[name]
            batch.append(case)
        return batch

    def list_command(self, binary: str, file: Path) -> list[str]:
        program = str(self.context.directory / binary)
        return [program, *self.context.stage.args, "--gtest_list_tests", f"--gtest_output=xml:{file}"]

    def run_command(self, batch: Sequence[Case]) -> list[str]:
        args = [arg for arg in self.context.stage.args if not arg.startswith((*_OVERRULED, "--gtest_brief"))]
        names = ":".join(map(name_of, batch))
        return [str(self.context.directory / batch[0].path), *args, *_FLAGS, f"--gtest_filter={names}"]

    def adjust(self, env: dict[str, str], preload: bool = True) -> dict[str, str]:
        """Drops the variables that would hide cases. Of the others, those that the config sets stay."""
        own = {*self.context.project.configured, *self.context.stage.env} - {*_NEVER, "GTEST_BRIEF"}
        env = {name: value for name, value in env.items() if name in own or not name.startswith(_THEIRS)}
        env["GTEST_LISTENER"] = "PASS_LINE_IN_LOG"  # Else ROCm's libraries print no markers.
        env.setdefault("ROCBLAS_TEST_NO_SIGACTION", "1")
        if self.context.project.sanitizer:  # Its place in the output says whose a report is.
            env["ASAN_OPTIONS"] = f"handle_abort=1:{env['ASAN_OPTIONS']}:log_path=stderr"
        elif self._library and preload:
            env["LD_PRELOAD"] = ":".join(filter(None, [env.get("LD_PRELOAD"), str(self._library)]))
            # A binary with a sanitizer of its own would refuse to start behind the library.
            env["ASAN_OPTIONS"] = f"verify_asan_link_order=0:{env.get('ASAN_OPTIONS', '')}"
        return env
