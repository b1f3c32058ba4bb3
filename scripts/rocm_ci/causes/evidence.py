"""What is known of one failure when it is named: its log, and the files that its test left behind."""

import os
import re
import unicodedata
import zlib
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from rocm_ci.causes.error_sizes import error_sizes
from rocm_ci.events.event import Event, Log
from rocm_ci.events.kernels import kernel_in
from rocm_ci.events.masks import without_prefixes, without_quoted_source
from rocm_ci.events.reader import read_events, read_raised
from rocm_ci.journal.logs import FILE_LIMIT, GPU_CORE, LEFT_OUT, evidence_path
from rocm_ci.journal.model import TestResult, own_attempts
from rocm_ci.journal.names import wildcard
from rocm_ci.journal.records import Attempt, Failure
from rocm_ci.signatures import own_text
from rocm_ci.text import decode, read_descriptor
from rocm_ci.words import natural_order, slug

DECODED = ".rocm-ci-decoded"
_CONTROL = re.compile("[\x00-\x06\x0e-\x19]")


def composed(text: str) -> str:
    """The text in one normal form: an accent can be written in two ways, and a rule must find either."""
    return unicodedata.normalize("NFC", text)


def stored_text(folder: Path, relative: str | None) -> str:
    """A log of a result folder. One that is gone, or lies outside the folder, reads as empty."""
    if not relative:
        return ""
    inner, _, name = relative.rpartition("/")
    try:
        return _read_plain_file(f"{_resolved(folder.absolute(), inner)}/{name}")
    except (OSError, ValueError):
        path = evidence_path(folder, relative)  # It may be a link that stays inside.
        return _text_of(path) if path else ""


@lru_cache(maxsize=64)
def _resolved(folder: Path, inner: str) -> str:
    """A log folder's real path. Cached: thousands of logs share it, and it costs more than reading one."""
    path = evidence_path(folder, inner or ".")
    if path is None:
        raise FileNotFoundError(inner)
    return str(path)


def _read_plain_file(path: str | Path) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        return composed(read_descriptor(descriptor, limit=FILE_LIMIT))
    finally:
        os.close(descriptor)


def _text_of(path: Path) -> str:
    try:
        return _read_plain_file(path)
    except OSError:
        return ""


def decoded_path(file: Path, decoder: str) -> Path:
    return file.with_name(f"{file.name}.{zlib.crc32(decoder.encode('utf-8', 'replace')):08x}{DECODED}")


def failures_of(folder: Path, test: TestResult) -> list["Evidence"]:
    """The evidence of each of a red test's failures, with the one that explains its outcome first."""
    decisive = test.decisive or Attempt("not-run")
    attempts = sorted(own_attempts(test.attempts), key=lambda attempt: attempt is not decisive)
    found = [
        Evidence(folder, test, attempt, failure) for attempt in attempts for failure in attempt.all_failures
    ]
    return found or [Evidence(folder, test, decisive, Failure(decisive.outcome, decisive.message))]


