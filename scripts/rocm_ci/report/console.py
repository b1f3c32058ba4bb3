"""How a run, or `triage`, ends in the terminal: the verdict, and then what the reader must act on."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rocm_ci.journal.model import Problem
from rocm_ci.journal.records import OUTCOMES
from rocm_ci.report import wording
from rocm_ci.report.model import Report
from rocm_ci.report.reproduce import from_here, next_command
from rocm_ci.text import one_line, printable
from rocm_ci.verdict.failures import Cause
from rocm_ci.words import count, some_of

LINES_FOR_ONE = 15  # Where one cause or problem blocks.
MOST_LINES = 60
_ALL = 10**9
_CRASHES_NAMED = 30
_REMARKS = 20


class _Detail(NamedTuple):
    """How much is shown of each cause."""

    tests: int
    lines: int
    advice: bool


_DETAILS = (_Detail(3, 5, True), _Detail(3, 4, True), _Detail(2, 3, False), _Detail(1, 2, False))


def final_summary(report: Report, verbose: bool = False, most: int = MOST_LINES) -> str:
    """With `verbose`, every cause and list comes first."""
    if built := report.wheels:
        heading = f"Built {count(len(built), 'wheel')} into {built[0].parent}:"
        return "\n  ".join([heading, *(one.name for one in built)])
    return f"\n{_joined([*(_everything(report) if verbose else ()), _ending(report, most - 1, verbose)])}"


def _ending(report: Report, most: int, verbose: bool) -> list[str]:
    items: list[Problem | Cause] = [*report.blocking_problems, *report.blocking_causes]
    room = min(most, LINES_FOR_ONE - 1) if len(items) == 1 else most
    remarks = _remarks(report)
    # The least of one cause, and the lines around it, leave this much for the remarks.
    if len(remarks) > (fit := min(_REMARKS, room - 11 * bool(items))) and not verbose:
        remarks[fit - 1 :] = [
            f"{len(remarks) - fit + 1:,} more warnings and notes are left out (--verbose lists them)."
        ]
    for detail in _DETAILS:
        if len(lines := _layout(report, items, len(items), detail, remarks, verbose)) <= room:
            return lines
    for shown in range(min(len(items), room // 4), 1, -1):
        if len(lines := _layout(report, items, shown, detail, remarks, verbose)) <= room:
            return lines
    return _layout(report, items, 1, detail, remarks, verbose)


def _layout(
    report: Report,
    items: list[Problem | Cause],
    shown: int,
    detail: _Detail,
    remarks: list[str],
    verbose: bool,
) -> list[str]:
    lines, hint = [wording.headline(report)], "" if verbose else " (--verbose lists them)"
    for item in items[:shown]:
        lines += [
            "",
            *(_cause(report, item, detail) if isinstance(item, Cause) else _problem(report, item, detail)),
        ]
    lines += [""] * bool(items)
    if left := items[shown:]:
        kinds = Counter("cause" if isinstance(one, Cause) else "problem" for one in left)
        lines.append(
            f"Left out: {' and '.join(count(size, f'more {kind}') for kind, size in kinds.items())}{hint}."
        )
    named = {one for item in items[:shown] if isinstance(item, Cause) for one in _ids(item)[: detail.tests]}
    crashed = list(
        dict.fromkeys(
            one.id for one in report.dispositions if one.outcome == "crashed" and one.id not in named
        )
    )
    if crashed:
        listed = some_of(list(map(one_line, crashed)), _CRASHES_NAMED)
        lines.append(f"{'Also crashed' if named else 'Crashed'}: {listed}")
    if others := wording.other_failures(report):
        lines.append(f"{others.removesuffix('.')}{hint}.")
    totals = wording.totals(report)
    last = [
        "" if totals in lines[0] else f"{totals[0].upper()}{totals[1:]}.",
        wording.compared_with(report),
        f"Report: {from_here(report.page)}" if report.page else "",
    ]
    return [*lines, *remarks, *filter(None, [" ".join(filter(None, last))])]


def _remarks(report: Report) -> list[str]:
    lesser = [problem for problem in report.problems if problem not in report.blocking_problems]
    return [
        *(wording.problem_line(report, problem) for problem in lesser),
        *(f"Warning: {one_line(line, 2000)}" for line in wording.warnings(report)),
        *(f"Note: {note}" for note in wording.notes(report)),
    ]


def _ids(cause: Cause) -> list[str]:
    return list(dict.fromkeys(test.id for test in cause.tests if test.kind != "stage" or not cause.blocks))


def _cause(report: Report, cause: Cause, detail: _Detail) -> Iterator[str]:
    ids, first = _ids(cause), {test.id: test for test in reversed(cause.tests)}
    facts = [
        count(len(ids), "test") * (len(ids) > 1),
        cause.where,
        *wording.cause_tags(cause, new=False),
        cause.owner and f"owner {cause.owner}",
        cause.issue,
    ]
    told = "; ".join(filter(None, facts))
    yield one_line(cause.name) + f"  ({one_line(told)})" * bool(told)
    for number, name in enumerate(ids[: detail.tests], 1):
        more = f"    and {len(ids) - number:,} more" * (number == detail.tests < len(ids))
        ending = (
            "" if first[name].outcome == "not-run" else f"    {wording.how_it_ended(report, first[name])}"
        )
        yield f"    {one_line(name)}{ending}{more}"
    if cause.tests[0].outcome != "not-run":
        yield from (f"    | {line}" for line in wording.telling_lines(cause, detail.lines))
    since = wording.arrival(report, cause)
    if detail.advice:
        yield from (
            f"    {one_line(text, 2000)}" for text in (since and since.sentence, cause.advice) if text
        )
    if found := next_command(cause.tests[0], report.results):
        yield f"    {found[0]}:  {found[1]}"


def _problem(report: Report, problem: Problem, detail: _Detail) -> list[str]:
    lines = [line for line in report.problem_lines(problem) if line not in problem.message]
    return [wording.problem_line(report, problem), *(f"    | {line}" for line in lines[: detail.lines + 2])]


def _everything(report: Report) -> list[list[str]]:
    return [
        *(_whole_cause(report, cause) for cause in report.causes),
        *map(_listing, wording.listings(report, _ALL)),
        *(
            _problem(report, problem, _Detail(0, _ALL, True))
            for problem in wording.problems_by_weight(report)
        ),
        _table(report),
        list(filter(None, [wording.gpu_time(report)])),
    ]


def _whole_cause(report: Report, cause: Cause, tests: int = _ALL, with_rule: bool = False) -> list[str]:
    lines = list(_cause(report, cause, _Detail(tests, _ALL, True)))
    if since := wording.arrival(report, cause):
        lines += [f"    {one_line(part, 2000)}" for part in since[1:] if part]
    if with_rule and cause.rule:
        lines += [
            f"    {wording.AS_A_RULE}",
            *(f"      {line}" for line in wording.shown_rule(cause.rule).split("\n")),
        ]
    return lines


def triage_summary(report: Report, passing: int, failing: int) -> str:
    skipped = [f"Skipped: {report.totals['skipped']}"] if report.totals["skipped"] else []
    blocks = [
        *(_whole_cause(report, cause, 3, with_rule=True) for cause in report.causes),
        *map(_listing, wording.listings(report, _ALL, of_rules=True)),
        *(_problem(report, problem, _DETAILS[0]) for problem in wording.problems_by_weight(report)),
        [*map(one_line, report.warning_lines), *skipped, f"Passing: {passing}", f"Failing: {failing}"],
    ]
    return _joined(blocks)


def _joined(blocks: list[list[str]]) -> str:
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


def _listing(listing: wording.ReportList) -> list[str]:
    lines = [f"  {subject}  ({remark})" if remark else f"  {subject}" for subject, remark in listing.entries]
    return [f"{listing.title}:", *lines]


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
