"""The one YAML reader: forgiving of how a file was saved, bounded, and exact about places.

Scalars stay the text that was typed, so `3.10` is not 3.1 and `on` is not True. The code that knows
what a key means asks its node for a type, and gets either that or an error with the file and line.
"""

import re
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from rocm_ci.errors import UsageError
from rocm_ci.settings.shapes import Node
from rocm_ci.settings.values import quoted
from rocm_ci.text import decode_saved

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 40
MAX_NODES = 200_000  # With aliases expanded, as is the next.
MAX_CHARACTERS = 8 * MAX_BYTES

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_OTHER_SUFFIX = {".yml": ".yaml", ".yaml": ".yml"}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_QUOTE_IT = (
    "Check the indentation and brackets; put a value in quotes if it holds ': ' or begins with a symbol."
)
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_CURES = {  # By how the wrong line begins.
    r" *\t": "Indent with spaces, not tabs.",
    "```": "Remove the ``` lines, which belong to Markdown.",
    "<{7}|={7}|>{7}": "Resolve the merge conflict.",
}


def find(path: Path) -> Path | None:
    """The file under either spelling of its suffix, or None."""
    other = path.with_suffix(_OTHER_SUFFIX[path.suffix]) if path.suffix in _OTHER_SUFFIX else path
    try:
        return next((spelling for spelling in (path, other) if spelling.exists()), None)
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None


def load(path: Path) -> Node:
    """Reads the file, or the one beside it with `.yaml` for `.yml`."""
    path = find(path) or path
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path}: is larger than the limit of {MAX_BYTES // 1024} KiB. Shorten it.")
    try:
        text = decode_saved(data)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    return parse(text, str(path))


def parse(text: str, file: str) -> Node:
    text = _tidy(text)
    if found := _CONTROL_CHARACTER.search(text):
        place = Node("", file, text.count("\n", 0, found.start()) + 1)
        raise place.error(f"holds the control character {found[0]!a}. Remove it, or save the file as UTF-8.")
    loader = _Loader(text, file)
    try:
        composed = yaml.compose_all(text, lambda _: loader)  # type: ignore[arg-type]
        documents = [_expand(found, file) for found in composed]
    except RecursionError:
        raise loader.place.error(_TOO_DEEP) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except (yaml.YAMLError, ValueError) as error:  # An escape that is no character.
        raise loader.place.error(f"is not valid YAML: {error}. {_QUOTE_IT}") from None
    root, *others = [document for document in documents if not document.empty] or [Node("", file, 1)]
    if others:
        raise others[0].error("a second document begins here. Remove the `---` line above it.")
    return root


def _tidy(text: str) -> str:
    """Undoes what editors and web pages add: other line ends, marks at the ends, no-break spaces."""
    text = re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x00\x1a"))
    text = re.sub(r"(?m)^[ \t\xa0]+$", "", text)
    return re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda found: " " * len(found[0]), text)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> UsageError:
    lines = text.rstrip("\n").split("\n")
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    if "nesting depth" in (error.problem or ""):  # libyaml reads ahead, and may meet its own limit first.
        return Node("", file, line).error(_TOO_DEEP)
    began = error.context_mark.line + 1 if error.context_mark else line
    context = f" ({error.context} that begins on line {began})" if error.context and began < line else ""
    cure = next((cure for start, cure in _CURES.items() if re.match(start, lines[line - 1])), _QUOTE_IT)
    return Node("", file, line).error(f"is not valid YAML: {error.problem}{context}. {cure}")


class _Loader(_Parser, Composer):  # type: ignore[misc,valid-type]
    """Composes in Python from libyaml's events, since deep nesting would overflow the C composer's stack."""

    check_node, get_node = Composer.check_node, Composer.get_node

    def __init__(self, text: str, file: str) -> None:
        _Parser.__init__(self, text)
        self.anchors = {}
        self.place = Node("", file, 1)  # How far it has read.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self.place = place = Node("", self.place.file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if not getattr(self.anchors.get(event.anchor or ""), "end_mark", None):
                raise place.error(
                    f"{quoted(f'*{event.anchor}')} refers to no anchor that is complete before it. "
                    "Put a value that begins with * in quotes."
                )
        elif event.tag and not re.fullmatch(
            r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)", event.tag
        ):
            raise place.error(
                f"YAML reads {quoted(event.tag)} as a tag. Put a value that begins with ! in quotes."
            )
        else:
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again, though PyYAML does not.
        node: Any = copy(super().compose_node(parent, index))
        node.start_mark = event.start_mark  # An alias has a line of its own.
        return node

    def resolve(self, *_: Any) -> str:
        return ""  # Only a tag that was typed counts.


def _expand(document: yaml.Node, file: str) -> Node:
    """Our nodes from PyYAML's, with aliases and merges written out, up to the limits."""
    nodes = characters = 0

    def walk(found: yaml.Node, depth: int) -> Node:
        nonlocal nodes, characters
        text = found.value if isinstance(found.value, str) else ""
        node = Node(text, file, found.start_mark.line + 1)
        nodes, characters = nodes + 1, characters + len(text)
        if nodes > MAX_NODES or characters > MAX_CHARACTERS:
            raise node.error(
                f"with its aliases expanded, this is past the limit of {MAX_NODES:,} values or "
                f"{MAX_CHARACTERS:,} characters. Repeat less."
            )
        if isinstance(found, yaml.ScalarNode):
            if re.search("[\x00\ud800-\udfff]", text):
                raise node.error("an escape here stands for no usable character. Use single quotes.")
            return replace(node, plain=False) if found.style or found.tag else node
        if depth > MAX_DEPTH:
            raise node.error(_TOO_DEEP)
        if isinstance(found, yaml.SequenceNode):
            return replace(node, value=[walk(item, depth + 1) for item in found.value])
        pairs = [(walk(key, depth + 1), walk(child, depth + 1)) for key, child in found.value]
        return replace(node, value=_mapping(pairs))

    return walk(document, 1)


def _mapping(pairs: list[tuple[Node, Node]]) -> dict[str, Node]:
    entries: dict[str, Node] = {}
    first_lines: dict[str, int] = {}
    for key, child in pairs:
        if not isinstance(key.value, str):
            raise key.error("a key must be text. Put a value that begins with { or [ in quotes.")
        if key.value == "<<" and key.plain:
            for merged in child.items():
                for name, inherited in merged.mapping().items():
                    entries.setdefault(name, inherited)
        elif key.value in first_lines:
            raise key.error(
                f"the key {quoted(key.value)} is repeated from line {first_lines[key.value]}. Keep one."
            )
        else:
            first_lines[key.value] = key.line
            entries[key.value] = replace(child, line=key.line)
    return entries
