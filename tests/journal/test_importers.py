import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.errors import UsageError
from rocm_ci.journal import junit
from rocm_ci.journal.foreign import read_crash_log
from rocm_ci.journal.imported import SIZE_LIMIT
from rocm_ci.journal.junit import read_junit
from rocm_ci.journal.records import OUTCOMES

FAILING = (
    '<testsuite><testcase name="café"><failure message="größe">a &lt; b</failure></testcase></testsuite>'
)


def read(tmp_path, xml):
    path = tmp_path / "report.xml"
    path.write_bytes(xml if isinstance(xml, bytes) else xml.encode())
    return read_junit(path)


@pytest.mark.parametrize(
    ("attributes", "children", "outcome"),
    [
        ('time="0."', "", "passed"),
        ('time="1,234.5"', "<system-out>fine</system-out>", "passed"),
        ('time="soon"', "<skipped/><failure/><error/>", "error"),
        ("", "<skipped/><failure/>", "failed"),
        ("", '<skipped type="pytest.xfail"/>', "skipped"),
        ('status="notrun" result="suppressed"', "", "skipped"),
        ('status="run" result="skipped"', '<skipped message="a.cc:3"/>', "skipped"),
        ('status="run"', "<failure/><failure/>", "failed"),
        ('status="disabled"', "", "skipped"),
        ('status="fail"', "", "failed"),
        ('status="PASSED"', "", "passed"),
        ('status="timeout"', "", "error"),
        ('status="notrun"', '<skipped message="SKIP_RETURN_CODE=77"/>', "skipped"),
        ('status="notrun"', '<skipped message="Unable to find executable"/>', "error"),
        ('status="notrun"', '<skipped message="Fixture dependency failed"/>', "error"),
        ('status="run"', '<skipped message="TEST_CASE tagged with !mayfail"/><failure/>', "xfailed"),
        ("", "<flakyFailure/><flakyError/>", "flaky"),
        ("", "<failure/><rerunError/>", "failed"),
    ],
)
def test_each_dialect_gets_its_outcome(tmp_path, attributes, children, outcome):
    [case] = read(
        tmp_path, f'<testsuite tests="9"><testcase name="a" {attributes}>{children}</testcase></testsuite>'
    )
    assert case.outcome == outcome


def test_suites_nest_names_repeat_and_a_suite_can_fail_by_itself(tmp_path):
    case = '<testcase classname="c" name="a"/>'
    xml = f'<testsuite>{case * 2}<testsuite name="db">{case}<error/></testsuite></testsuite>'
    assert [(case.id, case.outcome) for case in read(tmp_path, xml)] == [
        *[("c::a", "passed")] * 3,
        ("db", "error"),
    ]


@pytest.mark.parametrize(
    "inner", ['<testcase name=""/>', '<group><testcase name="b"><error/></testcase></group>']
)
def test_a_case_with_no_name_or_in_an_unknown_element_is_not_lost(tmp_path, inner):
    cases = read(tmp_path, f'<testsuite><testcase name="a"/>{inner}</testsuite>')
    assert [case.outcome for case in cases] == ["passed", "error"]


def test_bazels_stand_in_case_gets_the_suites_log(tmp_path):
    xml = """<testsuite><testcase name="t"><error message="exited with error code 1"/></testcase>
        <system-out><![CDATA[ImportError: no <torch> & co]]></system-out></testsuite>"""
    assert "ImportError: no <torch> & co" in read(tmp_path, xml)[0].attempts[0][1]


def test_real_pytest_reruns_are_attempts_and_not_passes(project):
    project.write(
        {
            "test_a.py": """
                tries = []
                def test_flaky():
                    tries.append(1)
                    assert len(tries) == 2
                def test_broken(): assert 0
                def test_fine(): pass
            """
        }
    )
    command = [sys.executable, "-m", "pytest", "-p", "pytest_rerunfailures", "--reruns=2", "--junitxml=j.xml"]
    subprocess.run(command, cwd=project.path, env=project.environment(), capture_output=True, check=False)
    assert [(case.id, case.outcome, len(case.attempts)) for case in read_junit(project.path / "j.xml")] == [
        ("test_a::test_flaky", "flaky", 2),
        ("test_a::test_broken", "failed", 3),
        ("test_a::test_fine", "passed", 1),
    ]


