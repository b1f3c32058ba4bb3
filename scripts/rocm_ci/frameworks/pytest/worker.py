"""A pytest process as a worker of the runner: what it says, and how it ends, become the runner's events."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rocm_ci.environments.interpreters import no_pytest
from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.pytest.connection import Connection
from rocm_ci.frameworks.pytest.controller import Controller
from rocm_ci.frameworks.pytest.endings import Endings, file_id, text_of, unlisted_from
from rocm_ci.frameworks.pytest.faults import Faults, last_error
from rocm_ci.frameworks.pytest.plugin import messages
from rocm_ci.frameworks.pytest.plugin.channel import STACK_SIGNAL, Phase
from rocm_ci.frameworks.pytest.ranks import Ranks
from rocm_ci.frameworks.pytest.sampling import Sampling
from rocm_ci.frameworks.pytest.spares import Spare
from rocm_ci.frameworks.pytest.suite import Suite
from rocm_ci.gpus.leases import escape
from rocm_ci.gpus.topology import hip_variable
from rocm_ci.journal.records import Attempt, CoverageDue, FlakyIsRed, SharedFixture, TestKey, UsedGpu
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import (
    Event,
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
from rocm_ci.signatures import match
from rocm_ci.terms import ROCR

_USAGE_ERROR = 4  # One of pytest's exit statuses.
_AT_EXIT = "at the end of its session, and no test explains that"


class OtherWorkerCountError(Exception):
    def __init__(self, workers: int) -> None:
        self.workers = workers


@dataclass
class Shared:
    """What the workers of one stage know together."""

    context: StageContext
    suite: Suite
    faults: Faults
    controller: Controller
    sampling: Sampling
    spares: dict[int, Spare] = field(default_factory=dict)  # By slot.
    deaths: int = 0  # Of workers in a test.
    builds_late: bool = True  # Until a file that was built late came out differently.
    lazy_results: set[TestKey] = field(default_factory=set)
    notices: set[str] = field(default_factory=set)
    workers: "set[PytestWorker]" = field(default_factory=set)
    eager_slots: set[int] = field(default_factory=set)  # Where a lazy import came out differently.
    halted: bool = False
    cache: Path | None = None  # pytest's.
    coverage_files: list[Path] = field(default_factory=list)


class PytestWorker(Worker):
    def __init__(
        self, shared: Shared, number: int, slot: int, connection: Connection | Ranks, spec: messages.Spec
    ) -> None:
        super().__init__(number, slot, shared.context.leases[slot], Path(spec.test_dir).parent)
        self.process = connection.process
        self._shared, self._context, self._faults = shared, shared.context, shared.faults
        self._connection, self._spec = connection, spec
        lazy_results = shared.lazy_results if spec.lazy and isinstance(connection, Connection) else None
        self._endings = Endings(shared.context, self, connection, shared.faults, lazy_results)
        self._wants_input = False
        self._output = ""  # What its plugins left for the controller.
        self._told: dict[str, int] = {}  # By file, how many of its tests it has been told.
        self._importing: messages.Importing | None = None
        # By scope: for each shared fixture that awaits its teardown, the test that set it up.
        self._set_up_by: defaultdict[str, list[Case]] = defaultdict(list)
        self._provisional: messages.Result | None = None  # A test's result, while its module is torn down.
        self._hung_in: Phase | None = None  # It may move on while its stacks are taken.
        # What would explain its exit.
        self._broken = self._exits_early = self._differed = False
        shared.workers.add(self)
        self._uncollected: list[Unlisted] = []
        if spare := shared.spares.pop(slot, None):
            self._wants_input = spare.wants_input
        else:
            connection.send(spec)

    def run(self, order: Run) -> None:
        case, files = order.planned.case, self._shared.suite.files or {}
        if case.path in self._spec.unimportable:  # It crashed one worker, but another imported it.
            self.finish()
            return
        file = files[case.path]
        ids = None if self._told.get(case.path) == len(file.ids) else file.ids
        self._told[case.path] = len(file.ids)
        self._endings.mark_output()
        self.recall()
        self._connection.permits.grant(order.prefetch)
        cases = (case, *order.following)
        positions = [one.position for one in cases]
        retried = [one.position for one in cases if one.groups and one.reruns]
        self._connection.send(
            messages.RunTests(
                case.path, positions, order.last, order.planned.number, ids, file.signature, retried
            )
        )

    def finish(self) -> None:
        super().finish()
        self._endings.mark_output()
        self._connection.send(messages.Finish())

    def time_out(self, limit: Limit) -> None:
        self._hung_in = self._connection.phase
        super().time_out(limit)

    def has_ended(self) -> bool:
        return self._connection.process.finished()

    def descriptors(self) -> list[int]:
        return self._connection.descriptors()

    def recall(self) -> int:
        return self._connection.permits.recall()

    def ask_for_stacks(self) -> None:
        self._connection.process.signal(STACK_SIGNAL)  # Python prints them, unless the signal is blocked.

    def close(self) -> None:
        self._shared.workers.remove(self)
        self._shared.controller.worker_ended(self._spec.name, self._output)
        self._connection.close()

    # What it says.

    def hear(self) -> Iterator[Event]:
        if spare := self._shared.spares.get(self.slot):
            spare.pump(self._shared.controller)
        self._connection.flush()
        for message in self._connection.receive():
            if self.state in (State.OVERDUE, State.DISMISSED):
                continue
            if isinstance(message, messages.Result):
                yield self._endings.reported(message)
                self._provisional, self.in_fixtures = None, False
            else:
                self._note_settings(message)
                self._note_progress(message)
                yield from self._events_of(message)
        if self._spec.sample is not None and self._shared.sampling.over and self.state is State.STARTING:
            self.dismiss()  # It has imported out of order, so it runs no test.
        if self._wants_input and self.state is State.STARTING:
            self.enter(State.STARTING)  # The controller has a limit of its own.
            if (data := self._shared.controller.input_for(self._spec.name)) is not None:
                self._wants_input = False
                self._connection.send(messages.Input(self._spec.name, data))
        if self._shared.suite.options.uncaptured and (
            lines := self._connection.output.new_lines(self.has_ended())
        ):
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
                self._shared.cache = Path(path)
            case messages.MeasuresCoverage(file, has_threshold):
                if has_threshold and self._context.pytest.judges_coverage and not self._shared.coverage_files:
                    self._context.journal.write(CoverageDue(True))
                self._shared.coverage_files.append(Path(file))
            case messages.Visible(variables) if why := escape(self.lease, variables) or self._hides_all(
                variables
            ):
                culprit = self.planned.case.key[0] if self.planned else "A conftest or a plugin"
                raise UnsoundError(
                    f"{culprit} moved a worker outside its lease: {why}. "
                    "Remove the project's own GPU pinning, or skip it where ROCM_CI_WORKER is set."
                )
            case messages.Notice(text) if text not in self._shared.notices:
                self._shared.notices.add(text)
                self._context.journal.note(text)
            case messages.Warnings():
                self._faults.warnings.append(message)
            case messages.OwesTeardown(scope, owed):
                self._note_teardown(scope, owed)

    def _note_teardown(self, scope: str, owed: bool) -> None:
        self._context.journal.write(SharedFixture(self.number, scope, owed))
        if not owed:
            del self._set_up_by[scope][-1:]
        elif self.planned:
            self._set_up_by[scope].append(self.planned.case)

    def _hides_all(self, variables: dict[str, str | None]) -> str | None:
        if self.planned or not self.lease.devices or not self._context.plan.check_gpu_use:
            return None
        names = (
            name for name in (ROCR, hip_variable(variables)) if name and variables.get(name) in ("", "-1")
        )
        return next((f"{name} was set to hide every GPU, though the stage holds one" for name in names), None)

    def _note_progress(self, message: object) -> None:
        match message:
            case messages.Candidates(number):
                self._shared.sampling.candidates = number
            case messages.Importing(path):
                self._shared.sampling.over |= self._importing is not None  # That file did not end it.
                self._importing = message if path else None
                self.enter(self.state if not self.planned else State.PREPARING if path else State.TESTING)
            case messages.Uncollected() if self._shared.suite.files is None:
                self._faults.failed_to_import(unlisted_from(message, self._context.directory))
                self.dismiss()
            case messages.Shown():
                self._endings.keep(message)
            case messages.InFixtures(now):
                self.in_fixtures = now
                self.enter(State.TESTING)
            case messages.WantsInput():
                self._wants_input = True
            case messages.Output(data):
                self._output = data
            case messages.TearingDown(now, after):
                self._provisional = after
                self.enter(State.PREPARING if now else State.TESTING)
            case messages.TeardownFailed(test, error, log):
                problem = f"A module or session teardown failed after {test}: {error}"
                self._context.journal.problem("teardown", problem.partition("\n")[0], log=text_of(log))
                signature = match(text_of(log))
                self._connection.send(messages.TeardownJudged(bool(signature and signature.effect != "ok")))
            case messages.HandsBack(file_differs):
                self._hand_back(file_differs)

    def _events_of(self, message: object) -> Iterator[Event]:
        shared = self._shared
        match message:
            case messages.Collected() if self._spec.sample is not None:
                shared.sampling.over = True
            case messages.Collected(uncollected, size, digest, whole):
                self._uncollected = [unlisted_from(file, self._context.directory) for file in uncollected]
                whole &= not (self._spec.lazy or self._spec.unimportable)
                summary = ListingSummary(
                    size, digest if whole else None, self._uncollected, not self._spec.lazy
                )
                if whole:
                    shared.suite.collections[summary.identity].add(self.slot)
                yield summary
            case messages.Listed():
                shared.sampling.over = True
                is_first = shared.suite.files is None
                left_out = self._faults.left_out(self._spec.unimportable) if is_first else []
                yield shared.suite.read(message, [*left_out, *self._uncollected])
            case messages.Sees(0):
                yield SeesNoGpu()
            case messages.Sees():
                self._context.journal.write(UsedGpu(True))
            case messages.Halted(reason, red):
                if red and not shared.halted:
                    self._context.journal.problem(
                        "exit-status", f"During {self._context.stage.name}, {reason}."
                    )
                shared.halted, self._exits_early = True, not red
                yield Halt(reason)

    def _configure(self, options: messages.Configured) -> None:
        context, self._shared.suite.options = self._context, options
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
        if file_differs and self._spec.builds_late:
            self._shared.builds_late, self._differed = False, True
        elif file_differs and self.planned:
            if not self._shared.eager_slots:
                name = self.planned.case.key[0].partition("::")[0]
                self._context.journal.note(
                    f"{name} comes out differently when imported alone, so `lazy` fell back."
                )
            self._shared.eager_slots.add(self.slot)
            self._differed = True  # Its import may have raised, and so set the exit status.
        self.finish()

    # How it ends.

    def account_for_end(self) -> RawResult | None:
        phase = self._connection.phase if self._hung_in is None else self._hung_in
        if self.state is State.DISMISSED or self._connection.broken_up:
            return None  # Our own kill is no crash.
        in_test = (
            self.planned and phase is not Phase.BETWEEN_TESTS and not (self._importing or self._provisional)
        )
        if not in_test and self._stood_by_a_reset():
            self.lost_teardowns = {case for cases in self._set_up_by.values() for case in cases}
            return self._endings.reported(self._provisional) if self._provisional else None
        if self.doing is State.STARTING:
            self.failed_outside_tests = self._failed_to_start()
        elif self.planned and self._importing:
            self._hand_back(file_differs=True)
        elif self.planned and self._exits_early:
            return None
        elif self.planned and self._provisional:
            self._blame_no_test(f"in a module's teardown, after {self.planned.case.key[0]}")
            return self._endings.reported(self._provisional)
        elif self.planned and phase is not Phase.BETWEEN_TESTS:
            self._shared.deaths += 1
            return self._endings.lost(f"in {phase.name.lower()}", phase.name.lower())
        elif self.doing is not State.FINISHING:
            self._blame_no_test("between tests")
            self.failed_outside_tests = True
        elif self.hang or (
            self._connection.status != 0 and not (self._differed and self._connection.status == 1)
        ):
            self._blame_no_test(_AT_EXIT)
        return None

    def interrupted(self) -> RawResult | None:
        phase = self._connection.phase if self._hung_in is None else self._hung_in
        if self.doing is not State.TESTING or self.state is State.DISMISSED or phase is Phase.BETWEEN_TESTS:
            return None
        if any(isinstance(message, messages.Result) for message in self._connection.receive()):
            return None  # The test in hand had ended, so the stack is another's.
        reported = Attempt("not-run", time.monotonic() - self.began, phase=phase.name.lower())
        reported.message = "It was running when the run was cut short."
        return RawResult(reported, self._endings.lost("").log)

    def _stood_by_a_reset(self) -> bool:
        if self._connection.status == 0 or self.hang:
            return False
        resets, last_words = self._context.resets, self._endings.output
        reset = resets.hear(f"{self._connection.captured()}\n{last_words}", self.lease, self.slot)
        return bool(reset and resets.excuses(reset, self.lease, self.slot))

    def _failed_to_start(self) -> bool:
        """Records a start that failed, and returns whether starting again may well fail."""
        if self._importing and (path := self._importing.path):
            name = file_id(self._importing.id, path, self._context.directory)
            entry = Unlisted(name, path, *attempt_of(self._endings.lost(f"while importing {name}", "import")))
            sampling, is_sample = self._shared.sampling, self._spec.sample is not None
            sampling.failed(path, entry.attempt, self.lease, is_sample)
            sampling.stop_if_hopeless((one.lease for one in self._shared.workers), entry.log)
            # A sample may have failed only for want of the files before it.
            return not is_sample and self._faults.failed_to_import(entry)
        if self._connection.status == _USAGE_ERROR and not self._broken and self._shared.suite.files is None:
            self._context.pytest.misused = True
            output = self._connection.output.text()
            raise UnsoundError(f"pytest refused its arguments{last_error(output)}", output)
        attempt, log = attempt_of(self._endings.lost("before any test, in a conftest or a plugin"))
        if self._broken or not (self.hang or attempt.signal):
            attempt.message += last_error(log)
        self._faults.failed_to_start(attempt, log)
        return True

    def _blame_no_test(self, when: str) -> None:
        attempt, log = attempt_of(self._endings.lost(when))
        self._context.journal.problem("worker", f"{attempt.message} (worker on {self.place}).", log=log)
