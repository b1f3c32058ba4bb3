"""Looks at the tests that ran inside a script or a CTest test, since an exit status can hide them.

It reads what pytest, unittest, GoogleTest and Catch2 print. It reads all of it, for a log keeps only the
two ends of a long output.
"""

import ast
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rocm_ci.environments.shell import decisive_line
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
# The parts of a report that may quote the output of any other program.
_QUOTING = ("FAILURES", "ERRORS", "XFAILURES", "PASSES", "XPASSES", "unittest")
# Most lines are none of the above, and this is quicker to ask.
_MAY_MATTER = re.compile(
    r"^(?:[-=_]|\d+ |[AEFINORU][A-Za-z]|test cases|no tests|run-last)"
    r"|\] |PASSED|\.\.\. ok|: (?:FAILED|failed):"
)


class _Failed(NamedTuple):
    title: str
    text: str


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
        self._ranks = ranks  # Its runs are side by side, so none is a retry of another.
        self._failed: dict[str, list[_Failed]] = {}  # By test.
        self._reported: set[str] = set()  # The failed tests of the runs that have ended.
        self._retried: set[str] = set()  # Those of them that a later run may give another result.
        self._text = _Text()
        self._pending: list[_Failed] = []  # They count once their run's summary bears them out.
        self._title: str | None = None  # Of the failure that `_text` belongs to.
        self._part = ""  # Of the report of pytest or unittest.
        self._named = 0  # The failures that pytest's summary has listed.
        self._case = ""  # The latest of GoogleTest or Catch2.
        self._open = 0  # GoogleTest's runs that have begun, and not ended.
        self._bare: set[str] = set()  # Failed in GoogleTest's form but with no assertion, as in absltest.
        self._before = ("", "")  # The last two lines.

    @property
    def failures(self) -> list[_Failed]:
        return [one for own in self._failed.values() for one in own]

    def read(self, line: str) -> None:
        if not (_MAY_MATTER.search(line) and self._marker(line)):
            if line.endswith(": Failure") and _GTEST_ASSERTION.search(line) and self._part not in _QUOTING:
                self._begin(self._case)
            self._text.add(line)
        self._before = (self._before[1], line)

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
            self._start()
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
        self._pass(name)
        self._failed.setdefault(name, []).extend(failures)

    def _pass(self, name: str) -> None:
        if name in self._retried:
            self._retried.remove(name)
            self._failed.pop(name, None)

    def _confirm(self) -> None:
        for one in self._pending:
            self._fail(one.title, [one])
        self._pending = []

    def _start(self) -> None:
        if not self._ranks and self._reported:
            self._retried |= self._reported
            self._reported = set()

    def _finish(self, framework: str, total: int, skipped: int = 0) -> bool:
        self.runs.append(framework)
        self.total, self.skipped = self.total + total, self.skipped + skipped
        self._reported, self._retried = set(self._failed), set()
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
            self._start()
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
            self.unreached -= 1
        else:
            self._end_case(name, word, text)
        return True

    def _end_case(self, name: str, word: str, text: str) -> None:
        began, self.unfinished = self.unfinished == name, ""
        if word == "FAILED":
            own, self._pending = [_Failed(name, one.text) for one in self._pending], []
            if not own and (began or name not in self._failed):  # The summary names each once more.
                own = [_Failed(name, text)]
                self._bare.add(name)
            self._fail(name, own)
        elif word == "OK":
            self._pass(name)
            self._pending = self._pending if self._open > 1 else []
        elif reason := _GTEST_SKIP.search(text):
            self.skip_reason = self.skip_reason or reason[1]

    def _pytest(self, line: str) -> bool:
        if line.startswith("run-last-failure: rerun previous"):
            self._start()
            for name in [name for name in self._retried if "::" in name]:
                self._pass(name)
        elif line.startswith(_PYTEST_DIED) and not self._part:
            self._fail("pytest", [_Failed("pytest could not run", line)])
        elif found := _PYTEST_PART.fullmatch(line):
            self._begin(None)
            self._start()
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
            self._finish("pytest", total, sum(int(number) for number, word in counts if word == "skipped"))
        else:
            return False
        return True

    def _unittest(self, line: str) -> bool:
        if self._before[1] == "=" * 70 and (found := _UNITTEST_TITLE.fullmatch(line)):
            self._part = "unittest"
            self._begin(found[1])
            self._start()
        elif found := _UNITTEST_RAN.fullmatch(line):
            self._begin(None)
            self._part, self.unfinished, self.total = "ran", "", self.total + int(found[1])
        elif self._part == "ran" and (found := _UNITTEST_END.fullmatch(line)):
            for name in self._bare:
                self._failed.pop(name, None)
            if found[1] == "FAILED":
                self._pending = self._pending or [_Failed("unittest", line)]
                self._confirm()
            self._finish("unittest", 0, int(found[2] or 0))
        else:
            return False
        return True

    def _catch2(self, line: str) -> bool:
        if line == "-" * 79:
            if self._before[0] == line:
                self._case = self._before[1].strip()
            elif self._title is not None:
                self._begin(None)
        elif _CATCH_ASSERTION.fullmatch(line):
            self._begin(self._case or "Catch2")
        elif found := _CATCH_END.fullmatch(line):
            self._begin(None)
            if re.search(r"\d failed(?! as)", line):
                self._pending = self._pending or [_Failed("Catch2", line)]
                self._confirm()
            skipped = re.search(r"(\d+) skipped", line)
            return self._finish("Catch2", int(found[1] or found[2] or 0), int(skipped[1]) if skipped else 0)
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
    return Failure("failed", one_line(f"{title}: {told}".strip(": "))), f"{title}\n{text}".lstrip()


def _add_failures(raw: RawResult, inner: InnerTests, worker: Launcher) -> None:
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
    _add_failures(raw, inner, worker)
    if reported.outcome != "passed" or raw.hang or raw.death:
        return inner
    if not inner.runs and (idle := _uncalled_tests(command, folder)):
        reported.outcome, reported.never_ran, raw.may_rerun = "error", True, False
        reported.message = raw.log = (
            f"The file defines tests, such as {idle[0]}, and calls none. "
            "Call them, or run it in a `pytest` stage."
        )
    elif inner.runs and not inner.total:
        reported.outcome, reported.message = "skipped", f"{inner.runs[0]} found no test to run"
        if _is_first(context, "empty"):
            context.journal.warn(
                f"In the stage `{context.stage.name}`, tests such as {name} count as skipped, since "
                f"{reported.message}. Check their filters."
            )
    elif inner.runs and inner.skipped >= inner.total:
        reported.outcome = "skipped"
        reported.message = one_line(inner.skip_reason) or f"{inner.runs[0]} skipped every test"
    return inner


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
    if (
        inner.runs in (["GoogleTest"], ["Catch2"])
        and inner.total > 1
        and not context.stage.options.get("cases")
        and _is_compiled(folder / command[0])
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


def _is_compiled(program: Path) -> bool:
    with suppress(OSError), program.open("rb") as file:
        return file.read(4) == b"\x7fELF"
    return False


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
