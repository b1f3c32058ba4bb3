"""Writes to the Actions log, where only rocm-ci's own lines may be workflow commands."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TextIO

from rocm_ci.display import Progress
from rocm_ci.text import Scrubber, count, duration, one_line, printable

PROGRESS_SECONDS = 30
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
    print(command(level, message[:ANNOTATION_LIMIT], **properties), file=sys.stdout, flush=True)


class ActionsDisplay:
    """Folds each section into a group, and prints progress as plain lines."""

    def __init__(self, stream: TextIO, scrub: Scrubber) -> None:
        self._stream = stream
        self._scrub = scrub
        self._next_progress = 0.0

    @contextmanager
    def section(self, title: str) -> Iterator[None]:
        self._write(command("group", one_line(self._scrub(title))))
        self._next_progress = 0.0
        try:
            yield
        finally:
            self._write(command("endgroup"))

    def say(self, text: str) -> None:
        self._write(inert(self._scrub(printable(text))).removesuffix("\n"))

    def progress(self, progress: Progress) -> None:
        if progress.seconds < self._next_progress:
            return
        self._next_progress = progress.seconds + PROGRESS_SECONDS
        done = (
            "collecting"
            if progress.total is None
            else f"{progress.done:,} of {count(progress.total, 'test')}"
        )
        lines = [f"[{duration(progress.seconds)}] {done}, {progress.red:,} red"]
        lines += [
            f"  {slot}: {one_line(self._scrub(activity), 160)} ({duration(seconds)})"
            for slot, (activity, seconds) in progress.activity.items()
        ]
        self.say("\n".join(lines))

    def _write(self, lines: str) -> None:
        print(lines, file=self._stream, flush=True)
