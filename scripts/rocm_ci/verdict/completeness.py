"""The checks that a run is whole: it ended, its shards add up, and its tests, GPUs and sanitizer ran."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rocm_ci.journal.model import Job, Problem, Results, StageRecord, TestResult
from rocm_ci.journal.names import covering
from rocm_ci.journal.reader import DIGEST_RANGE
from rocm_ci.journal.records import IMPORTED, JOURNAL, Execution
from rocm_ci.plan import differences
from rocm_ci.text import one_line
from rocm_ci.verdict.facts import Facts, Found, RunWarning
from rocm_ci.verdict.policy import Disposition
from rocm_ci.verdict.reference import compared_with
from rocm_ci.words import some_of

UNINSTRUMENTED = "no instrumented code was loaded"
_SHARDS_MAY_DIFFER = {"shard", "interpreter", "workers", "workers_per_card", "narrowed", "stages"}


def recorded_problems(facts: Facts) -> Iterator[Problem]:
    """The problems of each execution, and its being killed, unless a later one has made up for them."""
    results = facts.results
    for job in results.jobs:
        for number, execution in enumerate(job.executions):
            problems = results.problems[execution.token]
            if execution.ended is None:
                message = "The run was cut short: its rocm-ci process was killed, or is still running."
                problems = [*problems, Problem("cut-short", message, "unsound", job, interruption=True)]
            for problem in problems:
                if not any(_mends(results, rerun, job, problem) for rerun in job.reruns[number:]):
                    yield problem


def _mends(results: Results, rerun: Execution, job: Job, problem: Problem) -> bool:
    """A rerun mends an interruption by finishing, and any other problem by running everything again."""
    stages = results.stages[rerun.token]
    repeated = {stage.name for stage in stages if stage.ran_all_again}
    if problem.stage is None:
        return rerun.ended is not None and (problem.interruption or repeated.issuperset(job.id.stages))
    ended = any(stage.name == problem.stage and stage.ended is not None for stage in stages)
    return problem.stage in repeated or (ended and problem.interruption)


def damage(facts: Facts) -> Iterator[Problem]:
    """A journal that cannot be read in full may have lost a failure."""
    results, path = facts.results, facts.results.folder / JOURNAL
    if results.damaged_line:
        message = f"{path}:{results.damaged_line}: the journal is damaged, so results may be missing"
        yield Problem("damaged", f"{message}. Run the job again.", "unsound")
    elif not results.jobs:
        yield Problem("damaged", f"{path} is empty: the run never began.", "unsound")
    elif any(found.history.error for job in results.jobs if (found := compared_with(job))):
        message = f"{path}: its record of the earlier run is damaged. Give `report` the --history again."
        yield Problem("damaged", message, "unsound")


def unbegun_jobs(facts: Facts) -> Iterator[Problem]:
    """A local run of several jobs that is killed leaves no record of the later ones, which a rerun needs."""
    jobs = facts.results.jobs
    begun = {(job.id.mode, name) for job in jobs for name in job.id.stages}
    lacking = {
        (job.id.mode, name): job
        for job in jobs
        for name in job.first.followed_by
        if (job.id.mode, name) not in begun
    }
    for (mode, name), job in lacking.items():
        message = f"The run ended before the stage {name} of {mode}, which a rerun cannot add. Run it anew."
        yield Problem("missing-job", message, "unsound", job, interruption=True)


def excused_too_soon(facts: Facts) -> Iterator[Problem]:
    """A rule or the base may fit a failure that a card or a reset caused, and so hide the test's own."""
    waiting = defaultdict[tuple[Job, str], list[str]](list)
    for test, disposition in facts.dispositions.items():
        if test.must_rerun and disposition.is_accepted:
            waiting[test.job, test.stage].append(one_line(test.id, 200))
    for (job, name), ids in waiting.items():
        if {stage.name: stage.ended for stage in job.stages}.get(name):  # Otherwise it is red as cut short.
            message = f"A further attempt of {some_of(ids, 1)} was due, and was not made. Rerun the job."
            yield Problem("reset", message, "red", job, name, interruption=True)


class _Part(NamedTuple):
    """One job's share of a stage. Of its executions, the last that collected speaks for them all."""

    job: Job
    stage: StageRecord


_Stages = dict[str, list[_Part]]  # Of one mode, by name.


