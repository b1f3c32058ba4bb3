"""How a stage's pytest processes start: in which role, how far ahead of need, and what failed starts mean."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.pytest.aggregate import Controller
from rocm_ci.frameworks.pytest.connection import Connection, Ranks
from rocm_ci.frameworks.pytest.plugin import messages
from rocm_ci.frameworks.pytest.plugin.messages import Role, Spec
from rocm_ci.frameworks.pytest.suite import Suite
from rocm_ci.gpus.leases import CPU_WORKER_BYTES, SHARING, Lease
from rocm_ci.gpus.load import Load, out_of_memory_kills
from rocm_ci.journal.records import Attempt
from rocm_ci.processes.commands import end_all
from rocm_ci.processes.process import output_limit
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import record_failed_start
from rocm_ci.runner.selection import Unlisted
from rocm_ci.scheduling.early_stop import EarlyStop
from rocm_ci.terms import with_changes

_RECURRING = 2  # Deaths, after which replacements import ahead.
_IDLE_CPUS = 0.8  # For each that does.
_LEAST_FREE_BYTES = 2 * 2**30


@dataclass
class Start:
    """A worker's process. Until it has its `Spec` it has imported only pytest, and opened no GPU."""

    number: int
    connection: Connection | Ranks
    resets: int  # How many had been heard of at its start. With a `Spec`, it would not survive another.
    inherits: bool  # It was started with the controller's variables.
    spec: Spec | None = None
    wants_input: bool = False  # From the controller.

    def begin(self, spec: Spec) -> None:
        self.spec = spec
        self.connection.send(spec)

    def give_input(self, controller: Controller) -> None:
        if self.spec and self.wants_input and (data := controller.input_for(self.spec.name)) is not None:
            self.wants_input = False
            variables = {} if self.inherits else controller.variables
            self.connection.send(messages.Input(self.spec.name, data, variables))


