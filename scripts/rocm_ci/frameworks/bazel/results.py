"""Turns what Bazel says of a target into tests. An id is the target's label, then `::` and the case."""

import re
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from rocm_ci.environments.sanitizer import is_report
from rocm_ci.environments.shell import decisive_line
from rocm_ci.errors import UsageError
from rocm_ci.frameworks.bazel.command_line import text_of, whole_lease
from rocm_ci.frameworks.bazel.events import Target, Try
from rocm_ci.frameworks.bazel.pin import DIED_MARK, GPUS_MARK
from rocm_ci.journal.imported import ImportedTest
from rocm_ci.journal.records import Attempt
from rocm_ci.processes.process import signal_behind
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import RawResult, attempt_of
from rocm_ci.runner.programs import Program
from rocm_ci.words import duration

_GENERATED = "Generated test.log (if the file is not UTF-8"  # In the XML of a test that wrote none.
_EXIT_CODE = re.compile(r"exited with error code (\d{1,3})")
_LOG_HEADER = re.compile(r"\Aexec \$\{PAGER.*\n")


def record_target(context: StageContext, target: Target) -> bool:
    """Journals a target's tests, and returns whether it is green."""
    whole = (target.label, 0)
    if target.build_error is not None:
        log = "\n".join([*map(text_of, target.build_error_logs), target.build_error])
        message = f"It did not build: {decisive_line(context.journal.scrub(log))}"
        return not Program(context, whole).record(
            Attempt("error", message=message, never_ran=True), log, None
        )
    if target.incompatible:
        if target.is_test:
            context.journal.attempt(whole, Attempt("skipped", message="Incompatible with this platform."))
        return True
    if not target.parts:
        if target.is_test and not target.built:
            Program(context, whole).announce()
            return False
        if target.built and not target.is_test and whole in context.left.red:
            context.journal.attempt(whole, Attempt("passed", message="It builds now.", never_ran=True))
        return True
    green = _record_parts(context, target)
    if green and target.verdict not in ("PASSED", "FLAKY", None):
        failure = Attempt("error", message=f"Bazel's verdict is {target.verdict}, though no test failed.")
        return not Program(context, whole).record(failure, failure.message, None)
    return green


def _record_parts(context: StageContext, target: Target) -> bool:
    taken: Counter[str] = Counter()
    sharded = any(part.shard > 1 for part in target.parts)
    green = True
    for part, tries in sorted(target.parts.items()):
        key = (f"{target.label}::shard {part.shard}" if sharded else target.label, part.run - 1)
        program = Program(context, key, f"{target.label}::", taken)
        if not tries:
            program.announce()
        outcomes = [
            _record_try(context, program, attempt) for attempt in sorted(tries, key=lambda one: one.number)
        ]
        green &= outcomes[-1:] == [True]
    if green and sharded and (target.label, 0) in context.left.red:
        context.journal.attempt((target.label, 0), Attempt("passed", message="All its shards passed."))
    return green


def _record_try(context: StageContext, program: Program, attempt: Try) -> bool:
    log = _LOG_HEADER.sub("", text_of(attempt.files.get("test.log")))
    xml = attempt.files.get("test.xml")
    opening = text_of(xml, 4096)
    generated = _GENERATED in opening
    cases, xml_error = (None, None) if generated else _read_cases(xml)
    code = _EXIT_CODE.search(opening) if generated else None
    died = re.search(f"^{DIED_MARK}(\\d+)$", log, re.MULTILINE)
    signal = signal_behind(-int(died[1])) if died else signal_behind(int(code[1])) if code else None
    ending = replace(
        attempt_of(_ending(attempt, signal, xml_error, context.journal.scrub(log)))[0],
        seconds=attempt.seconds,
        started=0 if attempt.cached else attempt.started,
        devices=_devices(context, log),
        properties=(("cached", "true"),) if attempt.cached else (),
    )
    if ending.outcome == "passed" and cases == []:
        ending = replace(ending, outcome="skipped", message="Its test.xml holds no test.")
        program.record(ending, log, None)
        return True
    files = attempt.files.get("test.outputs")
    return not program.record(ending, "\n".join(filter(None, [log, xml_error])), cases, files)


def _devices(context: StageContext, log: str) -> tuple[str, ...]:
    """The GPUs that a test held. Under the user's own --run_under, a local test gets all of the stage's."""
    if pinned := re.search(f"^{GPUS_MARK}([\\d,]+)$", log, re.MULTILINE):
        return tuple(pinned[1].split(","))
    return () if context.stage.bazel.remote else tuple(map(str, whole_lease(context.leases).devices))


def _ending(attempt: Try, signal: str | None, xml_error: str | None, log: str) -> RawResult:
    report = log if attempt.status != "PASSED" and is_report(log) else ""
    raw = RawResult(Attempt("passed", signal=signal if report else None), report=report, is_program=True)
    if attempt.status == "TIMEOUT":
        raw.hang = f"It timed out after {duration(attempt.seconds)}."
    elif attempt.status in ("NO_STATUS", "INCOMPLETE", "TOOL_HALTED_BEFORE_TESTING"):
        raw.reported = Attempt("not-run", message=f"Bazel did not finish it ({attempt.status}).")
    elif attempt.status == "FAILED" and signal:
        raw.reported.signal, raw.death = signal, f"It died of {signal}."
    elif xml_error:
        raw.reported = Attempt("error", message=xml_error)
    elif attempt.status == "FAILED":
        raw.reported = Attempt(
            "failed", message=decisive_line(log.rpartition("-" * 40 + "\n")[2]) or "It failed."
        )
    elif attempt.status != "PASSED":
        raw.reported = Attempt("error", message=f"Bazel's status for it is {attempt.status}.")
    return raw


def _read_cases(xml: Path | None) -> tuple[list[ImportedTest] | None, str | None]:
    from rocm_ci.journal.junit import read_junit  # Slow to import, and a pytest stage needs none.

    if xml is None or not xml.is_file():
        return None, "Its test.xml is missing. Let your --remote_download_regex match `.*/testlogs/.*` too."
    try:
        return read_junit(xml), None
    except UsageError as error:
        return None, str(error)
