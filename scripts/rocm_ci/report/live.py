"""Shows a running job in plain lines, for logs. `terminal` adds a live bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rocm_ci.display import Progress
from rocm_ci.text import Scrubber, one_line, printable
from rocm_ci.words import duration

_FIRST_PAUSE = 10.0
_LONGEST_PAUSE = 30.0
_LONG_RUNNING = 60.0


def tally(progress: Progress) -> str:
    if progress.total is None:
        return f"starting, {duration(progress.seconds)}"
    share = progress.done * 100 // progress.total if progress.total else 100
    return (
        f"{progress.done:,}/{progress.total:,} ({share}%), {progress.red:,} red, {duration(progress.seconds)}"
    )


class PlainDisplay:
    """Prints progress now and then, more rarely as a stage goes on."""

    def __init__(self, stream: TextIO, scrub: Scrubber | None = None) -> None:
        self.verbose = False
        self._stream = stream
        self._scrub = scrub or Scrubber()
        self._last_progress = 0.0
        self._last_seconds = 0.0

    @contextmanager
    def section(self, title: str) -> Iterator[None]:
        self.say(f"== {one_line(self._scrub(title))}")
        yield

    def say(self, text: str) -> None:
        self._write(self._clean(text).removesuffix("\n") + "\n")

    def details(self, title: str, text: Callable[[], str]) -> None:
        self.say(f"{title}\n{text()}" if self.verbose else title)

    def progress(self, progress: Progress) -> None:
        if progress.seconds < self._last_seconds:  # The next stage has begun.
            self._last_progress = 0.0
        self._last_seconds = progress.seconds
        pause = min(max(self._last_progress, _FIRST_PAUSE), _LONGEST_PAUSE)
        if progress.seconds - self._last_progress < pause:
            return
        self._last_progress = progress.seconds
        slow = [
            f"  {slot}: {one_line(self._scrub(doing), 200)} for {duration(seconds)}"
            for slot, (doing, seconds) in progress.activity.items()
            if seconds >= _LONG_RUNNING
        ]
        self.say("\n".join([f"progress: {tally(progress)}", *slow]))

    def _clean(self, text: str) -> str:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        return self._scrub(printable(text)).encode(encoding, "backslashreplace").decode(encoding)

    def _write(self, text: str) -> None:
        with suppress(OSError):  # A closed pipe or a full disk under the log must not cost the results.
            self._stream.write(text)
            self._stream.flush()
