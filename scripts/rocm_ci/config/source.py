"""Where settings come from: the config file and the inputs, in layers, and the folder and rules they name."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_ci.config import keys, yamlfile
from rocm_ci.config.inputs import Inputs
from rocm_ci.config.plan import DEFAULT_RULES
from rocm_ci.config.shapes import MAX_TEXT, Section
from rocm_ci.config.values import quoted
from rocm_ci.config.variables import REFERENCE, references
from rocm_ci.config.yamlfile import Node
from rocm_ci.errors import UsageError

DEFAULT_CONFIG = Path(".github/rocm-ci.yml")


@dataclass(frozen=True)
class Layers:
    """Settings stacked from the general to the particular, where the later layer wins."""

    sections: tuple[Section, ...] = (Section(),)

    def all(self, key: str) -> list[Any]:
        return [section.settings[key] for section in self.sections if key in section.settings]

    def get(self, key: str, default: Any = None) -> Any:
        return [default, *self.all(key)][-1]

    def fields(self, keys: Iterable[str]) -> dict[str, Any]:
        """Those of the keys that are set, as keyword arguments for the plan's types."""
        return {key.replace("-", "_"): self.get(key) for key in keys if self.all(key)}

    def place(self, key: str) -> Node:
        """Where the winning value stands."""
        holders = [section for section in self.sections if key in section.settings]
        return (holders or self.sections)[-1].place(key)

    def env(self) -> dict[str, str]:
        """The layers' variables, merged one by one. `A: $A more` adds to the value that it overrides."""
        merged: dict[str, str] = {}
        for layer in self.all("env"):
            for name, value in layer.items():
                if name in merged:
                    value = _fill(value, name, merged[name])
                    if set(references(value)) & layer.keys() - {name}:
                        del merged[name]  # It must come after the variables that it refers to.
                if len(value) > MAX_TEXT:
                    raise self.place("env").error(f"{name} is past {MAX_TEXT:,} characters. Shorten it.")
                merged[name] = value
        return merged


def _fill(value: str, name: str, earlier: str) -> str:
    # Braces keep a reference at the end of the earlier value from running into the text after it.
    braced = REFERENCE.sub(lambda found: f"${{{found[1]}}}" if found[1] else found[0], earlier)
    budget = MAX_TEXT

    def replacement(found: re.Match[str]) -> str:
        nonlocal budget
        if name not in found.groups() or budget < 0:
            return found[0]
        budget -= len(braced)
        return braced

    return REFERENCE.sub(replacement, value)


@dataclass(frozen=True)
class Source:
    path: Path | None  # None when there is no config file.
    top: Section
    inputs: Section  # The inputs that stand for top-level keys, under those keys.
    directory: Path  # The working directory, from where the command started.

    def rules_path(self, job: Layers) -> str | None:
        """The file of known issues, from the working directory."""
        setting = job.get("known-issues")
        if setting == "":
            return None
        beside_config = [self.path.parent] if self.path and setting else []
        found = _find(Path(setting or DEFAULT_RULES), [self.directory, Path(), *beside_config])
        if setting and not found:
            raise job.place("known-issues").error(
                f"there is no file {quoted(setting)}. Give its path from the repository's root."
            )
        return os.path.relpath(found.resolve(), self.directory.resolve()) if found else None


def read_source(inputs: Inputs) -> Source:
    folders = [Path(inputs.working_directory), Path()]
    path = _find(Path(inputs.config), folders[::-1]) if inputs.config else _find(DEFAULT_CONFIG, folders)
    if inputs.config and not path:
        raise UsageError(
            f"{inputs.config}: there is no such config. Give its path from the repository's root."
        )
    top: Section = keys.CONFIG.read(yamlfile.load(path)) if path else Section()
    given = _as_settings(inputs)
    both = Layers((top, given))
    directory = both.get("working-directory") or "."
    if not os.path.isdir(directory):  # noqa: PTH112 (Path.is_dir raises on a name that is too long.)
        raise both.place("working-directory").error(
            f"there is no folder {quoted(directory)}. Give the working directory from the repository's root."
        )
    return Source(path, top, given, Path(directory))


def _find(path: Path, folders: list[Path]) -> Path | None:
    return next(filter(None, (yamlfile.find(folder / path) for folder in folders)), None)


def _as_settings(inputs: Inputs) -> Section:
    place = Node("", "inputs", 0)
    settings = {key: getattr(inputs, key.replace("-", "_"), None) for key in keys.TOP_KEYS}
    settings |= {
        "modes": None,
        "stages": None,
        "env": dict(inputs.env) or None,
        "build": inputs.build and Section({"run": inputs.build}, place),
    }
    return Section({key: value for key, value in settings.items() if value not in (None, "", ())}, place)
