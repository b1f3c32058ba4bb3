"""Finds the keys that are valid, but have no effect where they stand."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rocm_ci.config.modes import Mode
from rocm_ci.plan import Stage
from rocm_ci.settings.shapes import Section


class _Need(NamedTuple):
    """What a valid key needs in order to have any effect where it stands."""

    met_by: Callable[..., object]  # A stage or a mode.
    what: str


_PYTEST = _Need(lambda stage: stage.kind == "pytest", "a pytest stage")
_LISTS = _Need(lambda stage: stage.traits.lists, "a pytest stage, or another that lists its tests")
_GPUS = _Need(lambda stage: stage.holds_gpus, "a stage that holds GPUs")
_SANITIZER = _Need(lambda mode: mode.plan.sanitizer, "a mode with a sanitizer")
_CONTAINER = _Need(lambda mode: mode.plan.image, "a job with an `image`")


def _has_workers(stage: Stage) -> bool:
    return stage.kind != "run" and stage.gpus != "all" and not stage.bazel.remote


_OF_STAGES = {
    **dict.fromkeys(("lazy", "pytest-args"), _PYTEST),
    **dict.fromkeys(("shards", "import-timeout", "shorten-hangs", "stop-hopeless"), _LISTS),
    "isolate": _Need(lambda stage: stage.kind in ("pytest", "gtest"), "a pytest or GoogleTest stage"),
    **dict.fromkeys(("arch", "min-gpus", "too-few-gpus", "probe", "pin"), _GPUS),
    "bazel-args": _Need(lambda stage: stage.kind == "bazel", "a Bazel stage"),
    "workers": _Need(_has_workers, "a pytest or local Bazel stage without `gpus: all`"),
    "workers-per-card": _Need(
        lambda stage: (
            _has_workers(stage) and stage.gpus and (stage.traits.lists or stage.workers_per_card != "auto")
        ),
        "a pytest or local Bazel stage with a number of GPUs; Bazel has no `auto`",
    ),
    "timeout": _Need(
        lambda stage: stage.timeout, "single tests. A command stage takes its limit from its own `timeout`"
    ),
    "wrapper-adds-verb": _Need(lambda stage: stage.bazel.command != ("bazel",), "a stage with a `wrapper`"),
}
_OF_MODES = {
    **dict.fromkeys(("asan-suppressions", "lsan-suppressions"), _SANITIZER),
    "container-options": _CONTAINER,
    "volumes": _Need(lambda mode: mode.plan.image or mode.build.get("image"), _CONTAINER.what),
    "probe-timeout": _Need(lambda mode: mode.plan.probe, "a job with a `probe`"),
}


def idle_keys(modes: Iterable[Mode]) -> tuple[str, ...]:
    """A notice for each key that does nothing in any of the modes and stages that it reaches."""
    effective: dict[str, bool] = {}
    for mode in modes:
        for section, key, need, met in _uses(mode):
            place = section.place(key)
            name = "" if place.name.endswith(key) else f"{key}: "
            notice = str(place.error(f"{name}has no effect here, since it is for {need.what}."))
            effective[notice] = effective.get(notice, False) or bool(met)
    return tuple(notice for notice, used in effective.items() if not used)


def _uses(mode: Mode) -> Iterator[tuple[Section, str, _Need, object]]:
    for section in mode.settings.sections:
        for key in filter(_OF_MODES.__contains__, section.settings):
            yield section, key, _OF_MODES[key], _OF_MODES[key].met_by(mode)
    for placed in mode.stages.values():
        for section in (*mode.settings.sections, *placed.own.sections):
            for key in filter(_OF_STAGES.__contains__, section.settings):
                yield section, key, _OF_STAGES[key], _OF_STAGES[key].met_by(placed.stage)
