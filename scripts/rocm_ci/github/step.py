"""What the runner gives one step: the call's inputs, the event, a private folder, and files for answers."""

import json
import os
import secrets
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from rocm_ci.config.conditions import PROPOSING_EVENTS
from rocm_ci.config.source import INPUTS, Inputs
from rocm_ci.errors import UsageError
from rocm_ci.plan import DEFAULT_NAME
from rocm_ci.settings import yamlfile
from rocm_ci.settings.shapes import Node

NAMES = (*INPUTS, "control-runner", "registry-username", "rerun-of", "red-branch-issue")
# These run with a write token and secrets on behalf of a stranger's pull request.
PRIVILEGED_EVENTS = ("pull_request_target", "workflow_run")


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise UsageError(f"${name} is not set. `rocm-ci github` is for rocm-ci's actions; use `rocm-ci run`.")
    return os.environ[name]


def dig(data: Any, *keys: str) -> Any:
    """A value deep in GitHub's JSON, or None."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


@dataclass(frozen=True)
class Step:
    inputs: dict[str, str]
    event_name: str
    repository: str
    sha: str
    ref: str
    run_id: int
    attempt: int
    workspace: Path
    home: Path  # Made afresh for each job by scripts/bootstrap.py, and removed by the clean step.

    @classmethod
    def current(cls) -> "Step":
        return cls(
            # Taken out, so that the project's commands do not inherit them.
            inputs=json.loads(os.environ.pop("ROCM_CI_INPUTS", "{}")),
            event_name=_variable("GITHUB_EVENT_NAME"),
            repository=_variable("GITHUB_REPOSITORY"),
            sha=_variable("GITHUB_SHA"),
            ref=os.environ.get("GITHUB_REF", ""),
            run_id=int(_variable("GITHUB_RUN_ID")),
            attempt=int(_variable("GITHUB_RUN_ATTEMPT")),
            workspace=Path(_variable("GITHUB_WORKSPACE")),
            home=Path(_variable("ROCM_CI_JOB_HOME")),
        )

    @cached_property
    def event(self) -> dict[str, Any]:
        """The event's payload. It is read only when asked for, since some runners give a container none."""
        try:
            event: dict[str, Any] = json.loads(Path(_variable("GITHUB_EVENT_PATH")).read_bytes())
        except OSError as error:
            raise UsageError(
                f"This step needs the event file {error.filename}: {error.strerror}. "
                "Run it outside a container, as on a `control-runner` that allows that."
            ) from error
        return event

    @property
    def workflow(self) -> str:
        """The file that calls rocm-ci, from the repository's root."""
        return os.environ.get("GITHUB_WORKFLOW_REF", "").partition("@")[0].split("/", 2)[-1]

    @property
    def trusted(self) -> bool:
        """Whether this run tests the default branch, and so may save what later runs restore."""
        default = self.event_name == "push" and dig(self.event, "repository", "default_branch")
        return self.event_name == "schedule" or self.ref == f"refs/heads/{default or ''}"

    @property
    def proposes_change(self) -> bool:
        """Old failures pass only where a change is proposed, so that the branch itself stays honestly red."""
        return self.event_name in PROPOSING_EVENTS

    @property
    def history_branch(self) -> str | None:
        """The branch whose history this run is compared with. None for the default branch."""
        base = dig(self.event, "pull_request", "base", "ref") or dig(self.event, "merge_group", "base_ref")
        on_branch = self.event_name in ("push", "workflow_dispatch") and self.ref.startswith("refs/heads/")
        branch = str(base or (self.ref if on_branch else "")).removeprefix("refs/heads/")
        return None if branch in ("", dig(self.event, "repository", "default_branch")) else branch

    @cached_property
    def entry(self) -> dict[str, Any]:
        """The input `job`: this job's entry of the matrix. Empty without the plan action."""
        entry = None
        with suppress(ValueError):
            entry = json.loads(self.input("job") or "{}")
        if not isinstance(entry, dict) or (self.input("job") and not isinstance(entry.get("id"), str)):
            raise UsageError("`job` is no entry of the plan action's matrix. Pass `toJSON(matrix.job)`.")
        return entry

    @cached_property
    def call(self) -> "CallInputs":
        """The input `settings`: what the calling workflow passed."""
        text, given = self.input("settings") or "{}", None
        with suppress(ValueError):
            given = json.loads(text)  # From `toJSON(inputs)`, whose names GitHub has checked.
        if not isinstance(given, dict):
            nodes = yamlfile.parse(text, "the input `settings`").mapping(NAMES)
            given = {name: _plain(name, node) for name, node in nodes.items()}
        return CallInputs({name: _as_input(name, value) for name, value in given.items()})

    def input(self, name: str) -> str:
        return str(self.inputs.get(name) or "").strip()

    @property
    def inbox(self) -> Path:
        """The folder that artifacts are downloaded into. Each holds folders that bear their own names."""
        return self.home / "inbox"

    @property
    def outbox(self) -> Path:
        return self.home / "outbox"

    @property
    def results(self) -> Path:
        """Holds the folder that a build or test job writes."""
        return self.outbox / "job"

    def concluded(self, folder: Path) -> Path:
        """The marker file that exists once a folder's reports are all written."""
        return self.home / f"concluded-{folder.name}"

    @property
    def started(self) -> float:
        """When the job's first step began."""
        return float((self.home / "started").read_text())

    def run_url(self, run_id: int, attempt: int, origin: int, workflow: str) -> str:
        """A run's address, with its origin and workflow: a status has no other field to say whose it is."""
        url = f"{_variable('GITHUB_SERVER_URL')}/{self.repository}/actions/runs/{run_id}/attempts/{attempt}"
        marks = {"rerun-of": origin != run_id and origin, "workflow": workflow.rpartition("/")[2]}
        return f"{url}?{urlencode({name: value for name, value in marks.items() if value})}".removesuffix("?")

    def refuse_privileged_events(self) -> None:
        if self.event_name in PRIVILEGED_EVENTS:
            raise UsageError(
                f"rocm-ci does not test under `{self.event_name}`, where a fork's code would meet your "
                "secrets. Use `pull_request`, and publish.yml to post the results of forks."
            )


def _append(variable: str, text: str) -> None:
    with Path(_variable(variable)).open("a", encoding="utf-8", errors="replace") as file:
        file.write(text)


def set_outputs(outputs: dict[str, Any]) -> None:
    """Sets the step's outputs. Lists and mappings go as JSON."""
    for name, value in outputs.items():
        text = value if isinstance(value, str | Path) else json.dumps(value, separators=(",", ":"))
        delimiter = secrets.token_hex(16)
        _append("GITHUB_OUTPUT", f"{name}<<{delimiter}\n{text}\n{delimiter}\n")


def add_to_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


@dataclass(frozen=True)
class CallInputs:
    values: dict[str, object]

    def get(self, name: str) -> str:
        return str(self.values.get(name) or "").strip()

    @property
    def name(self) -> str:
        """The call's name. It is readable even when another input is wrong, so that it can be reported."""
        return Inputs.from_strings({"name": self.get("name")}).name or DEFAULT_NAME

    @property
    def inputs(self) -> Inputs:
        return Inputs.from_strings(self.values)


def _plain(name: str, node: Node) -> object:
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