class Starter:
    """Starts every process of a stage, and chooses each worker's role."""

    def __init__(self, context: StageContext, suite: Suite, follow_flag: bool) -> None:
        self.failures = StartFailures(context)
        self.controller = Controller(context, suite, self._start_controller)
        self.deaths = 0  # Of workers in a test.
        self.running: dict[int, Lease] = {}  # By slot.
        self._context, self._suite, self._follow_flag = context, suite, follow_flag
        self._run_id = uuid.uuid4().hex
        self._spawned = 0
        self._ahead: dict[int, Start] = {}  # By slot: its next worker, started early.
        self._headroom = Headroom(Load(context.host.real_share.cpus))
        self._may_build_late = not (context.stage.lazy or context.stage.ranks)
        self._never_lazy: set[int] = set()  # Slots.
        self._memory_kills = out_of_memory_kills(context.host.files)

    def worker(self, slot: int, is_replacement: bool) -> Start:
        role = self._role(slot, is_replacement)
        if slot in self._ahead and not self._is_fit(self._ahead[slot], role):
            self._drop([slot])
        start = self._ahead.pop(slot, None) or self._spawn(slot)
        if not start.spec:
            start.begin(self._spec(start.number, role))
        self.running[slot] = self._context.leases[slot]
        if is_replacement:  # One restart is seldom the last.
            self._start_ahead(slot)
        return start

    def extra(self, slot: int) -> Start:
        """A process on the slot's lease whose results are not recorded."""
        start = self._spawn(slot)
        start.begin(self._spec(start.number, "full")._replace(watches_gpu=False))
        return start

    def combining(self, files: list[str]) -> Connection:
        """The session in which pytest-cov combines the workers' data."""
        number, env = self._next_process(0)
        connection = Connection(self._context.project.python, env, False, self._context.directory)
        connection.send(self._spec(number, "combine")._replace(workers=None))
        connection.send(messages.Combine(files))
        return connection

    def pump(self, slot: int) -> None:
        """Keeps the slot's next worker from waiting for us. All else that it says is kept for later."""
        start = self._ahead.get(slot)
        if start and start.spec and isinstance(connection := start.connection, Connection):
            connection.flush()
            heard = list(connection.receive())
            connection.unread = [one for one in heard if not isinstance(one, messages.WantsInput)]
            start.wants_input |= len(connection.unread) < len(heard)
            start.give_input(self.controller)

    def file_differed(self, slot: int, role: Role, path: str) -> None:
        """Takes in that a file came out differently in this role than in the whole collection."""
        if role == "builds-late":
            self._may_build_late = False
            return
        if not self._never_lazy:
            self._context.journal.note(
                f"{path} comes out differently when imported alone, so `lazy` fell back."
            )
        self._never_lazy.add(slot)

    def is_new_memory_kill(self) -> bool:
        new = out_of_memory_kills(self._context.host.files) > self._memory_kills
        self._memory_kills += new
        return new

    def close(self) -> None:
        self._drop(list(self._ahead))
        self.controller.finish()

    def _role(self, slot: int, is_replacement: bool) -> Role:
        stage, leases = self._context.stage, self._context.leases
        if self.failures.early_stop.wants_samples:
            return "sample"
        if self._may_build_late and is_replacement and self._suite.is_agreed_by(slot):
            return "builds-late"
        # Even with `lazy`, two cards collect everything, so that neither is taken at its word.
        second = next(
            (at for at, one in enumerate(leases) if one.cards and not one.cards & leases[0].cards), 0
        )
        lists = (self._suite.files is None or not is_replacement) and slot in (0, second)
        return "lazy" if stage.lazy and not (lists or stage.ranks or slot in self._never_lazy) else "full"

    def _start_ahead(self, slot: int) -> None:
        """Starts the slot's next interpreter. Where crashes recur and there is room, it imports the suite."""
        context = self._context
        busy = {device for lease in self.running.values() for device in lease.devices}
        sparse = 0 < len(busy) < len(context.host.gpus)  # There is less than a worker to a card.
        cramped = context.host.real_share.memory_bytes < 2 * len(context.leases) * CPU_WORKER_BYTES
        wanted = self.deaths >= _RECURRING and not (sparse or cramped or context.stage.ranks)
        imports = wanted and self._headroom.claim()
        start = self._ahead[slot] = self._spawn(slot, shares=imports)
        if imports:
            start.begin(self._spec(start.number, self._role(slot, is_replacement=True)))

    def _is_fit(self, start: Start, role: Role) -> bool:
        now = self._spec(start.number, role), self._context.resets.heard
        return (
            not (start.spec and (start.spec, start.resets) != now) and not start.connection.process.finished()
        )

    def _drop(self, slots: list[int]) -> None:
        starts = [self._ahead.pop(slot) for slot in slots]
        end_all([start.connection.process for start in starts])
        for start in starts:
            start.connection.close()
            if start.spec:
                self.controller.worker_ended(start.spec.name, "")

    def _start_controller(self) -> Connection:
        """It sees the first lease, so that any conftest loads in it."""
        context, home = self._context, self._context.scratch / "controller"
        env = self._environment(0, home, home)
        connection = Connection(context.project.python, env | SHARING, False, context.directory)
        connection.send(self._spec(0, "controller")._replace(workers=None))
        return connection

    def _home(self, number: int) -> Path:
        return self._context.scratch / f"{self._run_id[:6]}-gw{number}"

    def _spec(self, number: int, role: Role) -> Spec:
        return Spec(
            args=self._context.stage.args,
            name=f"gw{number}",
            run_id=self._run_id,
            workers=len(self._context.leases) if self._follow_flag else None,
            role=role,
            watches_gpu=self._context.watches_gpu,
            waits_for_gpu=self._context.has_real_gpus and not self._context.stage.never_waits,
            unimportable=sorted(self.failures.unimportable),
            scratch=str(self._context.scratch),
            test_dir=str(self._home(number) / "files"),
            coverage_file=str(self._home(number) / "coverage"),
            peers=len(self._context.leases) * (self._context.stage.ranks or 1),
            seed=self._context.journal.execution.seed,
            output_limit=output_limit(len(self._context.leases)),
        )

    def _spawn(self, slot: int, shares: bool = False) -> Start:
        context, (number, env) = self._context, self._next_process(slot)
        if inherits := bool(self.controller.variables):
            env = with_changes(env, self.controller.variables)
        if shares:
            env |= SHARING
        if context.stage.ranks:
            return Start(number, Ranks(context, env), context.resets.heard, inherits)
        limit = output_limit(len(context.leases))
        connection = Connection(
            context.project.python, env, context.plan.core_dumps, context.directory, limit
        )
        return Start(number, connection, context.resets.heard, inherits)

    def _next_process(self, slot: int) -> tuple[int, dict[str, str]]:
        """Its number and its environment."""
        context, number = self._context, self._spawned
        self._spawned += 1
        env = self._environment(slot, self._home(number) / "files", self._home(number) / "reports")
        if not context.stage.env.get("PYTHONHASHSEED", "").isdigit():
            env["PYTHONHASHSEED"] = str(context.journal.execution.hash_seed)
        env["ROCM_CI_WORKER"] = str(number)
        env.setdefault("PYTHONUNBUFFERED", "1")  # A crash would lose the buffer.
        return number, env

    def _environment(self, slot: int, test_dir: Path, reports: Path) -> dict[str, str]:
        """Leaves out xdist's variables, which a surrounding run may have set."""
        env = self._context.environment(self._context.leases[slot], test_dir, reports)
        return {name: value for name, value in env.items() if not name.startswith("PYTEST_XDIST_")}


