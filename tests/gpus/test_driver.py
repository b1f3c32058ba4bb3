"""While a GPU resets, the driver refuses every open, or keeps it waiting."""

import errno
import subprocess
import sys
import time
from contextlib import closing

import pytest

from rocm_ci.errors import UnsoundError
from rocm_ci.gpus import sysroot
from rocm_ci.gpus.describe import memory_in_use
from rocm_ci.gpus.leases import plan_leases
from rocm_ci.gpus.sysroot import NODES, Folder
from rocm_ci.gpus.topology import discover
from rocm_ci.plan import Stage
from rocm_ci.runner.resets import reset_card
from support.builds import configure, write_program
from support.hosts import lockable_host, write_host
from support.suites import Suite


@pytest.fixture
def lockable(project, tmp_path):
    return lockable_host(project, tmp_path)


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


def test_our_own_look_at_the_driver_proves_no_use_and_hides_none(tmp_path):
    kfd, files = write_host("4xmi300x", tmp_path) / "dev/kfd", Folder(tmp_path)
    with closing(sysroot.KfdWatch(files)) as watch:
        assert not sysroot.is_resetting(files, watch) and watch.opened() is False
        subprocess.run(["cat", kfd], check=True)
        assert not sysroot.is_resetting(files, watch) and watch.opened() is True


@pytest.mark.parametrize("at_once", [False, True])
def test_our_own_look_hides_no_process_that_holds_the_driver(tmp_path, at_once):
    kfd, files = write_host("4xmi300x", tmp_path) / "dev/kfd", Folder(tmp_path)
    with closing(sysroot.KfdWatch(files)) as watch:
        with kfd.open():
            if at_once:  # The kernel tells of the two opens as one.
                files.try_device(sysroot.DEVICE)
                watch.discount_one()
            else:
                sysroot.is_resetting(files, watch)
        assert watch.opened() is True


def test_a_container_without_render_nodes_is_told_at_once(tmp_path, monkeypatch):
    def try_device(_, path):
        raise OSError(errno.EINVAL if path == sysroot.DEVICE else errno.ENOENT, "refused")

    monkeypatch.setattr(Folder, "try_device", try_device)
    monkeypatch.setattr(sysroot, "RESET_SECONDS", 0.1)
    host = discover({"ROCM_CI_SYSROOT": str(write_host("4xmi300x", tmp_path))})
    assert "--device=/dev/dri" in host.why_none and not host.locked


@pytest.mark.parametrize(
    ("places", "cards"),
    [
        ([(2, 0), (3, 0), (0, 0)], ["0002:00:00", "0003:00:00", "0000:00:00"]),
        ([(0, 0), (0, 0), (0, 0x500)], ["node-2", "node-3", "0000:05:00"]),
        ([(0, 0x510), (0, 0x511), (0, 0x512)], ["0000:05:02", "0000:05:02.1", "0000:05:02.2"]),
    ],
)
def test_each_card_keeps_its_own_address(tmp_path, places, cards):
    root = write_host("4xmi300x", tmp_path)
    for node, (domain, location) in enumerate(places, 2):
        with (root / NODES / str(node) / "properties").open("a") as properties:
            properties.write(f"domain {domain}\nlocation_id {location}\n")
    assert [gpu.card for gpu in discover({"ROCM_CI_SYSROOT": str(root)}).gpus[:3]] == cards


@pytest.mark.parametrize("has_own_figure", [True, False])
def test_a_partition_is_full_before_its_card(tmp_path, has_own_figure):
    root = write_host("4xmi300x-cpx", tmp_path)
    (root / "sys/class/drm/renderD128/device/mem_info_vram_used").write_text(str(20 * 2**30))
    own = root / NODES / "2/mem_banks/0/used_memory"
    own.write_text(str(19 * 2**30)) if has_own_figure else own.unlink()
    assert 0.75 < memory_in_use(discover({"ROCM_CI_SYSROOT": str(root), "ROCR_VISIBLE_DEVICES": "0"})) < 0.9


