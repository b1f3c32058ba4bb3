"""Results with all that triage makes of them. Every report renders this."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rocm_ci.results.history import History
from rocm_ci.results.model import Problem, Results, TestResult, totals
from rocm_ci.signatures import matcher
from rocm_ci.triage import advice, fingerprint, rule_upkeep
from rocm_ci.triage.causes import Cause, find_causes, rulebooks
from rocm_ci.triage.changes import Baseline, Changes, compare
from rocm_ci.triage.evidence import stored_text


@dataclass
class Report(Results):
    causes: list[Cause] = field(default_factory=list)  # Those that fail the check first, new ones leading.
    changes: Changes | None = None
    history: History | None = None
    caveats: list[str] = field(default_factory=list)
    gpu_time: advice.GpuTime | None = None
    unused_rules: list[str] = field(default_factory=list)
    tolerated_but_passing: list[tuple[TestResult, str]] = field(default_factory=list)  # With the rule's name.
    page: Path | None = None  # Once all its files are written.
    wheels: list[Path] = field(default_factory=list)  # Of a build that succeeded.
    misused: bool = False  # A test framework refused the arguments that it was given just now.

    @property
    def simulated(self) -> bool:
        return any(execution.simulated for execution in self.executions)

    @cached_property
    def totals(self) -> dict[str, int]:
        return totals(self.tests)

    @cached_property
    def by_stage(self) -> dict[tuple[str, str], list[TestResult]]:
        """Groups the tests by mode and stage, in the planned order, with stages that selected nothing."""
        stages: dict[tuple[str, str], list[TestResult]] = defaultdict(list)
        stages.update(((job.id.mode, stage), []) for job in self.jobs for stage in job.id.stages)
        for test in self.tests:
            stages[test.job.id.mode, test.stage].append(test)
        return dict(stages)

    @cached_property
    def retried(self) -> list[TestResult]:
        retried = [test for test in self.tests if test.finding or test.outcome == "flaky"]
        return sorted(retried, key=lambda test: bool(test.finding and test.finding.kind == "reproducible"))

    @cached_property
    def failed_files(self) -> dict[str, Counter[str]]:
        files: dict[str, Counter[str]] = defaultdict(Counter)
        for cause in self.causes:
            for test in cause.tests:
                if test.outcome != "not-run":
                    files[test.path or test.id.partition("::")[0]][test.outcome] += 1
        return dict(sorted(files.items()))

    def flake_rate(self, test: TestResult) -> float | None:
        return self.history.flake_rate(test) if self.history else None

    def problem_lines(self, problem: Problem) -> list[str]:
        """The decisive lines of its log."""
        log = fingerprint.without_prefixes(stored_text(self.folder, problem.log))
        hit = matcher.find(log)
        return fingerprint.decisive_lines(log, hit.position if hit else None, after=11)


def _weight(cause: Cause) -> tuple[int, ...]:
    ordinary = cause.tests[0].outcome not in ("crashed", "timeout")
    return (not cause.blocks, not cause.new, cause.known, -len(cause.tests), ordinary)


def analyse(
    results: Results, *, baseline: Baseline | None = None, history: History | None = None, processes: int = 1
) -> Report:
    report = Report(
        results.folder,
        results.jobs,
        results.executions,
        results.tests,
        list(results.problems),
        merged=results.merged,
        history=history,
    )
    books = rulebooks(results.jobs)
    report.causes = find_causes(report, books, processes)
    report.changes = changes = compare(results, baseline, history)
    if changes:
        new = set(map(id, changes.new))
        for cause in report.causes:
            cause.new = sum(id(test) in new for test in cause.tests)
    report.causes.sort(key=_weight)
    report.notices = [*results.notices, *advice.advice(results)]
    if baseline and changes and report.tests and len(changes.vanished) == len(baseline):
        report.caveats.append("The baseline has none of these tests: it has other modes, stages or ids.")
    report.gpu_time = advice.gpu_time(results)
    known = {rule for cause in report.causes for rule in cause.fitting}
    report.unused_rules = rule_upkeep.unused_rules(results, books, known)
    fixed = changes.fixed if changes else []
    report.tolerated_but_passing = rule_upkeep.tolerated_but_passing(results, books, known, fixed)
    return report
