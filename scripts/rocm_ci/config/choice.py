"""Checks the whole config, notes its keys that have no effect, and chooses the modes and stages to run."""

import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rocm_ci.config.conditions import Conditions
from rocm_ci.config.modes import BUILT_IN_MODES, Mode, configured_modes, needs_no_config, resolve_mode
from rocm_ci.config.rules import load_rules
from rocm_ci.config.source import Inputs, Source, read_source
from rocm_ci.errors import UsageError
from rocm_ci.frameworks.registry import FRAMEWORKS
from rocm_ci.plan import DEFAULT_NAME, LeftOut, Stage
from rocm_ci.settings.shapes import Layers, Section
from rocm_ci.settings.values import MAX_JOBS, quoted, suggest


@dataclass(frozen=True)
class ChosenModes:
    source: Source
    modes: list[Mode]  # A plan is `narrowed` here for its own stages and tests, not for other modes.
    left_out: tuple[str, ...]  # The modes that are not among them.
    configured: bool  # The config names its modes.
    conditions: Conditions


def choose_modes(inputs: Inputs) -> ChosenModes:
    source = read_source(inputs)
    configured = configured_modes(source)
    sections = configured or dict.fromkeys(BUILT_IN_MODES, Layers())
    names = _pick("mode", inputs.modes, sections, lambda name: not configured and needs_no_config(name))
    # The modes that are left out are resolved too, so that a mistake in them shows at once.
    modes = {
        name: resolve_mode(source, name, sections.get(name, Layers()), bool(configured))
        for name in dict.fromkeys([*sections, *names])
    }
    for rules in sorted({mode.plan.known_issues for mode in modes.values() if mode.plan.known_issues}):
        load_rules(Path(os.path.relpath((source.directory / rules).resolve())))  # Only to check them.
    known_stages = dict.fromkeys(stage for name in names for stage in modes[name].stages)
    stages = _pick("stage", inputs.stages, known_stages)
    notes = idle_keys(modes.values())
    chosen = [
        _narrow(modes[name], stages, inputs, notes) for name in names if modes[name].stages.keys() & stages
    ]
    left_out = tuple(name for name in sections if name not in {mode.plan.mode for mode in chosen})
    return ChosenModes(
        source, chosen, left_out, bool(configured), Conditions(source, list(modes.values()), inputs)
    )


def _pick(
    noun: str,
    wanted: tuple[str, ...],
    known: Collection[str],
    is_implied: Callable[[str], bool] = lambda _: False,
) -> list[str]:
    """The wanted names, or all if none is. Spaces separate names too, unless a name holds them."""
    names = [word for name in wanted for word in ([name] if name in known else name.split())]
    if len(names) > (most := max(MAX_JOBS, len(known))):
        raise UsageError(f"{len(names):,} {noun}s are past the limit of {most}. Name fewer.")
    for name in names:
        if name not in known and not is_implied(name):
            raise UsageError(f"there is no {noun} {quoted(name)}. {suggest(name, known)}")
    return list(dict.fromkeys(names or known))


def _narrow(mode: Mode, names: list[str], inputs: Inputs, notes: tuple[str, ...]) -> Mode:
    kept = {}
    for name, placed in mode.stages.items():
        if name in names:
            stage = replace(placed.stage, needs=tuple(need for need in placed.stage.needs if need in names))
            kept[name] = replace(placed, stage=stage)
            if inputs.tests:
                # A few tests are not worth several runners, and most stages will hold none of them.
                stage, place = replace(stage, allow_empty=True), placed.place._replace(shards=1)
                kept[name] = replace(placed, stage=stage, place=place)
    plan = replace(
        mode.plan,
        name=inputs.name or DEFAULT_NAME,
        stages=tuple(placed.stage for placed in kept.values()),
        mode_stages=tuple(kept),
        only=inputs.tests,
        notes=notes,
        narrowed=bool(inputs.tests) or len(kept) < len(mode.stages),
    )
    return replace(mode, plan=plan, stages=kept)


