"""Tells the supervisor what pytest itself makes of the session, so that it can judge the exit status."""

from collections.abc import Generator
from typing import Any

import pytest

from .channel import Channel


class _OwnStatus(int):
    """Equal to pytest's status, but a different object from any that a hook could put in its place."""


class Ending:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, None, None]:
        reporter: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        limit = reporter._get_max_warnings() if hasattr(reporter, "_get_max_warnings") else None
        before = len(reporter.stats.get("warnings", ())) if reporter else 0
        yield
        if limit is not None:
            in_tests = len(reporter.stats.get("warnings", ())) - before
            self._channel.send("warnings", limit=limit, in_collection=before, in_tests=in_tests)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, None]:
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = _OwnStatus(session.exitstatus)
        own = session.exitstatus
        outcome = yield
        if session.exitstatus is own and not outcome.excinfo:
            self._channel.send("status", own=int(own))
