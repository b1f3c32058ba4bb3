"""This worker's collection: how it is made, described to the supervisor, and matched with its list."""

import gc
import inspect
import os
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

from ....terms import MULTI_GPU_MARK, without_addresses
from .channel import Channel
from .messages import Candidates, Collected, Importing, Listed, Marks, Result, Spec, Uncollected, Unmatched
from .outcome import failure_of, skip_reason
from .parameters import Parameters, shape_of
from .replaced import reruns_of

_NEVER = 2**30


class FileDiffersError(Exception):
    """Collected by itself, the file has other tests or marks than in the whole collection."""


def file_of(node: Any) -> pytest.File | None:
    """The test file that holds this node, or is it."""
    while node is not None and not isinstance(node, pytest.File):
        node = node.parent
    return None if isinstance(node, pytest.Package) else node  # In pytest 7 a package is a file too.


class Collection:
    def __init__(self, channel: Channel, spec: Spec) -> None:
        self.uncollected: list[Uncollected] = []
        self.files: dict[str, list[pytest.Item | None]] = {}  # In the order of the supervisor's list.
        self.deselected: list[str] = []
        self.whole = True  # No file was put off.
        self.parameters = Parameters()
        self.parameters.watch_ids()
        self._channel = channel
        self._unimportable = set(spec.unimportable)
        self._deferring = spec.role in ("lazy", "sample")
        self._builds_late = spec.role == "builds-late"
        self._deferred: dict[str, list[pytest.Collector]] = defaultdict(list)
        self._items: dict[str, list[pytest.Item]] = defaultdict(list)
        self._importing: str | None = None
        self._paths: dict[str, str] = {}

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, None, None]:
        config = session.config
        self._directory = config.invocation_params.dir
        if self._unimportable and config.args:
            # pytest runs nothing at all if an argument names a test inside a file that it cannot collect.
            config.args[:] = dict.fromkeys(self._whole_if_unimportable(arg) for arg in config.args)
        self._named = {Path(arg.partition("::")[0]).name for arg in config.args if "::" in arg}
        self._deferring &= not (self._named and config.option.pyargs)
        self._builds_late &= not self._named
        # Collection makes many objects and frees few, so the garbage collector need look only at its end.
        thresholds = gc.get_threshold()
        gc.set_threshold(_NEVER, *thresholds[1:])
        yield
        self.parameters.add(session.items)
        if gc.get_threshold()[0] == _NEVER:
            gc.set_threshold(*thresholds)
        gc.collect()
        self._deferring = self._builds_late = False
        self.whole = not self._deferred
        self._announce(None)
        for item in session.items:
            self._items[str(item.path)].append(item)
        session.testscollected = session.testscollected or len(self._deferred)

    def _whole_if_unimportable(self, argument: str) -> str:
        path = argument.partition("::")[0]
        return path if os.path.normpath(self._directory / path) in self._unimportable else argument

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        file = file_of(collector)
        path = str(collector.path)
        self._paths[collector.nodeid] = path
        if file is None:
            self._announce(None)
            return None
        if path in self._unimportable:
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        if self._deferring and collector.path.name not in self._named:
            self._deferred[path].append(collector)
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        self._announce(path, file.nodeid)
        if self._builds_late and type(collector) is pytest.Module and not _wants_every_item(collector.config):
            self._only_import(collector)
        return None

    def _only_import(self, module: pytest.Module) -> None:
        """Stands in for its `collect` once, so that pytest reports an import's error or skip as ever."""

        def collect() -> list[pytest.Item]:
            del vars(module)["collect"]
            module.obj  # noqa: B018 - This imports it.
            self._deferred[str(module.path)].append(module)
            return []

        vars(module)["collect"] = collect

    def try_sample(self, session: pytest.Session) -> None:
        """Imports the one file that the supervisor chooses."""
        if self._deferred:
            self._channel.send(Candidates(list(self._deferred)))
            for node in self._deferred[self._channel.receive().path]:
                list(session.genitems(node))

    @pytest.hookimpl(hookwrapper=True, specname="pytest_make_collect_report")
    def pytest_survive_exit(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        """A file that exits as it is imported, as a script does, would end the whole session."""
        outcome = yield
        if outcome.excinfo and isinstance(error := outcome.excinfo[1], SystemExit):
            trace = collector.repr_failure(pytest.ExceptionInfo.from_exc_info(outcome.excinfo))
            cure = "A script belongs in a `scripts` stage."
            why = f"{trace}\nE   It called sys.exit({error.code!r}) on import. {cure}"
            outcome.force_result(pytest.CollectReport(collector.nodeid, "failed", why, []))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            return
        path = self._paths.get(report.nodeid, "")
        if report.skipped:
            result = Result("skipped", skip_reason(report))
        else:
            result = failure_of([report], self._directory)._replace(outcome="error", phase="import")
        self.uncollected.append(Uncollected(report.nodeid, path, result))
        if report.failed and Path(path).name in self._named:
            self._channel.send(self.uncollected[-1])

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self) -> Generator[None, None, None]:
        self._announce(None)
        yield

    def pytest_deselected(self, items: Iterable[pytest.Item]) -> None:
        self.deselected += (item.nodeid for item in items)

    def open(
        self, session: pytest.Session, path: str, ids: list[str], sums: list[int], expected: int
    ) -> None:
        """Finds this worker's item for each of the ids that the whole collection has in the file."""
        if path in self._deferred:
            items = [item for node in self._deferred.pop(path) for item in session.genitems(node)]
            self._announce(None)
            session.config.hook.pytest_collection_modifyitems(
                session=session, config=session.config, items=items
            )
            self.parameters.add(items)
            self._items[path] += items
            session.items += items
        if not self.whole and path not in self.files and signature(self._items[path]) != expected:
            raise FileDiffersError
        self.files[path] = found = match(ids, self._items[path])
        self._match_values(ids, sums, found)

    def _match_values(self, ids: list[str], sums: list[int], found: list[pytest.Item | None]) -> None:
        """Swaps the cases of a function that have each other's ids here, and reports those that may have."""
        own = self.parameters.sums
        astray = {at: item for at, item in enumerate(found) if item and own.get(item, 0) != sums[at]}
        by_value: dict[tuple[str, int], list[pytest.Item]] = defaultdict(list)
        for at, item in astray.items():
            by_value[shape_of(ids[at]), own.get(item, 0)].append(item)
        left: dict[str, list[int]] = defaultdict(list)
        for at in astray:
            if same := by_value[shape_of(ids[at]), sums[at]]:
                found[at] = same.pop()
            else:
                left[shape_of(ids[at])].append(at)
        unclaimed = {item for items in by_value.values() for item in items}
        rest: dict[str, list[pytest.Item]] = defaultdict(list)
        for at, item in astray.items():
            rest[shape_of(ids[at])] += [item] if item in unclaimed else []
        for shape, positions in left.items():
            for at, item in zip(positions, rest[shape], strict=True):
                found[at] = item
            if positions[1:]:
                self._channel.send(Unmatched(shape.partition("[")[0]))

    def _announce(self, path: str | None, name: str = "") -> None:
        """Tells the supervisor which file is being imported, so that a crash or a hang is blamed on it."""
        if path != self._importing:
            self._importing = path
            self._channel.send(Importing(path, name))


