"""Runs one job into its journal: the host, the project's environment, then each stage in order."""

import importlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rocm_ci.config.plan import JobPlan, Stage
from rocm_ci.display import Display
from rocm_ci.environments.outputs import keep_artifacts
from rocm_ci.environments.prepare import Environment, prepare
from rocm_ci.environments.sanitizer import judge_instrumentation
from rocm_ci.errors import UnsoundError
from rocm_ci.gpus.describe import SMI_SECONDS, describe, smi_commands
from rocm_ci.gpus.leases import plan_leases, shortage
from rocm_ci.gpus.topology import Host
from rocm_ci.gpus.usage import KfdWatch
from rocm_ci.processes.commands import run_command
from rocm_ci.processes.leftovers import Leftovers
from rocm_ci.processes.stop import Stop
from rocm_ci.report.reproduce import reproduce_command
from rocm_ci.results.history import History
from rocm_ci.results.journal import Journal, new_token
from rocm_ci.results.model import Job, StageRecord
from rocm_ci.results.reader import read_results
from rocm_ci.results.remaining import Remaining
from rocm_ci.runner.context import CutShortError, JobFacts, StageContext
from rocm_ci.runner.health import healthy_leases

# Fixed, so that shards on different runners collect alike.
DEFAULT_HASH_SEED = 1

_RUNNERS = {"pytest": "pytest.stage", "run": "command", "bazel": "bazel.stage"}


def new_job(plan: JobPlan, host: Host, attempt: int = 1, commit: str | None = None) -> Job:
    repository, head = _checkout()
    seed = plan.env.get("PYTHONHASHSEED") or os.environ.get("PYTHONHASHSEED", "")
    return Job(
        plan.job_id(attempt),
        new_token(plan.mode),
        commit=commit or head,
        image=plan.image,
        directory=str(Path.cwd()),
        repository=repository,
        host=host.name,
        pid=os.getpid(),
        arch=",".join(sorted({gpu.arch for gpu in host.gpus})) or None,
        simulated=host.simulated,
        hash_seed=int(seed) if seed.isdigit() else DEFAULT_HASH_SEED,
        plan=plan.to_json(),
        mode_stages=plan.mode_stages,
        flaky_is_red=plan.flaky_is_red,
        allow_failure=plan.allow_failure,
        may_fail=tuple(stage.name for stage in plan.stages if stage.may_fail),
    )


