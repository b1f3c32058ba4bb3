"""Takes secrets out of their slots, and gives each to the variable or the file that the config names."""

import os
from collections.abc import Mapping
from pathlib import Path

from rocm_ci.errors import UnsoundError
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobPlan
from rocm_ci.processes.leftovers import Leftovers
from rocm_ci.text import Scrubber

SLOT_PREFIX = "ROCM_CI_SECRET_"


def _slots(environ: Mapping[str, str]) -> list[str]:
    """The variables that carry secrets, whether or not the config maps them."""
    return [name for name in environ if name.startswith(SLOT_PREFIX)]


def scrubber() -> Scrubber:
    """Hides the secrets that this process was given."""
    return Scrubber(os.environ[slot] for slot in _slots(os.environ))


def deliver(plan: JobPlan, env: dict[str, str], leftovers: Leftovers, journal: Journal) -> None:
    """Moves secrets from their slots in `env` to their variables and files. An absent one sets neither."""
    values = {slot: env.pop(slot) for slot in _slots(env)}
    absent = []
    for secret in plan.secrets:
        value = values.get(secret.slot)
        if not value:
            absent.append(secret.file or secret.env or secret.slot)
            continue
        if secret.file:
            path = journal.execution.directory / Path(secret.file).expanduser()
            _write(path, os.fsencode(value), leftovers)
            value = str(path)
        if secret.env:
            env[secret.env] = value
    if absent:
        journal.note(f"No secret was given for {', '.join(absent)}. A fork's pull request gets none.")


def _write(path: Path, value: bytes, leftovers: Leftovers) -> None:
    try:
        if path.is_file() and not path.is_symlink() and path.read_bytes() == value:
            path.unlink()  # Ours, from a job whose whole container was killed.
        for folder in reversed([parent for parent in path.parents if not parent.exists()]):
            folder.mkdir()
            leftovers.add_if_empty(folder)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        leftovers.add(path)
        with os.fdopen(descriptor, "wb") as file:
            file.write(value)
    except OSError as error:
        raise UnsoundError(
            f"cannot write a secret to {path}: {error.strerror}. "
            "Under `secrets`, name a file that does not exist yet, in a folder that can be written."
        ) from error
