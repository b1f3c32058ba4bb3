"""Tells which packages a job tests with, and explains a missing one that the image has elsewhere."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from rocm_ci.environments.interpreters import PRIVATE_MARK, every_python
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import UnsoundError
from rocm_ci.journal.logs import logs_of
from rocm_ci.journal.records import JOURNAL
from rocm_ci.text import read_log

_KEY_PACKAGES = r"(?i)(pytest|numpy|triton|torch|torchvision|jax|jaxlib|tensorflow|vllm)$|.*(rocm|amd)"
_LIST = """
import importlib.metadata, importlib.util, platform, re
packages = {}
for package in importlib.metadata.distributions():
    name = package.metadata["Name"] or ""
    local = package.read_text("direct_url.json") and "conda" not in (package.read_text("INSTALLER") or "")
    if local or re.match(sys.argv[1], name):
        packages.setdefault(name, package.version)
answer = [platform.python_version(), packages, importlib.util.find_spec("pytest") is not None]
"""


def read_versions(python: str, env: Mapping[str, str], shell: Shell) -> tuple[str, dict[str, str], bool]:
    """Python's version; those of well-known and locally installed packages; and whether it has pytest."""
    answer = shell.ask(python, _LIST, env, _KEY_PACKAGES)
    if answer is None:
        raise UnsoundError(f"{python} no longer starts. Check what `setup`, `install` and `env` do to it.")
    return tuple(answer)


def no_pytest(python: str) -> UnsoundError:
    return UnsoundError(
        f"pytest is not installed for {python}. Install it with the project, as in "
        "`install: pip install pytest .`, or name a Python that has it with --python."
    )


# Python's words, pip's and uv's.
_MISSING = re.compile(
    r"No module named '?(\w+)|No matching distribution found for ([\w.-]+)"
    r"|Because ([\w.-]+)(?: was not found in|\S* has no wheels)"
)
_ISOLATED = re.compile(r"Getting requirements to build|build-env-|builds-v\d|isolated environment")
_HAS = """
import importlib.metadata, importlib.util, os
def has(name):
    if any(importlib.metadata.distributions(name=name)):
        return True
    standard = name in getattr(sys, "stdlib_module_names", ())
    return name.isidentifier() and not standard and importlib.util.find_spec(name) is not None
private = os.path.exists(os.path.join(sys.prefix, sys.argv[1]))
version = "%d.%d" % sys.version_info[:2] + "t" * ("t" in sys.abiflags)
answer = [version, [] if private else [name for name in sys.argv[2:] if has(name)]]
"""


def named_in(log: str) -> set[str]:
    return {"".join(groups) for groups in _MISSING.findall(log)}


def named_in_results(folder: Path, token: str) -> set[str]:
    """The missing modules that results name: in the reasons of skips, and in the logs of failures."""
    with (folder / JOURNAL).open(encoding="utf-8", errors="replace") as journal:
        names = {name for line in journal if "No m" in line for name in named_in(line)}
    logs = logs_of(folder, token)
    return names.union(*(named_in(read_log(log)) for log in (logs.glob("*.log") if logs else ())))


def for_other_versions(names: set[str], python: str, env: Mapping[str, str], shell: Shell) -> list[str]:
    """A fault and its cure for each other Python that has some of the packages which `python` lacks."""
    ours, present = _ask(python, names, env, shell)
    lacking, sentences = names - set(present), []
    for other in every_python(env) if lacking and ours else ():
        version, found = _ask(other, lacking, env, shell)
        if found and version != ours:
            lacking -= set(found)
            listed = ", ".join(found)
            sentences.append(
                f"The image has {listed} for Python {version} ({other}), but not for this mode's Python "
                f'{ours}. Give the mode `python: "{version}"`, or install {listed} for {ours} in `setup`.'
            )
    return sentences


def hidden_by_isolation(log: str, python: str, env: Mapping[str, str], shell: Shell) -> list[str]:
    names = set(re.findall(r"No module named '(\w+)'", log)) if _ISOLATED.search(log) else set()
    listed = ", ".join(_ask(python, names, env, shell)[1])
    sentence = (
        f"The mode's Python has {listed}, but an isolated build sees only `build-system.requires`. "
        "Build with --no-build-isolation, or list it there."
    )
    return [sentence] if listed else []


def _ask(python: str, names: Iterable[str], env: Mapping[str, str], shell: Shell) -> tuple[str, list[str]]:
    """That Python's version, and which of the names it has."""
    answer = shell.ask(python, _HAS, env, PRIVATE_MARK, *sorted(names)) if names else None
    return (answer[0], answer[1]) if answer else ("", [])
