"""The mode's Python: finding it, making its environment in front of the image's, and telling what it has."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from rocm_ci.environments.shell import Shell, write_program
from rocm_ci.errors import UnsoundError
from rocm_ci.journal.logs import logs_of
from rocm_ci.journal.records import JOURNAL
from rocm_ci.text import read_log

PRIVATE_MARK = "rocm-ci-private"  # In the prefix of the environment that the actions make for the tool.
_CONDA_HOMES = ("conda", "miniconda3", "miniforge3", "anaconda3", "micromamba")

_DESCRIBE = """
import importlib.metadata, importlib.util, os, site, sysconfig
folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
folders = [folder for folder in folders + site.getsitepackages() if os.path.isdir(folder)]
commands = {}
for package in importlib.metadata.distributions(path=folders):
    for entry in package.entry_points:
        if entry.group == "console_scripts":
            commands.setdefault(entry.name, entry.value)
answer = {
    "path": sys.executable,
    "version": "%d.%d.%d" % sys.version_info[:3],
    "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    "prefix": sys.prefix,
    "scripts": sysconfig.get_path("scripts"),
    "package_folders": folders,
    "user_folder": site.getusersitepackages(),
    "commands": commands,
    "has_pip": importlib.util.find_spec("pip") is not None,
}
"""


@dataclass(frozen=True)
class Interpreter:
    path: str
    version: str  # Such as 3.12.4.
    free_threaded: bool
    prefix: str
    scripts: str
    package_folders: list[str]
    user_folder: str | None  # Where `pip install --user` writes.
    commands: dict[str, str]  # Its packages' console scripts: name -> "module:function".
    has_pip: bool

    @property
    def short_version(self) -> str:
        return self.version.rpartition(".")[0] + ("t" if self.free_threaded else "")

    def is_version(self, wanted: str) -> bool:
        """Whether it is the wanted version. `3.1` is not 3.12, and the free-threaded `3.13t` is not 3.13."""
        same_build = wanted.endswith("t") == self.free_threaded
        return same_build and f"{self.version}.".startswith(f"{wanted.removesuffix('t')}.")


def describe(python: str, env: Mapping[str, str], shell: Shell) -> Interpreter | None:
    answer = shell.ask(python, _DESCRIBE, env) if shell.which(python, env) else None
    return Interpreter(**answer) if answer else None


def find_or_install(version: str | None, env: Mapping[str, str], shell: Shell, home: Path) -> Interpreter:
    """Finds or downloads the Python of this version. With no version, it is the image's own."""
    others: dict[str, None] = {}
    for candidate in dict.fromkeys(map(str, _candidates(version, env))):
        found = describe(candidate, env, shell)
        if found is None or Path(found.prefix, PRIVATE_MARK).exists():
            continue
        if version is None or found.is_version(version):
            return found
        others[found.version] = None
    if version is None:
        raise UnsoundError("There is no python3 on PATH. Give the mode a `python` version, or use --python.")
    try:
        return _download(version, env, shell, home / "downloads")
    except UnsoundError as error:
        if shell.stop.reason:
            raise
        raise UnsoundError(
            f"Python {version} is not on PATH, in /opt/python or in conda, and could not be downloaded "
            f"(the image has: {', '.join(others) or 'none'}). Add it to the image, point "
            f"UV_PYTHON_INSTALL_MIRROR at a mirror, or leave this mode out. {error}",
            log=error.log,
        ) from error


def every_python(env: Mapping[str, str]) -> list[str]:
    """The image's interpreters of any version, each once, in the places where a mode would find them."""
    folders = [path.parent for path in _candidates(None, env)]
    folders += [folder for root in _roots(env) for folder in sorted(root.glob("python/*/bin"))]
    found: dict[tuple[str, str], str] = {}
    for folder in dict.fromkeys(folders):
        for path in sorted(folder.glob("python*")) if os.access(folder, os.R_OK | os.X_OK) else ():
            if re.fullmatch(r"python(3(\.\d+t?)?)?", path.name) and os.access(path, os.X_OK):
                # A venv's Python is a link to its base, but has other packages.
                found.setdefault((os.path.realpath(folder), os.path.realpath(path)), str(path))
    return list(found.values())


