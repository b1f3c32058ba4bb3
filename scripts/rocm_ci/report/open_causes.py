"""What is still wrong on a branch: the causes of its runs, each kept until its tests pass or are gone.

Runs overlap and may have only some stages, so each speaks only for the stages that no newer one has run.
"""

import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from rocm_ci.causes.diagnosis import diagnose
from rocm_ci.causes.evidence import failures_of
from rocm_ci.journal.history import MAX_TESTS, deselected_in, whole_stages
from rocm_ci.journal.model import Problem, TestResult
from rocm_ci.journal.names import covering
from rocm_ci.journal.stage_history import id_in, name_of
from rocm_ci.plan import Place
from rocm_ci.report import wording
from rocm_ci.report.model import Report
from rocm_ci.report.trends import FLAKIEST, trends
from rocm_ci.text import one_line
from rocm_ci.verdict.failures import Cause
from rocm_ci.verdict.policy import problem_blocks

RULES_KEPT = 30
_MARKS_KEPT = 2000
_STAGES_KEPT = 1000
_RUNS_KEPT = 20
_UNFINISHED = ("cancelled", "cut-short", "missing-job", "missing-shard", "nothing-ran")
_OTHERWISE = "failing in another way"


class Waiting(Struct, omit_defaults=True):
    """What must pass in one stage of one mode. With no `size`, the stage must only run to its end."""

    mode: str
    stage: str
    run: int  # The newest that found it red, with that run's event and a digest of its inputs.
    event: str
    inputs: int
    size: int = 0
    tests: list[str] = []  # Their names. Empty if they are too many.
    skips: int | None = None  # A digest of the stage's idle tests, if none of those is among them.
    runs: list[int] = []  # A history that has these runs knows which tests have failed and not passed since.
    why: dict[str, int] = {}  # How many wait for each other reason than that they fail in this way.
    may_skip: bool = False  # The problem was not the stage's own, so `too-few-gpus` may skip it.

    @property
    def place(self) -> Place:
        return self.mode, self.stage


class OpenCause(Struct, omit_defaults=True):
    """A cause, or a problem. One without a name holds all those that there is no room for."""

    marks: list[int]  # Digests by which it is known again, since its name holds values that vary.
    name: str
    since: int
    run: int  # The newest that had it.
    waiting: list[Waiting] = []
    is_problem: bool = False
    commit: str = ""  # Where it was first seen.
    arrival: str = ""
    compare: str = ""
    owner: str = ""
    issue: str = ""
    example: str = ""


class Flake(Struct, array_like=True):
    mode: str
    stage: str
    id: str
    flaky: int
    runs: int


class Branch(Struct, omit_defaults=True):
    """All that is remembered from run to run."""

    causes: list[OpenCause] = []
    flakes: list[Flake] = []
    expired: list[tuple[str, str, str]] = []  # Of rules: the name, the date and the owner.
    unused: list[str] = []
    ran: list[tuple[str, str, int]] = []  # The newest run that finished each mode and stage.
    writers: list[tuple[int, int]] = []  # The latest runs that it has taken in, with their attempts.

    @property
    def newest(self) -> int:
        return max(self.writers, default=(0, 0))[0]


def digest(*parts: object) -> int:
    return zlib.crc32(ascii(parts).encode())


