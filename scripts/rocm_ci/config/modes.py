"""Which modes there are, the plan of each, and which of its stages share a job."""

import math
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import product
from typing import NamedTuple

from rocm_ci.config import keys
from rocm_ci.config.source import Source
from rocm_ci.frameworks.registry import FRAMEWORKS
from rocm_ci.plan import JobPlan, Secret, Stage
from rocm_ci.runner.framework import Framework
from rocm_ci.settings.shapes import Layers, Node, Section
from rocm_ci.settings.values import MAX_JOBS, quoted, suggest

BUILT_IN_MODES = ("py3.11", "py3.12", "py3.13", "py3.14", "asan")
ASAN_PYTHON = "3.11"

_NAMED_FOR_PYTHON = rf"(?:py|python)?({keys.PYTHON_VERSION})"
_PLAN_FIELDS = (
    *("setup", "install", "asan-suppressions", "lsan-suppressions", "core-dumps", "require-gpus"),
    *("check-gpu-use", "probe-timeout", "flaky-is-red", "allow-failure", "artifacts"),
)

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
    owner: str = ""  # The stage that has it to itself.
    wave: int = 0  # 1 for a job that waits for others, whose stages it needs.


@dataclass(frozen=True)
class PlacedStage:
    stage: Stage
    place: Placement
    own: Layers  # What the stage itself sets, and what its mode changes in it.


@dataclass(frozen=True)
class Mode:
    plan: JobPlan
    stages: dict[str, PlacedStage]
    settings: Layers
    build: Layers


def configured_modes(source: Source) -> dict[str, Layers] | None:
    """What each mode overrides. None when the config leaves the modes open."""
    top = source.top.settings
    if "modes" not in top and "matrix" not in top:
        return {f"py{top['python']}": Layers()} if "python" in top else None
    parts = combinations(source.top) if "matrix" in top else {}
    for name, section in top.get("modes", {}).items():
        parts[name] = (*parts.get(name, ()), section)
    place = source.top.place("matrix" if "matrix" in top else "modes")
    if not parts:
        raise place.error("the matrix is empty. Add a mode, or leave this key out.")
    if len(parts) * len(top.get("stages", ())) > keys.MAX_STAGES:
        raise place.error(
            f"modes times stages is past the limit of {keys.MAX_STAGES:,}. Split the config in two."
        )
    return {name: Layers(sections) for name, sections in parts.items()}


def needs_no_config(name: str) -> bool:
    """Whether the name alone says what the mode is."""
    return name == "asan" or bool(re.fullmatch(_NAMED_FOR_PYTHON, name))


def resolve_mode(source: Source, name: str, own: Layers, configured: bool) -> Mode:
    settings = Layers((source.top, source.inputs, _implied(source, name, own), *own.sections))
    build = Layers(tuple(settings.all("build")))
    _check_build(build)
    _check_artifacts(settings)
    stages = resolve_stages(source, own)
    sanitized = settings.get("sanitizer") == "address"
    plan = JobPlan(
        mode=name,
        stages=tuple(placed.stage for placed in stages.values()),
        mode_stages=tuple(stages),
        python=settings.get("python"),
        image=settings.get("image") or None,
        env=settings.env(),
        build=build.get("run", ""),
        wheels=build.get("wheels", ()),
        secrets=_secrets(settings),
        sanitizer="address" if sanitized else None,
        sanitizer_required=sanitized and settings.get("require-instrumented", configured),
        probe=settings.get("probe") or None,
        verdict={key: settings.get(key) for key in keys.VERDICT_KEYS if settings.all(key)},
        known_issues=source.rules_path(settings),
        **settings.fields(_PLAN_FIELDS),
    )
    return Mode(plan, stages, settings, build)


def _implied(source: Source, name: str, own: Layers) -> Section:
    """What a mode's name promises, so that `py3.12` never runs another Python in silence."""
    words = re.split("[-_ ]", name.lower())
    implied = {}
    if not own.all("python") and (version := _python_in(source, name, words)):
        implied["python"] = version
    if "asan" in words and not re.search(r"(no|non|without)[-_ ]asan", name.lower()):
        implied["sanitizer"] = "address"
    if (
        words == ["asan"]
        and all(part.settings.keys() <= keys.CONDITION_KEYS.keys() for part in own.sections)
        and "python" not in source.top.settings
    ):
        implied["python"] = ASAN_PYTHON
    return Section(implied)


def _python_in(source: Source, name: str, words: list[str]) -> str | None:
    for place, word in enumerate(words):
        dotted = re.sub(r"^(py|python)3(?=[0-9])", r"\g<0>.", word)  # tox writes py312.
        # After the first word, a bare version may be another thing's, as in rocm-3.10.
        if (found := re.fullmatch(_NAMED_FOR_PYTHON, dotted)) and (place == 0 or word.startswith("py")):
            return found[1]
        if re.match(r"(py|python)3\.", dotted):
            raise source.top.place("modes").error(
                f"{quoted(name)} names no Python version. Write one such as py3.12, or give it `python`."
            )
    return None


def _check_build(build: Layers) -> None:
    if build.get("runner"):
        if not (build.get("run") and build.get("wheels")):
            raise build.place("runner").error(
                "a build on its own runner hands over only wheels. Give it both `run` and `wheels`."
            )
    elif not build.all("runner"):  # A mode may switch the shared build off with an empty runner.
        for key in ("image", "container-options", "python"):
            if build.get(key):
                raise build.place(key).error(
                    "is for a build in a job of its own. Add `runner`, or remove it."
                )


