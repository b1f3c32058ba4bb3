"""Builds, runs or reruns a job into a result folder."""

import os
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from msgspec import structs

from rocm_ci.config.rules import load_rules
from rocm_ci.config.source import Inputs
from rocm_ci.display import Display
from rocm_ci.environments import wheels
from rocm_ci.environments.kept import last_built
from rocm_ci.environments.outputs import keep_artifacts
from rocm_ci.environments.prepare import Keeping, build_wheels, scrubber
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.git import checkout_of
from rocm_ci.gpus.topology import discover
from rocm_ci.jobs.base_plan import inputs_digest, stored_inputs
from rocm_ci.jobs.conclude import conclude, earlier_history
from rocm_ci.jobs.edits import edited_since, read_edits
from rocm_ci.jobs.execution import JobRun, new_execution
from rocm_ci.journal.folder import check_is_result_folder, claim, is_being_written
from rocm_ci.journal.history import History
from rocm_ci.journal.merge import compare_with_history, merge, record_comparison
from rocm_ci.journal.model import Problem, Remaining
from rocm_ci.journal.reader import read_executions, read_results
from rocm_ci.journal.records import JOURNAL, Base, Execution, Merged
from rocm_ci.journal.writer import Journal, append, new_token
from rocm_ci.plan import DEFAULT_RULES, JobPlan, Stage
from rocm_ci.processes.commands import Stop
from rocm_ci.report.junit import write_junit
from rocm_ci.report.model import Report
from rocm_ci.verdict.judge import judge
from rocm_ci.verdict.remaining import continue_job, held_back, red_stages, remaining

MOST_CONTINUATIONS = 3


@dataclass(frozen=True)
class JobRequest:
    """One job to build or to run."""

    plan: JobPlan
    directory: Path  # Where the project's commands run.
    out: Path
    history: Path | None = None
    deadline: float | None = None  # Seconds since the epoch.
    attempt: int = 1
    commit: str | None = None  # Of a fresh checkout, which has no edits. By default, git is asked.
    wheels: Path | None = None  # What `build` made, to install in place of building.
    rerun_of: Path | None = None  # Only what is left there runs, and `out` gets the merged whole.
    red_elsewhere: Collection[str] = ()
    old_is_red: bool = False  # As in `Execution`.
    inputs: Inputs = field(default_factory=Inputs)  # Those that made the plan, in the current folder.
    keeping: Keeping = "no"
    base: Base | None = None
    newer_history: History | None = None  # To compare with. Shards are still dealt by `history`.
    defers_base: bool = False  # As in `JobRun`.
    only_base: bool = False  # With `rerun_of`: it tries the base that that job deferred, and reruns nothing.
    base_wheels: Path | None = None
    parents: tuple[str, ...] = ()  # Of the commit, where a shallow checkout does not have them.
    workflow: str = ""  # These are only recorded; see `Execution`.
    serial: int = 0
    url: str | None = None
    flags: tuple[str, ...] = ()
    container_options: tuple[str, ...] | None = None


def build(job: JobRequest, display: Display) -> Report:
    """Builds wheels into `wheels` in the folder. Only a build that failed leaves results there."""
    plan, out, directory = replace(job.plan, stages=()), job.out.absolute(), job.directory.resolve()
    if not plan.wheels:
        raise UsageError(
            f"mode {plan.mode} builds no wheels. "
            "Name them, as in `build: {run: COMMAND, wheels: dist/*.whl}`."
        )
    with Stop(job.deadline) as stop, claim(out), tempfile.TemporaryDirectory(prefix="rocm-ci-") as scratch:
        journal = Journal(
            out, new_execution(plan, directory, discover(os.environ), job.attempt, job.commit), scrubber()
        )
        try:
            wheels.withdraw(out / "wheels")
            with build_wheels(
                plan, journal, Shell(display, stop, journal.scrub, directory), Path(scratch)
            ) as built:
                wheels.publish(built, out / "wheels")
        except UnsoundError as error:
            journal.problem(error.code, str(error), "unsound", error.log)
            keep_artifacts(plan.artifacts, journal)
            journal.end()
            return conclude(out)
        journal.end()
        report = replace(Report.of(judge(out)), wheels=tuple(out / "wheels" / wheel.name for wheel in built))
        (out / JOURNAL).unlink()
        with suppress(OSError):
            (out / "logs").rmdir()
        return report


