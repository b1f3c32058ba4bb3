"""Sees to it that a job tests a true checkout.

Without git, the checkout action unpacks an archive, which has no history and lacks the `export-ignore` files.
"""

import os
import re
import shutil
from pathlib import Path

from rocm_ci.git import VERSION_FROM_GIT, ask_git
from rocm_ci.github.log import annotate, inert
from rocm_ci.processes.commands import Stop, bash, run_command
from rocm_ci.text import read_log

CONTAINER_HOME = Path("/github/home")  # The runner makes it for each job.
OLDEST_GIT = (2, 18)  # That the checkout action uses.
INSTALL_SECONDS = 600.0

_CURE = "Add git 2.18 or later to the image."
_INSTALLERS = {
    # One dead source in the image's list fails the update, and leaves the others usable.
    "apt-get": "apt-get -qq update || true; apt-get -qqy install --no-install-recommends git ca-certificates",
    **{tool: f"{tool} -y install git" for tool in ("dnf", "microdnf", "tdnf", "yum")},
    "zypper": "zypper --non-interactive install git-core",
}


def ensure_git() -> None:
    """Installs git where it is missing, or warns that it could not."""
    if not _has_git():
        why = _install_git()
        if not _has_git():
            annotate("warning", f"The image has no usable git, and {why}. {_CURE}")


def _has_git() -> bool:
    return tuple(map(int, re.findall(r"\d+", ask_git(Path("/"), "version"))[:2])) >= OLDEST_GIT


def _install_git() -> str:
    """Tries to install git, and returns what to say if it is still missing afterwards."""
    tool = next(filter(shutil.which, _INSTALLERS), None)
    sudo = ["sudo", "--non-interactive", "--preserve-env"] if os.geteuid() else []
    if tool is None or (sudo and not shutil.which("sudo")):
        return "installing it takes a package manager, and root or sudo"
    with Stop() as stop:
        done = run_command(
            [*sudo, *bash(_INSTALLERS[tool])],
            env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
            stop=stop,
            limit=INSTALL_SECONDS,
            on_output=lambda text: print(inert(text), flush=True),
        )
    return f"{tool} could not install it: it {done.ending}"


def base_branch() -> str | None:
    """Of the pull request that is checked out, if one is."""
    return os.environ.get("GITHUB_BASE_REF") or None


def repository_url() -> str | None:
    name = os.environ.get("GITHUB_REPOSITORY")
    return f"{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/{name}" if name else None


def fetch_depth(*folders: Path) -> int:
    """How much to fetch: the whole history, with its tags, for a project that takes its version from them."""
    files = (folder / name for folder in folders for name in ("pyproject.toml", "setup.py", "setup.cfg"))
    if any(file.is_file() and VERSION_FROM_GIT.search(read_log(file)) for file in files):
        return 0
    return 2 if base_branch() else 1  # A project's build may compare a merge with its parents.


def export_ignores(workspace: Path) -> str:
    """The first file that has an archive leave files out. Empty if there is none."""
    for path in workspace.rglob(".gitattributes"):
        if path.is_file() and re.search(r"(?m)^[ \t]*[^#\s].*[ \t]export-ignore\b", read_log(path)):
            return str(path.relative_to(workspace))
    return ""


def why_incomplete(workspace: Path, seen_by_plan: str = "") -> str | None:
    """Why files may be missing. An archive may lack the very file that says so, but the plan saw it."""
    if not (workspace / ".git").exists() and (attributes := seen_by_plan or export_ignores(workspace)):
        return (
            f"Without git, the checkout is an archive, which lacks the files that {attributes} marks "
            f"`export-ignore`. Tests or settings may be among them, so nothing was tested. {_CURE}"
        )
    return None


def archive_notes(workspace: Path) -> tuple[str, ...]:
    note = "The checkout has no .git, and so no history, no tags and no file marked `export-ignore`."
    return () if (workspace / ".git").exists() else (f"{note} {_CURE}",)


def in_container() -> bool:
    return os.environ.get("HOME") == str(CONTAINER_HOME)


def trust(workspace: Path) -> None:
    """Lets git use a checkout that belongs to the runner's user.

    The checkout action exempts only its own step. A variable would not do: setuptools-scm drops those.
    """
    if in_container():
        for folder in (workspace, workspace / ".git"):  # A clone of it asks for the second.
            ask_git(Path("/"), "config", "--global", "--add", "safe.directory", str(folder))
