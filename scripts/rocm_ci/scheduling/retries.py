"""Retries as experiments: which failure is tried again, what changes, and what that showed."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, takewhile

from rocm_ci.journal.records import FAILURES, Finding, Outcome
from rocm_ci.scheduling.cases import Case, in_file_order
from rocm_ci.scheduling.messages import AttemptSummary, PlannedAttempt, Policy
from rocm_ci.scheduling.queue import Slot, SlotState

FLAKE_ATTEMPTS = 3  # Further ones for a known flake, which only a pass excuses.
MOST_CONTROLS = 2  # On the same card, for one test.
MOST_IN_A_BATCH = 50  # Of reruns, or of skips to confirm. Further ones are left to other workers.
NEIGHBOUR_SECONDS = 300  # So much of each neighbour's earlier work is run again with a contention retry.


@dataclass(frozen=True, slots=True)
class FailureContext:
    """Where a failure happened."""

    cards: frozenset[str]
    neighbours: tuple[str, ...]  # The tests that ran on its card at the time.
    predecessors: tuple[str, ...]
    hardware: bool
    event: object

    @classmethod
    def of(cls, slot: Slot, result: AttemptSummary) -> "FailureContext":
        beside: list[Case] = []
        for mate in slot.mates:
            latest = chain(reversed(mate.ran), reversed(mate.ran_before))
            beside += reversed([case for case, _ in takewhile(lambda ran: ran[1] > slot.since, latest)])
            if mate.planned and mate.state is SlotState.RUNNING:
                beside.append(mate.planned.case)
        neighbours = tuple(case.key[0] for case in beside[-20:])
        return cls(slot.cards, neighbours, slot.process.last_ids, result.hardware, result.event)


@dataclass(slots=True)
class _Replay:
    """The controls around a batch of contention retries."""

    left: int = 0
    leaks: bool = False  # One ran out of memory with no neighbour.


@dataclass(slots=True)
class _Retried:
    """One test's retries so far."""

    context: FailureContext  # Of the failure that the finding is about.
    has_had_experiment: bool = False
    last: tuple[PlannedAttempt, Outcome, frozenset[str]] | None = None  # With its outcome and its cards.
    resets: set[object] = field(default_factory=set)  # Those of its own card that ended it.
    later: tuple[Case, ...] = ()  # Its neighbours' tests that one worker would run after it.
    replay: _Replay | None = None
    is_fatal: bool = False  # It has ended a process.


