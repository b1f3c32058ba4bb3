"""Turns pytest's reports of one test into one result."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from .channel import Channel, Phase
from .exceptions import exceptions_of
from .messages import Excerpt, Failure, InFixtures, Result, Shown, Thrown
from .node import Node
from .replaced import Raised, limits_call_only, may_rerun, raised_by

_HEAD, _TAIL = 64 * 1024, 192 * 1024
_OF_SUBTESTS = re.compile(r"contains \d+ failed subtest")
_OF_THE_RUNTIME = re.compile(r"(?:by GPU|by agent) node-\d|HSA_STATUS_ERROR_")

Report = pytest.TestReport | pytest.CollectReport
# Of the test in hand, by the `id` of each failed report. An attribute would reach other plugins' files.
_EXCEPTIONS: dict[int, tuple[Thrown, ...]] = {}


def _is_subtest(report: pytest.TestReport) -> bool:
    return type(report).__name__ in ("SubtestReport", "SubTestReport")


def skip_reason(report: Report) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return str(reason).removeprefix("Skipped: ")[:2000]


def head_and_tail(text: str) -> Excerpt:
    if len(text) <= _HEAD + _TAIL:
        return text, 0, ""
    return text[:_HEAD], len(text) - _HEAD - _TAIL, text[-_TAIL:]


def _message(report: Report) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None:
        return str(crash.message)[:4000]
    lines = report.longreprtext.strip().splitlines() or [""]
    return next((line[1:].strip() for line in reversed(lines) if line.startswith("E ")), lines[-1])[:4000]


def _location(report: Report, directory: Path) -> tuple[str, int] | None:
    """The deepest line of the traceback that is the project's own."""
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", ())
    places = [getattr(entry, "reprfileloc", None) for entry in entries]
    for place in reversed([*places, getattr(report.longrepr, "reprcrash", None)]):
        path = directory / place.path if place else None
        if place and path and path.is_relative_to(directory) and "site-packages" not in path.parts:
            return str(path.relative_to(directory)), int(place.lineno)
    return None


def _failed_itself(report: Report) -> bool:
    """Whether it failed by itself. pytest also fails a test merely because its subtests did."""
    return report.failed and not (isinstance(report.longrepr, str) and _OF_SUBTESTS.match(report.longrepr))


def _ran_body(report: pytest.TestReport) -> bool:
    """Whether this is of a test's own code, which neither skipped itself nor called `pytest.xfail`."""
    if report.when == "call" and report.skipped:
        return hasattr(report, "wasxfail") and "XFailed" not in _message(report)
    return report.when == "call"


def _account(report: Report) -> str:
    return f"--- {report.head_line or report.nodeid} ({report.when}) ---\n{report.longreprtext}"


def _raised(report: Report) -> tuple[Thrown, ...]:
    return _EXCEPTIONS.get(id(report), ())


def _failure(report: Report) -> Failure:
    output = (f"--- {name} ---\n{text}" for name, text in report.sections if name.endswith(str(report.when)))
    log = tuple(map(head_and_tail, (_account(report), *output)))
    return Failure("failed" if report.when == "call" else "error", _message(report), log, _raised(report))


def failure_of(reports: Sequence[Report], directory: Path) -> Result:
    """The message, place and log of the failures among these reports."""
    failed = [report for report in reports if report.failed]
    failures = list(filter(_failed_itself, failed)) or failed
    parts = map(_account, failed)
    sections = dict.fromkeys(
        tuple(section) for report in (*failures, reports[-1]) for section in report.sections
    )
    log = tuple(map(head_and_tail, (*parts, *(f"--- {name} ---\n{text}" for name, text in sections))))
    first = failures[0]
    apart = tuple(map(_failure, failures)) if len(failed) > 1 or first.when == "teardown" else ()
    result = Result("failed", _message(first), first.when, _location(first, directory), log, failures=apart)
    return result if apart else result._replace(raised=_raised(first))


