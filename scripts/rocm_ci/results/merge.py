"""Merges result folders by joining their journals, so that the whole reads as its parts did."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.config.identity import JobId
from rocm_ci.errors import UsageError
from rocm_ci.results.folder import is_result_folder
from rocm_ci.results.journal import JOURNAL, record_problems
from rocm_ci.results.logs import logs_of
from rocm_ci.results.model import Execution
from rocm_ci.results.reader import read_execution


@dataclass
class _Part:
    """The lines of one execution."""

    folder: Path
    execution: Execution
    start: int
    end: int


def merge(sources: Sequence[Path], out: Path, wanted: Callable[[JobId], bool] = lambda _: True) -> None:
    """Adds the sources' `wanted` jobs to `out`. An execution that is there already is not added again."""
    known = _parts(out) if is_result_folder(out) else []
    journals = [(folder, _parts(folder)) for folder in sources if not (known and folder.samefile(out))]
    tokens = {part.execution.token for part in known}
    parts = [part for _, journal in journals for part in journal]
    dropped = _superseded([part.execution for part in parts])
    with (out / JOURNAL).open("ab") as merged:
        for part in parts:
            if part.execution.token in tokens | dropped or not wanted(part.execution.id):
                continue
            tokens.add(part.execution.token)
            _copy_logs(part.folder, out, part.execution.token)
            with (part.folder / JOURNAL).open("rb") as source:
                source.seek(part.start)
                merged.write(b"\n" * bool(merged.tell()) + source.read(part.end - part.start))
    empty = [
        f"{folder / JOURNAL}:1: the journal is empty, or damaged from its first line. Run the job again."
        for folder, found in journals
        if not found
    ]
    if faults := [*empty, *_given_twice([known, *(journal for _, journal in journals)])]:
        record_problems(out, JobId("report", "merge", ()), faults)


def mark_as_whole(folder: Path) -> None:
    with (folder / JOURNAL).open("ab") as journal:
        journal.write(b'\n{"event":"merged"}\n')


def _parts(folder: Path) -> list[_Part]:
    if not is_result_folder(folder):
        raise UsageError(f"{folder} has no {JOURNAL}. Name a folder that rocm-ci wrote.")
    parts: list[_Part] = []
    with (folder / JOURNAL).open("rb") as lines:
        position = 0
        for line in lines:
            if one := read_execution(folder, line):
                parts.append(_Part(folder, one, position, position))
            elif not parts:
                return []  # Joined to another journal, these lines would pass for part of it.
            position += len(line)
            parts[-1].end = position
    return parts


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


def _given_twice(journals: Iterable[list[_Part]]) -> Iterable[str]:
    """A shard that arrives twice usually stands where another one should."""
    seen: dict[str, Path] = {}
    for parts in journals:
        executions = [part.execution for part in parts]
        continued = {one.continues for one in executions}
        for one in executions:
            if one.id.shard and one.token not in continued:
                if one.token in seen:
                    yield f"{one.id.title} was given twice: in {seen[one.token]} and in {parts[0].folder}."
                seen[one.token] = parts[0].folder


def _copy_logs(source: Path, out: Path, token: str) -> None:
    def links(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name).is_symlink()]

    if logs := logs_of(source, token):
        shutil.copytree(
            logs, out / "logs" / token, ignore=links, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
