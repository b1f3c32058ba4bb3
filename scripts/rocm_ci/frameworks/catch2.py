"""A stage of Catch2 3 binaries. Its TeamCity reporter names each case as it begins, so a crash costs one."""

import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from xml.etree import ElementTree

from rocm_ci.frameworks.binaries.dialect import CHANGES_ITS_LIST, Batch, Binary, Dialect, HandBackError, Names
from rocm_ci.frameworks.binaries.executor import declare
from rocm_ci.frameworks.launcher import Launcher
from rocm_ci.journal.records import Attempt, Failure
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import RawResult, State, section
from rocm_ci.scheduling.cases import Case

_MOST_NAMES = 2000  # It matches each name against each case.
_MESSAGE = re.compile(r"##teamcity\[(\w+) name='((?:\|.|[^|'])*)'(?: \w+='((?:\|.|[^|'])*)')?\]")
_VERDICT = re.compile(r"^:test-result: (\w+) (.*)", re.MULTILINE)
_REPORT = 'exec "$@" --reporter "teamcity::out=$0/$$.events" --reporter "automake::out=$0/$$.verdicts"'
_ON_CONSOLE = re.compile(r"^\S.*:\d+: FAILED:\n(?:.+\n)*", re.MULTILINE)
_SECTIONS = re.compile(r"-{9,}\n(.*?)\n-{9,}\n", re.DOTALL)
_PLACE = re.compile(r"^(\S.*):(\d+)\n(?![.-]{9})", re.MULTILINE)
_EXPRESSION = re.compile(r"(?:^|\n)(  [A-Z_]+\( .*\nwith expansion:\n.*)", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r"}
# Its options that take a value. Any other word that is no option chooses tests.
_OURS_WITH_VALUE = {"-r", "--reporter", "-o", "--out", "--order", "-x", "--abortx"}
_CHOOSING_WITH_VALUE = {"-f", "--input-file", "--shard-count", "--shard-index"}
_WITH_VALUE = re.compile(
    r"-[nwdDcv]|--(name|warn|durations|min-duration|section|verbosity|rng-seed|colour-mode|benchmark-(?!no).*)"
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
        if not _has_known_ranks(binary):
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


def _has_known_ranks(binary: Binary) -> bool:
    """False for a launcher that gives no number, and for a wrapper, which may start any."""
    if binary.program[1:] and not binary.ranks:
        return False
    with suppress(OSError), Path(binary.program[-1]).open("rb") as file:
        return file.read(2) != b"#!"
    return True


class _Catch2Batch(Batch):
    def __init__(
        self, worker: Launcher, binary: Binary, names: Names, cases: Sequence[Case], filters: Iterable[str]
    ) -> None:
        super().__init__(worker, binary, names, cases)
        self._filters, self._events = filters, self.folder / "events"

    def _prepare(self) -> list[str]:
        """Empties the folder of events. Returns the command, which still lacks its reporters."""
        shutil.rmtree(self._events, ignore_errors=True)
        self._events.mkdir(parents=True)
        (file := self.folder / "names").write_text("".join(f"{one}\n" for one in self._filters), "utf-8")
        return [*_command(self.binary, False), "--input-file", str(file)]


class _OneCase(_Catch2Batch):
    """One case on ranks that share their arguments.

    Their words mix in one pipe, but each word stays whole.
    """

    _pipe = -1

    def start(self) -> None:
        argv, pipe = self._prepare(), self._events / "verdicts"
        os.mkfifo(pipe)
        self._pipe, self._heard = os.open(pipe, os.O_RDWR | os.O_NONBLOCK), b""
        self._process = self.launch([*argv, "--reporter", "console", "--reporter", f"automake::out={pipe}"])

    def close(self) -> None:
        if self._pipe >= 0:
            os.close(self._pipe)

    def result(self) -> RawResult | None:
        worker, ended = self.worker, self._process.finished()
        if worker.state is State.PREPARING:
            worker.enter(State.TESTING)
        with suppress(BlockingIOError):
            while data := os.read(self._pipe, 2**16):
                self._heard += data
        if not ended:
            return None
        status, output = self._process.status or 0, worker.output.text()
        verdicts = re.findall(
            "XFAIL|FAIL|SKIP|PASS",
            self._heard.decode(errors="replace").replace(f" {self.binary.name_of(self.cases[0])}", ""),
        )
        if worker.hang or not verdicts or not 0 <= status < 128 or (status and "FAIL" not in verdicts):
            return self.lost(output, "in the case", "call")
        failures = _ON_CONSOLE.findall(output) if "FAIL" in verdicts else []
        raw = _judged(verdicts, failures, worker.waited, "")
        raw.log = output if "FAIL" in verdicts else ""
        return raw


class _ManyCases(_Catch2Batch):
    """Each rank writes files of its own, since a reporter writes each line in several pieces.

    The TeamCity reporter tells what happens. Only the Automake one gives Catch2's own verdict on a case.
    """

    def start(self) -> None:
        argv, at = self._prepare(), len(self.binary.program) - 1
        self._offsets: Counter[Path] = Counter()
        self._said: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)  # By case.
        self._ranks, self._ranks_done = self.binary.ranks or 1, 0
        self._held: RawResult | None = None
        self._size, self._failed = len(self.cases), False
        self._process = self.launch([*argv[:at], "sh", "-c", _REPORT, str(self._events), *argv[at:]])

    def _read(self) -> None:
        for path in self._events.iterdir():
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                data = file.read()
            self._offsets[path] += (end := data.rfind(b"\n") + 1)
            text = data[:end].decode(errors="replace")
            if path.suffix == ".verdicts":
                for verdict, name in _VERDICT.findall(text):
                    self._failed |= verdict == "FAIL"
                    self._said[name.strip()].append(("verdict", verdict))
                continue
            for kind, *escaped in _MESSAGE.findall(text):
                name, words = (
                    re.sub(r"\|(.)", lambda it: _ESCAPES.get(it[1], it[1]), one) for one in escaped
                )
                self._ranks_done += kind == "testSuiteFinished"
                if not kind.startswith("testSuite"):
                    self._said[name.strip()].append((kind, words))

    def result(self) -> RawResult | None:
        worker, case = self.worker, self.cases[0]
        name, ended, printed = self.binary.name_of(case), self._process.finished(), worker.output.size()
        self._read()
        said = self._said.get(name, [])
        if said and worker.state is State.PREPARING and not self._held:
            worker.enter(State.TESTING)
        kinds, due = Counter(kind for kind, _ in said), self._ranks * self.names.repeated.get(case.key[0], 1)
        is_over = min(kinds["testFinished"], kinds["verdict"]) >= due
        if is_over and not (any(map(_is_fatal, said)) or worker.hang or self._held):
            raw = self._reported(self._said.pop(name))
            if not self._said:  # Else the output may hold the last words of a later case.
                worker.output.start = printed
            if len(self.cases) > 1:
                return raw
            self._held = raw
            worker.enter(State.PREPARING)
        return self._at_its_end(said) if ended else None

    def _at_its_end(self, said: list[tuple[str, str]]) -> RawResult:
        worker, status, output = self.worker, self._process.status or 0, self.worker.output.text()
        if said and not self._held:
            fatal = "".join(_as_on_console(one[1]) for one in said if _is_fatal(one))
            raw = self.lost(output + fatal, "in the case", "call")
            earlier = [
                _as_on_console(one[1]) for one in said if one[0] == "testFailed" and not _is_fatal(one)
            ]
            raw.failures = [(Failure("failed", _message(text)), text) for text in earlier]
            raw.earlier = "".join(earlier)
            return raw
        is_whole = self._ranks_done == self._ranks and not worker.hang
        if not self._held and len(self.cases) == self._size:
            if is_whole and not status:
                raise self.refuse(CHANGES_ITS_LIST)
            return self.lost(output, "before the case began", "setup")
        if not is_whole or (status and not (self._failed and 0 < status < 128)):
            worker.blame_no_test(worker.context.journal, self.lost(output, "outside any case", "teardown"))
        if not self._held:
            raise HandBackError
        return self._held

    def _reported(self, said: list[tuple[str, str]]) -> RawResult:
        def of(*kinds: str) -> list[str]:
            return [words for kind, words in said if kind in kinds]

        skips = (words.partition("\nexplicit skip")[2] for words in of("testIgnored"))
        reason = " ".join(next(filter(None, skips), "").split()).removeprefix("with message: ").strip('"')
        failures = [*dict.fromkeys(map(_as_on_console, of("testFailed")))]
        raw = _judged(of("verdict"), failures, max(map(float, of("testFinished"))) / 1000, reason)
        if raw.log:  # What bypasses the C++ streams is known to be the case's own only if it ran alone.
            direct = self.worker.output.text() if self._size == 1 else ""
            raw.log += section("Output", "".join(of("testStdOut", "testStdErr")) + direct)
        return raw


def _is_fatal(message: tuple[str, str]) -> bool:
    return message[0] in ("testFailed", "testIgnored") and "\nfatal error condition" in message[1]


def _judged(verdicts: list[str], failures: list[str], seconds: float, skip_reason: str) -> RawResult:
    """The result of a case, by the worst of its ranks' verdicts."""
    if "SKIP" in verdicts and "FAIL" not in verdicts and not failures:
        return RawResult(Attempt("skipped", seconds, message=skip_reason))
    if "FAIL" not in verdicts and not failures:
        return RawResult(Attempt("xfailed" if "XFAIL" in verdicts else "passed", seconds))
    failures = failures or [
        "No assertion failed, but the case is tagged [!shouldfail], or has no assertion.\n"
    ]
    raw = RawResult(
        Attempt("failed", seconds, phase="call", message=_message(failures[0])), "".join(failures)
    )
    raw.failures = [(Failure("failed", _message(text)), text) for text in failures if failures[1:]]
    if place := re.search(r"(?m)^(.*):(\d+): FAILED:", failures[0]):
        raw.reported.location = place[1], int(place[2])
    return raw


def _as_on_console(words: str) -> str:
    """A failure in the console reporter's form, which people and the causes know."""
    places = list(_PLACE.finditer(words))
    if not places:
        return f"{words}\n"
    before, *expression = _EXPRESSION.split(words[places[0].end() :], maxsplit=1)
    what = re.sub(r'(?m)^  "(.*)"$', r"  \1", before.strip())
    what = what.replace("expression failed", "", 1).replace("explicit failure", "explicitly", 1).strip()
    what = what.replace("unexpected exception", "due to unexpected exception", 1)
    sections = _SECTIONS.match(words)
    lines = [
        f"In the section: {' / '.join(sections[1].splitlines())}" if sections else "",
        f"{places[0][1]}:{places[0][2]}: FAILED:",
        "".join(expression).rstrip(),
        what,
    ]
    return "\n".join(filter(None, lines)) + "\n\n"


def _message(text: str) -> str:
    return " ".join((text.partition(": FAILED:\n")[2] or text).split())[:300]


FRAMEWORK = declare("catch2", "Catch2", "BINARY::NAME", Catch2)
