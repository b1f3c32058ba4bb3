"""Reads JUnit XML in the dialects of pytest, Bazel, GoogleTest, CTest, Catch2, Surefire and our own.

Cases are counted by their elements: the totals in the headers are often wrong.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from rocm_ci.errors import UsageError
from rocm_ci.journal.imported import ImportedTest, read_bounded, seconds_from
from rocm_ci.journal.records import FAILURES, Attempt, Failure, Outcome
from rocm_ci.journal.writer import FAILURE_MESSAGE_LIMIT
from rocm_ci.text import clip, decode_leniently, one_line, printable

DEPTH_LIMIT = 100
ELEMENT_LIMIT = 2_000_000

# .NET declares UTF-16 whatever it writes. A declaration of that which reads as ASCII is false.
_FALSE_DECLARATION = re.compile(rb"(?i)\A\s*<\?xml[^>]{0,100}utf-?(?:16|32)[^>\n]{0,100}>")
_REFERENCE = re.compile(r"&#(?:[xX]([0-9a-fA-F]{1,6})|([0-9]{1,7}));")
_BARE_AMPERSAND = re.compile(
    r"(<!\[CDATA\[.*?(?:\]\]>|\Z))|&(?!(?:amp|lt|gt|quot|apos|#[0-9]+|#x[0-9a-fA-F]+);)", re.DOTALL
)


def read_xml(path: Path) -> Element:
    try:
        text = decode_leniently(_FALSE_DECLARATION.sub(b"", read_bounded(path)))
    except (LookupError, ValueError) as error:
        raise UsageError(f"{path} declares an encoding that is not one of text. Declare UTF-8.") from error
    text = printable(_REFERENCE.sub(_unless_allowed, text.rstrip("\0\x1a").lstrip("\ufeff")))
    if not text or text.isspace():
        raise UsageError(f"{path} is empty: whatever wrote it probably died first.")
    try:
        return _Builder(path).parse(text.lstrip())
    except expat.ExpatError as error:
        with suppress(expat.ExpatError):
            return _Builder(path).parse(_BARE_AMPERSAND.sub(lambda found: found[1] or "&amp;", text.lstrip()))
        line = error.lineno + text.count("\n", 0, len(text) - len(text.lstrip()))
        fault = expat.ErrorString(error.code).removeprefix("not well-formed (").removesuffix(")")
        raise UsageError(
            f"{path}:{line}: not well-formed XML ({fault}). If it is cut off, whatever wrote it died first."
        ) from error


def _unless_allowed(reference: re.Match[str]) -> str:
    """Resolves a reference to a character that XML forbids even so, for `printable` to deal with."""
    number = int(reference[1], 16) if reference[1] else int(reference[2])
    character = chr(number) if number <= sys.maxunicode else "\ufffd"
    allowed = character == "\r" or (character != "\ufffd" and printable(character) == character)
    return reference[0].lower() if allowed else character


class _Builder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tree = TreeBuilder()
        self._depth = 0
        self._elements = 0

    def parse(self, text: str) -> Element:
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = self._doctype
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._tree.data
        parser.Parse(text, True)
        return self._tree.close()

    def _doctype(self, name: str, system: str | None, public: str | None, has_definitions: int) -> None:
        if has_definitions:
            raise UsageError(
                f"{self._path} has a DOCTYPE with definitions. Entities are never expanded: remove it."
            )

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        self._elements += 1
        if self._depth > DEPTH_LIMIT:
            raise UsageError(f"{self._path} nests elements deeper than the limit of {DEPTH_LIMIT}.")
        if self._elements > ELEMENT_LIMIT:
            raise UsageError(f"{self._path} has more than the limit of {ELEMENT_LIMIT:,} elements. Split it.")
        self._tree.start(tag.rpartition(":")[2], attributes)

    def _end(self, tag: str) -> None:
        self._depth -= 1
        self._tree.end(tag.rpartition(":")[2])


_SUITES = ("testsuites", "testsuite")
# `junit_suite_name` can rename pytest's suite, but no other writer has these in this order.
_PYTEST_ATTRIBUTES = ("name", "errors", "failures", "skipped", "tests", "time", "timestamp", "hostname")
_EARLIER_ATTEMPTS: dict[str, Outcome] = {
    "flakyFailure": "failed",
    "flakyError": "error",
    "rerunFailure": "failed",
    "rerunError": "error",
}
_OUR_ERROR_TYPES: dict[str, Outcome] = {
    "rocm-ci.crashed": "crashed",
    "rocm-ci.timeout": "timeout",
    "rocm-ci.not-run": "not-run",
}
_BY_STATUS: dict[str, Outcome] = {
    **dict.fromkeys(("", "run", "executed", "completed", "finished", "done", "0", "true"), "passed"),
    **dict.fromkeys(("pass", "passed", "ok", "success", "successful", "succeeded", "fixed"), "passed"),
    **dict.fromkeys(("pending", "untested"), "skipped"),
    **dict.fromkeys(("disabled", "notrun", "skipped", "skip", "ignored", "suppressed"), "skipped"),
    **dict.fromkeys(("fail", "failed", "failure"), "failed"),
}
_SHARED_OUTPUT_LIMIT = 4 * 2**20  # For all the cases that quote their suite's output, together.


class NotJunitError(UsageError):
    """The file is XML of another kind."""


def read_junit(path: Path) -> list[ImportedTest]:
    root = read_xml(path)
    if root.tag not in _SUITES:
        raise NotJunitError(f"{path} is not JUnit: its root is <{one_line(root.tag, 60)}>, not <testsuites>.")
    return list(_suite_cases(root, root.get("name") == "pytest tests"))


def _suite_cases(suite: Element, from_pytest: bool) -> Iterator[ImportedTest]:
    from_pytest = from_pytest or suite.get("name") == "pytest" or tuple(suite.attrib) == _PYTEST_ATTRIBUTES
    cases = [_case(element, suite, from_pytest) for element in suite.iterfind("testcase")]
    if suite.tag in _SUITES and (suite.find("error") is not None or suite.find("failure") is not None):
        cases.append(_case(suite, suite, from_pytest))  # The suite's own set-up failed.
    _lend_output(suite, cases)
    yield from _join_reruns(cases) if from_pytest else cases
    for child in suite:
        if child.tag in _SUITES or child.find(".//testcase") is not None:
            yield from _suite_cases(child, from_pytest)


def _case(element: Element, suite: Element, from_pytest: bool) -> ImportedTest:
    outcome, results = _outcome(element)
    details = [_detail(result) for result in results]
    attempt = Attempt(
        outcome,
        seconds_from(element.get("time", 0)),
        message=one_line(next(filter(None, map(_message, results)), ""), FAILURE_MESSAGE_LIMIT),
        location=next(filter(None, map(_location, results)), None) if outcome in FAILURES else None,
        properties=tuple(
            (item.get("name", ""), item.get("value", item.text or ""))
            for item in element.iterfind("properties/property")
        ),
    )
    if not element.get("name") and outcome not in FAILURES:
        attempt.outcome = outcome = "error"
        attempt.message = "A case with no name marks a run that was interrupted."
    if outcome in FAILURES and not results:
        attempt.message = attempt.message or f"Its status is {one_line(element.get('status', ''), 60)}."
    if outcome in FAILURES and (element is suite or not element.get("name")):
        attempt.phase = "unfinished"
    elif attempt.message == "collection failure":
        attempt.phase = "import"
    attempts = [
        (Attempt(_EARLIER_ATTEMPTS[child.tag], message=one_line(_message(child))), _detail(child))
        for child in element
        if child.tag in _EARLIER_ATTEMPTS
    ]
    attempts.append((attempt, _with_output("\n\n".join(details), element) if outcome in FAILURES else ""))
    path, line = _location(element) or (element.get("file"), None)
    if from_pytest and line is not None:
        line += 1  # pytest counts from 0.
    case = ImportedTest(_id(element, suite), attempts, path, line)
    if outcome in FAILURES and len(results) > 1:
        outcomes: list[Outcome] = [outcome if result.tag == "error" else "failed" for result in results]
        case.failures = list(zip(map(Failure, outcomes, map(_message, results)), details, strict=True))
    return case


def _outcome(element: Element) -> tuple[Outcome, list[Element]]:
    """The outcome, and the children that tell of it."""
    errors, failures, skips = map(element.findall, ("error", "failure", "skipped"))
    status = element.get("status", "").strip().lower()
    reason = skips[0].get("message", "") if skips else ""
    if errors:
        return _OUR_ERROR_TYPES.get(errors[0].get("type", ""), "error"), errors + failures
    if failures:
        return ("xfailed" if "!mayfail" in reason else "failed"), failures
    if skips:
        # CTest also calls it skipped when the program, a file or a fixture is missing.
        broken = status == "notrun" and reason and not reason.startswith(("SKIP_", "Disabled"))
        return ("error" if broken else "skipped"), skips
    return _BY_STATUS.get(status, "error"), []


def _id(element: Element, suite: Element) -> str:
    name = element.get("name") or suite.get("name") or "unnamed"
    classname = element.get("classname", "")
    file = element.get("file", "")
    module = file.removesuffix(".py").replace("/", ".")
    if file.endswith(".py") and f"{classname}.".startswith(f"{module}."):
        return "::".join(filter(None, [file, *classname[len(module) :].split("."), name]))
    return f"{classname}::{name}" if classname and classname != name else name


def _message(result: Element) -> str:
    message = result.get("message", "").strip() or "".join(result.itertext()).strip()
    # Old versions of pytest put the whole traceback here.
    return next((line[1:] for line in message.splitlines() if line.startswith("E   ")), message)


def _detail(result: Element) -> str:
    message, text = result.get("message", "").strip(), "".join(result.itertext()).strip()
    return text if message.partition("\n")[0] in text else f"{message}\n{text}".strip()


def _location(element: Element) -> tuple[str, int] | None:
    file, line = element.get("file"), element.get("line", "").strip()
    return (file, int(line)) if file and line.isdecimal() and len(line) < 10 else None


def _with_output(text: str, element: Element) -> str:
    for tag, stream in (("system-out", "stdout"), ("system-err", "stderr")):
        if output := "\n".join(child.text or "" for child in element.iterfind(tag)).strip():
            # A one-line verdict, as CTest's and Bazel's are, leaves the failure's own text to the output.
            text += f"\n----- Captured {stream} -----\n{output}" if "\n" in text.strip() else f"\n{output}"
    return text.strip()


def _lend_output(suite: Element, cases: list[ImportedTest]) -> None:
    """Gives terse failures their suite's output: Bazel puts the log there when a program wrote no XML."""
    terse = [case for case in cases if case.outcome in FAILURES and "\n" not in case.attempts[-1][1]]
    if terse and (output := _with_output("", suite)):
        output = clip(output, max(_SHARED_OUTPUT_LIMIT // len(terse), 200))
        for case in terse:
            case.borrow(output, alone=len(cases) == 1)


def _join_reruns(cases: list[ImportedTest]) -> list[ImportedTest]:
    """Joins a test's attempts: pytest-rerunfailures writes each failed one as a case with no result."""
    joined: list[ImportedTest] = []
    undecided: dict[str, ImportedTest] = {}
    for case in cases:
        if earlier := undecided.pop(case.id, None):
            attempt = earlier.attempts[-1][0]
            attempt.outcome, attempt.message = "failed", "It was run again; pytest keeps no details of why."
            earlier.attempts += case.attempts
            earlier.failures = case.failures
        else:
            joined.append(case)
        if case.attempts[-1][0].outcome == "passed":
            undecided[case.id] = earlier or case
    return joined
