"""The job summary: it opens as the comment does, and has all else folded. It fits a limit in bytes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from rocm_ci.journal.model import Problem
from rocm_ci.report import comment, wording
from rocm_ci.report.markdown import block, code, link, prose, with_compare
from rocm_ci.report.model import Report
from rocm_ci.report.reproduce import reproduce
from rocm_ci.text import printable
from rocm_ci.verdict.failures import Cause
from rocm_ci.verdict.policy import problem_blocks
from rocm_ci.words import count

SUMMARY_LIMIT = 1_000_000  # GitHub drops a job summary of over 1 MiB whole.
CAUSES_SHOWN = 100
ENTRIES_SHOWN = 100
TESTS_SHOWN = 10
_ROOM_FOR_THE_CUT = 600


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


def render(report: Report, links: comment.Links = comment.Links(), limit_bytes: int = SUMMARY_LIMIT) -> str:  # noqa: B008
    title = f"{comment.render(report, links)}\n"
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


def _folded(title: str, size: int, items: list[str], head: str = "") -> _Section:
    opening = f"<details><summary>{title} ({size:,})</summary>\n\n{head}"
    return _Section(title.lower(), size, items, opening, "\n\n</details>")


def _sections(report: Report) -> Iterator[_Section]:
    problems = wording.problems_by_weight(report)
    yield _folded("Problems", len(problems), [_problem(report, one) for one in problems[:ENTRIES_SHOWN]])
    causes = [cause for cause in report.causes if any(test.kind != "stage" for test in cause.tests)]
    yield _folded("Causes", len(causes), [_cause(report, cause) for cause in causes[:CAUSES_SHOWN]])
    yield _table(report)
    notes = [*wording.warnings(report), *wording.notes(report), *filter(None, [wording.gpu_time(report)])]
    yield _folded("Warnings and notes", len(notes), [f"- {prose(note)}" for note in notes])
    for title, size, entries in wording.listings(report, ENTRIES_SHOWN):
        yield _folded(
            title, size, [f"- {code(subject)} {prose(remark)}".rstrip() for subject, remark in entries]
        )


def _table(report: Report) -> _Section:
    modes = list(dict.fromkeys(mode for mode, _ in report.by_stage))
    stages = list(dict.fromkeys(stage for _, stage in report.by_stage))
    rows = [
        f"| {prose(mode)} | {' | '.join(_cell(report, mode, stage) for stage in stages)} |" for mode in modes
    ]
    head = f"| mode | {' | '.join(map(prose, stages))} |\n|---{'|---' * len(stages)}|\n"
    return _folded("Modes", len(rows), rows, head)


def _cell(report: Report, mode: str, stage: str) -> str:
    if (mode, stage) not in report.by_stage:
        return ""
    tests = [test for test in report.by_stage[mode, stage] if test.kind != "stage"]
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


def _cause(report: Report, cause: Cause) -> str:
    tags = "".join(f" · {tag}" for tag in wording.cause_tags(cause))
    facts = prose(wording.cause_facts(report, cause))
    if cause.issue:
        address = wording.link(printable(cause.issue))
        facts += f"; {link(address, 'issue') if address else code(cause.issue)}"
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
    is_the_authors = cause.blocks and cause.tests[0].job.first.base
    parts = [
        f"#### {code(cause.name)} · {count(len(cause.tests), 'test')}{tags}",
        f"{facts}. {prose(cause.advice)}".rstrip(),
        *([with_compare(since.sentence, since.compare)] if since else []),
        *evidence,
        "\n".join(tests),
        *(["Reproduce the first:", block(command[:8000], "sh")] if command else []),
        *(["Find the first bad commit:", block(since.bisect[:8000], "sh")] if since and since.bisect else []),
        *(
            [wording.AS_A_RULE, block(wording.shown_rule(cause.rule), "yaml")]
            if cause.rule and not is_the_authors
            else []
        ),
    ]
    return "\n\n".join(parts) + "\n"
