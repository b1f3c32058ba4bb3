"""What earlier runs showed: each test's duration, recent outcomes and causes, and what each run tested.

Every key but `stages` and their `tests` is optional, and a release that does not know one skips it.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from rocm_ci.journal.failure_keys import is_released
from rocm_ci.journal.model import Results, TestResult
from rocm_ci.journal.past_run import PastRun
from rocm_ci.journal.records import SHORT_HASH, Execution, from_json, to_json
from rocm_ci.journal.stage_history import RECENT_RUNS, Entry, StageHistory, TestHistory, name_of
from rocm_ci.plan import LeftOut, Place

FORMAT = 1  # Of the history and of results.json, to which keys may be added.
KEPT_RUNS = 200
MAX_TESTS = 600_000
MAX_BYTES = 256 * 2**20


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
        """Writes what `to_json` gives, some tests at a time, so that the text is never held whole."""
        bare = History((replace(stage, tests={}) for stage in self.stages.values()), self.runs.values())
        first, *pieces = bare.to_json().split(b'"tests":{}', len(self.stages))
        with path.open("wb") as file:
            file.write(first)
            for stage, rest in zip(self.stages.values(), pieces, strict=True):
                tests, comma = iter(stage.tests.items()), b""
                file.write(b'"tests":{')
                while some := dict(islice(tests, 5000)):
                    file.write(comma + to_json(some)[1:-1])
                    comma = b","
                file.write(b"}" + rest)

    def to_json(self) -> bytes:
        return to_json(_File(FORMAT, list(self.stages.values()), list(self.runs.values())))

    def of_mode(self, mode: str) -> str:
        """What the verdict on one mode may need of it, as JSON. Empty if it lacks that mode."""
        own = [stage for stage in self.stages.values() if stage.mode == mode]
        return History(own, self.runs.values()).to_json().decode() if own else ""

    def updated(self, results: Results, run: PastRun, keys: Mapping[TestResult, str]) -> "History":
        """The history with a run and its failures' keys added. Past the size limit, old tests go."""
        number, whole, deselected = self._next_number, whole_stages(results), deselected_in(results)
        fresh = {
            place: self.of_stage(*place).added(
                (Entry.of(test, keys.get(test, "")) for test in tests),
                number,
                place in whole,
                deselected.get(place, ()),
            )
            for place, tests in _by_stage(results).items()
        }
        seconds: dict[Place, float] = defaultdict(float)
        for job in results.jobs:
            for stage in job.stages:
                if stage.whole and (place := (job.id.mode, stage.name)) in fresh:
                    fresh[place].workers = stage.workers or fresh[place].workers
                    if stage.gpu_time and place in whole:
                        seconds[place] += sum(stage.gpu_time.seconds.values())
                        fresh[place].gpu_seconds = round(seconds[place], 1)
        return self._with(run, fresh)

    def with_times(self, left_out: Iterable[LeftOut]) -> tuple[LeftOut, ...]:
        """Each with the GPU time of its last run. Earlier releases kept only the times of its tests."""

        def timed(one: LeftOut) -> LeftOut:
            if one.gpu_seconds is not None or not (past := self.stages.get((one.mode, one.stage))):
                return one
            seconds = past.gpu_seconds or sum(test.seconds or 0 for test in past.tests.values())
            return dataclasses.replace(one, gpu_seconds=seconds)

        return tuple(map(timed, left_out))

    def too_old(self, stage: StageHistory) -> int:
        """The number of the newest run that is too old to go by. Those that left the stage out are extra."""
        number = self.latest.number - RECENT_RUNS if self.latest else 0
        for run in reversed(self.runs.values()):
            number -= run.number > number and run.leaves_out and run.number not in stage.recent
        return number

    @property
    def _next_number(self) -> int:
        return self.latest.number + 1 if self.latest else 1

    def _with(self, run: PastRun, fresh: Mapping[Place, StageHistory]) -> "History":
        room, stages = MAX_TESTS, []
        for past in [*fresh.values(), *(past for key, past in self.stages.items() if key not in fresh)]:
            stages.append(past.limited(room))
            room -= len(stages[-1].tests)
        tested = {one.commit[:SHORT_HASH] for one in self.runs.values() if one.commit and one.parents}
        reach = next((at for at, one in enumerate(run.parents, 1) if one in tested), None)
        run = replace(run, number=self._next_number, parents=run.parents[:reach])
        return History((past for past in stages if past.tests), [*self.runs.values(), run][-KEPT_RUNS:])

    def size_with(self, results: Results) -> int:
        """How many tests it would have to keep with this run. Each mode's count apart."""
        known = sum(len(stage.tests) for stage in self.stages.values())
        if known + len(results.tests) <= MAX_TESTS:
            return known + len(results.tests)  # An upper bound is enough here.
        return known + sum(not self.recent(test) for test in results.tests)

    def merged(self, other: "History") -> "History":
        """With the recent runs that only the other has, each in its place, as after runs that overlap."""
        tokens = {run.token for run in self.runs.values()}
        kept = list(other.runs.values())[-RECENT_RUNS:]
        if not (lacking := [(run, other) for run in kept if run.serial and run.token not in tokens]):
            return self
        history = self.until(min(run.serial for run, _ in lacking))
        if len(self.runs) - len(history.runs) >= RECENT_RUNS:  # Its outcomes no longer reach back so far.
            return self.merged(
                History(other.stages.values(), (run for run in kept if run is not lacking[0][0]))
            )
        later = [(run, self) for run in list(self.runs.values())[len(history.runs) :]]
        for run, source in sorted([*lacking, *later], key=lambda pair: (pair[0].serial, pair[0].date)):
            history = history._with(run, dict(history._stages_with(run, source)))
        return history

    def _stages_with(self, run: PastRun, source: "History") -> Iterable[tuple[Place, StageHistory]]:
        for place, stage in source.stages.items():
            if run.number in stage.recent:
                own = self.of_stage(*place)
                new = own.added(
                    stage.entries_at(run.number), self._next_number, run.number in stage.whole, own.tests
                )
                yield place, replace(new, workers=stage.workers, gpu_seconds=stage.gpu_seconds)

    def until(self, serial: int) -> "History":
        """Without the runs that began after the one with this serial number."""
        history = self
        while (run := history.latest) and run.serial > serial:
            stages = (
                past.removed((one.name for one in past.entries_at(run.number)), run.number)
                if run.number in past.recent
                else past
                for past in history.stages.values()
            )
            history = History((past for past in stages if past.tests), list(history.runs.values())[:-1])
        return history

    def commits_between(self, good: PastRun, bad: PastRun) -> int | None:
        """How many commits of the branch came after `good`, up to `bad`. None if that is not known."""
        below = {
            run.commit[:SHORT_HASH]: run.parents for run in self.runs.values() if run.commit and run.parents
        }
        wanted, passed = (good.commit or "")[:SHORT_HASH], 0
        parents: Sequence[str] = bad.parents
        while parents and wanted not in parents:
            passed, parents = passed + len(parents), below.pop(parents[-1], ())
        return passed + parents.index(wanted) + 1 if parents else None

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
            past.removed(map(name_of, tests[key]), run) if key in tests else past
            for key, past in self.stages.items()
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

    def flakes(self, place: Place, name: str) -> list[str]:
        """The keys of a test's recent failures at commits where it passed too, be it on a retry."""
        stage = self.stages.get(place)
        if not stage or name not in stage.causes:
            return [""] * stage.tests[name].outcomes.count("k") if stage and name in stage.tests else []
        outcomes, keys = stage.tests[name].outcomes, stage.causes[name]
        aligned = zip(reversed(outcomes), [*reversed(keys), *[""] * len(outcomes)], strict=False)
        found = [key for letter, key in aligned if letter == "k"]
        entries = [
            (self.runs[run].setting(*place), entry)
            for run in stage.recent
            if run in self.runs and (entry := stage.entry_at(name, run))
        ]
        passed = {setting for setting, entry in entries if entry.letter in "pk"}
        return found + [entry.key for setting, entry in entries if entry.letter == "f" and setting in passed]

    def flakiness(self, place: Place, name: str) -> tuple[int, int]:
        """In how many of a test's recent runs it was flaky, and how many ran it."""
        past = self.of_stage(*place).tests.get(name)
        return len(self.flakes(place, name)), len(past.outcomes.replace("s", "")) if past else 0

    def flake_rate(self, test: TestResult) -> float | None:
        if not (outcomes := self.recent(test)) or ("k" not in outcomes and "f" not in outcomes):
            return None
        flaky, runs = self.flakiness((test.mode, test.stage), name_of(test))
        return flaky / runs


def deselected_in(results: Results) -> dict[Place, set[str]]:
    """The ids that each stage has, but that its own arguments left out, as pytest's `-m` and `-k` do."""
    ids: dict[Place, set[str]] = {}
    for job in results.jobs:
        for stage in job.stages:
            ids.setdefault((job.id.mode, stage.name), set()).update(stage.deselected)
    return ids


def whole_stages(results: Results) -> set[Place]:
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


def _by_stage(results: Results) -> dict[Place, list[TestResult]]:
    stages: dict[Place, list[TestResult]] = {}
    for test in results.tests:
        if test.outcome != "not-run" and test.attempts:
            stages.setdefault((test.job.id.mode, test.stage), []).append(test)
    return stages
