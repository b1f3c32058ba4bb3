"""Runs batches of GoogleTest cases, a process for each, and answers the runner's orders from their output.

A process runs its batch unasked. The scheduler is told its size, so no other worker takes a part.
"""

import os
import re
from collections import deque
from collections.abc import Generator, Iterator
from itertools import count
from pathlib import Path

from rocm_ci.frameworks.gtest.output import Assertion, Transcript, assertions, sanitizer_report, with_names
from rocm_ci.frameworks.gtest.suite import Listed, Suite, name_of
from rocm_ci.frameworks.launcher import absent
from rocm_ci.journal.records import Attempt, Failure, SharedFixture
from rocm_ci.processes.process import Process, describe_status, output_limit, signal_name
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import (
    Event,
    Executor,
    Flood,
    ListingSummary,
    RawResult,
    State,
    Worker,
    attempt_of,
    section,
)
from rocm_ci.runner.selection import Listing, Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Run
from rocm_ci.terms import THROWN_IN_SET_UP

_SUITE_BEGINS = re.compile(r"\[-{10}\] \d+ tests? from [^\s,]+(?:, where .*)?\n")
_MILLISECONDS = re.compile(r"\((\d+) ms\)$")
_SUMMARY = "[  PASSED  ] "


class GoogleTestExecutor(Executor):
    def __init__(self, context: StageContext) -> None:
        self._suite = Suite(context)
        self._numbers = count()

    @property
    def overhead_limit(self) -> float:
        return self._suite.import_limit

    def start(self, slot: int, is_replacement: bool) -> Worker:
        return _GoogleTestWorker(self._suite, next(self._numbers), slot)


