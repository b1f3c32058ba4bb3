import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def oldest_ctest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cmake")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-t", folder, "cmake==3.22.*"], check=True)
    return folder / "cmake/data/bin/ctest"


@pytest.fixture(params=["installed", pytest.param("oldest", marks=pytest.mark.full)])
def ctest_on_path(request, tool, monkeypatch):
    ctest = request.getfixturevalue("oldest_ctest") if request.param == "oldest" else tool("ctest")
    monkeypatch.setenv("PATH", str(ctest.parent), prepend=os.pathsep)
