"""A test that another tool ran, and how it enters the journal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, groupby
from pathlib import Path

from msgspec.structs import replace

from rocm_ci.errors import UsageError
from rocm_ci.journal.generated import function_of
from rocm_ci.journal.logs import LogStore
from rocm_ci.journal.model import final_outcome
from rocm_ci.journal.records import FAILURES, Attempt, Failure, ListedTest, Outcome, TestKey
from rocm_ci.journal.writer import Journal

SIZE_LIMIT = 128 * 2**20


@dataclass(slots=True)
class ImportedTest:
    id: str
    attempts: list[tuple[Attempt, str]]  # Each with the text of its log.
    path: str | None = None
    line: int | None = None
    # Those of the last attempt, with their texts.
    failures: list[tuple[Failure, str]] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        return final_outcome([attempt for attempt, _ in self.attempts])

    def borrow(self, output: str, alone: bool) -> None:
        """Adds its program's output to its log. Unless it ran alone, no rule may judge it by that."""
        attempt, text = self.attempts[-1]
        if not alone and not self.failures:
            self.failures = [(Failure(attempt.outcome, attempt.message), text)]
        self.attempts[-1] = (attempt, f"{text}\n{output}".strip())

    def saved(self, logs: LogStore, name: str) -> Iterator[Attempt]:
        """Its attempts, with the logs of those that failed saved."""
        for number, (attempt, text) in enumerate(self.attempts, 1):
            failed = attempt.outcome in FAILURES
            last = number == len(self.attempts)
            failures = logs.save_failures(name, self.failures) if failed and last else ()
            yield replace(attempt, log=logs.save(name, text) if text and failed else None, failures=failures)


def list_cases(journal: Journal, cases: Mapping[TestKey, ImportedTest]) -> dict[TestKey, ListedTest]:
    """Lists cases in the open stage, under these keys."""
    directory = journal.execution.directory if journal.execution.rules else ""  # Only rules need the source.
    listed = {key: ListedTest(*key, case.line, function_of(key[0], directory)) for key, case in cases.items()}
    files = groupby(cases, key=lambda key: cases[key].path)
    journal.select(*((path, [listed[key] for key in keys]) for path, keys in files))
    return listed


def occurrences(cases: Iterable[ImportedTest]) -> dict[TestKey, ImportedTest]:
    """The cases by their keys. Repeated ids get occurrences."""
    seen: defaultdict[str, Iterator[int]] = defaultdict(count)
    return {(case.id, next(seen[case.id])): case for case in cases}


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
