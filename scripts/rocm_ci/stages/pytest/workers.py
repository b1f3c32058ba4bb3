"""Starts a stage's workers, and holds what is known of each."""

import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rocm_ci.gpus.leases import Lease
from rocm_ci.processes.stacks import StackDump
from rocm_ci.runner.context import StageContext
from rocm_ci.scheduling.retries import Trial
from rocm_ci.scheduling.time_limits import Limit
from rocm_ci.stages.pytest.connection import Connection, make_room_for
from rocm_ci.stages.pytest.suite import Entry
from rocm_ci.worker.channel import Phase


@dataclass(eq=False)
class Worker:
    number: int
    slot: int
    lease: Lease
    link: Connection
    home: Path
    lazy: bool
    unimportable: frozenset[str]  # Files that it was told to leave out.
    launched: float = field(default_factory=time.monotonic)
    clock: float | None = field(default_factory=time.monotonic)  # When its wait began; None while it is idle.
    ready: bool = False
    entries: list[Entry] = field(default_factory=list)  # What it could not collect, or skipped.
    importing: tuple[str, str] | None = None  # A file's path and id.
    tearing_down: bool = False  # What earlier tests shared, before its next test begins.
    opened: set[str] = field(default_factory=set)  # Files whose tests it has been told.
    # The attempt under way.
    trial: Trial | None = None
    began: float = 0.0
    output_mark: int = 0
    earlier: list[str] = field(default_factory=list)  # What its finished phases showed.
    provisional: dict[str, Any] | None = None  # Its result, while the module is torn down.
    # Its end.
    finishing: bool = False
    dismissed: bool = False  # We ended it, for a reason of our own.
    broken: bool = False  # A conftest or a plugin raised.
    halted: bool = False
    saw_red: bool = False
    own_status: int | None = None  # pytest's, where no hook replaced it.
    overdue: Limit | None = None
    ran_for: float = 0.0  # When it became overdue.
    overdue_in: Phase | None = None  # It may move on while its stacks are taken.
    dump: StackDump | None = None
    asked_for_stack: bool = False

    def __post_init__(self) -> None:
        self.devices = tuple(map(str, self.lease.devices))

    @property
    def errors(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.attempt.outcome == "error"]

    @property
    def phase(self) -> Phase:
        return self.link.phase if self.overdue_in is None else self.overdue_in

    @property
    def waited(self) -> float:
        return time.monotonic() - self.clock if self.clock else 0.0

    @property
    def place(self) -> str:
        return f"GPU {','.join(self.devices)}" if self.devices else f"CPU slot {self.slot}"

    @property
    def test_dir(self) -> Path:
        return self.home / "files"

    @property
    def reports(self) -> Path:
        return self.home / "reports"


class _Spawned(NamedTuple):
    number: int
    home: Path
    link: Connection


class Launcher:
    def __init__(self, context: StageContext, follow_flag: bool = False) -> None:
        self._context = context
        self._follow_flag = follow_flag
        self._run_id = uuid.uuid4().hex
        self._spawned = 0
        self._standbys: dict[int, _Spawned] = {}  # By slot.
        make_room_for(len(context.leases))

    def launch(
        self, slot: int, lazy: bool = False, unimportable: Collection[str] = (), **extra: Any
    ) -> Worker:
        context = self._context
        if slot in self._standbys and self._standbys[slot].link.process.finished():
            self._standbys.pop(slot).link.close()
        number, home, link = self._standbys.pop(slot) if slot in self._standbys else self._spawn(slot)
        spec = {
            "args": context.stage.args,
            "name": f"gw{number}",
            "run_id": self._run_id,
            "workers": len(context.leases) if self._follow_flag else None,
            "lazy": lazy,
            "unimportable": sorted(unimportable),
            "scratch": str(context.scratch),
            "temporary": str(context.scratch / "tmp"),
            "test_dir": str(home / "files"),
            "coverage_file": str(home / "coverage"),
        }
        link.send("spec", spec | extra)
        return Worker(number, slot, context.leases[slot], link, home, lazy, frozenset(unimportable))

    def stand_by(self, slot: int) -> None:
        """Starts the slot's next interpreter early. It loads nothing of the project's, so opens no GPU."""
        self._standbys[slot] = self._spawn(slot)

    def unused(self) -> list[Connection]:
        return [standby.link for standby in self._standbys.values()]

    def _spawn(self, slot: int) -> _Spawned:
        context, number = self._context, self._spawned
        self._spawned += 1
        home = context.scratch / f"{self._run_id[:6]}-gw{number}"
        env = context.environment(context.leases[slot], home / "files", home / "reports")
        # Real conftests pin GPUs by xdist's variables, which a surrounding run may have set.
        env = {name: value for name, value in env.items() if not name.startswith("PYTEST_XDIST_")}
        if not context.stage.env.get("PYTHONHASHSEED", "").isdigit():
            env["PYTHONHASHSEED"] = str(context.journal.execution.hash_seed)
        env["ROCM_CI_WORKER"] = str(number)
        env.setdefault("PYTHONUNBUFFERED", "1")  # A crash would lose the buffer.
        directory = context.directory
        return _Spawned(
            number, home, Connection(context.project.python, env, context.plan.core_dumps, directory)
        )
