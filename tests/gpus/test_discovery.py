"""Discovery sees what the ROCm runtime would see."""

import errno
import json
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from rocm_ci.cli import main, plan
from rocm_ci.errors import UsageError
from rocm_ci.gpus.describe import card_evidence, describe
from rocm_ci.gpus.sysroot import HOSTS, NODES
from rocm_ci.gpus.topology import RENDER_NODES_FILE, VARIABLES_FILE, discover
from support.hosts import write_host

ROCR, HIP, CUDA = (f"{prefix}_VISIBLE_DEVICES" for prefix in ("ROCR", "HIP", "CUDA"))


@pytest.fixture
def root(tmp_path):
    return write_host("4xmi300x", tmp_path / "hôte 1")


def find(root, **environ):
    return discover({"ROCM_CI_SYSROOT": str(root), **environ})


def indices(host):
    return [gpu.index for gpu in host.gpus]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def deny(monkeypatch, path, code):
    """Neither a device cgroup nor, for root, a missing group can be had from plain files."""

    def guard(real):
        def guarded(target, *args, **options):
            if str(target) == str(path):
                raise OSError(code, os.strerror(code))
            return real(target, *args, **options)

        return guarded

    monkeypatch.setattr(os, "open", guard(os.open))
    monkeypatch.setattr(Path, "open", guard(Path.open))


@pytest.mark.parametrize(
    ("name", "arch", "partitions", "cards"),
    [
        (
            "mi300x-cpx",
            "gfx942",
            [8] * 7 + [7],
            "0000:05 0000:27 0000:47 0000:65 0000:85 0000:a7 0000:c7 0000:e5",
        ),
        ("mi308x-cpx", "gfx942", [4] * 8, "0000:0a 0000:80 0000:a4 0000:c8 0001:0b 0001:81 0001:a5 0001:c9"),
        ("mi210", "gfx90a", [1] * 8, "0000:63 0000:43 0000:03 0000:26 0000:e3 0000:c3 0000:83 0000:a3"),
    ],
)
def test_real_machines(samples, tmp_path, name, arch, partitions, cards):
    host = find(_unpack(samples, tmp_path, name))
    assert indices(host) == list(range(sum(partitions)))
    assert list(Counter(gpu.card[:7] for gpu in host.gpus).items()) == list(
        zip(cards.split(), partitions, strict=True)
    )
    assert {gpu.arch for gpu in host.gpus} == {arch}


def test_real_memory_uuids_and_old_drivers(samples, tmp_path):
    host = find(_unpack(samples, tmp_path, "mi308x-cpx"))
    assert [gpu.vram_bytes for gpu in host.gpus[:4]] == [51539607552] * 3 + [51522830336]
    assert host.gpus[0].uuid == "GPU-084cafeae17e7696"
    assert card_evidence(host, host.gpus[0].card) == "card 0000:0a:00: 2.7 GiB held"
    old = find(_unpack(samples, tmp_path, "vega10-old-driver"))
    assert [(gpu.arch, gpu.vram_bytes) for gpu in old.gpus] == [("unknown", 17163091968)] * 2


def _unpack(samples, folder, name):
    (folder / name).mkdir()
    subprocess.run(["tar", "xzf", samples / f"topology/{name}.tar.gz", "-C", folder / name], check=True)
    return folder / name


@pytest.mark.parametrize("name", HOSTS)
def test_a_shipped_host_is_the_same_by_name_and_as_a_folder(tmp_path, name):
    host = find(name)
    assert host.simulated
    assert host.gpus == find(write_host(name, tmp_path)).gpus
    assert list(Counter(gpu.card for gpu in host.gpus).values()) == [8 if "cpx" in name else 1] * int(name[0])
    assert sum(gpu.vram_bytes for gpu in host.gpus) == int(name[0]) * 196592 * 2**20


def test_an_unknown_sysroot_is_refused():
    with pytest.raises(UsageError, match="choose from: 4xmi300x"):
        find("4xmi300")
    assert not find("/").simulated


def test_partitions_with_their_own_uuids_are_still_one_card(tmp_path):
    root = write_host("4xmi300x-cpx", tmp_path)
    assert indices(find(root, **{ROCR: "GPU-a1"})) == []  # Ambiguous, so ROCR takes none.
    assert indices(find(root, **{HIP: "GPU-a1"})) == [8]  # HIP takes the first.
    for number, path in enumerate(root.glob(f"{NODES}/*/properties"), 1):
        path.write_text(f"{path.read_text()}unique_id {number}\n")
    assert len({gpu.card for gpu in find(root).gpus}) == 4


@pytest.mark.parametrize(("version", "arch"), [(90010, "gfx90a"), (90500, "gfx950"), (110001, "gfx1101")])
def test_architectures(root, version, arch):
    path = root / NODES / "2/properties"
    path.write_text(path.read_text().replace("90402", str(version)))
    assert [gpu.arch for gpu in find(root).gpus[:2]] == [arch, "gfx942"]


