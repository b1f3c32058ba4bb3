"""Reads each red test's failures under the known issues, and groups the tests into causes."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rocm_ci.causes import fingerprint
from rocm_ci.causes.correlations import Correlations
from rocm_ci.causes.diagnosis import Diagnosis, diagnose, key_of
from rocm_ci.causes.evidence import Evidence, failures_of
from rocm_ci.causes.rule_drafts import suggest_rule
from rocm_ci.causes.rule_scope import Siblings
from rocm_ci.journal.model import Job, Results, TestResult
from rocm_ci.processes.parallel import in_parallel
from rocm_ci.text import one_line
from rocm_ci.verdict.changes import Changes, Since
from rocm_ci.verdict.known_issues import Rulebook
from rocm_ci.verdict.policy import Disposition

_NOT_RUN_ADVICE = "The run never reached these tests, or cut them off. `rocm-ci rerun` runs what is left."
_UNNAMED_ADVICE = "This stands for tests that did not run. A rule tolerates it only if `test` names it."
_WEIGHTS = {disposition: weight for weight, disposition in enumerate(Disposition)}


class Reading(NamedTuple):
    """What one red test's failures are, and what the rules say of them."""

    diagnosis: Diagnosis  # Of the first failure that is not tolerated, or else of the first.
    failure: int = 0  # Which that is.
    key: str | None = None  # Of all its failures, whatever the rules say.
    rule: int | None = None  # The place, in the job's rules, of the one that names the cause.
    fitting: tuple[int, ...] = ()  # Likewise for those that fit any of its failures.
    tolerated: bool = False  # Rules tolerate every one of them.
    asked_for: bool = False  # Rules ask to, even if they may not.


@dataclass(frozen=True)
class Cause:
    """The red tests of one kind and place of failure, or of one known issue."""

    name: str
    kind: str
    tests: tuple[TestResult, ...]  # The first weighs most, and its evidence is shown.
    disposition: Disposition  # Of that test.
    known: bool
    issue: str | None
    owner: str | None
    advice: str
    lines: list[str]  # The decisive lines.
    line: str  # The most telling of them.
    where: str  # Such as "only bf16, only asan".
    rule: str  # YAML to paste into the known issues.
    since: tuple[Since, TestResult] | None  # The runs around its coming, and the test that tells.
    new: int | None  # How many of its tests were not red before. None: there is nothing to compare with.

    @property
    def blocks(self) -> bool:
        return self.disposition is Disposition.BLOCKS


def read_failures(
    folder: Path, red: Sequence[TestResult], books: Mapping[Job, Rulebook], processes: int
) -> tuple[dict[TestResult, Reading], list[str]]:
    """A reading for each of these tests, and why some rules could not be applied."""
    shares = in_parallel(partial(_read_share, folder.absolute(), books), red, processes)
    readings = dict(zip(red, (one for share, _ in shares for one in share), strict=True))
    return readings, list(dict.fromkeys(error for _, errors in shares for error in errors))


def _read_share(
    folder: Path, books: Mapping[Job, Rulebook], tests: Sequence[TestResult]
) -> tuple[list[Reading], list[str]]:
    readings, gaps = [], set[str]()
    for test in tests:
        failures = failures_of(folder, test)
        readings.append(_read(failures, books[test.job]))
        gaps.update(*(one.gaps for one in failures))
    rules = (rule for book in books.values() for rule in book.rules if rule.error)
    errors = [f"The known issue `{rule.name}` was switched off: {rule.error}." for rule in rules]
    return readings, [*errors, *sorted(gaps)]


def _read(failures: Sequence[Evidence], book: Rulebook) -> Reading:
    """Holds each failure against the rules by itself, so that a tolerated one hides no other."""
    if failures[0].test.outcome == "not-run":  # No rule may tolerate what never ran.
        return Reading(Diagnosis("not run", "other", advice=_NOT_RUN_ADVICE))
    matches = [book.first_match(failure) for failure in failures]
    number = next((number for number, (_, tolerated) in enumerate(matches) if not tolerated), 0)
    rule, tolerated = matches[number]
    diagnoses = list(map(diagnose, failures))
    found = diagnoses[number]
    if rule:
        advice = _UNNAMED_ADVICE if rule.action == "tolerate" and not tolerated else ""
        found = Diagnosis(
            rule.name, found.kind, advice=advice, position=found.position if found.advice else None
        )
    fitting = [rule for rule, _ in matches if rule]
    return Reading(
        found,
        number,
        key_of(failures, diagnoses),
        rule.number if rule else None,
        tuple(rule.number for rule in fitting),
        tolerated,
        sum(rule.action == "tolerate" for rule in fitting) == len(failures),
    )


