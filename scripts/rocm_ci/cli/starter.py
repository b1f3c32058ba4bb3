"""The first caller and config of a project, fitted to the files in its folder."""

import json
import re
from pathlib import Path
from string import Template

from rocm_ci.config.modes import BUILT_IN_MODES
from rocm_ci.config.stages import DEFAULT_RUNNER
from rocm_ci.text import read_log

_CALLER = Template("""\
name: ROCm tests
on:
  push:
    branches: [$branch]
  pull_request:
  merge_group:
  workflow_dispatch:
    inputs:
      rerun-of:
        description: The id of a red run, to run again only what is not green
permissions:
  contents: read
  actions: read  # For reruns. Add `statuses: write` and `pull-requests: write` for a status and a comment.
concurrency:
  group: $${{ github.workflow }}-$${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true
jobs:
  unit-tests:
    uses: $repository/.github/workflows/unit-tests.yml@v1
    with:
      rerun-of: $${{ inputs.rerun-of }}
""")
_HEAD = f"""\
# Every key is optional. `rocm-ci plan` checks this file, and `rocm-ci run` runs one mode of it.
runner: {DEFAULT_RUNNER[0]}
image: rocm/dev-ubuntu-24.04
"""
_PYTEST_STAGES = """\
# With no `stages`, tests marked `multiaccelerator` get all GPUs, and the others one each.
# stages:
#   single-gpu: {pytest: -m "not multiaccelerator", timeout: 10m, reruns: 1}
#   multi-gpu: {pytest: -m multiaccelerator, gpus: all}
"""
_BAZEL = """\
modes: [py3.12]
stages:
  targets: {bazel: //...}
"""
_CMAKE = """\
modes: [release]
build: cmake -S . -B build -DCMAKE_BUILD_TYPE=Release && cmake --build build --parallel
stages:
  ctest:
    run: ctest --test-dir build --output-on-failure --output-junit ctest.xml
    junit: build/ctest.xml
"""


def caller(repository: str, branch: str) -> str:
    return _CALLER.substitute(repository=repository, branch=json.dumps(branch))


def config(folder: Path) -> str:
    def has(*names: str) -> bool:
        return any((folder / name).is_file() for name in names)

    packaged = has("setup.py") or bool(re.search(r"(?m)^\[(project|build-system)\]", _pyproject(folder)))
    if has("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel") and not packaged:
        return _HEAD + _BAZEL
    if has("CMakeLists.txt") and not packaged:
        return _HEAD + _CMAKE
    lists = ("requirements.txt", "requirements-test.txt", "requirements-dev.txt", "test-requirements.txt")
    wanted = [*(f"-r {name}" for name in lists if has(name)), *([_editable(folder)] if packaged else [])]
    # A mode that the config lists must load instrumented code, which pure Python never does.
    plain = ", ".join(mode for mode in BUILT_IN_MODES if mode != "asan")
    lines = [
        f"modes: [{plain}]  # Add asan if the build compiles C, C++ or HIP.",
        f"install: pip install {' '.join([*wanted, 'pytest'])}",
    ]
    return _HEAD + "\n".join(lines) + "\n" + _PYTEST_STAGES


def _pyproject(folder: Path) -> str:
    return read_log(folder / "pyproject.toml") if (folder / "pyproject.toml").is_file() else ""


def _editable(folder: Path) -> str:
    table = re.search(r"(?ms)^\[project\.optional-dependencies\](.*?)(?=^\[|\Z)", _pyproject(folder))
    extras = re.findall(r"(?m)^\"?([\w-]+)\"?\s*=", table[1] if table else "")
    extra = next((name for name in ("test", "tests", "testing", "dev") if name in extras), None)
    return f'-e ".[{extra}]"' if extra else "-e ."
