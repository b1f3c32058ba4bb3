"""Runs git in a checkout."""

import os
import re
import subprocess
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path

from rocm_ci.errors import UnsoundError

_ANSWER_SECONDS = 10
_STATUS_SECONDS = 60
# In a project's files: it takes its version from the tags, and so needs the whole history.
VERSION_FROM_GIT = re.compile(
    r"(?i)setuptools[-_](scm|git)|use_scm_version|hatch[-_]vcs|versioneer|dynamic-versioning"
)


def git(root: Path, *arguments: str, also: int = 0, limit: float | None = None) -> str:
    """What git prints. `also` is a further exit status that is no error."""
    try:
        command = ["git", "-C", str(root), *arguments]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=limit)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnsoundError(f"git {arguments[0]} could not run: {error}") from error
    if done.returncode not in (0, also):
        raise UnsoundError(f"git {arguments[0]} failed: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).strip()


def ask_git(root: Path, *arguments: str) -> str:
    """What git prints, where no answer will do too: without git, or outside a repository, it is empty."""
    with suppress(UnsoundError):
        return git(root, *arguments, limit=_ANSWER_SECONDS)
    return ""


def checkout_of(directory: Path) -> Path | None:
    return next((folder for folder in (directory, *directory.parents) if (folder / ".git").exists()), None)


def uncommitted(root: Path) -> tuple[list[str], dict[str, list[str]]]:
    """The tracked files that differ from the commit, and the new ones under their outermost new folder."""
    options = ("--porcelain", "-z", "--branch", "--no-renames", "--untracked-files=normal")
    _, *entries = git(root, "--no-optional-locks", "status", *options, limit=_STATUS_SECONDS).split("\0")
    new = {entry[3:]: [entry[3:]] for entry in entries if entry.startswith("??")}
    if folders := sorted(name for name in new if name.endswith("/")):
        new |= {folder: [] for folder in folders}
        others = git(root, "ls-files", "-z", "-t", "--others", "--exclude-standard", limit=_STATUS_SECONDS)
        for name in (entry[2:] for entry in others.split("\0")):
            if name.startswith(folder := folders[bisect_right(folders, name) - 1]):
                new[folder].append(name)
    return [entry[3:] for entry in entries if entry and not entry.startswith("??")], new
