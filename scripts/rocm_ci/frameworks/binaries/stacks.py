"""Gives a test binary that crashes a stack, through a small preloaded library."""

import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rocm_ci.processes.preload import compile_library

_SOURCE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
static pid_t owner;
static char room[1 << 16], program[4096];
static void show(int number) {
  void *frames[48];
  int count = getpid() == owner ? backtrace(frames, 48) : 0; /* A death test's child stays silent. */
  for (int i = 2; i < count; i++) {
    Dl_info info;
    struct link_map *map;
    char line[4200];
    if (!dladdr1(frames[i], &info, (void **)&map, RTLD_DL_LINKMAP)) continue;
    int size = snprintf(line, sizeof line, "%s#%d 0x%lx (%.4096s)\n", i == 2 ? "\n" : "", i - 2,
        (unsigned long)frames[i] - map->l_addr - (i > 2), *map->l_name ? map->l_name : program);
    if (write(2, line, size) < 0) break;
  }
  raise(number);
}
__attribute__((constructor)) static void install(int argc, char **argv) {
  int ours = 0, numbers[] = {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL, SIGTRAP};
  for (int i = 1; i < argc; i++) {
    if (strstr(argv[i], "internal_run_death_test")) return;
    ours |= !strcmp(argv[i], "--gtest_print_time=1");
  }
  if (!ours || readlink("/proc/self/exe", program, sizeof program - 1) < 0) return;
  void *first;
  backtrace(&first, 1); /* Its first call allocates, which a handler must not. */
  owner = getpid();
  setvbuf(stdout, NULL, _IOLBF, 0);
  sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof room}, NULL);
  struct sigaction action = {.sa_handler = show, .sa_flags = SA_ONSTACK | SA_RESETHAND};
  for (int i = 0; i < 6; i++) sigaction(numbers[i], &action, NULL);
}
"""
_FRAME = re.compile(r"^(#\d+ (0x[0-9a-f]+)) \((.+)\)$", re.MULTILINE)


def build_library(folder: Path, env: Mapping[str, str]) -> Path | None:
    return compile_library(folder / "librocm-ci-stack.so", _SOURCE, env)


def with_names(output: str) -> str:
    """Gives each frame its function and line, as far as addr2line knows them."""
    addresses: dict[str, list[str]] = {}
    for _, address, module in _FRAME.findall(output):
        addresses.setdefault(module, []).append(address)
    names: dict[tuple[str, str], str] = {}
    for module, own in addresses.items():
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(
                ["addr2line", "-Cfe", module, *own], capture_output=True, timeout=5, check=True
            )
            lines = done.stdout.decode(errors="replace").splitlines()
            for address, function, place in zip(own, lines[::2], lines[1::2], strict=False):
                if function != "??":
                    names[module, address] = f"in {function} {f'({module})' if '?' in place else place}"
    return _FRAME.sub(lambda frame: f"{frame[1]} {names.get((frame[3], frame[2]), f'({frame[3]})')}", output)
