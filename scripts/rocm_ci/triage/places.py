"""Reads from a failure what was tested, and how far a result was off."""

import re

from rocm_ci.signatures.matcher import own_text

_ROUNDING = 0.02  # A few steps of bf16, the coarsest type in common use.
_NEGLIGIBLE = 1e-6  # Beside an expected zero, any difference is relatively huge.
_REACH = 20_000

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)"
_DIFFERENCE = re.compile(rf"(absolute|relative) difference[a-z ]*: +({_NUMBER})", re.IGNORECASE)
_PAIR = re.compile(
    rf"(?:ACTUAL|Obtained|evaluates to):? ({_NUMBER}),?\n.*(?:DESIRED|Expected|evaluates to):? ({_NUMBER})"
)
_NAN = re.compile(
    r"nan location mismatch|(?:difference[a-z ]*:|actual:|obtained:|evaluates to|error:) +-?nan\b", re.I
)
_CALL = re.compile(r"(?<!def )\b([A-Za-z_]\w*)\(")
_COMPARED = re.compile(r"(?:\bassert |\w\()\s*([A-Za-z_]\w*)\s*(?:[,\[]|==|\.\w+\s*,)")
_NO_OPERATION = re.compile(
    r"_*(?:assert|check|compare|verify|expect)\w*|\w*(?:close|equal)|approx|raises|(?:as)?array|(?:as_)?tensor"
    r"|(?:full|ones|zeros|empty)(?:_like)?|a?range|linspace|astype|to|cpu|cuda|numpy|item|tolist|list|tuple"
    r"|len|all|any|abs|(?:b?float|u?int|complex)\d*|jit|partial|block_until_ready|op|f|fn|func?|rng",
    re.IGNORECASE,
)
_TEST_PREFIX = re.compile(r"^test_?", re.IGNORECASE)


def size_of_error(log: str) -> str | None:
    """How far a numerical check was off, in the words that begin its cause's name."""
    own = own_text(log)[-_REACH:]
    if _NAN.search(own):
        return "NaN"
    sizes = {kind.lower(): float(size) for kind, size in _DIFFERENCE.findall(own)}
    if not sizes and (pair := _PAIR.search(own)):
        one, other = map(float, pair.groups())
        sizes = {"relative": abs(one - other) / (max(abs(one), abs(other)) or 1)}
    if not sizes:
        return "wrong result" if "inf location mismatch" in own else None
    relative = sizes.get("relative", sizes.get("absolute", 1))
    small = relative < _ROUNDING or (relative >= 1 and sizes.get("absolute", 1) < _NEGLIGIBLE)
    return "rounding error" if small else "wrong result"


def what_was_tested(log: str, test_id: str) -> str:
    """The operation whose result the failing line compares, or else what the test is named after."""
    above, marked, below = own_text(log)[:_REACH].partition("\n>   ")
    failing = below.partition("\nE ")[0]
    if marked and (operation := _operation(failing, above)):
        return operation
    return named_after(test_id)


def named_after(test_id: str) -> str:
    """A test's function, without `test` and the number that absl or GoogleTest gives each case."""
    *above, function = test_id.partition("[")[0].split("::")
    if len(above) > 1 and re.match("test[A-Z]", function):
        function = function.rstrip("0123456789")
    function = re.sub(r"/\d+", "", function)
    return _TEST_PREFIX.sub("", function) or function


def _operation(failing: str, above: str) -> str | None:
    assigned: list[str] = []
    if variable := _COMPARED.search(failing):
        assigned = re.findall(rf"(?m)^ +{variable[1]} = (.*)", above)[-1:]
    for name in _CALL.findall("\n".join([*assigned, failing])):
        # pytest prints a test's arguments, and the operation may be one of them.
        if given := re.search(rf"(?m)(?:^|, ){name} = <(?:ufunc|[\w -]*function) '?(\w+)", above):
            return given[1]
        if not _NO_OPERATION.fullmatch(name):
            return str(name)
    return None
