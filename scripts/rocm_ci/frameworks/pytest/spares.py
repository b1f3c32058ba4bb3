"""Replacements that are started before they are needed, and whether the host has room for them."""

from dataclasses import dataclass

from rocm_ci.frameworks.pytest.connection import Connection
from rocm_ci.frameworks.pytest.controller import Controller
from rocm_ci.frameworks.pytest.plugin import messages
from rocm_ci.gpus.load import Load

_IDLE_CPUS = 0.8  # For each spare.
_LEAST_FREE_BYTES = 2 * 2**30


@dataclass
class Spare:
    """A worker that has its `Spec` and imports the suite, while the one that it will replace still runs."""

    connection: Connection
    spec: messages.Spec
    resets: int  # How many had been heard of at its start. It would not survive another.
    wants_input: bool = False

    def pump(self, controller: Controller) -> None:
        """Keeps it from waiting for us. All else that it says is kept for when it takes over."""
        self.connection.flush()
        heard = list(self.connection.receive())
        self.connection.unread = [one for one in heard if not isinstance(one, messages.WantsInput)]
        self.wants_input |= len(self.connection.unread) < len(heard)
        if self.wants_input and (data := controller.input_for(self.spec.name)) is not None:
            self.wants_input = False
            self.connection.send(messages.Input(self.spec.name, data))


class Headroom:
    """Hands out what the host leaves unused, a spare at a time."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._idle_cpus = 0.0

    def claim(self) -> bool:
        """Takes the room for one spare, if there is any."""
        if (idle := self._load.idle_cpus()) is not None:
            self._idle_cpus = idle
        memory = self._load.memory()
        if self._idle_cpus < _IDLE_CPUS or memory.available < max(_LEAST_FREE_BYTES, memory.total // 4):
            return False
        self._idle_cpus -= _IDLE_CPUS
        return True
