"""Ends a test that is marked `xfail` at its time limit as pytest-timeout does: by raising in it."""

import signal
from typing import Any

import pytest
from _pytest.skipping import xfailed_key

from .channel import TIMEOUT_SIGNAL, Channel
from .messages import Interrupted, Interruptible

_MESSAGE = "Timeout: the test exceeded its time limit."
_PHASES = ("pytest_runtest_setup", "pytest_runtest_call", "pytest_runtest_teardown")


class ExpectedTimeouts:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._item: pytest.Item | None = None  # The test in hand, once it is known to have the mark.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item = None
        self._look_at(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if not self._item:  # A fixture may have added the mark.
            self._look_at(item)

    def _look_at(self, item: pytest.Item) -> None:
        if "xfail" in item.keywords and not self._channel.forked and not _exits_at_limit(item):
            self._item = item
            signal.signal(TIMEOUT_SIGNAL, self._interrupt)
            self._channel.send(Interruptible())

    def _interrupt(self, _: int, frame: Any) -> None:
        """Raises if the mark covers that. Otherwise the supervisor goes on to take stacks and to kill."""
        __tracebackhide__ = True
        while frame and frame.f_code.co_name not in _PHASES:
            frame = frame.f_back
        if frame and self._item and _expects(self._item, pytest.fail.Exception(_MESSAGE)):
            self._channel.send(Interrupted())
            pytest.fail(_MESSAGE)


def _exits_at_limit(item: pytest.Item) -> bool:
    """Whether pytest-timeout would end the whole process, which no mark excuses."""
    mark, config = item.get_closest_marker("timeout"), item.config
    own = mark and (mark.kwargs.get("method") or next(iter(mark.args[1:]), None))
    usual = getattr(config.option, "timeout_method", None) or config.getini("timeout_method")
    return str(own or usual) == "thread"


def _expects(item: pytest.Item, error: BaseException) -> bool:
    expected = item.stash.get(xfailed_key, None)
    if not expected or item.config.option.runxfail:
        return False
    raises: Any = expected.raises
    return raises is None or bool(
        isinstance(error, raises) if isinstance(raises, type | tuple) else raises.matches(error)
    )
