"""Does in a real process what the world says: as a script, as a command with JUnit, or for cases.cpp."""

import fcntl
import json
import os
import sys
import time
from pathlib import Path

from behaviour import Event, Truth

HOME = Path(__file__).absolute().parent
SETTINGS = json.loads((HOME / "truth.json").read_text())
TESTS, reason_of = Truth([], *SETTINGS).tests, Truth([], *SETTINGS).reason
CARD = int(os.environ.get("ROCR_VISIBLE_DEVICES", "0").partition(",")[0])
# One worker's tests share this folder, though CTest gives each a process.
PROCESS = os.environ.get("ROCM_CI_TEST_DIR")
if sys.argv[1:2] == ["gtest"]:  # Its worker starts one binary after another.
    PROCESS = f"{PROCESS} {os.getppid()}"


def ask(method, subject):
    """Calls a method of the world's `Truth`, and adds its event to the ledger."""
    more = [_neighbour()] if method == "run" and "ORACLE_SHARES_CARDS" in os.environ else []
    path = HOME / "ledger"
    if copy := os.environ.get("AMD_LOG_LEVEL_FILE"):  # Kernels are serialised.
        path, real = Path(copy).with_name("ledger"), path
        if not path.exists():
            path.write_text(real.read_text())
    with path.open("a+") as file:
        file.seek(0)
        ledger = [Event(*json.loads(line)) for line in file if line.endswith("\n")]
        truth = Truth(ledger, *SETTINGS)
        if copy:
            truth.serialised, truth.stop_at = True, None
        answer = getattr(truth, method)(PROCESS, CARD, subject, *more)
        file.write(json.dumps(ledger[-1]) + "\n")
    if ledger[-1].what == "waits":
        time.sleep(600)
    return answer


def _neighbour():
    """Holds the card for a moment. It can tell that a neighbour runs, but never that none nearly did."""
    with (HOME / f"card{CARD}").open("w") as card:
        fcntl.flock(card, fcntl.LOCK_SH)
        time.sleep(0.2)
        try:
            fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return None


def suffer(failure):
    while failure.outcome == "flood":
        os.write(1, b"still waiting for the queue\n" * 40_000)
    if failure.outcome == "timeout":
        time.sleep(600)
    if failure.outcome == "crashed":
        os.write(2, f"{failure.message}\n".encode())
        os.abort()
    print(failure.printed, flush=True)
    raise RuntimeError(failure.message)


def run_inside(failures):
    """Suffers each failure in a test of its own, and drops the result."""
    import unittest

    class Inner(unittest.TestCase):
        def runTest(self):
            suffer(next(due))

    due = iter(failures)
    unittest.TextTestRunner().run(unittest.TestSuite(Inner() for _ in failures))


def as_script(name):
    event = ask("run", name)
    if TESTS[name].kind in ("drops its status", "known inside, then new") and event.failures:
        return run_inside(event.failures)
    for failure in event.failures:
        suffer(failure)
    sys.exit(77 if event.what == "skipped" else 0)


def as_command():
    cases = ""
    for name in TESTS:
        event = ask("run", name)
        inner = f'<skipped message="{reason_of(event)}"/>' * (event.what == "skipped")
        for failure in event.failures:
            if failure.outcome != "failed":
                suffer(failure)
            inner += f'<failure message="{failure.message}">{failure.message}</failure>'
            inner += f"<system-out>{failure.printed}</system-out>"
        cases += f'<testcase name="{name}">{inner}</testcase>'
    Path("cases.xml").write_text(f"<testsuite>{cases}</testsuite>")
    sys.exit("<failure" in cases)


def for_gtest(method, subject):
    """Prints what the binary must do, as lines of a verb and a text."""
    event, names = ask(method, subject) if method == "listing" else (ask(method, subject), ())
    for name in names:
        print("case", name.partition("::")[2].partition(".")[0])
    if event.what == "skipped":
        print("skipped", reason_of(event))
    if event.what == "passed" and TESTS[subject].kind == "leak":
        print("leak -")
    for failure in event.failures:
        print("print", failure.printed)
        print(failure.outcome, failure.message)


if __name__ == "__main__":
    {"script": as_script, "junit": as_command, "gtest": for_gtest}[sys.argv[1]](*sys.argv[2:])
