"""Retries as experiments: which failure is tried again, what changes, and whom that blames. Pure."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rocm_ci.journal.records import FAILURES, Finding, Outcome
from rocm_ci.scheduling.cases import Case

STRIKES_TO_DRAIN = 2  # Different tests that failed on a card and passed elsewhere.


class AttemptFacts(NamedTuple):
    """What the scheduler needs to know of a finished attempt."""

    outcome: Outcome
    seconds: float = 0.0
    blame: str = "test"  # Its signature's.
    spoiled: bool = False  # Its process is dead or poisoned.
    may_rerun: bool = True
    tolerated: bool = False  # Known issues cover its faults.
    old: bool = False  # It fails as on the base branch, which the gate lets pass.
    reason: str = ""  # Why it was not run.
    absent: bool = False  # This worker does not have the test.
    began: bool = True  # It got past its set-up.
    lethal: str = ""  # The cause, if it killed, poisoned or hung its process.
    event: object = None  # The reset that ended it.
    card: str | None = None  # The card that was reset.
    bystander: bool = False  # That was none of its own.


@dataclass(frozen=True, slots=True)
class Scene:
    """Where a failure happened."""

    cards: frozenset[str]
    shared: bool
    neighbours: tuple[str, ...]
    predecessors: tuple[str, ...]


@dataclass(slots=True, eq=False)
class Trial:
    """One attempt to be made. All but the first get a fresh process, unless they are `in_place`.

    A `device` trial avoids `cards`, and a `contention` trial runs alone on its card. A `control` runs a test
    that passed elsewhere on the suspect `cards`; it is evidence on the card, and no attempt of that test.
    A first attempt that another card's reset ended is made `again`.
    """

    case: Case
    kind: Literal["first", "rerun", "device", "contention", "control", "again"] = "first"
    cards: frozenset[str] = frozenset()
    extra: bool = False  # Beyond the reruns that the user asked for.
    number: int = 1
    event: object = None  # The reset that led to a `device` trial. All of one reset's are one strike.
    # A test of a group is retried at once in its process, or else with the group in a new one.
    in_place: bool = False
    before: tuple[Case, ...] = ()  # Its group's earlier tests, which run again as controls.
    after: tuple[Case, ...] = ()  # Its group's later tests, which wait for it.
    shares: bool = False  # It follows an ordinary failure, so other such reruns may have its process too.
    serves: "Trial | None" = None  # In such a control, the retry that it comes before.

    @property
    def is_first(self) -> bool:
        """Whether the test has no result of its own yet."""
        return self.kind in ("first", "again")


@dataclass(slots=True)
class _Story:
    scene: Scene  # Of the failure that the finding is about.
    experiment: Trial | None = None
    last: tuple[Trial, Outcome, frozenset[str]] | None = None  # The latest retry, its outcome and its cards.


@dataclass
class Retries:
    waiting: list[Trial] = field(default_factory=list)
    reruns: deque[Trial] = field(default_factory=deque)  # Those that any slot may take, and that can wait.
    drained: set[str] = field(default_factory=set)
    strikes: defaultdict[str, list[Case]] = field(default_factory=lambda: defaultdict(list))
    _open: set[Trial] = field(default_factory=set)  # Device trials with no result yet.
    _struck_by: set[object] = field(default_factory=set)  # Resets.
    _stories: dict[Case, _Story] = field(default_factory=dict)

    @property
    def pending(self) -> int:
        return len(self.waiting) + len(self.reruns)

    def after_failure(self, trial: Trial, facts: AttemptFacts, scene: Scene) -> Trial | None:
        """The retry that is due, if one is. The caller gives it its turn."""
        story = self._stories.setdefault(trial.case, _Story(scene))
        kind: Literal["rerun", "device", "contention"] = "rerun"
        if facts.blame in ("device", "contention"):
            kind = "device" if facts.blame == "device" else "contention"
        asked = facts.may_rerun and trial.number <= trial.case.reruns
        if not asked and (kind == "rerun" or story.experiment):
            return None
        cards = frozenset({facts.card}) if facts.card else scene.cards
        retry = Trial(trial.case, kind, cards, not asked, trial.number + 1, facts.event)
        retry.shares = kind == "rerun" and not facts.spoiled
        if kind != "rerun" and not story.experiment:
            story.experiment, story.scene = retry, scene
        if kind == "device":
            self._open.add(retry)
        return retry

    def give_up(self, trial: Trial) -> None:
        self._open.discard(trial)

    def learn(self, trial: Trial, facts: AttemptFacts, cards: frozenset[str]) -> list[str]:
        """Takes in a retry's result. Returns the cards that it convicts."""
        self._open.discard(trial)
        if trial.kind == "control":
            struck = facts.outcome in FAILURES and facts.blame == "device"
        else:
            self._stories[trial.case].last = (trial, facts.outcome, cards)
            struck = trial.kind == "device" and facts.outcome == "passed" and cards.isdisjoint(trial.cards)
        if not struck or (trial.event and trial.event in self._struck_by):
            return []
        self._struck_by.add(trial.event)
        for card in trial.cards:
            if trial.case not in self.strikes[card]:
                self.strikes[card].append(trial.case)
        return sorted(
            card for card in trial.cards - self.drained if len(self.strikes[card]) >= STRIKES_TO_DRAIN
        )

    def suspicion(self, cards: frozenset[str]) -> int:
        """Counts the strikes against these cards, and those that open experiments may yet give them."""
        pending = len({trial.event or trial for trial in self._open if not cards.isdisjoint(trial.cards)})
        return pending + max((len(self.strikes.get(card, ())) for card in cards), default=0)

    def on_probation(self, cards: frozenset[str]) -> bool:
        """Whether these cards get no tests until their experiments end. It bounds a sick card's victims."""
        if not self._open or all(cards.isdisjoint(trial.cards) for trial in self._open):
            return False
        return self.suspicion(cards) >= STRIKES_TO_DRAIN

    def findings(self) -> Iterator[tuple[Case, Finding]]:
        for case, story in self._stories.items():
            if story.last:
                finding = self._finding(story.scene, *story.last)
                finding.neighbours, finding.predecessors = story.scene.neighbours, story.scene.predecessors
                yield case, finding

    def _finding(self, scene: Scene, trial: Trial, outcome: Outcome, cards: frozenset[str]) -> Finding:
        moved = bool(cards) and cards.isdisjoint(scene.cards)
        drained = not self.drained.isdisjoint(scene.cards)
        where = "in a fresh process"
        if moved:
            where = "on another card"
        if trial.kind == "contention" and scene.shared:
            where = "alone on a card"
        if trial.in_place:
            where = "in place"
        if outcome not in ("passed", "xpassed"):
            again = "failed again" if outcome in FAILURES else f"did not pass either ({outcome})"
            return Finding("reproducible", f"It {again} {where}.")
        if drained:
            return Finding("device", f"It passed {where}, and its first card was drained.", explained=True)
        if trial.in_place:
            return Finding("passed in place", "It passed when tried again at once, in its group's process.")
        if trial.kind == "rerun":
            return Finding("passed in a fresh process", "It passed in a fresh process.")
        if scene.shared:
            return Finding("contention", f"It passed {where}; its first card was shared.", explained=True)
        message = f"It passed {where}, but its first card was neither shared nor found faulty."
        return Finding("device" if moved and trial.kind == "device" else "passed in a fresh process", message)
