"""Keeps workers from trampling what plain pytest has to itself: its temporary folder and its cache."""

import fcntl
import os
import shutil
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from .channel import Channel
from .messages import CacheFolder, Spec
from .node import has_xdist


class SharedFolders:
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
