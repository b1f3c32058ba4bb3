"""Drafts known-issue rules, for people to paste."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta, timezone
from itertools import groupby

from rocm_ci.causes.error_sizes import ERROR_KINDS, error_sizes
from rocm_ci.causes.evidence import Evidence
from rocm_ci.causes.rule_scope import Siblings, as_written
from rocm_ci.config.rules import MAX_CONDITIONS
from rocm_ci.events.masks import fixed_parts
from rocm_ci.events.reader import signature_of
from rocm_ci.text import one_line

_TELLING = 20  # Characters of fixed text below which a rule asks for a line's numbers too.
_GENERIC = re.compile(r"AssertionError:?|assert\b")
_HEADROOM = 2
_FLAKE_DAYS = 30


def suggest_rule(name: str, failures: Sequence[tuple[Evidence, str]], siblings: Siblings) -> str:
    """Drafts a rule for these failures and no other, by their tests and the line that decided for each."""
    failures = [(evidence, _telling_line(evidence.text, line)) for evidence, line in failures]
    lines = dict.fromkeys(
        line if _printable_parts(line) and line in evidence.text else _first_words(evidence.text)
        for evidence, line in failures
    )
    wordings = _wordings(lines)
    # Where the text is in the message, a test that merely prints it is another failure.
    in_message = all(
        any(parts and all(part in evidence.message for part in parts) for parts in wordings)
        for evidence, _ in failures
    )
    conditions = [_condition(parts, in_message) for parts in wordings]
    scopes = _scopes([evidence for evidence, _ in failures], siblings)
    body = _one_of([[one] for one in conditions])
    if conditions[1:] and scopes[1:]:  # A mapping has room for one `any`.
        body = ["all:", *_item(body)]
    outcomes = ", ".join(sorted({evidence.outcome for evidence, _ in failures}))
    body += [*_one_of(scopes), f"outcome: [{outcomes}]"]
    if sum(line.count('", "') + 2 for line in body) > MAX_CONDITIONS:
        body.append(f"# A file may have {MAX_CONDITIONS:,} conditions. Join these tests with `*`.")
    return "\n".join([f"- name: {_quoted(name)}", *(f"  {line}" for line in body)])


def _scopes(failures: Sequence[Evidence], siblings: Siblings) -> list[list[str]]:
    """The conditions on names, modes and the error's size, for each set of tests that can share them."""
    cause = {evidence.test for evidence in failures}
    groups = defaultdict(list)
    for evidence in failures:
        test_id, sizes = evidence.test.id, evidence.error_sizes
        groups[siblings.modes(test_id, cause), tuple(sizes)].append((test_id, sizes))
    scopes = []
    for (modes, _), members in sorted(groups.items()):
        names, others = siblings.names({test_id for test_id, _ in members})
        scopes.append(
            [
                f"test: {_listed(names)}",
                *([f"not: {{test: {_listed(others)}}}"] if others else []),
                *([f"mode: {_listed(modes)}"] if modes else []),
                *_bound([sizes for _, sizes in members]),
            ]
        )
    return scopes


def _bound(seen: Sequence[Mapping[str, float]]) -> list[str]:
    """The line that bounds these errors, if their size is known."""
    bounds = []
    for kind in filter(seen[0].__contains__, ERROR_KINDS):
        largest = max(sizes[kind] for sizes in seen)
        bound = float(f"{largest * _HEADROOM:.2g}")
        if kind == "relative" and largest < 1 <= bound:  # A result of zero is off by 1, and is another bug.
            bound = round((largest + 1) / 2, 12)
        bounds.append(f"{kind}: {min(bound, sys.float_info.max)!r}")
    return [f"max-error: {{{', '.join(bounds)}}}"] if bounds else []


def _one_of(alternatives: Sequence[list[str]]) -> list[str]:
    if len(alternatives) == 1:
        return alternatives[0]
    return ["any:", *(line for lines in alternatives for line in _item(lines))]


def _item(lines: Sequence[str]) -> list[str]:
    return [f"  - {lines[0]}", *(f"    {line}" for line in lines[1:])]


def suggest_rule_for_flake(test_id: str, message: str) -> str:
    """Drafts a rule that expires. It tolerates only by a telling message, lest it cover any other failure."""
    parts = _shared([message])
    bound, signature = _bound([error_sizes(message)]), signature_of(message)
    is_unbounded = signature and signature.kind == "numerical" and not bound
    lines = [_condition(parts, in_message=True), *bound, "tolerate: true"]
    tolerance = [f"  {line}" for line in lines if _is_telling(parts) and not is_unbounded]
    expires = datetime.now(timezone.utc).date() + timedelta(_FLAKE_DAYS)
    name = _quoted(one_line(f"Flaky: {test_id}", 200))
    return "\n".join([f"- name: {name}", f"  test: {_quoted(test_id)}", *tolerance, f"  expires: {expires}"])


def _telling_line(text: str, line: str) -> str:
    """A harness may head every failed comparison alike, and name what it compared on the next line."""
    is_heading = line.endswith(("these values:", "with message:")) or line in ("Failed", "AssertionError:")
    _, found, below = text.partition(f"{line}\n") if is_heading else ("", "", "")
    return below.partition("\n")[0].strip() if found else line


def _first_words(text: str) -> str:
    """The first line that a rule can quote."""
    return next((line.strip() for line in text.split("\n") if _printable_parts(line)), "")


def _wordings(lines: Collection[str]) -> list[tuple[str, ...]]:
    """What all lines share. If that is little, what each has that is fixed; or else the lines, whole."""
    if _is_telling(shared := _shared(lines)):
        return [shared]
    each = (parts if _is_telling(parts := _shared([line])) else _printable_parts(line) for line in lines)
    return list(dict.fromkeys(each))


def _printable_parts(text: str) -> tuple[str, ...]:
    return tuple(
        filter(None, ("".join(run).strip() for shown, run in groupby(text, str.isprintable) if shown))
    )


def _shared(lines: Collection[str]) -> tuple[str, ...]:
    """The two longest stretches of fixed text that every line has."""
    shared = [
        part
        for stretch in fixed_parts(next(iter(lines)))
        for part in _printable_parts(stretch)
        if len(part) > 3 and all(part in line for line in lines)
    ]
    longest = sorted(dict.fromkeys(shared), key=len, reverse=True)[:2]
    return tuple(part.lstrip(".,:) ") or part for part in sorted(longest, key=shared.index))


def _is_telling(parts: Sequence[str]) -> bool:
    return len(_GENERIC.sub("", "".join(parts))) >= _TELLING


def _condition(parts: Sequence[str], in_message: bool) -> str:
    if not parts:
        return r"pattern: '\A[^!-~\w]*\Z'"  # It left no text, so a failure that leaves some is another.
    if len(parts) == 1:
        return f"{'message' if in_message else 'log'}: {_quoted(parts[0])}"
    return f"{'message' if in_message else 'line'}: {_listed(parts)}"


def _listed(texts: Sequence[str]) -> str:
    return f"[{', '.join(map(_quoted, texts))}]"


def _quoted(text: str) -> str:
    """Quotes text for YAML, as a JSON string."""
    return json.dumps(as_written(text), ensure_ascii=False)
