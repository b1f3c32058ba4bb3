"""While a GPU resets, the driver refuses every open, or keeps it waiting."""

import errno
import subprocess
import time
from contextlib import closing

import pytest

from rocm_ci.errors import UnsoundError
from rocm_ci.gpus import sysroot
from rocm_ci.gpus.leases import plan_leases
from rocm_ci.gpus.sysroot import Folder
from rocm_ci.gpus.topology import discover
from rocm_ci.plan import Stage
from support.hosts import write_host


@pytest.fixture
def host_that(tmp_path, monkeypatch):
    def discovered(on_open):
        monkeypatch.setattr(Folder, "try_device", lambda _, path: path == sysroot.DEVICE and on_open())
        return discover({"ROCM_CI_SYSROOT": str(write_host("4xmi300x", tmp_path / "host"))})

    return discovered


def refuse():
    raise OSError(errno.EINVAL, "Invalid argument")


def test_discovery_waits_for_a_reset_to_end(host_that):
    ends = time.monotonic() + 0.5
    assert len(host_that(lambda: time.monotonic() < ends and refuse()).gpus) == 4


@pytest.mark.parametrize("on_open", [refuse, lambda: time.sleep(600)])
def test_a_driver_that_stays_locked_is_no_host_without_gpus(host_that, monkeypatch, on_open):
    monkeypatch.setattr(sysroot, "RESET_SECONDS", 0.1)
    host = host_that(on_open)
    with pytest.raises(UnsoundError, match="stayed locked") as refusal:
        plan_leases(host, Stage("unit"), (), require_gpus=False)
    assert "--device" not in str(refusal.value)
    assert plan_leases(host, Stage("cpu", gpus=0), (), require_gpus=False)[0].fenced


def test_the_watch_sees_a_short_lived_process_open_kfd(tmp_path):
    kfd = write_host("4xmi300x", tmp_path) / "dev/kfd"
    with closing(sysroot.KfdWatch(Folder(tmp_path))) as watch:
        subprocess.run(["test", "-e", kfd], check=True)
        assert watch.opened() is False
        subprocess.run(["cat", kfd], check=True)
        assert (watch.opened(), watch.opened()) == (True, False)
    kfd.unlink()
    assert sysroot.KfdWatch(Folder(tmp_path)).opened() is None