def _modes(results: Results) -> list[_Stages]:
    modes: dict[tuple[str, str], _Stages] = defaultdict(lambda: defaultdict(list))
    for job in results.jobs:
        records: dict[str, StageRecord] = {}
        for stage in job.stages:
            if stage.collection or stage.name not in records:
                records[stage.name] = stage
        for name, stage in records.items():
            modes[job.id.name, job.id.mode][name].append(_Part(job, stage))
    return list(modes.values())


def _jobs_of(stages: _Stages) -> list[Job]:
    return list(dict.fromkeys(part.job for parts in stages.values() for part in parts))


def shards(facts: Facts) -> Iterator[Problem]:
    """The shards of a stage must be alike, and cover its tests exactly once."""
    for stages in _modes(facts.results):
        for name, parts in stages.items():
            job = parts[0].job
            if facts.results.all_shards and (missing := _missing_shards(parts)):
                gap = f"shard {', '.join(missing)} is missing. Report all shards together."
                yield Problem("missing-shard", f"{job.id.mode}, {name}: {gap}", "unsound", job, name)
            for gap in _gaps(parts):
                yield Problem("shards", f"{job.id.mode}, {name}: {gap}", "unsound", job, name)


def _is_complete(parts: list[_Part]) -> bool:
    """Whether a stage is here in full. One shard, by itself, is not."""
    return not _missing_shards(parts) and not any(_gaps(parts))


def _missing_shards(parts: list[_Part]) -> list[str]:
    present = {job.id.shard for job, _ in parts if job.id.shard}
    counts = sorted({min(shard.of, 1000) for shard in present})
    return [f"{number}/{of}" for of in counts for number in range(1, of + 1) if (number, of) not in present]


def _gaps(parts: list[_Part]) -> Iterator[str]:
    sharded = [(job.id.shard, stage) for job, stage in parts if job.id.shard]
    if not sharded:
        return
    doubled = [str(shard) for shard, times in Counter(shard for shard, _ in sharded).items() if times > 1]
    if doubled:
        yield f"shard {', '.join(doubled)} is here more than once. Report each shard once."
    yield from _unlike([job.first for job, _ in parts if job.id.shard])
    if 0 < sum(stage.skipped for _, stage in sharded) < len(sharded):
        yield "some shards had too few GPUs, so their tests never ran. Give them like runners."
    if len({shard.of for shard, _ in sharded}) > 1:
        yield "these shards come from splits of different sizes. Report the shards of one run."
    elif not doubled and not _missing_shards(parts):
        yield from _uncovered([stage for _, stage in sharded])


def _unlike(shards: list[Execution]) -> Iterator[str]:
    """Each shard of one commit may pass, and each of another, though neither commit does."""
    if len(commits := sorted({shard.commit or "unknown" for shard in shards})) > 1:
        yield f"the shards tested different commits ({', '.join(commits)}). Report the shards of one commit."
    if names := {name for other in shards[1:] for name in _other_settings(shards[0], other)}:
        yield f"the shards had different settings ({', '.join(sorted(names))}). Give them all the same."


def _other_settings(one: Execution, other: Execution) -> Iterator[str]:
    if one.rules != other.rules:
        yield "known issues"
    if one.hash_seed != other.hash_seed:
        yield "PYTHONHASHSEED"
    if one.plan and other.plan:
        yield from set(differences(one.plan, other.plan)) - _SHARDS_MAY_DIFFER
        ours, theirs = ({stage.name: stage for stage in plan.stages} for plan in (one.plan, other.plan))
        if ours.keys() != theirs.keys():
            yield "stages"
        for name in ours.keys() & theirs.keys():
            keys = set(differences(ours[name], theirs[name])) - _SHARDS_MAY_DIFFER
            yield from (f"{key} of {name}" for key in keys)


def _uncovered(stages: list[StageRecord]) -> Iterator[str]:
    collections = {stage.collection for stage in stages}
    if None in collections:
        return  # That shard never collected, which is a problem already.
    size = sum(stage.share[0] for stage in stages)
    digest = sum(stage.share[1] for stage in stages) % DIGEST_RANGE
    if len(collections) > 1:
        yield "the shards collected different tests. Give them the same commit and arguments."
    elif collections != {(size, digest)}:
        cure = "Give them the same history, and tests in a fixed order."
        yield f"the shards do not cover the collection exactly once. {cure}"


