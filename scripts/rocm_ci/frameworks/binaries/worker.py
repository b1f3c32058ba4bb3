"""A worker that lists the cases of test binaries on its card, and runs them in batches."""

import math
import sys
import time
import zlib
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from rocm_ci.frameworks.binaries.dialect import (
    CHANGES_ITS_LIST,
    Batch,
    Binary,
    HandBackError,
    Names,
    lost,
    refuse,
)
from rocm_ci.frameworks.launcher import Launcher, Steps, absent
from rocm_ci.journal.records import Attempt
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import RawResult, State, attempt_of
from rocm_ci.runner.selection import Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Run

_STARTS_PER_BATCH = 10  # A batch that is shorter than so many starts is not worth halving.
_PARTS_PER_WORKER = 2
_LARGE = 1500  # Cases for each worker. Beyond it, naming them all would take more starts than sharing does.


class Listed(NamedTuple):
    """What one card has listed."""

    names: dict[Binary, Names]
    unlisted: list[Unlisted]

    @property
    def size(self) -> int:
        return sum(len(own.positions) for own in self.names.values())

    @property
    def digest(self) -> int:
        return hash(tuple((binary.name, own.digest) for binary, own in self.names.items()))


class KnownLists:
    """The lists that a stage's binaries have given. Cards that agree share one."""

    def __init__(self, context: StageContext) -> None:
        self._context = context
        self.by_binary: dict[Binary, list[Names]] = {}

    def read(self, binary: Binary, file: Path) -> Names | None:
        """None if the file is not whole."""
        try:
            digest = 0
            for name in binary.dialect.read_list(file):
                digest = zlib.crc32(name.encode(), digest + 1 & 0xFFFFFFFF)
        except (OSError, ValueError):
            return None
        known = self.by_binary.setdefault(binary, [])
        if not (names := next((one for one in known if one.digest == digest), None)):
            known.append(names := Names(digest, {}, {}))
            for name in binary.dialect.read_list(file):
                if (test_id := f"{binary.name}::{name}") in names.positions:
                    names.repeated[test_id] = names.repeated.get(test_id, 1) + 1
                names.positions.setdefault(test_id, len(names.positions))
        return names

    def cases_of(self, listed: Listed) -> Iterator[Case]:
        for binary, names in listed.names.items():
            if not names.positions:
                self._context.journal.warn(
                    f"{binary.name} has no case to run. Check its filter, and what is linked into it."
                )
            cases, reruns, start = [], self._context.stage.reruns or 0, len(binary.name) + 2
            for test_id, position in names.positions.items():
                function = binary.dialect.function_of(test_id[start:])
                function = function and sys.intern(f"{binary.name}::{function}")
                cases.append(
                    Case((test_id, 0), binary.name, position, None, function, binary.timeout, reruns)
                )
            yield from self._in_parts(binary, names, cases)

    def _in_parts(self, binary: Binary, names: Names, cases: list[Case]) -> list[Case]:
        """Deals the cases of a large binary as it would deal them itself, so that a part needs one start."""
        context, workers = self._context, len(self._context.leases)
        is_whole = not (
            context.plan.shard or context.plan.only or context.left.only is not None or names.repeated
        )
        if binary.parts or not (binary.dialect.can_share and is_whole and len(cases) > _LARGE * workers):
            return cases
        size, running = _PARTS_PER_WORKER * workers if workers > 1 else 1, 0
        for case in cases:
            if not binary.dialect.is_off(binary, binary.name_of(case)):
                case.part, running = running % size + 1, running + 1
        binary.parts = Counter(case.part for case in cases if case.part)
        return sorted(cases, key=lambda case: case.part or math.inf)


