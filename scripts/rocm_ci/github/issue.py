"""Keeps one issue for a workflow, a call and a branch that is red. Failing to post never fails a run.

The issue's first line is a hidden comment, which tells whose it is and holds all that it remembers.
"""

import base64
import hashlib
import json
import re
import time
import zlib
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from rocm_ci.errors import UsageError
from rocm_ci.github import api as rest
from rocm_ci.github.api import Api, ApiError
from rocm_ci.github.artifacts import RunRecord
from rocm_ci.github.log import annotate
from rocm_ci.github.step import Step, dig
from rocm_ci.report import issue as text
from rocm_ci.report.model import Report
from rocm_ci.report.open_causes import (
    Branch,
    BranchRun,
    OpenCause,
    after_damage,
    digest,
    ever_smaller,
    updated,
)
from rocm_ci.settings.values import parse_boolean

INPUT = "red-branch-issue"
LABEL = "rocm-ci"
MEMORY_LIMIT = 32_000  # Characters, of the 65,536 that GitHub takes.
MAX_TRIES = 4  # After writes that crossed.
_UNPACKED_LIMIT = 64 * 2**20
_BOT = "github-actions[bot]"
_INSIDERS = ("OWNER", "MEMBER", "COLLABORATOR")
_ISSUES_OFF = "this repository has its issues turned off. Turn them on under Settings, General, Features"


def keep(step: Step, report: Report, record: RunRecord | None, states: Mapping[str, str]) -> None:
    """Brings the issue up to date, if the call asks for one. `states` tells how each matrix of jobs ended."""
    try:
        if not parse_boolean(step.call.get(INPUT) or "false"):
            return None
    except ValueError as error:
        return _has_no_effect(str(error).rstrip("."))
    if step.event_name not in ("push", "schedule") or not step.ref.startswith("refs/heads/"):
        # One call serves pull requests too, so this is worth no annotation.
        return print(f"{INPUT} has no effect here: only a branch's pushes and schedules write its issue.")
    if not record and "plan" not in states:
        return _has_no_effect("the report action needs the plan action's `record`. Pass it")
    if record and record.narrowed:
        return _has_no_effect("this run has only selected tests. Choose them with `when`, not with inputs")
    if dig(step.event, "repository", "has_issues") is False:
        return _has_no_effect(_ISSUES_OFF)
    try:
        _Issue(step, _run(step, report, record, states)).settle()
    except ApiError as error:
        if error.status == 410:
            _has_no_effect(_ISSUES_OFF)
        elif error.denied:
            _has_no_effect("the token lacks `issues: write`. Grant it in the calling job")
        else:
            annotate("warning", f"rocm-ci could not write the branch's issue. {error}")
    except UsageError as error:  # The plan has failed for it too.
        _has_no_effect(str(error).rstrip("."))


def _has_no_effect(why: str) -> None:
    annotate("warning", f"{INPUT} has no effect: {why}.")


def _run(step: Step, report: Report, record: RunRecord | None, states: Mapping[str, str]) -> BranchRun:
    jobs = record.jobs if record else ()
    choosing = ("config", "working-directory", "modes", "stages", "env", "build", "install", "pytest-args")
    return BranchRun(
        report,
        step.run_id,
        step.attempt,
        step.sha,
        f"{step.event_name} {step.event.get('schedule', '')}".strip(),  # Each schedule may pass other inputs.
        frozenset((job.id.mode, stage) for job in jobs for stage in job.id.stages) if record else None,
        frozenset((one.mode, one.stage) for one in (record.left_out if record else ())),
        digest(*map(step.call.get, choosing)),
        all_modes=step.event_name == "schedule" or not step.call.get("modes"),
        # A newer push cancels an older one. A nightly is cancelled when it hangs, or finds no runner.
        cancelled=step.event_name == "push" and "cancelled" in states.values(),
    )


def pack(branch: Branch) -> str:
    return base64.b64encode(zlib.compress(json.dumps(msgspec.to_builtins(branch)).encode(), 9)).decode()


