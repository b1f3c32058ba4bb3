"""The known kinds of failure, and the search for the GPU runtime's own messages in a log."""

import configparser
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import convert

Effect = Literal["ok", "unusable", "dies"]
Blame = Literal["test", "device", "contention", "build", "setup"]

_LINE_REACH = 1000  # How far to either side of a word its phrase is looked for.
_LINES_TRIED = 300
_SOURCE_REACH = 20_000
_ONLY_WORDS = bytes(byte if chr(byte).isalnum() and byte < 128 else 32 for byte in range(256))
_OUTPUT_RULER = re.compile(r"\n-{3,} (?:captured|(?:last )?output)", re.IGNORECASE)
_ABOUT_THE_TEST = re.compile(
    r"""--- .* ---$|_{3,} |\w+ = ['"<]|(?:e +)?failed: did not raise| *file ".*", line \d"""
)
_EXPECTATION = re.compile(
    r"""assert (['"]).*?\1 in |regex(?: pattern)?:? ['"].*?(?:does not match|$)"""
    r"""|assertionerror: (?:\w+ not raised|(['"]).*\2 (?:does not match|not found in))"""
)
_ONLY_INFORMS = re.compile(
    r"^[\W\d]*(?:info\b|debug\b|i\d{4} |i \S+:\d+\])| nccl info |this is not a failure"
)
_TEST_NAME = re.compile(r"\btest\w*\[?$")
_FRAME_HEADER = re.compile(r'", line \d+, in \S+$|:\d+: in \S+$')
_UP_TO_FAILING_LINE = re.compile(r"(?:    [^\n]*\n|\n)*>   ")


@dataclass(frozen=True)
class Signature:
    name: str
    rank: int  # Its place in the file.
    kind: str
    effect: Effect
    blame: Blame
    retry: bool
    advice: str
    weak: bool
    apart: str
    late: bool
    hardware: bool


class Hit(NamedTuple):
    signature: Signature
    position: int  # In the text, within the line that matched.


class _Phrase(NamedTuple):
    rank: int
    signature: Signature
    words: frozenset[bytes]
    longest: str
    parts: list[str]


def find_all(text: str, more: Path | None = None) -> Iterator[Hit]:
    """Each line that has a phrase, by the signatures' order. `more` is a file to read on top of ours."""
    lower = lowered(text)
    # One pass over the words rules out nearly all phrases, where a search for each would take 200.
    words = set(_words(lower))
    index = _phrases_by_word(more)
    candidates = [phrase for word in index.keys() & words for phrase in index[word] if phrase.words <= words]
    for phrase in sorted(candidates):
        end = len(own_text(lower)) if phrase.signature.weak else len(lower)
        yield from (Hit(phrase.signature, position) for position in _locate(phrase, lower, end))


def without_expectation(lower: str) -> str:
    """A line without the text that its assertion expected."""
    return _EXPECTATION.sub("", lower)


def lowered(text: str) -> str:
    """The text in lower case, with the same positions. "İ" is the one letter whose lower case is longer."""
    return text.replace("İ", "I").lower()


def own_text(log: str) -> str:
    """The failure as the test framework told it, without the output that it captured."""
    ruler = _OUTPUT_RULER.search(log)
    return log[: ruler.start()] if ruler and log[: ruler.start()].strip() else log


@cache
def named(name: str) -> Signature:
    return next(signature for signature, _ in load() if signature.name == name)


@cache
def load(more: Path | None = None) -> Sequence[tuple[Signature, list[str]]]:
    """Each signature with its phrases, in the file's order."""
    parser = configparser.ConfigParser(interpolation=None, delimiters="=")
    parser.read(filter(None, (Path(__file__).with_name("signatures.ini"), more)), encoding="utf-8")
    signatures: list[tuple[Signature, list[str]]] = []
    for name in parser.sections():
        section = parser[name]
        switches = {key: section.getboolean(key) for key in ("retry", "weak", "late", "hardware")}
        phrases = [spelling for text in section["text"].strip().splitlines() for spelling in _spellings(text)]
        fields = {**section, **switches, "name": name, "rank": len(signatures)}
        signatures.append((convert(fields, Signature), phrases))
    return signatures


def _spellings(phrase: str) -> list[str]:
    name = phrase.removeprefix("hipError")
    is_code = name != phrase and name.isalpha()
    return [phrase, f"cudaError{name}", f"HIP_ERROR_{name}"] if is_code else [phrase]


def _words(lower: str) -> list[bytes]:
    return lower.encode("ascii", "replace").translate(_ONLY_WORDS).split()


@cache
def _phrases_by_word(more: Path | None) -> dict[bytes, list[_Phrase]]:
    index: dict[bytes, list[_Phrase]] = {}
    phrases = ((signature, text.lower()) for signature, texts in load(more) for text in texts)
    for rank, (signature, text) in enumerate(phrases):
        parts = [part for part in text.split("*") if part]
        words = _words(text)
        # A native message may be glued to unfinished output, so a long phrase can do without its first word.
        needed = words[1:] if len(words) > 3 else words
        phrase = _Phrase(rank, signature, frozenset(needed), max(parts, key=len), parts)
        index.setdefault(max(needed, key=len), []).append(phrase)
    return index


def _locate(phrase: _Phrase, lower: str, end: int) -> Iterator[int]:
    position = 0
    for _ in range(_LINES_TRIED):
        position = lower.find(phrase.longest, position, end)
        if position < 0:
            break
        reach = max(0, position - _LINE_REACH)
        start = lower.rfind("\n", reach, position) + 1 or reach
        line = lower[start : position + _LINE_REACH].partition("\n")[0]
        if _holds(line, phrase.parts) and not _only_mentions(phrase, line, lower, start):
            yield position
        position = start + len(line)


def _holds(line: str, parts: list[str]) -> bool:
    position = 0
    for part in parts:
        position = line.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return not (parts[-1][-1].isalnum() and line[position : position + 1].isalnum())


def _only_mentions(phrase: _Phrase, line: str, lower: str, start: int) -> bool:
    """Whether a traceback only quotes the phrase: a test of "out of memory" has not run out of it."""
    if _ABOUT_THE_TEST.match(line) or _ONLY_INFORMS.search(line):
        return True
    if not _holds(without_expectation(line), phrase.parts):
        return True
    if " " not in phrase.longest and _TEST_NAME.search(line.rpartition(phrase.longest)[0][-80:]):
        return True
    if not lower.startswith(("    ", ">   "), start):
        return False
    before = lower[max(0, start - 200) : max(0, start - 1)]
    return bool(
        _FRAME_HEADER.search(before) or _UP_TO_FAILING_LINE.match(lower, start, start + _SOURCE_REACH)
    )
