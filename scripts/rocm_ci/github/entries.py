"""Turns the config's jobs into entries of GitHub's matrices, and an entry back."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from rocm_ci.config.matrix import Matrix, MatrixJob
from rocm_ci.config.rules import load_rules
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.github import artifacts, checkout
from rocm_ci.github.cache import cache_entry
from rocm_ci.plan import JobPlan, artifact_prefix
from rocm_ci.words import slug


def settings_digest(plan: JobPlan) -> str:
    """A digest of one job's settings. Leaving other modes out does not change it."""
    return _digest(replace(plan, narrowed=False).to_json())


def needed_jobs(job: MatrixJob, matrix: Matrix) -> list[MatrixJob]:
    """The other jobs that run a stage which this one needs."""
    own = {stage.name for stage in job.plan.stages}
    needs = {name for stage in job.plan.stages for name in stage.needs} - own
    return [
        other
        for other in matrix.jobs
        if other.plan.mode == job.plan.mode and needs.intersection(other.plan.job_id().stages)
    ]


@dataclass(frozen=True)
class Entries:
    """Makes the entries of one run."""

    matrix: Matrix  # As the config has it, with no variable filled in.
    variables: Mapping[str, str]
    trusted: bool
    export_ignores: str

    def of_build(self, build: MatrixJob) -> dict[str, Any]:
        tolerated = all(job.may_fail for job in self.matrix.jobs if job.build == build.key)
        return {
            **self._common(build),
            "title": f"build {build.key}",
            "id": build.key,
            "allow-failure": tolerated,
        }

    def of_job(self, job: MatrixJob, wheels_stem: str | None) -> dict[str, Any]:
        identity = job.plan.job_id()
        whole_mode = f"{artifact_prefix(identity.name)}job-{slug(identity.mode, 40)}-"
        return {
            **self._common(job),
            "title": identity.title,
            "id": identity.artifact,
            "allow-failure": job.may_fail,
            "wheels": f"{wheels_stem}*" if wheels_stem else "",
            "results": f"{whole_mode if needed_jobs(job, self.matrix) else artifacts.job_stem(identity)}*",
        }

    def _common(self, job: MatrixJob) -> dict[str, Any]:
        # As options, since the workflow's own `volumes` cannot be empty, nor an expression under act.
        volumes = [f"--volume {_quoted(volume)}" for volume in job.volumes]
        directory, depth = Path(self.matrix.working_directory), job.fetch_depth
        return {
            "runner": list(job.runner),
            "image": job.with_image_from(self.variables).image,
            "options": " ".join([job.container_options, *volumes]).strip(),
            "timeout-minutes": job.timeout_minutes,
            "fetch-depth": checkout.fetch_depth(directory, Path()) if depth is None else depth,
            "export-ignores": self.export_ignores,
            "settings": _whole_digest(job, self.matrix),
            **cache_entry(job, directory, self.trusted),
        }


def find_job(jobs: dict[str, MatrixJob], entry: dict[str, Any], matrix: Matrix) -> MatrixJob:
    """The entry's job, with its image. `jobs` goes by the `id` of each one's entry."""
    if not entry:
        if len(jobs) != 1:
            raise UsageError(
                f"The settings leave {len(jobs)} jobs, and this step runs one. "
                "Pass `job` from the plan action, or name one mode in `modes`."
            )
        return next(iter(jobs.values())).with_image_from(os.environ)
    job = jobs.get(entry["id"])
    if job is None or entry.get("settings") not in (None, _whole_digest(job, matrix)):
        raise UnsoundError(
            f"This job read other settings from {matrix.config or 'a checkout with no config'} than the plan "
            "job did, so nothing was tested. Give both the same commit and inputs, and let no step change "
            "the config or the known issues."
        )
    return replace(job, plan=replace(job.plan, image=entry.get("image") or None))


def _whole_digest(job: MatrixJob, matrix: Matrix) -> str:
    """A digest of all that the job obeys, before variables, which differ between runners, are filled in."""
    rules = job.plan.known_issues and load_rules(Path(matrix.working_directory, job.plan.known_issues))
    return _digest([job.plan.to_json(), matrix.working_directory, rules])


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(to_builtins(facts), sort_keys=True).encode()).hexdigest()[:16]


def _quoted(argument: str) -> str:
    """Quotes an option for the runner, which splits them as .NET does, and knows double quotes only."""
    return '"' + argument.replace('"', '\\"') + '"' if re.search(r"""[\s"']""", argument) else argument
