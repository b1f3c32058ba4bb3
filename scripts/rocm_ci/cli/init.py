"""`rocm-ci init`: writes a caller and a starting config for the project in the current folder."""

import argparse
import json
import re
import shlex
from pathlib import Path
from string import Template

from rocm_ci.cli.flags import add_option
from rocm_ci.config import yamlfile
from rocm_ci.config.modes import BUILT_IN_MODES
from rocm_ci.config.source import DEFAULT_CONFIG
from rocm_ci.config.stages import DEFAULT_RUNNER
from rocm_ci.config.values import quoted
from rocm_ci.errors import ExitCode, UsageError
from rocm_ci.git import ask_git
from rocm_ci.text import decode_leniently, printable

CALLER = Path(".github/workflows/rocm-ci.yml")


def init_flags(parser: argparse.ArgumentParser) -> None:
    about = "your organisation's copy of rocm-ci (default: beside this project's origin)"
    add_option(parser, "--repository OWNER/NAME", about, _parse_repository)


def init(args: argparse.Namespace) -> int:
    owner = re.search(r"[:/]([\w.-]+)/[\w.-]+/?$", ask_git(Path(), "remote", "get-url", "origin"), re.ASCII)
    repository = args.repository or f"{owner[1] if owner else 'org'}/rocm-ci"
    caller = _CALLER.substitute(repository=repository, branch=json.dumps(_default_branch()))
    files = {CALLER: caller, DEFAULT_CONFIG: config(Path())}
    existing = {path: found for path in files if (found := yamlfile.find(path))}
    if len(existing) == len(files):
        names = " and ".join(map(str, existing.values()))
        raise UsageError(f"{names} exist already. Edit them, or remove them to start again.")
    for path, text in files.items():
        if path not in existing:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        print(f"Kept {existing[path]}" if path in existing else f"Wrote {path}")
    if CALLER not in existing:
        print(
            f"The caller uses {repository}. GitHub lends your runners only to your own organisation's copy."
        )
    print("Next: check `runner` and `image` in the config, then try `rocm-ci plan` and `rocm-ci run`.")
    return ExitCode.GREEN


