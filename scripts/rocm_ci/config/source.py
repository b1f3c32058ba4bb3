"""Finds and checks the config file, and the folder and the rules that it points to."""

import os
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.config import keys, yamlfile
from rocm_ci.config.inputs import Inputs
from rocm_ci.config.layers import Layers
from rocm_ci.config.rules import load_rules
from rocm_ci.config.shapes import Section
from rocm_ci.config.values import quoted
from rocm_ci.config.yamlfile import Node
from rocm_ci.errors import UsageError

DEFAULT_CONFIG = Path(".github/rocm-ci.yml")
DEFAULT_RULES = Path(".github/known-issues.yml")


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

    def check_rules(self, paths: set[str | None]) -> None:
        for path in sorted(filter(None, paths)):
            load_rules(Path(os.path.relpath((self.directory / path).resolve())))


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
