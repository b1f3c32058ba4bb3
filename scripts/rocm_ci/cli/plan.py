"""`rocm-ci plan`: checks the config and prints the job matrix."""

import argparse
import json
import os
import shlex
from typing import Any

from rocm_ci.cli.settings import add_input_flags, inputs_from
from rocm_ci.config.keys import json_schema
from rocm_ci.config.matrix import Matrix, MatrixJob, load_matrix
from rocm_ci.config.plan import MULTI_GPU_MARK, Stage
from rocm_ci.errors import ExitCode
from rocm_ci.text import count, one_line, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print every job's resolved settings as JSON")
    parser.add_argument("--schema", action="store_true", help="print the config's JSON Schema, for editors")
    add_input_flags(parser)


def main(args: argparse.Namespace) -> int:
    if args.schema:
        print(json_schema())
        return ExitCode.GREEN
    matrix = load_matrix(inputs_from(args)).with_images_from(os.environ)
    print(json.dumps(_as_json(matrix), indent=2) if args.json else printable(_as_text(matrix)))
    return ExitCode.GREEN


def _as_json(matrix: Matrix) -> dict[str, Any]:
    def entry(job: MatrixJob) -> dict[str, Any]:
        return {
            "mode": job.plan.mode,
            "runner": job.runner,
            "image": job.image,
            "container_options": job.container_options,
            "volumes": job.volumes,
            "timeout_minutes": job.timeout_minutes,
            "cache": job.cache and {"paths": job.cache.paths, "key_files": job.cache.key_files},
            "plan": job.plan.to_json(),
        }

    return {
        "working_directory": matrix.working_directory,
        "narrowed": matrix.narrowed,
        "notices": matrix.notices,
        "builds": [{"key": job.key, **entry(job)} for job in matrix.builds],
        "jobs": [{"title": job.plan.job_id().title, "build": job.build, **entry(job)} for job in matrix.jobs],
    }


def _as_text(matrix: Matrix) -> str:
    builds = f" after {count(len(matrix.builds), 'build')}" if matrix.builds else ""
    lines = [f"{matrix.config or 'No config, so the defaults'}: {count(len(matrix.jobs), 'job')}{builds}"]
    if matrix.narrowed:
        lines.append("Narrowed: this leaves out tests that the config has.")
    for job in matrix.builds:
        lines += ["", f"build {job.key}", _where(job), f"  {one_line(job.plan.build)}"]
    for job in matrix.jobs:
        lines += ["", job.plan.job_id().title, _where(job), *map(_stage_line, job.plan.stages)]
    return "\n".join(
        [*lines, *[""] * bool(matrix.notices), *(f"Note: {notice}" for notice in matrix.notices)]
    )


def _where(job: MatrixJob) -> str:
    plan = job.plan
    facts = [
        f"on {', '.join(job.runner)}",
        f"in {job.image}" if job.image else "no container",
        plan.python and f"Python {plan.python}",
        plan.sanitizer and f"{plan.sanitizer} sanitizer",
        job.build and f"wheels of build {job.build}",
        job.cache and f"caches {', '.join(job.cache.paths)}",
        plan.allow_failure and "allowed to fail",
    ]
    return f"  {'; '.join(fact for fact in facts if fact)}"


def _stage_line(stage: Stage) -> str:
    verb = [] if stage.bazel.wrapper_adds_verb else ["test"]
    program = ["pytest"] if stage.kind == "pytest" else [*stage.bazel.command, *stage.bazel.startup, *verb]
    command = stage.command if stage.kind == "run" else shlex.join([*program, *stage.args])
    marked = {True: f"marked {MULTI_GPU_MARK}", False: f"not marked {MULTI_GPU_MARK}", None: ""}
    facts = [
        "all GPUs" if stage.gpus == "all" else f"{count(stage.gpus, 'GPU')} each" if stage.gpus else "no GPU",
        marked[stage.multi_gpu_marked],
        f"{len(stage.exclude):,} excluded" if stage.exclude else "",
        f"needs {', '.join(stage.needs)}" if stage.needs else "",
        f"in {stage.directory}" if stage.directory else "",
        "skipped with too few GPUs" if stage.skip_if_few_gpus and stage.gpus else "",
        "allowed to fail" if stage.may_fail else "",
    ]
    return f"  {stage.name}: {one_line(command)}  [{'; '.join(fact for fact in facts if fact)}]"
