"""Reads what CTest prints, which alone tells in every version whether a test crashed or timed out."""

import re
from collections.abc import Iterable

from rocm_ci.journal.imported import ImportedTest

_SUMMARY = "The following tests FAILED:"
_SIGNALS = {
    "SEGFAULT": "SIGSEGV",
    "ILLEGAL": "SIGILL",
    "NUMERICAL": "SIGFPE",
    "INTERRUPT": "SIGINT",
    "Bus error": "SIGBUS",
    "Subprocess aborted": "SIGABRT",
    "Subprocess killed": "SIGKILL",
    "Subprocess terminated": "SIGTERM",
    "OTHER_FAULT": "a signal",
}
_REASONS = "|".join([*_SIGNALS, "Timeout", "Failed", "Not Run", "SIG[A-Z0-9]+", r"Signal \d+"])
_FAILED = re.compile(rf"^\t *\d+ - (.*) \(({_REASONS})\)(?: .*)?$", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def is_from_ctest(output: str) -> bool:
    return bool(re.search(r"\d+% tests passed.* out of \d+", _COLOUR.sub("", output)))


def reasons(output: str) -> dict[str, str]:
    """CTest's word for each failure, by name. Namesakes that failed in different ways are left out."""
    found: dict[str, set[str]] = {}
    for name, reason in _FAILED.findall(_COLOUR.sub("", output).partition(_SUMMARY)[2]):
        found.setdefault(name, set()).add(reason)
    return {name: words.pop() for name, words in found.items() if len(words) == 1}


def signal_of(reason: str) -> str | None:
    return reason if reason.startswith(("SIG", "Signal ")) else _SIGNALS.get(reason)


def own_output(output: str, number: int) -> str:
    """What one test printed, out of the output of `ctest --verbose`."""
    lines = re.findall(rf"^{number}: (.*\n?)", output, re.MULTILINE)
    start = next((at + 1 for at, line in enumerate(lines) if line.startswith("Test timeout computed")), 0)
    return "".join(lines[start:])


def explain(cases: Iterable[ImportedTest], output: str) -> None:
    """Says how each failed case of a CTest run ended, so that none needs the output that they share."""
    known = reasons(output)
    for case in cases:
        attempt, text = case.attempts[-1]
        if attempt.outcome != "failed":
            continue
        reason = known.get(case.id, attempt.message)
        if signal := signal_of(reason):
            attempt.outcome, attempt.signal = "crashed", signal
            attempt.message = f"The test died of {signal} ({reason})"
        elif reason == "Timeout":
            attempt.outcome, attempt.message = "timeout", "CTest ended the test at its time limit"
        elif case.id in known and not text:
            attempt.message = "CTest failed the test, which printed nothing"
        else:
            continue
        case.attempts[-1] = (attempt, f"{attempt.message}\n{text}".strip())
