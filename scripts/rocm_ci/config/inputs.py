"""The workflow inputs that shape the plan. Each is also a flag, and each is empty by default."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rocm_ci.config import values
from rocm_ci.errors import UsageError


class Input(NamedTuple):
    parse: Callable[[str], Any]
    placeholder: str
    description: str


def _line(text: str) -> str:
    return " ".join(text.strip().split("\n"))


def _count_or_none(most: int) -> Callable[[str], int | None]:
    """Parses a count, where 0 is None: GitHub gives 0 for a number that the caller left out."""
    return lambda text: values.parse_count(text, 0, most) or None


INPUTS = {
    "name": Input(_line, "NAME", "the call's name, which keeps two calls in one run apart"),
    "config": Input(_line, "FILE", "the config (default: .github/rocm-ci.yml, if it exists)"),
    "runner": Input(values.parse_names, "LABELS", "the labels of the runner"),
    "image": Input(values.parse_image, "IMAGE", "the container image"),
    "container-options": Input(_line, "OPTIONS", "options for the container, in place of the usual ones"),
    "working-directory": Input(_line, "DIR", "the folder in which commands run"),
    "modes": Input(values.parse_names, "MODE", "only this mode"),
    "stages": Input(values.parse_names, "STAGE", "only this stage"),
    "tests": Input(values.parse_lines, "ID", "only this test, class or file"),
    "env": Input(values.parse_variables, "NAME=VALUE", "a variable for the build and the tests"),
    "build": Input(str.strip, "SCRIPT", "the command that builds the project"),
    "install": Input(str.strip, "SCRIPT", "the command that installs the project"),
    "pytest-args": Input(values.parse_arguments, "ARGS", "arguments added to every pytest stage"),
    "shards": Input(_count_or_none(values.MAX_JOBS), "N", "spread each pytest stage over N runners"),
    "timeout-minutes": Input(_count_or_none(values.MAX_MINUTES), "N", "the time limit for a job"),
    "require-gpus": Input(
        values.parse_boolean, "true|false", "fail without GPUs, instead of using CPU slots"
    ),
}


@dataclass(frozen=True)
class Inputs:
    name: str = ""
    config: str = ""
    runner: tuple[str, ...] = ()
    image: str = ""
    container_options: str = ""
    working_directory: str = ""
    modes: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    build: str = ""
    install: str = ""
    pytest_args: tuple[str, ...] = ()
    shards: int | None = None
    timeout_minutes: int | None = None
    require_gpus: bool | None = None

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
