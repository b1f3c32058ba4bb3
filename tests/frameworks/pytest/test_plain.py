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
