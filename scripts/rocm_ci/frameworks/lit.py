"""A stage of LLVM's lit: each test has a call of its own, and is given the lease that lit would clear."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rocm_ci.environments.shell import decisive_line
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.frameworks.launcher import Launcher, LaunchingExecutor, Steps, options_of, policy_of
from rocm_ci.journal.records import Outcome, TestKey
from rocm_ci.plan import DEFAULT_TIMEOUT, Traits
from rocm_ci.processes.commands import run_command
from rocm_ci.processes.process import describe_status, signal_behind, signal_name
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.foreground import DebugRequest, Foreground
from rocm_ci.runner.framework import USUAL_KEYS, Framework, Guarantee
from rocm_ci.runner.selection import Listing
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import Run
from rocm_ci.settings.shapes import ARGUMENTS, TEXTS, Key
from rocm_ci.terms import VISIBILITY
from rocm_ci.text import clip, printable

# The config of an empty suite, which lit is given first. That works with a build's own llvm-lit too.
_HOOK = """
import json, os, sys
import lit.discovery, lit.run

def find_suite(item, *rest, real=lit.discovery.getTestSuite):
    suite, inside = real(item, *rest)
    if suite:
        suite.found_in = os.path.abspath(os.path.join(item, *[os.pardir] * len(inside)))
    return suite, inside

def execute(run, real=lit.run.Run.execute):
    if LISTING:
        with open(LISTING, "w") as file:
            json.dump([(one.suite.name, "/".join(one.path_in_suite), one.suite.found_in)
                       for one in run.tests], file)
        sys.exit(0)
    for test in run.tests:
        own = test.config.environment
        for name in LEASE:
            own.pop(name, None)
        own.update({name: os.environ[name] for name in PASSED_ON if name in os.environ and name not in own})
    return real(run)

lit.discovery.getTestSuite, lit.run.Run.execute = find_suite, execute
sys.modules["lit.main"].record_test_times = lambda *_: None  # Calls side by side would share one file.
config.name = "rocm-ci"
"""
_NOT_FAILED: dict[str, Outcome] = {
    "PASS": "passed",
    "FLAKYPASS": "passed",
    "XFAIL": "xfailed",
    "UNSUPPORTED": "skipped",
    "SKIPPED": "skipped",
}
_QUOTED = re.compile(r"^# \| (.*\n)", re.MULTILINE)  # What a command printed, in lit's own shell.
_STATUS = re.compile(r"(?:^Exit Code|command failed with exit status): (-?\d+)$", re.MULTILINE)


def _command(context: StageContext, env: Mapping[str, str], folder: Path, listing: str = "") -> list[str]:
    """A call of lit that lacks only its tests. With `listing`, it writes them to that file and runs none."""
    stage, hook = context.stage, folder / "rocm-ci-hook"
    passed_on = [*VISIBILITY, "ROCM_CI_STAGE", "ROCM_CI_TEST_DIR", *context.project.configured, *stage.env]
    hook.mkdir(parents=True, exist_ok=True)
    (hook / "lit.cfg.py").write_text(f"LISTING, LEASE, PASSED_ON = {listing, VISIBILITY, passed_on!r}{_HOOK}")
    found = (shutil.which(name, path=env.get("PATH")) for name in ("lit", "llvm-lit"))
    own = stage.options.get("lit-command")
    if not (program := own if isinstance(own, tuple) else [*filter(None, found)][:1]):
        raise UnsoundError("lit is not on PATH. Install it, or set the stage's `lit-command`.")
    return [*program, *stage.args, "--workers=1", f"--output={folder / 'lit.json'}", str(hook)]


def _list(context: StageContext, env: dict[str, str], folder: Path) -> dict[TestKey, Path]:
    """The tests that the stage's arguments select, each with the path by which lit finds it."""
    listing = folder / "listing.json"
    argv = [*_command(context, env, folder, str(listing)), *context.paths]
    limit = (context.stage.import_timeout or DEFAULT_TIMEOUT) * context.project.time_factor
    done = run_command(argv, env=env, stop=context.stop, limit=limit, cwd=context.directory)
    empty = [path for path in context.paths if f"input {path!r} contained no tests" in done.output]
    if done.stopped:
        return {}
    if not (done.ok and listing.exists()) or (empty and not context.stage.allow_empty):
        if context.stage.allow_empty and re.search("did not (discover|match) any tests", done.output):
            return {}
        raise UnsoundError(f"lit could not list tests in each of its folders: {clip(done.output, 2000)}")
    tests, seen = {}, Counter[str]()
    for suite, path, root in sorted(set(map(tuple, json.loads(listing.read_text())))):
        name = f"{suite}::{path}"
        tests[name, seen[name]] = Path(root, path)
        seen[name] += 1
    return tests


