"""Looks at the tests that ran inside a script or a CTest test, since an exit status can hide them.

It reads what pytest, unittest, GoogleTest and Catch2 print. It reads all of it, for a log keeps only the
two ends of a long output.
"""

import ast
import mmap
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rocm_ci.environments.shell import decisive_line
from rocm_ci.events.assertions import catch2_part
from rocm_ci.events.event import Log, Weight
from rocm_ci.events.masks import without_prefixes
from rocm_ci.events.reader import read_events
from rocm_ci.frameworks.launcher import RANK_STARTERS, Launcher, launcher_of
from rocm_ci.journal.records import FAILURES, Failure
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Flood, RawResult, section
from rocm_ci.settings.shapes import BOOLEAN, Key
from rocm_ci.text import clip, decode, one_line, printable

INNER_KEYS = {
    "check-inner-tests": Key(
        BOOLEAN, "False trusts the exit status of a program that runs failing tests on purpose."
    )
}

_CHUNK = 2**20
_KEPT_LINES = 400  # Of each end of one failure's text.
_LIT_COMMAND = re.compile(r"(?:^|[\s/])(?:llvm-)?lit(?:\.py)? +(?![=<>])")
_LIT_OUTPUT = re.compile(r"-- Testing: \d+.* (?:workers|threads) --|Total Discovered Tests: ")

_GTEST = re.compile(r"\[( RUN      |       OK |  FAILED  |  SKIPPED |==========)\] (.*)")
_GTEST_NAME = re.compile(r"(\S+\.\S.*?)(?:, where .*| \(\d+ ms\))?")
_GTEST_ASSERTION = re.compile(r"(?::\d+|unknown file): Failure$")
_GTEST_SKIP = re.compile(r": Skipped\n(.+)")
_PYTEST_PART = re.compile(
    r"=+ (FAILURES|ERRORS|XFAILURES|X?PASSES|short test summary info|warnings summary|slowest .*) =+"
)
_PYTEST_END = re.compile(r"(?:=+ )?((?:\d+ [a-z ]+,? )+|no tests ran )in [\d.]+(?:s| seconds)\b.*")
_PYTEST_COUNT = re.compile(r"(\d+) (?:subtests )?(passed|failed|error|skipped|xfailed|xpassed|deselected)")
_PYTEST_TITLE = re.compile(r"_+ (?!_ )(?:ERROR (?:at \w+ of|collecting) )?(.+) _+")
_PYTEST_RED = re.compile(r"(?:FAILED|ERROR) (\S+?(?:\[.*?\])?)(?: - .*)?")
_PYTEST_DIED = ("ImportError while loading conftest", "INTERNALERROR> Traceback", "ERROR: usage: ")
_PASSED = re.compile(r"(\S+::.+) PASSED\b.*|(?:\[gw\d+\] .*)?PASSED (\S+::.+)|(\w+ \(\S+\)) \.\.\. ok")
_UNITTEST_TITLE = re.compile(r"(?:FAIL|ERROR|UNEXPECTED SUCCESS): (\S+ \(\S+\)).*")
_UNITTEST_RAN = re.compile(r"Ran (\d+) tests? in [\d.]+s")
_UNITTEST_END = re.compile(r"(OK|FAILED|NO TESTS RAN)(?: \((?:.*?skipped=(\d+))?.*\))?")
_CATCH_ASSERTION = re.compile(r"\S+:\d+: (?:FAILED:|failed: .*)")
_CATCH_END = re.compile(r"test cases: +(\d+) \|.*|All tests passed \(.* in (\d+) test cases?\)|No tests ran")
_PYTEST_RERUN = re.compile(r"run-last-failure: rerun previous (\d+)")
_PYTEST_GAVE_UP = ("ERROR: ", "!!!", "INTERNALERROR")
# What GoogleTest and Catch2 still print after their summaries.
_LAST_WORDS = re.compile(r" *(?:\d+ FAILED .*|YOU HAVE \d+ DISABLED .*|\[  PASSED  \] .*|assertions: .*)?")
_CATCH_FAILED = 42  # Its status. Older versions exit with the number of failed assertions.
_BINARY_MARKS = (b"gtest_list_tests", b"libgtest", b"Catch2 v", b"libCatch2")
# The parts of a report that may quote the output of any other program.
_QUOTING = ("FAILURES", "ERRORS", "XFAILURES", "PASSES", "XPASSES", "unittest")
# Most lines are none of the above, and this is quicker to ask.
_MAY_MATTER = re.compile(
    r"^(?:[-=_]|\d+ |[AEFINORU][A-Za-z]|test cases|no tests|run-last|\.{79})"
    r"|\] |PASSED|\.\.\. ok|: (?:FAILED|failed):"
)


