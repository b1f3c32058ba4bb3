"""A test that prints without end is stopped and named, and the others run."""

import os
import subprocess
import sys
import time
from contextlib import closing

import pytest

from rocm_ci.processes import process
from rocm_ci.processes.commands import end_all
from rocm_ci.processes.process import Output, Process, output_limit
from support.processes import wait_until

MIB = 2**20
full = pytest.mark.full
TESTS = """
import os
def flood():
    while True: os.write(1, b"hipErrorOutOfMemory, trying again\\n" * 9999)
def test_before(): pass
def test_floods({fixture}):
    if not os.path.exists("again"): open("again", "w").close(), flood()
def test_after(): pass
"""


@pytest.fixture
def run(project, tmp_path):
    """Runs rocm-ci as if on a disk so small that the limit is its least, 16 MiB."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "import os\nos.statvfs = lambda _: os.statvfs_result((1, 1, 2**30, 0, 48 * 2**20, 0, 0, 0, 0, 255))"
    )
    return lambda *args: project.cli(*args, env={"PYTHONPATH": site})


def assert_stopped(done, name, passes):
    assert (done.code, done.totals) == (1, {"crashed": 1, "passed": passes}), done
    assert "its output exceeded the limit of 16 MiB" in done.log(name), done
    assert len(done.test(name)["attempts"]) == 1 and "too much output" in done.stdout, done


@pytest.mark.parametrize(
    ("flags", "fixture"),
    [([], ""), pytest.param(["-s"], "", marks=full), pytest.param([], "capfd", marks=full)],
)
def test_a_pytest_test_is_stopped_and_not_tried_again(project, run, flags, fixture):
    project.write({"test_a.py": TESTS.format(fixture=fixture)})
    assert_stopped(run("test", "--workers", 1, "--reruns", 2, "--", *flags), "test_floods", 2)


@full
@pytest.mark.parametrize("statement", ["print('x' * 9999)", "logging.error('x' * 9999)"])
def test_what_pytest_keeps_in_memory_has_the_limit_too(project, run, statement):
    source = f"import logging\ndef test_floods(capsys):\n for _ in 'x' * 9999: {statement}\ndef test(): pass"
    project.write({"test_a.py": source})
    assert_stopped(run("test", "--workers", 1), "test_floods", 1)


@full
def test_an_import_is_stopped(project, run):
    project.write({"test_a.py": "while True: print('x' * 9999)", "test_b.py": "def test(): pass"})
    assert_stopped(run("test", "--workers", 1), "test_a.py", 1)


@full
def test_the_limit_is_for_each_test(project, run):
    source = """
        import os, pytest
        @pytest.mark.parametrize("n", range(12))
        def test(n):
            os.write(1, (b"x" * 1023 + b"\\n") * 12 * 1024)
            assert os.fstat(1).st_blocks * 512 < 80 * 2**20
    """
    project.write({"test_a.py": source})
    assert run("test", "--workers", 1, "--", "-s").totals == {"passed": 12}


@pytest.mark.parametrize(
    ("stage", "name"),
    [
        ("scripts: floods.sh", "floods.sh"),
        pytest.param("run: sh floods.sh", "loud", marks=full),
        pytest.param("ctest: .", "floods", marks=full),
        pytest.param("pytest: test_a.py, ranks: 2", "test_floods", marks=full),
    ],
)
def test_other_kinds_of_stage_are_stopped(project, run, stage, name):
    project.write(
        {
            "ci.yml": f"stages:\n  loud: {{{stage}, reruns: 1}}\n  quiet: {{run: 'true'}}",
            "floods.sh": "yes 'hipMalloc is busy, and so this program tries again and again and again'",
            "test_a.py": "import os\ndef test_floods(): os.system('sh floods.sh')",
            "CTestTestfile.cmake": f"add_test(floods sh {project.path}/floods.sh)",
        }
    )
    assert_stopped(run("run", "--config", "ci.yml", "--python", sys.executable), name, 1)


def test_the_keeper_pauses_a_flood_until_its_output_is_dealt_with():
    def is_paused():
        before = output.size()
        time.sleep(0.05)
        return output.size() == before > output.start + MIB

    with closing(Output(MIB)) as output, closing(Process(["yes"], os.environ, output)) as flood:
        wait_until(is_paused)
        assert output.overflows()
        output.start = output.size()
        output.overflows()
        wait_until(is_paused)
        end_all([flood])


@pytest.mark.parametrize(
    ("free", "workers", "whole_suite", "limit"),
    [(10**6, 8, False, 256), (10**6, 8, True, 4096), (300, 4, True, 50), (300, 64, False, 16)],
)
def test_the_limit_fits_the_disk(monkeypatch, free, workers, whole_suite, limit):
    monkeypatch.setattr(process, "_free_at_first", lambda: free * MIB)
    assert output_limit(workers, whole_suite) == limit * MIB


@full
def test_a_googletest_case_is_stopped_amid_others_that_print_much(project, run, tool, gtest_flags):
    source = """
        #include <gtest/gtest.h>
        void say(long lines) { std::string line(1023, 'x'); while (lines--) puts(line.c_str()); }
        struct Loud : testing::TestWithParam<int> {};
        TEST_P(Loud, Case) { say(GetParam() == 20 ? -1 : 12 * 1024); }
        INSTANTIATE_TEST_SUITE_P(All, Loud, testing::Range(0, 24));
    """
    project.write({"a.cc": source, "ci.yml": "stages: {s: {gtest: a_test, workers: 1}}"})
    subprocess.check_call([tool("g++"), "a.cc", "-o", "a_test", *gtest_flags], cwd=project.path)
    assert_stopped(run("run", "--config", "ci.yml", "--python", sys.executable), "Case/20", 23)
