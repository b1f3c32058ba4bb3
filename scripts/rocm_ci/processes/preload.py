"""Builds small libraries to preload into native programs, such as the one that saves a kernel's name."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# HIP prints a kernel's name with printf and then aborts. Only a buffer that holds this message is flushed, so
# every other program prints what it did before, in the same order and at the same cost.
_FLUSH = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
static int holds(const char *words) {
  char *start = stdout->_IO_write_base, *end = stdout->_IO_write_ptr;
  return end > start && memmem(start, end - start, words, strlen(words));
}
void flush_and_abort(void) __asm__("abort");
void flush_and_abort(void) {
  if (holds("Kernel Name: ") || holds(", wptr=")) fflush_unlocked(stdout);
  ((void (*)(void))dlsym(RTLD_NEXT, "abort"))(); /* A tail call, which leaves no frame in a stack. */
}
/* ASan refuses to start behind another library, unless that is named like the vDSO or its options allow it.
   A program may have options of its own, and before glibc 2.34 the name may be changed too late. */
__attribute__((constructor)) static void step_aside(void) {
  for (struct link_map *map = _r_debug.r_map; map; map = map->l_next)
    if (map->l_ld == _DYNAMIC) map->l_name = "linux-rocm-ci.so";
}
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
"""
_flush_libraries: dict[Path, Path | None] = {}


def compile_library(library: Path, source: str, env: Mapping[str, str], *flags: str) -> Path | None:
    """None if there is no C compiler, or LD_PRELOAD could not name the library."""
    compilers = (shutil.which(name, path=env.get("PATH")) for name in ("cc", "gcc", "clang", "amdclang"))
    if (compiler := next(filter(None, compilers), None)) and not re.search("[ :]", str(library)):
        with suppress(OSError, subprocess.SubprocessError):
            command = [compiler, "-x", "c", "-shared", "-fPIC", *flags, "-", "-o", str(library), "-ldl"]
            subprocess.run(command, input=source.encode(), capture_output=True, timeout=60, check=True)
            return library
    return None


def keeping_kernel_names(env: dict[str, str], folder: Path, build_env: Mapping[str, str]) -> dict[str, str]:
    """Adds the library that saves a kernel's name, after the others. An empty LD_PRELOAD stays empty."""
    if env.get("LD_PRELOAD") == "":
        return env
    if folder not in _flush_libraries:
        built = compile_library(folder / "librocm-ci-flush.so", _FLUSH, build_env, "-O2", "-Wl,-z,initfirst")
        _flush_libraries[folder] = built if built and _loads(built) else None
    if library := _flush_libraries[folder]:
        return env | {"LD_PRELOAD": ":".join(filter(None, [env.get("LD_PRELOAD"), str(library)]))}
    return env


def _loads(library: Path) -> bool:
    """It does not if the compiler builds for another system, or the folder forbids running code."""
    with suppress(OSError, subprocess.SubprocessError):
        env = {"LD_PRELOAD": str(library)}
        return not subprocess.run(
            ["/bin/sh", "-c", ":"], env=env, capture_output=True, timeout=60, check=True
        ).stderr
    return False
