"""A library that tests preload, to learn whether the code that they load was built with the sanitizer."""

import json
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import unquote

from rocm_ci.environments.shell import Shell

_MARK = "instrumented"  # The folder that the witness makes beside itself.
_HIP_LOG = "hip-code"  # Entries of 1 or 0, for instrumented or not, a file's path and a null byte.
_PACKAGES = ("site-packages", "dist-packages")
_LINKED_WITH_ASAN = rb"\0__asan_init\0"
_INSTRUMENTED = rb"\0__asan_version_mismatch_check"
_LIBRARY = "librocm-ci-witness.so"
_RUNTIMES = (_LIBRARY, "libasan.", "libclang_rt.")  # They define those symbols.
_NOT_PRODUCTS = (".git", "CMakeFiles", "meson-private")  # Build systems keep their compiler checks there.

# It is preloaded ahead of the runtime, which is safe since it defines nothing that the runtime intercepts.
_SOURCE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#define REGISTER "__hipRegisterFatBinary"
__attribute__((weak)) void __asan_init(void);
__attribute__((weak)) int __asan_address_is_poisoned(const volatile void *);

const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

/* Every instrumented module calls this as it loads. */
void __asan_version_mismatch_check_v8(void) { mkdir(MARK, 0700); }

/* The runtime has three ways to spell a switch that is off. */
#define IS_OFF(options, name) (strstr(options, name "=0") || strstr(options, name "=false") \
                               || strstr(options, name "=no"))

/* The record of a source's kernels is a global of three words, so instrumenting puts a red zone after it. */
static int has_red_zone(void **record) {
  const char *options = getenv("ASAN_OPTIONS");
  if (options && (IS_OFF(options, "report_globals") || IS_OFF(options, "poison_heap")))
    return (size_t)record % 32 == 0 && !record[3]; /* Nothing is poisoned, but the padding is there. */
  __asan_init(); /* A program's own libraries start before the preloaded ones. */
  return __asan_address_is_poisoned(record + 3);
}

