"""The shapes that a config value can have. Each both reads a node and states its JSON Schema,
so that what an editor offers cannot drift from what is accepted.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rocm_ci.config import values
from rocm_ci.config.values import quoted
from rocm_ci.config.yamlfile import Node

# Linux refuses an argument or a variable of 128 KiB.
MAX_TEXT = 100_000
MAX_ITEMS = 5_000

Schema = dict[str, Any]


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
