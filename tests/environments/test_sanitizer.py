"""Real AddressSanitizer. The demo's test covers a heap overflow under pytest."""

import sys

import pytest

from rocm_ci.environments.sanitizer import take_reports
from support.builds import configure, write_program

ASAN = {"sanitizer": "address"}
PROGRAM = """
    #include <stdlib.h>
    #include <string.h>
    int main(int count, char **words) {
      char *name = malloc(4);
      strcpy(name, words[count - 1]);
      return name[0] == 0;
    }
"""
COMPILE = "cc $CFLAGS -fno-builtin name.c -o name $LDFLAGS"


def test_an_overflow_is_crashed_even_where_the_command_hides_it_or_a_rerun_would_pass(project, tmp_path):
    (tmp_path / "témp, 1").mkdir()
    stages = {
        "fits": "./name abc",
        "hidden": "./name abcdef || true",
        "once": {"run": "test -e again || { touch again; ./name abcdef; }", "reruns": 1},
    }
    run = (
        configure(project, stages, ASAN, build=COMPILE)
        .write({"name.c": PROGRAM})
        .cli("run", env={"TMPDIR": tmp_path / "témp, 1"})
    )
    assert run.outcomes == {"fits": "passed", "hidden": "crashed", "once": "crashed"}, run
    assert "heap-buffer-overflow" in run.test("hidden")["attempts"][0]["message"]
    assert "name.c:5" in run.log("hidden")
    assert (run.code, run.red_problems) == (1, [])


def test_an_overflow_after_the_last_test_is_red(project):
    source = """
        import os, pytest
        @pytest.fixture(scope="session")
        def server():
            yield
            os.system("./name abcdef")
        def test(server): pass
    """
    configure(project, {"unit": {"pytest": ".", "workers": 1}}, ASAN, build=COMPILE)
    run = project.write({"name.c": PROGRAM, "test_a.py": source}).cli("run", "--python", sys.executable)
    assert (run.code, run.totals) == (1, {"passed": 1}), run
    assert "heap-buffer-overflow" in run.red_problems[0]


def test_the_runtime_is_for_tests_only_and_the_users_options_win(project):
    build = f'{COMPILE}; test -z "$LD_PRELOAD"; [[ $CXXFLAGS == "-O1 "*-fsanitize=address* ]]'
    stages = {
        "preloaded": "grep -q asan /proc/self/maps",
        "suppressed": "./name abcdef",
        "allocator": 'test "$PYTHONMALLOC" = malloc',
        "compiler": "env -u CFLAGS cc -c name.c -o jit.o; grep -q __asan_init jit.o",
        "options": {"run": "ASAN_OPTIONS=$ASAN_OPTIONS:log_path=stderr:help=1 ./name a 2> help; true"},
        "longer": {"run": "sleep 0.7", "timeout": 0.5},
    }
    env = {"CXXFLAGS": "-O1", "ASAN_OPTIONS": "abort_on_error=0"}
    configure(project, stages, ASAN, build=build, env=env, asan_suppressions="my asan.supp")
    run = project.write({"name.c": PROGRAM, "my asan.supp": "interceptor_name:strcpy\n"}).cli("run")
    assert (run.code, run.totals) == (0, {"passed": 6}), run
    options = (project.path / "help").read_text()
    assert "(Current Value: false)" in options.partition("\tabort_on_error\n")[2].splitlines()[0]


@pytest.mark.full
def test_leak_suppressions_apply_once_leaks_are_looked_for(project):
    stages = {"leaks": "ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=1 ./leak"}
    project.write({"leak.c": "void *malloc(unsigned long);\nint main() { malloc(9); return !malloc(9); }\n"})
    build = "cc $CFLAGS -w -fno-builtin leak.c -o leak $LDFLAGS"
    assert configure(project, stages, ASAN, build=build).cli("run").outcomes == {"leaks": "crashed"}
    configure(project, stages, ASAN, build=build, lsan_suppressions="l.supp").write(
        {"l.supp": "leak:leak.c\n"}
    )
    assert project.cli("run").outcomes == {"leaks": "passed"}


