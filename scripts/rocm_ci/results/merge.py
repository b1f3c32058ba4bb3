"""Merges result folders by joining their journals, so that the whole reads as its parts did."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_ci.config.identity import JobId
from rocm_ci.errors import UsageError
from rocm_ci.results.folder import is_result_folder
from rocm_ci.results.journal import JOURNAL, Journal, new_token
from rocm_ci.results.logs import logs_of
from rocm_ci.results.model import Job
from rocm_ci.results.reader import read_job


@dataclass
class _Part:
    """The lines of one execution."""

    folder: Path
    job: Job
    start: int
    end: int


def merge(sources: Sequence[Path], out: Path, wanted: Callable[[JobId], bool] = lambda _: True) -> None:
    """Adds the sources' `wanted` jobs to `out`. An execution that is there already is not added again."""
    known = _parts(out) if is_result_folder(out) else []
    journals = [(folder, _parts(folder)) for folder in sources if not (known and folder.samefile(out))]
    tokens = {part.job.token for part in known}
    parts = [part for _, journal in journals for part in journal]
    dropped = _superseded([part.job for part in parts])
    with (out / JOURNAL).open("ab") as merged:
        for part in parts:
            if part.job.token in tokens | dropped or not wanted(part.job.id):
                continue
            tokens.add(part.job.token)
            _copy_logs(part.folder, out, part.job.token)
            with (part.folder / JOURNAL).open("rb") as source:
                source.seek(part.start)
                merged.write(b"\n" * bool(merged.tell()) + source.read(part.end - part.start))
    empty = [
        f"{folder / JOURNAL}:1: the journal is empty, or damaged from its first line. Run the job again."
        for folder, found in journals
        if not found
    ]
    if faults := [*empty, *_given_twice([known, *(journal for _, journal in journals)])]:
        journal = Journal(out, Job(JobId("report", "merge", ()), new_token("merge")))
        for fault in faults:
            journal.problem(fault, "unsound")
        journal.end()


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
            if job := read_job(folder, line):
                parts.append(_Part(folder, job, position, position))
            elif not parts:
                return []  # Joined to another journal, these lines would pass for part of it.
            position += len(line)
            parts[-1].end = position
    return parts


def _superseded(jobs: list[Job]) -> set[str]:
    """Executions, with their reruns, of a job that a later attempt ran afresh."""
    newest: dict[tuple[JobId, str | None], int] = {}
    for job in jobs:
        if not job.continues:
            key = (job.id.planned, job.commit)
            newest[key] = max(newest.get(key, 0), job.id.attempt)
    dropped: set[str] = set()
    for job in jobs:
        if job.continues in dropped if job.continues else job.id.attempt < newest[job.id.planned, job.commit]:
            dropped.add(job.token)
    return dropped


def _given_twice(journals: Iterable[list[_Part]]) -> Iterable[str]:
    """A shard that arrives twice usually stands where another one should."""
    seen: dict[str, Path] = {}
    for parts in journals:
        jobs = [part.job for part in parts]
        continued = {job.continues for job in jobs}
        for job in jobs:
            if job.id.shard and job.token not in continued:
                if job.token in seen:
                    yield f"{job.id.title} was given twice: in {seen[job.token]} and in {parts[0].folder}."
                seen[job.token] = parts[0].folder


def _copy_logs(source: Path, out: Path, token: str) -> None:
    def links(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name).is_symlink()]

    if logs := logs_of(source, token):
        shutil.copytree(
            logs, out / "logs" / token, ignore=links, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
