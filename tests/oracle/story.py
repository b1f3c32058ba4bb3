"""Gives the commands that a world's user would, on a simulated or a real machine, and keeps the reports."""

import json
import random
import re
import shutil
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from oracle.behaviour import KINDS
from oracle.worlds import STAGE

JOURNAL = "journal.jsonl"
MISTYPED = "no_such_test"
_STAGES = {
    "pytest": {"pytest": "-p no:cacheprovider"},
    "gtest": {"gtest": "*_test"},
    "ctest": {"ctest": "build"},
    "scripts": {"scripts": "case_*.py"},
    "catch2": {"catch2": "*_test"},
    "ctest-cases": {"ctest": "build", "cases": True},
    "lit": {"lit": "suite"},
    "command": {"run": "python -S in_program.py junit", "junit": "cases.xml"},
}


class Report(NamedTuple):
    code: int
    verdict: str
    tests: list  # Each as its mode, id and outcome.
    problems: list  # The red ones.
    blamed_cards: set

    def __repr__(self):
        notable = [test for test in self.tests if test[2] != "passed"]
        return f"exit {self.code}, {self.verdict}: {notable} {self.problems}"


@dataclass
class Story:
    ledger: list = field(default_factory=list)  # Of the run that is judged, without the earlier ones.
    starts: list = field(default_factory=list)  # Where each of its commands begins in the ledger.
    commands: list = field(default_factory=list)
    final: Report | None = None
    alike: dict = field(default_factory=dict)  # Reports that must equal it, by how they were made.
    incomplete: dict = field(default_factory=dict)  # Reports of a part of the run, likewise.
    mistyped: tuple | None = None  # The exit code and the output of a run with a `--test` too many.
    interrupted: bool = False
    rerun: bool = False


def play(world, machine):
    return _Player(world, machine).play()


def host_of(world):
    """The variables that give a job the world's cards."""
    return {"ROCM_CI_SYSROOT": "4xmi300x", "ROCR_VISIBLE_DEVICES": ",".join(map(str, range(world.cards)))}


def config_of(world, time_limit):
    stage = {**_STAGES[world.tool or world.framework], "reruns": world.retries}
    if any(one.outcome == "timeout" for test in world.tests for one in KINDS[test.kind].failures):
        stage["timeout"] = time_limit
    if world.grouped and world.framework == "pytest" and not world.hides_groups:  # Or else by marks.
        stage["pytest"] += " --dist loadfile"
    if world.workers_per_card != 1:
        stage["workers-per-card"] = world.workers_per_card
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    config = {
        "modes": {mode: {"python": python, "allow-failure": mode == world.may_fail} for mode in world.modes},
        "stages": {STAGE: stage},
        "flaky-is-red": world.flaky_is_red,
        "fail-on": world.fail_on,
        "max-new-skips": world.max_new_skips,
        "known-issues": "rules.yml" if world.rules else None,
    }
    return {key: value for key, value in config.items() if value is not None}


