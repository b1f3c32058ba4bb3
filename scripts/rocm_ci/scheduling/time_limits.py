"""How long an attempt may take, and why. Pure."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from rocm_ci.plan import DEFAULT_TIMEOUT
from rocm_ci.scheduling.cases import Case

HANGS_BEFORE_SHORTENING = 2


class Limit(NamedTuple):
    seconds: float
    reason: str
    shortened: bool = False


@dataclass(frozen=True)
class LimitSettings:
    flag: float | None = None
    stage: float | None = None
    factor: float = 1.0  # The sanitizer's.
    shorten_hangs: bool = True
    source: str = "the config's `timeout`"  # Where `stage` comes from.


class TimeLimits:
    """Gives each test its limit, which is shorter once other cases of its function have hung."""

    def __init__(self) -> None:
        self._hung: defaultdict[object, set[Case]] = defaultdict(set)  # By function.
        self._slowest: dict[object, float] = {}  # By function, of its cases that finished.

    def took(self, case: Case, outcome: str, seconds: float) -> None:
        if outcome == "timeout":
            self._hung[_source(case)].add(case)
        elif outcome != "crashed" and seconds > self._slowest.get(_source(case), 0):
            self._slowest[_source(case)] = seconds

    def of(self, case: Case, settings: LimitSettings) -> Limit:
        sources = (
            (case.timeout, "its timeout mark"),
            (settings.flag, "--timeout"),
            (settings.stage, settings.source),
        )
        seconds, source = next(
            ((s, why) for s, why in sources if s is not None), (DEFAULT_TIMEOUT, "default")
        )
        if not seconds > 0:
            return Limit(math.inf, f"switched off by {source}")
        full, hung = seconds * settings.factor, len(self._hung.get(_source(case), ()))
        if settings.shorten_hangs and hung >= HANGS_BEFORE_SHORTENING:
            short = max(10 * self._slowest.get(_source(case), 0), 10 * (case.past_seconds or 0), full / 10)
            if short < full:
                reason = f"cut short from {full:g} s, since {hung} other cases of its test function hung"
                return Limit(short, f"{reason}; `rocm-ci rerun` gives it the full limit", shortened=True)
        factor = f", times {settings.factor:g} for the sanitizer" if settings.factor != 1 else ""
        return Limit(full, f"limit set by {source}{factor}")


def _source(case: Case) -> object:
    """What the cases of one test function share, also when a factory gave them names of their own."""
    return case.function or ((case.path, case.line) if case.line else case)
