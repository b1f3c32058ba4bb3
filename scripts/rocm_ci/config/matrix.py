"""The jobs that a workflow run starts: for each mode one per runner and shard, and the shared builds."""

import json
import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocm_ci.config.choice import ChosenModes, choose_modes
from rocm_ci.config.conditions import Conditions, Occasion
from rocm_ci.config.keys import EVENTS
from rocm_ci.config.modes import Mode, Placement
from rocm_ci.config.source import Inputs
from rocm_ci.errors import UsageError
from rocm_ci.plan import JobPlan, LeftOut, Shard, Stage
from rocm_ci.settings.shapes import Layers, Node
from rocm_ci.settings.values import MAX_JOBS, expand, fill, quoted, references
from rocm_ci.words import slug

DEVICE_OPTIONS = "--device=/dev/kfd --device=/dev/dri --group-add video"
PROCESS_OPTIONS = "--cap-add=SYS_PTRACE --security-opt seccomp=unconfined --shm-size 16G"
DEFAULT_MINUTES = 360


@dataclass(frozen=True)
class Cache:
    paths: tuple[str, ...]  # From the repository's root, or from `~` or `/`.
    key_files: tuple[str, ...]  # Glob patterns, from the working directory.
    place: Node
    stages: tuple[str, ...]  # All of its job's, so that a run which leaves some out finds the same cache.


@dataclass(frozen=True)
class MatrixJob:
    plan: JobPlan
    runner: tuple[str, ...]
    container_options: str = ""
    volumes: tuple[str, ...] = ()
    timeout_minutes: int = DEFAULT_MINUTES
    build: str | None = None  # Of a test job: the key of the job that builds its wheels.
    key: str = ""  # Of a wheel-building job.
    fetch_depth: int | None = None  # None: as the project needs.
    cache: Cache | None = None

    @property
    def image(self) -> str:
        """The job's container image. Empty when the job runs on the runner itself."""
        return self.plan.image or ""

    @property
    def docker_arguments(self) -> tuple[str, ...]:
        try:
            options = shlex.split(self.container_options)
        except ValueError:  # GitHub splits them by other rules, to which a lone quote is no mistake.
            options = self.container_options.split()
        return (*options, *(f"--volume={volume}" for volume in self.volumes))

    @property
    def may_fail(self) -> bool:
        return self.plan.allow_failure or all(stage.may_fail for stage in self.plan.stages)

    def with_image_from(self, variables: Mapping[str, str]) -> "MatrixJob":
        image = image_of(self.plan, variables)
        if unset := references(image or ""):
            raise UsageError(
                f"mode {self.plan.mode}: image: {quoted(self.image)} needs ${unset[0]}, which is not set. "
                "Set it under `env`, in the workflow's input `env`, or where this command runs."
            )
        return replace(self, plan=replace(self.plan, image=image))


@dataclass(frozen=True)
class Matrix:
    jobs: tuple[MatrixJob, ...]
    conditions: Conditions = field(compare=False)
    builds: tuple[MatrixJob, ...] = ()
    working_directory: str = "."
    config: Path | None = None
    narrowed: bool = False  # Inputs left out tests, stages or modes that the config has.
    fewer_modes: bool = False  # Inputs left out modes, be they the config's or the built-in ones.
    notes: tuple[str, ...] = ()
    left_out: tuple[LeftOut, ...] = ()

    @property
    def max_parallel(self) -> int:
        return int(self.conditions.source.top.settings.get("max-parallel", MAX_JOBS))

    def without(self, left_out: Collection[LeftOut]) -> "Matrix":
        """Less these stages, and the jobs and builds that only they need."""
        if not left_out:
            return self
        jobs = [replace(job, plan=job.plan.without(left_out)) for job in self.jobs]
        own = dict.fromkeys(
            one for plan in {job.plan.mode: job.plan for job in jobs}.values() for one in plan.left_out
        )
        kept = tuple(job for job in jobs if job.plan.stages)
        builds = tuple(build for build in self.builds if any(job.build == build.key for job in kept))
        return replace(self, jobs=kept, builds=builds, left_out=tuple(own))

    def with_images_from(self, variables: Mapping[str, str]) -> "Matrix":
        jobs, builds = (
            tuple(job.with_image_from(variables) for job in some) for some in (self.jobs, self.builds)
        )
        return replace(self, jobs=jobs, builds=builds)


def image_of(plan: JobPlan, variables: Mapping[str, str]) -> str | None:
    """The image's name, with `variables` and `env` filled in. A reference to an unset variable stays."""
    known = {**variables, **expand(plan.env, variables, keep_unset=True)}
    return plan.image and fill(plan.image, known, keep_unset=True)


def load_matrix(inputs: Inputs) -> Matrix:
    """The jobs as the workflow sees them, so GPUs are required unless a setting says otherwise."""
    chosen = choose_modes(inputs)
    source = chosen.source
    _check_size(chosen)
    narrowed = any(mode.plan.narrowed for mode in chosen.modes) or (
        chosen.configured and bool(chosen.left_out)
    )
    builds: dict[str, MatrixJob] = {}
    jobs: list[MatrixJob] = []
    for mode in chosen.modes:
        plan = replace(mode.plan, narrowed=narrowed, require_gpus=mode.settings.get("require-gpus", True))
        key = None
        if mode.build.get("runner"):
            build = build_job(mode)
            key = builds.setdefault(_recipe(build), build).key
        jobs += [replace(job, build=key) for job in _test_jobs(mode, plan)]
    return Matrix(
        tuple(jobs),
        chosen.conditions,
        tuple(builds.values()),
        str(source.directory),
        source.path,
        narrowed,
        bool(chosen.left_out),
        jobs[0].plan.notes,
    )


