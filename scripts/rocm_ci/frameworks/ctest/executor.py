"""Runs each CTest test in a call of its own, with its fixtures around it and its locks held."""

import json
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import count
from pathlib import Path

from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.frameworks.ctest import console
from rocm_ci.frameworks.ctest.suite import NO_TIMEOUT, Locks, Suite, Test, quoted
from rocm_ci.frameworks.launcher import CardListings, Launcher, Steps, absent, policy_of
from rocm_ci.gpus.leases import escape
from rocm_ci.journal.records import FAILURES, Attempt, TestKey
from rocm_ci.plan import DEFAULT_TIMEOUT
from rocm_ci.processes.commands import end_all, run_command
from rocm_ci.processes.keeper import descendants
from rocm_ci.processes.process import Process, describe_status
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
from rocm_ci.terms import VISIBILITY
from rocm_ci.text import clip, one_line
from rocm_ci.words import duration

# A fixture's setup may leave a server, which lives only as long as the process that we started.
_LINGER = '"$@"; echo $? > "$0.new"; mv "$0.new" "$0"; exec sleep 2147483647'


class CTestExecutor(Executor):
    def __init__(self, context: StageContext) -> None:
        self.context, self.suite, self.locks = context, Suite(context), Locks()
        self.listings: CardListings[dict[TestKey, Test] | UnsoundError] = CardListings()
        self.repinned = False  # The note of it has been given.
        self._timeout = self.suite.timeout if context.stage.timeout is None else context.stage.timeout
        self._longest = max(DEFAULT_TIMEOUT, self._timeout or 0)
        self._numbers = count()

    @property
    def overhead_limit(self) -> float:
        return (self.context.stage.import_timeout or self._longest) * self.context.project.time_factor

    def start(self, slot: int, is_replacement: bool) -> Worker:
        return _CTestWorker(self, next(self._numbers), slot)

    def listing_of(self, tests: Iterable[Test]) -> Listing:
        folder = self.context.paths[0]
        cases = [
            Case(
                test.key,
                folder,
                position,
                function=test.key[0].rpartition("/")[0],
                timeout=test.properties.get("TIMEOUT"),
                reruns=self.context.stage.reruns or 0,
                groups=(repr(test.group[0].key),) if test.group[1:] else (),
            )
            for position, test in enumerate(tests)
        ]
        self._longest = max([self._longest, *(case.timeout or 0 for case in cases)])
        return Listing(cases, policy_of(self.context, self._timeout))


