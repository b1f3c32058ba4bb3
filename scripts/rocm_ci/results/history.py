"""Durations and recent outcomes from earlier runs. Losing them costs only speed."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypedDict

import msgspec

from rocm_ci.results.model import FORMAT, Results, Seconds, TestResult

RECENT_RUNS = 20
MAX_TESTS = 600_000
MAX_BYTES = 256 * 2**20

_LETTERS = {"passed": "p", "xpassed": "p", "xfailed": "p", "skipped": "s", "flaky": "k"}


class Past(NamedTuple):
    seconds: Seconds | None  # Of its last attempt that ran to the end.
    outcomes: str  # Oldest first: p passed, f red, k flaky, s skipped.


class _StoredStage(TypedDict):
    mode: str
    stage: str
    tests: dict[str, Past]


class History:
    def __init__(self, stages: dict[tuple[str, str], dict[str, Past]] | None = None, fault: str = "") -> None:
        self._stages = stages or {}  # By mode and stage.
        self.workers: dict[tuple[str, str], tuple[int, bool]] = {}  # Likewise: what `auto` came to.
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
            stages = msgspec.convert(data["stages"], list[_StoredStage])
            history = cls({(stage["mode"], stage["stage"]): stage["tests"] for stage in stages})
            counts = msgspec.convert(data.get("workers", []), list[tuple[str, str, tuple[int, bool]]])
            history.workers = {(mode, stage): workers for mode, stage, workers in counts}
            return history
        except OSError as error:
            return cls(fault=f"{path}: {error.strerror}")
        except (ValueError, TypeError, KeyError, RecursionError):
            return cls(fault=f"{path} is damaged")

    def save(self, path: Path) -> None:
        path.write_bytes(self.to_json())

    def to_json(self) -> bytes:
        stages = [
            {"mode": mode, "stage": stage, "tests": tests} for (mode, stage), tests in self._stages.items()
        ]
        return json.dumps(
            {
                "format": FORMAT,
                "stages": stages,
                "workers": [(*key, one) for key, one in self.workers.items()],
            },
            separators=(",", ":"),
        ).encode()

    def updated(self, results: Results) -> "History":
        """The history with this run added. Past the size limit, the tests that ran longest ago go."""
        fresh: dict[tuple[str, str], dict[str, Past]] = {}
        for test in results.tests:
            if test.outcome == "not-run" or not test.attempts:
                continue
            key, last = (test.job.id.mode, test.stage), test.attempts[-1]
            past = self._past(test) or Past(None, "")
            seconds = past.seconds if last.outcome in ("crashed", "timeout") else round(last.seconds, 4)
            outcomes = past.outcomes[1 - RECENT_RUNS :] + _LETTERS.get(test.outcome, "f")
            fresh.setdefault(key, {})[test.id] = Past(seconds, outcomes)
        room = MAX_TESTS
        for key, tests in fresh.items():
            fresh[key] = dict(islice(tests.items(), room))
            room -= len(fresh[key])
        for key, tests in self._stages.items():
            kept = fresh.setdefault(key, {})
            older = list(islice((entry for entry in tests.items() if entry[0] not in kept), room))
            kept.update(older)
            room -= len(older)
        history = History({key: tests for key, tests in fresh.items() if tests})
        counts = {
            (job.id.mode, one.name): one.workers
            for job in results.jobs
            for one in job.stages
            if one.workers and one.whole
        }
        history.workers = self.workers | counts
        return history

    def before(self, results: Results) -> "History":
        """The history without this run, which a rerun will add anew."""
        stages = {key: dict(tests) for key, tests in self._stages.items()}
        for test in results.tests:
            tests = stages.get((test.mode, test.stage), {})
            if test.outcome != "not-run" and (past := tests.pop(test.id, None)) and len(past.outcomes) > 1:
                tests[test.id] = Past(past.seconds, past.outcomes[:-1])
        history = History({key: tests for key, tests in stages.items() if tests})
        history.workers = self.workers
        return history

    def for_stage(self, mode: str, stage: str) -> dict[str, Past]:
        """The tests' pasts, for scheduling. Another mode's or stage's record is a better guess than none."""
        if (mode, stage) in self._stages:
            return self._stages[mode, stage]
        nearest_last = sorted(self._stages, key=lambda key: (key[1] == stage, key[0] == mode, key))
        return {name: past for key in nearest_last for name, past in self._stages[key].items()}

    def ids(self, mode: str, stage: str) -> Iterable[str]:
        return self._stages.get((mode, stage), {}).keys()

    def recent(self, test: TestResult) -> str | None:
        past = self._past(test)
        return past.outcomes if past else None

    def flake_rate(self, test: TestResult) -> float | None:
        """The share of its recent runs that were flaky."""
        runs = (self.recent(test) or "").replace("s", "")
        return runs.count("k") / len(runs) if runs else None

    def _past(self, test: TestResult) -> Past | None:
        tests = self._stages.get((test.job.id.mode, test.stage))
        return tests.get(test.id) if tests else None
