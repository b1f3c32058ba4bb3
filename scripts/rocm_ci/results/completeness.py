"""Checks what only a run's whole results can show: that its shards add up, and that something ran."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rocm_ci.results.model import IMPORTED, Job, Problem, Results, StageRecord
from rocm_ci.results.names import without_addresses

DIGEST_RANGE = 2**128


def add_to_digest(start: tuple[int, int], ids: Iterable[str]) -> tuple[int, int]:
    """Adds ids to a count and a sum of hashes. Order does not matter, so shards add up to the whole."""
    size, digest = start
    for test_id in ids:
        name = without_addresses(test_id).encode("utf-8", "backslashreplace")
        digest += int.from_bytes(hashlib.blake2b(name, digest_size=16).digest(), "big")
        size += 1
    return size, digest % DIGEST_RANGE


_Part = tuple[Job, StageRecord]


def check_completeness(results: Results, all_shards: bool = False) -> None:
    """Adds a problem for each gap in the results. One shard, by itself, is not the whole."""
    ran = {(test.job.id.name, test.mode, test.stage) for test in results.tests if test.outcome != "skipped"}
    for (name, mode), stages in _parts_by_mode(results).items():
        complete = set()
        for stage, parts in stages.items():
            missing = _missing_shards(parts)
            faults = list(_shard_faults(parts, missing if all_shards or results.merged else []))
            results.problems += [Problem(fault, "unsound", job=parts[0][0], stage=stage) for fault in faults]
            if not missing and not faults:
                complete.add(stage)
        idle = {stage for stage in complete if (name, mode, stage) not in ran}
        results.problems += _nothing_ran(mode, stages, idle)


def _parts_by_mode(results: Results) -> dict[tuple[str, str], dict[str, list[_Part]]]:
    """Each job's stages. Of its executions, the last record that collected stands for them all."""
    records: dict[tuple[Job, str], _Part] = {}
    for job in results.jobs:
        for stage in job.stages:
            if stage.collection or (job, stage.name) not in records:
                records[job, stage.name] = (job, stage)
    modes: dict[tuple[str, str], dict[str, list[_Part]]] = defaultdict(lambda: defaultdict(list))
    for job, stage in records.values():
        modes[job.id.name, job.id.mode][stage.name].append((job, stage))
    return modes


def _missing_shards(parts: list[_Part]) -> list[str]:
    present = {job.id.shard for job, _ in parts if job.id.shard}
    counts = sorted({min(shard.of, 1000) for shard in present})
    return [f"{number}/{of}" for of in counts for number in range(1, of + 1) if (number, of) not in present]


def _shard_faults(parts: list[_Part], missing: list[str]) -> Iterator[str]:
    sharded = [(job.id.shard, stage) for job, stage in parts if job.id.shard]
    if not sharded:
        return
    where = f"{parts[0][0].id.mode}, {parts[0][1].name}"
    doubled = [str(shard) for shard, times in Counter(shard for shard, _ in sharded).items() if times > 1]
    if missing:
        yield f"{where}: shard {', '.join(missing)} is missing. Report all shards together."
    if doubled:
        yield f"{where}: shard {', '.join(doubled)} is here more than once. Report each shard once."
    if 0 < sum(stage.skipped for _, stage in sharded) < len(sharded):
        yield f"{where}: some shards had too few GPUs, so their tests never ran. Give them like runners."
    if len({shard.of for shard, _ in sharded}) > 1:
        yield f"{where}: these shards come from splits of different sizes. Report the shards of one run."
    elif not doubled and not _missing_shards(parts):
        yield from _coverage_faults(where, [stage for _, stage in sharded])


def _coverage_faults(where: str, stages: list[StageRecord]) -> Iterator[str]:
    collections = {stage.collection for stage in stages}
    if None in collections:
        return  # That shard never collected, which is a problem already.
    size = sum(stage.share[0] for stage in stages)
    digest = sum(stage.share[1] for stage in stages) % DIGEST_RANGE
    if len(collections) > 1:
        yield f"{where}: the shards collected different tests. Give them the same commit and arguments."
    elif collections != {(size, digest)}:
        cure = "Give them the same history, and tests in a fixed order."
        yield f"{where}: the shards do not cover the collection exactly once. {cure}"


def _nothing_ran(mode: str, stages: dict[str, list[_Part]], idle: set[str]) -> Iterator[Problem]:
    job = next(iter(stages.values()))[0][0]
    advice = "every test was skipped or deselected."
    if job.id.mode == IMPORTED:
        advice = "the files hold no test, or only skipped ones."
    optional = {name for parts in stages.values() for part, _ in parts for name in part.first.may_fail}
    every = {*stages, *job.first.mode_stages}
    if idle.issuperset(every - optional or every):
        yield Problem(
            f"Nothing ran in {mode}: {advice} Check the arguments and the skips.", "unsound", job=job
        )
    if idle.issuperset(every):
        return
    for name in sorted(idle):
        job, stage = stages[name][0]
        if not stage.allow_empty:
            message = f"Nothing ran in {mode}, {name}: {advice} Set `allow-empty: true` if that is expected."
            yield Problem(message, "unsound", job=job, stage=name)
