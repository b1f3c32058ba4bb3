"""Finds out whether a change's failures are its own, by running those tests on the commit it is built on."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from rocm_ci.causes.evidence import failures_of, stored_text
from rocm_ci.causes.sameness import key_of
from rocm_ci.config.rules import load_rules
from rocm_ci.display import Display
from rocm_ci.environments.separation import Separation
from rocm_ci.errors import FatalError, UnsoundError
from rocm_ci.git import check_out
from rocm_ci.jobs.base_plan import plan_of_base
from rocm_ci.jobs.serialised import SerialisedRuns
from rocm_ci.jobs.workbench import Workbench, silent, workbench
from rocm_ci.journal.failure_keys import has_kernel, is_within
from rocm_ci.journal.model import Job, Results, TestResult, own_attempts, predecessors
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import FAILURES, BaseResult, BaseTried, Outcome, TestKey
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import Stage
from rocm_ci.processes.commands import Stop
from rocm_ci.processes.process import scratch_folder
from rocm_ci.runner.context import StageContext
from rocm_ci.text import one_line
from rocm_ci.verdict.judge import Verdict
from rocm_ci.verdict.policy import is_red
from rocm_ci.verdict.reference import Reference, hides_tests
from rocm_ci.words import count, duration, short_commit


def undecided(job: Job, verdict: Verdict) -> list[TestResult]:
    """The tests that fail the check, though the base might show that they are not the change's doing."""
    reference = Reference(job)
    if not (reference.base and reference.policy.try_base):
        return []
    blocking = filter(verdict.blocks, job.tests) if reference.policy.fail_on == "new" else ()
    failed = (test for test in blocking if test in verdict.keys and not hides_tests(test))
    skips = (test for test in verdict.skips_over_limit if test.job is job)
    found = {test: reference.previous(test) for test in (*failed, *skips)}
    return [
        test
        for test, previous in found.items()
        if previous.outcome == "unknown"
        or not previous.is_steady
        or reference.behind
        or previous.lacks_kernel_of(verdict.keys.get(test, ""))
        if not (previous.tried and previous.is_steady)
    ]


