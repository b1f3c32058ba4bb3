"""The warning for tests that skip because their stage gave them too few of the host's GPUs."""

import pytest

from rocm_ci.verdict.judge import judge
from support.journals import Ran, write_job


def warnings(folder, reason, gpus="0123", more=None):
    skipped = Ran("a", "skipped", attempt={"message": reason, "devices": ("0",)})
    write_job(folder, {"unit": [skipped, Ran("b")], **(more or {})}, gpus=tuple(gpus))
    return "".join(one.message for one in judge(folder).warnings)


@pytest.mark.parametrize(
    "reason",
    [
        "Needs at least 2 devices",
        "requires 2+ GPUs",
        "Test requires >= 2 devices",
        "device_count() < 2",
        "multi-GPU not supported",
        "Only one GPU found",
        "needs two visible GPUs",
        "Not enough GPUs",
    ],
)
def test_it_names_the_key(tmp_path, reason):
    assert "`gpus: 2`" in warnings(tmp_path, reason)


@pytest.mark.parametrize(
    "reason", ["no GPU", "needs 8 GPUs", "not enough device memory", "not on gfx942 devices", "ROCm 6.2 GPUs"]
)
def test_other_reasons_give_none(tmp_path, reason):
    assert "`gpus" not in warnings(tmp_path, reason)


def test_there_is_none_if_the_host_has_one_gpu_or_another_stage_ran_the_test(tmp_path):
    assert "`gpus" not in warnings(tmp_path / "one", "needs 2 GPUs", gpus="0")
    assert "`gpus" not in warnings(tmp_path / "ran", "needs 2 GPUs", more={"multi": [Ran("a")]})
