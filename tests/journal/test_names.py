import pytest

from rocm_ci.journal.imported import ImportedTest, list_cases
from rocm_ci.journal.names import covering
from rocm_ci.journal.records import Attempt, Execution, StageStart
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobId, KnownIssue
from rocm_ci.verdict.judge import judge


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


@pytest.mark.parametrize("version", [2, 3])
def test_where_no_listing_told_a_test_s_function_its_source_does(tmp_path, version):
    (tmp_path / "a.py").write_text(SOURCE)
    ids = [f"a.py::T::test_{name}" for name in ("f0", "f16", "x_a", "x_longer", "x_more0")]
    rules = [KnownIssue("k", "tolerate", {"test": ["a.py::T::test_f", "a.py::T::test_x"]})]
    journal = Journal(tmp_path, Execution(JobId("n", "m", ("s",)), "t", directory=str(tmp_path), rules=rules))
    with journal.stage(StageStart("s", "run")):
        if version == 3:
            list_cases(journal, {(name, 0): ImportedTest(name, []) for name in ids})
        for name in ids:
            journal.attempt((name, 0), Attempt("failed"))
    path = tmp_path / "journal.jsonl"
    path.write_text(path.read_text().replace('"format":3', f'"format":{version}'))
    verdict = judge(tmp_path)
    assert [test.id for test in verdict.results.tests if not verdict.blocks(test)] == [ids[0], ids[2]]