class Evidence:
    """One failure's log and files, for rules to match. Each is read only when asked for, and only once."""

    def __init__(self, folder: Path, test: TestResult, attempt: Attempt, failure: Failure) -> None:
        self.test, self.attempt, self.failure = test, attempt, failure
        self.outcome = "flaky" if test.outcome == "flaky" else failure.outcome
        self.message = composed(failure.message)
        self.gaps: set[str] = set()  # What rules needed, and did not find.
        self._folder = folder
        self._is_headed = False
        self._files: list[tuple[str, Path]] | None = None
        self._texts: dict[Path, str] = {}

    @cached_property
    def log(self) -> str:
        """Its log, for people and built-in causes. A lone failure with no text borrows its program's."""
        shared = self.failure.log is None or (not self.failure.log and len(self.attempt.failures) == 1)
        return self._with_message(self.attempt.log if shared else self.failure.log)

    @cached_property
    def readable(self) -> str:
        """Its log without what launchers put before each line."""
        return without_prefixes(self.log)

    @cached_property
    def lines(self) -> Log:
        return Log(self.readable)

    @cached_property
    def events(self) -> list[Event]:
        """In the order in which they happened. A traceback is not read if its exceptions came as data."""
        if self.failure.raised:
            start = len(own_text(self.readable))
            output = read_events(Log(self.readable[start:])) if self.readable[start:].strip() else []
            for event in output:
                event.line, event.captured = event.line + self.lines.own_lines - 1, True
            return [*output, *read_raised(self.failure.raised)]
        events = read_events(self.lines)
        # A message that was put above its log only sums it up.
        return sorted(events, key=lambda event: event.line == 0) if self._is_headed else events

    def position_of(self, event: Event) -> int:
        """Where `readable` tells one of these events."""
        if event.line >= 0:
            return self.lines.start_of(event.line)
        own, words = own_text(self.readable), (event.words or event.message).partition(": ")[2][:40]
        marked = (found for found in re.finditer(r"^E .*", own, re.MULTILINE) if words in found[0])
        return next((found.start() for found in marked), max(own.find("\nE ") + 1, 0))

    @cached_property
    def last_words(self) -> str:
        """The last line that it printed."""
        last = self.readable.rstrip()[-2000:].rpartition("\n")[2].strip()
        return "" if last == self.message else last

    @cached_property
    def kernel(self) -> str:
        """The kernel that its log names, or an empty string."""
        plan = self.test.job.first.plan if "ShaderName" in self.readable else None
        stages = (one for one in plan.stages if one.name == self.test.stage) if plan else ()
        env = {**(plan.env if plan else {}), **next((stage.env for stage in stages), {})}
        return kernel_in(self.readable, serialised=env.get("AMD_SERIALIZE_KERNEL") in ("2", "3"))

    @cached_property
    def function(self) -> str:
        """The name of the test's own function."""
        return self.test.function.partition("[")[0].rpartition("::")[2]

    @cached_property
    def text(self) -> str:
        """What rules search: its own log, without the source that tracebacks quote."""
        return without_quoted_source(self.message if self.failure.log == "" else self.log)

    @cached_property
    def error_sizes(self) -> dict[str, float]:
        """How far its numerical checks were off. A death has no size, whatever was printed before it."""
        died = self.failure.outcome in ("crashed", "timeout")
        return {} if died else error_sizes(without_prefixes(self.text))

    def _with_message(self, log: str | None) -> str:
        text = stored_text(self._folder, log)
        opening = " ".join(self.message.split(" ", 3)[:3])  # In the log, the rest may span lines.
        self._is_headed = opening not in text
        return f"{self.message}\n{text}" if self._is_headed else text

    def last_file(self, name: str) -> Path | None:
        """Of the files that match, the last by number."""
        if self._files is None:
            home = evidence_path(self._folder, self.attempt.files)
            self._files = _files_under(home) if home else []
        matches = wildcard(name)
        return next((path for inner, path in self._files if matches(inner) or matches(path.name)), None)

    def gpu_core(self) -> str | None:
        """The GPU's core file, relative to the result folder. It is empty if the file was not kept."""
        if (path := self.last_file(f"{GPU_CORE}*")) is None:
            return None
        return os.path.relpath(path, os.path.realpath(self._folder)) if path.exists() else ""

    def file_text(self, name: str, decoder: str | None) -> str | None:
        """The text of a file that the test left, or None. Raises `LookupError` when it cannot be had."""
        path = self.last_file(name)
        if not self.failure.own_files:
            self.gaps.add(f"A rule could not read a file `{name}`: several red cases share one folder.")
            raise LookupError(name)
        if path is None:
            return None
        if not path.exists():
            self.gaps.add(f"A rule could not read a file `{name}`: it was over the limits on kept files.")
            raise LookupError(name)
        decoded = decoded_path(path, decoder) if decoder else path
        if decoder and (decoded.is_symlink() or not decoded.is_file()):
            if _is_binary(path):
                self.gaps.add(f"A rule lacks the output of `{decoder}`: decoders run in the test job only.")
                raise LookupError(decoder)
            decoded = path
        if decoded not in self._texts:
            self._texts[decoded] = _text_of(decoded)
        return self._texts[decoded]


def _is_binary(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(_CONTROL.search(decode(file.read(4096))))
    return True


def _files_under(home: Path) -> list[tuple[str, Path]]:
    files = [
        (path.relative_to(home).as_posix(), path)
        for path in home.rglob("*")
        if path.name != LEFT_OUT and path.suffix != DECODED and not path.is_symlink() and path.is_file()
    ]
    # An earlier file must not pass for the last, only because the last was too large to keep.
    left_out = _text_of(home / LEFT_OUT).split("\n")[1:]
    files += [(inner, home / LEFT_OUT / slug(inner.rpartition("/")[2], 200)) for inner in left_out]
    return sorted(files, key=lambda file: natural_order(file[0]), reverse=True)
