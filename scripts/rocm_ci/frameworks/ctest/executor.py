"""Runs each CTest test in a call of its own, with its fixtures set up and its locks held."""

import json
import re
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.frameworks.binaries.dialect import Binary
from rocm_ci.frameworks.binaries.worker import BinaryWorker, KnownLists, Listed
from rocm_ci.frameworks.ctest import console
from rocm_ci.frameworks.ctest.cases import Expansion
from rocm_ci.frameworks.ctest.entries import Test
from rocm_ci.frameworks.ctest.sharing import Claim, Fixtures, Locks
from rocm_ci.frameworks.ctest.suite import NO_TIMEOUT, Suite
from rocm_ci.frameworks.inner import check_entry
from rocm_ci.frameworks.launcher import CardListings, Steps, policy_of
from rocm_ci.gpus.leases import escape
from rocm_ci.journal.records import FAILURES, Attempt, TestKey
from rocm_ci.plan import DEFAULT_TIMEOUT
from rocm_ci.processes.commands import TICK
from rocm_ci.processes.keeper import descendants
from rocm_ci.processes.process import describe_status
from rocm_ci.processes.stacks import StackDump
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import (
    Event,
    Executor,
    Hang,
    ListingSummary,
    RawResult,
    State,
    Worker,
    attempt_of,
    section,
)
from rocm_ci.runner.selection import Listing, Unlisted
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Run
from rocm_ci.scheduling.time_limits import Limit
from rocm_ci.terms import OUR_GROUP, VISIBILITY
from rocm_ci.text import clip, one_line
from rocm_ci.words import duration

_NO_GPU = re.compile("cpu|core|thread|proc|mem|port")  # Other types of resource are taken for GPUs.
# A fixture's setup may leave a server, which lives only as long as the process that we started.
_LINGER = '"$@"; echo $? > "$0.new"; mv "$0.new" "$0"; exec sleep 2147483647'
_CLEANUPS = (f"{OUR_GROUP}cleanups",)


class CTestExecutor(Executor):
    def __init__(self, context: StageContext) -> None:
        self.context, self.suite, self.locks = context, Suite(context), Locks()
        self.fixtures = Fixtures()
        self.workers: list[_CTestWorker] = []  # By number.
        self.listings: CardListings[dict[TestKey, Test] | UnsoundError] = CardListings()
        self.expansion, self.known = Expansion(context), KnownLists(context)
        self.case_listings: CardListings[Listed] = CardListings()
        self.caseless: set[str] = set()  # The tests in which some card has found no case.
        self.repinned = False  # The note of it has been given.
        self._timeout = self.suite.timeout if context.stage.timeout is None else context.stage.timeout
        self._longest = max(DEFAULT_TIMEOUT, self._timeout or 0)

    @property
    def overhead_limit(self) -> float:
        return (self.context.stage.import_timeout or self._longest) * self.context.project.time_factor

    def start(self, slot: int, is_replacement: bool) -> Worker:
        self.workers.append(_CTestWorker(self, len(self.workers), slot))
        return self.workers[-1]

    def conclude(self) -> None:
        """Runs the cleanups that this job did not choose, or that a retry has made due again."""
        for worker in self.workers:
            worker.clean_up()

    def close(self) -> None:
        self.conclude()
        self.fixtures.end(self.fixtures.lingering)

    def listing_of(self, tests: list[Test], expanded: Listed) -> Listing:
        folder = self.context.paths[0]
        split = list(self.known.cases_of(expanded))
        whole = [
            Case(
                test.key,
                folder,
                position,
                function=test.key[0].rpartition("/")[0],
                timeout=test.properties.get("TIMEOUT"),
                reruns=self.context.stage.reruns or 0,
                groups=_groups_of(test),
            )
            for position, test in enumerate(tests)
        ]
        first_cleanup = len(tests) - sum(test.comes_last for test in tests)
        cases = [*whole[:first_cleanup], *split, *whole[first_cleanup:]]
        if split and whole[first_cleanup:]:  # Else a worker would take the cleanups early, and only wait.
            split[-1].groups = whole[first_cleanup].groups = _CLEANUPS
        self._longest = max([self._longest, *(case.timeout or 0 for case in cases)])
        policy = policy_of(self.context, self._timeout)
        return Listing(
            cases, replace(policy, batches=True, process_per_test=False) if expanded.names else policy
        )


