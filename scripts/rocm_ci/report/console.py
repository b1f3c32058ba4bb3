"""The final summary of a run, and the answer of `rocm-ci triage`, as plain text."""

from collections import Counter
from collections.abc import Iterator

from rocm_ci.journal.records import OUTCOMES
from rocm_ci.report import wording
from rocm_ci.report.model import Report
from rocm_ci.report.reproduce import reproduce
from rocm_ci.text import one_line, printable
from rocm_ci.verdict.failures import Cause
from rocm_ci.words import count

CAUSES_SHOWN = 15
PROBLEMS_SHOWN = 30
ENTRIES_SHOWN = 100
TESTS_SHOWN = 3


def final_summary(report: Report) -> str:
    """The summary that ends a run. The verdict comes last, where a terminal leaves the eye."""
    if built := report.wheels:
        return "\n  ".join(
            [f"Built {count(len(built), 'wheel')} into {built[0].parent}:", *(one.name for one in built)]
        )
    blocks = [
        _causes(report, CAUSES_SHOWN),
        *map(_listing, wording.listings(report, ENTRIES_SHOWN)),
        _problems(report),
        [f"Note: {note}" for note in wording.notes(report)],
        _table(report),
        [
            *filter(None, [wording.gpu_time(report)]),
            *map(one_line, report.warning_lines),
            wording.headline(report),
        ],
    ]
    return f"\n{_joined(blocks)}" + (f"\nReport: {report.page}" if report.page else "")


def triage_summary(report: Report, passing: int, failing: int) -> str:
    skipped = [f"Skipped: {report.totals['skipped']}"] if report.totals["skipped"] else []
    blocks = [
        _causes(report, len(report.causes), with_rules=True),
        *map(_listing, wording.listings(report, ENTRIES_SHOWN, of_rules=True)),
        _problems(report),
        [*map(one_line, report.warning_lines), *skipped, f"Passing: {passing}", f"Failing: {failing}"],
    ]
    return _joined(blocks)


def _joined(blocks: list[list[str]]) -> str:
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


def _causes(report: Report, limit: int, with_rules: bool = False) -> list[str]:
    causes = report.causes
    lines = [line for cause in causes[:limit] for line in _cause(report, cause, with_rules)]
    return ["Causes:", *lines, *_more(len(causes) - limit)] if causes else []


def _cause(report: Report, cause: Cause, with_rule: bool) -> Iterator[str]:
    tags = wording.cause_tags(cause)
    yield f"{len(cause.tests):>6}  {one_line(cause.name)}" + (f"  [{', '.join(tags)}]" if tags else "")
    ids = list(dict.fromkeys(test.id for test in cause.tests))
    details = [
        one_line(wording.cause_facts(report, cause)),
        *filter(None, [cause.issue and one_line(cause.issue), cause.advice]),
        *(one_line(part, 2000) for part in wording.arrival(report, cause) or () if part),
        *(f"| {line}" for line in cause.lines),
        *map(one_line, ids[:TESTS_SHOWN]),
        *([f"and {len(ids) - TESTS_SHOWN:,} more"] if len(ids) > TESTS_SHOWN else []),
    ]
    if cause.blocks and not with_rule and (command := reproduce(cause.tests[0])):
        details += f"Reproduce: {command[:2000]}".split("\n")
    if with_rule and cause.rule:
        details += [wording.AS_A_RULE, *(f"  {line}" for line in wording.shown_rule(cause.rule).split("\n"))]
    yield from (f"        {line}" for line in details)


def _listing(listing: wording.ReportList) -> list[str]:
    lines = [f"  {subject}  ({remark})" if remark else f"  {subject}" for subject, remark in listing.entries]
    return [f"{listing.title}:", *lines, *_more(listing.size - len(lines))]


def _problems(report: Report) -> list[str]:
    problems = wording.problems_by_weight(report)
    lines = ["Problems:"] if problems else []
    for problem in problems[:PROBLEMS_SHOWN]:
        lines.append(f"  {wording.problem_line(report, problem)}")
        lines += [f"    | {line}" for line in report.problem_lines(problem)]
    return lines + _more(len(problems) - PROBLEMS_SHOWN)


def _table(report: Report) -> list[str]:
    if len(report.by_stage) < 2:
        return []
    shown = [outcome for outcome in OUTCOMES if report.totals[outcome]]
    rows = [["mode", "stage", "total", *shown]]
    for (mode, stage), tests in report.by_stage.items():
        counts = Counter(test.outcome for test in tests)
        rows.append(
            [one_line(mode), one_line(stage), f"{len(tests):,}", *(f"{counts[name]:,}" for name in shown)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{'<' if index < 2 else '>'}{width}}}" for index, width in enumerate(widths))
    return [layout.format(*row) for row in rows]


def _more(number: int) -> list[str]:
    return [f"  and {number:,} more, in results.json and report.html"] if number > 0 else []
