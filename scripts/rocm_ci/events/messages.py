"""What the words of a failure's message tell: its kind, and whether it only wraps another failure."""

import re
import signal

from rocm_ci.events.event import Event, Weight
from rocm_ci.events.numbers import is_numerical, sizes_in
from rocm_ci.signatures import Signature, named, without_expectation

# By signature, the first that fits. An exception's message begins with its type.
_TOPICS = {
    "sanitizer cannot start": r"asan runtime|shadow memory range|sanitizer.*(?:suppressions|incompatible)"
    r"|rtld_deepbind flag",
    "host out of memory": r"^[\w.]*memoryerror|bad_alloc|cannot allocate memory|cpuallocator.* memory"
    r"|killed by signal: killed|oom-kill|oomkilled|out.of.memory.{0,40}\bkill",
    "compiler error": r"llvm error|error in backend|cannot select:|internal compiler error"
    r"|unreachable executed|(?:llvm|mlir|dialect)\W.*assertion|bug report.*llvm",
    "kernel does not compile": r"^[\w.]*(?:compil|mlir|inductor)\w*(?:error|exception|failed)"
    r"|passmanager::run|failed to (?:compile|legalize)|compil\w+ (?:\w+ )?(?:failed|error)"
    r"|(?:object|kernel|extension) build failed|error building extension|error_compilation|mlir pass"
    r"|\b(?:hipcc|clang|ld\.lld)\S{0,8}(?: error:|.* failed)",
    "libstdc++ is too old": r"version .(?:glibcxx|cxxabi).*not found",
    "import error": r"^(?:import|modulenotfound)error|no module named|cannot import|shared object file"
    r"|loading shared librar|undefined symbol|dll load failed|version .glibc.*not found",
    "timeout": r"^failed: timeout|^[\w.]*timeoutexpired",
    "time limit inside the test": r"^[\w.]*timeout\w*|\btim(?:ed|ing) out"
    r"|\btimeout (?:after|of|waiting|while)|test timeout|deadline.exceeded|time limit|maximum execution time",
    "out of memory": r"out of (?:\w+ )?memory|(?:failed|unable) to allocate|(?:alloc|allocation)[ _]failed",
    "collective failed": r"error in p?mpi_|\bp?mpi_\w+.* failed|\bmpi_err_",
    "no GPU found": r"\bno (?:\w+ ){0,2}(?:gpu|device)s? (?:\w+ )?(?:found|available|detected|visible)"
    r"|\bgpus?\b.{0,40}\bnot (?:found|available|detected)",
    "MIOpen error": r"miopen(?:\(\w+\):)? error|miopenstatus|miopen.*database",
}
_TOPIC_PATTERNS = [(name, re.compile(pattern)) for name, pattern in _TOPICS.items()]
_TOPIC_WORD = re.compile(
    r"asan|shadow|sanitiz|memory|alloc|kill|llvm|mlir|dialect|backend|select|compil|unreach|inductor|passman"
    r"|legaliz|build|hipcc|clang|lld|version|import|module|shared|symbol|dll|tim[ei]|deadline|miopen|mpi_"
    r"|gpu|device"
)
_WHO = (
    r"\b(?:sub)?(?:process(?:es)?|proc|worker|child|rank|engine|server|scheduler|daemon|command|job|task"
    r"|actor|executor|service|thread)s?\b"
)
_WRAPS = re.compile(
    rf"{_WHO}.{{0,80}}(?:fail|died|dead|exit|terminated|crash|killed|did not|not (?:start|ready|respond))"
    rf"|(?:failed to|could not|unable to) (?:start|launch|initiali[sz]e).{{0,20}}{_WHO}"
    r"|\b(?:see|check|is) .{0,30}(?:above|below|logs?|stderr)\b|root cause|(?:received|by|with) signal"
    r"|non-zero|return ?code|exit ?(?:code|status)"
    r"|^[\w.]*(?:calledprocess|childfailed|dead|died|brokenprocess|processraised|processexited|exceptiongroup"
    r"|remotetraceback|systemexit|eoferror|brokenpipe|connection(?:reset|refused))"
)
_DIED_OF = re.compile(
    r"\b(sig[a-z]{3,4})\b|(?:by|with|on|caught|received|fatal) signal:? (\d+)\b"
    r"|(?:exit|error|return) ?(?:code|status)\W{1,3}?(-\d+|1[2-5]\d)\b"
    r"|(segmentation (?:fault|violation)|segfault)|(bus error)|(aborted \S*\s*\(core|subprocess aborted)"
)
_BY_SIGNAL = {"SIGSEGV": "segfault", "SIGABRT": "abort", "SIGIOT": "abort", "SIGBUS": "bus error"}
_SIGNALS = {one.value: one.name for one in signal.Signals}
_CODE = re.compile(r"\b(?:status|code|errno|error|returned)\W{1,3}?(-?\d{1,4})\b(?!\.\d)", re.IGNORECASE)
# A comparison of what failed with nothing: `assert 3 == 0`, `assert not [16, 32]`.
_HOW_MANY = re.compile(
    r"\b(\d{1,9}) (?:[=!]= 0$|(?:(?:out )?of \d+ |/ ?\d+ )?(?:[a-z]+ ){0,2}(?:fail|error|mismatch|wrong))"
)
_HOW_MANY_FAILED = re.compile(r"(?<![\w.])(\d{1,9}) (?:(?:out )?of \d+ |/ ?\d+ )?(?:[a-z]+ ){0,2}fail")
# A number that names something, as in "rank 3 failed", counts nothing.
_NAMING = re.compile(
    r"(?:\b(?:line|rank|process|pid|worker|thread|gpu|device|port|step|iteration|shape|size) |\.\w+:|#)\d+"
)
_SERIES = re.compile(r"(?<![\w.])\d+(?:,? \d+\b)+")
_LIST = re.compile(r"[\[{](.*)[\]}]")


