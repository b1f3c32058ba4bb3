"""A Docker daemon of our own, in private network and mount namespaces, and a tiny image for it."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.project import ROOT

UNPACKED = ROOT / ".tools/docker/root"
PROGRAMS = "bash sh git tail env cat ls rm mkdir chmod id uname sleep"


def _search_path():
    """Debian's packages are unpacked, not installed, so that no service starts."""
    if os.geteuid() != 0:
        pytest.skip("a private Docker daemon needs root")
    path = os.pathsep.join([f"{UNPACKED}/usr/sbin", f"{UNPACKED}/usr/bin", os.environ["PATH"]])
    if not shutil.which("dockerd", path=path):
        if not shutil.which("apt-get"):
            pytest.skip("dockerd is not installed")
        UNPACKED.mkdir(parents=True, exist_ok=True)
        script = "apt-get -qq update && apt-get -qq download docker.io containerd runc tini"
        script += ' && for deb in *.deb; do dpkg -x "$deb" root && rm "$deb"; done'
        subprocess.run(script, shell=True, cwd=UNPACKED.parent, check=True)
    return path


@contextmanager
def daemon(folder):
    """Yields a function that runs the `docker` command against it. Its socket is `folder/docker.sock`."""
    environment = {"PATH": _search_path(), "HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/docker.sock"}
    (folder / "daemon.json").write_text(json.dumps({"deprecated-key-path": str(folder / "key.json")}))
    cgroup = f"rocm-ci-test-{os.getpid()}"  # Relative, so that containers stay under our own memory limit.
    isolate = 'ip link set lo up && mount -t tmpfs t /run && mount -t tmpfs t /opt && exec "$@"'
    command = [
        *("unshare", "--net", "--mount", "sh", "-c", isolate, "sh", "dockerd"),
        *("--config-file", folder / "daemon.json", "--host", environment["DOCKER_HOST"]),
        *("--data-root", folder / "data", "--exec-root", "/run/d", "--pidfile", "/run/d.pid"),
        *(
            "--bridge=none",
            "--iptables=false",
            "--ip-forward=false",
            "--ip-masq=false",
            "--cgroup-parent",
            cgroup,
        ),
    ]

    def docker(*args, **options):
        return subprocess.run(["docker", *args], env=environment, capture_output=True, **options)

    with (
        (folder / "dockerd.log").open("w") as log,
        subprocess.Popen(command, env=environment, stderr=log) as process,
    ):
        try:
            while docker("version").returncode:
                assert process.poll() is None, (folder / "dockerd.log").read_text()
                time.sleep(0.2)
            yield docker
        finally:
            process.terminate()
            process.wait()
            shutil.rmtree(folder / "data", ignore_errors=True)
            for leftover in list(Path("/sys/fs/cgroup").rglob(cgroup)):
                with suppress(OSError):
                    leftover.rmdir()


def import_image(docker, root, name):
    """Adds a shell, git and their libraries from this machine to the folder `root`, and makes it an image."""
    programs = [shutil.which(program, path=os.defpath) for program in PROGRAMS.split()]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    libc = next(Path(path).parent for path in libraries if "/libc.so" in path)
    libraries += [
        path
        for stem in ("m", "dl", "rt", "util", "pthread", "gcc_s")
        for path in libc.glob(f"lib{stem}.so.*")
    ]
    for folder in ("tmp", "etc", "root", "usr/bin"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "bin").symlink_to("usr/bin")
    for path in {*programs, *map(str, libraries)}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\nvideo:x:44:\n")
    with subprocess.Popen(["tar", "-C", root, "-c", "."], stdout=subprocess.PIPE) as tar:
        docker(
            "import", "--change", "ENV PATH=/usr/local/bin:/usr/bin", "-", name, stdin=tar.stdout, check=True
        )
