"""Reads JUnit XML in the dialects of pytest, Bazel, GoogleTest, CTest, Catch2, Surefire and our own.

junitparser reads the suites and cases. What it would take for a pass is checked here: a `status` with no
child, a suite's own failure, a case with no name, and CTest's skips. The headers' totals are often wrong.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import junitparser
from junitparser import Attr, Properties, SystemErr, SystemOut, TestCase, TestSuite

from rocm_ci.errors import UsageError
from rocm_ci.journal.imported import ImportedTest, read_bounded, seconds_from
from rocm_ci.journal.records import FAILURES, Attempt, Failure, Outcome
from rocm_ci.journal.writer import FAILURE_MESSAGE_LIMIT
from rocm_ci.terms import THROWN_IN_SET_UP
from rocm_ci.text import clip, decode_leniently, one_line, printable

DEPTH_LIMIT = 100
ELEMENT_LIMIT = 2_000_000

_REFERENCE = re.compile(r"&#(?:[xX]([0-9a-fA-F]{1,6})|([0-9]{1,7}));")
_BARE_AMPERSAND = re.compile(
    r"(<!\[CDATA\[.*?(?:\]\]>|\Z))|&(?!(?:amp|lt|gt|quot|apos|#[0-9]+|#x[0-9a-fA-F]+);)", re.DOTALL
)


def _read_xml(path: Path) -> Element:
    text = decode_leniently(read_bounded(path)).rstrip("\0\x1a").lstrip("\ufeff")
    text = printable(_REFERENCE.sub(_unless_allowed, text))
    if not (body := text.lstrip()):
        raise UsageError(f"{path} is empty: whatever wrote it probably died first.")
    try:
        return _Builder(path).parse(_BARE_AMPERSAND.sub(lambda found: found[1] or "&amp;", body))
    except expat.ExpatError as error:
        line = error.lineno + text.count("\n", 0, len(text) - len(body))
        why = expat.ErrorString(error.code).removeprefix("not well-formed (").removesuffix(")")
        raise UsageError(
            f"{path}:{line}: not well-formed XML ({why}). If it is cut off, whatever wrote it died first."
        ) from error


def _unless_allowed(reference: re.Match[str]) -> str:
    """Resolves a reference to a character that XML forbids even so, for `printable` to deal with."""
    number = int(reference[1], 16) if reference[1] else int(reference[2])
    character = chr(number) if number <= sys.maxunicode else "\ufffd"
    allowed = character == "\r" or (character != "\ufffd" and printable(character) == character)
    return reference[0].lower() if allowed else character


class _Builder:
    """Parses XML within our limits, and drops the prefixes of namespaces."""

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
_IN_SET_UP = re.compile(rf"\A(?:failed on setup with|test setup failure)|{THROWN_IN_SET_UP}")
_SHARED_OUTPUT_LIMIT = 4 * 2**20  # For all the cases that quote their suite's output, together.


class NotJunitError(UsageError):
    """The file is XML of another kind."""


class _Result(junitparser.Failure):
    """A failure, an error, a skip or an earlier attempt."""

    file, line = Attr(), Attr()

    @property
    def tag(self) -> str:
        return str(self._elem.tag)

    @property
    def texts(self) -> tuple[str, str]:
        """Its message, and all the text within it."""
        return (self.message or "").strip(), "".join(self._elem.itertext()).strip()


class _Case(TestCase):
    status, file, line = Attr(), Attr(), Attr()
    time = Attr()  # junitparser's own raises on a time that is no number.

    def results(self, *tags: str) -> list[_Result]:
        return [_Result.fromelem(child) for child in self._elem if child.tag in tags]


def read_junit(path: Path) -> list[ImportedTest]:
    root = _read_xml(path)
    if root.tag not in _SUITES:
        raise NotJunitError(f"{path} is not JUnit: its root is <{one_line(root.tag, 60)}>, not <testsuites>.")
    return list(_suite_cases(root, root.get("name") == "pytest tests"))


def _suite_cases(element: Element, from_pytest: bool) -> Iterator[ImportedTest]:
    suite, set_up = TestSuite.fromelem(element), _Case.fromelem(element)
    from_pytest = from_pytest or suite.name == "pytest" or tuple(element.attrib) == _PYTEST_ATTRIBUTES
    cases = [_imported(case, suite, from_pytest) for case in suite.iterchildren(_Case)]
    if element.tag in _SUITES and set_up.results("error", "failure"):
        cases.append(_imported(set_up, suite, from_pytest))
        own = cases[-1].attempts[-1][0]
        own.phase, own.never_ran = "unfinished", True
    _lend_output(suite, cases)
    yield from _join_reruns(cases) if from_pytest else cases
    for child in element:  # junitparser would miss the cases within an element that it does not know.
        if child.tag in _SUITES or child.find(".//testcase") is not None:
            yield from _suite_cases(child, from_pytest)


def _imported(case: _Case, suite: TestSuite, from_pytest: bool) -> ImportedTest:
    outcome, results = _outcome(case)
    details = [_detail(result) for result in results]
    attempt = Attempt(
        outcome,
        seconds_from(case.time),
        message=one_line(next(filter(None, map(_message, results)), ""), FAILURE_MESSAGE_LIMIT),
        location=next(filter(None, map(_location, results)), None) if outcome in FAILURES else None,
        properties=tuple(
            (item.name or "", item.value or item._elem.text or "")
            for group in case.iterchildren(Properties)
            for item in group
        ),
    )
    attempt.never_ran = outcome in FAILURES and (not case.name or _failed_in_set_up(results))
    if not case.name:
        attempt.phase = "unfinished"
        if outcome not in FAILURES:
            attempt.outcome = outcome = "error"
            attempt.message = "A case with no name marks a run that was interrupted."
    elif attempt.message == "collection failure":
        attempt.phase = "import"
    if outcome in FAILURES and not results:
        attempt.message = attempt.message or f"Its status is {one_line(case.status or '', 60)}."
    attempts = [
        (Attempt(_EARLIER_ATTEMPTS[result.tag], message=one_line(_message(result))), _detail(result))
        for result in case.results(*_EARLIER_ATTEMPTS)
    ]
    attempts.append((attempt, _with_output("\n\n".join(details), case) if outcome in FAILURES else ""))
    path, line = _location(case) or (case.file, None)
    if from_pytest and line is not None:
        line += 1  # pytest counts from 0.
    test = ImportedTest(_id(case, suite), attempts, path, line)
    if outcome in FAILURES and len(results) > 1:
        outcomes: list[Outcome] = [outcome if result.tag == "error" else "failed" for result in results]
        test.failures = list(zip(map(Failure, outcomes, map(_message, results)), details, strict=True))
    return test


def _failed_in_set_up(results: list[_Result]) -> bool:
    """Whether the first result says so. CTest writes a test that it could not start as a skip."""
    return any(one.tag == "skipped" or _IN_SET_UP.search(one.texts[0]) for one in results[:1])


def _outcome(case: _Case) -> tuple[Outcome, list[_Result]]:
    """The outcome, and the children that tell of it."""
    errors, failures, skips = map(case.results, ("error", "failure", "skipped"))
    status = (case.status or "").strip().lower()
    reason = (skips and skips[0].message) or ""
    if errors:
        return _OUR_ERROR_TYPES.get(errors[0].type, "error"), errors + failures
    if failures:
        return ("xfailed" if "!mayfail" in reason else "failed"), failures
    if skips:
        # CTest also calls it skipped when the program, a file or a fixture is missing.
        broken = status == "notrun" and reason and not reason.startswith(("SKIP_", "Disabled"))
        return ("error" if broken else "skipped"), skips
    return _BY_STATUS.get(status, "error"), []


def _id(case: _Case, suite: TestSuite) -> str:
    name, classname, file = case.name or suite.name or "unnamed", case.classname or "", case.file or ""
    module = file.removesuffix(".py").replace("/", ".")
    if file.endswith(".py") and f"{classname}.".startswith(f"{module}."):
        return "::".join(filter(None, [file, *classname[len(module) :].split("."), name]))
    return f"{classname}::{name}" if classname and classname != name else name


def _message(result: _Result) -> str:
    message = next(filter(None, result.texts), "")
    # Old versions of pytest put the whole traceback here.
    return next((line[1:] for line in message.splitlines() if line.startswith("E   ")), message)


def _detail(result: _Result) -> str:
    message, text = result.texts
    return text if message.partition("\n")[0] in text else f"{message}\n{text}".strip()


def _location(place: _Case | _Result) -> tuple[str, int] | None:
    line = (place.line or "").strip()
    return (place.file, int(line)) if place.file and line.isdecimal() and len(line) < 10 else None


def _with_output(text: str, owner: TestCase | TestSuite) -> str:
    for kind, stream in ((SystemOut, "stdout"), (SystemErr, "stderr")):
        if output := "\n".join(child.text or "" for child in owner.iterchildren(kind)).strip():
            # A one-line verdict, as CTest's and Bazel's are, leaves the failure's own text to the output.
            text += f"\n----- Captured {stream} -----\n{output}" if "\n" in text.strip() else f"\n{output}"
    return text.strip()


def _lend_output(suite: TestSuite, cases: list[ImportedTest]) -> None:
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