class _Failed(NamedTuple):
    title: str
    text: str


@dataclass
class _Run:
    """One start of a framework, with the results of its retries."""

    framework: str = ""
    total: int = 0
    names: set[str] = field(default_factory=set)  # The tests that it has named. A brief report names few.
    passed: set[str] = field(default_factory=set)
    failed: dict[str, list[_Failed]] = field(default_factory=dict)

    def may_repeat(self, earlier: "_Run") -> bool:
        """Whether it ran nothing but tests of the earlier run. Otherwise a shared name is a coincidence."""
        return (
            self.framework == earlier.framework != "Catch2"  # That never names a pass.
            and self.framework not in self.failed  # Failures without a name are kept under it.
            and self.total <= earlier.total
            and self.names <= earlier.names
        )


class _Text:
    """The lines since the last marker, without the middle of very many."""

    def __init__(self) -> None:
        self._head: list[str] = []
        self._tail: deque[str] = deque(maxlen=_KEPT_LINES)

    def add(self, line: str) -> None:
        (self._head if len(self._head) < _KEPT_LINES else self._tail).append(line)

    def take(self) -> str:
        text = "\n".join([*self._head, *self._tail, ""])
        self._head.clear()
        self._tail.clear()
        return clip(text)


class InnerTests:
    """What the tests inside one program came to. Give it each line with `read`, and then call `end`."""

    def __init__(self, ranks: bool = False) -> None:
        self.runs: list[str] = []  # The framework of each run that came to its end.
        self.total = self.skipped = 0
        self.skip_reason = ""
        self.unfinished = ""  # The case that never ended.
        self.unreached = 0  # How many cases were announced, and never began.
        self.rest = ""  # What was printed after the last marker.
        self.gave_up = False  # pytest ended for another reason than its tests.
        self._ranks = ranks  # Its runs are side by side, so none is a retry of another.
        self._run = _Run()
        self._earlier: list[_Run] = []  # From the first that had a failure.
        self._statuses: set[int] = set()  # Those that the failures of the last run explain.
        self._text = _Text()
        self._pending: list[_Failed] = []  # They count once their run's summary bears them out.
        self._title: str | None = None  # Of the failure that `_text` belongs to.
        self._part = ""  # Of the report of pytest or unittest.
        self._named = 0  # The failures that pytest's summary has listed.
        self._case = ""  # The latest of GoogleTest or Catch2.
        self._open = 0  # GoogleTest's runs that have begun, and not ended.
        self._bare: set[str] = set()  # Failed in GoogleTest's form but with no assertion, as in absltest.
        self._before = deque([""], maxlen=16)  # The last lines.

    @property
    def failures(self) -> list[_Failed]:
        return [one for run in (*self._earlier, self._run) for own in run.failed.values() for one in own]

    @property
    def went_on(self) -> bool:
        """Whether something else printed after the last run."""
        return not all(map(_LAST_WORDS.fullmatch, self.rest.splitlines()))

    def explains(self, status: int | None) -> bool:
        """Whether a script's failure can be that of its last run. CTest does not tell the status."""
        statuses = {1} if self._run.failed else self._statuses
        if self._ranks:  # Any rank may be the last to print, and their launcher has its own last words.
            statuses = statuses | {1}
        elif self.went_on:
            return False
        return bool(statuses) if status is None else status in statuses

    def read(self, line: str) -> None:
        if not (_MAY_MATTER.search(line) and self._marker(line)):
            if line.endswith(": Failure") and _GTEST_ASSERTION.search(line) and self._part not in _QUOTING:
                self._begin(self._case)
            self._text.add(line)
        self.gave_up |= line.startswith(_PYTEST_GAVE_UP)
        self._before.append(line)

    def end(self) -> None:
        self.rest = self._text.take()
        if self._title is not None:
            self._pending.append(_Failed(self._title, self.rest))
            self.rest = ""
        if self.unfinished or self._part or self._case or self._open:
            self._confirm()
        if self._ranks and self._open:
            self.unfinished = self.unfinished or self._case

    def _marker(self, line: str) -> bool:
        """Whether the line is a framework's own, and belongs to no failure's text."""
        if self._part != "unittest" and self._pytest(line):
            return True
        if (self._part == "unittest" or self._part not in _QUOTING) and self._unittest(line):
            return True
        if self._part in _QUOTING:
            return False
        self._ranks |= line.startswith("Repeating all tests")  # With --gtest_repeat, every round counts.
        if found := _PASSED.fullmatch(line):
            self._pass(found[1] or found[2] or found[3])
        return self._googletest(line) or (not self.unfinished and self._catch2(line))

    def _begin(self, title: str | None) -> str:
        """Ends the text of one failure, and begins that of the next. Returns any text that was of none."""
        if self._title is None and title is not None and self.unfinished:
            self._title = title  # What the case printed first belongs to its first failure.
            return ""
        text, ended, self._title = self._text.take(), self._title, title
        if ended is None:
            return text
        self._pending.append(_Failed(ended, text))
        return ""

    def _fail(self, name: str, failures: Sequence[_Failed]) -> None:
        if failures:
            self._run.names.add(name)
            self._run.failed.setdefault(name, []).extend(failures)

    def _pass(self, name: str) -> None:
        self._run.names.add(name)
        if self._earlier:
            self._run.passed.add(name)

    def _has_failed(self, name: str) -> bool:
        return any(name in run.failed for run in (self._run, *self._earlier))

    def _confirm(self) -> None:
        for one in self._pending:
            self._fail(one.title, [one])
        self._pending = []

    def _keep(self, run: _Run) -> None:
        """A retry's results replace those of the latest run that it may repeat."""
        first = next((one for one in reversed(self._earlier) if run.may_repeat(one)), None)
        if first and first.failed and not self._ranks:
            first.failed = {name: own for name, own in first.failed.items() if name not in run.passed}
            first.failed |= run.failed
        elif run.failed or self._earlier:
            self._earlier.append(run)

    def _finish(self, framework: str, total: int, skipped: int = 0, statuses: Sequence[int] = (1,)) -> bool:
        run, self._run = self._run, _Run()
        run.framework, run.total = framework, run.total + total
        self.runs.append(framework)
        self.total, self.skipped = self.total + total, self.skipped + skipped
        self._statuses = (self._statuses if self._ranks else set()) | set(statuses if run.failed else ())
        self._keep(run)
        self._pending, self._part, self._named, self._bare = [], "", 0, set()
        return True

    def _googletest(self, line: str) -> bool:
        if not (found := _GTEST.search(line)):
            return False
        word, count = found[1].strip(), re.match(r"(Running )?(\d+) tests? from ", found[2])
        name = named[1] if (named := _GTEST_NAME.fullmatch(found[2])) and not count else ""
        self._text.add(line[: found.start()])
        text = self._begin(None)
        if count and count[1]:
            self._open, self.unreached = self._open + 1, int(count[2])
        elif count:
            self._confirm()
            self._open = max(self._open - 1, 0)
            self.unfinished = self.unfinished if self._open else ""
            self._finish("GoogleTest", int(count[2]))
        elif not name:
            self.skipped += (
                int(own[1]) if word == "SKIPPED" and (own := re.match(r"(\d+) t", found[2])) else 0
            )
        elif word == "RUN":
            if self._pending and self._open < 2:
                self._fail(name, [_Failed(f"Before {name}", one.text) for one in self._pending])
                self._pending = []
            self._case = self.unfinished = name
            self._run.names.add(name)
            self.unreached -= 1
        else:
            self._end_case(name, word, text)
        return True

    def _end_case(self, name: str, word: str, text: str) -> None:
        began, self.unfinished = self.unfinished == name, ""
        if word == "FAILED":
            own, self._pending = [_Failed(name, one.text) for one in self._pending], []
            if not own and (began or not self._has_failed(name)):  # The summary names each once more.
                own = [_Failed(name, text)]
                self._bare.add(name)
            self._fail(name, own)
        elif word == "OK":
            self._pass(name)
            self._pending = self._pending if self._open > 1 else []
        elif reason := _GTEST_SKIP.search(text):
            self.skip_reason = self.skip_reason or reason[1]

    def _pytest(self, line: str) -> bool:
        if found := _PYTEST_RERUN.match(line):
            failed = [name for run in self._earlier for name in run.failed if "::" in name]
            for name in failed if len(failed) <= int(found[1]) else ():
                self._pass(name)
        elif line.startswith(_PYTEST_DIED) and not self._part:
            self._fail("pytest", [_Failed("pytest could not run", line)])
        elif found := _PYTEST_PART.fullmatch(line):
            self._begin(None)
            self._part = found[1]
        elif self._part in ("FAILURES", "ERRORS") and (found := _PYTEST_TITLE.fullmatch(line)):
            self._begin(found[1])
        elif self._part.startswith("short") and (found := _PYTEST_RED.fullmatch(line)):
            title = (found[1].partition("::")[2] or found[1]).replace("::", ".")
            own = next((one for one in self._pending if one.title == title), None)
            if own:
                self._pending.remove(own)
            self._fail(found[1], [_Failed(found[1], own.text if own else line)])
            self._named += 1
        elif (found := _PYTEST_END.fullmatch(line)) and (
            (counts := _PYTEST_COUNT.findall(found[1])) or found[1].startswith("no")
        ):
            text = self._begin(None)
            red = sum(int(number) for number, word in counts if word in ("failed", "error"))
            if red > self._named + len(self._pending):
                self._pending.append(_Failed("pytest", line if self._named else f"{text}{line}"))
            self._confirm()
            total = sum(int(number) for number, word in counts if word != "deselected")
            skipped = sum(int(number) for number, word in counts if word == "skipped")
            self._finish("pytest", total, skipped, (1, 2) if "error" in found[1] else (1,))
        else:
            return False
        return True

    def _unittest(self, line: str) -> bool:
        if self._before[-1] == "=" * 70 and (found := _UNITTEST_TITLE.fullmatch(line)):
            self._part = "unittest"
            self._begin(found[1])
        elif found := _UNITTEST_RAN.fullmatch(line):
            self._begin(None)
            self._part, self.unfinished, self.total = "ran", "", self.total + int(found[1])
            self._run.total = int(found[1])
        elif self._part == "ran" and (found := _UNITTEST_END.fullmatch(line)):
            for name in self._bare:
                self._run.failed.pop(name, None)
            if found[1] == "FAILED":
                self._pending = self._pending or [_Failed("unittest", line)]
                self._confirm()
            self._finish("unittest", 0, int(found[2] or 0))
        else:
            return False
        return True

    def _catch2(self, line: str) -> bool:
        if line == "-" * 79:
            if self._title is not None:
                self._begin(None)
        elif line == "." * 79:
            heading = "\n".join([*self._before, line])
            self._case = catch2_part(heading, len(heading)) or self._case
        elif _CATCH_ASSERTION.fullmatch(line):
            self._begin(self._case or "Catch2")
        elif found := _CATCH_END.fullmatch(line):
            self._begin(None)
            if re.search(r"\d failed(?! as)", line):
                self._pending = self._pending or [_Failed("Catch2", line)]
                self._confirm()
            skipped = re.search(r"(\d+) skipped", line)
            total = int(found[1] or found[2] or 0)
            statuses = _CATCH_FAILED, sum(map(len, self._run.failed.values()))
            return self._finish("Catch2", total, int(skipped[1]) if skipped else 0, statuses)
        return False