def run(job: JobRequest, display: Display) -> Report:
    """Builds, installs and tests."""
    out, directory = job.out.absolute(), job.directory.resolve()
    rules = load_rules(directory / job.plan.known_issues) if job.plan.known_issues else []
    history = History.load(job.history)  # Now, since it may lie in `out`.
    newer = job.newer_history and history.merged(job.newer_history)
    plans = _by_environment(replace(job.plan, left_out=history.with_times(job.plan.left_out)))
    for plan in plans:
        if job.keeping == "reuse" and plan.stages:
            last_built(plan, directory)  # It refuses, before `out` is cleared.
    with Stop(job.deadline) as stop, claim(out):
        host = discover(os.environ, lambda: stop.reason)
        runs: list[JobRun] = []
        unwritten = []
        for after, plan in enumerate(plans, 1):
            execution = new_execution(plan, directory, host, job.attempt, job.commit)
            execution.followed_by = tuple(stage.name for later in plans[after:] for stage in later.stages)
            execution.rules, execution.no_build = rules, job.keeping == "reuse"
            _describe(execution, job)
            left = dict.fromkeys(execution.id.stages, Remaining())
            if job.rerun_of:
                history, left = _go_on(job, execution, history, newer)
                if not left and not job.only_base:
                    return conclude(out, history=history if job.history else None)
            red = {*job.red_elsewhere, *(_red_elsewhere(out, plan) if runs else ())}
            journal = Journal(out, execution, scrubber())
            if (job.history or newer) and not execution.continues:
                record_comparison(out, newer or history)
            handed = job.wheels and job.wheels.absolute()
            started = JobRun(plan, host, journal, display, stop, history, left, handed, red)
            started.defers_base, started.base_wheels = job.defers_base, job.base_wheels
            started.keeping = job.keeping
            runs.append(started)
            unwritten += _run_to_end(runs)
        report = _conclude(out, runs, unwritten, history if job.history else None)
        return replace(report, wants_base=started.wants_base and job.defers_base)


def _by_environment(plan: JobPlan) -> list[JobPlan]:
    """A stage with an `install` of its own is a job of its own here too, lest others see its packages."""
    groups: list[list[Stage]] = []
    for stage in plan.stages:
        needed = [at for at, group in enumerate(groups) if any(one.name in stage.needs for one in group)]
        shared = (group for group in groups[max(needed, default=0) :] if not group[0].own_install)
        if group := None if stage.own_install else next(shared, None):
            group.append(stage)
        else:
            groups.append([stage])
    return [replace(plan, stages=tuple(group)) for group in groups] or [plan]


def _red_elsewhere(out: Path, plan: JobPlan) -> set[str]:
    """The stages of the folder's other jobs that this one needs, and that are red."""
    needed = {need for stage in plan.stages for need in stage.needs} - {*plan.job_id().stages}
    if not needed:
        return set()
    verdict = judge(out)
    jobs = (job for job in verdict.results.jobs if job.id.mode == plan.mode)
    return needed & {name for job in jobs for name in red_stages(job, verdict)}


def _go_on(
    job: JobRequest, execution: Execution, history: History, newer: History | None
) -> tuple[History, dict[str, Remaining]]:
    """Takes in the job's earlier results. Returns the history from before them, and what is left to run."""
    assert job.rerun_of
    out, left = job.out.absolute(), dict.fromkeys(execution.id.stages, Remaining())
    merge([job.rerun_of], out, lambda found: found.planned == job.plan.job_id())
    history = (job.history and compare_with_history(out, history)) or history
    compare_with_history(out, newer)
    earlier = judge(out)
    for same in earlier.results.jobs[:1]:
        continue_job(same, execution, partial(edited_since, rerun=execution, results=earlier.results))
        left = {} if job.only_base else remaining(same, earlier)
    return history, left


def _describe(execution: Execution, job: JobRequest) -> None:
    execution.flags, execution.container_options = job.flags, job.container_options
    execution.url, execution.old_is_red, execution.base = job.url, job.old_is_red, job.base
    execution.workflow, execution.serial = job.workflow, job.serial
    execution.edits = {} if job.commit else read_edits(Path(execution.repository), scrubber())
    execution.started_in = os.path.relpath(Path.cwd(), execution.repository)
    execution.inputs = stored_inputs(job.inputs)
    execution.inputs_digest = inputs_digest(job.plan, job.inputs, execution)
    if job.parents and execution.about_commit:
        execution.about_commit.parents = job.parents


