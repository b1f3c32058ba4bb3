"""Carries the history of one workflow and branch from run to run.

Each run of the branch leaves it in an artifact and in the cache. Artifacts last longer and merge queues can
read them, but only with `actions: read`. Runs overlap, so all the copies that can be had are merged.
"""

import re
import shutil
from collections.abc import Iterator
from functools import reduce
from pathlib import Path, PurePosixPath
from urllib.parse import quote, urlencode

from rocm_ci.errors import FatalError
from rocm_ci.github import artifacts
from rocm_ci.github.api import Api, ApiError, list_artifacts, read_members
from rocm_ci.github.artifacts import HISTORY_CACHE, HISTORY_FILE
from rocm_ci.github.log import annotate
from rocm_ci.github.step import Step, dig
from rocm_ci.journal.history import MAX_BYTES, History
from rocm_ci.plan import artifact_prefix
from rocm_ci.words import slug

RUNS_ASKED = 10
_GROWN = "grown-"  # In the key of a history that has earlier runs. One that began afresh never covers it.


def _key_stem(name: str, workflow: str, branch: str | None) -> str:
    """Begins the cache keys of one history, and of no other. Earlier releases' keys have no workflow."""
    parts = [
        f"in+{slug(PurePosixPath(workflow).name)}+" * bool(workflow),
        f"of+{slug(branch)}+" if branch else "",
    ]
    return f"{artifact_prefix(name)}{''.join(parts)}history-"


def cache_keys(step: Step) -> dict[str, str]:
    """The prefix of this history's keys, and the prefixes to restore, best first."""
    name, branch = step.call.name, step.history_branch
    # A dispatch is often on a topic branch, which has no history, and is compared best with the default one.
    stems = [
        stem
        for one in (branch, *[None] * (step.event_name == "workflow_dispatch"))
        for own in [_key_stem(name, step.workflow, one)]
        for stem in (own + _GROWN, own, _key_stem(name, "", one))
    ]
    return {"history-key": stems[1], "history-keys": "\n".join(dict.fromkeys(stems))}


def restored(step: Step) -> History | None:
    """What the cache action has put in the workspace."""
    file = step.workspace / HISTORY_CACHE / HISTORY_FILE
    return (
        History.load(file) if file.is_file() and not (file.is_symlink() or file.parent.is_symlink()) else None
    )


def joined(*copies: History | None) -> History | None:
    """The one that reaches furthest back, with the runs that only the others have."""
    present = [copy for copy in copies if copy]
    sound = sorted((copy for copy in present if not copy.error), key=lambda copy: -len(copy.runs))
    return reduce(History.merged, sound) if sound else next(iter(present), None)


def newest(step: Step, known: History | None = None) -> History | None:
    """The branch's history as of now, from the cache and from the workflow's earlier runs."""
    history = joined(restored(step), known)
    try:
        for run in _runs_of_branch(step):
            if not (history and any(one.serial == run for one in history.runs.values())):
                copy = _left_by(step, run)
                history = joined(copy, history)
                if copy and not any(one.serial for one in copy.runs.values()):
                    break  # An earlier release made it, and so every older one.
    except FatalError as error:
        if not (isinstance(error, ApiError) and error.denied):
            annotate("warning", f"The history comes from the cache alone. {error}")
    return history


def _runs_of_branch(step: Step) -> Iterator[int]:
    """A fork's branch may have the same name, and a dispatch may have tested anything."""
    branch = (
        step.history_branch
        or dig(step.event, "repository", "default_branch")
        or step.ref.removeprefix("refs/heads/")
    )
    if not step.workflow:
        return
    query = urlencode({"branch": branch, "per_page": 100})
    runs = Api.of(step).get(f"actions/workflows/{quote(PurePosixPath(step.workflow).name)}/runs?{query}")
    own = [
        int(run["id"])
        for run in runs["workflow_runs"]
        if run["event"] in ("push", "schedule")
        and (dig(run, "head_repository", "full_name") or "").lower() == step.repository.lower()
        and run["id"] != step.run_id
    ]
    yield from own[:RUNS_ASKED]


def _left_by(step: Step, run: int) -> History | None:
    api, name = Api.of(step), step.call.name
    listed = {key: one for key, one in list_artifacts(api, run).items() if not one.expired}
    # Earlier releases left only a report.
    stems = (artifacts.history_stem(name), artifacts.report_stem(name))
    found = next(filter(None, (artifacts.newest(listed, stem) for stem in stems)), None)
    data = found and read_members(api, listed[found], HISTORY_FILE, limit=MAX_BYTES).get(HISTORY_FILE)
    return History.parse(data, f"the history of run {run}") if data else None


def stage_for_saving(step: Step, own: Path, others: History | None) -> dict[str, str | Path]:
    """Readies a branch's own run's history for the cache and for upload, and returns the step's outputs."""
    if not (step.trusted or (step.event_name == "push" and step.history_branch)) or not own.is_file():
        return {"history-key": ""}
    history, cache, folder = History.load(own), step.workspace / HISTORY_CACHE, step.outbox / "history"
    history = history.merged(others) if others else history
    shutil.rmtree(cache, ignore_errors=True)
    for place in (cache, folder):
        place.mkdir()
        history.save(place / HISTORY_FILE)
    # The cache hands out what was saved last, so a copy that lacks the one it has now must not go there.
    in_cache = re.search(r"-(\d+)-\d+\Z", step.input("newest-history"))
    serials = {run.serial for run in history.runs.values()} | {step.run_id}
    would_erase = (
        in_cache and int(in_cache[1]) not in serials and (int(in_cache[1]) > step.run_id or not others)
    )
    stem = _key_stem(step.call.name, step.workflow, step.history_branch) + _GROWN * (len(history.runs) > 1)
    return {
        "history-key": "" if would_erase else f"{stem}{step.run_id}-{step.attempt}",
        "history-artifact": f"{artifacts.history_stem(step.call.name)}{step.attempt}",
        "history-path": folder,
    }