def _lines(descriptor: int, prefix: str) -> Iterator[str]:
    """The lines of an output that begin with `prefix`, without it and without what launchers add."""
    position = 0
    while data := os.pread(descriptor, _CHUNK, position):
        data = data[: data.rfind(b"\n") + 1] or data
        position += len(data)
        text = decode(data)
        if prefix:
            text = "".join(re.findall(rf"^{prefix}(.*\n?)", text, re.MULTILINE))
        yield from map(str.rstrip, without_prefixes(printable(text)).splitlines())


def _failure(title: str, text: str) -> tuple[Failure, str]:
    events = [event for event in read_events(Log(text)) if not event.captured]
    told = max(events, key=lambda event: event.weight).message if events else decisive_line(text)
    message = one_line(f"{title}: {told}".strip(": "))
    return Failure("failed", message, part=title), f"{title}\n{text}".lstrip()


def _add_failures(raw: RawResult, inner: InnerTests, worker: Launcher, is_script: bool) -> None:
    """Gives the result one failure for each that happened inside, so that each needs a rule."""
    reported, scrub = raw.reported, worker.context.journal.scrub
    failures = [_failure(scrub(title), scrub(text)) for title, text in inner.failures]
    if inner.unfinished and inner.unreached > 0:
        reported.phase = "unfinished"
    if raw.hang or raw.death:
        if failures:  # The death keeps only its own output, or a rule for an earlier failure would fit it.
            stacks = raw.log.partition("--- Output ---")[0] if raw.hang else ""
            raw.earlier, raw.failures = raw.log.removeprefix(stacks), failures
            raw.log = stacks + section("Output", inner.rest)
        return
    if inner.unfinished and (reported.outcome != "skipped" or inner.unreached > 0):
        message = scrub(f"The program ended within {inner.unfinished}")
        failures.append((Failure("failed", one_line(message)), f"{message}\n{inner.rest}"))
    elif failures and any(event.weight >= Weight.ENDING for event in read_events(Log(inner.rest))):
        failures.append(_failure("", scrub(inner.rest)))  # The program went wrong after its tests, too.
    elif failures and is_script and reported.outcome in FAILURES and not inner.explains(reported.status):
        message = "The script failed, and its last run of tests does not explain that"
        cure = (
            "If it only hands on the status of an earlier run, let it exit with 0: that failure still counts."
        )
        failures.append((Failure("failed", message), f"{message}. {cure}\n{scrub(inner.rest)}"))
    if failures:
        if reported.outcome not in FAILURES:
            raw.log += f"\nThe test counted as {reported.outcome}, but a test that it ran failed."
        reported.outcome, reported.message, raw.failures = "failed", failures[0][0].message, failures


