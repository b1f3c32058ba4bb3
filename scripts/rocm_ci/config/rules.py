"""Reads the known-issues file into plain data, which travels in the journal to `verdict.known_issues`.

A rule's condition is a mapping with one key:

all, any                   a list of conditions
not                        a condition
text, pattern              a string to look for, in the log or in the enclosing `file`
message                    a `text` or `pattern` condition on the failure's own message
line                       a list of `text` and `pattern` conditions that hold on one line
test, mode, arch, outcome  a list of alternatives
max-error                  the largest `relative` or `absolute` error, or both
file                       its `name`, its `decoder`, and the condition `when`
"""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timezone
from pathlib import Path
from typing import Any

from rocm_ci.plan import Condition, KnownIssue
from rocm_ci.settings.shapes import Node
from rocm_ci.text import one_line


def leaves(condition: Condition) -> Iterator[tuple[str, Any]]:
    """The keys and values under every `all`, `any` and `not`."""
    for key, value in condition.items():
        if key in ("all", "any", "not"):
            for part in [value] if key == "not" else value:
                yield from leaves(part)
        else:
            yield key, value


MAX_RULES = 2000
MAX_CONDITIONS = 20_000
MAX_PATTERN = 2000

_COMBINATIONS = ("all", "any", "not")
_BEFORE_A_RUN = ("test", "mode", "arch")
_IN_A_RULE = (
    *_BEFORE_A_RUN,
    "outcome",
    "message",
    "log",
    "pattern",
    "line",
    "max-error",
    "file",
    *_COMBINATIONS,
)
_IN_A_FILE = ("text", "log", "pattern", "line", *_COMBINATIONS)
_OUTCOMES = ("failed", "error", "crashed", "timeout", "flaky")
_EMPTY = "is empty. Give it a value (in quotes if it begins with #), or remove it."


def load_rules(path: Path) -> list[KnownIssue]:
    from rocm_ci.settings import yamlfile  # YAML is slow to import, and a stored rule does not need it.

    root = yamlfile.load(path)
    if isinstance(root.value, dict) and "name" not in root.value:
        lists = [child for key, child in root.value.items() if key in ("rules", "known-issues")]
        if len(lists) == 1:
            root.mapping(("rules", "known-issues"))
            root = lists[0]
    nodes = root.items()
    if len(nodes) > MAX_RULES:
        raise root.error(f"has more than the limit of {MAX_RULES:,} rules. Join some with `any`.")
    reader = _Reader()
    return [reader.rule(node) for node in nodes]


