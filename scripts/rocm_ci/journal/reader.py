"""Reads a journal, finished or not, into `Results`. It gathers facts, and judges nothing."""

import gc
import hashlib
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import astuple

from rocm_ci.errors import UsageError
from rocm_ci.journal import records, upgrade
from rocm_ci.journal.history import History
from rocm_ci.journal.model import Job, Note, Problem, Results, StageRecord, TestResult, final_outcome
from rocm_ci.journal.names import covering
from rocm_ci.journal.records import (
    JOURNAL,
    JOURNAL_FORMAT,
    OPENING,
    Attempt,
    Comparison,
    Execution,
    Record,
    TestKey,
)
from rocm_ci.terms import without_addresses
from rocm_ci.text import one_line

DIGEST_RANGE = 2**128
_HEADINGS = (OPENING, b'{"event":"comparison"', b'{"event":"merged"')
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def read_results(folder: Path) -> Results:
    reader = _Reader(folder)
    try:
        with without_collector(), (folder / JOURNAL).open("rb") as lines:
            for number, line in enumerate(lines, 1):
                reader.read(number, line)
            return reader.finish()
    except OSError as error:
        raise UsageError(
            f"{folder / JOURNAL}: {error.strerror}. Name a folder that rocm-ci wrote."
        ) from error


@contextmanager
def without_collector() -> Iterator[None]:
    """Pauses garbage collection: results hold no garbage, and scanning them takes as long as the work."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def read_heading(folder: Path, line: bytes) -> Record | None:
    """The record of this line if it needs none before it: an `Execution`, a `Comparison` or `Merged`."""
    if not (b'"job"' in (start := line[:24]) or b'"comparison"' in start or b'"merged"' in start):
        return None
    try:
        version = json.loads(line)["format"] if b'"job"' in start else JOURNAL_FORMAT
        check_format(folder / JOURNAL, version, JOURNAL_FORMAT)
        return records.decode(line) if version == JOURNAL_FORMAT else upgrade.upgraded(line)
    except DAMAGE:
        return None


def read_executions(folder: Path) -> list[Execution]:
    """The journal's executions, found without parsing the rest."""
    with (folder / JOURNAL).open("rb") as lines:
        return [one for line in lines if isinstance(one := read_heading(folder, line), Execution)]


def check_format(path: Path, version: object, newest: int) -> None:
    if isinstance(version, int) and version > newest:
        raise UsageError(
            f"{path} has format {version}, and this rocm-ci reads formats up to {newest}. Upgrade rocm-ci."
        )


def add_to_digest(start: tuple[int, int], ids: Iterable[str]) -> tuple[int, int]:
    """Adds ids to a count and a sum of hashes. Order does not matter, so shards add up to the whole."""
    size, digest = start
    for test_id in ids:
        name = without_addresses(test_id).encode("utf-8", "backslashreplace")
        digest += int.from_bytes(hashlib.blake2b(name, digest_size=16).digest(), "big")
        size += 1
    return size, digest % DIGEST_RANGE


def _ran(attempt: Attempt) -> bool:
    """Whether it ran, or tried to: a failed set-up did."""
    declined = attempt.outcome in ("skipped", "not-run") or (
        attempt.outcome == "xfailed" and attempt.never_ran
    )
    return not declined and attempt.phase != "import"