def _check_artifacts(settings: Layers) -> None:
    for pattern in settings.get("artifacts", ()):
        if pattern.startswith(("/", "~", "!")) or "$" in pattern or re.search(r"[^/]\*\*|\*\*[^/]", pattern):
            raise settings.place("artifacts").error(
                f"{quoted(pattern)} does not fit. Write a path from the working directory, with no variable "
                "and with ** only between slashes, such as logs/**/*.txt."
            )


def _secrets(settings: Layers) -> tuple[Secret, ...]:
    slots: dict[str, Section] = {
        slot: use for layer in settings.all("secrets") for slot, use in layer.items()
    }
    taken: set[tuple[str, str]] = set()
    for use in slots.values():
        if not any(use.settings.values()):
            raise use.node.error("say where the secret goes: a variable's name, or `file`.")
        for target in use.settings.items():
            if target in taken:
                raise use.node.error(f"another secret goes to {quoted(target[1])} too. Give each its own.")
            taken.add(target)
    return tuple(Secret(keys.SECRET_SLOTS[slot], **use.settings) for slot, use in slots.items())


def combinations(top: Section) -> dict[str, tuple[Section, ...]]:
    """Each mode's name, with what it takes from each axis."""
    given, place = dict(top.settings["matrix"]), top.place("matrix")
    nodes = {name.strip(): node for name, node in place.mapping().items()}
    excluded = given.pop("exclude", ())
    axes = [_choices(name, values, nodes[name]) for name, values in given.items()]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise place.error(f"has more combinations than the limit of {MAX_JOBS}. Use fewer values.")
    modes: dict[str, tuple[Section, ...]] = {}
    for choices in product(*(axis.items() for axis in axes)) if axes else ():
        name = "-".join(word for word, _ in choices)
        if name in modes or len(name) > keys.MAX_NAME:
            raise place.error(
                f"the mode's name {quoted(name)} is repeated, or has over {keys.MAX_NAME} characters. "
                "Write an axis as a mapping from short names to settings."
            )
        modes[name] = tuple(section for _, section in choices)
    for pattern in excluded:
        if not any(fnmatchcase(name, pattern) for name in modes):
            raise nodes["exclude"].error(f"{quoted(pattern)} names no mode. {suggest(pattern, modes)}")
    return {
        name: parts for name, parts in modes.items() if not any(fnmatchcase(name, one) for one in excluded)
    }


def _choices(axis: str, values: dict[str, Section] | tuple[str, ...], node: Node) -> dict[str, Section]:
    """The words that the axis adds to a name, each with its settings."""
    if not values:
        raise node.error("has no values. List some, or remove it.")
    if isinstance(values, dict):
        return values
    if axis == "python":
        versions = [value.removeprefix("py") for value in values]
        for version in versions:
            if not re.fullmatch(keys.PYTHON_VERSION, version):
                raise node.error(f"{quoted(version)} is no Python version. Write one such as 3.12.")
        return {f"py{version}": Section({"python": version}, node) for version in versions}
    if axis in keys.MODE_KEYS or axis == "include":
        raise node.error(
            "a list here sets a variable of this name. For a key, write a mapping from names to settings, "
            "such as {rocm7: {image: NAME}}. Further modes go under `modes`."
        )
    return {
        f"{axis.lower()}{'' if value[0].isdigit() else '-'}{value}": Section({"env": {axis: value}}, node)
        for value in values
    }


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
    for name, section in defined.items():
        own, overrides = Layers((section, *changes[name])), (*mode.sections, *changes[name])
        _check_needs(own, name, list(defined))
        framework = _framework(own)
        if not own.get("skip"):
            needs = tuple(need for need in own.get("needs", ()) if need in resolved)
            # A stage names its runner for the hardware that it needs, so only a mode overrules that.
            runner = Layers((source.top, source.inputs, section, *overrides)).get("runner")
            layers = Layers((source.top, section, source.inputs, *overrides))
            shards = layers.get("shards", 1) if "shards" in framework.heeds else 1
            place = Placement(runner or DEFAULT_RUNNER, shards, _owner(name, own))
            stage = replace(_stage(name, framework, layers, own), needs=needs)
            place = _after(place, [resolved[need].place for need in needs], own)
            resolved[name] = PlacedStage(stage, place, own)
    if not resolved:
        raise mode.place("stages").error("this mode skips every stage. Keep one, or remove the mode.")
    return resolved


def _owner(name: str, own: Layers) -> str:
    for key in () if own.get("own-job") else ("install", "timeout-minutes"):
        if own.all(key):
            raise own.place(key).error(
                "is for a stage in a job of its own. Add `own-job: true`, or move it to the top level, or "
                "into a mode."
            )
    return name if own.get("own-job") else ""


def _check_needs(own: Layers, name: str, everything: list[str]) -> None:
    for need in own.get("needs", ()):
        if need not in everything:
            raise own.place("needs").error(f"there is no stage {quoted(need)}. {suggest(need, everything)}")
        if everything.index(need) >= everything.index(name):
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
        own_install=own.get("install", ""),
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
    beside = place if place.shards == 1 else None
    wave = max((other.wave + (other._replace(wave=0) != beside) for other in needed), default=0)
    if wave > LAST_WAVE:
        raise own.place("needs").error(
            "this would wait for a job that itself waits for another, and the workflow has only two rounds. "
            "Put two stages of the chain on the same runner, without shards or `own-job`."
        )
    return place._replace(wave=wave)