class _CTestWorker(BinaryWorker):
    def __init__(self, executor: CTestExecutor, number: int, slot: int) -> None:
        super().__init__(executor.context, number, slot, executor.known)
        self._executor = executor
        self._folder = self.test_dir.parent / "ctest"
        self._fixtures = executor.fixtures
        self._closed = False
        self._tests: dict[TestKey, Test] = {}  # As its own card lists them.
        self._expanded = Listed({}, [])  # The cases that replace some of them.
        self.opening = self._sum_up()

    def list_tests(self) -> Listing:
        split = {(binary.name, 0) for binary in self._expanded.names}
        whole = [test for key, test in self._tests.items() if key not in split]
        return self._executor.listing_of(whole, self._expanded)

    def dismiss(self) -> None:
        super().dismiss()
        self._executor.listings.forget(self)
        self._executor.case_listings.forget(self)

    def _sum_up(self) -> Iterator[Event | None]:
        """A card that cannot list has no tests. If none can, the stage is unsound."""
        listings, unlisted = self._executor.listings, []
        listed = yield from listings.of(self, self._list())
        if isinstance(listed, UnsoundError):
            while not any(isinstance(other, dict) and other for other in listings.done.values()):
                if not listings.in_progress:
                    raise listed
                yield None
            folder, message = self.context.paths[0], one_line(str(listed), 300)
            unlisted = [Unlisted(folder, folder, Attempt("error", message=message), str(listed))]
        else:
            self._tests = listed
            self._expanded = yield from self._executor.case_listings.of(self, self._expand())
            self.take(self._expanded)
            yield from self._drop_what_peers_split()
        names = {name for name, _ in self._tests}  # Another card may list what a test here depends on.
        tests = self._tests.values()
        tied = (test for test in tests if test.chain[1:] or not names.issuperset(test.values("DEPENDS")))
        size = len(self._tests) - len(self._expanded.names) + self._expanded.size
        grouped = frozenset((key, _groups_of(test)) for key, test in self._tests.items())
        digest = hash((grouped, self._expanded.digest))
        yield ListingSummary(size, digest, unlisted, not unlisted, sum(len(test.chain) for test in tied))

    def _drop_what_peers_split(self) -> Iterator[None]:
        """A test in which only this card finds no case must not run whole, beside its own cases."""
        executor, own = self._executor, {binary.name for binary in self._expanded.names}
        if not executor.caseless - own:
            return
        yield from self._wait(
            lambda: not (executor.listings.in_progress or executor.case_listings.in_progress)
        )
        peers = {lease.cards for lease in self.context.leases if lease.model == self.lease.model}
        theirs = (listed for cards, listed in executor.case_listings.done.items() if cards in peers)
        split = {binary.name for listed in theirs for binary in listed.names} - own
        self._tests = {key: test for key, test in self._tests.items() if key[0] not in split}

    def _expand(self) -> Generator[None, None, Listed]:
        """Lists the cases inside the tests. A test that gives none runs whole, which shows what is wrong."""
        expansion, expanded = self._executor.expansion, Listed({}, [])
        for test in self._tests.values():
            if not (binary := expansion.binary_of(test)):
                continue
            # Its cases may come from files that a fixture writes.
            yield from self._undo_after_reset(test)
            if self._lack_of_gpus(test) or (yield from self._prepare(test)):
                continue
            found = yield from self.list_cases([binary])
            if found.size:
                expanded.names.update(found.names)
                continue
            self._executor.caseless.add(binary.name)
            if found.unlisted:
                expansion.note_whole(test, "they cannot list their cases")
        return expanded

    def _list(self) -> Generator[None, None, dict[TestKey, Test] | UnsoundError]:
        folder = self.test_dir.parent / "listing"
        suite, env = self._executor.suite, self.environment()
        try:
            tests = yield from suite.list_tests(folder, self.lease.cards, env, self._call_to_list)
        except UnsoundError as error:
            return error
        return {test.key: test for test in tests}

    def _call_to_list(self, argv: list[str]) -> Generator[None, None, str]:
        process = self.launch(argv, self.environment())
        while not process.finished():
            yield
        output, self.process = self.output.text(), None
        process.close()
        how = (
            f"timed out after {duration(self.hang.seconds)}" if self.hang else describe_status(process.status)
        )
        failed, self.hang = self.hang or process.status != 0, None
        self.enter(State.STARTING)
        if failed:
            raise UnsoundError(f"Listing the tests with ctest {how}: {clip(output, 2000)}")
        return output

    def attempt(self, order: Run) -> Steps:
        if self._batch or not (test := self._tests.get(order.planned.case.key)):
            return (yield from super().attempt(order))
        if test.comes_last:
            yield from self._wait(lambda: self._is_time_for(test))
        raw = (yield from self.acquire(test)) or (yield from self._judge(test, State.TESTING))
        self.release()
        raw.keeps_worker = bool(test.chain[1:])  # A new one would have to repeat the chain.
        self._fixtures.reported.add(test.key)
        if test.group[1:] and not _failed(raw):
            self._fixtures.passed.add(test.key)
        return raw

    def before_batch(self, binary: Binary) -> Generator[None, None, RawResult | None]:
        return self.acquire(self._tests[binary.name, 0])

    def after_batch(self) -> None:
        self.release()

    def acquire(self, test: Test) -> Generator[None, None, RawResult | None]:
        """Waits for the test's fixtures and locks, which it holds until `release`.

        Returns the test's result if it is not to run: it lacks something, or is a setup that has run.
        """
        if test.properties.get("DISABLED"):
            return RawResult(Attempt("skipped", message="Disabled"))
        yield from self._undo_after_reset(test)
        if raw := self._fixtures.unreported.pop(test.key, None) or self._lack_of_gpus(test):
            return raw
        fixtures, own = self._fixtures, test.values("FIXTURES_SETUP")
        again = own if test.key in fixtures.reported else []
        alone = [*again, *test.values("FIXTURES_CLEANUP")]
        fixtures.uses.claim(self.number, Claim(alone, {*test.needs, *own}))
        yield from self._wait(lambda: fixtures.uses.is_granted(self.number))
        yield from self._clean(test.providers("FIXTURES_CLEANUP", again))
        broken = yield from self._prepare(test)
        if not broken:
            yield from self._lock(test)
        self.enter(State.TESTING)
        return fixtures.unreported.pop(test.key, broken)

    def release(self) -> None:
        """Lets go of what `acquire` took. Fixtures stay set up for the other tests."""
        self._executor.locks.release(self.number)
        self._fixtures.uses.release(self.number)

    def clean_up(self) -> None:
        """Runs the cleanups that are left to it, once the runner no longer watches it."""
        if self.number not in self._fixtures.due.values() or self.context.stop.reason:
            return
        for _ in self._clean(self._tests.values()):
            if self.context.stop.reason:
                break
            if self.process and self.waited > self._executor.overhead_limit:
                self.process.kill()
            time.sleep(TICK)
        self.close()

    def time_out(self, limit: Limit) -> None:
        """Leaves out the stack of CTest, which is the same for every hang."""
        pid = self.process.pid if self.process else None
        below = list(descendants(pid)) if pid else []
        self.hang = Hang(limit, self.waited, StackDump(below[0] if below else pid))
        self.state = State.OVERDUE

    def close(self) -> None:
        super().close()
        self.planned, self._closed = None, True
        self.release()

    def _wait(self, is_over: Callable[[], bool]) -> Iterator[None]:
        while not is_over():
            self.output.close()
            if self.process:
                self.process.close()
            self.process = None  # With none, no limit counts.
            yield
            if self.doing is State.STARTING:
                self.enter(State.STARTING)
            else:
                self.begin(self.planned, self.began + self.waited)

    def _is_time_for(self, cleanup: Test) -> bool:
        """Whether all that it cleans up after has passed, or else no other worker has anything to run."""
        return all(worker._is_spare() for worker in self._executor.workers) or all(
            test.comes_last or test.key in self._fixtures.passed for test in reversed(cleanup.group)
        )

    def _is_spare(self) -> bool:
        """Whether it has only cleanups left. One that starts or finishes may do so for a retry."""
        if self.planned:
            return (test := self._tests.get(self.planned.case.key)) is not None and test.comes_last
        return self._closed or self.state is State.IDLE

    def _lock(self, test: Test) -> Iterator[None]:
        """Waits for the test's locks. No two tests of a chain run at once, nor a fixture's test twice."""
        own = [test.chain[0].key] if test.chain[1:] or test.is_fixture else []
        serial, locks = bool(test.properties.get("RUN_SERIAL")), self._executor.locks
        locks.claim(self.number, Claim([*own, *test.values("RESOURCE_LOCK")], serial=serial))
        yield from self._wait(lambda: locks.is_granted(self.number))

    def _undo_after_reset(self, test: Test) -> Iterator[None]:
        """Cleans up the test's fixtures whose setup may have seen no GPU, so that it runs again."""
        fixtures, resets = self._fixtures, self.context.resets

        def suspected() -> list[Test]:
            setups = test.providers("FIXTURES_SETUP", [*test.needs, *test.values("FIXTURES_SETUP")])
            return [
                one for one in setups if one.key in fixtures.spans and resets.met(*fixtures.spans[one.key])
            ]

        def names(setups: list[Test]) -> list[str]:
            return [name for one in setups for name in one.values("FIXTURES_SETUP")]

        while resets.locked and (setups := suspected()):
            fixtures.uses.claim(self.number, Claim(names(setups)))
            yield from self._wait(lambda: fixtures.uses.is_granted(self.number))
            if setups == suspected():  # Otherwise another worker has seen to some of them meanwhile.
                yield from self._clean(test.providers("FIXTURES_CLEANUP", names(setups)))
                for setup in setups:
                    for known in (fixtures.spans, fixtures.set_up, fixtures.unreported):
                        known.pop(setup.key, None)
            fixtures.uses.release(self.number)

    def _prepare(self, test: Test) -> Generator[None, None, RawResult | None]:
        """Runs the setups that the test lacks. Returns its result if one of them has failed."""
        fixtures, setups = self._fixtures, test.setups
        if test.key not in fixtures.due:  # A cleanup that is picked alone needs something to clean up.
            setups += test.providers("FIXTURES_SETUP", test.values("FIXTURES_CLEANUP"))
        is_retry = self.planned is not None and self.planned.kind != "first"
        for setup in setups:
            if setup is test or setup.properties.get("DISABLED"):
                continue
            raw = known = fixtures.set_up.get(setup.key)
            if not raw or (is_retry and _failed(raw)):
                raw = yield from self._set_up(setup, known)
            if _failed(raw):
                return _broken_fixture(setup, raw)
        fixtures.due |= {cleanup.key: self.number for cleanup in test.cleanups}
        return None

    def _set_up(self, setup: Test, known: RawResult | None) -> Steps:
        """Runs a setup out of its turn, unless another worker gets a result newer than `known` first."""
        fixtures = self._fixtures
        if broken := (yield from self._prepare(setup)):
            return broken
        yield from self._lock(setup)
        if not (raw := fixtures.set_up.get(setup.key)) or raw is known:
            raw = yield from self._judge(setup, State.PREPARING)
            if setup.key not in fixtures.reported:
                fixtures.unreported.setdefault(setup.key, raw)
        self._executor.locks.release(self.number)
        return raw

    def _clean(self, cleanups: Iterable[Test]) -> Iterator[None]:
        """Runs those of the cleanups that are due, out of their turn."""
        for test in cleanups:
            if test.key not in self._fixtures.due:
                continue
            if not (raw := (yield from self._prepare(test))):
                yield from self._lock(test)
                raw = yield from self._judge(test, State.PREPARING)
                self._executor.locks.release(self.number)
            self._fixtures.due.pop(test.key, None)
            if _failed(raw):
                message = f"The fixture's cleanup {test.key[0]} failed."
                self.context.journal.problem("teardown", message, log=attempt_of(raw)[1])

    def _judge(self, test: Test, state: State) -> Steps:
        """Has CTest run one test."""
        self.hang = None
        self._fixtures.end([test.key])
        self.enter(State.STARTING if self.doing is State.STARTING else state)
        began = time.monotonic()
        if not (raw := self._lack_of_gpus(test)):
            raw = self._verdict(test, (yield from self._call(test, own_limit=state is not State.TESTING)))
            check_entry(self, raw, test.key[0], test.number_in_call, test.command, test.properties)
        if test.values("FIXTURES_SETUP"):
            self._fixtures.set_up[test.key] = deepcopy(raw)
            self._fixtures.spans.pop(test.key, None)
            if not _failed(raw):  # A failure may be the reset's cause, so it stands.
                self._fixtures.spans[test.key] = began, time.monotonic()
        if test.values("FIXTURES_CLEANUP"):
            self._fixtures.cleaned_up(test)
        return raw

    def _call(self, test: Test, own_limit: bool) -> Generator[None, None, int | None]:
        env, status = self.environment(), self._folder / "status"
        argv = self._command(test, env, own_limit)
        status.unlink(missing_ok=True)
        lingers = bool(test.values("FIXTURES_SETUP"))
        process = self.launch(["sh", "-c", _LINGER, str(status), *argv] if lingers else argv, env)
        while not process.finished():
            if lingers and not self.hang and status.exists():
                self._fixtures.lingering[test.key] = process
                self.process = None
                return int(status.read_text())
            yield
        return process.status

    @property
    def _junit(self) -> Path:
        return self._folder / "junit.xml"

    def _command(self, test: Test, env: Mapping[str, str], own_limit: bool) -> list[str]:
        """Without `own_limit` the runner keeps the test's TIMEOUT, so that there are stacks."""
        overrides: dict[str, object] = {} if own_limit else {"TIMEOUT": NO_TIMEOUT}
        if pins := self._pins(test, env):
            overrides["ENVIRONMENT_MODIFICATION"] = pins
        argv = self._executor.suite.command(test, self._folder, self.lease.cards, env, **overrides)
        self._junit.unlink(missing_ok=True)
        return [*argv, "--no-tests=error", "--output-junit", str(self._junit), *self._resources(test)]

    def _pins(self, test: Test, env: Mapping[str, str]) -> str:
        """The modifications that bring a test back to its lease, if its properties take it out."""
        settings = [one.partition("=") for one in test.values("ENVIRONMENT")]
        own: dict[str, str | None] = {name: value for name, _, value in settings}
        edits = [one.partition("=") for one in test.values("ENVIRONMENT_MODIFICATION")]
        own |= {name: edit[4:] if edit.startswith("set:") else None for name, _, edit in edits}
        visible = {name: own.get(name, env.get(name)) for name in VISIBILITY}
        if own.keys().isdisjoint(VISIBILITY) or not escape(self.lease, visible):
            return ""
        if not self._executor.repinned:
            self._executor.repinned = True
            self.context.journal.note(
                f"The ENVIRONMENT of tests such as {test.key[0]} chooses GPUs outside the lease, and was "
                "overruled. Set the stage's `gpus` to what they need."
            )
        return ";".join(f"{name}=set:{env[name]}" if name in env else f"{name}=unset:" for name in VISIBILITY)

    def _lack_of_gpus(self, test: Test) -> RawResult | None:
        """The result of a test whose RESOURCE_GROUPS ask for several GPUs, and more than the lease has."""
        groups = test.properties.get("RESOURCE_GROUPS", ())
        asked = Counter(need[".type"] for group in groups for need in group["requirements"])
        wanted = max((number for kind, number in asked.items() if not _NO_GPU.search(kind)), default=0)
        if wanted <= max(len(self.devices), 1):
            return None
        message = (
            f"Its RESOURCE_GROUPS ask for {wanted} GPUs, but its worker has {len(self.devices)}. "
            f"Run it in a stage with `gpus: {wanted}`."
        )
        return RawResult(Attempt("error", message=message, phase="setup"), message, may_rerun=False)

    def _resources(self, test: Test) -> list[str]:
        """Offers the lease's GPUs as every type of resource that the test asks for."""
        groups = test.properties.get("RESOURCE_GROUPS", ())
        needs = [need for group in groups for need in group["requirements"]]
        if not needs or not self.devices:
            return []
        local = {}
        for kind in {need[".type"] for need in needs}:
            asked = [need["slots"] for need in needs if need[".type"] == kind]
            slots = max(asked) if len(asked) <= len(self.devices) else sum(asked)
            local[kind] = [{"id": str(number), "slots": slots} for number in range(len(self.devices))]
        spec = {"version": {"major": 1, "minor": 0}, "local": [local]}
        (path := self._folder / "resources.json").write_text(json.dumps(spec))
        return ["--resource-spec-file", str(path)]

    def _verdict(self, test: Test, status: int | None) -> RawResult:
        """Only a JUnit case of the test's name, beside an exit status of 0, is a pass."""
        from rocm_ci.journal.junit import read_junit  # Slow to import, and a pytest stage needs none.

        name, output, reported = test.key[0], self.output.text(), None
        with suppress(UsageError, OSError):
            cases = read_junit(self._junit)
            reported = cases[0].attempts[-1][0] if [case.id for case in cases] == [name] else None
        reason = console.reasons(output).get(name, "")
        why = re.search(r"\*\*\*Failed +([A-Za-z].*)", output.rpartition(f"#{test.number_in_call}: ")[2])
        failure = "" if status == 0 else f"was failed by CTest{f' ({why[1].strip()})' if why else ''}"
        raw = self.ending(console.own_output(output, test.number_in_call), failure, console.signal_of(reason))
        if raw.hang or raw.death:
            return raw
        limit = test.properties.get("TIMEOUT", 0) * self.context.project.time_factor
        if reason == "Timeout" or (reported and 0 < limit < reported.seconds):
            raw.hang = "Timed out (limit set by its properties)"
        elif not reported or reported.outcome == "error" or (status == 0 and reported.outcome in FAILURES):
            raw.reported.outcome, raw.reported.phase = "error", "setup"
            raw.reported.message = (
                f"CTest did not run the test: {reported.message if reported else 'see its log'}"
            )
            raw.log = f"{raw.reported.message}\n{output}"
        elif status == 0:
            raw.reported.outcome, raw.reported.message = reported.outcome, reported.message
        return raw


def _groups_of(test: Test) -> tuple[str, ...]:
    if not test.chain[1:]:
        return ()
    return _CLEANUPS if test.comes_last else (repr(test.chain[0].key),)


def _failed(raw: RawResult) -> bool:
    return bool(raw.hang or raw.death or raw.report) or raw.reported.outcome in FAILURES


def _broken_fixture(fixture: Test, raw: RawResult) -> RawResult:
    attempt, log = attempt_of(deepcopy(raw))
    message = f"Its fixture's test {fixture.key[0]} failed: {attempt.message}"
    return RawResult(
        Attempt("error", message=message, phase="setup"), f"{message}\n{section(fixture.key[0], log)}"
    )
