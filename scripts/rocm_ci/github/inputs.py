"""The inputs of the workflow's call, as a step receives them."""

import json
import shlex
from dataclasses import dataclass

from rocm_ci.config import yamlfile
from rocm_ci.config.inputs import INPUTS, Inputs
from rocm_ci.config.plan import DEFAULT_NAME
from rocm_ci.github.step import Step

NAMES = (*INPUTS, "control-runner", "registry-username", "rerun-of")


@dataclass(frozen=True)
class CallInputs:
    values: dict[str, object]

    @classmethod
    def of(cls, step: Step) -> "CallInputs":
        text = step.input("settings") or "{}"
        try:
            given = json.loads(text)  # From `toJSON(inputs)`, whose names GitHub has checked.
        except ValueError:
            given = None
        if not isinstance(given, dict):
            nodes = yamlfile.parse(text, "the input `settings`").mapping(NAMES)
            given = {name: _plain(name, node) for name, node in nodes.items()}
        return cls({name: _as_input(name, value) for name, value in given.items()})

    def get(self, name: str) -> str:
        return str(self.values.get(name) or "").strip()

    @property
    def name(self) -> str:
        """The call's name. It is readable even when another input is wrong, so that the gate can report."""
        return Inputs.from_strings({"name": self.get("name")}).name or DEFAULT_NAME

    @property
    def inputs(self) -> Inputs:
        return Inputs.from_strings(self.values)


def _plain(name: str, node: yamlfile.Node) -> object:
    if name == "env" and node.is_mapping:
        return {variable: child.text() for variable, child in node.mapping().items()}
    return list(node.texts())


def _as_input(name: str, value: object) -> object:
    """Spells a list or a mapping as an input, so that it means what it does in the config."""
    if isinstance(value, dict):
        return json.dumps(value)
    if not isinstance(value, list):
        return value
    items = [str(item) for item in value]
    return shlex.join(items) if name == "pytest-args" and len(items) > 1 else "\n".join(items)
