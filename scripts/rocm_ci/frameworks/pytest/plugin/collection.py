"""This worker's own collection, and how the supervisor's list of a file's tests maps onto it."""

import gc
import os
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .channel import Channel
from .listing import signature
from .messages import Candidates, Importing, Result, Spec, Uncollected
from .outcome import failure_of, skip_reason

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
        self.whole = True  # No file was put off.
        self._channel = channel
        self._unimportable = set(spec.unimportable)
        self._deferring = spec.lazy or spec.sample is not None
        self._builds_late = spec.builds_late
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
        # Collection makes many objects and frees few, so the garbage collector need never look at them.
        thresholds = gc.get_threshold()
        gc.set_threshold(_NEVER, *thresholds[1:])
        yield
        if gc.get_threshold()[0] == _NEVER:
            gc.set_threshold(*thresholds)
        gc.collect()
        gc.freeze()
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

    def try_sample(self, session: pytest.Session, number: int) -> None:
        """Imports one file: the last for number 0, then the middle one, then those at the quarters."""
        paths = list(self._deferred)[::-1]
        self._channel.send(Candidates(len(paths)))
        if paths:
            bits = len(paths).bit_length()
            spread = (int(f"{step:0{bits}b}"[::-1], 2) * len(paths) >> bits for step in range(2**bits))
            for node in self._deferred[paths[list(dict.fromkeys(spread))[number % len(paths)]]]:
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

    def open(self, session: pytest.Session, path: str, ids: list[str], expected: int) -> None:
        """Finds this worker's item for each of the ids that the whole collection has in the file."""
        if path in self._deferred:
            items = [item for node in self._deferred.pop(path) for item in session.genitems(node)]
            self._announce(None)
            session.config.hook.pytest_collection_modifyitems(
                session=session, config=session.config, items=items
            )
            self._items[path] += items
            session.items += items
        if not self.whole and path not in self.files and signature(self._items[path]) != expected:
            raise FileDiffersError
        self.files[path] = match(ids, self._items[path])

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
