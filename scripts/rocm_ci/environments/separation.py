"""Keeps the tests of another commit away from the checkout's own files, and notices if they get there.

Variables, arguments and editable installs often lead to the checkout. They are pointed at the other commit's
work tree instead, and the kernel reports whatever is read from the checkout all the same.
"""

import ctypes
import filecmp
import os
import re
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import rocm_ci
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import UnsoundError
from rocm_ci.git import ask_git
from rocm_ci.journal.records import JOURNAL
from rocm_ci.plan import JobPlan, Stage

_IN_OPEN, _IN_ISDIR = 0x20, 0x40000000
_EVENT = struct.Struct("iIII")
_CODE = re.compile(r"\.(pyc?|so[.\d]*|a|o|co|hsaco|h|hpp|c|cc|cpp|cuh?|hip|bc|sh)$")
_NOT_THE_PROJECTS = ("pyvenv.cfg", "conda-meta", JOURNAL)  # They mark an environment or a result folder.
_IMPORTS = """
import importlib.metadata
from urllib.parse import unquote, urlsplit
folders, copies, seen = list(sys.path), {}, set()
for name, module in list(sys.modules.items()):
    if name.startswith("__editable__"):
        folders += [path.rpartition("/")[0] for path in getattr(module, "MAPPING", {}).values()]
for package in importlib.metadata.distributions():
    name, origin = package.metadata["Name"], json.loads(package.read_text("direct_url.json") or "{}")
    compiled = origin and any(".so" in one.suffixes for one in package.files or ())  # Even if editable.
    if name not in seen and origin and (compiled or not origin.get("dir_info", {}).get("editable")):
        copies[name] = unquote(urlsplit(origin["url"]).path)
    seen.add(name)
answer = [folders, copies]
"""


@dataclass(frozen=True)
class Separation:
    checkout: Path
    tree: Path  # Of the other commit.

    def moved(self, text: str, only_if_there: bool = False) -> str:
        """Points the text's paths into the checkout at the tree. Environments stay where they are."""

        def move(found: re.Match[str]) -> str:
            inner = Path(found[1].lstrip("/"))
            folders = (self.checkout / one for one in (inner, *inner.parents) if one != Path())
            stays = any(os.path.lexists(folder / mark) for folder in folders for mark in _NOT_THE_PROJECTS)
            stays = stays or (only_if_there and not os.path.lexists(self.tree / inner))
            return found[0] if stays else f"{self.tree}{found[1]}"

        return re.sub(rf"(?<![\w./-]){re.escape(str(self.checkout))}(/[^\s:;'\"]*|(?![\w.-]))", move, text)

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """A search path may name what the build has yet to make. Any other may be of data, which stays."""
        return {
            name: self.moved(value, only_if_there=not name.endswith("PATH")) for name, value in env.items()
        }

    def plan(self, plan: JobPlan) -> JobPlan:
        return replace(
            plan,
            setup=self.moved(plan.setup),
            build=self.moved(plan.build),
            install=self.moved(plan.install),
            env=self.variables(plan.env),
            stages=tuple(map(self._stage, plan.stages)),
        )

    def _stage(self, stage: Stage) -> Stage:
        return replace(
            stage,
            args=tuple(map(self.moved, stage.args)),
            paths=tuple(map(self.moved, stage.paths)),
            command=self.moved(stage.command),
            own_install=self.moved(stage.own_install),
            directory=self.moved(stage.directory),
            env=self.variables(stage.env),
        )

    def import_path(self, python: str, env: Mapping[str, str], shell: Shell) -> list[str]:
        """Where Python looks for modules. Raises if that has a copy which pip made of the checkout."""
        folders, copies = shell.ask(python, _IMPORTS, env) or ([], {})
        for name, origin in copies.items():
            if Path(origin).is_relative_to(self.checkout):
                raise UnsoundError(
                    f"its tests would import the copy of {name} that was installed from this checkout. "
                    "Install it with `pip install -e`, or by the config's `install`"
                )
        return list(dict.fromkeys(filter(None, folders)))

    def refuse_copies(self, import_path: Sequence[str], scratch: Path) -> None:
        """Knows a copy by its files, as a wheel does not say where it was built. `scratch` is the tree's."""
        homes: dict[str, Path] = {}
        for folder in filter(os.path.isdir, map(self.moved, import_path)):
            with suppress(OSError):
                homes = {entry.name: Path(folder) for entry in Path(folder).iterdir()} | homes
        for name in ask_git(self.checkout, "ls-files", "-z", "--recurse-submodules", "*.py").split("\0"):
            source, parts = self.checkout / name, Path(name).parts
            for copy in (homes[top].joinpath(*parts[at:]) for at, top in enumerate(parts) if top in homes):
                if any(map(copy.resolve().is_relative_to, (self.checkout / name, self.tree, scratch))):
                    continue
                if not (_alike(copy, source) and source.stat().st_size):
                    continue
                is_compiled = parts[-1] == "__init__.py" and any(copy.parent.glob("*.so"))
                if is_compiled or not _alike(source, self.tree / name):
                    raise UnsoundError(
                        f"its tests would import {copy}, a copy of this checkout's {name}. "
                        "Install it with `pip install -e`, or by the config's `install`"
                    )


def _alike(one: Path, other: Path) -> bool:
    try:
        return filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


class CheckoutWatch:
    """Tells whether any process opened the checkout's code."""

    def __init__(self, checkout: Path) -> None:
        libc, self._checkout = ctypes.CDLL(None, use_errno=True), checkout
        self._tracked = set(ask_git(checkout, "ls-files", "-z", "--recurse-submodules").split("\0"))
        self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, Path] = {}
        ours = Path(rocm_ci.__file__).parent
        for name, inner, files in os.walk(checkout):
            folder = Path(name)
            if folder == ours or (folder != checkout and not {*inner, *files}.isdisjoint(_NOT_THE_PROJECTS)):
                inner.clear()
                continue
            inner[:] = [one for one in inner if one != ".git"]
            if (watch := libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _IN_OPEN)) < 0:
                why = os.strerror(ctypes.get_errno())
                self.close()
                raise UnsoundError(
                    f"{folder} cannot be watched ({why}). Raise the host's limits in fs.inotify"
                )
            self._folders[watch] = folder

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)

    def opened(self) -> str | None:
        """One of the files that were opened since the last call."""
        found = None
        with suppress(BlockingIOError):
            while events := os.read(self._descriptor, 2**16):
                found = found or self._first_code_in(events)
        return found

    def _first_code_in(self, events: bytes) -> str | None:
        position = 0
        while position < len(events):
            watch, mask, _, size = _EVENT.unpack_from(events, position)
            position += _EVENT.size + size
            if watch < 0:
                return "more files than the kernel could list"
            if mask & _IN_OPEN and not mask & _IN_ISDIR:
                path = self._folders[watch] / os.fsdecode(events[position - size : position].rstrip(b"\0"))
                name = str(path.relative_to(self._checkout))
                if name in self._tracked or _CODE.search(name) or os.access(path, os.X_OK):
                    return name
        return None