class _CTestWorker(Launcher):
    def __init__(self, executor: CTestExecutor, number: int, slot: int) -> None:
        super().__init__(executor.context, number, slot)
        self._executor = executor
        self._folder = self.test_dir.parent / "ctest"
        self._group: list[Test] | None = None  # The one whose locks it holds. The next three are of it.
        self._set_up: dict[Test, tuple[Attempt, str]] = {}  # The setups that have run, with their logs.
        self._due_cleanups: set[Test] = set()  # Those that have not.
        self._lingering: list[Process] = []
        self._tests: dict[TestKey, Test] = {}  # As its own card lists them.
        self.opening = self._sum_up()

    def list_tests(self) -> Listing:
        return self._executor.listing_of(self._tests.values())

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
        has_groups = any(test.group[1:] for test in self._tests.values())
        yield ListingSummary(
            len(self._tests), hash(frozenset(self._tests)), unlisted, not unlisted, has_groups
        )

    def _list(self) -> Generator[None, None, dict[TestKey, Test] | UnsoundError]:
        folder = self.test_dir.parent / "listing"
        try:
            tests = yield from self._executor.suite.list_tests(folder, self.lease.cards, self._call_to_list)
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
        if not (test := self._tests.get(order.planned.case.key)):
            return absent()
        yield from self._join(test.group)
        raw = (yield from self._prepare(test)) or (yield from self._judge(test, State.TESTING))
        following = self._tests.get(order.following[0].key) if order.following else None
        if not following or following.group is not test.group:
            for cleanup in self._cleanups():
                attempt, log = attempt_of((yield from self._judge(cleanup, State.PREPARING)))
                if attempt.outcome in FAILURES and attempt_of(deepcopy(raw))[0].outcome not in FAILURES:
                    raw = _broken_fixture(cleanup, attempt, log, "teardown")
                elif attempt.outcome in FAILURES:
                    self.context.journal.problem(
                        "teardown", f"The fixture's cleanup {cleanup.key[0]} failed."
                    )
            self._leave()
        return raw

    def hear(self) -> Iterator[Event]:
        yield from super().hear()
        if self.state is State.IDLE:
            self._leave()

    def time_out(self, limit: Limit) -> None:
        """Leaves out the stack of CTest, which is the same for every hang."""
        pid = self.process.pid if self.process else None
        below = list(descendants(pid)) if pid else []
        self.hang = Hang(limit, self.waited, StackDump(below[0] if below else pid))
        self.state = State.OVERDUE

    def close(self) -> None:
        super().close()
        self._leave()

    def _join(self, group: list[Test]) -> Iterator[None]:
        if group is self._group:
            return
        self._leave()
        self._group = group
        self._executor.locks.claim(self.number, group)
        while not self._executor.locks.is_granted(self.number):
            super().close()
            self.process = None  # With none, no limit counts.
            yield
            self.begin(self.planned, self.began + self.waited)

    def _leave(self) -> None:
        """Lets go of its group. Cleanups are still due only if it leaves before the group's end."""
        context = self.context
        for test in [] if context.stop.reason else self._cleanups():
            env = self.environment()
            argv, limit = self._command(test, env, own_limit=True), self._executor.overhead_limit
            done = run_command(argv, env=env, stop=context.stop, limit=limit, cwd=context.directory)
            if not done.ok and not done.stopped:
                context.journal.problem("teardown", f"The fixture's cleanup {test.key[0]} failed.")
        if self._lingering:
            end_all(self._lingering)
        for process in self._lingering:
            process.close()
        self._group, self._set_up, self._due_cleanups, self._lingering = None, {}, set(), []
        self._executor.locks.release(self.number)

    def _cleanups(self) -> list[Test]:
        due = self._group if self._group and self._due_cleanups else []
        return [test for test in due if test in self._due_cleanups and not test.properties.get("DISABLED")]

    def _prepare(self, test: Test) -> Generator[None, None, RawResult | None]:
        """Runs the setups that the test lacks. Returns its result if one of them has failed."""
        if test.properties.get("DISABLED"):
            return None
        self._due_cleanups.update(
            test.providers("FIXTURES_CLEANUP", test.values("FIXTURES_REQUIRED", "FIXTURES_SETUP"))
        )
        for setup in test.providers("FIXTURES_SETUP", test.values("FIXTURES_REQUIRED")):
            if setup not in self._set_up and not (yield from self._prepare(setup)):
                yield from self._judge(setup, State.PREPARING)
            attempt, log = self._set_up[setup]
            if attempt.outcome in FAILURES:
                raw = _broken_fixture(setup, attempt, log, "setup")
                self._note(test, raw)
                return raw
        return None

    def _note(self, test: Test, raw: RawResult) -> None:
        self._due_cleanups.discard(test)
        if test.values("FIXTURES_SETUP"):
            self._set_up[test] = attempt_of(deepcopy(raw))

    def _judge(self, test: Test, state: State) -> Steps:
        """Has CTest run one test."""
        if test.properties.get("DISABLED"):
            raw = RawResult(Attempt("skipped", message="Disabled"))
        else:
            self.hang = None
            self.enter(state)
            status = yield from self._call(test, own_limit=state is State.PREPARING)
            raw = self._verdict(test, status)
        self._note(test, raw)
        return raw

    def _call(self, test: Test, own_limit: bool) -> Generator[None, None, int | None]:
        env, status = self.environment(), self._folder / "status"
        argv = self._command(test, env, own_limit)
        status.unlink(missing_ok=True)
        lingers = bool(test.values("FIXTURES_SETUP"))
        process = self.launch(["sh", "-c", _LINGER, str(status), *argv] if lingers else argv, env)
        while not process.finished():
            if lingers and not self.hang and status.exists():
                self._lingering.append(process)
                self.process = None
                return int(status.read_text())
            yield
        return process.status

    @property
    def _junit(self) -> Path:
        return self._folder / "junit.xml"

    def _command(self, test: Test, env: Mapping[str, str], own_limit: bool) -> list[str]:
        """Without `own_limit` the runner keeps the test's TIMEOUT, so that there are stacks."""
        properties = [] if own_limit else [f"TIMEOUT {NO_TIMEOUT}"]
        if pins := self._pins(test, env):
            properties.append(f"ENVIRONMENT_MODIFICATION {quoted(pins)}")
        overrides = f"set_tests_properties({quoted(test.key[0])} PROPERTIES {' '.join(properties)})\n"
        suite = self._executor.suite
        argv = [
            *suite.command(self._folder, self.lease.cards, overrides if properties else ""),
            *suite.run_args,
        ]
        argv += ["-I", f"{test.number},{test.number}", "-FA", ".*", "--no-tests=error", "--verbose"]
        self._junit.unlink(missing_ok=True)
        return [*argv, "--output-junit", str(self._junit), *self._resources(test)]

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

    def _resources(self, test: Test) -> list[str]:
        """Offers the lease's GPUs as every type of resource that the test asks for."""
        groups = test.properties.get("RESOURCE_GROUPS", ())
        needs = [need for group in groups for need in group["requirements"]]
        if not needs or not self.devices:
            return []
        asked = [need["slots"] for need in needs]
        slots = max(asked) if len(needs) <= len(self.devices) else sum(asked)
        gpus = [{"id": str(number), "slots": slots} for number in range(len(self.devices))]
        spec = {"version": {"major": 1, "minor": 0}, "local": [{need[".type"]: gpus for need in needs}]}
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
        why = re.search(r"\*\*\*Failed +([A-Za-z].*)", output.rpartition(f"#{test.number}: ")[2])
        failure = "" if status == 0 else f"was failed by CTest{f' ({why[1].strip()})' if why else ''}"
        raw = self.ending(console.own_output(output, test.number), failure, console.signal_of(reason))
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


def _broken_fixture(fixture: Test, attempt: Attempt, log: str, phase: str) -> RawResult:
    message = f"Its fixture's test {fixture.key[0]} failed: {attempt.message}"
    return RawResult(
        Attempt("error", message=message, phase=phase), f"{message}\n{section(fixture.key[0], log)}"
    )
