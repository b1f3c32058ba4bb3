"""What earlier runs showed: each test's duration, recent outcomes and causes, and what each run tested.

Every key but `stages` and their `tests` is optional, and a release that does not know one skips it.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from rocm_ci.results.model import FORMAT, Results, Seconds, TestResult
from rocm_ci.results.reader import read_results

RECENT_RUNS = 20  # Of each test.
KEPT_RUNS = 200
MAX_TESTS = 600_000
MAX_BYTES = 256 * 2**20

KEY_JOINT = "+"  # Between the hashes of a cause's key, one for each fault.
_GONE = "gone"  # In place of the keys of a test that its stage no longer has.

_LETTERS = {"passed": "p", "xpassed": "p", "xfailed": "p", "skipped": "s", "flaky": "k"}


def is_within(key: str | None, earlier: str | None) -> bool:
    """Whether every fault of one key is among those of an earlier key."""
    return bool(key and earlier and set(key.split(KEY_JOINT)) <= set(earlier.split(KEY_JOINT)))


def name_of(test: TestResult) -> str:
    """A test's name in its stage's history: its id, and on a second line its occurrence, if it has one."""
    return f"{test.id}\n{test.occurrence}" if test.occurrence else test.id


def id_in(name: str) -> str:
    return re.sub(r"\n\d+\Z", "", name)


class Past(NamedTuple):
    seconds: Seconds | None  # Of its last attempt that ran to the end.
    outcomes: str  # Oldest first: p passed, f red, k flaky, s skipped.


class Lapse(NamedTuple):
    """Of a test that did not pass in its stage's latest run: the numbers of the runs around that."""

    last_good: int | None
    first_bad: int | None


@dataclass
class PastRun:
    number: int
    token: str  # Of its first execution.
    commit: str | None
    date: Seconds
    facts: dict[str, dict[str, str]]  # By mode: the image, and the versions of ROCm and of key packages.
    tests: int = 0
    red: int = 0
    skipped: int = 0
    gpu_hours: Seconds = 0.0

    @classmethod
    def of(cls, results: Results, number: int) -> "PastRun":
        first = next((one for one in results.executions if one.plan), None) or next(
            iter(results.executions), None
        )
        facts = {
            job.id.mode: {**({"the image": job.first.image} if job.first.image else {}), **job.first.versions}
            for job in results.jobs
            if job.id.stages
        }
        seconds = sum(sum(stage.gpu_seconds.values()) for job in results.jobs for stage in job.stages)
        return cls(
            *(
                number,
                first.token if first else "",
                first.commit if first else None,
                first.started if first else 0,
                facts,
            ),
            tests=len(results.tests),
            red=sum(test.red for test in results.tests),
            skipped=sum(test.outcome == "skipped" for test in results.tests),
            gpu_hours=round(seconds / 3600, 4),
        )


@dataclass
class StagePast:
    mode: str
    stage: str
    tests: dict[str, Past] = field(default_factory=dict)
    causes: dict[str, list[str]] = field(default_factory=dict)  # Keys, for the last of a test's `outcomes`.
    lapses: dict[str, Lapse] = field(default_factory=dict)
    runs: list[int] = field(default_factory=list)  # The numbers of its last two.
    workers: tuple[int, bool] | None = None  # What `auto` came to, and whether it had settled.

    def lapse(self, name: str) -> Lapse:
        past = self.tests.get(name)
        passed = past and past.outcomes[-1:] in "pk" and self.runs
        return self.lapses.get(name) or Lapse(self.runs[-1] if passed else None, None)

    def last_cause(self, name: str) -> str | None:
        return self.causes.get(name, [""])[-1] or None

    def comes_and_goes(self, name: str, cause: str | None) -> bool:
        """Whether it has failed with this cause at two separate times, with a pass between."""
        keys = self.causes.get(name, ())
        letters = self.tests[name].outcomes[-len(keys) :] if keys else ""
        marks = ("x" * is_within(cause, key) + letter for key, letter in zip(keys, letters, strict=False))
        return bool(re.search("x.*[pk].*x", "".join(marks)))

    def lapse_with(self, name: str, cause: str | None, run: int) -> Lapse:
        """The lapse of a test that is red in this run. A new cause began now, even if the test was red."""
        earlier = self.last_cause(name)
        if self.runs and earlier not in (None, _GONE) and not is_within(cause, earlier):
            return Lapse(self.runs[-1], run)
        last_good, first_bad = self.lapse(name)
        return Lapse(last_good, first_bad or run)

    def added(self, tests: list[TestResult], run: int, is_whole: bool) -> "StagePast":
        """With `is_whole`, the stage has no other tests than these."""
        new = replace(self, tests={}, causes=dict(self.causes), lapses={}, runs=[*self.runs[-1:], run])
        for test in tests:
            name, last = name_of(test), test.attempts[-1]
            past = self.tests.get(name) or Past(None, "")
            seconds = past.seconds if last.outcome in ("crashed", "timeout") else round(last.seconds, 4)
            letter = _LETTERS.get(test.outcome, "f")
            new.tests[name] = Past(seconds, past.outcomes[1 - RECENT_RUNS :] + letter)
            if test.cause_key or name in self.causes:
                new.causes[name] = [*self.causes.get(name, ())[1 - RECENT_RUNS :], test.cause_key or ""]
            if letter == "f":
                new.lapses[name] = self.lapse_with(name, test.cause_key, run)
            elif letter == "s":
                new.lapses[name] = self.lapse(name)
        for name in (name for name in self.tests if name not in new.tests):
            new.lapses[name] = self.lapse(name)
            if is_whole and name in self.causes:
                new.causes[name] = [_GONE]
        new.tests |= {name: past for name, past in self.tests.items() if name not in new.tests}
        return new

    def removed(self, tests: Iterable[TestResult], run: int | None) -> "StagePast":
        old = replace(
            self,
            tests=dict(self.tests),
            causes=dict(self.causes),
            lapses=dict(self.lapses),
            runs=self.runs[:-1],
        )
        for name in set(map(name_of, tests)) & self.tests.keys():
            past = old.tests.pop(name)
            if past.outcomes[:-1]:
                old.tests[name] = Past(past.seconds, past.outcomes[:-1])
            old.causes[name] = self.causes.get(name, [])[:-1]
            if name in old.lapses and old.lapses[name].first_bad == run:
                old.lapses[name] = old.lapses[name]._replace(first_bad=None)
        return old.limited(len(old.tests))

    def limited(self, room: int) -> "StagePast":
        tests = dict(islice(self.tests.items(), room)) if room < len(self.tests) else self.tests
        causes = {name: keys for name, keys in self.causes.items() if name in tests and any(keys)}
        return replace(
            self,
            tests=tests,
            causes=causes,
            lapses={name: one for name, one in self.lapses.items() if name in tests},
        )


