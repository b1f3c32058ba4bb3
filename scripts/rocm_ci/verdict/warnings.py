"""The checks that change no verdict: how far it can be trusted, and what to set differently."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from rocm_ci.journal.model import Note, Results, TestResult
from rocm_ci.journal.records import IMPORTED, Attempt, Execution
from rocm_ci.text import one_line
from rocm_ci.verdict.changes import differences
from rocm_ci.verdict.facts import Facts, RunWarning
from rocm_ci.verdict.lost_tests import commonest_reasons
from rocm_ci.verdict.policy import Disposition
from rocm_ci.words import WORTH_ADVICE, count, duration, short_commit, some_of

REPEATED_CONTENTION = 2
DEAR_RESTART_SHARE = 0.1
_TESTS_NAMED = 5
_GPU = r"(?:(?:visible|available|hip|rocm|cuda|amd|gpu|local|physical) )*(?:gpu|device|accelerator|card)"
_COUNT_OF_GPUS = rf"(?:{_GPU}s?[ _]?count|(?:n|num|number of)[ _]?{_GPU}s|world[ _]size)(?:\(\))?"
# A reason for skipping that asks for several GPUs. A group that matches holds how many.
_WANTS_GPUS = re.compile(
    rf"\b(?<![.-])([2-9]|[1-9]\d)\+?(?: or more)? {_GPU}s\b"
    rf"|{_COUNT_OF_GPUS} ?(?:<|>=) ?([2-9]|[1-9]\d)\b"
    rf"|{_COUNT_OF_GPUS} ?(?:>|<=|==) ?1\b|multi(?:ple)?[-_ ]?{_GPU}"
    rf"|\b(?:only (?:one|1|a single)|second) {_GPU}\b"
    rf"|(?:\btwo(?: or more)?|several|more than (?:one|1)|> ?1"
    rf"|not enough|too few|insufficient(?: number of)?) {_GPU}s?\b(?! memory)",
    re.IGNORECASE,
)


def recorded_notes(facts: Facts) -> list[Note]:
    return facts.results.notes


def circumstances(facts: Facts) -> Iterator[RunWarning]:
    """What each job was, if not a whole run on real GPUs that must pass."""
    for job in facts.results.jobs:
        for execution in job.executions if job.id.stages else ():
            warnings = {
                f"Partial result, of no single commit: {execution.partial}": execution.partial,
                "Simulated host: no real GPU ran these tests.": execution.simulated,
                "No GPU was found, so the tests ran on the CPU.": used_cpu_slots(facts.results, execution),
                "This mode is allowed to fail.": execution.allow_failure,
                **{f"The stage {stage} is allowed to fail.": True for stage in execution.may_fail},
            }
            yield from (RunWarning(message, job.id.mode) for message, holds in warnings.items() if holds)
        yield from (RunWarning(message, job.id.mode, job) for message in job.warnings)


def used_cpu_slots(results: Results, execution: Execution) -> bool:
    wanted_gpus = bool(execution.plan and any(stage.gpus for stage in execution.plan.stages))
    return wanted_gpus and execution.arch is None and bool(results.stages[execution.token])


def failures_let_pass(facts: Facts) -> Iterator[RunWarning]:
    """What rules and `fail-on: new` let pass, beyond a rule's ordinary failures."""
    groups: dict[tuple[Disposition, str], list[tuple[TestResult, Attempt]]] = defaultdict(list)
    for test, disposition in facts.dispositions.items():
        if disposition.is_accepted:
            groups[disposition, test.mode] += ((test, attempt) for attempt in test.failed_attempts)
    for (disposition, mode), failed in groups.items():
        if disposition is Disposition.KNOWN_ISSUE:
            yield from (RunWarning(message, mode) for message in _tolerated(failed))
        # The programs whose failures all pass, and whose exit status may yet have had another reason.
        jobs = {test.job for test, _ in failed if mode != IMPORTED}
        programs = {stage.name for job in jobs for stage in job.stages if not stage.traits.lists}
        unsure = (test.stage for test, one in failed if one.status != 0 and not test.hides_tests(one))
        for stage in dict.fromkeys(filter(programs.__contains__, unsure)):
            why = f"{disposition.value} failures may explain it, or hide another failure."
            yield RunWarning(f"The exit status in stage {stage} is not fully explained: {why}", mode)
    if old := list(facts.dispositions.values()).count(Disposition.OLD):
        yield RunWarning(
            f"Only new failures fail the check, so it passes over {count(old, 'old failure')}.",
            is_told_otherwise=True,
        )


def _tolerated(failed: list[tuple[TestResult, Attempt]]) -> Iterator[str]:
    for outcome, what in (("crashed", "A crash"), ("timeout", "A hang")):
        if ids := [test.id for test, attempt in failed if attempt.outcome == outcome]:
            yield f"{what} was tolerated in {_some(ids)}."
    if ids := [test.id for test, attempt in failed if test.hides_tests(attempt)]:
        yield f"Some or all of the tests of {_some(ids)} were not run, which a rule tolerates."


def _some(ids: list[str]) -> str:
    return some_of([one_line(name, 120) for name in dict.fromkeys(ids)], _TESTS_NAMED)