def check_inside(
    worker: Launcher, raw: RawResult, name: str, command: Sequence[str], folder: Path, prefix: str = ""
) -> InnerTests:
    """Corrects a result by the tests that ran inside the worker's last process, which was `command`."""
    context, reported = worker.context, raw.reported
    inner = InnerTests(bool(launcher_of(context.stage) or _starts_ranks(command, folder)))
    if not context.stage.options.get("check-inner-tests", True) or isinstance(worker.hang, Flood):
        return inner
    for line in _lines(worker.output.fileno(), prefix):
        inner.read(line)
    inner.end()
    _add_failures(raw, inner, worker, is_script=not _is_framework(command, folder))
    if reported.outcome != "passed" or raw.hang or raw.death:
        return inner
    if not inner.runs and (idle := _uncalled_tests(command, folder)):
        reported.outcome, reported.never_ran, raw.may_rerun = "error", True, False
        reported.message = raw.log = (
            f"The file defines tests, such as {idle[0]}, and calls none. "
            "Call them, or run it in a `pytest` stage."
        )
    elif inner.runs and not inner.total:
        _skip_as_empty(context, raw, name, inner)
    elif inner.runs and inner.skipped >= inner.total:
        reported.outcome = "skipped"
        reported.message = one_line(inner.skip_reason) or f"{inner.runs[0]} skipped every test"
    return inner


