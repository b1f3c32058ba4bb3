"""What earlier runs showed: each test's duration, recent outcomes and causes, and what each run tested.

Every key but `stages` and their `tests` is optional, and a release that does not know one skips it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from rocm_ci.journal.failure_keys import is_released, is_within
from rocm_ci.journal.model import Results, TestResult
from rocm_ci.journal.records import FAILURES, Execution, Seconds, from_json, to_json

FORMAT = 1  # Of the history and of results.json, to which keys may be added.
RECENT_RUNS = 20  # Of each test.
KEPT_RUNS = 200
MAX_TESTS = 600_000
MAX_BYTES = 256 * 2**20

_GONE = "gone"  # In place of the keys of a test that its stage no longer has.

LETTERS = {"passed": "p", "xpassed": "p", "xfailed": "p", "skipped": "s", "flaky": "k"}


def name_in_history(test_id: str, occurrence: int) -> str:
    """A test's id, and on a second line its occurrence, if it has one."""
    return f"{test_id}\n{occurrence}" if occurrence else test_id


def name_of(test: TestResult) -> str:
    return name_in_history(test.id, test.occurrence)


def id_in(name: str) -> str:
    return re.sub(r"\n\d+\Z", "", name)


class TestHistory(NamedTuple):
    """How one test of one stage has fared."""

    seconds: Seconds | None  # Of its last run that did not fail, so that no failure changes the order.
    outcomes: str  # Oldest first: p passed, f red, k flaky, s skipped or an xfail that never ran.


class FailingSince(NamedTuple):
    """Of a test that did not pass in its stage's latest run: the numbers of the runs around that."""

    last_good: int | None
    first_bad: int | None


class PastRun(Struct):
    """What one run tested, and its totals."""

    number: int
    token: str  # Of its first execution.
    commit: str | None
    date: Seconds
    facts: dict[str, dict[str, str]]  # By mode: the image, and the versions of ROCm and of key packages.
    tests: int = 0
    red: int = 0
    skipped: int = 0
    gpu_hours: Seconds = 0.0
    jobs: list[str] = []  # The tokens of its other jobs' first executions, as of shards.

    @classmethod
    def of(cls, results: Results, red: int) -> "PastRun":
        """Its number is 0, until a history takes it in."""
        first = min(results.executions, key=lambda one: not one.plan, default=None)
        facts = {
            job.id.mode: {**({"the image": job.first.image} if job.first.image else {}), **job.first.versions}
            for job in results.jobs
            if job.id.stages
        }
        times = (stage.gpu_time for job in results.jobs for stage in job.stages if stage.gpu_time)
        hours = round(sum(sum(time.seconds.values()) for time in times) / 3600, 4)
        skipped = sum(test.outcome == "skipped" for test in results.tests)
        token, commit, date = (first.token, first.commit, first.started) if first else ("", None, 0)
        others = [job.first.token for job in results.jobs if job.first.token != token]
        return cls(0, token, commit, date, facts, len(results.tests), red, skipped, hours, others)


