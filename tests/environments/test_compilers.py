"""Code that tests compile is instrumented in a sanitizer's mode."""

import shutil

import pytest

from support.builds import configure

ASAN = {"sanitizer": "address"}
FILES = {
    "item.c": """
        #include <stdlib.h>
        int item(int index) { volatile int *items = (int *)calloc(4, sizeof(int)); return items[index]; }
        int main(int count, char **words) { return item(atoi(words[1])); }
    """,
    "load.py": "import ctypes, sys; ctypes.CDLL(sys.argv[1]).item(4)",
}
LOAD = "-shared -fPIC item.c -o item.so && python load.py ./item.so"


@pytest.mark.full
def test_a_compiler_instruments_however_a_test_names_it(project):
    crashing = {
        "path": f"cc {LOAD}",
        "variable": {"run": f"$CC {LOAD}", "env": {"CC": f"{shutil.which('gcc')} -O1"}},
        "flags": f"{shutil.which('gcc')} $CFLAGS $LDFLAGS {LOAD}",
        "steps": "c++ -Werror -c item.c && c++ item.o -o item && ./item 4",
    }
    passing = {
        "sound": "gcc item.c -o item && ./item 3 && env -i ASAN_OPTIONS=detect_leaks=0 ./item 3",
        "questions": "c++ -v 2>&1 | grep ^COLLECT_GCC= && c++ -dumpfullversion",  # As torch asks.
        "declined": f"cc -fno-sanitize=address {LOAD}",
        "static": "cc -static item.c -o item && ./item 3",
    }
    run = configure(project, crashing | passing, ASAN).write(FILES).cli("run")
    assert run.outcomes == dict.fromkeys(crashing, "crashed") | dict.fromkeys(passing, "passed"), run
    assert all("heap-buffer-overflow" in run.log(name) for name in crashing)


@pytest.mark.full
@pytest.mark.parametrize("builder", ["gcc", "clang"])
def test_gcc_and_clang_share_the_modes_runtime(project, builder):
    if not shutil.which("clang"):
        pytest.skip("clang is not installed")
    stages, expected = {}, {}
    for name in ("gcc", "clang"):
        stages[f"{name}-library"] = f"{name} {LOAD}"
        stages[f"{name}-program"] = f"{name} -Werror -c item.c && {name} item.o -o item && ./item 3"
        expected |= {f"{name}-library": "crashed", f"{name}-program": "passed"}
    run = configure(project, stages, ASAN, env={"CC": builder}).write(FILES).cli("run")
    assert run.outcomes == expected, run
    assert all("heap-buffer-overflow" in run.log(f"{name}-library") for name in ("gcc", "clang"))


@pytest.mark.full
def test_ccache_in_a_compilers_place_finds_the_real_one(project, tmp_path):
    if not (ccache := shutil.which("ccache")):
        pytest.skip("ccache is not installed")
    (project.path / "gcc").symlink_to(ccache)
    env = {"PATH": f"{project.path}:$PATH", "CCACHE_DIR": str(tmp_path / "ccache")}
    stages = {"jit": {"run": "gcc -c item.c && gcc item.o -o item && ./item 4", "timeout": 10}}
    run = configure(project, stages, ASAN, env=env).write(FILES).cli("run")
    assert run.outcomes == {"jit": "crashed"}, run
