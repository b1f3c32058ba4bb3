"""Multiplies the axes of the config's `matrix` out into modes."""

import math
import re
from fnmatch import fnmatchcase
from itertools import product

from rocm_ci.config import keys
from rocm_ci.config.shapes import Section
from rocm_ci.config.values import MAX_JOBS, quoted, suggest
from rocm_ci.config.yamlfile import Node


def combinations(top: Section) -> dict[str, tuple[Section, ...]]:
    """Each mode's name, with what it takes from each axis."""
    given, place = dict(top.settings["matrix"]), top.place("matrix")
    nodes = {name.strip(): node for name, node in place.mapping().items()}
    excluded = given.pop("exclude", ())
    axes = [_choices(name, values, nodes[name]) for name, values in given.items()]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise place.error(f"has more combinations than the limit of {MAX_JOBS}. Use fewer values.")
    modes: dict[str, tuple[Section, ...]] = {}
    for choices in product(*(axis.items() for axis in axes)) if axes else ():
        name = "-".join(word for word, _ in choices)
        if name in modes or len(name) > keys.MAX_NAME:
            raise place.error(
                f"the mode's name {quoted(name)} is repeated, or has over {keys.MAX_NAME} characters. "
                "Write an axis as a mapping from short names to settings."
            )
        modes[name] = tuple(section for _, section in choices)
    for pattern in excluded:
        if not any(fnmatchcase(name, pattern) for name in modes):
            raise nodes["exclude"].error(f"{quoted(pattern)} names no mode. {suggest(pattern, modes)}")
    return {
        name: parts for name, parts in modes.items() if not any(fnmatchcase(name, one) for one in excluded)
    }


def _choices(axis: str, values: dict[str, Section] | tuple[str, ...], node: Node) -> dict[str, Section]:
    """The words that the axis adds to a name, each with its settings."""
    if not values:
        raise node.error("has no values. List some, or remove it.")
    if isinstance(values, dict):
        return values
    if axis == "python":
        versions = [value.removeprefix("py") for value in values]
        for version in versions:
            if not re.fullmatch(keys.PYTHON_VERSION, version):
                raise node.error(f"{quoted(version)} is no Python version. Write one such as 3.12.")
        return {f"py{version}": Section({"python": version}, node) for version in versions}
    if axis in keys.MODE_KEYS or axis == "include":
        raise node.error(
            "a list here sets a variable of this name. For a key, write a mapping from names to settings, "
            "such as {rocm7: {image: NAME}}. Further modes go under `modes`."
        )
    return {
        f"{axis.lower()}{'' if value[0].isdigit() else '-'}{value}": Section({"env": {axis: value}}, node)
        for value in values
    }
