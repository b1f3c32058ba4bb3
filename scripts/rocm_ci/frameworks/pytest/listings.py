"""Decides which workers tell the tests that they collected. One lists at a time, and only if it has news."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from rocm_ci.frameworks.pytest.endings import unlisted_from
from rocm_ci.frameworks.pytest.faults import Faults
from rocm_ci.frameworks.pytest.plugin import messages
from rocm_ci.frameworks.pytest.suite import Suite
from rocm_ci.frameworks.pytest.views import View, Views
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Blind, Event, State, Worker
from rocm_ci.runner.selection import Unlisted

_SEES_NONE = (
    "HIP started in its worker and found no GPU. If the tests hide it on purpose, set `check-gpu-use: false`"
)


@dataclass
class _Collection:
    """What is known of one live worker's."""

    spec: messages.Spec
    unlisted: list[Unlisted] = field(default_factory=list)  # What it could not collect, or skipped.
    view: View | None = None
    waits: bool = False  # It has collected, and waits for its turn to list.
    was_first: bool = False  # It gave the stage's first listing.
    sees_none: bool = False  # Its runtime found no GPU.


class Listings:
    def __init__(self, context: StageContext, suite: Suite, faults: Faults) -> None:
        self.views = Views(context)
        self._context, self._suite, self._faults = context, suite, faults
        self._collections: dict[Worker, _Collection] = {}
        self._lister: Worker | None = None  # The one that has been asked.

    def add(self, worker: Worker, spec: messages.Spec) -> None:
        self._collections[worker] = _Collection(spec)

    def remove(self, worker: Worker) -> None:
        del self._collections[worker]
        if self._lister is worker:
            self._lister = None

    def collected(self, worker: Worker, message: messages.Collected) -> None:
        own = self._collections[worker]
        own.unlisted = [unlisted_from(file, self._context.directory) for file in message.uncollected]
        self._faults.collected(own.unlisted, worker.devices, worker.slot)
        # One that left files out, or has yet to import them, has no whole collection to compare.
        if message.whole and not own.spec.lazy and not own.spec.unimportable:
            own.view = self.views.add(worker.slot, message.size, message.digest, own.unlisted)
        own.waits = True

    def next_step(self, worker: Worker) -> Literal["wait", "list", "begin"] | None:
        """What a worker that has collected does now. None before that, and once it has had its turn."""
        own = self._collections[worker]
        if not own.waits:
            return None
        has_news = not own.view.listed if own.view else self._suite.files is None and not own.spec.lazy
        has_news &= not own.sees_none
        if has_news and (self._lister or self._should_not_deal(worker)):
            return "wait"
        own.waits = False
        if has_news:
            self._lister = worker
        return "list" if has_news else "begin"

    def listed(self, worker: Worker, message: messages.Listed) -> Iterator[Event]:
        own = self._collections[worker]
        own.was_first, self._lister = self._suite.files is None, None
        left_out = frozenset(own.spec.unimportable)
        listing = self._suite.read(
            message, self._faults.listed(own.unlisted, left_out) if own.was_first else []
        )
        yield listing
        if own.view:
            own.view.listed, own.view.adds = True, bool(listing.cases)
        yield from self.views.newly_blind()

    def saw_no_gpu(self, worker: Worker) -> Blind:
        own = self._collections[worker]
        own.sees_none = True
        self.views.blind.add(worker.slot)
        return Blind(worker.slot, _SEES_NONE, own.unlisted if own.was_first else [], certain=True)

    def _should_not_deal(self, worker: Worker) -> bool:
        """Shards are dealt from the first listing, so that waits for a second card, and is the larger one."""
        view = self._collections[worker].view
        if not self._context.plan.shard or self._suite.files is not None or not view:
            return False
        others = {
            other: its for other, its in self._collections.items() if other.lease.cards != worker.lease.cards
        }
        if sizes := [its.view.size for its in others.values() if its.view and its.waits]:
            return max(sizes) > view.size
        return any(
            other.state is State.STARTING and not (its.spec.lazy or its.waits)
            for other, its in others.items()
        )
