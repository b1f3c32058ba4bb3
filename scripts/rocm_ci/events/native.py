"""Reads how native code fails: diagnostics, failed checks, `terminate`, sanitizers' reports and signals."""

import re

from rocm_ci.events.event import Event, Grammar, Log, Weight
from rocm_ci.events.messages import classified, death_in, topic_of
from rocm_ci.events.stacks import native_stack
from rocm_ci.signatures import named

_DIAGNOSTIC = re.compile(
    r"""(?:^|(?<=\s))(?:loc\(.*?\)|(\S+?:\d+):\d+|<unknown>:0|<\w+>:\d+): (?:fatal )?error: (.*)"""
    r"""|^error: (?:loc\(.*?\)|\S+:\d+:\d+): (.*)|: (undefined reference to .*)"""
)
_FILECHECK = re.compile(
    r"[\w-]+: (?:expected string not found|excluded string found|is not on the line|no match)"
)
_CHECK = re.compile(
    r"(?:(\S+:\d+)(?:\]|:| ) ?.*?)?(?:((?:Check failed|CHECK failed): .*)|Assertion [`'\"](.*)['\"] failed)"
)
_HEAP = re.compile(
    r"^(?:(?:free|malloc|realloc|munmap_chunk|malloc_consolidate)\(\): |double free or corruption"
    r"|corrupted (?:size|double-linked)|\*\*\* (?:stack smashing|buffer overflow) detected).*"
)
_TERMINATE = re.compile(
    r"terminate called (?:after throwing an instance of '(.*)'|.*)"
    r"|terminating (?:due to|with) uncaught exception of type (\S+): (.*)"
)
_WHAT = re.compile(r"what\(\): +(?:(\S+:\d+): )?(.*)")
_SANITIZER = re.compile(
    r"(?:ERROR|WARNING|SUMMARY|: )?:? ?\b(\w+Sanitizer): (?!DEADLY)([\w -]+?)(?= on | \(|:| /|$)"
)
_UNDEFINED = re.compile(r"(\S+:\d+):\d+: runtime error: (.*)")
_REPORT_ENDS = re.compile(r"SUMMARY: \w+Sanitizer|==ABORTING|ERROR: \w+Sanitizer")
_SIGNAL = re.compile(
    r"Fatal Python error: (.*)|\*\*\* (SIG\w+) .*received|(?:Program received|Caught) signal (.*)"
    r"|Signal: (\w.*\(\d+\))|(PLEASE submit a bug report to .*)|(LLVM ERROR: .*|UNREACHABLE executed.*)"
)


def _file(place: str | None) -> str:
    return (place or "").rpartition("/")[2]


def _diagnostic(log: Log, line: int) -> Event | None:
    """That of a compiler, a linker, an MLIR pass or FileCheck, with the source line that it quotes."""
    if not (found := _DIAGNOSTIC.search(log[line])):
        return None
    message = found[2] or found[3] or found[4] or ""
    quotes = "^" in log[line + 2] or "|" in log[line + 1][:10]
    log.take(line, line + 2 * quotes)
    if _FILECHECK.match(message):
        pattern = log[line + 1].strip("/;#| \t") if quotes else message
        verb = "found" if "excluded" in message else "did not find"
        return Event(
            line, f"FileCheck {verb} {pattern}", place=_file(found[1]), exact=(pattern,), compares=True
        )
    return Event(line, message, signature=named("kernel does not compile"), place=_file(found[1]))


def _failed_check(log: Log, line: int) -> Event | None:
    """C's `assert`, the checks of glog and Abseil, and glibc's of its heap."""
    if heap := _HEAP.match(log[line]):
        return Event(line, heap[0], signature=named("failed check"), uncaught=True)
    if not (found := _CHECK.search(log[line])):
        return None
    context = " ".join(log.lines[max(line - 6, 0) : line + 1]) if not found[1] else log[line]
    is_compilers = re.search(r"llvm::|mlir::|/llvm/|lib/Dialect", context)
    signature = named("compiler error" if is_compilers else "failed check")
    message = found[2] or f"Assertion `{found[3]}' failed"
    return Event(line, message, signature=signature, place=_file(found[1]), uncaught=True)


def _terminate(log: Log, line: int) -> Event | None:
    """An exception that nothing caught. A harness may print its `what()` without `terminate`."""
    ended = _TERMINATE.search(log[line])
    # Other ranks' lines may stand between the two.
    at = next((at for at in range(line, line + 4 * bool(ended) + 1) if _WHAT.search(log[at])), None)
    what = None if at is None or log.taken[at] else _WHAT.search(log[at])
    if not (ended or what):
        return None
    kind, said = (ended[1] or ended[2] or "", ended[3] or "") if ended else ("", "")
    if what and at is not None:
        log.take(line := at, at)
        said = what[2] or log[at + 1].strip()
    message = ": ".join(filter(None, dict.fromkeys((kind, said)))) or log[line].strip()
    event = classified(Event(line, message, place=_file(what[1] if what else ""), uncaught=True))
    if ended and not event.signature:
        event.signature, event.weight = named("uncaught exception"), Weight.FAILURE
    return event


def _sanitizer(log: Log, line: int) -> Event | None:
    text = log[line]
    if (topic := topic_of(text)) and topic.name == "sanitizer cannot start":
        return Event(line, text.strip(), signature=topic, uncaught=True)
    undefined, found = _UNDEFINED.search(text), _SANITIZER.search(text)
    if undefined:
        what, last = undefined[2].partition(": ")[0], line
    elif found:
        what = {"SEGV": "segfault", "detected memory leaks": "memory leak"}.get(found[2], found[2])
        what = "memory leak" if "byte" in what or "Leak" in found[1] else what
        last = line + len(log.until(line + 1, _REPORT_ENDS.search, 400)) * ("SUMMARY" not in text)
    else:
        return None
    event = Event(line, what, signature=named("sanitizer report"), uncaught=True)
    event.frames, event.place = native_stack(log, line + 1), _file(undefined[1] if undefined else "")
    if not undefined and not re.search(r"(?:ERROR|WARNING): \w+Sanitizer", text):
        event.weight = Weight.ENDING  # It only sums a report up.
    if not undefined and _REPORT_ENDS.search(log[last + 1]):
        log.take(line, last + ("ERROR" not in log[last + 1]))
    return event


def _signal(log: Log, line: int) -> Event | None:
    """What a dying process says of itself, through Python, Abseil, glog, LLVM, Open MPI or gdb."""
    if not (found := _SIGNAL.search(log[line])):
        return None
    said = next(filter(None, found.groups()), "")
    if found[5] or found[6]:
        message = found[6] or "the compiler crashed"
        return Event(line, message, signature=named("compiler error"), uncaught=True)
    signature = death_in(said.replace("Aborted", "SIGABRT")) or death_in(f"by signal {said}")
    return Event(line, said, signature=signature, uncaught=True)


DIAGNOSTIC = Grammar(("error: ", "undefined reference"), _diagnostic)
FAILED_CHECK = Grammar(("check failed", "assertion ", "(): ", "corrupt", " detected *"), _failed_check)
TERMINATE = Grammar(("terminat", "what():"), _terminate)
SANITIZER = Grammar(("sanitizer", "asan runtime", "runtime error: ", "shadow memory"), _sanitizer)
SIGNAL = Grammar(("fatal python", "*** sig", "signal", "please submit", "llvm error", "unreachable"), _signal)
