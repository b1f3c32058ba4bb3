"""Runs a recorded failure's test again, in its mode, and says whether it failed in the same way."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal

from rocm_ci.causes.evidence import stored_text
from rocm_ci.display import Display
from rocm_ci.environments.separation import Separation
from rocm_ci.errors import UsageError
from rocm_ci.events.masks import masked
from rocm_ci.events.reader import signature_of
from rocm_ci.gpus.leases import Lease, plan_leases
from rocm_ci.gpus.topology import discover
from rocm_ci.jobs.execution import new_execution
from rocm_ci.jobs.run import check_no_build
from rocm_ci.jobs.workbench import Workbench, workbench
from rocm_ci.journal.model import TestResult
from rocm_ci.journal.records import FAILURES, Attempt, TestKey
from rocm_ci.plan import JobPlan, Stage
from rocm_ci.processes.commands import Stop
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

    @classmethod
    def of(cls, test: TestResult, failure: Attempt) -> "Question":
        if not (plan := test.job.first.plan):
            raise UsageError(f"another tool ran {test.id}, so its settings are unknown. Run it with rocm-ci.")
        return cls(test, failure, plan, next(one for one in plan.stages if one.name == test.stage))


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

    def __init__(self, question: Question, bench: Workbench, display: Display) -> None:
        self._question = question
        self.bench = bench
        self._display = display
        host = bench.host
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
        test = self._question.test
        stage = next(one for one in self.bench.plan.stages if one.name == test.stage)
        results = self.bench.run_in_order(stage, [*after, test.key], lease or self.lease, env or {})
        attempts = (one for found in results.tests if found.key == test.key for one in found.attempts[-1:])
        attempt = next(attempts, Attempt("not-run"))
        self.log = stored_text(results.folder, attempt.log)
        if self._question.failure.signature and not attempt.signature and (found := signature_of(self.log)):
            attempt.signature = found.name  # A program's is recorded only where it has a second lease.
        seen = observe(self._question.failure, attempt)
        detail = f": {one_line(attempt.message, 200)}" if attempt.message and seen != "failed alike" else ""
        self._display.say(f"{title}: {seen} ({duration(attempt.seconds)}){detail}")
        return seen

    def fails(self, title: str, after: Sequence[TestKey] = ()) -> bool:
        return self.run(title, after) == "failed alike"


@contextmanager
def experiments(
    question: Question,
    directory: Path,
    display: Display,
    stop: Stop,
    apart: Separation | None = None,
    no_build: bool = False,
) -> Iterator[Experiments]:
    """Builds and installs the recorded mode once. With `apart`, the directory is another commit's."""
    plan, first = question.plan, question.test.job.first
    host = discover(os.environ, lambda: stop.reason)
    execution = new_execution(plan, directory, host, 1, None)
    execution.hash_seed, execution.seed = first.hash_seed, first.seed
    if no_build:
        check_no_build(plan, directory, display)
    with workbench(plan, execution, host, display, stop, apart, no_build=no_build) as bench:
        yield Experiments(question, bench, display)
