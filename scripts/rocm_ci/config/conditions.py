"""The condition of a known issue, as plain data: a mapping with one key.

all, any                   a list of conditions
not                        a condition
text, pattern              a string to look for, in the log or in the enclosing `file`
line                       a list of `text` and `pattern` conditions that hold on one line
test, mode, arch, outcome  a list of alternatives
file                       its `name`, its `decoder`, and the condition `when`
"""

from collections.abc import Iterator
from typing import Any

Condition = dict[str, Any]


def leaves(condition: Condition) -> Iterator[tuple[str, Any]]:
    """The keys and values under every `all`, `any` and `not`."""
    for key, value in condition.items():
        if key in ("all", "any", "not"):
            for part in [value] if key == "not" else value:
                yield from leaves(part)
        else:
            yield key, value