def _untested(facts: Facts, stages: _Stages) -> tuple[set[str], set[str]]:
    """The complete stages in which no test ran, and those of them in which no file failed either."""
    ran, failed_files = set[str](), set[str]()
    for job in _jobs_of(stages):
        with_cases = {test.stage for test in job.tests if test.kind == "test"}
        for test in job.tests:
            if test.kind == "program" and test.outcome == "flaky" and test.stage in with_cases:
                continue  # In the end it ran its cases, and they tell.
            if test.stage in ran:
                continue
            reading = facts.readings.get(test)
            if reading and reading.asked_for and test.attempts[-1].phase == "import":
                failed_files.add(test.stage)
            elif test.ran_body or _answers_for_itself(facts, test):
                ran.add(test.stage)
    untested = {name for name, parts in stages.items() if name not in ran and _is_complete(parts)}
    return untested, untested - failed_files


def _answers_for_itself(facts: Facts, test: TestResult) -> bool:
    """Whether a test whose body did not run is reported as red, so that no problem need say it again."""
    disposition = facts.dispositions.get(test)
    if disposition is Disposition.ALLOWED:
        return test.outcome == "not-run" or test.kind != "test"
    return disposition is Disposition.BLOCKS


def nothing_ran(facts: Facts) -> Iterator[Problem]:
    """A mode must run a test, and so must each stage that lacks `allow-empty`."""
    for stages in _modes(facts.results):
        untested, idle = _untested(facts, stages)
        job = next(iter(stages.values()))[0].job
        mode, advice = job.id.mode, "every test was skipped or deselected."
        if untested > idle:
            advice = "no test was left once its files had failed to import."
        if mode == IMPORTED:
            advice = "the files hold no test, or only skipped ones."
        tests = (test for one in _jobs_of(stages) for test in one.tests if test.stage in idle)
        if any(test.outcome != "skipped" and test.kind != "file" for test in tests):
            advice = "every test was skipped, failed in its set-up, or is an xfail that never ran."
        optional = {name for parts in stages.values() for part in parts for name in part.job.first.may_fail}
        every = {*stages, *job.first.mode_stages}
        required = every - optional or every
        # A change may need only stages that have no test. Skipping all that there is to run is never enough.
        only_skips = untested >= required and any(
            part.stage.skipped or any(test.stage == name for test in part.job.tests)
            for name in required
            for part in stages[name]
        )
        if job.first.plan and not only_skips:
            every |= job.first.plan.left_out_by_paths
        if untested.issuperset(every - optional or every):
            message = f"Nothing ran in {mode}: {advice} Check the arguments and the skips."
            yield Problem("nothing-ran", message, "unsound", job)
        for name in () if untested.issuperset(every) else sorted(idle):
            job, stage = stages[name][0]
            if not stage.allow_empty:
                message = (
                    f"Nothing ran in {mode}, {name}: {advice} Set `allow-empty: true` if that is expected."
                )
                yield Problem("nothing-ran", message, "unsound", job, name)


def unmatched_names(facts: Facts) -> Iterator[Problem]:
    """Each name from `--test` must match a test in some stage of the mode."""
    for stages in _modes(facts.results):
        jobs = _jobs_of(stages)
        # Older journals do not say what matched.
        names = {
            name: job
            for job in jobs
            if job.first.plan and job.first.format >= 3
            for name in job.first.plan.only
        }
        if not names or not stages.keys() >= set(jobs[0].first.mode_stages):
            continue  # Another job may have them, so the merge will judge.
        if any(_may_have_more_tests(facts, job) for job in jobs):
            continue
        matched = {name for job in jobs for stage in job.stages for name in stage.matched}
        ids = [test.id for job in jobs for test in job.tests if test.kind != "stage"]
        for name, job in names.items():
            if name not in matched and not any(map(covering([name]), ids)):
                message = (
                    f"`--test {one_line(name)}` matches no test in {job.id.mode}. Give the id of a "
                    "test that the stages' arguments and `exclude` leave in."
                )
                yield Problem("unmatched-test", message, "unsound", job)


def _may_have_more_tests(facts: Facts, job: Job) -> bool:
    """Whether it is red for a reason that kept it from naming all its tests."""
    commands = {stage.name for stage in job.stages if not stage.traits.has_targets}
    return job.executions[-1].ended is None or any(
        facts.dispositions.get(test) is Disposition.BLOCKS
        for test in job.tests
        if test.kind == "stage" or (test.kind == "program" and test.stage in commands and _lost_cases(test))
    )


