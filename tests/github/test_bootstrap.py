import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import bootstrap
from support.bare_python import copy_without_pip, download_wheels
from support.fake_github import Answer, Server
from support.project import ROOT

PINNED = (ROOT / "scripts/requirements.txt").read_text()


def test_the_pinned_list_covers_pyproject_and_what_that_needs():
    pins = {canonicalize_name(name): version for name, version in re.findall(r"^(\S+)==(\S+)", PINNED, re.M)}
    declared = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    direct = [Requirement(text) for text in re.findall(r'"(.+)"', declared[1])]
    assert len(direct) >= 3
    for needed in direct:
        assert pins[canonicalize_name(needed.name)] in needed.specifier
    for name in pins.keys() - {"pip", "uv"}:  # Those two bring their own.
        for needed in map(Requirement, requires(name) or []):
            if not needed.marker or needed.marker.evaluate({"extra": "", "python_version": "3.10"}):
                assert canonicalize_name(needed.name) in pins


def test_every_pin_has_a_hash_and_no_index_is_named():
    entries = [line for line in PINNED.replace("\\\n", "").splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w-]+==\S+( +--hash=sha256:[0-9a-f]{64})+", entry) for entry in entries)


def run_setup(folder, python=sys.executable, scripts=ROOT / "scripts", user=None, **variables):
    """Returns the finished process, and what it added to the job's environment."""
    (folder / "temp dir").mkdir(exist_ok=True)
    (folder / "event").write_text("{}")
    (folder / "env").write_text("")
    if user:
        for path in (folder, folder / "temp dir", folder / "env"):
            os.chown(path, user, user)
    environment = {
        "PATH": os.defpath,
        "HOME": folder,
        "RUNNER_TEMP": folder / "temp dir",
        "GITHUB_ENV": folder / "env",
        "GITHUB_OUTPUT": folder / "output",
        "GITHUB_EVENT_PATH": folder / "event",
        **{
            f"GITHUB_{name}": "1"
            for name in ("EVENT_NAME", "REPOSITORY", "SHA", "RUN_ID", "RUN_ATTEMPT", "WORKSPACE")
        },
        **variables,
    }
    command = [python, "-I", scripts / "bootstrap.py", "setup"]
    done = subprocess.run(command, env=environment, cwd=folder, user=user, capture_output=True, text=True)
    return done, dict(line.split("=", 1) for line in (folder / "env").read_text().splitlines())


def test_sets_up_once_for_a_job_and_afresh_for_the_next(tmp_path):
    (tmp_path / "yaml.py").write_text("raise SystemExit('the project shadows a module of the tool')")
    common = {"ROCM_CI_TOOL_PYTHON": sys.executable, "PYTHONPATH": tmp_path}
    done, added = run_setup(tmp_path, **common)
    assert (done.returncode, list(added)) == (0, ["ROCM_CI_JOB_HOME"]), done
    command = Path(added["ROCM_CI_JOB_HOME"], "rocm-ci")
    assert f"\n{command}\n" in (tmp_path / "output").read_text()
    subprocess.run([command, "plan"], cwd=tmp_path, env={"PYTHONPATH": tmp_path}, check=True)
    assert run_setup(tmp_path, **common, **added)[1] == {}
    assert run_setup(tmp_path, **common)[1] not in ({}, added)


def test_nothing_is_written_under_the_actions_folder(tmp_path):
    scripts = shutil.copytree(
        ROOT / "scripts", tmp_path / "scripts", ignore=shutil.ignore_patterns("__pycache__")
    )
    before = set(scripts.rglob("*"))
    _, added = run_setup(tmp_path, scripts=scripts, ROCM_CI_TOOL_PYTHON=sys.executable)
    (tmp_path / "test_a.py").write_text("def test_a(): pass")
    command = [Path(added["ROCM_CI_JOB_HOME"], "rocm-ci"), "test", "--workers", "1", "--", "test_a.py"]
    subprocess.run(command, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, check=True)
    assert set(scripts.rglob("*")) == before


