"""Environment variables: PATH, and the config's references, as `$NAME`, `${NAME}` or `$$` for a dollar."""

import os
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
REFERENCE = re.compile(rf"\$(?:\$|({NAME})|\{{({NAME})\}})")


def references(text: str) -> list[str]:
    return [found[1] or found[2] for found in REFERENCE.finditer(text) if found[0] != "$$"]


def fill(text: str, known: Mapping[str, str], keep_unset: bool = False) -> str:
    """Fills in variables. An unset one is empty; with `keep_unset`, a reference to an empty one stays."""

    def value(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        return (known.get(name) or (f"${{{name}}}" if keep_unset else "")) if name else "$"

    return REFERENCE.sub(value, text)


def expand(values: Mapping[str, str], env: Mapping[str, str], keep_unset: bool = False) -> dict[str, str]:
    """`values`, each filled in from those before it, or else from `env`."""
    expanded: dict[str, str] = {}
    known = ChainMap(expanded, dict(env))
    for name, value in values.items():
        expanded[name] = fill(value, known, keep_unset)
    return expanded


def path_with(first: Path | str, env: Mapping[str, str]) -> str:
    others = [entry for entry in env.get("PATH", os.defpath).split(os.pathsep) if entry != str(first)]
    return os.pathsep.join([str(first), *others])
