"""Declares GoogleTest, and says how its binaries are called."""

import html
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rocm_ci.frameworks.binaries.dialect import Batch, Binary, Dialect, Names
from rocm_ci.frameworks.binaries.executor import declare
from rocm_ci.frameworks.binaries.stacks import build_library
from rocm_ci.frameworks.gtest.batch import GoogleTestBatch, pattern_for, run_command
from rocm_ci.frameworks.launcher import Launcher
from rocm_ci.runner.context import StageContext
from rocm_ci.scheduling.cases import Case

_ELEMENT = re.compile(r'<test(suite|case) name="([^"]*)')
_DISABLED = re.compile(r"(?:^|[./])DISABLED_")
_THEIRS = ("GTEST_", "TESTBRIDGE_", "XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE")
_NEVER = (
    "GTEST_TOTAL_SHARDS",
    "GTEST_SHARD_INDEX",
    "GTEST_FAIL_FAST",
    "TESTBRIDGE_TEST_RUNNER_FAIL_FAST",
    "GTEST_BRIEF",
)


class GoogleTest(Dialect):
    can_share = True

    def __init__(self, context: StageContext) -> None:
        self._sanitized = bool(context.project.sanitizer)  # That prints stacks by itself.
        self.kept = {*context.project.configured, *context.stage.env}  # Variables set on purpose.
        context.scratch.mkdir(parents=True, exist_ok=True)
        self._library = None if self._sanitized else build_library(context.scratch, context.project.env)

    def list_command(self, binary: Binary, file: Path) -> list[str]:
        return [*binary.program, *binary.args, "--gtest_list_tests", f"--gtest_output=xml:{file}"]

    def read_list(self, file: Path) -> Iterator[str]:
        suite = last = ""
        with file.open(encoding="utf-8", errors="replace") as xml:
            while lines := xml.readlines(2**20):
                last = lines[-1]
                for kind, name in _ELEMENT.findall("".join(lines)):
                    if kind == "suite":
                        suite = html.unescape(name)
                    else:
                        yield f"{suite}.{html.unescape(name)}"
        if last.strip() != "</testsuites>":
            raise ValueError("the list is cut off")

    def command_for(self, binary: Binary, name: str, report: Path) -> list[str]:
        return [*run_command(binary), f"--gtest_filter={pattern_for(name)}", f"--gtest_output=xml:{report}"]

    def batch(self, worker: Launcher, binary: Binary, names: Names, cases: Sequence[Case]) -> Batch:
        return GoogleTestBatch(worker, binary, names, cases)

    def is_off(self, binary: Binary, name: str) -> bool:
        disabled = "DISABLED_" in name and _DISABLED.search(name) is not None
        return disabled and not any(arg.startswith("--gtest_also_run_disabled_tests") for arg in binary.args)

    def function_of(self, name: str) -> str:
        return name.rpartition("/")[0] if "/" in name.partition(".")[2] else ""

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        """Drops the variables that would hide cases. Of the others, those that the project sets stay."""
        env = {
            name: value
            for name, value in env.items()
            if name not in _NEVER and (name in self.kept or not name.startswith(_THEIRS))
        }
        env["GTEST_LISTENER"] = "PASS_LINE_IN_LOG"  # Else ROCm's libraries print no markers.
        env.setdefault("ROCBLAS_TEST_NO_SIGACTION", "1")
        if self._sanitized:  # Its place in the output says whose a report is.
            env["ASAN_OPTIONS"] = f"handle_abort=1:{env['ASAN_OPTIONS']}:log_path=stderr"
        elif self._library:
            env["LD_PRELOAD"] = ":".join(filter(None, [env.get("LD_PRELOAD"), str(self._library)]))
            # A binary with a sanitizer of its own would refuse to start behind the library.
            env["ASAN_OPTIONS"] = f"verify_asan_link_order=0:{env.get('ASAN_OPTIONS', '')}"
        return env


FRAMEWORK = declare("gtest", "GoogleTest", "BINARY::SUITE.CASE", GoogleTest)
