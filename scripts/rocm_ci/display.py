"""What a running job tells whoever watches it. `report.live` draws it."""

from collections.abc import Mapping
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

    def section(self, title: str) -> AbstractContextManager[None]:
        """One step of the job. Sections do not nest."""

    def say(self, text: str) -> None:
        """Prints one or more whole lines."""

    def progress(self, progress: Progress) -> None:
        """Called a few times a second while a stage runs."""