def test_a_failed_install_says_so_and_leaves_nothing(tmp_path):
    done, added = run_setup(tmp_path, PIP_NO_INDEX="1", PIP_CONFIG_FILE=os.devnull)
    assert done.returncode == 3 and "::error::rocm-ci could not be set up: pip could not" in done.stdout
    assert (added, list((tmp_path / "temp dir").iterdir())) == ({}, [])


@pytest.fixture
def index(monkeypatch):
    """A package index on loopback, for a Python without pip. Its wheel is not the pinned one."""

    def respond(method, path, headers, body):
        if path == "/simple/pip/":
            return Answer(200, f'<a href="../../files/{bootstrap.PIP_WHEEL}#sha256=0">pip</a>'.encode())
        return Answer(200, b"a wheel") if path == f"/files/{bootstrap.PIP_WHEEL}" else Answer(404)

    server = Server(respond)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr(bootstrap, "PIP_URL", f"{server.url}/nowhere")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple")
    yield server
    server.close()


def test_pip_must_have_its_pinned_hash(index, tmp_path, monkeypatch):
    with pytest.raises(bootstrap.SetupError, match="pinned hash"):
        bootstrap.find_pip(tmp_path)
    monkeypatch.setattr(bootstrap, "PIP_SHA256", hashlib.sha256(b"a wheel").hexdigest())
    assert bootstrap.find_pip(tmp_path).parent.read_bytes() == b"a wheel"


def test_with_no_index_named_pip_comes_from_its_fixed_address(index, monkeypatch):
    monkeypatch.delenv("PIP_INDEX_URL")
    with pytest.raises(bootstrap.SetupError, match="Add pip to the image"):
        bootstrap.fetch_pip()
    monkeypatch.setattr(bootstrap, "PIP_URL", f"{index.url}/files/{bootstrap.PIP_WHEEL}")
    assert bootstrap.fetch_pip() == b"a wheel"


def test_an_old_python3_hands_over_to_a_newer_one(tool, tmp_path, monkeypatch):
    (tmp_path / "python3.10").symlink_to(tool("python3.10"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "execv", lambda python, argv: sys.exit(python))
    with pytest.raises(SystemExit, match=r"python3\.10$"):
        bootstrap.switch_to_newer_python()


@pytest.mark.full
@pytest.mark.parametrize("user", [None, 65534], ids=["as it is", "not root"])
def test_the_real_bootstrap_with_only_python_3_10_and_no_ensurepip(tool, user):
    if user and os.geteuid() != 0:
        pytest.skip("the other case is not root either")
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users.
        folder = Path(name)
        python = copy_without_pip(tool("python3.10"), folder / "python")
        wheels = download_wheels(tool("python3.10"), folder / "wheels")
        scripts = shutil.copytree(ROOT / "scripts", folder / "scripts")
        before = {path for path in (folder / "python").rglob("*") if "__pycache__" not in path.parts}
        assert subprocess.run([python, "-I", "-m", "ensurepip", "--version"]).returncode == 1
        variables = {
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": wheels,
            "PIP_USER": "1",
            "PIP_TARGET": folder / "python",
        }
        done, added = run_setup(folder, python, scripts, user, **variables)
        assert done.returncode == 0, done
        home = Path(added["ROCM_CI_JOB_HOME"])
        subprocess.run([home / "rocm-ci", "plan"], cwd=folder, user=user, check=True)
        subprocess.run([home / "tool/bin/python", "-m", "pip", "check"], check=True)
        assert (home / "tool/bin/py-spy").exists()
        assert {path for path in (folder / "python").rglob("*") if "__pycache__" not in path.parts} == before

        next(wheels.glob("idna-*")).open("ab").write(b"changed")
        done, _ = run_setup(folder, python, scripts, user, **variables)
        assert done.returncode == 3 and "DO NOT MATCH THE HASHES" in done.stderr