def signature_of_signal(name: str | None) -> Signature | None:
    return named(_BY_SIGNAL[name]) if name in _BY_SIGNAL else None


def death_in(message: str) -> Signature | None:
    """The signature of the signal that a message says some process died of."""
    for name, number, status, segfault, bus, aborted in _DIED_OF.findall(message.lower()):
        if digits := number or status:
            name = _SIGNALS.get(abs(int(digits)) % 128, "")
        name = "SIGSEGV" if segfault else "SIGBUS" if bus else "SIGABRT" if aborted else name.upper()
        if found := signature_of_signal(name):
            return found
    return None


def topic_of(message: str) -> Signature | None:
    lower = message.lower()
    if not _TOPIC_WORD.search(lower):  # It spares most messages the slow searches.
        return None
    lower = without_expectation(lower)
    return next((named(name) for name, pattern in _TOPIC_PATTERNS if pattern.search(lower)), None)


def wraps(message: str) -> bool:
    return _WRAPS.search(message.lower()) is not None


def codes_in(message: str) -> tuple[str, ...]:
    """Its status codes. Unlike its other numbers, they tell two failures apart."""
    return tuple(sorted(set(_CODE.findall(message))))


def how_many(message: str) -> int:
    """How many failures a message counts or lists."""
    if found := _HOW_MANY.search(_NAMING.sub("", message.lower())):
        return max(int(found[1]), 1)
    sizes = (one.count(", ") + 1 for one in _LIST.findall(message))
    return max([1, *sizes, *(len(one.split()) for one in _SERIES.findall(message))])


def classified(event: Event, detail: str = "", asserted: bool = False) -> Event:
    """Completes an event from its message, and from the further lines of that in `detail`."""
    message = event.message
    event.exact += codes_in(message)
    event.signature = event.signature or topic_of(message)
    event.count = max([1, *map(int, _HOW_MANY_FAILED.findall(_NAMING.sub("", message.lower())))])
    if event.signature:
        return event
    if is_numerical(f"{message}\n{detail}", asserted):
        return as_numerical(event, sizes_in(f"{message}\n{detail}"))
    event.count = how_many(message)
    if wraps(message):
        event.signature, event.compares = death_in(message), False
        event.weight = Weight.ENDING if event.signature else min(event.weight, Weight.WRAPPER)
    return event


def as_numerical(event: Event, sizes: dict[str, float]) -> Event:
    event.signature, event.sizes, event.compares = named("numerical mismatch"), sizes, True
    return event
