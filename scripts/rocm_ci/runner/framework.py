"""The contract of a test framework: all that the config and the runner know of one."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from rocm_ci.plan import Stage, Traits
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import Executor
from rocm_ci.runner.foreground import DebugRequest, Foreground
from rocm_ci.settings.shapes import Key, Layers

# The shared keys that work for any executor which lists its cases, with the stage's `timeout` and `reruns`.
USUAL_KEYS = frozenset(
    ("args", "exclude", "timeout", "reruns", "workers", "workers-per-card", "shards", "stop-hopeless")
)


class Guarantee(Enum):
    """What a framework may promise. The contract test holds it to each claim, and the manual lists them."""

    CONTAINS_CRASHES = "A crash or a hang costs one test"
    COMPARES_LISTINGS = "A card that lists other tests is noticed"
    CONFIRMS_SKIPS = "A card that skips other tests is noticed"
    SHARDS = "Shards cover the tests once"
    RERUNS_THE_REST = "A rerun runs only what is left"
    TOLERATES_SAFELY = "A tolerated failure hides no other"


class Need(NamedTuple):
    """What a key needs of a stage in order to have any effect."""

    met_by: Callable[[Stage], object]
    what: str  # Goes on from "it is for".


@dataclass(frozen=True, kw_only=True)
class Framework:
    """One framework's declaration. Its module calls it `FRAMEWORK`, and the registry names the module."""

    name: str  # Its stages' `kind`, and the key that makes a stage one of them.
    title: str
    ids: str  # The form of its tests' ids, for the manual.
    traits: Traits
    guarantees: Collection[Guarantee]

    key: Key
    own_keys: Mapping[str, Key] = field(default_factory=dict)  # For a stage. Other kinds refuse them.
    default_keys: Mapping[str, Key] = field(default_factory=dict)  # For a stage, a mode or the top level.
    job_keys: Mapping[str, Key] = field(default_factory=dict)  # For a mode or the top level.
    heeds: Collection[str] = USUAL_KEYS  # Of the keys that frameworks share. Any other gives a note.
    needs: Mapping[str, Need] = field(default_factory=dict)  # By key, where only some stages heed it.
    # Completes a stage that has the shared keys, from its own settings and from all that reach it.
    build: Callable[[Stage, Layers, Layers], Stage]

    executor: Callable[[StageContext], Executor] | None = None  # None if it schedules its own tests.
    run: Callable[[StageContext], None] | None = None  # By default, the runner drives its executor.
    # For `debug`.
    foreground: Callable[[StageContext, DebugRequest], AbstractContextManager[Foreground]] | None = None

    @property
    def keys(self) -> set[str]:
        """All the keys that have an effect on its stages, but for those that the job itself obeys."""
        return {self.name, *self.own_keys, *self.default_keys, *self.job_keys, *self.heeds}
