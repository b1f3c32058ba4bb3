"""Runs git in a checkout."""

import os
import re
import subprocess
from bisect import bisect_right
from contextlib import suppress
from functools import partial
from pathlib import Path

from rocm_ci.errors import UnsoundError

_ANSWER_SECONDS = 10
_STATUS_SECONDS = 60
_LINEAGE = 200  # Commits.
_SUBMODULE = "160000"  # Its mode in a tree.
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


def commit_named(root: Path, name: str) -> str:
    """Its full hash. Empty if the repository lacks it."""
    return ask_git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")


def first_parents(root: Path, commit: str) -> list[str]:
    """The commits of its branch before this one, nearest first, as far as the repository has them."""
    return ask_git(
        root, "rev-list", "--first-parent", "--skip=1", f"--max-count={_LINEAGE}", commit, "--"
    ).split()


def parents_of(root: Path, commit: str) -> list[str]:
    """They are written in the commit, so a shallow checkout knows them too."""
    return re.findall(r"(?m)^parent (\w+)$", ask_git(root, "cat-file", "commit", commit).partition("\n\n")[0])


def changed_files(root: Path, base: str) -> list[str]:
    """The files that differ from a commit, be they committed or not. A renamed one has both its names."""
    tracked = git(root, "diff", "--name-only", "--no-renames", "-z", base, "--", limit=_STATUS_SECONDS)
    new = (name for inside in uncommitted(root)[1].values() for name in inside)
    return [*filter(None, tracked.split("\0")), *new]


def files_between(root: Path, base: str, commit: str) -> set[str] | None:
    """The files that differ between two commits, a renamed one under both names. None if git cannot tell."""
    options = ("-r", "-z", "--name-status", "--no-renames", "--ignore-submodules=none")
    with suppress(UnsoundError):
        return set(
            git(root, "diff-tree", *options, base, commit, "--", limit=_STATUS_SECONDS).split("\0")[1::2]
        )
    return None


def check_out(source: Path, tree: Path, commit: str, limit: float | None = None) -> None:
    """Makes `tree` a clean checkout of a commit, with the submodules that `source` uses."""
    run = partial(git, tree, limit=limit)
    if not (tree / ".git").exists():
        # Unlike `git worktree`, a clone leaves nothing in the source's repository.
        git(source, "clone", "-q", "--shared", "--no-checkout", str(source), str(tree), limit=limit)
        run("remote", "set-url", "origin", ask_git(source, "remote", "get-url", "origin") or str(source))
    if not commit_named(tree, commit):
        run("fetch", "-q", "--depth=1", str(source) if commit_named(source, commit) else "origin", commit)
    run("checkout", "-q", "--force", "--detach", commit)
    run("clean", "-qffdx")
    for entry in run("ls-tree", "-rz", commit).split("\0"):
        facts, _, path = entry.partition("\t")
        if facts.startswith(_SUBMODULE):
            if (source / path / ".git").exists():
                check_out(source / path, tree / path, facts.split()[2], limit)
            elif not (source / path).is_dir():  # The source has dropped it since.
                run("submodule", "--quiet", "update", "--init", "--recursive", "--", path)
