"""The judgements that a job needs while it runs: which tests to skip, and which failures to let be."""

from rocm_ci.jobs.decoders import Decoders
from rocm_ci.results.history import History
from rocm_ci.results.journal import Journal
from rocm_ci.results.model import FAILURES, Attempt, Job, TestKey, TestResult
from rocm_ci.triage.changes import is_passable, was_in
from rocm_ci.triage.diagnosis import key_of
from rocm_ci.triage.evidence import faults_of
from rocm_ci.triage.known_issues import Rulebook
from rocm_ci.triage.patterns import on_budget


class LiveRules:
    """It comes to the same answers as the judge will, from the same rules and the same history."""

    def __init__(self, journal: Journal, decoders: Decoders, history: History | None = None) -> None:
        """`history` is given where old failures pass."""
        self._journal, self._decoders, self._history = journal, decoders, history
        self._book = Rulebook(journal.execution.rules)
        self.may_skip = any(rule.action == "skip" for rule in self._book.rules)
        self.may_tolerate = any(rule.action == "tolerate" for rule in self._book.rules)

    def skipped_by(self, test_id: str) -> str | None:
        rule = self._book.skipping(test_id, self._journal.execution)
        return rule.name if rule else None

    def tolerates(self, stage: str, test_id: str, attempt: Attempt) -> bool:
        if not self.may_tolerate or attempt.outcome not in FAILURES:
            return False
        faults = faults_of(self._journal.folder, self._result(stage, (test_id, 0), attempt))
        self._decoders.decode(faults)
        with on_budget():
            return all(self._book.first_match(fault)[1] for fault in faults)

    def passes_as_old(self, stage: str, test: TestKey, attempt: Attempt) -> bool:
        result = self._result(stage, test, attempt)
        if not self._history or not self._history.recent(result):
            return False
        result.cause_key = key_of(faults_of(self._journal.folder, result))
        return is_passable(result, was_in(self._history, result))

    def _result(self, stage: str, test: TestKey, attempt: Attempt) -> TestResult:
        job = Job(self._journal.execution)
        return TestResult(test[0], job, stage, test[1], attempts=[attempt], outcome=attempt.outcome)
