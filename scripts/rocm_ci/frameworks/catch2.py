"""A stage of Catch2 3 binaries, which the console and Automake reporters follow.

The richer reporters capture `std::cout` and `std::cerr`. That loses the last words of a case that dies, and
turns its `exit` into a segfault.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from xml.etree import ElementTree

from rocm_ci.events.assertions import catch2_part
from rocm_ci.events.masks import without_prefixes
from rocm_ci.frameworks.binaries.dialect import CHANGES_ITS_LIST, Batch, Binary, Dialect, HandBackError, Names
from rocm_ci.frameworks.binaries.executor import declare
from rocm_ci.frameworks.launcher import Launcher
from rocm_ci.journal.records import Attempt, Failure, Outcome
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import RawResult, State
from rocm_ci.scheduling.cases import Case
from rocm_ci.text import clip, decode

_MOST_NAMES = 2000  # It matches each name against each case.
_VERDICT = re.compile(r":test-result: (\w+) (.*)\n")
_BEGUN = re.compile(rb"(?:Filters: .*\n)?Randomness seeded to: \d+\n")
_DURATION = re.compile(r"^\d+\.\d{3} s: .*\n", re.MULTILINE)
_FAILURE = re.compile(
    r"^\S.*:\d+: FAILED:\n(?:(?!\S.*:\d+: [A-Za-z]+\b.*:$|[-=]{79}|\d+\.\d{3} s: ).*\n)*", re.MULTILINE
)
_SKIP = re.compile(r": SKIPPED:\n(?:explicitly with messages?:\n((?:  .*\n)*))?")
_FATAL = "\ndue to a fatal error condition:"
_SUMMARY = re.compile(r"^(?:test cases: |All tests passed|No tests ran)", re.MULTILINE)
_CONSOLE = "console::colour-mode=none"
# Its options that take a value. Any other word that is no option chooses tests.
_OURS_WITH_VALUE = {"-r", "--reporter", "-o", "--out", "--order", "-x", "--abortx", "-d", "--durations"}
_CHOOSING_WITH_VALUE = {"-f", "--input-file", "--shard-count", "--shard-index"}
_WITH_VALUE = re.compile(
    r"-[nwDcv]|--(name|warn|min-duration|section|verbosity|rng-seed|colour-mode|benchmark-(?!no).*)"
)


def _parts(args: Sequence[str]) -> Iterator[list[str]]:
    """The user's arguments without those that we set, each option with its value."""
    words = iter(args)
    for word in words:
        option, has_value = word.partition("=")[0], "=" in word
        takes_one = option in _OURS_WITH_VALUE | _CHOOSING_WITH_VALUE or _WITH_VALUE.fullmatch(option)
        whole = [word, *([next(words, "")] if takes_one and not has_value else [])]
        if option not in (*_OURS_WITH_VALUE, "-a", "--abort", "--allow-running-no-tests"):
            yield whole


def _command(binary: Binary, choosing: bool) -> list[str]:
    """The arguments that choose tests stay only if `choosing`."""
    kept = [
        word
        for part in _parts(binary.args)
        if choosing or (part[0].startswith("-") and part[0].partition("=")[0] not in _CHOOSING_WITH_VALUE)
        for word in part
    ]
    return [*binary.program, *kept, "--order", "decl", "--allow-running-no-tests"]


def _tag_filters(binary: Binary) -> list[str]:
    """The tags in each alternative of the user's filter."""
    spec = " ".join(part[0] for part in _parts(binary.args) if not part[0].startswith("-"))
    spec = re.sub(r'"[^"]*"', "", re.sub(r"\\.", "@", spec)).replace("exclude:", "~")
    if "@" in spec:  # An alias may stand for several alternatives.
        return [""]
    return sorted({"".join(re.findall(r"(?:~ *)?\[[^\[\]]+\]", one)) for one in spec.split(",")})


