"""AddressSanitizer: the build's flags, the runtime that tests preload, and its reports."""

import os
import platform
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.environments.compilers import Compilers
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import UnsoundError
from rocm_ci.plan import JobPlan
from rocm_ci.text import clip, read_log
from rocm_ci.words import natural_order

TIME_FACTOR = 3.0
REPORT_NAME = "asan"

_COMPILE_FLAGS = "-fsanitize=address -fno-omit-frame-pointer -g"
_COMPILERS = ("cc", "gcc", "clang", "amdclang", "/opt/rocm/llvm/bin/clang")
# CPython leaks on purpose. An abort, unlike ASAN's exit status 1, cannot pass for an ordinary failure.
# Frameworks probe for memory with huge allocations, and bundle the same globals in several libraries.
_OPTIONS = (
    "detect_leaks=0:abort_on_error=1:allocator_may_return_null=1:detect_odr_violation=0"
    ":handle_segv=2"  # Else Python's faulthandler comes first, and the report is of its raising the signal.
    ":use_sigaltstack=0"  # hiprtc's LLVM sets its own in a thread, and the runtime dies as it frees that.
    ":verify_asan_link_order=0"  # For the witness, in a program that has default options of its own.
)
_REPORT = re.compile(r"ERROR: (\w+Sanitizer: .*)")
_FAULT = re.compile(r"ERROR: |Sanitizer:|runtime does not come first")

# Every instrumented module calls the first function as it loads. To hear that, the witness is preloaded
# ahead of the runtime, which is safe since it defines nothing that the runtime intercepts.
_WITNESS = """
int mkdir(const char *, unsigned);
void __asan_version_mismatch_check_v8(void) { mkdir(MARK, 0700); }
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
"""


