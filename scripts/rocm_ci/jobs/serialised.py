"""After a stage's tests, runs its GPU faults and hangs again with kernels serialised.

A launch returns before its kernel runs, so a fault may belong to an earlier test, and seldom has a name.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from rocm_ci.causes.evidence import stored_text
from rocm_ci.errors import UnsoundError
from rocm_ci.events.kernels import LAST_LAUNCHED, WAITS_FOR_GPU, kernel_in
from rocm_ci.events.reader import signature_of
from rocm_ci.frameworks.registry import run_in_order
from rocm_ci.gpus.leases import Lease
from rocm_ci.gpus.sysroot import wait_for_driver
from rocm_ci.jobs.launch_log import LaunchLog
from rocm_ci.jobs.workbench import Workbench
from rocm_ci.journal.model import Job, Results, TestResult
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import FAILURES, RED, Attempt, Finding, TestKey, Withdrawn
from rocm_ci.processes.commands import Stop
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.health import healthy_leases
from rocm_ci.scheduling.queue import NAMED_TESTS
from rocm_ci.signatures import named
from rocm_ci.words import count

STAGE_SECONDS = 600  # For all such runs of a stage.
RUN_SECONDS = 180
MOST_RUNS = 10
# A kernel that takes so long hangs, and so does one that takes a quarter of its test's time.
STUCK_SECONDS = 30
_UNTRACED = (
    "No later pass counts. It is not known whether an earlier test left an endless kernel, since the tests "
    "before it could not all be run to their end with kernels serialised."
)


class _UntilStuck(Stop):
    """Also stops a run once one of its kernels hangs."""

    def __init__(self, outer: Stop, log: LaunchLog, seconds: float) -> None:
        super().__init__(outer=outer)
        self._log, self._seconds, self._next_look = log, seconds, 0.0
        self.kernel = ""

    @property
    def reason(self) -> str | None:
        if not self.kernel and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + 0.25
            self.kernel = self._log.stuck_kernel(self._seconds)
        return "a kernel hangs" if self.kernel else super().reason


class SerialisedRuns:
    """Those of one stage, whose journal is still open. `job` is as that journal has it."""

    def __init__(self, context: StageContext, job: Job) -> None:
        self._context, self._journal = context, context.journal
        self._tests = {test.key: test for test in job.tests if test.stage == context.stage.name}
        self._record = job.stages[-1]
        self._runs = 0
        self._stop = Stop(time.time() + min(STAGE_SECONDS, context.stop.seconds_left / 4), context.stop)

    def run(self) -> None:
        for test in self._tests.values():
            self._settle_hangs(test)
        tried: set[tuple[str, str]] = set()
        untried = 0
        # Those that may change an outcome go first.
        for test, failure in sorted(self._failures(), key=lambda found: not found[1].suspects):
            kernel = kernel_in(self._log_of(failure))
            if kernel and not failure.suspects:
                continue
            # Without a name, nothing shows that the faults of two test functions are one.
            cause = _kind(failure), kernel or test.function
            if cause in tried:
                self._keep_red(test, failure, "Another test with this cause was run with kernels serialised.")
            elif not self._take_a_run():
                untried += 1
                self._keep_red(test, failure, "The budget for runs with kernels serialised was spent.")
            else:
                tried.add(cause)
                self._context.display.say(f"Running {test.id} again, with kernels serialised")
                try:
                    (self._trace_hang if failure.outcome == "timeout" else self._trace_fault)(test, failure)
                except (UnsoundError, OSError):
                    self._keep_red(test, failure, "The run with kernels serialised did not finish.")
        if untried:
            self._journal.note(
                "The budget for runs with kernels serialised was spent, with "
                f"{count(untried, 'test')} to go. `rocm-ci explain` makes such a run."
            )
        # An attempt that was journalled here would otherwise pass for the one that is still due.
        self._journal.in_doubt(self._context.in_doubt)

    def _take_a_run(self) -> bool:
        """Whether the budget allows one more."""
        self._runs += 1
        return self._runs <= MOST_RUNS and not self._stop.reason

    def _settle_hangs(self, test: TestResult) -> None:
        """Lets a later pass count only if each hang has moved, or the tests before it were cleared."""
        hangs = [one for one in test.failed_attempts if self._is_fresh(one) and _is_hang(one)]
        hangs = [one for one in hangs if not one.bystander]
        hangs_alone = any(one is test.attempts[-1] and not one.suspects for one in hangs)
        for hang in (one for one in hangs if one.suspects):
            try:
                is_settled = hangs_alone or not self._is_of_gpu(hang) or self._had_sick_card(hang)
                is_settled = is_settled or (self._take_a_run() and self._trace_suspects(test, hang))
            except (UnsoundError, OSError):
                is_settled = False
            if self._context.stop.reason:
                return
            if not is_settled:
                self._tell(test, _UNTRACED, hang)
                return
            if hang in test.attempts:
                self._rewrite(test, [_cleared(one) if one is hang else one for one in test.attempts])

    def _trace_suspects(self, victim: TestResult, hang: Attempt) -> bool:
        """Moves the blame if the hang moves. Returns whether that question was answered."""
        self._context.display.say(f"Running the tests before {victim.id} again, with kernels serialised")
        seconds = min(hang.seconds / 4, STUCK_SECONDS) if hang.outcome == "timeout" else STUCK_SECONDS
        with self._launch_log(with_calls=True) as log:
            stop, began = _UntilStuck(self._stop, log, seconds), time.monotonic()
            results = self._run_unwaited(hang.suspects, hang, log, stop)
            kernel, ended = stop.kernel, _attempts(results)
        unfinished = [key for key in hang.suspects if key not in ended or ended[key].outcome == "not-run"]
        hung = [key for key in hang.suspects if key in ended and _is_hang(ended[key])]
        # The log names no kernel if the runtime writes none, or two processes are stuck in different ones.
        is_stuck = kernel or (hang.outcome == "timeout" and self._overran(hang.suspects, began, seconds))
        if not (hung or (is_stuck and unfinished)):
            return all(self._ended_as_usual(key, ended) for key in hang.suspects)
        # With kernels serialised, a launch also blocks on a kernel that is long, or left running on purpose.
        if hang.outcome == "timeout" and not (again := self._hangs_again(victim, hang, seconds)):
            return again is not None
        if (key := (hung or unfinished)[0]) not in self._tests or self._context.stop.reason:
            return False
        if hung:
            attempt, text = ended[key], stored_text(results.folder, ended[key].log)
        else:
            text = "With kernels serialised, one of its launches did not return."
            attempt = Attempt("timeout", seconds, time.time() - seconds, hang.devices, message=text)
        self._blame(self._tests[key], attempt, text + _line(kernel), victim, "hang")
        self._acquit(victim, hang, key[0], "hang")
        return True

    def _hangs_again(self, victim: TestResult, hang: Attempt, seconds: float) -> bool | None:
        """Whether the same tests hang once more. None if their run was too short to tell."""
        order, began = [*hang.suspects, victim.key], time.monotonic()
        ended = _attempts(self._run_unwaited(order, hang, None, self._stop))
        if any(map(_is_hang, ended.values())):
            return True
        if all(self._ended_as_usual(key, ended) for key in order):
            return False
        is_cut_short = any(key not in ended or ended[key].outcome == "not-run" for key in order)
        return (is_cut_short and self._overran(order, began, seconds)) or None

    def _ended_as_usual(self, key: TestKey, ended: dict[TestKey, Attempt]) -> bool:
        """A test that fails or skips only now may not have come to its launch."""
        usual = {one.outcome for one in self._tests[key].attempts} if key in self._tests else set()
        return key in ended and ended[key].outcome in {"passed", *usual} - {"not-run"}

    def _overran(self, order: Sequence[TestKey], began: float, seconds: float) -> bool:
        """A run may be given less time than one test, so it is held to what its tests usually take."""
        attempts = (one for key in order if key in self._tests for one in self._tests[key].attempts)
        usual = sum(one.seconds for one in attempts if not _is_hang(one))
        return time.monotonic() - began > 2 * usual + seconds

    def _failures(self) -> Iterator[tuple[TestResult, Attempt]]:
        """Each red test's first GPU fault or hang of this execution, unless its card is to blame."""
        for test in self._tests.values():
            if test.outcome not in FAILURES or test.kind != "test":
                continue
            own = (one for one in test.failed_attempts if self._is_fresh(one))
            failures = [one for one in own if self._is_of_gpu(one) and not one.bystander]
            # If it passes alone, a run of it alone would name no kernel.
            if failures and test.attempts[-1].outcome not in RED:
                failures = [one for one in failures if not (one.suspects and _is_hang(one))]
            if sick := [one for one in failures if one.suspects and self._had_sick_card(one)]:
                self._rewrite(test, [_cleared(one) if one in sick else one for one in test.attempts])
            if failure := next((one for one in failures if not self._had_sick_card(one)), None):
                yield test, failure

    def _is_fresh(self, attempt: Attempt) -> bool:
        """Whether it is of this execution."""
        return attempt.started >= self._journal.execution.started

    def _is_of_gpu(self, failure: Attempt) -> bool:
        if failure.outcome != "timeout":
            return bool(failure.signature) and (_is_fault(failure) or _kind(failure) == "gpu-hang")
        context, used = self._context, self._record.used_gpu
        may_have = (
            used is None and context.stage.holds_gpus and context.host.gpus and not context.host.simulated
        )
        return bool(used or may_have or WAITS_FOR_GPU.search(self._log_of(failure)))

    def _lease_of(self, attempt: Attempt) -> Lease | None:
        return next(
            (one for one in self._context.leases if tuple(map(str, one.devices)) == attempt.devices), None
        )

    def _had_sick_card(self, attempt: Attempt) -> bool:
        lease = self._lease_of(attempt)
        return bool(lease and lease.cards & self._context.cards.out_of_use)

    def _trace_hang(self, test: TestResult, failure: Attempt) -> None:
        with self._launch_log(with_calls=True) as log:
            stop = _UntilStuck(self._stop, log, min(failure.seconds / 4, STUCK_SECONDS))
            with suppress(UnsoundError):
                self._run([test.key], failure, log, stop)
            self._name(test, failure, stop.kernel)

    def _trace_fault(self, test: TestResult, failure: Attempt) -> None:
        with self._launch_log() as log:
            order = [*failure.suspects, test.key]
            results = self._run(order, failure, log, self._stop)
            attempts = _attempts(results)
            for key in (key for key in order if key in attempts and attempts[key].outcome in FAILURES):
                attempt = attempts[key]
                text = stored_text(results.folder, attempt.log)
                if attempt.outcome == "crashed" and not _is_fault(attempt):
                    text = f"{log.errors()}\n{text}".lstrip()
                if (signature := signature_of(text)) and signature.kind == _kind(failure):
                    if not (signature.late or key == test.key) or signature.hardware:
                        continue
                    kernel = kernel_in(text) or log.last_kernel(attempt.pid)
                    if key != test.key and key in self._tests:
                        attempt.signature = signature.name
                        self._blame(self._tests[key], attempt, text + _line(kernel), test)
                        return self._acquit(test, failure, key[0])
                    self._name(test, failure, kernel)
                    return self._keep_red(test, failure, "With kernels serialised, the fault did not move.")
        return self._keep_red(test, failure, "With kernels serialised, the fault did not come again.")

    def _blame(
        self, culprit: TestResult, attempt: Attempt, log: str, victim: TestResult, what: str = "fault"
    ) -> None:
        """It passes whenever nothing waits for its kernel, so no later pass makes up for this attempt."""
        self._add(culprit, structs.replace(attempt, conclusive=True), log)
        message = f"Its kernel's {what} ended {victim.id}, and came in this test with kernels serialised."
        self._journal.write(Finding("late GPU fault", message, test=culprit.key))

    def _acquit(self, victim: TestResult, failure: Attempt, culprit: str, what: str = "fault") -> None:
        """Takes the victim's failure back, once it has another result and if it had no failure of its own."""
        others = [one for one in victim.attempts if one is not failure]
        if failure.failures[1:]:
            return
        if not any(one.started > failure.started and one.outcome != "not-run" for one in others):
            results = self._run([victim.key], failure, None, self._stop)
            alone = _attempts(results).get(victim.key)
            is_sound = not any(one.red for found in results.problems.values() for one in found)
            if not (alone and is_sound and alone.outcome not in ("skipped", "not-run")):
                return
            others.append(self._add(victim, alone, stored_text(results.folder, alone.log)))
        self._rewrite(victim, others)
        self._tell(
            victim, f"A {what} ended its first attempt, and moved to {culprit} with kernels serialised."
        )

    def _keep_red(self, test: TestResult, failure: Attempt, why: str) -> None:
        if failure.suspects and test.attempts[-1].outcome not in RED:
            self._tell(
                test,
                f"Its later pass does not count: an earlier test may have launched the kernel. {why}",
                failure,
            )

    def _tell(self, test: TestResult, message: str, failure: Attempt | None = None) -> None:
        if not (test.finding and test.finding.explained):
            before = tuple(name for name, _ in failure.suspects[-NAMED_TESTS:]) if failure else ()
            self._journal.write(Finding("late GPU fault", message, predecessors=before, test=test.key))

    def _name(self, test: TestResult, failure: Attempt, kernel: str) -> None:
        """Hands the name to the causes, through the logs of the test's failures of this kind."""
        for one in test.failed_attempts if kernel else ():
            is_alike = self._is_fresh(one) and _kind(one) == _kind(failure)
            if is_alike and not kernel_in(self._log_of(one)):
                for log in filter(None, {one.log, *(part.log for part in one.failures)}):
                    self._journal.logs.append(log, _line(kernel))

    def _add(self, test: TestResult, attempt: Attempt, log: str) -> Attempt:
        """Journals an attempt from another run, whose files and workers mean nothing here."""
        failures = tuple(structs.replace(one, log=None) for one in attempt.failures)
        saved = self._journal.logs.save(test.id, log) if log else None
        attempt = structs.replace(
            attempt, log=saved, failures=failures, files=None, worker=None, slot=None, suspects=()
        )
        self._journal.write(structs.replace(attempt, test=test.key))
        test.attempts = [*test.attempts, attempt]
        return attempt

    def _rewrite(self, test: TestResult, attempts: list[Attempt]) -> None:
        """Replaces the test's attempts of this execution. Killed halfway, it leaves the test to a rerun."""
        earlier = next(place for place, one in enumerate(test.attempts) if self._is_fresh(one))
        self._journal.write(Withdrawn([test.key] * (len(test.attempts) - earlier)))
        for attempt in attempts[earlier:]:
            self._journal.write(structs.replace(attempt, test=test.key, revision=0))
        test.attempts = attempts

    def _run(self, order: Sequence[TestKey], like: Attempt, log: LaunchLog | None, stop: Stop) -> Results:
        bench, env = self._bench(stop), log.env if log else {}
        return bench.run_in_order(self._context.stage, order, self._lease_of(like), env)

    def _run_unwaited(
        self, order: Sequence[TestKey], like: Attempt, log: LaunchLog | None, stop: Stop
    ) -> Results:
        """As `_run`, with no wait after each test. If it is stopped, it returns the results so far."""
        stage, folder = self._context.stage, None
        stage = replace(stage, never_waits=True, env={**stage.env, **(log.env if log else {})})
        with suppress(UnsoundError), self._bench(stop).context_for(stage) as context:
            folder = context.journal.folder
            run_in_order(context, order, self._lease_of(like) or healthy_leases(context)[0])
        if folder is None:
            raise UnsoundError("The run with kernels serialised did not start.")
        return read_results(folder)

    def _bench(self, stop: Stop) -> Workbench:
        context = self._context
        stop = Stop(time.time() + RUN_SECONDS, stop)
        wait_for_driver(context.host.files, lambda: stop.reason)
        plan, execution = replace(context.plan, shard=None), self._journal.execution
        return Workbench(plan, execution, context.host, stop, context.project, context.scratch, context.cards)

    @contextmanager
    def _launch_log(self, with_calls: bool = False) -> Iterator[LaunchLog]:
        with tempfile.TemporaryDirectory(dir=self._context.scratch) as folder:
            yield LaunchLog(Path(folder), with_calls)

    def _log_of(self, attempt: Attempt) -> str:
        return stored_text(self._journal.folder, attempt.log)


def _attempts(results: Results) -> dict[TestKey, Attempt]:
    return {test.key: test.attempts[-1] for test in results.tests if test.attempts}


def _is_fault(attempt: Attempt) -> bool:
    return bool(attempt.signature and named(attempt.signature).late)


def _is_hang(attempt: Attempt) -> bool:
    """One that came with a GPU fault's message counts as that fault."""
    return (
        attempt.outcome in FAILURES and _kind(attempt) in ("timeout", "gpu-hang") and not _is_fault(attempt)
    )


def _kind(failure: Attempt) -> str:
    """A launch that waits may report the same fault in other words, so only its kind is compared."""
    return (
        named(failure.signature).kind
        if failure.signature and failure.outcome != "timeout"
        else failure.outcome
    )


def _cleared(attempt: Attempt) -> Attempt:
    return structs.replace(attempt, suspects=())


def _line(kernel: str) -> str:
    return f"\n{LAST_LAUNCHED}{kernel}\n" if kernel else ""