class Catch2(Dialect):
    def __init__(self, _: StageContext) -> None:
        self._hidden: set[str] = set()  # The hidden cases that a filter has chosen.

    def list_command(self, binary: Binary, file: Path) -> list[str]:
        return [*_command(binary, True), "--list-tests", "--reporter", f"xml::out={file}"]

    def read_list(self, file: Path) -> Iterator[str]:
        try:
            cases = ElementTree.parse(file).iterfind("TestCase")
        except ElementTree.ParseError as error:
            raise ValueError(error) from error
        for case in cases:
            yield (name := case.findtext("Name", "").strip())
            if "[.]" in case.findtext("Tags", ""):
                self._hidden.add(name)

    def command_for(self, binary: Binary, name: str, report: Path) -> list[str]:
        reporters = ["--reporter", "console", "--reporter", f"junit::out={report}"]
        return [*_command(binary, False), *reporters, ",".join(self._filters(binary, [name]))]

    def batch(self, worker: Launcher, binary: Binary, names: Names, cases: Sequence[Case]) -> Batch:
        if _may_have_ranks(binary):
            return _OneCase(
                worker, binary, names, cases[:1], self._filters(binary, [binary.name_of(cases[0])])
            )
        # Other cases may lie between two of one name, so those get a process of their own.
        cases = [*takewhile(lambda case: case.key[0] not in names.repeated, cases[:_MOST_NAMES])] or cases[:1]
        return _ManyCases(worker, binary, names, cases, self._filters(binary, map(binary.name_of, cases)))

    def _filters(self, binary: Binary, names: Iterable[str]) -> Iterator[str]:
        """A name alone would also choose its namesakes that are hidden, or that the user's tags leave out."""
        tags = _tag_filters(binary)
        for name in names:
            # A `*` at either end is a wildcard, which has no escape. Beside another it is plain.
            pattern = re.sub(r"^(?=\*|exclude:)|(?<=\*)$", "*", re.sub(r'[\\,\[\]"~#]', r"\\\g<0>", name))
            yield from (f'"{pattern}"{own}{"" if name in self._hidden else "~[.]"}' for own in tags)


def _may_have_ranks(binary: Binary) -> bool:
    """Whether it has a launcher, or is a wrapper that may call one."""
    with suppress(OSError), Path(binary.program[0]).open("rb") as file:
        return bool(binary.program[1:]) or file.read(2) == b"#!"
    return bool(binary.program[1:])