def _skip_as_empty(context: StageContext, raw: RawResult, name: str, inner: InnerTests) -> None:
    raw.reported.outcome, raw.reported.message = "skipped", f"{inner.runs[0]} found no test to run"
    if _is_first(context, "empty"):
        context.journal.warn(
            f"In the stage `{context.stage.name}`, tests such as {name} count as skipped, since "
            f"{raw.reported.message}. Check their filters."
        )


def check_entry(
    worker: Launcher,
    raw: RawResult,
    name: str,
    number: int,
    command: Sequence[str],
    properties: Mapping[str, object],
) -> None:
    """The same for the CTest test of this number, in the output of `ctest --verbose`."""
    context = worker.context
    warn_of_lit(worker, " ".join(command))
    if properties.get("WILL_FAIL") or not command:
        return
    folder = Path(str(properties.get("WORKING_DIRECTORY", context.directory)))
    inner = check_inside(worker, raw, name, command, folder, f"{number}: ")
    if not _is_framework(command, folder):
        return  # CTest does not tell a script's status, so its failure may be any command's.
    if (
        raw.reported.outcome == "failed"
        and inner.runs in (["pytest"], ["unittest"], ["Catch2"])  # These fail if they find no test.
        and not (inner.total or inner.failures or inner.gave_up or inner.went_on)
        and not (raw.hang or raw.death or raw.report)
        and not (properties.get("PASS_REGULAR_EXPRESSION") or properties.get("FAIL_REGULAR_EXPRESSION"))
    ):
        _skip_as_empty(context, raw, name, inner)
    if (
        inner.runs in (["GoogleTest"], ["Catch2"])
        and inner.total > 1
        and not context.stage.options.get("cases")
        and _is_first(context, "cases")
    ):
        context.journal.note(
            f"In the stage `{context.stage.name}`, CTest tests such as {name} run a whole {inner.runs[0]} "
            "binary. With `cases: true`, its cases would spread over the GPUs, and a crash would cost one."
        )


