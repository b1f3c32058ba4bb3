import codecs
import json
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.config.rules import MAX_PATTERN, MAX_RULES, load_rules
from rocm_ci.errors import UsageError
from rocm_ci.jobs.live_rules import LiveRules
from rocm_ci.journal.logs import FILE_LIMIT
from rocm_ci.journal.names import wildcard
from rocm_ci.journal.records import Execution, ListedTest, from_json, to_json
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobId, KnownIssue
from rocm_ci.verdict import known_issues
from rocm_ci.verdict.known_issues import Rulebook
from support.journals import Concluded, Ran, rules_of, write_job

FFT = Ran(
    "tests/test_fft.py::TestFft::test_grad[f16]",
    "crashed",
    "plan 12 failed in rocfft\nwhile running stablehlo.fft",
    files={"9-program.mlir": "stablehlo.add", "10-program.mlir": "%0 = stablehlo.fft : complex<f16>"},
)


def run(tmp_path, rules, tests, **facts):
    return Concluded(write_job(tmp_path / "out", tests, rules=rules_of(tmp_path, rules), **facts))


@pytest.mark.parametrize(
    ("condition", "matches"),
    [
        ("log: failed in rocfft", True),
        ("log: failed in rocblas", False),
        ("log: plan \\d+", False),
        ("log: [rocfft, stablehlo]", True),
        ("log: [rocfft, rocblas]", False),
        ("pattern: '^plan \\d+ failed'", True),
        ("pattern: '.*^while'", True),
        ("line: [rocfft, {pattern: 'plan \\d+'}]", True),
        ("line: [rocfft, stablehlo]", False),
        ("outcome: [timeout, crashed]", True),
        ("outcome: failed", False),
        ("test: 'tests/test_fft.py::TestFft::test_grad[f16]'", True),
        ("test: tests/test_fft.py::TestFft::test_grad", True),
        ("test: tests/test_fft.py::TestFft::test_gr", False),
        ("test: tests", True),
        ("test: '*[f16]'", True),
        ("test: '*[f32]'", False),
        ("mode: py3.*", True),
        ("mode: asan", False),
        ("arch: [gfx90a, gfx942]", True),
        ("arch: gfx90a", False),
        ("any: [{log: rocblas}, {outcome: crashed}]", True),
        ("any: [rocblas, rocsparse]", False),
        ("all: [{log: rocfft}, {not: {mode: asan}}]", True),
        ("not: [{log: rocblas}, {log: rocfft}]", False),
        ("file: {name: '*-program.mlir', text: stablehlo.fft}\n  outcome: crashed", True),
        ("file: {name: '*-program.mlir', text: stablehlo.add}", False),
        ("file: {name: '*.mlir', line: [fft, f16], not: {pattern: 'f(32|64)'}}", True),
        ("file: {name: '*.mlir', text: rocfft}", False),
        ("file: {name: '*.txt', not: {text: anything}}", False),
        ("file: 9-program.mlir", True),
    ],
)
def test_conditions(tmp_path, condition, matches):
    done = run(tmp_path, f"- name: fft\n  {condition}\n", [FFT], arch="gfx942")
    assert (done.causes[FFT.id] == "fft") is matches
    assert done.results["unused_rules"] == ([] if matches else ["fft"])