class Retries:
    """Plans the retries, and keeps them until a slot takes them."""

    def __init__(self, rank: Callable[[Case], int]) -> None:
        self._rank = rank  # A test's place in the listing.
        self._urgent: list[PlannedAttempt] = []  # Those that need a certain slot, or that others wait for.
        self._reruns: deque[PlannedAttempt] = deque()  # Those that any slot may take, and that can wait.
        self._tests: dict[Case, _Retried] = {}

    def __len__(self) -> int:
        return len(self._urgent) + len(self._reruns)

    def __iter__(self) -> Iterator[PlannedAttempt]:
        return chain(self._urgent, self._reruns)

    def after_failure(
        self, failed: PlannedAttempt, result: AttemptSummary, slot: Slot, policy: Policy, can_move: bool
    ) -> PlannedAttempt | None:
        """The retry that is due, if one is. With `can_move`, it may be the card, and there is another."""
        context = FailureContext.of(slot, result)
        test = self._tests.setdefault(failed.case, _Retried(context))
        test.is_fatal |= result.breaks_process
        test.resets |= {result.event} - {None}
        if failed.kind == "same card" and can_move:  # That was the control, which uses up no rerun.
            if result.event and context.neighbours and len(test.resets) <= MOST_CONTROLS:
                return replace(failed, event=result.event)  # A neighbour may have caused that reset.
            return replace(failed, kind="device", controlled=True, event=result.event)
        allowed = failed.case.reruns + FLAKE_ATTEMPTS * result.known_flake
        accepted = result.tolerated or result.old
        asked = result.may_rerun and not accepted and failed.number <= allowed
        experiment = result.blame in ("device", "contention") and not test.has_had_experiment
        # A rule may fit a neighbour's reset, and must not hide the test's own result.
        hidden = bool(accepted and result.event and context.neighbours and not failed.alone)
        if not asked and not experiment:
            return replace(failed, alone=True) if hidden and not failed.is_first else None
        if experiment:
            test.has_had_experiment, test.context = True, context
        cards = frozenset({result.card}) if result.card else context.cards
        retry = PlannedAttempt(failed.case, "rerun", cards, not asked, failed.number + 1, result.event)
        if result.blame == "device":
            retry.kind = "same card" if experiment and not result.hardware else "device"
            retry.controlled, retry.alone = result.hardware, hidden and not can_move
        elif result.blame == "contention":
            retry.kind = "contention"
            if experiment and context.neighbours:
                retry.controlled, retry.extra, retry.number = True, True, failed.number
                retry.before, test.later = self._around(failed.case, slot, policy)
        else:
            retry.shares = not result.breaks_process
        return retry

    def _around(self, failed: Case, slot: Slot, policy: Policy) -> tuple[tuple[Case, ...], tuple[Case, ...]]:
        """The tests to run before and after a contention retry: all whose memory may have been on its card.

        Without the neighbours' tests, a leak that is spread over processes would look like contention.
        """
        beside: list[Case] = []
        for mate in slot.mates if policy.pools_tests else ():
            beside += (case for case, ended in mate.ran if ended <= mate.ran[0][1] + NEIGHBOUR_SECONDS)
            if mate.planned and mate.state is SlotState.RUNNING and not failed.groups:
                beside.append(mate.planned.case)
        ended = {case for mate in slot.mates for case, _ in mate.ran}
        sooner = [
            one for one in beside if one in ended and (failed.groups or self._rank(one) < self._rank(failed))
        ]
        before = dict.fromkeys(chain(sooner, (case for case, _ in slot.ran[slot.process_from :])))
        before.pop(failed, None)
        return tuple(before), tuple(case for case in beside if case not in before)

    def add(self, retry: PlannedAttempt, can_wait: bool = False) -> None:
        (self._reruns if can_wait else self._urgent).append(retry)

    def put_back(self, retry: PlannedAttempt) -> None:
        """Takes back a retry that its slot can no longer make."""
        retry.in_place = False
        self._urgent.insert(0, retry)

    def take(self, suits: Callable[[PlannedAttempt], bool]) -> PlannedAttempt | None:
        if urgent := next(filter(suits, self._urgent), None):
            self._urgent.remove(urgent)
            return urgent
        return self._reruns.popleft() if self._reruns and suits(self._reruns[0]) else None

    def replay_for(self, retry: PlannedAttempt, policy: Policy) -> list[PlannedAttempt]:
        """A retry after its earlier tests. Contention retries that can share those come along."""
        if policy.batches and retry.shares:
            alike = (one for one in self._reruns if one.shares and one.case.path == retry.case.path)
            others = set(islice(alike, MOST_IN_A_BATCH))
            self._reruns = deque(one for one in self._reruns if one not in others)
            return sorted([retry, *others], key=lambda one: in_file_order(one.case))
        replay: dict[Case, PlannedAttempt] = {}
        batch = set()
        for one in (retry, *filter(_can_be_batched, self._urgent if _can_be_batched(retry) else ())):
            same_card = policy.pools_tests and one.cards == retry.cards
            if one.case not in replay and (same_card or one.before[: len(replay)] == tuple(replay)):
                controls = (case for case in one.before if case not in replay and case is not one.case)
                replay |= {case: PlannedAttempt(case, "control", serves=one) for case in controls}
                replay[one.case] = one
                batch.add(one)
        self._urgent = [one for one in self._urgent if one not in batch]
        if retry.kind == "contention" and retry.controlled:
            self._add_later_tests(replay)
        return list(replay.values())

    def _add_later_tests(self, replay: dict[Case, PlannedAttempt]) -> None:
        retries = [one for one in replay.values() if not one.serves]
        fatal = {case for case, test in self._tests.items() if test.is_fatal}
        controls = _Replay()
        for retry in retries:
            test = self._tests[retry.case]
            test.replay = controls
            later = [case for case in test.later if case not in replay and case not in fatal]
            replay |= {case: PlannedAttempt(case, "control", serves=retry) for case in later}
        controls.left = len(replay) - len(retries)

    def learn_from_replay(self, retry: PlannedAttempt, result: AttemptSummary) -> None:
        """Takes in the result of a control that was run for this retry."""
        if retry.kind == "contention" and (controls := self._tests[retry.case].replay):
            controls.leaks |= result.outcome in FAILURES and result.blame == "contention"
            controls.left = 0 if result.breaks_process else controls.left - 1

    def learn(self, retry: PlannedAttempt, result: AttemptSummary, slot: Slot) -> None:
        if retry.kind != "control":
            self._tests[retry.case].last = (retry, result.outcome, slot.cards)

    def findings(self, out_of_use: Collection[str]) -> Iterator[tuple[Case, Finding]]:
        always_fail = (test for test in self._tests.values() if test.last and test.last[1] in FAILURES)
        # A test that resets its card each time ends the others on that card, which are not to blame.
        caused = {reset for test in always_fail if len(test.resets) > 1 for reset in test.resets}
        for case, test in self._tests.items():
            if test.last:
                context = test.context
                taken_out = not context.cards.isdisjoint(out_of_use)
                finding = _finding(context, taken_out, context.event in caused, *test.last)
                if finding.kind == "contention" and test.replay and (test.replay.leaks or test.replay.left):
                    why = (
                        "ran out of memory in one process too"
                        if test.replay.leaks
                        else "did not all run again"
                    )
                    finding = Finding(
                        "passed in a fresh process", f"It passed alone, but its card's tests {why}."
                    )
                finding.neighbours, finding.predecessors = context.neighbours, context.predecessors
                yield case, finding


