"""Finding the mode's Python, and the environment that is made from it."""

import functools
import http.server
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

from support.builds import OUR_VERSION, configure, write_program, write_wheel

TELL = {"tell": "python -c 'import sys; print(sys.version.split()[0], sys.base_prefix)' > told"}
BASE_PYTHON = Path(sys.base_prefix, "bin", f"python{OUR_VERSION}")


@pytest.fixture
def bare_path(tmp_path):
    """A PATH with no Python on it."""
    folder = tmp_path / "bare"
    folder.mkdir()
    for name in ("bash", "sh", "env", "cat"):
        (folder / name).symlink_to(shutil.which(name))
    return str(folder)


@pytest.fixture
def other_python(tool):
    """A version that is not the one which runs the tool."""
    version = "3.13" if OUR_VERSION == "3.12" else "3.12"
    return version, tool(f"python{version}").resolve()


@pytest.fixture
def image(tmp_path):
    """An image whose Python is a venv with no pip, and with a package that has a command."""
    prefix = tmp_path / "opt venv"
    subprocess.run([BASE_PYTHON, "-m", "venv", "--without-pip", prefix], check=True)
    [packages] = prefix.glob("lib/*/site-packages")
    (packages / "torch.py").write_text("ORIGIN = 'image'\ndef run():\n    import sys; print(sys.prefix)\n")
    (packages / "torch-2.9.dist-info").mkdir()
    (packages / "torch-2.9.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: torch\nVersion: 2.9\n"
    )
    (packages / "torch-2.9.dist-info/entry_points.txt").write_text(
        "[console_scripts]\ntorchrun = torch:run\n"
    )
    return prefix


def with_our_pip(image):
    """Saves the seconds that ensurepip takes."""
    [packages] = image.glob("lib/*/site-packages")
    (packages / "pip").symlink_to(Path(pytest.importorskip("pip").__file__).parent)
    return image


def test_the_environment_sees_the_packages_of_an_image_that_is_a_venv(project, image, bare_path):
    with_our_pip(image)
    write_wheel(project.path, "mine")
    check = 'python -c \'import torch, mine\' && test "$(torchrun)" = "$VIRTUAL_ENV"'
    configure(project, {"check": check}, install="pip install --no-index *.whl")
    run = project.cli("run", env={"PATH": f"{image / 'bin'}:{bare_path}"})
    assert (run.code, run.outcomes) == (0, {"check": "passed"}), run
    assert f"Python {platform.python_version()}, mine 1.0, torch 2.9" in run.stdout
    assert not list(image.rglob("mine*")), "the image must stay as it was"


@pytest.mark.full
def test_a_python_without_pip_or_ensurepip_still_gets_pip(project, image, tmp_path, bare_path):
    # What Debian's python3 does without python3-venv, whatever the flags.
    [packages] = image.glob("lib/*/site-packages")
    (packages / "no-ensurepip.pth").write_text("import sys; sys.modules['ensurepip'] = None\n")
    write_wheel(project.path, "mine")
    check = "python -c 'import mine' && ! python -m ensurepip --version"
    configure(project, {"check": check}, install="pip install --no-index *.whl")
    run = project.cli("run", env={"PATH": f"{image / 'bin'}:{bare_path}"})
    assert run.code == 0, run


@pytest.mark.full
def test_an_editable_install_wins_over_the_images_copy(project, image):
    """pip downloads setuptools for this."""
    project.write(
        {"pyproject.toml": "[project]\nname='torch'\nversion='2.9'", "torch/__init__.py": "ORIGIN = 'here'"}
    )
    check = "cd / && python -c 'import torch; assert torch.ORIGIN == \"here\"'"
    configure(project, {"check": check}, install="pip install -e .")
    run = project.cli("run", env={"PATH": f"{image / 'bin'}:{os.environ['PATH']}"})
    assert run.code == 0, run


def test_a_project_without_pytest_is_told_so(project, image, bare_path):
    configure(project, {"unit": {"pytest": "tests"}})
    run = project.cli("run", env={"PATH": f"{with_our_pip(image) / 'bin'}:{bare_path}"})
    assert run.code == 3
    assert "pytest is not installed" in run.red_problems[0] and "install:" in run.red_problems[0]


def test_the_tools_own_packages_are_not_the_projects(project, bare_path):
    configure(
        project, {"check": "python -c 'import importlib.util as u; assert not u.find_spec(\"rocm_ci\")'"}
    )
    assert project.cli("run", env={"PATH": bare_path}).code == 0