@dataclass(frozen=True)
class Sanitizer:
    shell: Shell
    clang: bool
    runtime: str
    libstdcxx: str | None
    witness: Path  # The library; it makes a folder beside itself.
    asan_suppressions: Path | None
    lsan_suppressions: Path | None

    def take_mark(self) -> bool:
        """Whether a test process has loaded code that was built with the sanitizer, since the last call."""
        with suppress(OSError):
            _mark(self.witness).rmdir()
            return True
        return False

    def build_env(self, env: Mapping[str, str]) -> dict[str, str]:
        link = "-fsanitize=address"
        if self.clang:  # Its default, a static runtime, cannot serve a library that Python loads.
            link += f" -shared-libasan -Wl,-rpath,{Path(self.runtime).parent}"
        flags = {"CFLAGS": _COMPILE_FLAGS, "CXXFLAGS": _COMPILE_FLAGS, "LDFLAGS": link}
        return {
            **{name: f"{env.get(name, '')} {ours}".strip() for name, ours in flags.items()},
            "ASAN_OPTIONS": _join("detect_leaks=0", env.get("ASAN_OPTIONS")),  # For tools that it builds.
        }

    def test_env(self, reports: Path, python: str, env: Mapping[str, str]) -> dict[str, str]:
        """The tests' variables. The user's options follow ours and so win, but for the reports' place."""
        # LD_PRELOAD cannot hold a path with a space, but the loader's search path can.
        witness = self.witness.name if " " in str(self.witness) else str(self.witness)
        added = {
            **self.build_env(env),  # Tests compile too.
            **Compilers(self.runtime, self.witness.parent, self.shell).variables(env),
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
        if witness == self.witness.name:
            added["LD_LIBRARY_PATH"] = _join(env.get("LD_LIBRARY_PATH"), str(self.witness.parent))
        if self.lsan_suppressions:
            ours = _option("suppressions", self.lsan_suppressions)
            added["LSAN_OPTIONS"] = _join(ours, env.get("LSAN_OPTIONS"))
        return added


def find_sanitizer(plan: JobPlan, env: Mapping[str, str], shell: Shell, folder: Path) -> Sanitizer:
    """Finds the sanitizer's runtime, which must be that of the compiler which builds the project."""
    chosen = env.get("CC") or env.get("CXX")
    compilers = [tuple(shlex.split(chosen))] if chosen else [(name,) for name in _COMPILERS]
    for compiler in compilers:
        if not compiler or not shell.which(compiler[0], env):
            continue
        clang = "clang" in (shell.output([*compiler, "--version"], env) or "")
        names = (
            [f"libclang_rt.asan-{platform.machine()}.so", "libclang_rt.asan.so"] if clang else ["libasan.so"]
        )
        if runtime := next(_libraries(compiler, names, env, shell), None):
            # ASAN looks for C++'s throw once, at start-up, and Python has not loaded it by then.
            libstdcxx = next(_libraries(compiler, ["libstdc++.so.6"], env, shell), None)
            witness = _compile_witness(compiler, folder, env, shell)
            asan, lsan = (
                _suppressions(name, shell.directory)
                for name in (plan.asan_suppressions, plan.lsan_suppressions)
            )
            return Sanitizer(shell, clang, runtime, libstdcxx, witness, asan, lsan)
    raise UnsoundError(
        f"Mode {plan.mode} needs AddressSanitizer's shared runtime, and found none through "
        f"{chosen or ', '.join(_COMPILERS)}. Install gcc's libasan or clang's compiler-rt in the image, "
        "set CC to a compiler that has one, or leave this mode out."
    )


def _newest_libstdcxx(compilers: str | None, python: str, env: Mapping[str, str]) -> str | None:
    """Preloading one overrules all others, so it must be as new as any that the project's libraries need."""
    prefixes = [
        Path(python).parent.parent,
        Path(os.path.realpath(python)).parent.parent,
        env.get("CONDA_PREFIX"),
    ]
    folders = [
        *(f"{prefix}/lib" for prefix in prefixes if prefix),
        *env.get("LD_LIBRARY_PATH", "").split(":"),
    ]
    others = (Path(folder, "libstdc++.so.6") for folder in folders if folder.startswith("/"))
    found = [*filter(None, [compilers]), *(os.path.realpath(path) for path in others if path.exists())]
    usable = (path for path in found if " " not in path)
    return max(usable, key=lambda path: natural_order(Path(path).name), default=None)


def all_said(reports: Path) -> str:
    """All that ASAN wrote under `reports`, since some of its reasons to end a process are no report."""
    texts = []
    for path in sorted(reports.glob(f"{REPORT_NAME}.*")):
        with suppress(OSError):
            texts.append(read_log(path))
    return clip("\n".join(texts))


def take_reports(reports: Path) -> str:
    """The faults that ASAN wrote under `reports` since the last call. Mere warnings are dropped."""
    texts = []
    for path in sorted(reports.glob(f"{REPORT_NAME}.*")):
        with suppress(OSError):
            texts.append(read_log(path))
            path.unlink()
    return clip("\n".join(text for text in texts if _FAULT.search(text)))


def is_report(log: str) -> bool:
    return _REPORT.search(log) is not None


def summary(report: str) -> str:
    """The one line that names the fault and its place."""
    found = re.search(r"SUMMARY: (\w+Sanitizer: .*)", report) or _REPORT.search(report)
    return found[1] if found else report


def _libraries(
    compiler: tuple[str, ...], names: list[str], env: Mapping[str, str], shell: Shell
) -> Iterator[str]:
    for name in names:
        # A compiler that has no such file prints the bare name.
        output = shell.output([*compiler, f"-print-file-name={name}"], env) or ""
        path = Path(output.strip().rpartition("\n")[2])
        if path.is_absolute() and path.is_file():
            yield os.path.realpath(path)


def _compile_witness(compiler: tuple[str, ...], folder: Path, env: Mapping[str, str], shell: Shell) -> Path:
    folder.mkdir()
    source, library = folder / "witness.c", folder / "librocm-ci-witness.so"
    mark = "".join(f"\\{byte:03o}" for byte in os.fsencode(_mark(library)))
    source.write_text(_WITNESS.replace("MARK", f'"{mark}"'))
    command = [*compiler, "-x", "c", "-shared", "-fPIC", str(source), "-o", str(library)]
    shell.run("Compiling the check for instrumented code", command, env)
    return library


def _mark(witness: Path) -> Path:
    return witness.with_name("instrumented")


def _suppressions(name: str | None, directory: Path) -> Path | None:
    if name and not (directory / name).is_file():
        raise UnsoundError(f"The suppression file {name} does not exist in {directory}. Correct its path.")
    return directory / name if name else None


def _option(name: str, path: Path | None) -> str | None:
    return f'{name}="{path}"' if path else None


def _join(*parts: str | None) -> str:
    return ":".join(filter(None, parts))
