"""Reads how far a numerical check was off, for rules to bound.

`events.numbers` guesses where a message is unclear. A bound excuses a failure, so this may not.
"""

import math
import re
from collections.abc import Iterator

from rocm_ci.signatures import own_text

ERROR_KINDS = ("relative", "absolute")

# A number that was cut off, or is complex, is none.
_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)(?![\w…+-]|\.[\d.e])"
_STATED = re.compile(rf"(absolute|relative) difference[a-z ]*: +({_NUMBER})", re.IGNORECASE)
# pytest.approx leaves NaN out of the largest difference that it states, and shows it only among the values.
_NOT_FINITE = re.compile(
    r"(?:nan|inf) location mismatch|\| +-?(?:nan|inf) +\||^E .*\bnan\b.*== approx\(",
    re.IGNORECASE | re.MULTILINE,
)
# What was obtained and what was expected, by pytest.approx and by NumPy's checks of two scalars.
_PAIRS = (
    re.compile(rf"(?:ACTUAL|Obtained): ({_NUMBER})\s+(?:E +)?(?:DESIRED|Expected): ({_NUMBER})"),
    re.compile(rf"assert (?:np\.\w+\()?({_NUMBER})\)? == ({_NUMBER}) ±"),
)
# GoogleTest goes on after a failed assertion, and heads each with its place.
_PLACE = re.compile(r"^(?:\S+:\d+|unknown file)(?:: Failure)?$", re.MULTILINE)
_NEAR = re.compile(
    rf"The difference between .* is ({_NUMBER}), (?:which exceeds .*, )?where\s"
    rf".*? evaluates to ({_NUMBER}),\s.*? evaluates to ({_NUMBER})"
)
_VALUE = rf"\n  (?:.*\n    Which is: )?({_NUMBER}|[-+]?\d+\.\d*(?=f$))f?$"
_EQUAL = re.compile(f"Expected equality of these values:{_VALUE}{_VALUE}", re.MULTILINE)


def error_sizes(log: str) -> dict[str, float]:
    """The largest error of each kind. A kind is left out unless it is known and finite for every check."""
    own = own_text(log)
    may_hide_nan = "comparison failed. Mismatched" in own and "Full output truncated" in own
    if may_hide_nan or _NOT_FINITE.search(own):
        return {}
    before, *assertions = _PLACE.split(own)
    checks = [list(_sizes(text)) for text in assertions or [before]]
    largest = {}
    for kind in ERROR_KINDS:
        each = [[size for found, size in check if found == kind] for check in checks]
        if all(sizes and all(map(math.isfinite, sizes)) for sizes in each):
            largest[kind] = max(map(max, each))
    return largest


def _sizes(text: str) -> Iterator[tuple[str, float]]:
    for kind, size in _STATED.findall(text):
        yield kind.lower(), abs(float(size))
    for obtained, expected in (map(float, pair) for form in _PAIRS for pair in form.findall(text)):
        yield from _both(obtained - expected, expected)
    # GoogleTest does not say which value was expected, so the smaller one gives the relative error.
    for difference, one, other in (map(float, found) for found in _NEAR.findall(text)):
        yield from _both(difference, min(abs(one), abs(other)))
    for pair in _EQUAL.findall(text):
        # Whole numbers may be codes or counts, and then have no size.
        one, other = (math.nan, math.nan) if "".join(pair).replace("-", "").isdigit() else map(float, pair)
        yield from _both(one - other, min(abs(one), abs(other)))


def _both(difference: float, scale: float) -> Iterator[tuple[str, float]]:
    size = abs(difference) or math.nan  # Values that print alike do not tell their difference.
    yield "absolute", size
    yield "relative", size / abs(scale) if scale else math.inf
