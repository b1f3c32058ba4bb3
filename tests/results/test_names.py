import pytest

from rocm_ci.results.names import covering


@pytest.mark.parametrize("wildcards", [False, True])
@pytest.mark.parametrize(
    ("name", "test_id", "covered"),
    [
        ("a::t", "a::t[1]", True),
        ("a::t[1]", "a::t[1]", True),
        ("a::t[1]", "a::t[10]", False),
        ("a::t", "a::t2", False),
        ("./tests/", "tests/a.py::t", True),
        ("tests/a", "tests/a.py::t", False),
        ("@jax//a:b", "@@jax+//a:b::Suite::case", True),
    ],
)
def test_a_name_covers_what_lies_under_it_for_flags_and_rules_alike(name, test_id, covered, wildcards):
    assert covering([name], wildcards)(test_id) == covered


def test_a_star_is_a_wildcard_only_where_asked():
    assert [covering(["a::*_f16"], wildcards)("a::t_f16[1]") for wildcards in (False, True)] == [False, True]


SOURCE = """
class T(parameterized.TestCase):
    @parameterized.parameters(1, 2)
    def test_f(self, n): pass
    def test_f16(self): pass
    @parameterized.named_parameters(("a", 1))
    def test_x(self, n): pass
    def test_x_longer(self): pass
    @parameterized.parameters(1, 2)
    def test_x_more(self, n): pass
"""


def test_a_function_covers_what_absl_generates_from_it_and_no_other_function(tmp_path):
    (tmp_path / "a.py").write_text(SOURCE)
    ids = ["test_f0", "test_f16", "test_x_a", "test_x_longer", "test_x_more0"]
    for directory, covered in ((tmp_path, ["test_f0", "test_x_a"]), (tmp_path / "no source", [])):
        covers = covering(["a.py::T::test_f", "a.py::T::test_x"], directory=str(directory))
        assert [name for name in ids if covers(f"a.py::T::{name}")] == covered
