"""What a world's tests do. Real test processes import this file too, so it needs only Python itself."""

from collections import namedtuple

KNOWN, NEW = "rocfft_plan_create failed", "something new"
WRAPPER = "The engine did not start"
_TRACEBACK = 'Traceback (most recent call last):\n  File "engine.py", line 3, in <module>\n{}'
NO_GPU = "No HIP GPUs are available"
NO_MEMORY = "HIP out of memory. Tried to allocate 2.00 GiB"
RESET = "HW Exception by GPU node-{} (Agent handle: 0x5a10) reason :{}"
FAULT = "Memory access fault by GPU node-{} (Agent handle: 0x5a10) on address 0x7f00. Reason: Unknown."
STUCK = "#0 in hipDeviceSynchronize"
FIRST_GPU_NODE = 2  # Of the simulated host.

EVERY = ("pytest", "gtest", "ctest", "scripts", "command")
ONE_BY_ONE = EVERY[:-1]  # rocm-ci hands out their tests.
SHARE_A_PROCESS = ("pytest", "gtest")
DEATHS = ("crashed", "timeout")

Failure = namedtuple("Failure", "outcome message printed", defaults=("", ""))
Kind = namedtuple("Kind", "failures frameworks reason", defaults=((), EVERY, "not written yet"))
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
    # A test inside it fails, and it exits with 0 all the same.
    "drops its status": Kind((Failure("failed", NEW),), ("ctest", "scripts")),
    "known inside, then new": Kind((Failure("failed", KNOWN), Failure("failed", NEW)), ("ctest", "scripts")),
    "known twice": Kind((Failure("failed", KNOWN), Failure("failed", KNOWN)), ("gtest",)),
    "child's known": Kind((Failure("failed", WRAPPER, _TRACEBACK.format(f"RuntimeError: {KNOWN}")),)),
    "child's new": Kind((Failure("failed", WRAPPER, _TRACEBACK.format("KeyError: 'scale'")),)),
    "slightly off": Kind((Failure("failed", "the error 0.002 exceeds the tolerance"),)),
    "far off": Kind((Failure("failed", "the error 31.5 exceeds the tolerance"),)),
    "no import": Kind((), ("pytest", "gtest")),  # Its whole file cannot be listed.
    "leak": Kind((), ("pytest", "gtest")),  # It passes, and the teardown of its shared fixture fails.
    # These two follow the first test of a file that must run in one process.
    "needs group": Kind((), ("pytest", "ctest")),  # It fails without that test.
    "fails in group": Kind((Failure("failed", NEW),), ("pytest", "ctest")),  # It passes without it.
}
# These come only in worlds that are made for them.
KINDS |= {
    "launches": Kind((), SHARE_A_PROCESS),  # Every Nth of them in a process hangs its GPU.
    "hoards": Kind((), SHARE_A_PROCESS),  # From the Nth of them on, a process is out of memory.
    "skips unless first": Kind((), SHARE_A_PROCESS, "already initialised"),
    "skips if first": Kind((), SHARE_A_PROCESS, "not initialised"),
    "crowded": Kind((), ONE_BY_ONE),  # It is out of memory while a neighbour runs.
    "spikes": Kind((), ONE_BY_ONE),  # It is out of memory the first time, if it has no neighbour then.
    "hangs its card": Kind((), ONE_BY_ONE),  # The first time.
    "meets ECC": Kind((), ONE_BY_ONE),  # Likewise, but the card is to blame.
    "pollutes": Kind((), ("pytest",)),
    "victim": Kind((Failure("failed", NEW),), ("pytest",)),  # It passes where nothing has polluted.
    "xfail": Kind((), ("pytest",)),  # It calls `pytest.xfail()` before it tests anything.
    "set-up error": Kind((Failure("error", KNOWN),), ("pytest",)),
    "no parameters": Kind((), ("pytest",), "got empty parameter set for (n)"),  # It had two cases.
    "floods": Kind((Failure("flood"),)),  # It prints without end.
    # It passes, and its kernel's fault ends the next test of its process. Serialised, it ends itself.
    "faults late": Kind((), SHARE_A_PROCESS),
    "hangs late": Kind((), SHARE_A_PROCESS),  # Likewise, but its kernel is endless.
    "faults late once": Kind((), SHARE_A_PROCESS),  # The first time, so never when serialised.
    "faults once": Kind((), SHARE_A_PROCESS),  # It ends itself, the first time.
    "hangs much later": Kind((), SHARE_A_PROCESS),  # Its endless kernel holds up the seventh test after it.
    # These start a child, which finds no GPU while a reset locks the driver.
    "child fails": Kind((), ONE_BY_ONE),
    "child takes the CPU": Kind((Failure("failed", NEW),), ONE_BY_ONE),
    "child skips": Kind((Failure("failed", NEW),), SHARE_A_PROCESS),
}
LOCKED_OUT = {"child fails": "failed", "child takes the CPU": "passed", "child skips": "skipped"}
# With the outcome that moves to it.
LATE = {"faults late": "crashed", "hangs late": "timeout", "hangs much later": "timeout"}
GPU_FAULTS = (*LATE, "faults late once", "faults once")
WITHOUT_A_BODY = ("skip", "xfail", "set-up error", "no parameters")
SICKNESSES = {
    "fails": EVERY,
    "resets": EVERY,
    # These show only in the tests that need a GPU.
    "skips": ("pytest", "gtest", "ctest"),
    "lists fewer": ("pytest", "gtest", "ctest"),
    "cannot import": ("pytest", "gtest"),
}