def unpack(body: str) -> Branch | None:
    """What an issue remembers. None if that is damaged."""
    try:
        packed = base64.b64decode(body.split(maxsplit=4)[3], validate=True)
        return msgspec.convert(json.loads(zlib.decompressobj().decompress(packed, _UNPACKED_LIMIT)), Branch)
    except (ValueError, IndexError, RecursionError, zlib.error):
        return None


class _Issue:
    """Speaks for one run."""

    def __init__(self, step: Step, run: BranchRun) -> None:
        self._step, self._run, self._api = step, run, Api.of(step)
        self._branch, workflow = step.ref.removeprefix("refs/heads/"), PurePosixPath(step.workflow).name
        whose = hashlib.sha256(json.dumps([workflow, step.call.name, self._branch]).encode()).hexdigest()
        self._marker = f"<!-- rocm-ci-red-branch {whose[:24]} "
        parts = (self._branch, ", ".join(filter(None, [workflow, step.call.name])))
        self._title = "{} is red ({})".format(*(re.sub(r"[^\w ,./+-]", "-", one)[:110] for one in parts))
        self._has_told = False

    def settle(self) -> None:
        """GitHub has no conditional write, so it looks again, and repeats a write that was covered."""
        me = self._run.id, self._run.attempt
        for tries in range(MAX_TRIES):
            first, *doubles = self._find() or [None]
            for double in doubles:
                if (known := unpack(double["body"])) and known.writers == [me]:
                    fields = {"body": f"The same as #{dig(first, 'number')}.", "state_reason": "duplicate"}
                    self._api.write("PATCH", f"issues/{double['number']}", {**fields, "state": "closed"})
            known = unpack(first["body"]) if first else Branch()
            if (tries and not first) or (known and me in known.writers) or not self._write(first, known):
                return
            time.sleep(2 * rest.WRITE_SPACING)

    def _find(self) -> list[Any]:
        """Our issues, oldest first. Someone may have taken the label off."""
        for query in ({"labels": LABEL, "state": "all"}, {"creator": _BOT, "state": "open"}):
            if ours := list(filter(self._is_ours, self._api.pages(f"issues?{urlencode(query)}"))):
                return sorted(ours, key=lambda issue: issue["number"])
        return []

    def _is_ours(self, issue: Any) -> bool:
        """Anyone can open an issue with our marker, and an issue template can give it our label."""
        has_rights = dig(issue, "user", "type") == "Bot" or issue.get("author_association") in _INSIDERS
        return has_rights and "pull_request" not in issue and (issue["body"] or "").startswith(self._marker)

    def _write(self, issue: Any, known: Branch | None) -> bool:
        is_open = bool(issue) and issue["state"] == "open"
        before = (known or after_damage(self._run)) if is_open else replace(known or Branch(), causes=[])
        after, new = updated(before, self._run)
        if not issue and not after.causes:
            return False
        for smaller in ever_smaller(after):
            if len(memory := pack(smaller)) <= MEMORY_LIMIT:
                break
        shown = text.body(smaller, self._branch, self._address, time.time())
        fields: dict[str, Any] = {"body": f"{self._marker}{memory} -->\n{shown}"}
        if not issue:
            self._api.write("POST", "issues", {**fields, "title": self._title, "labels": [LABEL]}, False)
            self._has_told = True
            return True
        if is_open != bool(after.causes):
            fields["state"], fields["state_reason"] = (
                ("closed", "completed") if is_open else ("open", "reopened")
            )
        # The comment goes first: were it to fail after the edit, its causes would never be new again.
        if new and not self._has_told and not issue.get("locked"):
            self._comment(issue["number"], new)
        self._api.write("PATCH", f"issues/{issue['number']}", fields)
        return True

    def _comment(self, number: int, new: list[OpenCause]) -> None:
        body = text.news(new, self._branch, self._address, time.time())
        self._api.write("POST", f"issues/{number}/comments", {"body": body}, repeatable=False)
        self._has_told = True

    def _address(self, run: int) -> str:
        return self._step.run_url(run, 1, run, "").removesuffix("/attempts/1")
