"""Matches failures against the known issues, of which the first that matches wins."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial

from rocm_ci.causes.evidence import Evidence, composed
from rocm_ci.config.rules import leaves
from rocm_ci.journal.model import Job, TestResult
from rocm_ci.journal.names import covering, plain_label, wildcard
from rocm_ci.journal.records import Execution, ListedTest
from rocm_ci.plan import Condition, KnownIssue

# The CPU seconds that the users' regular expressions may take, so that none can hang a report.
SEARCH_SECONDS = 1.0
PATTERN_SECONDS = 20.0
ALL_PATTERNS_SECONDS = 60.0
# Rules are written for `re`. `regex` would read `{d}` as a fuzzy match, and `[[:alpha:]]` as a class.
_NOT_SPECIAL = re.compile(r"(\\N\{[^}]*\}|\\.)|\{(?!\d*,?\d*\})|(?<=\[):", re.DOTALL)

# Gets the evidence, and the text to search: a file's, or None for the log.
_Check = Callable[[Evidence, str | None], bool]
_Search = Callable[[str], int]
_Named = TestResult | ListedTest


class _NoSizeError(LookupError):
    """A failure's error is NaN, infinite or not given, so it is neither within a bound nor beyond it."""


class _Pattern:
    """A user's regular expression. It raises `TimeoutError` when it, or all of its book, has had its time."""

    def __init__(self, source: str, book: "Rulebook") -> None:
        import regex  # Slow to import, and few rules need it.

        self._source, self._book, self._seconds_left = source, book, PATTERN_SECONDS
        # A leading `.*` changes no answer, but makes the search quadratic in the length of a line.
        source = re.sub(r"^\.\*\??(?![*+?{])", "", source)
        try:
            self._regex = regex.compile(
                _NOT_SPECIAL.sub(lambda it: it[1] or f"\\{it[0]}", source), re.MULTILINE
            )
        except regex.error as error:
            raise ValueError(source) from error

    def search(self, text: str) -> int:
        """The position of the first match, or -1."""
        began = time.process_time()
        try:
            seconds = min(SEARCH_SECONDS, self._seconds_left, self._book.seconds_left)
            found = self._regex.search(text, timeout=max(seconds, 0))
        except TimeoutError:
            raise TimeoutError(self._source) from None
        finally:
            self._seconds_left -= (spent := time.process_time() - began)
            self._book.seconds_left -= spent
        return found.start() if found else -1


class Rule:
    """One known issue, ready to match. One whose record is damaged, or a newer rocm-ci's, matches nothing."""

    def __init__(self, written: KnownIssue, number: int, book: "Rulebook") -> None:
        self.written, self.number, self._book = written, number, book
        self.name, self.action, self._when = written.name, written.action, written.when
        self.error: str | None = None  # Why it was switched off.
        try:
            self.check = _check(self._when, book)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
            self.action, self._when = "report", {"any": []}
            self.error = "the journal's record of it is damaged"
        self.test_names = [name for key, names in leaves(self._when) if key == "test" for name in names]

    def tolerates(self, evidence: Evidence) -> bool:
        """Whether it tolerates a failure that it fits. `test` must name one that hides other tests."""
        hides = evidence.test.hides_tests(evidence.attempt)
        return self.action == "tolerate" and (
            not hides or _check(_naming(self._when), self._book)(evidence, None)
        )

    def position(self, log: str) -> int | None:
        """Where in the log the first of its texts stands."""
        for key, value in () if self.error else leaves(self._when):
            key, value = next(iter(value.items())) if key == "message" else (key, value)
            with suppress(TimeoutError):
                if (
                    key in ("text", "pattern", "line")
                    and (found := _search({key: value}, self._book)(log)) >= 0
                ):
                    return found
        return None

    def by_name(self, test: _Named, job: Execution) -> bool | None:
        """Whether it matches, judged by id, mode and architecture alone. None: that depends on more."""
        return _by_name(self._when, test, job)


class Rulebook:
    """The known issues of one job."""

    def __init__(self, rules: Iterable[KnownIssue]) -> None:
        self.seconds_left = ALL_PATTERNS_SECONDS
        self.rules = [Rule(rule, number, self) for number, rule in enumerate(rules)]
        self._skipping = [rule for rule in self.rules if rule.action == "skip"]

    def first_match(self, evidence: Evidence) -> tuple[Rule | None, bool]:
        """The first rule that fits, and whether it tolerates. One that may not gives way to one that may."""
        refused = None
        for rule in self.rules:
            try:
                if rule.error or not rule.check(evidence, None):
                    continue
                if rule.tolerates(evidence):
                    return rule, True
                if rule.action != "tolerate":
                    return refused or rule, False
                refused = refused or rule
            except TimeoutError as error:
                rule.error = (
                    f"its pattern `{error}` takes too long. Avoid repeats within repeats, as in (a+)+"
                )
            except LookupError:
                continue  # Even under `not`, a file or a size that could not be read proves nothing.
        return refused, False

    def skipping(self, test: _Named, job: Execution) -> Rule | None:
        """The rule that skips this test: the first that fits it by name, if that one skips."""
        if not any(rule.by_name(test, job) for rule in self._skipping):
            return None
        first = next(rule for rule in self.rules if rule.by_name(test, job))
        return first if first.action == "skip" else None

    def naming(self, action: str) -> Callable[[str], object] | None:
        """A quick first sieve for the ids that rules with this action may name. None if there are none."""
        names = [name for rule in self.rules if rule.action == action for name in rule.test_names]
        parts = {re.escape(max(plain_label(name).removeprefix("./").split("*"), key=len)) for name in names}
        return re.compile("|".join(parts)).search if parts else None


