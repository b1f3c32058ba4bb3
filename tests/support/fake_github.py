"""A loopback stand-in for GitHub's REST API, with its documented limits and errors."""

import io
import json
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlencode, urlsplit

REPOSITORY = "acme/widget"
BRANCH = "fix/a+b&c#1"
TOKEN = "token-of-the-run"
ALL_PERMISSIONS = {"statuses", "pull-requests", "actions", "issues"}
BOT = {"login": "github-actions[bot]", "type": "Bot"}


class Answer(Exception):
    def __init__(self, status, body=None, headers=None):
        self.status, self.body, self.headers = status, body, headers or {}


class Server:
    """Answers with what `respond` returns or raises."""

    def __init__(self, respond):
        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                try:
                    answer = respond(self.command, self.path, self.headers, json.loads(sent or "null"))
                except Answer as raised:
                    answer = raised
                body = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
                self.send_response(answer.status)
                for name, value in {"Content-Length": len(body), **answer.headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST = do_PATCH = handle_any

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # A client may hang up on purpose.
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


class FakeGitHub:
    """A run's artifacts are the folders `store/RUN/NAME`, or the ready-made archives `store/RUN/NAME.zip`."""

    def __init__(self, store):
        self.store = store
        self.permissions = set(ALL_PERMISSIONS)
        self.runs, self.pulls, self.parents = {}, {}, {}
        self.statuses, self.comments, self.requests, self.storage_headers = [], [], [], []
        self.expired, self.jobs = set(), []
        self.issues, self.has_issues = {}, True
        self.before = lambda method, path: None  # A test's hook; it may raise an Answer.
        self._artifacts = []
        self._api, self._storage = Server(self._respond), Server(self._serve_archive)
        self.url = f"{self._api.url}/api/v3"

    def close(self):
        self._api.close()
        self._storage.close()

    def add_run(self, number, head, event="push", source=REPOSITORY, **fields):
        self.runs[number] = {
            "id": number,
            "run_attempt": 1,
            "event": event,
            "status": "completed",
            "conclusion": "failure",
            "path": ".github/workflows/ci.yml",
            "head_sha": head,
            "head_branch": BRANCH,
            "head_repository": {"full_name": source},
            **fields,
        }

    def add_pull(self, number, head, source=REPOSITORY, branch=BRANCH):
        label = f"{source.partition('/')[0]}:{branch}"
        self.pulls[number] = {
            "number": number,
            "head": {"sha": head, "ref": branch, "label": label, "repo": {"full_name": source}},
        }

    def add_issue(self, body, user=BOT, labels=(), **fields):
        number = 100 + len(self.issues)  # Above those of the pull requests.
        labels = [{"name": name} for name in labels]
        self.issues[number] = {
            "number": number,
            "state": "open",
            "body": body,
            "user": user,
            "labels": labels,
        }
        self.issues[number] |= {"author_association": "NONE", **fields}
        return self.issues[number]

    def states(self, sha, context="rocm-ci/unit-tests"):
        return [
            status["state"]
            for status in self.statuses
            if (status["sha"], status["context"]) == (sha, context)
        ]

    def _respond(self, method, target, headers, body):
        url = urlsplit(target)
        path = url.path.removeprefix(f"/api/v3/repos/{REPOSITORY}/")
        self.requests.append((method, path))
        self.before(method, path)
        if not headers.get("User-Agent"):
            raise Answer(403, {"message": "Request forbidden: send a User-Agent"})
        if headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Answer(401, {"message": "Bad credentials"})
        on_issue = (found := re.match(r"issues/(\d+)", path)) and int(found[1]) in self.issues
        commenting = "issues" if on_issue else "pull-requests"
        routes = [
            ("GET", r"issues", None, lambda: self._list_issues(url)),  # As in a public repository.
            ("POST", r"issues", "issues", lambda: self._write_issue(None, body)),
            ("PATCH", r"issues/(\d+)", "issues", lambda number: self._write_issue(int(number), body)),
            ("POST", r"statuses/(\w+)", "statuses", lambda sha: self._add_status(sha, body)),
            ("GET", r"commits/(\w+)/statuses", "statuses", lambda sha: self._page(url, self._statuses(sha))),
            ("GET", r"commits/(\w+)/status", "statuses", lambda sha: self._combined_status(url, sha)),
            ("GET", r"pulls", "pull-requests", lambda: self._list_pulls(url)),
            ("GET", r"pulls/(\d+)", "pull-requests", lambda number: _found(self.pulls.get(int(number)))),
            ("GET", r"issues/(\d+)/comments", "pull-requests", lambda pull: self._page(url, self._of(pull))),
            ("POST", r"issues/(\d+)/comments", commenting, lambda pull: self._add_comment(pull, body)),
            ("PATCH", r"issues/comments/(\d+)", "pull-requests", lambda number: self._edit(number, body)),
            ("GET", r"git/commits/(\w+)", None, self._commit),
            ("GET", r"actions/runs", "actions", lambda: self._list_runs(url)),
            ("GET", r"actions/workflows/([^/]+)/runs", "actions", lambda file: self._list_runs(url, file)),
            ("GET", r"actions/runs/(\d+)", "actions", lambda number: _found(self.runs.get(int(number)))),
            ("GET", r"actions/runs/(\d+)/artifacts", "actions", lambda run: self._list_artifacts(url, run)),
            ("GET", r"actions/runs/(\d+)/jobs", "actions", lambda run: self._page(url, self.jobs, "jobs")),
            ("GET", r"actions/artifacts/(\d+)/zip", "actions", self._redirect),
        ]
        for verb, pattern, permission, handle in routes:
            if verb == method and (found := re.fullmatch(pattern, path)):
                if permission and permission not in self.permissions:
                    raise Answer(403, {"message": "Resource not accessible by integration"})
                return handle(*found.groups())
        raise Answer(404, {"message": "Not Found"})

    def _page(self, url, items, key=None):
        query = _query(url)
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        headers = {}
        if page * size < len(items):
            following = f"{self._api.url}{url.path}?{urlencode({**query, 'page': page + 1})}"
            headers["Link"] = f'<{following}>; rel="next"'
        shown = items[(page - 1) * size : page * size]
        return Answer(200, {"total_count": len(items), key: shown} if key else shown, headers)

    def _statuses(self, sha):
        numbered = [{"id": number, **status} for number, status in enumerate(self.statuses, 1)]
        return [status for status in reversed(numbered) if status["sha"] == sha]

    def _combined_status(self, url, sha):
        """Only the latest of each context, and the oldest of those first."""
        latest = {status["context"].lower(): status for status in reversed(self._statuses(sha))}
        return self._page(url, sorted(latest.values(), key=lambda status: status["id"]), "statuses")

    def _list_pulls(self, url):
        head = _query(url).get("head", "")  # GitHub ignores one that lacks `OWNER:`.
        pulls = [pull for pull in self.pulls.values() if ":" not in head or pull["head"]["label"] == head]
        return self._page(url, pulls)

    def _list_issues(self, url):
        query = _query(url)
        issues = [
            issue
            for issue in reversed(self.issues.values())
            if query.get("state", "open") in ("all", issue["state"])
            and query.get("creator") in (None, issue["user"]["login"])
            and query.get("labels") in (None, *(label["name"] for label in issue["labels"]))
        ]
        return self._page(url, issues)

    def _write_issue(self, number, body):
        if not self.has_issues:
            raise Answer(410, {"message": "Issues are disabled for this repo"})
        _validate(len(body.get("body", "")) <= 65536, "body is too long (maximum is 65536 characters)")
        _validate(len(body.get("title", "")) <= 256, "title is too long (maximum is 256 characters)")
        if number is None:
            return Answer(201, self.add_issue(**body))
        self.issues[number].update(body)
        return Answer(200, self.issues[number])

    def _list_runs(self, url, file=""):
        head, branch = map(_query(url).get, ("head_sha", "branch"))
        runs = [run for _, run in sorted(self.runs.items(), reverse=True) if head in (None, run["head_sha"])]
        runs = [run for run in runs if run["path"].endswith(file) and branch in (None, run["head_branch"])]
        return self._page(url, runs, "workflow_runs")

    def _add_status(self, sha, body):
        description = body.get("description") or ""
        _validate(
            body["state"] in ("error", "failure", "pending", "success"), "state is not included in the list"
        )
        _validate(len(description) <= 140, "description is too long (maximum is 140 characters)")
        _validate(all(ord(letter) <= 0xFFFF for letter in description), "description has 4-byte Unicode")
        _validate(len(self.states(sha, body["context"])) < 1000, "too many statuses for this SHA and context")
        self.statuses.append({**body, "sha": sha})
        return Answer(201, body)

    def _of(self, pull):
        return [comment for comment in self.comments if comment["pull"] == int(pull)]

    def _add_comment(self, pull, body):
        _validate(len(body["body"]) <= 65536, "body is too long (maximum is 65536 characters)")
        self.comments.append({"id": len(self.comments), "pull": int(pull), "user": {"type": "Bot"}, **body})
        return Answer(201, self.comments[-1])

    def _edit(self, number, body):
        _validate(len(body["body"]) <= 65536, "body is too long (maximum is 65536 characters)")
        self.comments[int(number)].update(body)
        return Answer(200, self.comments[int(number)])

    def _commit(self, sha):
        return _found(sha in self.parents and {"parents": [{"sha": parent} for parent in self.parents[sha]]})

    def _list_artifacts(self, url, run):
        paths = sorted((self.store / run).glob("*"))
        self._artifacts += [path for path in paths if path not in self._artifacts]
        names = {path: path.name.removesuffix(".zip") for path in paths}
        listed = [
            {"id": self._artifacts.index(path), "name": name, "expired": name in self.expired}
            for path, name in names.items()
        ]
        return self._page(url, listed, "artifacts")

    def _redirect(self, number):
        if self._artifacts[int(number)].name.removesuffix(".zip") in self.expired:
            raise Answer(410, {"message": "Artifact has expired"})
        return Answer(302, b"", {"Location": f"{self._storage.url}/{number}"})

    def _serve_archive(self, method, target, headers, body):
        self.storage_headers.append(dict(headers))
        if "Authorization" in headers:
            raise Answer(401, b"the storage refuses GitHub's token")
        path = self._artifacts[int(target[1:])]
        if path.is_file():
            return Answer(200, path.read_bytes())
        files = {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}
        return Answer(200, zipped(files))


def _query(url):
    return {name: values[0] for name, values in parse_qs(url.query).items()}


def _found(item):
    if not item:
        raise Answer(404, {"message": "Not Found"})
    return Answer(200, item)


def _validate(condition, message):
    if not condition:
        raise Answer(422, {"message": "Validation Failed", "errors": [message]})