def _checkout() -> tuple[str, str | None]:
    """The repository's root and commit."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), None)
    if root is None:
        return str(here), None
    command = ["git", "-C", str(root), "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return str(root), None
    return str(root), done.stdout.strip() or None


@dataclass
class JobRun:
    plan: JobPlan
    host: Host
    folder: Path
    journal: Journal
    display: Display
    stop: Stop
    history: History = field(default_factory=History)
    wheels: Path | None = None
    redo: dict[str, Remaining] | None = None  # In a rerun, by stage.
    skip: Callable[[str], str | None] | None = None
    is_red: Callable[[str], bool] = lambda _: False  # Of a stage that another one needs.
    after_stages: Callable[[dict[str, str]], None] = lambda _: None  # Gets the project's variables.
    facts: JobFacts = field(default_factory=JobFacts)

    def run(self) -> None:
        """Whatever stops the job is recorded as a problem. Only a journal that cannot be written raises."""
        stages = [stage for stage in self.plan.stages if self.redo is None or stage.name in self.redo]
        leftovers = Leftovers()
        scratch = Path(tempfile.mkdtemp(prefix="rocm-ci-"))
        leftovers.add(scratch)
        try:
            self._show_host()
            kept = [stage for stage in stages if not self._left_out(stage)]
            if kept or not stages:
                self._run_stages(kept, scratch)
        except UnsoundError as error:
            self._record(error)
        except OSError as error:  # Such as a full temporary folder.
            self._record(UnsoundError(f"The job could not go on: {error}"))
        finally:
            leftovers.remove()
        try:
            keep_artifacts(self.plan.artifacts, self.journal, self.folder)
        except UnsoundError as error:
            self._record(error)
        self.journal.end()

    def _run_stages(self, stages: list[Stage], scratch: Path) -> None:
        for stage in stages:  # A short runner is refused before the build, not after it.
            if not stage.may_fail:
                plan_leases(self.host, stage, (), self.plan.require_gpus)
        with prepare(
            self.plan,
            journal=self.journal,
            display=self.display,
            stop=self.stop,
            scratch=scratch,
            wheels=self.wheels,
        ) as project:
            for number, stage in enumerate(stages):
                self._run_stage(stage, project, scratch / str(number))
            self._wind_up(project)

    def _left_out(self, stage: Stage) -> bool:
        """Records a stage that `too-few-gpus` skips. A broken runner or a rerun may not shed tests so."""
        broken = self.plan.require_gpus and not self.host.gpus
        begun = self.redo and self.redo[stage.name].begun
        why = stage.skip_if_few_gpus and not (broken or begun) and shortage(self.host, stage)
        if why:
            with self.journal.stage(StageRecord(stage.name, stage.kind, allow_empty=True, skipped=True)):
                self.journal.label(f"The stage {stage.name} was skipped: {why}.")
        return bool(why)

    def _show_host(self) -> None:
        for notice in self.plan.notices:
            self.journal.notice(notice)
        if self.history.fault:
            self.journal.notice(f"The history was not used, which costs only speed: {self.history.fault}.")
        with self.display.section("Host"):
            self.display.say(describe(self.host))
            for command in [] if self.plan.standalone or self.host.simulated else smi_commands():
                run_command(
                    command, env=os.environ, stop=self.stop, limit=SMI_SECONDS, on_output=self.display.say
                )

    def _run_stage(self, stage: Stage, project: Environment, scratch: Path) -> None:
        if self.stop.reason:
            raise self._cut_short()
        scratch.mkdir()
        redo = self.redo[stage.name] if self.redo else Remaining()
        record = StageRecord(
            stage.name,
            stage.kind,
            allow_empty=stage.allow_empty or (bool(self.plan.only) and len(self.plan.mode_stages) > 1),
            multi_gpu_default=stage.multi_gpu_marked is True and not self.plan.only,
            reproduce=reproduce_command(self.plan, stage),
            env=self.plan.env | stage.env,
            whole=redo.whole,
        )
        context = StageContext(
            *(self.plan, stage, self.journal, self.display, self.stop, self.host, project, [], scratch),
            *(self.facts, self.history, set(redo.red), redo.only, self.skip),
        )
        with self.display.section(f"Stage {stage.name}"), self._journalled(record, stage):
            if needed := next(filter(self.is_red, stage.needs), None):
                message = f"It needs the stage {needed}, which is red."
                self.display.say(message)
                raise _NotRunError(message)
            self.facts.probed.clear()
            context.leases = healthy_leases(context)
            with KfdWatch(self.host) as watch, _inside(stage):
                importlib.import_module(f"rocm_ci.stages.{_RUNNERS[stage.kind]}").run(stage, context)
                if self.stop.reason:
                    raise self._cut_short()
                if watch.opened() is False and context.leases[0].devices:
                    self._judge_gpu_use(stage)

    @contextmanager
    def _journalled(self, record: StageRecord, stage: Stage) -> Iterator[None]:
        """A stage that is cut short has no end in the journal. Later stages still run."""
        try:
            with self.journal.stage(record, stage.directory):
                yield
        except _NotRunError as reason:
            self.journal.abandon_stage(str(reason))
        except UnsoundError as error:
            if self.stop.reason:
                if stage.may_fail:  # The end of the job is not that stage's failure.
                    self.journal.abandon_stage(str(error))
                raise
            self._record(error)
            self.journal.abandon_stage(str(error))

    def _judge_gpu_use(self, stage: Stage) -> None:
        if not self.plan.check_gpu_use or (stage.kind == "bazel" and stage.bazel.remote):
            return
        tests = [test for test in read_results(self.folder).tests if test.stage == stage.name]
        fresh = [attempt for test in tests for attempt in test.attempts if attempt.devices]
        if any(attempt.started >= self.journal.job.started - 1 for attempt in fresh):
            self.journal.problem(
                f"The stage {stage.name} held GPUs, but no process opened /dev/kfd, so its tests ran on the "
                "CPU or skipped. Check that the ROCm build of the framework is installed. For a CPU stage "
                "set `gpus: 0`; to turn this check off, `check-gpu-use: false` (or --no-check-gpu-use)."
            )

    def _wind_up(self, project: Environment) -> None:
        planned = self.journal.job.id.stages
        whole = self.redo is None or all(name in self.redo and self.redo[name].whole for name in planned)
        if self.facts.coverage:
            part_of_mode = self.plan.shard or self.plan.narrowed or set(self.plan.mode_stages) - set(planned)
            with self.display.section("Coverage"):
                self.facts.coverage(whole and not part_of_mode)
        if whole:
            judge_instrumentation(self.plan, self.facts.instrumented or project.instrumented, self.journal)
        self.after_stages(project.env)

    def _cut_short(self) -> CutShortError:
        return CutShortError(f"The run was cut short: {self.stop.reason}.")

    def _record(self, error: UnsoundError) -> None:
        error = self._cut_short() if self.stop.reason else error
        self.journal.problem(str(error), "unsound", error.log, interruption=isinstance(error, CutShortError))


@contextmanager
def _inside(stage: Stage) -> Iterator[None]:
    start = Path.cwd()
    try:
        os.chdir(stage.directory or start)
    except OSError as error:
        raise UnsoundError(
            f"Stage {stage.name} cannot run in {stage.directory}: {error.strerror}. "
            f"Give its `working-directory` from {start}."
        ) from error
    try:
        yield
    finally:
        os.chdir(start)


class _NotRunError(Exception):
    pass
