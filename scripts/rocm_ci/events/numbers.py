"""Recognises a failed comparison of floating-point values, and reads how far off it was."""

import math
import re

_DIGITS = r"(?:\d+\.\d+(?:e[-+]?\d+)?|\d+\.?e[-+]?\d+|\d+\.(?=[,\]) ]*[,\])f])|nan|inf)"
# No version, address, duration or amount of memory.
_FLOAT = rf"(?<![\w./-])[-+]?{_DIGITS}(?=f?(?![\w/]|\.\w| ?(?:%|[mun]?s\b|sec|min|[kmgt]i?b|[gt]flop)))"
_NUMBER = rf"[-+]?(?:{_DIGITS}|\d+)"
_FLOATS = re.compile(_FLOAT)
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?\1|\{['"].*|\b[ar]tol=\S+""")
_COMPARISON = re.compile(
    r"[=!<>]=| [<>] |±|\b(?:vs|expected|got|exceed\w*|(?:less|greater|larger|smaller|more|higher|lower) than"
    r"|within|too (?:large|big|high|small|low)|differ\w*|mismatch\w*|above|below)\b",
)
_MEASURE = r"err(?:or)?|diff(?:erence)?|delta|residual|norm|rmse?|n?mse|l2|linf|ulps?|deviation"
_STATED = re.compile(
    rf"(?=[adefglmnru])(?<![a-z])((?:abs|rel)[a-z]*[ _])?({_MEASURE}|(?<=\w )failed(?=:))(?![a-z])"
    rf"(?: among violations| is| of| was)?[ :=(]{{1,4}}({_NUMBER})(?![\w/]|\.\w| ?[mun]?s\b| ?sec)",
)
_RESULT = r"\b(?:result|output|tensor|array|scalar|element|gradient|jacobian)(?:s|-likes)?\b"
# A comparison of results that may show no value at all.
_OF_RESULTS = re.compile(
    rf"(?:absolute|relative) difference|(?:all|is|_)close\b|toleranc|not (?:\w+ )?close|almost equal"
    rf"|approx|{_RESULT}.{{0,30}}"
    r"(?:mismatch|not match|differ|incorrect|wrong|not (?:equal|\S*ordered))"
    rf"|(?:mismatch\w*|incorrect|wrong) {_RESULT}|location mismatch|(?:verif|accuracy|numeric)\w*( \w+)? fail"
    r"|fail\w*[ _](?:verif|accuracy)|\belem\w*\b.*\d ?!= ?-?\d",
)
_WRAPPED = rf"(?:[\w.]+\( ?)?({_NUMBER})(?:, [^()]*)?(?: ?\))?"
_PAIR = re.compile(rf"(?<![\w.]){_WRAPPED} ?([=!<>]=|[<>]|vs\.?|not less than(?: or equal to)?) ?{_WRAPPED}")
_OBTAINED = re.compile(rf"\b(?:actual|obtained|got|but (?:was|is|found))\W{{1,3}}({_NUMBER})")
_EXPECTED = re.compile(rf"\b(?:desired|expected|want(?:ed)?)\W{{1,3}}({_NUMBER})")
_ELEMENTS = re.compile(r"mismatched elements: (\d+)")
_NOT_FINITE = re.compile(r"(nan|inf) location mismatch|\| +-?(nan|inf) +\|")
_UPPER_BOUNDS = ("<", "<=", "not less than", "not less than or equal to")

_ROUNDING = 0.02  # A few steps of bf16, the coarsest type in common use.
_NEGLIGIBLE = 1e-6  # Beside an expected zero, any difference is relatively huge.


def _plain(text: str) -> str:
    """In lower case, as the patterns are, and without strings and tolerances."""
    return _QUOTED.sub("", text.lower())


def has_floats(text: str) -> bool:
    return _FLOATS.search(_plain(text)) is not None


def is_numerical(text: str, asserted: bool = False) -> bool:
    """Whether a failure's message tells of wrong numbers. Other than an assertion, it must say more."""
    if _OF_RESULTS.search(text.lower()):
        return True
    plain = _plain(text)
    if not _FLOATS.search(plain):
        return False
    if any(_FLOATS.match(found[3]) for found in _STATED.finditer(plain)):
        return True
    if asserted:
        return _COMPARISON.search(plain) is not None
    return bool(_PAIR.search(plain) or "mismatch" in plain or _OBTAINED.search(plain))


def sizes_in(text: str) -> dict[str, float]:
    """The size of a numerical error, by each measure that its message has. NaN is a measure of its own."""
    plain = _plain(text)
    found = [
        ({"abs": "absolute", "rel": "relative"}.get(prefix[:3], measure), float(number))
        for prefix, measure, number in _STATED.findall(plain)
    ]
    if not found and (pair := _PAIR.search(plain)):
        found = list(sizes_of(float(pair[1]), pair[2], float(pair[3])).items())
    if not found and (obtained := _OBTAINED.search(plain)) and (expected := _EXPECTED.search(plain)):
        found = list(sizes_of(float(obtained[1]), "==", float(expected[1])).items())
    if odd := _NOT_FINITE.search(plain):
        found.append(("value", float(odd[1] or odd[2])))
    found = found or [("value", float(number)) for number in _FLOATS.findall(plain)]
    found += [("elements", float(count)) for count in _ELEMENTS.findall(plain)]
    sizes: dict[str, float] = {}
    for measure, size in found:
        measure, size = ("NaN", 1) if math.isnan(size) else (measure, abs(size))
        sizes[measure] = max(size, sizes.get(measure, 0))
    return sizes


def sizes_of(left: float, operator: str, right: float) -> dict[str, float]:
    """The size of the error where two values failed a comparison."""
    if math.isnan(left) or math.isnan(right):
        return {"NaN": 1}
    if operator in _UPPER_BOUNDS and left >= right >= 0:  # The left one is an error already.
        return {"error": left}
    difference = 0 if left == right else abs(left - right)
    scale = max(abs(left), abs(right))
    return {"absolute": difference, "relative": difference / scale if 0 < scale < math.inf else 1}


def size_in_words(sizes: dict[str, float]) -> str:
    """How far off a result was, as a cause's name begins."""
    if "NaN" in sizes:
        return "NaN"
    relative = sizes.get("relative", sizes.get("absolute", sizes.get("error", 1)))
    small = relative < _ROUNDING or (relative >= 1 and sizes.get("absolute", 1) < _NEGLIGIBLE)
    return "rounding error" if small else "wrong result"
