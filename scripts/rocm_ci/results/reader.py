"""Reads a journal, finished or not, into `Results`."""

import gc
import json
import math
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from rocm_ci.config.identity import JobId
from rocm_ci.errors import UsageError
from rocm_ci.results.completeness import add_to_digest
from rocm_ci.results.journal import JOURNAL
from rocm_ci.results.model import (
    FORMAT,
    Attempt,
    Finding,
    Job,
    Notice,
    Problem,
    Results,
    StageRecord,
    TestKey,
    TestResult,
    final_outcome,
)
from rocm_ci.text import one_line

Record = dict[str, Any]
_Model = TypeVar("_Model", Attempt, Finding, Job, Problem, StageRecord)
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


def read_results(folder: Path) -> Results:
    """Tests get their outcomes here. `results.whole` judges the whole, and triage adds the causes."""
    path = folder / JOURNAL
    reader = _Reader(folder)
    collecting = gc.isenabled()
    gc.disable()  # Nothing here is garbage, and scanning it again and again doubles the time.
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                reader.read(number, line)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Name a folder that rocm-ci wrote.") from error
    finally:
        if collecting:
            gc.enable()
    return reader.finish()


def read_job(folder: Path, line: bytes) -> Job | None:
    """The execution that this line of the folder's journal begins, if it begins one."""
    if b'"job"' not in line[:20]:
        return None
    try:
        record = json.loads(line.decode())
        return _job_from(folder, record) if record["event"] == "job" else None
    except _DAMAGE:
        return None


def read_jobs(folder: Path) -> list[Job]:
    """The journal's executions, found without parsing the rest."""
    with (folder / JOURNAL).open("rb") as lines:
        return [job for line in lines if (job := read_job(folder, line))]


def _job_from(folder: Path, record: Record) -> Job:
    check_format(folder / JOURNAL, _number(record["format"]))
    return _build(Job, {**record, "stages": [], "ended": None})


def check_format(path: Path, version: object) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this rocm-ci reads formats up to {FORMAT}. Upgrade rocm-ci."
        )


