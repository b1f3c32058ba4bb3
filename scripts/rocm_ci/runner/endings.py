"""The one place where the way in which a test or a program ended becomes an attempt."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rocm_ci.environments.sanitizer import summary
from rocm_ci.results.importers.cases import ImportedTest
from rocm_ci.results.model import Attempt, Fault
from rocm_ci.text import clip

_SECTION_LIMIT = 96 * 1024  # So that no one part of a log crowds out the others.


@dataclass(slots=True)
class Ending:
    """What an executor saw of an attempt."""

    said: Attempt  # The framework's own account, which stands unless one of the next three overrules it.
    log: str = ""
    death: str = ""  # How its process died, as a sentence.
    hang: str = ""  # Likewise for a time limit.
    earlier: str = ""  # What was shown before such an end, and is no evidence of it.
    report: str = ""  # A sanitizer's.
    error: str = ""  # What an expected failure raised, which may still have spoiled its process.
    may_rerun: bool = True
    left_files: bool = False  # In $ROCM_CI_TEST_DIR.
    goes_on: bool = False  # Its worker took a permit, and has begun the next test.
    is_program: bool = False  # It runs tests by itself, so its log is whole and it may have `cases`.
    cases: Sequence[ImportedTest] | None = None
    faults: list[tuple[Fault, str]] = field(default_factory=list)  # Each with its own text, if `log` is not.
    declined: bool = False  # It is expected to fail and so was not run, which is as good as a skip.
    spoils: bool = False  # Its worker can take no further test.
    reports: str = ""  # The framework's own, for a `Listener`.
    absent: bool = False  # This worker does not have the test, though another has.


def attempt_of(ending: Ending) -> tuple[Attempt, str]:
    """The attempt and its log. A sanitizer's report outweighs a hang, and a hang a death."""
    attempt, log = ending.said, ending.log
    if ending.report and not ending.is_program and not (ending.hang or ending.death):
        own = ending.faults or [(fault, log) for fault in attempt.all_faults]
        ending.faults = own and [(Fault("failed", summary(ending.report)), ending.report), *own]
    lost = ending.hang or ending.death
    if lost:
        attempt.outcome, attempt.message = "timeout" if ending.hang else "crashed", lost
    attempt.conclusive = bool(ending.report)
    if ending.is_program:
        if ending.report:
            attempt.outcome, attempt.message = "crashed", summary(ending.report)
    elif lost:
        attempt.message += f": {summary(ending.report)}" if ending.report else ""
        log = f"{attempt.message}\n{section('Sanitizer report', ending.report)}{log}"
        if ending.earlier:
            ending.faults = [(Fault(attempt.outcome, attempt.message), log), *ending.faults]
        log += section("Before that", ending.earlier)
    elif ending.report:  # The fault was in a child process, or the sanitizer was told to go on.
        attempt.outcome, attempt.message = "failed", summary(ending.report)
        log = f"{ending.report}\n{log}"
    return attempt, log


def section(title: str, text: str) -> str:
    return f"--- {title} ---\n{clip(text, _SECTION_LIMIT).rstrip()}\n" if text.strip() else ""
