"""Settings stacked from the general to the particular, where the later layer wins."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rocm_ci.config.shapes import MAX_TEXT, Section
from rocm_ci.config.variables import REFERENCE, references
from rocm_ci.config.yamlfile import Node


@dataclass(frozen=True)
class Layers:
    sections: tuple[Section, ...]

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
