"""Runs git in a checkout."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from rocm_ci.errors import UnsoundError

_ANSWER_SECONDS = 10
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


def changed_files(root: Path, base: str | None) -> set[Path]:
    """The files that a pull request changes, which its merge commit tells where that is checked out."""
    if not base:
        return set()
    is_merge = ask_git(root, "rev-parse", "--verify", "--quiet", "HEAD^2")
    commits = "HEAD^1..HEAD" if is_merge else f"origin/{base}...HEAD"
    names = ask_git(root, "diff", "--name-only", "-z", commits)
    return {(root / name).resolve() for name in names.split("\0") if name}
