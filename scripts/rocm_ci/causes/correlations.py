"""Says where a cause shows, by what sets its tests apart from those that passed."""

import re
from collections import defaultdict
from collections.abc import Sequence

from rocm_ci.journal.model import Results, TestResult
from rocm_ci.journal.records import FAILURES

_NAMED_MODES = 4
_NAMED_PARAMETERS = 2
_DTYPE = re.compile(r"(?<![a-z])(?:b?float|b?fp?|u?int|complex)(?:4|8|16|32|64|128)(?!\d)")


def _function(test: TestResult) -> str:
    """What siblings share: their function, up to the type in its name."""
    above, _, name = test.function.rpartition("::")
    return f"{above}::{_DTYPE.split(name)[0]}"


def _parameters(test_id: str) -> set[str]:
    head, _, parameters = test_id.partition("[")
    words = {word for word in parameters.removesuffix("]").split("-") if word[:1].isalpha()}
    return words or set(_DTYPE.findall(head.rpartition("::")[2]))


class Correlations:
    """A mode, an architecture or a card is named only if one of the same tests passed on another."""

    def __init__(self, results: Results, red: Sequence[TestResult]) -> None:
        self._modes = {job.id.mode for job in results.jobs if job.id.stages}
        self._hosts = {job.first.host for job in results.jobs}
        self._stages = {test.stage for test in results.tests}
        files = {test.path for test in red}
        self._passed: dict[str, list[TestResult]] = defaultdict(list)
        self._siblings: dict[tuple[str, str], set[str]] = defaultdict(set)
        for test in results.tests:
            if test.path in files and any(attempt.outcome == "passed" for attempt in test.attempts):
                self._passed[test.id].append(test)
                if test.outcome == "passed":
                    self._siblings[test.mode, _function(test)].add(test.id)

    def of(self, tests: Sequence[TestResult]) -> str:
        passed = [one for test_id in {test.id for test in tests} for one in self._passed.get(test_id, ())]
        parts = [self._with_parameters(tests), self._in_modes({test.mode for test in tests}, passed)]
        if len(stages := {test.stage for test in tests}) == 1 and len(self._stages) > 1:
            parts.append(f"in {stages.pop()}")
        arches = {test.job.first.arch for test in tests}
        if (
            len(arches) == 1
            and None not in arches
            and {one.job.first.arch for one in passed} - {None, *arches}
        ):
            parts.append(f"only {arches.pop()}")
        return ", ".join(filter(None, [*parts, self._on_gpu(tests, passed)]))

    def _with_parameters(self, tests: Sequence[TestResult]) -> str:
        shared = set.intersection(*(_parameters(test.id) for test in tests))
        if not shared:
            return ""
        functions = {(test.mode, _function(test)) for test in tests}
        siblings = {one for function in functions for one in self._siblings.get(function, ())}
        own = sorted(shared.difference(*map(_parameters, siblings)))
        return f"only {' with '.join(own)}" if siblings and 0 < len(own) <= _NAMED_PARAMETERS else ""

    def _in_modes(self, modes: set[str], passed: Sequence[TestResult]) -> str:
        if len(self._modes) < 2:
            return ""
        if len(modes) == len(self._modes):
            return "in both modes" if len(modes) == 2 else f"in all {len(modes)} modes"
        if len(modes) > _NAMED_MODES:
            return f"{len(modes)} of {len(self._modes)} modes"
        return f"only {' and '.join(sorted(modes))}" if {one.mode for one in passed} - modes else ""

    def _on_gpu(self, tests: Sequence[TestResult], passed: Sequence[TestResult]) -> str:
        places = {
            (test.job.first.host, attempt.devices)
            for test in tests
            for attempt in test.attempts
            if attempt.outcome in FAILURES
        }
        modes = {test.mode for test in tests}  # A pass in a mode that never failed says nothing of the card.
        healthy = {
            (test.job.first.host, attempt.devices)
            for test in passed
            for attempt in test.attempts
            if test.mode in modes and attempt.outcome == "passed" and attempt.devices
        }
        if len(places) != 1 or not healthy - places:
            return ""
        host, devices = places.pop()
        if len(devices) != 1:
            return ""
        word = "only" if len({test.id for test in tests}) > 1 else "on"  # One test shows no pattern.
        return f"{word} GPU {devices[0]}" + (f" of {host}" if host and len(self._hosts) > 1 else "")
