"""Reads the failures that take one line: a runner's summary, a library's status code, and any complaint."""

import re

from rocm_ci.events.event import Event, Grammar, Log, Weight
from rocm_ci.events.messages import classified, codes_in, death_in, how_many, topic_of
from rocm_ci.signatures import named
from rocm_ci.terms import without_addresses

# The test or target that each runner names as failed, and then how it ended, if the runner says so.
_SUMMARIES = (
    r"\[  FAILED  \] ([\w/]+\.[\w/]+)()",  # GoogleTest
    r"(?:FAIL|ERROR): (\w+ \([\w.]+\).*)()",  # unittest
    r"(?:FAILED|ERROR|SUBFAILED\S*) (?:\[[\d.]+s\] )?(\S+\.py(?:::\S+)?)()",  # pytest
    r"\s+\d+ - (.+) \(([A-Z][\w ]*)\)",  # CTest
    r"\s*\d+/\d+ Test +#\d+: (.+?) \.*\*\*\*(?:Exception: )?([A-Za-z ]+?) +[\d.]+ sec",  # CTest
    r"(@{0,2}[\w.~+-]*//\S+) +(FAILED|TIMEOUT)",  # Bazel
    r"(FAIL|TIMEOUT|UNRESOLVED): \S+ :: .*?(?= \(\d+ of|$)()",  # lit
    r"g?make(?:\[\d+\])?: \*\*\* \[(?:.*: )?(.*)\] (.*)",
    r"FAIL(?:ED|URE)?: (?:\[code=\d+\] )?(\S+) ?()$",  # Ninja, and many a project's own runner
)
_SUMMARY = re.compile("|".join(f"(?:{form})" for form in _SUMMARIES))
_COUNTED = re.compile(
    r"\b\d+ (?:(?:out )?of \d+ )?(?:\w+ )?(?:failed|failures?|errors?)\b|\bfail(?:ed|ures"
    r"|s)?(?: tests)? ?[:=(] ?\d+\b(?!\.)"
    r"|tests FAILED:|Errors while running|^FAILED \(|not remade|recipe for target|build stopped"
    r"|={3} (?:FAILURES|ERRORS)",
    re.IGNORECASE,
)
_TALLY = re.compile(r"\bfail(?:ed|ures|s)?(?: tests)? ?[:=(] ?(\d{1,9})", re.IGNORECASE)
_EXIT = re.compile(r"\bexit(?:ed)? (?:with )?(?:error )?(?:code|status)|^The (?:case|test) failed\.$", re.I)
_LIMIT = re.compile(r"^\+{3,} Timeout|^Timeout \(\d+:|-- Test timed out at")
_STATUS = re.compile(
    r"\b(?:[A-Z][A-Z0-9]+_(?:STATUS|ERROR)_(?!SUCCESS)[A-Z_]+|[a-z]+_status_(?!success)[a-z_]+"
    r"|[a-z]+(?:Status|Error)(?!Success|String|Name)[A-Z]\w+)\b|\b(?:failed with|returned) (?:status|code"
    r"|error)"
)
_COMPLAINT = re.compile(
    r"(?<![\w./-])(?:\w+_)?(?:error|fatal|fail(?:ed|ure|s)?|mismatch\w*|incorrect|wrong|cannot|can't"
    r"|could not"
    r"|unable|not (?:found|equal|close|match|supported)|no such|denied|undefined|invalid|unsupported"
    r"|timed out"
    r"|timeout (?:after|of|waiting)|exceed\w*|out of memory|segmentation|segfault|aborted|bus error"
    r"|signal \d+|sig(?:segv|abrt|bus)"
    r"|died of|oom.?kill\w*)"
    r"(?![\w/-]|\.\w)|\d ?!= ?-?\d|^E\d{4} |\bE \S+:\d+\]",
    re.IGNORECASE,
)
_HARMLESS = re.compile(
    r"^[\W\d]*(?:info|debug|warn(?:ing)?|note|[IW]\d{4}|[IW] \S+:\d+\])(?![a-z])|warning\b| (?:info2?"
    r"|warn|debug)\b[ :\]]"
    r"|\[ *(?:RUN|OK|PASSED|SKIPPED|-+|=+) *\]|\b(?:passed|pass|ok)\W*$|^(?:---|___|\+ |\$ |# ?RUN"
    r"|Traceback|@|def )"
    r"|(?<![\d.])\b(?:0|no) (?:tests )?(?:fail|error|mismatch)|(?:errors?|fail\w*)[ :=]+0(?![\d.])"
    r"|this is not a failure|^\s*(?:#\d+|@) +0x|The above exception",
    re.IGNORECASE,
)
_LOGGER = re.compile(
    r"[\W\d]*(?:[EF]\d{4,8} [\d:. ]+\S+:\d+\]|[EF] \S+:\d+\]|(?:ERROR|CRITICAL"
    r"|FATAL)\b[\s\d:.,\]-]*(?:\[\S+\]|\S+:\d+)?"
    r"|MIOpen\(\w+\): (?=Error))\s*"
)