class History:
    def __init__(
        self, stages: Iterable[StagePast] = (), runs: Iterable[PastRun] = (), fault: str = ""
    ) -> None:
        self.stages = {(stage.mode, stage.stage): stage for stage in stages}
        self.runs = {run.number: run for run in runs}  # Oldest first.
        self.fault = fault  # Why the file was of no use.

    @classmethod
    def load(cls, path: Path | None) -> "History":
        if path is None:
            return cls()
        try:
            path = path / "history.json" if path.is_dir() else path
            if path.stat().st_size > MAX_BYTES:
                return cls(fault=f"{path} is larger than {MAX_BYTES // 2**20} MiB")
            data = json.loads(path.read_bytes())
            if data["format"] > FORMAT:
                return cls(fault=f"{path} has format {data['format']}, which is newer than this rocm-ci")
            return cls(
                msgspec.convert(data["stages"], list[StagePast]),
                msgspec.convert(data.get("runs", []), list[PastRun]),
            )
        except OSError as error:
            return cls(fault=f"{path}: {error.strerror}")
        except (ValueError, TypeError, KeyError, RecursionError):
            return cls(fault=f"{path} is damaged")

    @classmethod
    def used_by(cls, folder: Path) -> "History":
        """The history that a folder's run was compared with. Empty if its file does not tell."""
        history = cls.load(folder)
        results = read_results(folder) if history.latest else None
        return history.before(results) if results and history.holds(results) else cls()

    @property
    def latest(self) -> PastRun | None:
        return next(reversed(self.runs.values()), None)

    def save(self, path: Path) -> None:
        path.write_bytes(self.to_json())

    def to_json(self) -> bytes:
        data = {"format": FORMAT, "stages": list(self.stages.values()), "runs": list(self.runs.values())}
        return json.dumps(data, separators=(",", ":"), default=vars).encode()

    def updated(self, results: Results) -> "History":
        """The history with these judged results added. Past the size limit, the oldest tests go."""
        run = PastRun.of(results, self.latest.number + 1 if self.latest else 1)
        whole = whole_stages(results)
        fresh = {
            key: (self.stages.get(key) or StagePast(*key)).added(tests, run.number, key in whole)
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

    def holds(self, results: Results) -> bool:
        """Whether its latest run is this very one, which must not be compared with itself."""
        return bool(
            self.latest and self.latest.token in {execution.token for execution in results.executions}
        )

    def before(self, results: Results) -> "History":
        """The history without this run, which a rerun will add anew."""
        if self.runs and not self.holds(results):
            return self
        tests, run = _by_stage(results), self.latest.number if self.latest else None
        stages = (
            past.removed(tests[key], run) if key in tests else past for key, past in self.stages.items()
        )
        if any(last.continues and last.ended is None for last in results.executions[-1:]):
            # This may lack what a killed rerun added, and then an earlier run's cause would seem the latest.
            stages = (replace(past, causes={}) for past in stages)
        return History((past for past in stages if past.tests), list(self.runs.values())[:-1])

    def for_stage(self, mode: str, stage: str) -> dict[str, Past]:
        """The tests' pasts, for scheduling. Another mode's or stage's record is a better guess than none."""
        if (mode, stage) in self.stages:
            return self.stages[mode, stage].tests
        nearest_last = sorted(self.stages, key=lambda key: (key[1] == stage, key[0] == mode, key))
        return {name: past for key in nearest_last for name, past in self.stages[key].tests.items()}

    def of_stage(self, mode: str, stage: str) -> StagePast:
        return self.stages.get((mode, stage)) or StagePast(mode, stage)

    def recent(self, test: TestResult) -> str | None:
        stage = self.stages.get((test.job.id.mode, test.stage))
        past = stage.tests.get(name_of(test)) if stage else None
        return past.outcomes if past else None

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
        if not (job.first.plan or {}).get("only")
        and (not job.id.shard or shards[job.id.mode, stage] >= job.id.shard.of)
    } - unfinished


def _by_stage(results: Results) -> dict[tuple[str, str], list[TestResult]]:
    stages: dict[tuple[str, str], list[TestResult]] = {}
    for test in results.tests:
        if test.outcome != "not-run" and test.attempts:
            stages.setdefault((test.job.id.mode, test.stage), []).append(test)
    return stages
