"""Turns a result folder into its verdict. Every exit code, status and report comes from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Literal

from rocm_ci.causes.evidence import failures_of
from rocm_ci.causes.sameness import key_of
from rocm_ci.journal.model import Note, Problem, Results, TestResult
from rocm_ci.journal.past_run import PastRun
from rocm_ci.journal.reader import read_results
from rocm_ci.verdict import completeness, left_out, lost_tests, rule_upkeep, warnings
from rocm_ci.verdict.changes import Changes, compare
from rocm_ci.verdict.facts import Check, Facts, RunWarning
from rocm_ci.verdict.failures import NOT_RUN, UNREAD, Cause, Grouping, read_failures
from rocm_ci.verdict.known_issues import rulebooks
from rocm_ci.verdict.lost_tests import Vanished
from rocm_ci.verdict.policy import Disposition, disposition_of, is_red, problem_blocks
from rocm_ci.verdict.reference import Reference, needs_released_key

READ_IN_A_HURRY = 300
# Reports show what they find in this order.
CHECKS: list[Check] = [
    completeness.recorded_problems,
    completeness.damage,
    completeness.unbegun_jobs,
    completeness.excused_too_soon,
    rule_upkeep.switched_off,
    warnings.recorded_notes,
    warnings.circumstances,
    left_out.stages_left_out,
    completeness.instrumentation,
    warnings.failures_let_pass,
    lost_tests.new_skips,
    lost_tests.vanished_tests,
    lost_tests.stopped_commands,
    completeness.shards,
    completeness.unmatched_names,
    completeness.nothing_ran,
    completeness.unused_gpus,
    warnings.untried_base,
    warnings.other_changes,
    warnings.skips_for_want_of_gpus,
    warnings.empty_multi_gpu_stages,
    warnings.too_many_workers,
    warnings.slow_restarts,
    warnings.no_history,
    rule_upkeep.expiring,
]


@dataclass(frozen=True)
class Verdict:
    """What a journal and its logs come to."""

    results: Results
    run: PastRun  # As a history would keep it.
    dispositions: Mapping[TestResult, Disposition]  # Of every red test.
    keys: Mapping[TestResult, str]  # Of red and flaky tests: the same for as long as one fails alike.
    causes: tuple[Cause, ...]
    problems: tuple[Problem, ...]
    warnings: tuple[RunWarning, ...]
    notes: tuple[Note, ...]
    changes: Changes | None
    vanished: tuple[Vanished, ...]  # The baseline's tests that this run lacks.
    skips_over_limit: tuple[TestResult, ...]  # The new skips, if there are more than `max-new-skips`.
    unused_rules: tuple[str, ...]
    tolerated_but_passing: tuple[tuple[TestResult, str], ...]  # Each with its rule's name.

    @property
    def status(self) -> Literal["green", "red", "unsound"]:
        blocking = list(filter(problem_blocks, self.problems))
        if any(problem.severity == "unsound" for problem in blocking):
            return "unsound"
        return "red" if blocking or Disposition.BLOCKS in self.dispositions.values() else "green"

    def blocks(self, test: TestResult) -> bool:
        return self.dispositions.get(test) is Disposition.BLOCKS

    def is_open(self, test: TestResult) -> bool:
        """Whether it is red, and neither a rule nor its age lets that be."""
        return test in self.dispositions and not self.dispositions[test].is_accepted


def judge(source: Path | Results, processes: int = 1, in_a_hurry: bool = False) -> Verdict:
    """Judges a result folder, finished or not, from its journal and logs alone. It writes nothing.

    `in_a_hurry` is for a run that was cancelled, and so cannot be green: only its first failures are read.
    """
    results = read_results(source) if isinstance(source, Path) else source
    books, references = rulebooks(results.jobs), {job: Reference(job) for job in results.jobs}
    red = [test for test in results.tests if test.outcome != "passed" and is_red(test)]
    failed = [test for test in red if test.outcome != "not-run"][: READ_IN_A_HURRY if in_a_hurry else None]
    readings, rule_errors = read_failures(results.folder, failed, books, processes)
    readings = {
        test: readings.get(test) or (NOT_RUN if test.outcome == "not-run" else UNREAD) for test in red
    }
    keys = {test: reading.key for test, reading in readings.items() if reading.key}
    for test in results.tests:  # The history keeps these too, to know the failure when it comes back.
        if test.outcome == "flaky" and test not in readings and test.failed_attempts and not in_a_hurry:
            keys[test] = key_of(failures_of(results.folder.absolute(), test), needs_released_key(test))
    run = PastRun.of(results, len(red))
    changes = compare(results, references, keys, run)
    old = changes.old if changes else ()
    dispositions = {
        test: disposition_of(test, references[test.job].policy, readings[test].tolerated, test in old)
        for test in red
    }
    facts = Facts(results, run, books, rule_errors, readings, dispositions, references, changes)
    found = [one for check in CHECKS for one in check(facts)]
    problems = tuple(one for one in found if isinstance(one, Problem))
    return Verdict(
        results,
        run,
        MappingProxyType(dispositions),
        MappingProxyType(keys),
        tuple(Grouping(results, readings, dispositions, books, changes).causes()),
        problems,
        tuple(one for one in found if isinstance(one, RunWarning)),
        tuple(one for one in found if isinstance(one, Note)),
        changes,
        tuple(lost_tests.gone_from_baseline(facts)),
        tuple(lost_tests.skips_that_count(facts) if any(one.code == "new-skips" for one in problems) else ()),
        tuple(rule_upkeep.unused_rules(facts)),
        tuple(rule_upkeep.tolerated_but_passing(facts)),
    )