@dataclass
class BaseTrial:
    """One job's experiments on its base. `change` is the job's own environment."""

    job: Job
    verdict: Verdict
    journal: Journal
    change: Workbench
    display: Display
    wheels: Path | None = None  # The base's, if its own run has built them.

    def run(self, tests: Sequence[TestResult]) -> None:
        """Journals what it finds, and why it could find no more."""
        assert self.job.first.base
        commit, minutes = self.job.first.base.commit, Reference(self.job).policy.base_minutes
        started = time.time()
        self._tried = tried = BaseTried()
        self._stop = Stop(started + 60 * minutes, outer=self.change.stop)
        self._found: dict[tuple[str, TestKey], BaseResult] = {}
        with self.display.section(f"Trying {count(len(tests), 'test')} on the base, {short_commit(commit)}"):
            try:
                self._try(commit, tests, 60 * minutes)
            except (FatalError, OSError) as error:
                tried.obstacle = str(error).rstrip(".")
            if reason := self._stop.reason:
                spent = f"it took more than {duration(60 * minutes)}. Raise `base-minutes`"
                tried.obstacle = reason if self.change.stop.reason else spent
        tried.results, tried.seconds = list(self._found.values()), round(time.time() - started, 2)
        self.journal.write(tried)

    def _try(self, commit: str, tests: Sequence[TestResult], limit: float) -> None:
        execution = self.journal.execution
        stages = {stage.name: stage for stage in self.change.plan.stages}
        if opaque := [name for name in {test.stage for test in tests} if stages[name].traits.has_targets]:
            self._tried.obstacle = f"{min(opaque)} is a `{stages[min(opaque)].kind}` stage"
            if not (tests := [test for test in tests if test.stage not in opaque]):
                return
        with scratch_folder() as scratch, ExitStack() as stack:
            checkout = Path(execution.repository)
            apart = Separation(checkout, scratch.resolve() / checkout.name)
            check_out(checkout, apart.tree, commit, limit)
            beside = {test.stage for test in self._here()}
            plan, directory = plan_of_base(self.change.plan, execution, apart, commit, beside)
            lacking = [test for test in tests if test.stage not in plan.job_id().stages]
            self._found |= {(test.stage, test.key): BaseResult(test.stage, test.key) for test in lacking}
            if len(lacking) == len(tests):
                return
            rules = load_rules(directory / plan.known_issues) if plan.known_issues else []
            there = structs.replace(
                execution, directory=str(directory), repository=str(apart.tree), rules=rules
            )
            host = self.change.host
            self._base = stack.enter_context(
                workbench(plan, there, host, silent(), self._stop, apart, self.wheels)
            )
            self._base.cards, self._base.after_tests = self.change.cards, self._name_kernels
            needed = {test.stage for test in tests}
            for stage in reversed(self._base.plan.stages):
                needed.update(stage.needs if stage.name in needed else ())
            for stage in self._base.plan.stages:
                if own := [test for test in tests if test.stage == stage.name]:
                    self._try_stage(self._without_new_files(stage, directory), stages[stage.name], own)
                elif stage.name in needed and not (stage.traits.lists or stage.traits.has_targets):
                    self._run_needed(stage)

    def _here(self) -> Iterator[TestResult]:
        """The mode's tests on the change. A local run may have had several jobs."""
        return (test for test in self.verdict.results.tests if test.mode == self.job.id.mode)

    def _name_kernels(self, context: StageContext) -> None:
        """Where the change has learnt a kernel's name, the base must too."""
        if not (context.had_fault_or_hang and context.stage.traits.lists):
            return
        keys = ((test, self.verdict.keys.get(test, "")) for test in self.job.tests)
        named = {test.key for test, key in keys if test.stage == context.stage.name and has_kernel(key)}
        [there] = read_results(context.journal.folder).jobs
        there.tests = [test for test in there.tests if test.key in named]
        SerialisedRuns(context, there).run()

    def _without_new_files(self, stage: Stage, directory: Path) -> Stage:
        """`rocm-ci test` gives both sides its arguments, and pytest runs nothing if one path is missing."""
        if not self._base.plan.standalone:
            return stage
        ids = {test.id.partition("::")[0] for test in self.job.tests}
        paths = {str(path) for one in ids for path in (Path(one), *Path(one).parents)}
        new = {path for path in paths if not (directory / path).exists()}
        return replace(stage, args=tuple(arg for arg in stage.args if str(Path(arg)) not in new))

    def _run_needed(self, stage: Stage) -> None:
        """A command may make what later stages use. Without that they would fail there for no reason."""
        there = (test for test in self._base.run(stage, [(stage.name, 0)]).tests if test.stage == stage.name)
        here = (test for test in self._here() if test.stage == stage.name)
        if any(map(is_red, there)) and not any(map(is_red, here)):
            raise UnsoundError(f"the stage {stage.name}, which others need, is red there")

    def _try_stage(self, stage: Stage, on_change: Stage, tests: list[TestResult]) -> None:
        first = self._base.run(stage, [test.key for test in tests])
        self._take(first, tests)
        if not stage.traits.lists:  # What else a command ran tells whether it stopped early on the change.
            ran = (one for one in first.tests if one.ran_body and one.kind == "test")
            self._tried.ran[stage.name] = [one.key for one in ran]
        # The second round runs backwards, so that one failing test cannot be the reason for another.
        if again := [test for test in tests if self._needs_second_attempt(test)]:
            self._take(self._base.run(stage, [test.key for test in again], backwards=True), again)
        if stage.traits.lists:
            self._try_after_their_files(stage, tests)
        for test, before in self._failing_after_others(on_change, tests):
            self._found[stage.name, test.key] = BaseResult(stage.name, test.key, after=len(before))
            self._take(self._base.run_in_order(stage, [*before, test.key]), [test])
            if self._needs_second_attempt(test):
                self._take(self._base.run_in_order(stage, [*before, test.key]), [test])
            if (found := self._found.get((stage.name, test.key))) and not found.outcomes:
                del self._found[stage.name, test.key]  # It would read as a test that the base lacks.
                self._tried.obstacle = f"a test before {one_line(test.id, 200)} ended its process there"

    def _try_after_their_files(self, stage: Stage, tests: list[TestResult]) -> None:
        """A test may fail there only for want of what the tests before it in its file leave behind."""
        passed = {one.key for one in self.job.tests if one.stage == stage.name and one.outcome == "passed"}
        orders: dict[tuple[str, int | None], list[TestKey]] = {}
        for test in (test for test in tests if self._needs_second_attempt(test) and test.failed_attempts):
            file, failure = test.id.partition("::")[0], test.failed_attempts[0]
            before = [key for key in predecessors(test, failure) if key[0].startswith(f"{file}::")]
            if not passed.isdisjoint(before):
                place = file, failure.worker
                orders[place] = max(orders.get(place, []), [*before, test.key], key=len)
        for order in orders.values():
            # Until this has run, their failures prove nothing.
            keys = [(stage.name, key) for key in order]
            alone = {key: self._found.pop(key) for key in keys if key in self._found}
            ran = {one.key: one.outcome for one in self._base.run_in_order(stage, order).tests}
            for (name, key), found in alone.items():
                passes = BaseResult(name, key, outcomes=("passed",), after=order.index(key))
                self._found[name, key] = passes if found.keys and ran.get(key) == "passed" else found

    def _needs_second_attempt(self, test: TestResult) -> bool:
        found, key = self._found.get((test.stage, test.key)), self.verdict.keys.get(test)
        if not found or "timeout" in found.outcomes:
            return False
        return bool(found.keys) and all(is_within(key, earlier) for earlier in found.keys)

    def _failing_after_others(
        self, stage: Stage, tests: list[TestResult]
    ) -> Iterator[tuple[TestResult, list[TestKey]]]:
        """The tests that passed on the base, and pass alone on the change, with what ran before them."""
        for test in tests if stage.traits.lists else ():
            found, failures = self._found.get((test.stage, test.key)), test.failed_attempts
            if not (found and "passed" in found.outcomes and failures):
                continue
            before = min((predecessors(test, attempt) for attempt in failures), key=len)
            alone = (
                replace(self.change, stop=self._stop).run_in_order(stage, [test.key]).tests if before else ()
            )
            if any(one.outcome == "passed" for one in alone):
                yield test, before

    def _take(self, results: Results, tests: Sequence[TestResult]) -> None:
        """Adds one experiment's attempts. A test that it did not reach keeps what is known of it."""
        ran = {one.key: one for one in results.tests if one.stage == tests[0].stage}
        blocker = next((one for one in ran.values() if one.outcome == "not-run" or hides_tests(one)), None)
        for test in tests:
            there = ran.get(test.key)
            found = self._found.setdefault((test.stage, test.key), BaseResult(test.stage, test.key))
            attempts = (
                [one for one in own_attempts(there.attempts) if one.outcome != "not-run"] if there else []
            )
            for attempt in attempts:
                assert there
                idle = attempt.outcome == "xfailed" and not attempt.ran_body
                outcome: Outcome = "skipped" if idle else attempt.outcome
                found.outcomes += (outcome,)
                if outcome in FAILURES:
                    single = replace(there, attempts=[attempt], outcome=outcome)
                    # A limit that was shortened only here does not show that the test hangs.
                    is_fair = not attempt.shortened or any(one.shortened for one in test.attempts)
                    found.keys += (key_of(failures_of(results.folder, single)) if is_fair else "",)
                    log = stored_text(results.folder, attempt.log)
                    found.log = found.log or self.journal.logs.save(f"base-{test.id}", log)
            if not found.outcomes and blocker:
                del self._found[test.stage, test.key]
                self._tried.obstacle = f"{one_line(blocker.id, 200)} did not run to its end there"