class _Catch2Batch(Batch):
    """A process whose verdicts come through a pipe, where no case can redirect them."""

    _pipe = -1

    def __init__(
        self, worker: Launcher, binary: Binary, names: Names, cases: Sequence[Case], filters: Iterable[str]
    ) -> None:
        super().__init__(worker, binary, names, cases)
        self._filters, self._pipe_path = filters, self.folder / "events"
        self._unread = b""

    def _launch(self, *options: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._pipe_path.unlink(missing_ok=True)
        os.mkfifo(self._pipe_path)
        self._pipe = os.open(self._pipe_path, os.O_RDWR | os.O_NONBLOCK)
        (file := self.folder / "names").write_text("".join(f"{one}\n" for one in self._filters), "utf-8")
        options += ("--input-file", str(file), "-r", _CONSOLE, "-r", f"automake::out={self._pipe_path}")
        self._process = self.launch([*_command(self.binary, False), *options])

    def _read(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self._pipe, 2**16):
                self._unread += data

    def close(self) -> None:
        if self._pipe >= 0:
            os.close(self._pipe)

    def _died(self, output: str, console: str) -> RawResult:
        """The failures before the death need rules of their own, and such a rule must not fit the death."""
        earlier = [text for text in _failures(console) if _FATAL not in text]
        for text in earlier:
            output = output.replace(text, "")
        raw = self.lost(output, "in the case", "call")
        raw.failures = [one for one in _each_failure(console) if _FATAL not in one[1]]
        raw.earlier = "".join(earlier)
        return raw


class _OneCase(_Catch2Batch):
    """One case on any number of ranks. Their lines mix in the pipe, and only each word stays whole."""

    def start(self) -> None:
        self._launch()

    def result(self) -> RawResult | None:
        worker, ended = self.worker, self._process.finished()
        if worker.state is State.PREPARING:
            worker.enter(State.TESTING)
        self._read()
        if not ended:
            return None
        status, output = self._process.status or 0, without_prefixes(worker.output.text())
        name = re.escape(self.binary.name_of(self.cases[0]))
        words = re.findall(rf" {name}|(XFAIL|FAIL|SKIP|PASS)", self._unread.decode(errors="replace"))
        verdicts = [word for word in words if word]
        is_whole = len(verdicts) >= max(self.binary.ranks, 1) and not worker.hang and _FATAL not in output
        if not is_whole or not 0 <= status < 128 or (status and "FAIL" not in verdicts):
            return self._died(output, output)
        return _judged(verdicts, output, output, worker.waited)


class _ManyCases(_Catch2Batch):
    """A second console goes to the pipe. Its durations show where a case ends in the process's output."""

    def start(self) -> None:
        self._ended: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)  # Verdicts, with consoles.
        self._console = ""  # Since the latest verdict.
        self._held: RawResult | None = None  # The last case's, until the process has ended.
        self._size, self._begun, self._failed = len(self.cases), False, False
        self._launch("--durations", "yes", "-r", f"{_CONSOLE}::out={self._pipe_path}")

    def _read(self) -> None:
        super()._read()
        whole, end, self._unread = self._unread.rpartition(b"\n")
        self._begun |= bool(end)
        *parts, rest = _VERDICT.split((whole + end).decode(errors="replace"))
        for text, verdict, name in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            self._ended[name.strip()].append((verdict, self._console + text))
            self._console, self._failed = "", self._failed or verdict == "FAIL"
        self._console += rest

    def result(self) -> RawResult | None:
        worker, case = self.worker, self.cases[0]
        name, ended = self.binary.name_of(case), self._process.finished()
        self._read()
        if self._begun and worker.state is State.PREPARING and not self._held:
            worker.enter(State.TESTING)
        own = self._ended[name]
        console = "".join(text for _, text in own)
        is_over = len(own) >= self.names.repeated.get(case.key[0], 1) and _FATAL not in console
        if is_over and not (worker.hang or self._held):
            marker = rf"(\d+\.\d\d\d) s: {re.escape(name)} *\n"
            seconds = re.findall(marker, console)
            output = self._take_output(marker, len(seconds)) or console
            raw = _judged([verdict for verdict, _ in own], console, output, sum(map(float, seconds)))
            del self._ended[name]
            if len(self.cases) > 1:
                return raw
            self._held = raw
            worker.enter(State.PREPARING)
        return self._at_its_end(console) if ended else None

    def _take_output(self, marker: str, count: int) -> str:
        """The output up to the last of so many markers. It is empty if a case has redirected them."""
        output, pattern, data = self.worker.output, re.compile(marker.encode()), b""
        while count and (more := os.pread(output.fileno(), len(data) + 4096, output.start + len(data))):
            data += more
            if last := next(islice(pattern.finditer(data), count - 1, None), None):
                output.start += last.end()
                return decode(_BEGUN.sub(b"", data[: last.end()], 1))
        return ""

    def _at_its_end(self, console: str) -> RawResult:
        worker, status = self.worker, self._process.status or 0
        output = _BEGUN.sub(b"", worker.output.text().encode(errors="replace"), 1).decode()
        is_whole = _SUMMARY.search(self._console) and not worker.hang and 0 <= status < 128
        if not self._begun:
            return self.lost(output, "before the case began", "setup")
        if not self._held and not is_whole:
            return self._died(output, console + self._console)
        if not is_whole or (status and not self._failed):
            worker.blame_no_test(worker.context.journal, self.lost(output, "outside any case", "teardown"))
        if self._held:
            return self._held
        raise self.refuse(CHANGES_ITS_LIST) if len(self.cases) == self._size else HandBackError


def _failures(console: str) -> list[str]:
    return [*dict.fromkeys(f"{text.rstrip()}\n" for text in _FAILURE.findall(console))]


def _each_failure(console: str) -> list[tuple[Failure, str]]:
    """With those that repeat, since one more of them makes a failure new."""
    found = (
        (f"{one[0].rstrip()}\n", catch2_part(console, one.start())) for one in _FAILURE.finditer(console)
    )
    return [(Failure("failed", _message(text), part=part), text) for text, part in found]


def _judged(verdicts: list[str], console: str, output: str, seconds: float) -> RawResult:
    """The result of a case, by the worst verdict of its ranks or namesakes."""
    if "FAIL" not in verdicts:
        outcome: Outcome = "skipped" if "SKIP" in verdicts else "xfailed" if "XFAIL" in verdicts else "passed"
        skip = _SKIP.search(console)
        return RawResult(Attempt(outcome, seconds, message=" ".join(((skip and skip[1]) or "").split())))
    failures = _failures(console)
    message = (
        _message(failures[0]) if failures else "It failed with no failed assertion, as under [!shouldfail]."
    )
    raw = RawResult(Attempt("failed", seconds, phase="call", message=message))
    raw.log = clip(_DURATION.sub("", output)) + ("" if failures else f"{message}\n")
    raw.failures = _each_failure(console) if failures[1:] else []
    if failures and (place := re.match(r"(.*):(\d+): FAILED:", failures[0])):
        raw.reported.location = place[1], int(place[2])
    return raw


def _message(text: str) -> str:
    return " ".join((text.partition(": FAILED:\n")[2] or text).split())[:300]


FRAMEWORK = declare("catch2", "Catch2", "BINARY::NAME", Catch2)
