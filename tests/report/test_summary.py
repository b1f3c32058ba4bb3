"""summary.md, read as a Markdown renderer reads it."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from rocm_ci.report import markdown
from rocm_ci.report.summary import render
from rocm_ci.text import one_line, printable
from support.journals import MEMORY_FAULT, Concluded, Ran, rules_of, write_job

to_html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
MARKUP = "</pre></details><img src=x> **b** [l](https://e.example) @team #1 | `` ```\n\n# h"


def tags(page):
    return set(re.findall(r"<(\w+)", page))


def test_the_verdict_the_causes_and_the_table_come_in_that_order(tmp_path):
    for mode in ("py3.12", "asan"):
        crash = Ran("t.py::test_fft", "crashed" if mode == "asan" else "passed", MEMORY_FAULT)
        write_job(tmp_path, {"single": [crash], "multi": [Ran("t.py::test_ring")]}, mode)
    summary = Concluded(tmp_path).read("summary.md")
    parts = [
        "## ❌ Red: 1 failure",
        MEMORY_FAULT,
        "1 crashed, 3 passed",
        "<details>",
        "#### `GPU memory fault` · 1 test",
        "AMD_SERIALIZE_KERNEL",
        '- name: "GPU memory fault"',
        "| mode | single | multi |",
        "| py3.12 | ✅ 1 passed | ✅ 1 passed |\n| asan | ❌ 1 crashed | ✅ 1 passed |",
    ]
    places = [summary.index(part) for part in parts]
    assert places == sorted(places)
    assert "table" in tags(to_html(summary))


@pytest.mark.parametrize("limit", [100, 6000, 20_000, 65_000, 1_000_000])
def test_it_fits_its_limit_and_says_what_was_cut(tmp_path, limit):
    words = ["".join(chr(0x4E00 + int(digit)) for digit in str(n)) for n in range(150)]
    tests = [Ran(f"t.py::test_{word}", "failed", f"KeyError: {word}\n" + "é" * 900) for word in words]
    report = Concluded(write_job(tmp_path, tests, during=lambda journal: journal.note("Mind this."))).report
    summary = render(report, limit_bytes=limit)
    assert len(summary.encode()) <= limit
    assert summary.startswith("## ❌ Red: 150 failures")
    if limit > 100:
        assert f"Cut to fit: {150 - summary.count('#### ')} of 150 causes" in summary
        assert summary.count("<details>") == summary.count("</details>") and summary.count("```") % 2 == 0
        assert "Mind this." in summary


def test_text_from_tests_and_rules_makes_no_markup(tmp_path):
    def summary(folder, text):
        def remarks(journal):
            journal.problem("other", text, "red", text)
            journal.note(text)
            journal.warn(text)

        rules = rules_of(tmp_path, "- {name: k, test: known, issue: 'javascript:alert(1)'}")
        tests = [Ran(text, "crashed", text, attempt={"message": text}), Ran("known", "failed", text)]
        return to_html(
            Concluded(write_job(folder, {text: tests}, text, during=remarks, rules=rules)).read("summary.md")
        )

    page, plain = summary(tmp_path / "odd", MARKUP), summary(tmp_path / "plain", "words")
    assert tags(page) == tags(plain) and "a" not in tags(page)
    assert all(
        page.count(tag) == plain.count(tag) for tag in ("</details>", "</pre>", "<td>", "<th>", "<strong>")
    )
    assert not re.search("@team|https:", re.sub(r"(?s)<(code|pre)\b.*?</\1>", "", page))


SPICY = st.lists(
    st.sampled_from([*"`*_<>&|\\[]()!#~-=+. \n1a:@$", "```", "&amp;", "</code>"]), max_size=12
).map("".join)


@given(SPICY)
def test_code_and_blocks_render_as_their_own_text(text):
    def shown(markdown):
        page = to_html(markdown)
        assert tags(page) <= {"p", "code", "pre"}
        return html.unescape(re.sub(r"<[^>]*>", "", page)).strip()

    assert shown(markdown.code(text)) == one_line(text)
    assert shown(markdown.block(text)) == printable(text).strip()
    assert re.sub(r"[`\s]", "", shown(markdown.prose(text))) == re.sub(r"[`\s]", "", text)
