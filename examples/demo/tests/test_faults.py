"""These find the bugs in vector.c."""

import pytest
import vector


def test_maximum_of_negative_values():
    assert vector.maximum([-3, -1, -2]) == -1


def test_first_of_an_empty_vector():
    assert vector.first([]) == 0


@pytest.mark.timeout(2)
def test_synchronize():
    vector.synchronize()


def test_running_total():
    """Passes, unless AddressSanitizer is watching."""
    assert vector.running_total([1, 2, 3]) == 6


def test_the_rest_of_the_file_still_runs():
    assert vector.first([7]) == 7
