"""Gives `rocm-ci` commands in this process. Only the edges are replaced: time, processes and the page."""

import io
import os
import random
import select
import signal
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from oracle import workers
from oracle.behaviour import Truth
from oracle.story import JOURNAL, host_of
from rocm_ci.cli import jobs, results  # noqa: F401 - What they import must be loaded before it is replaced.
from rocm_ci.cli.main import main, parse
from support.project import Project

_LONGEST_COMMAND = 3600  # Virtual seconds.
_LONGEST_WAIT = 0.5
_RESET_SECONDS = 3


class Simulation:
    """The machine of one world at a time. It is also the product's clock, and its `poll`."""

    time_limit = 2
    process_time = staticmethod(time.process_time)

    def __init__(self, patch):
        self._patch = patch
        self.now = 0.0
        self.shortcuts = set()  # Those of the scheduler that any world has taken.

    def enter(self, world, home):
        self.world, self.home, self.rng = world, home, random.Random(world.seed)
        self.now, self.processes, self._opens_at = 1000.0, 0, None
        random.seed(world.seed)
        home.mkdir()
        self._patch.chdir(home)
        for name, value in host_of(world).items():
            self._patch.setenv(name, value)

    def give(self, command, truth=None, interruption=None):
        """Returns the exit code, and the journal's size when the signal came, if one did."""
        self.truth, self.workers = truth and Truth(*truth), []
        self.last_busy = {}  # By card and slot: when the runner last heard the end of a test there.
        self._journal, self._size = self.home / command[-1] / JOURNAL, None
        self._signal_at, self._deadline = None, self.now + _LONGEST_COMMAND
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
            code = main(tuple(command))
        self.output, self.errors = output.getvalue(), errors.getvalue()
        return code, self._size

    def signal_soon(self):
        """A kill is a cancellation too, after which the story cuts the journal back to that moment."""
        self._signal_at = self._signal_at or self.now + self.rng.choice([0, 0.01, 0.3])

    def monotonic(self):
        return self.now

    def time(self):
        return 1_800_000_000 + self.now

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < self._deadline, "the command never ends"
        if self.truth and self.world.locks_after is not None:
            results = sum(event.what != "listed" for event in self.truth.ledger)
            if not self._opens_at and results >= self.world.locks_after:
                self._opens_at = self.now + _RESET_SECONDS
            self.truth.locked = self.now < (self._opens_at or 0)
        if self._signal_at and self._signal_at <= self.now and self._size is None:
            self._size = self._journal.stat().st_size
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    def register(self, *_):
        """Every worker is watched."""

    def poll(self, milliseconds):
        """Goes on to the next thing that happens."""
        due = [worker.due for worker in self.workers if worker.due is not None]
        until = min([*due, self.now + (milliseconds and _LONGEST_WAIT)])
        self.sleep(max(until - self.now, 0.0001))
        ready = [worker for worker in self.workers if worker.due is not None and worker.due <= self.now]
        return [(worker.number if worker.descriptors() else -1, select.POLLIN) for worker in ready]


class _NoThreads(nullcontext):
    def __init__(self, _):
        super().__init__(self)

    def submit(self, function, *args):
        (future := Future()).set_result(function(*args))
        return future


@contextmanager
def simulating(folder):
    with pytest.MonkeyPatch.context() as patch:
        simulation = Simulation(patch)
        for name in os.environ.keys() - Project(folder / "clean").environment().keys():
            patch.delenv(name)
        edges = [
            (time, simulation),
            (select, SimpleNamespace(poll=lambda: simulation, POLLIN=select.POLLIN)),
            (ThreadPoolExecutor, _NoThreads),
            (parse, cache(parse)),
            *workers.edges(simulation, lambda: _scratch(folder)),
        ]
        stand_ins = {id(real): stand_in for real, stand_in in edges}
        for module in [module for name, module in sys.modules.items() if name.startswith("rocm_ci.")]:
            for name, value in list(vars(module).items()):
                if id(value) in stand_ins:
                    patch.setattr(module, name, stand_ins[id(value)])
        yield simulation


@contextmanager
def _scratch(folder):
    with tempfile.TemporaryDirectory(dir=folder) as name:
        yield Path(name)
