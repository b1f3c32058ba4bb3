"""The values of a settings file, and the shapes that they can have.

A shape both reads a node and states its JSON Schema, so that what an editor offers cannot drift from what is
accepted.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from rocm_ci.errors import UsageError
from rocm_ci.settings import values
from rocm_ci.settings.values import REFERENCE, quoted, references, suggest

# Linux refuses an argument or a variable of 128 KiB.
MAX_TEXT = 100_000
MAX_ITEMS = 5_000

Schema = dict[str, Any]
_Parsed = TypeVar("_Parsed")


@dataclass(frozen=True)
class Node:
    """A value as it was typed, with its place."""

    value: "str | list[Node] | dict[str, Node]"
    file: str
    line: int  # From 1. For a mapping's value, the line of its key.
    name: str = ""  # The keys that lead here, such as `stages.unit.timeout`.
    plain: bool = True  # Written without quotes.

    @property
    def empty(self) -> bool:
        """Nothing was written here, or YAML's null."""
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, list)

    def error(self, message: str) -> UsageError:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return UsageError(f"{place}: {self.name}: {message}" if self.name else f"{place}: {message}")

    def text(self) -> str:
        """A scalar as it was typed. A list of one stands for its item."""
        if isinstance(self.value, str):
            return self.value
        if isinstance(self.value, list) and len(self.value) == 1:
            return self.items()[0].text()
        if self.is_list:
            raise self.error("expected one value, but found a list. Keep one, or put the text in quotes.")
        raise self.error("expected text, but found a mapping. Put text that holds ': ' or '{' in quotes.")

    def parse(self, parser: Callable[[str], _Parsed]) -> _Parsed:
        """The text as `parser` reads it. Its `ValueError` becomes an error at this place."""
        try:
            return parser(self.text())
        except ValueError as error:
            raise self.error(str(error)) from None

    def boolean(self) -> bool:
        return self.parse(values.parse_boolean)

    def choice(self, choices: Collection[str]) -> str:
        word = self.text().strip()
        for choice in choices:
            if choice.lower() == word.lower():
                return choice
        raise self.error(f"{quoted(word)} is not known. {suggest(word, choices)}")

    def items(self) -> "list[Node]":
        """A list's items. Any other value stands for a list of one."""
        if isinstance(self.value, list):
            return [replace(item, name=self.name) for item in self.value]
        return [] if self.empty else [self]

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self.items())

    def mapping(self, keys: Collection[str] | None = None) -> "dict[str, Node]":
        """A mapping's entries. With `keys`, the only others allowed begin with `x-`, and hold anchors."""
        if self.empty:
            return {}
        if not isinstance(self.value, dict):
            found = quoted(self.value) if isinstance(self.value, str) else "a list"
            cure = " Leave out the dashes." if self.is_list else " A space must follow each colon."
            raise self.error(f"expected `key: value` pairs, but found {found}.{cure}")
        entries = {}
        for key, child in self.value.items():
            if keys is None or key in keys:
                entries[key] = replace(child, name=f"{self.name}.{key}" if self.name else key)
            elif not key.startswith("x-"):
                raise replace(self, line=child.line).error(f"unknown key {quoted(key)}. {suggest(key, keys)}")
        return entries


@dataclass(frozen=True)
class Shape:
    read: Callable[[Node], Any]
    schema: Schema
    reads_empty: bool = False  # Otherwise a key with no value counts as left out.


class Key(NamedTuple):
    shape: Shape
    description: str

    @property
    def schema(self) -> Schema:
        return {"description": self.description, **self.shape.schema}


@dataclass(frozen=True)
class Section:
    """One mapping of the config, checked. It remembers where each value stands."""

    settings: dict[str, Any] = field(default_factory=dict)
    node: Node = field(default_factory=lambda: Node("", "the defaults", 0))

    def place(self, key: str) -> Node:
        return self.node.mapping().get(key, self.node) if self.node.is_mapping else self.node


