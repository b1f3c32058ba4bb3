"""The live workers of a stage: waiting on them, holding them to their limits, and ending them."""

import select
import time
from collections.abc import Callable, Iterator, Sequence

from rocm_ci.processes.commands import STOP_GRACE
from rocm_ci.processes.stacks import StackDump
from rocm_ci.scheduling.time_limits import Limit
from rocm_ci.stages.pytest.connection import Connection
from rocm_ci.stages.pytest.workers import Worker


class Crew:
    def __init__(self) -> None:
        self.by_slot: dict[int, Worker] = {}
        self._poll = select.poll()
        self._owners: dict[int, Worker] = {}

    def __iter__(self) -> Iterator[Worker]:
        return iter(list(self.by_slot.values()))

    def add(self, worker: Worker) -> None:
        self.by_slot[worker.slot] = worker
        for descriptor in (worker.link.connection.fileno(), worker.link.process.fileno()):
            self._owners[descriptor] = worker
            self._poll.register(descriptor, select.POLLIN)

    def remove(self, worker: Worker) -> None:
        del self.by_slot[worker.slot]
        for descriptor in (worker.link.connection.fileno(), worker.link.process.fileno()):
            self._forget(descriptor)
        worker.link.close()

    def _forget(self, descriptor: int) -> None:
        if self._owners.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def listen(self, seconds: float, on_message: Callable[[Worker, str, dict[str, object]], None]) -> bool:
        """Passes on what workers say. Returns whether a process may have ended."""
        news = False
        for descriptor, _ in self._poll.poll(seconds * 1000):
            worker = self._owners[descriptor]
            if descriptor != worker.link.connection.fileno():
                news = True
                continue
            for kind, fields in worker.link.receive() or ():
                on_message(worker, kind, fields)
            if worker.link.hung_up:
                self._forget(descriptor)
        return news

    def declare_overdue(self, worker: Worker, limit: Limit) -> None:
        worker.overdue, worker.ran_for, worker.overdue_in = limit, worker.waited, worker.phase
        worker.dump = StackDump(worker.link.process.pid)

    def end_overdue(self, worker: Worker) -> None:
        """Stacks from outside, then from inside, then the kill. One step for each call."""
        assert worker.dump
        if worker.asked_for_stack:
            worker.link.process.kill()
        elif worker.dump.done:
            worker.link.ask_for_stack()
            worker.asked_for_stack = True

    def disband(self, standbys: Sequence[Connection] = ()) -> None:
        processes = [link.process for link in (*standbys, *(worker.link for worker in self))]
        for process in processes:
            process.kill()
        deadline = time.monotonic() + STOP_GRACE
        while time.monotonic() < deadline and not all(process.finished() for process in processes):
            time.sleep(0.005)
        for worker in self:
            self.remove(worker)
        for link in standbys:
            link.close()