class StageHistory(Struct):
    """How the tests of one stage in one mode have fared, by their names."""

    mode: str
    stage: str
    tests: dict[str, TestHistory] = {}
    causes: dict[str, list[str]] = {}  # Keys, for the last of a test's `outcomes`.
    failing: dict[str, FailingSince] = field(default_factory=dict, name="lapses")
    runs: list[int] = []  # The numbers of its last two.
    workers: tuple[int, bool] | None = None  # What `auto` came to, and whether it had settled.
    # Older releases wrote a pass for an xfail that never ran. These tests have not run since. None: all.
    unsure: dict[str, bool] | None = None

    def is_unsure(self, name: str) -> bool:
        return self.unsure is None or name in self.unsure

    def has_passed(self, name: str, test: TestResult) -> bool:
        """Whether it remembers a pass under this name that cannot have been the xfail that `test` is."""
        outcomes = self.tests[name].outcomes if name in self.tests else ""
        return "k" in outcomes or ("p" in outcomes and not (test.is_unrun_xfail and self.is_unsure(name)))

    def failing_since(self, name: str) -> FailingSince:
        past = self.tests.get(name)
        passed = past and past.outcomes[-1:] in "pk" and self.runs
        return self.failing.get(name) or FailingSince(self.runs[-1] if passed else None, None)

    def last_cause(self, name: str) -> str | None:
        return self.causes.get(name, [""])[-1] or None

    def comes_and_goes(self, name: str, cause: str | None) -> bool:
        """Whether it has failed with this cause at two separate times, with a pass between."""
        keys = self.causes.get(name, ())
        letters = self.tests[name].outcomes[-len(keys) :] if keys else ""
        marks = ("x" * is_within(cause, key) + letter for key, letter in zip(keys, letters, strict=False))
        return bool(re.search("x.*[pk].*x", "".join(marks)))

    def failing_since_with(self, name: str, cause: str | None, run: int) -> FailingSince:
        """The same for a test that is red in this run. A new cause began now, even if the test was red."""
        earlier = self.last_cause(name)
        if self.runs and earlier not in (None, _GONE) and not is_within(cause, earlier):
            return FailingSince(self.runs[-1], run)
        last_good, first_bad = self.failing_since(name)
        return FailingSince(last_good, first_bad or run)

    def added(
        self, tests: list[TestResult], keys: Mapping[TestResult, str], run: int, is_whole: bool
    ) -> "StageHistory":
        """With `is_whole`, the stage has no other tests than these."""
        new = replace(self, tests={}, causes=dict(self.causes), failing={}, runs=[*self.runs[-1:], run])
        for test in tests:
            name, last, key = name_of(test), test.attempts[-1], keys.get(test)
            past = self.tests.get(name) or TestHistory(None, "")
            seconds = past.seconds if last.outcome in FAILURES else round(last.seconds, 4)
            letter = "s" if test.is_unrun_xfail else LETTERS.get(test.outcome, "f")
            if standing := test.is_unrun_xfail and self.is_unsure(name):
                past = past._replace(outcomes=past.outcomes.replace("p", "s"))
            new.tests[name] = TestHistory(seconds, past.outcomes[1 - RECENT_RUNS :] + letter)
            if key or name in self.causes:
                new.causes[name] = [*self.causes.get(name, ())[1 - RECENT_RUNS :], key or ""]
            if letter == "f":
                new.failing[name] = self.failing_since_with(name, key, run)
            elif letter == "s" and not standing:
                new.failing[name] = self.failing_since(name)
        for name in (name for name in self.tests if name not in new.tests):
            new.failing[name] = self.failing_since(name)
            if is_whole and name in self.causes:
                new.causes[name] = [_GONE]
        older = (name_of(test) for test in tests if test.outcome == "xfailed" and test.job.first.format < 3)
        absent = (name for name in self.tests if name not in new.tests)
        new.unsure = dict.fromkeys([*filter(self.is_unsure, absent), *older], True)
        new.tests |= {name: past for name, past in self.tests.items() if name not in new.tests}
        return new

    def removed(self, tests: Iterable[TestResult], run: int | None) -> "StageHistory":
        old = replace(
            self,
            tests=dict(self.tests),
            causes=dict(self.causes),
            failing=dict(self.failing),
            runs=self.runs[:-1],
        )
        for name in set(map(name_of, tests)) & self.tests.keys():
            past = old.tests.pop(name)
            if past.outcomes[:-1]:
                old.tests[name] = TestHistory(past.seconds, past.outcomes[:-1])
            old.causes[name] = self.causes.get(name, [])[:-1]
            if name in old.failing and old.failing[name].first_bad == run:
                old.failing[name] = old.failing[name]._replace(first_bad=None)
        return old.limited(len(old.tests))

    def limited(self, room: int) -> "StageHistory":
        tests = dict(islice(self.tests.items(), room)) if room < len(self.tests) else self.tests
        causes = {name: keys for name, keys in self.causes.items() if name in tests and any(keys)}
        return replace(
            self,
            tests=tests,
            causes=causes,
            unsure=self.unsure and {name: True for name in self.unsure if name in tests},
            failing={name: one for name, one in self.failing.items() if name in tests},
        )

    def renumbered(self, numbers: Mapping[int | None, int]) -> "StageHistory":
        failing = {name: FailingSince(*map(numbers.get, since)) for name, since in self.failing.items()}
        return replace(self, failing=failing, runs=[numbers[run] for run in self.runs if run in numbers])


