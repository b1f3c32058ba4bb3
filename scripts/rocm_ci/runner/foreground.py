"""One test in the foreground, with the user's terminal: what a framework is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.journal.model import TestResult


@dataclass(frozen=True)
class DebugRequest:
    test: TestResult
    env: dict[str, str]  # The stage's, with a lease.
    under: tuple[str, ...]  # A debugger's command, to go before that of the test's own process.
    args: tuple[str, ...]  # For the framework.
    folder: Path  # For the framework's own files.


@dataclass(frozen=True)
class Foreground:
    argv: list[str]
    env: dict[str, str]
    cwd: Path
    passed: Callable[[int], bool] = lambda status: status == 0  # By the command's exit status.
    beside: tuple[tuple[list[str], dict[str, str]], ...] = ()  # Further ranks, which get no terminal.