def _summary(log: Log, line: int) -> Event | None:
    text = log[line]
    if not (found := _SUMMARY.match(text)):
        return None
    name, how = [group for group in found.groups() if group is not None][:2]
    if name in ("FAIL", "TIMEOUT", "UNRESOLVED"):
        name, how = found[0].partition(": ")[2], name
    name, how = without_addresses(name), "" if how.lower() in ("fail", "failed") else how
    ending = "timed out" if how.lower() == "timeout" else f"failed ({how})" if how else "failed"
    event = Event(line, f"{name} {ending}", Weight.SUMMARY, words="")
    event.exact = (name, how.lower())
    event.signature = named("timeout") if how.lower() == "timeout" else death_in(how)
    event.weight = Weight.ENDING if event.signature else Weight.SUMMARY
    if " - " not in text[found.end() :]:  # There pytest gives the exception, which is another event.
        log.take(line, line)
    return event


def _complaint(log: Log, line: int) -> Event | None:
    text = log[line].strip()
    if _LIMIT.match(text):
        return Event(line, text, Weight.ENDING, named("timeout"))
    status = _STATUS.search(text)
    if not (status or _COMPLAINT.search(text) or _COUNTED.search(text) or _EXIT.search(text)):
        return None
    if _HARMLESS.search(text) and not (_COUNTED.search(text) and re.search(r"[1-9]\d* failed", text)):
        return None
    logger = _LOGGER.match(text)
    message = text[logger.end() :].lstrip(": ") if logger and text[logger.end() :] else text
    if signature := death_in(text):
        return Event(line, message, Weight.ENDING, signature)
    if _EXIT.search(text) and not topic_of(text):
        return Event(line, text, Weight.EXIT, exact=codes_in(text))
    event = Event(line, text if text.startswith("MIOpen") else message, Weight.COMPLAINT, logged=bool(logger))
    classified(event, asserted=True).note = message
    if _COUNTED.search(text) and not event.signature:
        tally = _TALLY.search(text)
        event.weight, event.words, event.exact = Weight.SUMMARY, "a count of failures", ()
        event.count = max(int(tally[1]), 1) if tally else how_many(text)
    elif event.weight is not Weight.ENDING and (status or event.signature):
        event.weight = Weight.REPORT
    return event


SUMMARY = Grammar(("fail", "error", "timeout", "***", " - ", "unresolved"), _summary)
COMPLAINT = Grammar(
    (
        *("error", "fatal", "fail", "mismatch", "incorrect", "wrong", "can't", "not ", "unable", "no such"),
        *("denied", "undefined", "invalid", "unsupported", "timed out", "timeout", "exceed", "out of memory"),
        *(
            "segmentation",
            "segfault",
            "abort",
            "died of",
            "sig",
            "bus error",
            "oom",
            "!=",
            "status",
            "exit",
            "\ne0",
            "\ne1",
            ": e ",
        ),
    ),
    _complaint,
)