@dataclass(frozen=True)
class BranchRun:
    """One run of the branch."""

    report: Report
    id: int
    attempt: int
    commit: str
    event: str
    planned: frozenset[Place] | None  # None: the plan failed.
    left_out: frozenset[Place] = frozenset()
    inputs: int = 0  # A digest of the inputs that may choose other tests.
    all_modes: bool = True
    cancelled: bool = False  # What it did not get to does not count against the branch.

    @cached_property
    def date(self) -> int:
        return int(self.report.run.date or time.time())

    @cached_property
    def tests(self) -> dict[Place, dict[str, TestResult]]:
        return {
            place: {name_of(test): test for test in tests} for place, tests in self.report.by_stage.items()
        }

    @cached_property
    def finished(self) -> set[Place]:
        """The stages in which every test has an outcome."""
        return self._ended - self._skipped

    @cached_property
    def _skipped(self) -> set[Place]:
        jobs = self.report.results.jobs
        return {(job.id.mode, one.name) for job in jobs for one in job.stages if one.skipped}

    @cached_property
    def _ended(self) -> set[Place]:
        results = self.report.results
        unsound = (one for one in self.report.problems if one.severity == "unsound" and one.job)
        distrusted = {place for one in unsound for place in _own_places(one)}
        return set() if results.damaged_line else whole_stages(results) - distrusted

    def passed(self, test: TestResult) -> bool:
        counts = test.job.first.commit == self.commit and not test.job.first.partial and not test.must_rerun
        return counts and test.outcome in ("passed", "xpassed", "flaky") and not self.is_red(test)

    def is_red(self, test: TestResult) -> bool:
        return test in self.report.dispositions

    def _fails(self, test: TestResult) -> bool:
        return self.report.blocks(test) and test.outcome != "not-run"

    def waiting(self, place: Place, names: Iterable[str] = ()) -> Waiting:
        tests = sorted(names)
        skips, runs = (self._skips[place], [self.id]) if tests else (None, [])
        return Waiting(*place, self.id, self.event, self.inputs, len(tests), tests, skips, runs)

    @cached_property
    def found(self) -> list[OpenCause]:
        """What makes this run red."""
        report, found = self.report, dict[int, OpenCause]()
        for problem in filter(problem_blocks, report.problems):
            if not (self.cancelled and problem.code in _UNFINISHED):
                mark = digest(problem.code, bool(_own_places(problem)))
                cause = found.setdefault(mark, self._problem(mark, problem.message))
                places = set(_own_places(problem) or self.planned or ())
                fresh = sorted(places - {one.place for one in cause.waiting})
                cause.waiting += (replace(self.waiting(one), may_skip=not problem.stage) for one in fresh)
        explained = {one.place for cause in found.values() for one in cause.waiting}
        unrun = (test for test in report.dispositions if test.outcome == "not-run" and report.blocks(test))
        if (places := {(test.mode, test.stage) for test in unrun} - explained) and not self.cancelled:
            cause = found[0] = self._problem(0, "Some tests did not run.")
            cause.waiting += map(self.waiting, sorted(places))
        return [*found.values(), *filter(None, map(self._cause, report.causes))]

    def _problem(self, mark: int, message: str) -> OpenCause:
        return OpenCause([mark], one_line(message, 300), self.date, self.id, [], True, self.commit)

    def _cause(self, cause: Cause) -> OpenCause | None:
        tests = list(filter(self._fails, cause.tests))
        if not tests:
            return None
        names = defaultdict(list)
        for test in tests:
            names[test.mode, test.stage].append(name_of(test))
        # A crash in one mode may have joined a sanitizer's report in another.
        firsts = {test.mode: test for test in reversed(tests)}.values()
        marks = {self._mark(cause, test) for test in firsts} | (
            {digest(cause.name)} if cause.known else set()
        )
        first_bad = cause.since[0].first_bad if cause.since else None
        arrival = wording.arrival(self.report, cause)
        return OpenCause(
            sorted(marks),
            one_line(cause.name, 200),
            int(first_bad.date) if first_bad else self.date,
            self.id,
            [self.waiting(place, some) for place, some in names.items()],
            commit=(first_bad and first_bad.commit) or self.commit,
            arrival=one_line(arrival.sentence, 400) if arrival else "",
            compare=(arrival and arrival.compare) or "",
            owner=one_line(cause.owner or "", 100),
            issue=(wording.link(cause.issue) or "")[:300],
            example=one_line(tests[0].id, 200),
        )

    def _mark(self, cause: Cause, test: TestResult) -> int:
        found = [diagnose(one) for one in failures_of(self.report.folder.absolute(), test)]
        return digest(next((one for one in found if cause.name.startswith(one.name)), found[0]).group)

    def still_waiting(self, old: Waiting) -> Waiting | None:
        """What is left of it after this run."""
        if self.planned is None or old.run > self.id or old.place in self.left_out:
            return old
        # Other inputs for another event may choose other tests, of which none is then gone.
        is_alike = old.event == self.event or old.inputs == self.inputs
        if old.place not in self.planned and not is_alike:
            return old
        if not old.size:
            ended = self._ended if old.may_skip else self.finished
            return old if old.place in self.planned and old.place not in ended else None
        knows_all = is_alike and (old.place not in self.planned or self._has_listed_all(old.place))
        left = self._left_of_named(old, knows_all) if old.tests else self._left_of_many(old, knows_all)
        if left is None:
            return old
        now = replace(old, size=len(left), tests=sorted(left), why=Counter(map(self._why, left.values())))
        if all(test and test.stage == old.stage and self._fails(test) for test in left.values()):
            now = replace(now, skips=self._skips.get(old.place), runs=[self.id])  # No earlier run is needed.
        return now if left else None

    def _has_listed_all(self, place: Place) -> bool:
        """A command that fails may have stopped before its other tests."""
        tests = self.tests.get(place, {}).values()
        stages = (one for job in self.report.results.jobs if job.id.mode == place[0] for one in job.stages)
        lists = all(one.traits.lists for one in stages if one.name == place[1])
        troubled = any(one.red and place in _own_places(one) for one in self.report.problems)
        return place in self.finished and not troubled and (lists or not any(map(self.is_red, tests)))

    def _stand_ins(self, place: Place) -> list[TestResult]:
        """The files, programs and functions that are reported in place of their tests."""
        tests = self.tests.get(place, {}).values()
        return [one for one in tests if (one.kind != "test" or one.no_cases) and not self.passed(one)]

    def _left_of_named(self, old: Waiting, knows_all: bool) -> dict[str, TestResult | None]:
        hidden = covering(one.function if one.no_cases else one.id for one in self._stand_ins(old.place))
        here, deselected = self.tests.get(old.place, {}), self._deselected.get(old.place, ())
        left: dict[str, TestResult | None] = {}
        for name in old.tests:
            moved = (tests.get(name) for place, tests in self.tests.items() if place[0] == old.mode)
            if test := here.get(name) or (next(filter(None, moved), None) if knows_all else None):
                left |= {} if self.passed(test) else {name: test}
            elif not knows_all or hidden(id_in(name)) or id_in(name) in deselected:
                left[name] = None
        return left

    def _left_of_many(self, old: Waiting, knows_all: bool) -> dict[str, TestResult | None] | None:
        """Any test that has not passed may be one of them, unless something shows that it is not."""
        if not knows_all or any(map(self.is_red, self._stand_ins(old.place))):
            return None
        tests = self.tests.get(old.place, {})
        left: dict[str, TestResult | None] = {
            name: one for name, one in tests.items() if not self.passed(one)
        }
        left |= dict.fromkeys(self._deselected.get(old.place, set()) - tests.keys())
        history, idle = self.report.history, self._idle(old.place)
        is_cut = sum(len(stage.tests) for stage in history.stages.values()) >= MAX_TESTS
        if self._skips.get(old.place) == old.skips and old.skips is not None:
            return {name: test for name, test in left.items() if name not in idle}
        if old.runs and set(old.runs) <= {run.serial for run in history.runs.values()} and not is_cut:
            past = history.of_stage(*old.place)
            failed = [name for name, one in past.tests.items() if one.outcomes.rstrip("s")[-1:] in ("f", "k")]
            failed += [name for name, one in past.failing.items() if one.first_bad]
            absent = self._left_of_named(replace(old, tests=failed), knows_all)
            return {name: test for name, test in left.items() if name not in idle} | absent
        return None if self._stand_ins(old.place) else left

    def _idle(self, place: Place) -> set[str]:
        """The tests of a stage that neither passed nor count against it, as the skipped and the tolerated."""
        tests = self.tests.get(place, {})
        idle = {name for name, test in tests.items() if test.outcome in ("skipped", "xfailed")}
        idle |= {name for name, test in tests.items() if self.is_red(test) and not self.report.blocks(test)}
        return idle | (self._deselected.get(place, set()) - tests.keys())

    @cached_property
    def _skips(self) -> dict[Place, int]:
        return {place: digest(sorted(self._idle(place))) for place in self.tests}

    @cached_property
    def _deselected(self) -> dict[Place, set[str]]:
        return deselected_in(self.report.results)

    def _why(self, test: TestResult | None) -> str:
        if test and test.outcome in ("skipped", "xfailed"):
            return "skipped" if test.outcome == "skipped" else "expected to fail"
        if not test or test.outcome == "not-run" or not self.is_red(test):
            return "not run"
        return _OTHERWISE if self.report.blocks(test) else self.report.dispositions[test].value


