"""The display for a terminal: a progress bar, and what each GPU is doing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rocm_ci.display import Progress
from rocm_ci.report.live import PlainDisplay, tally
from rocm_ci.text import Scrubber, one_line
from rocm_ci.words import duration

_STYLES = {
    r"(?m)^== .*": "bold",
    r"(?m)^[A-Z][\w -]*:$": "bold",
    r"(?m)^Green\b.*": "bold green",
    r"(?m)^(Red|Unsound)\b.*": "bold red",
}


class TerminalDisplay(PlainDisplay):
    def __init__(self, stream: TextIO, scrub: Scrubber | None = None) -> None:
        super().__init__(stream, scrub)
        plain = bool(os.environ.get("NO_COLOR"))
        self._console = Console(file=stream, color_system=None if plain else "auto")
        self._live: Live | None = None

    @contextmanager
    def section(self, title: str) -> Iterator[None]:
        try:
            with super().section(title):
                yield
        finally:
            if self._live:
                with suppress(OSError):
                    self._live.stop()
            self._live = None

    def progress(self, progress: Progress) -> None:
        with suppress(OSError):
            if self._live is None:
                self._live = Live(
                    console=self._console,
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
                self._console.show_cursor()  # A killed run could not bring it back.
            self._live.update(self._picture(progress), refresh=True)

    def _picture(self, progress: Progress) -> Group:
        colour = "red" if progress.red else "green"
        bar = ProgressBar(progress.total, progress.done, 30, complete_style=colour, finished_style=colour)
        head = Table.grid(padding=(0, 1))
        head.add_row(bar, Text(tally(progress)))
        slots = [
            Text(
                self._clean(f"{slot:<8} {duration(seconds):>8}  {one_line(self._scrub(doing))}"),
                no_wrap=True,
                overflow="ellipsis",
            )
            for slot, (doing, seconds) in progress.activity.items()
        ]
        return Group(head, *slots)

    def _write(self, text: str) -> None:
        styled = Text(text.removesuffix("\n"))
        for pattern, style in _STYLES.items():
            styled.highlight_regex(pattern, style)
        with suppress(OSError):
            self._console.print(styled, soft_wrap=True)
