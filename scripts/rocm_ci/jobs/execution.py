"""Runs one execution of a job into its journal: the host, the project's environment, then each stage."""

import os
import random
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocm_ci.display import Display
from rocm_ci.environments.outputs import keep_artifacts
from rocm_ci.environments.prepare import Environment, Keeping, prepare
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import CutShortError, ProblemCode, UnsoundError
from rocm_ci.frameworks.registry import run_stage
from rocm_ci.git import ask_git, checkout_of
from rocm_ci.gpus.describe import SMI_SECONDS, describe, in_one_line, smi_commands
from rocm_ci.gpus.leases import plan_leases, shortage
from rocm_ci.gpus.sysroot import KfdWatch, wait_for_driver
from rocm_ci.gpus.topology import Host
from rocm_ci.jobs.base import BaseTrial, undecided
from rocm_ci.jobs.base_plan import about, moved_by_change
from rocm_ci.jobs.edits import recording_writes
from rocm_ci.jobs.live_rules import Decoders, LiveRules
from rocm_ci.jobs.serialised import SerialisedRuns
from rocm_ci.jobs.workbench import Workbench
from rocm_ci.journal.history import History
from rocm_ci.journal.logs import logs_of
from rocm_ci.journal.model import Job, Remaining, Results
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import (
    BuiltInstrumented,
    Execution,
    Instrumented,
    StageAbandoned,
    StageStart,
    Versions,
)
from rocm_ci.journal.stage_history import StageHistory
from rocm_ci.journal.writer import Journal, new_token
from rocm_ci.plan import JobPlan, Stage
from rocm_ci.processes.commands import Stop, run_command
from rocm_ci.processes.process import scratch_folder
from rocm_ci.report.reproduce import reproduce_command
from rocm_ci.runner.context import JobCards, PytestState, Rules, StageContext
from rocm_ci.runner.gpu_use import query_tools
from rocm_ci.runner.health import healthy_leases
from rocm_ci.verdict.judge import judge
from rocm_ci.verdict.remaining import red_stages

DEFAULT_HASH_SEED = 1  # Fixed, so that shards on different runners collect alike.
SPLIT = "dealt-by.json"


def new_execution(plan: JobPlan, directory: Path, host: Host, attempt: int, commit: str | None) -> Execution:
    root = checkout_of(directory)
    commit = commit or ((ask_git(root, "rev-parse", "--verify", "--quiet", "HEAD") or None) if root else None)
    seed = plan.env.get("PYTHONHASHSEED") or os.environ.get("PYTHONHASHSEED", "")
    return Execution(
        plan.job_id(attempt),
        new_token(plan.mode),
        commit=commit,
        about_commit=about(root, commit) if root and commit else None,
        image=plan.image,
        directory=str(directory),
        repository=str(root or directory),
        host=host.name,
        versions={"ROCm": host.rocm_version} if host.rocm_version else {},
        pid=os.getpid(),
        arch=",".join(sorted({gpu.arch for gpu in host.gpus})) or None,
        gpus=tuple(str(gpu.index) for gpu in host.gpus),
        simulated=host.simulated,
        hash_seed=int(seed) if seed.isdigit() else DEFAULT_HASH_SEED,
        # Shards on other runners must shuffle alike, and have only the commit in common.
        seed=zlib.crc32((commit or "").encode()) if plan.shard else random.getrandbits(31),
        plan=replace(plan, notes=()),
        mode_stages=plan.mode_stages,
        flaky_is_red=plan.flaky_is_red,
        allow_failure=plan.allow_failure,
        may_fail=tuple(stage.name for stage in plan.stages if stage.may_fail),
    )


class _HeldBackError(Exception):
    """Stops a stage because one that it needs is red, which is no further problem."""


