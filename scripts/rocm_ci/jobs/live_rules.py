"""The known issues while a job runs: which tests to skip, which failures to let be, and the decoders.

Only a test job runs a decoder. Its text is stored beside the kept file, so no report needs to run a command.
"""

import shlex
import tempfile
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path

from rocm_ci.causes.evidence import Evidence, decoded_path, failures_of
from rocm_ci.causes.sameness import key_of
from rocm_ci.config.rules import leaves
from rocm_ci.errors import UnsoundError
from rocm_ci.journal.logs import FILE_LIMIT, FILES_BUDGET
from rocm_ci.journal.model import Job, TestResult
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import FAILURES, Attempt, ListedTest
from rocm_ci.journal.writer import Journal
from rocm_ci.processes.commands import Stop, bash, run_command
from rocm_ci.runner.context import Age
from rocm_ci.text import read_log
from rocm_ci.verdict.known_issues import Rulebook
from rocm_ci.verdict.policy import FailPolicy, is_red
from rocm_ci.verdict.reference import Reference

FILE_SECONDS = 60.0
TOTAL_SECONDS = 600.0
OUTPUT_LIMIT = 2**30  # On disk, before it is cut to its head and tail.


class Decoders:
    """Runs one job's decoders, within its budget of time and space."""

    def __init__(self, journal: Journal, env: Mapping[str, str], stop: Stop) -> None:
        self._journal, self._env, self._stop = journal, env, stop
        files = (file for rule in journal.execution.rules for key, file in leaves(rule.when) if key == "file")
        self._readers = sorted({(file["name"], file["decoder"]) for file in files if file["decoder"]})
        self._seconds_left, self._bytes_left = TOTAL_SECONDS, FILES_BUDGET
        self._failed: set[str] = set()

    def decode_all(self) -> None:
        tests = read_results(self._journal.folder).tests if self._readers else ()
        if not self.decode(
            one for test in tests if is_red(test) for one in failures_of(self._journal.folder, test)
        ):
            self._journal.note("Not every kept file was decoded: the time or the space for that ran out.")

    def decode(self, failures: Iterable[Evidence]) -> bool:
        """Decodes what rules read of these failures, and returns whether the budget allowed it."""
        for evidence, (name, decoder) in product(failures, self._readers):
            file = evidence.last_file(name)
            if file and file.exists() and not decoded_path(file, decoder).exists():
                if self._stop.reason or self._seconds_left <= 0 or self._bytes_left <= 0:
                    return False
                self._run(decoder, file)
        return True

    def _run(self, decoder: str, file: Path) -> None:
        journal = self._journal
        with tempfile.TemporaryDirectory(prefix="rocm-ci-decoder-") as scratch:
            output, directory = Path(scratch, "text"), Path(journal.execution.directory)
            opening = f"ulimit -f {OUTPUT_LIMIT // 1024} || true\nexec > {shlex.quote(str(output))}"
            argv = [*bash(f"{opening}\n{_with_input(decoder)}"), "decoder", str(file)]
            done = run_command(argv, env=self._env, stop=self._stop, limit=FILE_SECONDS, cwd=directory)
            self._seconds_left -= done.seconds
            if done.ok:
                text = journal.scrub(read_log(output, FILE_LIMIT))
                self._bytes_left -= _store(decoded_path(file, decoder), text)
            elif decoder not in self._failed and not done.stopped:
                self._failed.add(decoder)
                message = f"The decoder `{decoder}` {done.ending} on {file.name}."
                journal.problem("rule", message, "warning", done.output)


def _with_input(decoder: str) -> str:
    """The decoder's command for a file. A test named the file, so it is an argument and never code."""
    if "{}" not in decoder:
        return f'exec < "$1"\n{decoder}'
    return decoder.replace('"{}"', "{}").replace("'{}'", "{}").replace("{}", '"$1"')


def _store(path: Path, text: str) -> int:
    try:
        return path.write_bytes(text.encode())
    except OSError as error:
        path.unlink(missing_ok=True)
        raise UnsoundError(f"cannot write {path}: {error.strerror}. Free some space.") from error


class LiveRules:
    """It comes to the same answers as the verdict will, from the same rules and the same earlier run."""

    def __init__(self, journal: Journal, decoders: Decoders, job: Job | None = None) -> None:
        """`job` is as the journal has it, with what it is compared with."""
        self._journal, self._decoders, self._job = journal, decoders, Job(journal.execution)
        self._reference = Reference(job) if job and FailPolicy.of(job).fail_on == "new" else None
        self._book = Rulebook(journal.execution.rules)
        self.may_skip = any(rule.action == "skip" for rule in self._book.rules)
        self.may_tolerate = any(rule.action == "tolerate" for rule in self._book.rules)

    def skipped_by(self, test: ListedTest) -> str | None:
        rule = self._book.skipping(test, self._journal.execution)
        return rule.name if rule else None

    def tolerates(self, stage: str, test: ListedTest, attempt: Attempt) -> bool:
        if not self.may_tolerate or attempt.outcome not in FAILURES:
            return False
        failures = failures_of(self._journal.folder, self._result(stage, test, attempt))
        self._decoders.decode(failures)
        return all(self._book.first_match(failure)[1] for failure in failures)

    def failed_before(self, stage: str, test: ListedTest) -> bool:
        result = self._result(stage, test, Attempt("failed"))
        return bool(self._reference and self._reference.previous(result).outcome == "failed")

    def awaits_base(self, stage: str, test: ListedTest) -> bool:
        reference = self._reference
        if not (reference and reference.base and reference.policy.try_base):
            return False
        return reference.previous(self._result(stage, test, Attempt("failed"))).outcome == "unknown"

    def age_of(self, stage: str, test: ListedTest, attempt: Attempt) -> Age:
        result, reference = self._result(stage, test, attempt), self._reference
        if not reference or attempt.outcome not in FAILURES or not reference.may_know_failure(result):
            return "new"
        key = key_of(failures_of(self._journal.folder, result), reference.has_released_key(result))
        if reference.is_old(result, key):
            return "old"
        return "known flake" if reference.is_known_flake(result, key) else "new"

    def _result(self, stage: str, test: ListedTest, attempt: Attempt) -> TestResult:
        result = TestResult(
            test.id, self._job, stage, test.occurrence, function=test.function, kind=test.kind
        )
        result.attempts, result.outcome = [attempt], attempt.outcome
        return result
