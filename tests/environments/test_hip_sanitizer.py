"""AddressSanitizer reaches the host code of HIP sources, and says so where it does not."""

import json
import os
import sys

import pytest

from rocm_ci.environments.witness import UncheckedHip, Witness
from support.builds import configure

ASAN = {"sanitizer": "address"}
UNCHECKED = "has HIP code that is not instrumented"


def test_a_build_gets_flags_for_hip_and_the_users_come_last(project):
    build = """
        [[ $HIPFLAGS == *"-Xarch_host -fsanitize=address"*"-Wl,$ROCM_CI_ASAN_RUNTIME"*" -O1" ]]
        [[ $HIPCC_COMPILE_FLAGS_APPEND == *"-Xarch_host -fsanitize=address"* ]]
        [[ $HIPCC_LINK_FLAGS_APPEND == *"-fno-sanitize-link-runtime -Wl,$ROCM_CI_ASAN_RUNTIME"* ]]
        echo 'int main() {}' | cc -x c $CFLAGS - -o empty $LDFLAGS
    """
    run = configure(project, {"unit": "./empty"}, ASAN, build=build, env={"HIPFLAGS": "-O1"}).cli("run")
    assert run.code == 0, run


# What clang makes of a HIP source, for gcc to compile. The tests below it use hipcc itself.
REGISTERS = """
    void *__hipRegisterFatBinary(void *);
    static struct { int magic, version; const void *code, *unused; } record = {0x48495046, 1, "", 0};
    __attribute__((constructor)) static void start(void) { __hipRegisterFatBinary(&record); }
"""
COUNTS = "int registered; void *__hipRegisterFatBinary(void *record) { registered++; return record; }"
LINK = "cc $LDFLAGS -shared -Wl,--no-as-needed -L. -lamdhip64 -Wl,-rpath,$PWD"


def test_a_vendors_hip_code_can_be_let_pass_with_a_warning(project):
    project.write({"k.c": REGISTERS, "hip.c": COUNTS, "bind.c": "int bound;"})
    setup = "cc -shared -fPIC hip.c -o libamdhip64.so; cc -fPIC -c k.c -o vendor.o"
    build = f"cc $CFLAGS -fPIC -c bind.c; {LINK} vendor.o bind.o -o mixed.so"
    stages = {"unit": "python -c 'import ctypes; ctypes.CDLL(\"./mixed.so\")'"}
    configure(project, stages, ASAN, setup=setup, build=build, **{"require-instrumented": False})
    run = project.cli("run", "--python", sys.executable)
    assert run.code == 0 and "mixed.so has HIP code that is not" in "".join(run.results["caveats"]), run


def test_each_file_with_uninstrumented_hip_code_is_judged(project, tmp_path):
    setup = f"""
        cc -shared -fPIC hip.c -o libamdhip64.so
        cc -fPIC -c k.c -o plain.o
        {LINK} plain.o -o stale.so
        mkdir -p rocm/lib; cp stale.so libamdhip64.so rocm/lib
        touch -d yesterday stale.so rocm/lib/*
    """
    build = f"""
        cc $CFLAGS -fPIC -c k.c bind.c
        {LINK} k.o bind.o -o whole.so
        {LINK} plain.o bind.o -o mixed.so
        {LINK} plain.o k.o -o partly.so
        LDFLAGS=; {LINK} plain.o -o apart.so
        cp apart.so {tmp_path}/vendor.so
        cc -shared k.o -o libunlinked.so
        {LINK} -lunlinked -o loader.so
    """
    load = "python load.py {}.so"
    stages = {name: load.format(f"./{name}") for name in ("whole", "mixed", "partly", "apart", "stale")}
    stages["vendor"], stages["loader"] = load.format(tmp_path / "vendor"), load.format("./loader")
    stages["unpacked"] = load.format("rocm/lib/stale")
    for number, option in enumerate(["report_globals=0", "poison_heap=false", "poison_heap=no"]):
        stages[f"unpoisoned{number}"] = f"ASAN_OPTIONS=$ASAN_OPTIONS:{option} {stages['whole']}"
    script = "import ctypes as c, sys; assert c.c_int.in_dll(c.CDLL(sys.argv[1]), 'registered').value"
    project.write({"k.c": REGISTERS, "hip.c": COUNTS, "bind.c": "int bound;", "load.py": script})
    run = configure(project, stages, ASAN, setup=setup, build=build).cli("run", "--python", sys.executable)
    assert (run.code, run.totals) == (1, {"passed": len(stages)}), run
    red = ["apart.so", "mixed.so", "stale.so"]
    assert sorted(problem.split()[0] for problem in run.red_problems) == red, run
    assert [line.split()[0] for line in run.results["caveats"] if UNCHECKED in line] == ["partly.so"], run
    again = project.cli("rerun", run.folder)
    assert (again.code, sorted(problem.split()[0] for problem in again.red_problems)) == (1, red), again