def _check_size(chosen: ChosenModes) -> None:
    """Any change may have to run every stage of its event, so only `when` makes room."""
    source, conditions = chosen.source, chosen.conditions

    def size_for(event: str) -> int:
        labels = conditions.labels if event.startswith("pull_request") else ()
        out = {(one.mode, one.stage) for one in conditions.choose(Occasion(event, labels)).left_out}
        places = {
            (mode.plan.mode, placed.place)
            for mode in chosen.modes
            for name, placed in mode.stages.items()
            if (mode.plan.mode, name) not in out
        }
        return sum(place.shards for _, place in places)

    if size_for("") <= MAX_JOBS or (size := max(map(size_for, EVENTS))) <= MAX_JOBS:
        return
    culprit = source.inputs if "shards" in source.inputs.settings or not source.path else source.top
    key, cure = "shards" if "shards" in culprit.settings else "modes", "Use fewer modes or shards."
    if any(placed.place.owner for mode in chosen.modes for placed in mode.stages.values()):
        culprit, key = source.top, "stages"
        cure = (
            "Each stage with `own-job` takes one in each mode. Let some stages share a job, use fewer modes "
            "or shards, or split the config between two calls."
        )
    raise culprit.place(key).error(f"the matrix has {size:,} jobs, past GitHub's limit of {MAX_JOBS}. {cure}")


def build_job(mode: Mode) -> MatrixJob:
    plan = replace(
        mode.plan,
        stages=(),
        python=mode.build.get("python", mode.plan.python),
        image=mode.build.get("image", mode.plan.image) or None,
        install="",
        require_gpus=False,
        allow_failure=False,  # Other modes may depend on it.
    )
    options = mode.build.get("container-options", "")
    return replace(_job(mode, plan, mode.build.get("runner", ()), options), key=slug(plan.mode, 40))


def _recipe(build: MatrixJob) -> str:
    """All that can change a build's wheels. Modes with the same recipe share one job."""
    plan = build.plan.to_json()
    facts = [
        plan[name] for name in ("python", "image", "env", "setup", "build", "wheels", "sanitizer", "secrets")
    ]
    return json.dumps([facts, build.runner, build.container_options, build.volumes, build.fetch_depth])


def _test_jobs(mode: Mode, plan: JobPlan) -> list[MatrixJob]:
    jobs = []
    for place, stages in _by_place(mode).items():
        # Docker refuses a device that the host lacks, and CPU stages may run on such a host.
        devices = [DEVICE_OPTIONS] if any(stage.holds_gpus for stage in stages) else []
        options = mode.settings.get("container-options", " ".join([*devices, PROCESS_OPTIONS]))
        for number in range(1, place.shards + 1):
            shard = Shard(number, place.shards) if place.shards > 1 else None
            job = _job(mode, replace(plan, stages=tuple(stages), shard=shard), place.runner, options)
            minutes = place.owner and mode.stages[place.owner].own.get("timeout-minutes")
            jobs.append(replace(job, timeout_minutes=minutes or job.timeout_minutes))
    return jobs


def _job(mode: Mode, plan: JobPlan, runner: tuple[str, ...], options: str) -> MatrixJob:
    settings = mode.settings
    return MatrixJob(
        plan,
        runner,
        options,
        settings.get("volumes", ()),
        settings.get("timeout-minutes", DEFAULT_MINUTES),
        fetch_depth=settings.get("fetch-depth"),
        cache=_cache(mode, plan.job_id().stages),
    )


def _cache(mode: Mode, stages: tuple[str, ...]) -> Cache | None:
    cache, place = Layers(tuple(mode.settings.all("cache"))), mode.settings.place("cache")
    if cache.get("key-files") and not cache.all("paths"):
        raise place.error("has `key-files`, but nothing to keep. Add `paths`.")
    paths = []
    for given in cache.get("paths", ()):
        path = re.sub(r"^\$(HOME|\{HOME\})(?=/)", "~", given).removesuffix("/**")
        folder = Path() if path.startswith("~") else Path(mode.settings.get("working-directory") or ".")
        path = os.path.normpath(folder / path)
        if re.search(r"[$*?[]", path) or given.startswith("!") or path.split("/")[0] in (".", ".."):
            raise place.error(
                f"{quoted(given)} cannot be cached. Name a file or a folder inside the repository, or from ~ "
                "or /, with no variable and no pattern."
            )
        paths.append(path)
    return Cache(tuple(paths), cache.get("key-files", ()), place, stages) if paths else None


def _by_place(mode: Mode) -> dict[Placement, list[Stage]]:
    groups: dict[Placement, list[Stage]] = {}
    for placed in mode.stages.values():
        groups.setdefault(placed.place, []).append(placed.stage)
    return groups
