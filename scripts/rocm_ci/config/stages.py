"""Resolves the stages of one mode, with their arguments, and decides which of them share a job."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from rocm_ci.config import keys
from rocm_ci.config.source import Source
from rocm_ci.frameworks.registry import FRAMEWORKS
from rocm_ci.plan import Stage
from rocm_ci.runner.framework import Framework
from rocm_ci.settings.shapes import Layers, Section
from rocm_ci.settings.values import quoted, suggest

DEFAULT_RUNNER = ("linux-x86-64-4gpu-amd-gfx942",)
LAST_WAVE = 1  # The workflow has one matrix for jobs that wait for others.

_BUILT_IN = {
    "single-gpu": Section({"pytest": (), "allow-empty": True, "multi-gpu-marked": False}),
    "multi-gpu": Section({"pytest": (), "allow-empty": True, "multi-gpu-marked": True, "gpus": "all"}),
}
# A plan's digest must last, so a stage stores these even where its framework ignores them.
_STORED = ("allow-empty", "gpus", "timeout", "reruns", "workers", "workers-per-card", "arch", "min-gpus")
_STORED_IF_IT_LISTS = ("import-timeout", "shorten-hangs")


class Placement(NamedTuple):
    """Where a stage runs. Stages with the same place share a job, or a set of shards."""

    runner: tuple[str, ...]
    shards: int
    wave: int = 0  # 1 for a job that waits for others, whose stages it needs.


@dataclass(frozen=True)
class PlacedStage:
    stage: Stage
    place: Placement
    own: Layers  # What the stage itself sets, and what its mode changes in it.


def resolve_stages(source: Source, mode: Layers) -> dict[str, PlacedStage]:
    """The mode's stages in order, less those that it skips."""
    defined: dict[str, Section] = source.top.settings.get("stages", _BUILT_IN)
    if not defined:
        raise source.top.place("stages").error("there is no stage. Add one, or leave this key out.")
    changes: dict[str, list[Section]] = {name: [] for name in defined}
    for changed in mode.all("stages"):
        for name, change in changed.items():
            if name not in defined:
                raise change.node.error(f"there is no such stage to change. {suggest(name, defined)}")
            changes[name].append(change)
    resolved: dict[str, PlacedStage] = {}
    for position, (name, section) in enumerate(defined.items()):
        own, overrides = Layers((section, *changes[name])), (*mode.sections, *changes[name])
        _check_needs(own, list(defined)[:position], list(defined))
        framework = _framework(own)
        if not own.get("skip"):
            needs = tuple(need for need in own.get("needs", ()) if need in resolved)
            # A stage names its runner for the hardware that it needs, so only a mode overrules that.
            runner = Layers((source.top, source.inputs, section, *overrides)).get("runner")
            layers = Layers((source.top, section, source.inputs, *overrides))
            shards = layers.get("shards", 1) if "shards" in framework.heeds else 1
            place = Placement(runner or DEFAULT_RUNNER, shards)
            stage = replace(_stage(name, framework, layers, own), needs=needs)
            place = _after(place, [resolved[need].place for need in needs], own)
            resolved[name] = PlacedStage(stage, place, own)
    if not resolved:
        raise mode.place("stages").error("this mode skips every stage. Keep one, or remove the mode.")
    return resolved


def _check_needs(own: Layers, earlier: list[str], everything: list[str]) -> None:
    for need in own.get("needs", ()):
        if need not in everything:
            raise own.place("needs").error(f"there is no stage {quoted(need)}. {suggest(need, everything)}")
        if need not in earlier:
            raise own.place("needs").error(f"stages run in order, so move {quoted(need)} above this one.")


def _framework(own: Layers) -> Framework:
    section = own.sections[0]
    kinds = [kind for kind in FRAMEWORKS if kind in section.settings]
    if len(kinds) != 1:
        found = " and ".join(kinds) or "none"
        raise section.node.error(
            f"a stage needs exactly one of {', '.join(FRAMEWORKS)}, but this has {found}."
        )
    [kind] = kinds
    framework = FRAMEWORKS[kind]
    foreign = keys.FRAMEWORK_KEYS.keys() - framework.keys
    for layer in own.sections:
        for key in layer.settings:
            if key in foreign:
                raise layer.place(key).error(f"means nothing to a `{kind}` stage. Remove it.")
        if not (framework.key.shape.reads_empty or layer.settings.get(kind, True)):
            raise layer.place(kind).error("is empty. Say what the stage runs.")
    return framework


def _stage(name: str, framework: Framework, layers: Layers, own: Layers) -> Stage:
    stage = Stage(
        name,
        framework.name,
        traits=framework.traits,
        args=sum(own.lists("args"), ()),
        exclude=sum(own.lists("exclude"), ()),
        env=own.env(),
        may_fail=own.get("allow-failure", False),
        directory=own.get("working-directory", ""),
        skip_if_few_gpus=layers.get("too-few-gpus") == "skip",
        never_stops="stop-hopeless" in framework.heeds and not layers.get("stop-hopeless", True),
        isolate=layers.get("isolate", "worker") if "isolate" in framework.heeds else "worker",
        pin=None if layers.get("pin") == "both" else layers.get("pin"),
        **layers.fields(_STORED + (_STORED_IF_IT_LISTS if framework.traits.lists else ())),
    )
    return framework.build(stage, own, layers)


def _after(place: Placement, needed: list[Placement], own: Layers) -> Placement:
    """Places a stage after needed ones that run elsewhere or in shards: a job knows only its own results."""
    beside = Placement(place.runner, 1) if place.shards == 1 else None
    wave = max((other.wave + (other._replace(wave=0) != beside) for other in needed), default=0)
    if wave > LAST_WAVE:
        raise own.place("needs").error(
            "this would wait for a job that itself waits for another, and the workflow has only two rounds. "
            "Put two stages of the chain on the same runner, without shards."
        )
    return place._replace(wave=wave)