def choose_one_mode(chosen: ChosenModes, interpreter: str | None, left_out: Collection[LeftOut] = ()) -> Mode:
    """The mode that a job on this machine runs. If it can, that is one with something left to run."""
    modes, inputs = chosen.modes, chosen.conditions.inputs
    if len(modes) > 1:
        if inputs.modes:
            raise UsageError("a job runs one mode. Give --mode once, and run the command again for the next.")
        version = _version(interpreter)
        modes = [mode for mode in modes if mode.plan.without(left_out).stages] or modes
        plain = [mode for mode in modes if not mode.plan.sanitizer]
        fitting = [mode for mode in plain if (mode.plan.python or "").split(".")[:2] == version.split(".")]
        if not fitting and version and not chosen.configured:
            fitting = choose_modes(replace(inputs, modes=(f"py{version}",))).modes
        modes = fitting or plain or modes
    return modes[0]


def mode_in(folder: Path, inputs: Inputs) -> tuple[Mode, Path]:
    """The one mode of these inputs as a command in that folder would see it, and its working directory."""
    here = Path.cwd()
    os.chdir(folder)
    try:
        chosen = choose_modes(inputs)
        return chosen.modes[0], chosen.source.directory.resolve()
    finally:
        os.chdir(here)


def _version(interpreter: str | None) -> str:
    """Such as `3.12`. Empty for an interpreter that does not answer, which the job will then report."""
    if not interpreter:
        return f"{sys.version_info.major}.{sys.version_info.minor}"
    question = [interpreter, "-S", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
    try:
        answer = subprocess.run(
            question, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    version = answer.stdout.decode(errors="replace").strip()
    return version if version.replace(".", "", 1).isdigit() else ""


def idle_keys(modes: Iterable[Mode]) -> tuple[str, ...]:
    """A note for each key that does nothing in any of the modes and stages that it reaches."""
    notes: dict[str, str] = {}  # By place. Empty once the key has had an effect.
    for mode in modes:
        for section, key, lack in _uses(mode):
            place = section.place(key)
            name = "" if place.name.endswith(key) else f"{key}: "
            start = str(place.error(f"{name}has no effect here"))
            notes[start] = lack and notes.get(start, f"{start}, since it is for {lack}.")
    return tuple(filter(None, notes.values()))


def _uses(mode: Mode) -> Iterator[tuple[Section, str, str]]:
    """Each key that reaches the mode or a stage of it, with what it lacks there, if anything."""
    plan = mode.plan
    sanitizer = "" if plan.sanitizer else "a mode with a sanitizer"
    if not plan.uses_environment:
        sanitizer = sanitizer or "stages whose tests get the mode's sanitizer from rocm-ci"
    container = "" if plan.image else "a job with an `image`"
    compares = (
        "" if plan.verdict.get("fail-on") == "new" or "max-new-skips" in plan.verdict else "`fail-on: new`"
    )
    of_mode = {
        "asan-suppressions": sanitizer,
        "lsan-suppressions": sanitizer,
        "require-instrumented": "" if plan.sanitizer else "a mode with a sanitizer",
        "container-options": container,
        "volumes": "" if mode.build.get("image") else container,
        "try-base": compares,
        "base-minutes": compares
        or ("" if plan.verdict.get("try-base", True) else "a job that tries the base"),
        "probe-timeout": "" if plan.probe else "a job with a `probe`",
    }
    for section in mode.settings.sections:
        yield from ((section, key, of_mode[key]) for key in section.settings if key in of_mode)
    for placed in mode.stages.values():
        for section in (*mode.settings.sections, *placed.own.sections):
            yield from (
                (section, key, _lack(placed.stage, key)) for key in section.settings if key in _OF_STAGES
            )


_OF_GPUS = ("arch", "min-gpus", "too-few-gpus", "probe", "pin", "workers-per-card", "wait-for-gpu")
_OF_STAGES = set(_OF_GPUS).union(*(framework.keys for framework in FRAMEWORKS.values()))


def _lack(stage: Stage, key: str) -> str:
    """What the key is for, if this stage ignores it."""
    framework = FRAMEWORKS[stage.kind]
    titles = [one.title for one in FRAMEWORKS.values() if key in one.keys]
    if titles and framework.title not in titles:
        return f"a {' or '.join(filter(None, [', '.join(titles[:-1]), titles[-1]]))} stage"
    if key in _OF_GPUS and not stage.holds_gpus:
        return "a stage that holds GPUs"
    if key in ("workers", "workers-per-card") and stage.gpus == "all":
        return "a stage without `gpus: all`"
    need = framework.needs.get(key)
    return need.what if need and not need.met_by(stage) else ""