def _lost_cases(program: TestResult) -> bool:
    """One that merely failed wrote all the cases that it was to write."""
    return program.outcome != "failed" or program.attempts[-1].script_unfinished


def unused_gpus(facts: Facts) -> Iterator[Problem]:
    """A stage that held GPUs must have opened one, in any shard or rerun. A part may rightly need none."""
    for stages in _modes(facts.results):
        for name, parts in sorted(stages.items()):
            if _never_opened_a_gpu(name, [part.job for part in parts]) and _is_complete(parts):
                message = (
                    f"The stage {name} held GPUs, but no process opened /dev/kfd to use one, so its tests "
                    "ran on the CPU or skipped. Check that the ROCm build of the framework is installed. "
                    "For a CPU stage set `gpus: 0`; to turn this check off, `check-gpu-use: false` "
                    "(or --no-check-gpu-use)."
                )
                yield Problem("unused-gpu", message, job=parts[0].job, stage=name)


def _never_opened_a_gpu(name: str, jobs: list[Job]) -> bool:
    records = [stage for job in jobs for stage in job.stages if stage.name == name]
    used, plan = {stage.used_gpu for stage in records}, jobs[0].first.plan
    unfinished = any(not any(stage.ended for stage in job.stages if stage.name == name) for job in jobs)
    if False not in used or True in used or unfinished or (plan and plan.only):
        return False
    if records[0].used_gpu is None and records[0].ended:
        return False  # An older release judged its first execution.
    attempts = (one for job in jobs for test in job.tests if test.stage == name for one in test.attempts)
    return any(attempt.devices and attempt.started for attempt in attempts)  # A cached result has no start.


def instrumentation(facts: Facts) -> Iterator[Found]:
    """Flags a sanitizer that had nothing to check, lest it look like one that found nothing."""
    for stages in _modes(facts.results):
        jobs = _jobs_of(stages)
        records = [stage for job in jobs for stage in job.stages if not stage.skipped]
        ended = (
            {stage.name for stage in job.stages if stage.ended}.issuperset(job.id.stages) for job in jobs
        )
        # Older results hold this judgement as a problem. Unfinished ones are red, and a rerun will judge.
        if not any(stage.instrumented is False for stage in records) or not all(ended):
            continue
        job = jobs[0]
        seen = {one.name for one in records if one.instrumented or (one.instrumented is None and one.ended)}
        if seen or any(one.built_instrumented for one in records):  # Then a stage that was left out loads it.
            for name in sorted({stage.name for stage in records} - seen - _untested(facts, stages)[1]):
                message = "loaded no instrumented code, so the sanitizer checked nothing of yours there."
                yield RunWarning(f"The stage {name} {message}", job.id.mode, job)
        else:
            yield from _uninstrumented(facts.results, job, stages, records)


def _uninstrumented(
    results: Results, job: Job, stages: _Stages, records: list[StageRecord]
) -> Iterator[Found]:
    plan = job.first.plan
    elsewhere = not (plan and plan.narrowed) and not stages.keys() >= set(job.first.mode_stages)
    if not results.merged and (elsewhere or any(map(_missing_shards, stages.values()))):
        yield RunWarning(UNINSTRUMENTED, job.id.mode, job)
        return  # Another job may have loaded some, so the merge will judge.
    cure = "Make `build` or `install` compile afresh with $CFLAGS, $CXXFLAGS and $LDFLAGS."
    if not any(stage.traits.uses_environment for stage in records):
        # What Bazel's tests load cannot be seen from here: its options are all the evidence.
        cure = "As no Bazel option names the sanitizer, add --config=asan to the mode's `bazel-args`."
    if plan and plan.left_out_by_paths:
        cure += (
            " If only stages that `paths` left out have such code, give the others `skip: true` in this mode,"
            " or set `require-instrumented: false`."
        )
    message = f"In mode {job.id.mode}, {UNINSTRUMENTED}, so AddressSanitizer checked nothing of yours. {cure}"
    yield (
        Problem("uninstrumented", message, job=job)
        if plan and plan.sanitizer_required
        else RunWarning(message, job=job)
    )