def _roots(env: Mapping[str, str]) -> list[Path]:
    return [Path(root, "opt") for root in (env.get("ROCM_CI_SYSROOT"), "/") if root]


def _candidates(version: str | None, env: Mapping[str, str]) -> Iterator[Path]:
    """The paths where a Python may be. The image's own comes first, since that one has its torch."""
    short = ".".join((version or "3").removesuffix("t").split(".")[:2])
    suffix = "t" if version and version.endswith("t") else ""
    exact = f"python{short}{suffix}"
    for folder in filter(None, env.get("PATH", os.defpath).split(os.pathsep)):
        yield from (Path(folder, name) for name in ("python3", "python", exact))
    roots = _roots(env)
    tag = f"cp{short.replace('.', '')}"
    for root in roots:
        yield root / "python" / f"{tag}-{tag}{suffix}" / "bin" / "python"
    for prefix in _conda_prefixes(roots, env):
        yield prefix / "bin" / exact
    # What the tool runs on is in the image too. The tool's own packages stay out of it.
    yield Path(sys.base_prefix, "bin", exact)


def _conda_prefixes(roots: list[Path], env: Mapping[str, str]) -> Iterator[Path]:
    home = Path(env.get("HOME", "/root"))
    homes = [Path(env[name]) for name in ("CONDA_PREFIX", "MAMBA_ROOT_PREFIX") if env.get(name)]
    if conda := env.get("CONDA_EXE") or shutil.which("conda", path=env.get("PATH")):
        homes.append(Path(conda).parent.parent)
    homes += [parent / name for parent in (*roots, home) for name in _CONDA_HOMES]
    for prefix in (*homes, home / ".conda"):
        if os.access(prefix, os.R_OK | os.X_OK):
            yield prefix
            yield from sorted(prefix.glob("envs/*"))


def _download(version: str, env: Mapping[str, str], shell: Shell, downloads: Path) -> Interpreter:
    """Has uv download a Python, into the job's own folder unless UV_PYTHON_INSTALL_DIR names another."""
    folder = shell.directory / (env.get("UV_PYTHON_INSTALL_DIR") or downloads)
    options = ["--no-bin", "--no-cache", "--install-dir", str(folder)]
    shell.run(f"uv python install {version}", [find_uv(env), "python", "install", *options, version], env)
    for python in sorted(folder.glob("cpython-*/bin/python3"), reverse=True):
        if (found := describe(str(python), env, shell)) and found.is_version(version):
            return found
    raise UnsoundError(f"uv left no working Python {version} in {folder}.")


def find_uv(env: Mapping[str, str]) -> str:
    return shutil.which("uv", path=env.get("PATH")) or find_uv_bin()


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
    from importlib.metadata import distribution  # Slow to import, and seldom needed.

    pip = distribution("pip")
    for name in ("pip", f"pip-{pip.version}.dist-info"):
        shutil.copytree(str(pip.locate_file(name)), packages / name)


def _write_launcher(path: Path, python: Path, entry_point: str) -> None:
    if found := _ENTRY_POINT.match(entry_point):
        module, function = found.groups()
        names = {"module": module, "name": function.partition(".")[0], "function": function}
        write_program(path, _LAUNCHER.format(python=shlex.quote(str(python)), **names))


_KEY_PACKAGES = r"(?i)(pytest|numpy|triton|torch|torchvision|jax|jaxlib|tensorflow|vllm)$|.*(rocm|amd)"
_LIST = """
import importlib.metadata, importlib.util, platform, re
from urllib.parse import unquote, urlsplit
packages = {}
for package in importlib.metadata.distributions():
    name = package.metadata["Name"] or ""
    local = "conda" not in (package.read_text("INSTALLER") or "") and package.read_text("direct_url.json")
    origin = unquote(urlsplit(json.loads(local).get("url", "")).path) if local else ""
    if local or re.match(sys.argv[1], name):
        packages.setdefault(name, [package.version, origin])
answer = [platform.python_version(), packages, importlib.util.find_spec("pytest") is not None]
"""


def read_versions(
    python: str, env: Mapping[str, str], shell: Shell
) -> tuple[str, dict[str, list[str]], bool]:
    """Python's version, each key or local package's version and origin, and whether it has pytest."""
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
    """A sentence with the cure for each other Python that has some of the packages which `python` lacks."""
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
