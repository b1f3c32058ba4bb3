"""Narrows the tests that ran before a failure to those that bring it about. It runs nothing itself."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def narrow(suspects: Sequence[T], fails_after: Callable[[list[T]], bool]) -> list[T]:
    """The suspects that a failure needs, in order, given that it comes after all of them and not after none.

    The shortest beginning that suffices ends in a culprit, so each costs about log2(n) questions.
    """
    found: list[T] = []
    left = list(suspects)
    while left:
        last = bisect_left(range(1, len(left)), True, key=lambda size: fails_after(left[:size] + found))
        found.insert(0, left[last])
        del left[last:]
        if left and fails_after(found.copy()):
            break
    return found
