"""Writes the journal: every fact, as it happens, so that a run killed at any moment tells the truth."""

import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any

from msgspec import to_builtins
from msgspec.structs import replace

from rocm_ci.errors import ProblemCode, UnsoundError
from rocm_ci.journal import records
from rocm_ci.journal.logs import LogStore, cannot_write
from rocm_ci.journal.records import (
    FAILURES,
    JOURNAL,
    JOURNAL_FORMAT,
    Attempt,
    Execution,
    Finding,
    ListedTest,
    Record,
    Severity,
    StageStart,
    TestKey,
    to_json,
    to_lines,
)
from rocm_ci.plan import JobId
from rocm_ci.text import MESSAGE_LIMIT, Scrubber, one_line
from rocm_ci.words import slug

FAILURE_MESSAGE_LIMIT = 4000
# A secret such as "passed" must not damage the records' own vocabulary.
_OUR_WORDS = frozenset(
    {"event", "outcome", "severity", "code", "kind", "token", "continues", "action", "verdict"}
    | {"isolate", "gpus", "workers_per_card", "pin", "sanitizer"}
)


def new_token(mode: str) -> str:
    return f"{slug(mode, 40)}-{secrets.token_hex(4)}"


def append(folder: Path, *added: Record) -> None:
    """Adds records that belong to no execution, and hold no secret."""
    if added:
        try:
            with open_to_append(folder) as journal:
                journal.write(b"".join(to_json(record) + b"\n" for record in added))
        except OSError as error:
            raise cannot_write(folder / JOURNAL, error) from error


def open_to_append(folder: Path, buffering: int = -1) -> IO[bytes]:
    """Opens a journal at the start of a line, since its last writer may have been killed within one."""
    journal = (folder / JOURNAL).open("a+b", buffering=buffering)
    if (size := journal.tell()) and os.pread(journal.fileno(), 1, size - 1) != b"\n":
        journal.write(b"\n")
    return journal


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
        self._file = open_to_append(folder, buffering=0)
        execution.started, execution.format = execution.started or time.time(), JOURNAL_FORMAT
        self.write(execution)

    def write(self, record: Record) -> None:
        """Appends any record. Those that name tests or files have methods of their own."""
        self._write(self._scrubbed(to_builtins(record)) if self.scrub else record)

    @contextmanager
    def stage(self, start: StageStart, directory: str = "") -> Iterator[None]:
        """Opens a stage, whose paths are from `directory`. Left by an exception, it reads as cut short."""
        self._directory = directory
        self.write(replace(start, started=time.time()))
        yield
        self.write(records.StageEnd(time.time()))

    def select(self, *files: tuple[str | None, list[ListedTest]]) -> None:
        """Lists the tests of some files, which must run. Those that get no attempt are `not-run`."""
        listed = [
            (
                path and self.scrub(self._from_job(path)),
                list(map(self._listed, tests)) if self.scrub else tests,
            )
            for path, tests in files
        ]
        self._write(records.Listed(listed))

    def attempt(self, test: TestKey, attempt: Attempt) -> None:
        if len(attempt.message) > MESSAGE_LIMIT and attempt.outcome in FAILURES:
            attempt.failures = attempt.all_failures  # Rules read the message beyond its first line's length.
            attempt.raised = ()
        if attempt.message:
            attempt.message = one_line(self.scrub(attempt.message))
        record = replace(attempt, test=self._key(test))
        if attempt.failures:
            record.failures = tuple(
                replace(one, message=one_line(self.scrub(one.message), FAILURE_MESSAGE_LIMIT))
                for one in attempt.failures
            )
        if attempt.location:
            record.location = (self._from_job(attempt.location[0]), attempt.location[1])
        self.write(record)

    def passes(self, attempts: Iterable[Attempt]) -> None:
        """Records many plain passes at once. Each names its test."""
        if not self.scrub:
            return self._write(*attempts)
        return self._write(*(replace(one, test=one.test and self._key(one.test)) for one in attempts))

    def finding(self, test: TestKey, finding: Finding) -> None:
        self.write(replace(finding, test=self._key(test)))

    def withdraw(self, tests: Iterable[TestKey], whole: bool = False) -> None:
        self.write(records.Withdrawn(list(map(self._key, tests)), whole))

    def groups(self, members: Iterable[Iterable[TestKey]]) -> None:
        self.write(records.Groups([list(map(self._key, group)) for group in members]))

    def in_doubt(self, tests: Sequence[TestKey]) -> None:
        if tests:
            self.write(records.InDoubt(list(map(self._key, tests))))

    def problem(
        self,
        code: ProblemCode,
        message: str,
        severity: Severity = "red",
        log: str = "",
        interruption: bool = False,
    ) -> None:
        """Records what is no single test's failure. `log` is the evidence, as text."""
        saved = self.logs.save("problem", log) if log else None
        self.write(records.ProblemFound(message, severity, code, saved, interruption))

    def error(self, error: UnsoundError) -> None:
        """Records what stopped a stage or the job."""
        self.problem(
            error.code,
            str(error),
            "unsound",
            error.log,
            interruption=error.code in ("cut-short", "cancelled"),
        )

    def note(self, message: str) -> None:
        self.write(records.Noted(message))

    def warn(self, message: str) -> None:
        self.write(records.Warned(message))

    def end(self) -> None:
        self.write(records.End(time.time()))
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

    def _listed(self, test: ListedTest) -> ListedTest:
        name, occurrence = self._key((test.id, test.occurrence))
        return replace(test, id=name, occurrence=occurrence, function=self.scrub(test.function))

    def _from_job(self, path: str) -> str:
        return os.path.normpath(Path(self._directory, path)) if self._directory else path

    def _write(self, *records: object) -> None:
        line = to_lines(records)
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise cannot_write(self.folder / JOURNAL, error) from error

    def _scrubbed(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.scrub(value)
        if isinstance(value, list | tuple):
            return [self._scrubbed(item) for item in value]
        if isinstance(value, dict):
            return {key: item if key in _OUR_WORDS else self._scrubbed(item) for key, item in value.items()}
        return value


def record_errors(folder: Path, job: JobId, errors: Iterable[UnsoundError], **facts: Any) -> None:
    """Adds an execution that ran nothing, with any errors that make it unsound. `facts` are its fields."""
    journal = Journal(folder, Execution(job, new_token(job.mode), **facts))
    for error in errors:
        journal.error(error)
    journal.end()