@dataclass(frozen=True)
class Layers:
    """Settings stacked from the general to the particular, where the later layer wins."""

    sections: tuple[Section, ...] = (Section(),)

    def all(self, key: str) -> list[Any]:
        return [section.settings[key] for section in self.sections if key in section.settings]

    def get(self, key: str, default: Any = None) -> Any:
        return [default, *self.all(key)][-1]

    def fields(self, keys: Iterable[str]) -> dict[str, Any]:
        """Those of the keys that are set, as keyword arguments for the plan's types."""
        return {key.replace("-", "_"): self.get(key) for key in keys if self.all(key)}

    def lists(self, *keys: str) -> list[tuple[str, ...]]:
        """The values of keys that add up, layer by layer."""
        return [section.settings.get(key, ()) for section in self.sections for key in keys]

    def place(self, key: str) -> Node:
        """Where the winning value stands."""
        holders = [section for section in self.sections if key in section.settings]
        return (holders or self.sections)[-1].place(key)

    def env(self) -> dict[str, str]:
        """The layers' variables, merged one by one. `A: $A more` adds to the value that it overrides."""
        merged: dict[str, str] = {}
        for layer in self.all("env"):
            for name, value in layer.items():
                if name in merged:
                    value = _fill(value, name, merged[name])
                    if set(references(value)) & layer.keys() - {name}:
                        del merged[name]  # It must come after the variables that it refers to.
                if len(value) > MAX_TEXT:
                    raise self.place("env").error(f"{name} is past {MAX_TEXT:,} characters. Shorten it.")
                merged[name] = value
        return merged


def _fill(value: str, name: str, earlier: str) -> str:
    # Braces keep a reference at the end of the earlier value from running into the text after it.
    braced = REFERENCE.sub(lambda found: f"${{{found[1]}}}" if found[1] else found[0], earlier)
    budget = MAX_TEXT

    def replacement(found: re.Match[str]) -> str:
        nonlocal budget
        if name not in found.groups() or budget < 0:
            return found[0]
        budget -= len(braced)
        return braced

    return REFERENCE.sub(replacement, value)


def parsed(parser: Callable[[str], Any], schema: Schema) -> Shape:
    return Shape(lambda node: _bounded(node).parse(parser), schema)


def _bounded(node: Node) -> Node:
    items = node.items()
    if len(items) > MAX_ITEMS or sum(len(item.text()) for item in items) > MAX_TEXT:
        raise node.error(
            f"is past the limit of {MAX_TEXT:,} characters or {MAX_ITEMS:,} items. Move it to a file."
        )
    return node


def count(least: int, most: int) -> Shape:
    schema = {"type": "integer", "minimum": least, "maximum": most}
    return parsed(lambda text: values.parse_count(text, least, most), schema)


def choice(*words: str) -> Shape:
    return Shape(lambda node: node.choice(words), {"enum": list(words)})


def matching(pattern: str, cure: str, types: tuple[str, ...] = ("string",)) -> Shape:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise ValueError(f"{quoted(text)} does not fit. {cure}")
        return text.strip()

    return parsed(check, {"type": list(types), "pattern": f"^(?:{pattern})$"})


def _limit(text: str) -> float:
    if not (seconds := values.parse_duration(text)):
        raise ValueError("a time limit must be above 0. Write one such as 90s or 10m, or leave the key out.")
    return seconds


def _texts(node: Node) -> tuple[str, ...]:
    """Reads a list of texts. Each line of a block is an item, so `|` serves as well as dashes do."""
    lines = (line.strip() for text in _bounded(node).texts() for line in text.split("\n"))
    return tuple(line for line in lines if line and not line.startswith("#"))


def _arguments(node: Node) -> tuple[str, ...]:
    texts = _bounded(node).texts()
    # A list of one is the same as its string; in a longer list each item is one argument.
    return node.parse(values.parse_arguments) if len(texts) == 1 else texts


