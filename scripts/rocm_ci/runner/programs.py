"""Journals one program that runs tests by itself: a stage's command, or a shard of a Bazel target.

Its JUnit cases are the tests. The program has an entry of its own only when it wrote no cases, or when
they do not explain how it ended.
"""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rocm_ci.environments.sanitizer import is_report
from rocm_ci.results.importers.cases import ImportedTest
from rocm_ci.results.model import FAILURES, RED, Attempt, TestKey
from rocm_ci.runner.context import StageContext


def signal_behind(status: int) -> str | None:
    """The signal that an exit status stands for, if any. Shells and Bazel give 128 + N for signal N."""
    try:
        return signal.Signals(-status if status < 0 else status - 128).name
    except ValueError:
        return None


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
        self._has_entry = key in context.left.red

    def record(
        self, ending: Attempt, log: str, cases: Sequence[ImportedTest] | None, files: Path | None = None
    ) -> set[TestKey]:
        """Records one attempt, and returns what was red in it. `cases` is None where none are expected."""
        red_cases = any(case.outcome in RED for case in cases or ())
        kept = None
        if files and (red_cases or ending.outcome in FAILURES):
            kept = self._journal.logs.keep_files(self._key[0], files)
        red = self._record_cases(cases or (), replace(ending, files=kept), log)
        explained = ending.outcome == "failed" and red_cases and not ending.conclusive
        if cases is None or (not explained and (ending.outcome != "passed" or self._has_entry)):
            self._has_entry = True
            saved = self._journal.logs.save(self._key[0], log) if ending.outcome in FAILURES else None
            self._journal.attempt(self._key, replace(ending, log=saved, files=kept))
            red |= {self._key} if ending.outcome in RED else set()
        return red

    def _record_cases(self, cases: Sequence[ImportedTest], ending: Attempt, log: str) -> set[TestKey]:
        red = set()
        seen: Counter[str] = Counter()
        elapsed = 0.0  # JUnit has no start times, so the cases are taken to follow each other.
        for case in cases:
            key = self._key_of(case.id, seen[case.id])
            seen[case.id] += 1
            red |= {key} if case.outcome in RED else set()
            if case.path:
                self._journal.select(case.path, [(*key, case.line)])
            for attempt, text in case.attempts:
                attempt = replace(attempt, devices=ending.devices, experiment=ending.experiment)
                attempt.properties += ending.properties
                if ending.started:  # A cached result has none, and so need not have used a GPU now.
                    attempt.started = ending.started + max(min(elapsed, ending.seconds - attempt.seconds), 0)
                    elapsed += attempt.seconds
                if attempt.outcome in FAILURES:
                    attempt.log = self._journal.logs.save(key[0], text or log)
                    attempt.files, attempt.signature = ending.files, ending.signature
                    attempt.conclusive = is_report(text)
                self._journal.attempt(key, attempt)
        return red

    def _key_of(self, case_id: str, place: int) -> TestKey:
        """A case's key in the stage, which is the same for every attempt of this program."""
        if (case_id, place) not in self._keys:
            self._keys[case_id, place] = (self._prefix + case_id, self._taken[case_id])
            self._taken[case_id] += 1
        return self._keys[case_id, place]
