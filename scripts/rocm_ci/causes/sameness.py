"""Makes the key by which a later run tells whether a test still fails in the same way.

It holds all the events of all the test's failures, how often each came and how large each numerical error
was. Whatever it missed could pass as an old failure.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from heapq import nlargest

from rocm_ci.causes.diagnosis import decisive_event, diagnose, kernel_of
from rocm_ci.causes.evidence import Evidence
from rocm_ci.causes.released.keys import released_key
from rocm_ci.events.event import LINE_LIMIT, Event, Weight
from rocm_ci.events.kernels import comparable
from rocm_ci.events.masks import masked, without_temporary_files
from rocm_ci.events.messages import codes_in
from rocm_ci.events.stacks import below_the_test, described
from rocm_ci.journal.failure_keys import failure_key
from rocm_ci.signatures import own_text
from rocm_ci.terms import without_addresses
from rocm_ci.text import CUT, errors_in

_SUBTEST = re.compile(r"--- .* \((?:setup|call|teardown)\) ---$", re.MULTILINE)
_LINE_NUMBER = re.compile(r"(?<=\w)(\.[a-z]{1,4}):\d+")  # It moves with every edit above it.
_OWN_STATUS = re.compile(r"(?:code|status)[ :=]{1,3}[1-9]\d?\b")
_BARE_ASSERTION = re.compile(r"assert \w+|AssertionError")
# Masking takes these for numbers or paths: a type, an architecture, and a name such as `gemm/nn`.
_NAMES = re.compile(
    r"\b(?:(?:b?float|u?int|complex|[bt]?f|fp)\d+|gfx\w+)|(?<![\w./-])[a-z_]+(?:/[a-z_]+)+(?![\w./-])"
)
_LIT_COMMAND = "RUN: at line "
_LAST_LINES = 10
_MOST_SIZES = 8  # Of the errors that one check finds.


def key_of(failures: Sequence[Evidence], also_as_released: bool = False) -> str:
    """The key of all of a test's failures. Their order and the number of attempts do not count."""
    attempts: dict[int, Counter[object]] = {}
    measured: defaultdict[tuple[int, object], list[float]] = defaultdict(list)
    kernels: set[str] = set()
    for evidence in failures:
        if kernel := kernel_of(evidence):
            kernels.add(comparable(kernel))
        counts = attempts.setdefault(id(evidence.attempt), Counter())
        for part, count, measures in _parts(evidence):
            counts[part] += count * evidence.failure.times
            for measure, size in measures.items():
                measured[id(evidence.attempt), (part, measure)].append(size)
    sizes: dict[object, float] = {}
    for (_, what), found in measured.items():  # By rank, or one large error would hide another's growth.
        for rank, size in enumerate(nlargest(_MOST_SIZES, found)):
            sizes[what, rank] = max(size, sizes.get((what, rank), 0))
    most: Counter[object] = Counter()
    for counts in attempts.values():
        most |= counts
    return failure_key(most, sizes, released_key(failures) if also_as_released else None, kernels)


def _parts(evidence: Evidence) -> Iterator[tuple[object, int, dict[str, float]]]:
    """What a failure is made of, each with its count and its sizes."""
    failure, decisive = evidence.failure, decisive_event(evidence)
    subtest = _SUBTEST.search(own_text(evidence.readable))
    whole: tuple[object, ...] = (failure.outcome, without_addresses(subtest[0]) if subtest else "")
    if failure.part:
        whole += (without_temporary_files(without_addresses(failure.part)),)
    if failure.outcome != "timeout" and (commands := evidence.readable.count(_LIT_COMMAND)):
        whole += (commands,)  # lit stops at the first that fails.
    died = failure.outcome in ("crashed", "timeout")
    if decisive.kind == "timeout":  # Where the limit struck is chance.
        yield (*whole, "timeout", evidence.attempt.phase), 1, {}
    elif died or (decisive.signature and decisive.signature.apart == "frame"):
        place = [without_temporary_files(_LINE_NUMBER.sub(r"\1", words)) for words in diagnose(evidence).site]
        yield (*whole, *place, *codes_in(failure.message[:200])), 1, {}
    else:
        yield (*whole, evidence.attempt.status, *codes_in(failure.message[:200])), 1, {}
    told_apart = any(one.weight is Weight.FAILURE and not one.captured for one in evidence.events)
    told_apart &= not _BARE_ASSERTION.fullmatch(decisive.message)  # Then only the output says what failed.
    repeated: set[object] = set()
    for event in evidence.events:
        # A launcher ends the peers of a failed process by a signal, and how many it finds is chance.
        by_chance = event.weight is Weight.EXIT and (died or not _OWN_STATUS.search(event.message))
        if by_chance or (event.logged and (died or (told_apart and event.captured))):
            continue
        if event.kind == "timeout" and event.weight is Weight.FAILURE:
            event = replace(event, frames=(), exact=() if event.statement else event.exact)
        part = (whole, _identity(event, evidence))
        if not (died and part in repeated and event.signature):  # Each thread of a dying process may say it.
            yield part, event.count, dict(event.sizes)
        repeated.add(part)
        if not event.signature:
            yield from (((part, masked(line)), 1, {}) for line in event.further)
    if not died and decisive.weight <= Weight.SUMMARY:
        yield from _unread_lines(evidence)
    if "[rocm-ci cut" in evidence.readable and CUT.search(evidence.readable) and not died:
        yield "cut", errors_in(evidence.readable), {}


def _identity(event: Event, evidence: Evidence) -> tuple[object, ...]:
    said = event.message if event.words is None else event.words
    words = masked(said), *_NAMES.findall(without_temporary_files(said[:LINE_LIMIT]))
    frames = (
        below_the_test(event.frames, evidence.function)[:2] if event.kind != "sanitizer" else event.frames[:3]
    )
    places = event.place.partition(":")[0], *map(described, frames)
    return event.kind, words, *event.exact, *map(without_temporary_files, places)


def _unread_lines(evidence: Evidence) -> Iterator[tuple[object, int, dict[str, float]]]:
    """Where no grammar finds the failure, the log's last lines may tell it in words of their own."""
    lines = [line for line in evidence.lines.lines[-500:] if line.strip()]
    counts = Counter(map(masked, lines))
    for words in set(map(masked, lines[-_LAST_LINES:])):
        yield words, counts[words], {}
