"""Counts a stage's tests and GPU time, and tells whoever watches."""

import time
from collections import Counter
from collections.abc import Iterable

from rocm_ci.display import Progress
from rocm_ci.journal.records import FAILURES, GPU_TIME_USES, Attempt, GpuTime, ListedTest, TestKey
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import State, Worker
from rocm_ci.scheduling.cases import Case
from rocm_ci.text import one_line

_FAILURES_SHOWN = 200
_LONG_RUN = 60.0  # Seconds.
_OUTCOMES = {"timeout": "timed out"}
_WORDS = {State.STARTING: "starting", State.FINISHING: "exiting"}


class Meter:
    def __init__(self, context: StageContext) -> None:
        self.total: int | None = None
        self.failed: dict[TestKey, bool] = {}  # For each test that is settled.
        self._context = context
        self._began = time.monotonic()
        self._red = self._shown = 0
        devices = {device for lease in context.leases for device in lease.devices}
        self._held = len(devices) or len(context.leases)
        self._working = 0
        self.share_among(len(context.leases))
        self._seconds = dict.fromkeys(GPU_TIME_USES, 0.0)
        self._restarts = 0.0
        self._failures: dict[TestKey, tuple[Attempt, str]] = {}  # The last of each unsettled test, and where.

    def share_among(self, workers: int) -> None:
        """Workers that share a GPU share its time. A CPU slot counts as one."""
        if workers != self._working:
            self._working, leases = workers, self._context.leases
            holders = Counter(device for lease in leases[:workers] for device in lease.devices)
            self._shares = [
                sum(1 / (holders[device] or 1) for device in lease.devices) or 1.0 for lease in leases
            ]

    def started(self, worker: Worker) -> None:
        seconds = (time.monotonic() - worker.launched) * self._shares[worker.slot]
        self._seconds["start-up"] += seconds
        if worker.number >= len(self._shares):
            self._restarts += seconds

    def passed(self, worker: Worker, cases: Iterable[Case], seconds: float) -> None:
        self._seconds["tests"] += seconds * self._shares[worker.slot]
        self.failed.update((case.key, False) for case in cases)

    def attempted(self, worker: Worker, attempt: Attempt, start_seconds: float = 0.0) -> None:
        assert worker.planned
        self._seconds["start-up"] += start_seconds * self._shares[worker.slot]
        use = "tests" if worker.planned.kind == "first" else "retries"
        self._seconds["hangs" if attempt.outcome == "timeout" else use] += (
            attempt.seconds * self._shares[worker.slot]
        )
        if attempt.outcome in FAILURES and worker.planned.kind != "control":
            self._failures[worker.planned.case.key] = attempt, f" on {worker.place}"

    def unlisted(self, name: str, attempt: Attempt) -> None:
        """Takes in a file that failed or skipped itself as a whole."""
        failed = attempt.outcome in FAILURES
        self._failures[name, 0] = attempt, ""
        stage, rules = self._context.stage.name, self._context.rules
        self.settled(
            (name, 0), failed, failed and rules.tolerates(stage, ListedTest(name, kind="file"), attempt)
        )

    def settled(self, test: TestKey, failed: bool, accepted: bool = False) -> None:
        """Shows a test that blocks, once.

        One that the base may yet excuse is worth a line only in a long run.
        """
        self.failed[test], context = failed, self._context
        self._red += failed
        attempt, place = self._failures.pop(test, (None, ""))
        if not (failed and attempt):
            return
        may_pass = accepted or context.stage.may_fail or context.plan.allow_failure
        undecided = (
            context.rules.awaits_base(context.stage.name, ListedTest(*test))
            and time.monotonic() < self._began + _LONG_RUN
        )
        if context.display.verbose or (self._shown < _FAILURES_SHOWN and not (may_pass or undecided)):
            self._shown += 1
            what = _OUTCOMES.get(attempt.outcome, attempt.outcome).upper()
            context.display.say(f"{what} {one_line(test[0])}{place}: {one_line(attempt.message, 200)}")

    def withdrawn(self, tests: Iterable[TestKey]) -> None:
        self._red -= sum(self.failed.pop(test, False) for test in tests)

    def progress(self, workers: Iterable[Worker]) -> None:
        now = time.monotonic()
        activity = {}
        for worker in sorted(workers, key=lambda worker: worker.slot):
            doing = _WORDS.get(worker.doing, "idle")
            place = f"{worker.place} #{worker.slot}" if worker.lease.shared else worker.place
            activity[place] = (worker.planned.case.key[0] if worker.planned else doing, worker.waited)
        self._context.display.progress(
            Progress(len(self.failed), self._red, self.total, now - self._began, activity)
        )

    def record(self) -> None:
        held = (time.monotonic() - self._began) * self._held
        self._seconds["idle"] = max(held - sum(self._seconds.values()), 0)
        on_cpu_slots = self._context.stage.traits.lists and not self._context.host.gpus
        if self._context.leases[0].devices or on_cpu_slots:
            seconds = {use: round(spent, 3) for use, spent in self._seconds.items()}
            self._context.journal.write(GpuTime(seconds, round(self._restarts, 3), self._context.stage.lazy))