@pytest.mark.parametrize(("typed", "logged"), [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9")])
def test_an_accent_matches_however_it_is_written(tmp_path, typed, logged):
    assert run(tmp_path, f"- {{name: k, log: {typed}}}", [Ran("t", "failed", logged)]).causes == {"t": "k"}


def test_the_first_match_wins_and_a_known_issue_is_still_red(tmp_path):
    rules = """
        - {name: first, issue: "https://example.com/1", log: rocfft}
        - {name: second, log: rocfft, tolerate: true}
    """
    done = run(tmp_path, rules, [FFT])
    [cause] = done.results["causes"]
    assert (cause["name"], cause["issue"], done.code) == ("first", "https://example.com/1", 1)
    assert "[issue](https://example.com/1)" in done.read("summary.md")
    assert all(re.search(r"(?s)Rules that matched nothing.*second", text) for text in done.in_full)


def test_a_tolerated_test_keeps_its_outcome_and_does_not_fail_the_check(tmp_path):
    mended = Ran("tests/test_fft.py::test_mended")
    done = run(tmp_path, "- {name: fft, test: tests/test_fft.py, tolerate: yes}", [FFT, mended, Ran("a::b")])
    first = done.results["tests"][0]
    assert (first["outcome"], first["tolerated"], first["cause"]) == ("crashed", True, "fft")
    assert (done.results["totals"]["crashed"], done.code) == (1, 0)
    assert [test["id"] for test in done.results["tolerated_but_passing"]] == [mended.id]
    assert all(re.search(r"(?s)Tolerated tests that now pass.*test_mended", text) for text in done.in_full)


def test_a_rule_with_a_log_does_not_call_every_neighbour_mended(tmp_path):
    rules = "- {name: fft, test: tests/test_fft.py, log: rocfft, tolerate: true}"
    assert (
        run(tmp_path, rules, [FFT, Ran("tests/test_fft.py::test_fine")]).results["tolerated_but_passing"]
        == []
    )


def test_no_rule_tolerates_a_test_that_never_ran(tmp_path):
    done = run(tmp_path, "- {name: all, test: '*', tolerate: true}", [Ran("a::b", ""), Ran("a::c")])
    assert (done.causes, done.code) == ({"a::b": "not run"}, 1)


@pytest.mark.parametrize(
    ("last", "words"),
    [(b"x" * (FILE_LIMIT + 1), "over the limits"), (b"\0\1", "test job only")],
    ids=range(2),
)
def test_a_last_file_that_cannot_be_read_matches_nothing(tmp_path, last, words):
    rules = "- {name: k, tolerate: true, not: {file: {name: '*.bin', decoder: cat, text: fft}}}"
    done = run(tmp_path, rules, [Ran("a::t", "crashed", files={"9.bin": "add", "10.bin": last})])
    assert done.code == 1
    assert words in done.results["problems"][0]["message"]


def test_skipping_goes_by_id_mode_and_order(tmp_path):
    rules = """
        - {name: watched, test: a.py::test_watched}
        - {name: hangs, test: a.py, mode: asan, skip: true}
    """
    asan, plain = (
        Execution(JobId("n", mode, ()), "t", rules=rules_of(tmp_path, rules)) for mode in ("asan", "py3.12")
    )

    def skipper(job):
        return lambda name: LiveRules(Journal(tmp_path, job), None).skipped_by(ListedTest(name))

    assert [skipper(asan)(name) for name in ("a.py::test_x[1]", "a.py::test_watched", "b.py::t")] == [
        "hangs",
        None,
        None,
    ]
    assert skipper(plain)("a.py::test_x") is None


@pytest.mark.parametrize("condition", ["pattern: '(a|aa)+$'", "not: {pattern: '(a|aa)+$'}"])
def test_a_runaway_pattern_is_switched_off_and_tolerates_nothing(tmp_path, monkeypatch, condition):
    monkeypatch.setattr(known_issues, "SEARCH_SECONDS", 0.1)
    rules = f"- name: slow\n  tolerate: true\n  {condition}\n- {{name: next, log: aaa}}"
    done = run(tmp_path, rules, [Ran(f"a::t{n}", "failed", "a" * 60 + "!") for n in range(300)])
    assert (set(done.causes.values()), done.code) == ({"next"}, 1)
    [problem] = done.results["problems"]
    assert "`slow` was switched off" in problem["message"] and not problem["red"]


@pytest.mark.parametrize("budget", ["PATTERN_SECONDS", "ALL_PATTERNS_SECONDS"])
def test_a_pattern_that_is_slow_on_every_log_runs_out_of_budget(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(known_issues, budget, 0.1)
    done = run(
        tmp_path,
        "- {name: slow, pattern: '(a|aa)+$'}",
        [Ran(f"a::t{n}", "failed", "a" * 19 + "!") for n in range(200)],
    )
    assert "takes too long" in done.results["problems"][0]["message"]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("- name: a\n  lgo: x", 2, "log"),
        ("- name: a\n  log: x\n  log: y", 3, "log"),
        ("- {name: a, log: x}\n- log: x", 2, "no `name`"),
        ("- name: a\n  tolerate: true", 1, "would match everything"),
        ("- name: a\n  log: # 12", 2, "is empty"),
        ("- name: a\n  any: []", 2, "is empty"),
        ("- name: a\n  pattern: '('", 2, "not a regular expression"),
        (f"- name: a\n  pattern: {'a' * (MAX_PATTERN + 1)}", 2, "limit"),
        ("- name: a\n  outcome: crash", 2, "crashed"),
        ("- name: a\n  test: t\n  log: x\n  skip: true", 4, "no log"),
        ("- name: a\n  test: t\n  tolerate: true\n  skip: true", 4, "Keep one"),
        ("- name: a\n  file: {text: x}", 2, "`name`"),
        ("- {name: a, log: x}\n" * (MAX_RULES + 1), 1, "limit"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_rule_names_its_place_and_the_cure(tmp_path, text, line, words):
    with pytest.raises(UsageError, match=f"known-issues.yml:{line}: .*{re.escape(words)}"):
        rules_of(tmp_path, text)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + "- name: é\r\n  log: 3.10\r\n  mode: asan\r\n".encode(),
        "# Known.\n- name: é\n  log: [3.10]\n  mode: [asan]\n".encode("utf-16"),
        "name: é\nlog: |\n  3.10\nmode: asan\ntolerate: no\n".encode("cp1252"),
        "rules:\n  - {x-mode: &m asan, name: é, log: '3.10', mode: *m}".encode(),
    ],
)
def test_rules_are_the_same_however_they_were_typed(tmp_path, data):
    (tmp_path / "typed.yaml").write_bytes(data)
    assert load_rules(tmp_path / "typed.yml") == rules_of(tmp_path, "- {name: é, log: '3.10', mode: asan}")


KEYS = st.sampled_from(
    ["log", "pattern", "line", "file", "name", "text", "test", "outcome", "all", "not", "skip"]
)
VALUES = st.recursive(
    st.sampled_from(["", "x", "true", "failed", "(", "*", None, 1]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_rule_is_either_refused_or_usable(tmp_path, rule):
    with suppress(UsageError):
        rules = rules_of(tmp_path, json.dumps([{"name": "a", **rule}]))
        assert [found.error for found in Rulebook(from_json(to_json(rules), list[KnownIssue])).rules] == [
            None
        ]


@given(VALUES)
def test_any_rule_in_a_journal_still_gives_a_report(tmp_path_factory, when):
    rules = [KnownIssue("a", "tolerate", when if isinstance(when, dict) else {"all": when})]
    done = Concluded(
        write_job(tmp_path_factory.mktemp("out"), [Ran("x", "failed", "x"), Ran("y")], rules=rules)
    )
    assert done.causes["x"]


@given(st.text("ab*[", max_size=6), st.text("ab[", max_size=6))
def test_wildcards_agree_with_a_regular_expression(pattern, text):
    assert wildcard(pattern)(text) == bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text))


def test_words_that_stand_only_in_quoted_source_tolerate_nothing(tmp_path):
    source = (
        '    def test():\n        if odd:\n            raise OSError("no plan")\n\n>       call()\nE       {}'
    )
    tests = [Ran(name, "failed", source.format(name)) for name in ("KeyError: 1", "OSError: no plan")]
    done = run(tmp_path, "- {name: fft, tolerate: true, log: no plan}", tests)
    assert list(map(done.report.is_tolerated, done.report.tests)) == [False, True]


@pytest.mark.parametrize("written", ["@jax", "@@jax", "@@jax+"])
@pytest.mark.parametrize("stored", ["@jax", "@@jax"])
def test_an_external_label_matches_in_any_spelling(tmp_path, written, stored):
    rules = f"- {{name: known, test: '{written}//tests:fft', tolerate: true}}"
    tests = [Ran(f"{stored}//tests:{name}::Case::a", "failed", "no") for name in ("fft", "fft2")]
    assert [test.get("tolerated") for test in run(tmp_path, rules, tests).results["tests"]] == [True, None]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(st.lists(st.sampled_from([*"ab{}[]:\\|.*,1", "{d}", "{e<=1}", "[:alpha:]", "{1,2}"]), max_size=5))
def test_a_pattern_means_what_it_means_to_python_s_re(parts):
    try:
        expected = re.compile(pattern := "".join(parts))
    except re.error:
        return
    [rule] = Rulebook([KnownIssue("a", "tolerate", {"pattern": pattern})]).rules
    for text in ("", "a", "b", "ab", "aab", "a{d}", "x]", ":]", "{e<=1}", "[:alpha:]"):
        assert (rule.position(text) is None) == (expected.search(text) is None), text
