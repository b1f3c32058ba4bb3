"""Journals one program that runs tests by itself: a stage's command, or a shard of a Bazel target.

Its JUnit cases are the tests. The program has an entry of its own only when it wrote no cases, or when
they do not explain how it ended.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from rocm_ci.environments.sanitizer import is_report
from rocm_ci.events.assertions import ends_within_a_case
from rocm_ci.journal.imported import ImportedTest, list_cases, occurrences
from rocm_ci.journal.records import FAILURES, RED, Attempt, ListedTest, TestKey
from rocm_ci.runner.context import StageContext


class Program:
    def __init__(
        self, context: StageContext, key: TestKey, prefix: str = "", taken: Counter[str] | None = None
    ) -> None:
        """Starts one program's record. Programs that may write the same case ids share `taken`."""
        self._journal = context.journal
        self._key = key
        self._prefix = prefix
        self._taken = Counter() if taken is None else taken
        self._keys: dict[TestKey, TestKey] = {}  # A case's place in its file -> its key in the stage.
        self._listed = {key: ListedTest(*key, kind="program")}
        self._has_entry = key in context.left.red

    def announce(self) -> None:
        """Lists the program's own entry, which is `not-run` until it has an attempt."""
        self._journal.select((None, [self.listed(self._key)]))

    def listed(self, key: TestKey) -> ListedTest:
        """The program itself, or one of its cases."""
        return self._listed[key]

    def record(
        self, ending: Attempt, log: str, cases: Sequence[ImportedTest] | None, files: Path | None = None
    ) -> dict[TestKey, list[Attempt]]:
        """Records one attempt, and returns what was red in it. `cases` is None where none are expected."""
        red_cases = any(case.outcome in RED for case in cases or ())
        if files and (red_cases or ending.outcome in FAILURES):
            ending.files = self._journal.logs.keep_files(self._key[0], files)
        red = self._record_cases(cases or (), ending, log)
        if ending.outcome == "failed" and ends_within_a_case(log):
            ending.phase = "unfinished"
        explained = ending.outcome == "failed" and red_cases and not ending.conclusive and not ending.phase
        if cases is None or (not explained and (ending.outcome != "passed" or self._has_entry)):
            self._has_entry = True
            entry = replace(ending)
            if entry.outcome in FAILURES:
                entry.log = self._journal.logs.save(self._key[0], log)
            self.announce()
            self._journal.attempt(self._key, entry)
            red |= {self._key: [entry]} if entry.outcome in RED else {}
        elif self._has_entry:  # This time it ran to its end, and its cases tell the rest.
            self._journal.attempt(self._key, replace(ending, outcome="passed", message=""))
        return red

    def _record_cases(
        self, cases: Sequence[ImportedTest], ending: Attempt, log: str
    ) -> dict[TestKey, list[Attempt]]:
        red: dict[TestKey, list[Attempt]] = {}
        keyed = {self._key_of(*place): case for place, case in occurrences(cases).items()}
        self._listed = list_cases(self._journal, keyed) | self._listed
        elapsed = 0.0  # JUnit has no start times, so the cases are taken to follow each other.
        files_are_shared = bool(ending.files) and sum(case.outcome in RED for case in cases) > 1
        for key, case in keyed.items():
            reported = any(is_report(text) for _, text in case.attempts if text)
            if case.attempts[-1][0].outcome in FAILURES and not case.attempts[-1][1]:
                case.borrow(log, alone=len(cases) == 1)
            for attempt in case.saved(self._journal.logs, key[0]):
                attempt.devices, attempt.experiment = ending.devices, ending.experiment
                attempt.properties += ending.properties
                if ending.started:  # A cached result has none, and so need not have used a GPU now.
                    attempt.started = ending.started + max(min(elapsed, ending.seconds - attempt.seconds), 0)
                    elapsed += attempt.seconds
                if attempt.outcome in FAILURES:
                    attempt.files, attempt.signature = ending.files, ending.signature
                    attempt.status = ending.status
                    attempt.conclusive, attempt.bystander = reported, ending.bystander
                    attempt.script_unfinished = ending.script_unfinished
                    if files_are_shared:
                        attempt.failures = tuple(
                            replace(one, own_files=False) for one in attempt.all_failures
                        )
                self._journal.attempt(key, attempt)
                if case.outcome in RED and attempt.outcome in RED:
                    red.setdefault(key, []).append(attempt)
        return red

    def _key_of(self, case_id: str, place: int) -> TestKey:
        """A case's key in the stage, which is the same for every attempt of this program."""
        if (case_id, place) not in self._keys:
            self._keys[case_id, place] = (self._prefix + case_id, self._taken[case_id])
            self._taken[case_id] += 1
        return self._keys[case_id, place]
