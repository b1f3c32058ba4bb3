"""What pytest says of a stage's suite: its options, and the tests that it collected."""

import math
from collections import Counter
from dataclasses import dataclass

from rocm_ci.config.plan import DEFAULT_TIMEOUT
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.selection import Listing, Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.scheduler import Policy
from rocm_ci.scheduling.time_limits import LimitSettings
from rocm_ci.worker.messages import Configured, Listed

SHORTEST_IMPORT_LIMIT = 15.0  # A limit of a few seconds suits quick tests, but not a framework's import.

_Pair = tuple[float | None, float | None]


@dataclass
class File:
    ids: list[str]  # All that pytest collected from it, whether this job runs them or not.
    signature: int = 0


class Suite:
    def __init__(self, context: StageContext) -> None:
        self.options = Configured()  # Until a worker has told them.
        self.files: dict[str, File] | None = None  # By path, once a worker has listed them.
        self._context = context

    @property
    def import_limit(self) -> float:
        """The limit for what is no test: starting, importing one file, tearing a module down, and exiting."""
        seconds = self._context.stage.import_timeout
        if seconds is None:
            limits = [
                *self._flag_and_stage(self._context.stage.timeout, self.options.timeout),
                DEFAULT_TIMEOUT,
            ]
            usual = next(limit for limit in limits if limit is not None)
            seconds = usual and max(usual, SHORTEST_IMPORT_LIMIT)
        return seconds * self._context.project.time_factor or math.inf

    def read(self, listed: Listed, unlisted: list[Unlisted]) -> Listing:
        stage, self.files = self._context.stage, {}
        whole_files = self.options.dist in ("loadfile", "loadscope") or stage.isolate == "file"
        flag, usual = self._flag_and_stage(stage.reruns, self.options.reruns)
        reruns = int((usual or 0) if flag is None else flag)
        seen: Counter[str] = Counter()
        cases, set_aside = [], set()
        for path, signature, tests in listed.runs:
            file = self.files.setdefault(path, File([]))
            file.signature += signature
            groups = (f"file {path}",) if whole_files else ()
            for test_id, line, family, marks in tests:
                case = Case((test_id, seen[test_id]), path, len(file.ids), line, family, None, reruns, groups)
                seen[test_id] += 1
                file.ids.append(test_id)
                if marks:
                    case.timeout, case.groups = marks.timeout, groups + marks.groups
                    case.reruns = reruns if marks.reruns is None else marks.reruns
                if stage.multi_gpu_marked not in (None, bool(marks and marks.multi_gpu)):
                    set_aside.add(case)
                cases.append(case)
        # Doctests and tests can each report one file. It stands once, and a failure wins.
        failures_last = sorted(unlisted, key=lambda entry: entry.attempt.outcome != "skipped")
        return Listing(
            cases, self._policy(), list({entry.id: entry for entry in failures_last}.values()), set_aside
        )

    def _policy(self) -> Policy:
        context, stage = self._context, self._context.stage
        shorten = stage.shorten_hangs and not context.left.red
        limits = LimitSettings(
            *self._flag_and_stage(stage.timeout, self.options.timeout), context.project.time_factor, shorten
        )
        # A sanitizer's reports are looked for between one test and the next, so none may run ahead.
        return Policy(limits, stage.isolate, self.options.maxfail, lead=not context.project.sanitizer)

    def _flag_and_stage(self, ours: float | None, theirs: _Pair) -> _Pair:
        """A setting as a flag gives it, and as the stage or else the ini file does."""
        flag, ini = theirs
        if self._context.plan.standalone and ours is not None:
            return ours, None
        return flag, ini if ours is None else ours