def rulebooks(jobs: Sequence[Job]) -> dict[Job, Rulebook]:
    """Each job's known issues, which are those of its last execution. Jobs with equal rules share a book."""
    rules = {job: job.executions[-1].rules for job in jobs}
    books = {key: Rulebook(own) for key, own in {repr(own): own for own in rules.values()}.items()}
    return {job: books[repr(own)] for job, own in rules.items()}


def _check(condition: Condition, book: Rulebook) -> _Check:
    ((key, value),) = condition.items()
    if key in ("all", "any"):
        checks = [_check(part, book) for part in value]
        if key == "any":
            return partial(_any_holds, checks)
        return lambda evidence, text: all(check(evidence, text) for check in checks)
    if key == "max-error":
        return partial(_is_within, {kind: float(bound) for kind, bound in value.items()})
    if key == "not":
        inner = _check(value, book)
        return lambda evidence, text: not inner(evidence, text)
    if key == "file":
        return _file_check(
            _string(value["name"]),
            value["decoder"] and _string(value["decoder"]),
            _check(value["when"], book),
        )
    if key in ("text", "pattern", "line"):
        search = _search(condition, book)
        return lambda evidence, text: search(evidence.text if text is None else text) >= 0
    if key == "message":
        in_message = _search(value, book)
        return lambda evidence, _: in_message(evidence.message) >= 0
    names = [_string(name) for name in value]
    if key == "outcome":
        return lambda evidence, _: evidence.outcome in names
    if key in ("test", "mode", "arch"):
        return lambda evidence, _: _is_named(key, names, evidence.test, evidence.test.job.first)
    raise ValueError(key)


def _any_holds(checks: list[_Check], evidence: Evidence, text: str | None) -> bool:
    undecided = None
    for check in checks:
        try:
            if check(evidence, text):
                return True
        except _NoSizeError as error:
            undecided = error
    if undecided:
        raise undecided
    return False


def _is_within(bounds: dict[str, float], evidence: Evidence, _: str | None) -> bool:
    if not bounds or bounds.keys() - evidence.error_sizes.keys():
        raise _NoSizeError
    return all(evidence.error_sizes[kind] <= bound for kind, bound in bounds.items())


def _naming(condition: Condition) -> Condition:
    """Given that a condition holds, the one for its holding through a `test` that names the test."""
    ((key, value),) = condition.items()
    if key == "all":
        return {"any": list(map(_naming, value))}
    if key == "any":
        return {"any": [{"all": [part, _naming(part)]} for part in value]}
    return condition if key == "test" else {"any": []}


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def _file_check(name: str, decoder: str | None, inner: _Check) -> _Check:
    def check(evidence: Evidence, _: str | None) -> bool:
        text = evidence.file_text(name, decoder)
        return text is not None and inner(evidence, text)

    return check


def _search(condition: Condition, book: Rulebook) -> _Search:
    ((key, value),) = condition.items()
    if key == "line":
        # Plain text leads the search, being the quickest to find.
        leader, *others = [_search(part, book) for part in sorted(value, key=lambda part: "text" not in part)]
        return lambda text: _line_with(text, leader, others)
    wanted = composed(_string(value))
    return _Pattern(wanted, book).search if key == "pattern" else lambda text: text.find(wanted)


def _line_with(text: str, leader: _Search, others: list[_Search]) -> int:
    first = leader(text)
    if first < 0:
        return -1
    position = text.rfind("\n", 0, first) + 1
    for line in text[position:].split("\n"):
        if leader(line) >= 0 and all(search(line) >= 0 for search in others):
            return position
        position += len(line) + 1
    return -1


def _is_named(key: str, names: list[str], test: _Named, job: Execution) -> bool:
    if key != "test":
        actual = job.id.mode if key == "mode" else job.arch
        return actual is not None and any(wildcard(name)(actual) for name in names)
    is_its_function = any(test.function == name.removeprefix("./") for name in names if test.function)
    return is_its_function or _covering(*names)(test.id)


@cache
def _covering(*names: str) -> Callable[[str], bool]:
    return covering(names, wildcards=True)


def _by_name(condition: Condition, test: _Named, job: Execution) -> bool | None:
    ((key, value),) = condition.items()
    if key in ("all", "any"):
        answers, deciding = [_by_name(part, test, job) for part in value], key == "any"
        return deciding if deciding in answers else None if None in answers else not deciding
    if key == "not":
        answer = _by_name(value, test, job)
        return None if answer is None else not answer
    return _is_named(key, value, test, job) if key in ("test", "mode", "arch") else None