class Grouping:
    """Makes the causes of one run."""

    def __init__(
        self,
        results: Results,
        readings: Mapping[TestResult, Reading],
        dispositions: Mapping[TestResult, Disposition],
        books: Mapping[Job, Rulebook],
        changes: Changes | None,
    ) -> None:
        self._folder, self._readings, self._dispositions = results.folder.absolute(), readings, dispositions
        self._books, self._changes = books, changes
        self._new = set(changes.new if changes else ())
        self._correlations = Correlations(results, list(readings))
        self._siblings = Siblings(results.tests if readings else (), readings)

    def causes(self) -> list[Cause]:
        """Those that fail the check come first, with new ones leading."""
        groups: dict[tuple[bool, str, tuple[str, ...]], list[TestResult]] = defaultdict(list)
        for test, reading in self._readings.items():
            groups[reading.rule is None, reading.diagnosis.name, reading.diagnosis.frames].append(test)
        alike, taken, causes = Counter(name for _, name, _ in groups), Counter[str](), []
        for (_, name, frames), tests in sorted(groups.items(), key=lambda group: group[0]):
            name = self._most_exact(tests) + (f" in {frames[0]}" if frames and alike[name] > 1 else "")
            taken[name] += 1
            tests.sort(key=lambda test: _WEIGHTS[self._dispositions[test]])
            causes.append(self._cause(name if taken[name] == 1 else f"{name} ({taken[name]})", tests))
        return sorted(causes, key=_weight)

    def _most_exact(self, tests: list[TestResult]) -> str:
        """The most exact name for a fingerprint: it keeps its numbers where all its tests have the same."""
        first, lines = self._readings[tests[0]], {self._readings[test].diagnosis.line for test in tests}
        name, line = first.diagnosis.name, first.diagnosis.line
        is_fingerprint = not first.diagnosis.advice and fingerprint.normalise(line) == name
        if is_fingerprint and len(lines) == 1 and not re.search("ADDR|PATH|ID", name):
            return one_line(line)
        return name if first.rule is not None else fingerprint.with_shared_terms(name, lines)

    def _cause(self, name: str, tests: list[TestResult]) -> Cause:
        example, first = tests[0], self._readings[tests[0]]
        rule = None if first.rule is None else self._books[example.job].rules[first.rule]
        log = self._evidence(example).readable
        position = _decisive_position(log, first.diagnosis, rule.position(log) if rule else None)
        drafted = not rule and example.outcome != "not-run"
        examples = [one for test in tests if drafted for one in self._alike(test)]
        return Cause(
            name,
            Counter(self._readings[test].diagnosis.kind for test in tests).most_common(1)[0][0],
            tuple(tests),
            self._dispositions[example],
            known=bool(rule),
            issue=rule.written.issue if rule else None,
            owner=rule.written.owner if rule else None,
            advice=first.diagnosis.advice,
            lines=fingerprint.decisive_lines(log, position),
            line=fingerprint.line_at(log, position),
            where=self._correlations.of(tests),
            rule=suggest_rule(name, examples, self._siblings) if examples else "",
            since=self._since(tests),
            new=len(self._new.intersection(tests)) if self._changes else None,
        )

    def _evidence(self, test: TestResult) -> Evidence:
        return failures_of(self._folder, test)[self._readings[test].failure]

    def _alike(self, test: TestResult) -> list[tuple[Evidence, str]]:
        """Those of the test's failures that have its cause, each with the line that decided."""
        failures, own = failures_of(self._folder, test), self._readings[test].diagnosis
        found = zip(failures, map(diagnose, failures) if failures[1:] else [own], strict=True)
        return [(one, its.line) for one, its in found if (its.name, its.frames) == (own.name, own.frames)]

    def _since(self, tests: list[TestResult]) -> tuple[Since, TestResult] | None:
        """The test that has failed longest tells when the cause came."""
        known = self._changes.since if self._changes else {}
        dated = {test: good.number for test in tests if test in known and (good := known[test].last_good)}
        oldest = min(dated, key=dated.__getitem__, default=None)
        return (known[oldest], oldest) if oldest else None


def _weight(cause: Cause) -> tuple[int, ...]:
    ordinary = cause.tests[0].outcome not in ("crashed", "timeout")
    return not cause.blocks, not cause.new, cause.known, -len(cause.tests), ordinary


def _decisive_position(log: str, found: Diagnosis, by_rule: int | None) -> int:
    """Where the rule or the signature matched, unless that is only in quoted source."""
    for position in (by_rule, found.position):
        if position is not None and not log.startswith((">", "    "), log.rfind("\n", 0, position) + 1):
            return position
    return fingerprint.failure_position(log) if found.position is None else found.position