def _exactly(kind: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if type(value) is not kind:
            raise TypeError(f"expected {kind.__name__}")
        return value

    return check


def _seconds(value: Any) -> float:
    if not (math.isfinite(value) and 0 <= value < 1e11):
        raise ValueError("not a time")
    return float(value)


def _converter(hint: Any) -> Callable[[Any], Any]:
    """Checks JSON against a model's annotation, so that damage never reaches a report."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return {value: value for value in arguments}.__getitem__
    if origin is None:
        special: dict[Any, Callable[[Any], Any]] = {float: _seconds, JobId: JobId.from_json}
        return (lambda value: value) if hint is Any else special.get(hint) or _exactly(hint)
    inner = [_converter(argument) for argument in arguments if argument not in (..., type(None))]
    if origin in (Union, UnionType):
        return lambda value: None if value is None else inner[0](value)
    if origin is dict:
        return lambda value: {key: inner[1](item) for key, item in value.items()}
    if len(inner) == 1:
        return lambda value: origin(map(inner[0], value))
    return lambda value: tuple(convert(item) for convert, item in zip(inner, value, strict=True))


@cache
def _converters(model: type) -> dict[str, Callable[[Any], Any]]:
    hints = get_type_hints(model)
    return {field.name: _converter(hints[field.name]) for field in fields(model)}


def _build(model: type[_Model], record: Record) -> _Model:
    kind: type = model
    convert = _converters(kind)
    return model(**{name: convert[name](value) for name, value in record.items() if name in convert})


_text, _number = _exactly(str), _exactly(int)


def _ran(attempt: Attempt) -> bool:
    return attempt.outcome not in ("skipped", "not-run") and attempt.phase != "import"


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._results = Results(folder)
        self._firsts: dict[str, Job] = {}  # By token: the execution that a chain of reruns began with.
        self._tests: dict[tuple[str, str], dict[TestKey, TestResult]] = {}  # By first token and stage.
        self._job: Job | None = None
        self._stage: StageRecord | None = None
        self._abandoned: dict[tuple[str, str], str] = {}  # The reasons, by first token and stage.
        self._damaged: list[int] = []
        self._torn: int | None = None
        self._handlers: dict[str, Callable[[Record], None]] = {
            "job": self._on_job,
            "stage": self._on_stage,
            "selected": self._on_selected,
            "collection": self._on_collection,
            "attempt": self._on_attempt,
            "finding": self._on_finding,
            "gpu-time": self._on_gpu_time,
            "problem": self._on_problem,
            "notice": self._on_notice,
            "label": self._on_label,
            "stage-end": self._on_stage_end,
            "stage-abandoned": self._on_stage_abandoned,
            "end": self._on_end,
            "merged": self._on_merged,
        }

    def read(self, number: int, line: bytes) -> None:
        if line.isspace():
            return
        torn, self._torn = self._torn, None
        event = None
        try:
            record = json.loads(line.decode())
            event = record["event"]
            self._handlers[event](record)
        except _DAMAGE:
            if event is None and self._job and self._job.ended is None:
                self._torn = number  # No damage if it proves to be the last line of a killed execution.
            else:
                self._damaged.append(number)
        if torn and event not in ("job", "merged"):
            self._damaged.append(torn)

    def finish(self) -> Results:
        self._leave_job()
        results = self._results
        path = results.folder / JOURNAL
        if self._damaged:
            message = f"{path}:{min(self._damaged)}: the journal is damaged, so results may be missing"
            results.problems.append(Problem(f"{message}. Run the job again.", "unsound"))
        elif not results.jobs:
            results.problems.append(Problem(f"{path} is empty: the run never began.", "unsound"))
        for job in results.jobs:
            if self._firsts[job.token] is job:
                self._gather(job)
        return results

    def _gather(self, first: Job) -> None:
        executions = [job for job in self._results.jobs if self._firsts[job.token] is first]
        records = [stage for job in executions for stage in job.stages]
        for name in dict.fromkeys([*first.id.stages, *(stage.name for stage in records)]):
            tests = self._tests.get((first.token, name), {})
            if not tests and not any(stage.name == name and stage.ended for stage in records):
                reason = self._abandoned.get((first.token, name))
                attempts = [Attempt("not-run", message=one_line(reason))] if reason else []
                self._results.tests.append(TestResult(name, first, name, attempts=attempts, unreached=True))
            for test in tests.values():
                test.outcome = final_outcome(test.attempts, bool(test.finding and test.finding.excused))
            self._results.tests.extend(tests.values())

    def _current(self) -> tuple[Job, StageRecord | None]:
        """The first execution of the current job, and the current stage."""
        if self._job is None:
            raise ValueError("a record outside any job")
        return self._firsts[self._job.token], self._stage

    def _open_stage(self) -> StageRecord:
        if self._stage is None:
            raise ValueError("a record outside any stage")
        return self._stage

    def _test(self, test_id: str, occurrence: int) -> TestResult:
        test = self._stage_tests.get((test_id, occurrence))
        if test is None:
            test = TestResult(
                _text(test_id), self._current()[0], self._open_stage().name, _number(occurrence)
            )
            self._stage_tests[test_id, occurrence] = test
        return test

    def _leave_job(self) -> None:
        if self._job and self._job.ended is None:
            message = "The run was cut short: its supervisor was killed, or is still running."
            self._results.problems.append(Problem(message, "unsound", None, True, self._current()[0]))
        self._job = self._stage = None
        self._stage_tests: dict[TestKey, TestResult] = {}

    def _on_job(self, record: Record) -> None:
        self._leave_job()
        job = _job_from(self._results.folder, record)
        if job.token in self._firsts:
            raise ValueError("one execution twice")
        self._firsts[job.token] = self._firsts[job.continues] if job.continues else job
        self._results.jobs.append(job)
        self._job = job
        self._inherited = [old for old in self._results.problems if old.job is self._firsts[job.token]]
        self._redone: set[str] = set()

    def _on_stage(self, record: Record) -> None:
        first, _ = self._current()
        assert self._job
        self._stage = _build(StageRecord, record)
        self._job.stages.append(self._stage)
        self._stage_tests = self._tests.setdefault((first.token, self._stage.name), {})
        self._waiting: set[TestKey] = set()  # In a rerun: selected, and not yet settled.
        # A pass from before must not stand in for a test that is now skipped or gone.
        self._ran_before = {key for key, test in self._stage_tests.items() if any(map(_ran, test.attempts))}

    def _on_selected(self, record: Record) -> None:
        stage = self._open_stage()
        for path, tests in record["files"]:
            for test_id, occurrence, line in tests:
                test = self._test(test_id, occurrence)
                test.path = None if path is None else _text(path)
                test.line = None if line is None else _number(line)
            if stage.collection:
                stage.share = add_to_digest(stage.share, (test[0] for test in tests))
            if self._inherited:
                self._waiting.update((test[0], test[1]) for test in tests)

    def _on_collection(self, record: Record) -> None:
        self._open_stage().collection = (_number(record["size"]), _number(record["digest"]))

    def _on_attempt(self, record: Record) -> None:
        attempt = _build(Attempt, record)
        test = self._test(*record["test"])
        test.attempts.append(attempt)
        if attempt.outcome != "not-run":
            self._waiting.discard((test.id, test.occurrence))
        if self._ran_before and _ran(attempt):
            self._ran_before.discard((test.id, test.occurrence))

    def _on_finding(self, record: Record) -> None:
        self._test(*record["test"]).finding = _build(Finding, record)

    def _on_gpu_time(self, record: Record) -> None:
        stage = self._open_stage()
        stage.gpu_seconds = {use: _seconds(seconds) for use, seconds in record["seconds"].items()}
        stage.restart_seconds, stage.lazy = _seconds(record["restarts"]), bool(record["lazy"])

    def _on_problem(self, record: Record) -> None:
        problem = _build(Problem, record)
        problem.job, stage = self._current()
        problem.stage = stage.name if stage else None
        self._results.problems.append(problem)

    def _on_notice(self, record: Record) -> None:
        first, stage = self._current()
        self._results.notices.append(Notice(_text(record["message"]), first, stage.name if stage else None))

    def _on_label(self, record: Record) -> None:
        self._current()[0].labels.append(_text(record["label"]))

    def _on_stage_end(self, record: Record) -> None:
        stage = self._open_stage()
        stage.ended = _seconds(record["ended"])
        whole = stage.whole and not self._waiting and not (stage.kind == "pytest" and self._ran_before)
        if whole:
            self._redone.add(stage.name)
        self._clear(stage.name, whole)
        self._stage, self._stage_tests = None, {}

    def _on_stage_abandoned(self, record: Record) -> None:
        self._abandoned[self._current()[0].token, self._open_stage().name] = _text(record["reason"])
        self._stage, self._stage_tests = None, {}

    def _on_end(self, record: Record) -> None:
        first, _ = self._current()
        assert self._job
        self._job.ended = _seconds(record["ended"])
        self._clear(None, whole=self._redone.issuperset(first.id.stages))

    def _on_merged(self, record: Record) -> None:
        self._results.merged = True

    def _clear(self, stage: str | None, whole: bool) -> None:
        """A rerun makes up for an interruption by finishing, and for other problems by running it all."""
        cleared = {id(old) for old in self._inherited if old.stage == stage and (whole or old.interruption)}
        self._results.problems = [kept for kept in self._results.problems if id(kept) not in cleared]
