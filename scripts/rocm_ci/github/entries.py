"""Turns the config's jobs into entries of GitHub's matrices, and an entry back into its job."""

import hashlib
import json
import re
from dataclasses import replace
from typing import Any

from rocm_ci.config.matrix import Matrix, MatrixJob
from rocm_ci.config.plan import JobPlan
from rocm_ci.errors import UsageError
from rocm_ci.github import artifacts
from rocm_ci.results.identity import artifact_prefix
from rocm_ci.text import slug


def settings_digest(plan: JobPlan) -> str:
    """Leaving other modes out changes nothing for this one."""
    settings = json.dumps(replace(plan, narrowed=False).to_json(), sort_keys=True)
    return hashlib.sha256(settings.encode()).hexdigest()[:16]


def needed_jobs(job: MatrixJob, matrix: Matrix) -> list[MatrixJob]:
    """The other jobs that run a stage which this one needs."""
    own = {stage.name for stage in job.plan.stages}
    needs = {name for stage in job.plan.stages for name in stage.needs} - own
    return [
        other
        for other in matrix.jobs
        if other.plan.mode == job.plan.mode and needs.intersection(other.plan.job_id().stages)
    ]


def build_entry(build: MatrixJob, matrix: Matrix) -> dict[str, Any]:
    tolerated = all(job.plan.allow_failure for job in matrix.jobs if job.build == build.key)
    return {**_placement(build), "title": f"build {build.key}", "id": build.key, "allow-failure": tolerated}


def job_entry(job: MatrixJob, matrix: Matrix, wheels_stem: str | None) -> dict[str, Any]:
    identity = job.plan.job_id()
    whole_mode = f"{artifact_prefix(identity.name)}job-{slug(identity.mode, 40)}-"
    return {
        **_placement(job),
        "title": identity.title,
        "id": identity.artifact,
        "allow-failure": job.plan.allow_failure,
        "wheels": f"{wheels_stem}*" if wheels_stem else "",
        "results": f"{whole_mode if needed_jobs(job, matrix) else artifacts.job_stem(identity)}*",
    }


def find_job(jobs: dict[str, MatrixJob], entry: str) -> MatrixJob:
    """`jobs` goes by the `id` of each one's entry."""
    if not entry:
        if len(jobs) != 1:
            raise UsageError(
                f"The settings leave {len(jobs)} jobs, and this step runs one. "
                "Pass `job` from the plan action, or name one mode in `modes`."
            )
        return next(iter(jobs.values()))
    try:
        return jobs[json.loads(entry)["id"]]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            "`job` is not in this config's matrix. Pass `toJSON(matrix.job)`, "
            "with the same commit and settings as the plan action had."
        ) from error


def _placement(job: MatrixJob) -> dict[str, Any]:
    # As options, because the workflow's own `volumes` list cannot be empty or come from an expression in act.
    volumes = [f"--volume {_quoted(volume)}" for volume in job.volumes]
    return {
        "runner": list(job.runner),
        "image": job.image,
        "options": " ".join([job.container_options, *volumes]).strip(),
        "timeout-minutes": job.timeout_minutes,
    }


def _quoted(argument: str) -> str:
    """The runner splits options as .NET does, which knows double quotes only."""
    return '"' + argument.replace('"', '\\"') + '"' if re.search(r"""[\s"']""", argument) else argument
