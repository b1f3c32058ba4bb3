"""A stage of Catch2 3 binaries. Its TeamCity reporter names each case as it begins, so a crash costs one."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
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
_PLACE = re.compile(r"^(\S.*):(\d+)\n(?![.-]{9})", re.MULTILINE)
_EXPRESSION = re.compile(r"(?:^|\n)(  [A-Z_]+\( .*\nwith expansion:\n.*)", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r"}
# Its options that take a value. Any other word that is no option chooses tests.
_OURS_WITH_VALUE = {"-r", "--reporter", "-o", "--out", "--order", "-x", "--abortx"}
_CHOOSING_WITH_VALUE = {"-f", "--input-file", "--shard-count", "--shard-index"}
_WITH_VALUE = re.compile(
    r"-[nwdDcv]|--(name|warn|durations|min-duration|section|verbosity|rng-seed|colour-mode|benchmark-(?!no).*)"
)


def _arguments(args: Sequence[str], choosing: bool) -> list[str]:
    """The user's arguments without those that we set. Those that choose tests stay only if `choosing`."""
    kept, words = [], iter(args)
    for word in words:
        option, has_value = word.partition("=")[0], "=" in word
        takes_one = option in _OURS_WITH_VALUE | _CHOOSING_WITH_VALUE or _WITH_VALUE.fullmatch(option)
        whole = [word, *([next(words, "")] if takes_one and not has_value else [])]
        chooses = option in _CHOOSING_WITH_VALUE or not word.startswith("-")
        if option not in (*_OURS_WITH_VALUE, "-a", "--abort", "--allow-running-no-tests") and (
            choosing or not chooses
        ):
            kept += whole
    return [*kept, "--order", "decl", "--allow-running-no-tests"]


def _as_filter(name: str) -> str:
    return re.sub(r'[\\,\[\]"~#]', r"\\\g<0>", name)


class Catch2(Dialect):
    def __init__(self, _: StageContext) -> None:
        self.must_fail: set[str] = set()  # The cases that are tagged so. The reporter does not judge them.

    def list_command(self, binary: Binary, file: Path) -> list[str]:
        return [
            *binary.program,
            *_arguments(binary.args, True),
            "--list-tests",
            "--reporter",
            f"xml::out={file}",
        ]

    def read_list(self, file: Path) -> Iterator[str]:
        try:
            cases = ElementTree.parse(file).iterfind("TestCase")
        except ElementTree.ParseError as error:
            raise ValueError(error) from error
        for case in cases:
            yield (name := case.findtext("Name", ""))
            if "[!shouldfail]" in case.findtext("Tags", ""):
                self.must_fail.add(name)

    def command_for(self, binary: Binary, name: str, report: Path) -> list[str]:
        reporters = ["--reporter", "console", "--reporter", f"junit::out={report}"]
        return [*binary.program, *_arguments(binary.args, False), *reporters, _as_filter(name)]

    def batch(self, worker: Launcher, binary: Binary, names: Names, cases: Sequence[Case]) -> Batch:
        return _Catch2Batch(worker, binary, names, cases[:_MOST_NAMES])


