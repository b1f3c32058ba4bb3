"""The commit status and the pull request's comment. Failing to post never fails a run."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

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

_RUN_URL = re.compile(r"/actions/runs/(\d+)(?:/attempts/(\d+))?(?:\?rerun-of=(\d+))?")


def _rank(text: str | None) -> tuple[int, int, int]:
    """Ranks the first run that a text links to, older before newer. A rerun has its origin's age."""
    found = _RUN_URL.search(text or "")
    return (int(found[3] or found[1]), int(found[1]), int(found[2] or 1)) if found else (0, 0, 0)


def _precedence(status: Status) -> tuple[tuple[int, int, int], bool]:
    """Ranks a status. The highest must stand: the newest run's, and its verdict above its own "pending"."""
    return _rank(status.get("target_url")), status["state"] != "pending"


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
    """Speaks for one run of one call, about one commit."""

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
        shown, _ = self._look()
        return bool(shown and shown["state"] != "pending" and _precedence(shown) > (_rank(self.url), False))

    def shows_pending(self) -> bool:
        """Whether the commit shows "pending" for this run, in whichever attempt."""
        shown, _ = self._look()
        return bool(shown and _is_pending_for(shown, [_rank(self.url)[1]]))

    def status(self, state: State, description: str) -> None:
        # GitHub refuses characters of four bytes in a description.
        description = re.sub("[^\0-\uffff]", "?", one_line(description, DESCRIPTION_LIMIT))
        with optional(f"the status {self.context}", "statuses: write"):
            self._offer({"state": state, "description": description, "target_url": self.url})

    def restore(self) -> None:
        """Shows again what the skipped runs have covered, since a status cannot be deleted."""
        if covered := self._highest_since(()):
            self._offer(covered)

    def comment(self, pull_request: int, markdown: str) -> None:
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
            )
            if (existing := next(ours, None)) is None:
                self.api.write("POST", f"issues/{pull_request}/comments", body, repeatable=False)
            elif _rank(existing["body"]) <= _rank(self.url):
                self.api.write("PATCH", f"issues/comments/{existing['id']}", body)

    def _offer(self, status: Status) -> None:
        shown, seen = self._look()
        if shown and self._counts(shown) and _precedence(shown) > _precedence(status):
            who = "This run" if _precedence(shown)[0] == _precedence(status)[0] else "A newer run"
            annotate("notice", f"{who} has posted {self.context} already, so it is left alone.")
            return
        # GitHub has no conditional write, so we put back whatever came between our look and our write.
        for _ in range(1 + MAX_REPAIRS):
            fields = {key: status.get(key) for key in ("state", "description", "target_url")}
            self.api.write("POST", f"statuses/{self.head}", {**fields, "context": self.context})
            highest = self._highest_since(seen)
            if highest is None or _precedence(highest) <= _precedence(status):
                return
            status = highest

    def _look(self) -> tuple[Status | None, set[int]]:
        """Our status as the commit shows it, and the ids of statuses that are known to be there already."""
        seen = set()
        for status in self.api.pages(f"commits/{self.head}/status", "statuses"):
            seen.add(status["id"])
            if self._is_ours(status):
                return status, seen
        return None, seen

    def _highest_since(self, seen: Collection[int]) -> Status | None:
        """Our highest status since those `seen`. The combined status would hide one that was overwritten."""
        statuses = self.api.pages(f"commits/{self.head}/statuses")
        since = takewhile(lambda each: each["id"] not in seen, statuses)
        return max(filter(self._counts, since), key=_precedence, default=None)

    def _is_ours(self, status: Status) -> bool:
        return str(status["context"]).lower() == self.context.lower()

    def _counts(self, status: Status) -> bool:
        return self._is_ours(status) and not _is_pending_for(status, self.skipped)