def test_missing_keys_and_stray_files_are_tolerated(root):
    write(root / NODES / "2/properties", "simd_count 256\nname ip discovery\n\x00\n")
    write(root / NODES / "README", "")
    host = find(root)
    assert (indices(host), host.gpus[0].arch, host.gpus[0].card) == ([0, 1, 2, 3], "unknown", "node-2")


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({ROCR: "0,3,4,5"}, [0, 3, 4, 5]),
        ({ROCR: "5, 1"}, [5, 1]),
        ({ROCR: "1,8,2"}, [1]),
        ({ROCR: "1,1,2"}, [1]),
        ({ROCR: "1,x,2"}, [1]),
        ({ROCR: "GPU-A200000000000300,gpu-a5,0"}, [2, 5, 0]),
        ({ROCR: "1,GPU-a"}, [1]),
        ({ROCR: ""}, []),
        ({ROCR: "-1"}, []),
        ({HIP: "1,1,2"}, [1, 2]),
        ({HIP: "0, 1"}, [0]),
        ({HIP: "", CUDA: "1"}, []),
        ({CUDA: "6"}, [6]),
        ({HIP: "1", CUDA: "2"}, [1]),
        ({ROCR: "4,5,6", HIP: "2,0"}, [6, 4]),
        ({ROCR: "3", HIP: "3"}, []),
    ],
)
def test_inherited_variables_stack(environ, expected):
    host = find("8xmi300x", **environ)
    assert indices(host) == expected
    assert expected or f"{next(iter(environ))}=" in host.why_none


def test_missing_and_denied_nodes_are_skipped_and_the_rest_renumbered(root, monkeypatch):
    cards = [gpu.card for gpu in find(root).gpus]
    (root / "dev/dri/renderD128").unlink()
    deny(monkeypatch, root / NODES / "4/properties", errno.EPERM)
    host = find(root)
    assert [(gpu.index, gpu.card) for gpu in host.gpus] == [(0, cards[1]), (1, cards[3])]
    assert "Left out: 2 GPUs" in describe(host)
    assert [gpu.card for gpu in find(root, **{ROCR: "1"}).gpus] == [cards[3]]
    deny(monkeypatch, root / "dev/dri/renderD136", errno.EPERM)
    assert [(gpu.index, gpu.card) for gpu in find(root).gpus] == [(0, cards[3])]


@pytest.mark.parametrize("device", ["dev/kfd", "dev/dri/renderD144"])
def test_a_missing_group_fails_the_whole_discovery(root, monkeypatch, device):
    deny(monkeypatch, root / device, errno.EACCES)
    host = find(root)
    assert host.gpus == ()
    assert f"/{device}" in host.why_none
    assert "--group-add video" in host.why_none


@pytest.mark.parametrize(
    ("gone", "cure"),
    [("dev/kfd", "--device=/dev/kfd"), ("dev/dri", "--device=/dev/dri"), ("sys", "amdgpu driver")],
)
def test_what_is_missing_is_explained(root, gone, cure):
    shutil.move(root / gone, root / "moved")
    host = find(root)
    assert host.gpus == ()
    assert cure in describe(host)


def test_a_shared_hosts_render_devices_are_the_grant(root):
    write(
        root / RENDER_NODES_FILE,
        "--group-add 110 --device /dev/dri/renderD136 --device /dev/dri/renderD152\n",
    )
    assert indices(find(root)) == [1, 3]
    for minor in (128, 144):  # The container was given only the granted nodes.
        (root / f"dev/dri/renderD{minor}").unlink()
    assert indices(find(root)) == [0, 1]


def test_a_shared_hosts_variables_count_unless_some_were_inherited(root):
    write(root / VARIABLES_FILE, f"# The pod's GPUs\n{ROCR}=2,3\r\nOTHER=1\n")
    assert indices(find(root)) == [2, 3]
    assert indices(find(root, **{ROCR: "3"})) == [3]


def test_evidence_has_held_memory_and_error_counters(tmp_path):
    root = write_host("4xmi300x-cpx", tmp_path)
    device = root / "sys/class/drm/renderD136/device"
    write(device / "mem_info_vram_used", str(50 * 2**30))
    write(device / "ras/aca_gfx", "ue: 2\nce: 0\n")
    host = find(root, **{ROCR: "0,11"})  # Of that card, only a later partition is ours.
    assert [card_evidence(host, gpu.card) for gpu in host.gpus] == [
        "card 0000:05:00: 284 MiB of 192 GiB held; 0% busy; errors: none",
        "card 0000:27:00: 50 GiB of 192 GiB held; 0% busy; errors: 2 uncorrectable in gfx",
    ]


def test_the_devices_command(project, root):
    write(root / "opt/rocm/.info/version", "7.0.1\n")
    run = project.cli("devices", "--json", env={"ROCM_CI_SYSROOT": root, ROCR: "2"})
    assert json.loads(run.stdout)["gpus"] == [
        {"index": 2, "arch": "gfx942", "card": "0000:47:00", "vram_bytes": 206141652992}
    ]
    assert "ROCm 7.0.1" in describe(find(root))
    text = project.cli("devices", env={"ROCM_CI_SYSROOT": "4xmi300x-cpx"}).stdout
    assert "simulated" in text
    assert "card 0000:27:00  gfx942  8 partitions, 24 GiB each  GPU 8,9,10,11,12,13,14,15" in text
    none = project.cli("devices", "--json", env={"ROCM_CI_SYSROOT": project.path})
    assert (none.code, json.loads(none.stdout)["gpus"], "No GPU" in none.stderr) == (0, [], True)


def test_a_hanging_smi_tool_is_printed_and_ended(tmp_path, monkeypatch, capsys):
    write(tmp_path / "amd-smi", "#!/bin/sh\necho 'GPU: 0 of 99'\nexec sleep 600\n")
    (tmp_path / "amd-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("ROCM_CI_SYSROOT", raising=False)
    monkeypatch.setattr(plan, "SMI_SECONDS", 2)
    assert main.main(["devices"]) == 0
    assert "GPU: 0 of 99" in capsys.readouterr().out