_SCALAR = ["string", "number", "boolean"]
_SCALARS = {"type": [*_SCALAR, "array"], "items": {"type": _SCALAR}}

BOOLEAN = Shape(
    Node.boolean, {"anyOf": [{"type": "boolean"}, {"enum": ["true", "false", "yes", "no", "on", "off"]}]}
)
LINE = parsed(values.parse_line, {"type": "string"})
VALUE = replace(parsed(str, {"type": [*_SCALAR, "null"]}), reads_empty=True)
LIMIT = parsed(_limit, {"type": ["number", "string"], "examples": [90, "90s", "10m"]})
TEXTS = Shape(_texts, _SCALARS)
NAMES = Shape(lambda node: replace(node, value="\n".join(_texts(node))).parse(values.parse_names), _SCALARS)
SCRIPT = Shape(lambda node: "\n".join(_bounded(node).texts()).strip(), _SCALARS)
ARGUMENTS = Shape(_arguments, _SCALARS)


def or_nothing(shape: Shape) -> Shape:
    """The same shape, for a key that means something even with no value."""
    return Shape(shape.read, {"anyOf": [shape.schema, {"type": "null"}]}, reads_empty=True)


def record(keys: Mapping[str, Key], misplaced: Mapping[str, str] | None = None) -> Shape:
    """A mapping with fixed keys, read as a `Section`. `misplaced` has the cures for keys of other places."""

    def read(node: Node) -> Section:
        for key, child in node.mapping().items():
            if misplaced and key in misplaced and key not in keys:
                raise child.error(f"this key does not belong here. {misplaced[key]}")
        given = {
            key: child
            for key, child in node.mapping(keys).items()
            if keys[key].shape.reads_empty or not child.empty
        }
        return Section({key: keys[key].shape.read(child) for key, child in given.items()}, node)

    schema = {
        "type": ["object", "null"],
        "properties": {name: key.schema for name, key in keys.items()},
        "patternProperties": {"^x-": {}},
        "additionalProperties": False,
    }
    return Shape(read, schema)


def named(shape: Shape, name: Shape, most: int) -> Shape:
    """A mapping whose keys the user chooses."""

    def read(node: Node) -> dict[str, Any]:
        entries = node.mapping()
        if len(entries) > most:
            raise node.error(f"has {len(entries):,} entries, past the limit of {most:,}. Remove some.")
        made: dict[str, Any] = {}
        for key, child in entries.items():
            if (checked := name.read(replace(child, value=key))) in made:
                raise child.error(f"{quoted(checked)} is repeated. Keep one.")
            made[checked] = shape.read(child)
        return made

    return Shape(read, {"type": "object", "propertyNames": name.schema, "additionalProperties": shape.schema})


def shorthand(shape: Shape, key: str) -> Shape:
    """A record that may be written as the value of one of its keys."""

    def read(node: Node) -> Any:
        return shape.read(node if node.is_mapping or node.empty else replace(node, value={key: node}))

    return Shape(read, {"anyOf": [shape.schema["properties"][key], shape.schema]})


def mapping_or(mapping: Shape, other: Shape) -> Shape:
    def read(node: Node) -> Any:
        return (mapping if node.is_mapping else other).read(node)

    return Shape(read, {"anyOf": [mapping.schema, other.schema]})


def or_names(shape: Shape) -> Shape:
    """A named mapping that may be written as a list of its names."""

    def read(node: Node) -> Any:
        if node.is_mapping:
            return shape.read(node)
        entries: dict[str, Node] = {}
        for item in node.items():
            given = (
                item.mapping()
                if item.is_mapping
                else dict.fromkeys(NAMES.read(item), replace(item, value="", plain=True))
            )
            for name in given.keys() & entries.keys():
                raise item.error(f"{quoted(name)} is repeated. Keep one.")
            entries |= given
        return shape.read(replace(node, value=entries))

    return Shape(read, {"anyOf": [shape.schema, _SCALARS]}, reads_empty=True)
