"""The commit status and the pull request's comment. Failing to post never fails a run."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal
from urllib.parse import unquote_plus

from rocm_ci.github.api import Api, ApiError
from rocm_ci.github.log import annotate
from rocm_ci.github.step import dig
from rocm_ci.text import one_line
from rocm_ci.words import slug

DESCRIPTION_LIMIT = 140
COMMENT_TEXT_LIMIT = 64_000  # In bytes. GitHub takes 65,536 characters, with our marker and link.
MAX_REPAIRS = 4  # Of a status, after writes that crossed.

State = Literal["pending", "success", "failure", "error"]
Status = dict[str, Any]

SELECTED = "#selected"  # Ends the address in a verdict on part of the tests, which any other outranks.

_RUN_URL = re.compile(r"/actions/runs/(\d+)(?:/attempts/(\d+))?(?:\?rerun-of=(\d+))?")
_WORKFLOW = re.compile(r"[?&]workflow=([^\s&#]+)")
_WORST_FIRST = ("failure", "error", "pending", "success")
_FIELDS = ("state", "description", "target_url")


def _rank(text: str | None) -> tuple[int, int, int]:
    """Ranks the first run that a text links to, older before newer. A rerun has its origin's age."""
    found = _RUN_URL.search(text or "")
    return (int(found[3] or found[1]), int(found[1]), int(found[2] or 1)) if found else (0, 0, 0)


def _precedence(status: Status) -> tuple[tuple[int, int, int], bool]:
    """Ranks a status. The highest must stand: the newest run's, and its verdict above its own "pending"."""
    url = status.get("target_url") or ""
    return (-1, 0, 0) if url.endswith(SELECTED) else _rank(url), status["state"] != "pending"


def _workflow_in(text: str | None) -> str:
    """The workflow file that an address names. Earlier releases named none."""
    found = _WORKFLOW.search((text or "").partition("\n")[0])
    return unquote_plus(found[1]) if found else ""


def _is_pending_for(status: Status, runs: Collection[int]) -> bool:
    return status["state"] == "pending" and _rank(status.get("target_url"))[1] in runs


