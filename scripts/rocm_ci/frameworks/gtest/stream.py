"""Follows GoogleTest's event stream, which has a connection for each rank and needs no console."""

import re
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

_EVENT = re.compile(
    r"^event=(TestIterationStart|TestStart|TestEnd|TestCaseStart|TestPartResult|TestProgramEnd)&(.*)",
    re.MULTILINE,
)
_PART = re.compile(r"file=(.*?)&line=(-?\d+)&message=(.*)")
_MOST_PARTS = 1000


class Part(NamedTuple):
    """A failed assertion or a skip. The stream does not say which."""

    place: str
    message: str

    def as_printed(self, kind: str = "Failure") -> str:
        return f"{self.place}: {kind}\n{self.message}"


class Ended(NamedTuple):
    passed: bool
    seconds: float
    parts: list[Part]
    set_up: list[Part]  # From before it, in the environment's or its suite's set-up.


@dataclass(eq=False)
class Rank:
    connection: socket.socket
    running: str = ""
    ended: dict[str, Ended] = field(default_factory=dict)  # Those that have not been taken, by name.
    last: str = ""  # The case whose end is the latest event. Its closing line may be yet to come.
    teardown: list[Part] = field(default_factory=list)
    has_begun: bool = False  # It has sent an event.
    is_done: bool = False
    is_gone: bool = False
    _suite: str = ""
    _environment: list[Part] = field(default_factory=list)
    _set_up: list[Part] = field(default_factory=list)
    _parts: list[Part] | None = None  # Where the next one belongs. At first, the environment's.
    _unread: bytes = b""

    def read(self, on_start: Callable[[str], None]) -> None:
        with suppress(OSError):
            while data := self.connection.recv(2**20):
                whole, _, self._unread = (self._unread + data).rpartition(b"\n")
                for event, rest in _EVENT.findall(whole.decode(errors="replace")):
                    self._take(event, rest, on_start)
            self.is_gone = True

    def _take(self, event: str, rest: str, on_start: Callable[[str], None]) -> None:
        self.last, self.has_begun = "", True
        if event == "TestStart":
            self.running, self._parts = f"{self._suite}.{rest[5:]}", []
            on_start(self.running)
        elif event == "TestEnd":
            now = Ended(rest[7] == "1", int(rest[22:-2] or 0) / 1000, self._parts or [], self._set_up)
            if before := self.ended.get(self.running):  # Two cases have one name.
                now = now._replace(passed=now.passed and before.passed, parts=before.parts + now.parts)
            self.ended[self.running] = now
            self.last, self.running, self._parts = self.running, "", self.teardown
        elif event == "TestCaseStart":
            self._suite, self._set_up = rest[5:], list(self._environment)
            self._parts = self._set_up
        elif event == "TestProgramEnd":
            self.is_done = True
        elif (found := _PART.match(rest)) and not found[3].startswith("Succeeded"):
            parts = self._environment if self._parts is None else self._parts
            if len(parts) < _MOST_PARTS:
                place = f"{unquote(found[1])}:{found[2]}" if found[1] else "unknown file"
                parts.append(Part(place, unquote(found[3])))


class Stream:
    """Listens on loopback for the ranks of one process."""

    def __init__(self, on_start: Callable[[str], None]) -> None:
        self.ranks: list[Rank] = []
        self._silent: list[Rank] = []  # The child of a death test connects too, but sends no event.
        self._on_start = on_start
        self._server = socket.create_server(("127.0.0.1", 0))
        self._server.setblocking(False)

    @property
    def flag(self) -> str:
        return f"--gtest_stream_result_to=127.0.0.1:{self._server.getsockname()[1]}"

    def read(self) -> None:
        with suppress(OSError):
            while True:
                self._silent.append(Rank(self._server.accept()[0]))
                self._silent[-1].connection.setblocking(False)
        for one in list(self._silent):
            one.read(self._on_start)
            if one.has_begun:
                self.ranks.append(one)
            elif one.is_gone:
                one.connection.close()
            else:
                continue
            self._silent.remove(one)
        for rank in self.ranks:
            rank.read(self._on_start)

    def close(self) -> None:
        for one in (self._server, *(rank.connection for rank in self.ranks + self._silent)):
            one.close()
