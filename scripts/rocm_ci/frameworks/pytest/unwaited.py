"""Runs a file without waiting for the GPUs, to tell a kernel left running on purpose from an endless one."""

import time

from rocm_ci.events.reader import signature_of
from rocm_ci.frameworks.pytest.evidence import text_of
from rocm_ci.frameworks.pytest.plugin import messages
from rocm_ci.frameworks.pytest.starts import Starter
from rocm_ci.frameworks.pytest.suite import Suite
from rocm_ci.processes.commands import end_all
from rocm_ci.scheduling.cases import Case, in_file_order

_MARGIN = 2.0  # Seconds, for the brief wait.


class UnwaitedRun:
    """One process that runs the file of a test whose wait timed out. None of its results is recorded.

    It is clean if that test leaves the GPU busy again, and the process stays usable and then exits.
    """

    def __init__(self, suite: Suite, starter: Starter, slot: int, case: Case, limit: float) -> None:
        self.clean: bool | None = None  # None until it is known.
        self._suite, self._starter, self._case, self._limit = suite, starter, case, limit
        self._left = sorted({one for one in suite.selected if one.path == case.path}, key=in_file_order)
        self._start = starter.extra(slot)
        self.connection = self._start.connection
        self._was_busy = self._told = False
        self._deadline = time.monotonic() + suite.import_limit

    def pump(self) -> None:
        if self.clean is not None:
            return
        ended = self.connection.process.finished()
        self.connection.flush()
        fine = all(map(self._hear, self.connection.receive()))
        self._start.give_input(self._starter.controller)
        if ended or not fine or time.monotonic() > self._deadline:
            self.clean = fine and ended and self.connection.status == 0 and self._was_busy and not self._left
            self.connection.process.kill()

    def close(self) -> None:
        end_all([self.connection.process])
        self.connection.close()
        if self._start.spec:
            self._starter.controller.worker_ended(self._start.spec.name, "")

    def _hear(self, message: object) -> bool:
        """Returns whether the run may still be clean."""
        match message:
            case messages.WantsInput():
                self._start.wants_input = True
            case messages.Importing() | messages.TearingDown():
                self._deadline = max(self._deadline, time.monotonic() + self._suite.import_limit)
            case messages.StillBusy():
                self._was_busy = True
            case messages.Collected():
                self._go_on()
            case messages.Result():
                signature = signature_of(text_of(message.log) or message.error)
                did_not_recur = self._left.pop(0) is self._case and not self._was_busy
                if message.absent or did_not_recur or (signature and signature.effect != "ok"):
                    return False
                self._go_on()
            case messages.TeardownFailed() | messages.HandsBack() | messages.Halted():
                return False
        return True

    def _go_on(self) -> None:
        if not self._left:
            self._deadline = time.monotonic() + max(self._suite.import_limit, self._limit)
            self.connection.send(messages.Finish())
            return
        case, file = self._left[0], (self._suite.files or {})[self._case.path]
        self._deadline = time.monotonic() + max(self._limit, self._suite.limit_of(case)) + _MARGIN
        order = messages.RunTests(
            case.path,
            [one.position for one in self._left[:2]],
            last=len(self._left) == 1,
            attempt=1,
            ids=None if self._told else file.ids,
            signature=file.signature,
            retried=[],
            sums=[] if self._told else file.sums,
            wait="briefly" if case is self._case else "no",
        )
        self._told = True
        self.connection.send(order)
