"""Reads a journal, finished or not, into `Results`."""

import gc
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import convert

from rocm_ci.errors import UsageError
from rocm_ci.results.completeness import add_to_digest
from rocm_ci.results.journal import JOURNAL
from rocm_ci.results.model import (
    JOURNAL_FORMAT,
    Attempt,
    Execution,
    Finding,
    Job,
    Notice,
    Problem,
    Results,
    Seconds,
    StageRecord,
    TestKey,
    TestResult,
    final_outcome,
)
from rocm_ci.results.names import covering
from rocm_ci.text import one_line

Record = dict[str, Any]
_Files = list[tuple[str | None, list[tuple[str, int, int | None]]]]  # Each test's id, occurrence and line.
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


def read_results(folder: Path) -> Results:
    """Reads a folder's tests and their outcomes. `jobs.judge` checks the whole, and adds the causes."""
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


def read_execution(folder: Path, line: bytes) -> Execution | None:
    """The execution that this line of the folder's journal begins, if it begins one."""
    if b'"job"' not in line[:20]:
        return None
    try:
        record = json.loads(line.decode())
        return _execution_from(folder, record) if record["event"] == "job" else None
    except _DAMAGE:
        return None


def read_executions(folder: Path) -> list[Execution]:
    """The journal's executions, found without parsing the rest."""
    with (folder / JOURNAL).open("rb") as lines:
        return [job for line in lines if (job := read_execution(folder, line))]


def _execution_from(folder: Path, record: Record) -> Execution:
    check_format(folder / JOURNAL, convert(record["format"], int), JOURNAL_FORMAT)
    return convert({**record, "stages": [], "ended": None}, Execution)


def check_format(path: Path, version: object, newest: int) -> None:
    if isinstance(version, int) and version > newest:
        raise UsageError(
            f"{path} has format {version}, and this rocm-ci reads formats up to {newest}. Upgrade rocm-ci."
        )


