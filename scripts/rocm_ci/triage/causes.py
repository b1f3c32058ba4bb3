"""Groups the red tests into causes, across tests, modes and shards."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rocm_ci.results.model import Job, Problem, Results, TestResult
from rocm_ci.text import one_line
from rocm_ci.triage import fingerprint
from rocm_ci.triage.changes import Since
from rocm_ci.triage.diagnosis import Diagnosis, diagnose, key_of
from rocm_ci.triage.evidence import faults_of
from rocm_ci.triage.known_issues import Rulebook
from rocm_ci.triage.parallel import in_parallel
from rocm_ci.triage.patterns import on_budget
from rocm_ci.triage.rule_drafts import suggest_rule
from rocm_ci.triage.whereabouts import Whereabouts


@dataclass
class Cause:
    name: str
    kind: str
    tests: list[TestResult]  # The first is the one whose evidence is shown.
    known: bool = False
    issue: str | None = None
    advice: str = ""
    lines: list[str] = field(default_factory=list)  # The decisive lines.
    line: str = ""  # The most telling of them.
    where: str = ""  # Such as "only bf16, only asan".
    rule: str = ""  # YAML to paste into the known issues.
    fitting: set[str] = field(default_factory=set)  # The names of the rules that fit its tests' faults.
    owner: str | None = None
    since: tuple[Since, TestResult] | None = None  # The runs around its coming, and the test that tells.
    new: int | None = None  # How many of its tests were not red before. None: there is no baseline.

    @property
    def blocks(self) -> bool:
        return any(test.blocks for test in self.tests)

    @property
    def tolerated(self) -> bool:
        return all(test.tolerated for test in self.tests)


class _Share(NamedTuple):
    diagnoses: list[Diagnosis]
    faults: list[str]


_Member = tuple[TestResult, Diagnosis]


def rulebooks(jobs: Sequence[Job]) -> dict[Job, Rulebook]:
    """Each job's known issues, which are those of its last execution. Jobs with equal rules share a book."""
    rules = {job: job.executions[-1].rules for job in jobs}
    books = {key: Rulebook(own) for key, own in {repr(own): own for own in rules.values()}.items()}
    return {job: books[repr(own)] for job, own in rules.items()}


def find_causes(results: Results, books: dict[Job, Rulebook], processes: int = 1) -> list[Cause]:
    """Sets each red test's `cause`, `cause_key` and `tolerated`. A rule that cannot apply is a warning."""
    folder, red = results.folder.absolute(), [test for test in results.tests if test.red]
    for test in results.tests:  # The history keeps these too, to know the failure when it comes back.
        if test.outcome == "flaky" and not test.red and test.decisive and test.decisive.all_faults:
            test.cause_key = key_of(faults_of(folder, test))
    shares = in_parallel(partial(_diagnose_all, folder, books), red, processes)
    faults = dict.fromkeys(fault for share in shares for fault in share.faults)
    results.problems += [Problem(fault, "warning") for fault in faults]
    groups: dict[tuple[str, bool, tuple[str, ...]], list[_Member]] = defaultdict(list)
    for test, found in zip(red, (found for share in shares for found in share.diagnoses), strict=True):
        test.cause_key = found.key
        groups[found.name, found.known, found.frames].append((test, found))
    whereabouts = Whereabouts(results, red)
    alike = Counter(name for name, _, _ in groups)
    taken: Counter[str] = Counter()
    causes = []
    for (name, _, frames), members in sorted(groups.items(), key=lambda group: (not group[0][1], group[0])):
        suffix = f" in {frames[0]}" if frames and alike[name] > 1 else ""
        name = _most_exact(members) + suffix
        taken[name] += 1
        unique = name if taken[name] == 1 else f"{name} ({taken[name]})"
        causes.append(_cause(unique, members, folder, whereabouts, books))
    return causes


def _most_exact(members: list[_Member]) -> str:
    """The most exact name for a fingerprint: it keeps its numbers where all its tests have the same."""
    name, line = members[0][1].name, members[0][1].line
    lines = {found.line for _, found in members}
    is_fingerprint = not members[0][1].advice and fingerprint.normalise(line) == name
    if is_fingerprint and len(lines) == 1 and not re.search("ADDR|PATH|ID", name):
        return one_line(line)
    return name if members[0][1].known else fingerprint.with_shared_terms(name, lines)


def _diagnose_all(folder: Path, books: dict[Job, Rulebook], tests: Sequence[TestResult]) -> _Share:
    diagnoses = []
    gaps: set[str] = set()
    with on_budget():
        for test in tests:
            evidence = faults_of(folder, test)
            diagnoses.append(diagnose(evidence, books[test.job]))
            gaps.update(*(one.gaps for one in evidence))
    faults = [
        f"The known issue `{rule.name}` was switched off: {rule.fault}."
        for book in books.values()
        for rule in book.rules
        if rule.fault
    ]
    return _Share(diagnoses, [*faults, *sorted(gaps)])


def _cause(
    name: str, members: list[_Member], folder: Path, whereabouts: Whereabouts, books: dict[Job, Rulebook]
) -> Cause:
    members.sort(key=lambda member: not member[0].blocks or member[1].tolerated)
    for test, found in members:
        test.cause, test.tolerated, test.waived = name, found.tolerated, found.waived
    tests, (example, first) = [test for test, _ in members], members[0]
    kind = Counter(found.kind for _, found in members).most_common(1)[0][0]
    cause = Cause(name, kind, tests, first.known, first.issue, first.advice, where=whereabouts.of(tests))
    evidence = faults_of(folder, example)[first.fault]
    log = evidence.readable
    cause.fitting = {rule for _, found in members for rule in found.rules}
    position = _decisive_position(log, first, books[example.job])
    cause.lines, cause.line = fingerprint.decisive_lines(log, position), fingerprint.line_at(log, position)
    if not first.known and example.outcome != "not-run":
        cause.rule = suggest_rule(
            name, [(faults_of(folder, test)[one.fault], one.line) for test, one in members]
        )
    return cause


def _decisive_position(log: str, found: Diagnosis, book: Rulebook) -> int:
    """Where the rule or the signature matched, unless that is only in quoted source."""
    with on_budget():
        by_rules = [
            rule.position(log)
            for rule in book.rules
            if found.known and rule.name == found.name and not rule.fault
        ]
    for position in (*by_rules, found.position):
        if position is not None and not log.startswith((">", "    "), log.rfind("\n", 0, position) + 1):
            return position
    return fingerprint.failure_position(log) if found.position is None else found.position
