"""AddressSanitizer: the build's flags, the runtime that tests preload, their compilers, and its reports."""

import os
import platform
import re
import shlex
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.environments.shell import Shell, write_program
from rocm_ci.environments.witness import Witness, compile_witness
from rocm_ci.errors import UnsoundError
from rocm_ci.plan import JobPlan
from rocm_ci.settings.values import path_with
from rocm_ci.text import clip, read_log
from rocm_ci.words import natural_order

TIME_FACTOR = 3.0
REPORT_NAME = "asan"

_TRACES = ("-fno-omit-frame-pointer", "-g")
_COMPILE_FLAGS = shlex.join(["-fsanitize=address", *_TRACES])
_COMPILERS = ("cc", "gcc", "clang", "amdclang", "/opt/rocm/llvm/bin/clang")
_CLANG_RUNTIMES = [f"libclang_rt.asan-{platform.machine()}.so", "libclang_rt.asan.so"]
# CPython leaks on purpose. An abort, unlike ASAN's exit status 1, cannot pass for an ordinary failure.
# Frameworks probe for memory with huge allocations, and bundle the same globals in several libraries.
_OPTIONS = (
    "detect_leaks=0:abort_on_error=1:allocator_may_return_null=1:detect_odr_violation=0"
    ":handle_segv=2"  # Else Python's faulthandler comes first, and the report is of its raising the signal.
    ":use_sigaltstack=0"  # hiprtc's LLVM sets its own in a thread, and the runtime dies as it frees that.
    ":verify_asan_link_order=0"  # For the witness, in a program that has default options of its own.
)
_REPORT = re.compile(r"ERROR: (\w+Sanitizer: .*)")
_ERROR = re.compile(r"ERROR: |Sanitizer:|runtime does not come first")

# A JIT seldom reads $CFLAGS, so the compilers that tests start are wrapped.
_USUAL = ("cc", "c++", "gcc", "g++", "clang", "clang++", "amdclang", "amdclang++")
_DEBIANS = tuple(f"{platform.machine()}-linux-gnu-{name}" for name in ("gcc", "g++"))
# A compiler in $CC or $CXX, which may also hold a launcher and options.
_NAMED = re.compile(r"(?<!\S)(?!-)(\S*[-/])?(g?cc|[cg]\+\+|(amd)?clang(\+\+)?)(-[\d.]+)?(?!\S)")
# For a device, clang would warn or need xnack.
_CLANG = ("-Qunused-arguments", "-Xarch_host", "-fsanitize=address", *_TRACES)
_HOST_ONLY = "-Wno-error=option-ignored"  # clang's warning where $CXXFLAGS or $LDFLAGS reach a device.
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
class Sanitizer:
    """The runtime that a mode found, and the variables that make its build and its tests use it."""

    shell: Shell
    clang: bool
    runtime: str
    libstdcxx: str | None
    witness: Witness
    asan_suppressions: Path | None
    lsan_suppressions: Path | None

    def build_env(self, env: Mapping[str, str]) -> dict[str, str]:
        link = "-fsanitize=address"
        if self.clang:  # Its default, a static runtime, cannot serve a library that Python loads.
            link += f" -shared-libasan -Wl,-rpath,{Path(self.runtime).parent}"
        flags = {"CFLAGS": _COMPILE_FLAGS, "CXXFLAGS": _COMPILE_FLAGS, "LDFLAGS": link}
        compiling, linking = self._flags(clang=True)
        hip = {
            # CMake's HIP language starts clang, and links with these too.
            "HIPFLAGS": (*compiling, *linking),
            "HIPCC_COMPILE_FLAGS_APPEND": compiling,
            "HIPCC_LINK_FLAGS_APPEND": ("-Qunused-arguments", *linking),
        }
        return {
            **{name: f"{env.get(name, '')} {ours}".strip() for name, ours in flags.items()},
            **{
                name: f"{shlex.join([*ours, _HOST_ONLY])} {env.get(name, '')}".strip()
                for name, ours in hip.items()
            },
            # For tools that it builds. hipcc links the runtime after their other libraries.
            "ASAN_OPTIONS": _join("detect_leaks=0:verify_asan_link_order=0", env.get("ASAN_OPTIONS")),
        }

    def test_env(self, reports: Path, python: str, env: Mapping[str, str]) -> dict[str, str]:
        """The tests' variables. The user's options follow ours and so win, but for the reports' place."""
        # LD_PRELOAD cannot hold a path with a space, but the loader's search path can.
        library = self.witness.library
        witness = library.name if " " in str(library) else str(library)
        added = {
            **self.build_env(env),  # Tests compile too.
            **self._compilers(env),
            "LD_PRELOAD": _join(
                witness, self.runtime, _newest_libstdcxx(self.libstdcxx, python, env), env.get("LD_PRELOAD")
            ),
            "ASAN_OPTIONS": _join(
                _OPTIONS,
                _option("suppressions", self.asan_suppressions),
                env.get("ASAN_OPTIONS"),
                _option("log_path", reports.absolute() / REPORT_NAME),
            ),
            # Python's own allocator would hide overflows of small buffers.
            "PYTHONMALLOC": env.get("PYTHONMALLOC", "malloc"),
        }
        if witness == library.name:
            added["LD_LIBRARY_PATH"] = _join(env.get("LD_LIBRARY_PATH"), str(library.parent))
        if self.lsan_suppressions:
            ours = _option("suppressions", self.lsan_suppressions)
            added["LSAN_OPTIONS"] = _join(ours, env.get("LSAN_OPTIONS"))
        return added

    def _compilers(self, env: Mapping[str, str]) -> dict[str, str]:
        """Wraps the compilers so that all link the preloaded runtime, for a process cannot hold two."""
        named = [found[0] for name in ("CC", "CXX") for found in _NAMED.finditer(env.get(name, ""))]
        on_path = [*_USUAL, *_DEBIANS, *(name for name in named if "/" not in name)]

        def wrapped(found: re.Match[str]) -> str:
            if "/" not in found[0]:
                return found[0]
            wrapper = self._wrap([found[0]], env) / Path(found[0]).name
            # Tools split $CC at spaces.
            return str(wrapper) if wrapper.exists() and " " not in str(wrapper) else found[0]

        return {
            "PATH": path_with(self._wrap(on_path, env), env),
            **{name: _NAMED.sub(wrapped, env[name]) for name in ("CC", "CXX") if name in env},
        }

    def _wrap(self, names: list[str], env: Mapping[str, str]) -> Path:
        """A folder with a wrapper for each of these compilers that exists. Stages may differ in theirs."""
        programs = [Path(program) for name in names if (program := self.shell.which(name, env))]
        folder = self.witness.library.parent / f"{zlib.crc32(os.fsencode(repr(programs))):08x}"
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


