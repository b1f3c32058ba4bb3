"""One pytest session, in which the supervisor says which test runs next."""

import gc
import os
import sys
import traceback
from collections.abc import Generator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest

from .channel import Channel
from .collection import Collection, FileDiffersError
from .coverage import CoverageReport, WorkerCoverage
from .listing import list_tests
from .outcome import Recorder, quieten
from .replaced import ReplacedPlugins
from .scopes import Scopes
from .sharing import SharedFolders

_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def run(channel: Channel) -> int:
    with closing(channel):
        _, spec = channel.receive()
        sys.argv = [str(Path(pytest.__file__).with_name("__main__.py")), *spec["args"]]
        plugins: list[object] = [ReplacedPlugins(channel, spec)]
        if "coverage_files" in spec:
            plugins.append(CoverageReport(channel, spec))
        else:
            plugins += [Worker(channel, spec), SharedFolders(channel, spec), WorkerCoverage(channel, spec)]
            plugins.append(ExitStatus(channel))
        try:
            return int(pytest.main(list(spec["args"]), plugins))
        finally:
            gc.unfreeze()


class Worker:
    def __init__(self, channel: Channel, spec: dict[str, Any]) -> None:
        self._channel = channel
        self._spec = spec
        self._collection = Collection(channel, spec["lazy"], spec["unimportable"])
        self._recorder = Recorder(channel, spec["test_dir"])
        self._environ = os.environ
        self._lease = os.environ.get(_VISIBILITY[0])

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_load_initial_conftests(self) -> Generator[None, Any, None]:
        self._channel.share_output()  # As the innermost wrapper: capture has begun, and no conftest has.
        outcome = yield
        if outcome.excinfo and not isinstance(outcome.excinfo[1], pytest.UsageError):
            self._channel.send("broken")

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(self._collection)
        config.pluginmanager.register(self._recorder)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._channel.send("halted", reason=f"pytest.exit was called ({excinfo.value})", red=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        quieten(session.config)
        scopes = Scopes(session, self._channel, self._recorder)
        self._report_visibility()
        self._channel.send("ready", entries=self._collection.entries)
        while True:
            kind, order = self._channel.receive()
            if kind == "list":
                self._channel.send("listed", runs=list_tests(session))
            elif kind == "run":
                self._run(session, scopes, order)
            else:
                break
        scopes.leave_all()
        return True

    def _run(self, session: pytest.Session, scopes: Scopes, order: dict[str, Any]) -> None:
        if "ids" in order:
            try:
                self._collection.open(session, order["path"], order["ids"], order["signature"])
            except FileDiffersError:
                self._channel.send("differs")
                return
            except Exception:  # noqa: BLE001 - Hooks that expect the whole collection may raise anything.
                traceback.print_exc()
                self._channel.send("differs")
                return
            if self._spec["lazy"]:
                self._report_visibility()
        items = self._collection.files[order["path"]]
        lined_up = [*(items[position] for position in order["tests"]), None]
        for item, following in pairwise(lined_up):
            if item is None:
                self._channel.send("missing")
                break
            if not self._run_one(session, scopes, order, item, following):
                break

    def _run_one(
        self,
        session: pytest.Session,
        scopes: Scopes,
        order: dict[str, Any],
        item: pytest.Item,
        following: pytest.Item | None,
    ) -> bool:
        scopes.prepare(item, following)
        if scopes.spoiled:
            self._channel.send("spoiled")
            return False
        self._recorder.begin(item)
        setattr(item, "execution_count", order["attempt"])  # noqa: B010 - As pytest-rerunfailures does.
        # To a hook, no next item means that the session ends. So any other stands in for an unknown one.
        others = (other for other in reversed(session.items) if other is not item)
        announced = following or (None if order["last"] else next(others, None))
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=announced)
        except BaseException:
            scopes.give_back()
            raise
        if reason := session.shouldstop or session.shouldfail:
            self._channel.send("halted", reason=f"a plugin stopped the session ({reason})", red=True)
        # A fixture may clear the environment for a while, which pins nothing.
        if moved := self._environ.get(_VISIBILITY[0], self._lease) != self._lease:
            self._report_visibility()
        return self._recorder.end(may_go_on=not (reason or moved or scopes.spoiled))

    def _report_visibility(self) -> None:
        self._lease = self._environ.get(_VISIBILITY[0])
        self._channel.send("visible", variables={name: self._environ.get(name) for name in _VISIBILITY})


class _OwnStatus(int):
    """Equal to pytest's status, but a different object from any that a hook could put in its place."""


class ExitStatus:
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
