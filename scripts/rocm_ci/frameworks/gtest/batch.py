"""Runs some cases of a GoogleTest binary in one process, and follows them.

The console tells the most, so it comes first. The event stream takes over where there are several ranks, or
where the console falls silent.
"""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import accumulate, islice
from pathlib import Path

from rocm_ci.frameworks.binaries.dialect import CHANGES_ITS_LIST, Batch, Binary, HandBackError, Names
from rocm_ci.frameworks.gtest.output import Assertion, Transcript, assertions, sanitizer_report
from rocm_ci.frameworks.gtest.stream import Ended, Part, Stream
from rocm_ci.frameworks.launcher import Launcher
from rocm_ci.journal.records import FAILURES, Attempt, Failure
from rocm_ci.runner.executor import RawResult, State, section
from rocm_ci.scheduling.cases import Case
from rocm_ci.terms import THROWN_IN_SET_UP

_SUITE_BEGINS = re.compile(r"\[-{10}\] \d+ tests? from [^\n,]+(?:, where .*)?\n")
_WHOLE_CASE = re.compile(
    r"\[ RUN      \] ([^\n]+)\n.*?\[(?:       OK|  FAILED |  SKIPPED) \] \1[^\n]*\n", re.DOTALL
)
_MILLISECONDS = re.compile(r"\((\d+) ms\)$")
_SUMMARY = "[  PASSED  ] "
_OVERRULED = ("--gtest_fail_fast", "--gtest_shuffle", "--gtest_list_tests", "--gtest_brief")
_FLAGS = ("--gtest_color=no", "--gtest_print_time=1", "--gtest_repeat=1", "--gtest_shuffle=0")
_ARGUMENT_BYTES = 120_000  # An argument holds 128 KiB.
# GoogleTest copies its filter twice for each case, so a longer one costs more than a start.
_FILE_BYTES = 800_000
_CONSOLE_SECONDS = 1.0  # A launcher passes the console on later than the stream.
_ENDING_SECONDS = 10.0  # It may hold the rest back until it ends.
_SHARDS, _FLAG_FILE, _STREAM = "shards", "flag file", "stream"


def run_command(binary: Binary) -> list[str]:
    return [*binary.program, *(arg for arg in binary.args if not arg.startswith(_OVERRULED)), *_FLAGS]


def pattern_for(name: str) -> str:
    """In a filter `:` and `-` are syntax, and `?` is any one character."""
    return re.sub(r"[:*-]", "?", name)


