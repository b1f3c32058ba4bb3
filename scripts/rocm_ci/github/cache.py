"""The config's `cache` in GitHub's terms: its paths and key, and whether it may be saved."""

import glob
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rocm_ci.config.matrix import Cache, MatrixJob
from rocm_ci.git import ask_git
from rocm_ci.github.log import annotate
from rocm_ci.github.step import Step
from rocm_ci.plan import artifact_prefix
from rocm_ci.settings.values import quoted
from rocm_ci.text import Scrubber
from rocm_ci.words import slug


def cache_entry(job: MatrixJob, directory: Path, trusted: bool) -> dict[str, Any]:
    """The job's part of its matrix entry. All shards restore what the first one saved."""
    if not job.cache:
        return {"cache-paths": "", "cache-key": "", "saves-cache": False}
    _refuse_tracked_files(job.cache)
    plan = job.plan
    digest = hashlib.sha256(json.dumps([plan.job_id().stages, plan.python, plan.sanitizer]).encode())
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
    return f"{step.entry['cache-key']}{step.run.id}-{step.run.attempt}"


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