class _GoogleTestWorker(Worker):
    def __init__(self, suite: Suite, number: int, slot: int) -> None:
        context = suite.context
        super().__init__(number, slot, context.leases[slot], context.scratch / str(number))
        self._suite, self._context = suite, context
        self._transcript = Transcript()
        self._batch: deque[Case] = deque()  # What its process has yet to answer for.
        self._binary = ""
        self._begun = 0  # So many cases have begun in this process.
        self._inside = False  # The case in hand has begun.
        self._held: RawResult | None = None  # The last case's, until the process has ended.
        self._failed = False  # It has shown a failure, which explains an exit status of 1.
        self._environment = self._set_up = ""  # The output of the global set-up, and of the present suite's.
        self._listed = Listed({}, [])  # What its own card has.
        self._opening = self._sum_up()

    def list_tests(self) -> Listing:
        return self._suite.listing_of(self._listed)

    def run(self, order: Run) -> None:
        case = order.planned.case
        if self._batch and self._batch[0] is not case:
            self.finish()  # Its card is suspected, and its queue went to others.
        elif not self._batch and self._listed.has(case) and not self._suite.is_off(case):
            names, is_retry = self._listed.names[case.path], not order.planned.is_first
            batch = self._suite.batch(case, order.following, names, whole=is_retry)
            while self._suite.is_off(batch[-1]):
                batch.pop()
            self._batch, self._binary = deque(batch), case.path
            self._launch(self._suite.run_command(batch))
            self._note_teardown(due=True)
            self.enter(State.PREPARING)
        elif self._batch:
            self.enter(State.PREPARING)

    @property
    def batched(self) -> int:
        return max(len(self._batch) - 1, 0)

    def finish(self) -> None:
        super().finish()
        self._batch.clear()
        if self.process:
            self.process.kill()

    def has_ended(self) -> bool:
        leaving = self.state in (State.FINISHING, State.DISMISSED)
        return leaving and (self.process is None or self.process.finished())

    def flood(self) -> Flood | None:
        output = self._transcript.output
        return Flood(output.limit, self.waited) if self.process and output.overflows() else None

    def close(self) -> None:
        self._batch.clear()
        self._transcript.output.close()
        if self.process:
            self.process.close()

    def hear(self) -> Iterator[Event]:
        if self.doing is State.STARTING and not self.has_ended() and (summary := next(self._opening, None)):
            yield summary
        while self.planned and self.state is not State.DISMISSED and (raw := self._next(self.planned.case)):
            if self._batch:
                self._batch.popleft()
            if raw.breaks_process:
                self._batch.clear()
            if not self._batch:
                self._let_go()
            yield raw

    def _launch(self, command: list[str]) -> Process:
        context = self._context
        self._transcript.output.close()
        limit = output_limit(len(context.leases), whole_suite=self.doing is State.STARTING)
        self._transcript, self.hang = Transcript(limit), None
        self._begun, self._inside, self._failed, self._environment, self._set_up = 0, False, False, "", ""
        env = self._suite.adjust(context.environment(self.lease, self.test_dir, self.reports))
        output = self._transcript.output
        self.process = Process(
            command, env, output, cwd=context.directory, core_dumps=context.plan.core_dumps
        )
        return self.process

    def _note_teardown(self, due: bool) -> None:
        """Only the process's end shows that its suites and its environment were torn down."""
        self._context.journal.write(SharedFixture(self.number, self._binary, due))

    def _let_go(self) -> None:
        if self.process:
            self._note_teardown(due=False)
        if self.process and not self.process.stuck:
            self.process.close()
            self.process = None

    def _sum_up(self) -> Iterator[ListingSummary | None]:
        self._listed = names, unlisted = yield from self._suite.listings.of(self, self._list())
        digest = hash(tuple((binary, own.digest) for binary, own in names.items()))
        yield ListingSummary(sum(len(own.positions) for own in names.values()), digest, unlisted)

    def _list(self) -> Generator[None, None, Listed]:
        suite, file = self._suite, self.test_dir.parent / "listing.xml"
        listed = Listed({}, list(suite.unmatched))
        for binary in suite.binaries:
            self._binary = binary
            process = self._launch(suite.list_command(binary, file))
            while not process.finished():
                yield
            if process.status == 0 and not self.hang and (names := suite.read(binary, file, self.waited)):
                listed.names[binary] = names
            else:
                raw = self._lost(process, "without listing its cases", "import")
                listed.unlisted.append(Unlisted(binary, binary, *attempt_of(raw)))
            process.close()
            self.process = None
            file.unlink(missing_ok=True)
            self.enter(State.STARTING)
        return listed

    def _next(self, case: Case) -> RawResult | None:
        """The result of the case in hand, if it has one by now."""
        if not self._listed.has(case):
            return absent()
        if self._suite.is_off(case):
            return RawResult(Attempt("skipped", message="disabled"))
        process = self.process
        assert process
        ended = process.finished()  # Asked first, so that its last words are read.
        if not self.hang and not self._held and (raw := self._follow(case)):
            if len(self._batch) > 1:
                return raw
            self._held = raw
            self.enter(State.PREPARING)
        if not ended:
            return None
        if held := self._held:
            self._held, held.breaks_process = None, process.stuck
            self._judge_exit(process)
            return held
        if self._inside:
            return self._lost(process, "in the case", "call")
        return self._never_began(process, case)

    def _follow(self, case: Case) -> RawResult | None:
        name = name_of(case)
        if not self._inside:
            if (before := self._transcript.until_start(name)) is None:
                return None
            self._note_between(before)
            self._inside, self._begun = True, self._begun + 1
            self.enter(State.TESTING)
        if (found := self._transcript.until_end(name)) is None:
            return None
        self._inside = False
        raw = self._reported(*found)
        self._suite.took(case, raw.reported.seconds)
        return raw

    def _note_between(self, text: str) -> None:
        """Parts what came before a case into a teardown, or the global set-up, and its suite's set-up."""
        before, *set_up = _SUITE_BEGINS.split(text)
        if set_up:
            self._set_up = "".join(set_up)
        if self._begun:
            self._judge_teardown(before)
        else:
            self._environment = before

    def _reported(self, text: str, closing: str) -> RawResult:
        milliseconds = _MILLISECONDS.search(closing)
        reported = Attempt("passed", int(milliseconds[1]) / 1000 if milliseconds else 0.0)
        shared = self._environment + self._set_up
        raw = RawResult(reported, report=sanitizer_report(text) or sanitizer_report(shared))
        failures = assertions(shared)
        if failures:
            reported.outcome, reported.phase, text = "error", "setup", shared + text
            failures = assertions(text)
        elif closing.startswith("[  FAILED"):
            reported.outcome, reported.phase, reported.message = "failed", "call", "The case failed."
            failures = assertions(text)
            reported.never_ran = bool(re.search(THROWN_IN_SET_UP, text))
        elif closing.startswith("[  SKIPPED"):
            skips = assertions(text, "Skipped") or assertions(shared, "Skipped")
            reported.outcome, reported.message = "skipped", skips[0].message if skips else ""
        if reported.phase or raw.report:
            self._failed |= bool(reported.phase)
            raw.log = text + closing
            self._add_failures(raw, failures)
        return raw

    def _add_failures(self, raw: RawResult, failures: list[Assertion]) -> None:
        if failures:
            raw.reported.message = failures[0].message
            raw.reported.location = self._located(failures[0])
        if len(failures) > 1:
            raw.failures = [(Failure(raw.reported.outcome, one.message), one.text) for one in failures]

    def _located(self, failure: Assertion) -> tuple[str, int] | None:
        if not failure.location:
            return None
        path, directory = failure.location[0], self._context.directory
        inside = Path(os.path.normpath(directory / path)).is_relative_to(
            self._context.journal.execution.directory
        )
        return os.path.relpath(directory / path, directory) if inside else path, failure.location[1]

    def _never_began(self, process: Process, case: Case) -> RawResult | None:
        text = self._transcript.rest()
        if self._begun and (self.hang or _SUMMARY not in text) and not _SUITE_BEGINS.search(text):
            self.blame_no_test(
                self._context.journal, self._lost(process, "in a suite's teardown", "teardown")
            )
            self.finish()
            return None
        if self.hang or process.status not in (0, 1) or _SUMMARY not in text:
            self._judge_teardown(_SUITE_BEGINS.split(text)[0] if self._begun else "")
            return self._lost(process, "before the case began", "setup")
        if self._begun:  # It passed over this case, so a new process gets it first.
            self._judge_exit(process)
            self.finish()
            return None
        failures, skips = assertions(text), assertions(text, "Skipped")
        if process.status == 0 and skips and not failures:
            return RawResult(Attempt("skipped", message=skips[0].message), report=sanitizer_report(text))
        message = f"{case.path} never began this case, or prints no `[ RUN      ]` line for it."
        raw = RawResult(Attempt("error", phase="setup", message=message), text, report=sanitizer_report(text))
        self._add_failures(raw, failures)
        return raw

    def _judge_exit(self, process: Process) -> None:
        text = self._transcript.rest()
        self._judge_teardown(text)
        if self.hang or process.status not in (0, int(self._failed)) or _SUMMARY not in text:
            self.blame_no_test(self._context.journal, self._lost(process, "after its last case", "teardown"))

    def _judge_teardown(self, text: str) -> None:
        """No case is blamed, since one that then passed alone would make the failure look flaky."""
        failures = assertions(text)
        if failures or sanitizer_report(text):
            self._failed |= bool(failures)
            why = failures[0].message if failures else "a sanitizer's report"
            self._context.journal.problem("teardown", f"A teardown failed in {self._binary}: {why}", log=text)

    def _lost(self, process: Process, when: str, phase: str) -> RawResult:
        """The result of its process, with all that it left."""
        text = with_names(self._transcript.rest())
        reported = Attempt("crashed", self.waited, phase=phase, pid=process.pid)
        raw = RawResult(reported, report=sanitizer_report(text), left_files=True, breaks_process=True)
        if self.hang:
            self.hang.end(raw, f"{self._binary} timed out {when}")
        else:
            reported.signal = signal_name(process.status)
            raw.death = f"{self._binary} {describe_status(process.status)} {when}"
        if failures := assertions(text):
            raw.failures = [(Failure("failed", one.message), one.text) for one in failures]
            raw.earlier = "".join(one.text.partition("\n\n")[0] + "\n" for one in failures)
        raw.log += section("Output", text.removesuffix(raw.report))
        return raw
