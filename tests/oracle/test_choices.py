"""Worlds in which `paths`, `ignore-paths` and `when` leave stages out. What a change can break must run.

Each stage and mode owns some folders, and any of them can be broken by the files that nobody owns.
Most worlds ask only for the choice. A sample goes through git and the workflow's plan and report steps.
"""

import json
import os
import random
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from rocm_ci.config.conditions import Occasion
from rocm_ci.config.matrix import load_matrix
from rocm_ci.config.source import Inputs
from support.fake_github import FakeGitHub
from support.repositories import commit, git
from support.steps import Run, without_our_variables

CONFIG = ".github/rocm-ci.yml"
FOLDERS = ["gemm", "fft", "docs/tables", "comm"]
IGNORED = ["docs/guide.rst", "README.md", "fft/notes.md", "docs/tables/a.py"]
SETTINGS = [".github/known-issues.yml", ".github/workflows/ci.yml"]
FILES = [*(f"{folder}/a.py" for folder in FOLDERS), *IGNORED * 2, "setup.py", *SETTINGS]
TRIGGERS = ["pull_request", "merge_group", "push", "schedule", "label:slow"]
BATCH = 500
WORLDS = int(os.environ.get("ROCM_CI_ORACLE_WORLDS", "10000")) // 10


@dataclass
class World:
    config: dict
    event: str
    labels: list
    changed: list

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)

        def conditions(chance):
            paths = {"paths": [f"{folder}/**" for folder in rng.sample(FOLDERS, rng.randint(1, 2))]}
            when = {"when": rng.sample(TRIGGERS, rng.randint(1, 3))}
            return (paths if rng.random() < chance else {}) | (when if rng.random() < 0.25 else {})

        stages = {}
        for name in "abcd"[: rng.randint(1, 4)]:
            needs = [rng.choice(list(stages))] if stages and rng.random() < 0.3 else []
            owns_job = not any(stages[one]["needs"] for one in needs) and rng.random() < 0.5
            if any(stages[one]["needs"] for one in needs):
                needs = []  # The workflow has two rounds.
            stages[name] = {"run": "x", "needs": needs, "own-job": owns_job, **conditions(0.7)}
        modes = {name: conditions(0.3) for name in ["m", "n"][: rng.randint(1, 2)]}
        config = {"modes": modes, "stages": stages, "ignore-paths": ["docs/**", "**/*.md", ".github/**"]}
        event = rng.choice([*TRIGGERS[:4], "pull_request", "pull_request"])
        labels = rng.sample(["slow", "other"], rng.randint(0, 2)) if event == "pull_request" else []
        return cls(config, event, labels, sorted(set(rng.sample(FILES, rng.randint(1, 3)))))

    def owns(self, part, file):
        return any(file.startswith(pattern.removesuffix("**")) for pattern in part.get("paths", ()))

    def is_due(self, part):
        met = {self.event, *(f"label:{label}" for label in self.labels)}
        return "when" not in part or bool(met & set(part["when"]))

    def hold(self, ran):
        """Holds the modes and stages that ran to what the manual promises."""
        modes, stages = self.config["modes"], self.config["stages"]
        every = {(mode, stage) for mode in modes for stage in stages}
        due = {
            (mode, stage) for mode, stage in every if self.is_due(modes[mode]) and self.is_due(stages[stage])
        }
        needed = {(mode, need) for mode, stage in ran for need in stages[stage]["needs"]}
        assert needed <= ran <= due | needed, self
        parts = [*modes.values(), *stages.values()]
        owned = [file for file in self.changed if any(self.owns(part, file) for part in parts)]
        if self.event in ("push", "schedule") or set(self.changed) - {*owned, *IGNORED}:
            assert due <= ran, self
            return "everything"
        if not owned:
            assert not ran, self
            return "nothing"

        def is_hit(part):
            return any(self.owns(part, file) for file in owned)

        for mode, stage in due:
            both = (modes[mode], stages[stage])
            if all("paths" not in part or is_hit(part) for part in both):
                assert (mode, stage) in ran, self
            elif not any(map(is_hit, both)):
                assert (mode, stage) not in ran - needed, self
            if is_hit(stages[stage]):
                assert stage in {name for _, name in ran}, self
            if is_hit(modes[mode]) and not any(map(is_hit, stages.values())):
                assert (mode, stage) in ran, self
        return "some"


@pytest.mark.parametrize(
    "first",
    [pytest.param(first, marks=[pytest.mark.full] * bool(first)) for first in range(0, WORLDS, BATCH)],
)
def test_simulated_choices(first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".github").mkdir()
    kinds = set()
    for world in map(World.draw, range(first, first + BATCH)):
        Path(CONFIG).write_text(json.dumps(world.config))
        whole = load_matrix(Inputs())
        changed = world.changed if world.event in ("pull_request", "merge_group") else None
        jobs = whole.without(
            whole.conditions.choose(Occasion(world.event, world.labels, changed)).left_out
        ).jobs
        kinds.add(world.hold({(job.plan.mode, stage.name) for job in jobs for stage in job.plan.stages}))
    assert kinds == {"everything", "nothing", "some"}


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= 12)) for n in range(150)])
def test_a_chosen_run_is_the_whole_check(seed, project, tmp_path, monkeypatch, capsys, request):
    world, rng = World.draw(seed), random.Random(seed)
    github = FakeGitHub(tmp_path / "store")
    request.addfinalizer(github.close)
    without_our_variables(monkeypatch)
    monkeypatch.setenv("GITHUB_API_URL", github.url)
    monkeypatch.setattr("rocm_ci.github.api.WRITE_SPACING", 0)
    base = commit(project, {CONFIG: json.dumps(world.config), **{file: f"# {file}" for file in FILES}})
    git(project.path, "update-ref", "refs/remotes/origin/main", base)
    first, *others = world.changed
    git(project.path, "mv", first, "docs/moved")  # Only its old name tells what it can break.
    ahead = commit(project, {})
    head = commit(project, dict.fromkeys(others, "# changed"))
    labels = [{"name": label} for label in world.labels]
    payload = {
        "pull_request": {"number": 7, "head": {"sha": head}, "base": {"sha": base}, "labels": labels},
        "merge_group": {"head_sha": head, "base_sha": ahead, "base_ref": "refs/heads/main"},
    }
    github.add_pull(7, head)
    run = Run(project, github, monkeypatch, capsys, 1, world.event, {world.event: payload.get(world.event)})
    run.sha = head
    assert run.plan().code == 0, run.planned.log
    ran = {(job.mode, stage) for job in run.jobs for stage in job.stages}
    world.hold(ran)
    broken = rng.choice([None, *run.jobs])
    for job in run.jobs:
        run.deliver(job, "failed" if job == broken else "passed", commit=head)
    report = run.report("test=skipped" if not run.titles() else "test=success")
    assert (report.code, github.states(head)[-1]) == ((1, "failure") if broken else (0, "success")), world
    assert len(github.comments) == (world.event == "pull_request")
    for mode in world.config["modes"]:
        for stage in (one for one in world.config["stages"] if (mode, one) not in ran):
            said = [re.findall(r"\w+", line.partition("(")[0]) for line in report.results["caveats"]]
            assert any({mode, stage} <= set(words) for words in said), world

    again = Run(project, github, monkeypatch, capsys, 2, "workflow_dispatch", rerun_of="1")
    assert again.plan().code == 0 and again.jobs == run.jobs, again.planned.log
    assert [*again.titles(), *again.titles("after")] == [job.title for job in run.jobs if job == broken]
