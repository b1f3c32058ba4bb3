"""What docs/green.md and docs/red-main.md promise. It shares no code with rocm_ci, and reads no journal."""

from collections import Counter
from itertools import islice, pairwise

from oracle.behaviour import (
    DEATHS,
    KINDS,
    KNOWN,
    LATE,
    NO_MEMORY,
    WITHOUT_A_BODY,
    Failure,
    is_fault,
    is_reset,
)
from oracle.story import MISTYPED
from oracle.worlds import STAGE

EXIT_CODES = {"green": 0, "red": 1, "unsound": 3}


class Judge:
    """Finds why a run must be red, and why it may be. With neither, it must be green."""

    def __init__(self, world, story):
        self.world, self.story = world, story
        self.modes = [_Mode(world, story, mode) for mode in world.modes]
        counted = [mode for mode in self.modes if mode.name != world.may_fail]
        self.must_be_red = [why for mode in counted for why in mode.must_be_red()]
        self.may_be_red = [why for mode in counted for why in mode.may_be_red()]

    @property
    def expected(self):
        return "red" if self.must_be_red else "either" if self.may_be_red else "green"

    def complaints(self):
        final = self.story.final
        if self.expected == "red" and final.verdict == "green":
            yield f"a false green: {self.must_be_red}"
        if self.expected == "green" and final.verdict != "green":
            yield "a false red"
        with_ecc = {one.card for mode in self.modes for one in mode.events if mode.is_ecc(one)}
        if final.blamed_cards - {self.world.sick_card} - with_ecc:
            yield "a healthy card was taken out of use"
        if (mistyped := self.story.mistyped) and not (mistyped[0] and self._names_the_typo(mistyped[1])):
            yield f"a --test that matches nothing is no error that names it: {mistyped}"
        for how, report in self.story.incomplete.items():
            if report.verdict == "green":
                yield f"a false green, {how}"
        for how, report in self.story.alike.items():
            if report != final:
                yield f"another report {how}: {report}"
        for report in (final, *self.story.incomplete.values()):
            if report.code != EXIT_CODES[report.verdict]:
                yield f"the exit code is not the verdict's: {report}"
        for mode in self.modes:
            yield from mode.wrong_results([test[1:] for test in final.tests if test[0] == mode.name])

    def _names_the_typo(self, output):
        """Where a file cannot be listed, it may have the test."""
        return MISTYPED in output or self.modes[0].broken_files


def covers(rule, mode, name, failure, hides_tests=False):
    """Whether a rule tolerates a failure. One that hides other tests needs a rule that names it."""
    return (
        "tolerate" in rule
        and (_is_named(rule["test"], name) if "test" in rule else not hides_tests)
        and rule.get("mode", mode) == mode
        and rule.get("outcome", failure.outcome) == failure.outcome
        and rule.get("message", "") in failure.message
        and rule.get("log", "") in failure.message + failure.printed
    )


def _is_named(name, test_id):
    return name in (test_id, test_id.partition("[")[0], test_id.partition("::")[0])


