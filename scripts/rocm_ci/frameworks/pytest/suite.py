"""What pytest says of a stage's suite: its options, its tests, and what it counts for a whole run."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from rocm_ci.frameworks.pytest.plugin.messages import ALIKE, Configured, Listed, Warnings
from rocm_ci.journal.records import TestKey
from rocm_ci.plan import DEFAULT_TIMEOUT
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.selection import Listing, Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Policy
from rocm_ci.scheduling.time_limits import TimeLimits
from rocm_ci.terms import NUMBERS_IN_PARAMETERS

SHORTEST_IMPORT_LIMIT = 15.0  # A limit of a few seconds suits quick tests, but not a framework's import.

_PARAMETERS = re.compile(r"\[.*", re.DOTALL)
_Pair = tuple[float | None, float | None]


@dataclass
class File:
    ids: list[str]  # All that pytest collected from it, whether this job runs them or not.
    keys: list[TestKey]
    sums: list[int]  # Of their parameters.
    signature: int = 0


class Suite:
    def __init__(self, context: StageContext) -> None:
        self.options = Configured()  # Until a worker has told them.
        self.files: dict[str, File] | None = None  # By path, once a worker has listed them.
        self.collections: defaultdict[object, set[int]] = defaultdict(set)  # The slots that had each.
        self.cache: Path | None = None  # pytest's folder.
        self.warnings: list[Warnings] = []  # Each worker's count, with --max-warnings.
        self.lazy_results: set[TestKey] = set()
        self.first_alike: dict[str, Case] = {}  # Of each group of numbered cases whose values look alike.
        self.selected: list[Case] = []
        # By file in which a wait for the GPUs timed out: whether it leaves a kernel running on purpose.
        self.leaves_kernel: dict[str, bool] = {}
        self._told: set[str] = set()
        self._context = context
        self._occurrences: Counter[str] = Counter()

    @property
    def stopped_waiting(self) -> bool:
        return True in self.leaves_kernel.values()

    @property
    def groups_files(self) -> bool:
        """Whether the tests of each file must run in one process."""
        return self.options.dist in ("loadfile", "loadscope") or self._context.stage.isolate == "file"

    @property
    def import_limit(self) -> float:
        """The limit for what is no test: starting, importing one file, tearing a module down, and exiting."""
        seconds = self._context.stage.import_timeout
        if seconds is None:
            limits = [
                *self._flag_and_stage(self._context.stage.timeout, self.options.timeout),
                DEFAULT_TIMEOUT,
            ]
            usual = next(limit for limit in limits if limit is not None)
            seconds = usual and max(usual, SHORTEST_IMPORT_LIMIT)
        return seconds * self._context.project.time_factor or math.inf

    def limit_of(self, case: Case) -> float:
        """A test's full time limit."""
        return TimeLimits().of(case, self._policy().limits).seconds

    def is_news(self, what: str) -> bool:
        """Every worker may say the same thing, which is journalled once."""
        new = what not in self._told
        self._told.add(what)
        return new

    def is_agreed_by(self, slot: int) -> bool:
        """Whether there is just one collection, so that this slot's next worker need not give its own."""
        slots = list(self.collections.values())
        return self.files is not None and len(slots) <= 1 and all(slot in own for own in slots)

    def read(self, listed: Listed, unlisted: list[Unlisted]) -> Listing:
        """The tests of a worker's collection. Of one that was listed before, it gives just key and groups."""
        stage, scrub = self._context.stage, self._context.journal.scrub
        every = [test for _, _, tests in listed.runs for test in tests]
        keys = self._earlier_keys([test[0] for test in every])
        known = iter(self._matched_by_value(keys, [test[-1] for test in every]))
        is_first, self.files = not self.files, self.files or {}
        flag, usual = self._flag_and_stage(stage.reruns, self.options.reruns)
        reruns = int((usual or 0) if flag is None else flag)
        seen = self._occurrences
        cases, set_aside = [], set()
        for path, signature, tests in listed.runs:
            file = self.files.setdefault(path, File([], [], []))
            file.signature += signature if is_first else 0
            groups = (f"file {path}",) if self.groups_files else ()
            for test_id, line, function, marks, checksum in tests:
                if key := next(known):
                    cases.append(Case(key, path, groups=groups + (marks.groups if marks else ())))
                    continue
                name = scrub(test_id)  # Here, so that a rerun finds the test under its stored key.
                case = Case(
                    (name, seen[name]),
                    path,
                    len(file.ids),
                    line,
                    listed.functions[function],
                    None,
                    reruns,
                    groups,
                )
                seen[name] += 1
                file.ids.append(test_id)
                file.keys.append(case.key)
                file.sums.append(checksum)
                if marks:
                    case.timeout, case.groups = marks.timeout, groups + marks.groups
                    case.no_cases, case.numbered = marks.no_cases, marks.numbered and scrub(marks.numbered)
                    for group in marks.groups if marks.numbered else ():
                        if group.startswith(ALIKE):
                            self.first_alike.setdefault(group, case)
                    case.reruns = reruns if marks.reruns is None else marks.reruns
                if stage.multi_gpu_marked not in (None, bool(marks and marks.multi_gpu)):
                    set_aside.add(case)
                cases.append(case)
        # Doctests and tests can each report one file. It stands once, and a failure wins.
        failures_last = sorted(unlisted, key=lambda entry: entry.attempt.outcome != "skipped")
        unlisted = list({entry.id: entry for entry in failures_last}.values())
        return Listing(cases, self._policy(), unlisted, set_aside, deselected=listed.deselected)

    def _earlier_keys(self, ids: list[str]) -> list[TestKey | None]:
        """Finds each test among those listed before. Ids that vary by process are matched by place.

        Between cards only numbers may vary so, or `[cpu]` on one that sees no GPU would stand in for `[gpu]`.
        """
        has_cards = len({lease.cards for lease in self._context.leases}) > 1
        varying = NUMBERS_IN_PARAMETERS if has_cards else _PARAMETERS
        earlier = [
            pair for file in (self.files or {}).values() for pair in zip(file.ids, file.keys, strict=True)
        ]
        if not earlier:
            return [None] * len(ids)
        by_id, by_shape = defaultdict[str, list[TestKey]](list), defaultdict[str, list[TestKey]](list)
        for name, key in reversed(earlier):
            by_id[name].append(key)
        found = [by_id[name].pop() if by_id[name] else None for name in ids]
        for name, keys in by_id.items():
            by_shape[varying.sub("", name)] += keys
        unfound = {at: varying.sub("", name) for at, name in enumerate(ids) if not found[at]}
        alike = {shape for shape, size in Counter(unfound.values()).items() if size == len(by_shape[shape])}
        return [
            by_shape[unfound[at]].pop() if unfound.get(at) in alike else key for at, key in enumerate(found)
        ]

    def _matched_by_value(self, keys: list[TestKey | None], sums: list[int]) -> list[TestKey | None]:
        """Swaps the cases of a function that have each other's ids here, as the worker does to run them."""
        earlier = {
            key: checksum
            for file in (self.files or {}).values()
            for key, checksum in zip(file.keys, file.sums, strict=True)
        }
        astray = {at: key for at, key in enumerate(keys) if key and earlier[key] != sums[at]}
        by_value = defaultdict[tuple[str, int], list[TestKey]](list)
        for key in astray.values():
            by_value[_PARAMETERS.sub("", key[0]), earlier[key]].append(key)
        for at, key in astray.items():
            if same := by_value[_PARAMETERS.sub("", key[0]), sums[at]]:
                keys[at] = same.pop()
        return keys

    def _policy(self) -> Policy:
        context, stage = self._context, self._context.stage
        limits = context.limits(*self._flag_and_stage(stage.timeout, self.options.timeout))
        if stage.timeout is None:
            limits = replace(limits, source=self.options.timeout_source)
        # A sanitizer's reports are looked for between one test and the next, so none may run ahead.
        prefetches, stand_by = not (context.project.sanitizer or stage.ranks), stage.isolate == "worker"
        return Policy(limits, stage.isolate, self.options.maxfail, prefetches=prefetches, stand_by=stand_by)

    def _flag_and_stage(self, ours: float | None, theirs: _Pair) -> _Pair:
        """A setting as a flag gives it, and as the stage or else the ini file does."""
        flag, ini = theirs
        if self._context.plan.standalone and ours is not None:
            return ours, None
        return flag, ini if ours is None else ours