BLIND = """
import functools, os, pytest, sitecustomize as driver

@functools.cache
def has_gpu():
    return not driver.is_locked()

def test_a_meets_a_reset():
    if not os.path.exists("met"):
        open("met", "w").close()
        driver.lock(2)
        {then}

def test_b_takes_the_cpu():
    assert not has_gpu(), "wrong on the GPU"

def test_c_skips():
    if not has_gpu():
        pytest.skip("no GPU")
    assert False, "wrong on the GPU"
"""


@pytest.mark.parametrize(("then", "first"), [("pass", {"passed", "flaky"}), ("os.abort()", {"crashed"})])
def test_a_worker_that_a_reset_locked_out_is_not_believed(project, lockable, then, first):
    project.write({"test_it.py": BLIND.format(then=then)})
    configure(project, {"unit": {"pytest": "test_it.py", "workers": 1}})
    run = project.cli("run", "--python", sys.executable, env=lockable)
    met, *others = (outcome for _, outcome in sorted(run.outcomes.items()))
    assert (met in first, others) == (True, ["failed", "failed"]), run


LISTS_DURING_A_RESET = """#!/bin/sh
cd "$(dirname "$0")"
if mkdir met 2> /dev/null; then ./lock; echo good; else cat names; fi
"""


@pytest.mark.parametrize("framework", ["gtest", "ctest", "ctest-cases"])
def test_a_list_of_tests_that_was_made_during_a_reset_is_not_believed(request, project, lockable, framework):
    suite = Suite(request, project, framework, ["good", "fails"])
    write_program(project.path / "list", LISTS_DURING_A_RESET)
    suite.env |= lockable
    run = suite.run()
    assert (run.code, suite.outcomes(run)) == (1, {"good": "passed", "fails": "failed"}), run


def test_a_reset_during_the_import_costs_no_test_and_no_card(project, lockable):
    suite = """
    import os, pytest, sitecustomize as driver
    if not os.path.exists("met"):
        open("met", "w").close()
        driver.lock(3)
    if driver.is_locked():
        pytest.skip("no GPU", allow_module_level=True)
    def test_it(): pass
    """
    configure(project.write({"test_it.py": suite}), {"unit": {"pytest": "test_it.py"}})
    run = project.cli("run", "--python", sys.executable, env=lockable | {"ROCR_VISIBLE_DEVICES": "0,1"})
    assert (run.code, run.totals, "out of use" in run.stdout) == (0, {"passed": 1}, False), run


def test_a_suite_whose_import_resets_the_gpu_ends(project, lockable):
    suite = "import sitecustomize as driver\ndriver.lock(1.5)\ndef test_it(): pass"
    configure(project.write({"test_it.py": suite}), {"unit": {"pytest": "test_it.py"}})
    run = project.cli("run", "--python", sys.executable, env=lockable)
    assert run.code and "reset each time" in run.red_problems[0], run


def test_a_suite_whose_exit_resets_the_gpu_ends(project, lockable):
    suite = """
    import atexit, os, sitecustomize as driver
    def test_it():
        with open("ran", "a") as ran:
            ran.write(".")
        assert os.path.getsize("ran") < 5
        atexit.register(lambda: (driver.lock(1), os._exit(0)))
    """
    configure(project.write({"test_it.py": suite}), {"unit": {"pytest": "test_it.py"}})
    run = project.cli("run", "--python", sys.executable, env=lockable)
    assert (run.code, run.totals) == (0, {"passed": 1}), run


def test_bazel_runs_again_what_passed_during_a_reset(request, project, lockable):
    suite = Suite(request, project, "bazel", ["blind"], bazel="//...")
    write_program(project.path / "act", f"#!/bin/sh\ncd {project.path}; mkdir met && ./lock\n")
    suite.env |= lockable
    run = suite.run()
    assert (run.code, run.outcomes) == (1, {"//:blind": "failed"}), run


@pytest.mark.parametrize(
    ("words", "is_reset"),
    [("(may not be exact address). Reason: SRAM ECC failure.", True), (". Reason: Page not present.", False)],
)
def test_only_a_reset_for_ecc_is_heard_among_memory_faults(words, is_reset):
    host = discover({"ROCM_CI_SYSROOT": "4xmi300x"})
    line = f"Memory access fault by GPU node-5 (Agent handle: 0x1e72) on address (nil){words}"
    assert reset_card(host, line) == (host.gpus[3].card if is_reset else None)