@contextmanager
def optional(what: str, permission: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.denied:
            annotate(
                "notice",
                f"rocm-ci did not post {what}: the token lacks `{permission}`. Grant it in the calling job. "
                "A fork's token never has it; publish.yml posts for forks.",
            )
        else:
            annotate("warning", f"rocm-ci could not post {what}. {error}")


@dataclass(frozen=True)
class Poster:
    """Speaks for one run of one call, about one commit.

    Where several workflow files make calls of one name, each gets a status of its own, and the call's
    status shows the worst of them.
    """

    api: Api
    name: str
    head: str
    url: str
    skipped: Collection[int] = ()  # Runs whose "pending" will get no verdict, and so counts for nothing.

    @property
    def context(self) -> str:
        return f"rocm-ci/{self.name}"

    def has_concluded(self) -> bool:
        """Whether this run, or a newer one, has posted its verdict."""
        shown = self._own(self._look()[0])
        return bool(shown and shown["state"] != "pending" and _precedence(shown) > (_rank(self.url), False))

    def shows_pending(self) -> bool:
        """Whether the commit shows "pending" for this run, in whichever attempt."""
        shown = self._own(self._look()[0])
        return bool(shown and _is_pending_for(shown, [_rank(self.url)[1]]))

    def status(self, state: State, description: str) -> None:
        # GitHub refuses characters of four bytes in a description.
        description = re.sub("[^\0-\uffff]", "?", one_line(description, DESCRIPTION_LIMIT))
        with optional(f"the status {self.context}", "statuses: write"):
            self._settle([{"state": state, "description": description, "target_url": self.url}])

    def restore(self) -> None:
        """Shows again what the skipped runs have covered, since a status cannot be deleted."""
        self._settle([])

    def comment(self, pull_request: int, markdown: str, replaces_own: bool = True) -> None:
        marker = f"<!-- rocm-ci {slug(self.name.lower())} "
        text = markdown.encode(errors="replace")[:COMMENT_TEXT_LIMIT].decode(errors="ignore")
        body = {"body": f"{marker}{self.url} -->\n{text}\n\n[The run]({self.url}) of {self.head}"}
        with optional("its comment", "pull-requests: write"):
            if dig(self.api.get(f"pulls/{pull_request}"), "head", "sha") != self.head:
                annotate("notice", "The pull request has moved on, so this run leaves its comment alone.")
                return
            ours = (
                comment
                for comment in self.api.pages(f"issues/{pull_request}/comments")
                if (comment["body"] or "").startswith(marker) and dig(comment, "user", "type") == "Bot"
                if _workflow_in(comment["body"]) in ("", _workflow_in(self.url))
            )
            if (existing := next(ours, None)) is None:
                self.api.write("POST", f"issues/{pull_request}/comments", body, repeatable=False)
            elif (then := _rank(existing["body"])) < _rank(self.url) or (
                replaces_own and then == _rank(self.url)
            ):
                self.api.write("PATCH", f"issues/comments/{existing['id']}", body)

    def _settle(self, offered: list[Status]) -> None:
        """Makes the commit show what all the statuses so far, and the offered one, come to."""
        latest, seen = self._look()
        known = [*(self._since(()) if self.skipped else latest), *offered]
        shown = {status["context"].lower(): status for status in latest}
        if offered and (own := self._own(list(filter(self._counts, known)))) is not offered[0]:
            who = "This run" if own and _precedence(own)[0] == _precedence(offered[0])[0] else "A newer run"
            annotate("notice", f"{who} has posted {self.context} already, so it is left alone.")
        # GitHub has no conditional write, so we put back whatever came between our look and our write.
        for _ in range(1 + MAX_REPAIRS):
            due = {
                context: {key: status.get(key) for key in _FIELDS}
                for context, status in self._wanted(known).items()
                if any(status.get(key) != shown.get(context.lower(), {}).get(key) for key in _FIELDS)
            }
            if not due:
                return
            for context, fields in due.items():
                self.api.write("POST", f"statuses/{self.head}", {**fields, "context": context})
            since = self._since(seen)
            known += since
            shown |= {context.lower(): fields for context, fields in due.items()}
            shown |= {status["context"].lower(): status for status in since}

    def _wanted(self, known: list[Status]) -> dict[str, Status]:
        """What each context should show. The call's own comes last."""
        best = self._best(list(filter(self._counts, known)))
        apart = {f"{self.context} ({workflow})": best[workflow] for workflow in sorted(best) if len(best) > 1}
        worst = min(
            sorted(best), key=lambda workflow: _WORST_FIRST.index(best[workflow]["state"]), default=None
        )
        return {} if worst is None else {**apart, self.context: best[worst]}

    def _best(self, statuses: list[Status]) -> dict[str, Status]:
        """The highest of each workflow. Of equals, the later counts."""
        ranked = sorted(statuses, key=_precedence)
        attempts = dict(_rank(one.get("target_url"))[1:] for one in ranked)
        # An attempt whose plan failed could not say for which event it spoke.
        ranked = [one for one in ranked if _rank(one.get("target_url"))[1:] in attempts.items()]
        return {_workflow_in(one.get("target_url")) or _workflow_in(self.url): one for one in ranked}

    def _own(self, statuses: list[Status]) -> Status | None:
        return self._best(statuses).get(_workflow_in(self.url))

    def _look(self) -> tuple[list[Status], set[int]]:
        """Our statuses as the commit shows them, and the ids of statuses that are known to be there."""
        statuses = list(self.api.pages(f"commits/{self.head}/status", "statuses"))
        return list(filter(self._is_ours, statuses)), {status["id"] for status in statuses}

    def _since(self, seen: Collection[int]) -> list[Status]:
        """Ours since those `seen`, oldest first. The combined status would hide one that was overwritten."""
        statuses = self.api.pages(f"commits/{self.head}/statuses")
        return list(filter(self._is_ours, takewhile(lambda each: each["id"] not in seen, statuses)))[::-1]

    def _is_ours(self, status: Status) -> bool:
        own = (self.context, f"{self.context} ({_workflow_in(status.get('target_url'))})")
        return str(status["context"]).lower() in map(str.lower, own)

    def _counts(self, status: Status) -> bool:
        return not _is_pending_for(status, self.skipped)
