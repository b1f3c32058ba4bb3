"""Spares the terminal reporter its work for each test: nobody reads a worker's row of dots."""

from typing import Any

import pytest


def quieten(config: pytest.Config) -> None:
    """The reporter stays, with true `stats`, since plugins and conftests write to it and judge by it."""
    reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
    if type(reporter).__module__ != "_pytest.terminal":
        return
    status_of = config.hook.pytest_report_teststatus

    def count(report: pytest.TestReport) -> None:
        silent = report.when != "call" and report.passed
        category = "" if silent else status_of(report=report, config=config)[0]
        reporter.stats.setdefault(category, []).append(report)

    def ignore(*_: object) -> None:
        return

    hooks = config.hook
    for hook, replacement in (
        (hooks.pytest_runtest_logstart, ignore),
        (hooks.pytest_runtest_logreport, count),
        (hooks.pytest_runtest_logfinish, ignore),
    ):
        for implementation in hook.get_hookimpls():
            if implementation.plugin is reporter:
                setattr(implementation, "function", replacement)  # noqa: B010 - It is declared final.
