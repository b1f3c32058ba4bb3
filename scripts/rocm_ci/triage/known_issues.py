"""Matches faults against the known issues, of which the first that matches wins."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from rocm_ci.config.rules import Condition, leaves
from rocm_ci.results.model import Execution
from rocm_ci.results.names import covering, plain_label, wildcard
from rocm_ci.triage.evidence import Evidence, composed
from rocm_ci.triage.patterns import Pattern, TooSlowError

# Gets the evidence, and the text to search: a file's, or None for the log.
_Check = Callable[[Evidence, str | None], bool]
_Search = Callable[[str], int]


@dataclass
class Rule:
    name: str
    issue: str | None
    action: str  # report, tolerate or skip.
    when: Condition
    check: _Check
    fault: str | None = None  # Why it was switched off.

    @cached_property
    def test_names(self) -> list[str]:
        return [name for key, names in leaves(self.when) if key == "test" for name in names]

    def tolerates(self, evidence: Evidence) -> bool:
        """Whether it tolerates a fault that it fits. `test` must name what stands for tests not run."""
        stands_in = evidence.test.stands_in(evidence.attempt)
        return self.action == "tolerate" and (not stands_in or _check(_naming(self.when))(evidence, None))

    def position(self, log: str) -> int | None:
        """Where in the log the first of its texts stands."""
        for key, value in leaves(self.when):
            key, value = next(iter(value.items())) if key == "message" else (key, value)
            with suppress(TooSlowError):
                if key in ("text", "pattern", "line") and (found := _search({key: value})(log)) >= 0:
                    return found
        return None

    def by_name(self, test_id: str, job: Execution) -> bool | None:
        """Whether it matches, judged by id, mode and architecture alone. None: that depends on more."""
        return _by_name(self.when, test_id, job)


class Rulebook:
    def __init__(self, rules: Iterable[dict[str, Any]]) -> None:
        self.rules = [_rule(rule) for rule in rules]
        self._skipping = [rule for rule in self.rules if rule.action == "skip"]

    def first_match(self, evidence: Evidence) -> tuple[Rule | None, bool]:
        """The first rule that fits, and whether it tolerates. One that may not gives way to one that may."""
        refused = None
        for rule in self.rules:
            try:
                if rule.fault or not rule.check(evidence, None):
                    continue
                if rule.tolerates(evidence):
                    return rule, True
                if rule.action != "tolerate":
                    return refused or rule, False
                refused = refused or rule
            except TooSlowError as error:
                rule.fault = (
                    f"its pattern `{error}` takes too long. Avoid repeats within repeats, as in (a+)+"
                )
            except LookupError:
                continue  # Even under `not`, a file that could not be read proves nothing.
        return refused, False

    def skipping(self, test_id: str, job: Execution) -> Rule | None:
        """The rule that skips this test: the first that fits it by name, if that one skips."""
        if not any(rule.by_name(test_id, job) for rule in self._skipping):
            return None
        first = next(rule for rule in self.rules if rule.by_name(test_id, job))
        return first if first.action == "skip" else None

    def naming(self, action: str) -> Callable[[str], object] | None:
        """A quick first sieve for the ids that rules with this action may name. None if there are none."""
        names = [name for rule in self.rules if rule.action == action for name in rule.test_names]
        parts = {re.escape(max(plain_label(name).removeprefix("./").split("*"), key=len)) for name in names}
        return re.compile("|".join(parts)).search if parts else None


def _rule(data: dict[str, Any]) -> Rule:
    """Reads a stored rule. One that is damaged, or a newer rocm-ci's, matches nothing."""
    name, issue = str(data.get("name")), data.get("issue")
    try:
        return Rule(
            name, str(issue) if issue else None, str(data["action"]), data["when"], _check(data["when"])
        )
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError, re.error):
        return Rule(
            name, None, "report", {"any": []}, lambda *_: False, "the journal's record of it is damaged"
        )


def _check(condition: Condition) -> _Check:
    ((key, value),) = condition.items()
    if key in ("all", "any"):
        checks, combine = [_check(part) for part in value], all if key == "all" else any
        return lambda evidence, text: combine(check(evidence, text) for check in checks)
    if key == "not":
        inner = _check(value)
        return lambda evidence, text: not inner(evidence, text)
    if key == "file":
        return _file_check(
            _string(value["name"]), value["decoder"] and _string(value["decoder"]), value["when"]
        )
    if key in ("text", "pattern", "line"):
        search = _search(condition)
        return lambda evidence, text: search(evidence.text if text is None else text) >= 0
    if key == "message":
        in_message = _search(value)
        return lambda evidence, _: in_message(evidence.message) >= 0
    names = [_string(name) for name in value]
    if key == "outcome":
        return lambda evidence, _: evidence.outcome in names
    if key in ("test", "mode", "arch"):
        return lambda evidence, _: _is_named(key, names, evidence.test.id, evidence.test.job.first)
    raise ValueError(key)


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


def _file_check(name: str, decoder: str | None, when: Condition) -> _Check:
    inner = _check(when)

    def check(evidence: Evidence, _: str | None) -> bool:
        text = evidence.file_text(name, decoder)
        return text is not None and inner(evidence, text)

    return check


def _search(condition: Condition) -> _Search:
    ((key, value),) = condition.items()
    if key == "line":
        # Plain text leads the search, being the quickest to find.
        leader, *others = [_search(part) for part in sorted(value, key=lambda part: "text" not in part)]
        return lambda text: _line_with(text, leader, others)
    wanted = composed(_string(value))
    return Pattern(wanted).search if key == "pattern" else lambda text: text.find(wanted)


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


def _is_named(key: str, names: list[str], test_id: str, job: Execution) -> bool:
    if key != "test":
        actual = job.id.mode if key == "mode" else job.arch
        return actual is not None and any(wildcard(name)(actual) for name in names)
    return _covering(job.directory, *names)(test_id)


@cache
def _covering(directory: str, *names: str) -> Callable[[str], bool]:
    return covering(names, wildcards=True, directory=directory)


def _by_name(condition: Condition, test_id: str, job: Execution) -> bool | None:
    ((key, value),) = condition.items()
    if key in ("all", "any"):
        answers, deciding = [_by_name(part, test_id, job) for part in value], key == "any"
        return deciding if deciding in answers else None if None in answers else not deciding
    if key == "not":
        answer = _by_name(value, test_id, job)
        return None if answer is None else not answer
    return _is_named(key, value, test_id, job) if key in ("test", "mode", "arch") else None
