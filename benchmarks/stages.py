"""Times the plan and the report of a pipeline like examples/many-stages, with 240 jobs.

    python benchmarks/stages.py

The repository has 5,000 files, and each stage has three patterns and 200 tests. The workflow's own steps
run, each in a process of its own, against the tests' stand-in for GitHub.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from rocm_ci.config.matrix import load_matrix
from rocm_ci.config.source import Inputs
from rocm_ci.github.artifacts import RunRecord
from rocm_ci.journal.records import Attempt, Execution, GpuTime, StageStart
from rocm_ci.journal.writer import Journal, new_token
from support.fake_github import FakeGitHub
from support.project import Project
from support.repositories import commit
from support.steps import Run

STAGES, TESTS, FILES = 240, 200, 5_000


def timed(label: str, run: Run, step: str, **inputs: str) -> dict[str, str]:
    env = {**os.environ, **run.environment(**inputs), "GITHUB_API_URL": run.github.url}
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "rocm_ci", "github", step], env=env, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{label}: exit {process.returncode}")
    print(f"{label}: {time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1024:.0f} MB", flush=True)
    found = re.findall(r"(?ms)^(\S+)<<(\w+)\n(.*?)\n\2$", (run.home / "output").read_text())
    return {name: value for name, _, value in found}


def play(label: str, run: Run) -> None:
    run.new_job()
    outputs = timed(f"plan of {label}", run, "plan")
    run.upload(outputs["artifact"], outputs["path"])
    run.new_job()
    run.download(outputs["artifact"])
    for job in load_matrix(Inputs()).without(RunRecord.parse(outputs["record"]).left_out).jobs:
        identity = job.plan.job_id()
        (folder := run.home / "inbox" / identity.artifact).mkdir()
        execution = Execution(
            identity, new_token(identity.mode), commit=run.sha, plan=job.plan, arch="gfx942"
        )
        execution.serial, execution.mode_stages = run.number, job.plan.mode_stages
        journal = Journal(folder, execution)
        with journal.stage(StageStart(identity.stages[0])):
            for number in range(TESTS):
                journal.attempt((f"tests/{identity.stages[0]}.py::test_{number}", 0), Attempt("passed", 3.0))
            journal.write(GpuTime({"tests": 3.0 * TESTS}))
        journal.end()
    timed(f"report of {label}", run, "report", record=outputs["record"], job_results="plan=success")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        project, github = Project(Path(scratch, "project")), FakeGitHub(Path(scratch, "store"))
        os.chdir(project.path)
        stages = {
            f"part{n}": {
                "pytest": f"tests/part{n}.py",
                "own-job": True,
                "paths": [f"engine/part{n}/**", f"engine/part{n // 2}/**/*.py", f"tests/part{n}.py"],
            }
            for n in range(STAGES)
        }
        config = {"modes": "py3.12", "max-parallel": 32, "ignore-paths": "**/*.md", "stages": stages}
        code = [f"engine/part{n % STAGES}/file{n}.py" for n in range(FILES - STAGES)]
        files = dict.fromkeys([*code, "README.md", *(stage["pytest"] for stage in stages.values())], "")
        files[".gitignore"] = ".rocm-ci-history"
        base = commit(project, {**files, ".github/rocm-ci.yml": json.dumps(config, indent=1)})
        push = Run(project, github, None, None)
        push.sha = base
        play(f"a push, with {STAGES} jobs", push)
        head = commit(project, dict.fromkeys(code[:10], "changed"))
        github.add_pull(7, head)
        pull = {"number": 7, "head": {"sha": head}, "base": {"sha": base}}
        change = Run(project, github, None, None, 2, "pull_request", {"pull_request": pull})
        change.sha, change.ref = head, "refs/pull/7/merge"
        play("a pull request that needs 20 of them", change)
        print(github.comments[0]["body"])
        github.close()


if __name__ == "__main__":
    main()
