"""What a job's tests are compared with: its base commit, or else the last run of a history or a baseline."""

from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from rocm_ci.journal.failure_keys import has_kernel, is_within, lacks_only_kernel, without_kernels
from rocm_ci.journal.history import History
from rocm_ci.journal.model import Job, TestResult
from rocm_ci.journal.past_run import PastRun, facts_of
from rocm_ci.journal.records import FAILURES, SHORT_HASH, BaseResult, Source
from rocm_ci.journal.stage_history import name_of
from rocm_ci.verdict.policy import FailPolicy

BASELINE: Source = "the baseline"
HISTORY: Source = "the history"

PreviousOutcome = Literal["passed", "failed", "flaky", "skipped", "absent", "unknown"]
_BY_LETTER: dict[str, PreviousOutcome] = {"p": "passed", "f": "failed", "k": "flaky", "s": "skipped"}


class Earlier(NamedTuple):
    """A history that the journal gives a job."""

    source: str
    history: History


class PreviousResult(NamedTuple):
    """What became of a test where it is compared. It is `absent` if there was no such test."""

    outcome: PreviousOutcome
    keys: tuple[str, ...] = ()  # Of each run or attempt that failed.
    commit: str | None = None
    is_steady: bool = True  # False where a failure may have been chance.
    tried: BaseResult | None = None  # If this job ran the test on the base.

    def has(self, key: str | None) -> bool:
        """Whether each of its failures was this one."""
        return bool(self.keys) and all(is_within(key, earlier) for earlier in self.keys)

    def lacks_kernel_of(self, key: str) -> bool:
        """Whether it may be this failure, and only the name of its kernel is missing."""
        return any(lacks_only_kernel(key, earlier) for earlier in self.keys)


_UNKNOWN = PreviousResult("unknown")


def compared_with(job: Job, sources: Container[Source | None] = (BASELINE, HISTORY)) -> Earlier | None:
    last = next((one for one in reversed(job.comparisons) if one.source in sources), None)
    return Earlier(last.source, _parsed(last.history)) if last and last.source else None


@lru_cache(maxsize=16)
def _parsed(history: str) -> History:
    return History.parse(history, "its record") if history else History()


def needs_released_key(test: TestResult) -> bool:
    """Whether it is compared with failures that an earlier release recorded."""
    return any(history.has_released_key(test) for history in _histories(test.job))


def _histories(job: Job) -> list[History]:
    """Its history, and then its baseline."""
    sources = ([HISTORY], [BASELINE]) if job.comparisons else ()
    return [one.history for source in sources if (one := compared_with(job, source))]


def hides_tests(test: TestResult) -> bool:
    """Whether its failure kept other tests from running. Such a failure is never old."""
    failed = (attempt for attempt in test.attempts if attempt.outcome in FAILURES)
    return any(test.hides_tests(attempt) or attempt.script_unfinished for attempt in failed)


