"""Finds the run that `rerun-of` names, and checks what its artifact says against GitHub's own record."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_ci.errors import UsageError
from rocm_ci.github import archives, artifacts
from rocm_ci.github.api import Api, ApiError
from rocm_ci.github.record import RECORD_FILE, RunRecord, Subject
from rocm_ci.github.step import PRIVILEGED_EVENTS, Step, dig

RERUN_INSTEAD = 'Use "Re-run failed jobs" on that run: it also runs only what is not green.'


@dataclass(frozen=True)
class EarlierRun:
    id: int
    record: RunRecord
    results: Path  # Its merged result folder.
    inbox: Path  # Its plan's artifact and its wheels, laid out as its own jobs saw them.

    @classmethod
    def downloaded(cls, step: Step, run_id: int) -> "EarlierRun | None":
        folder = step.home / "earlier"
        if not folder.exists():
            return None
        record = RunRecord.parse((folder / "results" / RECORD_FILE).read_bytes())
        return cls(run_id, record, folder / "results", folder / "inbox")


def run_id_in(text: str) -> int:
    """The id of a run, from its number or its address."""
    found = re.fullmatch(r"(?:https?://\S+/actions/runs/)?([0-9]{1,19})(?:[/?#]\S*)?", text)
    if not found:
        raise UsageError(f"rerun-of is {text!r}. Give the number after /actions/runs/ in the run's address.")
    return int(found[1])


def download(step: Step, api: Api, name: str, run_id: int) -> EarlierRun:
    if step.event_name != "workflow_dispatch":
        raise UsageError(
            f"rerun-of is for `workflow_dispatch`, and this is `{step.event_name}`. Leave it empty."
        )
    run = _own_run(api, run_id, step.repository)
    if run["status"] != "completed":
        raise UsageError(f"Run {run_id} has not finished. Wait for it, or cancel it.")
    listed = archives.list_artifacts(api, run_id)
    report = artifacts.newest(listed, artifacts.report_stem(name))
    if report is None:
        raise UsageError(
            f"Run {run_id} has no report of `{name}`: its artifacts have expired or were deleted, "
            "or it made no such call. Start a new run."
        )
    results = step.home / "earlier/results"
    archives.unpack(api, listed[report], results)
    earlier = (results / RECORD_FILE).is_file() and EarlierRun.downloaded(step, run_id)
    if not earlier:
        raise UsageError(f"Run {run_id} failed before it had a plan, so it tested nothing. Start a new run.")
    subject = earlier.record.subject
    origin = run
    if run["event"] == "workflow_dispatch" and subject.origin != run_id:  # It was a rerun itself.
        origin = _own_run(api, subject.origin, step.repository)
    _check_subject(api, subject, origin)
    # A shard that runs afresh must split the tests by the history that its siblings had.
    if handover := listed.get(f"{artifacts.plan_stem(name)}{earlier.record.attempt}"):
        archives.unpack(api, handover, earlier.inbox)
    return earlier


def download_wheels(api: Api, earlier: EarlierRun, key: str) -> Path | None:
    """The folder of one wheel-building job, which that run made or was itself handed."""
    name, since = earlier.record.name, earlier.record.attempt
    stem = artifacts.wheels_stem(name, key)
    if not artifacts.newest_folder(earlier.inbox, stem):
        listed = archives.list_artifacts(api, earlier.id)
        carried = artifacts.carried_wheels_stem(name)
        if found := artifacts.newest(listed, stem, since) or artifacts.newest(listed, carried, since):
            archives.unpack(api, listed[found], earlier.inbox)
    return artifacts.newest_folder(earlier.inbox, stem)


def _own_run(api: Api, run_id: int, repository: str) -> Any:
    try:
        run = api.get(f"actions/runs/{run_id}")
    except ApiError as error:
        if not error.denied:
            raise
        raise UsageError(
            f"Run {run_id} cannot be read. Check its number, and grant the calling job `actions: read`."
        ) from error
    source = dig(run, "head_repository", "full_name") or ""
    if source.lower() != repository.lower() or run["event"] in PRIVILEGED_EVENTS:
        raise UsageError(
            f"Run {run_id} is a fork's, and a dispatch would hand its code your secrets. {RERUN_INSTEAD}"
        )
    return run


def _check_subject(api: Api, subject: Subject, run: Any) -> None:
    """Checks the recorded commit with GitHub, since that run's tests could have rewritten its artifact."""
    sound = subject.origin == run["id"] and subject.head == run["head_sha"]
    if sound and subject.commit != subject.head:
        parents = [parent["sha"] for parent in api.get(f"git/commits/{subject.commit}")["parents"]]
        sound = run["event"].startswith("pull_request") and len(parents) == 2 and subject.head in parents
    if not sound:
        raise UsageError(
            f"Run {run['id']} is said to have tested {subject.commit}, which is neither its head "
            f"{run['head_sha']} nor a merge of that head. Start a new run."
        )
