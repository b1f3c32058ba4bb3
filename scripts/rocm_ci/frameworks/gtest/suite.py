"""What the workers of a gtest stage share: its binaries, how to call them, and how large a batch is."""

import glob
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rocm_ci.frameworks.gtest.listing import is_disabled
from rocm_ci.frameworks.gtest.stacks import build_library
from rocm_ci.journal.records import Attempt
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.selection import Listing, Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Policy

_IMPORT_TIMEOUT = 600.0
_FILTER_BYTES = 120_000  # An argument holds 128 KiB. Some mains overrule a flag file, but none the argument.
_STARTS_PER_BATCH = 10  # A batch that is shorter than so many starts is not worth halving.
_THEIRS = ("GTEST_", "TESTBRIDGE_", "XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE")
_NEVER = ("GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX", "GTEST_FAIL_FAST", "TESTBRIDGE_TEST_RUNNER_FAIL_FAST")
_OVERRULED = ("--gtest_filter=", "--gtest_fail_fast", "--gtest_shuffle", "--gtest_list_tests")
_FLAGS = ("--gtest_color=no", "--gtest_print_time=1", "--gtest_repeat=1", "--gtest_shuffle=0")


def name_of(case: Case) -> str:
    return case.key[0][len(case.path) + 2 :]


class Suite:
    def __init__(self, context: StageContext) -> None:
        self.context, stage = context, context.stage
        seconds = _IMPORT_TIMEOUT if stage.import_timeout is None else stage.import_timeout
        self.import_limit = (seconds or math.inf) * context.project.time_factor
        policy = Policy(
            context.limits(None, stage.timeout), stage.isolate, prefetches=False, stand_by=False, batches=True
        )
        self.listing = Listing([], policy)
        self.to_list = self._find_binaries()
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
                self.listing.unlisted.append(Unlisted(pattern, pattern, attempt, message))
        return sorted(found)

    def add(self, binary: str, names: list[str], seconds: float) -> None:
        self._starts[binary] = seconds
        reruns = self.context.stage.reruns or 0
        for position, name in enumerate(names):
            function = name.rpartition("/")[0] if "/" in name.partition(".")[2] else ""
            function = function and sys.intern(f"{binary}::{function}")
            self.listing.cases.append(
                Case((f"{binary}::{name}", 0), binary, position, function=function, reruns=reruns)
            )

    def is_off(self, case: Case) -> bool:
        wanted = any(arg.startswith("--gtest_also_run_disabled_tests") for arg in self.context.stage.args)
        return not wanted and is_disabled(name_of(case))

    def took(self, case: Case, seconds: float) -> None:
        count, total = self._spent.get(case.path, (0, 0.0))
        self._spent[case.path] = count + 1, total + seconds

    def batch(self, first: Case, following: Sequence[Case]) -> list[Case]:
        """The cases for one process. It cannot give any back, so long work is taken by halves."""
        count, total = self._spent.get(first.path, (0, 0.0))
        pace = total / count if count else math.inf
        seconds = sum(pace if case.past_seconds is None else case.past_seconds for case in following)
        if seconds > _STARTS_PER_BATCH * self._starts[first.path]:
            following = following[: (len(following) + 1) // 2]
        batch, size = [first], len(name_of(first).encode())
        for case in () if self.context.stage.isolate == "test" else following:
            size += len(name_of(case).encode()) + 1
            if size > _FILTER_BYTES or case.position <= batch[-1].position:  # A filter sets no order.
                break
            batch.append(case)
        return batch

    def list_command(self, binary: str, file: Path) -> list[str]:
        program = str(self.context.directory / binary)
        return [program, *self.context.stage.args, "--gtest_list_tests", f"--gtest_output=xml:{file}"]

    def run_command(self, batch: Sequence[Case]) -> list[str]:
        args = [arg for arg in self.context.stage.args if not arg.startswith((*_OVERRULED, "--gtest_brief"))]
        names = ":".join(map(name_of, batch))
        return [str(self.context.directory / batch[0].path), *args, *_FLAGS, f"--gtest_filter={names}"]

    def adjust(self, env: dict[str, str]) -> dict[str, str]:
        """Drops the variables that would hide cases. Of the others, those that the config sets stay."""
        own = {*self.context.project.configured, *self.context.stage.env} - {*_NEVER, "GTEST_BRIEF"}
        env = {name: value for name, value in env.items() if name in own or not name.startswith(_THEIRS)}
        env["GTEST_LISTENER"] = "PASS_LINE_IN_LOG"  # Else ROCm's libraries print no markers.
        env.setdefault("ROCBLAS_TEST_NO_SIGACTION", "1")
        if self.context.project.sanitizer:  # Its place in the output says whose a report is.
            env["ASAN_OPTIONS"] = f"handle_abort=1:{env['ASAN_OPTIONS']}:log_path=stderr"
        elif self._library:
            env["LD_PRELOAD"] = ":".join(filter(None, [env.get("LD_PRELOAD"), str(self._library)]))
            # A binary with a sanitizer of its own would refuse to start behind the library.
            env["ASAN_OPTIONS"] = f"verify_asan_link_order=0:{env.get('ASAN_OPTIONS', '')}"
        return env
