"""The text of a red branch's issue, and of the comment that tells of new causes."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone

from rocm_ci.journal.stage_history import id_in
from rocm_ci.report.markdown import ICONS, code, link, prose, with_compare
from rocm_ci.report.open_causes import Branch, OpenCause
from rocm_ci.text import one_line
from rocm_ci.words import count, short_commit, some_of

TEXT_LIMIT = 30_000  # In bytes. The rest of the issue's room is for what it remembers.
_TESTS_SHOWN = 3
_STAGES_SHOWN = 4
_NEW_SHOWN = 5
_DAY = 24 * 3600

RunAddress = Callable[[int], str]


def body(branch: Branch, name: str, address: RunAddress, now: float) -> str:
    """`name` is the branch's."""
    if branch.causes:
        more = "Over " * (not branch.causes[-1].name)
        size = count(sum(bool(cause.name) for cause in branch.causes), "open cause")
        heading = f"## {ICONS['red']} {more}{size} on {code(name)}"
    else:
        heading = f"## {ICONS['green']} No cause is open on {code(name)}"
    latest = link(address(branch.writers[-1][0]), "this one")
    foot = (
        f"---\nrocm-ci rewrites this text after each run, most recently {latest}. It closes the issue once "
        "all these tests have passed or are gone, and reopens it at the next failure. Close it yourself to "
        "drop the tests that no longer fail the run."
    )
    causes = (_cause(cause, address, now) for cause in branch.causes)
    return "\n\n".join([heading, *_fitting([*causes, *_upkeep(branch)]), foot]) + "\n"


def news(causes: Sequence[OpenCause], name: str, address: RunAddress, now: float) -> str:
    heading = f"{count(len(causes), 'new cause')} on {code(name)}:"
    shown = _fitting([_cause(cause, address, now) for cause in causes[:_NEW_SHOWN]])
    more = [f"The run's report has {len(causes) - _NEW_SHOWN:,} more."] * (len(causes) > _NEW_SHOWN)
    return "\n\n".join([heading, *shown, *more]) + "\n"


def _fitting(parts: Sequence[str]) -> list[str]:
    """Whole parts only, since text that is cut could leave its code span."""
    kept, room = [], TEXT_LIMIT
    for part in parts:
        if (size := len(part.encode(errors="replace")) + 2) <= room:
            kept.append(part)
            room -= size
    return kept + ["There is no room for the rest, which the runs' reports have."] * (len(kept) < len(parts))


def _cause(cause: OpenCause, address: RunAddress, now: float) -> str:
    size = 0 if cause.is_problem else sum(one.size for one in cause.waiting)
    title = prose(cause.name) if cause.is_problem else code(cause.name) or "Further causes"
    facts = [
        count(size, "test") * bool(size),
        cause.owner and f"owner {code(cause.owner)}",
        cause.issue and link(cause.issue, "known issue"),
    ]
    days = int(max(now - cause.since, 0) // _DAY)
    date = datetime.fromtimestamp(cause.since, timezone.utc).date()
    age = f"Since {date}" + f" ({count(days, 'day')})" * bool(days)
    at = f", first seen at {prose(short_commit(cause.commit))}" * bool(cause.commit and not cause.arrival)
    lines = [f"{age}{at}. Last seen in {link(address(cause.run), f'run {cause.run}')}."]
    if cause.arrival:
        lines.append(with_compare(cause.arrival, cause.compare))
    if places := [code(one_line(f"{one.mode} ({one.stage})", 100)) for one in cause.waiting]:
        lines.append(f"In {some_of(places, _STAGES_SHOWN)}.")
    ids = list(dict.fromkeys(id_in(name) for one in cause.waiting for name in one.tests))
    if shown := [code(one_line(one, 200)) for one in ids[:_TESTS_SHOWN] or filter(None, [cause.example])]:
        is_whole = all(one.tests for one in cause.waiting)
        lines.append(f"Tests: {some_of(shown, _TESTS_SHOWN, len(ids) if is_whole else size)}.")
    reasons = sum((Counter(one.why) for one in cause.waiting), Counter[str]())
    lines += [
        f"{count(many, 'test')} {'is' if many == 1 else 'are'} now {prose(why)}."
        for why, many in reasons.items()
    ]
    return "\n".join([" · ".join(filter(None, [f"**{title}**", *facts])), *(f"- {line}" for line in lines)])


def _upkeep(branch: Branch) -> Iterator[str]:
    lists = {
        "Flakiest tests": [
            f"{code(one.id)} in {code(one.mode)}: flaky in {one.flaky} of {count(one.runs, 'run')}"
            for one in branch.flakes
        ],
        "Rules that have expired": [
            f"{code(name)} {prose(f'expired on {date}')}" + f", owner {code(owner)}" * bool(owner)
            for name, date, owner in branch.expired
        ],
        "Rules that no longer match": list(map(code, branch.unused)),
    }
    for title, lines in lists.items():
        if lines:
            yield "\n".join([f"### {title}", *(f"- {line}" for line in lines)])
