"""Exit codes, and the errors that end a command with one. `cli.main` catches them."""

from enum import IntEnum
from typing import Literal

# What kind of thing went wrong, for programs. docs/results.md explains each.
ProblemCode = Literal[
    "setup", "build", "install", "cannot-run", "cut-short", "cancelled", "disk", "damaged", "missing-job",
    "worker", "teardown", "exit-status", "sanitizer", "coverage", "collection", "card", "reset", "rule",
    "shards", "missing-shard", "nothing-ran", "unused-gpu", "uninstrumented", "new-skips", "other",
    "import", "unmatched-test",
]  # fmt: skip


class ExitCode(IntEnum):
    GREEN = 0
    RED = 1
    USAGE = 2
    UNSOUND = 3

    @classmethod
    def of(cls, verdict: str) -> "ExitCode":
        return cls[verdict.upper()]


class FatalError(Exception):
    """The message gives what is wrong, its place and the cure."""

    exit_code: ExitCode


class UsageError(FatalError):
    """A flag, a config or an input file is wrong."""

    exit_code = ExitCode.USAGE


class UnsoundError(FatalError):
    """The run cannot be trusted: no GPU, a failed build, a full disk."""

    exit_code = ExitCode.UNSOUND

    def __init__(self, message: str, log: str = "", code: ProblemCode = "cannot-run") -> None:
        super().__init__(message)
        self.log, self.code = log, code


class CutShortError(UnsoundError):
    """A stage could not run all of its tests. Running the rest later makes up for it."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message, log, "cut-short")
