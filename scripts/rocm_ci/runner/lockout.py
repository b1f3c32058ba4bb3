"""Notices the resets that no process hears of, since a container is told only of its own GPUs.

While any GPU of the host resets, the driver turns newcomers away. A process that starts HIP then sees no GPU
for the rest of its life, so its tests skip or take the CPU.
"""

import time
from collections import Counter
from collections.abc import Iterable

from rocm_ci.errors import CutShortError
from rocm_ci.events.reader import signature_of
from rocm_ci.gpus import sysroot
from rocm_ci.journal.records import FAILURES
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import RawResult, Worker
from rocm_ci.runner.resets import MOST_EXCUSES
from rocm_ci.scheduling.cases import Case

_EVERY_SECONDS = 0.5  # A reset takes several.
_MESSAGE = "A GPU of the host was being reset, so this test's process may have seen no GPU."


class Lockout:
    """Watches the driver for one stage, and knows which workers it may have turned away."""

    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._watches = any(lease.cards for lease in context.leases)
        self.open_at = time.monotonic()  # When the driver last let us in.
        self._looked_at = 0.0
        self.is_locked = False
        self._suspected: set[Worker] = set()
        # Processes, with their reasons to skip.
        self._checked: dict[Worker, set[tuple[int | None, str]]] = {}
        self.taken_back: set[Case] = set()  # Their results were withdrawn for a reset that was seen later.
        self._repeats: Counter[Case] = Counter()
        self._void_starts: Counter[int] = Counter()  # By slot, in a row.
        self._has_warned = False

    def look(self, workers: Iterable[Worker], now: bool = False) -> list[Worker]:
        """Tries the driver if that is due. Returns the workers that are newly suspected."""
        context, began = self._context, time.monotonic()
        if not self._watches or not (now or began > self._looked_at + _EVERY_SECONDS):
            return []
        was_locked = self.is_locked
        self._looked_at, self.is_locked = began, sysroot.is_resetting(context.host.files, context.watch)
        if was_locked or self.is_locked:
            context.resets.locked[self.open_at] = time.monotonic()
        if not self.is_locked:
            self.open_at = began
            return []
        if began > self.open_at + sysroot.RESET_SECONDS:
            raise CutShortError(str(sysroot.LockedError()))
        if not self._has_warned:
            self._has_warned = True
            context.journal.note(
                f"A GPU of {context.host.name} was reset, so the stage waited for the driver."
            )
        context.resets.heard += 1  # Processes that were started ahead of need are of no use now.
        # Even a worker that got in before may have a test whose child is turned away.
        suspected = [one for one in workers if one not in self._suspected]
        self._suspected.update(suspected)
        return suspected

    def is_worth_a_look(self, worker: Worker, raw: RawResult) -> bool:
        """Whether this is a process's first result, its first skip for this reason, or a missing GPU.

        So is one that was taken back before, or a process that resets the GPU as it exits would run for ever.
        """
        reported, seen = raw.reported, self._checked.setdefault(worker, set())
        mark = (
            worker.process.pid if worker.process else None,
            reported.message * (reported.outcome == "skipped"),
        )
        is_new = mark not in seen or raw.start_seconds > 0
        is_new |= bool(worker.planned and worker.planned.case in self.taken_back)
        seen.add(mark)
        return (is_new and reported.outcome not in FAILURES) or _found_no_gpu(raw)

    def suspects(self, worker: Worker) -> bool:
        return worker in self._suspected

    def voids_listing(self, worker: Worker) -> bool:
        """Whether the worker may have listed its tests with no GPU in sight, and so must start again."""
        if not self.suspects(worker):
            del self._void_starts[worker.slot]
            return False
        self._void_starts[worker.slot] += 1
        if self._void_starts[worker.slot] > MOST_EXCUSES:
            raise CutShortError(
                f"A GPU of the host was reset each time that the worker on {worker.place} listed its tests. "
                "Look at the driver's messages in dmesg, and run the job again."
            )
        return True

    def correct(self, worker: Worker, raw: RawResult) -> None:
        """Makes a suspected worker's result void, and ends the worker.

        A failure may be the reset's cause, so it stands unless it is that no GPU was found.
        """
        if not (worker.planned and self.suspects(worker)):
            return
        raw.breaks_process, reported = True, raw.reported
        if not _found_no_gpu(raw):
            if reported.outcome in FAILURES or raw.death or raw.hang or raw.report or raw.absent:
                return
            reported.outcome, reported.phase = "error", "setup"
            reported.message = raw.log = _MESSAGE
        self._repeats[worker.planned.case] += 1
        raw.is_void = self._repeats[worker.planned.case] <= MOST_EXCUSES

    def forget(self, worker: Worker) -> None:
        self._suspected.discard(worker)
        self._checked.pop(worker, None)


def _found_no_gpu(raw: RawResult) -> bool:
    """Whether that is its only failure."""
    failed = raw.reported.outcome in FAILURES or raw.death
    if not failed or raw.hang or raw.report or raw.earlier or raw.failures[1:] or raw.reported.conclusive:
        return False
    signature = signature_of(raw.log)
    return signature is not None and signature.kind == "no-device"
