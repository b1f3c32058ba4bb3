"""The shipped hosts as folders, for tests that change or damage one."""

from rocm_ci.gpus.sysroot import host_files


def write_host(name, folder):
    """Writes a shipped host as a folder for `ROCM_CI_SYSROOT`, and returns the folder."""
    for path, text in host_files(name).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


# The driver refuses for as long as the file `locked` is dated in the future.
_DRIVER = """
import os, time

def is_locked():
    return os.path.exists("{lock}") and os.path.getmtime("{lock}") > time.time()

def lock(seconds):
    open("{lock}", "w").close()
    os.utime("{lock}", (time.time() + seconds,) * 2)

def refusing(path, *args, real=os.open, **more):
    if str(path).endswith("dev/kfd") and is_locked():
        raise OSError(22, "Invalid argument")
    return real(path, *args, **more)

os.open = refusing
"""


def lockable_host(project, folder):
    """The variables of a host with one GPU, whose driver `sitecustomize.lock` locks, as does `./lock`."""
    project.write({"driver/sitecustomize.py": _DRIVER.format(lock=folder / "locked")})
    project.write({"lock": f"#!/bin/sh\ntouch -d '3 seconds' {folder / 'locked'}\n"})
    (project.path / "lock").chmod(0o755)
    return {
        "ROCM_CI_SYSROOT": write_host("4xmi300x", folder / "host"),
        "PYTHONPATH": project.path / "driver",
        "ROCR_VISIBLE_DEVICES": 0,
    }
