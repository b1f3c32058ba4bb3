"""The sentences and lists that the terminal, the summary and the page share. All of it is plain text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from rocm_ci.journal.model import Note, Problem, TestResult, own_attempts
from rocm_ci.journal.records import FAILURES, OUTCOMES, RED
from rocm_ci.plan import DEFAULT_RULES
from rocm_ci.report.model import Report
from rocm_ci.report.reproduce import explain_command, suggests_pollution
from rocm_ci.text import one_line
from rocm_ci.verdict.changes import differences
from rocm_ci.verdict.failures import Cause
from rocm_ci.verdict.left_out import in_brief, left_out_of
from rocm_ci.verdict.lost_tests import Vanished
from rocm_ci.verdict.policy import Disposition, problem_blocks
from rocm_ci.words import count, duration, short_commit, some_of

_RED_FIRST = sorted(OUTCOMES, key=lambda outcome: outcome not in RED)
_NEIGHBOURS_NAMED = 3
_OUTCOMES = {
    "timeout": "timed out",
    "not-run": "not run",
    "error": "with an error",
    "xfailed": "failed as expected",
    "xpassed": "passed unexpectedly",
}
_ENDINGS = {
    "setup": "`setup` failed",
    "build": "the build failed",
    "install": "the install failed",
    "cancelled": "the run was cancelled",
}
_DISPOSITIONS = {
    Disposition.OLD: "failed before too",
    Disposition.KNOWN_ISSUE: "tolerated",
    Disposition.ALLOWED: "allowed to fail",
}
_WHY_NOT_BLOCKING = {  # For one, and for several.
    Disposition.OLD: ("also happens at {}", "also happen at {}"),
    Disposition.KNOWN_ISSUE: ("is tolerated as a known issue", "are tolerated as known issues"),
    Disposition.ALLOWED: ("is in a stage that may fail", "are in stages that may fail"),
}

AS_A_RULE = f"As a known issue, for {DEFAULT_RULES}. To let it pass, add `tolerate: true`:"


class ReportList(NamedTuple):
    title: str
    size: int
    entries: list[tuple[str, str]]  # The first few: an id, a path or a name, and a remark on it.


def outcome_counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{counts[one]:,} {_OUTCOMES.get(one, one)}" for one in _RED_FIRST if counts.get(one))


def headline(report: Report) -> str:
    """The verdict, and what decided it."""
    status, problems = report.status.capitalize(), report.blocking_problems
    blocking = [test for test in report.dispositions if report.blocks(test) and test.kind != "stage"]
    failed = [test for test in blocking if test.outcome != "not-run"]
    told = [problem for problem in problems if problem.code in _ENDINGS]
    parts = list(dict.fromkeys(_ENDINGS[problem.code] for problem in told))
    if failed:
        parts.append(count(len(failed), "new failure" if report.new.issuperset(failed) else "failure"))
    if not_run := len(blocking) - len(failed):
        parts.append(f"{count(not_run, 'test')} did not run")
    if others := len(problems) - len(told):
        parts.append(count(others, "problem"))
    if report.status == "green":
        counts = totals(report) + "; none of the failures blocks" * bool(report.dispositions)
        parts = ["no new failures" if Disposition.OLD in report.dispositions.values() else counts]
        if not report.by_stage and left_out_of(report.results):
            parts = ["no stage had to run"]
    return f"{status}: {', '.join(parts) or 'a stage did not run'}"


def totals(report: Report) -> str:
    """The count of each outcome. A stage that never listed its tests has none."""
    return (
        outcome_counts(Counter(test.outcome for test in report.tests if test.kind != "stage"))
        or "no tests ran"
    )


def compared_with(report: Report) -> str:
    if not (report.changes and report.tests):
        return ""
    bases = {job.first.base.commit for job in report.results.jobs if job.first.base}
    return f"Compared with {'the base, ' * (bases == {report.changes.commit})}{report.changes.source}."


def other_failures(report: Report) -> str:
    """Counts the failures that do not block."""
    sentences = []
    for disposition, why in _WHY_NOT_BLOCKING.items():
        tests = [
            test for test, one in report.dispositions.items() if one is disposition and test.kind != "stage"
        ]
        if tests:
            causes = count(len({report.cause_names[test] for test in tests}), "cause")
            what = count(len(tests), "failure" if report.status == "green" else "other failure")
            source = report.changes.source if report.changes else ""
            sentences.append(f"{what}, of {causes}, {why[len(tests) > 1].format(source)}.")
    return " ".join(sentences)


def warnings(report: Report) -> list[str]:
    """As people read them."""
    repeated = {one.message for one in report.warnings if one.is_told_otherwise}
    lines = [line for line in report.warning_lines if line not in repeated]
    return [*lines, *filter(None, [in_brief(left_out_of(report.results))])]


def telling_lines(cause: Cause, most: int) -> list[str]:
    """So many of its decisive lines, with the one that decided among them."""
    at = next(
        (number for number, line in enumerate(cause.lines) if cause.line and cause.line[:200] in line), 0
    )
    start = max(min(at - 1 if most > 1 else at, len(cause.lines) - most), 0)
    folder = cause.tests[0].job.first.directory.rstrip("/")
    return [line.replace(f"{folder}/", "") if folder else line for line in cause.lines[start : start + most]]


def how_it_ended(report: Report, test: TestResult) -> str:
    """Such as "failed 2 of 2 times; passes on the base (abc1234)"."""
    attempts, failed = own_attempts(test.attempts), test.failed_attempts
    what = "ended with an error" if test.outcome == "error" else _OUTCOMES.get(test.outcome, test.outcome)
    if test.outcome == "crashed" and test.decisive and test.decisive.signal:
        what += f" ({test.decisive.signal})"
    if failed and attempts[1:]:
        what = f"{'failed' if test.outcome == 'flaky' else what} {len(failed)} of {len(attempts)} times"
    return "; ".join(filter(None, [what, before_the_change(report, test)]))


def gpu_time(report: Report) -> str | None:
    if not (used := report.gpu_seconds):
        return None
    total, on_cpu = sum(used.values()), not any(execution.arch for execution in report.results.executions)
    uses = ", ".join(f"{use} {duration(seconds)} ({seconds / total:.0%})" for use, seconds in used.items())
    return f"GPU time{' (on the CPU)' if on_cpu else ''}: {duration(total)}; {uses}."


def cause_tags(cause: Cause, new: bool = True) -> list[str]:
    tags = ["known issue"] * cause.known
    if cause.new and new:
        tags.insert(0, "new" if cause.new == len(cause.tests) else f"{cause.new:,} of them new")
    if not cause.blocks:
        tags.append(_DISPOSITIONS[cause.disposition])
    return tags


def cause_facts(report: Report, cause: Cause) -> str:
    outcomes = outcome_counts(Counter(test.outcome for test in cause.tests))
    before = before_the_change(report, cause.tests[0])
    return "; ".join(filter(None, [outcomes, cause.where, before, cause.owner and f"owner {cause.owner}"]))


def before_the_change(report: Report, test: TestResult) -> str:
    """What became of a red test where it was compared, such as "passes on the base (abc1234)"."""
    if not report.changes or not (previous := report.changes.previous.get(test)) or not previous.commit:
        return ""
    base, commit = test.job.first.base, short_commit(previous.commit)
    place = f"on the base ({commit})" if base and base.commit == previous.commit else f"at commit {commit}"
    if previous.tried and previous.tried.after:
        place += f" after the same {count(previous.tried.after, 'test')}"
    if previous.outcome != "failed":
        verbs = {"passed": "passes", "flaky": "is flaky", "skipped": "is skipped", "absent": "does not exist"}
        return f"{verbs[previous.outcome]} {place}"
    if previous.keys and not previous.has(report.keys.get(test)):
        return f"fails in another way {place}"
    return f"also fails {place}" if previous.is_steady else f"failed only once {place}"


class Arrival(NamedTuple):
    """Since when a cause has been there."""

    sentence: str
    compare: str | None  # An address at which to compare the two commits.
    bisect: str | None  # The command that finds the first bad commit between them.


def arrival(report: Report, cause: Cause) -> Arrival | None:
    if not cause.since:
        return None
    (good, bad, commits), test = cause.since
    flaky = _flakiness(report, test)
    if flaky and report.changes and test in report.changes.flaky and test.outcome == "flaky":
        return Arrival(f"It was {flaky}.", None, None)
    changed = differences(good, bad, test.mode, test.stage)
    also = f" Between those runs, this changed too: {'; '.join(changed)}." * bool(changed)
    if not (good and good.commit and bad and bad.commit):
        return (
            Arrival(f"Since it last passed, this changed: {'; '.join(changed)}.", None, None)
            if changed
            else None
        )
    if good.commit == bad.commit:
        return Arrival(f"It passed and failed at one commit, {short_commit(good.commit)}.{also}", None, None)
    home = link(test.job.first.url)
    if commits == 1:
        by = f" by {bad.author}" * bool(bad.author)
        address = home and f"{home}/commit/{quote(bad.commit)}"
        return Arrival(
            f'It broke in {short_commit(bad.commit)}{by}: "{one_line(bad.subject)}".{also}', address, None
        )
    among = f"one of {commits:,} commits" if commits else "one of the commits"
    return Arrival(
        f"It broke in {among}, {short_commit(good.commit)}..{short_commit(bad.commit)}.{also}",
        home and f"{home}/compare/{quote(good.commit)}...{quote(bad.commit)}",
        explain_command(test, report.results, good.commit),
    )


def link(issue: str | None) -> str | None:
    """The issue, if it is an address that is safe to link to."""
    return issue if issue and issue.startswith(("https://", "http://")) and " " not in issue else None


def problem_line(report: Report, problem: Problem) -> str:
    severity = "problem" if problem_blocks(problem) else "allowed to fail" if problem.red else "warning"
    shard = problem.job and problem.job.id.shard
    origin = [problem.job and problem.job.id.mode, problem.stage, shard and f"shard {shard}"]
    where = ", ".join(part for part in origin if part and part not in problem.message)
    placed = where and len(report.by_stage) + len(report.results.executions) > 2
    return f"{severity.capitalize()}{f' in {where}' if placed else ''}: {one_line(problem.message, 2000)}"


def problems_by_weight(report: Report) -> list[Problem]:
    return sorted(
        report.problems, key=lambda problem: (not problem_blocks(problem), problem.severity != "unsound")
    )


def notes(report: Report) -> list[str]:
    """The notes to show. One that several modes gave stands once."""
    alike: dict[str, list[Note]] = defaultdict(list)
    for note in report.notes:
        alike[one_line(note.message, 2000)].append(note)
    everywhere = {mode for mode, _ in report.by_stage}
    lines = []
    for message, group in alike.items():
        modes = dict.fromkeys(note.job.id.mode for note in group if note.job)
        lines.append(f"{', '.join(modes)}: {message}" if 0 < len(modes) < len(everywhere) else message)
    return lines


def finding(report: Report, test: TestResult) -> str:
    """What the retries of a test showed."""
    parts = []
    if found := test.finding:
        parts.append(found.message if found.kind in found.message else f"{found.kind}: {found.message}")
        around = {"Shared its card": found.neighbours, "Ran before it": found.predecessors[::-1]}
        parts += [f"{label}: {some_of(ids, _NEIGHBOURS_NAMED)}" for label, ids in around.items() if ids]
    elif any(attempt.bystander for attempt in test.attempts):
        parts.append("Another card's reset ended its first attempt")
    elif test.outcome == "flaky" and test.decisive and test.decisive.message:
        parts.append(f"At first: {test.decisive.message}")
    parts.append(_flakiness(report, test).capitalize())
    return " ".join(f"{one_line(part, 600).rstrip('.')}." for part in parts if part)


def listings(report: Report, limit: int, of_rules: bool = False) -> list[ReportList]:
    """The lists of tests, files and rules, or just `of_rules`. None is empty, or longer than `limit`."""
    found = []
    several = len(report.by_stage) > 1

    def add(title: str, items: Sequence[Any], describe: Callable[[Any], tuple[str, str]]) -> None:
        if items:
            shown = [(one_line(name), one_line(text, 2000)) for name, text in map(describe, items[:limit])]
            found.append(ReportList(title, len(items), shown))

    def entry(test: TestResult | Vanished, *remarks: str) -> tuple[str, str]:
        return test.id, "; ".join(filter(None, [f"{test.mode}, {test.stage}" * several, *remarks]))

    red = [test for test in report.tests if test.outcome in FAILURES] if report.causes else []
    for title, outcome in (("Crashed tests", "crashed"), ("Timed-out tests", "timeout")):
        add(
            title,
            [test for test in red if test.outcome == outcome],
            lambda test: entry(test, _ending(report, test)),
        )
    files = report.failed_files
    add("Files with failures", list(files), lambda path: (path, outcome_counts(files[path])))
    add("Retried tests", report.retried, lambda test: entry(test, test.outcome, _retries(report, test)))
    if changes := report.changes:
        since, skipped = f"since {changes.source}", changes.newly_skipped
        new = [one for one in changes.new if one.kind != "stage"]
        add(f"New failures {since}", new, lambda test: entry(test, test.outcome, _flakiness(report, test)))
        add(f"Fixed {since}", changes.fixed, entry)
        add(f"Gone {since}", report.vanished, entry)
        add(f"Newly skipped {since}", skipped, lambda test: entry(test, test.attempts[-1].message))
    add("Stages left out", left_out_of(report.results), lambda one: (one.stage, f"{one.mode}; {one.why}"))
    rules = len(found)
    add("Tolerated tests that now pass", report.tolerated_but_passing, lambda pair: entry(*pair))
    add("Rules that matched nothing", report.unused_rules, lambda name: (name, ""))
    return found[rules:] if of_rules else found


def _retries(report: Report, test: TestResult) -> str:
    """Words for what retries showed. For a reproducible failure, the tests around it are beside the point."""
    found = test.finding
    if suggests_pollution(test):
        return f"{finding(report, test)} To find out why: `{explain_command(test, report.results)}`"
    return (
        f"reproducible: {found.message}" if found and found.kind == "reproducible" else finding(report, test)
    )


def _ending(report: Report, test: TestResult) -> str:
    attempt = test.decisive
    assert attempt
    parts = [
        f"{attempt.seconds:.2f} s" if attempt.seconds < 1 else duration(attempt.seconds),
        attempt.signal if test.outcome == "crashed" else None,
        attempt.phase not in (None, "call") and f"in {attempt.phase}",
        attempt.devices and f"GPU {','.join(attempt.devices)}",
        attempt.shortened and "cut short, since other cases of its function hang",
        report.is_tolerated(test) and "tolerated",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def _flakiness(report: Report, test: TestResult) -> str:
    rate = report.history.flake_rate(test)
    return f"flaky in {rate:.0%} of its recent runs" if rate else ""


def shown_rule(rule: str) -> str:
    """A drafted rule where room is short. Part of one would miss its own tests, so it is whole or absent."""
    return rule if len(rule) <= 4000 else "# Too long to show here. Copy it from report.html or results.json."
