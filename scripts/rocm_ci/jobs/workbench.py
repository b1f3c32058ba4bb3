"""Runs chosen tests of a mode for an experiment, in this checkout or at another commit."""

import io
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from rocm_ci.display import Display
from rocm_ci.environments.prepare import Environment, prepare, scrubber
from rocm_ci.environments.separation import CheckoutWatch, Separation
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.registry import run_in_order, run_stage
from rocm_ci.gpus.leases import Lease
from rocm_ci.gpus.topology import Host
from rocm_ci.jobs.live_rules import Decoders, LiveRules
from rocm_ci.journal.model import Remaining, Results
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import Execution, StageStart, TestKey
from rocm_ci.journal.writer import Journal, new_token
from rocm_ci.plan import JobPlan, Stage
from rocm_ci.processes.commands import Stop
from rocm_ci.processes.process import scratch_folder
from rocm_ci.report.live import PlainDisplay
from rocm_ci.runner.context import JobCards, StageContext
from rocm_ci.runner.health import healthy_leases


@dataclass
class Workbench:
    """A mode that is built and installed. Each experiment has fresh processes, and a journal of its own."""

    plan: JobPlan
    execution: Execution  # Says where its tests run, with which seeds and known issues.
    host: Host
    stop: Stop
    project: Environment
    scratch: Path
    cards: JobCards = field(default_factory=JobCards)
    watch: CheckoutWatch | None = None  # At another commit.
    after_tests: Callable[[StageContext], None] = lambda _: None  # While an experiment's journal is open.

    def run(self, stage: Stage, tests: Collection[TestKey], backwards: bool = False) -> Results:
        """Runs these tests once, side by side. A stage that cannot choose tests runs them all."""
        with self.context_for(replace(stage, reruns=0, never_stops=True)) as context:
            context.left, context.backwards = Remaining(set(tests), whole=False), backwards
            context.leases = healthy_leases(context)[: len(tests)]
            run_stage(context)
        return read_results(context.journal.folder)

    def run_in_order(
        self, stage: Stage, tests: Sequence[TestKey], lease: Lease | None = None, env: Mapping[str, str] = {}
    ) -> Results:
        """Runs these tests in one process."""
        with self.context_for(replace(stage, env={**stage.env, **env})) as context:
            run_in_order(context, tests, lease or healthy_leases(context)[0])
        return read_results(context.journal.folder)

    def check_apart(self) -> None:
        if self.watch and (name := self.watch.opened()):
            raise UnsoundError(f"it read the checkout's own files ({name}), so its results were discarded")

    @contextmanager
    def context_for(self, stage: Stage) -> Iterator[StageContext]:
        """What one experiment in this stage needs, but for its leases."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "results").mkdir()
        journal = _journal(folder / "results", self.execution)
        env = {"PYTHONDONTWRITEBYTECODE": "1", **stage.env}
        if self.watch:  # With its bytecode kept elsewhere, Python imports a file without opening it.
            env["PYTHONPYCACHEPREFIX"] = ""
        context = StageContext(
            plan=self.plan,
            stage=replace(stage, env=env),
            journal=journal,
            display=silent(),
            stop=self.stop,
            host=self.host,
            project=self.project,
            scratch=folder,
            rules=LiveRules(journal, Decoders(journal, self.project.env, self.stop)),
            cards=self.cards,
        )
        if self.watch:
            self.watch.opened()  # What was opened between two experiments is none of theirs.
        try:
            with journal.stage(StageStart(stage.name, stage.kind, stage.traits), stage.directory):
                yield context
                self.after_tests(context)
        finally:
            journal.end()
        if self.stop.reason:
            raise UnsoundError(f"The experiment was cut short: {self.stop.reason}.")
        self.check_apart()


def silent() -> Display:
    return PlainDisplay(io.StringIO())


def _journal(folder: Path, like: Execution) -> Journal:
    fresh = structs.replace(like, token=new_token(like.id.mode), continues=None, started=0.0, ended=None)
    return Journal(folder, fresh, scrubber())


@contextmanager
def workbench(
    plan: JobPlan,
    execution: Execution,
    host: Host,
    display: Display,
    stop: Stop,
    apart: Separation | None = None,
    wheels: Path | None = None,
    no_build: bool = False,
) -> Iterator[Workbench]:
    """Builds and installs a mode in `execution.directory`. With `apart`, that is another commit's."""
    plan = replace(apart.plan(plan) if apart else plan, shard=None)
    with scratch_folder() as scratch, ExitStack() as stack:
        watch = stack.enter_context(closing(CheckoutWatch(apart.checkout))) if apart else None
        (scratch / "results").mkdir()
        journal = _journal(scratch / "results", execution)
        stack.callback(journal.end)
        if not os.path.isdir(execution.directory):  # noqa: PTH112 (Path.is_dir may raise.)
            raise UnsoundError("it has no such working directory")
        shell = Shell(display, stop, journal.scrub, Path(execution.directory))
        project = stack.enter_context(
            prepare(plan, journal, shell, scratch, wheels, apart, "reuse" if no_build else "no")
        )
        bench = Workbench(plan, execution, host, stop, project, scratch, watch=watch)
        bench.check_apart()
        if apart:  # Only now, since it opens the checkout's files.
            apart.refuse_copies(project.import_path, scratch.resolve())
        yield bench
