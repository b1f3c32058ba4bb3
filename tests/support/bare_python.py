"""A Python as a minimal image has it, and a folder of wheels from which to set the tool up offline."""

import shutil
import subprocess

import bootstrap
from support.project import ROOT


def copy_without_pip(python, target):
    """Returns the copy's interpreter."""
    prefix = python.resolve().parents[1]
    left_out = shutil.ignore_patterns("ensurepip", "site-packages", "pip*", "test", "share", "include", "*.a")
    shutil.copytree(prefix, target, symlinks=True, ignore=left_out)
    return target / "bin" / python.resolve().name


def download_wheels(python, folder, *more):
    """The pinned wheels, pip's own, and `more`, from this machine's package index."""
    download = [python, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", folder]
    subprocess.run([*download, "--no-deps", "-r", ROOT / "scripts/requirements.txt"], check=True)
    subprocess.run([*download, "pip==" + bootstrap.PIP_WHEEL.split("-")[1], *more], check=True)
    return folder
