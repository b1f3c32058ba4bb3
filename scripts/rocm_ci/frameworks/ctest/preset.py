"""Reads a test preset. CTest 3.22 cannot do that for us, since a preset takes it out of our folder."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rocm_ci.errors import UnsoundError

_FILES = ("CMakePresets.json", "CMakeUserPresets.json")
_RUNNING = {"configuration": "-C", "execution.timeout": "--timeout"}
_SELECTING = {
    "filter.include.name": "-R",
    "filter.include.label": "-L",
    "filter.include.index": "-I",
    "filter.exclude.name": "-E",
    "filter.exclude.label": "-LE",
    "filter.exclude.fixtures.any": "-FA",
    "filter.exclude.fixtures.setup": "-FS",
    "filter.exclude.fixtures.cleanup": "-FC",
}
_SECTIONS = ("environment", "execution", "filter", "filter.include", "filter.exclude")  # Inherited by key.

Fields = dict[str, Any]  # By dotted path.


class Preset:
    """A test preset of the project in `source`, as arguments and variables."""

    def __init__(self, source: Path, name: str) -> None:
        self._source, self._name = source, name
        try:
            self._files = [
                one for file in _FILES if (source / file).exists() for one in self._read(source / file)
            ]
            own = self._fields("testPresets", name)
            inherits = own.get("inheritConfigureEnvironment", True) and own.get("configurePreset")
            base = self._fields("configurePresets", inherits) if inherits else {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UnsoundError(f"The presets in {source} cannot be read: {error}.") from error
        self._own = own
        self._variables = {
            path.partition(".")[2]: value
            for path, value in (base | own).items()
            if path.startswith("environment.") and value is not None
        }

    def run_args(self) -> list[str]:
        """The arguments that say how a test runs."""
        own = self._own
        args = [word for path, flag in _RUNNING.items() if path in own for word in (flag, str(own[path]))]
        repeat = own.get("execution.repeat")
        return [*args, *(["--repeat", f"{repeat['mode']}:{repeat['count']}"] if repeat else [])]

    def selection(self, env: Mapping[str, str]) -> list[str]:
        """The arguments that select tests."""
        own = self._own | _flat(self._own.get("filter.exclude.fixtures", {}), "filter.exclude.fixtures.")
        if isinstance(index := own.get("filter.include.index"), dict):
            numbers = [
                *(index.get(key, "") for key in ("start", "end", "stride")),
                *index.get("specificTests", ()),
            ]
            own["filter.include.index"] = ",".join(map(str, numbers))
        args = ["-U", "ON"] if own.get("filter.include.useUnion") else []
        for path, flag in _SELECTING.items():
            args += [flag, self._expand(own[path], env)] if own.get(path) else []
        return args

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """What it adds to this environment."""
        return {name: self._expand(value, env, (name,)) for name, value in self._variables.items()}

    def _read(self, file: Path) -> Iterator[Fields]:
        content = json.loads(file.read_text("utf-8-sig"))
        yield content
        for name in content.get("include", ()):
            path = re.sub(r"\$penv\{(.*?)\}", lambda macro: os.environ.get(macro[1], ""), name)
            path = path.replace("${sourceDir}", str(self._source)).replace("${hostSystemName}", "Linux")
            yield from self._read(file.parent / path.replace("${fileDir}", str(file.parent)))

    def _fields(self, kind: str, name: str) -> Fields:
        """A preset with all that it inherits. An earlier parent beats a later one."""
        found = [one for content in self._files for one in content.get(kind, ()) if one["name"] == name]
        if not found:
            raise ValueError(f"none of the {kind} is named {name}")
        parents, fields = found[0].get("inherits", []), Fields()
        for parent in [parents] if isinstance(parents, str) else reversed(parents):
            fields |= self._fields(kind, parent)
        return fields | _flat(found[0])

    def _expand(self, text: str, env: Mapping[str, str], within: tuple[str, ...] = ()) -> str:
        known = {
            "sourceDir": self._source,
            "sourceParentDir": self._source.parent,
            "sourceDirName": self._source.name,
            "presetName": self._name,
            "hostSystemName": "Linux",
            "dollar": "$",
            "pathListSep": ":",
        }

        def value(macro: re.Match[str]) -> str:
            kind, name = macro[1], macro[2]
            if kind == "env" and name in self._variables and name not in within:
                return self._expand(self._variables[name], env, (*within, name))
            if not kind and name not in known:
                raise UnsoundError(f"The preset {self._name} has {macro[0]}, which rocm-ci cannot expand.")
            return env.get(name, "") if kind else str(known[name])

        return re.sub(r"\$(env|penv|)\{(.*?)\}", value, text)


def _flat(section: Mapping[str, Any], prefix: str = "") -> Fields:
    fields: Fields = {}
    for key, value in section.items():
        fields |= _flat(value, f"{prefix}{key}.") if prefix + key in _SECTIONS else {prefix + key: value}
    return fields
