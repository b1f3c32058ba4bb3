"""What needs the whole run, and so a session that runs no test: the controller, and pytest-cov's total."""

import builtins
import os
import shutil
import time
import warnings
from collections.abc import Generator
from types import SimpleNamespace
from typing import Any, cast

import pytest

from ....terms import VISIBILITY
from . import messages
from .channel import Channel
from .messages import Coverage, MeasuresCoverage, Spec
from .node import base_input, note_uncalled_hooks, packed, stand_in_for_xdist, unpacked

# These say which process this is, and which GPUs it holds.
_NOT_INHERITED = (*VISIBILITY, "ROCM_CI_", "PYTEST_XDIST_", "PYTEST_VERSION", "COVERAGE_FILE")


class Variables:
    """What has been set or removed in the environment since this was made."""

    def __init__(self) -> None:
        self._before = dict(os.environ)
        self._set = names = set[str]()  # Also to the value that they had, which a worker may lack.

        class Environ(os._Environ):  # type: ignore[type-arg]
            def __setitem__(self, name: str, value: str) -> None:
                super().__setitem__(name, value)
                names.add(name)

        os.environ.__class__ = Environ

    def changed(self) -> dict[str, str | None]:
        names = self._set | {name for name, _ in self._before.items() ^ os.environ.items()}
        return {name: os.environ.get(name) for name in names if not name.startswith(_NOT_INHERITED)}


class Controller:
    """Lets plugins hear of every test, as xdist's controller does."""

    def __init__(self, channel: Channel, spec: messages.Spec) -> None:
        self.failures = 0  # The failed reports that the supervisor told it of.
        self.interrupted = False
        self._channel = channel
        self._spec = spec
        self._nodes: dict[str, SimpleNamespace] = {}
        self._lost_a_node = False
        self._variables = Variables()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        early_config.known_args_namespace.cov_source = []  # A session of its own reports the coverage.
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, None, None]:
        stand_in_for_xdist(config, self._spec.seed)
        option = config.option
        option.cacheclear, option.basetemp = False, None  # The first worker has cleared both.
        option.tbstyle, option.reportchars, option.verbose = "no", "", -2  # Only what plugins print is news.
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.dist, config.option.numprocesses = "load", self._spec.peers
        config.pluginmanager.set_blocked("lfplugin")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._session, self._hook = session, session.config.hook
        self._inherited = self._variables.changed()  # This is when xdist starts its workers.
        note_uncalled_hooks(session.config, self._channel)
        reporter: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if reporter:
            reporter._tw.write, write = (lambda *_, **__: None), reporter._tw.write
        while not isinstance(message := self._channel.receive(), messages.Over):
            self._hear(message)
        if reporter:
            reporter._tw.write = write
        option = session.config.option
        option.numprocesses = min(self._spec.peers, len(self._nodes))
        # syrupy deletes the snapshots of whatever it believes did not run.
        if hasattr(option, "update_snapshots") and (self._lost_a_node or not message.whole):
            option.disable_unused_snapshots = True
        self.failures = session.testsfailed
        if message.cut_short:
            self.interrupted = True
            raise session.Interrupted("rocm-ci did not run every test")
        return True

    def _hear(self, message: Any) -> None:
        match message:
            case messages.NodeUp(name):
                given = base_input(self._spec._replace(name=name))
                node = SimpleNamespace(
                    config=self._session.config, workerinput=given, gateway=SimpleNamespace(id=name)
                )
                self._nodes[name] = node
                self._hook.pytest_configure_node(node=node)
                self._channel.send(messages.Input(name, packed(node.workerinput), self._inherited))
                self._hook.pytest_testnodeready(node=node)
            case messages.NodeDown(name, output):
                if output:
                    self._nodes[name].workeroutput = unpacked(output)
                self._lost_a_node |= not output
                self._hook.pytest_testnodedown(
                    node=self._nodes[name], error=None if output else "Not properly terminated"
                )
            case messages.Collection(ids, files):
                self._session.testscollected += len(ids)
                for name, outcome, text in files:
                    why = text if outcome == "failed" else (name, 0, f"Skipped: {text}")
                    self._hook.pytest_collectreport(
                        report=pytest.CollectReport(name, cast(Any, outcome), why, [])
                    )
                for node in self._nodes.values():
                    self._hook.pytest_xdist_node_collection_finished(node=node, ids=ids)
            case messages.Attempted():
                self._replay(message)

    def _replay(self, attempt: messages.Attempted) -> None:
        reports = []
        for kind, data in unpacked(attempt.reports) if attempt.reports else ():
            if kind == "report":
                reports.append(
                    self._hook.pytest_report_from_serializable(config=self._session.config, data=data)
                )
            else:
                self._warn(*data)
        if not reports or (attempt.failure and not any(report.failed for report in reports)):
            reports = _made_up(attempt)
        self._hook.pytest_runtest_logstart(nodeid=attempt.id, location=reports[0].location)
        for report in reports:
            if is_retried := report.failed and not attempt.final:
                report.outcome = "rerun"  # As pytest-rerunfailures has it.
            self._hook.pytest_runtest_logreport(report=report)
            if is_retried:
                break
        self._hook.pytest_runtest_logfinish(nodeid=attempt.id, location=reports[0].location)

    def _warn(self, text: str, name: str, file: str, line: int, when: str, test: str) -> None:
        category = getattr(builtins, name, None) or type(name, (Warning,), {})
        message = warnings.WarningMessage(category(text), category, file, line)
        arguments = {"warning_message": message, "when": when, "nodeid": test, "location": None}
        self._hook.pytest_warning_recorded.call_historic(kwargs=arguments)


