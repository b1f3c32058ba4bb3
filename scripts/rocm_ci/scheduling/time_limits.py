"""How long an attempt may take, and why. Pure."""

import math
from dataclasses import dataclass, field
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


@dataclass(slots=True)
class Family:
    """The tests of one function, so far in this stage."""

    hung: set[Case] = field(default_factory=set)
    slowest: float = 0.0  # Of those that finished.


def time_limit(case: Case, settings: LimitSettings, family: Family) -> Limit:
    sources = (
        (case.timeout, "its timeout mark"),
        (settings.flag, "--timeout"),
        (settings.stage, settings.source),
    )
    seconds, source = next(((s, why) for s, why in sources if s is not None), (DEFAULT_TIMEOUT, "default"))
    if not seconds > 0:
        return Limit(math.inf, f"switched off by {source}")
    full = seconds * settings.factor
    if settings.shorten_hangs and len(family.hung) >= HANGS_BEFORE_SHORTENING:
        short = max(10 * family.slowest, 10 * (case.past_seconds or 0), full / 10)
        if short < full:
            reason = f"cut short from {full:g} s, since {len(family.hung)} tests of its family hung"
            return Limit(short, f"{reason}; `rocm-ci rerun` gives it the full limit", shortened=True)
    factor = f", times {settings.factor:g} for the sanitizer" if settings.factor != 1 else ""
    return Limit(full, f"limit set by {source}{factor}")
