import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.project import ROOT, Project
from support.rig import host, rocm7

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the environments of the tests' runs out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def samples():
    folder = os.environ.get("ROCM_CI_SAMPLES")
    if not folder:
        pytest.skip("ROCM_CI_SAMPLES does not name the folder of outside samples")
    return Path(folder)


@pytest.fixture(scope="session")
def tool():
    """Finds a program. A missing one skips the test, unless ROCM_CI_REQUIRE_TOOLS is set."""
    folders = [Path(sys.executable).parent, *sorted(ROOT.glob(".tools/*/bin"))]
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])

    def find(name):
        found = shutil.which(name, path=path)
        if found and name.startswith("python") and subprocess.call([found, "-c", ""]):
            found = None  # A version manager's shim for a Python that is not switched on.
        if not found:
            give_up = pytest.fail if os.environ.get("ROCM_CI_REQUIRE_TOOLS") else pytest.skip
            give_up(f"{name} is not installed")
        return Path(found)

    return find


@pytest.fixture(scope="session")
def gtest_flags(tool):
    """What the compiler needs to build against the GoogleTest that lies beside CTest."""
    prefix = tool("ctest").parents[1]
    return [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgtest_main", "-lgtest"]


@pytest.fixture(scope="session")
def rig_driver(tmp_path_factory):
    if reason := host.obstacle():
        give_up = pytest.fail if os.environ.get("ROCM_CI_REQUIRE_TOOLS") else pytest.skip
        give_up(f"The rig cannot run: {reason}")
    return host.build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def rig6(rig_driver, tmp_path, project):
    """Makes the test's one host, on which AMD's real runtime runs; see `Rig` for the arguments."""
    return partial(host.Rig, rig_driver, tmp_path / "host", project)


@pytest.fixture
def rig7(rig_driver, tmp_path, project):
    """The same with ROCm 7 and hipcc, for tests marked `full`. It may skip even where tools are required."""
    if reason := rocm7.obstacle(rocm7.VENV):
        pytest.skip(f"ROCm 7 cannot run: {reason}")
    return partial(host.Rocm7Rig, rig_driver, tmp_path / "host", project)


@pytest.fixture(params=["rig6", pytest.param("rig7", marks=pytest.mark.full)])
def rig(request):
    """Runs the test on each runtime."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def in_empty_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".github").mkdir()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")
