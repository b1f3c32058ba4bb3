"""Spreads work over forked processes."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_PROCESSES = 8
_inherited: list[Callable[[], Any]] = []  # Filled only in the forked processes.


def usable_processes() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)


def in_parallel(
    work: Callable[[Sequence[_Item]], _Result], items: Sequence[_Item], processes: int, least: int = 200
) -> list[_Result]:
    """Works on consecutive shares of `least` items or more in parallel. Only results are pickled."""
    processes = min(processes, len(items) // least)
    if processes <= 1:
        return [work(items)]
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    size = -(-len(items) // processes)
    shares = [partial(work, items[start : start + size]) for start in range(0, len(items), size)]
    with ProcessPoolExecutor(len(shares), get_context("fork"), _inherited.extend, (shares,)) as pool:
        return list(pool.map(_run_share, range(len(shares))))


def _run_share(number: int) -> Any:
    return _inherited[number]()
