"""Writes `report.html`: one file that works offline. Its script builds the page from the data in it.

Results are stored as columns of numbers, which a browser parses many times faster than objects.
"""

import base64
import hashlib
import html
import json
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timezone
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from rocm_ci.causes.evidence import stored_text
from rocm_ci.journal.model import Job, TestResult
from rocm_ci.journal.records import OUTCOMES, RED, Attempt, Execution
from rocm_ci.report import wording
from rocm_ci.report.model import Report
from rocm_ci.report.reproduce import explain_command, reproduce, suggests_pollution, template
from rocm_ci.report.trends import trends
from rocm_ci.text import clip, printable
from rocm_ci.verdict.failures import Cause
from rocm_ci.verdict.policy import problem_blocks

LOGS_BUDGET = 16 * 2**20
LOG_LIMIT = 128 * 1024
SHORTEST_LOG = 1024
ENTRIES_SHOWN = 1000

_PIECE = 5000
_ASSETS = Path(__file__).with_name("assets")
_OUTCOME_NUMBERS = {outcome: number for number, outcome in enumerate(OUTCOMES)}
_Key = TypeVar("_Key", bound=Hashable)


def write_page(report: Report, path: Path) -> None:
    style, script = (
        "\n".join(file.read_text(encoding="utf-8") for file in sorted(_ASSETS.glob(pattern)))
        for pattern in ("*.css", "*.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    before, after = (_ASSETS / "page.html").read_text(encoding="utf-8").split("<!-- data -->")
    title = wording.headline(report).replace("`", "")
    facts = {"{digest}": digest, "{title}": html.escape(title), "/* style */": style}
    for mark, value in facts.items():
        before = before.replace(mark, value)
    tests, causes = _real(report.tests), _real_causes(report)
    results = _results(report, tests, causes)
    logs = _logs(report, results["attemptNotes"])
    overview = _overview(report, tests, causes)
    with path.open("w", encoding="utf-8") as file:
        file.write(before)
        for name, data in {"overview": overview, "results": results, "logs": logs}.items():
            # With no `<` in it, nothing in the data can end its element.
            file.write(f'<script type="application/json" id="{name}-data">')
            file.writelines(piece.replace("<", "\\u003c") for piece in _json_in_pieces(data))
            file.write("</script>\n")
        file.write(f"<script>{script}</script>{after}")


def _json_in_pieces(value: object) -> Iterator[str]:
    """JSON, a piece at a time, so that the text of a long column is never held whole."""
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    if isinstance(value, list | array):
        yield "["
        for start in range(0, len(value), _PIECE):
            yield "," * bool(start) + encode(list(value[start : start + _PIECE]))[1:-1]
        yield "]"
    elif isinstance(value, dict) and 0 < len(value) < _PIECE:
        for rank, (key, item) in enumerate(value.items()):
            yield f"{',' if rank else '{'}{encode(str(key))}:"
            yield from _json_in_pieces(item)
        yield "}"
    else:
        yield encode(value)


def _real(tests: Iterable[TestResult]) -> list[TestResult]:
    """Without the entries of stages that never listed their tests, which a problem explains."""
    return [test for test in tests if test.kind != "stage"]


def _real_causes(report: Report) -> list[Cause]:
    return [
        replace(cause, tests=tuple(tests), new=cause.new and len(report.new.intersection(tests)))
        for cause in report.causes
        if (tests := _real(cause.tests))
    ]


def _subject(report: Report) -> list[tuple[str, str | None]]:
    """The project, commit, image and date, each with its address if it has one."""
    jobs = [job for job in report.results.executions if job.plan or job.commit or job.image]
    projects, commits = {}, {}
    for job in jobs:
        url = wording.link(job.url)
        projects["/".join(url.split("/")[-2:]) if url else Path(job.repository).name] = url
        if job.commit:
            commits[f"commit {job.commit[:12]}"] = url and f"{url}/commit/{job.commit}"
    facts = [*projects.items(), *commits.items(), *dict.fromkeys(job.image or "" for job in jobs).items()]
    if started := min((job.started for job in jobs), default=0):
        facts.append((f"{datetime.fromtimestamp(started, timezone.utc):%Y-%m-%d %H:%M} UTC", None))
    return [fact for fact in facts if fact[0]]


def _totals(report: Report) -> str:
    """What the headline leaves out."""
    totals = wording.totals(report)
    counts = "" if totals in wording.headline(report) else f"In all: {totals}."
    return f"{counts} {wording.other_failures(report)}".strip()


def _changes(report: Report) -> dict[str, Any] | None:
    if not (changes := report.changes):
        return None
    sizes = {"new": len(_real(changes.new)), "fixed": len(changes.fixed), "gone": len(report.vanished)}
    return {"sentence": wording.compared_with(report), **sizes}


def _overview(report: Report, tests: list[TestResult], causes: list[Cause]) -> dict[str, Any]:
    return {
        "verdict": report.status,
        "headline": wording.headline(report),
        "totals": _totals(report),
        "subject": _subject(report),
        "changes": _changes(report),
        "warnings": report.warning_lines,
        "gpuTime": wording.gpu_time(report),
        "notes": wording.notes(report),
        "problems": [
            {
                "text": wording.problem_line(report, problem),
                "blocks": problem_blocks(problem),
                "lines": report.problem_lines(problem),
                "log": problem.log,
            }
            for problem in wording.problems_by_weight(report)
        ],
        "causes": [_cause(report, cause) for cause in causes],
        "trends": trends(report, tests),
        "listings": wording.listings(report, ENTRIES_SHOWN),
    }


def _cause(report: Report, cause: Cause) -> dict[str, Any]:
    arrival = wording.arrival(report, cause)
    return {
        "name": cause.name,
        "kind": cause.kind.replace("-", " "),
        "new": cause.new,
        "count": len(cause.tests),
        "blocks": cause.blocks,
        "tags": wording.cause_tags(cause),
        "facts": wording.cause_facts(report, cause),
        "issue": cause.issue,
        "link": wording.link(cause.issue),
        "arrival": arrival._asdict() if arrival else None,
        "advice": cause.advice,
        "line": cause.line,
        "lines": cause.lines,
        "reproduce": reproduce(cause.tests[0]),
        "rule": cause.rule,
    }


def _numbering() -> dict[_Key, int]:
    """Gives each new key the next number."""
    numbers: dict[_Key, int] = defaultdict(lambda: len(numbers))
    return numbers


def _results(report: Report, tests: list[TestResult], causes: list[Cause]) -> dict[str, Any]:
    ids: dict[str, int] = _numbering()
    groups = {key: number for number, key in enumerate(report.by_stage)}
    ranks = {cause.name: number for number, cause in enumerate(causes)}
    columns = {
        "id": array("i", (ids[test.id] for test in tests)),
        "group": array("i", (groups[test.job.id.mode, test.stage] for test in tests)),
        "outcome": array("b", (_OUTCOME_NUMBERS[test.outcome] for test in tests)),
        "attempts": array("i", (len(test.attempts) for test in tests)),
    }
    names = [name if name.isprintable() else printable(name) for name in ids]
    ids.clear()
    pieces: dict[str, int] = _numbering()
    template_of = cache(template)

    def command(test: TestResult) -> tuple[int, str, int] | None:
        found = template_of(test.job, test.stage)
        return found and (pieces[found.before], found.argument(test), pieces[found.after])

    notes = {
        number: {
            "new": test in report.new,
            "command": command(test),
            "explain": explain_command(test, report.results) if suggests_pollution(test) else "",
            "cause": ranks.get(report.cause_names.get(test, "")),
            "finding": wording.finding(report, test),
            "tolerated": report.is_tolerated(test),
        }
        for number, test in enumerate(tests)
        if test in report.dispositions or test.finding or test.outcome == "flaky"
    }
    return {
        "outcomes": OUTCOMES,
        "red": sorted(RED),
        "ids": names,
        "groups": list(groups),
        "unlisted": [groups[test.mode, test.stage] for test in report.tests if test.kind == "stage"],
        "tests": columns,
        "occurrences": {number: test.occurrence for number, test in enumerate(tests) if test.occurrence},
        "testNotes": notes,
        "commandPieces": list(pieces),
        **_attempts(report, tests),
        "jobs": [_job(report, execution) for execution in report.results.executions],
    }


def _attempts(report: Report, tests: list[TestResult]) -> dict[str, Any]:
    attempts = [attempt for test in tests for attempt in test.attempts]
    jobs = [_maker(test.job, attempt) for test in tests for attempt in test.attempts]
    notes = {
        number: {name: getattr(attempt, name) for name in ("log", "signal", "phase", "files")}
        for number, attempt in enumerate(attempts)
        if attempt.log or attempt.signal
    }
    lanes: dict[tuple[str, tuple[str, ...], int | None], int] = _numbering()
    messages: dict[str, int] = _numbering()
    columns = {
        "outcome": array("b", (_OUTCOME_NUMBERS[attempt.outcome] for attempt in attempts)),
        "ms": [int(attempt.seconds * 1000 + 0.5) for attempt in attempts],
        "start": array(
            "q",
            (
                int((attempt.started - job.started) * 1000) if attempt.started else -1
                for job, attempt in zip(jobs, attempts, strict=True)
            ),
        ),
        "lane": [lanes[job.token, one.devices, one.slot] for job, one in zip(jobs, attempts, strict=True)],
        "message": [messages[attempt.message] for attempt in attempts],
    }
    numbers = {job.token: number for number, job in enumerate(report.results.executions)}
    return {
        "attempts": columns,
        "attemptNotes": notes,
        "messages": list(messages),
        "lanes": [{"job": numbers[token], "gpus": gpus, "slot": slot} for token, gpus, slot in lanes],
    }


def _logs(report: Report, attempt_notes: dict[int, dict[str, Any]]) -> dict[str, str]:
    """The logs to embed, by path. Problems and each cause's first test lead, as room may run out."""
    examples = [attempt.log for cause in report.causes for attempt in cause.tests[0].attempts]
    others = [notes["log"] for notes in attempt_notes.values()]
    problems = [problem.log for problem in report.problems]
    paths = [path for path in dict.fromkeys([*problems, *examples, *others]) if path]
    logs, room = {}, LOGS_BUDGET
    for rank, path in enumerate(paths):
        if room <= 0:
            break
        limit = min(max(room // (len(paths) - rank), SHORTEST_LOG), LOG_LIMIT)
        logs[path] = clip(stored_text(report.folder, path), limit)
        room -= len(logs[path])
    return logs


def _maker(job: Job, attempt: Attempt) -> Execution:
    """Which of the job's executions made the attempt."""
    if not job.reruns:
        return job.first
    return job.executions[bisect_right(job.reruns, attempt.started, key=lambda rerun: rerun.started)]


def _job(report: Report, job: Execution) -> dict[str, Any]:
    stages = [
        {
            "name": stage.name,
            "start": (stage.started - job.started) * 1000,
            "end": stage.ended and (stage.ended - job.started) * 1000,
        }
        for stage in report.results.stages[job.token]
    ]
    title = job.id.title + (", rerun" if job.continues else "") + (f" on {job.host}" if job.host else "")
    alone = replace(report, results=replace(report.results, executions=[job]))
    return {"title": title, "stages": stages, "gpus": job.gpus, "gpuTime": wording.gpu_time(alone)}