class GoogleTestBatch(Batch):
    def __init__(self, worker: Launcher, binary: Binary, names: Names, cases: Sequence[Case]) -> None:
        self._how = ""  # How its cases are chosen, if not by one argument.
        if len(cases) == binary.parts.get(cases[0].part) and _SHARDS not in binary.cannot:
            self._how = _SHARDS
        else:
            room = _ARGUMENT_BYTES if _FLAG_FILE in binary.cannot else _FILE_BYTES
            sizes = list(accumulate(len(binary.name_of(case).encode()) + 1 for case in cases[:room]))
            cases = list(cases[: max(sum(size <= room for size in sizes), 1)])
            while binary.dialect.is_off(binary, binary.name_of(cases[-1])):
                cases.pop()
            self._how = _FLAG_FILE * (sizes[len(cases) - 1] > _ARGUMENT_BYTES)
        super().__init__(worker, binary, names, cases)
        self._ids = {case.key[0] for case in cases}
        self._patterns: list[str] = []  # Those with a `?`, which other cases may match too.
        self._stream: Stream | None = None
        self._stranger = ""  # A case that it ran unasked.
        self._by_stream = bool(binary.ranks)
        self._begun = 0  # So many cases have begun.
        self._inside = False  # The first of `cases` has.
        self._namesakes: list[RawResult] = []  # Of the cases so far that have its name.
        self._held: RawResult | None = None  # The last case's, until the process has ended.
        self._failed = False  # It has shown a failure, which explains an exit status of 1.
        self._not_passed: set[str] = set()
        self._skips: set[Part] = set()
        self._waiting_since: float | None = None  # For the console.
        self._environment = self._set_up = ""  # The output of the global set-up, and of the present suite's.

    def start(self) -> None:
        binary, first = self.binary, self.cases[0]
        argv, env = run_command(binary), {}
        if self._how == _SHARDS:
            env = {"GTEST_TOTAL_SHARDS": str(len(binary.parts)), "GTEST_SHARD_INDEX": str(first.part - 1)}
        else:
            patterns = [pattern_for(binary.name_of(case)) for case in self.cases]
            self._patterns = [pattern.replace("[", "[[]") for pattern in patterns if "?" in pattern]
            argv = [arg for arg in argv if not arg.startswith("--gtest_filter=")]
            # Some mains set a filter of their own unless an argument does.
            argv.append(f"--gtest_filter={':'.join(patterns[:1] if self._how else patterns)}")
            if self._how:
                (file := self.folder / "flags").write_text(f"--gtest_filter={':'.join(patterns)}\n", "utf-8")
                argv.append(f"--gtest_flagfile={file}")
        with suppress(OSError):
            self._stream = None if _STREAM in binary.cannot else Stream(self._on_start)
        self._by_stream &= bool(self._stream)
        self._process = self.launch([*argv, *([self._stream.flag] if self._stream else [])], env)
        self._transcript = Transcript(self.worker.output)

    def close(self) -> None:
        """A rank that connected late may have failed a case that has been reported."""
        if stream := self._stream:
            stream.read()
            stream.close()
            due = {self.binary.name_of(case) for case in self.cases}
            failed = {name for rank in stream.ranks for name, one in rank.ended.items() if not one.passed}
            late = (
                name for name in failed - due - self._not_passed if f"{self.binary.name}::{name}" in self._ids
            )
            if name := min(late, default=None):
                message = f"{self.binary.name}::{name} passed on one rank, and then not on another."
                self.worker.context.journal.problem("worker", f"{message} Start the ranks with `launcher`.")

    def _on_start(self, name: str) -> None:
        if f"{self.binary.name}::{name}" not in self._ids and not any(
            fnmatchcase(name, one) for one in self._patterns
        ):
            self._stranger = self._stranger or name

    def quick_passes(self) -> list[float]:
        shared = self._environment + self._set_up
        if (
            self._inside
            or not self._begun
            or self._by_stream
            or self._held
            or self._namesakes
            or self.names.repeated
        ):
            return []
        ranks = self._stream.ranks if self._stream else []
        if ranks[1:] or assertions(shared) or sanitizer_report(shared):
            return []
        seconds = self._transcript.passes(map(self.binary.name_of, islice(self.cases, len(self.cases) - 1)))
        if self._stream:
            self._stream.read()
        for _ in seconds:
            name = self.binary.name_of(self.cases.popleft())
            if ranks:
                ranks[0].ended.pop(name, None)
        self._begun += len(seconds)
        return seconds

    def result(self) -> RawResult | None:
        worker, name = self.worker, self.binary.name_of(self.cases[0])
        ended = self._process.finished()  # Asked first, so that its last words are read.
        if self._stream:
            self._stream.read()
            self._by_stream |= bool(self._stream.ranks[1:])
        if self._stranger:
            is_listed = f"{self.binary.name}::{self._stranger}" in self.names.positions
            why = "runs other cases than its filter names. Let its `main` keep a filter that it is given"
            raise self._misled(why if is_listed else CHANGES_ITS_LIST)
        if not worker.hang and not self._held and (raw := self._follow(name, ended)):
            if raw.reported.outcome != "passed":
                self._not_passed.add(name)
            if len(self.cases) > 1:
                return raw
            self._held = raw
            worker.enter(State.PREPARING)
        if not ended:
            return None
        if held := self._held:
            self._held, held.breaks_process = None, self._process.stuck
            self._judge_exit()
            return held
        return self._lost("in the case", "call") if self._inside else self._never_began()

    def _misled(self, why: str) -> HandBackError:
        """It did not run what it was told. A plainer way of telling it may still work."""
        if not self._how:
            return self.refuse(why)
        self.binary.cannot.add(self._how)
        return HandBackError()

    def _begin(self) -> None:
        if not self._inside:
            self._inside, self._begun = True, self._begun + 1
            self.worker.enter(State.TESTING)

    def _follow(self, name: str, ended: bool) -> RawResult | None:
        ranks = self._stream.ranks if self._stream else []
        if not self._by_stream:
            raw = self._follow_console(name)
            # The closing line comes after the stream's own end of a case, but before its next event.
            is_silent = not raw and ranks and name in ranks[0].ended and (ended or ranks[0].last != name)
            if raw and ranks:
                ranks[0].ended.pop(name, None)
            if not is_silent or (self._namesakes and not ended) or self._waits_for_console(ended):
                self._waiting_since = None if raw else self._waiting_since
                return raw
            self._by_stream = True
        if any(rank.running == name or name in rank.ended for rank in ranks):
            self._begin()
        is_over = (
            name in rank.ended and name not in (rank.running, rank.last * (not ended)) for rank in ranks
        )
        if len(ranks) < max(self.binary.ranks, 1) or not all(is_over):
            return None
        return self._from_ranks(name, [rank.ended[name] for rank in ranks], ended)

    def _waits_for_console(self, ended: bool) -> bool:
        self._waiting_since = self._waiting_since or time.monotonic()
        is_ending = self._stream and any(rank.is_gone for rank in self._stream.ranks)
        limit = _ENDING_SECONDS if is_ending else _CONSOLE_SECONDS
        return not ended and time.monotonic() < self._waiting_since + limit

    def _follow_console(self, name: str) -> RawResult | None:
        while len(self._namesakes) < self.names.repeated.get(self.cases[0].key[0], 1):
            if not self._inside:
                if (before := self._transcript.until_start(name)) is None:
                    return None
                self._note_between(before)
                self._begin()
            if (found := self._transcript.until_end(name)) is None:
                return None
            self._inside = False
            self._namesakes.append(self._reported(*found))
        results, self._namesakes = self._namesakes, []
        return max(
            results,
            key=lambda raw: (
                raw.reported.outcome in FAILURES or bool(raw.report),
                raw.reported.outcome == "passed",
            ),
        )

    def _from_ranks(self, name: str, ends: list[Ended], ended: bool) -> RawResult | None:
        """A case passes only if it passed on every rank. Only the console can show that a part is a skip."""
        assert self._stream
        parts = [part for one in ends for part in (*one.set_up, *one.parts)]
        console = self._transcript.rest() if parts else ""
        self._skips.update(part for part in parts if part.as_printed("Skipped") in console)
        unclear = [part for part in parts if part not in self._skips and part.as_printed() not in console]
        if unclear and self._waits_for_console(ended):
            return None
        if (
            unclear
            and self._begun > 1
            and not self._stream.ranks[1:]
            and not any(one.set_up for one in ends)
            and self._transcript.has_found
        ):
            raise HandBackError  # An earlier case took the console away, and a new process will have it.
        for rank in self._stream.ranks:
            del rank.ended[name]
        self._inside, self._waiting_since = False, None

        def printed(some: list[Part]) -> str:
            return "".join(
                f"{part.as_printed('Skipped' if part in self._skips else 'Failure')}\n\n" for part in some
            )

        self._environment = ""
        self._set_up = printed(list(dict.fromkeys(part for one in ends for part in one.set_up)))
        text = printed([part for one in ends for part in one.parts])
        is_skip = bool(parts) and self._skips.issuperset(parts)
        verdict = "       OK" if all(one.passed for one in ends) else "  SKIPPED" if is_skip else "  FAILED "
        raw = self._reported(
            text, f"[{verdict} ] {name} ({round(max(one.seconds for one in ends) * 1000)} ms)\n"
        )
        output = self._transcript.past(name)
        raw.report = sanitizer_report(output)
        raw.log += section("Output", re.sub(r"(?m): Failure$", ":", output)) * bool(raw.log or raw.report)
        return raw

    def _note_between(self, text: str) -> None:
        """Parts what came before a case into a teardown, or the global set-up, and its suite's set-up."""
        before, *set_up = _SUITE_BEGINS.split(self._without_other_cases(text))
        if set_up:
            self._set_up = "".join(set_up)
        if self._begun:
            self._judge_teardown(before)
        else:
            self._environment = before

    def _without_other_cases(self, text: str) -> str:
        """A case that a `?` matched too is judged where it was asked for."""
        if not self._patterns:
            return text
        self._failed |= "[  FAILED  ]" in text
        return _WHOLE_CASE.sub("", text)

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
        (path, line), context = failure.location, self.worker.context
        file = Path(os.path.normpath(self.binary.cwd / path))
        inside = file.is_relative_to(context.journal.execution.directory)
        return os.path.relpath(file, context.directory) if inside else path, line

    def _has_finished(self, text: str) -> bool:
        if not self._by_stream:
            return _SUMMARY in text
        assert self._stream
        return len(self._stream.ranks) >= max(self.binary.ranks, 1) and all(
            rank.is_done for rank in self._stream.ranks
        )

    def _never_began(self) -> RawResult:
        text, worker, status = self._transcript.rest(), self.worker, self._process.status
        if self._stream and "stream_result_to: " in text:  # It runs in a container, or on another host.
            self.binary.cannot.add(_STREAM)
            raise HandBackError
        is_cut = worker.hang or not self._has_finished(text)
        if self._begun and is_cut and (self._by_stream or not _SUITE_BEGINS.search(text)):
            worker.blame_no_test(worker.context.journal, self._lost("in a suite's teardown", "teardown"))
            raise HandBackError
        if is_cut or status not in (0, 1):
            self._judge_teardown(_SUITE_BEGINS.split(text)[0] if self._begun else "")
            return self._lost("before the case began", "setup")
        if self._begun:  # It passed over this case, so a new process gets it first.
            self._judge_exit()
            self.binary.cannot.add(self._how)
            raise HandBackError
        failures, skips = assertions(text), assertions(text, "Skipped")
        if status == 0 and skips and not failures:
            return RawResult(Attempt("skipped", message=skips[0].message), report=sanitizer_report(text))
        if self._stream and self._stream.ranks and not failures:
            raise self._misled(CHANGES_ITS_LIST)
        message = f"{self.binary.name} never began this case, or prints no `[ RUN      ]` line for it."
        raw = RawResult(Attempt("error", phase="setup", message=message), text, report=sanitizer_report(text))
        self._add_failures(raw, failures)
        return raw

    def _judge_exit(self) -> None:
        text, worker = self._transcript.rest(), self.worker
        if self._by_stream and self._stream:
            parts = (part for rank in self._stream.ranks for part in rank.teardown)
            self._judge_teardown(
                "".join(f"{part.as_printed()}\n\n" for part in parts) + sanitizer_report(text)
            )
        else:
            self._judge_teardown(self._without_other_cases(text))
        if worker.hang or self._process.status not in (0, int(self._failed)) or not self._has_finished(text):
            worker.blame_no_test(worker.context.journal, self._lost("after its last case", "teardown"))

    def _judge_teardown(self, text: str) -> None:
        """No case is blamed, since one that then passed alone would make the failure look flaky."""
        failures = assertions(text)
        if failures or sanitizer_report(text):
            self._failed |= bool(failures)
            why = failures[0].message if failures else "a sanitizer's report"
            self.worker.context.journal.problem(
                "teardown", f"A teardown failed in {self.binary.name}: {why}", log=text
            )

    def _lost(self, when: str, phase: str) -> RawResult:
        text = self._transcript.rest()
        report, failures = sanitizer_report(text), assertions(text)
        earlier = [one.text.partition("\n\n")[0] for one in failures]
        for words in earlier:  # Or a rule for a failed assertion would fit the death too.
            text = text.replace(words, "", 1)
        raw = self.lost(text, when, phase, report)
        raw.failures = [(Failure("failed", one.message), one.text) for one in failures]
        raw.earlier = "".join(f"{words}\n" for words in earlier)
        return raw
