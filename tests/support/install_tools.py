"""Installs the programs that the tests use into .tools/, where this machine allows it.

What cannot be installed is only reported: its tests then skip, or fail under ROCM_CI_REQUIRE_TOOLS.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import validator

TOOLS = Path(__file__).parents[2] / ".tools"
PROGRAMS = {"actionlint": "actionlint=1.7.12", "act": "act=0.2.87", "bazel-real": "bazel=7.7.1"}
ROCM = ("hip-runtime-amd=6.3.3", "rocr-runtime=6.3.3")  # For the rig.
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def from_conda_forge(folder, files, packages, under="bin"):
    if all((folder / under / file).exists() for file in files):
        return
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix", folder]
    shutil.rmtree(folder, ignore_errors=True)
    if not installer or subprocess.call([installer, "create", *options, *packages]):
        print(f"Could not install {', '.join(packages)}: that takes micromamba, mamba or conda.")


def from_debian(package, programs):
    """Only under ROCM_CI_REQUIRE_TOOLS, since it changes the machine and not just this checkout."""
    if any(map(shutil.which, programs)) or not os.environ.get("ROCM_CI_REQUIRE_TOOLS"):
        return
    if shutil.which("apt-get") and os.geteuid() == 0:
        subprocess.call(["apt-get", "update", "-qq"])
        subprocess.call(
            ["apt-get", "install", "-qq", "--yes", "--no-install-recommends", package],
            env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
            stdout=subprocess.DEVNULL,
        )


def github_validator():
    if validator.is_installed():
        return
    if not validator.has_node():
        from_conda_forge(validator.NODE_FOLDER, ["node", "npm"], ["nodejs=22"])
    validator.install()


def run_if_installed(program):
    if shutil.which(program):
        return subprocess.call([program])
    print(f"{program} is not installed, so it did not run. The `lint` extra has it.")
    return 1 if os.environ.get("ROCM_CI_REQUIRE_TOOLS") else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", metavar="PROGRAM", help="install nothing, and run this linter")
    args = parser.parse_args()
    if args.run:
        return run_if_installed(args.run)
    from_conda_forge(TOOLS / "conda", PROGRAMS, PROGRAMS.values())
    from_conda_forge(TOOLS / "native", ["ctest", "mpirun"], ["cmake", "gtest", "catch2=3", "openmpi"])
    from_conda_forge(TOOLS / "rocm", ["libamdhip64.so"], ROCM, under="lib")
    github_validator()
    from_debian("chromium", BROWSERS)
    from_debian("gdb", ["gdb"])
    for version in PYTHONS:
        from_conda_forge(TOOLS / f"py{version}", ["python"], [f"python={version}"])
    return 0


if __name__ == "__main__":
    sys.exit(main())
