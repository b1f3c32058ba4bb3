"""A verdict with the views of it that the reports share."""

from collections import Counter, defaultdict
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from rocm_ci.causes.diagnosis import first_and_innermost
from rocm_ci.causes.evidence import stored_text
from rocm_ci.causes.excerpts import decisive_lines
from rocm_ci.events.event import Log
from rocm_ci.events.masks import without_prefixes
from rocm_ci.events.reader import read_events
from rocm_ci.journal.history import History
from rocm_ci.journal.model import Problem, TestResult, totals
from rocm_ci.journal.records import GPU_TIME_USES
from rocm_ci.verdict.failures import Cause
from rocm_ci.verdict.judge import Verdict
from rocm_ci.verdict.policy import Disposition, problem_blocks


@dataclass(frozen=True)
class Report(Verdict):
    """What every report renders. Nothing that it adds bears on the verdict."""

    history: History  # The earlier runs, for trends and rates.
    page: Path | None = None  # Once all its files are written.
    wheels: tuple[Path, ...] = ()  # Of a build that succeeded.
    wants_base: bool = False  # The job has left it to a further step to try the base.
    misused: bool = False  # A test framework refused the arguments that it was given just now.

    @classmethod
    def of(cls, verdict: Verdict, history: History | None = None) -> "Report":
        parts = {one.name: getattr(verdict, one.name) for one in fields(Verdict)}
        return cls(**parts, history=history or History())

    @property
    def folder(self) -> Path:
        return self.results.folder

    @property
    def tests(self) -> list[TestResult]:
        return self.results.tests

    @cached_property
    def totals(self) -> dict[str, int]:
        return totals(self.tests)

    @cached_property
    def warning_lines(self) -> list[str]:
        """Each warning once, with its modes unless all have it."""
        modes: dict[str, dict[str | None, None]] = defaultdict(dict)
        for warning in self.warnings:
            modes[warning.message][warning.mode] = None
        everywhere = len({job.id.mode for job in self.results.jobs if job.id.stages})
        return [
            text if None in where or len(where) >= everywhere else f"{', '.join(map(str, where))}: {text}"
            for text, where in modes.items()
        ]

    @cached_property
    def blocking_problems(self) -> list[Problem]:
        """Those that make the run unsound come first."""
        return sorted(
            filter(problem_blocks, self.problems), key=lambda problem: problem.severity != "unsound"
        )

    @cached_property
    def blocking_causes(self) -> list[Cause]:
        """Without the entries of stages that never listed their tests, which a problem explains."""
        return [
            cause for cause in self.causes if cause.blocks and any(one.kind != "stage" for one in cause.tests)
        ]

    @cached_property
    def cause_names(self) -> dict[TestResult, str]:
        return {test: cause.name for cause in self.causes for test in cause.tests}

    @cached_property
    def new(self) -> set[TestResult]:
        return set(self.changes.new if self.changes else ())

    @cached_property
    def gpu_seconds(self) -> dict[str, float] | None:
        """By use. Where no job had a GPU, it is the time of CPU slots."""
        executions = [one for one in self.results.executions if one.arch] or self.results.executions
        times = [stage.gpu_time for one in executions for stage in self.results.stages[one.token]]
        seconds = {use: sum(time.seconds.get(use, 0.0) for time in times if time) for use in GPU_TIME_USES}
        return seconds if any(seconds.values()) else None

    @cached_property
    def by_stage(self) -> dict[tuple[str, str], list[TestResult]]:
        """Groups the tests by mode and stage, in the planned order, with stages that selected nothing."""
        stages: dict[tuple[str, str], list[TestResult]] = defaultdict(list)
        stages.update(((job.id.mode, stage), []) for job in self.results.jobs for stage in job.id.stages)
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
        for test in self.dispositions:
            if test.outcome != "not-run":
                files[test.path or test.id.partition("::")[0]][test.outcome] += 1
        return dict(sorted(files.items()))

    def is_tolerated(self, test: TestResult) -> bool:
        return self.dispositions.get(test) is Disposition.KNOWN_ISSUE

    def problem_lines(self, problem: Problem) -> list[str]:
        """The decisive lines of its log."""
        log = Log(without_prefixes(stored_text(self.folder, problem.log)).rstrip())
        event = first_and_innermost(read_events(log))
        return decisive_lines(
            log.text, log.start_of(event.line if event else max(len(log.lines) - 10, 0)), after=11
        )
