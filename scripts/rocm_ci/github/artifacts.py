"""What a call's jobs hand to each other: the plan's record, and artifacts by their names.

A name is a stem and the run's attempt, since GitHub cannot be trusted to replace an artifact. Downloading
drops the name when only one matches, so each artifact but the report holds a folder of its own name.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from rocm_ci.errors import UsageError
from rocm_ci.git import parents_of
from rocm_ci.github.step import Step, dig
from rocm_ci.plan import JobId, LeftOut, artifact_prefix
from rocm_ci.words import slug

RECORD_FILE = "run.json"
REPORT_MODE = "gate"  # Of the executions that hold the report job's own findings.
HISTORY_FILE = "history.json"
# The cache keys on this path, so it must be the same on every runner: relative to the workspace.
HISTORY_CACHE = Path(".rocm-ci-history")
WHEELS_CACHE = Path(".rocm-ci-wheels")
LINEAGE_FILE = "parents.txt"  # In the plan's artifact: the commits before the tested one, nearest first.
_PLAIN_RECORD = 50_000  # Characters.


def job_stem(job: JobId) -> str:
    return job.artifact.removesuffix(str(job.attempt))


def plan_stem(name: str) -> str:
    """Begins the name of the plan's artifact, which holds the history and a rerun's earlier results."""
    return f"{artifact_prefix(name)}plan-"


def handover(inbox: Path, name: str, plan_attempt: int) -> Path:
    """The folder of the plan's artifact."""
    return inbox / f"{plan_stem(name)}{plan_attempt}"


def wheels_stem(name: str, key: str) -> str:
    return f"{artifact_prefix(name)}wheels-{slug(key, 60)}+"


def carried_wheels_stem(name: str) -> str:
    return f"{artifact_prefix(name)}carried-wheels-"


def report_stem(name: str) -> str:
    return f"{artifact_prefix(name)}report-"


def page_stem(name: str) -> str:
    """Begins the name of the report page, which is uploaded by itself. `.html` follows the attempt."""
    return f"{artifact_prefix(name)}page-"


def history_stem(name: str) -> str:
    return f"{artifact_prefix(name)}history-"


def newest(names: Iterable[str], stem: str, since: int = 0) -> str | None:
    endings = (name.removeprefix(stem) for name in names if name.startswith(stem))
    attempt = max(filter(str.isdecimal, endings), key=int, default=None)
    return stem + attempt if attempt and int(attempt) >= since else None


def newest_folder(inbox: Path, stem: str, since: int = 0) -> Path | None:
    name = newest((path.name for path in inbox.glob("*")), stem, since)
    return inbox / name if name else None


def earlier_results(folder: Path, job: JobId) -> Path:
    """Where, in the plan's artifact, a rerun finds the job's results from the run before."""
    return folder / "earlier" / job.planned.artifact


def latest_results(inbox: Path, job: JobId, plan_attempt: int) -> Path | None:
    """A job's results: from its newest attempt in this run, or else from the run that this one reruns."""
    carried = earlier_results(handover(inbox, job.name, plan_attempt), job)
    return newest_folder(inbox, job_stem(job), plan_attempt) or (carried if carried.is_dir() else None)


def wheels_in(folder: Path) -> Path | None:
    """The wheels in a wheel-building job's folder. If the job failed, that is a result folder with none."""
    return folder / "wheels" if any(folder.glob("wheels/*.whl")) else None


# "after" needs a stage of a "test" job. "carried" is not started, since its earlier results stand.
Wave = Literal["test", "after", "carried"]
Commit = Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})\Z")]


@dataclass(frozen=True)
class Subject:
    """What a run tests, and where its verdict belongs."""

    commit: Commit  # For a pull request, the merge commit.
    head: Commit
    pull_request: int | None
    origin: int  # The run whose event chose the commit. Reruns inherit it.
    base: Commit | None = None  # What a pull request or a merge queue is built on.

    @classmethod
    def of_event(cls, step: Step) -> "Subject":
        pull = step.event.get("pull_request")
        head = dig(pull, "head", "sha") or dig(step.event, "merge_group", "head_sha") or step.sha
        # The payload's base of a pull request may be older than what GitHub merged it into.
        parents = parents_of(step.workspace, step.sha) if pull else []
        base = (
            parents[0]
            if parents[1:] == [head]
            else dig(pull, "base", "sha") or dig(step.event, "merge_group", "base_sha")
        )
        return cls(step.sha, head, dig(pull, "number"), step.run_id, base if step.proposes_change else None)


@dataclass(frozen=True)
class PlannedJob:
    id: JobId
    wave: Wave
    allow_failure: bool
    settings: str  # A digest of its plan.
    runner: tuple[str, ...] = ()  # These three are for explain.yml.
    image: str = ""
    options: str = ""


@dataclass(frozen=True)
class RunRecord:
    """What the plan job decided. The report job gets it as an output, and later runs in the report."""

    name: str
    attempt: int  # Of the plan job. "Re-run all jobs" raises it, and so disowns older artifacts.
    subject: Subject
    narrowed: bool
    jobs: tuple[PlannedJob, ...]
    left_out: tuple[LeftOut, ...] = ()
    event: str = ""  # Set if the config can leave out stages, but not for a pull request. Reruns inherit it.

    def speaker(self, workflow: str) -> str:
        """Whose status this run replaces. Another event may run stages that this one lacks."""
        return ", ".join(filter(None, [workflow, self.event]))

    def as_output(self) -> str:
        """The report step gets it in a variable, and Linux refuses one of 128 KiB."""
        text = json.dumps(asdict(self), separators=(",", ":"))
        return text if len(text) < _PLAIN_RECORD else b64encode(zlib.compress(text.encode())).decode()

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def parse(cls, text: str | bytes) -> "RunRecord":
        try:
            is_packed = isinstance(text, str) and not text.startswith("{")
            return msgspec.convert(json.loads(zlib.decompress(b64decode(text)) if is_packed else text), cls)
        except (ValueError, RecursionError, zlib.error) as error:
            message = f"The record of the run's plan is damaged ({error}). Start a new run."
            raise UsageError(message) from error
