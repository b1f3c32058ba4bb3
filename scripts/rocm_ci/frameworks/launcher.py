"""A worker that has a process only while a test runs, and the executor of such workers."""

import re
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Generic, TypeVar

from rocm_ci.environments.sanitizer import all_output, take_reports
from rocm_ci.environments.shell import decisive_line
from rocm_ci.journal.records import Attempt
from rocm_ci.plan import Stage
from rocm_ci.processes.preload import keeping_kernel_names
from rocm_ci.processes.process import Output, Process, output_limit
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Event, Executor, Flood, RawResult, Ready, State, Worker, section
from rocm_ci.runner.selection import Listing
from rocm_ci.scheduling.messages import Policy, Run
from rocm_ci.settings.shapes import ARGUMENTS, Key, Layers

T = TypeVar("T")
Steps = Generator[None, None, RawResult]  # Yields whenever it must wait.


RANK_STARTERS = re.compile(r"\b(?:mpirun|mpiexec|oshrun|srun|torchrun)\b")
LAUNCHER_KEY = Key(ARGUMENTS, "Starts each program as several ranks, as in `mpirun -np 2`. Set `gpus` too.")


def launcher_of(stage: Stage) -> list[str]:
    """The command that goes before each of the stage's programs, if it has one."""
    words = stage.options.get("launcher", ())
    return list(words) if isinstance(words, tuple) else []


def options_of(own: Layers, keys: Iterable[str]) -> dict[str, Any]:
    """Those of a framework's own keys that a stage sets, for its `options`."""
    return {key: own.get(key) for key in keys if own.all(key)}


def policy_of(context: StageContext, timeout: float | None) -> Policy:
    """How to schedule tests that each have a process of their own."""
    return Policy(context.limits(None, timeout), prefetches=False, stand_by=False, process_per_test=True)


def absent() -> RawResult:
    """The result of a test that this worker's card does not list. The scheduler asks other cards."""
    message = "One card listed this test, but none that was asked to run it had. List alike every time."
    return RawResult(Attempt("error", message=message), message, absent=True)


class Launcher(Worker):
    """A worker that launches a process for each test. A subclass says how, in `attempt`."""

    runs_a_suite = False  # Its one process may print as much as many tests.

    def __init__(self, context: StageContext, number: int, slot: int) -> None:
        super().__init__(number, slot, context.leases[slot], context.scratch / str(number))
        self.context = context
        self.opening: Iterator[Event | None] = iter([Ready()])  # None whenever it must wait.
        self.output = Output()  # Of the latest process.
        self._steps: Iterator[RawResult | None] = iter(())
        self._unheard: RawResult | None = None  # Of an attempt that had nothing to wait for.

    @abstractmethod
    def attempt(self, order: Run) -> Steps: ...

    def run(self, order: Run) -> None:
        def steps() -> Iterator[RawResult | None]:
            raw = yield from self.attempt(order)
            raw.breaks_process |= bool(self.process and self.process.stuck)
            yield raw

        self._steps = steps()
        self._unheard = next(self._steps)

    def hear(self) -> Iterator[Event]:
        while self.doing is State.STARTING and not self.has_ended():
            if (event := next(self.opening, None)) is None:
                return
            yield event
        while self.planned and (raw := self._unheard or next(self._steps, None)):
            self._unheard = None
            yield raw

    def has_ended(self) -> bool:
        return self.state in (State.FINISHING, State.DISMISSED)

    def flood(self) -> Flood | None:
        return Flood(self.output.limit, self.waited) if self.process and self.output.overflows() else None

    def close(self) -> None:
        self.output.close()
        if self.process:
            self.process.close()

    def environment(self) -> dict[str, str]:
        context = self.context
        env = context.environment(self.lease, self.test_dir, self.reports)
        return keeping_kernel_names(env, context.scratch, context.project.env) if self.lease.cards else env

    def launch(self, argv: Sequence[str], env: dict[str, str], cwd: Path | None = None) -> Process:
        Launcher.close(self)
        context, lists = self.context, self.doing is State.STARTING
        self.output = Output(output_limit(len(context.leases), self.runs_a_suite or lists))
        self.process = Process(
            argv, env, self.output, cwd=cwd or context.directory, core_dumps=context.plan.core_dumps
        )
        return self.process

    def ending(self, output: str, failure: str = "", signal: str | None = None) -> RawResult:
        """The result of a test's process. `failure` is how it failed, in words that go on from "The test"."""
        remarks = all_output(self.reports) if failure else ""
        raw = RawResult(Attempt("passed", self.waited), output, report=take_reports(self.reports))
        raw.left_files = self.test_dir.is_dir() and any(self.test_dir.iterdir())
        if self.hang:
            raw.log = section("Output", output)
            self.hang.end(raw, "Timed out")
        elif signal:
            raw.reported.signal, raw.death = signal, f"The test died of {signal}"
        elif failure:
            line = decisive_line(self.context.journal.scrub(output))
            raw.reported.outcome, raw.reported.message = "failed", line or f"The test {failure}."
            raw.log = f"{output}\nThe test {failure}.".lstrip()
        if not raw.report:
            raw.log += section("The sanitizer's remarks", remarks)
        return raw


class CardListings(Generic[T]):
    """What each card has listed. The first worker on a card lists for all that share it or come after."""

    def __init__(self) -> None:
        self.done: dict[frozenset[str], T] = {}
        self._begun: dict[frozenset[str], Worker] = {}

    @property
    def in_progress(self) -> bool:
        return len(self._begun) > len(self.done)

    def of(self, worker: Worker, listing: Generator[None, None, T]) -> Generator[None, None, T]:
        cards = worker.lease.cards
        while cards in self._begun and cards not in self.done:
            yield
        if cards not in self.done:
            self._begun[cards] = worker
            self.done[cards] = yield from listing
        return self.done[cards]

    def forget(self, worker: Worker) -> None:
        """Drops what a dismissed worker listed, since a reset may have hidden its GPU."""
        if self._begun.get(cards := worker.lease.cards) is worker:
            del self._begun[cards]
            self.done.pop(cards, None)


class LaunchingExecutor(Executor):
    """An executor whose tests depend on no card. It lists them itself, and its first worker hands that in."""

    def __init__(self, context: StageContext, listing: Listing) -> None:
        self.context = context
        self._listing = listing
        self._numbers = count()

    @abstractmethod
    def launcher(self, number: int, slot: int) -> Launcher: ...

    def start(self, slot: int, is_replacement: bool) -> Worker:
        worker = self.launcher(next(self._numbers), slot)
        if not worker.number:
            worker.opening = iter([self._listing, Ready()])
        return worker
