"""A stage's settings, once pytest has told which flags its arguments and ini file hold."""

import math
from dataclasses import dataclass, field

from rocm_ci.config.plan import DEFAULT_TIMEOUT
from rocm_ci.runner.context import StageContext
from rocm_ci.scheduling.scheduler import Policy
from rocm_ci.scheduling.time_limits import LimitSettings

# A limit of a few seconds suits quick tests, but not the import of a framework.
SHORTEST_IMPORT_LIMIT = 15.0


@dataclass
class Settings:
    context: StageContext
    dist: str | None = None
    maxfail: int = 0
    junit: str | None = None
    uncaptured: bool = False
    collect_only: bool = False
    # Each holds the value of pytest's flag, and that of its ini file.
    timeout: list[float | None] = field(default_factory=lambda: [None, None])
    reruns: list[float | None] = field(default_factory=lambda: [None, None])

    def _flag_and_stage(
        self, ours: float | None, theirs: list[float | None]
    ) -> tuple[float | None, float | None]:
        flag, ini = theirs
        if self.context.plan.standalone and ours is not None:
            return ours, None
        return flag, ini if ours is None else ours

    @property
    def rerun_count(self) -> int:
        flag, stage = self._flag_and_stage(self.context.stage.reruns, self.reruns)
        return int((stage or 0) if flag is None else flag)

    @property
    def policy(self) -> Policy:
        context = self.context
        flag, stage = self._flag_and_stage(context.stage.timeout, self.timeout)
        shorten = context.stage.shorten_hangs and not context.left.red
        limits = LimitSettings(flag, stage, context.project.time_factor, shorten)
        lead = not context.project.sanitizer  # Its reports are looked for between one test and the next.
        return Policy(limits, context.stage.isolate, self.maxfail, bool(context.plan.probe), lead)

    @property
    def import_limit(self) -> float:
        """For whatever is no test: starting, importing one file, tearing a module down, and exiting."""
        seconds = self.context.stage.import_timeout
        if seconds is None:
            limits = [*self._flag_and_stage(self.context.stage.timeout, self.timeout), DEFAULT_TIMEOUT]
            usual = next(limit for limit in limits if limit is not None)
            seconds = usual and max(usual, SHORTEST_IMPORT_LIMIT)
        return seconds * self.context.project.time_factor or math.inf
