"""Tells when a stage is hopeless: every test kills, hangs or breaks its process, in one way. Pure."""

from collections.abc import Sequence

from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import AttemptSummary

ALIKE = 16  # So many deaths, or hangs under a shortened limit, are proof enough.
ALIKE_FILES = 12
HANGS = 4  # A hang costs a whole time limit, so fewer will do, if they are of different functions.
SAMPLES_AFTER = 2


class EarlyStop:
    """One sound result, or a second cause, switches it off for the rest of the stage."""

    def __init__(self, cases: Sequence[Case], slots: int, armed: bool) -> None:
        self.cause: str | None = None
        self.tripped = False
        self.armed = armed
        self._hangs = max(HANGS, 2 * slots) if slots <= 2 * HANGS else slots
        self._files = len({case.path for case in cases}) if armed else 0
        self._victims: list[Case] = []
        self._cards: set[frozenset[str]] = set()
        self._tried: set[str] = set()  # Files.
        self._samples = 0

    @property
    def wants_samples(self) -> bool:
        return self.armed and len(self._victims) >= SAMPLES_AFTER

    @property
    def victims(self) -> int:
        return len(self._victims)

    def hear(self, case: Case, facts: AttemptSummary, cards: frozenset[str], cards_in_use: int) -> None:
        """Takes in a first attempt. A skip says nothing either way."""
        if not self.armed or self.tripped or facts.outcome == "skipped":
            return
        if not facts.fatal_cause or facts.tolerated or self.cause not in (None, facts.fatal_cause):
            self.armed = False
            return
        self.cause = facts.fatal_cause
        self._victims.append(case)
        self._tried.add(case.path)
        self._cards.add(cards)
        files = len({victim.path for victim in self._victims})
        hung = (
            facts.outcome == "timeout"
            and len({victim.function or victim for victim in self._victims}) >= self._hangs
        )
        proved = (hung and files >= min(HANGS, self._files)) or (
            len(self._victims) >= ALIKE and files >= min(ALIKE_FILES, self._files)
        )
        self.tripped = proved and len(self._cards) >= min(2, cards_in_use)

    def sample(self, waiting: Sequence[Case]) -> Case | None:
        """A test far from those that were tried: the first of a new file, or else one from anywhere."""
        free = [case for case in waiting if not case.groups]
        firsts = {case.path: case for case in reversed(waiting) if case.path not in self._tried}
        choices = [case for case in reversed(firsts.values()) if not case.groups] or free
        if not choices:
            return None
        self._samples += 1
        # The last one first, and then by the golden ratio, which spreads any number of samples evenly.
        chosen = choices[-1 - int((self._samples - 1) * 0.618 % 1 * len(choices))]
        self._tried.add(chosen.path)
        return chosen
