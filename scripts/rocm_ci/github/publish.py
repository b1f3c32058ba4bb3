"""Posts for a run that could not: a fork's, or Dependabot's.

The commit and the verdict come from GitHub's record of the run. Its artifact supplies only words.
"""

import json
import re
from typing import Any

from rocm_ci.errors import FatalError, UsageError
from rocm_ci.github import archives, artifacts
from rocm_ci.github.api import Api
from rocm_ci.github.log import annotate
from rocm_ci.github.posting import Poster, State, optional
from rocm_ci.github.record import RECORD_FILE, RunRecord
from rocm_ci.github.settings import Settings
from rocm_ci.github.step import RunAttempt, Step, dig
from rocm_ci.text import one_line, printable

WORDS_FILE = "causes.txt"
WORDS_LIMIT = 12_000


def publish(step: Step) -> None:
    api, name, workflow = Api.of(step), Settings(dict(step.inputs)).name, step.input("workflow")
    run_id = dig(step.event, "workflow_run", "id")
    if step.event_name != "workflow_run" or not run_id:
        raise UsageError(
            f"publish is for `workflow_run`, and this is `{step.event_name}`. Change the trigger."
        )
    with optional(f"the verdict of run {run_id}", "actions: read"):
        _publish_run(step, api, name, workflow, api.get(f"actions/runs/{int(run_id)}"))


def _publish_run(step: Step, api: Api, name: str, workflow: str, run: Any) -> None:
    # The trigger matches workflows by name, and a fork can give any file that name.
    expected = workflow if "/" in workflow else f".github/workflows/{workflow}"
    if run["path"].partition("@")[0] != expected:
        raise UsageError(
            f"Run {run['id']} is of {json.dumps(run['path'])}, not of {expected}, so nothing is posted. "
            "If that file does call rocm-ci, name it in the input `workflow`."
        )
    attempt = RunAttempt(run["id"], run["run_attempt"])
    poster = Poster(api, name, run["head_sha"], step.run_url(attempt, attempt.id))
    with optional(f"the status {poster.context}", "statuses: write"):
        if run["event"] != "pull_request" or poster.has_concluded():
            annotate("notice", f"Run {run['id']} is no pull request's, or its verdict is posted already.")
        elif run["status"] != "completed":
            poster.status("pending", "Running")
        elif run["conclusion"] == "action_required":
            poster.status("pending", "Waiting for a maintainer to approve the run")
        else:
            _post_verdict(poster, run)


def _post_verdict(poster: Poster, run: Any) -> None:
    listed = archives.list_artifacts(poster.api, run["id"])
    report = artifacts.newest(listed, artifacts.report_stem(poster.name))
    files = _read(poster.api, listed[report]) if report else {}
    if _says_narrowed(files.get(RECORD_FILE, b"")):
        annotate("notice", f"Run {run['id']} was narrowed, so nothing is posted for it.")
        return
    state: State
    if run["conclusion"] == "failure":
        state, verdict = "failure", "Red: the run failed"
    elif run["conclusion"] != "success":
        state, verdict = "error", f"Red: the run ended as {one_line(str(run['conclusion']), 40)}"
    elif report is None:  # A run in which the call was skipped succeeds too.
        state, verdict = "error", "Red: the run delivered no report"
    else:
        state, verdict = "success", "Green: the run passed"
    poster.status(state, verdict)
    words = _quoted(files.get(WORDS_FILE, b""))
    with optional("its comment", "pull-requests: write"):
        for pull in poster.api.pages("pulls?state=open"):  # The run's own list is empty for a fork.
            head = pull["head"]
            same_source = dig(head, "repo", "full_name") == dig(run, "head_repository", "full_name")
            if same_source and head["sha"] == poster.head:
                poster.comment(pull["number"], f"## {poster.context}\n\n**{verdict}.**\n{words}")


def _read(api: Api, report: archives.Artifact) -> dict[str, bytes]:
    try:
        return archives.read_members(api, report, WORDS_FILE, RECORD_FILE)
    except FatalError as error:
        annotate("warning", f"The comment lacks the causes. {error}")
        return {}


def _says_narrowed(record: bytes) -> bool:
    """Safe to believe, since it can only withhold a verdict."""
    try:
        return RunRecord.parse(record).narrowed
    except UsageError:
        return False


def _quoted(text: bytes) -> str:
    """In a code block, a stranger's text can hold no link, mention or verdict of ours."""
    words = re.sub("`{3,}", "``", printable(text.decode(errors="replace"))[:WORDS_LIMIT]).rstrip()
    return f"\nAs the run tells it:\n\n```text\n{words}\n```" if words else ""
