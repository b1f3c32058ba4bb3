"""Resolves the stages of one mode, with their arguments, and decides which of them share a job."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rocm_ci.config import keys
from rocm_ci.config.source import Layers, Source
from rocm_ci.plan import KINDS, BazelOptions, Stage
from rocm_ci.settings.shapes import Section
from rocm_ci.settings.values import quoted, suggest

DEFAULT_RUNNER = ("linux-x86-64-4gpu-amd-gfx942",)
LAST_WAVE = 1  # The workflow has one matrix for jobs that wait for others.

_BUILT_IN = {
    "single-gpu": Section({"pytest": (), "allow-empty": True, "multi-gpu-marked": False}),
    "multi-gpu": Section({"pytest": (), "allow-empty": True, "multi-gpu-marked": True, "gpus": "all"}),
}
_COMMON_FIELDS = (
    "allow-empty",
    "gpus",
    "timeout",
    "reruns",
    "workers",
    "workers-per-card",
    "arch",
    "min-gpus",
)
_PYTEST_FIELDS = ("lazy", "isolate", "import-timeout", "shorten-hangs", "multi-gpu-marked")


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
        kind = _kind(own)
        if not own.get("skip"):
            needs = tuple(need for need in own.get("needs", ()) if need in resolved)
            # A stage names its runner for the hardware that it needs, so only a mode overrules that.
            runner = Layers((source.top, source.inputs, section, *overrides)).get("runner")
            layers = Layers((source.top, section, source.inputs, *overrides))
            place = Placement(runner or DEFAULT_RUNNER, layers.get("shards", 1) if KINDS[kind].lists else 1)
            stage = replace(_stage(name, kind, layers, own), needs=needs)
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


def _kind(own: Layers) -> str:
    section = own.sections[0]
    kinds = [kind for kind in keys.KIND_KEYS if kind in section.settings]
    if len(kinds) != 1:
        found = " and ".join(kinds) or "none"
        raise section.node.error(
            f"a stage needs exactly one of {', '.join(keys.KIND_KEYS)}, but this has {found}."
        )
    [kind] = kinds
    foreign = {*keys.KIND_KEYS}.union(*keys.KEYS_OF_KIND.values()) - {kind, *keys.KEYS_OF_KIND[kind]}
    for layer in own.sections:
        for key in layer.settings:
            if key in foreign:
                raise layer.place(key).error(f"means nothing to a `{kind}` stage. Remove it.")
        if kind != "pytest" and not layer.settings.get(kind, True):
            raise layer.place(kind).error("is empty. Say what the stage runs.")
    return kind


def _stage(name: str, kind: str, layers: Layers, own: Layers) -> Stage:
    common: dict[str, Any] = {
        "traits": KINDS[kind],
        "env": own.env(),
        "may_fail": own.get("allow-failure", False),
        "directory": own.get("working-directory", ""),
        "skip_if_few_gpus": layers.get("too-few-gpus") == "skip",
        "never_stops": KINDS[kind].lists and not layers.get("stop-hopeless", True),
        "pin": None if layers.get("pin") == "both" else layers.get("pin"),
        **layers.fields(_COMMON_FIELDS),
    }
    if kind == "run":
        # A limit that was set for single tests would cut a whole command short.
        common["timeout"] = own.get("timeout")
        return Stage(name, "run", command=own.get("run"), junit=own.get("junit", ()), **common)
    common["exclude"] = tuple(item for items in own.all("exclude") for item in items)
    if kind in ("gtest", "ctest", "scripts"):
        paths = (own.get(kind),) if kind == "ctest" else own.get(kind)
        fields = layers.fields(("import-timeout", "shorten-hangs", *(["isolate"] if kind == "gtest" else [])))
        arguments = tuple(argument for arguments in own.all("args") for argument in arguments)
        return Stage(name, paths=paths, args=arguments, **{"kind": kind, **fields, **common})
    lists = [
        own.get(kind),
        *(part.settings.get(key, ()) for part in layers.sections for key in ("args", f"{kind}-args")),
    ]
    if kind == "pytest":
        if ranks := own.get("ranks"):
            common = {"gpus": ranks, **common, "ranks": ranks}
        return Stage(name, args=join_pytest_arguments(lists), **layers.fields(_PYTEST_FIELDS), **common)
    bazel = BazelOptions(
        command=own.get("wrapper") or BazelOptions.command,
        **own.fields(("startup", "ignore-file", "ignore-command", "remote", "wrapper-adds-verb")),
    )
    return Stage(name, "bazel", args=join_arguments(lists), bazel=bazel, **common)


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


# `-m slow`, `-mslow` and `-m=slow`, also after flags that take no value, as in `-qm slow`.
_EXPRESSION_FLAG = re.compile(r"-([lqsvx]*)([km])=?(.*)", re.DOTALL)


def join_arguments(lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Joins argument lists. Options stay options: whatever follows `--` in any comes after all of them."""
    options: list[str] = []
    operands: list[str] = []
    for arguments in lists:
        end = arguments.index("--") if "--" in arguments else len(arguments)
        options += arguments[:end]
        operands += arguments[end + 1 :]
    return (*options, "--", *operands) if operands else tuple(options)


def join_pytest_arguments(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Joins argument lists, and their `-m` and `-k` with `and`, since pytest obeys only the last of each."""
    for letter in "mk":
        split = [_take_expression(arguments, letter) for arguments in lists]
        given = [expression for _, expression in split if expression is not None]
        if len(given) > 1:
            combined = " and ".join(f"({expression})" for expression in given if expression)
            lists = [*(rest for rest, _ in split), (f"-{letter}", combined)]
    return join_arguments(lists)


def _take_expression(arguments: Sequence[str], letter: str) -> tuple[list[str], str | None]:
    """The arguments without that flag, and its last expression."""
    rest: list[str] = []
    expression = None
    remaining = iter(arguments)
    for argument in remaining:
        found = _EXPRESSION_FLAG.fullmatch(argument)
        if argument == "--":
            rest += [argument, *remaining]
        elif not found or found[2] != letter:
            rest.append(argument)
        elif (value := found[3] or next(remaining, None)) is None:
            rest.append(argument)  # pytest will say that its expression is missing.
        else:
            rest += [f"-{found[1]}"] if found[1] else []
            expression = value.strip()
    return rest, expression
