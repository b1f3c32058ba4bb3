"""Reads the stacks that crashes and hangs leave, and finds in them the place that concerns the project."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Literal

from rocm_ci.events.event import Frame, Log

_MOST_FRAMES = 200
# Sanitizers, LLVM and gdb; Abseil and glog, where Abseil adds the frame's size; glibc and Open MPI.
_NUMBERED = re.compile(r"\s*#\d+ +(?:0x[0-9a-f]+ )?(?:in )?(.*)")
_AFTER_AT = re.compile(r".*?@ +0x[0-9a-f]+ +(?:(?:\d+|\(unknown\)) +(?=\S))?(.*)")
_GLIBC = re.compile(r"(?:.*\] ?)?(/\S+?|\./\S+?)\((\w*)\+0x[0-9a-f]+\) ?\[0x")
_WHERE = re.compile(r" (?:at |from )?\(?(\.{0,2}/[^\s+()]+|[\w.-]+\.\w+(?=:\d))[^ ]*$")
_MANGLED = re.compile(r"_ZN?[KL]?(?=\d)")
_IN_A_HANDLER = re.compile(r"(?i:signal_?handler|on_?signal|sig\w*handler|PrintStackTrace|CleanupOnSignal)")
_MACHINERY = re.compile(
    r"__|_?Py|_?ffi_|absl::|google::|tsl::|std::|testing::|Catch::|faulthandler|operator|\?|\(unknown|<|$"
    r"|(?:mem[a-z]+|str[a-z]+|[cm]alloc|realloc|c?free|abort|raise|g?signal|kill|killpg|pthread_\w+|_start)$"
)
_ENTRY = re.compile(r"main$|.*TestBody$|CATCH2_INTERNAL|____C_A_T_C_H")
_SYSTEM = re.compile(r"/usr/|/opt/rocm|/lib(?:64)?/|.*\.so|.*/libsanitizer/|.*/sysdeps/|.*/compiler-rt/")

_DUMPED = re.compile(r'^ *File "([^"\n]+)", line \d+,? in (\S+)', re.MULTILINE)
# py-spy's. The first is that of the process which differs from the others.
_HUNG_THREAD = re.compile(r"^Thread \w+ \((?:idle|active).*(?:\n    .*)+", re.MULTILINE)
_SPY_FRAME = re.compile(r"^    (?:\S+\.)?(\S+) \((.+\.py):\d+\)$", re.MULTILINE)
_STANDARD = re.compile(r"/lib/python3\.\d+t?/(?!site-packages|dist-packages)")
# Frames that every operation passes through: test helpers, and the dispatch of JAX and PyTorch.
_HELPER_FILE = re.compile(
    r"(?:^|/)(?:conftest|_?(?:\w+_)?test_?utils?|(?:test_)?helpers?|common_utils|contextlib)\.py$"
    r"|/(?:numpy|torch|absl)/testing/|/torch/(?:_ops|_tensor|cuda/__init__|nn/modules/module)\.py$"
    r"|/jax/_src/(?:interpreters/\w+|api|api_util|array|core|compiler|dispatch|linear_util|pjit|profiler"
    r"|source_info_util|stages|traceback_util|util)\.py$"
)
_HELPER = re.compile(r"<\w+>$|$|_*(?:wrapper|wrapped|inner|synchronize|block_until_ready)$")
RUNNER_FRAME = re.compile(
    r"/(?:_pytest|pluggy|rocm_ci/frameworks/pytest/plugin|rocm_ci/worker)/"  # The last is in older logs.
    r"|/unittest/case\.py|^<frozen |/importlib/"
)


def native_stack(log: Log, first: int = 0, within: int = 8) -> tuple[Frame, ...]:
    """The first native stack that begins within so many lines of `first`, innermost frame first."""
    frames: list[Frame] = []
    for number in range(first, min(len(log.lines), first + within + _MOST_FRAMES)):
        line = log[number]
        if frame := _native_frame(line) if "0x" in line or "#" in line[:8] else None:
            frames.append(frame)
        elif ("*** " not in line) if frames else (number >= first + within):
            break
    return tuple(frames)


def _native_frame(line: str) -> Frame | None:
    if found := _GLIBC.match(line):
        return Frame(_demangled(found[2]), found[1] if ".so" in found[1] else "")
    if not (found := _NUMBERED.match(line) or _AFTER_AT.match(line)):
        return None
    text = f" {found[1]}"
    where = _WHERE.search(text)
    function = text[: where.start() if where else None].replace("(anonymous namespace)::", "").strip()
    function = re.sub(r"<.*>", "", function.partition("(")[0]).strip().rpartition(" ")[2] or function[:9]
    is_operator = "operator " in text
    return Frame("operator" if is_operator else _demangled(function), where[1].split(":")[0] if where else "")


def _demangled(symbol: str) -> str:
    """The qualified name in a C++ symbol, without its parameters."""
    if not (start := _MANGLED.match(symbol)):
        return "std::" if symbol.startswith(("_ZSt", "_ZNSt")) else symbol
    names, rest = [], symbol[start.end() :]
    while length := re.match(r"\d{1,3}", rest):
        end = length.end() + int(length[0])
        names.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(names)


def native_place(frames: Sequence[Frame]) -> Frame | None:
    """The innermost function that the project owns, or else the one that its test called."""
    handlers = [number for number, frame in enumerate(frames[:12]) if _IN_A_HANDLER.search(frame.function)]
    named = [frame for frame in frames[handlers[-1] + 1 if handlers else 0 :] if frame.function]
    # Abseil gives the faulting function first, and then its handler.
    named = [*frames[: bool(handlers and handlers[0] == 1 and "Absl" in frames[1].function)], *named]
    named = [frame for frame in named if not _MACHINERY.match(frame.function)]
    called = list(takewhile(lambda frame: not _ENTRY.match(frame.function), named))
    if owned := [frame for frame in called if not _SYSTEM.match(frame.path)]:
        return owned[0]
    is_from_test = len(called) < len(named) and not _SYSTEM.match(named[len(called)].path)
    return called[-1 if is_from_test else 0] if called else next(iter(named), None)


def dumped_stack(text: str) -> list[Frame]:
    """The Python stack that py-spy or faulthandler took of a process, innermost frame first."""
    if (
        "Thread " in text
        and (stacks := _HUNG_THREAD.search(text))
        and (hung := _SPY_FRAME.findall(stacks[0]))
    ):
        return list(map(Frame._make, hung))
    for header in ("Current thread ", "(most recent call first)"):
        if (dump := text.find(header)) >= 0:
            found = _DUMPED.findall(text[dump : dump + 40_000].partition("\n\n")[0])
            return [Frame(function, path) for path, function in found]
    return []


def below_the_test(frames: Iterable[Frame], test_function: str) -> list[Frame]:
    """Those Python frames that may be a bug's place. The test's own differs where the cause does not."""
    places: list[Frame] = []
    helpers: list[Frame] = []  # They say little of where a bug lies, unless it is in a shared fixture.
    in_fixture = False
    for frame in frames:
        role = _role(frame.path)
        if frame.function == test_function or frame.function.startswith("test") or role == "runner":
            in_fixture &= role == "runner"
            break
        if not _HELPER.match(frame.function) and role != "standard":
            (helpers if role == "helper" else places).append(frame)
            in_fixture = frame.path.endswith("conftest.py")
    return places or (helpers if in_fixture else [])


def called_by_project(places: Sequence[Frame]) -> Frame:
    """The function through which the project entered a library, or else its own innermost one."""
    in_library = list(takewhile(lambda frame: _role(frame.path) == "library", places))
    return in_library[-1] if in_library else places[0]


@lru_cache(maxsize=4096)
def _role(path: str) -> Literal["runner", "standard", "helper", "library", "own"]:
    if RUNNER_FRAME.search(path):
        return "runner"
    if _STANDARD.search(path):
        return "standard"
    return "helper" if _HELPER_FILE.search(path) else "library" if "-packages/" in path else "own"


def described(frame: Frame) -> str:
    parts = frame.path.split("/")
    file = "/".join(parts[-2:]) if parts[-1] == "__init__.py" else parts[-1]
    return f"{frame.function} ({file})" if file else frame.function
