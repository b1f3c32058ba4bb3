"""Finds out, by experiment, why one test of an earlier run failed."""

import shlex
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rocm_ci.display import Display
from rocm_ci.environments.separation import Separation
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.events.kernels import kernel_in
from rocm_ci.git import checkout_of
from rocm_ci.jobs.bisection import commit_range, first_bad, narrow
from rocm_ci.jobs.experiments import Experiments, Observation, Question, experiments
from rocm_ci.jobs.launch_log import LaunchLog
from rocm_ci.jobs.run import directory_of
from rocm_ci.jobs.workbench import Workbench
from rocm_ci.journal.history import History
from rocm_ci.journal.model import Job, own_attempts, predecessors
from rocm_ci.journal.names import covering
from rocm_ci.journal.past_run import facts_of
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import FAILURES, Attempt, TestKey
from rocm_ci.journal.stage_history import name_of
from rocm_ci.processes.commands import Stop
from rocm_ci.signatures import load
from rocm_ci.verdict.reference import Reference
from rocm_ci.words import count, short_commit

Conclusion = Literal["reproducible", "order", "flaky", "device", "environment", "not-reproduced"]

REPEATS = 3  # Before a result counts as steady.
LAST_REPEATS = 7  # More, when nothing else brought the failure back.


_MEANINGS = {
    "reproducible": "it fails by itself, every time",
    "order": "it fails only after other tests",
    "flaky": "it fails only some of the time",
    "device": "it fails on one card, and passes on another",
    "environment": "it now fails at the good commit too, so the environment changed, and not the code",
    "not-reproduced": "no experiment brought the failure back",
}


@dataclass
class Explanation:
    test: str
    finding: Conclusion | None = None
    culprits: list[TestKey] = field(default_factory=list)
    commit: str | None = None
    changed: list[str] = field(default_factory=list)  # In the environment.
    ruled_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    command: str | None = None  # Runs the culprits and then the test.
    serialised_log: str | None = None
    kernel: str | None = None  # That faulted or hung.
    unfinished: str | None = None  # Why a question is still open.

    def in_words(self) -> str:
        finding = f"{self.finding}: {_MEANINGS[self.finding]}" if self.finding else "no finding"
        lines = [f"{self.test}: {finding}", *self.notes]
        lines += [f"Changed: {change}" for change in self.changed]
        lines += [f"Culprit: {name}" for name, _ in self.culprits]
        lines += [f"Ruled out: {suspicion}" for suspicion in self.ruled_out]
        if self.commit:
            lines.append(f"First bad commit: {self.commit}")
        if self.kernel:
            lines.append(f"Kernel: {self.kernel}")
        if self.serialised_log:
            lines += ["With kernels serialised, so that the stack shows the launch:", self.serialised_log]
        if self.command:
            lines += ["To see it fail, in the mode's environment:", f"  {self.command}"]
        return "\n".join(lines)


def choose(source: Path, name: str, mode: str | None, stage: str | None) -> Question:
    """The first failure of the test with this name, in the first mode and stage that has one."""
    covers = covering([name])
    failures = [
        (test, attempt)
        for test in read_results(source).tests
        if covers(test.id) and mode in (None, test.mode) and stage in (None, test.stage)
        for attempt in own_attempts(test.attempts)
        if attempt.outcome in FAILURES
    ]
    failures = [(test, attempt) for test, attempt in failures if test.id == name] or failures
    if not failures:
        raise UsageError(f"{source} has no failure of {name}. Give the id of a red or flaky test.")
    test, failure = failures[0]
    if (named := len({one.id for one, _ in failures})) > 1:
        raise UsageError(f"{name} covers {named} tests that failed. Name one, such as {test.id}.")
    question = Question.of(test, failure)
    if failure.phase == "import":
        raise UsageError(f"{test.id} failed as it was imported, and is no test to run. Read its log.")
    return question


