"""Where a stage could differ from plain pytest and its usual plugins, it does not, or it says so."""

import os
import re
import subprocess
import sys

import pytest

from rocm_ci.scheduling.cases import Case, shard_of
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


# The order is reversed where TURN is set, as a set's may be in another job.
NUMBERED = """
    import os, pytest
    def turned(values): return values[:: -1 if os.environ.get("TURN") else 1]
    def note(text):
        print(text, file=open("ran", "a"))
        assert text not in os.environ.get("BROKEN", "").split()
    @pytest.mark.parametrize("op", turned([["a"], ["b"]]))
    def test_objects(op): note(op[0])
    @pytest.mark.parametrize("name", turned(["c", "d"]), ids=lambda _: "equal")
    def test_equal(name): note(name)
    @pytest.mark.parametrize("name", ["e", "f"], ids=["gpu0", "gpu1"])
    def test_named(name): note(name)
"""


def taken(project):
    path = project.path / "ran"
    names = "".join(sorted(path.read_text().split()))
    path.unlink()
    return names


def test_a_rerun_repeats_all_the_cases_that_ids_only_number(project, run):
    project.write({"test_a.py": NUMBERED})
    assert run(env={"BROKEN": "a c e"}).totals == {"passed": 3, "failed": 3}
    taken(project)
    done = project.cli("rerun", "rocm-ci-results", env={"BROKEN": "a c", "TURN": "1"})
    assert (taken(project), done.totals["failed"]) == ("abcde", 2), done


def test_choosing_a_case_by_its_number_gives_a_warning(project, run):
    project.write({"test_a.py": NUMBERED})
    names = ("objects[op0]", "equal", "named[gpu0]")
    done = run(*(f"--test=test_a.py::test_{name}" for name in names))
    assert (taken(project), re.findall(r"The ids of (\S+)", done.caveats)) == (
        "acde",
        ["test_a.py::test_objects"],
    )


def test_shards_never_part_numbered_cases_or_the_groups_that_hold_them():
    functions = ["f", "g", "", "f", "g", "h", "", "h", ""]
    cases = [Case((str(at), 0), "a.py", at, numbered=name) for at, name in enumerate(functions)]
    cases[3].groups = cases[4].groups = ("both",)
    shards = [[case.position for case in shard_of(cases, number, 5)] for number in range(1, 6)]
    assert shards == [[0, 1, 3, 4], [5, 7], [2], [6], [8]]


def test_cases_that_nothing_tells_apart_are_reported_if_they_run_in_several_processes(project, run):
    source = """
        import pytest
        @pytest.mark.parametrize("key", [object(), object()])
        def test(key): pass
    """
    project.write({"test_a.py": source})
    assert "Cases of test_a.py::test look alike" in run("--isolate", "test").caveats


@pytest.mark.parametrize("flags", [["-n1"], pytest.param([], marks=full), pytest.param(["-n0"], marks=full)])
def test_a_lone_worker_names_the_controllers_hooks_if_xdist_was_asked_for(project, run, flags):
    project.write({"conftest.py": "def pytest_configure_node(): pass", "test_a.py": "def test(): pass"})
    notes = [one["message"].partition(" is not")[0] for one in run("--", *flags).results["notices"]]
    assert notes == (["The hook pytest_configure_node of conftest"] if flags == ["-n1"] else [])


@full
def test_absl_numbers_its_cases_unless_they_are_named(project, run):
    source = """
        from absl.testing import parameterized
        class Test(parameterized.TestCase):
            @parameterized.parameters(1, 2)
            def test_numbered(self, n): pass
            @parameterized.named_parameters(("0", 1), ("1", 2))
            def test_named(self, n): pass
    """
    project.write({"test_a.py": source})
    done = run("--test=test_a.py::Test::test_numbered0", "--test=test_a.py::Test::test_named_0")
    assert done.totals == {"passed": 2}
    assert re.findall(r"The ids of (\S+)", done.caveats) == ["test_a.py::Test::test_numbered"]
