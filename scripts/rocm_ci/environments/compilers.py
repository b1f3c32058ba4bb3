"""Makes the compilers that tests start add AddressSanitizer, since a JIT seldom reads $CFLAGS."""

import os
import platform
import re
import shlex
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.environments.shell import Shell, write_program
from rocm_ci.settings.values import path_with

_USUAL = ("cc", "c++", "gcc", "g++", "clang", "clang++", "amdclang", "amdclang++")
_DEBIANS = tuple(f"{platform.machine()}-linux-gnu-{name}" for name in ("gcc", "g++"))
# A compiler in $CC or $CXX, which may also hold a launcher and options.
_NAMED = re.compile(r"(?<!\S)(?!-)(\S*[-/])?(g?cc|[cg]\+\+|(amd)?clang(\+\+)?)(-[\d.]+)?(?!\S)")
_TRACES = ("-fno-omit-frame-pointer", "-g")
# For a device, clang would warn or need xnack.
_CLANG = ("-Qunused-arguments", "-Xarch_host", "-fsanitize=address", *_TRACES)
_WRAPPER = """#!/bin/sh
unset LD_PRELOAD
# ccache looks for the real compiler on PATH, and must not find this one.
ours=:{folder}: rest=:$PATH:
case $rest in
  *"$ours"*) rest=${{rest%%"$ours"*}}:${{rest#*"$ours"}}; rest=${{rest#:}}; PATH=${{rest%:}};;
esac
input= link=yes
for word; do
  case $word in
    -static|-static-pie|-nostdlib|-r|-m32|-fsanitize=*thread*|-fsanitize=*memory*) input=; break;;
    -c|-S|-E|-M|-MM|-fsyntax-only|*-header) link=;;
    -|[!-]*) input=yes;;
  esac
done
# With no input it is a question, such as torch's `c++ -v`, which a linker's flag would make a build.
[ "$input" ] || exec {real} "$@"
[ "$link" ] || exec {real} {compile} "$@"
exec {real} {compile} {link} "$@"
"""


@dataclass(frozen=True)
class Compilers:
    """Wraps the compilers so that all link the preloaded runtime, for a process cannot hold two."""

    runtime: str
    home: Path
    shell: Shell

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        named = [found[0] for name in ("CC", "CXX") for found in _NAMED.finditer(env.get(name, ""))]
        on_path = [*_USUAL, *_DEBIANS, *(name for name in named if "/" not in name)]

        def wrapped(found: re.Match[str]) -> str:
            if "/" not in found[0]:
                return found[0]
            wrapper = self._wrap([found[0]], env) / Path(found[0]).name
            # Tools split $CC at spaces.
            return str(wrapper) if wrapper.exists() and " " not in str(wrapper) else found[0]

        # torch starts hipcc by its full path.
        hipcc = {"HIPCC_COMPILE_FLAGS_APPEND": _CLANG, "HIPCC_LINK_FLAGS_APPEND": self._flags(clang=True)[1]}
        return {
            "PATH": path_with(self._wrap(on_path, env), env),
            **{name: _NAMED.sub(wrapped, env[name]) for name in ("CC", "CXX") if name in env},
            **{name: f"{shlex.join(ours)} {env.get(name, '')}".strip() for name, ours in hipcc.items()},
        }

    def _wrap(self, names: list[str], env: Mapping[str, str]) -> Path:
        """A folder with a wrapper for each of these compilers that exists. Stages may differ in theirs."""
        programs = [Path(program) for name in names if (program := self.shell.which(name, env))]
        folder = self.home / f"{zlib.crc32(os.fsencode(repr(programs))):08x}"
        if not folder.exists():
            folder.mkdir()
            (folder / "libasan.so").symlink_to(self.runtime)  # gcc links whatever it finds by this name.
            for real in programs:
                clang = "clang" in real.name + real.resolve().name
                compiling, linking = self._flags(clang)
                words = {"real": [str(real)], "folder": [str(folder)], "compile": list(compiling)}
                words["link"] = [*linking] if clang else [f"-L{folder}", *linking]
                quoted = {name: shlex.join(value) for name, value in words.items()}
                write_program(folder / real.name, _WRAPPER.format(**quoted))
        return folder

    def _flags(self, clang: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The sanitizer's flags for compiling, and those for linking."""
        search = (f"-Wl,-rpath,{Path(self.runtime).parent}",) if "clang_rt" in self.runtime else ()
        if clang:
            return _CLANG, ("-fno-sanitize-link-runtime", f"-Wl,{self.runtime}", *search)
        return ("-fsanitize=address", *_TRACES), search
