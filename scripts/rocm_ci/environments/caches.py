"""Keeps one mode's binaries from another: those in caches, and those left in `build` folders."""

import configparser
import getpass
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.environments.interpreters import find_uv
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import UnsoundError
from rocm_ci.text import read_log
from rocm_ci.words import slug

# Unless its variable is set, each of these is off, or tells versions and options apart by itself.
_ONLY_IF_SET = (
    "JAX_COMPILATION_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "MIOPEN_CUSTOM_CACHE_DIR",
    "AMD_COMGR_CACHE_DIR",
)
_OF_PACKAGES = ("PIP_CACHE_DIR", "UV_CACHE_DIR")


@dataclass
class Caches:
    mode: str
    sanitized: bool
    prefix: Path  # Of the mode's Python.
    uv_place: str | None = None
    # For another commit: where its compiled kernels go, whatever the config says.
    private: Path | None = None

    def locate_uv(self, env: Mapping[str, str], shell: Shell) -> None:
        """Asks uv where its cache is. It has many settings files, and answers in milliseconds."""
        with suppress(UnsoundError, FileNotFoundError):
            lines = (shell.output([find_uv(env), "cache", "dir", "--color=never"], env) or "").splitlines()
            self.uv_place = str(shell.directory / lines[-1]) if lines else None

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """The mode's cache variables. Each names a subfolder of its place, so is kept along with that."""
        own = f"rocm-ci-{'sanitized' if self.sanitized else 'mode'}-{slug(self.mode)}"
        places = {name: env.get(name) or usual for name, usual in self._usual_places(env).items()}
        variables = {
            name: f"{str(place).rstrip('/')}/{own}"  # JAX's may be a URL.
            for name, place in places.items()
            if place and Path(place).name != own and not self._stays(name, env)
        }
        compiled = (name for name, place in places.items() if place and name not in _OF_PACKAGES)
        return variables | {name: str(self.private / name.lower()) for name in compiled if self.private}

    def _stays(self, name: str, env: Mapping[str, str]) -> bool:
        if not env.get(name):
            return False
        place = Path(env[name])
        if place.name == self.mode or place.is_relative_to(env.get("ROCM_CI_TEMP", os.devnull)):
            return True
        # A config that places a JIT's folder may also fill it or read it, by that path.
        from_config = env[name] != os.environ.get(name)
        return from_config and not self.sanitized and name not in _OF_PACKAGES

    def _usual_places(self, env: Mapping[str, str]) -> dict[str, Path | str | None]:
        home = Path(env.get("HOME") or os.path.expanduser("~"))  # noqa: PTH111 - Path's may raise.
        shared = Path(env.get("XDG_CACHE_HOME") or home / ".cache")
        return {
            "PIP_CACHE_DIR": _pip_place(env, home, self.prefix, shared / "pip"),
            "UV_CACHE_DIR": self.uv_place or shared / "uv",
            "TORCH_EXTENSIONS_DIR": shared / "torch_extensions",
            "TORCHINDUCTOR_CACHE_DIR": Path(env.get("TMPDIR") or "/tmp", f"torchinductor_{_user()}"),
            "TRITON_CACHE_DIR": Path(env.get("TRITON_HOME") or home, ".triton/cache"),
            "CUPY_CACHE_DIR": home / ".cupy/kernel_cache",
            "FLASHINFER_WORKSPACE_BASE": home / ".cache/flashinfer",
            "VLLM_CACHE_ROOT": shared / "vllm",
            # Its usual place is its own package, whose prebuilt kernels take hours to compile again.
            "AITER_JIT_DIR": home / ".aiter" if self.sanitized else None,
            **dict.fromkeys(_ONLY_IF_SET),
        }


def _pip_place(env: Mapping[str, str], home: Path, prefix: Path, usual: Path) -> Path | str | None:
    """pip's cache folder, or None if it is off. Asking pip would cost every job half a second, twice."""
    named = env.get("PIP_CONFIG_FILE", "")
    system = [Path(folder, "pip/pip.conf") for folder in env.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")]
    user = [home / ".pip/pip.conf", Path(env.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf")]
    files = [*system, "/etc/pip.conf", *([] if Path(named).is_file() else user), prefix / "pip.conf", named]
    parser = configparser.RawConfigParser()
    with suppress(configparser.Error, UnicodeError):  # pip will say what is wrong with the file.
        parser.read([] if named == os.devnull else [str(file) for file in files])
    settings = {
        name.replace("_", "-"): value
        for section in ("global", "wheel", "install")
        if parser.has_section(section)
        for name, value in parser.items(section)
    }
    if env.get("PIP_NO_CACHE_DIR") or settings.get("no-cache-dir"):
        return None
    return settings.get("cache-dir") or usual


def _user() -> str:
    try:
        return slug(getpass.getuser())
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid_{os.getuid()}"


_SANITIZED = re.compile(r"^CMAKE_(C|CXX)_FLAGS:STRING=.*-fsanitize=address", re.MULTILINE)


def recompile(directory: Path, env: Mapping[str, str], settings: Path) -> dict[str, str]:
    """Variables that stop setuptools from reusing old objects: it compares their dates, not their flags."""
    if env.get("DIST_EXTRA_CONFIG") or not _left(directory, "temp.*"):
        return {}
    settings.write_text("[build_ext]\nforce = 1\n")
    return {"DIST_EXTRA_CONFIG": str(settings)}


def cmake_notes(directory: Path, mode: str, sanitized: bool) -> Iterator[str]:
    """Warns of folders configured for another sanitizer setting: CMake reads $CFLAGS only the first time."""
    for cache in _left(directory, "CMakeCache.txt"):
        with suppress(OSError):
            if bool(_SANITIZED.search(read_log(cache))) != sanitized:
                folder = cache.parent.relative_to(directory)
                yield (
                    f"CMake configured {folder} {'without' if sanitized else 'with'} AddressSanitizer "
                    f"and keeps those flags, which are not those of mode {mode}. Remove the folder, or "
                    "build in build/$ROCM_CI_MODE."
                )


def _left(directory: Path, pattern: str) -> list[Path]:
    return [*directory.glob(f"build/{pattern}"), *directory.glob(f"*/build/{pattern}")]