def _made_up(attempt: messages.Attempted) -> list[Any]:
    """The reports of a test whose process could give none. Some plugins list a test only at its teardown."""
    path, line = attempt.location
    place, now = (path, line and line - 1, attempt.id.partition("::")[2]), time.time()
    passed: Any = {"outcome": "passed", "longrepr": None, "duration": 0}
    call = {"outcome": "failed", "longrepr": attempt.failure, "duration": attempt.seconds}
    phases: Any = {"setup": passed, "call": call, "teardown": passed}
    return [
        pytest.TestReport(attempt.id, place, {}, when=when, start=now, stop=now, **facts)
        for when, facts in phases.items()
    ]


def _measuring_plugin(config: pytest.Config) -> Any:
    plugin: Any = config.pluginmanager.get_plugin("_cov")
    return plugin if plugin and plugin.cov_controller else None


class WorkerCoverage:
    def __init__(self, channel: Channel, spec: Spec) -> None:
        self._channel = channel
        self._file = spec.coverage_file
        self._measured: Any = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        if getattr(early_config.known_args_namespace, "cov_source", None):
            os.environ["COVERAGE_FILE"] = self._file
        yield

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if plugin := _measuring_plugin(session.config):
            self._channel.send(MeasuresCoverage(self._file, bool(plugin.options.cov_fail_under)))
            plugin.options.cov_report, plugin.options.cov_fail_under = {}, None
            self._measured = plugin.cov_controller.cov

    def pytest_runtest_logfinish(self) -> None:
        if self._measured and not self._channel.forked:
            self._measured.save()  # A later test may take the process with it.


class CoverageReport:
    """Runs no test. pytest-cov finds the workers' data beside its own, and does the rest as usual."""

    def __init__(self, channel: Channel, files: list[str]) -> None:
        self._channel = channel
        self._files = files

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, None, None]:
        config.option.cacheclear = False
        # Other plugins would overwrite their files with an empty run.
        for plugin in config.pluginmanager.get_plugins():
            module = getattr(plugin, "__name__", type(plugin).__module__)
            if module.partition(".")[0] not in ("_pytest", "pytest_cov", __name__.partition(".")[0]):
                config.pluginmanager.unregister(plugin)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        plugin = _measuring_plugin(session.config)
        data_file = plugin.cov_controller.combining_cov.config.data_file
        for number, path in enumerate(self._files):
            shutil.copyfile(path, f"{data_file}.rocm-ci-{number}")
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        plugin = _measuring_plugin(session.config)
        table, required = plugin.cov_report.getvalue(), plugin.options.cov_fail_under
        self._channel.send(Coverage(table, plugin.cov_total, required, too_low=bool(session.testsfailed)))
