"""A pytest process as a worker of the runner: what it says, and how it ends, become the runner's events."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rocm_ci.environments.interpreters import no_pytest
from rocm_ci.errors import CutShortError, UnsoundError
from rocm_ci.events.reader import signature_of
from rocm_ci.frameworks.pytest.evidence import Evidence, file_id, text_of, unlisted_from
from rocm_ci.frameworks.pytest.plugin import messages
from rocm_ci.frameworks.pytest.plugin.channel import STACK_SIGNAL, TIMEOUT_SIGNAL, Phase
from rocm_ci.frameworks.pytest.starts import Start, Starter
from rocm_ci.frameworks.pytest.suite import Suite
from rocm_ci.frameworks.pytest.unwaited import UnwaitedRun
from rocm_ci.gpus.leases import escape
from rocm_ci.gpus.sysroot import is_resetting
from rocm_ci.gpus.topology import hip_variable
from rocm_ci.journal.records import Attempt, CoverageDue, FlakyIsRed, SharedFixture
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import (
    Event,
    Flood,
    Halt,
    ListingSummary,
    RawResult,
    SeesNoGpu,
    State,
    Worker,
    attempt_of,
)
from rocm_ci.runner.selection import Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Run
from rocm_ci.scheduling.time_limits import Limit
from rocm_ci.terms import ROCR

_USAGE_ERROR = 4  # One of pytest's exit statuses.
_TO_INTERRUPT = 2.0  # Seconds for a signal to raise in a test. Native code that hangs never lets it.
_AT_EXIT = "at the end of its session, and no test explains that"


class OtherWorkerCountError(Exception):
    def __init__(self, workers: int) -> None:
        self.workers = workers


class PytestWorker(Worker):
    def __init__(
        self, context: StageContext, suite: Suite, starter: Starter, slot: int, start: Start
    ) -> None:
        assert start.spec
        super().__init__(start.number, slot, context.leases[slot], Path(start.spec.test_dir).parent)
        self.process = start.connection.process
        self._context, self._suite, self._starter, self._start = context, suite, starter, start
        self._connection, self._spec = start.connection, start.spec
        self._early_stop = starter.failures.early_stop
        lazy_results = suite.lazy_results if start.spec.role == "lazy" else None
        self._evidence = Evidence(context, self, start.connection, starter.is_new_memory_kill, lazy_results)
        self._uncollected: list[Unlisted] = []
        self._sampled_from = 0  # So many files, if it tries a sample.
        self._output = ""  # What its plugins left for the controller.
        self._told: dict[str, int] = {}  # By file, how many of its tests it has been told.
        self._importing: messages.Importing | None = None
        # By scope: for each shared fixture that awaits its teardown, the test that set it up.
        self._set_up_by: defaultdict[str, list[Case]] = defaultdict(list)
        self._provisional: messages.Result | None = None  # A test's result, while its module is torn down.
        self._hung_in: Phase | None = None  # It may move on while its stacks are taken.
        self._interruptible = False  # The test in hand is.
        self._signalled_at: float | None = None
        self._groups: set[str] = set()  # Those that it was handed tests of.
        self._unwaited: UnwaitedRun | None = None  # It follows a wait for the GPUs that timed out.
        # What would explain its exit.
        self._broken = self._exits_early = self._differed = False

    def run(self, order: Run) -> None:
        case, files = order.planned.case, self._suite.files or {}
        if case.path in self._spec.unimportable:  # It crashed one worker, but another imported it.
            self.finish()
            return
        file = files[case.path]
        ids = None if self._told.get(case.path) == len(file.ids) else file.ids
        self._told[case.path] = len(file.ids)
        self._evidence.mark_output()
        self.recall()
        self._connection.prefetch.allow(order.prefetch)
        cases = (case, *order.following)
        self._warn_if_parted(case)
        self._context.gpu_use.unheard.add(self.number)
        self._groups.update(group for one in cases for group in one.groups)
        positions = [one.position for one in cases]
        retried = [one.position for one in cases if one.groups and one.reruns]
        self._connection.send(
            messages.RunTests(
                case.path,
                positions,
                order.last,
                order.planned.number,
                ids,
                file.signature,
                retried,
                file.sums if ids else [],
                "no" if self._suite.stopped_waiting else "yes",
            )
        )

    def _warn_if_parted(self, case: Case) -> None:
        """Warns if this process takes over in the middle of cases that only their order tells apart."""
        firsts = (self._suite.first_alike.get(group, case) for group in set(case.groups) - self._groups)
        if any(first is not case for first in firsts) and self._suite.is_news(case.numbered):
            self._context.journal.warn(
                f"Cases of {case.numbered} look alike, and did not all run in one process. If their order "
                "differs between processes, one ran twice and another never. Give each its own id."
            )

    def finish(self) -> None:
        super().finish()
        self._evidence.mark_output()
        self._connection.send(messages.Finish())

    def time_out(self, limit: Limit) -> None:
        if self._interruptible and self.state is State.TESTING and not limit.shortened:
            if self._signalled_at is None:
                self._signalled_at = time.monotonic()
                self._connection.process.signal(TIMEOUT_SIGNAL)
            if time.monotonic() < self._signalled_at + _TO_INTERRUPT:
                return
        self._hung_in = self._connection.phase
        super().time_out(limit)

    def flood(self) -> Flood | None:
        output = self._connection.output
        return (
            Flood(output.limit, self.waited) if output.overflows(self._connection.capture_files()) else None
        )

    def stop_flood(self, flood: Flood) -> None:
        self._hung_in = self._connection.phase
        super().stop_flood(flood)

    @property
    def waits_for_gpu(self) -> bool:
        return self._connection.phase is Phase.WAITING

    @property
    def waits_after_tests(self) -> bool:
        return self._spec.waits_for_gpu and not self._suite.stopped_waiting

    def has_ended(self) -> bool:
        return self._connection.process.finished() and not self._tries_without_waiting()

    def _tries_without_waiting(self) -> bool:
        """After a wait that timed out, keeps the slot until the file has run without waiting."""
        if self._hung_in is not Phase.WAITING or not (self.hang and self.planned):
            return False
        case, suite = self.planned.case, self._suite
        if not self._unwaited:
            if (
                suite.leaves_kernel.get(case.path) is False
                or case not in suite.selected
                or self._connection.process.stuck
            ):
                return False
            if is_resetting(self._context.host.files, self._context.watch):
                return True  # Killing the kernel can cause that, and the run would see no GPU.
            self._unwaited = UnwaitedRun(suite, self._starter, self.slot, case, self.hang.limit.seconds)
        if self._unwaited.clean is None or not self._unwaited.connection.process.finished():
            return True
        if self._unwaited.clean and not suite.stopped_waiting:
            self._context.journal.warn(
                f"{case.key[0]} leaves a kernel running, and its file ends cleanly. So "
                f"{self._context.stage.name} stopped waiting for the GPU after each test, and a GPU fault "
                "may show in a later test. `wait-for-gpu: false` (or --no-wait-for-gpu) saves the time "
                "that it took to find this out."
            )
        suite.leaves_kernel[case.path] = suite.leaves_kernel.get(case.path) or self._unwaited.clean
        return False

    def descriptors(self) -> list[int]:
        if self._unwaited and self._unwaited.clean is None:
            return self._unwaited.connection.descriptors()
        return self._connection.descriptors()

    def recall(self) -> int:
        return self._connection.prefetch.recall()

    def ask_for_stacks(self) -> None:
        self._connection.process.signal(STACK_SIGNAL)  # Python prints them, unless the signal is blocked.

    def close(self) -> None:
        del self._starter.running[self.slot]
        self._starter.controller.worker_ended(self._spec.name, self._output)
        self._connection.close()
        if self._unwaited:
            self._unwaited.close()

    # What it says.

    def hear(self) -> Iterator[Event]:
        self._starter.pump(self.slot)
        if self._unwaited:
            self._unwaited.pump()
        self._connection.flush()
        for message in self._connection.receive():
            if self.state in (State.OVERDUE, State.DISMISSED):
                continue
            if isinstance(message, messages.Result):
                self._interruptible, self._signalled_at = False, None
                yield self._evidence.reported(message)
                self._provisional, self.in_fixtures = None, False
            else:
                self._note_settings(message)
                self._note_progress(message)
                self._note_limit(message)
                yield from self._events_of(message)
        if self._spec.role == "sample" and not self._early_stop.armed and self.state is State.STARTING:
            self.dismiss()  # It has imported out of order, so it runs no test.
        if self._start.wants_input and self.state is State.STARTING:
            self.enter(State.STARTING)  # The controller has a limit of its own.
            self._start.give_input(self._starter.controller)
        if self._suite.options.uncaptured and (lines := self._connection.output.new_lines(self.has_ended())):
            self._context.display.say(lines)

    def list_tests(self) -> None:
        self._connection.send(messages.ListTests())

    def _note_settings(self, message: object) -> None:
        match message:
            case messages.CannotStart(has_pytest=False):
                raise no_pytest(self._context.project.python)
            case messages.CannotStart():
                self._broken = True
            case messages.WantsWorkers(number):
                raise OtherWorkerCountError(number)
            case messages.Configured():
                self._configure(message)
            case messages.CacheFolder(path):
                self._suite.cache = Path(path)
            case messages.MeasuresCoverage(file, has_threshold):
                state = self._context.pytest
                if has_threshold and state.judges_coverage and self._suite.is_news("coverage"):
                    self._context.journal.write(CoverageDue(True))
                state.coverage_files.append(Path(file))
            case messages.Visible(variables) if why := self._why_outside_lease(variables):
                culprit = self.planned.case.key[0] if self.planned else "A conftest or a plugin"
                raise UnsoundError(
                    f"{culprit} moved a worker outside its lease: {why}. "
                    "Remove the project's own GPU pinning, or skip it where ROCM_CI_WORKER is set."
                )
            case messages.Note(text) if self._suite.is_news(text):
                self._context.journal.note(text)
            case messages.Warnings():
                self._suite.warnings.append(message)
            case messages.TeardownDue(scope, due):
                self._note_teardown(scope, due)

    def _note_teardown(self, scope: str, due: bool) -> None:
        self._context.journal.write(SharedFixture(self.number, scope, due))
        if not due:
            del self._set_up_by[scope][-1:]
        elif self.planned:
            self._set_up_by[scope].append(self.planned.case)

    def _why_outside_lease(self, variables: dict[str, str | None]) -> str | None:
        if why := escape(self.lease, variables):
            return why
        if self.planned or not self.lease.devices or not self._context.plan.check_gpu_use:
            return None
        names = (
            name for name in (ROCR, hip_variable(variables)) if name and variables.get(name) in ("", "-1")
        )
        return next((f"{name} was set to hide every GPU, though the stage holds one" for name in names), None)

    def _note_progress(self, message: object) -> None:
        match message:
            case messages.Candidates(paths):
                self._sampled_from = len(paths)
                self._connection.send(messages.Sample(self._early_stop.sample_file(paths)))
            case messages.Importing(path):
                if self._importing:  # That file did not end it.
                    self._early_stop.disarm()
                self._importing = message if path else None
                self.enter(self.state if not self.planned else State.PREPARING if path else State.TESTING)
            case messages.Uncollected() if self._suite.files is None:
                self._starter.failures.failed_to_import(unlisted_from(message, self._context.directory))
                self.dismiss()
            case messages.Shown():
                self._evidence.keep(message)
            case messages.Unmatched(function) if self._suite.is_news(function):
                self._context.journal.warn(
                    f"The parameters of {function} differ between processes, and its ids only number them. "
                    "If their order differs too, one case ran twice and another never. Give each its own id."
                )
            case messages.WantsInput():
                self._start.wants_input = True
            case messages.Output(data):
                self._output = data
            case messages.TearingDown(now, after):
                self._provisional = after
                self.enter(State.PREPARING if now else State.TESTING)
            case messages.TeardownFailed(test, error, log):
                problem = f"A module or session teardown failed after {test}: {error}"
                self._context.journal.problem("teardown", problem.partition("\n")[0], log=text_of(log))
                signature = signature_of(text_of(log))
                self._connection.send(messages.TeardownJudged(bool(signature and signature.effect != "ok")))
            case messages.HandsBack(file_differs):
                self._hand_back(file_differs)

    def _note_limit(self, message: object) -> None:
        match message:
            case messages.InFixtures(now):
                self.in_fixtures = now
                self.enter(State.TESTING)
            case messages.Interruptible():
                self._interruptible = True
            case messages.Interrupted():
                self._interruptible = False
                self.enter(State.TESTING)

    def _events_of(self, message: object) -> Iterator[Event]:
        match message:
            case messages.Collected() if self._spec.role == "sample":
                self._early_stop.disarm()
            case messages.Collected(uncollected, size, digest, whole, grouping):
                self._uncollected = [unlisted_from(file, self._context.directory) for file in uncollected]
                whole &= not (self._spec.role == "lazy" or self._spec.unimportable)
                summary = ListingSummary(
                    size,
                    digest if whole else None,
                    self._uncollected,
                    self._spec.role != "lazy",
                    grouping + self._suite.groups_files,
                )
                if whole:
                    self._suite.collections[summary.identity].add(self.slot)
                yield summary
            case messages.Listed():
                self._early_stop.disarm()
                is_first = self._suite.files is None
                left_out = self._starter.failures.listed(self._spec.unimportable) if is_first else []
                yield self._suite.read(message, [*left_out, *self._uncollected])
            case messages.Sees(0):
                yield SeesNoGpu()
            case messages.Sees():
                self._context.gpu_use.prove()
            case messages.Children(queried, others):
                use = self._context.gpu_use
                use.queried |= queried
                use.other_users |= others
                use.unheard.discard(self.number)
            case messages.Halted(reason, red):
                if red and self._suite.is_news("halted"):
                    self._context.journal.problem(
                        "exit-status", f"During {self._context.stage.name}, {reason}."
                    )
                self._exits_early = not red
                yield Halt(reason)

    def _configure(self, options: messages.Configured) -> None:
        context, self._suite.options = self._context, options
        self.enter(State.STARTING)
        if options.fail_on_flaky:
            context.journal.write(FlakyIsRed())
        if options.junit:
            path = os.path.expandvars(Path(options.junit).expanduser())
            context.pytest.junit_paths[context.stage.name] = context.directory / path
        if options.collect_only:
            context.pytest.misused = True
            raise UnsoundError("--collect-only runs no test. Use pytest itself to list the tests.")

    def _hand_back(self, file_differs: bool) -> None:
        if file_differs and self.planned:
            self._starter.file_differed(
                self.slot, self._spec.role, self.planned.case.key[0].partition("::")[0]
            )
            self._differed = True  # Its import may have raised, and so set the exit status.
        self.finish()

    # How it ends.

    @property
    def _last_phase(self) -> Phase:
        return self._connection.phase if self._hung_in is None else self._hung_in

    def account_for_end(self) -> RawResult | None:
        phase = self._last_phase
        if self.state is State.DISMISSED or self._connection.broken_up:
            return None  # Our own kill is no crash.
        in_test = (
            self.planned and phase is not Phase.BETWEEN_TESTS and not (self._importing or self._provisional)
        )
        if not in_test and self._stood_by_a_reset():
            self.lost_teardowns = {case for cases in self._set_up_by.values() for case in cases}
            return self._evidence.reported(self._provisional) if self._provisional else None
        if self.doing is State.STARTING:
            self.failed_outside_tests = self._failed_to_start()
        elif self.planned and self._importing:
            self._hand_back(file_differs=True)
        elif self.planned and self._exits_early:
            return None
        elif self.planned and self._provisional:
            self.blame_no_test(
                self._context.journal,
                self._evidence.lost(f"in a module's teardown, after {self.planned.case.key[0]}"),
            )
            return self._evidence.reported(self._provisional)
        elif self.planned and phase is not Phase.BETWEEN_TESTS:
            return self._lost_in(phase, self.planned.case)
        elif self.doing is not State.FINISHING:
            self.blame_no_test(self._context.journal, self._evidence.lost("between tests"))
            self.failed_outside_tests = True
        elif self.hang or (
            self._connection.status != 0 and not (self._differed and self._connection.status == 1)
        ):
            self.blame_no_test(self._context.journal, self._evidence.lost(_AT_EXIT))
        return None

    def _lost_in(self, phase: Phase, case: Case) -> RawResult:
        if self._hung_in is Phase.WAITING and self._unwaited and self._unwaited.clean:
            self.lost_teardowns = {one for cases in self._set_up_by.values() for one in cases} - {case}
            return self._evidence.excused()
        self._starter.deaths += 1
        if phase is Phase.WAITING:
            return self._evidence.lost("while waiting for the test's kernels", "teardown")
        raw = self._evidence.lost(f"in {phase.name.lower()}", phase.name.lower())
        # It may have hung on an earlier test's kernel, and so would pass in a fresh process.
        raw.may_rerun = not (self.hang and self._suite.stopped_waiting)
        return raw

    def interrupted(self) -> RawResult | None:
        phase = self._last_phase
        if self.doing is not State.TESTING or self.state is State.DISMISSED or phase is Phase.BETWEEN_TESTS:
            return None
        if any(isinstance(message, messages.Result) for message in self._connection.receive()):
            return None  # The test in hand had ended, so the stack is another's.
        phase = min(phase, Phase.TEARDOWN)
        reported = Attempt("not-run", time.monotonic() - self.began, phase=phase.name.lower())
        reported.message = "It was running when the run was cut short."
        return RawResult(reported, self._evidence.lost("").log)

    def _stood_by_a_reset(self) -> bool:
        if self._connection.status == 0 or self.hang:
            return False
        resets, last_words = self._context.resets, self._evidence.last_words
        reset = resets.hear(f"{self._connection.captured()}\n{last_words}", self.lease, self.slot)
        return bool(reset and resets.excuses(reset, self.lease, self.slot))

    def _failed_to_start(self) -> bool:
        """Records a start that failed, and returns whether starting again may well fail."""
        if self._importing and (path := self._importing.path):
            name = file_id(self._importing.id, path, self._context.directory)
            entry = Unlisted(
                name, path, *attempt_of(self._evidence.lost(f"while importing {name}", "import"))
            )
            in_use = [lease.cards for lease in self._starter.running.values()]
            self._early_stop.hear_import(path, entry.attempt, self.lease.cards, in_use, self._sampled_from)
            if self._early_stop.tripped:
                raise CutShortError(self._early_stop.message, entry.log)
            # A sample may have failed only for want of the files before it.
            return self._spec.role != "sample" and self._starter.failures.failed_to_import(entry)
        if self._connection.status == _USAGE_ERROR and not self._broken and self._suite.files is None:
            self._context.pytest.misused = True
            output = self._connection.output.text()
            raise UnsoundError(f"pytest refused its arguments{_last_error(output)}", output)
        attempt, log = attempt_of(self._evidence.lost("before any test, in a conftest or a plugin"))
        if self._broken or not (self.hang or attempt.signal):
            attempt.message += _last_error(log)
        self._starter.failures.failed_to_start(attempt, log)
        return True


def _last_error(output: str) -> str:
    """The line that says why pytest gave up, to end a sentence with."""
    lines = [line.strip() for line in output.splitlines() if "usage:" not in line]
    errors = [
        line for line in lines if line.startswith(("E ", "ERROR: ", "Exit: ")) or "error: " in line.lower()
    ]
    return f": {errors[-1].removeprefix('E ').strip()}" if errors else ""
