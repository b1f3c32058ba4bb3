"""Faults of a worker's end that no test explains."""

from rocm_ci.runner.context import StageContext
from rocm_ci.stages.pytest.evidence import Evidence
from rocm_ci.stages.pytest.workers import Worker

_TESTS_FAILED, _NO_TESTS = 1, 5  # pytest's exit statuses.
_AT_EXIT = "at the end of its session, and no test explains that"


class Endings:
    def __init__(self, context: StageContext, evidence: Evidence) -> None:
        self._journal = context.journal
        self._evidence = evidence
        self._doubts: list[tuple[str, str]] = []
        self._warnings_limit: int | None = None
        self._collection_warnings = self._test_warnings = 0

    def blame_none(self, worker: Worker, when: str) -> None:
        message, log = self._describe(worker, when)
        self._journal.problem(message, log=log)

    def judge_status(self, worker: Worker) -> None:
        status = worker.link.process.status
        if worker.overdue:
            self.blame_none(worker, _AT_EXIT)
        elif status == _TESTS_FAILED and worker.saw_red:
            if worker.own_status != status:  # A hook set it, perhaps for a reason of its own.
                self._doubts.append(self._describe(worker, _AT_EXIT))
        elif status != 0 and not status == worker.own_status == _NO_TESTS:
            self.blame_none(worker, _AT_EXIT)

    def count_warnings(self, limit: int, in_collection: int, in_tests: int) -> None:
        """Every worker collects, so those warnings count once."""
        self._warnings_limit = limit
        self._collection_warnings = max(self._collection_warnings, in_collection)
        self._test_warnings += in_tests

    def record(self, any_test_red: bool) -> None:
        for message, log in () if any_test_red else self._doubts:
            self._journal.problem(message, log=log)
        warnings = self._collection_warnings + self._test_warnings
        if self._warnings_limit is not None and warnings > self._warnings_limit:
            self._journal.problem(
                f"There were {warnings} warnings, over --max-warnings={self._warnings_limit}."
            )

    def _describe(self, worker: Worker, when: str) -> tuple[str, str]:
        attempt, log = self._evidence.ending(worker, when)
        return f"{attempt.message} (worker on {worker.place}).", log
