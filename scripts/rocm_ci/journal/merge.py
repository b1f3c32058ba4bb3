"""Adds to a journal from outside a run: other folders' jobs, and what its jobs are compared with.

Journals are joined line by line, so that the whole reads as its parts did.
"""

import shutil
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from rocm_ci.errors import UnsoundError
from rocm_ci.journal.folder import check_is_result_folder, is_result_folder
from rocm_ci.journal.history import History
from rocm_ci.journal.logs import logs_of
from rocm_ci.journal.reader import read_executions, read_heading, read_results
from rocm_ci.journal.records import JOURNAL, Comparison, Execution, Merged, Record, Source, to_json
from rocm_ci.journal.writer import append, new_token, open_to_append, record_errors
from rocm_ci.plan import JobId, VerdictSettings


@dataclass
class _Part:
    """The lines of one execution."""

    folder: Path
    execution: Execution
    spans: list[tuple[int, int]]  # In bytes.

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)


@dataclass
class _Source:
    """One journal: its executions, and the records that stand between them."""

    folder: Path
    parts: list[_Part]
    others: list[Record]


def merge(folders: Sequence[Path], out: Path, wanted: Callable[[JobId], bool] = lambda _: True) -> None:
    """Adds the folders' `wanted` jobs to `out`. An execution that is there already is not added again."""
    own = _read(out) if is_result_folder(out) else _Source(out, [], [])
    sources = [_read(folder) for folder in folders if not (own.parts and folder.samefile(out))]
    parts: dict[str, _Part] = {}
    for part in (part for source in sources for part in source.parts):
        token = part.execution.token  # A copy that was taken while it ran must not hide its end.
        parts[token] = max(parts.get(token, part), part, key=lambda one: one.size)
    left_out = _superseded([part.execution for part in parts.values()])
    left_out.update(part.execution.token for part in own.parts)
    taken = {
        token: part for token, part in parts.items() if token not in left_out and wanted(part.execution.id)
    }
    (out / JOURNAL).touch()
    for token, part in _in_order(taken):
        _copy_logs(part.folder, out, token)
        with (part.folder / JOURNAL).open("rb") as journal, open_to_append(out) as merged:
            for start, end in part.spans:
                journal.seek(start)
                merged.write(journal.read(end - start))
    held = {*taken, *(part.execution.token for part in own.parts)}
    append(out, *_carried([own, *sources], held, own.others))
    empty = [
        f"{one.folder / JOURNAL}:1: the journal is empty, or damaged from its first line. Run the job again."
        for one in sources
        if not one.parts
    ]
    errors = [UnsoundError(message, code="damaged") for message in empty]
    errors += (UnsoundError(message, code="shards") for message in _given_twice([own, *sources]))
    if errors:
        record_errors(out, JobId("report", "merge", ()), errors)


def mark_as_whole(folder: Path, lasting: bool) -> None:
    """Journals that no further job is to come. That matters only to shards, unless it is `lasting`."""
    if lasting or any(execution.id.shard for execution in read_executions(folder)):
        append(folder, Merged(lasting))


def compare_with_history(folder: Path, history: History | None) -> History | None:
    """Journals a history for the folder's jobs, and returns it. An unreadable one replaces nothing."""
    if history is None or history.error:
        return None
    if history.holds(read_executions(folder)):  # A run is never compared with itself.
        history = history.before(read_results(folder))
    record_comparison(folder, history)
    return history


def record_comparison(
    folder: Path,
    earlier: History | None,
    source: Source = "the history",
    settings: VerdictSettings | None = None,
) -> None:
    """Journals what the folder's jobs are compared with from now on, and flags that overrule their plans."""
    if earlier is None and not settings:
        return
    own = _read(folder)
    recorded = sorted(
        (one for one in own.others if isinstance(one, Comparison)), key=lambda one: (one.rank, one.token)
    )
    present = {job: (one.source, one.history) for one in recorded if one.source for job in one.jobs}
    # By mode, but a baseline is kept whole, to tell of modes that are gone.
    groups: dict[str, list[str]] = defaultdict(list)
    for first in (part.execution for part in own.parts if not part.execution.continues):
        groups[first.id.mode if source == "the history" else ""].append(first.token)
    for mode, jobs in groups.items():
        record = Comparison(new_token("compared"), tuple(jobs), recorded[-1].rank + 1 if recorded else 1)
        record.settings = settings or {}
        if earlier is not None:
            history = earlier.of_mode(mode) if mode else earlier.to_json().decode()
            if any(present.get(job, ("the history", "")) != (source, history) for job in jobs):
                record.source, record.history = source, history
        if record.source or record.settings:
            append(folder, record)


