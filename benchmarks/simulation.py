"""Drives the real scheduler on a simulated clock, with simulated workers."""

import heapq
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rocm_ci.scheduling.messages import (
    Abandon,
    AttemptSummary,
    Finish,
    Policy,
    Probe,
    Run,
    Settle,
    Start,
    TakeOutOfUse,
    Withdraw,
)
from rocm_ci.scheduling.queue import SlotState
from rocm_ci.scheduling.scheduler import Scheduler


@dataclass
class Simulation:
    leases: list  # The cards of each slot.
    cases: list
    behave: object  # (planned, slot) -> its AttemptSummary. A "timeout" hangs until the scheduler's limit.
    policy: Policy = field(default_factory=Policy)
    start_seconds: float = 1.0
    starts: object = lambda slot: True  # Whether a worker gets as far as being ready.
    healthy: object = lambda card: True
    halt_at: float | None = None
    watch: object = lambda simulation, command: None
    tick: float = 0.25
    density: object = None

    def run(self):
        self.now = 0.0
        self.scheduler = Scheduler(self.leases, density=self.density)
        self.attempts = defaultdict(list)  # By case: (planned, facts, slot).
        self.settled = Counter()
        self.drained = set()
        self.hang_seconds = 0.0
        self._events, self._order = [], itertools.count()
        self._hanging = {}  # By slot: the planned, and when it began.
        self._generation, self._permits = Counter(), Counter()
        self._obey(self.scheduler.tick(0.0))
        while not self.scheduler.finished:
            self._step()
            assert self.now < 1e7, "the run never ends"
        return self

    def _step(self):
        waiting = self._hanging or any(
            slot.state in (SlotState.IDLE, SlotState.EMPTY) for slot in self.scheduler.slots
        )
        if self._events and (not waiting or self._events[0][0] <= self.now + self.tick):
            self.now, _, action = heapq.heappop(self._events)
            action()
        else:
            assert self._events or self._hanging, "the run is stuck"
            self.now += self.tick
            self._obey(self.scheduler.tick(self.now))
        if self.halt_at is not None and self.now >= self.halt_at and not self.scheduler.halted:
            self._obey(self.scheduler.halt(self.now))
        for slot in [slot for slot in +self._permits if self.scheduler.should_recall(slot, self.now)]:
            self.scheduler.recalled(slot, self._permits.pop(slot))
        for slot, (planned, began) in list(self._hanging.items()):
            if self.now - began >= self.scheduler.limit(planned.case).seconds:
                del self._hanging[slot]
                self.hang_seconds += self.now - began
                self._end_attempt(
                    slot, planned, AttemptSummary("timeout", self.now - began, breaks_process=True)
                )

    def _later(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def _obey(self, commands):
        for command in commands:
            self.watch(self, command)
            match command:
                case Start(slot):
                    self._later(
                        self.start_seconds, lambda s=slot, g=self._generation[slot]: self._started(s, g)
                    )
                case Run(slot, planned, _, permits):
                    self._permits[slot] = permits
                    self._begin(slot, planned)
                case Finish(slot) | Abandon(slot):
                    self._generation[slot] += 1
                    self._later(0.01, lambda s=slot: self._obey(self.scheduler.worker_ended(s, self.now)))
                case Settle(case):
                    self.settled[case] += 1
                case Withdraw(cases):
                    for case in cases:
                        del self.settled[case]
                        if earlier := self.attempts.pop(case)[:-1]:
                            self.attempts[case] = earlier
                case Probe(card):
                    self._later(
                        1, lambda c=card: self._obey(self.scheduler.probed(c, self.healthy(c), self.now))
                    )
                case TakeOutOfUse(card):
                    self.drained.add(card)

    def _started(self, slot, generation):
        if generation != self._generation[slot]:
            return
        if not self.starts(slot):
            self._obey(self.scheduler.worker_ended(slot, self.now, failed=True))
            return
        if self.scheduler.unsettled is None:
            self._obey(self.scheduler.collected(self.cases, self.policy, self.now))
        self._obey(self.scheduler.worker_ready(slot, self.now))

    def _begin(self, slot, planned):
        facts = self.behave(planned, slot)
        if facts is None:  # The worker dies before it begins the test.
            self._permits[slot] = 0
            self._later(0.01, lambda: self._obey(self.scheduler.worker_ended(slot, self.now, failed=True)))
        elif facts.outcome == "timeout":
            self._hanging[slot] = (planned, self.now)
        else:
            self._later(facts.seconds, lambda: self._end_attempt(slot, planned, facts))

    def _end_attempt(self, slot, planned, facts):
        if planned.is_first:  # A skip, or a worker's lack of the test, gives way to a second opinion.
            self.attempts[planned.case].clear()
        moves_on = facts.absent and planned.case.groups and not planned.is_first
        if planned.kind != "control" and not (facts.bystander or moves_on):
            self.attempts[planned.case].append((planned, facts, slot))
        goes_on = facts.outcome in ("passed", "skipped") and self._permits[slot] > 0
        self._permits[slot] = self._permits[slot] - 1 if goes_on else 0
        self._obey(self.scheduler.attempt_ended(slot, facts, self.now, goes_on))
        if goes_on:
            self._begin(slot, self.scheduler.slots[slot].planned)
