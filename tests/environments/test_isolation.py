"""What an isolated build sees of the image, and what is said when a package is out of a mode's sight."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.builds import OUR_VERSION, configure, write_wheel

BASE_PYTHON = Path(sys.base_prefix, "bin", f"python{OUR_VERSION}")
PYPROJECT = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
BACKEND = """
    import importlib.util, os, shutil, subprocess, sys

    def build_wheel(folder, config_settings=None, metadata_directory=None):
        child = subprocess.run([sys.executable, "-c", "import only_here"]).returncode == 0
        seen = [bool(importlib.util.find_spec("only_here")), child, hasattr(sys, "image_hook")]
        tool = subprocess.check_output("image-tool", text=True).strip()
        with open(os.environ["SEEN"], "a") as file:
            print(*seen, tool, file=file)
        return os.path.basename(shutil.copy("ready/mine-1.0-py3-none-any.whl", folder))
"""
HIDDEN, VISIBLE = "False False False works", "True True True works"
PIP_WHEEL = "pip wheel --no-index --no-deps -w dist ."


def make_image(python, prefix):
    """A venv with a package, its command, and a .pth file that runs code, as setuptools has."""
    subprocess.run([python, "-m", "venv", "--without-pip", prefix], check=True)
    [packages] = prefix.glob("lib/*/site-packages")
    (packages / "only_here.py").write_text("def run(): print('works')\n")
    (packages / "hook.pth").write_text("import sys; sys.image_hook = True\n")
    info = packages / "only_here-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: only-here\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[console_scripts]\nimage-tool = only_here:run\n")
    return packages


def first_on_path(prefix):
    return f"{prefix / 'bin'}:{os.environ['PATH']}"


@pytest.fixture
def image(tmp_path):
    packages = make_image(BASE_PYTHON, tmp_path / "image")
    (packages / "pip").symlink_to(Path(pytest.importorskip("pip").__file__).parent)
    return tmp_path / "image"


def seen_by(project, image, *commands, **keys):
    write_wheel(project.path / "ready", "mine")
    project.write({"pyproject.toml": PYPROJECT, "backend.py": BACKEND})
    stages = {"tests": "python -c 'import only_here' && python -I -c 'import only_here'"}
    configure(project, stages, install="\n".join(commands), **keys)
    run = project.cli("run", env={"PATH": first_on_path(image), "SEEN": project.path / "seen"})
    assert run.code == 0, run
    return (project.path / "seen").read_text().splitlines()


@pytest.mark.full
def test_only_a_build_without_isolation_sees_the_image(project, image, tool):
    uv = f"{tool('uv')} --offline --no-cache"
    commands = PIP_WHEEL, f"{PIP_WHEEL} --no-build-isolation", f"{uv} build --wheel", f"{uv} pip install ."
    assert seen_by(project, image, *commands) == [HIDDEN, VISIBLE, HIDDEN, HIDDEN]


@pytest.mark.full
def test_every_isolation_of_the_newest_pip_and_of_build_hides_the_image(project, image):
    features = ("venv-isolation", "inprocess-build-deps")
    commands = [PIP_WHEEL, *(f"{PIP_WHEEL} --use-feature={name}" for name in features), "python -m build -w"]
    assert seen_by(project, image, *commands, setup="pip install -U pip build") == [HIDDEN] * 4


@pytest.mark.full
def test_the_declared_setuptools_wins_over_the_images_old_one(project, image):
    old = [image / "bin/python", "-m", "pip", "install", "-q", "setuptools==68.1.2"]
    subprocess.run(old, check=True)
    pyproject = """
        [build-system]
        requires = ["setuptools>=77"]
        build-backend = "setuptools.build_meta"
        [project]
        name = "mine"
        version = "1"
        license = "MIT"
    """
    check = "python -c 'import mine, setuptools; assert setuptools.__version__ == \"68.1.2\"'"
    configure(project, {"check": f"cd / && {check}"}, install="pip install .")
    project.write({"pyproject.toml": pyproject, "mine.py": ""})
    run = project.cli("run", env={"PATH": first_on_path(image)})
    assert run.code == 0, run


@pytest.mark.full
def test_a_process_that_refuses_the_users_packages_does_not_get_them(project, tmp_path):
    folder = tmp_path / f"user/lib/python{OUR_VERSION}/site-packages"
    folder.mkdir(parents=True)
    (folder / "users.py").touch()
    check = "python -c 'import users' && ! PYTHONNOUSERSITE=1 python -c 'import users'"
    env = {"PATH": first_on_path(Path(sys.base_prefix)), "PYTHONUSERBASE": tmp_path / "user"}
    run = configure(project, {"check": check}).cli("run", env=env)
    assert run.code == 0, run


@pytest.mark.full
def test_a_build_that_needs_an_undeclared_package_of_the_image_is_told_the_cure(project, image):
    configure(project, {"unit": "true"}, install=PIP_WHEEL)
    project.write({"pyproject.toml": PYPROJECT, "backend.py": "def build_wheel(*_, **__): import only_here"})
    run = project.cli("run", env={"PATH": first_on_path(image)})
    assert "has only_here, but an isolated build" in run.red_problems[0], run
    assert "--no-build-isolation" in run.red_problems[0]


@pytest.fixture
def two_pythons(tmp_path, tool):
    """The image's packages are for another version than the mode's. Gives that version, and PATH."""
    version = "3.13" if OUR_VERSION == "3.12" else "3.12"
    packages = make_image(tool(f"python{version}").resolve(), tmp_path / "other")
    (packages / "pytest.py").touch()
    return version, f"{tmp_path / 'other/bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("install", "name"),
    [
        ("python -c 'import only_here.part'", "only_here"),
        pytest.param("pip install --no-index only-here", "only-here", marks=pytest.mark.full),
        pytest.param("uv pip install --no-cache --no-index only-here", "only-here", marks=pytest.mark.full),
    ],
)
def test_a_failed_install_names_the_python_that_has_the_package(project, two_pythons, install, name):
    version, path = two_pythons
    run = configure(project, {"unit": "true"}, install=install).cli("run", env={"PATH": path})
    assert run.code == 3
    assert f"The image has {name} for Python {version} " in run.red_problems[0]
    assert f'`python: "{version}"`, or install {name} for {OUR_VERSION}' in run.red_problems[0]


@pytest.mark.full
def test_tests_that_cannot_import_a_package_get_the_cure(project, two_pythons):
    version, path = two_pythons
    tests = """
        import pytest
        def test_needs(): pytest.importorskip("only_here")
        def test_typo(): pytest.importorskip("nowhere_at_all")
        def test_pure(): pass
    """
    configure(project, {"unit": {"pytest": "test_a.py", "workers": 1}}).write({"test_a.py": tests})
    run = project.cli("run", env={"PATH": path})
    [notice] = [each["message"] for each in run.results["notices"] if "could not import" in each["message"]]
    assert f"The image has only_here for Python {version} " in notice


@pytest.mark.full
def test_a_failed_command_and_a_missing_pytest_get_the_cure(project, two_pythons, image):
    version, _ = two_pythons
    env = {"PATH": f"{image / 'bin'}:{image.parent / 'other/bin'}:/usr/bin:/bin"}
    run = configure(project, {"unit": {"pytest": "tests"}}).cli("run", env=env)
    assert f"The image has pytest for Python {version} " in run.red_problems[0]
    run = configure(project, {"unit": "python -c 'import pytest'"}).cli("run", env=env)
    assert f"The image has pytest for Python {version} " in str(run.results["notices"])
