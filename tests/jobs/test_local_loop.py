"""Debugging one test with a real terminal, pdb and gdb; starting few workers; and building only once."""

import os
import pty
import subprocess
import sys

import pytest

from rocm_ci.gpus.sysroot import host_files
from support.builds import FOUR_GPUS, configure
from support.project import COMMAND

PYTHON = ("--python", sys.executable)


def in_terminal(project, *args, answers=()):
    """`answers` are pairs of a prompt and what to type at it."""
    ours, theirs = pty.openpty()
    env = project.environment(
        {
            **FOUR_GPUS,
            "TERM": "dumb",
            "SHELL": "/bin/sh",
            "PS1": "shell> ",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "",
        }
    )
    process = subprocess.Popen(
        [*COMMAND, *args],
        cwd=project.path,
        env=env,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
    )
    os.close(theirs)
    seen, since, waiting = "", 0, list(answers)
    try:
        while True:
            seen += os.read(ours, 65536).decode(errors="replace")
            if waiting and waiting[0][0] in seen[since:]:
                since = len(seen)
                os.write(ours, f"{waiting.pop(0)[1]}\n".encode())
    except OSError:
        assert not waiting, seen
        return process.wait(), seen
    finally:
        os.close(ours)
        process.kill()


SUITE = """
import os, time, pytest

def test_fails():
    answer = 41
    assert answer == 42

@pytest.mark.timeout(1)
def test_stops():
    lease = os.environ["ROCR_VISIBLE_DEVICES"] + os.environ["OF_THE_STAGE"]
    breakpoint()
    time.sleep(1.2)

def test_skips():
    pytest.skip("no")
"""


def test_pdb_works_in_debug_and_loses_nothing_in_a_run(project):
    configure(project, {"unit": {"pytest": "test_a.py --pdb", "env": {"OF_THE_STAGE": "!"}, "workers": 1}})
    done = project.write({"test_a.py": SUITE}).cli("run", *PYTHON, env=FOUR_GPUS)
    assert (
        done.totals == {"failed": 2, "skipped": 1} and "rocm-ci debug" in done.test("test_stops")["cause"]
    ), done
    before = {path: path.read_bytes() for path in done.folder.rglob("*") if path.is_file()}
    debug = ("debug", "--no-build", "--test")
    code, seen = in_terminal(
        project,
        *debug,
        "test_a.py::test_fails",
        "--",
        "--pdb",
        answers=[("(Pdb)", "p answer * 3"), ("(Pdb)", "c")],
    )
    assert (code, "123" in seen) == (1, True), seen
    code, seen = in_terminal(
        project, *debug, "test_a.py::test_stops", answers=[("(Pdb)", "p lease"), ("(Pdb)", "c")]
    )
    assert (code, "'0!'" in seen) == (0, True), seen
    assert in_terminal(project, *debug, "test_a.py::test_skips")[0] == 1
    code, seen = in_terminal(
        project,
        *debug,
        "test_a.py::test_fails",
        "--shell",
        answers=[("shell> ", "echo a${OF_THE_STAGE}b; exit")],
    )
    assert (code, "a!b" in seen) == (0, True), seen
    assert before == {path: path.read_bytes() for path in done.folder.rglob("*") if path.is_file()}
    refused = project.cli("test", "--", "--pdb")
    assert refused.code == 2 and "rocm-ci debug" in refused.stderr


def test_gdb_wraps_the_tests_own_process_in_every_kind_of_stage(project, tool, gtest_flags, monkeypatch):
    source = "#include <gtest/gtest.h>\nTEST(A, Fine) {}\nTEST(A, Crash) { *(volatile int*)0 = 1; }\n"
    source += "int main(int n, char** v) { testing::InitGoogleTest(&n, v); return RUN_ALL_TESTS(); }"
    entries = "".join(
        f"add_test({name} {project.path}/native --gtest_filter=A.{name})\n" for name in ("Fine", "Crash")
    )
    crash = "import ctypes\ndef test_fine(): pass\ndef test_crash(): ctypes.string_at(0)\n"
    files = {
        "a.cc": source,
        "build/CTestTestfile.cmake": entries,
        "test_a.py": crash,
        "run_it.py": f"{crash}test_crash()",
    }
    stages = {
        "a": {"gtest": "native"},
        "b": {"ctest": "build"},
        "c": {"pytest": "test_a.py"},
        "d": {"scripts": "run_it.py"},
    }
    configure(project, stages, workers=1).write(files)
    subprocess.run(
        ["g++", "-g", "a.cc", "-o", "native", *gtest_flags, "-pthread"], cwd=project.path, check=True
    )
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tool('ctest').parent}")
    project.cli("run", *PYTHON, env=FOUR_GPUS)
    under = (
        "--under",
        f"{tool('gdb')} -q -nx -iex 'set confirm off' -iex 'set pagination off' -readnever --args",
    )
    for name in ("native::A.Crash", "Crash", "test_a.py::test_crash", "run_it.py"):
        code, seen = in_terminal(
            project,
            "debug",
            "--no-build",
            "--test",
            name,
            *under,
            answers=[("(gdb)", "run"), ("(gdb)", "quit")],
        )
        assert (code, "received signal SIGSEGV" in seen) == (1, True), seen
    for name in ("native::A.Fine", "Fine", "test_a.py::test_fine"):
        assert in_terminal(project, "debug", "--no-build", "--test", name)[0] == 0


