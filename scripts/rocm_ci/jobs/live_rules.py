"""The judgements that a job needs while it runs: which tests to skip, and which failures to let be."""

from rocm_ci.jobs.decoders import Decoders
from rocm_ci.results.journal import Journal
from rocm_ci.results.model import FAILURES, Attempt, Job, TestResult
from rocm_ci.triage.evidence import faults_of
from rocm_ci.triage.known_issues import Rulebook
from rocm_ci.triage.patterns import on_budget


class LiveRules:
    """What the rules say while a job runs: which tests to skip, and which failures to let be."""

    def __init__(self, journal: Journal, decoders: Decoders) -> None:
        self._journal, self._decoders = journal, decoders
        self._book = Rulebook(journal.execution.rules)
        self._skipping = [rule for rule in self._book.rules if rule.action == "skip"]
        self.may_skip = bool(self._skipping)
        self.may_tolerate = any(rule.action == "tolerate" for rule in self._book.rules)

    def skipped_by(self, test_id: str) -> str | None:
        job = self._journal.execution
        if not any(rule.by_name(test_id, job) for rule in self._skipping):
            return None
        first = next(rule for rule in self._book.rules if rule.by_name(test_id, job))
        return first.name if first.action == "skip" else None

    def tolerates(self, stage: str, test_id: str, attempt: Attempt) -> bool:
        if not self.may_tolerate or attempt.outcome not in FAILURES:
            return False
        test = TestResult(test_id, Job(self._journal.execution), stage, attempts=[attempt])
        faults = faults_of(self._journal.folder, test)
        self._decoders.decode(faults)
        with on_budget():
            return all(self._book.first_match(fault)[1] for fault in faults)