def _parse_repository(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", text, re.ASCII):
        raise ValueError(f"{quoted(text)} is not a repository. Write OWNER/NAME, such as my-org/rocm-ci.")
    return text


def _default_branch() -> str:
    """The default branch: the remote's, else the usual one that exists here, else the current one."""
    return (
        ask_git(Path(), "symbolic-ref", "--short", "refs/remotes/origin/HEAD").removeprefix("origin/")
        or ask_git(Path(), "branch", "--list", "--format=%(refname:short)", "main", "master").partition("\n")[
            0
        ]
        or ask_git(Path(), "symbolic-ref", "--short", "HEAD")
        or "main"
    )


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
max-new-skips: 50  # More tests that passed before and now skip fail the check.
"""
_IMAGE = "image: rocm/dev-ubuntu-24.04\n"
_TORCH = """\
# If the project pins torch, choose the tag that has that version, or pip replaces it with a CUDA build.
image: rocm/pytorch:rocm7.2_ubuntu24.04_py3.12_pytorch_release_2.9.1
modes: [py3.12]  # The image has torch for this Python only.
"""
_HISTORY = "fetch-depth: 0  # The whole history and its tags, from which the build takes its version.\n"
_DENSITY = "workers-per-card: auto  # Adds workers to each card for as long as that is faster.\n"
_PYTEST_STAGES = f"""{_DENSITY}\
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
_CMAKE = f"""{_DENSITY}\
modes: [release]
build: cmake -S . -B build -DCMAKE_BUILD_TYPE=Release && cmake --build build --parallel
stages:
  ctest: {{ctest: build}}
"""
_SCM = re.compile(r"(?i)setuptools[-_]scm|hatch[-_]vcs|use_scm_version")
_USES_TORCH = re.compile(r"\b(import|from)\s+torch\b|(?i:find_package)\(\s*Torch\b")
_TORCH_REQUIREMENT = re.compile(r"(?i)\s*torch(?![\w.-])")
_REQUIREMENTS = re.compile(r"(?:^|[/_-])requirements[/_.-]")
# A list whose path has any other word, such as docs, lint or cuda, is not for these tests.
_LIST_WORDS = {"requirements", "base", "common", "core", "main", "default", "runtime", "build", "rocm", "amd"}
_TEST_WORDS = ("test", "tests", "testing", "dev")
_STRING = r'"(?:[^"\\\n]|\\.)*"' + r"|'[^'\n]*'"


def config(folder: Path) -> str:
    def has(*names: str) -> bool:
        return any((folder / name).is_file() for name in names)

    pyproject = _read(folder / "pyproject.toml")
    packaged = has("setup.py") or bool(re.search(r"(?m)^\s*\[\s*(project|build-system)\s*\]", pyproject))
    if has("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel") and not packaged:
        return _HEAD + _IMAGE + _BAZEL
    if has("CMakeLists.txt") and not packaged:
        return _HEAD + _IMAGE + _CMAKE
    return _HEAD + _python_settings(folder, pyproject, packaged) + _PYTEST_STAGES


def _python_settings(folder: Path, pyproject: str, packaged: bool) -> str:
    setup = _read(folder / "setup.py") + _read(folder / "setup.cfg")
    lists = _requirements_files(folder)
    to_build = _strings(pyproject, "build-system", "requires")
    extension = any(map(_TORCH_REQUIREMENT.match, to_build)) or bool(
        _USES_TORCH.search(setup + _read(folder / "CMakeLists.txt"))
    )
    needed = [
        *_strings(pyproject, "project", "dependencies"),
        *re.findall(r"""[^'"\n]+""", setup),
        *(line for name in lists for line in _read(folder / name).splitlines()),
    ]
    wanted = [f"-r {name}" for name in lists]
    if packaged and extension:
        # An isolated build would fetch its own torch, so what else it would fetch is installed first.
        tools = [shlex.quote(tool) for tool in to_build if not _TORCH_REQUIREMENT.match(tool)]
        if not to_build and _SCM.search(setup):
            tools.append("setuptools-scm")
        install = (
            "install: |  # Without isolation, so that it builds against the image's torch.\n"
            f"  pip install {' '.join([*tools, *wanted, 'pytest'])}\n"
            f"  pip install --no-build-isolation {_editable(pyproject)}\n"
        )
    else:
        wanted += [_editable(pyproject)] if packaged else []
        install = f"install: pip install {' '.join([*wanted, 'pytest'])}\n"
    if extension or any(map(_TORCH_REQUIREMENT.match, needed)):
        environment = _TORCH
    else:
        # A mode that the config lists must load instrumented code, which pure Python never does.
        plain = ", ".join(mode for mode in BUILT_IN_MODES if mode != "asan")
        environment = f"{_IMAGE}modes: [{plain}]  # Add asan if the build compiles C, C++ or HIP.\n"
    return environment + (_HISTORY if _SCM.search(pyproject + setup) else "") + install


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


def _editable(pyproject: str) -> str:
    extras = re.findall(
        r"""(?m)^\s*["']?([\w-]+)["']?\s*=""", _table(pyproject, "project.optional-dependencies")
    )
    extra = next((name for name in _TEST_WORDS if name in extras), None)
    return f'-e ".[{extra}]"' if extra else "-e ."


def _read(path: Path) -> str:
    """A file's text without its comments. Empty if there is no such file."""
    text = printable(decode_leniently(path.read_bytes())) if path.is_file() else ""
    return re.sub(rf"({_STRING})|#.*", lambda found: found[1] or "", text) + "\n"


def _table(toml: str, name: str) -> str:
    """The text of one TOML table. Python 3.10 has no parser, and a first guess needs none."""
    found = re.search(rf"(?ms)^[ \t]*\[ *{re.escape(name)} *\](.*?)(?=^[ \t]*\[|\Z)", toml)
    return found[1] if found else ""


def _strings(toml: str, table: str, key: str) -> list[str]:
    array = re.search(rf"""(?m)^\s*["']?{key}["']?\s*=\s*\[((?:{_STRING}|[\s,])*)\]""", _table(toml, table))
    return [text[1:-1].replace('\\"', '"') for text in re.findall(_STRING, array[1] if array else "")]
