"""How releases up to a7eebeb read a log. It is frozen, and serves only `keys.py`."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, takewhile
from typing import Literal, NamedTuple

from rocm_ci.signatures import own_text

_TOP_FRAMES = 2
_PYTHON_FRAME = re.compile(r'^ *File "([^"\n]+)", line \d+,? in (\S+)', re.MULTILINE)
_PYTEST_FRAME = re.compile(
    r"^(?:>? +(?:async )?def (\w+)\(|(\S+\.py):\d+:(?: in (\S+)| \w*|)$)", re.MULTILINE
)
_NATIVE_FRAME = re.compile(r"(?:#\d+ 0x[0-9a-f]+ in|@ +0x[0-9a-f]+) +([^\s(]+)")
# The first is that of the process which differs from the others.
_HUNG_THREAD = re.compile(r"^Thread \w+ \((?:idle|active).*(?:\n    .*)+", re.MULTILINE)
_SPY_FRAME = re.compile(r"^    (?:\S+\.)?(\S+) \((.+\.py):\d+\)$", re.MULTILINE)
_STANDARD = re.compile(r"/lib/python3\.\d+t?/(?!site-packages|dist-packages)")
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
_RUNNER_FRAME = re.compile(
    r"/(?:_pytest|pluggy|rocm_ci/frameworks/pytest/plugin|rocm_ci/worker)/"  # The last is in older logs.
    r"|/unittest/case\.py|^<frozen |/importlib/"
)


def top_frames(log: str, test_id: str) -> tuple[str, ...]:
    """The innermost functions, up to the test's own: that one differs where the cause does not."""
    native = [name for name in _NATIVE_FRAME.findall(log)[:20] if not _NOT_THE_PLACE.match(name)]
    if native:
        return tuple(native[:1])
    if place := compared_at(log):  # A harness's messages are few and alike, so the place tells them apart.
        return (place,)
    test_function = test_id.partition("[")[0].rpartition("::")[2]
    frames: list[str] = []
    helpers: list[str] = []  # They say little of where a bug lies, unless it is in a shared fixture.
    in_fixture = False
    for path, function in _python_frames(log):
        if function == test_function or function.startswith("test") or _role(path) == "runner":
            in_fixture &= _role(path) == "runner"
            break
        if len(frames) == _TOP_FRAMES:
            break
        if not _HELPER.match(function) and _role(path) != "standard":
            (helpers if _role(path) == "helper" else frames).append(f"{function} ({_short_path(path)})")
            in_fixture = path.endswith("conftest.py")
    return tuple((frames or (helpers if in_fixture else []))[:_TOP_FRAMES])


@lru_cache(maxsize=4096)
def _role(path: str) -> Literal["runner", "standard", "helper", "own"]:
    if _RUNNER_FRAME.search(path):
        return "runner"
    return "standard" if _STANDARD.search(path) else "helper" if _HELPER_FILE.search(path) else "own"


def has_stack(log: str) -> bool:
    return bool(_python_frames(log))


_SOURCE_LINE = re.compile(r"\.(?:c|cc|cpp|cxx|cu|hip|h|hpp):\d+")
_HEADING = re.compile(rf"^(\S+{_SOURCE_LINE.pattern})(?:: Failure)?\n(?:Failed\n)?(?=\S)", re.MULTILINE)
_VALUE = re.compile(r"Which is:|Actual:|evaluates to")


class FailedAssertion(NamedTuple):
    place: str
    position: int
    statement: list[str]


def first_assertion(log: str) -> FailedAssertion | None:
    if not (found := _SOURCE_LINE.search(log) and _HEADING.search(log)):
        return None
    message = log[found.end() : found.end() + 2000].partition("\n\n")[0].partition("\n[")[0]
    lines = (line for line in message.split("\n")[:4] if not _VALUE.search(line))
    statement = [line if line.startswith(("  ", "Value of: ")) else normalise(line) for line in lines]
    return FailedAssertion(found[1], found.end(), statement)


def compared_at(log: str) -> str | None:
    """The file and line of that assertion."""
    assertion = first_assertion(log)
    return _short_path(assertion.place) if assertion else None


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
    r"nan location mismatch|(?:difference[a-z ]*:|actual:|obtained:|error:|evaluates to) +-?nan\b", re.I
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
    return _named_after(test_id)


def _named_after(test_id: str) -> str:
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


_LINE_LIMIT = 300
_LINES_READ = 400