@pytest.mark.parametrize(
    ("file", "origin", "is_ours"),
    [
        ("venv/site-packages/op/lib.so", "checkout", True),
        ("venv/site-packages/op/lib.so", "job/wheels/op.whl", True),
        ("venv/site-packages/op/lib.so", "downloads/op.whl", False),
        ("venv/site-packages/op/lib.so", None, False),
        ("venv/site-packages/op.libs/lib.so", "checkout", False),
        ("build/lib.so", None, True),
        ("build/librocblas.so", None, False),
    ],
)
def test_the_hip_code_of_other_projects_is_not_judged(tmp_path, file, origin, is_ours):
    checkout, folder = tmp_path / "checkout", tmp_path / "job/asan"
    info = checkout / "venv/site-packages/op-1.dist-info"
    files = {
        folder / "witness.so": "",
        folder / "hip-code": f"0{checkout / file}\0",
        checkout / file: "code",
        tmp_path / "rocm/lib/librocblas.so": "code",
        info / "RECORD": f"{file.removeprefix('venv/site-packages/')},,\n",
        info / "direct_url.json": json.dumps({"url": (tmp_path / origin).as_uri()}) if origin else "",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    os.utime(folder / "witness.so", (0, 0))
    witness, env = Witness(folder / "witness.so"), {"ROCM_PATH": str(tmp_path / "rocm")}
    assert list(witness.take_unchecked_hip(checkout, env)) == [UncheckedHip(checkout / file, True)] * is_ours
    assert not list(witness.take_unchecked_hip(checkout, env))


SOURCES = {
    "k.hip": """
        #include <hip/hip_runtime.h>
        __global__ void fill(int *p) { p[threadIdx.x] = 1; }
        extern "C" int item(int index) {
          volatile int *items = new int[4]();
          return items[index];
        }
        extern "C" int launch() {
          fill<<<1, 64>>>(nullptr);
          return hipGetLastError() || hipDeviceSynchronize();
        }
    """,
    "main.cpp": """
        #include <cstdlib>
        extern "C" int item(int), launch();
        int main(int count, char **words) { return item(atoi(words[1])) || (count > 2 && launch()); }
    """,
    "load.py": """
        import ctypes, sys
        op = ctypes.CDLL("./libop.so")
        sys.exit(op.item(int(sys.argv[1])) or op.launch())
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.21)
        project(op CXX HIP)
        add_library(objects OBJECT k.hip main.cpp)
        set_property(TARGET objects PROPERTY POSITION_INDEPENDENT_CODE ON)
        target_compile_options(objects PRIVATE -Werror)
        add_library(op SHARED $<TARGET_OBJECTS:objects>)
        add_executable(program $<TARGET_OBJECTS:objects>)
    """,
}
HIPCC = "hipcc --offload-arch=gfx942 -Werror -fPIC"
BIND = "c++ $CXXFLAGS -fPIC -c main.cpp && c++ $LDFLAGS -shared k.o main.o -o libop.so -lamdhip64"
RELOCATABLE = f"{HIPCC} -fgpu-rdc --offload-new-driver"
BUILDS = {
    "bare hipcc": f"{HIPCC} -c k.hip && {BIND} && {HIPCC} k.o main.o -o program -lm",
    "the mode's flags": f"""
        {HIPCC} $CXXFLAGS k.hip main.cpp -o program $LDFLAGS
        {HIPCC} -shared k.hip -o libop.so
    """,
    "cmake": "cmake . -DCMAKE_HIP_ARCHITECTURES=gfx942 && make",
    "relocatable": f"""
        {RELOCATABLE} -c k.hip main.cpp
        {RELOCATABLE} --hip-link k.o main.o -o program
        {RELOCATABLE} --hip-link -shared k.o -o libop.so
    """,
}


@pytest.mark.full
@pytest.mark.parametrize("build", BUILDS)
def test_an_overflow_in_a_hip_source_is_reported_and_healthy_code_runs(rig7, project, build):
    healthy = {"program": "./program 3 launch", "library": "python load.py 3"}
    faulty = {"program-overflows": "./program 4", "library-overflows": "python load.py 4"}
    # A build may run what it made, as CMake does to list tests.
    script = f"{BUILDS[build]}\n./program 3"
    configure(project, healthy | faulty, ASAN, build=script, check_gpu_use=False).write(SOURCES)
    run = rig7().cli("run", "--python", sys.executable)
    assert run.outcomes == dict.fromkeys(healthy, "passed") | dict.fromkeys(faulty, "crashed"), run
    assert all("heap-buffer-overflow" in run.log(name) and "k.hip:5" in run.log(name) for name in faulty)
    assert not run.red_problems and "instrumented" not in run.caveats, run


@pytest.mark.full
def test_an_instrumented_cpp_file_does_not_pass_for_hip_code(rig7, project):
    build = f"env -u HIPCC_COMPILE_FLAGS_APPEND {HIPCC} -c k.hip && {BIND} && {HIPCC} k.o main.o -o program"
    stages = {"library": "python load.py 3", "program": "./program 3 launch"}
    configure(project, stages, ASAN, build=build, check_gpu_use=False).write(SOURCES)
    run = rig7().cli("run", "--python", sys.executable)
    assert (run.code, run.totals) == (1, {"passed": 2}), run
    assert sorted(one.partition(f" {UNCHECKED}")[0] for one in run.red_problems) == ["libop.so", "program"]
