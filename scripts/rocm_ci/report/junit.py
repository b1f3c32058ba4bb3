"""Writes JUnit XML that is always valid: one case for each test, and one for each red problem."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from html import escape
from pathlib import Path

from rocm_ci.causes.evidence import stored_text
from rocm_ci.journal.model import Problem, TestResult, current_attempts
from rocm_ci.journal.names import junit_names
from rocm_ci.journal.records import FAILURES, Attempt
from rocm_ci.report.model import Report
from rocm_ci.text import clip, printable

LOGS_BUDGET = 16 * 2**20
LOG_LIMIT = 64 * 1024
SHORTEST_LOG = 400

_NOT_RUN = Attempt("not-run")
_SKIPS = {"skipped": "pytest.skip", "xfailed": "pytest.xfail"}


def write_junit(report: Report, path: Path, only: Sequence[TestResult] | None = None) -> None:
    """Writes the results, or `only` some, as JUnit. The warnings become properties of every suite."""
    tests, notes = (report.tests, report.warning_lines) if only is None else (only, [])
    suites: dict[str, list[TestResult]] = defaultdict(list)
    for test in tests:
        suites[f"{test.job.id.mode}/{test.stage}"].append(test)
    # Tests that were not run already tell of the interruption that kept them from it.
    cut_short = {id(test.job) for test in tests if test.outcome == "not-run"}
    problems = [p for p in report.problems if p.red and not (p.interruption and id(p.job) in cut_short)]
    logs = sum(attempt.outcome in FAILURES for test in tests for attempt in test.attempts)
    writer = _Writer(report, min(max(LOGS_BUDGET // (logs + len(problems) + 1), SHORTEST_LOG), LOG_LIMIT))
    properties = _properties(("rocm-ci", note) for note in notes)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.write('<?xml version="1.0" encoding="utf-8"?>\n')
        file.write(f'<testsuites name="rocm-ci" {_counts(report, tests, len(problems), skips=False)}>\n')
        for name, members in suites.items():
            file.write(f'<testsuite name="{_attribute(name)}" {_counts(report, members)}>{properties}\n')
            file.writelines(map(writer.case, members))
            file.write("</testsuite>\n")
        if problems:
            file.write(f'<testsuite name="problems" {_counts(report, [], len(problems))}>{properties}\n')
            file.writelines(map(writer.problem, problems))
            file.write("</testsuite>\n")
        file.write("</testsuites>\n")


def _text(text: str) -> str:
    """Escapes printable text for XML."""
    return escape(text, quote=False)


def _attribute(text: str) -> str:
    if text.isprintable():
        return _text(text).replace('"', "&quot;")
    return _text(printable(text)).replace('"', "&quot;").replace("\n", "&#10;").replace("\t", "&#9;")


def _properties(pairs: Iterable[tuple[str, str]]) -> str:
    items = "".join(
        f'<property name="{_attribute(name)}" value="{_attribute(value)}"/>' for name, value in pairs
    )
    return f"<properties>{items}</properties>" if items else ""


def _counts(report: Report, tests: Sequence[TestResult], problems: int = 0, skips: bool = True) -> str:
    outcomes = Counter(test.outcome for test in tests)
    red_flakes = (
        sum(test in report.dispositions for test in tests if test.outcome == "flaky")
        if outcomes["flaky"]
        else 0
    )
    errors = outcomes["error"] + outcomes["crashed"] + outcomes["timeout"] + outcomes["not-run"] + problems
    seconds = sum(test.attempts[-1].seconds for test in tests if test.attempts)
    skipped = f' skipped="{outcomes["skipped"] + outcomes["xfailed"]}"' if skips else ""
    failures = outcomes["failed"] + red_flakes
    size = len(tests) + problems
    return f'tests="{size}" failures="{failures}" errors="{errors}"{skipped} time="{seconds:.3f}"'


_class_attribute = lru_cache(maxsize=64)(_attribute)


def _case_start(classname: str, name: str, seconds: float) -> str:
    return (
        f'<testcase classname="{_class_attribute(classname)}" name="{_attribute(name)}" time="{seconds:.3f}"'
    )


class _Writer:
    def __init__(self, report: Report, log_limit: int) -> None:
        self._report = report
        self._log_limit = log_limit

    def case(self, test: TestResult) -> str:
        last = test.attempts[-1] if test.attempts else _NOT_RUN
        start = _case_start(*junit_names(test.id), last.seconds)
        if not last.properties:
            if test.outcome == "passed":
                return f"{start}/>\n"
            if test.outcome == "skipped":
                return f"{start}>{self._element('skipped', 'pytest.skip', last.message, '')}</testcase>\n"
        extras = [("rocm-ci.cause", cause)] if (cause := self._report.cause_names.get(test)) else []
        extras += [("rocm-ci.tolerated", "true")] * self._report.is_tolerated(test)
        return (
            f"{start}>{_properties([*last.properties, *extras])}{''.join(self._results(test))}</testcase>\n"
        )

    def problem(self, problem: Problem) -> str:
        where = "/".join(filter(None, [problem.job.id.mode if problem.job else "", problem.stage])) or "run"
        detail = self._element("error", "rocm-ci.problem", problem.message, self._log(problem.log))
        return f"{_case_start('rocm-ci', f'problem in {where}', 0)}>{detail}</testcase>\n"

    def _results(self, test: TestResult) -> Iterator[str]:
        decisive, red = test.decisive or _NOT_RUN, test in self._report.dispositions
        if test.outcome in _SKIPS:
            yield self._element("skipped", _SKIPS[test.outcome], decisive.message, "")
        elif red:
            tag = "failure" if test.outcome in ("failed", "flaky") else "error"
            usual = "The test was not run." if test.outcome == "not-run" else test.outcome
            message = decisive.message or usual
            log = self._log(decisive.log) or printable(message)
            yield self._element(tag, f"rocm-ci.{test.outcome}", message, log)
        prefix = "rerun" if red else "flaky"  # As Surefire writes them.
        for attempt in current_attempts(test.attempts):
            if attempt.outcome in FAILURES and not (red and attempt is decisive):
                tag = prefix + ("Failure" if attempt.outcome == "failed" else "Error")
                log = self._log(attempt.log)
                yield self._element(tag, f"rocm-ci.{attempt.outcome}", attempt.message, log, "stackTrace")

    def _element(self, tag: str, kind: str, message: str, text: str, inner: str = "") -> str:
        body = _text(text)
        body = f"<{inner}>{body}</{inner}>" if inner else body
        return f'<{tag} type="{kind}" message="{_attribute(message)}">{body}</{tag}>'

    def _log(self, relative: str | None) -> str:
        return clip(stored_text(self._report.folder, relative), self._log_limit)