@dataclass
class JobRun:
    """One execution, while it runs."""

    plan: JobPlan
    host: Host
    journal: Journal
    display: Display
    stop: Stop
    history: History
    left: dict[str, Remaining]  # The stages to run. With none, it only tries the base.
    wheels: Path | None = None
    red_elsewhere: Collection[str] = ()  # Stages of other jobs that hold back those that need them.
    was_cancelled: bool = False  # Before its last test.
    keeping: Keeping = "no"
    base_wheels: Path | None = None
    defers_base: bool = False  # It leaves the base to a further execution, which will have the base's wheels.
    wants_base: bool = False  # Once it has run: some failure was left to that one, or was tried on the base.
    cards: JobCards = field(default_factory=JobCards)
    pytest: PytestState = field(default_factory=PytestState)
    _dealt_by: History | None = None  # A shard's history, as its first execution had it.
    _has_instrumented: bool = False  # A stage has loaded such code, or the build has made some.

    def run(self) -> None:
        """Runs the stages, and records whatever stops them. Only a journal that cannot be written raises."""
        writes = recording_writes(self.journal, self.pytest.junit_paths.values())
        with writes, scratch_folder() as scratch, self._recording_errors():
            self._record_notes()
            self._keep_split()
            stages = [stage for stage in self.plan.stages if stage.name in self.left]
            kept = [stage for stage in stages if not self._lacks_gpus(stage)]
            if kept or (self.plan.stages and not self.left):
                self._run_stages(kept, scratch)
        with self._recording_errors():
            keep_artifacts(self.plan.artifacts, self.journal)
        self.journal.end()

    def _record_notes(self) -> None:
        for note in self.plan.notes:
            self.journal.note(note)
        if self.history.error:
            self.journal.note(f"The history was not used, so nothing counts as old: {self.history.error}.")

    def _show_host(self, versions: Mapping[str, str]) -> None:
        def in_full() -> str:
            commands = [] if self.plan.standalone or self.host.simulated else smi_commands()
            outputs = (
                run_command(one, env=os.environ, stop=self.stop, limit=SMI_SECONDS).output for one in commands
            )
            return "\n".join([describe(self.host), *outputs])

        self.display.details(in_one_line(self.host, versions), in_full)

    def _keep_split(self) -> None:
        """Shards are dealt by the history, so a shard keeps its own for a rerun that has to deal again."""
        execution = self.journal.execution
        if self.plan.shard:
            folder = logs_of(self.journal.folder, execution.continues or "")
            kept = History.load(folder / SPLIT) if folder and (folder / SPLIT).is_file() else self.history
            mode, names = self.plan.mode, execution.id.stages
            self._dealt_by = History(
                StageHistory(
                    mode, name, kept.for_stage(mode, name), workers=kept.of_stage(mode, name).workers
                )
                for name in names
            )
            self.journal.logs.keep(SPLIT, self._dealt_by.to_json())

    def _lacks_gpus(self, stage: Stage) -> bool:
        """Records a stage that `too-few-gpus` skips. A broken runner or a rerun may not shed tests so."""
        broken = self.host.locked or (self.plan.require_gpus and not self.host.gpus)
        why = (
            stage.skip_if_few_gpus
            and not (broken or self.left[stage.name].begun)
            and shortage(self.host, stage)
        )
        if why:
            with self.journal.stage(
                StageStart(stage.name, stage.kind, stage.traits, allow_empty=True, skipped=True)
            ):
                self.journal.warn(f"The stage {stage.name} was skipped: {why}.")
        return bool(why)

    def _run_stages(self, stages: list[Stage], scratch: Path) -> None:
        for stage in stages:  # A short runner is refused before the build, not after it.
            if not stage.may_fail:
                plan_leases(self.host, stage, (), self.plan.require_gpus)
        shell = Shell(self.display, self.stop, self.journal.scrub, Path(self.journal.execution.directory))
        with ExitStack() as stack:
            versions: dict[str, str] = {}
            try:
                project = stack.enter_context(
                    prepare(self.plan, self.journal, shell, scratch, self.wheels, keeping=self.keeping)
                )
                versions = project.versions
            finally:
                self._show_host(versions)
            if self.journal.execution.base:
                own = project.own_packages | moved_by_change(self.journal.execution, project.versions)
                self.journal.write(Versions(own=tuple(sorted(own))))
            decoders = Decoders(self.journal, project.env, self.stop)
            rules = LiveRules(self.journal, decoders, self.own_job(read_results(self.journal.folder)))
            self.pytest.judges_coverage = self._runs_whole_mode()
            for number, stage in enumerate(stages):
                self._run_stage(stage, project, rules, scratch / str(number))
            if self.pytest.coverage:
                with self.display.section("Coverage"):
                    self.pytest.coverage()
            decoders.decode_all()
            if self.journal.execution.base:
                self._try_base(
                    Workbench(
                        self.plan, self.journal.execution, self.host, self.stop, project, scratch, self.cards
                    )
                )

    def _try_base(self, change: Workbench) -> None:
        """Tries the base last, so that what its build leaves on the machine cannot reach the change."""
        results = read_results(self.journal.folder)
        job = self.own_job(results)
        is_plain = all(test.outcome in ("passed", "xpassed") for test in job.tests)
        if not is_plain and (tests := undecided(job, verdict := judge(results))):
            self.wants_base = True
            if not self.defers_base:
                BaseTrial(job, verdict, self.journal, change, self.display, self.base_wheels).run(tests)

    def _run_stage(self, stage: Stage, project: Environment, rules: Rules, scratch: Path) -> None:
        self._raise_if_stopped()
        scratch.mkdir()
        plan, left = self.plan, self.left[stage.name]
        context = StageContext(
            plan=plan,
            stage=stage,
            journal=self.journal,
            display=self.display,
            stop=self.stop,
            host=self.host,
            project=project,
            scratch=scratch,
            rules=rules,
            cards=self.cards,
            pytest=self.pytest,
            history=self._dealt_by or self.history,
            left=left,
        )
        record = StageStart(
            stage.name,
            stage.kind,
            stage.traits,
            allow_empty=stage.allow_empty or (bool(plan.only) and len(plan.mode_stages) > 1),
            multi_gpu_default=stage.multi_gpu_marked is True and not plan.only,
            reproduce=reproduce_command(plan, stage, self.journal.folder),
            env=plan.env | stage.env,
            whole=left.whole,
            instrumented=False if plan.sanitizer else None,
        )
        with self.display.section(f"Stage {stage.name}"), self._journalled(record, stage):
            self._check_can_start(context)
            self.cards.probed.clear()
            context.leases = healthy_leases(context)
            if any(lease.cards for lease in context.leases):
                wait_for_driver(self.host.files, lambda: self.stop.reason)
            watch = KfdWatch(
                self.host.files if context.watches_gpu else None, query_tools(context.variables(scratch))
            )
            with closing(watch) as context.watch:
                try:
                    run_stage(context)
                finally:
                    context.note_gpu_use()
                    context.gpu_use.record(stage.name, watch.tools_explain_all and not plan.only)
                    self._record_instrumentation(project)
                    context.check_space()
            self._raise_if_stopped()
            if context.had_fault_or_hang and stage.traits.lists:
                SerialisedRuns(context, self.own_job(read_results(self.journal.folder))).run()
                self._raise_if_stopped()

    def _record_instrumentation(self, project: Environment) -> None:
        if not project.sanitizer:
            return
        witness, checkout = project.sanitizer.witness, Path(self.journal.execution.repository).resolve()
        must_search = self.plan.left_out_by_paths and not self._has_instrumented
        if witness.take_mark():
            self._has_instrumented = True
            self.journal.write(Instrumented())
        elif must_search and witness.finds_instrumented(checkout, project.python, self.keeping != "reuse"):
            self._has_instrumented = True
            self.journal.write(BuiltInstrumented())
        for code in witness.take_unchecked_hip(checkout, project.env):
            name = code.path.relative_to(checkout) if code.path.is_relative_to(checkout) else code.path.name
            message = (
                f"{name} has HIP code that is not instrumented, so AddressSanitizer did not check it. "
                "Compile it afresh with hipcc or $HIPFLAGS. If it is a vendor's code, set "
                "`require-instrumented: false`."
            )
            if code.wholly and self.plan.sanitizer_required:
                self.journal.problem("uninstrumented", message)
            else:
                self.journal.warn(message)

    def own_job(self, results: Results) -> Job:
        return next(job for job in results.jobs if job.executions[-1].token == self.journal.execution.token)

    def _check_can_start(self, context: StageContext) -> None:
        stage = context.stage
        if stage.needs:
            verdict = judge(self.journal.folder)
            red = red_stages(self.own_job(verdict.results), verdict).union(self.red_elsewhere)
            if needed := next(filter(red.__contains__, stage.needs), None):
                raise _HeldBackError(f"It needs the stage {needed}, which is red.")
        if not context.directory.is_dir():
            raise UnsoundError(
                f"Stage {stage.name} cannot run in {stage.directory}, which is no folder. "
                f"Give its `working-directory` from {self.journal.execution.directory}."
            )

    @contextmanager
    def _journalled(self, record: StageStart, stage: Stage) -> Iterator[None]:
        """Keeps a stage's records together. One that is cut short has no end, and later stages still run."""
        try:
            with self.journal.stage(record, stage.directory):
                yield
        except _HeldBackError as reason:
            self.display.say(str(reason))
            self.journal.write(StageAbandoned(str(reason)))
        except UnsoundError as error:
            if not self.stop.reason:
                self._record(error)
            if not self.stop.reason or stage.may_fail:  # The end of the job is not that stage's failure.
                self.journal.write(StageAbandoned(str(error)))
            self._raise_if_stopped()

    def _runs_whole_mode(self) -> bool:
        names = {*self.journal.execution.id.stages, *self.plan.mode_stages}
        whole = all(name in self.left and self.left[name].whole for name in names)
        return whole and not (self.plan.shard or self.plan.narrowed or self.plan.left_out)

    def _raise_if_stopped(self) -> None:
        if self.stop.reason:
            raise CutShortError(f"The run was cut short: {self.stop.reason}.")

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except UnsoundError as error:
            self._record(error)
        except OSError as error:  # Such as a full temporary folder.
            self._record(UnsoundError(f"The job could not go on: {error}"))

    def _record(self, error: UnsoundError) -> None:
        if self.stop.reason:
            self.was_cancelled = self.stop.cancelled
            code: ProblemCode = "cancelled" if self.stop.cancelled else "cut-short"
            error = UnsoundError(f"The run was cut short: {self.stop.reason}.", code=code)
        self.journal.error(error)