class Reference:
    """Answers what became of one job's tests before the change."""

    def __init__(self, job: Job) -> None:
        self.job, self.policy, self.base = job, FailPolicy.of(job), job.first.base
        self.earlier = compared_with(job)
        self.history = self.earlier.history if self.earlier else History()
        self._histories = _histories(job)
        self._tried = {(one.stage, *one.test): one for tried in job.base_tried for one in tried.results}
        self.behind = 0  # How many commits before the base its stored results were made.
        self._runs = self._stored_runs()

    @property
    def commit(self) -> str | None:
        """The one that failures are judged against."""
        if self.base:
            return self._runs[0][1].commit if self._runs else self.base.commit
        return self.history.latest.commit if self.history.latest else None

    @property
    def run(self) -> PastRun | None:
        """The stored run of that commit."""
        return next((run for _, run in reversed(self._runs)), None) if self.base else self.history.latest

    @property
    def obstacle(self) -> str:
        """Why the base has no result for some test."""
        if not self.policy.try_base:
            return "`try-base` is off"
        return next((one.obstacle for one in reversed(self.job.base_tried) if one.obstacle), "")

    @property
    def knows_anything(self) -> bool:
        """Whether there is something to compare with. A baseline that has none of the job's tests is."""
        if self.base:
            return self.policy.fail_on == "new" or bool(self._runs)
        is_baseline = bool(self.earlier and self.earlier.source == BASELINE)
        return is_baseline or any(map(self.history.recent, self.job.tests))

    def previous(self, test: TestResult) -> PreviousResult:
        if not self.base:
            return self._in_last_run(test)
        stored, tried = self._stored(test), self._tried.get((test.stage, test.id, test.occurrence))
        if tried is None:
            return stored
        found = _from_attempts(tried, self.base.commit)
        if stored.outcome == "unknown" or not stored.is_steady:
            return found
        # A result that arrived later counts, but where the two disagree neither excuses a failure.
        knows_more = any(map(has_kernel, found.keys)) and not all(map(has_kernel, stored.keys))
        return found if stored.outcome == "failed" and (found.outcome != "failed" or knows_more) else stored

    def is_old(self, test: TestResult, key: str | None) -> bool:
        """Whether a red test is known to have failed so before, and hides no test that did not run."""
        previous = self.previous(test)
        if test.outcome == "flaky":  # It is red only by `flaky-is-red`.
            return previous.has(key) or self.is_known_flake(test, key)
        return (
            previous.outcome == "failed"
            and previous.is_steady
            and previous.has(key)
            and not hides_tests(test)
        )

    def is_known_flake(self, test: TestResult, key: str | None) -> bool:
        """Whether some commit has both passed the test and failed it in this way."""
        return any(is_within(key, earlier) for earlier in self._flakes(test))

    def may_know_failure(self, test: TestResult) -> bool:
        return bool(self.previous(test).keys or self._flakes(test))

    def has_released_key(self, test: TestResult) -> bool:
        return any(history.has_released_key(test) for history in self._histories)

    def leaves_out_too(self, test: TestResult, key: str | None) -> bool:
        """Whether what a change is built on does not run this test's body either."""
        if not (self.base or self.policy.fail_on == "new") or (self.behind and self.policy.try_base):
            return False
        previous = self.previous(test)
        return previous.outcome == "skipped" or (previous.outcome == "failed" and previous.has(key))

    def history_of(self, test: TestResult) -> History | None:
        """What knows most of a test's past. A baseline has only one run."""
        return next((history for history in self._histories if history.recent(test)), None)

    def ran_on_base(self, stage: str) -> Iterator[tuple[str, int]]:
        return (key for tried in self.job.base_tried for key in tried.ran.get(stage, ()))

    def _flakes(self, test: TestResult) -> list[str]:
        return [key for one in self._histories for key in one.flakes((test.mode, test.stage), name_of(test))]

    def _is_steady(self, test: TestResult, keys: tuple[str, ...]) -> bool:
        """One red run says little of a test that is known to fail so by chance, with or without a kernel."""
        history = self.history_of(test)
        if not history or (history.recent(test) or "").endswith("ff"):
            return True
        return not any(self.is_known_flake(test, without_kernels(key)) for key in keys)

    def _in_last_run(self, test: TestResult) -> PreviousResult:
        history = self.history
        past = history.of_stage(test.mode, test.stage)
        dropped = past.runs and past.runs[-1] <= history.too_old(past)
        if not (outcomes := history.recent(test)) or dropped:
            return _UNKNOWN
        outcome, key = _BY_LETTER.get(outcomes[-1], "failed"), past.last_cause(name_of(test))
        keys = (key,) if key and outcome in ("failed", "flaky") else ()
        last = history.runs.get(past.runs[-1]) if past.runs else None
        commit = last.commit if last else self.commit
        return PreviousResult(outcome, keys, commit, outcome != "failed" or self._is_steady(test, keys))

    def _stored(self, test: TestResult) -> PreviousResult:
        stages = [(history.of_stage(test.mode, test.stage), run.number) for history, run in self._runs]
        entries = [entry for stage, run in stages if (entry := stage.entry_at(name_of(test), run))]
        if not entries:
            is_whole = any(run in stage.whole for stage, run in stages)
            return PreviousResult("absent", commit=self.commit) if is_whole else _UNKNOWN
        letters = {entry.letter for entry in entries}
        keys = tuple(entry.key for entry in entries if entry.letter in "fk")
        if letters == {"f"}:
            return (
                PreviousResult("failed", keys, self.commit, self._is_steady(test, keys))
                if all(keys)
                else _UNKNOWN
            )
        return PreviousResult(
            "flaky" if keys else "skipped" if letters == {"s"} else "passed", keys, self.commit
        )

    def _stored_runs(self) -> list[tuple[History, PastRun]]:
        """The base's runs. Its nearest ancestor's serve only where no experiment is to be made."""
        if not self.base:
            return []
        fitting: dict[str, list[tuple[History, PastRun]]] = {}
        for history in self._histories:
            stages = [history.of_stage(self.job.id.mode, name) for name in self.job.id.stages]
            for run in history.runs.values():
                ran = [stage.stage for stage in stages if run.number in stage.recent]
                if run.commit and ran and self._fits(run, ran):
                    fitting.setdefault(run.commit[:SHORT_HASH], []).append((history, run))
        may_look_back = not self.policy.try_base or self.policy.fail_on != "new"
        commits = [self.base.commit[:SHORT_HASH], *(self.base.parents if may_look_back else ())]
        self.behind = next((at for at, commit in enumerate(commits) if commit in fitting), 0)
        return fitting.get(commits[self.behind], [])

    def _fits(self, run: PastRun, stages: list[str]) -> bool:
        """Whether it had this job's inputs, and all else that the change has not touched is as it was."""
        job, now = self.job, facts_of(self.job)
        own = {name for execution in job.executions for name in execution.own_versions}
        return run.inputs.get(job.id.mode) == job.first.inputs_digest and all(
            then.get(name) == now.get(name)
            for then in (run.facts_at(job.id.mode, stage) for stage in stages)
            for name in {*now, *(then if "Python" in now else ())} - own  # Only Python has packages.
        )


def _from_attempts(tried: BaseResult, commit: str) -> PreviousResult:
    outcome: PreviousOutcome = "absent"
    if tried.keys:
        outcome = "failed" if len(tried.keys) == len(tried.outcomes) else "flaky"
    elif tried.outcomes:
        outcome = "skipped" if set(tried.outcomes) == {"skipped"} else "passed"
    is_steady = len(tried.outcomes) > 1 or tried.outcomes == ("timeout",)
    return PreviousResult(outcome, tried.keys, commit, is_steady, tried)
