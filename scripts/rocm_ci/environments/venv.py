"""Makes a mode's environment, which puts its own packages in front of the image's and never changes those."""

import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from rocm_ci.environments.interpreters import Interpreter
from rocm_ci.environments.shell import Shell, write_program
from rocm_ci.errors import UnsoundError

_ENTRY_POINT = re.compile(r"\s*([\w.]+)\s*:\s*([\w.]+)")
# Both shell and Python, since a `#!` line can hold neither a space nor a long path.
_LAUNCHER = """#!/bin/sh
'''exec' {python} "$0" "$@"
'''
import sys
import _rocm_ci_image

_rocm_ci_image.show()  # An isolated build may start the image's cmake, like any program on PATH.
from {module} import {name}

if __name__ == "__main__":
    sys.exit({function}())
"""
# --system-site-packages would skip over a base that is itself a venv, as ROCm's /opt/venv is.
_INHERIT = """import os, re, site, sys

def show():
    for folder in {folders!a}:
        if folder not in sys.path and not (sys.flags.no_user_site and folder == {user_folder!a}):
            site.addsitedir(folder)

# setuptools puts an editable install's finder last, where the image's copy of the project would win.
sys.meta_path.sort(key=lambda finder: not getattr(finder, "__module__", "").startswith("__editable__"))
# pip isolates a build within this environment, and hides only the folders that it knows of.
# Other tools make a new environment, which never reads this file.
if not re.search(r"/pip-build-env-[^/]+/site(:|$)", os.environ.get("PYTHONPATH", "")):
    show()
"""


def make_venv(base: Interpreter, folder: Path, env: Mapping[str, str], shell: Shell) -> Path:
    """Makes the environment, and returns its `python`."""
    shell.run("Making the environment", [base.path, "-I", "-m", "venv", "--without-pip", str(folder)], env)
    python = folder / "bin" / "python"
    packages = next(folder.glob("lib/*/site-packages"))
    inherit = _INHERIT.format(folders=base.package_folders, user_folder=base.user_folder)
    (packages / "_rocm_ci_image.py").write_text(inherit)
    (packages / "zz-rocm-ci-image.pth").write_text("import _rocm_ci_image\n")  # After every other .pth file.
    if not base.has_pip and shell.output([str(python), "-I", "-m", "ensurepip"], env) is None:
        _copy_our_pip(packages)
    # The image's own `pip` or `torchrun` would start the image's Python, which has not got the project.
    for name, entry_point in {"pip": "", "pip3": "", **base.commands}.items():
        if not (name == "rocm-ci" or "/" in name or (python.parent / name).exists()):
            _write_launcher(python.parent / name, python, entry_point or "pip._internal.cli.main:main")
    return python


def create_aliases(interpreter: Interpreter, folder: Path) -> None:
    """Makes `python` and `pip` in the project's commands mean the --python interpreter, whatever its name."""
    folder.mkdir()
    for name in ("python", "python3", "pip", "pip3"):
        module = " -m pip" if name.startswith("pip") else ""
        write_program(folder / name, f'#!/bin/sh\nexec {shlex.quote(interpreter.path)}{module} "$@"\n')


def _copy_our_pip(packages: Path) -> None:
    from importlib.metadata import PackageNotFoundError, distribution

    try:
        pip = distribution("pip")
    except PackageNotFoundError as error:
        raise UnsoundError(
            "The mode's Python has neither pip nor ensurepip. Add one to the image."
        ) from error
    for name in ("pip", f"pip-{pip.version}.dist-info"):
        shutil.copytree(str(pip.locate_file(name)), packages / name)


def _write_launcher(path: Path, python: Path, entry_point: str) -> None:
    if found := _ENTRY_POINT.match(entry_point):
        module, function = found.groups()
        names = {"module": module, "name": function.partition(".")[0], "function": function}
        write_program(path, _LAUNCHER.format(python=shlex.quote(str(python)), **names))
