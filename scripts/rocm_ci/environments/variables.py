"""Environment variables: `$NAME` in the config's values, and PATH."""

import os
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

_REFERENCE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


def expand(values: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """`values` with `$NAME` and `${NAME}` filled in from earlier values, else `env`. `$$` is a dollar."""
    expanded: dict[str, str] = {}
    known = ChainMap(expanded, dict(env))

    def fill(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        return known.get(name, "") if name else "$"

    for name, value in values.items():
        expanded[name] = _REFERENCE.sub(fill, value)
    return expanded


def path_with(first: Path | str, env: Mapping[str, str]) -> str:
    others = [entry for entry in env.get("PATH", os.defpath).split(os.pathsep) if entry != str(first)]
    return os.pathsep.join([str(first), *others])
