"""Reads from a failure's log where it happened, what was tested, and how far a result was off."""

import re
from functools import lru_cache
from typing import Literal

from rocm_ci.signatures import own_text

TOP_FRAMES = 2
_PYTHON_FRAME = re.compile(r'^ *File "([^"\n]+)", line \d+,? in (\S+)', re.MULTILINE)
_PYTEST_FRAME = re.compile(
    r"^(?:>? +(?:async )?def (\w+)\(|(\S+\.py):\d+:(?: in (\S+)| \w*|)$)", re.MULTILINE
)
_NATIVE_FRAME = re.compile(r"(?:#\d+ 0x[0-9a-f]+ in|@ +0x[0-9a-f]+) +([^\s(]+)")
_HUNG_THREAD = re.compile(
    r"^Thread \w+ \((?:idle|active).*(?:\n    .*)+", re.MULTILINE
)  # The first is the odd one's.
_SPY_FRAME = re.compile(r"^    (?:\S+\.)?(\S+) \((.+\.py):\d+\)$", re.MULTILINE)
_STANDARD = re.compile(r"/lib/python3\.\d+t?/(?!site-packages|dist-packages)")
_NATIVE_LINE = re.compile(r"\.(?:c|cc|cpp|cxx|cu|hip|h|hpp):\d+")
_GTEST_PLACE = re.compile(rf"^(\S+{_NATIVE_LINE.pattern})(?:: Failure)?\n(?:Failed\n)?(?=\S)", re.MULTILINE)
_NOT_THE_PLACE = re.compile(
    r"__(?:asan|interceptor|sanitizer|libc|GI_|pthread)|absl::|google::|tsl::|operator$|"
    r"(?:mem(?:cpy|set|move)|str(?:len|cpy)|malloc|free|abort|raise|gsignal)$"
)
# Frames that every operation passes through: test helpers, and the dispatch of JAX and PyTorch.
_HELPER_FILE = re.compile(
    r"(?:^|/)(?:conftest|_?(?:\w+_)?test_?utils?|(?:test_)?helpers?|common_utils|contextlib)\.py$"
    r"|/(?:numpy|torch|absl)/testing/|/torch/(?:_ops|_tensor|cuda/__init__|nn/modules/module)\.py$"
    r"|/jax/_src/(?:interpreters/\w+|api|array|core|compiler|dispatch|pjit|profiler|traceback_util|util)\.py$"
)
_HELPER = re.compile(r"<\w+>$|$|_*(?:wrapper|wrapped|inner|synchronize|block_until_ready)$")
RUNNER_FRAME = re.compile(
    r"/(?:_pytest|pluggy|rocm_ci/frameworks/pytest/plugin|rocm_ci/worker)/"  # The last is in older logs.
    r"|/unittest/case\.py|^<frozen |/importlib/"
)


@lru_cache(maxsize=1)  # A fault's cause asks, and then its key.
def top_frames(log: str, test_id: str) -> tuple[str, ...]:
    """The innermost functions, up to the test's own: that one differs where the cause does not."""
    native = [name for name in _NATIVE_FRAME.findall(log)[:20] if not _NOT_THE_PLACE.match(name)]
    if native:
        return tuple(native[:1])
    if place := gtest_place(log):  # Its messages are few and alike, so the place tells them apart.
        return (_short_path(place[1]),)
    test_function = test_id.partition("[")[0].rpartition("::")[2]
    frames: list[str] = []
    helpers: list[str] = []  # They say little of where a fault lies, unless it is in a shared fixture.
    in_fixture = False
    for path, function in _python_frames(log):
        if function == test_function or function.startswith("test") or _role(path) == "runner":
            in_fixture &= _role(path) == "runner"
            break
        if len(frames) == TOP_FRAMES:
            break
        if not _HELPER.match(function) and _role(path) != "standard":
            (helpers if _role(path) == "helper" else frames).append(f"{function} ({_short_path(path)})")
            in_fixture = path.endswith("conftest.py")
    return tuple((frames or (helpers if in_fixture else []))[:TOP_FRAMES])


@lru_cache(maxsize=4096)
def _role(path: str) -> Literal["runner", "standard", "helper", "own"]:
    if RUNNER_FRAME.search(path):
        return "runner"
    return "standard" if _STANDARD.search(path) else "helper" if _HELPER_FILE.search(path) else "own"


def has_stack(log: str) -> bool:
    return bool(_python_frames(log))


def gtest_place(log: str) -> re.Match[str] | None:
    """The heading of the first GoogleTest assertion. The first search only spares the second, slow one."""
    return _GTEST_PLACE.search(log) if _NATIVE_LINE.search(log) else None


def compared_at(log: str) -> str | None:
    """The line of a GoogleTest assertion."""
    place = gtest_place(log)
    return _short_path(place[1]) if place else None


def _python_frames(log: str) -> list[tuple[str, str]]:
    """Path and function, innermost first."""
    if (stacks := _HUNG_THREAD.search(log)) and (hung := _SPY_FRAME.findall(stacks[0])):
        return [(path, function) for function, path in hung]
    for header in ("Current thread ", "(most recent call first)"):
        if (dump := log.find(header)) >= 0:
            return _PYTHON_FRAME.findall(log[dump : dump + 20_000].partition("\n\n")[0])
    own = own_text(log)[-20_000:]
    frames, function = [], ""
    for defined, path, named in _PYTEST_FRAME.findall(own):
        if path:
            frames.append((path, named or function))
        function = function or defined if defined else ""
    return (frames or _PYTHON_FRAME.findall(own.rpartition("Traceback (most recent call last)")[2]))[::-1]


def _short_path(path: str) -> str:
    parts = path.split("/")
    return "/".join(parts[-2:]) if parts[-1] == "__init__.py" else parts[-1]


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
