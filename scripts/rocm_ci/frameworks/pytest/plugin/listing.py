"""Describes the collected tests to the supervisor: ids, files, functions and the marks that it honours."""

import inspect
import zlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import pytest

from ....terms import MULTI_GPU_MARK, without_addresses
from .messages import Listed, Marks
from .replaced import reruns_of


def list_tests(session: pytest.Session) -> Listed:
    origins: dict[tuple[object, str], tuple[int | None, int]] = {}
    functions = {"": 0}
    runs, tied = [], _ties(session)
    for path, neighbours in groupby(session.items, key=lambda item: item.path):
        items = list(neighbours)
        tests = []
        for item in items:
            origin = (item.parent, getattr(item, "originalname", item.name))
            if origin not in origins:
                stem, line = _origin(item, origin[1])
                function = f"{item.parent.nodeid}::{stem}" if item.parent and stem != item.name else ""
                origins[origin] = line, functions.setdefault(function, len(functions))
            tests.append((item.nodeid, *origins[origin], _marks(item, tied.get(item))))
        runs.append((str(path), signature(items), tests))
    return Listed(runs, list(functions))


def digest(items: Iterable[pytest.Item]) -> int:
    """A checksum of ids, in any order, by which workers' collections are compared."""
    return zlib.crc32(
        ascii(sorted(without_addresses("\0".join(item.nodeid for item in items)).split("\0"))).encode()
    )


def signature(items: Iterable[pytest.Item]) -> int:
    """A checksum of tests, in any order. It covers marks, since a hook may skip what it keeps."""
    return sum(
        zlib.crc32(ascii([item.nodeid, sorted(mark.name for mark in item.iter_markers())]).encode())
        for item in items
    )


def _origin(item: pytest.Item, name: str) -> tuple[str, int | None]:
    """The name and line of the function in the source. absl makes `test_fft0`, `test_fft_f16` from one."""
    try:
        function = getattr(item, "function", None)
        if function is None:
            line = item.reportinfo()[1]
            return name, None if line is None else line + 1
        code = inspect.unwrap(function).__code__
    except Exception:  # noqa: BLE001 - Any object can be a test.
        return name, None
    owner = getattr(item, "cls", None)
    stem = code.co_name if name.startswith(code.co_name) else name.rstrip("0123456789")
    # A rule that names a function covers its cases, so a mere likeness of names must not make one.
    generated = name in getattr(owner, "_test_params_reprs", ()) and not hasattr(owner, stem)
    return stem if generated else name, code.co_firstlineno


def _ties(session: pytest.Session) -> dict[pytest.Item, list[str]]:
    """The groups of the tests that pytest-dependency or pytest-order ties to others."""
    config, items = session.config, session.items
    tied: dict[pytest.Item, list[str]] = defaultdict(list)
    if hasattr(config.option, "ignore_unknown_dependency"):
        marks = {item: mark for item in items if (mark := item.get_closest_marker("dependency"))}
        across_files = any(mark.kwargs.get("scope") in ("session", "package") for mark in marks.values())
        every_test = str(config.getini("automark_dependency")).lower() in ("1", "true", "yes", "on")
        files = {item.path for item in marks}
        for item in items:
            if item in marks or (every_test and (across_files or item.path in files)):
                tied[item].append("dependency" if across_files else f"dependency {item.path}")
    if hasattr(config.option, "order_scope"):
        orders = {item: list(item.iter_markers("order")) for item in items}
        given = [
            mark.kwargs.get(key) or ()
            for own in orders.values()
            for mark in own
            for key in ("before", "after")
        ]
        named = {
            name.rpartition("::")[2]
            for names in given
            for name in ([names] if isinstance(names, str) else names)
        }
        for item in items:
            if orders[item] or not named.isdisjoint([item.name, *item.nodeid.partition("[")[0].split("::")]):
                tied[item].append("order")
    return tied


def _marks(item: pytest.Item, groups: list[str] | None) -> Marks | None:
    marks: dict[str, Any] = {"groups": groups} if groups else {}
    for mark in item.iter_markers():  # The closest first.
        if mark.name == MULTI_GPU_MARK:
            marks["multi_gpu"] = True
        elif mark.name == "xdist_group":
            name = mark.args[0] if mark.args else mark.kwargs.get("name", "default")
            marks.setdefault("groups", []).append(str(name))
        elif mark.name == "timeout":
            seconds = mark.args[0] if mark.args else mark.kwargs.get("timeout")
            if seconds is not None:
                marks.setdefault("timeout", _seconds(item, seconds))
        elif mark.name == "flaky" and (reruns := reruns_of(item, mark)) is not None:
            marks.setdefault("reruns", reruns)
    return Marks(**marks) if marks else None


def _seconds(item: pytest.Item, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise pytest.UsageError(f"{item.nodeid}: the timeout mark takes seconds, not {value!r}") from None
