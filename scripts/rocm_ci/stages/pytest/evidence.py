"""Turns what a worker said, or left behind when it died, into attempts and their logs."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

from rocm_ci.environments.sanitizer import summary, take_reports
from rocm_ci.gpus.cgroups import out_of_memory_kills
from rocm_ci.processes.process import describe_status, signal_name
from rocm_ci.results.model import FAILURES, Attempt
from rocm_ci.runner.context import StageContext
from rocm_ci.scheduling.retries import AttemptFacts
from rocm_ci.signatures.matcher import match
from rocm_ci.stages.pytest.suite import Entry
from rocm_ci.stages.pytest.workers import Worker
from rocm_ci.text import clip, duration, join_cut

_PART_LIMIT = 96 * 1024  # So that no one part of a log crowds out the others.


def log_of(fields: dict[str, Any]) -> str:
    return "\n".join(join_cut(*part) if part[1] else part[0] for part in fields.get("log", ()))


def entry_from(fields: dict[str, Any], directory: Path) -> Entry:
    name = (
        fields["id"]
        if fields["id"] not in ("", ".")
        else os.path.relpath(fields["path"] or directory, directory)
    )
    return Entry(name, fields["path"], _attempt_from(fields), log_of(fields))


def _attempt_from(fields: dict[str, Any]) -> Attempt:
    attempt = Attempt(fields["outcome"], message=fields.get("message", ""), phase=fields.get("phase"))
    if location := fields.get("location"):
        attempt.location = (location[0], location[1])
    if properties := fields.get("properties"):
        attempt.properties = tuple(map(tuple, properties))
    return attempt


def _section(title: str, text: str) -> str:
    return f"--- {title} ---\n{clip(text, _PART_LIMIT).rstrip()}\n" if text.strip() else ""


class Evidence:
    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._memory_kills = out_of_memory_kills(context.host.files)
        self._epoch = time.time() - time.monotonic()

    def reported(self, worker: Worker, result: dict[str, Any]) -> tuple[Attempt, AttemptFacts]:
        """Records an attempt that its worker saw to the end."""
        attempt, log = _attempt_from(result), ""
        at_most = time.monotonic() - worker.began  # A test may have tampered with the worker's clock.
        attempt.seconds = min(max(result.get("seconds", at_most), 0), at_most)
        if attempt.outcome in FAILURES:
            log = f"{log_of(result)}\n{_section('Output', worker.link.output.text(worker.output_mark))}"
        if self._context.project.sanitizer and (report := take_reports(worker.reports)):
            # The fault was in a child process, or the sanitizer was told to go on.
            attempt.outcome, attempt.message, attempt.conclusive = "failed", summary(report), True
            log = f"{report}\n{log}"
        return self._record(worker, attempt, log, result)

    def died(self, worker: Worker) -> tuple[Attempt, AttemptFacts]:
        phase = worker.phase.name.lower()
        attempt, log = self.ending(worker, f"in {phase}")
        attempt.phase = phase
        return self._record(worker, attempt, log, {"left_files": True})

    def ending(self, worker: Worker, when: str) -> tuple[Attempt, str]:
        """How the worker's process ended, and all that it left."""
        status = worker.link.process.status
        report = take_reports(worker.reports) if self._context.project.sanitizer else ""
        attempt = Attempt("crashed", devices=worker.devices, worker=worker.number, slot=worker.slot)
        attempt.pid = worker.link.process.pid
        if worker.overdue:
            attempt.outcome, attempt.seconds, attempt.shortened = (
                "timeout",
                worker.ran_for,
                worker.overdue.shortened,
            )
            attempt.message = (
                f"Timed out {when} after {duration(worker.overdue.seconds)} ({worker.overdue.reason})"
            )
        else:
            attempt.signal = signal_name(status)
            attempt.seconds = time.monotonic() - (
                worker.began if worker.trial else worker.clock or worker.launched
            )
            attempt.message = (
                f"The process {describe_status(status)} {when}{self._memory_note(attempt.signal)}"
            )
        if report:
            attempt.conclusive = True
            attempt.message = f"{attempt.message}: {summary(report)}"
        parts = [
            f"{attempt.message}\n",
            _section("Sanitizer report", report),
            _section("Stacks at the time limit", worker.dump.text if worker.dump else ""),
            _section("Captured output", "\n".join([*worker.earlier, worker.link.captured()])),
            _section("Last output", worker.link.output.text(worker.output_mark)),
        ]
        return attempt, "".join(parts)

    def _memory_note(self, signal: str | None) -> str:
        if signal != "SIGKILL" or out_of_memory_kills(self._context.host.files) <= self._memory_kills:
            return ""
        self._memory_kills += 1
        return ": out of memory; the cgroup shows an OOM kill"

    def _record(
        self, worker: Worker, attempt: Attempt, log: str, result: dict[str, Any]
    ) -> tuple[Attempt, AttemptFacts]:
        trial, journal = worker.trial, self._context.journal
        assert trial
        failed = attempt.outcome in FAILURES
        signature = match(log or result["error"]) if log or "error" in result else None
        attempt.conclusive |= bool(failed and signature and signature.kind == "sanitizer")
        attempt.started, attempt.seconds = round(self._epoch + worker.began, 4), round(attempt.seconds, 4)
        attempt.devices, attempt.worker, attempt.slot = worker.devices, worker.number, worker.slot
        attempt.experiment = trial.extra
        if trial.kind != "control":
            if failed:
                attempt.log = journal.logs.save(trial.case.key[0], log)
                attempt.files = journal.logs.keep_files(trial.case.key[0], worker.test_dir)
            journal.attempt(trial.case.key, attempt)
        if result.get("left_files"):
            shutil.rmtree(worker.test_dir, ignore_errors=True)
            worker.test_dir.mkdir(parents=True, exist_ok=True)
        hopeless = attempt.conclusive or (signature is not None and not signature.retry)
        return attempt, AttemptFacts(
            attempt.outcome,
            attempt.seconds,
            blame=signature.blame if signature and not hopeless else "test",
            spoiled=signature is not None and signature.effect != "ok",
            may_rerun=result.get("may_rerun", True) and not hopeless,
        )