def test_a_file_attribute_gives_back_the_node_id(tmp_path):
    element = '<testcase classname="t.test_a.A" name="f[1]" file="t/test_a.py" line="4"/>'
    xml = f'<testsuite name="pytest">{element}</testsuite>'
    [case] = read(tmp_path, xml)
    assert (case.id, case.path, case.line) == ("t/test_a.py::A::f[1]", "t/test_a.py", 5)


def test_the_public_samples_get_their_counts(samples):
    table = (samples / "junit/README.md").read_text()
    rows = re.findall(r"\| (\S+\.xml) \| \S+ \| \d+ \| (\d+) \| (\d+) \| (\d+) \| (\d+) \|", table)
    assert len(rows) == 12
    for name, *expected in rows:
        found = Counter(case.outcome for case in read_junit(samples / "junit" / name))
        counts = [
            found.pop("passed", 0) + found.pop("flaky", 0),
            *(found.pop(key, 0) for key in ("failed", "error", "skipped")),
        ]
        assert (counts, found) == (list(map(int, expected)), {}), name


def declared(encoding):
    return f'<?xml version="1.0" encoding="{encoding}"?>\n{FAILING}'


@pytest.mark.parametrize(
    "data",
    [
        declared("utf-8").encode("utf-8-sig"),
        declared("utf-8").encode("utf-16"),
        ("\ufeff" + declared("utf-16")).encode("utf-16-be"),
        declared("utf-16").encode(),
        FAILING.encode("cp1252"),
        declared("utf-32").encode("utf-32"),
        declared("ISO-8859-1").encode("latin-1"),
        declared("cp850").encode("cp850"),
        declared("no-such-thing").encode(),
        declared("base64").encode(),
        f"\r\n  {declared('utf-8')}\r\n\0\0\x1a".encode(),
        FAILING.replace("größe", "\x1b[31mgröße&#27;[0m").encode(),
        FAILING.replace("a &lt; b", "a &lt; b && \x07&#x0;&#xD800;&#xFFFF;").encode(),
        FAILING.replace("<testsuite>", '<!DOCTYPE testsuite><testsuite xmlns="urn:junit">').encode(),
    ],
    ids=range(14),
)
def test_encodings_colours_and_stray_bytes_change_nothing(tmp_path, data):
    [case] = read(tmp_path, data)
    [(attempt, log)] = case.attempts
    assert (case.id, case.outcome, attempt.message, "a < b" in log) == ("café", "failed", "größe", True)


@pytest.mark.parametrize("head", ["", '<?xml version="1.0"?>'])
def test_a_quoted_web_page_does_not_choose_the_encoding(tmp_path, head):
    page = '<meta charset="iso-8859-1">'
    [case] = read(tmp_path, head + FAILING.replace("a &lt; b", f"<![CDATA[{page}]]>"))
    assert (case.id, case.attempts[0][1]) == ("café", f"größe\n{page}")


@pytest.mark.parametrize("stray", [b"\xff", b"\x81", b"\xe9", b"\xe3\x83", b"\x01\0" * 32])
@pytest.mark.parametrize(
    ("encoding", "name"), [("utf-8", "café"), ("utf-8-sig", "café"), ("Shift_JIS", "テスト"), (None, "plain")]
)
def test_a_stray_byte_costs_neither_a_result_nor_its_name(tmp_path, encoding, name, stray):
    xml = (declared(encoding) if encoding else FAILING).replace("café", name).replace("größe", "size")
    data = xml.encode(encoding or "ascii").replace(b"a &lt;", stray + b" a &lt;")
    assert [(case.id, case.outcome) for case in read(tmp_path, data)] == [(name, "failed")]
    with pytest.raises(UsageError, match="cut off"):
        read(tmp_path, data[:-5])