class _StageReader:
    """Takes in the records of one stage of one execution. `tests` are those of all the job's executions."""

    def __init__(self, job: Job, stage: StageRecord, tests: dict[TestKey, TestResult]) -> None:
        self._job, self.stage, self._tests = job, stage, tests
        self._revision = sum(one.code_changed for one in job.reruns)
        self._waiting: set[TestKey] = set()  # In a rerun: listed, and not yet run.
        # A pass from before must not count for a test that is now skipped or gone.
        self._ran_before = {key for key, test in tests.items() if any(map(_ran, test.attempts))}
        # By worker and scope: for each fixture that is set up, how many tests the worker had run before.
        self._fixtures: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        self._ran_in: defaultdict[int | None, list[TestResult]] = defaultdict(list)  # By worker.
        self._leases: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._durations: dict[float, float] = {}

    def read(self, record: Record) -> None:
        match record:
            case Attempt(test=(_, _) as key):
                record.test, record.revision = None, self._revision
                self._attempted(key, record)
            case records.Listed(files):
                for path, tests in files:
                    self._listed(path, tests)
            case records.Finding(test=(_, _) as key):
                self._test(key).finding = record
            case records.Withdrawn(keys, whole):
                self._withdrawn(keys, whole)
            case records.Groups(members):
                self.stage.groups = [*(self.stage.groups or ()), *members]
                self._must_rerun(key for group in members for key in group)
            case records.InDoubt(keys):
                self._must_rerun(keys)
            case records.SharedFixture(worker, scope, True):
                self._fixtures[worker, scope].append(len(self._ran_in[worker]))
            case records.SharedFixture(worker, scope):
                del self._fixtures[worker, scope][-1:]
            case records.StageEnd(ended):
                self.stage.ended = ended
                lost = self._waiting or (self.stage.traits.lists and self._ran_before)
                self.stage.ran_all_again = self.stage.whole and not lost
            case _:
                self._describe(record)

    def leave(self) -> None:
        """If the stage was cut short, marks the tests whose teardown or retry was still to come."""
        for test in self._tests.values() if self.stage.ended is None else ():
            test.must_rerun |= any(last.may_be_the_card for last in test.attempts[-1:])
        for (worker, scope), starts in self._fixtures.items():
            if starts and self.stage.ended is None:
                within = covering([scope])
                for test in self._ran_in[worker][starts[0] :]:
                    test.must_rerun |= scope in ("", ".") or within(test.id)

    def _describe(self, record: Record) -> None:
        stage = self.stage
        match record:
            case records.Collection(size, digest):
                stage.collection = size, digest
            case records.Matched(names):
                stage.matched = stage.matched.union(names)
            case records.Deselected(ids):
                stage.deselected += tuple(ids)
            case records.Instrumented():
                stage.instrumented = True
            case records.BuiltInstrumented():
                stage.built_instrumented = True
            case records.UsedGpu(used):
                stage.used_gpu = stage.used_gpu or used
            case records.FlakyIsRed():
                stage.flaky_is_red = True
            case records.WorkersChosen(workers, settled):
                stage.workers = workers, settled
            case records.GpuTime():
                stage.gpu_time = record
            case _:
                raise ValueError("no record of a stage")

    def _test(self, key: TestKey) -> TestResult:
        test = self._tests.get(key)
        if test is None:
            test = self._tests[key] = TestResult(key[0], self._job, self.stage.name, key[1])
        return test

    def _listed(self, path: str | None, tests: list[records.ListedTest]) -> None:
        function = ""  # Neighbours share one string.
        if self.stage.collection:
            self.stage.share = add_to_digest(self.stage.share, (test.id for test in tests))
        if self._job.reruns:
            self._waiting.update((test.id, test.occurrence) for test in tests)
        tests.reverse()
        while tests:  # Frees each as it goes.
            listed = tests.pop()
            test = self._test((listed.id, listed.occurrence))
            function = function if function == listed.function else listed.function
            test.path, test.line, test.function = path, listed.line, function or test.id
            test.kind, test.no_cases = listed.kind, listed.no_cases

    def _attempted(self, key: TestKey, attempt: Attempt) -> None:
        test = self._test(key)
        # With half a million tests, each spare byte counts: `append` would reserve room for four.
        attempt.devices = self._leases.setdefault(attempt.devices, attempt.devices)
        attempt.seconds = self._durations.setdefault(attempt.seconds, attempt.seconds)
        test.attempts = test.attempts + [attempt]  # noqa: RUF005
        if attempt.outcome != "not-run":
            self._waiting.discard(key)
            test.must_rerun = False
            if self._fixtures and attempt.outcome != "skipped":
                self._ran_in[attempt.worker].append(test)
        if self._ran_before and _ran(attempt):
            self._ran_before.discard(key)

    def _must_rerun(self, keys: Iterable[TestKey]) -> None:
        for test in filter(None, map(self._tests.get, keys)):
            test.must_rerun |= any(map(_ran, test.attempts))

    def _withdrawn(self, keys: list[TestKey], whole: bool) -> None:
        for key in keys:
            if whole:
                del self._tests[key]
            else:  # An attempt from an earlier execution must not count in its place.
                self._tests[key].attempts[-1:] = []
                self._tests[key].must_rerun = True