# What CI systems and launchers put before each line.
_PREFIXES = re.compile(
    r"""^(?:\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?Z?\]?[ ]  # A time.
    | \d{1,5}:[ ]  # CTest's number, or Slurm's rank.
    | \[(?:rank|default)[ ]?\d+\]:[ ]? | \[\d+,\d+\]<std(?:out|err)>: | \(\w+[ ]pid=\d+\)[ ])+""",
    re.MULTILINE | re.VERBOSE,
)
_EXCEPTION = re.compile(
    r"(?:[A-Za-z_]\w*\.)*(?:[A-Z]\w*)?(?:Error|Exception|Exit|Warning|Failed|Interrupt)(?::|$)"
)
_PYTEST_MARK = re.compile(r" *E(?: |$)")
_SAYS_NOTHING = re.compile(r"^failed:?$|\bexit(?:ed)? (?:with )?(?:error )?(?:code|status)", re.IGNORECASE)
_COMPLAINT = re.compile(r"\b(?:error|fatal|failed|failure|cannot|not found|no such|denied|undefined)\b", re.I)
_VARIABLE = re.compile(
    r"""(?P<ADDR>\b0x[0-9a-fA-F]+)
    | (?P<ID>\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b | \b(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,}\b)
    | (?P<PATH>(?<![\w.~+@-])(?!/?\d+(?:/\d+)?(?![\w./]))(?:[\w.~+@-]*/[\w.~+@=-]+)+/? | \b[A-Za-z]:\\\S+)
    | (?P<N>(?:(?<![\w)\]])[-+])?\d+(?:\.\d*(?!\w)|\.\d+)?(?:[eE][-+]?\d+)?)""",
    re.VERBOSE,
)
_MISSING = re.compile(r"no such file|not found|does not exist|cannot (?:open|find|read)", re.IGNORECASE)
_TEMPORARY = re.compile(r"te?mp|\d{4}")
_NUMBERS = re.compile(r"N(?:,? +N\b)+|N,(?=\))")


def without_prefixes(log: str) -> str:
    return _PREFIXES.sub("", log) if "[rank" in log or _PREFIXES.search(log, 0, 2000) else log


def normalise(message: str) -> str:
    """The message without its addresses, numbers and paths."""
    plain = _VARIABLE.sub(_placeholder, message[:_LINE_LIMIT])
    return " ".join(_NUMBERS.sub("N", plain).split()).removeprefix("PATH:N: ").removeprefix("PATH:N:N: ")


def _placeholder(found: re.Match[str]) -> str:
    """What stands for a variable part. A missing file keeps its name, since two of them are two bugs."""
    path = found["PATH"]
    if path and _MISSING.search(found.string) and not _TEMPORARY.search(path):
        is_source_line = re.match(r":\d", found.string[found.end() :])
        return "PATH" if is_source_line else path.rstrip("/").rpartition("/")[2]
    return found.lastgroup or ""


def _line_start(log: str, position: int) -> int:
    start = log.rfind("\n", 0, position) + 1
    return start if position - start <= _LINE_LIMIT // 2 else position


def line_at(log: str, position: int) -> str:
    """The line around a position, without the marks of whatever printed it."""
    start = _line_start(log, position)
    return log[start : start + _LINE_LIMIT].partition("\n")[0].strip().removeprefix("E ").strip()


def failure_position(log: str, message: str = "") -> int:
    """Where the log tells its failure: its last exception, an error, its message, or else a complaint."""
    lines = list(_last_lines(own_text(log)))
    if (raised := _exception_position(lines)) is not None:
        return raised
    if assertion := first_assertion(log):
        return assertion.position
    if errors := [position for position, line in lines if "error:" in line.lower()]:
        return errors[-1]
    if message and not _SAYS_NOTHING.search(message):
        return max(log.find(opening(message)), 0)
    complaints = (
        position
        for position, line in reversed(lines)
        if _COMPLAINT.search(line) and not _SAYS_NOTHING.search(line)
    )
    telling = (position for position, line in lines if not _SAYS_NOTHING.search(line))
    return next(chain(complaints, telling), 0)


def exception_in(log: str) -> str:
    """The type of the last exception that the log shows. Empty if it shows none."""
    position = _exception_position(list(_last_lines(own_text(log))))
    found = None if position is None else re.match(r"[A-Za-z_][\w.]*(?=:|$)", line_at(log, position))
    return found[0] if found else ""


def _exception_position(lines: list[tuple[int, str]]) -> int | None:
    for index, (position, line) in enumerate(lines):
        if _PYTEST_MARK.match(line):  # The first line of pytest's block has the exception.
            return [*takewhile(lambda above: _PYTEST_MARK.match(above[1]), lines[index:])][-1][0]
        if _EXCEPTION.match(line):
            return position
    return None


def opening(message: str) -> str:
    """Enough of a one-line message to find it in a log, where it may span lines."""
    return " ".join(message.split(" ", 3)[:3])


def _last_lines(log: str) -> Iterator[tuple[int, str]]:
    """Lines that are not blank, with their positions, last first."""
    end = len(log)
    for line in reversed(log.rsplit("\n", _LINES_READ)[-_LINES_READ:]):
        end -= len(line) + 1
        if line.strip():
            yield end + 1, line[:_LINE_LIMIT]
