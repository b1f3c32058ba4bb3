"""Makes a worker one of several: to other plugins it looks like xdist's, and it shares pytest's folders."""

import base64
import fcntl
import json
import os
import pickle
import shutil
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from . import messages
from .channel import Channel
from .gpus import Pinning, Watched
from .messages import CacheFolder, Spec
from .replaced import WANTS_XDIST

# The hooks of xdist that the controller calls.
_CALLED_HOOKS = (
    *("pytest_configure_node", "pytest_testnodeready", "pytest_testnodedown"),
    "pytest_xdist_node_collection_finished",
)
_CURES = {
    "pytest_xdist_make_scheduler": " Mark tests that must run in one process with `xdist_group`.",
    "pytest_xdist_auto_num_workers": " Set `workers`, or give `-n` a number.",
}
# A plugin with one of these may be doing once what must not be done by each worker.
_SESSION_HOOKS = (
    *("pytest_configure", "pytest_sessionstart", "pytest_sessionfinish", "pytest_unconfigure"),
    *("pytest_terminal_summary", "pytest_runtest_logreport", *_CALLED_HOOKS),
)
_OURS = __name__.partition(".")[0]
_NEED_NO_CONTROLLER = ("_pytest", "xdist", "pytest_cov", "pytest_dependency", "pytest_order", _OURS)
# Options that ask for one file of the whole run, which even a lone worker cannot write once it has crashed.
_WHOLE_RUN = ("htmlpath", "json_report", "report_log", "csv_path", "store_durations")
_BENCHMARKS = ("benchmark_json", "benchmark_save", "benchmark_autosave")
_dumps, _encode = pickle.dumps, base64.b64encode


def packed(value: object) -> str:
    """Carries a value between the project's own processes. The supervisor never unpacks it."""
    try:
        return _encode(_dumps(value)).decode()
    except Exception:  # noqa: BLE001 - A test may put any object into its report.
        return _encode(_dumps(json.loads(json.dumps(value, default=repr, skipkeys=True)))).decode()


def unpacked(data: str) -> Any:
    return pickle.loads(base64.b64decode(data))


class _XdistHooks:
    """The hooks that xdist would declare."""

    @pytest.hookspec
    def pytest_configure_node(self, node: Any) -> None: ...

    @pytest.hookspec
    def pytest_testnodeready(self, node: Any) -> None: ...

    @pytest.hookspec
    def pytest_testnodedown(self, node: Any, error: Any) -> None: ...

    @pytest.hookspec
    def pytest_xdist_node_collection_finished(self, node: Any, ids: Any) -> None: ...


def has_xdist(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("xdist") or config.pluginmanager.has_plugin("xdist.plugin")


def stand_in_for_xdist(config: pytest.Config, seed: int) -> None:
    """What every session of a stage needs, with or without xdist, before plugins are configured."""
    plugins, option = config.pluginmanager, config.option
    if not has_xdist(config):
        plugins.add_hookspecs(_XdistHooks)
    # These two look for the name. Others that do would go on to import xdist.
    if not plugins.has_plugin("xdist") and (
        hasattr(option, "update_snapshots") or hasattr(option, "randomly_seed")
    ):
        plugins.register(object(), "xdist")
    if getattr(option, "randomly_seed", None) == "default":
        option.randomly_seed = seed


def note_uncalled_hooks(config: pytest.Config, channel: Channel) -> None:
    """Names each hook of xdist that a plugin or a conftest has, and that nothing here will call."""
    for name, hook in vars(config.hook).items():
        if name.startswith(("pytest_xdist_", "pytest_handlecrashitem")) and name not in _CALLED_HOOKS:
            for one in hook.get_hookimpls():
                if (module := one.function.__module__ or one.plugin_name).partition(".")[0] != "xdist":
                    text = f"The hook {name} of {module} is not called under rocm-ci."
                    channel.send(messages.Note(text + _CURES.get(name, "")))


def _note_hooks_without_controller(config: pytest.Config, channel: Channel) -> None:
    """Names the hooks that `pytest -n 1` would call, and a stage with one worker does not."""
    for name in _CALLED_HOOKS:
        for one in getattr(config.hook, name).get_hookimpls():
            module = one.function.__module__ or one.plugin_name
            if module.partition(".")[0] not in _NEED_NO_CONTROLLER:
                text = f"The hook {name} of {module} is not called under rocm-ci in a stage with one worker."
                channel.send(messages.Note(text))


class Node:
    def __init__(self, channel: Channel, spec: messages.Spec) -> None:
        self._channel = channel
        self._spec = spec
        self._pinning = Pinning(channel)
        self._heard: list[tuple[str, object]] | None = None  # Since the last test. None with no controller.
        if spec.peers > 1:
            self._set_variables()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None, None, None]:
        self._config, option, spec = config, config.option, self._spec
        if getattr(option, "randomly_seed", None) == "default":
            self._channel.send(messages.Note(f"pytest-randomly's seed is {spec.seed}, also for a rerun."))
        stand_in_for_xdist(config, spec.seed)
        reports, benchmarks = (
            any(getattr(option, name, None) for name in names) for names in (_WHOLE_RUN, _BENCHMARKS)
        )
        if spec.peers > 1 or (reports and not benchmarks):  # Otherwise it is a plain pytest.
            self._become_worker(config)
            if benchmarks:
                self._channel.send(
                    messages.Note("pytest-benchmark measures nothing unless the stage has one worker.")
                )
        yield

    def pytest_collection_finish(self) -> None:
        note_uncalled_hooks(self._config, self._channel)
        if self._config.stash[WANTS_XDIST] and not hasattr(self._config, "workerinput"):
            _note_hooks_without_controller(self._config, self._channel)
        self._pinning.starting = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._heard is not None:
            data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
            self._heard.append(("report", data))

    def pytest_warning_recorded(self, warning_message: Any, when: str, nodeid: str) -> None:
        if self._heard is not None and (when == "runtest" or self._spec.name == "gw0"):
            parts = (str(warning_message.message), warning_message.category.__name__)
            self._heard.append(
                ("warning", (*parts, warning_message.filename, warning_message.lineno, when, nodeid))
            )

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Generator[None, None, None]:
        yield
        if self._heard is not None:
            self._channel.send(
                messages.Output(packed({"exitstatus": int(exitstatus), **self._config.workeroutput}))
            )

    def take_heard(self) -> str:
        if not self._heard:
            return ""
        heard, self._heard = self._heard, []
        return packed(heard)

    def _set_variables(self) -> None:
        spec = self._spec
        os.environ.update(
            PYTEST_XDIST_WORKER=spec.name,
            PYTEST_XDIST_WORKER_COUNT=str(spec.peers),
            PYTEST_XDIST_TESTRUNUID=spec.run_id,
        )
        self._pinning.watch()

    def _ask_controller(self) -> str:
        if not self._channel.replay:
            self._channel.send(messages.WantsInput())
        answer: messages.Input = self._channel.receive()
        if any(os.environ.get(name) != value for name, value in answer.variables.items()):
            # To set them now would be too late for the loader, and for whatever the conftests imported.
            self._channel.restart(answer.variables, self._spec, answer._replace(variables={}))
        return answer.data

    def _become_worker(self, config: Any) -> None:
        spec, option = self._spec, config.option
        self._set_variables()
        given = {"randomly_seed": getattr(option, "randomly_seed", None)}
        if (self._channel.replay or _needs_controller(config)) and (data := self._ask_controller()):
            given, self._heard = unpacked(data), []
        config.workerinput = Watched(self._pinning, given | base_input(spec))
        config.workeroutput = {}
        # These plugins never ask whether they are in a worker.
        for once in ("store_durations", "clean_alluredir"):
            if hasattr(option, once):
                setattr(option, once, False)
        if coverage := config.pluginmanager.get_plugin("_cov"):
            coverage._is_worker = lambda _: False  # It has begun to measure already, and we combine its data.


