"""A caller's repository, and this repository's workflows run on it under act, offline."""

import compileall
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from py_compile import PycInvalidationMode

import yaml

from support import stand_in
from support.fake_github import REPOSITORY, TOKEN
from support.project import ROOT, Project

LABELS = ("ubuntu-latest", "linux-x86-64-4gpu-amd-gfx942", "one-gpu", "cpu")

# The inputs that the real actions declare, of those that we use.
OUTSIDE_ACTIONS = {
    "actions/checkout": ("checkout", ["ref", "fetch-depth", "filter", "persist-credentials"]),
    "actions/upload-artifact": (
        "upload_artifact",
        ["name", "path", "if-no-files-found", "retention-days", "archive"],
    ),
    "actions/download-artifact": (
        "download_artifact",
        ["name", "pattern", "path", "merge-multiple", "run-id", "github-token"],
    ),
    "actions/cache/restore": ("restore", ["path", "key", "restore-keys", "lookup-only"]),
    "actions/cache/save": ("save", ["path", "key"]),
}


@dataclass
class ActRun:
    code: int
    lines: list
    artifacts: Path

    def __repr__(self):
        return f"act exited {self.code}\n{self.log}"

    @property
    def log(self):
        return "\n".join(f"[{line.get('jobID')}] {line['msg'].rstrip()}" for line in self.lines)

    @property
    def summary(self):
        """act logs a summary twice: for the step within an action, and for the job's step that uses it."""
        summaries = (line for line in self.lines if line.get("command") == "summary")
        return "".join(line["content"] for line in summaries if len(line["stepID"]) == 1)

    @property
    def started(self):
        """The titles of the build and test jobs that ran."""
        return {
            line["matrix"]["job"]["title"]
            for line in self.lines
            if line.get("matrix") and "stepResult" in line
        }

    @property
    def report(self):
        return max(self.artifacts.glob("*+report-*"))

    @property
    def results(self):
        assert list(self.artifacts.glob("*+report-*/results.json")), self
        return json.loads((self.report / "results.json").read_text())


class Caller(Project):
    def __init__(self, folder, act, github, bundle):
        super().__init__(folder / "caller")
        self.folder, self.act, self.github = folder, act, github
        self.programs = [Path(sys.executable).parent]
        self.git("init", "--quiet", "--initial-branch=main")
        self.git("remote", "add", "origin", f"https://github.com/{REPOSITORY}")
        self._mappings = [f"org/rocm-ci@v1={bundle}", *_stand_ins(folder / "stand-ins")]

    def git(self, *args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *args], cwd=self.path, text=True).strip()

    def commit(self, files):
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", "Change")
        return self.git("rev-parse", "HEAD")

    def run(self, event="push", payload=None, run=1, attempt=1, env=None, flags=()):
        self.github.store.mkdir(exist_ok=True)
        self.git("bundle", "create", "--quiet", self.github.store / "origin.bundle", "--all")
        self.git("archive", "--output", self.github.store / "origin.tar", "HEAD")
        payload = {"repository": {"default_branch": "main"}, **(payload or {})}
        (self.folder / "event.json").write_text(json.dumps(payload))
        variables = {
            "GITHUB_API_URL": self.github.url,
            "GITHUB_RUN_ID": run,
            "GITHUB_RUN_ATTEMPT": attempt,
            "STAND_IN_STORE": self.github.store,
            "ROCM_CI_TOOL_PYTHON": sys.executable,
            "ROCM_CI_SYSROOT": "4xmi300x",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            **(env or {}),
        }
        command = [
            *(self.act, event, "--json", "--eventpath", self.folder / "event.json", "--pull=false"),
            *("--action-offline-mode", "--container-daemon-socket", "-", "--no-cache-server"),
            *("--artifact-server-addr", "127.0.0.1", "--secret", f"GITHUB_TOKEN={TOKEN}"),
            *(f"--platform={label}=-self-hosted" for label in LABELS),
            *(f"--local-repository={mapping}" for mapping in self._mappings),
            *(f"--env={name}={value}" for name, value in variables.items()),
            *flags,
        ]
        # act would read the user's settings, look for Docker and for updates, and pass our environment on.
        isolated = {
            "HOME": str(self.folder / "home"),
            "PATH": os.pathsep.join([*map(str, self.programs), os.environ["PATH"]]),
            "ACT_DISABLE_VERSION_CHECK": "1",
            "DOCKER_HOST": f"unix://{self.folder}/docker.sock",
        }
        done = subprocess.run(
            command, cwd=self.path, env=isolated, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        lines = [
            json.loads(line) if line.startswith("{") else {"msg": line} for line in done.stdout.splitlines()
        ]
        result = ActRun(done.returncode, lines, self.github.store / str(run))
        print(result)  # pytest shows it whole if the test fails.
        return result


def package_index_variables():
    """How this machine reaches its package index, for the few tests that install from it."""
    wanted = re.compile(r"PIP_|SSL_CERT_|(https?|no)_proxy$", re.IGNORECASE)
    return {name: value for name, value in os.environ.items() if wanted.match(name)}


def make_bundle(folder):
    """act does not know `$/`, so its copy of this repository names the actions in full."""
    for name in (".github", "actions", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in folder.glob(".github/workflows/*.yml"):
        path.write_text(re.sub(r"uses: \$/(\S+)", r"uses: org/rocm-ci/\1@v1", path.read_text()))
    # act copies the bundle for each action, with new dates, and every step would compile it again.
    compileall.compile_dir(
        folder / "scripts", quiet=1, force=True, invalidation_mode=PycInvalidationMode.CHECKED_HASH
    )
    return folder


def _stand_ins(folder):
    workflow = (ROOT / ".github/workflows/unit-tests.yml").read_text()
    for action, pin in set(re.findall(r"uses: (actions/\S+)@(\w+)", workflow)):
        function, inputs = OUTSIDE_ACTIONS[action]
        step = {
            "id": "main",
            "shell": "bash",
            "env": {"INPUTS": "${{ toJSON(inputs) }}"},
            "run": f'python3 -I -S "$GITHUB_ACTION_PATH/stand_in.py" {function}',
        }
        text = {
            "inputs": {name: {"default": ""} for name in inputs},
            "outputs": {
                name: {"value": f"${{{{ steps.main.outputs.{name} }}}}"}
                for name in ("cache-matched-key", "artifact-url")
            },
            "runs": {"using": "composite", "steps": [step]},
        }
        (folder / action).mkdir(parents=True)
        (folder / action / "action.yml").write_text(yaml.safe_dump(text))
        shutil.copy(stand_in.__file__, folder / action)
        repository = "/".join(action.split("/")[:2])
        yield f"{repository}@{pin}={folder / repository}"
