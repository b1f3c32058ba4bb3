"""Explains a missing package that the image does have: for another Python, or outside an isolated build."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from rocm_ci.environments.interpreters import PRIVATE_MARK, every_python
from rocm_ci.environments.steps import Steps
from rocm_ci.results.journal import JOURNAL
from rocm_ci.results.logs import logs_of
from rocm_ci.text import read_log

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
    """The journal has the reasons of skips, such as `importorskip`'s, and the logs have the failures."""
    with (folder / JOURNAL).open(encoding="utf-8", errors="replace") as journal:
        names = {name for line in journal if "No m" in line for name in named_in(line)}
    logs = logs_of(folder, token)
    return names.union(*(named_in(read_log(log)) for log in (logs.glob("*.log") if logs else ())))


def for_other_versions(names: set[str], python: str, env: Mapping[str, str], steps: Steps) -> list[str]:
    """A fault and its cure for each other Python that has some of the packages which `python` lacks."""
    ours, present = _ask(python, names, env, steps)
    lacking, sentences = names - set(present), []
    for other in every_python(env) if lacking and ours else ():
        version, found = _ask(other, lacking, env, steps)
        if found and version != ours:
            lacking -= set(found)
            listed = ", ".join(found)
            sentences.append(
                f"The image has {listed} for Python {version} ({other}), but not for this mode's Python "
                f'{ours}. Give the mode `python: "{version}"`, or install {listed} for {ours} in `setup`.'
            )
    return sentences


def hidden_by_isolation(log: str, python: str, env: Mapping[str, str], steps: Steps) -> list[str]:
    names = set(re.findall(r"No module named '(\w+)'", log)) if _ISOLATED.search(log) else set()
    listed = ", ".join(_ask(python, names, env, steps)[1])
    sentence = (
        f"The mode's Python has {listed}, but an isolated build sees only `build-system.requires`. "
        "Build with --no-build-isolation, or list it there."
    )
    return [sentence] if listed else []


def _ask(python: str, names: Iterable[str], env: Mapping[str, str], steps: Steps) -> tuple[str, list[str]]:
    """That Python's version, and which of the names it has."""
    answer = steps.ask(python, _HAS, env, PRIVATE_MARK, *sorted(names)) if names else None
    return (answer[0], answer[1]) if answer else ("", [])