def base_input(spec: messages.Spec) -> dict[str, object]:
    return {"workerid": spec.name, "workercount": spec.peers, "testrunuid": spec.run_id, "mainargv": sys.argv}


def _needs_controller(config: pytest.Config) -> bool:
    hooks = (getattr(config.hook, name) for name in _SESSION_HOOKS)
    modules = (one.function.__module__ or "" for hook in hooks for one in hook.get_hookimpls())
    return any(module.partition(".")[0] not in _NEED_NO_CONTROLLER for module in modules)


class SharedFolders:
    """Keeps workers from trampling what plain pytest has to itself: its temporary folder and its cache."""

    def __init__(self, channel: Channel, spec: Spec) -> None:
        self._channel = channel
        self._spec = spec

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        # After xdist's fixtures and before the project's, so that it overrides only the first.
        if has_xdist(early_config):
            early_config.pluginmanager.register(_XdistFixtures(self._spec.name, self._spec.run_id))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, None, None]:
        # As under xdist, the parent of each worker's folder is common to all.
        parent = config.invocation_params.dir / (config.option.basetemp or Path(self._spec.scratch, "tmp"))
        cleared = Path(self._spec.scratch, "cleared")
        with self._turn():
            if not cleared.exists():  # Plain pytest would do this once, before any test.
                cleared.touch()
                shutil.rmtree(parent, ignore_errors=True)
                if getattr(config.option, "cacheclear", False):
                    pytest.Cache.for_config(config, _ispytest=True)
        config.option.cacheclear = False
        parent.mkdir(parents=True, exist_ok=True)
        config.option.basetemp = str(
            parent / (self._spec.name + (f"-{self._spec.rank}" if self._spec.rank else ""))
        )
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        cache: Any = getattr(session.config, "cache", None)
        if cache is None:
            return
        read, write = cache.get, cache.set

        def get(key: str, default: object) -> Any:
            with self._turn():
                return read(key, default)

        def set_(key: str, value: object) -> None:
            if key != "cache/lastfailed":  # The supervisor writes that: it alone knows all, crashes too.
                with self._turn():
                    write(key, value)

        cache.get, cache.set = get, set_
        set_("cache/rocm-ci", True)  # Makes pytest create its folder, which a crash would keep it from.
        self._channel.send(CacheFolder(str(cache._cachedir)))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        lock = os.open(self._spec.scratch, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)


class _XdistFixtures:
    def __init__(self, worker: str, run: str) -> None:
        self._worker = worker
        self._run = run

    @pytest.fixture(scope="session")
    def worker_id(self) -> str:
        return self._worker

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        return self._run