def explain(
    question: Question, start: Path, good: str | None, budget: float, display: Display, no_build: bool = False
) -> Explanation:
    """Experiments in the checkout at `start`, for at most `budget` seconds; 0 is no limit."""
    first, answer = question.test.job.first, Explanation(question.test.id)
    directory = directory_of(first, start).resolve()
    root = checkout_of(directory)
    if good and not root:
        raise UsageError(f"--good needs a git checkout, and {directory} is in none.")
    ends = commit_range(root, good, first.commit or "HEAD") if good and root else None
    deadline = time.time() + budget if budget else None
    display.say(f"Explaining {answer.test}, of mode {question.test.mode} and stage {question.stage.name}")
    with Stop(deadline) as stop:
        try:
            with experiments(question, directory, display, stop, no_build=no_build) as runs:
                answer.notes += ["Nothing was built: it ran in the last run's environment."] * no_build
                answer.finding = _classify(question, runs, answer)
                if answer.culprits and question.stage.traits.needs_pytest:
                    answer.command = _pytest_command(question, answer.culprits)
                if answer.finding != "not-reproduced" and _may_be_a_kernel(question.failure, runs):
                    _serialise(question.failure, runs, answer)
            if root and ends:
                if answer.finding not in ("reproducible", "order"):
                    raise UnsoundError("No commits were tried: only a steady failure can tell them apart.")
                inner, now = directory.relative_to(root), runs.bench
                answer.commit = first_bad(
                    root,
                    *ends,
                    lambda tree, commit: _try_commit(
                        question, answer, Separation(root, tree), inner, commit, display, stop
                    ),
                )
                if not answer.commit:
                    _blame_environment(question, ends[0], now, answer)
        except UnsoundError as error:
            spent = deadline and time.time() >= deadline
            answer.unfinished = "The time ran out. Give a larger --budget." if spent else str(error)
    return answer


def _blame_environment(question: Question, good: str, now: Workbench, answer: Explanation) -> None:
    """The test fails at the commit where it is said to have passed, so no later commit broke it."""
    test, name = question.test, name_of(question.test)
    history = Reference(test.job).history_of(test) or History()
    past = history.of_stage(test.mode, test.stage)
    there = [run for run in history.runs.values() if run.commit == good]
    letters = {entry.letter for run in there if (entry := past.entry_at(name, run.number))}
    if letters == {"f"}:
        raise UnsoundError(f"The test failed at {short_commit(good)} already. Name an earlier commit.")
    answer.finding = "environment"
    answer.ruled_out.append(f"the commits since {short_commit(good)}: it fails there too now")
    before = there[0] if there else history.runs.get(past.failing_since(name).last_good or 0)
    then = before.facts_at(test.mode, test.stage) if before else {}
    facts = facts_of(test.job) | facts_of(Job(now.execution)) | now.project.versions
    names = sorted((then.keys() | facts.keys()) - now.project.own_packages) if then else []
    answer.changed = [
        f"{one} from {then.get(one, 'none')} to {facts.get(one, 'none')}"
        for one in names
        if then.get(one) != facts.get(one)
    ]
    if not before:
        answer.notes.append(
            "The run had no history to tell what changed. If the test never passed there, name an "
            "earlier commit."
        )
    elif not answer.changed:
        answer.notes.append(
            "The image, ROCm and the key packages are as they were. Look at other packages, data and "
            "the driver."
        )


def _classify(question: Question, runs: Experiments, answer: Explanation) -> Conclusion:
    first = runs.run("alone")
    if first == "did not run":
        raise UnsoundError("The test was skipped or not found here. Use the run's commit and kind of runner.")
    alone = [first, *(runs.run("alone, again") for _ in range(REPEATS - 1))]
    failures = alone.count("failed alike")
    if "failed in another way" in alone:
        answer.notes.append("Alone, it also failed in another way, which was not counted.")
    if not failures:
        answer.ruled_out.append(f"the test by itself: no such failure in {REPEATS} fresh processes")
        return _after_others(predecessors(question.test, question.failure), runs, answer)
    answer.ruled_out.append(f"other tests: it failed alone, {failures} of {REPEATS} times")
    return "flaky" if failures < REPEATS else _on_another_card(runs, answer)