@pytest.mark.full
def test_the_tools_private_environment_is_passed_over_even_on_path(project, image, bare_path):
    (image / "rocm-ci-private").touch()
    configure(project, {"check": "python -c 'import importlib.util as u; assert not u.find_spec(\"torch\")'"})
    assert project.cli("run", env={"PATH": f"{image / 'bin'}:{bare_path}"}).code == 0


@pytest.mark.parametrize(
    "place",
    [
        "path",
        pytest.param("manylinux", marks=pytest.mark.full),
        pytest.param("conda", marks=pytest.mark.full),
    ],
)
def test_a_python_is_found_in_the_image(project, other_python, tmp_path, bare_path, place):
    version, python = other_python
    tag = f"cp{version.replace('.', '')}"
    link = {
        "path": Path(bare_path, f"python{version}"),
        "manylinux": tmp_path / f"root/opt/python/{tag}-{tag}/bin/python",
        "conda": tmp_path / f"root/opt/conda/envs/tests/bin/python{version}",
    }[place]
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(python)
    (tmp_path / "root").mkdir(exist_ok=True)
    # As a pyenv shim does for a version that is not switched on.
    write_program(Path(bare_path, "python3"), "#!/bin/sh\nexit 127\n")
    configure(project, TELL, {"python": version})
    run = project.cli("run", env={"PATH": bare_path, "ROCM_CI_SYSROOT": tmp_path / "root", "UV_OFFLINE": 1})
    assert run.code == 0, run
    assert (project.path / "told").read_text().startswith(f"{version}.")


def test_a_missing_python_is_an_error_and_never_another_version(project, bare_path):
    Path(bare_path, "python3.8").symlink_to(BASE_PYTHON)  # Its name lies.
    configure(project, TELL, {"python": "3.8"})
    run = project.cli("run", env={"PATH": bare_path, "UV_OFFLINE": 1, "HOME": project.path})
    assert (run.code, run.outcomes) == (3, {"tell": "not-run"})
    assert "Python 3.8 is not on PATH" in run.red_problems[0]
    assert platform.python_version() in run.red_problems[0]


def test_python_flag_is_used_as_it_is(project, other_python):
    version, python = other_python
    configure(project, {"tell": "python -c 'import sys; print(sys.executable)' > told"})
    run = project.cli("run", "--python", python)
    assert run.code == 0, run
    assert (project.path / "told").read_text().strip() == str(python)
    assert f"in place of the mode's {OUR_VERSION}" in run.stdout and f"Python {version}." in run.stdout


def test_a_python_flag_that_does_not_run_is_named(project):
    run = configure(project, TELL).cli("run", "--python", "./nowhere/python")
    assert run.code in (2, 3) and "nowhere/python" in run.stdout + run.stderr


@pytest.mark.full
def test_uv_downloads_a_missing_python_from_a_mirror(project, other_python, tmp_path, bare_path):
    version, python = other_python
    full = subprocess.check_output([python, "-V"], text=True).split()[1]
    (tmp_path / "mirror/1").mkdir(parents=True)
    with tarfile.open(tmp_path / "mirror/1/python.tar.gz", "w:gz", compresslevel=1) as archive:
        for part in ("bin", "lib"):
            archive.add(python.parents[1] / part, f"python/{part}")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        release = {
            **dict(zip(("major", "minor", "patch"), map(int, full.split(".")), strict=True)),
            "name": "cpython",
            "os": "linux",
            "libc": "gnu",
            "prerelease": "",
            "variant": None,
            "arch": {"family": platform.machine(), "variant": None},
            "url": f"http://127.0.0.1:{server.server_port}/1/python.tar.gz",
        }
        releases = tmp_path / "releases.json"
        releases.write_text(json.dumps({f"cpython-{full}-linux-{platform.machine()}-gnu": release}))
        home = tmp_path / "home"
        home.mkdir()
        env = {"PATH": bare_path, "HOME": home, "UV_PYTHON_DOWNLOADS_JSON_URL": releases, "NO_PROXY": "*"}
        env["GITHUB_ACTIONS"] = "true"  # A local run keeps its environment, for --no-build.
        run = configure(project, TELL, {"python": version}).cli("run", env=env)
        server.shutdown()
    assert run.code == 0, run
    told_version, prefix = (project.path / "told").read_text().split()
    assert told_version == full and f"cpython-{full}" in prefix
    assert not Path(prefix).exists() and not list(home.iterdir()), "nothing may stay on the runner"
