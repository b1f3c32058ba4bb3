"""The executor of a gtest stage: one worker lists the binaries, and all run their cases in batches."""

from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Worker
from rocm_ci.stages.gtest.suite import Suite
from rocm_ci.stages.gtest.worker import GoogleTestWorker


class GoogleTestExecutor:
    def __init__(self, context: StageContext) -> None:
        self._suite = Suite(context)
        self._started = 0
        self.overhead_limit = self._suite.import_limit

    def start(self, slot: int, is_replacement: bool) -> Worker:
        self._started += 1
        return GoogleTestWorker(self._suite, self._started - 1, slot)

    def conclude(self) -> None:
        """Records nothing: workers journal what no case explains as it happens."""

    def close(self) -> None:
        """Frees nothing: its workers hold all that there is."""
