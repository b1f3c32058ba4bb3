"""RESOURCE_LOCK and RUN_SERIAL, which CTest keeps only within one call."""

from collections.abc import Sequence
from typing import NamedTuple

from rocm_ci.frameworks.ctest.suite import Test


class _Claim(NamedTuple):
    names: frozenset[str | int]
    serial: bool


class Locks:
    """First come, first served. A worker claims all that its group needs at once, so none can deadlock."""

    def __init__(self) -> None:
        self._claims: dict[int, _Claim] = {}  # By worker, held or awaited, oldest first.

    def claim(self, worker: int, group: Sequence[Test]) -> None:
        names = [name for test in group for name in test.values("RESOURCE_LOCK")]
        serial = any(test.properties.get("RUN_SERIAL") for test in group)
        self._claims[worker] = _Claim(frozenset([group[0].number, *names]), serial)

    def is_granted(self, worker: int) -> bool:
        own = self._claims[worker]
        earlier = list(self._claims.values())[: list(self._claims).index(worker)]
        return not any(own.serial or other.serial or own.names & other.names for other in earlier)

    def release(self, worker: int) -> None:
        self._claims.pop(worker, None)
