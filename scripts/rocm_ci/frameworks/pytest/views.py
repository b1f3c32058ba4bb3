"""Compares the workers' collections. A card that the framework cannot see gives fewer tests, or others."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Blind
from rocm_ci.runner.selection import Unlisted


@dataclass
class View:
    """One collection, and the slots whose workers had it."""

    size: int
    unlisted: list[Unlisted]
    slots: set[int] = field(default_factory=set)
    listed: bool = False  # A worker has told its tests.
    adds: bool = False  # Some of them were new.


class Views:
    def __init__(self, context: StageContext) -> None:
        self.blind: set[int] = set()  # Slots.
        self._context = context
        self._views: dict[object, View] = {}

    def add(self, slot: int, size: int, digest: int, unlisted: list[Unlisted]) -> View:
        key = (size, digest, frozenset((entry.id, entry.attempt.outcome) for entry in unlisted))
        view = self._views.setdefault(key, View(size, unlisted))
        view.slots.add(slot)
        return view

    def agree_on(self, slot: int) -> bool:
        """Whether there is just one collection, so that this slot's next worker need not give its own."""
        return len(self._views) <= 1 and all(slot in view.slots for view in self._views.values())

    def newly_blind(self) -> Iterator[Blind]:
        """The slots that have fewer tests than a card of their model. Only a listed view can convict."""
        for view in self._views.values():
            for slot in sorted(view.slots - self.blind):
                if better := next(
                    (other for other in self._views.values() if self._beats(other, view, slot)), None
                ):
                    self.blind.add(slot)
                    kept = {entry.id for entry in better.unlisted}
                    disproved = [entry for entry in view.unlisted if entry.id not in kept]
                    sizes = f"{view.size:,} there, {better.size:,} elsewhere"
                    how = f"the workers collected different tests ({sizes})"
                    why = [f"{entry.id}: {entry.attempt.message}" for entry in disproved[:1]]
                    yield Blind(slot, "; ".join([how, *why]), disproved)

    def record(self) -> None:
        """Warns of differences for which no card is to blame."""
        models: dict[str, list[View]] = {}
        for view in self._views.values():
            for model in {self._context.leases[slot].model for slot in view.slots - self.blind}:
                models.setdefault(model, []).append(view)
        for views in models.values():
            found = {view.size for view in views}
            if len(found) == 1 and not any(view.adds for view in views[1:]):
                continue
            self._context.journal.problem(
                "collection",
                f"The workers collected different tests (counts: {', '.join(map(str, sorted(found)))}). "
                "Each ran where it was collected. Make the collection the same every time.",
                "warning",
            )

    def _beats(self, other: View, view: View, slot: int) -> bool:
        leases = self._context.leases
        own = leases[slot]
        peers = {
            leases[number].cards
            for number in other.slots - self.blind
            if leases[number].model == own.model and own.cards and leases[number].cards.isdisjoint(own.cards)
        }
        # A card that has given both collections is not what makes the difference.
        if not other.listed or not peers or any(leases[number].cards == own.cards for number in other.slots):
            return False
        return other.size > view.size