class _Player:
    def __init__(self, world, machine):
        self.world, self.machine, self.home = world, machine, machine.home
        self.story, self.rng = Story(), random.Random(world.seed)
        rules = [{"name": f"rule {number}", **rule} for number, rule in enumerate(world.rules)]
        (self.home / ".github").mkdir()
        (self.home / ".github/rocm-ci.yml").write_text(json.dumps(config_of(world, machine.time_limit)))
        (self.home / "rules.yml").write_text(json.dumps(rules))

    def play(self):
        world, story = self.world, self.story
        past = self._run_earlier()
        early = ["--history", f"{past}/history.json"] * (world.compared_with == "history")
        late = {
            "history at the report": ["--history", f"{past}/history.json"],
            "baseline": ["--baseline", self.rng.choice([past, f"{past}/results.json"])],
        }.get(world.compared_with, [])
        folders = [self._run_job(job, early) for job in world.jobs]
        if folders[1:] or late:
            story.final = self._give("report", *folders, *late, out="whole")
        if folders[1:]:
            others = self.rng.sample(folders, len(folders))
            others = folders[::-1] if others == folders else others
            story.alike["in another order"] = self._give("report", *others, *late, out="other")
        if world.loses_shard:
            story.incomplete["without a shard"] = self._give("report", *folders[1:], *late, out="part")
        whole = self.home / ("whole" if folders[1:] or late else folders[0])
        for file in whole.iterdir():
            if file.name not in (JOURNAL, "logs"):
                file.unlink()
        whole.rename(self.home / "bare")
        if past:
            shutil.rmtree(self.home / past)
        story.alike["from the journal and logs alone"] = self._give("report", "bare", out="bare")
        if world.mistypes:
            story.mistyped = self._mistype()
        return story

    def _mistype(self):
        mode = self.world.modes[0]
        names = [MISTYPED, *[test.id for test in self.world.tests if test.kind == "pass"][:1]]
        command = [*self._run_command(mode), *(f"--test={name}" for name in names), "--out", "mistyped"]
        self.story.commands.append(" ".join(command))
        code, _ = self.machine.give(command, [[], mode, self.world.planted(mode), None, None, None])
        return code, self.machine.output + self.machine.errors

    def _run_earlier(self):
        """Runs the branch's earlier commits on healthy cards, and returns the last one's folder."""
        past = None
        for run in range(self.world.earlier_runs):
            history = ["--history", f"{past}/history.json"] * bool(past)
            folders = {mode: f"past{run}-{mode}" for mode in self.world.modes}
            for mode, past in folders.items():
                truth = [[], mode, self.world.planted(mode, run), None, None, None]
                self._give(*self._run_command(mode), *history, out=past, truth=truth)
            if len(folders) > 1:
                self._give("report", *folders.values(), *history, out=(past := f"past{run}"))
        return past

    def _run_command(self, mode):
        return ["run", "--mode", mode, "--python", sys.executable]

    def _run_job(self, job, history):
        world, story, (mode, shard) = self.world, self.story, job
        out = f"{mode}{shard}"
        first = [*self._run_command(mode), *[f"--shard={shard}/{world.shards}"] * (world.shards > 1)]
        command, rerun = first, ["rerun", out]
        for interruption in world.interruptions.get(job, ()):
            story.rerun |= command is rerun
            report = self._interrupt([*command, *history], out, mode, interruption)
            if report:
                story.interrupted = True
            if report and mode != world.may_fail:
                story.incomplete[f"{out} after {interruption}"] = report
            # A journal without its first line names no job to rerun.
            command = rerun if b"\n" in (self.home / out / JOURNAL).read_bytes() else first
        story.rerun |= command is rerun
        story.final = self._give(*command, *history, out=out, truth=self._truth(mode))
        if world.reruns and story.final.code:
            story.rerun = True
            story.final = self._give(*rerun, *history, out=out, truth=self._truth(mode))
        return out

    def _truth(self, mode, stop_at=None):
        world = self.world
        self.story.starts.append(len(self.story.ledger))
        return [self.story.ledger, mode, world.planted(mode), world.sick_card, world.sickness, stop_at]

    def _interrupt(self, command, out, mode, interruption):
        """Returns the report of what it left, or None if the job ended first."""
        (how, when), ledger, folder = interruption, self.story.ledger, self.home / out
        before = {file: file.read_bytes() for file in folder.glob("*.*")}
        start = len(before.get(folder / JOURNAL, b"")) if command[0] == "rerun" else 0
        stop_at, seen = None if how == "cut" else len(ledger) + when, len(ledger)
        self.story.commands.append(f"{' '.join(command)} --out {out}, and {how} it")
        code, size = self.machine.give([*command, "--out", out], self._truth(mode, stop_at), how)
        if how == "cut":
            journal = (folder / JOURNAL).read_bytes()
            if b'{"event":"end"' not in journal[start:]:
                return None  # A rerun with nothing to do.
            aimed = isinstance(when, bytes)
            size = journal.index(when) if aimed else start + int(when * (len(journal) - 2 - start))
        elif not any(event.what == "waits" for event in ledger[seen:]):
            return None
        if how == "cancel":
            return self._read(code, out)
        with (folder / JOURNAL).open("r+b") as journal:
            journal.truncate(size)
        for file in set(folder.glob("*.*")) - {folder / JOURNAL}:  # It never wrote its reports.
            file.write_bytes(before[file]) if file in before else file.unlink()
        if start and size - start < 2:
            return None  # It had not begun.
        return self._give("report", out, out="interim")

    def _give(self, *command, out, truth=None):
        self.story.commands.append(f"{' '.join(command)} --out {out}")
        return self._read(self.machine.give([*command, "--out", out], truth)[0], out)

    def _read(self, code, out):
        file = self.home / out / "results.json"
        assert file.exists() and "Traceback" not in self.machine.errors, self.machine.errors
        results = json.loads(file.read_bytes())
        tests = [(test["mode"], test["id"], test["outcome"]) for test in results["tests"]]
        problems = [problem["message"] for problem in results["problems"] if problem["red"]]
        of_cards = (problem["message"] for problem in results["problems"] if problem["code"] == "card")
        cards = {int(re.search(r"GPU (\d+)", message)[1]) for message in of_cards}
        return Report(code, results["verdict"], tests, problems, cards)
