"""Sets rocm-ci up once for a job, in a private environment, and runs one of its steps.

Every action calls `python3 -I bootstrap.py STEP`. It uses the standard library only, and syntax that an
image's old `python3` can read, so that it can go and find a newer one.
"""

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
OLDEST_PYTHON = (3, 10)

PIP_WHEEL = "pip-26.2.1-py3-none-any.whl"
PIP_SHA256 = "71138adf1f4ca900cdb7d289c21b7494329f2332b6d85f0e1c42108c0384ed3e"
# The very file that ensurepip would have supplied, from a host that every runner reaches.
PIP_URL = "https://raw.githubusercontent.com/python/cpython/v3.13.16/Lib/ensurepip/_bundled/" + PIP_WHEEL
# An image may set these for the project. Those that say where packages come from are kept.
PIP_DESTINATIONS = ("PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON", "PIP_CONSTRAINT")

LAUNCH = "import sys; sys.path.insert(0, {!r}); from rocm_ci.cli.main import main; sys.exit(main())"


class SetupError(Exception):
    pass


def switch_to_newer_python() -> None:
    folders = [*os.get_exec_path(), *map(str, Path("/opt/python").glob("cp3*/bin")), "/opt/conda/bin"]
    for minor in range(OLDEST_PYTHON[1], 20):
        python = shutil.which(f"python3.{minor}", path=os.pathsep.join(folders))
        check = f"import sys; assert sys.version_info[1] == {minor}"
        if python and subprocess.call([python, "-c", check]) == 0:
            os.execv(python, [python, "-I", *sys.argv])
    raise SetupError("it needs Python 3.10 or newer. Add one to the image; the project need not use it")


def fetch_pip() -> bytes:
    import urllib.parse
    import urllib.request

    for folder in os.environ.get("PIP_FIND_LINKS", "").split():
        if Path(folder, PIP_WHEEL).is_file():
            return Path(folder, PIP_WHEEL).read_bytes()
    url = PIP_URL
    try:
        if os.environ.get("PIP_INDEX_URL"):
            page = urllib.request.urlopen(os.environ["PIP_INDEX_URL"].rstrip("/") + "/pip/", timeout=60)
            link = re.search(f'href="([^"#]*{re.escape(PIP_WHEEL)})', page.read().decode(errors="replace"))
            url = urllib.parse.urljoin(page.url, link.group(1)) if link else url
        return bytes(urllib.request.urlopen(url, timeout=60).read(2**24))
    except Exception as error:  # Its text may hold the index's password, so only its kind is shown.
        raise SetupError(
            f"this Python has no pip, and {PIP_WHEEL} could not be downloaded ({type(error).__name__}). "
            "Add pip to the image, or put that wheel in a folder that $PIP_FIND_LINKS names"
        ) from error


def find_pip(home: Path) -> Path:
    """A folder that runs as pip under any interpreter."""
    spec = importlib.util.find_spec("pip")
    if spec and spec.origin:
        return Path(spec.origin).parent
    wheel = fetch_pip()
    if hashlib.sha256(wheel).hexdigest() != PIP_SHA256:
        raise SetupError(f"{PIP_WHEEL} does not have its pinned hash. Check the package mirror")
    (home / PIP_WHEEL).write_bytes(wheel)
    return home / PIP_WHEEL / "pip"


def install(home: Path) -> str:
    import venv

    pip = find_pip(home)
    venv.create(home / "tool", symlinks=True)
    (home / "tool/rocm-ci-private").touch()  # So that this Python is never taken for the project's.
    python = str(home / "tool/bin/python")
    options = "--quiet --no-deps --require-hashes --only-binary=:all: --ignore-installed --no-user"
    options += " --no-cache-dir --no-compile --no-input --disable-pip-version-check --no-warn-script-location"
    command = [python, "-I", "-B", str(pip), "install", "-r", str(SCRIPTS / "requirements.txt")]
    environment = {name: value for name, value in os.environ.items() if name not in PIP_DESTINATIONS}
    if subprocess.call(command + options.split(), env=environment) != 0:
        raise SetupError(
            "pip could not install its dependencies; see above. On a runner without a package index, "
            "set $PIP_FIND_LINKS or $ROCM_CI_TOOL_PYTHON"
        )
    return python


def set_up() -> Path:
    """The folder is new each time, since a self-hosted runner may keep what an earlier job left."""
    if not (os.environ.get("RUNNER_TEMP") and os.environ.get("GITHUB_ENV")):
        raise SetupError("this script is for GitHub Actions. Elsewhere, install rocm-ci with pip")
    home = Path(tempfile.mkdtemp(prefix="rocm-ci-", dir=os.environ["RUNNER_TEMP"]))
    try:
        (home / "started").write_text(str(time.time()))
        python = os.environ.get("ROCM_CI_TOOL_PYTHON") or install(home)
        # Bytecode that root wrote in the action's folder would keep the runner from starting any later job.
        shutil.copytree(SCRIPTS / "rocm_ci", home / "source/rocm_ci")
        command = " ".join(map(shlex.quote, [python, "-I", "-c", LAUNCH.format(str(home / "source"))]))
        (home / "rocm-ci").write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
        (home / "rocm-ci").chmod(0o755)
        with Path(os.environ["GITHUB_ENV"]).open("ab") as variables:
            variables.write(os.fsencode(f"ROCM_CI_JOB_HOME={home}\n"))
    except BaseException:
        shutil.rmtree(home)
        raise
    return home


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        switch_to_newer_python()
    home = Path(os.environ.get("ROCM_CI_JOB_HOME") or os.devnull)
    if not (home / "rocm-ci").is_file():
        home = set_up()
    os.environ["ROCM_CI_JOB_HOME"] = str(home)
    os.dup2(1, 2)  # One stream keeps the order of lines in the log.
    os.execv("/bin/sh", ["sh", str(home / "rocm-ci"), "github", *sys.argv[1:]])


if __name__ == "__main__":
    try:
        main()
    except (SetupError, OSError) as problem:
        print(f"::error::rocm-ci could not be set up: {problem}.")
        sys.exit(3)
