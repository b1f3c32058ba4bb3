"""The jobs that a workflow run starts: for each mode one per runner and shard, and the shared builds."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from rocm_ci.config.inputs import Inputs
from rocm_ci.config.modes import Mode
from rocm_ci.config.plan import JobPlan, Stage
from rocm_ci.config.selection import Selection, select
from rocm_ci.config.stages import Place
from rocm_ci.config.values import MAX_JOBS
from rocm_ci.results.identity import Shard
from rocm_ci.text import slug

DEVICE_OPTIONS = "--device=/dev/kfd --device=/dev/dri --group-add video"
PROCESS_OPTIONS = "--cap-add=SYS_PTRACE --security-opt seccomp=unconfined --shm-size 16G"
DEFAULT_MINUTES = 360


@dataclass(frozen=True)
class MatrixJob:
    plan: JobPlan
    runner: tuple[str, ...]
    container_options: str = ""
    volumes: tuple[str, ...] = ()
    timeout_minutes: int = DEFAULT_MINUTES
    build: str | None = None  # Of a test job: the key of the job that builds its wheels.
    key: str = ""  # Of a wheel-building job.

    @property
    def image(self) -> str:
        """Empty when the job runs on the runner itself."""
        return self.plan.image or ""


@dataclass(frozen=True)
class Matrix:
    jobs: tuple[MatrixJob, ...]
    builds: tuple[MatrixJob, ...] = ()
    working_directory: str = "."
    config: Path | None = None
    narrowed: bool = False  # Inputs left out tests, stages or modes that the config has.
    fewer_modes: bool = False  # Inputs left out modes, be they the config's or the built-in ones.


def load_matrix(inputs: Inputs) -> Matrix:
    """As the workflow sees it, so GPUs are required unless a setting says otherwise."""
    selection = select(inputs)
    _check_size(selection)
    narrowed = any(mode.plan.narrowed for mode in selection.modes) or (
        selection.configured and bool(selection.left_out)
    )
    builds: dict[str, MatrixJob] = {}
    jobs: list[MatrixJob] = []
    for mode in selection.modes:
        plan = replace(mode.plan, narrowed=narrowed, require_gpus=mode.settings.get("require-gpus", True))
        key = None
        if mode.build.get("runner"):
            build = build_job(mode)
            key = builds.setdefault(_recipe(build), build).key
        jobs += [replace(job, build=key) for job in _test_jobs(mode, plan)]
    source = selection.source
    return Matrix(
        tuple(jobs),
        tuple(builds.values()),
        str(source.directory),
        source.path,
        narrowed,
        bool(selection.left_out),
    )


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
    return json.dumps([facts, build.runner, build.container_options, build.volumes])


def _test_jobs(mode: Mode, plan: JobPlan) -> list[MatrixJob]:
    jobs = []
    for place, stages in _by_place(mode).items():
        # Docker refuses a device that the host lacks, and CPU stages may run on such a host.
        devices = [DEVICE_OPTIONS] if any(stage.gpus and not stage.bazel.remote for stage in stages) else []
        options = mode.settings.get("container-options", " ".join([*devices, PROCESS_OPTIONS]))
        for number in range(1, place.shards + 1):
            shard = Shard(number, place.shards) if place.shards > 1 else None
            jobs.append(_job(mode, replace(plan, stages=tuple(stages), shard=shard), place.runner, options))
    return jobs


def _job(mode: Mode, plan: JobPlan, runner: tuple[str, ...], options: str) -> MatrixJob:
    settings = mode.settings
    return MatrixJob(
        plan, runner, options, settings.get("volumes", ()), settings.get("timeout-minutes", DEFAULT_MINUTES)
    )


def _by_place(mode: Mode) -> dict[Place, list[Stage]]:
    groups: dict[Place, list[Stage]] = {}
    for placed in mode.stages.values():
        groups.setdefault(placed.place, []).append(placed.stage)
    return groups


def _check_size(selection: Selection) -> None:
    size = sum(place.shards for mode in selection.modes for place in _by_place(mode))
    if size > MAX_JOBS:
        source = selection.source
        culprit = source.inputs if "shards" in source.inputs.settings or not source.path else source.top
        raise culprit.place("shards" if "shards" in culprit.settings else "modes").error(
            f"the matrix has {size:,} jobs, past GitHub's limit of {MAX_JOBS}. Use fewer modes or shards."
        )