def _own_places(problem: Problem) -> list[Place]:
    job = problem.job
    return [(job.id.mode, one) for one in job.id.stages if problem.stage in (one, None)] if job else []


def updated(branch: Branch, run: BranchRun) -> tuple[Branch, list[OpenCause]]:
    """The branch after a run, and the causes that are new."""
    ran = {(mode, stage): newest for mode, stage, newest in branch.ran}
    outdated = {place for place, newest in ran.items() if newest > run.id}
    causes, new = [], []
    for old in branch.causes:
        left = [one if one.place in outdated else run.still_waiting(one) for one in old.waiting]
        causes.append(replace(old, waiting=list(filter(None, left))))
    known = {mark: at for at, cause in reversed(list(enumerate(causes))) for mark in cause.marks}
    # A failed plan has no stages to wait for, and any later plan mends it.
    lasting = {
        at
        for at, old in enumerate(branch.causes)
        if not old.waiting and (run.planned is None or old.run > run.id)
    }
    for found in run.found:
        now = replace(found, waiting=[one for one in found.waiting if one.place not in outdated])
        if not now.waiting and (found.waiting or branch.newest > run.id):
            continue
        at = min((known[mark] for mark in now.marks if mark in known), default=None)
        if at is None and causes and len(causes[-1].marks) >= _MARKS_KEPT:
            at = len(causes) - 1  # There are too many to tell a new one.
        if at is None:
            new.append(now)
        else:
            causes[at] = _joined(causes[at], now)
            lasting.add(at)
    causes = [cause for at, cause in enumerate(causes) if cause.waiting or at in lasting]
    causes = sorted([*new, *causes], key=lambda cause: not cause.name)
    ran |= dict.fromkeys(run.finished - outdated, run.id)
    newest_first = sorted(((*place, newest) for place, newest in ran.items()), key=lambda one: -one[2])
    after = replace(
        branch,
        causes=causes,
        flakes=_flakes(branch, run, run.finished - outdated),
        ran=newest_first[:_STAGES_KEPT],
        writers=[*sorted(set(branch.writers) - {(run.id, run.attempt)})[-_RUNS_KEPT:], (run.id, run.attempt)],
    )
    return _with_rules(after, run), new


