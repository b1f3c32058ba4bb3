"""Reads the cases of a GoogleTest binary from the XML that it lists them in, one line at a time."""

import html
import re
from pathlib import Path

_ELEMENT = re.compile(r'\s*<(testsuite|testcase) name="([^"]*)"')
_DISABLED = re.compile(r"(?:^|[./])DISABLED_")


def read_names(path: Path) -> list[str] | None:
    """The full names, in the order in which the binary runs them. None if the file is not whole."""
    if not path.exists():
        return None
    names: dict[str, None] = {}
    suite = line = ""
    with path.open(errors="replace") as lines:
        for line in lines:
            if found := _ELEMENT.match(line):
                if found[1] == "testsuite":
                    suite = html.unescape(found[2])
                else:
                    names[f"{suite}.{html.unescape(found[2])}"] = None
    return list(names) if line.strip() == "</testsuites>" else None


def is_disabled(name: str) -> bool:
    return _DISABLED.search(name) is not None
