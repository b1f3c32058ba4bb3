"""Writes a project's first workflow, and guesses its first config from the files in its folder."""

import json
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from string import Template
from typing import Any

import tomli

from rocm_ci.config.conditions import in_expression
from rocm_ci.config.keys import LABEL
from rocm_ci.config.modes import BUILT_IN_MODES, DEFAULT_RUNNER
from rocm_ci.errors import UsageError
from rocm_ci.git import VERSION_FROM_GIT
from rocm_ci.text import decode_leniently, printable

_WORKFLOW = Template("""\
name: ROCm tests
on:
  push:
    branches: [$branch]
  pull_request:$types
  merge_group:$schedule
  workflow_dispatch:
    inputs:
      rerun-of:
        description: The id of a red run, to run again only what is not green
permissions:
  contents: read
  actions: read  # For the history and for reruns.
  # Add `statuses: write` and `pull-requests: write` for a status and a comment.
concurrency:
  group: $group
  cancel-in-progress: true
jobs:
  unit-tests:$condition
    uses: $repository/.github/workflows/unit-tests.yml@v1
    with:
      rerun-of: $${{ inputs.rerun-of }}
""")
_HEAD = f"""\
# Every key is optional. `rocm-ci plan` checks this file, and `rocm-ci run` runs one mode of it.
runner: {DEFAULT_RUNNER[0]}
max-new-skips: 50  # More tests that passed before and now skip fail the check.
"""
_IMAGE = "image: rocm/dev-ubuntu-24.04\n"
_TORCH = """\
# If the project pins torch, choose the tag that has that version, or pip replaces it with a CUDA build.
image: rocm/pytorch:rocm7.2_ubuntu24.04_py3.12_pytorch_release_2.9.1
modes: [py3.12]  # The image has torch for this Python only.
"""
_HISTORY = "fetch-depth: 0  # The whole history and its tags, from which the build takes its version.\n"
_WORKERS = "workers-per-card: auto  # Adds workers to each card for as long as that is faster.\n"
_PYTEST_STAGES = f"""{_WORKERS}\
# With no `stages`, tests marked `multiaccelerator` get all GPUs, and the others one each.
# stages:
#   single-gpu: {{pytest: -m "not multiaccelerator", timeout: 10m, reruns: 1}}
#   multi-gpu: {{pytest: -m multiaccelerator, gpus: all}}
"""
_BAZEL = """\
modes: [py3.12]
stages:
  targets: {bazel: //...}
"""
_CMAKE = f"""{_WORKERS}\
modes: [release]  # Add asan for AddressSanitizer.
setup: command -v cmake || pip install cmake
build: |  # Optimised, but without NDEBUG, which would switch the tests' assertions off.
  cmake -S . -B build/$ROCM_CI_MODE -DCMAKE_BUILD_TYPE=Release -DCMAKE_{{C,CXX,HIP}}_FLAGS_RELEASE=-O2
  cmake --build build/$ROCM_CI_MODE --parallel
stages:
  ctest:
    ctest: build/$ROCM_CI_MODE
    cases: true  # Runs the cases inside GoogleTest and Catch2 binaries one by one.
    # gpus: 0  # If these tests use no GPU.
"""
_USES_TORCH = re.compile(r"\b(import|from)\s+torch\b|(?i:find_package)\(\s*Torch\b")
_TORCH_REQUIREMENT = re.compile(r"(?i)\s*torch(?![\w.-])")
_REQUIREMENTS = re.compile(r"(?:^|[/_-])requirements[/_.-]")
# A list whose path has any other word, such as docs, lint or cuda, is not for these tests.
_LIST_WORDS = {"requirements", "base", "common", "core", "main", "default", "runtime", "build", "rocm", "amd"}
_TEST_WORDS = ("test", "tests", "testing", "dev")
# Group 1 is a string, which may hold a `#`.
_COMMENT = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|#.*""")


def starting_workflow(repository: str, branch: str, triggers: Collection[str]) -> str:
    """`triggers` are the events and labels that the config's `when` keys name."""
    number, types, condition = "github.event.pull_request.number", "", ""
    if labels := [one.removeprefix(LABEL) for one in triggers if one.startswith(LABEL)]:
        listed = f"[{', '.join(map(in_expression, labels))}]"
        wanted = (
            f"github.event.action != 'labeled' || contains(fromJSON('{listed}'), github.event.label.name)"
        )
        types = "\n    types: [opened, synchronize, reopened, labeled]"
        condition = f"\n    # Another label starts nothing, and cancels nothing.\n    if: >-\n      {wanted}"
        number = f"({wanted})\n    && {number}"
    return _WORKFLOW.substitute(
        repository=repository,
        branch=json.dumps(branch),
        types=types,
        schedule='\n  schedule:\n    - cron: "17 3 * * *"' * ("schedule" in triggers),
        group=">-\n    " * bool(labels) + f"${{{{ github.workflow }}}}-${{{{ {number} || github.run_id }}}}",
        condition=condition,
    )


