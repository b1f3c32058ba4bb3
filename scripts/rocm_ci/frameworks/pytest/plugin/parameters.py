"""Tells a function's cases apart by their parameters' values, where their ids do not.

pytest numbers objects, and equal ids, by position. A set of them has another order in each process, so
`test[dtype0]` would be one case here and another there.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import pytest
from _pytest import python

from ....terms import without_addresses
from .messages import ALIKE

_PLAIN = frozenset({str, bytes, int, float, complex, bool, type(None)})
_DEPTH, _WIDTH = 3, 32  # How far it looks into a value.
_DIGITS = re.compile(r"0x[0-9a-f]+|\d+")


class Parameters:
    """A checksum of each test's parameters. It is taken at collection, before a test can change them."""

    def __init__(self) -> None:
        self.sums: dict[pytest.Item, int] = {}
        self.alike: dict[pytest.Item, str] = {}  # The group of each test that nothing tells from another.
        self._numbered: set[str] | None = None  # The ids of functions. None if this pytest does not tell.

    def watch_ids(self) -> None:
        """Learns which functions pytest numbers. Afterwards, nothing tells its `gpu0` from a project's."""
        maker: Any = getattr(python, "IdMaker", None)
        if not (resolve := getattr(maker, "_resolve_ids", None)):
            return
        self._numbered = numbered = set()

        def resolve_and_note(self: Any) -> Iterator[object]:
            ids = list(resolve(self))
            if len(set(ids)) < len(ids) or any(
                f"{name}{at}" in str(one).split("-") and not isinstance(value, str)
                for at, (one, case) in enumerate(zip(ids, self.parametersets, strict=False))
                if ids[1:] and case.id is None
                for name, value in zip(self.argnames, case.values, strict=False)
            ):
                numbered.add(self.nodeid)
            return iter(ids)

        maker._resolve_ids = resolve_and_note

    def numbered(self, item: Any) -> str:
        """The id of the test's function, if pytest or absl numbers its cases by position."""
        if hasattr(item, "callspec"):
            function = f"{item.parent.nodeid}::{getattr(item, 'originalname', item.name)}"
            return function if self._numbered is None or function in self._numbered else ""
        if item in self.sums and not getattr(item.function, "__x_use_name__", False):
            return shape_of(item.nodeid)
        return ""

    def add(self, items: Iterable[pytest.Item]) -> None:
        known: dict[int, str] = {}  # By address, since many tests share a value.
        equal: dict[tuple[str, int], list[pytest.Item]] = defaultdict(list)
        for item in items:
            values = _values(item)
            if not values:
                continue
            for value in values:
                if id(value) not in known:
                    known[id(value)] = _describe(value, _DEPTH)
            text = "\0".join([known[id(value)] for value in values])
            self.sums[item] = checksum = zlib.crc32(text.encode(errors="replace"))
            if "<opaque " in text:
                equal[shape_of(item.nodeid), checksum].append(item)
        for (shape, checksum), tests in equal.items():
            if len({tuple(map(id, _values(test))) for test in tests}) > 1:
                self.alike |= dict.fromkeys(tests, f"{ALIKE}{shape} {checksum}")


def shape_of(test_id: str) -> str:
    """An id without the numbers that pytest may have given it."""
    function, _, case = test_id.partition("[")
    return f"{function}[{_DIGITS.sub('', case)}" if case else function.rstrip("0123456789")


def _values(item: Any) -> list[object]:
    if callspec := getattr(item, "callspec", None):
        return list(callspec.params.values())
    absl = getattr(getattr(item.parent, "_obj", None), "_test_params_reprs", None)
    return [absl[item.name]] if isinstance(absl, dict) and item.name in absl else []


def _describe(value: Any, depth: int) -> str:
    """Text that is the same for this value in every process. What it cannot see into is marked opaque."""
    kind = type(value)
    try:
        if kind in _PLAIN:
            return without_addresses(repr(value))
        if issubclass(kind, type | ModuleType | Enum | PurePath):
            return f"{kind.__name__} {getattr(value, '__qualname__', value)}"
        if not depth or hasattr(kind, "shape"):  # To print an array may take long, and start the GPU.
            return f"<opaque {kind.__name__} {getattr(value, 'shape', '')} {getattr(value, 'dtype', '')}>"
        parts = _parts(value)
        if parts is None:
            text = without_addresses(repr(value))
            return f"<opaque {text}" if "0x" in text else text
        texts = [_describe(part, depth - 1) for part in islice(parts, _WIDTH)]
        whole = 0 < len(texts) < _WIDTH and issubclass(kind, dict | list | tuple | set | frozenset)
        texts = sorted(texts) if issubclass(kind, set | frozenset) else texts
        return f"<{'' if whole else 'opaque '}{kind.__name__} {texts}>"
    except Exception:  # noqa: BLE001 - Any object can be a parameter.
        return f"<opaque {kind.__name__}>"


def _parts(value: Any) -> Iterable[object] | None:
    if isinstance(value, dict):
        return (part for pair in value.items() for part in pair)
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, FunctionType):
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        return value.__qualname__, value.__code__.co_firstlineno, *(value.__defaults__ or ()), *cells
    if isinstance(value, MethodType):
        return value.__name__, value.__self__
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.items()
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots] or None
