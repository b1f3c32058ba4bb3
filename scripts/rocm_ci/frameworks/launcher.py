"""A worker that has a process only while a test runs, and the executor of such workers."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from itertools import count

from rocm_ci.environments.sanitizer import all_said, take_reports
from rocm_ci.environments.shell import decisive_line
from rocm_ci.journal.records import Attempt
from rocm_ci.processes.process import Output, Process
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Ending, Event, Executor, Ready, State, Worker, section
from rocm_ci.runner.selection import Listing
from rocm_ci.scheduling.messages import Policy, Run

Steps = Generator[None, None, Ending]  # Yields whenever it must wait.


def policy_of(context: StageContext, timeout: float | None) -> Policy:
    """How to schedule tests that each have a process of their own."""
    return Policy(context.limits(None, timeout), prefetches=False, stand_by=False)


class Launcher(Worker):
    """It is ready at once. A subclass says in `attempt` what to launch, and what to make of it."""

    def __init__(self, context: StageContext, number: int, slot: int) -> None:
        super().__init__(number, slot, context.leases[slot], context.scratch / str(number))
        self.context = context
        self.opening: list[Event] = [Ready()]
        self.output = Output()  # Of the latest process.
        self._steps: Iterator[Ending | None] = iter(())
        self._unheard: Ending | None = None  # Of an attempt that had nothing to wait for.

    @abstractmethod
    def attempt(self, order: Run) -> Steps: ...

    def run(self, order: Run) -> None:
        def steps() -> Iterator[Ending | None]:
            ending = yield from self.attempt(order)
            ending.spoils |= bool(self.process and self.process.stuck)
            yield ending

        self._steps = steps()
        self._unheard = next(self._steps)

    def hear(self) -> Iterator[Event]:
        while self.opening and self.state is State.STARTING:
            yield self.opening.pop(0)
        while self.planned and (ending := self._unheard or next(self._steps, None)):
            self._unheard = None
            yield ending

    def has_ended(self) -> bool:
        return self.state in (State.FINISHING, State.DISMISSED)

    def close(self) -> None:
        self.output.close()
        if self.process:
            self.process.close()

    def environment(self) -> dict[str, str]:
        return self.context.environment(self.lease, self.test_dir, self.reports)

    def launch(self, argv: Sequence[str], env: dict[str, str]) -> Process:
        Launcher.close(self)
        context, self.output = self.context, Output()
        self.process = Process(
            argv, env, self.output.fileno(), cwd=context.directory, core_dumps=context.plan.core_dumps
        )
        return self.process

    def ending(self, output: str, failure: str = "", signal: str | None = None) -> Ending:
        """The ending of a test's process. `failure` is how it failed, in words that go on from "The test"."""
        remarks = all_said(self.reports) if failure else ""
        ending = Ending(Attempt("passed", self.waited), output, report=take_reports(self.reports))
        ending.left_files = self.test_dir.is_dir() and any(self.test_dir.iterdir())
        if self.hang:
            ending.log = section("Output", output)
            self.hang.end(ending, "Timed out")
        elif signal:
            ending.said.signal, ending.death = signal, f"The test died of {signal}"
        elif failure:
            line = decisive_line(self.context.journal.scrub(output))
            ending.said.outcome, ending.said.message = "failed", line or f"The test {failure}."
            ending.log = f"{output}\nThe test {failure}.".lstrip()
        if not ending.report:
            ending.log += section("The sanitizer's remarks", remarks)
        return ending


class LaunchingExecutor(Executor):
    """The executor of launchers. It lists the tests itself, and its first worker hands the listing in."""

    def __init__(self, context: StageContext, listing: Listing) -> None:
        self.context = context
        self._listing = listing
        self._numbers = count()

    @abstractmethod
    def launcher(self, number: int, slot: int) -> Launcher: ...

    def start(self, slot: int, is_replacement: bool) -> Worker:
        worker = self.launcher(next(self._numbers), slot)
        if not worker.number:
            worker.opening.insert(0, self._listing)
        return worker
