"""The commit status and the pull request's comment. Failing to post never fails a run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from rocm_ci.github.api import Api, ApiError
from rocm_ci.github.log import annotate
from rocm_ci.github.step import dig
from rocm_ci.text import one_line, slug

DESCRIPTION_LIMIT = 140
COMMENT_TEXT_LIMIT = 64_000  # In bytes. GitHub takes 65,536 characters, with our marker and link.

State = Literal["pending", "success", "failure", "error"]

_RUN_URL = re.compile(r"/actions/runs/(\d+)(?:/attempts/(\d+))?(?:\?rerun-of=(\d+))?")


def _rank(text: str | None) -> tuple[int, int, int]:
    """Of the first run that the text links to: older before newer. A rerun's results are its origin's age."""
    found = _RUN_URL.search(text or "")
    return (int(found[3] or found[1]), int(found[1]), int(found[2] or 1)) if found else (0, 0, 0)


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

    @property
    def context(self) -> str:
        return f"rocm-ci/{self.name}"

    def newest_status(self) -> dict[str, Any] | None:
        """The last word of the newest run that has posted. GitHub lists the latest first."""
        ours = (
            status
            for status in self.api.pages(f"commits/{self.head}/statuses")
            if status["context"].lower() == self.context.lower()
        )
        return max(ours, key=lambda status: _rank(status.get("target_url")), default=None)

    def has_concluded(self) -> bool:
        """Whether this run, or a newer one, has posted its verdict."""
        status = self.newest_status()
        return bool(
            status and status["state"] != "pending" and _rank(status.get("target_url")) >= _rank(self.url)
        )

    def status(self, state: State, description: str) -> None:
        with optional(f"the status {self.context}", "statuses: write"):
            if self._newer_status():
                annotate("notice", f"A newer run has posted {self.context}, so this run leaves it alone.")
                return
            # GitHub refuses characters of four bytes in a description.
            description = re.sub("[^\0-\uffff]", "?", one_line(description, DESCRIPTION_LIMIT))
            self._post_status({"state": state, "description": description, "target_url": self.url})
            if newer := self._newer_status():  # It posted between our look and our write.
                self._post_status({key: newer[key] for key in ("state", "description", "target_url")})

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

    def _newer_status(self) -> dict[str, Any] | None:
        status = self.newest_status()
        return status if status and _rank(status.get("target_url")) > _rank(self.url) else None

    def _post_status(self, fields: dict[str, str]) -> None:
        self.api.write("POST", f"statuses/{self.head}", {**fields, "context": self.context})
