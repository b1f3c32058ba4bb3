"""What a running job tells whoever watches it. `report.live` draws it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Progress:
    done: int
    red: int
    total: int | None  # Unknown until the tests are collected.
    seconds: float
    activity: Mapping[str, tuple[str, float]]  # "GPU 2" -> what it is doing, and for how many seconds.


class Display(Protocol):
    """Any text given here may come from a test, and must stay text."""

    verbose: bool

    def section(self, title: str) -> AbstractContextManager[None]:
        """One step of the job. Sections do not nest."""

    def say(self, text: str) -> None:
        """Prints one or more whole lines."""

    def details(self, title: str, text: Callable[[], str]) -> None:
        """One line, with more behind it: folded in the Actions log, and else only with --verbose."""

    def progress(self, progress: Progress) -> None:
        """Called a few times a second while a stage runs."""