def _can_be_batched(retry: PlannedAttempt) -> bool:
    return retry.kind == "contention" and retry.controlled and not retry.case.groups


def _finding(
    context: FailureContext,
    taken_out: bool,
    reset_by_neighbour: bool,
    retry: PlannedAttempt,
    outcome: Outcome,
    cards: frozenset[str],
) -> Finding:
    moved = bool(cards) and cards.isdisjoint(context.cards)
    relieved = retry.kind == "contention" and retry.controlled
    where = "on another card" if moved else "in a fresh process"
    if relieved:
        where = "alone on a card" + (", after the same earlier tests" if retry.before else "")
    if retry.in_place:
        where = "in place"
    if taken_out and retry.kind == "device" and outcome in ("passed", "xpassed", "xfailed"):
        ended = "failed as expected" if outcome == "xfailed" else "passed"
        return Finding(
            "device", f"It {ended} {where}, and its first card was taken out of use.", explained=True
        )
    if outcome not in ("passed", "xpassed"):
        again = "failed again" if outcome in FAILURES else f"did not pass either ({outcome})"
        return Finding("reproducible", f"It {again} {where}.")
    if context.hardware:
        return Finding("device", f"It passed {where}; its first card had a memory error.", explained=True)
    if reset_by_neighbour:
        return Finding("device", f"It passed {where}; another test had reset its card.", explained=True)
    if relieved:
        return Finding("contention", f"It passed {where}; its first card was shared.", explained=True)
    if retry.in_place:
        return Finding("passed in place", "It passed when tried again at once, in its group's process.")
    if retry.kind == "device" and moved:
        return Finding("device", f"It passed {where}, but its first card was not found faulty.")
    message = "It passed in a fresh process."
    if retry.kind == "same card" and cards:
        message = "It passed in a fresh process on the same card, so the card is not to blame."
    alone = retry.kind == "contention" and not context.neighbours
    message += " No other test was running on its card when it failed." * alone
    return Finding("passed in a fresh process", message)