class _File(Struct):
    format: int
    stages: list[StageHistory]
    runs: list[PastRun] = []


class _Heading(Struct):
    format: int


class History:
    """The earlier runs of one branch. A baseline is a history of one run."""

    def __init__(
        self, stages: Iterable[StageHistory] = (), runs: Iterable[PastRun] = (), error: str = ""
    ) -> None:
        self.stages = {(stage.mode, stage.stage): stage for stage in stages}
        self.runs = {run.number: run for run in runs}  # Oldest first.
        self.error = error  # Why the file was of no use.

    @classmethod
    def load(cls, path: Path | None) -> "History":
        if path is None:
            return cls()
        try:
            path = path / "history.json" if path.is_dir() else path
            if path.stat().st_size > MAX_BYTES:
                return cls(error=f"{path} is larger than {MAX_BYTES // 2**20} MiB")
            return cls.parse(path.read_bytes(), str(path))
        except OSError as error:
            return cls(error=f"{path}: {error.strerror}")

    @classmethod
    def parse(cls, data: bytes | str, origin: str) -> "History":
        try:
            if (version := from_json(data, _Heading).format) > FORMAT:
                return cls(error=f"{origin} has format {version}, which is newer than this rocm-ci")
            file = from_json(data, _File)
        except (ValueError, RecursionError):
            return cls(error=f"{origin} is damaged")
        return cls(file.stages, file.runs)

    @classmethod
    def joined(cls, parts: Iterable["History"]) -> "History":
        """One history of several, as of modes that ran apart. Of two that have a stage, the later counts."""
        parts = [part for part in parts if part.stages]
        if all(part.runs == parts[0].runs for part in parts):
            runs = parts[0].runs.values() if parts else ()
            return cls((stage for part in parts for stage in part.stages.values()), runs)
        by_token = {run.token: run for part in parts for run in part.runs.values()}
        in_order = sorted(by_token.values(), key=lambda run: (run.date, run.token))
        numbers = {run.token: number for number, run in enumerate(in_order, 1)}
        stages = (
            stage.renumbered({run.number: numbers[run.token] for run in part.runs.values()})
            for part in parts
            for stage in part.stages.values()
        )
        return cls(stages, (replace(run, number=numbers[run.token]) for run in in_order))

    @property
    def latest(self) -> PastRun | None:
        return next(reversed(self.runs.values()), None)

    def save(self, path: Path) -> None:
        path.write_bytes(self.to_json())

    def to_json(self) -> bytes:
        return to_json(_File(FORMAT, list(self.stages.values()), list(self.runs.values())))

    def of_mode(self, mode: str) -> str:
        """What the verdict on one mode may need of it, as JSON. Empty if it lacks that mode."""
        own = [stage for stage in self.stages.values() if stage.mode == mode]
        return History(own, self.runs.values()).to_json().decode() if own else ""

    def updated(self, results: Results, run: PastRun, keys: Mapping[TestResult, str]) -> "History":
        """The history with a run and its failures' keys added. Past the size limit, old tests go."""
        run = replace(run, number=self.latest.number + 1 if self.latest else 1)
        whole = whole_stages(results)
        fresh = {
            key: self.of_stage(*key).added(tests, keys, run.number, key in whole)
            for key, tests in _by_stage(results).items()
        }
        for job in results.jobs:
            for stage in job.stages:
                if stage.workers and stage.whole and (job.id.mode, stage.name) in fresh:
                    fresh[job.id.mode, stage.name].workers = stage.workers
        room, stages = MAX_TESTS, []
        for past in [*fresh.values(), *(past for key, past in self.stages.items() if key not in fresh)]:
            stages.append(past.limited(room))
            room -= len(stages[-1].tests)
        return History((past for past in stages if past.tests), [*self.runs.values(), run][-KEPT_RUNS:])

    def holds(self, executions: Iterable[Execution]) -> bool:
        """Whether its latest run is, or includes, this very one, which must not be compared with itself."""
        tokens = {self.latest.token, *self.latest.jobs} if self.latest else set()
        return any(execution.token in tokens for execution in executions)

    def before(self, results: Results) -> "History":
        """The history without this run, which a rerun will add anew."""
        if self.runs and not self.holds(results.executions):
            return self
        tests, run = _by_stage(results), self.latest.number if self.latest else None
        stages = (
            past.removed(tests[key], run) if key in tests else past for key, past in self.stages.items()
        )
        if any(last.continues and last.ended is None for last in results.executions[-1:]):
            # This may lack what a killed rerun added, and then an earlier run's cause would seem the latest.
            stages = (replace(past, causes={}) for past in stages)
        return History((past for past in stages if past.tests), list(self.runs.values())[:-1])

    def for_stage(self, mode: str, stage: str) -> dict[str, TestHistory]:
        """The tests' histories, for scheduling. Another mode's or stage's is a better guess than none."""
        if (mode, stage) in self.stages:
            return self.stages[mode, stage].tests
        nearest_last = sorted(self.stages, key=lambda key: (key[1] == stage, key[0] == mode, key))
        return {name: past for key in nearest_last for name, past in self.stages[key].tests.items()}

    def of_stage(self, mode: str, stage: str) -> StageHistory:
        return self.stages.get((mode, stage)) or StageHistory(mode, stage)

    def recent(self, test: TestResult) -> str | None:
        stage = self.stages.get((test.job.id.mode, test.stage))
        past = stage.tests.get(name_of(test)) if stage else None
        return past.outcomes if past else None

    def has_released_key(self, test: TestResult) -> bool:
        """Whether an earlier release recorded one of the test's failures."""
        stage = self.stages.get((test.mode, test.stage))
        return any(map(is_released, stage.causes.get(name_of(test), ()))) if stage else False

    def flake_rate(self, test: TestResult) -> float | None:
        outcomes = self.recent(test)
        return flake_rate(outcomes) if outcomes else None


def flake_rate(outcomes: str) -> float | None:
    """The share of a test's recent runs that were flaky, or red if it comes and goes."""
    runs = outcomes.replace("s", "")
    bad = runs.count("k") + (runs.count("f") if "f" in runs and re.search("f[pk]+f", runs) else 0)
    return bad / len(runs) if runs else None


def whole_stages(results: Results) -> set[tuple[str, str]]:
    """The modes and stages of which these results have every test, each with an outcome."""
    unfinished = {(test.mode, test.stage) for test in results.tests if test.outcome == "not-run"}
    shards = Counter((job.id.mode, stage) for job in results.jobs for stage in job.id.stages)
    return {
        (job.id.mode, stage)
        for job in results.jobs
        for stage in job.id.stages
        if not (job.first.plan and job.first.plan.only)
        and (not job.id.shard or shards[job.id.mode, stage] >= job.id.shard.of)
    } - unfinished


def _by_stage(results: Results) -> dict[tuple[str, str], list[TestResult]]:
    stages: dict[tuple[str, str], list[TestResult]] = {}
    for test in results.tests:
        if test.outcome != "not-run" and test.attempts:
            stages.setdefault((test.job.id.mode, test.stage), []).append(test)
    return stages
