import os

import chips
import pytest


def test_one_chip():
    assert chips.count() == 1


def test_common_variables():
    assert os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] == "platform"


@pytest.mark.multiaccelerator
def test_all_chips():
    assert chips.count() > 1
