"""Reads the failures that take one line: a runner's summary, a library's status code, and any complaint."""

import re

from rocm_ci.events.event import Event, Grammar, Log, Weight
from rocm_ci.events.masks import without_temporary_files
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
_LIMIT = re.compile(r"\+{3,} Timeout|Timeout \(\d+:|-- Test timed out at")
_STATUS = re.compile(
    r"""\b(?:[A-Z][A-Z0-9]+_(?:STATUS|ERROR)_(?!SUCCESS)[A-Z_]+ | [a-z]+_status_(?!success)[a-z_]+
    | [a-z]+(?:Status|Error)(?!Success|String|Name)[A-Z]\w+
    | (?:failed\ with|returned)\ (?:status|code|error))""",
    re.VERBOSE,
)
# The patterns below are for a line in lower case.
_COUNTED = re.compile(
    r"""\b\d+\ (?:(?:out\ )?of\ \d+\ )?(?:\w+\ )?(?:failed|failures?|errors?)\b
    | tests\ failed: | errors\ while\ running | ^failed\ \( | ===\ (?:failures|errors)
    | not\ remade | recipe\ for\ target | build\ stopped""",
    re.VERBOSE,
)
_TALLY = re.compile(r"\bfail(?:ed|ures|s)?(?: tests)? ?[:=(] ?(\d{1,9})\b(?!\.)")
_ERRORS = re.compile(r"\berrors ?[:=] ?(\d{1,9})\b")  # Some tallies count them apart.
_EXIT = re.compile(r"\bexit(?:ed)? (?:with )?(?:error )?(?:code|status)|^the (?:case|test) failed\.$")
_COMPLAINT = re.compile(
    r"""(?<![a-z0-9./-])(?:error | fatal | fail(?:ed|ure|s)? | mismatch\w* | incorrect | wrong | exceed\w*
    | cannot | can't | could\ not | unable | not\ (?:found|equal|close|match|supported) | no\ such | denied
    | undefined | invalid | unsupported | timed\ out | timeout\ (?:after|of|waiting) | out\ of\ memory
    | oom.?kill\w* | segmentation | segfault | aborted | signal\ \d+ | sig(?:segv|abrt|bus)
    )(?![\w/-]|\.\w) | \d\ ?!=\ ?-?\d | ^e\d{4}\  | \be\ \S+:\d+\]""",
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"""^[\W\d]*(?:info|debug|warn|note|[iw]\d{4}|[iw]\ \S+:\d+\])(?![a-z])  # A logger's level.
    | warning\b | \ (?:info2?|warn|debug)\b[ :\]] | this\ is\ not\ a\ failure
    | \[\ *(?:run|ok|passed|skipped|-+|=+)\ *\] | \b(?:passed|pass|ok)\W*$  # A test's name may have any word.
    | ^(?:---|___|\+\ |\$\ |\#\ ?run|traceback|@|def\ |\#\d+\ +0x|the\ above\ exception)  # Source or a stack.
    | (?<![\d.])\b(?:0|no)\ (?:tests\ )?(?:fail|error|mismatch) | (?:errors?|fail\w*)[ :=]+0(?![\d.])""",
    re.VERBOSE,
)
_COMPLAINT_WORDS = (
    "error|fatal|fail|mismatch|incorrect|wrong|exceed|can't|not |unable|no such|denied|undefined|invalid"
    "|unsupported|timed out|timeout|of memory|oom|seg|abort|sig|!=|status|exit|\ne0|\ne1|: e "
)
_LOGGER = re.compile(
    r"[\W\d]*(?:[EF]\d{4,8} [\d:. ]+\S+:\d+\]|[EF] \S+:\d+\]"
    r"|(?:ERROR|CRITICAL|FATAL)\b[\s\d:.,\]-]*(?:\[\S+\]|\S+:\d+)?"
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
    event.exact = (without_temporary_files(name), how.lower())
    event.signature = named("timeout") if how.lower() == "timeout" else death_in(how)
    event.weight = Weight.ENDING if event.signature else Weight.SUMMARY
    if " - " not in text[found.end() :]:  # There pytest gives the exception, which is another event.
        log.take(line, line)
    return event


def _complaint(log: Log, line: int) -> Event | None:
    text = log[line].strip()
    if _LIMIT.match(text):
        return Event(line, text, Weight.ENDING, named("timeout"))
    lower = text.lower()
    status = ("status" in lower or "error" in lower or " code" in lower) and _STATUS.search(text)
    tally = _TALLY.search(lower)
    counted = tally or (("fail" in lower or "error" in lower) and _COUNTED.search(lower))
    exits = "exit" in lower or lower.startswith("the ")
    if not (status or counted or _COMPLAINT.search(lower) or (exits and _EXIT.search(lower))):
        return None
    if _HARMLESS.search(lower) and not (counted and re.search(r"[1-9]\d* failed|failed\W+[1-9]", lower)):
        return None
    logger = _LOGGER.match(text)
    message = text[logger.end() :].lstrip(": ") if logger and text[logger.end() :] else text
    if signature := death_in(text):
        return Event(line, message, Weight.ENDING, signature)
    if exits and _EXIT.search(lower) and not topic_of(text):
        return Event(line, text, Weight.EXIT, exact=codes_in(text))
    event = Event(line, text if text.startswith("MIOpen") else message, Weight.COMPLAINT, logged=bool(logger))
    classified(event, asserted=True).note = message
    if counted and not event.signature:
        event.weight, event.words, event.exact = Weight.SUMMARY, "a count of failures", ()
        event.count = max(int(tally[1]), 1) if tally else how_many(text)
        event.count += sum(map(int, _ERRORS.findall(lower)))
    elif event.weight is not Weight.ENDING and (status or event.signature):
        event.weight = Weight.REPORT
    return event


SUMMARY = Grammar(("fail", "error", "timeout", "***", " - ", "unresolved"), _summary)
COMPLAINT = Grammar(tuple(_COMPLAINT_WORDS.split("|")), _complaint)
