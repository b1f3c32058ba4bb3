import os
from pathlib import Path

import pytest


def first_time(name):
    mark = Path(os.environ["ROCM_CI_TEMP"], name)
    first = not mark.exists()
    mark.touch()
    return first


@pytest.mark.parametrize("heads", range(16))
def test_attention(heads):
    assert os.environ["ROCR_VISIBLE_DEVICES"].isdecimal()


def test_sampling():
    if first_time("sampling"):
        os.abort()


def test_matmul():
    if first_time("matmul"):
        raise RuntimeError("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`")


@pytest.mark.slow
def test_long_context():
    assert sum(range(2**16)) == 2**15 * (2**16 - 1)
