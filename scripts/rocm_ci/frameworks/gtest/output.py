"""Reads a GoogleTest process's output: its cases, what lies between them, its failures and its stacks."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rocm_ci.processes.process import Output
from rocm_ci.text import LOG_LIMIT, decode, errors_between, join_cut, printable

_CHUNK = 2**16
_LONGEST_MARKER = 4096
_ASSERTION = re.compile(r"(?:(\S+):(\d+)|unknown file): (Failure|Skipped)\n")
_SANITIZER = re.compile(r"^.*ERROR: \w+Sanitizer: ", re.MULTILINE)


class Assertion(NamedTuple):
    message: str
    location: tuple[str, int] | None
    text: str


def assertions(text: str, kind: str = "Failure") -> list[Assertion]:
    """The failed assertions in some output, or with "Skipped" its skips."""
    heads = list(_ASSERTION.finditer(text)) if f": {kind}\n" in text else []
    found = []
    for head, end in zip(heads, [*(head.start() for head in heads[1:]), len(text)], strict=False):
        if head[3] == kind:
            words = re.split(r"\n\n|^\[[ =A-Z-]{10}\]", text[head.end() : end], maxsplit=1, flags=re.M)[0]
            location = (head[1], int(head[2])) if head[1] else None
            found.append(Assertion(" ".join(words.split())[:300], location, text[head.start() : end]))
    return found


def sanitizer_report(text: str) -> str:
    found = _SANITIZER.search(text) if "Sanitizer" in text else None
    return text[found.start() :] if found else ""


class Transcript:
    """A cursor in the output. Only the markers of the case that is due count, wherever in a line they are."""

    def __init__(self, limit: int = 0) -> None:
        self.output = Output(limit)
        self._mark = 0  # All before it has been handed out.
        self._searched = 0

    def until_start(self, name: str) -> str | None:
        """What came before the case, once it has begun."""
        found = self._find(b"[ RUN      ] " + name.encode(), (b"\n",))
        return found[0] if found else None

    def until_end(self, name: str) -> tuple[str, str] | None:
        """The case's output and its closing line, once it has ended."""
        return self._find(b" ] " + name.encode(), (b" (", b", where "), verdict=True)

    def rest(self) -> str:
        return self._text(self.output.size())

    def _find(
        self, needle: bytes, endings: tuple[bytes, ...], verdict: bool = False
    ) -> tuple[str, str] | None:
        size = _LONGEST_MARKER * 2
        while True:
            data, at = os.pread(self.output.fileno(), size, self._searched), -1
            while (at := data.find(needle, at + 1)) >= 0:
                start, end = at - 10 * verdict, data.find(b"\n", at) + 1
                known = not verdict or data[max(start, 0) : at] in (
                    b"[       OK",
                    b"[  FAILED ",
                    b"[  SKIPPED",
                )
                if known and end and data.startswith(endings, at + len(needle)):
                    text = self._text(self._searched + start)
                    self.output.start = self._mark = self._searched = self._searched + end
                    return text, decode(data[start:end])
            if len(data) < size:
                return None
            self._searched += size - _LONGEST_MARKER
            size = _CHUNK

    def _text(self, end: int) -> str:
        descriptor, size = self.output.fileno(), max(end - self._mark, 0)
        if size <= LOG_LIMIT:
            return printable(decode(os.pread(descriptor, size, self._mark))) if size else ""
        half = LOG_LIMIT // 2
        head, tail = (decode(os.pread(descriptor, half, start)) for start in (self._mark, end - half))
        errors = errors_between(descriptor, self._mark + half, end - half)
        return printable(join_cut(head, size - 2 * half, tail, errors))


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
    ours |= !strncmp(argv[i], "--gtest_filter=", 15);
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
    """None if there is no C compiler, or LD_PRELOAD could not name the library."""
    library = folder / "librocm-ci-stack.so"
    compilers = (shutil.which(name, path=env.get("PATH")) for name in ("cc", "gcc", "clang", "amdclang"))
    if (compiler := next(filter(None, compilers), None)) and not re.search("[ :]", str(library)):
        with suppress(OSError, subprocess.SubprocessError):
            command = [compiler, "-x", "c", "-shared", "-fPIC", "-", "-o", str(library), "-ldl"]
            subprocess.run(command, input=_SOURCE.encode(), capture_output=True, timeout=60, check=True)
            return library
    return None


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