def trim_comparisons(folder: Path, names: Container[str]) -> None:
    """Cuts the histories in a journal down to these tests. Whoever reports it must supply the rest."""
    draft = folder / f".{JOURNAL}.rocm-ci-draft"
    with (folder / JOURNAL).open("rb") as lines, draft.open("wb") as trimmed:
        for line in lines:
            if isinstance(record := read_heading(folder, line), Comparison) and record.history:
                whole = History.parse(record.history, "its record")
                stages = (replace(stage.only(names), whole=[]) for stage in whole.stages.values())
                record.history = History(stages, whole.runs.values()).to_json().decode()
            trimmed.write(to_json(record) + b"\n" if isinstance(record, Comparison) else line)
    draft.replace(folder / JOURNAL)


def _in_order(parts: dict[str, _Part]) -> Iterable[tuple[str, _Part]]:
    """As given, but of two reruns of one execution the later comes last, whichever folder had it."""
    continued = [part.execution.continues for part in parts.values() if part.execution.continues]
    if len(set(continued)) == len(continued):
        return parts.items()
    times: dict[str, float] = {}  # Clocks differ, and none may come before the one that it continues.
    for token, part in parts.items():
        before = part.execution.continues
        times[token] = max(part.execution.started, times.get(before, 0)) if before else 0
    return sorted(parts.items(), key=lambda entry: times[entry[0]])


def _read(folder: Path) -> _Source:
    check_is_result_folder(folder)
    source, position = _Source(folder, [], []), 0
    with (folder / JOURNAL).open("rb") as lines:
        for line in lines:
            heading, end = read_heading(folder, line), position + len(line)
            if isinstance(heading, Execution):
                source.parts.append(_Part(folder, heading, [(position, end)]))
            elif not source.parts:
                return source  # Joined to another journal, these lines would pass for part of it.
            elif heading:
                source.others.append(heading)
                source.parts[-1].spans.append((end, end))
            else:
                source.parts[-1].spans[-1] = (source.parts[-1].spans[-1][0], end)
            position = end
    return source


def _carried(sources: list[_Source], jobs: set[str], present: list[Record]) -> Iterable[Record]:
    """What the sources' jobs were compared with, and that they were once a whole."""
    seen = {record.token for record in present if isinstance(record, Comparison)}
    for source in sources:
        if jobs.isdisjoint(part.execution.token for part in source.parts):
            continue
        others = source.others
        if any(part.execution.format < 3 for part in source.parts):
            # Their comparisons must be recovered before a rerun adds to them.
            others = [*others, *(one for job in read_results(source.folder).jobs for one in job.comparisons)]
        for record in others:
            if isinstance(record, Merged) and record.lasting and record not in present:
                yield record
            elif isinstance(record, Comparison) and record.token not in seen and jobs & {*record.jobs}:
                seen.add(record.token)
                yield record


def _superseded(executions: list[Execution]) -> set[str]:
    """Executions, with their reruns, of a job that a later attempt ran afresh."""
    newest: dict[tuple[JobId, str | None], int] = {}
    for one in executions:
        if not one.continues:
            key = (one.id.planned, one.commit)
            newest[key] = max(newest.get(key, 0), one.id.attempt)
    dropped: set[str] = set()
    for one in executions:
        if one.continues in dropped if one.continues else one.id.attempt < newest[one.id.planned, one.commit]:
            dropped.add(one.token)
    return dropped


def _given_twice(sources: Iterable[_Source]) -> Iterable[str]:
    """A shard that arrives twice usually stands where another one should."""
    seen: dict[str, Path] = {}
    for source in sources:
        executions = [part.execution for part in source.parts]
        continued = {one.continues for one in executions}
        for one in executions:
            if one.id.shard and one.token not in continued:
                if one.token in seen:
                    yield f"{one.id.title} was given twice: in {seen[one.token]} and in {source.folder}."
                seen[one.token] = source.folder


def _copy_logs(source: Path, out: Path, token: str) -> None:
    def links(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name).is_symlink()]

    if logs := logs_of(source, token):
        shutil.copytree(
            logs, out / "logs" / token, ignore=links, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
