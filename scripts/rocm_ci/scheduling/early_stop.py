"""Tells when a stage is hopeless: every test, or every import, ends its process in one way. Pure."""

from collections.abc import Collection, Sequence
from typing import TypeVar

from rocm_ci.journal.records import Attempt
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import AttemptSummary

ALIKE = 16  # So many tests' deaths, or hangs under a shortened limit, are proof enough.
ALIKE_FILES = 12
ALIKE_IMPORTS = 8  # Of sampled files.
HANGS = 4  # A hang costs a whole time limit, so fewer will do, if they are of different functions.
SAMPLES_AFTER = 2  # Tests.
SEVERAL_IMPORTS = 3  # Deaths before files are sampled, and broken files before a stage is stopped.

T = TypeVar("T")


class EarlyStop:
    """Hears either tests or imports. One sound result, or a second cause, switches it off for good."""

    def __init__(self, cases: Sequence[Case], slots: int, armed: bool) -> None:
        self.armed = armed
        self.wants_samples = False  # What is tried next should come from across the suite.
        self.message = ""  # Why the stage stops, once it does.
        self._slots = slots
        self._suite_files = len({case.path for case in cases}) if armed else 0
        self._cause: object = None
        self._ended: list[Case | Attempt] = []  # The tests or imports that ended their process.
        self._files: set[str] = set()  # Their files.
        self._cards: set[frozenset[str]] = set()
        self._tried: set[str] = set()  # Files that have failed, or are being sampled.
        self._failed_samples: set[str] = set()
        self._samples = 0

    @property
    def tripped(self) -> bool:
        return bool(self.message)

    def disarm(self) -> None:
        self.armed = self.wants_samples = False

    def hear(self, case: Case, result: AttemptSummary, cards: frozenset[str], cards_in_use: int) -> None:
        """Takes in a test's first attempt. A skip or an old failure says nothing either way."""
        cause = "" if result.tolerated else result.fatal_cause
        if result.outcome == "skipped" or result.old or not self._is_alike(case, case.path, cause, cards):
            return
        self._tried.add(case.path)
        self.wants_samples = len(self._ended) >= SAMPLES_AFTER
        hangs = max(HANGS, 2 * self._slots) if self._slots <= 2 * HANGS else self._slots
        functions = {one.function or one for one in self._ended if isinstance(one, Case)}
        hung = result.outcome == "timeout" and len(functions) >= hangs
        files = min(HANGS if hung else ALIKE_FILES, self._suite_files)
        proved = (hung or len(self._ended) >= ALIKE) and len(self._files) >= files
        if proved and len(self._cards) >= min(2, cards_in_use):
            self._trip(f"{len(self._ended)} tests", cause, "the rest", "run them all")

    def hear_import(
        self,
        path: str,
        attempt: Attempt,
        cards: frozenset[str],
        in_use: Collection[frozenset[str]],
        sampled_from: int,
    ) -> None:
        """Takes in an import that ended its process. A sample was one of `sampled_from` files, else 0."""
        if not self._is_alike(attempt, path, (attempt.outcome, attempt.signal), cards):
            return
        hung = attempt.outcome == "timeout"
        self.wants_samples = hung or len(self._ended) >= SEVERAL_IMPORTS
        if sampled_from:
            self._failed_samples.add(path)
            self._suite_files = sampled_from
        enough = min(HANGS, 2 * self._slots) if hung else ALIKE_IMPORTS
        if not self._failed_samples or len(self._failed_samples) < min(enough, self._suite_files):
            return
        if len(self._files) < SEVERAL_IMPORTS:
            self.disarm()  # So small a suite is soon tried in full.
        elif self._cards.issuperset(in_use):
            first = next(one for one in self._ended if isinstance(one, Attempt))
            self._trip(f"{len(self._files)} files", first.message, "the stage", "try every file")

    def sample(self, waiting: Sequence[Case]) -> Case | None:
        """A test far from those that were tried: the first of a new file, or else one from anywhere."""
        free = [case for case in waiting if not case.groups]
        firsts = {case.path: case for case in reversed(waiting) if case.path not in self._tried}
        choices = [case for case in reversed(firsts.values()) if not case.groups] or free
        if not choices:
            return None
        chosen = self._spread(choices)
        self._tried.add(chosen.path)
        return chosen

    def sample_file(self, paths: Sequence[str]) -> str:
        """A file to import, far from those that were sampled."""
        chosen = self._spread([path for path in paths if path not in self._tried] or paths)
        self._tried.add(chosen)
        return chosen

    def _spread(self, choices: Sequence[T]) -> T:
        """The last one first, and then by the golden ratio, which spreads any number of samples evenly."""
        self._samples += 1
        return choices[-1 - int((self._samples - 1) * 0.618 % 1 * len(choices))]

    def _is_alike(self, ended: Case | Attempt, path: str, cause: object, cards: frozenset[str]) -> bool:
        """Counts an end that has the cause of all before it."""
        if not self.armed or self.tripped:
            return False
        if not cause or self._cause not in (None, cause):
            self.disarm()
            return False
        self._cause = cause
        self._ended.append(ended)
        self._files.add(path)
        self._cards.add(cards)
        return True

    def _trip(self, tried: str, cause: str, left: str, otherwise: str) -> None:
        self.message = (
            f"The stage was stopped early: all {tried} that were tried, from across the suite, ended "
            f"their process the same way ({cause}). Mend that, and `rocm-ci rerun` runs {left}. "
            f"To {otherwise} regardless, set `stop-hopeless: false`."
        )
