"""Keeps a worker on its lease."""

import os
import sys
from typing import Any

from ....terms import VISIBILITY
from .channel import Channel
from .messages import Note

_PLUMBING = ("os", "_collections_abc", "collections.abc", "xdist.plugin", __name__)


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return str(frame.f_code.co_filename)


class Pinning:
    """Drops a conftest's pin by xdist's worker id as it is set: the next line may start the runtime."""

    def __init__(self, channel: Channel) -> None:
        self.starting = True
        self._channel = channel
        self._readers: set[str] = set()  # The files that have asked which worker this is.

    def watch(self) -> None:
        pinning = self

        class Environ(os._Environ):  # type: ignore[type-arg]
            def __getitem__(self, name: str) -> Any:
                if name == "PYTEST_XDIST_WORKER":
                    pinning.note_reader()
                return super().__getitem__(name)

            def __setitem__(self, name: str, value: str) -> None:
                if name not in VISIBILITY or not pinning.drops(name, value):
                    super().__setitem__(name, value)

        os.environ.__class__ = Environ

    def note_reader(self) -> None:
        self._readers.add(_caller())

    def drops(self, name: str, value: str) -> bool:
        file = _caller()
        if self.starting:
            by_id = file in self._readers or any("-packages" not in reader for reader in self._readers)
        else:
            by_id = file in self._readers and file.endswith("conftest.py")
        if dropped := by_id and value.strip() not in ("", "-1") and value != os.environ.get(name):
            self._channel.send(
                Note(f"{file} sets {name} by xdist's worker id. Each worker keeps its lease instead.")
            )
        return dropped


class Watched(dict[str, Any]):
    """A `workerinput` that notes who reads the worker's id."""

    def __init__(self, pinning: Pinning, values: dict[str, Any]) -> None:
        super().__init__(values)
        self._pinning = pinning

    def __getitem__(self, name: str) -> Any:
        if name == "workerid":
            self._pinning.note_reader()
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 - It must pass through `__getitem__`.

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
