"""Small configs, wheels and Bazel workspaces for the tests of builds and stages."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

from support.project import ROOT

CONFIG = ".github/rocm-ci.yml"
FOUR_GPUS = {"ROCM_CI_SYSROOT": "4xmi300x"}
OUR_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def configure(project, stages, mode=None, **keys):
    """One mode, `plain` unless it has a sanitizer. A stage given as text is a command."""
    mode = {"python": OUR_VERSION, **(mode or {})}
    config = {
        "modes": {"asan" if "sanitizer" in mode else "plain": mode},
        "stages": {
            name: {"run": stage} if isinstance(stage, str) else stage for name, stage in stages.items()
        },
        **{name.replace("_", "-"): value for name, value in keys.items()},
    }
    return project.write({CONFIG: json.dumps(config, indent=1)})


def as_if_slow(folder, monkeypatch):
    """Makes runs give their advice on speed, though it would save only seconds."""
    (folder / "slow").mkdir()
    (folder / "slow/sitecustomize.py").write_text("from rocm_ci import words\nwords.WORTH_ADVICE = 0\n")
    monkeypatch.setenv("PYTHONPATH", str(folder / "slow"), prepend=":")


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def write_wheel(folder, name, tag="py3-none-any", origin="", version="1.0"):
    """Its one module, named as the package is, holds ORIGIN."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"ORIGIN = {origin or tag!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)


def copy_example(name, project):
    leftovers = shutil.ignore_patterns("rocm-ci-results", "dist", "__pycache__", ".pytest_cache", "*.so")
    shutil.copytree(ROOT / "examples" / name, project.path, dirs_exist_ok=True, ignore=leftovers)
    return project


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def bazel_environment(tool, folder):
    """Puts on PATH a `bazel` that works offline and writes under `folder`. It needs conda-forge's build."""
    real = tool("bazel-real").resolve()
    prefix = real.parents[1]
    command = [
        str(real),
        f"--output_user_root={prefix / 'share/bazel'}",  # Elsewhere, its helpers miss their libraries.
        f"--output_base={folder / 'output'}",
        "--nohome_rc",
        f"--bazelrc={folder / 'bazelrc'}",
        "--host_jvm_args=-XX:TieredStopAtLevel=1",
    ]
    write_program(folder / "bin/bazel", f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    # The sandbox hides /tmp, and with it a Bazel that is installed there.
    (folder / "bazelrc").write_text("build --noincompatible_sandbox_hermetic_tmp\n")
    path = os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])
    return {"PATH": path, "JAVA_HOME": prefix / "lib/jvm", **FOUR_GPUS}


def bazel_workspace(project, tests, more=""):
    """`tests` maps a target's name to its script, or to all its attributes."""
    attributes = {name: {"script": test} if isinstance(test, str) else test for name, test in tests.items()}
    rules = [
        f"script_test(name = {name!r}, {', '.join(f'{key} = {value!r}' for key, value in values.items())})"
        for name, values in attributes.items()
    ]
    return project.write(
        {
            "WORKSPACE": "",
            ".bazelrc": "common --noenable_bzlmod\n",
            "defs.bzl": (ROOT / "examples/bazel-matrix/plugin/defs.bzl").read_text(),
            "BUILD.bazel": "\n".join(['load(":defs.bzl", "script_test")', more, *rules]),
        }
    )