class Recorder:
    def __init__(self, channel: Channel, test_dir: str, node: Node) -> None:
        self._channel = channel
        self.failures = 0  # The failed reports that went into results, as pytest's session counts them.
        self._test_dir, self._node = test_dir, node
        self._reports: list[pytest.TestReport] = []
        self._listdir, self._clock = os.listdir, time.perf_counter

    def pytest_configure(self, config: pytest.Config) -> None:
        self._directory = config.invocation_params.dir
        self._call_only_by_default = bool(config.getini("timeout_func_only"))

    def begin(self, item: pytest.Item) -> None:
        self._item = item
        _EXCEPTIONS.clear()
        self._reports = []
        self._raised: list[Raised] = []
        self._thrown: tuple[str, tuple[Thrown, ...]] = ("", ())  # For the next report, with its message.
        self._began = self._clock()
        self._channel.enter(Phase.SETUP)
        self._call_only = limits_call_only(item, self._call_only_by_default)
        if self._call_only:
            self._channel.send(InFixtures(True))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        fixtures = getattr(item, "fixturenames", ())
        if "capfd" in fixtures or "capfdbinary" in fixtures:
            self._channel.share_output("capfd")

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self._raised += raised_by(item, call.excinfo.value)
            self._thrown = exceptions_of(call.excinfo, item)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)
        if report.failed and self._thrown[0] == _message(report):  # Otherwise a plugin has rewritten it.
            _EXCEPTIONS[id(report)] = self._thrown[1]
        if not _is_subtest(report):
            self._channel.enter(Phase.CALL if report.when == "setup" and report.passed else Phase.TEARDOWN)
            if self._call_only and report.when != "teardown" and not self._channel.forked:
                self._channel.send(InFixtures(not (report.when == "setup" and report.passed)))
        if (report.sections or report.failed) and report.when != "teardown":
            self._keep_for_a_crash(report)

    def _keep_for_a_crash(self, report: pytest.TestReport) -> None:
        """Sends what a phase showed. Capture starts afresh in each, so a later crash would lose it."""
        texts = [text for name, text in report.sections if name.endswith(str(report.when))]
        text = "\n".join([report.longreprtext, *texts] if report.failed else texts)
        if text and not self._channel.forked:
            self._channel.send(Shown(text[-_HEAD:], _failure(report) if _failed_itself(report) else None))

    def _keep_gpu_error(self) -> None:
        """The runtime may abort for it only in a later test, when pytest has dropped this one's output."""
        for _, text in self._reports[-1].sections if self._reports else ():
            if found := _OF_THE_RUNTIME.search(text):
                line = text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
                os.write(self._channel.stderr, f"{line[:_HEAD]}\n".encode(errors="replace"))

    def end(self, may_go_on: bool) -> bool:
        """Sends the result, and says whether to go on. Anything unusual waits for the supervisor's word."""
        result = self.result()
        if result.log:
            self.failures += sum(
                _failed_itself(one) and not hasattr(one, "wasxfail") for one in self._reports
            )
        else:
            self._keep_gpu_error()
        try:
            left = bool(self._listdir(self._test_dir))
        except OSError:
            left = True  # The supervisor makes it anew.
        goes_on = (
            may_go_on
            and not left
            and result.outcome in ("passed", "skipped")
            and self._channel.take_prefetched()
        )
        next_output = self._channel.output_size() if goes_on else None
        self._channel.enter(Phase.BETWEEN_TESTS)  # First, or a death now would be blamed on the next test.
        seconds = round(self._clock() - self._began, 6)
        self._channel.send(
            result._replace(
                seconds=seconds, left_files=left, next_output=next_output, reports=self._node.take_heard()
            )
        )
        return goes_on

    def errors(self) -> str:
        """What the test has raised so far, expected or not."""
        return "\n".join(report.longreprtext for report in self._reports if not report.passed)

    def result(self) -> Result:
        """What the reports so far come to."""
        result = self._verdict(self._reports)
        if result.outcome in ("error", "xfailed") and not any(map(_ran_body, self._reports)):
            result = result._replace(never_ran=True)
        if pairs := self._item.user_properties:
            return result._replace(properties=tuple((str(name), str(value)[:2000]) for name, value in pairs))
        return result

    def _verdict(self, reports: list[pytest.TestReport]) -> Result:
        if any(report.failed for report in reports):
            failure = failure_of(reports, self._directory)
            in_call = any(report.failed and report.when == "call" for report in reports)
            retry = may_rerun(self._item, failure.message, self._raised)
            return failure._replace(outcome="failed" if in_call else "error", may_rerun=retry)
        for report in reports:
            if _is_subtest(report) or not (report.skipped or (report.passed and report.when == "call")):
                continue
            if not hasattr(report, "wasxfail"):
                return Result("skipped", skip_reason(report)) if report.skipped else Result("passed")
            reason = str(report.wasxfail or "")
            return (
                Result("xfailed", reason, error=_message(report))
                if report.skipped
                else Result("xpassed", reason)
            )
        return Result("not-run", "pytest never called this test")


def quieten(config: pytest.Config) -> None:
    """Quietens pytest's reporter. It stays, with true `stats`, since plugins write to it and judge by it."""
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