def find_sanitizer(plan: JobPlan, env: Mapping[str, str], shell: Shell, folder: Path) -> Sanitizer:
    """Finds the sanitizer's runtime, which must be that of the compiler which builds the project."""
    chosen = env.get("CC") or env.get("CXX")
    for compiler in [shlex.split(chosen)] if chosen else [[name] for name in _COMPILERS]:
        if not compiler or not shell.which(compiler[0], env):
            continue
        clang = "clang" in (shell.output([*compiler, "--version"], env) or "")
        if runtime := _library(compiler, _CLANG_RUNTIMES if clang else ["libasan.so"], env, shell):
            # ASAN looks for C++'s throw once, at start-up, and Python has not loaded it by then.
            libstdcxx = _library(compiler, ["libstdc++.so.6"], env, shell)
            witness = compile_witness(compiler, folder, env, shell)
            asan = _suppressions(plan.asan_suppressions, shell.directory)
            lsan = _suppressions(plan.lsan_suppressions, shell.directory)
            return Sanitizer(shell, clang, runtime, libstdcxx, witness, asan, lsan)
    raise UnsoundError(
        f"Mode {plan.mode} needs AddressSanitizer's shared runtime, and found none through "
        f"{chosen or ', '.join(_COMPILERS)}. Install gcc's libasan or clang's compiler-rt in the image, "
        "set CC to a compiler that has one, or leave this mode out."
    )


def _newest_libstdcxx(compilers: str | None, python: str, env: Mapping[str, str]) -> str | None:
    """Preloading one overrules all others, so it must be as new as any that the project's libraries need."""
    real = Path(os.path.realpath(python))
    prefixes = [Path(python).parent.parent, real.parent.parent, env.get("CONDA_PREFIX")]
    folders = [f"{prefix}/lib" for prefix in prefixes if prefix] + env.get("LD_LIBRARY_PATH", "").split(":")
    others = (Path(folder, "libstdc++.so.6") for folder in folders if folder.startswith("/"))
    found = [*filter(None, [compilers]), *(os.path.realpath(path) for path in others if path.exists())]
    usable = (path for path in found if " " not in path)
    return max(usable, key=lambda path: natural_order(Path(path).name), default=None)


def all_output(reports: Path) -> str:
    """All that ASAN wrote under `reports`, since some of its reasons to end a process are no report."""
    return clip("\n".join(_logs(reports, remove=False)))


def take_reports(reports: Path) -> str:
    """The errors that ASAN wrote under `reports` since the last call. Mere warnings are dropped."""
    return clip("\n".join(filter(_ERROR.search, _logs(reports, remove=True))))


def _logs(reports: Path, remove: bool) -> Iterator[str]:
    for path in sorted(reports.glob(f"{REPORT_NAME}.*")):
        with suppress(OSError):
            yield read_log(path)
            if remove:
                path.unlink()


def is_report(log: str) -> bool:
    return _REPORT.search(log) is not None


def summary(report: str) -> str:
    """The one line that names the error and its place."""
    found = re.search(r"SUMMARY: (\w+Sanitizer: .*)", report) or _REPORT.search(report)
    return found[1] if found else report


def _library(compiler: list[str], names: list[str], env: Mapping[str, str], shell: Shell) -> str | None:
    for name in names:
        # A compiler that has no such file prints the bare name.
        output = shell.output([*compiler, f"-print-file-name={name}"], env) or ""
        path = Path(output.strip().rpartition("\n")[2])
        if path.is_absolute() and path.is_file():
            return os.path.realpath(path)
    return None


def _suppressions(name: str | None, directory: Path) -> Path | None:
    if name and not (directory / name).is_file():
        raise UnsoundError(f"The suppression file {name} does not exist in {directory}. Correct its path.")
    return directory / name if name else None


def _option(name: str, path: Path | None) -> str | None:
    return f'{name}="{path}"' if path else None


def _join(*parts: str | None) -> str:
    return ":".join(filter(None, parts))
