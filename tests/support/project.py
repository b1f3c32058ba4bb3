"""A throwaway project, and the real `rocm-ci` command run in it."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "rocm_ci"]

_INHERITED_NOISE = ("PYTEST_", "GITHUB_", "ROCM_CI_", "ROCR_", "HIP_", "CUDA_", "KUBE_", "COVERAGE_")


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str
    folder: Path

    def __repr__(self):
        return f"exit {self.code}\n{self.stdout}\n{self.stderr}"

    @cached_property
    def results(self):
        assert (self.folder / "results.json").exists(), self
        return json.loads((self.folder / "results.json").read_text())

    @property
    def outcomes(self):
        return {test["id"]: test["outcome"] for test in self.results["tests"]}

    @property
    def totals(self):
        """Without the total, and without zeros."""
        return {name: number for name, number in self.results["totals"].items() if number and name != "total"}

    @property
    def red_problems(self):
        return [problem["message"] for problem in self.results["problems"] if problem["red"]]

    @property
    def caveats(self):
        return "\n".join(self.results["caveats"])

    @property
    def blocking(self):
        """The names of the red tests that no rule tolerates."""
        red = (test for test in self.results["tests"] if test["cause"] and not test.get("tolerated"))
        return {test["id"].rpartition("::")[2] for test in red}

    def test(self, ending):
        [found] = [test for test in self.results["tests"] if test["id"].endswith(ending)]
        return found

    def log(self, ending, attempt=-1):
        return (self.folder / self.test(ending)["attempts"][attempt]["log"]).read_text()


class Project:
    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True)

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return self

    def environment(self, env=None):
        """Installed plugins load only when a test asks, by setting PYTEST_DISABLE_PLUGIN_AUTOLOAD to ""."""
        clean = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED_NOISE)}
        clean["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{clean['PATH']}"
        clean["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        return {**clean, **{name: str(value) for name, value in (env or {}).items()}}

    def start(self, *args, env=None, **options):
        return subprocess.Popen(
            [*COMMAND, *map(str, args)],
            cwd=self.path,
            env=self.environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def finish(self, process):
        try:
            stdout, stderr = process.communicate()
        finally:
            process.kill()
        args = process.args
        out = args[args.index("--out") + 1] if "--out" in args else "rocm-ci-results"
        return Run(process.returncode, stdout, stderr, self.path / out)

    def cli(self, *args, env=None, **options):
        return self.finish(self.start(*args, env=env, **options))
