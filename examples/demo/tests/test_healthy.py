import pytest
import vector


@pytest.mark.parametrize("size", [1, 2, 16, 256])
def test_dot(size):
    assert vector.dot([2] * size, [3] * size) == 6 * size


def test_a_worker_has_one_gpu():
    assert len(vector.devices()) == 1


@pytest.mark.multiaccelerator
def test_dot_across_all_gpus():
    shares = [vector.dot([rank], [2]) for rank, _ in enumerate(vector.devices())]
    assert shares == [0, 2, 4, 6]