def starting_config(folder: Path) -> str:
    def has(*names: str) -> bool:
        return any((folder / name).is_file() for name in names)

    pyproject = _read_toml(folder / "pyproject.toml")
    packaged = has("setup.py") or "project" in pyproject or "build-system" in pyproject
    if has("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel") and not packaged:
        return _HEAD + _IMAGE + _BAZEL
    if has("CMakeLists.txt") and not packaged:
        return _HEAD + _IMAGE + _CMAKE
    return _HEAD + _python_settings(folder, pyproject, packaged) + _PYTEST_STAGES


def _python_settings(folder: Path, pyproject: dict[str, Any], packaged: bool) -> str:
    setup = _read_code(folder / "setup.py") + _read_code(folder / "setup.cfg")
    lists = _requirements_files(folder)
    to_build = _names(pyproject, "build-system", "requires")
    extension = any(map(_TORCH_REQUIREMENT.match, to_build)) or bool(
        _USES_TORCH.search(setup + _read_code(folder / "CMakeLists.txt"))
    )
    needed = [
        *_names(pyproject, "project", "dependencies"),
        *re.findall(r"""[^'"\n]+""", setup),
        *(line for name in lists for line in _read_code(folder / name).splitlines()),
    ]
    group = _for_tests(_names(pyproject, "dependency-groups"))
    extra = _for_tests(_names(pyproject, "project", "optional-dependencies"))
    wanted = [*(f"-r {name}" for name in lists), *([f"--group {group}"] if group else [])]
    editable = f'-e ".[{extra}]"' if extra else "-e ."
    commands = ['pip install "pip>=25.1"  # For --group.'] if group else []
    if packaged and extension:
        # An isolated build would fetch its own torch, so what else it would fetch is installed first.
        tools = [shlex.quote(tool) for tool in to_build if not _TORCH_REQUIREMENT.match(tool)]
        if not to_build and re.search(r"use_scm_version|setuptools[-_]scm", setup):
            tools.append("setuptools-scm")
        commands.append(f"pip install {' '.join([*tools, *wanted, 'pytest'])}")
        commands.append(f"pip install --no-build-isolation {editable}")
        remark = "  # Without isolation, so that it builds against the image's torch."
    else:
        commands.append(f"pip install {' '.join([*wanted, *[editable] * packaged, 'pytest'])}")
        remark = ""
    install = "\n  ".join([f"install: |{remark}", *commands]) if commands[1:] else f"install: {commands[0]}"
    if extension or any(map(_TORCH_REQUIREMENT.match, needed)):
        environment = _TORCH
    else:
        # A mode that the config lists must load instrumented code, which pure Python never does.
        plain = ", ".join(mode for mode in BUILT_IN_MODES if mode != "asan")
        environment = f"{_IMAGE}modes: [{plain}]  # Add asan if the build compiles C, C++ or HIP.\n"
    history = _HISTORY if VERSION_FROM_GIT.search(f"{pyproject}{setup}") else ""
    return f"{environment}{history}{install}\n"


def _requirements_files(folder: Path) -> list[str]:
    paths = (
        path for place in (".", "requirements", "tests", "test") for path in folder.glob(f"{place}/*.txt")
    )
    names = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(
        name
        for name in names
        if _REQUIREMENTS.search(name)
        and set(re.split(r"[/_-]", name.removesuffix(".txt"))) <= {*_LIST_WORDS, *_TEST_WORDS}
    )


def _for_tests(names: list[str]) -> str | None:
    return next((name for name in _TEST_WORDS if name in names), None)


def _names(toml: Any, *keys: str) -> list[str]:
    """The strings of a list, or the keys of a table, that lies under these keys."""
    for key in keys:
        toml = toml.get(key) if isinstance(toml, dict) else None
    return [name for name in toml if isinstance(name, str)] if isinstance(toml, list | dict) else []


def _read(path: Path) -> str:
    return printable(decode_leniently(path.read_bytes())) if path.is_file() else ""


def _read_code(path: Path) -> str:
    """A file's text without its comments. Empty if there is no such file."""
    return _COMMENT.sub(lambda found: found[1] or "", _read(path)) + "\n"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(_read(path))
    except tomli.TOMLDecodeError as error:
        raise UsageError(f"{path} is not TOML: {error}. Mend it, and run `rocm-ci init` again.") from error
