"""Turns the config's jobs into entries of GitHub's matrices, with their caches, and an entry back."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from rocm_ci.config.matrix import Cache, Matrix, MatrixJob
from rocm_ci.config.rules import load_rules
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.git import ask_git
from rocm_ci.github import artifacts, checkout
from rocm_ci.github.log import annotate
from rocm_ci.github.step import Step
from rocm_ci.plan import JobPlan, artifact_prefix
from rocm_ci.settings.values import quoted
from rocm_ci.text import Scrubber
from rocm_ci.words import slug


def settings_digest(plan: JobPlan) -> str:
    """A digest of one job's settings. Leaving other modes out does not change it."""
    return _digest(replace(plan, narrowed=False).to_json())


def docker_options(job: MatrixJob) -> str:
    """With its volumes, since the workflow's own `volumes` cannot be empty, nor an expression under act."""
    return " ".join(
        [job.container_options, *(f"--volume {_quoted(volume)}" for volume in job.volumes)]
    ).strip()


def tries_base(plan: JobPlan) -> bool:
    return plan.verdict.get("fail-on") == "new" and bool(plan.verdict.get("try-base", True))


def wheels_cache_key(step: Step, build: str, commit: str) -> str:
    """The key of the wheels that one build made of a commit, for the changes that are built on it."""
    inputs = _digest([step.workflow, step.call.inputs.flags(), step.call.inputs.image])
    return f"{artifacts.wheels_stem(step.call.name, build)}{inputs}+{commit}"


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
    base_depth: int = 1  # So many commits of a checkout reach down to the base.

    def of_build(self, build: MatrixJob) -> dict[str, Any]:
        tolerated = all(job.may_fail for job in self.matrix.jobs if job.build == build.key)
        return self._entry(build, f"build {build.key}", build.key, tolerated)

    def of_job(self, job: MatrixJob, wheels_stem: str | None) -> dict[str, Any]:
        identity = job.plan.job_id()
        whole_mode = f"{artifact_prefix(identity.name)}job-{slug(identity.mode, 40)}-"
        return {
            **self._entry(job, identity.title, identity.artifact, job.may_fail),
            "wheels": f"{wheels_stem}*" if wheels_stem else "",
            "results": f"{whole_mode if needed_jobs(job, self.matrix) else artifacts.job_stem(identity)}*",
        }

    def _entry(self, job: MatrixJob, title: str, key: str, may_fail: bool) -> dict[str, Any]:
        directory = Path(self.matrix.working_directory)
        depth = checkout.fetch_depth(directory, Path()) if job.fetch_depth is None else job.fetch_depth
        return {
            "title": title,
            "id": key,
            "allow-failure": may_fail,
            "runner": list(job.runner),
            "image": job.with_image_from(self.variables).image,
            "options": docker_options(job),
            "timeout-minutes": job.timeout_minutes,
            "fetch-depth": depth and max(depth, self.base_depth if tries_base(job.plan) else 1),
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


def cache_entry(job: MatrixJob, directory: Path, trusted: bool) -> dict[str, Any]:
    """The job's part of its matrix entry. All shards restore what the first one saved."""
    if not job.cache:
        return {"cache-paths": "", "cache-key": "", "saves-cache": False}
    _refuse_tracked_files(job.cache)
    plan = job.plan
    digest = hashlib.sha256(json.dumps([job.cache.stages, plan.python, plan.sanitizer]).encode())
    for pattern in job.cache.key_files:
        names = sorted(glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207
        files = [directory / name for name in names if (directory / name).is_file()]
        if not files:
            raise job.cache.place.error(
                f"no file of the checkout matches {quoted(pattern)} in `key-files`. Correct it, or remove it."
            )
        for path in files:
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return {
        "cache-paths": "\n".join(job.cache.paths),
        "cache-key": f"{artifact_prefix(plan.name)}cache-{slug(plan.mode, 40)}+{digest.hexdigest()[:16]}+",
        "saves-cache": trusted and (not plan.shard or plan.shard.number == 1),
    }


def cache_key_to_save(step: Step, secrets: Scrubber) -> str:
    """The key to save the cache under, or empty. Pull requests can read it, so it may hold no secret."""
    if not step.entry.get("saves-cache"):
        return ""
    for path in _files(step.entry["cache-paths"].split("\n"), step.workspace) if secrets else ():
        with suppress(OSError):
            if secrets.finds_in(path):
                message = f"The cache is not saved, since {path} holds a secret. Leave it out of `cache`."
                annotate("warning", secrets(message))
                return ""
    return f"{step.entry['cache-key']}{step.run_id}-{step.attempt}"


def _files(paths: Iterable[str], workspace: Path) -> Iterator[Path]:
    """The files under these paths, hidden ones too. The cache action stores an inner link as a link."""
    for given in paths:
        path = Path(workspace, os.path.expanduser(given))  # noqa: PTH111 (Path raises on an unknown user.)
        yield from filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])


def _refuse_tracked_files(cache: Cache) -> None:
    """Refuses a cache of tracked files: restoring it would put an older commit's over the checkout."""
    inside = [path for path in cache.paths if not path.startswith(("/", "~"))]
    if inside and (listed := ask_git(Path(), "ls-files", "--", *inside)):
        raise cache.place.error(
            f"holds {quoted(listed.splitlines()[0])}, which git tracks, and would replace it with an "
            "older copy. Cache only what is built or downloaded."
        )