def _joined(old: OpenCause, now: OpenCause) -> OpenCause:
    waiting = {one.place: one for one in old.waiting}
    for one in now.waiting:
        waiting[one.place] = _both(waiting[one.place], one) if one.place in waiting else one
    marks = list(dict.fromkeys([*old.marks, *now.marks]))[:_MARKS_KEPT]
    words = now if old.name and now.run >= old.run else old
    first = old if old.arrival or not now.arrival or now.since > old.since else now
    return replace(
        words,
        marks=marks,
        waiting=list(waiting.values()),
        since=min(old.since, now.since),
        commit=first.commit,
        arrival=first.arrival,
        compare=first.compare,
    )


def _both(one: Waiting, other: Waiting) -> Waiting:
    newer = max(other, one, key=lambda each: each.run)
    runs = sorted({*one.runs, *other.runs})
    skips = one.skips if one.skips == other.skips else None
    if not (one.size and other.size):
        return one if one.size else other if other.size else newer
    if not (one.tests and other.tests):
        return replace(newer, size=max(one.size, other.size), tests=[], skips=skips, runs=runs)
    tests = sorted({*one.tests, *other.tests})
    why = Counter(one.why) - Counter({_OTHERWISE: one.size + other.size - len(tests)})
    return replace(newer, size=len(tests), tests=tests, skips=skips, runs=runs, why=why)


