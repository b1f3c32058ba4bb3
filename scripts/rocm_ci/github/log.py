"""Writes to the Actions log, where only rocm-ci's own lines may be workflow commands."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TextIO

from rocm_ci.display import Display
from rocm_ci.report.live import PlainDisplay
from rocm_ci.text import Scrubber, one_line, printable

ANNOTATION_LIMIT = 4096

Level = Literal["error", "warning", "notice"]

# The runner takes `::` after leading white space for a command, and `##[` anywhere in a line.
_COMMAND = re.compile(r"^[^\S\n]*:(?=:)|##(?=\[)", re.MULTILINE)


def in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def inert(text: str) -> str:
    """Breaks what looks like a command. Unlike `stop-commands`, this has no state for a kill to leave on."""
    return _COMMAND.sub(lambda found: found[0] + "\\", printable(text))


def _escape(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A").replace("##[", "##\\[")


def command(name: str, message: str = "", **properties: str | int | None) -> str:
    settings = ",".join(
        f"{key}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
        if value is not None
    )
    return f"::{name}{' ' if settings else ''}{settings}::{_escape(message)}"


def annotate(level: Level, message: str, **properties: str | int | None) -> None:
    print(command(level, message[:ANNOTATION_LIMIT], **properties), flush=True)


class ActionsDisplay(PlainDisplay):
    """Folds each section into a group."""

    @contextmanager
    def section(self, title: str) -> Iterator[None]:
        super()._write(command("group", one_line(self._clean(title), 1000)) + "\n")
        try:
            yield
        finally:
            super()._write(command("endgroup") + "\n")

    def details(self, title: str, text: Callable[[], str]) -> None:
        with self.section(title):
            self.say(text())

    def _write(self, text: str) -> None:
        super()._write(inert(text))


def choose_display(scrub: Scrubber | None = None, verbose: bool = False) -> Display:
    display = (ActionsDisplay if in_actions() else make_display)(sys.stdout, scrub or Scrubber())
    display.verbose = verbose
    return display


def make_display(stream: TextIO, scrub: Scrubber | None = None) -> Display:
    if stream.isatty() and os.environ.get("TERM") != "dumb":
        from rocm_ci.report.terminal import TerminalDisplay  # rich is slow to import.

        return TerminalDisplay(stream, scrub)
    return PlainDisplay(stream, scrub)