def rerun(
    source: Path, out: Path, start: Path, history: Path | None, display: Display, keeping: Keeping = "no"
) -> Report:
    """Runs what is left of each job in `source`, with its recorded settings, in the checkout at `start`."""
    if is_being_written(source):
        raise UsageError(f"a run is still writing to {source}. Wait for it to end.")
    source, out = source.absolute(), out.absolute()
    given = History.load(history) if history else None
    check_is_result_folder(source)
    read_executions(source)  # It refuses a newer format, before `out` is cleared.
    in_place = out.exists() and out.samefile(source)
    with Stop() as stop, claim(out, keep=in_place):
        merge([source], out)
        if given and given.error:
            display.say(f"The history is left out: {given.error}.")
        given = compare_with_history(out, given)
        if (results := read_results(out)).all_shards and not results.merged:  # As `report` left a lone shard.
            append(out, Merged(lasting=False, whole=False))
            results.all_shards = False
        earlier = judge(results)
        past = given or earlier_history(earlier.results, [source])
        jobs = earlier.results.jobs
        work = [
            (job, plan, left)
            for job in jobs
            if (plan := job.first.plan) and (left := remaining(job, earlier))
        ]
        if not work:
            display.say("Nothing is left that rocm-ci can run again.")
        runs: list[JobRun] = []
        unwritten = []
        for job, plan, left in work:
            host, attempt = discover(os.environ, lambda: stop.reason), job.executions[-1].id.attempt + 1
            execution = new_execution(plan, directory_of(job.first, start).resolve(), host, attempt, None)
            execution.rules, execution.no_build = job.first.rules, keeping == "reuse" and not plan.standalone
            if keeping == "reuse":
                check_no_build(plan, Path(execution.directory), display)
            if _rules_have_changed(plan, execution):
                display.say(
                    "Note: a rerun keeps the first run's known issues, and those have changed "
                    "since. A new run obeys the new ones, and `rocm-ci triage --rules` tries them."
                )
            execution.edits = read_edits(Path(execution.repository), scrubber())
            again = [one.journal.execution for one in runs]  # They wrote files too.
            so_far = replace(earlier.results, executions=[*earlier.results.executions, *again])
            continue_job(job, execution, partial(edited_since, rerun=execution, results=so_far))
            runs.append(JobRun(plan, host, Journal(out, execution, scrubber()), display, stop, past, left))
            runs[-1].keeping, runs[-1].red_elsewhere = keeping, _red_elsewhere(out, plan)
            unwritten += _run_to_end(runs)
        return _conclude(out, runs, unwritten, past)


def check_no_build(plan: JobPlan, directory: Path, display: Display) -> None:
    if plan.standalone:
        display.say("Note: --no-build has no effect, since `rocm-ci test` builds nothing.")
    else:
        last_built(plan, directory)


def _rules_have_changed(plan: JobPlan, execution: Execution) -> bool:
    name = plan.known_issues or (None if plan.standalone else DEFAULT_RULES)
    try:
        file = Path(execution.directory, name or "")
        return file.is_file() and load_rules(file) != execution.rules
    except UsageError:
        return True


def _run_to_end(runs: list[JobRun]) -> list[Problem]:
    """Runs the last of these, and returns the problem that the journal could not take, if there is one.

    Failures that prove old on the base may have held tests back. Further executions then run those.
    """
    try:
        runs[-1].run()
        for _ in range(MOST_CONTINUATIONS):
            last = runs[-1]
            if not last.wants_base or last.defers_base or last.stop.reason:
                break
            before, verdict = last.journal.execution, judge(last.journal.folder)
            if not (left := held_back(last.own_job(verdict.results), verdict)):
                break
            execution = structs.replace(before, token=new_token(before.id.mode), continues=before.token)
            execution.started, execution.code_changed = 0.0, False
            journal = Journal(last.journal.folder, execution, scrubber())
            runs.append(replace(last, journal=journal, left=left, wants_base=False))
            runs[-1].run()
    except UnsoundError as error:
        return [Problem(error.code, runs[-1].journal.scrub(str(error)), "unsound")]
    return []


def _conclude(out: Path, runs: Sequence[JobRun], unwritten: list[Problem], history: History | None) -> Report:
    """Writes the reports, and the JUnit files that the stages' own arguments ask for."""
    directory = Path(runs[-1].journal.execution.directory if runs else "")
    report = conclude(
        out,
        history=history,
        problems=unwritten,
        directory=directory,
        cancelled=any(one.was_cancelled for one in runs),
    )
    for started in runs:
        for path in set(started.pytest.junit_paths.values()):
            stages = {name for name, asked in started.pytest.junit_paths.items() if asked == path}
            tests = [test for test in report.tests if test.stage in stages and test.mode == started.plan.mode]
            write_junit(report, path, tests)
    return replace(report, misused=any(one.pytest.misused and one.plan.standalone for one in runs))


def directory_of(first: Execution, start: Path) -> Path:
    """Where the job ran; for results from another machine, the same place in this checkout."""
    recorded, root = Path(first.directory), checkout_of(start)
    inner = recorded.relative_to(first.repository) if recorded.is_relative_to(first.repository) else Path()
    if root and first.commit and (root / inner).is_dir():
        return root / inner
    return recorded if recorded.is_dir() else start
