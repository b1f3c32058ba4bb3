"""Says where a cause shows, by what sets its tests apart from the rest of the run."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from rocm_ci.results.model import FAILURES, Results, TestResult

_NAMED_MODES = 4


class Spread:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._modes = {job.id.mode for job in results.jobs if job.id.stages}
        self._arches = {job.arch for job in results.jobs} - {None}

    def of(self, tests: Sequence[TestResult]) -> str:
        parts = [self._in_modes(sorted({test.mode for test in tests}))]
        if len(stages := {test.stage for test in tests}) == 1 and len(self._stages) > 1:
            parts.append(f"in {stages.pop()}")
        if len(arches := {test.job.arch for test in tests}) == 1 and arches < self._arches:
            parts.append(f"only {arches.pop()}")
        return ", ".join(filter(None, [*parts, self._on_gpu(tests)]))

    def _in_modes(self, modes: list[str]) -> str:
        if len(self._modes) < 2:
            return ""
        if len(modes) == len(self._modes):
            return f"all {len(modes)} modes"
        if len(modes) > _NAMED_MODES:
            return f"{len(modes)} of {len(self._modes)} modes"
        return f"only {' and '.join(modes)}"

    def _on_gpu(self, tests: Sequence[TestResult]) -> str:
        places = {
            (test.job.host, attempt.devices)
            for test in tests
            for attempt in test.attempts
            if attempt.outcome in FAILURES
        }
        if len(places) != 1:
            return ""
        host, devices = places.pop()
        if len(devices) != 1 or len(self._gpus[host]) < 2:
            return ""
        word = "only" if len({test.id for test in tests}) > 1 else "on"  # One test shows no pattern.
        return f"{word} GPU {devices[0]}" + (f" of {host}" if host and len(self._gpus) > 1 else "")

    @cached_property
    def _stages(self) -> set[str]:
        return {test.stage for test in self._results.tests}

    @cached_property
    def _gpus(self) -> dict[str, set[str]]:
        gpus: dict[str, set[str]] = defaultdict(set)
        for test in self._results.tests:
            for attempt in test.attempts:
                gpus[test.job.host].update(attempt.devices)
        return gpus