static void log_source(struct link_map *map, int instrumented) {
  static struct link_map *last[2]; /* A library may have thousands of sources. */
  static void *last_address[2];
  char entry[1 + PATH_MAX] = {'0' + instrumented};
  if (map == last[instrumented] && map->l_ld == last_address[instrumented]) return;
  last[instrumented] = map, last_address[instrumented] = map->l_ld;
  if (!realpath(*map->l_name ? map->l_name : "/proc/self/exe", entry + 1)) return;
  int log = open(HIP_LOG, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (log < 0) return;
  (void)!write(log, entry, strlen(entry) + 1);
  close(log);
}

static void *seen_from(struct link_map *map) {
  void *library = *map->l_name ? dlopen(map->l_name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  void *found = library ? dlsym(library, REGISTER) : NULL;
  if (library) dlclose(library);
  return found;
}

/* Every HIP source with a kernel calls this as it loads. */
void *__hipRegisterFatBinary(void **record) {
  struct link_map *map = NULL;
  Dl_info info;
  void *real = dlsym(RTLD_NEXT, REGISTER);
  if (dladdr1(record, &info, (void **)&map, RTLD_DL_LINKMAP)) {
    if (__asan_init) log_source(map, has_red_zone(record));
    if (!real) real = seen_from(map); /* Python keeps a module's libraries out of the global scope. */
  }
  for (map = _r_debug.r_map; map && !real; map = map->l_next) /* It may rely on its loader's HIP. */
    if (strstr(map->l_name, "amdhip64")) real = seen_from(map);
  dlerror();
  if (real) return ((void *(*)(void **))real)(record);
  static const char lacking[] = "symbol lookup error: undefined symbol: " REGISTER "\n";
  (void)!write(2, lacking, sizeof lacking - 1);
  _exit(127);
}
"""


@dataclass(frozen=True)
class UncheckedHip:
    """A program or library of the project with HIP code that is not instrumented."""

    path: Path
    wholly: bool  # None of its HIP sources is instrumented.


@dataclass(frozen=True)
class Witness:
    library: Path

    def take_mark(self) -> bool:
        """Whether a test process has loaded code that was built with the sanitizer, since the last call."""
        with suppress(OSError):
            self.library.with_name(_MARK).rmdir()
            return True
        return False

    def take_unchecked_hip(self, checkout: Path, env: Mapping[str, str]) -> Iterator[UncheckedHip]:
        """What test processes have loaded since the last call, less the libraries of ROCm and others."""
        log, states = self.library.with_name(_HIP_LOG), defaultdict(set)
        with suppress(OSError):
            for entry in log.read_bytes().split(b"\0")[:-1]:
                states[Path(os.fsdecode(entry[1:]))].add(entry.startswith(b"1"))
            log.unlink()
        homes = self._homes(checkout)
        for path in sorted(path for path in states if False in states[path]):
            if _holds(path, _LINKED_WITH_ASAN):
                # With -fgpu-rdc, clang's new driver makes the record as it links, and never instruments it.
                if not _holds(path, rb"\0(llvm_offload|hip_offloading)_entries\0"):
                    yield UncheckedHip(path, True not in states[path])
            elif _is_from(path, homes) and not self._is_a_vendors(path, homes, env):
                yield UncheckedHip(path, True)

    def finds_instrumented(self, checkout: Path, python: str, has_built: bool) -> bool:
        """Whether the project's build made a program or library with the sanitizer, loaded or not."""
        homes = self._homes(checkout)
        since = self.library.stat().st_mtime if has_built else 0  # Older files are not this build's.

        def is_new(path: Path) -> bool:
            status = path.stat()  # An installer may link a file from its cache, which sets only the ctime.
            return since <= (status.st_mtime if set(_PACKAGES).isdisjoint(path.parts) else status.st_ctime)

        packages = Path(python).parent.parent.glob("lib*/python*/*-packages")
        return any(
            is_new(path) and _is_from(path, homes) and _holds(path, _INSTRUMENTED)
            for folder in (*homes, *packages)
            for path in _binaries_in(folder)
        )

    def _homes(self, checkout: Path) -> tuple[Path, Path]:
        """The folders in which the project's own code is built."""
        return checkout.resolve(), self.library.parents[1].resolve()

    def _is_a_vendors(self, path: Path, homes: Sequence[Path], env: Mapping[str, str]) -> bool:
        """Whether it came with a ROCm or libtorch that was unpacked there, or was copied from ROCm."""
        folders = [folder for folder in path.parents if any(map(folder.is_relative_to, homes))]
        has_runtime = any(any(folder.glob("lib/libamdhip64.so*")) for folder in folders)
        original = Path(env.get("ROCM_PATH") or "/opt/rocm", "lib", path.name)
        with suppress(OSError):
            file = path.stat()
            if has_runtime and file.st_mtime < self.library.stat().st_mtime:  # The build did not write it.
                return True
            return original.stat().st_size == file.st_size
        return False


def compile_witness(compiler: list[str], folder: Path, env: Mapping[str, str], shell: Shell) -> Witness:
    """`folder` is a new one in the job's own, beside its wheels and $ROCM_CI_TEMP."""
    folder.mkdir()
    source, library = folder / "witness.c", folder / _LIBRARY
    places = {"MARK": folder / _MARK, "HIP_LOG": folder / _HIP_LOG}
    source.write_text(
        "".join(f"#define {name} {_c_string(path)}\n" for name, path in places.items()) + _SOURCE
    )
    command = [*compiler, "-x", "c", "-shared", "-fPIC", str(source), "-o", str(library), "-ldl"]
    shell.run("Compiling the check for instrumented code", command, env)
    return Witness(library)


def _c_string(path: Path) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def _binaries_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders).difference(_NOT_PRODUCTS)
        for path in (Path(parent, name) for name in names if not name.startswith(_RUNTIMES)):
            if os.access(path, os.R_OK if ".so" in path.suffixes else os.X_OK) and path.is_file():
                yield path


def _holds(path: Path, pattern: bytes) -> bool:
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content,
    ):
        return re.search(pattern, content) is not None
    return False


def _is_from(path: Path, homes: Sequence[Path]) -> bool:
    """Whether it lies in one of these folders, or in a package that was installed from there."""
    packages = next((folder for folder in path.parents if folder.name in _PACKAGES), None)
    if not packages:
        return any(map(path.is_relative_to, homes))
    if path.parent.name.endswith(".libs"):  # auditwheel's copies of other projects' libraries.
        return False
    for package in distributions(path=[str(packages)]):
        with suppress(ValueError, KeyError):
            url = json.loads(package.read_text("direct_url.json") or "")["url"]
            origin = Path(unquote(url.removeprefix("file://")))
            is_ours = origin.is_absolute() and any(map(origin.resolve().is_relative_to, homes))
            if is_ours and path in (packages / file for file in package.files or ()):
                return True
    return False
