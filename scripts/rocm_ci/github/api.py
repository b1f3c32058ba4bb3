"""A small client for one repository's part of GitHub's REST API, and for other runs' artifacts."""

import io
import os
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import requests

from rocm_ci import __version__
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.github.step import Step
from rocm_ci.text import one_line

TIMEOUT = 30.0
TRIES = 4
LONGEST_WAIT = 300.0
WRITE_SPACING = 1.0
MAX_PAGES = 50


class ApiError(UnsoundError):
    def __init__(self, message: str, status: int | None = None, denied: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.denied = denied  # The token may not do this. GitHub also says so with a 404.


def _rate_limit_wait(response: requests.Response, tries: int) -> float | None:
    """How long GitHub asks us to wait, or None if this is no rate limit."""
    headers = response.headers
    if response.status_code not in (403, 429):
        return None
    if headers.get("retry-after", "").isdecimal():
        return float(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(float(headers["x-ratelimit-reset"]) - time.time(), 0) + 1
    if response.status_code == 429 or "rate limit" in response.text.lower():
        return 60.0 * 2.0 ** (tries - 1)
    return None


class _Session(requests.Session):
    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        """Drops the token on any change of origin. requests keeps it across some ports and schemes."""
        if urlsplit(prepared_request.url or "")[:2] != urlsplit(response.url)[:2]:
            prepared_request.headers.pop("Authorization", None)


class Api:
    def __init__(self, repository: str, token: str, sleep: Callable[[float], None] = time.sleep) -> None:
        root = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
        self._base = f"{root.rstrip('/')}/repos/{repository}/"
        self._token = token
        self._sleep = sleep
        self._next_write = 0.0
        self._session = _Session()
        self._session.auth = self._authorize  # As `auth`, so that no ~/.netrc takes its place.
        self._session.headers["Accept"] = "application/vnd.github+json"
        self._session.headers["User-Agent"] = f"rocm-ci/{__version__}"

    @classmethod
    def of(cls, step: Step) -> "Api":
        return cls(step.repository, step.input("token"))

    def get(self, path: str) -> Any:
        return self._json(self._request("GET", self._base + path))

    def pages(self, path: str, key: str | None = None) -> Iterator[Any]:
        """The items of a list, which `key` names when GitHub wraps it in an object."""
        url: str | None = f"{self._base}{path}{'&' if '?' in path else '?'}per_page=100"
        for _ in range(MAX_PAGES):
            if url is None:
                return
            if urlsplit(url)[:2] != urlsplit(self._base)[:2]:
                raise ApiError(f"GitHub's next page of {path} is on another host, which gets no token.")
            response = self._request("GET", url)
            yield from self._json(response)[key] if key else self._json(response)
            url = dict(response.links.get("next", {})).get("url")
        if url:
            raise ApiError(f"GitHub's list of {path} has over {MAX_PAGES} pages.")

    def write(self, method: str, path: str, body: dict[str, Any], repeatable: bool = True) -> None:
        """Sends a change. One that is not `repeatable` is never sent again once it may have arrived."""
        if (wait := self._next_write - time.monotonic()) > 0:
            self._sleep(wait)
        self._request(method, self._base + path, body, repeatable)
        self._next_write = time.monotonic() + WRITE_SPACING

    def download(self, path: str, target: Path, limit: int) -> None:
        with self._request("GET", self._base + path, stream=True) as response, target.open("wb") as file:
            try:
                for chunk in response.iter_content(2**16):
                    if file.tell() + len(chunk) > limit:
                        raise ApiError(f"The download of {path} is over the limit of {limit:,} bytes.")
                    file.write(chunk)
            except requests.RequestException as error:
                raise ApiError(f"The download of {path} broke off ({type(error).__name__}).") from error

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _request(
        self, method: str, url: str, body: Any = None, repeatable: bool = True, stream: bool = False
    ) -> requests.Response:
        what = f"{method} {url.removeprefix(self._base)}"
        for tries in range(1, TRIES + 1):
            backoff = 2.0 ** (tries - 1) if repeatable else None
            try:
                response = self._session.request(method, url, json=body, timeout=TIMEOUT, stream=stream)
            except requests.RequestException as cause:
                # Its text may hold the signed address of a download, so only its kind is shown.
                error, wait = ApiError(f"GitHub did not answer {what} ({type(cause).__name__})."), backoff
            else:
                if response.ok:
                    return response
                status, limited = response.status_code, _rate_limit_wait(response, tries)
                message = f"GitHub answered {what} with {status}: {one_line(response.text, 200)}"
                error = ApiError(message, status, denied=limited is None and status in (401, 403, 404))
                wait = backoff if status >= 500 else limited
            if wait is None or wait > LONGEST_WAIT or tries == TRIES:
                break
            self._sleep(wait)
        raise error

    @staticmethod
    def _json(response: requests.Response) -> Any:
        try:
            return response.json()
        except ValueError as error:
            raise ApiError(f"GitHub's answer is not JSON: {one_line(response.text, 200)}") from error


DOWNLOAD_LIMIT = 8 * 2**30
UNPACKED_LIMIT = 16 * 2**30
FILES_LIMIT = 500_000
DIRECTORY_LIMIT = 128 * 2**20  # Of the archive's list of files, which zipfile reads into memory whole.
DEPTH_LIMIT = 32
MEMBER_LIMIT = 2**20  # Of a file that is read into memory.

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError)


@dataclass(frozen=True)
class Artifact:
    """Another run's artifact. Neither its paths nor its sizes are trusted."""

    id: int
    name: str
    expired: bool


def list_artifacts(api: Api, run_id: int) -> dict[str, Artifact]:
    found = api.pages(f"actions/runs/{run_id}/artifacts", "artifacts")
    return {item["name"]: Artifact(int(item["id"]), item["name"], item["expired"]) for item in found}


def job_logs(api: Api, run_id: int) -> dict[str, Any]:
    """The jobs of a run by their names, less the calling job's. Empty without `actions: read`."""
    with suppress(ApiError):
        return {
            job["name"].partition(" / ")[2] or job["name"]: job
            for job in api.pages(f"actions/runs/{run_id}/jobs", "jobs")
        }
    return {}


def unpack(api: Api, artifact: Artifact, target: Path) -> None:
    with _open(api, artifact) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        # zipfile never yields more than a member's stated size, so the stated sizes bound the whole.
        if len(members) > FILES_LIMIT or sum(member.file_size for member in members) > UNPACKED_LIMIT:
            raise _refusal(artifact, f"it unpacks to over {FILES_LIMIT:,} files or {UNPACKED_LIMIT:,} bytes")
        for member in members:
            path = PurePosixPath(member.filename)
            if path.is_absolute() or ".." in path.parts or len(path.parts) > DEPTH_LIMIT:
                raise _refusal(artifact, f"the path {member.filename[:200]!r} is too deep or leads outside")
        for member in members:  # Links become plain files.
            (target / member.filename).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, (target / member.filename).open("wb") as file:
                shutil.copyfileobj(source, file)


def read_members(api: Api, artifact: Artifact, *names: str, limit: int = MEMBER_LIMIT) -> dict[str, bytes]:
    """Reads those of these files that an archive holds, with nothing unpacked."""
    contents = {}
    with _open(api, artifact) as archive:
        for name in set(names).intersection(archive.namelist()):
            if archive.getinfo(name).file_size > limit:
                raise _refusal(artifact, f"its {name} is over {limit:,} bytes")
            with archive.open(name) as member:
                contents[name] = member.read(limit)
    return contents


class _BoundedReads(io.FileIO):
    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > DIRECTORY_LIMIT:
            raise ValueError(f"its list of files is over {DIRECTORY_LIMIT:,} bytes")
        return super().read(size)


def _refusal(artifact: Artifact, reason: str) -> UsageError:
    return UsageError(f"The artifact {artifact.name} is refused: {reason}. Start a new run.")


@contextmanager
def _open(api: Api, artifact: Artifact) -> Iterator[zipfile.ZipFile]:
    expired = UsageError(
        f"The artifact {artifact.name} has expired. Start a new run; to keep artifacts for longer, "
        "raise their retention in the repository's Actions settings."
    )
    if artifact.expired:
        raise expired
    with tempfile.NamedTemporaryFile(suffix=".zip") as file:
        try:
            api.download(f"actions/artifacts/{artifact.id}/zip", Path(file.name), DOWNLOAD_LIMIT)
        except ApiError as error:
            raise (expired if error.status == 410 else error) from None
        try:
            with _BoundedReads(file.name) as source, zipfile.ZipFile(source) as archive:
                # Unlike deflate, bzip2 and LZMA are expanded without a bound on memory.
                if any(member.compress_type > zipfile.ZIP_DEFLATED for member in archive.infolist()):
                    raise _refusal(artifact, "it is not compressed as GitHub compresses")
                yield archive
        except _DAMAGE as error:
            raise _refusal(artifact, f"it cannot be unpacked ({error})") from error
