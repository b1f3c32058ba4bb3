"""Writes the journal: every fact, as it happens, so that a run killed at any moment tells the truth.

A journal is a series of executions. Each begins with a `job` record; the records after a `stage`
record belong to that stage. `results.reader` reads it back.
"""

import json
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, asdict, fields
from itertools import count
from pathlib import Path
from typing import Any

from rocm_ci.config.identity import JobId
from rocm_ci.errors import UnsoundError
from rocm_ci.results.logs import LogStore
from rocm_ci.results.model import (
    FAILURES,
    JOURNAL_FORMAT,
    Attempt,
    Execution,
    Fault,
    Finding,
    Severity,
    StageRecord,
    TestKey,
)
from rocm_ci.scrubber import Scrubber
from rocm_ci.text import MESSAGE_LIMIT, one_line
from rocm_ci.words import slug

JOURNAL = "journal.jsonl"

FAULT_MESSAGE_LIMIT = 4000

Selected = tuple[str, int, int | None]

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_ATTEMPT_DEFAULTS = [(field.name, field.default) for field in fields(Attempt)]


def new_token(mode: str) -> str:
    return f"{slug(mode, 40)}-{secrets.token_hex(4)}"


def _set_fields(record: Execution | StageRecord) -> dict[str, Any]:
    defaults = {field.name: field.default for field in fields(record)}
    return {name: value for name, value in asdict(record).items() if value != defaults.get(name, MISSING)}


