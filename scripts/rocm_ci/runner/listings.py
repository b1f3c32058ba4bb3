"""Compares the tests that each card lists. A card that the framework cannot see lists fewer, or others.

Workers only sum their listings up. One worker is asked for the tests of each listing that is new.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from rocm_ci.errors import UnsoundError
from rocm_ci.runner import groups
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import ListingSummary, State, Worker, record_failed_start
from rocm_ci.runner.selection import Listing, Unlisted

_NO_GPU = (
    "HIP started in its worker and found no GPU. If the tests hide it on purpose, set `check-gpu-use: false`"
)


class SickSlot(NamedTuple):
    """A slot whose card must be taken out of use."""

    slot: int
    why: str
    disproved: list[Unlisted]  # What it could not list, and other cards can.
    certain: bool = False  # The runtime itself found no GPU.


@dataclass
class _Variant:
    """One listing, and the slots whose workers had it."""

    summary: ListingSummary
    slots: set[int] = field(default_factory=set)
    is_known: bool = False  # A worker has given its tests.
    adds: bool = False  # Some of them were new.


class ListingComparison:
    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._variants: dict[object, _Variant] = {}
        # The workers that have summed up, and are not yet ready. A partial listing is no variant.
        self._waiting: dict[Worker, tuple[ListingSummary, _Variant | None]] = {}
        self._asked: Worker | None = None
        self._listings: list[Listing] = []  # Each without the tests of those before it.
        self._taken_from: dict[Worker, list[Unlisted]] = {}  # What the first to list could not list.
        self._errors: list[tuple[Worker, Unlisted]] = []
        self._without_gpu: set[Worker] = set()
        self._sick: set[int] = set()  # Slots.

    def summed_up(self, worker: Worker, summary: ListingSummary) -> None:
        variant = None
        if summary.digest is not None:
            variant = self._variants.setdefault(summary.identity, _Variant(summary))
            variant.slots.add(worker.slot)
        self._waiting[worker] = summary, variant
        self._errors += [(worker, entry) for entry in summary.unlisted if entry.attempt.outcome != "skipped"]

    def next_step(self, worker: Worker, workers: Iterable[Worker]) -> Literal["wait", "list", "begin"] | None:
        """What a worker that has summed up does now. None before that, and once it has had its turn."""
        if worker not in self._waiting or worker is self._asked:
            return None
        summary, variant = self._waiting[worker]
        has_news = summary.can_list and not (variant.is_known if variant else self._listings)
        if not has_news or worker in self._without_gpu:
            del self._waiting[worker]
            return "begin"
        if self._asked or (variant and self._must_wait(worker, summary, workers)):
            return "wait"
        self._asked = worker
        return "list"

    def listed(self, worker: Worker, listing: Listing) -> Listing:
        """Takes in a worker's tests, and returns those that no worker before it had."""
        if self._listings:
            known = {case.key for earlier in self._listings for case in earlier.cases}
            new = [case for case in listing.cases if case.key not in known]
            listing = replace(listing, cases=new, unlisted=[])  # Those are for `conclude` to judge.
        elif worker in self._waiting:
            self._taken_from[worker] = self._waiting[worker][0].unlisted
        self._listings.append(listing)
        if worker is self._asked:
            self._asked = None
            if variant := self._waiting[worker][1]:
                variant.is_known, variant.adds = True, bool(listing.cases)
        return listing

    def forget(self, worker: Worker) -> None:
        self._waiting.pop(worker, None)
        if self._asked is worker:
            self._asked = None

    def sees_no_gpu(self, worker: Worker) -> SickSlot:
        self._without_gpu.add(worker)
        self._sick.add(worker.slot)
        return SickSlot(worker.slot, _NO_GPU, self._taken_from.get(worker, []), certain=True)

    def newly_sick(self) -> Iterator[SickSlot]:
        """The slots that list fewer tests than another card of their model."""
        for variant in self._variants.values():
            for slot in sorted(variant.slots - self._sick):
                own = variant.summary
                larger = (other for other in self._variants.values() if other.summary.size > own.size)
                if better := next((other.summary for other in larger if self._counts(other, slot)), None):
                    self._sick.add(slot)
                    kept = {entry.id for entry in better.unlisted}
                    disproved = [entry for entry in own.unlisted if entry.id not in kept]
                    sizes = f"{own.size:,} there, {better.size:,} elsewhere"
                    why = [f"the workers collected different tests ({sizes})"]
                    why += [f"{entry.id}: {entry.attempt.message}" for entry in disproved[:1]]
                    yield SickSlot(slot, "; ".join(why), disproved)

    def conclude(self) -> None:
        """Journals the errors and differences for which no card is to blame."""
        journal = self._context.journal
        if not self._listings:
            if self._sick:
                raise UnsoundError(
                    "No worker could see its GPU. Check the framework's build and the container's options."
                )
            return
        reported = {entry.id for entry in self._listings[0].unlisted if entry.attempt.outcome != "skipped"}
        for worker, entry in self._errors:
            if entry.id not in reported and worker.slot not in self._sick:
                reported.add(entry.id)
                message = f"It could not collect {entry.id}: {entry.attempt.message}"
                record_failed_start(journal, worker.devices, message, entry.log)
        by_model: dict[str, list[_Variant]] = {}
        for variant in self._variants.values():
            for model in {self._context.leases[slot].model for slot in variant.slots - self._sick}:
                by_model.setdefault(model, []).append(variant)
        for variants in by_model.values():
            sizes = sorted({variant.summary.size for variant in variants})
            if sizes[1:] or any(variant.adds for variant in variants[1:]):
                counts = ", ".join(map(str, sizes))
                journal.problem(
                    "collection",
                    f"The workers collected different tests or groups (counts: {counts}). "
                    "Each ran where it was collected. Make the collection the same every time.",
                    "warning",
                )

    def _counts(self, variant: _Variant, against: int) -> bool:
        """Whether a listing is evidence against a slot: its tests are known, and a like card had them."""
        leases = self._context.leases
        own = leases[against]
        # A card that has given both listings is not what makes the difference.
        if not variant.is_known or any(leases[slot].cards == own.cards for slot in variant.slots):
            return False
        others = (leases[slot] for slot in variant.slots - self._sick)
        return bool(own.cards) and any(one.model == own.model and not one.cards & own.cards for one in others)

    def _must_wait(self, worker: Worker, own: ListingSummary, workers: Iterable[Worker]) -> bool:
        """Shards and groups are made of the first listing, so it must be the larger of two cards'."""
        context = self._context
        if self._listings or not (context.plan.shard or own.grouping or groups.are_expected(context.left)):
            return False
        others = [other for other in workers if other.lease.cards != worker.lease.cards]
        summed_up = (self._waiting[other] for other in others if other in self._waiting)
        if sizes := [(summary.size, summary.grouping) for summary, variant in summed_up if variant]:
            return max(sizes) > (own.size, own.grouping)
        return any(other.state is State.STARTING and other not in self._waiting for other in others)
