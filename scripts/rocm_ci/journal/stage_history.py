"""How the tests of one stage have fared in its recent runs, and what each of those runs made of a test."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from rocm_ci.journal.failure_keys import is_within, lacks_only_kernel
from rocm_ci.journal.model import TestResult
from rocm_ci.journal.records import FAILURES, Seconds

RECENT_RUNS = 20  # Of each test.
LETTERS = {"passed": "p", "xpassed": "p", "xfailed": "p", "skipped": "s", "flaky": "k"}

_GONE = "gone"  # In place of the keys of a test that its stage no longer has.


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


class Entry(NamedTuple):
    """What one run made of one test."""

    name: str
    letter: str
    key: str = ""  # Of its failures.
    seconds: float | None = None  # None leaves the test's as they are.
    is_unrun_xfail: bool = False
    is_unsure: bool = False  # As in `StageHistory.unsure`.

    @classmethod
    def of(cls, test: TestResult, key: str) -> "Entry":
        last, idle = test.attempts[-1], test.is_unrun_xfail
        seconds = None if last.outcome in FAILURES else round(last.seconds, 4)
        unsure = test.outcome == "xfailed" and test.job.first.format < 3
        return cls(name_of(test), "s" if idle else LETTERS.get(test.outcome, "f"), key, seconds, idle, unsure)


class StageHistory(Struct):
    """How the tests of one stage in one mode have fared, by their names."""

    mode: str
    stage: str
    tests: dict[str, TestHistory] = {}
    causes: dict[str, list[str]] = {}  # Keys, for the last of a test's `outcomes`.
    failing: dict[str, FailingSince] = field(default_factory=dict, name="lapses")
    runs: list[int] = []  # The numbers of its last two.
    workers: tuple[int, bool] | None = None  # What `auto` came to, and whether it had settled.
    gpu_seconds: Seconds | None = None  # Of its last whole run.
    # Older releases wrote a pass for an xfail that never ran. These tests have not run since. None: all.
    unsure: dict[str, bool] | None = None
    # These three tell which run each of a test's outcomes came from. Older releases did not record that.
    recent: list[int] = []  # The numbers of its latest runs, oldest first.
    missed: dict[str, int] = {}  # A bit for each of them that did not reach the test. The lowest is the last.
    whole: list[int] = []  # Those of them that had every test.

    def entry_at(self, name: str, run: int) -> Entry | None:
        """None if that run did not reach the test, or is not among the recent ones."""
        if run not in self.recent or name not in self.tests:
            return None
        later, missed = len(self.recent) - 1 - self.recent.index(run), self.missed.get(name, 0)
        back = later + 1 - (missed % 2**later).bit_count()
        outcomes, keys = self.tests[name].outcomes, self.causes.get(name, ())
        if missed >> later & 1 or back > len(outcomes):
            return None
        key = keys[-back] if back <= len(keys) else ""
        return Entry(name, outcomes[-back], "" if key == _GONE else key)

    def entries_at(self, run: int) -> Iterator[Entry]:
        found = filter(None, (self.entry_at(name, run) for name in self.tests))
        return (entry._replace(seconds=self.tests[entry.name].seconds) for entry in found)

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

    def failing_since_with(self, name: str, cause: str | None, run: int) -> FailingSince:
        """The same for a test that is red in this run. A new cause began now, even if the test was red."""
        earlier = self.last_cause(name)
        is_alike = is_within(cause, earlier) or lacks_only_kernel(cause or "", earlier or "")
        if self.runs and earlier not in (None, _GONE) and not is_alike:
            return FailingSince(self.runs[-1], run)
        last_good, first_bad = self.failing_since(name)
        return FailingSince(last_good, first_bad or run)

    def added(
        self, entries: Iterable[Entry], run: int, is_whole: bool, deselected: Container[str] = ()
    ) -> "StageHistory":
        """With `is_whole`, the stage has no other tests than these and the ids in `deselected`."""
        recent = [*self.recent[1 - RECENT_RUNS :], run]
        new = replace(self, tests={}, causes=dict(self.causes), failing={}, runs=[*self.runs[-1:], run])
        new.recent, new.whole = recent, [*filter(recent.__contains__, self.whole), *[run] * is_whole]
        new.missed = {name: left for name, bits in self.missed.items() if (left := bits * 2 % 2**RECENT_RUNS)}
        new.unsure, shared = {}, cache(TestHistory)  # Many tests fare alike.
        for name, letter, key, seconds, is_unrun_xfail, is_unsure in entries:
            past = self.tests.get(name) or TestHistory(None, "")
            if standing := is_unrun_xfail and self.is_unsure(name):
                past = past._replace(outcomes=past.outcomes.replace("p", "s"))
            new.tests[name] = shared(
                past.seconds if seconds is None else seconds, past.outcomes[1 - RECENT_RUNS :] + letter
            )
            if key or name in self.causes:
                new.causes[name] = [*self.causes.get(name, ())[1 - RECENT_RUNS :], key]
            if letter == "f":
                new.failing[name] = self.failing_since_with(name, key, run)
            elif letter == "s" and not standing:
                new.failing[name] = self.failing_since(name)
            if is_unsure:
                new.unsure[name] = True
        for name in [name for name in self.tests if name not in new.tests]:
            new.tests[name], new.failing[name] = self.tests[name], self.failing_since(name)
            new.missed[name] = new.missed.get(name, 0) + 1
            if self.is_unsure(name):
                new.unsure[name] = True
            if is_whole and name in self.causes and id_in(name) not in deselected:
                new.causes[name] = [_GONE]
        return new

    def removed(self, names: Iterable[str], run: int | None) -> "StageHistory":
        """Without its latest run, which reached these tests."""
        old = replace(self, tests=dict(self.tests), causes=dict(self.causes), failing=dict(self.failing))
        old.recent, old.whole = self.recent[:-1], [one for one in self.whole if one != run]
        old.runs = old.recent[-2:] or self.runs[:-1]
        old.missed = {name: bits // 2 for name, bits in self.missed.items() if bits > 1}
        for name in set(names) & self.tests.keys():
            past = old.tests.pop(name)
            if past.outcomes[:-1]:
                old.tests[name] = TestHistory(past.seconds, past.outcomes[:-1])
            old.causes[name] = self.causes.get(name, [])[:-1]
            if name in old.failing and old.failing[name].first_bad == run:
                old.failing[name] = old.failing[name]._replace(first_bad=None)
            if past.outcomes[-2:] in ("fp", "fk") or (
                past.outcomes[-2:] == "ff" and not old.failing_since(name)[1]
            ):
                old.failing[name] = old._recent_failing_since(name)
        return old.limited(len(old.tests))

    def _recent_failing_since(self, name: str) -> FailingSince:
        letters = [(run, entry.letter) for run in self.recent if (entry := self.entry_at(name, run))]
        good = max((run for run, letter in letters if letter in "pk"), default=None)
        return FailingSince(
            good, next((run for run, letter in letters if letter == "f" and run > (good or 0)), None)
        )

    def limited(self, room: int) -> "StageHistory":
        if room < len(self.tests):
            return replace(self.only(set(islice(self.tests, room))), whole=[])
        return self.only(self.tests)

    def only(self, names: Container[str]) -> "StageHistory":
        tests = (
            self.tests if names is self.tests else {n: past for n, past in self.tests.items() if n in names}
        )
        return replace(
            self,
            tests=tests,
            causes={name: keys for name, keys in self.causes.items() if name in tests and any(keys)},
            unsure=self.unsure and {name: True for name in self.unsure if name in tests},
            failing={name: one for name, one in self.failing.items() if name in tests},
            missed={name: bits for name, bits in self.missed.items() if name in tests},
        )

    def renumbered(self, numbers: Mapping[int | None, int]) -> "StageHistory":
        failing = {name: FailingSince(*map(numbers.get, since)) for name, since in self.failing.items()}
        runs, whole = ([numbers[run] for run in some if run in numbers] for some in (self.runs, self.whole))
        return replace(
            self, failing=failing, runs=runs, whole=whole, recent=[numbers.get(run, 0) for run in self.recent]
        )