class Journal:
    """Appends one execution to a folder's journal. Everything is scrubbed as it is written."""

    def __init__(self, folder: Path, execution: Execution, scrub: Scrubber | None = None) -> None:
        self.execution = execution
        self.folder = folder
        self.scrub = scrub or Scrubber()
        self.logs = LogStore(folder, execution.token, self.scrub)
        self._directory = ""
        self._scrubbed_keys: dict[TestKey, TestKey] = {}
        self._taken: set[TestKey] = set()
        self._path = folder / JOURNAL
        self._file = self._path.open("a+b", buffering=0)
        size = self._file.tell()
        if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            self._file.write(b"\n")  # The last writer was killed in the middle of a record.
        execution.started = execution.started or time.time()
        self._write({"event": "job", "format": JOURNAL_FORMAT, **_set_fields(execution)})

    @contextmanager
    def stage(self, record: StageRecord, directory: str = "") -> Iterator[None]:
        """Opens a stage, whose paths are from `directory`. Left by an exception, it reads as cut short."""
        self._directory = directory
        record.started = time.time()
        self._write({"event": "stage", **_set_fields(record)})
        yield
        self._write({"event": "stage-end", "ended": time.time()})

    def abandon_stage(self, reason: str) -> None:
        """Closes a stage that was left by an exception, when the job goes on."""
        self._write({"event": "stage-abandoned", "reason": reason})

    def select(self, path: str | None, tests: Iterable[Selected]) -> None:
        """Lists tests (id, occurrence, line) that must run. Those that get no attempt are `not-run`."""
        self.select_files([(path, list(tests))])

    def select_files(self, files: list[tuple[str | None, list[Selected]]]) -> None:
        """Lists several files' tests in one record, so that a killed run lists all of them or none."""
        if self.scrub:
            files = [(path, [(*self._key(test[:2]), test[2]) for test in tests]) for path, tests in files]
        files = [(path and self._from_job(path), tests) for path, tests in files]
        self._write({"event": "selected", "files": files})

    def collection(self, size: int, digest: int) -> None:
        """Records what all shards of this stage must add up to."""
        self._write({"event": "collection", "size": size, "digest": digest})

    def attempt(self, test: TestKey, attempt: Attempt) -> None:
        """Records an attempt. It selects the test too, if `select` has not."""
        record: dict[str, Any] = {"event": "attempt", "test": self._key(test)}
        if len(attempt.message) > MESSAGE_LIMIT and attempt.outcome in FAILURES:
            attempt.faults = attempt.all_faults  # Rules read the message beyond its first line's length.
        if attempt.message:
            attempt.message = one_line(self.scrub(attempt.message))
        for name, default in _ATTEMPT_DEFAULTS:
            if (value := getattr(attempt, name)) != default:
                record[name] = value
        if attempt.faults:
            record["faults"] = list(map(self._fault, attempt.faults))
        if attempt.location:
            record["location"] = (self._from_job(attempt.location[0]), attempt.location[1])
        self._write(record)

    def finding(self, test: TestKey, finding: Finding) -> None:
        self._write({"event": "finding", "test": self._key(test), **asdict(finding)})

    def withdraw(self, tests: Iterable[TestKey], whole: bool = False) -> None:
        """Takes back what proves too little: each test's last attempt, or with `whole` the tests."""
        self._write({"event": "withdrawn", "tests": list(map(self._key, tests)), "whole": whole})

    def owe_teardown(self, worker: int, scope: str, owed: bool) -> None:
        """Records that a worker set up, or tore down, a fixture that the tests under `scope` share."""
        self._write({"event": "teardown", "worker": worker, "scope": scope, "owed": owed})

    def owe_coverage(self, owed: bool) -> None:
        self._write({"event": "coverage", "owed": owed})

    def instrumented(self) -> None:
        """Records that the stage loaded code which was built with the sanitizer."""
        self._write({"event": "instrumented"})

    def density(self, workers: int, settled: bool) -> None:
        """Records the count of workers that `auto` came to."""
        self._write({"event": "density", "workers": workers, "settled": settled})

    def versions(self, versions: Mapping[str, str]) -> None:
        self._write({"event": "versions", "versions": versions})

    def used_gpu(self, used: bool) -> None:
        """Records whether the stage used the GPUs that it held. Once is enough."""
        self._write({"event": "used-gpu", "used": used})

    def flaky_is_red(self) -> None:
        """Records that the stage's own arguments ask for it."""
        self._write({"event": "flaky-is-red"})

    def gpu_time(self, seconds: Mapping[str, float], restart_seconds: float = 0, lazy: bool = False) -> None:
        self._write({"event": "gpu-time", "seconds": seconds, "restarts": restart_seconds, "lazy": lazy})

    def problem(
        self, message: str, severity: Severity = "red", log: str = "", interruption: bool = False
    ) -> None:
        """Records a fault of no single test. `log` is the evidence, as text."""
        saved = self.logs.save("problem", log) if log else None
        record = {"message": message, "severity": severity, "log": saved, "interruption": interruption}
        self._write({"event": "problem", **record})

    def notice(self, message: str) -> None:
        self._write({"event": "notice", "message": message})

    def label(self, label: str) -> None:
        """Qualifies the verdict."""
        self._write({"event": "label", "label": label})

    def end(self) -> None:
        """Records the execution's end, without which it reads as cut short."""
        self._write({"event": "end", "ended": time.time()})
        self._file.close()

    def _key(self, test: TestKey) -> TestKey:
        """The key under which a test is stored. Ids that scrub alike get occurrences, and so stay apart."""
        if not self.scrub or "***" not in (name := self.scrub(test[0])):
            return test
        if test not in self._scrubbed_keys:
            free = next(number for number in count(test[1]) if (name, number) not in self._taken)
            self._scrubbed_keys[test] = (name, free)
            self._taken.add((name, free))
        return self._scrubbed_keys[test]

    def _fault(self, fault: Fault) -> dict[str, Any]:
        return {**asdict(fault), "message": one_line(self.scrub(fault.message), FAULT_MESSAGE_LIMIT)}

    def _from_job(self, path: str) -> str:
        return os.path.normpath(Path(self._directory, path)) if self._directory else path

    def _write(self, record: dict[str, Any]) -> None:
        line = (_encode(self._scrubbed(record) if self.scrub else record) + "\n").encode()
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise UnsoundError(
                f"cannot write {self._path}: {error.strerror}. Free some space, or choose another --out."
            ) from error

    def _scrubbed(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.scrub(value)
        if isinstance(value, list | tuple):
            return [self._scrubbed(item) for item in value]
        if isinstance(value, dict):
            return {key: item if key in _OUR_WORDS else self._scrubbed(item) for key, item in value.items()}
        return value


def record_problems(folder: Path, job: JobId, faults: Iterable[str], log: str = "", **facts: Any) -> None:
    """Adds an execution that ran nothing, and says why the results are unsound. `facts` are its fields."""
    journal = Journal(folder, Execution(job, new_token(job.mode), **facts))
    for fault in faults:
        journal.problem(fault, "unsound", log)
    journal.end()


# A secret such as "passed" must not damage the records' own vocabulary.
_OUR_WORDS = frozenset({"event", "outcome", "severity", "kind", "token", "continues"})
