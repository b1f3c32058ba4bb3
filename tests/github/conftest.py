from functools import partial

import pytest

from rocm_ci.github.api import Api
from support.act import Caller, make_bundle
from support.fake_github import REPOSITORY, TOKEN, FakeGitHub
from support.steps import COMMIT, HEAD, Run, without_our_variables


@pytest.fixture
def github(tmp_path, monkeypatch):
    server = FakeGitHub(tmp_path / "store")
    monkeypatch.setenv("GITHUB_API_URL", server.url)
    yield server
    server.close()


@pytest.fixture
def waits():
    return []


@pytest.fixture
def api(github, waits):
    return Api(REPOSITORY, TOKEN, sleep=waits.append)


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("bundle"))


@pytest.fixture
def caller(tmp_path, tool, github, bundle):
    return Caller(tmp_path, tool("act"), github, bundle)


@pytest.fixture
def new_run(project, github, monkeypatch, capsys):
    """On a project with two modes of one stage, unless the test writes another config."""
    without_our_variables(monkeypatch)
    monkeypatch.setattr("rocm_ci.github.api.WRITE_SPACING", 0)
    project.write({".github/rocm-ci.yml": "modes: {a: {}, b: {}}\nstages: {unit: {pytest: tests}}\n"})
    github.add_pull(7, HEAD)
    github.parents[COMMIT] = ["b" * 40, HEAD]
    return partial(Run, project, github, monkeypatch, capsys)
