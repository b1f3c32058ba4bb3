"""Where a stage could differ from plain pytest and its usual plugins, it does not, or it says so."""

import os
import subprocess
import sys

import pytest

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