def _on_another_card(runs: Experiments, answer: Explanation) -> Conclusion:
    if not runs.other_lease:
        if runs.lease.devices:
            answer.notes.append("There is no other card to try, so the card is not ruled out.")
        return "reproducible"
    own, other = (f"GPU {','.join(map(str, one.devices))}" for one in (runs.lease, runs.other_lease))
    for passes in range(REPEATS):
        seen = runs.run(f"on {other}", lease=runs.other_lease)
        if seen == "failed alike":
            answer.ruled_out.append(f"the card: it failed on {own} and on {other}")
            return "flaky" if passes else "reproducible"
        if seen != "passed":
            answer.notes.append(f"On {other} it {seen}, so the card is not ruled out.")
            return "reproducible"
    if not runs.fails(f"on {own} again"):
        return "flaky"
    answer.notes.append(f"It always failed on {own}, and always passed on {other}.")
    return "device"


def _after_others(suspects: list[TestKey], runs: Experiments, answer: Explanation) -> Conclusion:
    def fails_after(tests: list[TestKey]) -> bool:
        return runs.fails(f"after {count(len(tests), 'test')}", tests)

    if suspects and fails_after(suspects):
        answer.notes.append(f"It failed after the {count(len(suspects), 'test')} that ran before it.")
        culprits = narrow(suspects, fails_after)
        # Chance alone would lead the search to some test too, and so would a file that a test left.
        if not fails_after(culprits):
            return "flaky"
        if runs.fails("alone, as a control"):
            answer.notes.append("Then it failed alone too: by chance, or by something left on the machine.")
            return "flaky"
        answer.culprits = culprits
        if innocent := len(suspects) - len(culprits):
            answer.ruled_out.append(f"{count(innocent, 'other test')} that ran before it")
        return "order"
    if suspects:
        answer.ruled_out.append(f"order: no such failure after the {count(len(suspects), 'test')} before it")
    if any(runs.fails("alone, again") for _ in range(LAST_REPEATS)):
        answer.ruled_out = ["other tests: it failed alone, though rarely"]
        return "flaky"
    answer.notes.append("Still open: a rare race, a card shared with other workers, or the run's machine.")
    return "not-reproduced"


def _may_be_a_kernel(failure: Attempt, runs: Experiments) -> bool:
    if failure.outcome == "timeout":
        return bool(runs.lease.devices)
    return any(one.name == failure.signature and (one.late or one.kind == "gpu-hang") for one, _ in load())


def _serialise(failure: Attempt, runs: Experiments, answer: Explanation) -> None:
    hung = failure.outcome == "timeout"
    log = LaunchLog(Path(tempfile.mkdtemp(dir=runs.bench.scratch)), with_calls=hung)
    seen = runs.run("with kernels serialised", answer.culprits, env=log.env)
    # The launch may report it in other words.
    if failed := seen in ("failed alike", "failed in another way"):
        answer.serialised_log = runs.log
    else:
        answer.notes.append(f"With kernels serialised it {seen}.")
    if hung:
        answer.kernel = log.stuck_kernel(failure.seconds / 4) or None
    elif failed or (answer.culprits and seen == "did not run"):  # A culprit may now end the process.
        answer.kernel = kernel_in(runs.log) or log.last_kernel() or None


def _pytest_command(question: Question, culprits: list[TestKey]) -> str:
    """Plain pytest, since it keeps the order of its arguments."""
    ids = [*(name for name, _ in culprits), question.test.id]
    command = shlex.join([question.plan.interpreter or "python", "-m", "pytest", *ids])
    folder = question.stage.directory
    return f"(cd {shlex.quote(folder)} && {command})" if Path(folder) != Path() else command


def _try_commit(
    question: Question,
    answer: Explanation,
    apart: Separation,
    inner: Path,
    commit: str,
    display: Display,
    stop: Stop,
) -> Observation:
    title = f"at {commit[:12]}"
    try:
        with experiments(question, apart.tree / inner, display, stop, apart) as runs:
            return runs.run(title, answer.culprits)
    except UnsoundError as error:
        if stop.reason:
            raise
        display.say(f"{title}: skipped: {error}")
        return "did not run"
