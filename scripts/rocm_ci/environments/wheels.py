"""Gathers the wheels that a build made, and installs those that fit the mode's Python."""

import shutil
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

from rocm_ci.environments.outputs import Outputs
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import UnsoundError

_PUBLISHED = "built-by-rocm-ci.txt"
# Only the interpreter itself knows its tags. Best first.
_TAGS = """
try:
    from pip._vendor.packaging.tags import sys_tags
except ImportError:
    from packaging.tags import sys_tags
answer = [str(tag) for tag in sys_tags()]
"""


def built_wheels(outputs: Outputs) -> list[Path]:
    """The wheels that the build wrote. One from before it is another commit's, so it never counts."""
    wheels: list[Path] = []
    for pattern in outputs.patterns:
        fresh = [path for path in outputs.written(pattern) if path.suffix == ".whl"]
        if not fresh:
            stale = " Those that match are older than the build: remove them first."
            hint = stale if outputs.existed(pattern) else ""
            raise UnsoundError(f"The build wrote no wheel that matches `wheels: {pattern}`.{hint}")
        wheels += fresh
    return list(dict.fromkeys(wheels))


def gather(wheels: Sequence[Path], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in wheels:
            if wheel.parent.resolve() != folder.resolve():
                shutil.copyfile(wheel, folder / wheel.name)
    except OSError as error:
        raise UnsoundError(f"cannot copy the wheels to {folder}: {error.strerror}.") from error


def publish(wheels: Sequence[Path], folder: Path) -> None:
    gather(wheels, folder)
    (folder / _PUBLISHED).write_text("".join(f"{wheel.name}\n" for wheel in wheels), encoding="utf-8")


def withdraw(folder: Path) -> None:
    """Removes what `publish` put there, so that an old wheel is never tested in place of a new one."""
    listing = folder / _PUBLISHED
    if listing.is_file():
        published = listing.read_text(encoding="utf-8", errors="replace").splitlines()
        for path in (*(wheel for wheel in folder.glob("*.whl") if wheel.name in published), listing):
            path.unlink()


def choose(wheels: Sequence[Path], supported: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The best wheel of each package, and the wheels of the packages of which none fits."""
    ranks = {tag: rank for rank, tag in reversed(list(enumerate(supported)))}
    packages: dict[str, list[Path]] = {}
    for wheel in sorted(wheels):
        packages.setdefault(wheel.name.partition("-")[0].lower(), []).append(wheel)
    fitting, misfits = [], []
    for candidates in packages.values():
        ranked = [(ranks[tag], wheel) for wheel in candidates for tag in _tags(wheel) if tag in ranks]
        if len(versions := sorted({wheel.name.split("-")[1] for _, wheel in ranked})) > 1:
            listed = " and ".join(versions)
            raise UnsoundError(f"{ranked[0][1]} is there in versions {listed}. Keep one of them.")
        if ranked:
            fitting.append(min(ranked)[1])
        else:
            misfits += candidates
    return fitting, misfits


def supported_tags(python: str, env: Mapping[str, str], shell: Shell) -> list[str]:
    tags: list[str] | None = shell.ask(python, _TAGS, env)
    if tags is None:
        raise UnsoundError(f"{python} has no pip, so it cannot install wheels. Install pip for it.")
    return tags


def install(wheels: Sequence[Path], python: str, env: Mapping[str, str], shell: Shell) -> None:
    pip = [python, "-m", "pip", "install", *(str(wheel.absolute()) for wheel in wheels)]
    # Unless forced, pip would keep the image's copy of the same version. Dependencies are not forced.
    shell.run("Installing the wheels", [*pip, "--force-reinstall", "--no-deps"], env)
    shell.run("Installing the wheels' dependencies", [*pip, "--quiet"], env)


def _tags(wheel: Path) -> list[str]:
    parts = wheel.stem.split("-")
    tags = product(*(part.split(".") for part in parts[-3:]))
    return ["-".join(tag) for tag in tags] if len(parts) >= 5 else []
