"""One pytest session, in which the supervisor says which test runs next."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Generator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest

from ....terms import VISIBILITY
from . import messages
from .channel import Channel
from .collection import Collection
from .controller import Controller
from .coverage import CoverageReport, WorkerCoverage
from .listing import digest, list_tests
from .messages import Spec
from .node import Node
from .outcome import Recorder, quieten
from .replaced import ReplacedPlugins, rerun_delay
from .runtime import Runtime
from .scopes import Scopes
from .sharing import SharedFolders

_ABSENT = "One worker collected this test, but none that was asked to run it had. Collect alike every time."


def run(channel: Channel) -> int:
    with closing(channel):
        spec: Spec = channel.receive()
        sys.argv = [str(Path(pytest.__file__).with_name("__main__.py")), *spec.args]
        plugins: list[object] = [ReplacedPlugins(channel, spec)]
        if spec.combine is not None:
            plugins.append(CoverageReport(channel, spec))
        elif spec.controls:
            plugins += [controller := Controller(channel, spec), ExitStatus(channel, controller)]
        else:
            plugins += [
                node := Node(channel, spec),
                session := Session(channel, spec, node),
                SharedFolders(channel, spec),
            ]
            plugins += [WorkerCoverage(channel, spec), ExitStatus(channel, session)]
        try:
            return int(pytest.main(list(spec.args), plugins))
        finally:
            gc.unfreeze()


class Session:
    def __init__(self, channel: Channel, spec: Spec, node: Node) -> None:
        self._channel = channel
        self._spec = spec
        self._collection = Collection(channel, spec)
        self._recorder = Recorder(channel, spec.test_dir, node)
        self.interrupted = False  # Only the controller is ever told to end so.
        self._environ = os.environ
        self._runtime = Runtime(channel, spec.watches_gpu)
        self._pin = VISIBILITY[VISIBILITY[0] not in os.environ]  # The variable that carries the lease.
        self._lease = os.environ.get(self._pin)

    @property
    def failures(self) -> int:
        """How many of the failures that pytest counts the supervisor has heard of."""
        return self._recorder.failures + sum(
            one.result.outcome == "error" for one in self._collection.uncollected
        )

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_load_initial_conftests(self) -> Generator[None, Any, None]:
        self._channel.share_output()  # As the innermost wrapper: capture has begun, and no conftest has.
        outcome = yield
        if outcome.excinfo and not isinstance(outcome.excinfo[1], pytest.UsageError):
            self._channel.send(messages.CannotStart(has_pytest=True))

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(self._collection)
        config.pluginmanager.register(self._recorder)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._channel.send(messages.Halted(f"pytest.exit was called ({excinfo.value})", red=False))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        quieten(session.config)
        scopes = Scopes(session, self._channel, self._recorder)
        session.config.pluginmanager.register(scopes)
        self._report_visibility()
        self._runtime.look(now=True)
        items = session.items
        collection = self._collection
        if self._spec.sample is not None:
            collection.try_sample(session, self._spec.sample)
        self._channel.send(
            messages.Collected(collection.uncollected, len(items), digest(items), collection.whole)
        )
        while not isinstance(order := self._channel.receive(), messages.Finish):
            if isinstance(order, messages.ListTests):
                self._channel.send(list_tests(session))
            else:
                self._run(session, scopes, order)
        self._runtime.look(now=True)
        scopes.leave_all()
        return True

    def _run(self, session: pytest.Session, scopes: Scopes, order: messages.RunTests) -> None:
        if order.ids is not None:
            try:
                self._collection.open(session, order.path, order.ids, order.signature)
            except Exception:  # noqa: BLE001 - Hooks that expect the whole collection may raise anything.
                traceback.print_exc()
                self._channel.send(messages.HandsBack(file_differs=True))
                return
            if self._spec.lazy:
                self._report_visibility()
        items = self._collection.files[order.path]
        retried = set(order.retried)
        for position, next_position in pairwise([*order.positions, None]):
            if position is None or (item := items[position]) is None:
                self._channel.send(messages.Result("error", _ABSENT, absent=True))
                break
            following = None if next_position is None else items[next_position]
            scopes.prepare(item, following, keeps=position in retried)
            if not self._run_one(session, scopes, order, item, following):
                break

    def _run_one(
        self,
        session: pytest.Session,
        scopes: Scopes,
        order: messages.RunTests,
        item: pytest.Item,
        following: pytest.Item | None,
    ) -> bool:
        if scopes.spoiled:
            self._channel.send(messages.HandsBack(file_differs=False))
            return False
        if order.attempt > 1 and (delay := rerun_delay(item, order.attempt)):
            self._channel.send(messages.TearingDown(now=True))  # No part of the test's time.
            time.sleep(delay)
            self._channel.send(messages.TearingDown(now=False))
        self._recorder.begin(item)
        setattr(item, "execution_count", order.attempt)  # noqa: B010 - As pytest-rerunfailures does.
        # To a hook, no next item means that the session ends. So any other stands in for an unknown one.
        others = (other for other in reversed(session.items) if other is not item)
        announced = following or (None if order.last else next(others, None))
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=announced)
        except BaseException:
            scopes.give_back()
            raise
        if reason := session.shouldstop or session.shouldfail:
            self._channel.send(messages.Halted(f"a plugin stopped the session ({reason})", red=True))
        # A fixture may clear the environment for a while, which pins nothing.
        if moved := self._environ.get(self._pin, self._lease) != self._lease:
            self._report_visibility()
        blind = self._runtime.look()
        return self._recorder.end(may_go_on=not (reason or moved or blind or scopes.spoiled))

    def _report_visibility(self) -> None:
        self._lease = self._environ.get(self._pin)
        self._channel.send(messages.Visible({name: self._environ.get(name) for name in VISIBILITY}))


class _OwnStatus(int):
    """Marks pytest's own status: equal to it, but a different object from any that a hook could give."""

    def __or__(self, other: int) -> int:
        return int(self) | other if other and other is not self else self


class ExitStatus:
    """Exits with 0 where the results explain pytest's status, so that any other status is a fault."""

    def __init__(self, channel: Channel, session: Session | Controller) -> None:
        self._channel = channel
        self._session = session
        self._explained: int | None = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, Any, None]:
        outcome = yield
        if not outcome.excinfo and outcome.get_result() is self._explained:
            outcome.force_result(0)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, None, None]:
        reporter: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        limit = reporter._get_max_warnings() if hasattr(reporter, "_get_max_warnings") else None
        before = len(reporter.stats.get("warnings", ())) if reporter else 0
        yield
        session.config.pluginmanager.add_hookcall_monitoring(
            lambda hook, _, arguments: self._mark(session, hook, arguments), lambda *_: None
        )
        if limit is not None:
            in_tests = len(reporter.stats.get("warnings", ())) - before
            self._channel.send(messages.Warnings(limit, before, in_tests))

    def _mark(self, session: pytest.Session, hook: str, arguments: Any) -> None:
        """Marks the status just before any plugin hears that the session ends."""
        if hook != "pytest_sessionfinish":
            return
        failed = session.exitstatus == pytest.ExitCode.TESTS_FAILED
        if failed and 0 < session.testsfailed <= self._session.failures:
            self._explained = session.exitstatus = _OwnStatus(session.exitstatus)
            if hasattr(session.config.option, "update_snapshots"):  # syrupy ORs this with its own, mostly 0.
                arguments["exitstatus"] = self._explained
        elif session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED or self._session.interrupted:
            self._explained = session.exitstatus
