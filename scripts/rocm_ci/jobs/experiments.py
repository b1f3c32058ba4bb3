"""Runs a recorded failure's test again, in its mode, and says whether it failed in the same way."""

import io
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal

from rocm_ci.display import Display
from rocm_ci.environments.prepare import prepare, scrubber
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import UnsoundError
from rocm_ci.events.masks import masked
from rocm_ci.events.reader import signature_of
from rocm_ci.frameworks.registry import run_in_order
from rocm_ci.gpus.leases import Lease, plan_leases
from rocm_ci.gpus.topology import discover
from rocm_ci.jobs.execution import new_execution
from rocm_ci.jobs.live_rules import Decoders, LiveRules
from rocm_ci.journal.model import TestResult
from rocm_ci.journal.records import FAILURES, Attempt, StageStart, TestKey
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobPlan, Stage
from rocm_ci.processes.commands import Stop
from rocm_ci.processes.process import scratch_folder
from rocm_ci.report.live import PlainDisplay
from rocm_ci.runner.context import StageContext
from rocm_ci.text import one_line
from rocm_ci.words import duration

Observation = Literal["failed alike", "failed in another way", "passed", "did not run"]

_LEAST_LIKENESS = 0.8  # Messages quote values, which may differ from run to run.


@dataclass(frozen=True)
class Question:
    """The failure to explain, and the settings under which it came."""

    test: TestResult
    failure: Attempt
    plan: JobPlan
    stage: Stage


def observe(recorded: Attempt, attempt: Attempt) -> Observation:
    if attempt.outcome not in FAILURES:
        return "passed" if attempt.outcome in ("passed", "xpassed") else "did not run"
    if (attempt.outcome, attempt.signature) != (recorded.outcome, recorded.signature):
        return "failed in another way"
    before, now = masked(recorded.message), masked(attempt.message)
    same_words = SequenceMatcher(None, before.split(), now.split()).ratio() >= _LEAST_LIKENESS
    return "failed alike" if same_words or attempt.outcome == "timeout" else "failed in another way"


class Experiments:
    """Starts one fresh process for each experiment, in a mode that is prepared."""

    def __init__(self, question: Question, context: StageContext, display: Display) -> None:
        self._question = question
        self._context = context
        self._display = display
        host = context.host
        spread_out = replace(question.stage, workers=len(host.gpus) or 1, workers_per_card=None)
        leases = plan_leases(host, spread_out, (), question.plan.require_gpus)
        recorded = (lease for lease in leases if tuple(map(str, lease.devices)) == question.failure.devices)
        self.lease = next(recorded, leases[0])
        self.other_lease = next(
            (one for one in leases if one.cards and not one.cards & self.lease.cards), None
        )
        self.log = ""  # Of the last experiment.

    def run(
        self,
        title: str,
        after: Sequence[TestKey] = (),
        lease: Lease | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Observation:
        test, stage, journal = self._question.test, self._question.stage, self._context.journal
        context = replace(
            self._context,
            stage=replace(stage, env={"PYTHONDONTWRITEBYTECODE": "1", **stage.env, **(env or {})}),
            scratch=Path(tempfile.mkdtemp(dir=self._context.scratch)),
        )
        with journal.stage(StageStart(stage.name, stage.kind, stage.traits), stage.directory):
            attempt = run_in_order(context, [*after, (test.id, test.occurrence)], lease or self.lease)[-1]
        if context.stop.reason:
            raise UnsoundError(f"The experiment was cut short: {context.stop.reason}.")
        self.log = (journal.folder / attempt.log).read_text(errors="replace") if attempt.log else ""
        if self._question.failure.signature and not attempt.signature and (found := signature_of(self.log)):
            attempt.signature = found.name  # A program's is recorded only where it has a second lease.
        seen = observe(self._question.failure, attempt)
        detail = f": {one_line(attempt.message, 200)}" if attempt.message and seen != "failed alike" else ""
        self._display.say(f"{title}: {seen} ({duration(attempt.seconds)}){detail}")
        return seen

    def fails(self, title: str, after: Sequence[TestKey] = ()) -> bool:
        return self.run(title, after) == "failed alike"


@contextmanager
def experiments(question: Question, directory: Path, display: Display, stop: Stop) -> Iterator[Experiments]:
    """Builds and installs the recorded mode once. The journal goes to a temporary folder."""
    plan, first = question.plan, question.test.job.first
    host = discover(os.environ, lambda: stop.reason)
    execution = new_execution(plan, directory, host, 1, None)
    execution.hash_seed, execution.seed = first.hash_seed, first.seed
    with scratch_folder() as scratch, ExitStack() as stack:
        (scratch / "results").mkdir()
        journal = Journal(scratch / "results", execution, scrubber())
        stack.callback(journal.end)
        shell = Shell(display, stop, journal.scrub, directory)
        project = stack.enter_context(prepare(plan, journal, shell, scratch, None))
        context = StageContext(
            plan=plan,
            stage=question.stage,
            journal=journal,
            display=PlainDisplay(io.StringIO()),
            stop=stop,
            host=host,
            project=project,
            scratch=scratch,
            rules=LiveRules(journal, Decoders(journal, project.env, stop)),
        )
        yield Experiments(question, context, display)
