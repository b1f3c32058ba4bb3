"""Who gets which GPUs, and how they are kept to them."""

import math
import os
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_ci.errors import UnsoundError
from rocm_ci.gpus.leases import Lease, escape, lease_environment, plan_leases
from rocm_ci.gpus.load import Share
from rocm_ci.gpus.topology import Gpu, Host, discover, visible
from rocm_ci.plan import Stage
from rocm_ci.terms import CUDA, HIP, ROCR
from support.hosts import write_host

NO_GPUS = Host("laptop", why_none="No driver.", real_share=Share(cpus=3))


def host(name="4xmi300x", **environ):
    return discover({"ROCM_CI_SYSROOT": str(name), "RUNNER_NAME": "box-7", **environ})


def leases(host, drained=(), require_gpus=False, **stage):
    return plan_leases(host, Stage("unit", **stage), drained, require_gpus)


def devices(host, **options):
    return [lease.devices for lease in leases(host, **options)]


@pytest.mark.parametrize(
    ("name", "stage", "expected"),
    [
        ("4xmi300x", {}, [(0,), (1,), (2,), (3,)]),
        ("4xmi300x-cpx", {}, [(0,), (8,), (16,), (24,)]),
        ("8xmi300x-cpx", {"workers_per_card": 0.5}, [(0,), (8,), (16,), (24,)]),
        ("4xmi300x", {"workers_per_card": 0.1}, [(0,)]),
        ("4xmi300x", {"workers_per_card": 2}, [(0,), (1,), (2,), (3,)] * 2),
        ("4xmi300x", {"workers_per_card": 2, "workers": 5}, [(0,), (1,), (2,), (3,), (0,)]),
        ("4xmi300x-cpx", {"workers": 6}, [(0,), (8,), (16,), (24,), (1,), (9,)]),
        (
            "4xmi300x-cpx",
            {"workers_per_card": "partitions"},
            [(8 * c + p,) for p in range(8) for c in range(4)],
        ),
        ("4xmi300x", {"gpus": 2}, [(0, 1), (2, 3)]),
        ("4xmi300x", {"gpus": 3}, [(0, 1, 2)]),
        ("4xmi300x-cpx", {"gpus": 2}, [(0, 8), (16, 24)]),
        ("4xmi300x-cpx", {"gpus": 6}, [(0, 8, 16, 24, 1, 9)]),
        ("4xmi300x", {"gpus": "all", "workers": 4}, [(0, 1, 2, 3)]),
        ("4xmi300x", {"gpus": 0, "workers": 2, "arch": "gfx90a"}, [(), ()]),
    ],
)
def test_the_slot_table(name, stage, expected):
    assert devices(host(name), **stage) == expected


def test_workers_wrap_around_inside_the_jobs_gpus():
    granted = host("8xmi300x", **{ROCR: "0,3,4,5"})
    found = leases(granted, workers=6)
    assert [lease.devices for lease in found] == [(0,), (3,), (4,), (5,), (0,), (3,)]
    assert [lease.shared for lease in found] == [True, True, False, False, True, True]


def test_an_architecture_filters_the_gpus():
    mixed = Host("box", (Gpu(0, "gfx1036", "igpu"), Gpu(1, "gfx942", "a"), Gpu(2, "gfx942", "b")))
    assert devices(mixed, arch="gfx942") == [(1,), (2,)]
    assert devices(mixed, arch="gfx942", gpus="all", drained={"igpu"}) == [(1, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 8}, "needs 8 GPUs, but runner box-7 has 4 gfx942."),
        ({"gpus": "all", "min_gpus": 5}, "needs 5 GPUs, but runner box-7 has 4 gfx942."),
        ({"arch": "gfx950"}, "needs 1 gfx950 GPU, but runner box-7 has 4 gfx942."),
        ({"gpus": "all", "drained": {"0000:27:00"}}, "has 3 left since card 0000:27:00 was taken out of use"),
    ],
)
def test_a_short_runner_is_named(options, message):
    with pytest.raises(UnsoundError, match=message):
        leases(host(), **options)


@pytest.mark.parametrize("options", [{"require_gpus": True}, {"arch": "gfx942"}, {"min_gpus": 1}])
def test_a_runner_without_required_gpus_is_named_with_the_cause(options):
    with pytest.raises(UnsoundError, match=r"runner laptop has none\. No driver\."):
        leases(NO_GPUS, **options)


