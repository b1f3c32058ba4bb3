"""Runs the users' regular expressions on a budget of CPU time, so that none can hang the gate."""

import re
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

SEARCH_SECONDS = 1.0
TOTAL_SECONDS = 20.0
ALL_PATTERNS_SECONDS = 60.0
_TICK = 0.05


class TooSlowError(Exception):
    """A pattern ran past its time budget. The argument is the pattern."""


class Pattern:
    _running: ClassVar["Pattern | None"] = None
    spent_by_all: ClassVar[float] = 0.0

    def __init__(self, source: str) -> None:
        self._source = source
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # A leading `.*` changes no answer, but makes the search quadratic in the length of a line.
            self._regex = re.compile(re.sub(r"^\.\*\??(?![*+?{])", "", source), re.MULTILINE)
        self._in_search = 0.0
        self._in_all = 0.0

    def search(self, text: str) -> int:
        """The position of the first match, or -1."""
        self._in_search = 0.0
        Pattern._running = self
        try:
            found = self._regex.search(text)
        finally:
            Pattern._running = None
        return found.start() if found else -1

    @staticmethod
    def charge_tick(*_: object) -> None:
        """Charges a tick to the running search. `re` lets signal handlers run, and an exception ends it."""
        if pattern := Pattern._running:
            pattern._in_search += _TICK
            pattern._in_all += _TICK
            Pattern.spent_by_all += _TICK
            own_is_spent = pattern._in_search > SEARCH_SECONDS or pattern._in_all > TOTAL_SECONDS
            if own_is_spent or Pattern.spent_by_all > ALL_PATTERNS_SECONDS:
                Pattern._running = None
                raise TooSlowError(pattern._source)


@contextmanager
def on_budget() -> Iterator[None]:
    """Limits the time that patterns take, by one ticking timer: arming one costs more than most searches."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Signals reach the main thread only.
        return
    Pattern.spent_by_all = 0.0
    handler = signal.signal(signal.SIGVTALRM, Pattern.charge_tick)
    signal.setitimer(signal.ITIMER_VIRTUAL, _TICK, _TICK)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
