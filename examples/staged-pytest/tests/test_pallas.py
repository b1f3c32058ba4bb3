import chips


def test_kernels_are_quiet():
    assert not chips.prints_from_kernels()


class TestPrint:
    def test_output_is_not_captured(self, pytestconfig):
        assert chips.prints_from_kernels()
        assert pytestconfig.getoption("capture") == "no"
