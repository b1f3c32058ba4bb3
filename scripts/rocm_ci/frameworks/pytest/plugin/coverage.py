"""pytest-cov across workers: each only measures, and one last session combines, reports and judges."""

import os
import shutil
from collections.abc import Generator
from typing import Any

import pytest

from .channel import Channel
from .messages import Coverage, MeasuresCoverage, Spec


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

    def __init__(self, channel: Channel, spec: Spec) -> None:
        self._channel = channel
        self._spec = spec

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
        for number, path in enumerate(self._spec.combine or ()):
            shutil.copyfile(path, f"{data_file}.rocm-ci-{number}")
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        plugin = _measuring_plugin(session.config)
        table, required = plugin.cov_report.getvalue(), plugin.options.cov_fail_under
        self._channel.send(Coverage(table, plugin.cov_total, required, too_low=bool(session.testsfailed)))
