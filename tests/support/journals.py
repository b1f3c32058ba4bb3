"""Result folders written through the real journal, for tests of what is made of them."""

import json
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from rocm_ci.config.identity import JobId
from rocm_ci.config.rules import load_rules
from rocm_ci.errors import ExitCode
from rocm_ci.jobs.conclude import conclude
from rocm_ci.jobs.judge import load_baseline
from rocm_ci.report.console import final_summary
from rocm_ci.results.journal import Journal, new_token
from rocm_ci.results.model import Attempt, Execution, Finding, StageRecord

MEMORY_FAULT = "Memory access fault by GPU node-2 (Agent handle: 0x55d1) on address 0x7f00. Reason: Unknown."


@dataclass
class Ran:
    """A test and its attempts. `outcomes` has a word for each; `log` and `files` go with the failures."""

    id: str
    outcomes: str = "passed"
    log: str = ""
    files: dict = field(default_factory=dict)
    finding: Finding | None = None
    attempt: dict = field(default_factory=dict)


def write_job(folder, stages, mode="py3.12", *, stage=None, during=None, **facts):
    """`stages` is a list of `Ran`, or such lists by name. `during` gets the journal within each stage."""
    stages = stages if isinstance(stages, dict) else {"unit": stages}
    folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(folder, Execution(JobId("unit-tests", mode, tuple(stages)), new_token(mode), **facts))
    for name, tests in stages.items():
        with journal.stage(StageRecord(name, **(stage or {}).get(name, {}))):
            seen = Counter()
            for test in tests:
                _record(journal, test, (test.id, seen[test.id]), folder)
                seen[test.id] += 1
            if during:
                during(journal)
    journal.end()
    return folder


def _record(journal, test, key, folder):
    journal.select(test.id.partition("::")[0], [(*key, 1)])
    for outcome in test.outcomes.split():
        attempt = Attempt(outcome, **test.attempt)
        if outcome != "passed" and test.log:
            attempt.log = journal.logs.save(test.id, test.log)
        if test.files:
            left = folder.parent / new_token("left")
            left.mkdir()
            for name, content in test.files.items():
                (left / name).write_bytes(content if isinstance(content, bytes) else content.encode())
            attempt.files = journal.logs.keep_files(test.id, left)
        journal.attempt(key, attempt)
    if test.finding:
        journal.finding(key, test.finding)


def rules_of(folder, text):
    path = folder / "known-issues.yml"
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return load_rules(path)


class Concluded:
    """A folder after `conclude`."""

    def __init__(self, folder, **options):
        if isinstance(options.get("baseline"), Path):
            options["baseline"] = load_baseline(options["baseline"])
        self.folder = folder
        self.report = conclude(folder, **options)
        self.console = final_summary(self.report) + "\n"
        self.code = ExitCode.of(self.report.verdict)

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    @property
    def results(self):
        return json.loads(self.read("results.json"))

    @property
    def causes(self):
        return {test.id: test.cause for test in self.report.tests if test.cause}

    @property
    def for_people(self):
        return [self.console, self.read("summary.md"), self.read("report.html")]
