"""Holds the output that pytest keeps in memory to the limit on output, by printing what has passed it."""

import os
from collections.abc import Callable
from typing import Any

from _pytest.capture import CaptureIO
from _pytest.logging import LogCaptureHandler


def spill_beyond(limit: int, descriptor: int) -> None:
    """Covers `capsys`, `--capture=sys` and captured logs. The supervisor then stops the test."""

    def guard(owner: type, name: str, stream_of: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)

        def guarded(self: Any, what: Any) -> Any:
            stream = stream_of(self)
            if stream.tell() > limit:
                held = stream.getvalue()
                os.write(descriptor, held if isinstance(held, bytes) else held.encode(errors="replace"))
            return original(self, what)

        setattr(owner, name, guarded)

    guard(CaptureIO, "write", lambda capture: capture.buffer)
    guard(LogCaptureHandler, "emit", lambda handler: handler.stream)
