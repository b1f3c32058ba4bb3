"""A test that another tool ran, and how it enters the journal."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocm_ci.errors import UsageError
from rocm_ci.results.journal import Journal
from rocm_ci.results.logs import LogStore
from rocm_ci.results.model import FAILURES, Attempt, Fault, Outcome, final_outcome

SIZE_LIMIT = 128 * 2**20


@dataclass(slots=True)
class ImportedTest:
    id: str
    attempts: list[tuple[Attempt, str]]  # Each with the text of its log.
    path: str | None = None
    line: int | None = None
    faults: list[tuple[Fault, str]] = field(default_factory=list)  # Of the last attempt, with their texts.

    @property
    def outcome(self) -> Outcome:
        return final_outcome([attempt for attempt, _ in self.attempts])

    def borrow(self, output: str, alone: bool) -> None:
        """Adds its program's output to its log. Unless it ran alone, no rule may judge it by that."""
        attempt, text = self.attempts[-1]
        if not alone and not self.faults:
            self.faults = [(Fault(attempt.outcome, attempt.message), text)]
        self.attempts[-1] = (attempt, f"{text}\n{output}".strip())

    def saved(self, logs: LogStore, name: str) -> Iterator[Attempt]:
        """Its attempts, with the logs of those that failed saved."""
        for number, (attempt, text) in enumerate(self.attempts, 1):
            failed = attempt.outcome in FAILURES
            faults = logs.save_faults(name, self.faults) if failed and number == len(self.attempts) else ()
            yield replace(attempt, log=logs.save(name, text) if text and failed else None, faults=faults)


def record_cases(journal: Journal, cases: Iterable[ImportedTest]) -> None:
    """Writes cases to the open stage. Repeated ids get occurrences."""
    seen: Counter[str] = Counter()
    for case in cases:
        key = (case.id, seen[case.id])
        seen[case.id] += 1
        if case.path:
            journal.select(case.path, [(*key, case.line)])
        for attempt in case.saved(journal.logs, case.id):
            journal.attempt(key, attempt)


def read_bounded(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = b"" if (size := path.stat().st_size) > SIZE_LIMIT else file.read(size or SIZE_LIMIT + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.") from error
    if max(size, len(data)) > SIZE_LIMIT:
        raise UsageError(
            f"{path} is larger than the limit of {SIZE_LIMIT >> 20} MiB. "
            "Split it, or keep the tests' output out of it."
        )
    return data


def seconds_from(value: object) -> float:
    """Parses a duration as tools and locales write it. A wrong one costs only the figure."""
    text = str(value).strip().removesuffix("s")
    try:
        seconds = float(text.replace(",", "" if "." in text else "."))
    except ValueError:
        return 0.0
    return seconds if 0 <= seconds < 1e9 else 0.0
