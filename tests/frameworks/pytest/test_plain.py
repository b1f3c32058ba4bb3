"""Where a stage could differ from plain pytest and its usual plugins, it does not, or it says so."""

import os
import re
import subprocess
import sys

import pytest

from support.builds import FOUR_GPUS, configure

full = pytest.mark.full


@pytest.fixture
def run(project):
    python = os.environ.get("ROCM_CI_TEST_PYTHON", sys.executable)
    return lambda *args, workers=1, env=None: project.cli(
        "test", "--python", python, "--workers", workers, *args, env=env
    )


def test_the_collector_frees_and_lists_what_an_import_made(project, run):
    source = """
        import gc, weakref
        class Model:
            def __init__(self): self.owner = self
        MODELS, LEAKED = [Model()], Model()
        def test_freed():
            reference = weakref.ref(MODELS.pop())
            gc.collect()
            assert reference() is None
        def test_listed(): assert any(one is LEAKED for one in gc.get_objects())
    """
    project.write({"test_a.py": source})
    assert run().totals == {"passed": 2}


@pytest.mark.parametrize("flags", [["-pxdist.plugin", "-ppytest_timeout"], pytest.param([], marks=full)])
def test_notes_name_the_hooks_that_are_not_called_and_nothing_else(project, run, flags):
    conftest = """
        import pytest
        @pytest.hookimpl(optionalhook=True)
        def pytest_xdist_make_scheduler(): pass
        class InController:
            @pytest.hookimpl(optionalhook=True)
            def pytest_handlecrashitem(self): pass
            def pytest_testnodedown(self): pass
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): config.pluginmanager.register(InController())
    """
    project.write({"conftest.py": conftest, "test_a.py": "def test(): pass"})
    notes = sorted(one["message"] for one in run("--", *flags, workers=2).results["notices"])
    assert [note.partition(" is not called")[0] for note in notes] == [
        "The hook pytest_handlecrashitem of conftest",
        "The hook pytest_xdist_make_scheduler of conftest",
    ]


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=full)])
def test_workers_inherit_the_controllers_variables_and_keep_their_lease(project, ranks):
    conftest = """
        import os
        os.environ["AT_IMPORT"] = os.environ.get("GIVEN", "")
        def pytest_configure(config):
            if not hasattr(config, "workerinput"):
                os.environ.update(GIVEN="yes", ROCR_VISIBLE_DEVICES="0,1,2,3")
                del os.environ["TAKEN"], os.environ["AT_IMPORT"]
    """
    source = """
        import os, pytest
        @pytest.mark.parametrize("n", range(5))
        def test(n, capfd):
            assert os.environ["AT_IMPORT"] == "yes" and "TAKEN" not in os.environ
            assert os.environ["ROCR_VISIBLE_DEVICES"] != "0,1,2,3"
            if n < 3: print("last words", flush=True), os.abort()
    """
    stage = {"pytest": "test_a.py", **({"ranks": ranks, "workers": 1} if ranks else {"workers": 2})}
    configure(project.write({"conftest.py": conftest, "test_a.py": source}), {"s": stage})
    done = project.cli("run", "--python", sys.executable, env={"TAKEN": 1, **FOUR_GPUS})
    assert (done.totals, done.red_problems) == ({"passed": 2, "crashed": 3}, []), done
    assert "last words" in done.log("test[0]")


def outcomes_with(plugin, project):
    """The last word of plain pytest, with the real plugin, on each test."""
    command = [sys.executable, "-m", "pytest", "-v", "-p", plugin]
    text = subprocess.run(
        command, cwd=project.path, env=project.environment(), capture_output=True, text=True
    ).stdout
    return dict(re.findall(r"^(test_a.py::\S+) ([A-Z]+)", text, re.MULTILINE))


