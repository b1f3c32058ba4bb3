"""Posts for a run that could not: a fork's, or Dependabot's.

The commit and the verdict come from GitHub's record of the run. Its artifact supplies only words.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from rocm_ci.errors import FatalError, UsageError
from rocm_ci.github import artifacts
from rocm_ci.github.api import Api, Artifact, job_logs, list_artifacts, read_members
from rocm_ci.github.artifacts import RECORD_FILE, RunRecord
from rocm_ci.github.log import annotate
from rocm_ci.github.posting import SELECTED, Poster, State, optional
from rocm_ci.github.step import CallInputs, Step, dig
from rocm_ci.report.comment import Links
from rocm_ci.text import one_line, printable

WORDS_FILE = "causes.txt"
WORDS_LIMIT = 12_000


def publish(step: Step) -> None:
    api, name, workflow = Api.of(step), CallInputs(dict(step.inputs)).name, step.input("workflow")
    run_id = dig(step.event, "workflow_run", "id")
    if step.event_name != "workflow_run" or not run_id:
        raise UsageError(
            f"publish is for `workflow_run`, and this is `{step.event_name}`. Change the trigger."
        )
    with optional(f"the verdict of run {run_id}", "actions: read"):
        run = api.get(f"actions/runs/{int(run_id)}")
        # The trigger matches workflows by name, and a fork can give any file that name.
        expected = workflow if "/" in workflow else f".github/workflows/{workflow}"
        if _file_of(run) != expected:
            raise UsageError(
                f"Run {run['id']} is of {json.dumps(run['path'])}, not of {expected}, so nothing is posted. "
                "If that file does call rocm-ci, name it in the input `workflow`."
            )
        with optional(f"the status rocm-ci/{name}", "statuses: write"):
            _publish_run(step, api, name, run)


def _file_of(run: Any) -> str:
    return str(run["path"]).partition("@")[0]


def _poster(step: Step, api: Api, name: str, run: Any, skipped: Collection[int]) -> Poster:
    url = step.run_url(run["id"], run["run_attempt"], run["id"], _file_of(run))
    return Poster(api, name, run["head_sha"], url, skipped)


def _publish_run(step: Step, api: Api, name: str, run: Any, skipped: Collection[int] = ()) -> None:
    poster = _poster(step, api, name, run, skipped)
    if run["event"] != "pull_request" or poster.has_concluded():
        annotate("notice", f"Run {run['id']} is no pull request's, or its verdict is posted already.")
        return
    if run["status"] != "completed" or run["conclusion"] == "action_required":
        waits = run["conclusion"] == "action_required"
        poster.status("pending", "Waiting for a maintainer to approve the run" if waits else "Running")
        # If it was skipped meanwhile, the job that publishes its end may have missed this "pending".
        run = api.get(f"actions/runs/{run['id']}")
        if skipped and not waits and run["status"] == "completed":  # That job may have been held back too.
            _publish_run(step, api, name, run, skipped)
            return
    elif run["conclusion"] != "skipped":
        _post_verdict(poster, run)
    if run["conclusion"] == "skipped":
        annotate("notice", f"Run {run['id']} was skipped, so it has no verdict to post.")
        if poster.shows_pending():
            _withdraw(step, api, name, run, {*skipped, run["id"]})


def _withdraw(step: Step, api: Api, name: str, run: Any, skipped: set[int]) -> None:
    """Leaves the commit as if the run had never been: its "pending" covered or held back others' words."""
    runs = list(api.pages(f"actions/runs?head_sha={run['head_sha']}", "workflow_runs"))
    skipped = skipped | {other["id"] for other in runs if other["conclusion"] == "skipped"}
    _poster(step, api, name, run, skipped).restore()
    alike = [other for other in runs if (_file_of(other), other["event"]) == (_file_of(run), run["event"])]
    if left := [other for other in alike if other["id"] not in skipped]:
        _publish_run(step, api, name, max(left, key=lambda other: other["id"]), skipped)


def _post_verdict(poster: Poster, run: Any) -> None:
    listed = list_artifacts(poster.api, run["id"])
    report = artifacts.newest(listed, artifacts.report_stem(poster.name))
    try:
        files = read_members(poster.api, listed[report], WORDS_FILE, RECORD_FILE) if report else {}
    except FatalError as error:
        annotate("warning", f"The comment lacks the causes. {error}")
        files = {}
    selected = False
    with suppress(UsageError):  # A sound record is safe to believe: it can only weaken a verdict.
        selected = RunRecord.parse(files.get(RECORD_FILE, b"")).narrowed
    state: State
    if run["conclusion"] == "failure":
        state, verdict = "failure", "Red: the run failed"
    elif run["conclusion"] != "success":
        state, verdict = "error", f"Red: the run ended as {one_line(str(run['conclusion']), 40)}"
    elif report is None:  # A run in which the call was skipped succeeds too.
        state, verdict = "error", "Red: the run delivered no report"
    else:
        state, verdict = "success", "Green: the run passed"
    if not selected:
        poster.status(state, verdict)
    else:  # It posts a status only to end its own "pending".
        verdict += ", with only selected tests"
        if poster.shows_pending():
            replace(poster, url=poster.url + SELECTED, skipped={*poster.skipped, run["id"]}).status(
                state, verdict
            )
    words = f"{_quoted(files.get(WORDS_FILE, b''))}\n{_links(poster, run, listed, state).paragraph()}"
    with optional("its comment", "pull-requests: write"):
        for number in _pull_requests(poster.api, run):
            poster.comment(number, f"## {poster.context}: {verdict}\n{words}", replaces_own=not selected)


def _links(poster: Poster, run: Any, listed: Mapping[str, Artifact], state: State) -> Links:
    """They come from GitHub's record of the run, and never from what the run wrote."""
    address = poster.url.partition("/attempts/")[0]
    page = artifacts.newest((name.removesuffix(".html") for name in listed), artifacts.page_stem(poster.name))
    found = listed.get(f"{page}.html")
    jobs = job_logs(poster.api, run["id"]) if state != "success" else {}
    return Links(
        f"{address}/artifacts/{found.id}" if found else f"{address}#artifacts",
        {
            name: job["html_url"]
            for name, job in jobs.items()
            if job["conclusion"] == "failure" and name != "report"
        },
        'To run only what is not green, ask a maintainer to choose "Re-run failed jobs".'
        * (state != "success"),
    )


def _pull_requests(api: Api, run: Any) -> list[int]:
    """The open pull requests whose head the run tested. The run's own list is empty for a fork."""
    source, branch = dig(run, "head_repository", "full_name"), run.get("head_branch")
    if not source or not branch:  # The fork was deleted.
        return []
    query = urlencode({"state": "open", "head": f"{source.partition('/')[0]}:{branch}"})
    return [
        pull["number"]
        for pull in api.pages(f"pulls?{query}")
        if (dig(pull, "head", "repo", "full_name"), pull["head"]["sha"]) == (source, run["head_sha"])
    ]


def _quoted(text: bytes) -> str:
    """Puts a stranger's text in a code block, where it can hold no link, mention or verdict of ours."""
    words = re.sub("`{3,}", "``", printable(text.decode(errors="replace"))[:WORDS_LIMIT]).rstrip()
    return f"\nAs the run tells it:\n```text\n{words}\n```" if words else ""
