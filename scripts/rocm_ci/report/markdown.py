"""The summary for people: the verdict, a mode by stage table, then the causes. It fits a limit in bytes."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import quote

from rocm_ci.journal.model import Problem
from rocm_ci.report import wording
from rocm_ci.report.model import Report
from rocm_ci.report.reproduce import reproduce
from rocm_ci.text import one_line, printable
from rocm_ci.verdict.failures import Cause
from rocm_ci.verdict.policy import problem_blocks
from rocm_ci.words import count

SUMMARY_LIMIT = 1_000_000  # GitHub drops a job summary of over 1 MiB whole.
CAUSES_SHOWN = 100
CAUSES_OPEN = 5
ENTRIES_SHOWN = 100
TESTS_SHOWN = 10
_ROOM_FOR_THE_CUT = 600
_ICONS = {"green": "✅", "red": "❌", "unsound": "⛔"}


@dataclass
class _Section:
    """A part of the summary, whose items are left out from the end when room is short."""

    what: str
    size: int
    items: list[str]
    head: str = ""
    foot: str = ""
    kept: list[str] = field(default_factory=list)

    def fill(self, room: int) -> int:
        """Takes further items while they fit, and returns the bytes that they took."""
        used = 0
        for item in self.items[len(self.kept) :]:
            cost = _size(item) + 1 + (0 if self.kept else _size(self.head + self.foot) + 2)
            if used + cost > room:
                break
            self.kept.append(item)
            used += cost
        return used

    def text(self) -> str:
        return self.head + "\n".join(self.kept) + self.foot + "\n\n" if self.kept else ""


def render(report: Report, *, limit_bytes: int = SUMMARY_LIMIT) -> str:
    title = f"## {_ICONS[report.status]} {wording.headline(report)}\n\n"
    sections = list(_sections(report))
    room = limit_bytes - _size(title) - _ROOM_FOR_THE_CUT
    # First a fair share for each, so that a hundred causes leave room for the notes below them.
    for share in (room // (2 * len(sections)), room):
        for section in sections:
            room -= section.fill(min(share, room))
    cut = [
        f"{part.size - len(part.kept):,} of {part.size:,} {part.what}"
        for part in sections
        if len(part.kept) < part.size
    ]
    note = f"Cut to fit: {', '.join(cut)}. All are in `report.html` and `results.json`.\n" if cut else ""
    text = title + "".join(section.text() for section in sections) + note
    return text.encode()[: max(limit_bytes, 0)].decode(errors="ignore")


def _size(text: str) -> int:
    return len(text.encode())


def _sections(report: Report) -> Iterator[_Section]:
    yield _Section(
        "caveats",
        len(report.warning_lines),
        [f"> **{prose(warning)}**\n>" for warning in report.warning_lines],
    )
    yield _table(report)
    problems = wording.problems_by_weight(report)
    items = [_problem(report, problem) for problem in problems[:ENTRIES_SHOWN]]
    yield _Section("problems", len(problems), items, "### Problems\n\n")
    items = [_cause(report, cause, rank) for rank, cause in enumerate(report.causes[:CAUSES_SHOWN])]
    yield _Section("causes", len(report.causes), items, "### Causes\n\n")
    notes = [*wording.notes(report), *filter(None, [wording.gpu_time(report)])]
    yield _Section("notes", len(notes), [f"- {prose(note)}" for note in notes], "### Notes\n\n")
    for title, size, entries in wording.listings(report, ENTRIES_SHOWN):
        items = [f"- {code(subject)} {prose(remark)}".rstrip() for subject, remark in entries]
        head = f"<details><summary>{title} ({size:,})</summary>\n\n"
        yield _Section(title.lower(), size, items, head, "\n\n</details>")


def _table(report: Report) -> _Section:
    modes = list(dict.fromkeys(mode for mode, _ in report.by_stage))
    stages = list(dict.fromkeys(stage for _, stage in report.by_stage))
    rows = [
        f"| {prose(mode)} | {' | '.join(_cell(report, mode, stage) for stage in stages)} |" for mode in modes
    ]
    head = f"| mode | {' | '.join(map(prose, stages))} |\n|---{'|---' * len(stages)}|\n"
    return _Section("modes", len(rows), rows, head)


def _cell(report: Report, mode: str, stage: str) -> str:
    if (mode, stage) not in report.by_stage:
        return ""
    tests = report.by_stage[mode, stage]
    problems = [
        problem
        for problem in report.problems
        if problem.red and problem.job and problem.job.id.mode == mode and problem.stage in (stage, None)
    ]
    red = [test for test in tests if test in report.dispositions]
    blocks = any(map(report.blocks, red)) or any(problem_blocks(problem) for problem in problems)
    icon = "❌ " if blocks else "⚠️ " if red or problems else "✅ " if tests else ""
    counts = wording.outcome_counts(Counter(test.outcome for test in tests)) or "no tests"
    return icon + counts + (f"; {count(len(problems), 'problem')}" if problems else "")


def _problem(report: Report, problem: Problem) -> str:
    lines = report.problem_lines(problem)
    evidence = "\n" + block("\n".join(lines)) + "\n" if lines else ""
    return f"{prose(wording.problem_line(report, problem))}\n{evidence}"


def _cause(report: Report, cause: Cause, rank: int) -> str:
    tags = "".join(f" · {tag}" for tag in wording.cause_tags(cause))
    facts = prose(wording.cause_facts(report, cause))
    if cause.issue:
        address = wording.link(printable(cause.issue))
        facts += f"; {_issue_link(address) if address else code(cause.issue)}"
    evidence = [block("\n".join(cause.lines))] if cause.lines else []
    modes: dict[str, list[str]] = {}
    for test in cause.tests:
        modes.setdefault(test.id, []).append(test.mode)
    several = len({mode for mode, _ in report.by_stage}) > 1
    tests = [
        f"- {code(name)}" + (f" {prose(', '.join(dict.fromkeys(modes[name])))}" if several else "")
        for name in list(modes)[:TESTS_SHOWN]
    ]
    if len(modes) > TESTS_SHOWN:
        tests.append(f"- and {len(modes) - TESTS_SHOWN:,} more")
    since = wording.arrival(report, cause)
    command = reproduce(cause.tests[0])
    parts = [
        f"#### {code(cause.name)} · {count(len(cause.tests), 'test')}{tags}",
        f"{facts}. {prose(cause.advice)}".rstrip(),
        *(
            [prose(since.sentence) + (f" {_issue_link(since.compare, 'Compare')}" if since.compare else "")]
            if since
            else []
        ),
        *(evidence if rank < CAUSES_OPEN else []),
        f"<details><summary>Tests{', and how to reproduce' if command else ''}</summary>",
        *(evidence if rank >= CAUSES_OPEN else []),
        "\n".join(tests),
        *(["Reproduce the first:", block(command[:8000], "sh")] if command else []),
        *(["Find the first bad commit:", block(since.bisect[:8000], "sh")] if since and since.bisect else []),
        *([wording.AS_A_RULE, block(wording.shown_rule(cause.rule), "yaml")] if cause.rule else []),
        "</details>\n",
    ]
    return "\n\n".join(parts)


_PLAIN_WORD = re.compile(r"""[("']*(?:[^\W_]|[-+=,./%;'"…])*(?:[^\W_]|[…%])?[)"'.,;:?!]*""")
_LINK_LIKE = re.compile(r"www\.|GH-\d|//", re.IGNORECASE)
_WORDS = re.compile(r"`([^`]+)`|(\S+)")
_UNSAFE_IN_LINK = re.compile(r"[^\w:/?#=&%.+~@,;-]")
_PUNCTUATION = re.compile(r"[^\w\s.,=/-]|_")


def code(text: str) -> str:
    """Sets text as inline code, where GitHub finds no mention, reference or address."""
    line = one_line(text, 2000)
    if not re.search(r"[`<|]", line):
        return f"`{line}`" if line else ""
    return f"<code>{_PUNCTUATION.sub(lambda found: f'&#{ord(found[0])};', line)}</code>"


def prose(text: str) -> str:
    """A sentence, with each word that Markdown might act on set as code."""

    def word(found: re.Match[str]) -> str:
        plain = found[2] and len(found[2]) < 80 and _PLAIN_WORD.fullmatch(found[2])
        return found[2] if plain and not _LINK_LIKE.search(found[2]) else code(found[1] or found[2])

    line = _WORDS.sub(word, one_line(text, 2000)).replace("``", "` `")
    return re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", line)  # It would begin a list or a rule.


def block(text: str, language: str = "") -> str:
    text = printable(text)
    if re.search(r"```|<", text):
        return f"<pre>{html.escape(text, quote=False).replace('`', '&#96;')}</pre>"
    return f"```{language}\n{text}\n```"


def _issue_link(address: str, word: str = "issue") -> str:
    return f"[{word}]({_UNSAFE_IN_LINK.sub(lambda found: quote(found[0]), address)})"
