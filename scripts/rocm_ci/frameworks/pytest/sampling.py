"""Finds out whether every import hangs or dies, by trying files from across the suite, one to a process."""

from collections.abc import Iterable

from rocm_ci.errors import CutShortError
from rocm_ci.gpus.leases import Lease
from rocm_ci.journal.records import Attempt
from rocm_ci.runner.context import StageContext

_SEVERAL = 3  # Deaths before samples are taken, and broken files before a stage is stopped.
_SAMPLES_THAT_DIE = 8
_SAMPLES_THAT_HANG = 4  # Or two for each slot, if that is fewer: each costs a whole time limit.


class Sampling:
    def __init__(self, context: StageContext) -> None:
        # A file has been imported, or there is another reason not to stop.
        self.over = bool(context.stage.never_stops or context.stage.ranks or context.left.has_passes)
        self.candidates = 0  # How many files there are to choose from.
        self._slots = len(context.leases)
        self._failures: list[Attempt] = []
        self._files: set[str] = set()  # All that have failed.
        self._samples: set[str] = set()  # Those that failed as samples.
        self._cards: set[frozenset[str]] = set()  # Where they did.
        self._taken = 0

    def next_sample(self) -> int | None:
        """The number of the sample that a new worker is to try in place of collecting, if any."""
        if self.over or not (self._hangs or len(self._failures) >= _SEVERAL):
            return None
        self._taken += 1
        return self._taken - 1

    def failed(self, path: str, attempt: Attempt, lease: Lease, is_sample: bool) -> None:
        """Takes in an import that ended its worker."""
        self._failures.append(attempt)
        self._files.add(path)
        self._cards.add(lease.cards)
        if is_sample:
            self._samples.add(path)
        first = self._failures[0]
        self.over |= (attempt.outcome, attempt.signal) != (first.outcome, first.signal)

    def stop_if_hopeless(self, in_use: Iterable[Lease], log: str) -> None:
        enough = min(_SAMPLES_THAT_HANG, 2 * self._slots) if self._hangs else _SAMPLES_THAT_DIE
        if self.over or not self._samples or len(self._samples) < min(enough, self.candidates):
            return
        if len(self._files) < _SEVERAL:
            self.over = True  # So small a suite is soon tried in full.
        elif all(lease.cards in self._cards for lease in in_use):
            raise CutShortError(
                f"The stage was stopped as hopeless: all {len(self._files)} files that were tried, from "
                f"across the suite, ended their process the same way ({self._failures[0].message}). "
                "Mend that, and `rocm-ci rerun` runs the stage. "
                "To try every file regardless, set `stop-hopeless: false`.",
                log,
            )

    @property
    def _hangs(self) -> bool:
        return bool(self._failures) and self._failures[0].outcome == "timeout"