@pytest.mark.parametrize(
    ("xml", "words"),
    [
        ("", "is empty"),
        ("\n\n<testsuite>\n<testcase", ":4: not well-formed"),
        ("<coverage/>", "not JUnit"),
        ('<!DOCTYPE t [<!ENTITY a "aaa"><!ENTITY b "&a;&a;">]><testsuite name="&b;"/>', "never expanded"),
        ("<testsuite>" * 101 + "</testsuite>" * 101, "deeper than the limit"),
        (f"<testsuite>{'<a/>' * 1000}</testsuite>", "1,000 elements"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_is_refused_by_name(tmp_path, monkeypatch, xml, words):
    monkeypatch.setattr(junit, "ELEMENT_LIMIT", 1000)
    with pytest.raises(UsageError, match=f"report.xml.*{words}"):
        read(tmp_path, xml)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.xml").open("wb") as file:
        file.truncate(SIZE_LIMIT + 1)
    with pytest.raises(UsageError, match=r"huge\.xml is larger than the limit of 128 MiB"):
        read_junit(tmp_path / "huge.xml")


def test_a_crash_log_needs_only_node_ids_and_names_its_bad_lines(tmp_path):
    full = {"nodeid": "a.py::t", "duration": 3.5, "gpu_id": "2,3", "reason": "it died", "pid": "7"}
    lines = [
        json.dumps(full),
        "",
        '{"nodeid": "b.py::t", "gpu_id": "unknown"}',
        "[1]",
        json.dumps(full),
        '{"node',
    ]
    (tmp_path / "c.jsonl").write_bytes("\r\n".join(lines).encode("utf-16"))
    (first, second), bad = read_crash_log(tmp_path / "c.jsonl")
    attempt = first.attempts[0][0]
    assert (attempt.outcome, attempt.seconds, attempt.devices, len(first.attempts)) == (
        "crashed",
        3.5,
        ("2", "3"),
        2,
    )
    assert (second.id, second.attempts[0][0].devices, bad) == ("b.py::t", (), [4, 6])


@pytest.mark.parametrize("form", ["{0}\r{1}\r", "[\n{0},\n{1}\n]", "# Crashes\n{0},\n{1},\n"])
def test_a_crash_log_may_have_been_through_an_editor(tmp_path, form):
    (tmp_path / "c.jsonl").write_text(form.format('{"nodeid": "a"}', '{"nodeid": "b"}'))
    cases, bad = read_crash_log(tmp_path / "c.jsonl")
    assert ([case.id for case in cases], bad) == (["a", "b"], [])


PIECES = st.sampled_from(
    [
        b"<testcase>",
        b"</testcase>",
        b"<error/>",
        b"<skipped/>",
        b' time="nan"',
        b' line="\xc2\xb2" file="f"',
        b"&",
        b"<![CDATA[",
    ]
) | st.binary(max_size=4)


@given(st.lists(st.tuples(st.integers(0, 160), st.integers(0, 8), PIECES), max_size=3))
def test_any_damage_to_junit_is_read_or_refused(tmp_path, edits):
    data = bytearray(declared("utf-8").encode())
    for place, length, piece in edits:
        data[place : place + length] = piece
    with suppress(UsageError):
        assert all(case.id and case.outcome in OUTCOMES for case in read(tmp_path, bytes(data)))


SCALARS = st.none() | st.floats() | st.integers() | st.text(max_size=5) | st.lists(st.integers(), max_size=1)
RECORDS = st.dictionaries(st.sampled_from(["nodeid", "duration", "gpu_id", "reason", "signal"]), SCALARS)


@given(st.lists(RECORDS.map(json.dumps) | st.text('{}]"a:', min_size=1), max_size=4))
def test_every_line_of_a_crash_log_is_a_crash_or_is_named(tmp_path, lines):
    (tmp_path / "c.jsonl").write_text("\n".join(lines))
    cases, bad = read_crash_log(tmp_path / "c.jsonl")
    assert sum(len(case.attempts) for case in cases) + len(bad) == len(lines)
    assert all(0 <= attempt.seconds < 1e9 for case in cases for attempt, _ in case.attempts)
