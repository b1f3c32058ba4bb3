"""Where settings come from: the config file and the workflow's inputs, in layers."""

import json
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from rocm_ci.config import keys
from rocm_ci.errors import UsageError
from rocm_ci.plan import DEFAULT_RULES
from rocm_ci.settings import values
from rocm_ci.settings.shapes import Layers, Node, Section
from rocm_ci.settings.values import quoted


class Input(NamedTuple):
    parse: Callable[[str], Any]
    placeholder: str
    description: str


def _input(
    placeholder: str, description: str, parse: Callable[[str], Any] = values.parse_line, empty: object = ""
) -> Any:
    return field(default=empty, metadata={"input": Input(parse, placeholder, description)})


def _count(description: str, most: int) -> Any:
    """A count, where 0 is None: GitHub gives 0 for a number that the workflow left out."""
    return _input("N", description, lambda text: values.parse_count(text, 0, most) or None, None)


@dataclass(frozen=True)
class Inputs:
    name: str = _input("NAME", "the call's name, which keeps two calls in one run apart")
    config: str = _input("FILE", "the config (default: .github/rocm-ci.yml, if it exists)")
    runner: tuple[str, ...] = _input("LABELS", "the labels of the runner", values.parse_names, ())
    image: str = _input("IMAGE", "the container image", values.parse_image)
    container_options: str = _input("OPTIONS", "options for the container, in place of the usual ones")
    working_directory: str = _input("DIR", "the folder in which commands run")
    modes: tuple[str, ...] = _input("MODE", "only this mode", values.parse_names, ())
    stages: tuple[str, ...] = _input("STAGE", "only this stage", values.parse_names, ())
    tests: tuple[str, ...] = _input("ID", "only this test, class or file", values.parse_lines, ())
    env: tuple[tuple[str, str], ...] = _input(
        "NAME=VALUE", "a variable for the build and the tests", values.parse_variables, ()
    )
    build: str = _input("SCRIPT", "the command that builds the project", str.strip)
    install: str = _input("SCRIPT", "the command that installs the project", str.strip)
    pytest_args: tuple[str, ...] = _input(
        "ARGS", "arguments added to every pytest stage", values.parse_arguments, ()
    )
    shards: int | None = _count("spread each stage that lists its tests over N runners", values.MAX_JOBS)
    timeout_minutes: int | None = _count("the time limit for a job", values.MAX_MINUTES)
    require_gpus: bool | None = _input(
        "true|false", "fail without GPUs, instead of testing on the CPU", values.parse_boolean, None
    )

    @classmethod
    def from_strings(cls, strings: Mapping[str, object]) -> "Inputs":
        """Parses inputs by kebab-case name. Those that do not shape the plan are passed over."""
        given = {}
        for name, known in INPUTS.items():
            text = "" if strings.get(name) is None else str(strings[name])
            try:
                if text.strip():
                    given[name.replace("-", "_")] = known.parse(text)
            except ValueError as error:
                raise UsageError(f"input {name}: {error}") from None
        return cls(**given)

    def flags(self) -> tuple[str, ...]:
        """Those that change how a test runs, as flags. Those that choose tests or runners are left out."""
        given = [
            ("config", self.config),
            ("working-directory", self.working_directory),
            *(("env", _assignment(name, value)) for name, value in self.env),
            ("build", self.build),
            ("install", self.install),
            ("pytest-args", shlex.join(self.pytest_args)),
            ("require-gpus", "" if self.require_gpus is None else json.dumps(self.require_gpus)),
        ]
        return tuple(f"--{name}={value}" for name, value in given if value)


def _assignment(name: str, value: str) -> str:
    """Text from which `parse_variables` gets this very value."""
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" and value[0] not in value[1:-1]:
        other = "'" if value[0] == '"' else '"'
        value = f"{other}{value}{other}"
    return f"{name}={value}" if "\n" not in value and value == value.strip() else json.dumps({name: value})


INPUTS: dict[str, Input] = {one.name.replace("_", "-"): one.metadata["input"] for one in fields(Inputs)}


DEFAULT_CONFIG = Path(".github/rocm-ci.yml")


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
    from rocm_ci.settings import yamlfile  # YAML is slow to import, and `rocm-ci test` needs none.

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
    from rocm_ci.settings import yamlfile  # YAML is slow to import, and `rocm-ci test` needs none.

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
