"""What differs in a job's container, where the checkout belongs to the runner's user and not to ours."""

import os
import shutil
import subprocess
from pathlib import Path

HOME = Path("/github/home")  # The runner makes it for each job.


def in_container() -> bool:
    return os.environ.get("HOME") == str(HOME)


def trust_checkout(workspace: Path) -> None:
    """Else git refuses it for its "dubious ownership". The checkout action exempts only its own step.

    In a file, since setuptools-scm drops git's variables.
    """
    if in_container() and shutil.which("git"):
        subprocess.run(["git", "config", "--global", "--add", "safe.directory", workspace], cwd="/")