def untried_base(facts: Facts) -> Iterator[RunWarning]:
    """Where failures were not judged against the base itself."""
    previous = facts.changes.previous if facts.changes else {}
    unknown = Counter(
        test.job
        for test, result in previous.items()
        if facts.dispositions[test] is Disposition.BLOCKS
        and (result.outcome == "unknown" or not result.is_steady)
    )
    for job, reference in facts.references.items():
        if not reference.base or reference.policy.fail_on != "new":
            continue
        base, mode = short_commit(reference.base.commit), job.id.mode
        if reference.behind and reference.commit:
            ancestor = (
                f"{short_commit(reference.commit)}, which is {count(reference.behind, 'commit')} behind it"
            )
            yield RunWarning(
                f"The base, {base}, has no stored result, so this was compared with {ancestor}.", mode
            )
        elif unknown[job] and reference.obstacle:
            yield RunWarning(
                f"Failures count as new, since the base, {base}, has no result to go by and could not be "
                f"tried: {reference.obstacle}.",
                mode,
            )


def other_changes(facts: Facts) -> Iterator[RunWarning]:
    """A new failure may be the image's or a package's."""
    if (changes := facts.changes) and changes.new:
        each = (
            differences(one.run, facts.run, job.id.mode, stage)
            for job, one in facts.references.items()
            for stage in job.id.stages
        )
        if changed := dict.fromkeys(one for found in each for one in found):
            yield RunWarning(f"Besides the code, this changed since {changes.source}: {'; '.join(changed)}.")


def no_history(facts: Facts) -> Iterator[Note]:
    message = (
        "There is no history (--history) or base (--base) to compare with, so every failure is new and "
        "no skip is."
    )
    needy = [job for job, reference in facts.references.items() if reference.policy.needs_history]
    known = {job.id.mode for job in needy if facts.references[job].knows_anything}
    lacking = {job.id.mode: job for job in needy if job.id.mode not in known}
    yield from (Note(message, job) for job in lacking.values()) if known else [Note(message)] * bool(lacking)


def empty_multi_gpu_stages(facts: Facts) -> Iterator[Note]:
    results = facts.results
    stages = {
        (job.id.mode, stage.name): job
        for job in results.jobs
        for stage in job.stages
        if stage.multi_gpu_default and stage.ended and stage.whole
    }
    selected = {(test.mode, test.stage) for test in results.tests} if stages else ()
    for (mode, stage), job in stages.items():
        if (mode, stage) not in selected:
            skipped = (test for test in results.tests if test.outcome == "skipped" and test.mode == mode)
            listed = commonest_reasons(skipped)
            shard = " in this shard" if job.id.shard and len(results.executions) == 1 else ""
            yield Note(
                f"The multi-GPU stage selected no tests{shard}: none is marked `multiaccelerator`. "
                "An unmarked test sees one GPU, and skips if it needs more. "
                + (f"The commonest skip reasons: {listed}." if listed else "No test was skipped."),
                job,
                stage,
            )


def skips_for_want_of_gpus(facts: Facts) -> Iterator[RunWarning]:
    """Tests that asked for more GPUs than their stage gave them, on a host that has that many."""
    tests = facts.results.tests
    skipped = [test for test in tests if test.outcome == "skipped" and test.attempts]
    needs = {reason: _gpus_wanted(reason) for reason in {test.attempts[-1].message for test in skipped}}
    short = [
        test
        for test in skipped
        if 0 < len(test.attempts[-1].devices) < needs[test.attempts[-1].message] <= len(test.job.first.gpus)
    ]
    ran = {(test.mode, test.id) for test in tests if test.outcome != "skipped"} if short else ()
    stages: dict[tuple[str, str], list[str]] = defaultdict(list)
    for test in short:
        if (test.mode, test.id) not in ran:  # Another stage may have given it enough.
            stages[test.mode, test.stage].append(test.attempts[-1].message)
    for (mode, stage), reasons in stages.items():
        reason = max(reasons, key=needs.__getitem__)
        yield RunWarning(
            f"{count(len(reasons), 'test')} of the stage `{stage}` skipped for want of GPUs that the host "
            f'has ("{one_line(reason, 120)}"). Run such tests in a stage with `gpus: {needs[reason]}`.',
            mode,
        )


def _gpus_wanted(reason: str) -> int:
    found = _WANTS_GPUS.search(reason)
    return int(found[1] or found[2] or 2) if found else 0


def too_many_workers(facts: Facts) -> Iterator[Note]:
    contended = (test for test in facts.results.tests if test.finding and test.finding.kind == "contention")
    for stage, times in Counter(test.stage for test in contended).items():
        if times >= REPEATED_CONTENTION:
            yield Note(
                f"{count(times, 'test')} of the stage `{stage}` passed only when alone on a card. "
                "Lower `workers-per-card`, or give fewer `--workers`.",
                stage=stage,
            )


def slow_restarts(facts: Facts) -> Iterator[Note]:
    restarts, whole = defaultdict[str, float](float), defaultdict[str, float](float)
    for stage in (stage for job in facts.results.jobs for stage in job.stages):
        if (time := stage.gpu_time) and not time.lazy:
            restarts[stage.name] += time.restarts
            whole[stage.name] += sum(time.seconds.values())
    for name, seconds in restarts.items():
        if seconds >= max(WORTH_ADVICE, DEAR_RESTART_SHARE * whole[name]):
            yield Note(
                f"Restarting workers took {duration(seconds)} in the stage `{name}`. "
                "With `lazy: true` (or `--lazy`), a new worker imports only the files that it runs.",
                stage=name,
            )
