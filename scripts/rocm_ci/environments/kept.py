"""Keeps the environment of a mode's last local run, for `--no-build`."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from rocm_ci.errors import UsageError
from rocm_ci.journal.records import from_json, to_json
from rocm_ci.plan import JobPlan
from rocm_ci.processes.process import removing
from rocm_ci.words import slug

KEPT_DAYS = 14
_STATE = "built.json"
_RECIPE = ("python", "interpreter", "setup", "build", "wheels", "sanitizer")


class Built(Struct):
    """What a later run needs to go on from a finished install."""

    directory: str
    recipe: dict[str, str]
    commit: str | None
    ended: float
    python: str
    prefix: str
    env: dict[str, str | None]  # What preparing set, or with None removed. No value holds a secret.
    exported: list[str]
    overwritten: list[str]  # Those of the config's `env` that `setup` set.


def recipe_of(plan: JobPlan) -> dict[str, str]:
    return {key: str(getattr(plan, key)) for key in _RECIPE} | {"install": "\n".join(plan.installs)}


def _root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rocm-ci", "environments")  # noqa: PTH111


def _folder(plan: JobPlan, directory: Path) -> Path:
    return _root().absolute() / slug(f"{directory}-{plan.environment_name}", 60)


def _read(folder: Path) -> Built | None:
    with suppress(OSError, ValueError):
        return from_json((folder / _STATE).read_bytes(), Built)
    return None


def last_built(plan: JobPlan, directory: Path) -> Built:
    if not (built := _read(_folder(plan, directory))):
        raise UsageError(
            f"--no-build: no run in {directory} has built mode {plan.mode}. Run it once without that flag."
        )
    if changed := [key for key, value in recipe_of(plan).items() if built.recipe.get(key) != value]:
        names = ", ".join("--python" if key == "interpreter" else f"`{key}`" for key in changed)
        raise UsageError(
            f"--no-build: mode {plan.mode} was last built with another {names}. "
            "Run it once without that flag."
        )
    return built


@dataclass(frozen=True)
class Kept:
    """One mode's folder, while a job holds it."""

    folder: Path
    built: Built | None = None  # Set if the job goes on from it.

    def save(self, built: Built) -> None:
        (self.folder / _STATE).write_bytes(to_json(built))


@contextmanager
def holding(plan: JobPlan, directory: Path, reuse: bool) -> Iterator[Kept | None]:
    """Without `reuse` the folder is emptied. It is None if another run has it, or it cannot be made.

    An environment that was never saved is half built, so it goes with the job.
    """
    folder = _folder(plan, directory)
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = _lock(folder, stack)
        except OSError as error:
            if reuse:
                raise UsageError(
                    f"--no-build: another run is using {folder}. Wait for it, or leave the flag out."
                ) from error
            kept = None
        else:
            kept = Kept(folder, last_built(plan, directory) if reuse else None)
            os.utime(folder)
            if not reuse:
                (folder / _STATE).unlink(missing_ok=True)
                shutil.rmtree(folder / "environment", ignore_errors=True)
                stack.enter_context(removing(folder / "environment", unless=folder / _STATE, locks=[lock]))
                _remove_stale()
        yield kept


def _lock(folder: Path, stack: ExitStack) -> int:
    stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return descriptor


def _remove_stale() -> None:
    """Removes those whose build failed, whose project is gone, or that have long been unused."""
    for folder in _root().iterdir():
        with suppress(OSError), ExitStack() as stack:
            built, age = _read(folder), time.time() - folder.stat().st_mtime
            if (built and not Path(built.directory).is_dir()) or age > (KEPT_DAYS if built else 1) * 86400:
                _lock(folder, stack)
                shutil.rmtree(folder)