class _Reader:
    """Takes in a journal line by line."""

    def __init__(self, folder: Path) -> None:
        self._results = Results(folder)
        self._jobs: dict[str, Job] = {}  # By the token of each of their executions.
        self._tests: defaultdict[tuple[Job, str], dict[TestKey, TestResult]] = defaultdict(dict)  # By stage.
        self._abandoned: dict[tuple[Job, str], str] = {}  # The reasons, by stage.
        self._execution: Execution | None = None
        self._stage: _StageReader | None = None
        self._decode = records.decode
        self._damaged: list[int] = []
        self._torn: int | None = None

    def read(self, number: int, line: bytes) -> None:
        if line.isspace():
            return
        torn, self._torn = self._torn, None
        try:
            if heading := read_heading(self._results.folder, line):
                self._execution, torn = None if torn else self._execution, None
                self._begin(heading)
            else:
                self._add(self._decode(line))
        except DAMAGE:
            running = self._execution and self._execution.ended is None
            opening = any(start.startswith(line.rstrip()[: len(start)]) for start in _HEADINGS)
            if (running or opening) and not _is_json(line):
                torn = None if opening else torn
                self._torn = number  # No damage if it proves to be the last line of a killed execution.
            else:
                self._damaged.append(number)
        if torn:
            self._damaged.append(torn)

    def finish(self) -> Results:
        self._leave_stage()
        results = self._results
        results.damaged_line = min(self._damaged, default=None)
        for job in results.jobs:
            self._gather(job)
            results.tests += job.tests
        older = [job for job in results.jobs if job.first.format < 3]
        if older := [job for job in older if not any(one.source for one in job.comparisons)]:
            _recover_comparisons(results, older)
        return results

    def _gather(self, job: Job) -> None:
        job.comparisons.sort(key=lambda one: (one.rank, one.token))
        for name in dict.fromkeys([*job.id.stages, *(stage.name for stage in job.stages)]):
            tests, stages = self._tests[job, name].values(), [one for one in job.stages if one.name == name]
            if not tests and not any(stage.ended for stage in stages):
                reason = self._abandoned.get((job, name))
                attempts = [Attempt("not-run", message=one_line(reason))] if reason else []
                job.tests.append(TestResult(name, job, name, kind="stage", attempts=attempts))
            for test in tests:
                test.outcome = final_outcome(test.attempts, bool(test.finding and test.finding.explained))
                if job.first.format < 3:
                    upgrade.identify(test, stages[0].traits.lists)
            job.tests += tests

    def _begin(self, record: Record) -> None:
        results = self._results
        match record:
            case Comparison():
                record.history = sys.intern(record.history)  # Shards have the same.
                for job in filter(None, map(self._jobs.get, record.jobs)):
                    job.comparisons.append(record)
            case records.Merged(lasting, whole):
                results.merged |= lasting
                results.all_shards = whole or results.merged
            case Execution(token=token, continues=continues):
                self._leave_stage()
                self._execution = None
                if token in self._jobs:
                    raise ValueError("one execution twice")
                job = self._jobs[token] = self._jobs[continues] if continues else Job(record)
                if continues:
                    job.reruns.append(record)
                else:
                    results.jobs.append(job)
                results.executions.append(record)
                results.stages[token], results.problems[token] = [], []
                results.all_shards, record.ended, self._execution = results.merged, None, record
                self._decode = records.decode if record.format == JOURNAL_FORMAT else upgrade.upgraded

    def _add(self, record: Record) -> None:
        if self._stage and self._execution and isinstance(record, Attempt):  # Nearly all are.
            return self._stage.read(record)
        if (execution := self._execution) is None:
            raise ValueError("a record outside any job")
        job, stage = self._jobs[execution.token], self._stage.stage.name if self._stage else None
        match record:
            case records.StageStart(name):
                self._stage = _StageReader(job, StageRecord(*astuple(record)), self._tests[job, name])
                job.stages.append(self._stage.stage)
                self._results.stages[execution.token].append(self._stage.stage)
            case records.ProblemFound(message, severity, code, log, interruption):
                problem = Problem(code, message, severity, job, stage, log, interruption)
                self._results.problems[execution.token].append(problem)
            case records.Noted(message):
                self._results.notes.append(Note(message, job, stage))
            case records.Warned(message):
                job.warnings.append(message)
            case records.Versions(versions, own):
                execution.versions |= versions
                execution.own_versions += own
            case records.BaseTried():
                job.base_tried.append(record)
            case records.Written(files):
                execution.written |= files
            case records.CoverageDue(due):
                job.coverage_due = due
            case records.End(ended):
                execution.ended = ended
            case _:
                self._add_to_stage(job, record)
        return None

    def _add_to_stage(self, job: Job, record: Record) -> None:
        if self._stage is None:
            raise ValueError("a record outside any stage")
        if isinstance(record, records.StageAbandoned):
            self._abandoned[job, self._stage.stage.name] = record.reason
        else:
            self._stage.read(record)
        if isinstance(record, records.StageAbandoned | records.StageEnd):
            self._leave_stage()

    def _leave_stage(self) -> None:
        if self._stage:
            self._stage.leave()
        self._stage = None


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except DAMAGE:
        return False
    return True


def _recover_comparisons(results: Results, jobs: list[Job]) -> None:
    """Before format 3, only the folder's history.json told what a run was compared with."""
    history = History.load(results.folder)
    earlier = history.before(results) if history.holds(results.executions) or not history.runs else History()
    for job in jobs:
        if own := earlier.of_mode(job.id.mode):
            token = job.first.token
            job.comparisons.insert(
                0, Comparison(f"{token}-compared", (token,), 0, "the history", history=own)
            )
