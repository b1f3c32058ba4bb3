"""One pytest session, in which the supervisor says which test runs next."""

import os
import sys
import time
import traceback
from collections.abc import Generator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import pytest
from _pytest.warnings import catch_warnings_for_item

from ....terms import VISIBILITY
from . import messages
from .aggregate import Controller, CoverageReport, WorkerCoverage
from .channel import Channel
from .children import ChildWatch
from .collection import Collection, file_of, list_tests, sum_up
from .messages import Spec, TeardownDue, TeardownFailed, TearingDown
from .node import Node, SharedFolders
from .outcome import Recorder, head_and_tail, quieten
from .replaced import ReplacedPlugins, rerun_delay
from .runtime import Runtime
from .spill import spill_beyond
from .xfail import ExpectedTimeouts

_ABSENT = "One worker collected this test, but none that was asked to run it had. Collect alike every time."

_USE_DEBUG = "Use `rocm-ci debug --test ID`."


def run(channel: Channel) -> int:
    with closing(channel):
        spec: Spec = channel.receive()
        sys.argv = [str(Path(pytest.__file__).with_name("__main__.py")), *spec.args]
        plugins: list[object] = [ReplacedPlugins(channel, spec)]
        if spec.role == "combine":
            plugins.append(CoverageReport(channel, channel.receive().files))
        elif spec.role == "controller":
            plugins += [controller := Controller(channel, spec), ExitStatus(channel, controller)]
        else:
            spill_beyond(spec.output_limit, channel.stderr)
            plugins += [
                node := Node(channel, spec),
                session := Session(channel, spec, node),
                SharedFolders(channel, spec),
            ]
            plugins += [WorkerCoverage(channel, spec), ExitStatus(channel, session)]
        return int(pytest.main(list(spec.args), plugins))


class Scopes:
    """Tears down modules, packages and the session apart from any test.

    pytest blames such a teardown on whichever test came last, and here that is a matter of scheduling.
    So the test keeps its outcome, and the failure is a problem of its own.
    """

    def __init__(
        self, session: pytest.Session, channel: Channel, recorder: Recorder, runtime: Runtime
    ) -> None:
        self.unusable = False  # A teardown's error has left this process unfit for more tests.
        self._channel = channel
        self._recorder, self._runtime = recorder, runtime
        self._state = cast(Any, session._setupstate)
        self._down_to = self._state.teardown_exact  # Keeps the given node's ancestors, and the node.
        self._state.teardown_exact = self._after_test
        self._last: pytest.Item | None = None
        self._expected: pytest.Item | None = None
        self._keeps = False
        self._unreported: list[str] | None = None  # While `_leave` runs, the scopes that it has torn down.

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, None, None]:
        """Reports a shared fixture that has a teardown, which a cancelled run would otherwise lose unseen."""
        finalizers = fixturedef._finalizers
        before = len(finalizers)
        yield
        if request.scope != "function" and len(finalizers) > before and not self._channel.forked:
            scope = request.node.nodeid
            self._channel.send(TeardownDue(scope, due=True))
            finalizers.insert(0, lambda: self._torn_down(scope))  # It runs last.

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
        if own := self._state.stack.get(self._last):  # It runs last: a fixture may stop its own kernel.
            own[0].insert(0, lambda: self._runtime.after_test(self._recorder.errors))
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

    def _torn_down(self, scope: str) -> None:
        if self._unreported is None:
            self._channel.send(TeardownDue(scope, due=False))
        else:  # A run that is killed before it hears of a failure must still have this teardown to do.
            self._unreported.append(scope)

    def _leave(self, keep: object) -> None:
        self._unreported = scopes = list[str]()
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
            self.unusable |= self._channel.receive().unusable
        finally:
            self._unreported = None
            for scope in scopes:
                self._torn_down(scope)


class Session:
    def __init__(self, channel: Channel, spec: Spec, node: Node) -> None:
        self._channel = channel
        self._spec = spec
        self._collection = Collection(channel, spec)
        self._recorder = Recorder(channel, spec.test_dir, node)
        self.interrupted = False  # Only the controller is ever told to end so.
        self._environ = os.environ
        self._runtime = Runtime(channel, spec)
        self._children = ChildWatch()
        if spec.watches_gpu:
            self._children.watch()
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
        self._channel.share_output("session")  # As the innermost wrapper: after capture, before conftests.
        outcome = yield
        if outcome.excinfo and not isinstance(outcome.excinfo[1], pytest.UsageError):
            self._channel.send(messages.CannotStart(has_pytest=True))

    @pytest.hookimpl(tryfirst=True, specname="pytest_cmdline_main")
    def pytest_leave_debuggers_out(self, config: pytest.Config) -> None:
        """With no terminal, pdb would end the session and lose the failure."""
        if config.getoption("usepdb", False) or config.getoption("trace", False):
            config.option.usepdb = config.option.trace = False
            self._channel.send(messages.Note(f"--pdb and --trace have no effect in a run. {_USE_DEBUG}"))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        def refuse(*_: object, **__: object) -> None:
            __tracebackhide__ = True
            raise RuntimeError(f"A breakpoint needs a terminal. {_USE_DEBUG}")

        if pdb := sys.modules.get("pdb"):
            vars(pdb)["set_trace"] = refuse

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(self._collection)
        config.pluginmanager.register(self._recorder)
        if self._spec.rank is None:  # One rank's exception would leave the others waiting.
            config.pluginmanager.register(ExpectedTimeouts(self._channel))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._channel.send(messages.Halted(f"pytest.exit was called ({excinfo.value})", red=False))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        quieten(session.config)
        scopes = Scopes(session, self._channel, self._recorder, self._runtime)
        session.config.pluginmanager.register(scopes)
        self._report_visibility()
        self._runtime.look(now=True)
        collection = self._collection
        if self._spec.role == "sample":
            collection.try_sample(session)
        self._channel.send(sum_up(session, collection))
        self._children.begin_tests()
        while not isinstance(order := self._channel.receive(), messages.Finish):
            if isinstance(order, messages.ListTests):
                self._channel.send(list_tests(session, collection))
            else:
                self._run(session, scopes, order)
        self._runtime.look(now=True)
        scopes.leave_all()
        if self._spec.watches_gpu:
            others = self._runtime.may_have_used_driver or self._children.had_others
            self._channel.send(messages.Children(self._children.queried, others))
        return True

    def _run(self, session: pytest.Session, scopes: Scopes, order: messages.RunTests) -> None:
        if order.ids is not None:
            try:
                self._collection.open(session, order.path, order.ids, order.sums, order.signature)
            except Exception:  # noqa: BLE001 - Hooks that expect the whole collection may raise anything.
                traceback.print_exc()
                self._channel.send(messages.HandsBack(file_differs=True))
                return
            if self._spec.role == "lazy":
                self._report_visibility()
        items = self._collection.files[order.path]
        retried, self._runtime.wait = set(order.retried), order.wait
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
        if scopes.unusable:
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
        sees_no_gpu = self._runtime.look()
        return self._recorder.end(may_go_on=not (reason or moved or sees_no_gpu or scopes.unusable))

    def _report_visibility(self) -> None:
        self._lease = self._environ.get(self._pin)
        self._channel.send(messages.Visible({name: self._environ.get(name) for name in VISIBILITY}))


class _OwnStatus(int):
    """Marks pytest's own status: equal to it, but a different object from any that a hook could give."""

    def __or__(self, other: int) -> int:
        return int(self) | other if other and other is not self else self


class ExitStatus:
    """Exits with 0 where the results explain pytest's status, so that any other status is a problem."""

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
