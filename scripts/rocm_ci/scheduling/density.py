"""Finds how many workers a stage should have, for `workers-per-card: auto`. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from rocm_ci.scheduling.queue import Slot, SlotState

WORTHWHILE_GAIN = 1.2  # Twice the workers must finish this much more.
LEAST_WINDOW = 0.5  # Seconds over which throughput is measured, and two tests for each worker.
CROWDED_TESTS = 3  # With a card each, it takes so many failures to blame the host and not a test.


@dataclass
class Density:
    """Doubles the workers while that pays, and halves them on contention, never to return to that level."""

    workers: int
    cards: int  # The count at one worker for each card.
    most: int
    settled: bool = False
    why: str = "the stage ended before more could be tried"
    has_room: bool = True  # The host and its cards could bear twice as many.
    _since: float = 0.0  # When the count last changed.
    _window: float | None = None  # When its workers were all up.
    _done: int = 0  # Tests in that window.
    _work: float = 0.0  # Their weight.
    _before: tuple[int, float] | None = None  # The count before this one, and its throughput.
    _crowded: int = 0
    _heeds_contention: bool = True

    def finished(self, weight: float) -> None:
        self._done += 1
        self._work += weight

    def contended(self, began: float, now: float) -> None:
        """Takes in a failure that crowding may have caused, of a test that began then."""
        if began < self._since or not self._heeds_contention:
            return
        self._crowded += 1
        if self.workers <= self.cards and self._crowded < CROWDED_TESTS:
            return
        least = min(self.cards, 2)  # Skips are confirmed on a second card.
        if self.workers > least:
            lower = max(self.workers // 2, self.cards) if self.workers > self.cards else self.workers // 2
            self._settle(max(lower, least), f"tests failed from contention with {self.workers}", now)
        else:
            self._heeds_contention = False
            self._settle(self.cards, "tests failed as often with fewer", now)

    def tick(self, all_up: bool, now: float) -> None:
        if self.settled:
            return
        if self._window is None:
            self._window, self._done, self._work = now if all_up else None, 0, 0.0
        elif now - self._window >= LEAST_WINDOW and self._done >= 2 * self.workers:
            self._judge(self._work / (now - self._window), now)

    def park(self, slots: Sequence[Slot], has_pooled: bool, now: float) -> None:
        """Keeps just `workers` of the slots at work. The first are those that are spread best."""
        usable = [slot for slot in slots if slot.parked or not slot.retired]
        if has_pooled or any(slot.line.cases for slot in usable):  # The last tests tell nothing.
            self.tick(all(slot.warm for slot in usable[: self.workers]), now)
        working = usable[: self.workers]
        for slot in tuple(working):  # Skips are confirmed on a second card of the same model.
            if not any(map(slot.is_peer_of, working)):
                working += islice(filter(slot.is_peer_of, usable), 1)
        for slot in usable:
            committed = (
                slot.amid_group or slot.replay or (slot.planned and slot.state is not SlotState.RUNNING)
            )
            slot.parked = slot.retired = slot not in working and (slot.parked or not committed)

    def _judge(self, throughput: float, now: float) -> None:
        if self._before and throughput < self._before[1] * WORTHWHILE_GAIN:
            self._settle(self._before[0], f"{self.workers} were no faster", now)
        elif self.workers >= self.most:
            self._settle(self.workers, "that is the most that are tried", now)
        elif not self.has_room:
            self.why, self._window = "the host's CPUs or memory, or a card's, had no room for more", None
            self._before = None
        else:
            self._before = (self.workers, throughput)
            self._change(min(2 * self.workers, self.most), now)

    def _settle(self, workers: int, why: str, now: float) -> None:
        self.settled, self.why = True, why
        self._change(workers, now)

    def _change(self, workers: int, now: float) -> None:
        self.workers, self._since, self._window, self._crowded = workers, now, None, 0