def test_no_build_goes_on_from_the_last_environment_and_says_so(project):
    steps = {name: f"echo {name} >> steps" for name in ("build", "install")}
    steps["setup"] = "echo setup >> steps; export FROM_SETUP=1; touch $ROCM_CI_TEMP/made"
    configure(project, {"unit": {"scripts": "check.sh"}}, **steps)
    project.write(
        {"check.sh": "test $FROM_SETUP && test -e $ROCM_CI_TEMP/made && python -c 1 && test -e mended"}
    )
    refused = project.cli("run", "--no-build")
    assert refused.code == 2 and "Run it once without" in refused.stderr
    assert project.cli("run").code == 1
    assert project.cli("explain", "--test", "check.sh", "--no-build").code == 0
    project.write({"mended": ""})
    for command in ("rerun", "run"):
        done = project.cli(command, "--no-build")
        assert done.code == 0 and "Nothing was built" in done.caveats, done
    assert (project.path / "steps").read_text().split() == ["setup", "build", "install"]
    configure(project, {"unit": {"scripts": "check.sh"}}, **{**steps, "build": "make"})
    assert (
        "another `build`" in project.cli("run", "--no-build").stderr
        and done.folder.joinpath("results.json").exists()
    )


COUNTING = """
import os, pytest
with open("imports", "a") as file:
    print(os.environ["ROCR_VISIBLE_DEVICES"], file=file)
SICK = os.environ["ROCR_VISIBLE_DEVICES"] == os.environ.get("SICK")
def test_fails(): assert 0
def test_skips(): SICK and pytest.skip("no GPU")
if not SICK:
    def test_listed(): assert 0
"""


@pytest.mark.parametrize(
    ("name", "outcome", "imports"), [("fails", "failed", 1), ("skips", "passed", 2), ("listed", "failed", 2)]
)
def test_one_test_starts_one_worker_and_a_second_only_to_confirm(project, name, outcome, imports):
    done = project.write({"test_a.py": COUNTING}).cli(
        "test", "--test", f"test_a.py::test_{name}", env={**FOUR_GPUS, "SICK": 0}
    )
    assert done.outcomes == {f"test_a.py::test_{name}": outcome}, done
    assert len(set((project.path / "imports").read_text().split())) == imports


def test_a_rerun_of_one_test_starts_one_worker(project):
    project.write({"test_a.py": COUNTING.replace("test_listed(): assert 0", "test_listed(): pass")}).cli(
        "test", env=FOUR_GPUS
    )
    (project.path / "imports").unlink()
    assert (project.cli("rerun", env=FOUR_GPUS).code, (project.path / "imports").read_text()) == (1, "0\n")


def test_debug_runs_the_case_that_was_named(project):
    source = (
        'import pytest\n@pytest.mark.parametrize("a", ["0x10", "0x20"])\ndef test_a(a): assert a == "0x10"'
    )
    project.write({"test_a.py": source}).cli("test")
    codes = [project.cli("debug", "--test", f"test_a.py::test_a[{a}]").code for a in ("0x10", "0x20")]
    assert codes == [0, 1]


def test_debug_passes_only_what_a_run_would_pass(project, tool, monkeypatch):
    properties = {
        "fine": 'PASS_REGULAR_EXPRESSION "word"',
        "skips": 'SKIP_REGULAR_EXPRESSION "word"',
        "fails": 'FAIL_REGULAR_EXPRESSION "word"',
    }
    entries = "".join(
        f"add_test({name} echo word)\nset_tests_properties({name} PROPERTIES {text})\n"
        for name, text in properties.items()
    )
    cases = '<testsuite><testcase name="good"/><testcase name="bad"><failure/></testcase></testsuite>'
    stages = {"a": {"ctest": "build"}, "b": {"run": "cp cases.txt out.xml", "junit": "out.xml"}}
    configure(project, stages, workers=1).write({"build/CTestTestfile.cmake": entries, "cases.txt": cases})
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tool('ctest').parent}")
    done = project.cli("run", *PYTHON)
    for name, code in {"fine": 0, "skips": 1, "fails": 1, "good": 0, "bad": 1}.items():
        again = project.cli("debug", "--no-build", "--test", done.test(name)["id"])
        assert again.code == code, (name, again)
    assert project.cli("debug", "--no-build", "--test", "fails", "--under", "env").code == 1


def test_a_chosen_file_is_listed_on_every_model_of_card(project, tmp_path):
    for name, text in host_files("4xmi300x").items():
        (path := tmp_path / "host" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("90402", "90010") if "/nodes/5/" in name else text)
    source = """
        import os
        def test_everywhere(): pass
        if os.environ["ROCR_VISIBLE_DEVICES"] == "3":
            def test_on_one_model(): assert 0
    """
    done = project.write({"test_a.py": source}).cli(
        "test", "--test", "test_a.py", env={"ROCM_CI_SYSROOT": tmp_path / "host"}
    )
    assert done.code == 1 and done.blocking == {"test_on_one_model"}, done