# `what` is listed, passed, skipped, xfailed, failed, torn down or waits.
# `by_card`: the sick card made it so, or a reset that neither this test nor its neighbours can have caused.
Event = namedtuple("Event", "mode process card subject what failures by_card")
Planted = namedtuple("Planted", "id file kind needs_gpu")


def is_reset(failure):
    return failure.message.startswith(RESET.partition("{")[0])


def is_fault(failure):
    return failure.message.startswith((FAULT.partition("{")[0], STUCK))


class Truth:
    """Decides what happens in one run of one mode, and adds it to the ledger, a list of events.

    Once that has `stop_at` events, every process waits, so that the run can be interrupted there.
    A run with kernels serialised is no attempt, so it gets a copy of the ledger.
    """

    serialised = locked = False
    blind = frozenset()  # The processes that began while the driver was locked, and so never see a GPU.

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
        if self.locked:  # A list of tests may depend on the GPU too.
            tests = [test for test in tests if test.kind not in LOCKED_OUT]
        listed = [test.id for test in tests if not (test.needs_gpu and sickness == "lists fewer")]
        return self._note(process, card, file, "listed"), listed

    def run(self, process, card, test_id, neighbour=False):
        """`neighbour`: whether another test is running on the card, or None if one nearly was."""
        test, sickness = self.tests[test_id], self._sickness(card)
        if sickness == "fails":
            return self._note(process, card, test_id, "failed", [Failure("failed", NO_GPU)], True)
        if sickness == "resets":
            return self._note(process, card, test_id, "failed", [_reset(card)], True)
        if sickness == "skips" and test.needs_gpu:
            return self._note(process, card, test_id, "skipped", (), test.kind not in ("skip", "xfail"))
        earlier = [one for one in self.ledger if one.mode == self.mode and one.what != "waits"]
        before = [
            self.tests[one.subject] for one in earlier if one.process == process and one.subject in self.tests
        ]
        ran = [one.subject for one in earlier]
        last = before[-1] if before and not self.serialised else test._replace(kind=None)
        if self.locked and not before:
            self.blind |= {process}
        if (self.locked or process in self.blind) and (what := LOCKED_OUT.get(test.kind)):
            failures = [Failure("failed", NO_GPU)] * (what == "failed")
            return self._note(process, card, test_id, what, failures, True)
        far = [test] if self.serialised else before[-7:-6]
        if (test if self.serialised else last).kind == "hangs late" or any(
            one.kind == "hangs much later" for one in far
        ):
            return self._note(process, card, test_id, "failed", [Failure("timeout", STUCK)])
        if (
            last.kind == "faults late"
            or (last.kind == "faults late once" and ran.count(last.id) == 1)
            or (test.kind == "faults late" and self.serialised)
            or (test.kind == "faults once" and test_id not in ran)
        ):
            fault = Failure("crashed", FAULT.format(FIRST_GPU_NODE + card))
            return self._note(process, card, test_id, "failed", [fault])
        if test.kind in ("skip", "no parameters", "skips unless first" if before else "skips if first"):
            return self._note(process, card, test_id, "skipped")
        if test.kind == "xfail":
            return self._note(process, card, test_id, "xfailed")
        is_first = not any(event.subject == test_id for event in earlier)
        failures = self._failures(test, card, before, is_first, neighbour)
        by_card = test.kind == "meets ECC" and is_first
        return self._note(process, card, test_id, "failed" if failures else "passed", failures, by_card)

    def reset(self, process, card, test_id, cause):
        """The reset that ended one test, the event `cause`, ends this one too, on whichever card it runs."""
        return self._note(
            process, card, test_id, "failed", cause.failures, cause.by_card or card != cause.card
        )

    def reason(self, event):
        """Why a test did not run its body."""
        kind = self.tests[event.subject].kind
        return "no GPU" if event.by_card and kind not in LOCKED_OUT else KINDS[kind].reason

    def tear_down(self, process, card, test_id):
        """Tears down the shared fixture that this test set up."""
        return self._note(process, card, test_id, "torn down", [Failure("error", KNOWN)])

    def _sickness(self, card):
        return self.sickness if card == self.sick_card else None

    def _failures(self, test, card, before, is_first, neighbour):
        """`before` has the tests that its process has run."""
        new, no_memory = KINDS["new"].failures, (Failure("failed", NO_MEMORY),)
        in_group = next(other for other in self.tests.values() if other.file == test.file) in before
        nth = max(sum(other.kind == test.kind for other in self.tests.values()) // 3, 2)
        is_nth = sum(other.kind == test.kind for other in before) + 1 >= nth
        failures, fails = {
            "flaky": (new, is_first),
            "needs group": (new, not in_group),
            "fails in group": (new, in_group),
            "launches": ((_reset(card),), is_nth),
            "hoards": (no_memory, is_nth),
            "crowded": (no_memory, neighbour),
            "spikes": (no_memory, is_first and neighbour is False),
            "hangs its card": ((_reset(card),), is_first),
            "meets ECC": ((_reset(card, "ECC"),), is_first),
            "victim": (new, any(other.kind == "pollutes" for other in before)),
        }.get(test.kind, (KINDS[test.kind].failures, True))
        return failures if fails else ()

    def _note(self, process, card, subject, what, failures=(), by_card=False):
        if self.stop_at is not None and len(self.ledger) >= self.stop_at:
            what, failures, by_card = "waits", (), False
        self.ledger.append(event := Event(self.mode, process, card, subject, what, tuple(failures), by_card))
        return event


def _reset(card, reason="GPU Hang"):
    return Failure("crashed", RESET.format(FIRST_GPU_NODE + card, reason))
