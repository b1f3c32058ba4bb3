"""Runs one test of an earlier run in the foreground, in its stage's environment and on a lease."""

import os
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rocm_ci.display import Display
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.frameworks.registry import FRAMEWORKS
from rocm_ci.jobs.experiments import Question, experiments
from rocm_ci.jobs.run import directory_of
from rocm_ci.journal.names import covering
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import FAILURES, Attempt
from rocm_ci.processes.commands import Stop
from rocm_ci.runner.foreground import DebugRequest, Foreground

_PEERS_SECONDS = 30


def choose(source: Path, name: str, mode: str | None, stage: str | None) -> Question:
    """The test of this name, where it failed if it failed anywhere."""
    covers = covering([name])
    tests = [
        test
        for test in read_results(source).tests
        if covers(test.id)
        and mode in (None, test.mode)
        and stage in (None, test.stage)
        and test.kind != "stage"
    ]
    tests = [test for test in tests if test.id == name] or tests
    tests = [test for test in tests if test.outcome in FAILURES] or tests
    if not tests:
        raise UsageError(f"{source} has no test {name}. Check the id, or run it first with --test.")
    test = tests[0]
    if (named := len({one.id for one in tests})) > 1:
        raise UsageError(f"{name} covers {named} tests. Name one, such as {test.id}.")
    return Question.of(test, test.decisive or Attempt("not-run"))


def debug(
    question: Question,
    display: Display,
    under: Sequence[str],
    args: Sequence[str],
    shell: bool,
    no_build: bool,
) -> bool:
    """Returns whether the test passed, or the shell ended well."""
    stage = question.stage
    start = FRAMEWORKS[stage.kind].foreground
    if not start:
        raise UsageError(f"the tests of a `{stage.kind}` stage cannot run in the foreground.")
    if under and Path(under[0]).name.endswith("gdb"):  # By itself it exits with 0 whatever the test did.
        under = [under[0], "-return-child-result", *under[1:]]
    directory = directory_of(question.test.job.first, Path.cwd()).resolve()
    with (
        Stop() as stop,
        experiments(question, directory, display, stop, no_build=no_build) as runs,
        runs.bench.context_for(stage) as context,
    ):
        context.leases, folder = [runs.lease], context.scratch
        env = context.environment(
            runs.lease, folder / "files", folder / "reports", sanitizer_to_terminal=True
        )
        with start(context, DebugRequest(question.test, env, tuple(under), tuple(args), folder)) as test:
            place = f"GPU {','.join(map(str, runs.lease.devices))}" if runs.lease.devices else "the CPU"
            display.say(f"Stage {stage.name} of mode {question.test.mode}, on {place}, with no time limit.")
            if shell:
                display.say(
                    f"This shell has the test's environment. To run the test:\n  {shlex.join(test.argv)}"
                )
                return _run(Foreground([os.environ.get("SHELL") or "bash"], test.env, test.cwd)) == 0
            return test.passed(_run(test))


def _run(test: Foreground) -> int:
    with ExitStack() as stack:
        try:
            peers = [
                subprocess.Popen(argv, env=env, cwd=test.cwd, stdin=subprocess.DEVNULL)
                for argv, env in test.beside
            ]
            for peer in peers:
                stack.callback(peer.kill)
            process = subprocess.Popen(test.argv, env=test.env, cwd=test.cwd)
        except OSError as error:
            raise UsageError(
                f"cannot start {error.filename}: {error.strerror}. Install it, or correct --under."
            ) from error
        with _signals_for(process):
            status = process.wait()
        try:
            return status or max((abs(peer.wait(_PEERS_SECONDS)) for peer in peers), default=0)
        except subprocess.TimeoutExpired as error:
            raise UnsoundError("Another rank did not end.") from error


@contextmanager
def _signals_for(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """The terminal sends Ctrl-C to the test or its debugger itself. Other signals are passed on."""
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        for number in (signal.SIGTERM, signal.SIGHUP):
            earlier = signal.signal(number, lambda received, _: process.send_signal(received))
            stack.callback(signal.signal, number, earlier)
        yield