class _Mode:
    def __init__(self, world, story, name):
        self.world, self.story, self.name = world, story, name
        self.events = [event for event in story.ledger if event.mode == name and event.what != "waits"]
        self.kinds = {test.id: test.kind_in(name) for test in world.tests}
        self.broken_files = self._broken_files(None)
        self.listed = [test for test in world.tests if test.file not in self.broken_files]
        skipping = [rule["test"] for rule in world.rules if "skip" in rule]
        self.running = [test for test in self.listed if test.id not in skipping]
        self.death = self._death(None)
        if self.death:
            self.running = []

    def must_be_red(self):
        for file in self.broken_files:
            if not self._is_tolerated(file, [Failure("error", KNOWN)], hides_tests=True):
                yield f"{file} cannot be listed"
        if self.death and not self._is_tolerated(STAGE, [self.death], hides_tests=True):
            yield "the command dies"
        if not self.death and all(self.kinds[test.id] in WITHOUT_A_BODY for test in self.running):
            yield "no test runs"
        if self._too_many_new_skips(all):
            yield "too many new skips"
        yield from self._faults_that_block()
        for test in self.running:
            if why := self._blocks(test):
                yield f"{test.id} {why}"
            if not self.world.retries and not self._is_excused(test, self._mishaps(test, certain=True)):
                yield f"{test.id} failed for no fault of its card or its neighbours, and has no rerun"

    def may_be_red(self):
        """The cases that the manual leaves open."""
        unforgiving = self.world.flaky_is_red or not self.world.retries
        for test in self.running:
            kind = self.kinds[test.id]
            if kind == "leak":
                yield f"{test.id} leaks, though only in processes that died"
            if kind == "flaky" and unforgiving and not self._is_excused(test, KINDS["new"].failures):
                yield f"{test.id} is flaky, and its pass or its failure may have been no attempt"
            explained = kind == "crowded" or self.world.theme == "ECC"
            if (
                explained
                and self.world.flaky_is_red
                and any(one.failures for one in self._events_of(test.id))
            ):
                yield f"{test.id} is flaky, though its card or its neighbour is to blame"
            mishaps = self._mishaps(test)
            if mishaps and kind == "flaky" and not self._is_excused(test, KINDS["new"].failures):
                yield f"{test.id} is flaky, and no pass counts after a reset that nothing explains"
            if mishaps and self.world.flaky_is_red and any("outcome" in rule for rule in self.world.rules):
                yield f"{test.id} is flaky, which a rule for its failure's outcome does not cover"
            struck = [one for one in self._events_of(test.id) if one.by_card]
            if (
                any(one.failures for one in struck)
                and self.world.theme == "ECC"
                and self._may_never_pass(test.id)
            ):
                yield f"{test.id} met the memory error, and never passes"
            if not self._is_excused(test, mishaps) and (
                unforgiving
                # The sick card may have used up a rerun.
                or len(mishaps) + any(one.card == self.world.sick_card for one in struck) > self.world.retries
                or kind == "flaky"
                or self._may_never_pass(test.id)
            ):
                yield f"{test.id} failed for no fault of its card or its neighbours"
            if (
                sum(
                    event.by_card
                    and any(map(is_reset, event.failures))
                    and event.card != self.world.sick_card
                    for event in self._events_of(test.id)
                )
                > 3
            ):
                yield f"{test.id} was ended by more than three resets"
        yield from self._faults_that_may_block()
        yield from self._skips_in_repeats()
        if self._too_many_new_skips(any):
            yield "too many new skips, with those that depend on the order"
        if self.world.sickness:
            yield from self._costs_of_the_sick_card()

    def _skips_in_repeats(self):
        for name, kind in self.kinds.items():
            is_told = any(f"{name} had to run again" in problem for problem in self.story.final.problems)
            if is_told and kind.startswith("skips"):
                yield f"{name} passed, but skips when it is repeated for its group"

    def _faults_that_may_block(self):
        faults = list(self._faults())
        for launcher, victim in faults:
            moves = self.kinds[launcher.subject] in LATE and len(faults) == 1
            moves = moves and not self.story.interrupted and not self._may_never_pass(victim.subject)
            if not (moves and self._is_tolerated(launcher.subject, victim.failures)):
                yield f"a kernel faulted in {victim.subject}, and the blame need not move"

    def _faults_that_block(self):
        for launcher, victim in self._faults():
            if self.story.interrupted:  # It may not have been heard.
                break
            if not any(self._is_tolerated(one.subject, victim.failures) for one in (launcher, victim)):
                if launcher is not victim or not (self.world.retries or self.story.rerun):
                    yield f"a kernel faulted in {victim.subject}"
            elif self.kinds[launcher.subject] == "faults late once" and not self._is_tolerated(
                victim.subject, victim.failures
            ):
                yield f"the fault in {victim.subject} does not move"

    def _faults(self):
        """For each GPU fault, the event that launched its kernel, and its own event."""
        last, far = {}, {}
        for event in (event for event in self.events if event.subject in self.kinds):
            if any(map(is_fault, event.failures)):
                yield far.get(event.process) or last.get(event.process, event), event
            last[event.process] = event
            if self.kinds[event.subject] == "hangs much later":
                far[event.process] = event

    def is_ecc(self, event):
        return self.kinds.get(event.subject) == "meets ECC" and bool(event.failures)

    def _mishaps(self, test, certain=False):
        """Its resets and its lack of memory, where neither the card nor a neighbour is to blame."""
        events = self._events_of(test.id)
        if (
            certain
        ):  # Only the last command that ran it counts, since a pass in a rerun makes up for the rest.
            commands = (self.story.ledger[start:] for start in reversed(self.story.starts))
            if self.story.rerun and self.world.theme in ("own hang", "memory leak"):
                # Each rerun has fewer tests, until they pass. What failed before may have been a control.
                commands = islice(commands, 1)
            events = next(filter(None, ([one for one in since if one in events] for since in commands)), [])
            # On a card that is really sick, nobody can tell whose fault a hang was.
            events = [event for event in events if event.card != self.world.sick_card]
        crowded = self.kinds[test.id] == "crowded"
        failures = (one for event in events if not event.by_card for one in event.failures)
        return [one for one in failures if is_reset(one) or (one.message == NO_MEMORY and not crowded)]

    def _may_never_pass(self, name):
        kind = self.kinds[name]
        return bool(KINDS[kind].failures) or kind in WITHOUT_A_BODY or kind.startswith("skips")

    def _costs_of_the_sick_card(self):
        """Only a pass makes up for a failure on it, and only once two tests have shown it to be sick."""
        world, caused = self.world, [event for event in self.events if event.by_card and event.failures]
        if world.hides_groups:
            yield from self._costs_of_hidden_groups()
        if caused and (self.death or world.flaky_is_red):
            yield "the sick card failed a command that never passes, or made a test flaky"
        for name in {event.subject for event in caused if event.subject in self.kinds}:
            if self._may_never_pass(name):
                yield f"{name} failed on the sick card, and never passes"
        for start, end in pairwise([*self.story.starts, None]):
            events = [event for event in self.story.ledger[start:end] if event.mode == self.name]
            failed = {one.subject for one in events if one in caused and one.card == world.sick_card}
            passed = {one.subject for one in events if one.what == "passed"}
            too_few = len(failed & passed) < 2 or world.framework == "command"  # That is one test.
            if failed & self.kinds.keys() and too_few and not world.retries:
                yield "too few tests failed on the sick card, and passed elsewhere"

    def _costs_of_hidden_groups(self):
        """The sick card may have been heard first. A rerun hears two cards, and so must not repeat that."""
        is_told = any("handed out apart" in problem for problem in self.story.final.problems)
        if is_told and (not self.world.reruns or self.story.interrupted):
            yield "the sick card listed first, and with no groups"

    def wrong_results(self, results):
        """Every test is there once, with an outcome that it really had."""
        expected = {*(test.id for test in self.listed), *self.broken_files}
        found = Counter(name for name, _ in results)
        if self.world.framework == "command":  # It has an entry of its own if it ever ended badly.
            ran = {event.subject for event in self.events if event.by_card}
            expected = {STAGE} | (ran & set(found)) if self.death else expected | ({STAGE} & set(found))
        elif self.story.rerun:  # So has a file that the sick card could not import before an interruption.
            mended = {name for name, outcome in results if outcome in ("flaky", "passed")}
            found -= Counter(mended & {event.subject for event in self.events if event.by_card} - expected)
        if found != Counter(expected):
            yield f"lost: {expected - set(found)}, and too many: {list(found - Counter(expected))}"
        for name, outcome in results:
            if name != STAGE and name in expected and not self._had(name, outcome):
                yield f"{name} in {self.name} was never {outcome}"

    def _had(self, name, outcome):
        events = self._events_of(name)
        passed = any(event.what == "passed" for event in events)
        failures = {failure.outcome for event in events for failure in event.failures}
        if name in self.broken_files:
            return outcome in ("error", "crashed")
        if not self.death and not any(test.id == name for test in self.running):
            return outcome == "skipped" and not events
        if self.kinds[name] == "no parameters":  # pytest skips it, and asks nobody.
            return outcome == "skipped" or outcome in failures
        if LATE.get(self.kinds[name]) == outcome:
            return any(launcher.subject == name for launcher, _ in self._faults()) or outcome in failures
        if self.kinds[name] == "floods":
            return outcome in ("failed", *DEATHS)
        was_void = self.world.locks_after is not None and events[1:]
        ended_well = passed or any(event.what == "xfailed" for event in events)
        others = {"passed": passed, "flaky": ended_well and (failures or was_void)}
        others |= {one.what: True for one in events if one.what in ("skipped", "xfailed") and not one.by_card}
        return others.get(outcome, outcome in failures)

    def _blocks(self, test):
        kind, events = self.kinds[test.id], self._events_of(test.id)
        if not events and kind != "no parameters":
            return "never ran"
        if kind == "leak":
            return None if self._leak_is_unknown(test) else "leaks"
        failures = KINDS[kind].failures
        if kind == "flaky":
            repeated = self.story.interrupted or self.world.sickness or self.world.grouped
            repeated = repeated or any(is_reset(one) for event in events for one in event.failures)
            counts = (
                self.world.flaky_is_red or not (self.world.retries or self.story.rerun)
            ) and not repeated
            if counts or not any(event.what == "passed" for event in events):
                failures = KINDS["new"].failures
        return f"is {kind}" if failures and not self._is_excused(test, failures) else None

    def _is_excused(self, test, failures):
        return self._is_tolerated(test.id, failures) or self._is_old(test, failures)

    def _is_tolerated(self, name, failures, hides_tests=False):
        rules = self.world.rules
        return all(any(covers(rule, self.name, name, one, hides_tests) for rule in rules) for one in failures)

    def _is_old(self, test, failures):
        """It failed so in the latest run that reached it.

        Each run had another commit, so none shows a flake.
        """
        last = [KINDS[kind].failures for kind in self._past(test)[-1:]]
        return self.world.fail_on == "new" and any(one and Counter(failures) <= Counter(one) for one in last)

    def _too_many_new_skips(self, quantifier):
        """A test whose skip depends on the order counts if it skipped in `all`, or `any`, of its attempts."""
        skips = 0
        for test in self.running:
            kind = self.kinds[test.id]
            by_order = kind.startswith("skips") and quantifier(
                event.what == "skipped" for event in self._events_of(test.id)
            )
            as_before = self.world.fail_on == "new" and self._past(test)[-1:] == [kind]
            if (kind in WITHOUT_A_BODY or by_order) and "pass" in self._past(test) and not as_before:
                skips += 2 if kind == "no parameters" else 1
        return self.world.max_new_skips is not None and skips > self.world.max_new_skips

    def _past(self, test):
        """Its kind in each earlier run that reached it."""
        skipped = any("skip" in rule and rule["test"] == test.id for rule in self.world.rules)
        runs = range(0 if skipped else self.world.earlier_runs)
        reached = (run for run in runs if test.file not in self._broken_files(run) and not self._death(run))
        return [kind for run in reached if (kind := test.kind_in(self.name, run))]

    def _broken_files(self, run):
        return {test.file for test in self.world.planted(self.name, run) if test.kind == "no import"}

    def _death(self, run):
        """What ends a command, which then reports none of its cases."""
        tests = self.world.planted(self.name, run) if self.world.framework == "command" else ()
        failures = (one for test in tests for one in KINDS[test.kind].failures)
        return next((one for one in failures if one.outcome in DEATHS), None)

    def _leak_is_unknown(self, test):
        """Green does not speak for the fixtures of a process that died or hung in a test."""
        found = {event.process for event in self.events if event.what == "torn down"}
        if found and not (self.story.interrupted or self.story.rerun):
            return False
        dead = {event.process for event in self.events for one in event.failures if one.outcome in DEATHS}
        return any(one.what == "passed" and one.process in dead - found for one in self._events_of(test.id))

    def _events_of(self, name):
        return [event for event in self.events if event.subject == name and event.what != "torn down"]
