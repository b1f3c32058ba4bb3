"""Leaves a self-hosted runner as its next job needs it."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rocm_ci.github import checkout
from rocm_ci.github.artifacts import HISTORY_CACHE
from rocm_ci.github.step import Step


def clean(step: Step) -> None:
    temporary = step.home.parent
    runner = temporary.stat()  # The runner made it, outside any container.
    shutil.rmtree(step.workspace / HISTORY_CACHE, ignore_errors=True)
    shutil.rmtree(step.home, ignore_errors=True)
    if os.geteuid() == 0 and runner.st_uid != 0:
        # The runner cannot delete what root wrote, in the checkout or above it.
        folders = [step.workspace, temporary]
        if os.environ.get("RUNNER_WORKSPACE") == str(step.workspace.parent):
            folders[0] = step.workspace.parent
        if checkout.in_container():
            folders.append(checkout.CONTAINER_HOME)
        give_back(folders, runner.st_uid, runner.st_gid)


def give_back(folders: Iterable[Path], user: int, group: int) -> None:
    """Only root's files. Links are not followed, and volumes mounted inside are not entered."""
    mounts = _mount_points()
    for top in folders:
        for folder, inner, files in os.walk(top.resolve()):
            for name in [".", *inner, *files]:
                path = Path(folder, name)
                with suppress(FileNotFoundError):
                    if name != "." and str(path) in mounts:
                        continue
                    if path.lstat().st_uid == 0:
                        os.lchown(path, user, group)
            inner[:] = [name for name in inner if str(Path(folder, name)) not in mounts]


def _mount_points() -> set[str]:
    """A bind mount may be on the same device, so `ismount` would miss it."""
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return {os.fsdecode(line.split()[4].decode("unicode_escape").encode("latin-1")) for line in lines}