class _Catch2Batch(Batch):
    """The reporter writes to a pipe, so that the messages of several ranks all arrive."""

    _pipe = -1

    def start(self) -> None:
        binary, pipe, file = self.binary, self.folder / "events", self.folder / "names"
        self.folder.mkdir(parents=True, exist_ok=True)
        pipe.unlink(missing_ok=True)
        os.mkfifo(pipe)
        self._pipe, self._unread = os.open(pipe, os.O_RDWR | os.O_NONBLOCK), b""
        self._counts: Counter[tuple[str, str]] = Counter()  # Of each kind of message, by case.
        self._said: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        self._ranks = self._ranks_done = self._reported_ranks = 0
        self._held: RawResult | None = None
        self._failed = False
        file.write_text("".join(f'"{_as_filter(binary.name_of(case))}"\n' for case in self.cases), "utf-8")
        options = ["--input-file", str(file), "--reporter", f"teamcity::out={pipe}"]
        self._process = self.launch([*binary.program, *_arguments(binary.args, False), *options])

    def close(self) -> None:
        if self._pipe >= 0:
            os.close(self._pipe)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self._pipe, 2**16):
                self._unread += data
        whole, _, self._unread = self._unread.rpartition(b"\n")
        text = whole.decode(errors="replace")
        self._failed |= "##teamcity[testFailed" in text
        for kind, *escaped in _MESSAGE.findall(text):
            name, words = (re.sub(r"\|(.)", lambda it: _ESCAPES.get(it[1], it[1]), one) for one in escaped)
            self._ranks += kind == "testSuiteStarted"
            self._ranks_done += kind == "testSuiteFinished"
            self._counts[kind, name] += 1
            self._said[name].append((kind, words))

    def result(self) -> RawResult | None:
        worker, case = self.worker, self.cases[0]
        name, ended = self.binary.name_of(case), self._process.finished()
        self._read()
        if self._counts["testStarted", name] and worker.state is State.PREPARING and not self._held:
            worker.enter(State.TESTING)
        said, ranks = self._said[name], max(self._ranks, self.binary.ranks, 1)
        is_fatal = any(
            kind in ("testFailed", "testIgnored") and "\nfatal error condition" in words
            for kind, words in said
        )
        is_over = self._counts["testFinished", name] >= ranks * self.names.repeated.get(case.key[0], 1)
        if is_over and not (is_fatal or worker.hang or self._held):
            raw, self._reported_ranks = (
                self._reported(name, self._said.pop(name)),
                self._reported_ranks or ranks,
            )
            worker.output.start = worker.output.size()
            if len(self.cases) > 1:
                return raw
            self._held = raw
            worker.enter(State.PREPARING)
        return self._at_its_end(name, said) if ended else None

    def _at_its_end(self, name: str, said: list[tuple[str, str]]) -> RawResult:
        worker, status, output = self.worker, self._process.status or 0, self.worker.output.text()
        if self._counts["testStarted", name] and not self._held:
            raw = self.lost(output, "in the case", "call")
            earlier = [
                _as_on_console(words)
                for kind, words in said
                if kind == "testFailed" and "\nfatal error" not in words
            ]
            raw.failures, raw.earlier = (
                [(Failure("failed", _message(text)), text) for text in earlier],
                "".join(earlier),
            )
            return raw
        is_whole = self._ranks_done >= max(self._ranks, self.binary.ranks, 1) and not worker.hang
        if not self._held and not self._reported_ranks:
            if is_whole and not status:
                raise self.refuse(CHANGES_ITS_LIST)
            return self.lost(output, "before the case began", "setup")
        # A rank that began late may have failed a case which has been reported.
        is_late = (
            any(kind == "testFailed" for rest in self._said.values() for kind, _ in rest)
            and self._ranks > self._reported_ranks
        )
        if not is_whole or is_late or (status and not (self._failed and 0 < status < 128)):
            worker.blame_no_test(worker.context.journal, self.lost(output, "outside any case", "teardown"))
        if not self._held:
            raise HandBackError
        return self._held

    def _reported(self, name: str, said: list[tuple[str, str]]) -> RawResult:
        seconds = max(float(words or 0) for kind, words in said if kind == "testFinished") / 1000
        failures = [_as_on_console(words) for kind, words in said if kind == "testFailed"]
        ignored = [words for kind, words in said if kind == "testIgnored"]
        skips = [words.partition("explicit skip")[2] for words in ignored if "\nexplicit skip" in words]
        assert isinstance(self.binary.dialect, Catch2)
        if name in self.binary.dialect.must_fail and not (failures or ignored):
            failures, self._failed = ["The case passed, though it is tagged [!shouldfail].\n"], True
        if not failures:
            reason = " ".join(skips[0].split()).removeprefix("with message: ").strip('"') if skips else ""
            return RawResult(
                Attempt("skipped" if skips else "xfailed" if ignored else "passed", seconds, message=reason)
            )
        printed = "".join(words for kind, words in said if kind in ("testStdOut", "testStdErr"))
        raw = RawResult(Attempt("failed", seconds, phase="call", message=_message(failures[0])))
        raw.log = "".join(failures) + section("Output", printed)
        raw.failures = [(Failure("failed", _message(text)), text) for text in failures if failures[1:]]
        if place := re.match(r"(.*):(\d+): FAILED:", failures[0]):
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
    return (
        "\n".join(
            filter(None, [f"{places[0][1]}:{places[0][2]}: FAILED:", "".join(expression).rstrip(), what])
        )
        + "\n\n"
    )


def _message(text: str) -> str:
    return " ".join((text.partition(": FAILED:\n")[2] or text).split())[:300]


FRAMEWORK = declare("catch2", "Catch2", "BINARY::NAME", Catch2)
