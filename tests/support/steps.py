"""Runs the actions' steps in this process, each job with the environment and folders that a runner gives."""

import json
import os
import re
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rocm_ci.cli.main import main
from rocm_ci.journal.records import Attempt, Execution, StageStart
from rocm_ci.journal.writer import Journal, new_token
from rocm_ci.plan import JobId
from support import stand_in
from support.fake_github import REPOSITORY, TOKEN

COMMIT, HEAD = "c" * 40, "a" * 40
PULL_REQUEST = {"pull_request": {"number": 7, "head": {"sha": HEAD}}}

MAKE_WHEEL = r"""
import zipfile
with zipfile.ZipFile("tiny-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("tiny.py", "")
    wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
    wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    wheel.writestr("tiny-1.dist-info/RECORD", "")
"""


@dataclass
class StepResult:
    code: int
    outputs: dict
    log: str
    summary: str

    def json(self, name):
        return json.loads(self.outputs[name])

    @property
    def results(self):
        return json.loads(Path(self.outputs["path"], "results.json").read_text())

    @property
    def problems(self):
        return "\n".join(problem["message"] for problem in self.results["problems"])


class Run:
    """One workflow run. Its artifacts go to the fake GitHub's store."""

    def __init__(
        self, project, github, monkeypatch, capsys, number=1, event="push", payload=None, **settings
    ):
        self.project, self.github, self.monkeypatch, self.capsys = project, github, monkeypatch, capsys
        self.number, self.event, self.payload = number, event, payload or {}
        self.settings = {name.replace("_", "-"): value for name, value in settings.items()}
        self.attempt, self.sha, self.ref = 1, COMMIT, "refs/heads/main"
        self.workflow = None  # Its file's name.

    def new_job(self):
        self.home = Path(tempfile.mkdtemp(dir=self.project.path.parent))
        (self.home / "started").write_text(str(time.time()))
        payload = {"repository": {"default_branch": "main"}, **self.payload}
        (self.home / "event").write_text(json.dumps(payload))

    def environment(self, **inputs):
        inputs = {"settings": json.dumps(self.settings), "token": TOKEN, **inputs}
        return {
            "ROCM_CI_INPUTS": json.dumps({name.replace("_", "-"): value for name, value in inputs.items()}),
            "ROCM_CI_JOB_HOME": str(self.home),
            "GITHUB_ACTIONS": "true",
            "GITHUB_EVENT_NAME": self.event,
            "GITHUB_EVENT_PATH": str(self.home / "event"),
            "GITHUB_OUTPUT": str(self.home / "output"),
            "GITHUB_STEP_SUMMARY": str(self.home / "summary"),
            "GITHUB_REF": self.ref,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_RUN_ID": str(self.number),
            "GITHUB_RUN_ATTEMPT": str(self.attempt),
            "GITHUB_SERVER_URL": "https://github.example",
            "GITHUB_SHA": self.sha,
            "GITHUB_WORKSPACE": str(self.project.path),
            "GITHUB_WORKFLOW_REF": (
                self.workflow and f"{REPOSITORY}/.github/workflows/{self.workflow}@{self.ref}"
            )
            or "",
        }

    def enter(self, **inputs):
        self.monkeypatch.chdir(self.project.path)
        for name, value in self.environment(**inputs).items():
            self.monkeypatch.setenv(name, value)

    def step(self, step, /, **inputs):
        self.enter(**inputs)
        output, summary = self.home / "output", self.home / "summary"
        with output.open("w+") as outputs, summary.open("w+") as summaries:
            self.capsys.readouterr()
            code = main(["github", step])
            found = re.findall(r"^(\S+)<<(\w+)\n(.*?)\n\2$", outputs.read(), re.MULTILINE | re.DOTALL)
            log = "".join(self.capsys.readouterr())
            return StepResult(code, {name: value for name, _, value in found}, log, summaries.read())

    def upload(self, name, path):
        stand_in.upload_artifact(self.github.store, str(self.number), {"name": name, "path": path})

    def download(self, *patterns):
        for pattern in filter(None, patterns):
            inputs = {"pattern": pattern, "path": self.home / "inbox", "merge-multiple": "true"}
            stand_in.download_artifact(self.github.store, str(self.number), inputs)

    def plan(self, **inputs):
        self.new_job()
        self.planned = self.step("plan", **inputs)
        for prefix in ("", "wheels-"):
            if name := self.planned.outputs.get(f"{prefix}artifact"):
                self.upload(name, self.planned.outputs[f"{prefix}path"])
        return self.planned

    @property
    def jobs(self):
        return [msgspec.convert(job["id"], JobId) for job in self.planned.json("record")["jobs"]]

    def titles(self, wave="test"):
        return [entry["title"] for entry in self.planned.json(wave)]

    def begin(self, entry):
        """A build or test job up to its main step, whose inputs it returns."""
        self.new_job()
        self.download(self.planned.outputs["artifact"], entry.get("wheels"), entry.get("results"))
        return {"job": json.dumps(entry)}

    def execute(self, entry, step="run"):
        result = self.step(step, **self.begin(entry))
        finished = self.step("finish")
        self.upload(finished.outputs["artifact"], finished.outputs["path"])
        return result

    def deliver(self, job, outcome="passed", test="test_a.py::test_a", **fields):
        """Results as a test job would have uploaded them, with one test in each stage."""
        job = JobId(job.name, job.mode, job.stages, job.shard, self.attempt)
        folder = self.github.store / str(self.number) / job.artifact / job.artifact
        folder.mkdir(parents=True)
        fields = {"commit": COMMIT, "plan": {"mode": job.mode}, **fields}
        journal = Journal(folder, Execution(job, new_token(job.mode), **fields))
        for stage in job.stages:
            with journal.stage(StageStart(stage)):
                journal.attempt((test, 0), Attempt(outcome, message="ValueError: no"))
        journal.end()
        return folder

    def deliver_all(self, outcome="passed"):
        for job in self.jobs:
            self.deliver(job, outcome)

    def report(self, results="test=success", **inputs):
        self.new_job()
        plan = self.planned.outputs
        self.download(plan.get("artifact"), plan.get("job-artifacts"))
        state = "failure" if self.planned.code else "success"
        result = self.step(
            "report", record=plan.get("record", ""), job_results=f"plan={state} {results}", **inputs
        )
        self.upload(result.outputs["artifact"], result.outputs["path"])
        head = self.payload.get("pull_request", {}).get("head", {}).get("sha", self.sha)
        self.github.add_run(self.number, head, self.event)
        return result

    def lose(self, pattern):
        for artifact in (self.github.store / str(self.number)).glob(pattern):
            shutil.rmtree(artifact)


def without_our_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ROCM_CI_S", "ROCR_", "HIP_", "CUDA_", "PYTEST_ADDOPTS", "RUNNER_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def history_of(test):
    return json.dumps({"format": 1, "stages": [{"mode": "a", "stage": "unit", "tests": {test: [1, "p"]}}]})