def test_a_configured_mode_that_loads_no_instrumented_code_is_red(project):
    configure(project, {"fits": "./name abc"}, ASAN, build="cc name.c -o name").write({"name.c": PROGRAM})
    run = project.cli("run")
    assert (run.code, run.outcomes) == (1, {"fits": "passed"})
    assert "no instrumented code was loaded" in run.red_problems[0]
    assert "instrumented" not in run.caveats


@pytest.mark.full
def test_the_built_in_mode_that_loads_no_instrumented_code_is_only_labelled(project):
    project.write({"test_pure.py": "def test_pure(): assert 1 + 1 == 2"})
    run = project.cli("run", "--mode", "asan", "--python", sys.executable)
    assert run.code == 0, run
    assert "no instrumented code was loaded" in (run.folder / "summary.md").read_text()
    assert run.stdout.count("no instrumented code") == 1, run


@pytest.mark.full
def test_a_missing_runtime_or_suppression_file_is_named(project):
    write_program(project.path / "cc", "#!/bin/sh\necho libasan.so\n")
    run = configure(project, {"unit": "true"}, ASAN, env={"CC": "./cc"}).cli("run")
    assert run.code == 3 and "found none through ./cc" in run.red_problems[0]
    run = configure(project, {"unit": "true"}, ASAN, asan_suppressions="gone.supp").cli("run")
    assert run.code in (2, 3) and "gone.supp" in run.stdout + run.stderr


@pytest.mark.full
def test_clang_is_asked_for_its_shared_runtime(project):
    # A stand-in that answers as clang does, and has gcc's runtime under clang's name.
    clang = """#!/bin/sh
        case $1 in
          --version) echo AMD clang version 19;;
          -print-file-name=libclang_rt.asan.so) cc -print-file-name=libasan.so;;
          -print-file-name=libclang*|-print-file-name=libasan*) echo "${1#*=}";;
          *) exec cc "$@";;
        esac
    """
    write_program(project.path / "amdclang", clang)
    build = "[[ $LDFLAGS == *-shared-libasan*rpath* ]]; cc -fsanitize=address name.c -o name"
    configure(project, {"fits": "./name abc"}, ASAN, setup="export CC=$PWD/amdclang", build=build)
    run = project.write({"name.c": PROGRAM}).cli("run")
    assert run.code == 0, run


def test_reports_are_taken_once_and_warnings_are_not_reports(tmp_path):
    (tmp_path / "asan.1").write_text("==1==WARNING: ASan doesn't fully support makecontext\n")
    (tmp_path / "asan.2").write_text("==2==ERROR: AddressSanitizer: heap-use-after-free\n")
    assert take_reports(tmp_path) == "==2==ERROR: AddressSanitizer: heap-use-after-free\n"
    assert take_reports(tmp_path) == ""


def test_tests_get_fixed_addresses_and_a_newer_libstdcxx(project):
    newer = "echo | cc -x c -shared - -o libstdc++.so.6.0.99 && ln -s libstdc++.so.6.0.99 libstdc++.so.6"
    check = "[[ $LD_PRELOAD == *so.6.0.99* ]] && (( 0x$(cat /proc/self/personality) & 0x40000 ))"
    configure(project, {"check": check}, ASAN, build=newer, env={"LD_LIBRARY_PATH": str(project.path)})
    assert project.cli("run").outcomes == {"check": "passed"}


def test_a_death_keeps_all_that_the_sanitizer_said(project):
    dies = "import ctypes, os\ndef test(): ctypes.CDLL('libm.so.6', os.RTLD_DEEPBIND)"
    configure(project, {"unit": {"pytest": "."}}, ASAN).write({"test_a.py": dies})
    assert "RTLD_DEEPBIND flag" in project.cli("run", "--python", sys.executable).log("test")
