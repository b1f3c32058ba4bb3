"""What `test`, `run` and `rerun` share: running jobs into one result folder, and concluding it."""

import argparse
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from rocm_ci.cli.flags import DEFAULT_OUT
from rocm_ci.config.plan import JobPlan
from rocm_ci.config.rules import load_rules
from rocm_ci.environments.secrets import scrubber
from rocm_ci.errors import ExitCode, UnsoundError
from rocm_ci.github.log import choose_display, in_actions
from rocm_ci.gpus.topology import discover
from rocm_ci.jobs.conclude import conclude
from rocm_ci.jobs.run import JobRun, new_job
from rocm_ci.processes.stop import Stop
from rocm_ci.report.junit import write_junit
from rocm_ci.results.folder import claim
from rocm_ci.results.history import History
from rocm_ci.results.journal import Journal
from rocm_ci.results.merge import merge
from rocm_ci.results.model import Job, Results
from rocm_ci.results.reader import read_results
from rocm_ci.results.remaining import continue_from
from rocm_ci.text import one_line
from rocm_ci.triage.decoders import run_decoders
from rocm_ci.triage.known_issues import skipper
from rocm_ci.triage.report import analyse


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--history", metavar="F", type=Path, help="an earlier result folder's history.json")
    add("--deadline", metavar="EPOCH", type=float, help="stop and report at this time, in seconds since 1970")
    add(
        "--out",
        metavar="D",
        type=Path,
        default=DEFAULT_OUT,
        help=f"the result folder (default: {DEFAULT_OUT})",
    )


def run_plan(
    plan: JobPlan,
    *,
    out: Path,
    history: Path | None = None,
    deadline: float | None = None,
    attempt: int = 1,
    rerun_of: Path | None = None,
    wheels: Path | None = None,
    commit: str | None = None,
    red_elsewhere: Collection[str] = (),
) -> int:
    """With `rerun_of`, only what is outstanding there runs, and `out` gets the merged whole."""
    rules = _load_rules(plan)
    out = out.absolute()
    with Stop(deadline) as stop:
        sitting = Sitting(out, stop, History.load(history), [plan])  # First, since it may lie in `out`.
        with claim(out):
            earlier = None
            if rerun_of:
                merge([rerun_of], out, lambda job: job.planned == plan.job_id())
                results = read_results(out)
                earlier = (results, results.jobs[0]) if results.jobs else None
            sitting.run(plan, rules, attempt, earlier, wheels, commit, red_elsewhere)
            return sitting.conclude()


def _load_rules(plan: JobPlan) -> list[dict[str, Any]]:
    if not plan.known_issues:
        return []
    return load_rules(Path(plan.known_issues))


class Sitting:
    def __init__(self, out: Path, stop: Stop, history: History, plans: Sequence[JobPlan]) -> None:
        self._scrub = scrubber(JobPlan(secrets=tuple(s for plan in plans for s in plan.secrets)), os.environ)
        self.display = choose_display(self._scrub)
        self._out = out
        self._stop = stop
        self._history = history
        self._runs: list[JobRun] = []
        self._unwritten: UnsoundError | None = None

    def run(
        self,
        plan: JobPlan,
        rules: list[dict[str, Any]],
        attempt: int = 1,
        earlier: tuple[Results, Job] | None = None,
        wheels: Path | None = None,
        commit: str | None = None,
        red_elsewhere: Collection[str] = (),
    ) -> None:
        host = discover(os.environ)
        job = new_job(plan, host, attempt, commit)
        job.rules = rules
        redo = continue_from(*earlier, job) if earlier else None
        if redo == {}:
            return
        journal = Journal(self._out, job, self._scrub)

        def is_red(stage: str) -> bool:
            return stage in red_elsewhere or self._is_red(job, stage)

        def decode(env: dict[str, str]) -> None:
            run_decoders(journal, self._out, env=env, stop=self._stop)

        run = JobRun(plan, host, self._out, journal, self.display, self._stop, self._history, wheels, redo)
        run.skip, run.is_red, run.after_stages = skipper(job), is_red, decode
        self._runs.append(run)
        try:
            run.run()
        except UnsoundError as error:
            self._unwritten = error

    def _is_red(self, job: Job, stage: str) -> bool:
        report = analyse(read_results(self._out))
        where = (job.id.name, job.id.mode, stage)
        tests = [test for test in report.tests if (test.job.id.name, test.mode, test.stage) == where]
        problems = [p for p in report.problems if p.job and (p.job.id.name, p.job.id.mode, p.stage) == where]
        return any(test.red and not test.tolerated for test in tests) or any(p.red for p in problems)

    def conclude(self) -> int:
        if self._unwritten:
            print(f"rocm-ci: {self._unwritten}", file=sys.stderr)
        report = conclude(self._out, self.display, history=self._history)
        for problem in report.problems:
            if problem.severity == "unsound" and not in_actions():  # There, both streams are one log.
                print(f"rocm-ci: {one_line(problem.message, 1000)}", file=sys.stderr)
        for run in self._runs:
            for path in set(run.facts.junit_paths.values()):
                stages = {name for name, asked in run.facts.junit_paths.items() if asked == path}
                tests = [test for test in report.tests if test.stage in stages and test.mode == run.plan.mode]
                target = Path(run.journal.job.directory, path)
                target.parent.mkdir(parents=True, exist_ok=True)
                write_junit(tests, report.problems, self._out, target)
        if self._unwritten:
            return ExitCode.UNSOUND
        if any(run.facts.misused and run.plan.standalone for run in self._runs):
            return ExitCode.USAGE
        return report.exit_code