def warn_of_lit(worker: Launcher, command: str) -> None:
    """Warns if the worker's last process ran lit, which hides the lease from its tests."""
    context = worker.context
    if (
        0 < len(worker.devices) < len(context.host.gpus)
        and (_LIT_COMMAND.search(command) or _LIT_OUTPUT.search(worker.output.text()))
        and _is_first(context, "lit")
    ):
        context.journal.warn(
            f"The stage `{context.stage.name}` runs lit, which clears the variables that carry the lease. "
            "Unless its config passes them on, its tests all take the first GPU. Use a `lit` stage."
        )


def _is_first(context: StageContext, remark: str) -> bool:
    """Whether this stage has yet to make a remark, which it then counts as having made."""
    if (mark := context.scratch / f"remarked-{remark}").exists():
        return False
    mark.touch()
    return True


def _starts_ranks(command: Sequence[str], folder: Path) -> bool:
    """Whether a command, or a script that it names, calls a launcher of ranks."""
    texts = list(command)
    for script in (word for word in command if word.endswith((".sh", ".bash", ".py"))):
        with suppress(OSError):
            texts.append(decode((folder / script).read_bytes()))
    return any(map(RANK_STARTERS.search, texts))


def _is_framework(command: Sequence[str], folder: Path) -> bool:
    """Whether a command is the framework itself, and no script that may run other commands too."""
    program = folder / command[0]
    if program.name.startswith("python"):
        words = [word for word in command[1:] if not word.startswith("-") or word == "-m"]
        return words[:2] in (["-m", "pytest"], ["-m", "unittest"])
    with (
        suppress(OSError, ValueError),
        program.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[:4] == b"\x7fELF":
            return any(data.find(mark) > 0 for mark in _BINARY_MARKS)
    return program.name == "pytest"


_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# Names by which a file may run its tests without naming any.
_FINDS_TESTS = re.compile(r"(?i).*main|run.*|.*runner|globals|locals|vars|dir|getmembers|__subclasses__")


def _uncalled_tests(command: Sequence[str], folder: Path) -> list[str]:
    """The tests of the Python file that a command runs, if nothing in it can have called any."""
    words = [word for word in command if not word.startswith("-") or word in ("-m", "-c")]
    words = words[1:] if words and Path(words[0]).name.startswith("python") else words
    if not words or not words[0].endswith(".py"):
        return []
    try:
        body = ast.parse((folder / words[0]).read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    defined = {node.name: node for node in body if isinstance(node, _Definition)}
    tests = [name for name, node in defined.items() if _is_test(node)]
    due: list[ast.AST] = [node for node in body if not isinstance(node, _Definition)]
    # A decorator of the file's own may call a test at once.
    if any(_names(mark) & defined.keys() for name in tests for mark in _decorators(defined[name])):
        return []
    while due:
        for name in _names(due.pop()):
            if name in tests or (name not in defined and _FINDS_TESTS.fullmatch(name)):
                return []
            due += [defined.pop(name)] if name in defined else []
    return tests


def _is_test(node: ast.AST) -> bool:
    if isinstance(node, ast.ClassDef):
        return (node.name.startswith("Test") or bool(node.bases)) and any(map(_is_test, node.body))
    return isinstance(node, _Definition) and node.name.startswith("test")


def _decorators(node: _Definition) -> list[ast.expr]:
    return [one.func if isinstance(one, ast.Call) else one for one in node.decorator_list]


def _names(node: ast.AST) -> set[str]:
    parts = [one for one in ast.walk(node) if isinstance(one, ast.Name | ast.Attribute)]
    return {one.id if isinstance(one, ast.Name) else one.attr for one in parts}
