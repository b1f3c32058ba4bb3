"""What a world's tests do. Real test processes import this file too, so it needs only Python itself."""

from collections import namedtuple

KNOWN, NEW = "rocfft_plan_create failed", "something new"
NO_GPU = "No HIP GPUs are available"
RESET = "HW Exception by GPU node-{} (Agent handle: 0x5a10) reason :GPU Hang"
FIRST_GPU_NODE = 2  # Of the simulated host.

EVERY = ("pytest", "gtest", "ctest", "scripts", "command")
DEATHS = ("crashed", "timeout")

Failure = namedtuple("Failure", "outcome message printed", defaults=("", ""))
Kind = namedtuple("Kind", "failures frameworks", defaults=((), EVERY))
# Each has the failures that it shows on a healthy card, in its usual order.
KINDS = {
    "pass": Kind(),
    "skip": Kind((), ("pytest", "gtest", "ctest", "command")),
    "flaky": Kind(),  # It fails the first time.
    "known": Kind((Failure("failed", KNOWN),)),
    "new": Kind((Failure("failed", NEW),)),
    "prints known": Kind((Failure("failed", NEW, printed=KNOWN),)),
    "crash": Kind((Failure("crashed"),)),
    "hang": Kind((Failure("timeout"),)),
    "known, then new": Kind((Failure("failed", KNOWN), Failure("failed", NEW)), ("pytest", "gtest")),
    "known, then crash": Kind((Failure("failed", KNOWN), Failure("crashed")), ("pytest", "gtest")),
    "known, then teardown": Kind((Failure("failed", KNOWN), Failure("error", NEW)), ("pytest",)),
    "no import": Kind((), ("pytest", "gtest")),  # Its whole file cannot be listed.
    "leak": Kind((), ("pytest", "gtest")),  # It passes, and the teardown of its shared fixture fails.
    # These two follow the first test of a file that must run in one process.
    "needs group": Kind((), ("pytest", "ctest")),  # It fails without that test.
    "fails in group": Kind((Failure("failed", NEW),), ("pytest", "ctest")),  # It passes without it.
}
SICKNESSES = {
    "fails": EVERY,
    "resets": EVERY,
    # These show only in the tests that need a GPU.
    "skips": ("pytest", "gtest", "ctest"),
    "lists fewer": ("pytest", "gtest", "ctest"),
    "cannot import": ("pytest", "gtest"),
}

# `what` is listed, passed, skipped, failed, torn down or waits. `by_card`: the sick card made it so.
Event = namedtuple("Event", "mode process card subject what failures by_card")
Planted = namedtuple("Planted", "id file kind needs_gpu")


class Truth:
    """Decides what happens in one run of one mode, and adds it to the ledger, a list of events.

    Once that has `stop_at` events, every process waits, so that the run can be interrupted there.
    """

    def __init__(self, ledger, mode, tests, sick_card, sickness, stop_at):
        self.ledger, self.mode, self.stop_at = ledger, mode, stop_at
        self.tests = {test[0]: Planted(*test) for test in tests}
        self.sick_card, self.sickness = sick_card, sickness

    def files(self):
        return list(dict.fromkeys(test.file for test in self.tests.values()))

    def listing(self, process, card, file):
        """The event, and the ids that the file has on this card."""
        tests = [test for test in self.tests.values() if test.file == file]
        sickness = self._sickness(card)
        if any(test.kind == "no import" for test in tests):
            return self._note(process, card, file, "failed", [Failure("error", KNOWN)]), []
        if sickness == "cannot import" and any(test.needs_gpu for test in tests):
            return self._note(process, card, file, "failed", [Failure("error", "no backend")], True), []
        listed = [test.id for test in tests if not (test.needs_gpu and sickness == "lists fewer")]
        return self._note(process, card, file, "listed"), listed

    def run(self, process, card, test_id):
        test, sickness = self.tests[test_id], self._sickness(card)
        if sickness == "fails":
            return self._note(process, card, test_id, "failed", [Failure("failed", NO_GPU)], True)
        if sickness == "resets":
            return self.reset(process, card, test_id)
        if sickness == "skips" and test.needs_gpu:
            return self._note(process, card, test_id, "skipped", (), test.kind != "skip")
        if test.kind == "skip":
            return self._note(process, card, test_id, "skipped")
        failures = self._failures(process, test)
        return self._note(process, card, test_id, "failed" if failures else "passed", failures)

    def reset(self, process, card, test_id):
        """The sick card's reset ends this test, on whichever card it runs."""
        failure = Failure("crashed", RESET.format(FIRST_GPU_NODE + self.sick_card))
        return self._note(process, card, test_id, "failed", [failure], True)

    def tear_down(self, process, card, test_id):
        """Tears down the shared fixture that this test set up."""
        return self._note(process, card, test_id, "torn down", [Failure("error", KNOWN)])

    def _sickness(self, card):
        return self.sickness if card == self.sick_card else None

    def _failures(self, process, test):
        earlier = (event for event in self.ledger if event.mode == self.mode and event.what != "waits")
        if test.kind == "flaky":
            return () if any(event.subject == test.id for event in earlier) else KINDS["new"].failures
        if test.kind in ("needs group", "fails in group"):
            first = next(other.id for other in self.tests.values() if other.file == test.file)
            in_group = any((event.process, event.subject) == (process, first) for event in earlier)
            return () if in_group == (test.kind == "needs group") else KINDS["new"].failures
        return KINDS[test.kind].failures

    def _note(self, process, card, subject, what, failures=(), by_card=False):
        if self.stop_at is not None and len(self.ledger) >= self.stop_at:
            what, failures, by_card = "waits", (), False
        self.ledger.append(event := Event(self.mode, process, card, subject, what, tuple(failures), by_card))
        return event
