"""Results with all that triage makes of them. Every report renders this."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rocm_ci.results.history import History
from rocm_ci.results.model import Notice, Problem, Results, TestResult, totals
from rocm_ci.signatures import matcher
from rocm_ci.triage import advice, drain, fingerprint, rule_upkeep
from rocm_ci.triage.causes import Cause, find_causes, rulebooks
from rocm_ci.triage.changes import Baseline, Changes, Gate, address, compare, differences
from rocm_ci.triage.evidence import stored_text
from rocm_ci.words import count

_AS_PLANNED = Gate()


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


def _apply_gate(report: Report, changes: Changes, gate: Gate) -> None:
    """Lets old failures pass where that is asked for, and says since when each cause has been there."""
    for test in changes.passable:
        test.waved_through = gate.passes_old(test.job) and not test.tolerated
    if old := sum(test.waved_through for test in changes.passable):
        report.caveats.append(
            f"Only new failures fail the check, so it passes over {count(old, 'old failure')}."
        )
    for cause in report.causes:
        known = [(since, test) for test in cause.tests if (since := changes.since.get(address(test)))]
        # The test that has failed longest tells when the cause came.
        dated = [(since.last_good.number, rank) for rank, (since, _) in enumerate(known) if since.last_good]
        if dated:
            cause.since = known[min(dated)[1]]


def _add_owners(report: Report) -> None:
    rules = (rule for execution in report.executions for rule in execution.rules)
    owners = {str(rule.get("name")): str(rule["owner"]) for rule in rules if rule.get("owner")}
    for cause in report.causes:
        cause.owner = owners.get(cause.name) if cause.known else None


def analyse(
    results: Results,
    *,
    baseline: Baseline | None = None,
    history: History | None = None,
    gate: Gate = _AS_PLANNED,
    processes: int = 1,
) -> Report:
    history = history.before(results) if history and history.holds(results) else history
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
        _apply_gate(report, changes, gate)
    report.causes.sort(key=_weight)
    _add_owners(report)
    report.notices = [*results.notices, *advice.advice(results)]
    for loss in drain.losses(report, changes, baseline or history or History(), gate, books):
        if isinstance(loss, str):
            report.caveats.append(loss)
        else:
            report.problems.append(loss)
    if changes and changes.new and (changed := differences(changes.earlier, changes.now, changes.now.facts)):
        report.caveats.append(f"Besides the code, this changed since {changes.source}: {'; '.join(changed)}.")
    if not changes and any(map(gate.needs_history, report.jobs)):
        report.notices.append(
            Notice("There is no history (--history) to compare with, so every failure is new and no skip is.")
        )
    report.notices += rule_upkeep.expiring(results)
    report.gpu_time = advice.gpu_time(results)
    known = {rule for cause in report.causes for rule in cause.fitting}
    report.unused_rules = rule_upkeep.unused_rules(results, books, known)
    fixed = changes.fixed if changes else []
    report.tolerated_but_passing = rule_upkeep.tolerated_but_passing(results, books, known, fixed)
    return report
