"""Environment variables: `$NAME` in the config's values, and PATH."""

import os
from collections.abc import Mapping
from pathlib import Path

from rocm_ci.config.variables import expand

__all__ = ["expand", "path_with"]


def path_with(first: Path | str, env: Mapping[str, str]) -> str:
    others = [entry for entry in env.get("PATH", os.defpath).split(os.pathsep) if entry != str(first)]
    return os.pathsep.join([str(first), *others])
