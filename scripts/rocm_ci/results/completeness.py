"""Checks what only whole results show: that shards add up, and that tests, GPUs and the sanitizer ran."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rocm_ci.results.model import IMPORTED, Execution, Job, Notice, Problem, Results, StageRecord
from rocm_ci.worker.terms import without_addresses

DIGEST_RANGE = 2**128
UNINSTRUMENTED = "no instrumented code was loaded"
_OF_THE_RUNNER = (
    "shard",
    "interpreter",
    "workers",
    "workers_per_card",
    "narrowed",
)  # Shards may differ here.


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
    ran = {
        (test.job.id.name, test.mode, test.stage, test.waived and test.attempts[-1].phase == "import")
        for test in results.tests
        if test.outcome != "skipped"
    }
    for (name, mode), stages in _parts_by_mode(results).items():
        complete = set()
        for stage, parts in stages.items():
            missing = _missing_shards(parts)
            faults = list(_shard_faults(parts, missing if all_shards or results.merged else []))
            results.problems += [Problem(fault, "unsound", job=parts[0][0], stage=stage) for fault in faults]
            if not missing and not faults:
                complete.add(stage)
        untested = {stage for stage in complete if (name, mode, stage, False) not in ran}
        idle = {stage for stage in untested if (name, mode, stage, True) not in ran}
        results.problems += _nothing_ran(mode, stages, idle, untested)
        results.problems += (one for stage in sorted(complete) for one in _unused_gpus(stages[stage]))
        _check_instrumentation(results, stages, idle)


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
    yield from (f"{where}: {fault}" for fault in _unlike([job.first for job, _ in parts if job.id.shard]))
    if 0 < sum(stage.skipped for _, stage in sharded) < len(sharded):
        yield f"{where}: some shards had too few GPUs, so their tests never ran. Give them like runners."
    if len({shard.of for shard, _ in sharded}) > 1:
        yield f"{where}: these shards come from splits of different sizes. Report the shards of one run."
    elif not doubled and not _missing_shards(parts):
        yield from _coverage_faults(where, [stage for _, stage in sharded])


def _unlike(shards: list[Execution]) -> Iterator[str]:
    """Each shard of one commit may pass, and each of another, though neither commit does."""
    if len(commits := sorted({shard.commit or "unknown" for shard in shards})) > 1:
        yield f"the shards tested different commits ({', '.join(commits)}). Report the shards of one commit."
    settings = [_settings(shard) for shard in shards]
    names = {name for one in settings for name in one if any(one[name] != two.get(name) for two in settings)}
    if names:
        yield f"the shards had different settings ({', '.join(sorted(names))}). Give them all the same."


def _settings(shard: Execution) -> dict[str, object]:
    plan = dict(shard.plan or {})
    stages = plan.pop("stages", None)
    settings = {**plan, "known issues": shard.rules, "PYTHONHASHSEED": shard.hash_seed}
    for stage in stages if isinstance(stages, list) else ():
        if isinstance(stage, dict):
            settings |= {f"{key} of {stage.get('name')}": value for key, value in stage.items()}
    return {name: value for name, value in settings.items() if name.partition(" ")[0] not in _OF_THE_RUNNER}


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


def _nothing_ran(
    mode: str, stages: dict[str, list[_Part]], idle: set[str], untested: set[str]
) -> Iterator[Problem]:
    """`untested` stages are `idle`, or have only files that rules let fail to import."""
    job = next(iter(stages.values()))[0][0]
    advice = "every test was skipped or deselected."
    if untested > idle:
        advice = "no test was left once its files had failed to import."
    if job.id.mode == IMPORTED:
        advice = "the files hold no test, or only skipped ones."
    optional = {name for parts in stages.values() for part, _ in parts for name in part.first.may_fail}
    every = {*stages, *job.first.mode_stages}
    if untested.issuperset(every - optional or every):
        yield Problem(
            f"Nothing ran in {mode}: {advice} Check the arguments and the skips.", "unsound", job=job
        )
    if untested.issuperset(every):
        return
    for name in sorted(idle):
        job, stage = stages[name][0]
        if not stage.allow_empty:
            message = f"Nothing ran in {mode}, {name}: {advice} Set `allow-empty: true` if that is expected."
            yield Problem(message, "unsound", job=job, stage=name)


def _unused_gpus(parts: list[_Part]) -> Iterator[Problem]:
    """Judges a whole stage, with all its shards and reruns. A part of it may rightly need no GPU."""
    job, name = parts[0][0], parts[0][1].name
    records = [stage for one, _ in parts for stage in one.stages if stage.name == name]
    used = {stage.used_gpu for stage in records}
    unfinished = any(not any(stage.ended for stage in one.stages if stage.name == name) for one, _ in parts)
    if False not in used or True in used or unfinished or (job.first.plan or {}).get("only"):
        return
    if records[0].used_gpu is None and records[0].ended:
        return  # An older release judged its first execution.
    attempts = (
        attempt for one, _ in parts for test in one.tests if test.stage == name for attempt in test.attempts
    )
    if any(attempt.devices and attempt.started for attempt in attempts):  # A cached result has no start.
        yield Problem(
            f"The stage {name} held GPUs, but no process opened /dev/kfd, so its tests ran on the "
            "CPU or skipped. Check that the ROCm build of the framework is installed. For a CPU stage "
            "set `gpus: 0`; to turn this check off, `check-gpu-use: false` (or --no-check-gpu-use).",
            job=job,
            stage=name,
        )


def _check_instrumentation(results: Results, stages: dict[str, list[_Part]], idle: set[str]) -> None:
    """Flags a sanitizer that had nothing to check, lest it look like one that found nothing."""
    jobs = list(dict.fromkeys(job for parts in stages.values() for job, _ in parts))
    records = [stage for job in jobs for stage in job.stages if not stage.skipped]
    # Older results hold this judgement as a problem, and no record of what each stage loaded.
    if not any(stage.instrumented is False for stage in records):
        return
    seen = {one.name for one in records if one.instrumented or (one.instrumented is None and one.ended)}
    ended = [{stage.name for stage in job.stages if stage.ended}.issuperset(job.id.stages) for job in jobs]
    job, plan = jobs[0], jobs[0].first.plan or {}
    if not all(ended):
        return  # It is red already, and a rerun will judge.
    if seen:
        job.first.labels += [
            f"The stage {name} loaded no instrumented code, so the sanitizer checked nothing of yours there."
            for name in dict.fromkeys(stage.name for stage in records)
            if name not in seen | idle
        ]
        return
    job.first.labels.append(UNINSTRUMENTED)
    elsewhere = not plan.get("narrowed") and not stages.keys() >= set(job.first.mode_stages)
    if not results.merged and (elsewhere or any(map(_missing_shards, stages.values()))):
        return  # Another job may have loaded some, so the merge will judge.
    cure = "Make `build` or `install` compile afresh with $CFLAGS, $CXXFLAGS and $LDFLAGS."
    if not any(stage.traits.uses_environment for stage in records):
        # What Bazel's tests load cannot be seen from here: its options are all the evidence.
        cure = "As no Bazel option names the sanitizer, add --config=asan to the mode's `bazel-args`."
    message = f"In mode {job.id.mode}, {UNINSTRUMENTED}, so AddressSanitizer checked nothing of yours. {cure}"
    if plan.get("sanitizer_required"):
        results.problems.append(Problem(message, job=job))
    else:
        results.notices.append(Notice(message, job))
