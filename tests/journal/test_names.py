import pytest

from rocm_ci.journal.names import covering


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