def _wants_every_item(config: pytest.Config) -> bool:
    """Whether a plugin looks at the finished collection. No signature would show what it makes of it."""
    hooks = config.hook.pytest_collection_finish.get_hookimpls()
    modules = (hook.function.__module__ or "" for hook in hooks)
    return any(not module.startswith(("_pytest.", f"{__package__}.")) for module in modules)


def match(ids: list[str], items: list[pytest.Item]) -> list[pytest.Item | None]:
    """Finds each id's item: by id and occurrence, or by position where ids differ from process to process."""
    wanted: dict[str, list[int]] = defaultdict(list)
    for position, test_id in enumerate(ids):
        wanted[test_id.partition("[")[0]].append(position)
    owned: dict[str, list[pytest.Item]] = defaultdict(list)
    for item in items:
        owned[item.nodeid.partition("[")[0]].append(item)
    found: list[pytest.Item | None] = [None] * len(ids)
    for function, positions in wanted.items():
        by_id: dict[str, list[pytest.Item]] = defaultdict(list)
        for item in reversed(owned[function]):
            by_id[item.nodeid].append(item)
        chosen = [by_id[ids[at]].pop() if by_id[ids[at]] else None for at in positions]
        if None in chosen and len(owned[function]) == len(positions):
            chosen = list(owned[function])
        for position, choice in zip(positions, chosen, strict=True):
            found[position] = choice
    return found


def list_tests(session: pytest.Session, collection: Collection) -> Listed:
    parameters = collection.parameters
    origins: dict[tuple[object, str], tuple[int | None, int]] = {}
    functions = {"": 0}
    runs, tied = [], _groups(session)
    for item, group in parameters.alike.items():
        tied[item].append(group)
    for path, neighbours in groupby(session.items, key=lambda item: item.path):
        items = list(neighbours)
        tests = []
        for item in items:
            origin = (item.parent, getattr(item, "originalname", item.name))
            if origin not in origins:
                stem, line = _origin(item, origin[1])
                function = f"{item.parent.nodeid}::{stem}" if item.parent and stem != item.name else ""
                origins[origin] = line, functions.setdefault(function, len(functions))
            marks = _marks(item, tied.get(item), parameters.numbered(item))
            tests.append((item.nodeid, *origins[origin], marks, parameters.sums.get(item, 0)))
        runs.append((str(path), signature(items), tests))
    return Listed(runs, list(functions), collection.deselected)


def sum_up(session: pytest.Session, collection: Collection) -> Collected:
    """What the workers' collections are compared by."""
    members: dict[str, list[pytest.Item]] = defaultdict(list)
    for item, names in _groups(session).items():
        for name in names:
            members[name].append(item)
    return Collected(
        collection.uncollected,
        len(session.items),
        sum(map(_digest, (session.items, *members.values()))),
        collection.whole,
        sum(len(group) ** 2 for group in members.values()) + bool(collection.parameters.alike),
    )


def _digest(items: Iterable[pytest.Item]) -> int:
    """A checksum of ids, in any order."""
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


def _groups(session: pytest.Session) -> dict[pytest.Item, list[str]]:
    """The groups of the tests that `xdist_group`, pytest-dependency or pytest-order ties to others."""
    config, items = session.config, session.items
    tied: dict[pytest.Item, list[str]] = defaultdict(list)
    for item in items:
        for own in item.iter_markers("xdist_group"):
            tied[item].append(str(own.args[0] if own.args else own.kwargs.get("name", "default")))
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


def _marks(item: pytest.Item, groups: list[str] | None, numbered: str) -> Marks | None:
    marks: dict[str, Any] = {"groups": groups} if groups else {}
    if numbered:
        marks["numbered"] = numbered
    for mark in item.iter_markers():  # The closest first.
        if mark.name == MULTI_GPU_MARK:
            marks["multi_gpu"] = True
        elif mark.name in ("skip", "xfail"):
            if str(mark.kwargs.get("reason")).startswith("got empty parameter set"):
                marks["no_cases"] = True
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
