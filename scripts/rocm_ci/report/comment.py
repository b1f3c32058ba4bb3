"""The comment on a pull request. It holds only what is the author's to mend, and where to go from there."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rocm_ci.report import wording
from rocm_ci.report.markdown import ICONS, block, code, link, prose, with_compare
from rocm_ci.report.model import Report
from rocm_ci.report.reproduce import reproduce
from rocm_ci.text import one_line
from rocm_ci.verdict.failures import Cause
from rocm_ci.words import count

CAUSES_SHOWN = 3  # With their lines. Further ones take a line each.
CAUSES_NAMED = 8
PROBLEMS_SHOWN = 3
WARNINGS_SHOWN = 3
JOBS_LINKED = 10
_TESTS_SHOWN = 2
_LINES_SHOWN = 4
PAGE_LINK = "Report page"


class Links(NamedTuple):
    page: str = ""
    red_jobs: Mapping[str, str] = {}  # The address of each one's log, by its title.
    rerun: str = ""  # A sentence, in Markdown.

    def paragraph(self) -> str:
        logs = [link(address, f"Log of {code(title)}") for title, address in self.red_jobs.items()]
        more = [f"{len(logs) - JOBS_LINKED:,} more red jobs"] * (len(logs) > JOBS_LINKED)
        places = " · ".join([*[link(self.page, PAGE_LINK)] * bool(self.page), *logs[:JOBS_LINKED], *more])
        return "\n".join(filter(None, [places, self.rerun]))


def render(report: Report, links: Links = Links()) -> str:  # noqa: B008 - It is a tuple.
    """It also opens the job summary."""
    return "\n\n".join(filter(None, [*_paragraphs(report), links.paragraph()])) + "\n"


def _paragraphs(report: Report) -> Iterator[str]:
    yield f"## {ICONS[report.status]} {prose(wording.headline(report))}"
    problems, causes, warnings = report.blocking_problems, report.blocking_causes, wording.warnings(report)
    for number, problem in enumerate(problems[:PROBLEMS_SHOWN]):
        lines = [] if number else report.problem_lines(problem)[: _LINES_SHOWN + 2]
        yield prose(wording.problem_line(report, problem)) + ("\n" + block("\n".join(lines)) if lines else "")
    whole = CAUSES_SHOWN - bool(problems)
    yield from (_cause(report, cause) for cause in causes[:whole])
    yield "\n".join(
        f"- {code(one.name)} · {count(len(one.tests), 'test')}" for one in causes[whole:CAUSES_NAMED]
    )
    sizes = {
        "problem": len(problems) - PROBLEMS_SHOWN,
        "cause": len(causes) - CAUSES_NAMED,
        "warning": len(warnings) - WARNINGS_SHOWN,
    }
    left = " and ".join(count(size, f"more {what}") for what, size in sizes.items() if size > 0)
    totals = wording.totals(report)
    sentences = [
        f"In all: {totals}." * (totals not in wording.headline(report)),
        wording.compared_with(report),
        wording.other_failures(report),
        left and f"The report has {left}.",
    ]
    yield prose(" ".join(filter(None, sentences)))
    yield "\n".join(f"- ⚠️ {prose(warning)}" for warning in warnings[:WARNINGS_SHOWN])


def _cause(report: Report, cause: Cause) -> str:
    tests = list({test.id: test for test in reversed(cause.tests) if test.kind != "stage"}.values())[::-1]
    facts = [
        count(len(tests), "test") * (len(tests) > 1),
        cause.where,
        cause.owner and f"owner {cause.owner}",
    ]
    issue = wording.link(cause.issue)
    lines = [
        " · ".join(
            [
                f"**{code(cause.name)}**",
                *map(prose, filter(None, facts)),
                *([link(issue, "issue")] if issue else []),
            ]
        )
    ]
    lines += [
        f"- {code(test.id)} {prose(wording.how_it_ended(report, test))}" for test in tests[:_TESTS_SHOWN]
    ]
    if since := wording.arrival(report, cause):
        lines.append(f"- {with_compare(since.sentence, since.compare)}")
    if tests[0].outcome == "not-run":
        return "\n".join(lines)
    if command := reproduce(tests[0]):
        lines.append(
            f"- Run it again: {code(command)}"
            if command == one_line(command, 2000)
            else "- The report has a command that runs it again."
        )
    evidence = wording.telling_lines(cause, _LINES_SHOWN)
    return "\n".join([*lines, *([block("\n".join(evidence))] if evidence else [])])
