"""The reasons for which a whole run stops early: a signal, or its deadline."""

import signal
import time
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stop:
    """Turns signals into a `reason` while entered. Every wait polls it, so reports can still be written."""

    def __init__(self, deadline: float | None = None) -> None:
        self._deadline = deadline  # Seconds since the epoch.
        self._reason: str | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Stop":
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                self._previous[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def reason(self) -> str | None:
        if self._reason is None and self._deadline is not None and time.time() >= self._deadline:
            self._reason = "its deadline came, just before the job's time limit"
        return self._reason

    def _on_signal(self, number: int, _: object) -> None:
        self._reason = self._reason or f"it was cancelled by {signal.Signals(number).name}"
