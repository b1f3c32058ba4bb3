"""Makes the runner's results of what a pytest worker reported, or of what it left when it died."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

from rocm_ci.environments.sanitizer import all_output, take_reports
from rocm_ci.events.reader import signature_of
from rocm_ci.frameworks.pytest.connection import Connection, Ranks
from rocm_ci.frameworks.pytest.plugin import messages
from rocm_ci.journal.records import FAILURES, Attempt, Failure, Outcome, Raised, TestKey
from rocm_ci.processes.process import describe_status, signal_name
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import RawResult, Worker, announced_gpu_error, ends_on_gpu, section
from rocm_ci.runner.selection import Unlisted
from rocm_ci.text import join_cut, printable


class Evidence:
    """Gathers the evidence of one worker's attempt in hand."""

    def __init__(
        self,
        context: StageContext,
        worker: Worker,
        connection: Connection | Ranks,
        is_new_memory_kill: Callable[[], bool],
        lazy_results: set[TestKey] | None,
    ) -> None:
        """A worker that imports lazily adds its tests to `lazy_results`."""
        self._context, self._worker, self._connection = context, worker, connection
        self._is_new_memory_kill, self._lazy_results = is_new_memory_kill, lazy_results
        self._shown: list[str] = []  # What its finished phases printed.
        self._failures: list[messages.Failure] = []  # Those of its finished phases and subtests.

    @property
    def _printed(self) -> str:
        return self._connection.output.text(self._connection.output.start)

    @property
    def last_words(self) -> str:
        """What a dead worker printed last, after any earlier GPU error that it aborted for."""
        connection, text = self._connection, self._printed
        if signal_name(connection.status) != "SIGABRT":
            return text
        own = "\n".join([*self._shown, connection.captured(), text])
        return announced_gpu_error(connection.output, own) + text

    def mark_output(self) -> None:
        """Leaves out of any log what the worker has printed so far."""
        self._connection.output.start = self._connection.output.size()

    def keep(self, shown: messages.Shown) -> None:
        self._shown = [*self._shown[-3:], shown.text]
        self._failures += [shown.failure] if shown.failure else []

    def reported(self, result: messages.Result) -> RawResult:
        """The result of a test that the worker saw to its end. What follows is the next test's."""
        raw = RawResult(_attempt_from(result), error=result.error, may_rerun=result.may_rerun)
        raw.left_files, raw.goes_on = result.left_files, result.next_output is not None
        raw.declined = result.outcome == "xfailed" and (
            "XFailed" in result.error or "[NOTRUN]" in result.message
        )
        raw.reports = result.reports
        self._mark_if_lazy(raw.reported)
        raw.breaks_process = self._connection.broken_up
        at_most = time.monotonic() - self._worker.began  # A test may have tampered with the worker's clock.
        raw.reported.seconds = at_most if result.seconds is None else min(max(result.seconds, 0), at_most)
        if result.outcome in FAILURES:
            raw.log = f"{text_of(result.log)}\n{section('Output', self._printed)}"
            raw.absent, raw.failures = result.absent, list(map(_failure_from, result.failures))
        if self._context.project.sanitizer:
            raw.report = take_reports(self._worker.reports)
        self._shown, self._failures = [], []
        if result.next_output is not None:
            self._connection.output.start = result.next_output
        return raw

    def excused(self) -> RawResult:
        """The result of a test whose wait for the GPUs should not have been made. A failure stands."""
        if not self._failures:
            return RawResult(Attempt("not-run"), left_files=True, cut_needlessly=True)
        first, log = self._failures[0], tuple(part for one in self._failures for part in one.log)
        apart = tuple(self._failures) if self._failures[1:] else ()
        phase = "call" if first.outcome == "failed" else "setup"
        result = messages.Result(
            first.outcome, first.message, phase, log=log, failures=apart, left_files=True
        )
        return self.reported(result if apart else result._replace(raised=first.raised))

    def lost(self, when: str, phase: str | None = None) -> RawResult:
        """The result of its process, with all that it left."""
        worker, connection = self._worker, self._connection
        reported = Attempt(
            "crashed", worker.waited, devices=worker.devices, worker=worker.number, slot=worker.slot
        )
        reported.pid, reported.phase = connection.process.pid, phase
        self._mark_if_lazy(reported)
        remarks = all_output(worker.reports)
        raw = RawResult(reported, report=take_reports(worker.reports), left_files=True)
        if worker.hang:
            worker.hang.end(raw, f"Timed out {when}")
        else:
            reported.signal = signal_name(connection.status)
            raw.death = f"{connection.who} {describe_status(connection.status)} {when}"
            if reported.signal == "SIGKILL" and self._is_new_memory_kill():
                raw.death += ": out of memory; the cgroup shows an OOM kill"
        shown = self._shown
        # The runtime prints and aborts in a thread of its own, so a phase may end between the two.
        announced = reported.signal == "SIGABRT" and ends_on_gpu(signature_of("\n".join(shown)))
        if self._failures or (phase == "teardown" and not announced):
            raw.earlier, shown = "\n".join(shown), shown if announced else []
            raw.failures = list(map(_failure_from, self._failures))
        raw.log += (
            section("Captured output", "\n".join([*shown, connection.captured()]))
            + section("The sanitizer's output", "" if remarks == raw.report else remarks)
            + section("Last output", self.last_words)
        )
        return raw

    def _mark_if_lazy(self, attempt: Attempt) -> None:
        if self._lazy_results is not None and self._worker.planned:
            attempt.lazy = True
            self._lazy_results.add(self._worker.planned.case.key)


def unlisted_from(file: messages.Uncollected, directory: Path) -> Unlisted:
    """What is reported for a file that failed to import, or skipped itself."""
    name = file_id(file.id, file.path, directory)
    return Unlisted(name, file.path, _attempt_from(file.result), text_of(file.result.log))


def file_id(pytests_id: str, path: str, directory: Path) -> str:
    """pytest has no id for a file outside its root."""
    return os.path.relpath(directory / path, directory) if pytests_id in ("", ".") else pytests_id


def text_of(log: tuple[messages.Excerpt, ...]) -> str:
    return "\n".join(join_cut(*part) if part[1] else part[0] for part in log)


def _attempt_from(result: messages.Result) -> Attempt:
    return Attempt(
        cast(Outcome, result.outcome),
        message=result.message,
        phase=result.phase,
        location=result.location,
        properties=result.properties,
        never_ran=result.never_ran,
        raised=_raised_from(result.raised),
    )


def _failure_from(failure: messages.Failure) -> tuple[Failure, str]:
    outcome = cast(Outcome, failure.outcome)
    return Failure(outcome, failure.message, raised=_raised_from(failure.raised)), text_of(failure.log)


def _raised_from(thrown: tuple[messages.Thrown, ...]) -> tuple[Raised, ...]:
    return tuple(
        Raised(one.kind, printable(one.message), one.frames, one.statement, one.items) for one in thrown
    )