def test_without_gpus_the_slots_are_cpus():
    assert leases(NO_GPUS) == leases(NO_GPUS, gpus=0, require_gpus=True) == [Lease()] * 3
    assert len(leases(NO_GPUS, workers=9)) == 9
    assert len(leases(NO_GPUS, gpus="all", workers=9)) == 1
    assert 1 <= len(leases(host(), gpus=0)) <= len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("files", "environ", "workers"),
    [
        ({}, {}, 8),
        ({}, {"KUBE_CPU_REQUEST": "3"}, 3),
        ({}, {"KUBE_CPU_REQUEST": "2500m"}, 2),
        ({}, {"KUBE_CPU_REQUEST": "100m"}, 1),
        ({}, {"KUBE_MEMORY_REQUEST": "10Gi"}, 5),
        ({}, {"KUBE_CPU_REQUEST": "lots", "KUBE_MEMORY_REQUEST": "0"}, 8),
        ({"cpu.max": "max 100000", "memory.max": "max"}, {}, 8),
        ({"cpu.max": "400000 100000"}, {}, 4),
        ({"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, {}, 3),
        ({"pod/job/memory.max": str(4 * 2**30)}, {}, 2),
        ({"cpu/cpu.cfs_quota_us": "600000", "cpu/cpu.cfs_period_us": "100000"}, {}, 6),
        ({"cpu/cpu.cfs_quota_us": "-1", "memory/memory.limit_in_bytes": str(6 * 2**30)}, {}, 3),
    ],
)
def test_only_the_default_count_respects_the_jobs_share(tmp_path, files, environ, workers):
    root = write_host("8xmi300x", tmp_path)
    for name, text in {"../../../proc/self/cgroup": "0::/pod/job", **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert len(leases(host(root, **environ))) == workers
    assert len(leases(host(root, **environ), workers=12)) == 12


@st.composite
def grants(draw):
    """Any part of any mix of whole and partitioned cards, in any order."""
    partitions = draw(st.lists(st.sampled_from([1, 2, 4, 8]), min_size=1, max_size=8))
    cards = [str(card) for card, size in enumerate(partitions) for _ in range(size)]
    granted = draw(st.permutations(range(len(cards))))[: draw(st.integers(1, len(cards)))]
    return Host("box", tuple(Gpu(index, "gfx942", cards[index]) for index in granted), reachable=len(cards))


@settings(max_examples=500)
@given(
    grants(),
    st.sampled_from([1, 1, 2, 3, 8, "all"]),
    st.none() | st.integers(1, 20),
    st.sampled_from([None, 0.25, 0.5, 1, 2, 5, "partitions"]),
    st.sets(st.sampled_from("01234567"), max_size=2),
)
def test_no_lease_is_outside_the_jobs_gpus_or_on_a_full_or_sick_card(host, size, workers, density, drained):
    healthy = {gpu.index: gpu.card for gpu in host.gpus if gpu.card not in drained}
    needed = len(host.gpus) if size == "all" else size
    options = {"gpus": size, "workers": workers, "workers_per_card": density, "drained": drained}
    if len(healthy) < needed:
        with pytest.raises(UnsoundError):
            leases(host, **options)
        return
    found = leases(host, **options)
    on_card = Counter(card for lease in found for card in lease.cards)
    assert 1 <= len(found) <= (workers or math.inf)
    for lease in found:
        assert len(lease.devices) == len(set(lease.devices) & healthy.keys()) == needed
        assert lease.cards == {healthy[device] for device in lease.devices}
        assert lease.shared == any(on_card[card] > 1 for card in lease.cards)
        env = lease_environment(host, lease, {ROCR: "0", HIP: "5", CUDA: "1"})
        assert visible([""] * host.reachable, env) == list(lease.devices)
        assert escape(lease, env) is None
    if density == "partitions":
        assert max(Counter(device for lease in found for device in lease.devices).values()) == 1
    elif density or not workers:
        assert max(on_card.values()) <= math.ceil(density or 1)
    elif size != "all":
        assert len(found) == workers
    if isinstance(density, float) and len(found) > 1:
        assert len(on_card) <= len(set(healthy.values())) * density
    if size == 1 and max(on_card.values()) > 1:
        assert on_card.keys() == set(healthy.values()), "workers spread before they share"


def test_the_other_variables_are_made_to_agree():
    inherited = {ROCR: "2,3", HIP: "1", CUDA: "3", "GPU_DEVICE_ORDINAL": "3", "KEPT": "x"}
    assert lease_environment(host(), Lease((3, 2)), inherited) == {ROCR: "3,2", HIP: "0,1", "KEPT": "x"}
    assert lease_environment(host(), Lease(), inherited) == {ROCR: "", HIP: "", "KEPT": "x"}
    assert lease_environment(NO_GPUS, Lease(), {CUDA: "3"}) == {CUDA: "3"}


def test_sharers_do_not_preallocate_unless_the_user_says_so():
    name, shared = "XLA_PYTHON_CLIENT_PREALLOCATE", Lease((0,), shared=True)
    assert lease_environment(host(), shared, {})[name] == "false"
    assert lease_environment(host(), shared, {name: "true"})[name] == "true"
    assert name not in lease_environment(host(), Lease((0,)), {})


@pytest.mark.parametrize(
    ("seen", "culprit"),
    [
        ({ROCR: "3", HIP: "0"}, None),
        ({ROCR: "3, 2", HIP: None}, None),
        ({ROCR: "", HIP: "0,1"}, None),
        ({ROCR: "2,3", HIP: "-1"}, None),
        ({ROCR: None, HIP: "2"}, None),
        ({ROCR: "2,3", HIP: "0,1", CUDA: "7"}, None),
        ({ROCR: "0", HIP: "0"}, ROCR),
        ({ROCR: "2,3,4", HIP: "0,1"}, ROCR),
        ({ROCR: None, HIP: "0,1"}, ROCR),
        ({ROCR: None, HIP: None}, ROCR),
        ({ROCR: "2,3", HIP: "2"}, HIP),
        ({ROCR: "2,3", HIP: None, CUDA: "2"}, CUDA),
    ],
)
def test_leaving_the_lease_is_told_from_seeing_less_of_it(seen, culprit):
    reason = escape(Lease((2, 3)), seen)
    assert (reason and reason.split()[0]) == culprit


def test_a_cpu_stage_may_not_take_a_gpu_where_there_is_one():
    assert "holds no GPU" in escape(leases(host(), gpus=0)[0], {ROCR: "0", HIP: "0"})
    assert escape(leases(NO_GPUS)[0], {ROCR: "0", HIP: "0"}) is None