class Headroom:
    """Hands out what the host leaves unused, one worker at a time."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._idle_cpus = 0.0

    def claim(self) -> bool:
        """Takes the room for one that imports ahead, if there is any."""
        if (idle := self._load.idle_cpus()) is not None:
            self._idle_cpus = idle
        memory = self._load.memory()
        if self._idle_cpus < _IDLE_CPUS or memory.available < max(_LEAST_FREE_BYTES, memory.total // 4):
            return False
        self._idle_cpus -= _IDLE_CPUS
        return True


class StartFailures:
    """The workers that ended before any test, and the files whose import ended them."""

    def __init__(self, context: StageContext) -> None:
        may_stop = not (context.stage.never_stops or context.stage.ranks or context.left.has_passes)
        self.early_stop = EarlyStop((), len(context.leases), may_stop)
        self.unimportable: dict[str, Unlisted] = {}  # By path. Later workers leave them out.
        self._journal = context.journal
        self._listed = False
        self._failed: dict[str, tuple[Attempt, str]] = {}  # By message.

    def failed_to_start(self, attempt: Attempt, log: str) -> None:
        self._failed.setdefault(attempt.message, (attempt, log))

    def failed_to_import(self, entry: Unlisted) -> bool:
        """Takes in a file that ended a worker. Returns whether the next worker may well fail too."""
        if entry.path in self.unimportable:
            return False
        if self._listed:
            self.failed_to_start(entry.attempt, entry.log)
        else:
            self.unimportable[entry.path] = entry
        return self._listed

    def listed(self, left_out: Collection[str]) -> list[Unlisted]:
        """The files that the first listing lacks. Any other was imported after all, and will run."""
        for path in self.unimportable.keys() - set(left_out):
            entry = self.unimportable.pop(path)
            self.failed_to_start(entry.attempt, entry.log)
        self._listed = True
        return list(self.unimportable.values())

    def record(self) -> None:
        """Journals the failures. It raises if no worker could list the tests."""
        if not self._listed:
            known = [*self._failed.values(), *((one.attempt, one.log) for one in self.unimportable.values())]
            attempt, log = known[0] if known else (Attempt("error", message="No worker was left."), "")
            raise UnsoundError(f"pytest could not start. {attempt.message}", log)
        for attempt, log in self._failed.values():
            record_failed_start(self._journal, attempt.devices, attempt.message, log)