class _Reader:
    def __init__(self) -> None:
        self._conditions_read = 0

    def rule(self, node: Node) -> KnownIssue:
        entries = node.mapping(("name", "issue", "owner", "expires", "tolerate", "skip", *_IN_A_RULE))
        if "name" not in entries:
            raise node.error("this rule has no `name`. Add one: its cause is called by it.")
        issue = entries.get("issue")
        tolerate, skip = (key in entries and entries[key].boolean() for key in ("tolerate", "skip"))
        if tolerate and skip:
            raise entries["skip"].error("a rule either tolerates its tests or skips them. Keep one.")
        when = self._all_of(node, entries, _IN_A_RULE)
        keys = {key for key, _ in leaves(when)}
        if skip and ("test" not in keys or not keys.issubset(_BEFORE_A_RUN)):
            raise entries["skip"].error(
                "a skipped test has no log or outcome. Name it with `test`, and add only `mode` or `arch`."
            )
        expires = entries["expires"].parse(_parse_date) if "expires" in entries else None
        if expires and expires < datetime.now(timezone.utc).date().isoformat():
            tolerate = skip = False
        return KnownIssue(
            one_line(_filled(entries["name"]), 200),
            "skip" if skip else "tolerate" if tolerate else "report",
            when,
            one_line(issue.text()) if issue and not issue.empty else None,
            one_line(_filled(entries["owner"]), 200) if "owner" in entries else None,
            expires,
        )

    def _all_of(self, node: Node, entries: dict[str, Node], keys: tuple[str, ...]) -> Condition:
        # In the order of `keys`, so that the cheap conditions are tried first.
        parts = [self._condition(key, entries[key], keys) for key in keys if key in entries]
        if not parts:
            raise node.error(f"has no condition, and would match everything. Add one of: {', '.join(keys)}.")
        return parts[0] if len(parts) == 1 else {"all": parts}

    def _condition(self, key: str, node: Node, keys: tuple[str, ...]) -> Condition:
        if key == "max-error":
            return {key: _bounds(node)}
        items = node.items()
        self._conditions_read += len(items)
        if self._conditions_read > MAX_CONDITIONS:
            raise node.error(f"the rules have more than the limit of {MAX_CONDITIONS:,} conditions.")
        if not items:
            raise node.error(_EMPTY)
        if key in _COMBINATIONS:
            parts = [self._nested(item, keys) for item in items]
            return {"not": {"any": parts}} if key == "not" else {key: parts}
        if key in _BEFORE_A_RUN:
            return {key: [_filled(item).strip() for item in items]}
        if key == "outcome":
            return {key: [item.choice(_OUTCOMES) for item in items]}
        if key == "line":
            return {key: [_search(item) for item in items]}
        read = {"file": self._file, "pattern": _pattern, "message": _message}.get(key, _search)
        return read(items[0]) if len(items) == 1 else {"all": [read(item) for item in items]}

    def _nested(self, node: Node, keys: tuple[str, ...]) -> Condition:
        return self._all_of(node, node.mapping(keys), keys) if node.is_mapping else _search(node)

    def _file(self, node: Node) -> Condition:
        if not node.is_mapping:
            return {"file": {"name": _filled(node), "decoder": None, "when": {"all": []}}}
        entries = node.mapping(("name", "decoder", *_IN_A_FILE))
        if "name" not in entries:
            raise node.error('needs the `name` of the file to read, such as "*-program.mlir".')
        return {
            "file": {
                "name": _filled(entries["name"]),
                "decoder": _filled(entries["decoder"]) if "decoder" in entries else None,
                "when": self._all_of(node, entries, _IN_A_FILE),
            }
        }


def _bounds(node: Node) -> dict[str, float]:
    entries = node.mapping(("relative", "absolute")) if node.is_mapping else {}
    if not entries:
        raise node.error("needs `relative`, `absolute` or both, as in `max-error: {relative: 0.002}`.")
    return {kind: entry.parse(_parse_bound) for kind, entry in entries.items()}


def _parse_bound(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ValueError(f"{one_line(text, 40)!r} is no bound. Write a number from 0 up, such as 0.002 or 2e-3.")


def _parse_date(text: str) -> str:
    try:
        return date(*map(int, re.findall(r"\A(\d{4})-(\d\d?)-(\d\d?)\Z", text.strip())[0])).isoformat()
    except (IndexError, ValueError):
        raise ValueError(
            f"{one_line(text, 40)!r} is no date. Write year, month and day, as in 2027-03-01."
        ) from None


def _filled(node: Node) -> str:
    if not node.text().strip():
        raise node.error(_EMPTY)
    return node.text()


def _search(node: Node) -> Condition:
    if not node.is_mapping:
        return {"text": _filled(node).rstrip("\n")}  # A block scalar ends in a line break that nobody means.
    entries = node.mapping(("text", "pattern"))
    if len(entries) != 1:
        raise node.error("expected text, or a mapping with one of `text` and `pattern`.")
    return _pattern(entries["pattern"]) if "pattern" in entries else _search(entries["text"])


def _message(node: Node) -> Condition:
    """A message is kept as one line, so any white space in the text stands for a space."""
    search = _search(node)
    return {"message": {"text": " ".join(search["text"].split())} if "text" in search else search}


def _pattern(node: Node) -> Condition:
    pattern = _filled(node).rstrip("\n")
    if len(pattern) > MAX_PATTERN:
        raise node.error(f"is longer than the limit of {MAX_PATTERN:,} characters. Split it with `any`.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            re.compile(pattern)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise node.error(f"is not a regular expression: {error}. For plain text, use `log`.") from None
    return {"pattern": pattern}
