"""What a check is given, and what it may find."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from rocm_ci.journal.model import Job, Note, Problem, Results, TestResult
from rocm_ci.journal.past_run import PastRun
from rocm_ci.verdict.changes import Changes
from rocm_ci.verdict.failures import Reading
from rocm_ci.verdict.known_issues import Rulebook
from rocm_ci.verdict.policy import Disposition
from rocm_ci.verdict.reference import Reference


@dataclass(frozen=True)
class Facts:
    """A journal's results, with each red test read and compared. A check changes none of it."""

    results: Results
    run: PastRun
    books: Mapping[Job, Rulebook]
    rule_errors: list[str]
    readings: Mapping[TestResult, Reading]
    dispositions: Mapping[TestResult, Disposition]
    references: Mapping[Job, Reference]
    changes: Changes | None


@dataclass(frozen=True)
class RunWarning:
    """A qualification of the verdict, which every report carries."""

    message: str
    mode: str | None = None  # Reports name it, unless every mode has the same warning.
    job: Job | None = None  # Set if results.json lists it among that job's `labels` too.
    is_told_otherwise: bool = False  # The reports for people have other words for it, as in their headline.


Found = Problem | RunWarning | Note
Check = Callable[[Facts], Iterable[Found]]
