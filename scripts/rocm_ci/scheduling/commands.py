"""The commands that the scheduler gives."""

from typing import NamedTuple

from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.retries import Trial


class Start(NamedTuple):
    slot: int


class Run(NamedTuple):
    slot: int
    trial: Trial
    following: tuple[Case, ...]  # Next in line from the same file. They tell pytest which fixtures to keep.
    permits: int  # How many of those it may go on to unasked, while they pass.
    last: bool  # No ordinary work is left for any worker to take.


class Finish(NamedTuple):
    """Let the worker tear down and exit."""

    slot: int


class Abandon(NamedTuple):
    """Kill a replacement that is still starting, now that nothing is left for it."""

    slot: int


class Settle(NamedTuple):
    """The test gets no further attempt."""

    case: Case
    failed: bool


class Withdraw(NamedTuple):
    """Take back these tests' last results, which prove too little. They will run again."""

    cases: tuple[Case, ...]


class Probe(NamedTuple):
    card: str


class Drain(NamedTuple):
    card: str
    witnesses: tuple[Case, ...]  # Tests that failed there and passed elsewhere. None, if its probe failed.
    blindness: str = ""  # Or else how it differed from another card.


Command = Start | Run | Finish | Abandon | Settle | Withdraw | Probe | Drain
