"""No mode gets another's binaries, from a cache or from the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rocm_ci.environments.caches import Caches, recompile
from support.builds import CONFIG, configure

EXTENSION = {
    "dep/setup.py": """
        from setuptools import Extension, setup
        setup(name="native", version="1", ext_modules=[Extension("native", ["native.c"])])
    """,
    "dep/pyproject.toml": "[build-system]\nrequires = ['setuptools']\n",
    "dep/native.c": """
        #include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", 0, -1, 0};
        PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
    """,
}


def places(env, mode="a", sanitized=False):
    return Caches(mode, sanitized, Path("/no/venv")).variables({"HOME": "/h", **env})


@pytest.mark.full
@pytest.mark.parametrize(
    "install",
    [
        "pip install --find-links dep/dist native==1",
        "uv pip install --no-config dep/dist/native-1.tar.gz",
        "pip install ./dep",
    ],
)
def test_a_plain_mode_after_a_sanitized_one_gets_its_own_binary(project, tmp_path, install):
    config = {
        "modes": ["main", "asan"],
        "install": install,
        "stages": {"a": {"run": "python -c 'import native'"}},
    }
    project.write({**EXTENSION, CONFIG: json.dumps(config)})
    subprocess.run([sys.executable, "setup.py", "-q", "sdist"], cwd=project.path / "dep", check=True)
    for mode in ("asan", "main", "asan"):
        run = project.cli("run", "--mode", mode, env={"XDG_CACHE_HOME": tmp_path / "cache"})
        assert run.code == 0, run


def test_pip_and_uv_use_a_subfolder_of_the_place_that_their_settings_name(project, tmp_path):
    tell = "pip cache dir; uv cache dir"
    setup = "export PIP_CONFIG_FILE=$PWD/pip.conf"
    configure(project, {"tell": f"({tell}) > told"}, setup=setup, install="echo $PIP_CACHE_DIR > built")
    project.write(
        {"pip.conf": f"[global]\ncache-dir = {tmp_path}/p", "uv.toml": f"cache-dir = '{tmp_path}/u'"}
    )
    run = project.cli("run", env={"PIP_CACHE_DIR": ""})
    assert run.code == 0, run
    expected = [f"{tmp_path}/p/rocm-ci-mode-plain", f"{tmp_path}/u/rocm-ci-mode-plain"]
    assert (project.path / "told").read_text().split() == expected
    assert (project.path / "built").read_text().split() == expected[:1]


def test_modes_share_no_place():
    env = {"XDG_CACHE_HOME": "/x"}
    first, second, sanitized = places(env), places(env, "b"), places(env, sanitized=True)
    assert first["TORCH_EXTENSIONS_DIR"] == "/x/torch_extensions/rocm-ci-mode-a"
    assert first["TRITON_CACHE_DIR"] == "/h/.triton/cache/rocm-ci-mode-a"
    every = [*first.values(), *second.values(), *sanitized.values()]
    assert len(set(every)) == len(every)
    assert places(env | first) == {}


def test_objects_of_an_earlier_build_are_compiled_again(tmp_path):
    settings = tmp_path / "setuptools.cfg"
    assert recompile(tmp_path, {}, settings) == {}
    (tmp_path / "build/temp.linux").mkdir(parents=True)
    assert recompile(tmp_path, {}, settings) == {"DIST_EXTRA_CONFIG": str(settings)}
    assert "force = 1" in settings.read_text()


def test_a_cache_that_is_off_stays_off():
    assert not {"PIP_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"} & set(places({"PIP_NO_CACHE_DIR": "1"}))


def test_a_place_from_the_image_is_divided_and_one_from_the_config_is_kept(monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "gs://bucket/")
    env = {"JAX_COMPILATION_CACHE_DIR": "gs://bucket/", "TRITON_CACHE_DIR": "/t", "PIP_CACHE_DIR": "/p"}
    moved = env | places(env)
    assert [moved[name] for name in env] == ["gs://bucket/rocm-ci-mode-a", "/t", "/p/rocm-ci-mode-a"]
    assert places(env, sanitized=True)["TRITON_CACHE_DIR"] == "/t/rocm-ci-sanitized-a"
    assert "TRITON_CACHE_DIR" not in places({"TRITON_CACHE_DIR": "/t/a"}, sanitized=True)


def test_without_a_mode_no_cache_moves(project):
    project.write({"test_a.py": "import os\ndef test_a(): assert 'rocm-ci-mode' not in str(os.environ)"})
    assert project.cli("test", "test_a.py").code == 0


@pytest.mark.full
def test_a_cmake_folder_with_another_modes_flags_is_named(project, tool):
    build = f"{tool('cmake')} -B build"
    project.write({"CMakeLists.txt": "cmake_minimum_required(VERSION 3.10)\nproject(a C)"})
    configure(project, {"unit": "true"}, {"sanitizer": "address"}, build=build).cli("run")
    run = configure(project, {"unit": "true"}, build=build).cli("run")
    assert "CMake configured build with AddressSanitizer" in run.results["notices"][0]["message"]