def _flakes(branch: Branch, run: BranchRun, fresh: set[Place]) -> list[Flake]:
    tests = [test for test in run.report.tests if (test.mode, test.stage) in fresh]
    if not (found := trends(run.report, tests)):
        return branch.flakes
    flakes = [one for one in branch.flakes if (one.mode, one.stage) not in fresh]
    if run.planned is not None and run.all_modes:
        flakes = [one for one in flakes if (one.mode, one.stage) in run.planned | run.left_out]
    for one in found["flakiest"]:
        test = tests[one["test"]]
        flakes.append(Flake(test.mode, test.stage, one_line(test.id, 200), *one["counts"]))
    return sorted(flakes, key=lambda one: -one.flaky / one.runs)[:FLAKIEST]


def _with_rules(branch: Branch, run: BranchRun) -> Branch:
    """Only a run of every test can tell that a rule matches nothing. Any run can tell that it matches."""
    executions = [one for one in run.report.results.executions if one.plan and one.id.stages]
    if not executions:
        return branch
    today = datetime.fromtimestamp(run.date, timezone.utc).date().isoformat()
    rules = {one_line(rule.name, 100): rule for one in executions for rule in one.rules}
    expired = [
        (name, rule.expires, one_line(rule.owner or "", 100))
        for name, rule in rules.items()
        if rule.expires and rule.expires < today
    ]
    unused = [one_line(name, 100) for name in run.report.unused_rules]
    if run.left_out or not run.all_modes or not run.finished.issuperset(run.planned or ()):
        unused = [name for name in branch.unused if name in unused]
    elif all(newest > run.id for *_, newest in branch.ran):
        return branch
    if branch.newest > run.id:  # Its rules may be out of date.
        expired = branch.expired
    unused = [name for name in unused if not any(name == one[0] for one in expired)]
    return replace(branch, expired=expired[:RULES_KEPT], unused=unused[:RULES_KEPT])


def after_damage(run: BranchRun) -> Branch:
    """Replaces a list that cannot be read, on which any test may have been."""
    places = sorted({*(run.planned or ()), *run.left_out})
    waiting = [replace(run.waiting(place), size=1) for place in places]
    name = "The earlier list cannot be read, so every test must pass."
    return Branch([OpenCause([1], name, run.date, run.id, waiting, True, run.commit)])


def ever_smaller(branch: Branch) -> Iterator[Branch]:
    """The branch with ever fewer names of tests, and then of causes. None of them closes sooner."""
    for causes, tests in ((30, 2000), (30, 200), (30, 20), (30, 2), (10, 2), (3, 0), (1, 0)):
        # Those that wait for no stage could not be told apart once they were joined.
        kept = sorted(branch.causes, key=lambda cause: (not cause.name, bool(cause.waiting)))
        kept, rest = kept[:causes], kept[causes:]
        if rest:
            others = OpenCause([], "", rest[0].since, max(one.run for one in rest))
            for one in rest:
                others = _joined(others, one)
            kept.append(others)
        yield replace(
            branch,
            causes=[
                replace(
                    cause,
                    waiting=[one if one.size <= tests else replace(one, tests=[]) for one in cause.waiting],
                )
                for cause in kept
            ],
        )
