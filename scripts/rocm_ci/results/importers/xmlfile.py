"""Parses XML as test tools really write it, within limits."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from rocm_ci.errors import UsageError
from rocm_ci.results.importers.cases import read_bounded
from rocm_ci.text import decode_leniently, printable

DEPTH_LIMIT = 100
ELEMENT_LIMIT = 2_000_000

# .NET declares UTF-16 whatever it writes. A declaration of that which reads as ASCII is false.
_FALSE_DECLARATION = re.compile(rb"(?i)\A\s*<\?xml[^>]{0,100}utf-?(?:16|32)[^>\n]{0,100}>")
_REFERENCE = re.compile(r"&#(?:[xX]([0-9a-fA-F]{1,6})|([0-9]{1,7}));")
_BARE_AMPERSAND = re.compile(
    r"(<!\[CDATA\[.*?(?:\]\]>|\Z))|&(?!(?:amp|lt|gt|quot|apos|#[0-9]+|#x[0-9a-fA-F]+);)", re.DOTALL
)


def read_xml(path: Path) -> Element:
    try:
        text = decode_leniently(_FALSE_DECLARATION.sub(b"", read_bounded(path)))
    except (LookupError, ValueError) as error:
        raise UsageError(f"{path} declares an encoding that is not one of text. Declare UTF-8.") from error
    text = printable(_REFERENCE.sub(_unless_allowed, text.rstrip("\0\x1a").lstrip("\ufeff")))
    if not text or text.isspace():
        raise UsageError(f"{path} is empty: whatever wrote it probably died first.")
    try:
        return _Builder(path).parse(text.lstrip())
    except expat.ExpatError as error:
        with suppress(expat.ExpatError):
            return _Builder(path).parse(_BARE_AMPERSAND.sub(lambda found: found[1] or "&amp;", text.lstrip()))
        line = error.lineno + text.count("\n", 0, len(text) - len(text.lstrip()))
        fault = expat.ErrorString(error.code).removeprefix("not well-formed (").removesuffix(")")
        raise UsageError(
            f"{path}:{line}: not well-formed XML ({fault}). If it is cut off, whatever wrote it died first."
        ) from error


def _unless_allowed(reference: re.Match[str]) -> str:
    """Resolves a reference to a character that XML forbids even so, for `printable` to deal with."""
    number = int(reference[1], 16) if reference[1] else int(reference[2])
    character = chr(number) if number <= sys.maxunicode else "\ufffd"
    allowed = character == "\r" or (character != "\ufffd" and printable(character) == character)
    return reference[0].lower() if allowed else character


class _Builder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tree = TreeBuilder()
        self._depth = 0
        self._elements = 0

    def parse(self, text: str) -> Element:
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = self._doctype
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._tree.data
        parser.Parse(text, True)
        return self._tree.close()

    def _doctype(self, name: str, system: str | None, public: str | None, has_definitions: int) -> None:
        if has_definitions:
            raise UsageError(
                f"{self._path} has a DOCTYPE with definitions. Entities are never expanded: remove it."
            )

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        self._elements += 1
        if self._depth > DEPTH_LIMIT:
            raise UsageError(f"{self._path} nests elements deeper than the limit of {DEPTH_LIMIT}.")
        if self._elements > ELEMENT_LIMIT:
            raise UsageError(f"{self._path} has more than the limit of {ELEMENT_LIMIT:,} elements. Split it.")
        self._tree.start(tag.rpartition(":")[2], attributes)

    def _end(self, tag: str) -> None:
        self._depth -= 1
        self._tree.end(tag.rpartition(":")[2])
