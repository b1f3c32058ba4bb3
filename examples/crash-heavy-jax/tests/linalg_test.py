import time

import pytest


@pytest.mark.timeout(1)  # So that the miniature does not wait ten minutes.
@pytest.mark.parametrize("size", [2, 4, 8])
def test_eigh(size):
    while size > 2:
        time.sleep(1)


def test_solve():
    raise NotImplementedError("no lowering for hipsolver_gesv")


def test_transpose():
    assert list(zip([1, 2], [3, 4], strict=True)) == [(1, 3), (2, 4)]
