"""Tears down modules, packages and the session apart from any test.

pytest blames such a teardown on whichever test came last, and here that is a matter of scheduling.
So the test keeps its outcome, and the failure is a problem of its own.
"""

import traceback
from collections.abc import Generator
from typing import Any, cast

import pytest
from _pytest.warnings import catch_warnings_for_item

from .channel import Channel
from .collection import file_of
from .messages import OwesTeardown, TeardownFailed, TearingDown
from .outcome import Recorder, head_and_tail


class Scopes:
    def __init__(self, session: pytest.Session, channel: Channel, recorder: Recorder) -> None:
        self.spoiled = False  # A teardown's error has left this process unfit for more tests.
        self._channel = channel
        self._recorder = recorder
        self._state = cast(Any, session._setupstate)
        self._down_to = self._state.teardown_exact  # Keeps the given node's ancestors, and the node.
        self._state.teardown_exact = self._after_test
        self._last: pytest.Item | None = None
        self._expected: pytest.Item | None = None
        self._keeps = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, None, None]:
        """Reports a shared fixture that has a teardown, which a cancelled run would otherwise lose unseen."""
        finalizers = fixturedef._finalizers
        before = len(finalizers)
        yield
        if request.scope != "function" and len(finalizers) > before and not self._channel.forked:
            scope = request.node.nodeid
            self._channel.send(OwesTeardown(scope, owed=True))
            finalizers.insert(0, lambda: self._channel.send(OwesTeardown(scope, owed=False)))  # It runs last.

    def prepare(self, item: pytest.Item, following: pytest.Item | None, keeps: bool) -> None:
        """With `keeps`, the test's class and module stay set up afterwards, for a retry in place."""
        if item is not self._expected:  # A new file, or another worker took the expected test.
            self._channel.send(TearingDown(now=True))
            self._leave_between_tests(item)
            self._channel.send(TearingDown(now=False))
        self._last, self._expected, self._keeps = item, None if keeps else following, keeps

    def leave_all(self) -> None:
        self._leave_between_tests(None)
        self.give_back()

    def give_back(self) -> None:
        """Leaves whatever is still set up for pytest to tear down, as the session ends."""
        self._last = self._expected = None

    def _after_test(self, announced: pytest.Item | None) -> None:
        if self._keeps and self._last:
            self._down_to(self._last.parent)
            return
        following = announced and self._expected
        file = file_of(self._last) if self._last else None
        if file is None or self._channel.forked or (following and file_of(following) is file):
            self._down_to(following)
            return
        self._down_to(file)
        if self._state.stack.get(file, [()])[0]:
            self._channel.send(TearingDown(now=True, after=self._recorder.result()))
        self._leave(following or file.parent)

    def _leave_between_tests(self, keep: pytest.Item | None) -> None:
        if last := self._last:
            with catch_warnings_for_item(config=last.config, ihook=last.ihook, when="runtest", item=last):
                self._leave(keep)

    def _leave(self, keep: object) -> None:
        try:
            self._down_to(keep)
        except (pytest.exit.Exception, KeyboardInterrupt):
            raise
        except pytest.skip.Exception:
            return
        except BaseException as error:  # noqa: BLE001 - Also pytest.fail's exception, and groups of them.
            assert self._last
            message = f"{type(error).__name__}: {error}"[:4000]
            self._channel.send(
                TeardownFailed(self._last.nodeid, message, (head_and_tail(traceback.format_exc()),))
            )
            self.spoiled |= self._channel.receive().spoiled
