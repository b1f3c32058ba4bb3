"""What a stage's workers share, and CTest keeps only within one call: locks, and the state of fixtures."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rocm_ci.frameworks.ctest.entries import Test
from rocm_ci.journal.records import TestKey
from rocm_ci.processes.commands import end_all
from rocm_ci.processes.process import Process
from rocm_ci.runner.executor import RawResult


class Claim(NamedTuple):
    alone: Collection[str | TestKey] = ()  # What nobody else may hold meanwhile.
    shared: Collection[str] = ()
    serial: bool = False  # Nobody else may hold anything.

    def excludes(self, other: "Claim") -> bool:
        return self.serial or any(name in other.alone or name in other.shared for name in self.alone)


class Locks:
    """Grants claims, first come, first served. A worker claims all at once, so none can deadlock."""

    def __init__(self) -> None:
        self._claims: dict[int, Claim] = {}  # By worker, held or awaited, oldest first.

    def claim(self, worker: int, claim: Claim) -> None:
        self.release(worker)
        self._claims[worker] = claim

    def is_granted(self, worker: int) -> bool:
        own = self._claims[worker]
        earlier = list(self._claims.values())[: list(self._claims).index(worker)]
        return not any(own.excludes(other) or other.excludes(own) for other in earlier)

    def release(self, worker: int) -> None:
        self._claims.pop(worker, None)


@dataclass
class Fixtures:
    """The state of the fixtures in this job. It goes by keys, since each card lists tests of its own."""

    uses: Locks = field(default_factory=Locks)  # Claimed before any lock of a test.
    set_up: dict[TestKey, RawResult] = field(default_factory=dict)  # Setups that no cleanup has undone.
    unreported: dict[TestKey, RawResult] = field(default_factory=dict)  # Setups that ran before their turn.
    spans: dict[TestKey, tuple[float, float]] = field(default_factory=dict)  # When each good setup last ran.
    reported: set[TestKey] = field(default_factory=set)  # Tests that have had their turn.
    passed: set[TestKey] = field(default_factory=set)  # Those of them that no retry will follow.
    due: dict[TestKey, int] = field(default_factory=dict)  # Cleanups, each with a worker that lists it.
    lingering: dict[TestKey, Process] = field(default_factory=dict)  # What each setup has left running.

    def cleaned_up(self, cleanup: Test) -> None:
        self.due.pop(cleanup.key, None)
        for setup in cleanup.providers("FIXTURES_SETUP", cleanup.values("FIXTURES_CLEANUP")):
            self.set_up.pop(setup.key, None)
            if not any(other.key in self.due for other in setup.cleanups):
                self.end([setup.key])

    def end(self, setups: Iterable[TestKey]) -> None:
        """Ends what these setups have left running."""
        processes = [self.lingering.pop(key) for key in list(setups) if key in self.lingering]
        end_all(processes)
        for process in processes:
            process.close()
