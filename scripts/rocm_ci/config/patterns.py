"""Patterns for paths, in the syntax of a GitHub workflow's `paths` filter."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from rocm_ci.settings.shapes import TEXTS, Node, Shape
from rocm_ci.settings.values import quoted

# No path holds a null byte, so one search serves for many paths that are joined by those.
_WILDCARDS = {"**/": r"(?:[^\0]*/)?", "**": r"[^\0]*", "*": r"[^/\0]*"}
_PART = re.compile(
    r"(?P<wildcard>(?<![^/])\*\*/|\*\*+|\*)"
    r"|(?:\\(?P<escaped>.)|(?P<set>\[[^\]]+\])|(?P<plain>[^?+\[\\]))(?P<repeat>[?+]?)"
)


def joined(paths: Iterable[str]) -> str:
    """Paths as `Pattern.is_in` takes them."""
    return "\0".join(["", *paths, ""])


@dataclass(frozen=True)
class Pattern:
    text: str  # Without the `!` of a negative one.
    is_negative: bool
    regex: re.Pattern[str]

    def is_in(self, paths: str) -> bool:
        return self.regex.search(paths) is not None

    def reaches_into(self, folder: str) -> bool:
        """If unsure it does, so only what comes before the first special character is compared."""
        start = re.split(r"[*[\\]|.[?+]", self.text)[0]
        rest = self.text.removeprefix(start)
        return start.startswith(folder) or (folder.startswith(start) and ("/" in rest or "**" in rest))


@dataclass(frozen=True)
class Patterns:
    """The value of `paths` or `ignore-paths`. Of those that match a path, the last decides."""

    patterns: tuple[Pattern, ...]
    place: Node

    def matching(self, paths: str) -> set[str]:
        found = set[str]()
        for pattern in self.patterns:
            (found.difference_update if pattern.is_negative else found.update)(pattern.regex.findall(paths))
        return found

    def reach_into(self, folder: str) -> bool:
        """Whether a file in this folder might match."""
        return any(one.reaches_into(f"{folder}/") for one in self.patterns if not one.is_negative)


def parse_pattern(given: str) -> Pattern:
    text = given.removeprefix("!")
    if not text or text.startswith(("/", "./", "../")) or text.endswith("/"):
        raise ValueError(
            f"{quoted(given)} matches no file. Write a path from the repository's root, such as docs/** for "
            "all of a folder."
        )
    regex, at = "", 0
    while at < len(text):
        if not (part := _PART.match(text, at)) or (part["set"] and not _is_set(part["set"])):
            raise ValueError(
                f"{quoted(given)} is no pattern from its character {at + 1} on. `?` and `+` repeat the "
                "character before them, and `[a-z]` is one of a set. Put a backslash before one that stands "
                "for itself."
            )
        if part["wildcard"]:
            regex += _WILDCARDS.get(part["wildcard"], _WILDCARDS["**"])
        else:
            regex += (part["set"] or re.escape(part["escaped"] or part["plain"])) + part["repeat"]
        at = part.end()
    return Pattern(text, given != text, re.compile(rf"\0({regex})(?=\0)"))


def _is_set(text: str) -> bool:
    ranges = re.findall(r"(\w)-(\w)", text)
    return bool(re.fullmatch(r"\[(\w-\w|[\w.])+-?\]", text)) and all(low <= high for low, high in ranges)


def _read(node: Node) -> Patterns:
    try:
        patterns = tuple(map(parse_pattern, TEXTS.read(node)))
    except ValueError as error:
        raise node.error(str(error)) from None
    if not patterns or patterns[0].is_negative:
        raise node.error('must begin with a pattern that has no `!`. Add one, such as src/** or "**".')
    return Patterns(patterns, node)


PATTERNS = Shape(_read, TEXTS.schema)