def _results(folder: Path) -> list[tuple[str, str]]:
    """The code and the output of each test in lit's report."""
    with suppress(OSError, ValueError, KeyError):
        tests = json.loads((folder / "lit.json").read_text())["tests"]
        return [(test["code"], clip(printable(test.get("output") or ""))) for test in tests]
    return []


class LitExecutor(LaunchingExecutor):
    def __init__(self, context: StageContext) -> None:
        folder, reruns = context.scratch / "listing", context.stage.reruns or 0
        env = context.environment(context.leases[0], folder / "files", folder / "reports")
        self._tests = _list(context, env, folder)
        cases = [
            Case(key, key[0].partition("::")[0], place, reruns=reruns)
            for place, key in enumerate(self._tests)
        ]
        super().__init__(context, Listing(cases, policy_of(context, context.stage.timeout)))

    def launcher(self, number: int, slot: int) -> Launcher:
        return _LitWorker(self.context, number, slot, self._tests)


class _LitWorker(Launcher):
    def __init__(self, context: StageContext, number: int, slot: int, tests: Mapping[TestKey, Path]) -> None:
        super().__init__(context, number, slot)
        self._tests = tests

    def attempt(self, order: Run) -> Steps:
        env, folder = self.environment(), self.test_dir.parent
        (folder / "lit.json").unlink(missing_ok=True)
        path = self._tests[order.planned.case.key]
        process = self.launch([*_command(self.context, env, folder), str(path)], env)
        while not process.finished():
            yield
        results = _results(folder)
        if len(results) != 1 or (process.status != 0 and results[0][0] in _NOT_FAILED):
            failure = f"has no result, and lit {describe_status(process.status)}"
            return self.ending(self.output.text(), failure, signal_name(process.status))
        [(code, output)] = results
        if code in _NOT_FAILED:
            raw = self.ending(output)
            if not self.hang and (outcome := _NOT_FAILED[code]) != "passed":
                raw.reported.outcome = outcome
                raw.reported.message = output.strip().partition("\n")[0] if outcome == "skipped" else ""
            return raw
        signals = (signal_behind(int(status)) for status in _STATUS.findall(output) if code == "FAIL")
        failure = "passed, but is marked XFAIL" if code == "XPASS" else f"was given {code} by lit"
        raw = self.ending(output, failure, next(filter(None, signals), None))
        if code == "TIMEOUT":
            raw.hang = "Timed out (limit set by lit)"
        elif code == "XPASS":
            raw.reported.message = f"The test {failure}."
        elif raw.reported.outcome == "failed":  # lit's own last words are the same for every failure.
            printed = "".join(_QUOTED.findall(output.rpartition("\n# RUN: at line ")[2]))
            raw.reported.message = decisive_line(self.context.journal.scrub(printed)) or raw.reported.message
        return raw


@contextmanager
def _foreground(context: StageContext, request: DebugRequest) -> Iterator[Foreground]:
    if request.under:
        raise UsageError("lit starts a test's commands by itself. Use --shell, and run them from there.")
    folder = request.folder
    if not (path := _list(context, request.env, folder).get(request.test.key)):
        raise UnsoundError(f"lit no longer finds {request.test.id}.")
    yield Foreground(
        [*_command(context, request.env, folder), str(path), "--show-all", *request.args],
        request.env,
        context.directory,
        lambda status: not status and [code for code, _ in _results(folder)] in (["PASS"], ["FLAKYPASS"]),
    )


FRAMEWORK = Framework(
    name="lit",
    title="lit",
    ids="SUITE::PATH",
    traits=Traits(lists=True),
    guarantees=set(Guarantee) - {Guarantee.COMPARES_LISTINGS},  # Its tests are files, the same on every card.
    key=Key(TEXTS, "Makes this a lit stage, with the tests in these folders."),
    own_keys={"lit-command": Key(ARGUMENTS, "Starts lit, if that is not `lit` or `llvm-lit` on PATH.")},
    heeds={*USUAL_KEYS, "import-timeout"},
    build=lambda stage, own, _: replace(
        stage, paths=own.get("lit"), options=options_of(own, ["lit-command"])
    ),
    executor=LitExecutor,
    foreground=_foreground,
)