class BinaryWorker(Launcher):
    """A subclass finds the binaries, and hands them to `list_cases`."""

    def __init__(self, context: StageContext, number: int, slot: int, known: KnownLists) -> None:
        super().__init__(context, number, slot)
        self._known = known
        self._binaries: dict[str, tuple[Binary, Names]] = {}  # As its own card lists them.
        self._batch: Batch | None = None

    def list_cases(self, binaries: Iterable[Binary]) -> Generator[None, None, Listed]:
        listed = Listed({}, [])
        for binary in binaries:
            found = yield from self._list_one(binary)
            if isinstance(found, Unlisted):
                listed.unlisted.append(found)
                continue
            first = self._known.by_binary[binary][0]
            # Either the card or the binary makes the difference, and a second list on this card tells which.
            if found is not first and not binary.refusal and (yield from self._list_one(binary)) is not found:
                refuse(self, binary, CHANGES_ITS_LIST)
            listed.names[binary] = first if binary.refusal else found
        return listed

    def take(self, listed: Listed) -> None:
        self._binaries = {binary.name: (binary, names) for binary, names in listed.names.items()}

    def _list_one(self, binary: Binary) -> Generator[None, None, Names | Unlisted]:
        file, self.hang = self.test_dir.parent / "listing.xml", None
        env = binary.dialect.environment(binary.environment(self.environment()))
        process = self.launch(binary.dialect.list_command(binary, file), env, binary.cwd)
        while not process.finished():
            yield
        binary.start_seconds = self.waited
        found: Names | Unlisted | None = (
            self._known.read(binary, file) if process.status == 0 and not self.hang else None
        )
        if found is None:
            raw = lost(self, binary, self.output.text(), "without listing its cases", "import")
            found = Unlisted(binary.name, binary.name, *attempt_of(raw))
        process.close()
        self.process, self.hang = None, None
        file.unlink(missing_ok=True)
        self.enter(State.STARTING)
        return found

    def attempt(self, order: Run) -> Steps:
        case = order.planned.case
        binary, names = self._binaries.get(case.path, (None, None))
        # A suspected card's tests go to others.
        if self._batch and self._batch.cases[0] is not case:
            yield from self._hand_back()
        if not (binary and names and case.key[0] in names.positions):
            return absent()
        if binary.refusal and not self._batch:
            return RawResult(Attempt("not-run", message=binary.refusal))
        if binary.dialect.is_off(binary, binary.name_of(case)):
            return self._done(RawResult(Attempt("skipped", message="disabled")))
        launched = None
        if not self._batch:
            self._batch = binary.dialect.batch(self, binary, names, self._choose(binary, names, order))
            if obstacle := (yield from self.before_batch(binary)):
                self._drop_batch()
                return obstacle
            launched = time.monotonic()
            self._batch.start()
        self.enter(State.PREPARING)
        yield  # The runner may first take the quick passes.
        raw = yield from self._result(self._batch)
        if launched and not raw.hang:
            raw.start_seconds = max(
                min(time.monotonic() - launched - raw.reported.seconds, 2 * binary.start_seconds), 0
            )
        binary.cases_run, binary.seconds_run = binary.cases_run + 1, binary.seconds_run + raw.reported.seconds
        return self._done(raw)

    def before_batch(self, binary: Binary) -> Generator[None, None, RawResult | None]:
        """Waits for what the binary needs. A result says why its first case cannot run."""
        yield from ()
        return None

    def after_batch(self) -> None:
        """Lets go of what `before_batch` took."""

    def _result(self, batch: Batch) -> Steps:
        try:
            while self.state is State.DISMISSED or (raw := batch.result()) is None:
                yield
        except HandBackError:
            yield from self._hand_back()
        assert raw
        return raw

    def _hand_back(self) -> Iterator[None]:
        self.finish()
        while True:
            yield

    def _done(self, raw: RawResult) -> RawResult:
        if batch := self._batch:
            batch.cases.popleft()
            if raw.breaks_process or not batch.cases:
                batch.note_teardown(due=False)
                self._drop_batch()
                if self.process and not self.process.stuck:
                    self.process.close()
                    self.process = None
        return raw

    def _drop_batch(self) -> None:
        if self._batch:
            self._batch.close()
            self.after_batch()
        self._batch = None

    def _choose(self, binary: Binary, names: Names, order: Run) -> Sequence[Case]:
        """The cases for one process.

        It cannot give any back, so it takes only half of its share of long work.
        """
        first, following = order.planned.case, order.following if self.context.stage.isolate != "test" else ()
        if first.part:
            following = tuple(takewhile(lambda case: case.part == first.part, following))
        pace = binary.seconds_run / binary.cases_run if binary.cases_run else math.inf
        seconds = sum(pace if case.past_seconds is None else case.past_seconds for case in following)
        is_whole = order.one_process or len(following) + 1 == binary.parts.get(first.part)
        if order.planned.is_first and not is_whole and seconds > _STARTS_PER_BATCH * binary.start_seconds:
            following = following[: (min(len(following), order.share) + 1) // 2]
        cases, last = [first], names.positions[first.key[0]]
        for case in following:  # A filter sets no order, and this card may lack the case.
            if (position := names.positions.get(case.key[0], -1)) <= last:
                break
            cases.append(case)
            last = position
        return cases

    @property
    def batched(self) -> int:
        return len(self._batch.cases) - 1 if self._batch else 0

    def quick_passes(self) -> list[float]:
        if (
            not self._batch
            or self.state is not State.PREPARING
            or not (seconds := self._batch.quick_passes())
        ):
            return []
        self._batch.binary.cases_run += len(seconds)
        self._batch.binary.seconds_run += sum(seconds)
        return seconds

    def finish(self) -> None:
        super().finish()
        if self._batch and self.process:
            self.process.kill()
        self._drop_batch()

    def has_ended(self) -> bool:
        return super().has_ended() and (self.process is None or self.process.finished())

    def close(self) -> None:
        self._drop_batch()
        super().close()
