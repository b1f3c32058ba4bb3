"""Reads each red test's failures under the known issues, and groups the tests into causes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rocm_ci.causes.correlations import Correlations
from rocm_ci.causes.diagnosis import Diagnosis, diagnose
from rocm_ci.causes.evidence import Evidence, failures_of
from rocm_ci.causes.excerpts import decisive_lines, line_at
from rocm_ci.causes.rule_drafts import suggest_rule
from rocm_ci.causes.rule_scope import Siblings
from rocm_ci.causes.sameness import key_of
from rocm_ci.events.masks import masked
from rocm_ci.journal.model import Job, Results, TestResult
from rocm_ci.processes.parallel import in_parallel
from rocm_ci.verdict.changes import Changes, Since
from rocm_ci.verdict.known_issues import Rulebook
from rocm_ci.verdict.policy import Disposition
from rocm_ci.verdict.reference import needs_released_key

_NOT_RUN_ADVICE = "The run never reached these tests, or cut them off. A rerun runs what is left."
_UNREAD_ADVICE = "The run was cancelled, and had no time to read these failures. `rocm-ci report` does."
_UNNAMED_ADVICE = (
    "This is reported in place of tests that did not run. A rule tolerates it only if `test` names it."
)
_BARE_CRASHES = ("segfault", "abort")
_NO_CRASH = ("memory leak", "sanitizer cannot start")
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


# No rule may tolerate these.
NOT_RUN = Reading(Diagnosis("not run", "other", ("not run",), advice=_NOT_RUN_ADVICE))
UNREAD = Reading(Diagnosis("not yet read", "other", ("unread",), advice=_UNREAD_ADVICE))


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
    matches = [book.first_match(failure) for failure in failures]
    number = next((number for number, (_, tolerated) in enumerate(matches) if not tolerated), 0)
    rule, tolerated = matches[number]
    found = diagnose(failures[number])
    if rule:
        advice = _UNNAMED_ADVICE if rule.action == "tolerate" and not tolerated else ""
        found = Diagnosis(rule.name, found.kind, (rule.name,), advice=advice, position=found.position)
    fitting = [rule for rule, _ in matches if rule]
    return Reading(
        found,
        number,
        key_of(failures, needs_released_key(failures[0].test)),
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
        groups: dict[tuple[bool, tuple[str, ...]], list[TestResult]] = defaultdict(list)
        for test, reading in self._readings.items():
            groups[reading.rule is None, reading.diagnosis.group].append(test)
        joined = self._across_modes(
            [tests for _, tests in sorted(groups.items(), key=lambda group: group[0])]
        )
        names = list(map(self._name, joined))
        alike, taken, causes = Counter(map(masked, names)), Counter[str](), []
        for name, tests in zip(names, joined, strict=True):
            if alike[masked(name)] > 1 and (places := self._readings[tests[0]].diagnosis.places):
                name += f" in {places[0]}"
            taken[name] += 1
            causes.append(self._cause(name if taken[name] == 1 else f"{name} ({taken[name]})", tests))
        return sorted(causes, key=_weight)

    def _across_modes(self, groups: list[list[TestResult]]) -> list[list[TestResult]]:
        """Joins a bare crash to the sanitizer's report that the same tests gave in another mode."""

        def kind(tests: list[TestResult]) -> str:
            reading = self._readings[tests[0]]
            return reading.diagnosis.kind if reading.rule is None else ""

        reports = {
            (test.stage, test.id): tests
            for tests in groups
            if kind(tests) == "sanitizer" and not self._name(tests).startswith(_NO_CRASH)
            for test in tests
        }
        kept = []
        for tests in groups:
            found = {id(one): one for test in tests if (one := reports.get((test.stage, test.id)))}
            if kind(tests) in _BARE_CRASHES and len(found) == 1:
                found.popitem()[1].extend(tests)
            else:
                kept.append(tests)
        return [sorted(tests, key=lambda test: _WEIGHTS[self._dispositions[test]]) for tests in kept]

    def _name(self, tests: list[TestResult]) -> str:
        """That of the first test, so that it has real values. A sanitizer's report says more than a crash."""
        found = [self._readings[test].diagnosis for test in tests]
        first = next((one for one in found if one.kind == "sanitizer"), found[0])
        by_one_way = first.plain_name in ("", first.name) or all(one.name == first.name for one in found)
        return first.name if by_one_way else first.plain_name

    def _cause(self, name: str, tests: list[TestResult]) -> Cause:
        example, first = tests[0], self._readings[tests[0]]
        rule = None if first.rule is None else self._books[example.job].rules[first.rule]
        log = self._evidence(example).readable
        position = _decisive_position(log, first.diagnosis, rule.position(log) if rule else None)
        drafted = not rule and first is not NOT_RUN and first is not UNREAD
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
            lines=decisive_lines(log, position, kernel=first.diagnosis.kernel),
            line=line_at(log, position),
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
        return [(one, its.line) for one, its in found if its.group == own.group]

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
    """Where the rule matched, unless that is only in quoted source; or else the decisive event's place."""
    quoted = by_rule is None or log.startswith((">", "    "), log.rfind("\n", 0, by_rule) + 1)
    return (found.position if quoted else by_rule) or 0