def _ran(attempt: Attempt) -> bool:
    return attempt.outcome not in ("skipped", "not-run") and attempt.phase != "import"


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._results = Results(folder)
        self._jobs: dict[str, Job] = {}  # By the token of each of their executions.
        self._tests: dict[tuple[Job, str], dict[TestKey, TestResult]] = {}  # By stage.
        self._abandoned: dict[tuple[Job, str], str] = {}  # The reasons, by stage.
        self._execution: Execution | None = None
        self._stage: StageRecord | None = None
        # By worker and scope: for each teardown that is owed, how many tests the worker had run before.
        self._teardowns: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        self._ran_in: defaultdict[int | None, list[TestResult]] = defaultdict(list)  # By worker.
        self._damaged: list[int] = []
        self._torn: int | None = None
        self._handlers: dict[str, Callable[[Record], None]] = {
            "job": self._on_job,
            "stage": self._on_stage,
            "selected": self._on_selected,
            "collection": self._on_collection,
            "attempt": self._on_attempt,
            "finding": self._on_finding,
            "withdrawn": self._on_withdrawn,
            "teardown": self._on_teardown,
            "coverage": self._on_coverage,
            "instrumented": self._on_instrumented,
            "density": self._on_density,
            "versions": self._on_versions,
            "used-gpu": self._on_used_gpu,
            "flaky-is-red": lambda _: self._job.strict_stages.add(self._open_stage().name),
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
            if event is None and self._execution and self._execution.ended is None:
                self._torn = number  # No damage if it proves to be the last line of a killed execution.
            else:
                self._damaged.append(number)
        if torn and event not in ("job", "merged"):
            self._damaged.append(torn)

    def finish(self) -> Results:
        self._leave_execution()
        results = self._results
        path = results.folder / JOURNAL
        if self._damaged:
            message = f"{path}:{min(self._damaged)}: the journal is damaged, so results may be missing"
            results.problems.append(Problem(f"{message}. Run the job again.", "unsound"))
        elif not results.jobs:
            results.problems.append(Problem(f"{path} is empty: the run never began.", "unsound"))
        for job in results.jobs:
            self._gather(job)
            results.tests += job.tests
        return results

    def _gather(self, job: Job) -> None:
        for name in dict.fromkeys([*job.id.stages, *(stage.name for stage in job.stages)]):
            tests = self._tests.get((job, name), {})
            if not tests and not any(stage.name == name and stage.ended for stage in job.stages):
                reason = self._abandoned.get((job, name))
                attempts = [Attempt("not-run", message=one_line(reason))] if reason else []
                job.tests.append(TestResult(name, job, name, attempts=attempts, unreached=True))
            for test in tests.values():
                test.outcome = final_outcome(test.attempts, bool(test.finding and test.finding.excused))
            job.tests += tests.values()

    def _open_execution(self) -> Execution:
        if self._execution is None:
            raise ValueError("a record outside any job")
        return self._execution

    @property
    def _job(self) -> Job:
        return self._jobs[self._open_execution().token]

    def _open_stage(self) -> StageRecord:
        if self._stage is None:
            raise ValueError("a record outside any stage")
        return self._stage

    def _test(self, test_id: str, occurrence: int) -> TestResult:
        test = self._stage_tests.get((test_id, occurrence))
        if test is None:
            test = TestResult(test_id, self._job, self._open_stage().name, occurrence)
            self._stage_tests[test_id, occurrence] = test
        return test

    def _leave_execution(self) -> None:
        if self._execution and self._execution.ended is None:
            message = "The run was cut short: its supervisor was killed, or is still running."
            self._results.problems.append(Problem(message, "unsound", None, True, self._job))
        self._execution = None
        self._leave_stage()

    def _leave_stage(self) -> None:
        """If it was cut short, marks the tests whose fixtures were never torn down."""
        for (worker, scope), starts in self._teardowns.items():
            if starts and self._stage and self._stage.ended is None:
                within = covering([scope])
                for test in self._ran_in[worker][starts[0] :]:
                    test.owed |= scope in ("", ".") or within(test.id)
        self._teardowns.clear()
        self._ran_in.clear()
        self._stage = None
        self._stage_tests: dict[TestKey, TestResult] = {}

    def _on_job(self, record: Record) -> None:
        self._leave_execution()
        execution = _execution_from(self._results.folder, record)
        if execution.token in self._jobs:
            raise ValueError("one execution twice")
        job = self._jobs[execution.token] = (
            self._jobs[execution.continues] if execution.continues else Job(execution)
        )
        if execution.continues:
            job.reruns.append(execution)
        else:
            self._results.jobs.append(job)
        self._results.executions.append(execution)
        self._execution = execution
        self._inherited = [old for old in self._results.problems if old.job is job]
        self._redone: set[str] = set()

    def _on_stage(self, record: Record) -> None:
        execution, self._stage = self._open_execution(), convert(record, StageRecord)
        execution.stages.append(self._stage)
        self._stage_tests = self._tests.setdefault((self._job, self._stage.name), {})
        self._waiting: set[TestKey] = set()  # In a rerun: selected, and not yet settled.
        # A pass from before must not stand in for a test that is now skipped or gone.
        self._ran_before = {key for key, test in self._stage_tests.items() if any(map(_ran, test.attempts))}

    def _on_selected(self, record: Record) -> None:
        stage = self._open_stage()
        for path, tests in convert(record["files"], _Files):
            for test_id, occurrence, line in tests:
                test = self._test(test_id, occurrence)
                test.path, test.line = path, line
            if stage.collection:
                stage.share = add_to_digest(stage.share, (test[0] for test in tests))
            if self._inherited:
                self._waiting.update((test[0], test[1]) for test in tests)

    def _on_collection(self, record: Record) -> None:
        self._open_stage().collection = convert((record["size"], record["digest"]), tuple[int, int])

    def _on_attempt(self, record: Record) -> None:
        attempt = convert(record, Attempt)
        test = self._test(*convert(record["test"], TestKey))
        test.attempts.append(attempt)
        if attempt.outcome != "not-run":
            self._waiting.discard((test.id, test.occurrence))
            test.owed = False
            if self._teardowns and attempt.outcome != "skipped":
                self._ran_in[attempt.worker].append(test)
        if self._ran_before and _ran(attempt):
            self._ran_before.discard((test.id, test.occurrence))

    def _on_finding(self, record: Record) -> None:
        self._test(*convert(record["test"], TestKey)).finding = convert(record, Finding)

    def _on_withdrawn(self, record: Record) -> None:
        for key in convert(record["tests"], list[TestKey]):
            if record["whole"]:
                del self._stage_tests[key]
            else:  # An attempt from an earlier execution must not stand in for it.
                self._stage_tests[key].attempts[-1:] = []
                self._stage_tests[key].owed = True

    def _on_teardown(self, record: Record) -> None:
        worker, scope = convert((record["worker"], record["scope"]), tuple[int, str])
        starts = self._teardowns[worker, scope]
        if record["owed"]:
            starts.append(len(self._ran_in[worker]))
        else:
            del starts[-1:]

    def _on_coverage(self, record: Record) -> None:
        self._job.owes_coverage = convert(record["owed"], bool)

    def _on_instrumented(self, record: Record) -> None:
        self._open_stage().instrumented = True

    def _on_density(self, record: Record) -> None:
        self._open_stage().workers = convert((record["workers"], record["settled"]), tuple[int, bool])

    def _on_versions(self, record: Record) -> None:
        self._open_execution().versions |= convert(record["versions"], dict[str, str])

    def _on_used_gpu(self, record: Record) -> None:
        stage = self._open_stage()
        stage.used_gpu = stage.used_gpu or convert(record["used"], bool)

    def _on_gpu_time(self, record: Record) -> None:
        stage = self._open_stage()
        stage.gpu_seconds = convert(record["seconds"], dict[str, Seconds])
        stage.restart_seconds, stage.lazy = convert(record["restarts"], Seconds), bool(record["lazy"])

    def _on_problem(self, record: Record) -> None:
        problem = convert(record, Problem)
        problem.job, problem.stage = self._job, self._stage.name if self._stage else None
        self._results.problems.append(problem)

    def _on_notice(self, record: Record) -> None:
        stage = self._stage.name if self._stage else None
        self._results.notices.append(Notice(convert(record["message"], str), self._job, stage))

    def _on_label(self, record: Record) -> None:
        self._job.first.labels.append(convert(record["label"], str))

    def _on_stage_end(self, record: Record) -> None:
        stage = self._open_stage()
        stage.ended = convert(record["ended"], Seconds)
        whole = stage.whole and not self._waiting and not (stage.traits.lists and self._ran_before)
        if whole:
            self._redone.add(stage.name)
        self._clear(stage.name, whole)
        self._leave_stage()

    def _on_stage_abandoned(self, record: Record) -> None:
        self._abandoned[self._job, self._open_stage().name] = convert(record["reason"], str)
        self._leave_stage()

    def _on_end(self, record: Record) -> None:
        self._open_execution().ended = convert(record["ended"], Seconds)
        self._clear(None, whole=self._redone.issuperset(self._job.id.stages))

    def _on_merged(self, record: Record) -> None:
        self._results.merged = True

    def _clear(self, stage: str | None, whole: bool) -> None:
        """Drops the problems that a rerun mends: interruptions by finishing, others by running it all."""
        cleared = {id(old) for old in self._inherited if old.stage == stage and (whole or old.interruption)}
        self._results.problems = [kept for kept in self._results.problems if id(kept) not in cleared]
