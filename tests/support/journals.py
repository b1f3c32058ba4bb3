"""Result folders written through the real journal, for tests of what is made of them."""

import json
import textwrap
from collections import Counter
from dataclasses import dataclass, field

from rocm_ci.config.rules import load_rules
from rocm_ci.errors import ExitCode
from rocm_ci.jobs.combine import load_baseline
from rocm_ci.jobs.conclude import conclude
from rocm_ci.journal.merge import compare_with_history, mark_as_whole, record_comparison
from rocm_ci.journal.records import Attempt, Execution, Finding, ListedTest, StageStart
from rocm_ci.journal.writer import Journal, new_token
from rocm_ci.plan import JobId, Traits
from rocm_ci.report.console import final_summary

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
    kind: str = "test"
    function: str = ""


def write_job(folder, stages, mode="py3.12", *, stage=None, during=None, shard=None, **facts):
    """`stages` is a list of `Ran`, or such lists by name. `during` gets the journal within each stage."""
    stages = stages if isinstance(stages, dict) else {"unit": stages}
    folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(
        folder, Execution(JobId("unit-tests", mode, tuple(stages), shard), new_token(mode), **facts)
    )
    for name, tests in stages.items():
        with journal.stage(StageStart(name, **{"traits": Traits(lists=True), **(stage or {}).get(name, {})})):
            seen = Counter()
            for test in tests:
                _record(journal, test, (test.id, seen[test.id]), folder)
                seen[test.id] += 1
            if during:
                during(journal)
    journal.end()
    return folder


def _record(journal, test, key, folder):
    function = test.function or test.id.partition("[")[0]
    journal.select((test.id.partition("::")[0], [ListedTest(*key, 1, function, test.kind)]))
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
    """A folder after `conclude`. The other arguments are as `rocm-ci report` takes them."""

    def __init__(self, folder, baseline=None, history=None, settings=None, all_shards=False):
        history = compare_with_history(folder, history)
        record_comparison(folder, baseline and load_baseline(baseline), "the baseline", settings)
        if all_shards:
            mark_as_whole(folder, lasting=False)
        self.folder = folder
        self.report = conclude(folder, history=history)
        self.console = final_summary(self.report) + "\n"
        self.code = ExitCode.of(self.report.status)

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    @property
    def results(self):
        return json.loads(self.read("results.json"))

    @property
    def causes(self):
        return {test.id: name for test, name in self.report.cause_names.items()}

    @property
    def for_people(self):
        return [self.console, self.read("summary.md"), self.read("report.html")]

    @property
    def verbose(self):
        return final_summary(self.report, verbose=True)

    @property
    def in_full(self):
        return [self.verbose, *self.for_people[1:]]