def test_classes_in_a_rerun_mark_cover_their_subclasses(project, run):
    source = """
        import os, pytest
        class NotAnOSError(Exception): pass
        def once(name, error, cause=None):
            if not os.path.exists(name := f"{name}-{'ROCM_CI_WORKER' in os.environ}"):
                open(name, "w").close()
                raise error from cause
        @pytest.mark.flaky(reruns=1, only_rerun=[OSError])
        def test_subclass(): once("a", ConnectionError())
        @pytest.mark.flaky(reruns=1, only_rerun=OSError)
        def test_cause(): once("b", ValueError(), ConnectionError())
        @pytest.mark.flaky(reruns=1, only_rerun=[OSError])
        def test_namesake(): once("c", NotAnOSError())
        @pytest.mark.flaky(reruns=1, rerun_except=[ArithmeticError])
        def test_excepted(): once("d", ZeroDivisionError())
    """
    project.write({"test_a.py": source})
    theirs = outcomes_with("pytest_rerunfailures", project)
    assert list(theirs.values()) == ["PASSED", "PASSED", "FAILED", "FAILED"]
    assert run().outcomes == dict(zip(theirs, ["flaky", "flaky", "failed", "failed"], strict=True))


def test_a_timeout_in_an_expected_failure_ends_as_under_pytest_timeout(project, run):
    source = """
        import time, pytest
        pytestmark = pytest.mark.timeout(0.5)
        @pytest.mark.xfail(strict=True)
        def test_expected(): time.sleep(99)
        @pytest.mark.xfail(raises=ValueError)
        def test_expects_another(): time.sleep(99)
    """
    project.write({"test_a.py": source})
    theirs = outcomes_with("pytest_timeout", project)
    assert list(theirs.values()) == ["XFAIL", "FAILED"]
    assert run().outcomes == dict(zip(theirs, ["xfailed", "timeout"], strict=True))


@full
def test_a_mark_excuses_no_hang_that_pytest_timeout_would_not(project, run):
    source = """
        import ctypes, signal, time, pytest
        pytestmark = pytest.mark.timeout(0.5)
        @pytest.fixture
        def slow(): time.sleep(99)
        @pytest.mark.xfail
        def test_in_setup(slow): pass
        @pytest.mark.xfail(False, reason="")
        def test_not_here(): time.sleep(99)
        @pytest.mark.xfail
        @pytest.mark.timeout(0.5, method="thread")
        def test_thread(): time.sleep(99)
        @pytest.mark.xfail
        def test_native():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()), ctypes.PyDLL(None).sleep(99)
    """
    project.write({"test_a.py": source})
    done = run(workers=2)
    assert (done.totals, done.test("in_setup")["outcome"]) == ({"xfailed": 1, "timeout": 3}, "xfailed"), done


def test_cases_in_another_order_in_each_process_run_once_or_are_reported(project, run):
    source = """
        import os, pytest
        class Op:
            def __init__(self, name): self.name = name
        def shuffled(values):
            at = int(os.environ["ROCM_CI_WORKER"]) % len(values)
            return values[at:] + values[:at]
        def note(text): print(text, file=open("ran", "a"))
        @pytest.mark.parametrize("op", shuffled([Op(name) for name in "ab"]))
        def test_numbered(op): note(op.name)
        @pytest.mark.parametrize("name", shuffled(list("cd")), ids=lambda _: "equal")
        def test_equal(name): note(name)
        @pytest.mark.parametrize("op", [Op((n, os.getpid())) for n in range(2)])
        def test_varies(op): pass
    """
    project.write({"test_a.py": source})
    done = run("--isolate", "test")
    assert done.totals == {"passed": 6} and sorted((project.path / "ran").read_text().split()) == list("abcd")
    assert re.findall(r"The parameters of (\S+)", done.caveats) == ["test_a.py::test_varies"]


@full
def test_cases_that_nothing_tells_apart_run_in_one_process(project, run):
    source = """
        import os, time, pytest
        NAMES = {object(): name for name in "abcdef"}
        @pytest.mark.parametrize("key", list(NAMES)[:: -1 if os.environ["ROCM_CI_WORKER"] == "1" else 1])
        def test(key): print(NAMES[key], os.getpid(), file=open("ran", "a")), time.sleep(0.3)
    """
    project.write({"test_a.py": source})
    assert run(workers=2).totals == {"passed": 6}
    words = (project.path / "ran").read_text().split()
    assert (sorted(words[::2]), len(set(words[1::2]))) == (list("abcdef"), 1)
